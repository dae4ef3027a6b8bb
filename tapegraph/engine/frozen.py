"""What `Graph(record_frozen=True)` notes for pictures and tables. No backward pass reads these records."""

import inspect
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tapegraph.engine.record import Definition, Place, Record
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Tensor
from tapegraph.utils.settings import Kept
from tapegraph.utils.source import users_frame

if TYPE_CHECKING:
    from tapegraph.engine.graph import Graph


def _written(values: Tensor, x: Tensor) -> None:
    """The stand-in forward of a write's record. Its parameters name the record's inputs."""


# A constant keeps its node through a write. So these records tell a picture what its later readers get.
WHOLE_WRITE, PARTIAL_WRITE = (
    Definition(name, _written, inspect.signature(_written), False, True, False)
    for name in ("copy", "setitem")
)


def note_op(
    graph: "Graph",
    definition: Definition,
    tensors: Sequence[Tensor],
    places: Sequence[Place] | None,
    kept_settings: Kept | None,
    result: Any,
) -> None:
    """Note an op that has no backward. Its results stay constants."""
    results = result if isinstance(result, tuple | list) else [result]
    if not (tensors and results):
        return
    frame, record = users_frame(sys._getframe()), Record()
    record.scope, record.backward, record._definition = local.state.scope, None, definition
    record._inputs, record._places, record._needed = [x._own_node() for x in tensors], places, ()
    record._outputs = tuple([y._own_node() for y in results])
    record._precision, record._settings = local.state.precision, kept_settings
    record._code, record._offset = frame.f_code, frame.f_lasti
    record._facts.kept = 0
    graph._frozen.append(record)


def note_write(x: Tensor, values: object, is_whole: bool = True) -> None:
    """Note that all or part of the constant `x` now holds `values`, though no op put them there."""
    for graph in local.state.graphs:
        if graph._records_frozen and isinstance(values, Tensor) and local.state.batch is None:
            for target in [x] if x._root is x else [x, x._root]:
                definition = WHOLE_WRITE if is_whole and target is x else PARTIAL_WRITE
                note_op(graph, definition, [values, target], None, None, Tensor(target._array))
