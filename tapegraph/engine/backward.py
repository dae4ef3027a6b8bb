"""The backward pass: runs a tape from last to first."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterator, Sequence
from inspect import Parameter
from typing import TYPE_CHECKING, Any

import numpy as np

from tapegraph.backend.devices import CPU
from tapegraph.backend.dtypes import HALVES, accumulator
from tapegraph.compiler import pointwise
from tapegraph.engine.create import as_tensor
from tapegraph.engine.gradients import Gradients, Patch
from tapegraph.engine.guards import BackwardGuard
from tapegraph.engine.hooks import PassHooks, hooked, retaining
from tapegraph.engine.node import SNAPSHOT, Node
from tapegraph.engine.op import Result, declares, op
from tapegraph.engine.record import Deferred, Record, position_of
from tapegraph.engine.state import listening, local, recording_on
from tapegraph.engine.tensor import Tensor
from tapegraph.utils import source
from tapegraph.utils.labels import Pass, Visit

if TYPE_CHECKING:
    from tapegraph.engine.graph import Graph

_MIN_JUMP = 16  # records; walking over fewer is quicker than a search

Needed = Sequence[int]  # which of a record's inputs are to get a gradient

# The hook by which a GPU runs several records as one. A pass that records nothing offers it each record, as
# `shortcut(tape, index, gradients)`, and it returns those from there back that it has dealt with.
shortcut: Callable[[list[Record], int, Gradients], Sequence[Record]] | None = None


def backpropagate(
    graph: Graph,
    seeds: dict[Node, Tensor],
    retain: bool,
    watch: Any = None,
    wanted: Sequence[Tensor] | None = None,
    skips_views: bool = True,
) -> dict[Node, Tensor]:
    """Carry the seeds back to the nodes that the tape did not make, and to those of `wanted`.

    With `wanted`, only the records that lead to one of those run. The closures' own ops go on whatever
    graphs are open, in a scope for the pass. `watch` is told of each closure. With `skips_views`, a view's
    gradient may go straight to its base, even if this tape did not make the view.
    """
    state = local.state
    hooks = PassHooks(fills_grad=wanted is None and graph._tracks_leaves) if hooked or retaining else None
    skips_views = skips_views and watch is None and all(x._base is None for x in wanted or ())
    gradients = Gradients(seeds, skips_views, hooks.nodes if hooks else ())
    nodes = None if wanted is None else {x._own_node() for x in wanted}
    outside = state.scope, state.precision, state.in_backward, state.is_numpy_code, state.rebinding
    try:
        state.in_backward, state.is_numpy_code, state.rebinding = True, False, None
        with watch.running() if watch else np.errstate():  # this restores what a closure sets
            _run_tape(graph, gradients, retain, watch, nodes, hooks)
            if hooks is not None:
                hooks.finish(gradients)
            totals = gradients.finish()
    finally:
        state.scope, state.precision, state.in_backward, state.is_numpy_code, state.rebinding = outside
    if watch:
        watch.finish(totals)
    return totals


def _run_tape(
    graph: Graph,
    gradients: Gradients,
    retain: bool,
    watch: Any,
    wanted: set[Node] | None,
    hooks: PassHooks | None,
) -> None:
    state, tape, totals, owned = local.state, graph.tape, gradients.totals, gradients.owned
    oldest, useful = 0, None  # the useful nodes are those on a path from a wanted one to a seed
    if wanted is not None:
        oldest = min([node.key for node in wanted], default=0)
        useful = dependents(leading_to(tape, totals, oldest)[::-1], wanted)
    is_recorded = bool(state.graphs)
    inside = (*state.scope, _name_pass(graph)) if is_recorded else ()
    tracer = state.tracer
    offer = None if is_recorded or watch or tracer or wanted is not None else shortcut
    scratch: dict[Any, Any] = {}
    for index in _reached(tape, totals, oldest):
        record = tape[index]
        definition, needed, outputs = record._definition, record._needed, record._outputs
        if hooks is not None:
            hooks.run(outputs, gradients)
        if offer and outputs[0].device is not CPU and (done := offer(tape, index, gradients)):
            for each in () if retain else done:
                each.backward = None
            continue
        # Take the outputs' totals. The first case is a quicker `gradients.take` for the usual record.
        edits = definition.edits_gradient
        if wanted is None and len(outputs) == 1 and not edits and outputs[0] not in owned:
            incoming: list[Any] = [totals.pop(outputs[0])]
        else:
            incoming = [
                gradients.take(node, wanted is not None and node in wanted, edits) for node in outputs
            ]
        if useful is not None and not (needed := tuple([i for i in needed if record._inputs[i] in useful])):
            continue
        try:
            backward = record.backward
            while isinstance(backward, Deferred):
                backward = backward.resolve(scratch)
            if backward is None:
                raise RuntimeError(
                    f"backward reached {record}, which an earlier backward pass released. "
                    "Pass retain_graph=True to that one (create_graph=True if its result is to be "
                    "differentiated, as in a gradient penalty), or record a new graph"
                )
            if tracer is not None:
                backward = tracer.closure_for(record, backward)
            if watch is not None:
                watch.before(record, incoming)
            run, state.precision = _run_guarded if definition.calls_user_code else _run, record._precision
            if is_recorded:
                state.scope = (*inside, Visit(f"of {record.op}"))
                run = run if definition.is_higher_order else _run_first_order
            for node, gradient in run(record, backward, needed, incoming):
                # Likewise, a quicker `gradients.add` for a node's first gradient.
                if type(gradient) is Tensor and not edits and node not in totals:
                    totals[node] = gradient
                else:
                    gradients.add(node, gradient, edits)
            if watch is not None:
                watch.after(record, incoming, totals)
        except Exception as error:
            record._facts.fault = str(error) or type(error).__name__
            where = source.report(record.scope, record.filename, record.lineno)
            error.add_note(f"in the backward of {record.op}, recorded {where}")
            raise
        backward = None
        if not retain:
            record.backward = None


def _reached(tape: list[Record], pending: Collection[Node], oldest: int = 0) -> Iterator[int]:
    """Yield, last to first, the index of each record that made one of `pending`, which grows meanwhile.

    It stops at records older than the key `oldest`. It jumps over a long stretch that is not reached, so a
    small pass costs little however long the tape is.
    """
    index, misses = len(tape), 0
    first = max(index_after(tape, oldest) - 1, 0) if oldest else 0
    while index > first:
        index -= 1
        outputs = tape[index]._outputs
        if outputs[0] in pending or (len(outputs) > 1 and any(node in pending for node in outputs)):
            misses = 0
            yield index
        elif (misses := misses + 1) > len(pending) + _MIN_JUMP:
            newest = max([node.key for node in pending if node.graphs and node.key < outputs[0].key] or [0])
            index, misses = index_after(tape, newest), 0


def index_after(tape: list[Record], key: int) -> int:
    """Return the index of the first record that is newer than `key`."""
    return bisect.bisect_right(tape, key, key=lambda record: record._outputs[0].key)


def leading_to(tape: list[Record], nodes: Collection[Node], oldest: int = 0) -> list[Record]:
    """Return, last to first, the records that a backward pass from `nodes` reaches."""
    pending, records = set(nodes), []
    for index in _reached(tape, pending, oldest):
        records.append(tape[index])
        pending.difference_update(tape[index]._outputs)
        pending.update(tape[index]._inputs)
    return records


def dependents(records: Sequence[Record], nodes: Collection[Node]) -> set[Node]:
    """Return `nodes`, and all that these records computed from them."""
    found = set(nodes)
    for record in records:
        if not found.isdisjoint(record._inputs):
            found.update(record._outputs)
    return found


def _name_pass(graph: Graph) -> Pass:
    name = f"backward pass {len(graph._passes) + 1}" if graph._passes else "backward pass"
    for each in local.state.graphs:
        each._passes.add(name)
    return Pass(name)


def _run(record: Record, backward: Any, needed: Needed, incoming: list[Any]) -> list[tuple[Node, Any]]:
    """Call a record's closures, and return each needed node with a gradient that fits it."""
    if not (is_split := type(backward) is tuple):
        given = backward(*incoming)
        backward = (given,) if type(given) is Tensor else _by_position(given, record)
    if record._places is not None or needed[-1] >= len(backward):
        backward, is_split = _by_input(record, backward, is_split, needed, incoming), False
    outgoing: list[tuple[Node, Any]] = []
    for number in needed:
        node, gx = record._inputs[number], backward[number]
        if is_split and gx is not None:
            gx = gx(*incoming)
        if type(gx) is Tensor:
            array = gx._array
            if array.dtype is node.dtype and array.shape == node.shape and gx._device == node.device:
                outgoing.append((node, gx))
                continue
        if gx is not None:
            outgoing.append((node, gx if isinstance(gx, Patch) else _fit(gx, node, record)))
    return outgoing


def _by_input(
    record: Record, given: Any, is_split: bool, needed: Needed, incoming: list[Any]
) -> dict[int, Any]:
    """Return each needed input's gradient, from the gradients or closures that are `given` by position."""
    gradients, done = {}, -1
    for number in needed:
        place = number if record._places is None else record._places[number]
        position = place if type(place) is int else position_of(place)
        if position != done:  # the members of a list share a closure
            if position >= len(given):
                raise RuntimeError(
                    f"the backward of {record.op} gives no gradient for its tracked argument {position}. "
                    "Give None for it if it has none, or pass its detach()"
                )
            found, done = given[position], position
            if is_split and found is not None:
                found = found(*incoming)
        gradients[number] = found if position is place else _inside(found, place, record)
    return gradients


def _run_guarded(
    record: Record, backward: Any, needed: Needed, incoming: list[Any]
) -> list[tuple[Node, Any]]:
    """Like `_run`, for a user's closure, whose reads and writes are checked."""
    # A write through `.data` would go unseen, and must not reach the seed that all passes share.
    incoming = [gy.copy() if gy is not None and pointwise.is_shared(gy._array) else gy for gy in incoming]
    guard = BackwardGuard(record, incoming)
    with listening(guard):
        outgoing = _run(record, backward, needed, incoming)
    for _, gx in outgoing:
        guard.on_use(gx)  # it may be a tensor from the forward
    return outgoing


def _by_position(returned: Any, record: Record) -> Any:
    """Arrange what a single closure returned as one entry for each of the leading parameters."""
    if returned is None:
        return [None] * (position_of(record._edges[-1][0]) + 1)
    if not isinstance(returned, tuple | list):
        return [returned]
    if record._places is None and len(returned) <= len(record._inputs):
        return returned
    kinds = [each.kind for each in record._definition.signature.parameters.values()]
    is_too_long = Parameter.VAR_POSITIONAL not in kinds and len(returned) > sum(
        kind < Parameter.VAR_POSITIONAL for kind in kinds
    )
    # If the first argument is a list of tensors, these may be the gradients of its members.
    if returned and record._places and isinstance(record._places[0], tuple) and record._places[0][0] == 0:
        first = returned[0]
        is_flat = isinstance(returned, list) if first is None else not isinstance(first, tuple | list)
        if is_too_long or is_flat:
            return [returned]
    if is_too_long:
        raise TypeError(f"the backward of {record.op} gives {len(returned)} gradients, for fewer parameters")
    return returned


def _inside(gradients: Any, place: Any, record: Record) -> Any:
    """Return the gradient of a list's member, from the gradients that were given for the list."""
    for index in place[1:]:
        if gradients is None:
            break
        if not isinstance(gradients, tuple | list) or index >= len(gradients):
            raise TypeError(
                f"the backward of {record.op} must give a list with a gradient "
                f"for each member of argument {place[0]}"
            )
        gradients = gradients[index]
    return gradients


def _fit(gradient: Any, node: Node, record: Record) -> Tensor:
    """Sum a broadcast gradient back to its input's shape, and convert it. A real input gets the real part."""
    is_narrow = type(gradient) is Tensor and gradient._array.dtype in HALVES  # as is usual under autocast
    if (
        is_narrow
        and not local.state.graphs
        and (gradient.shape, gradient._device) == (node.shape, node.device)
    ):
        return Tensor(pointwise.cast(gradient._array, node.dtype, False))
    if not (hasattr(gradient, "dtype") or isinstance(gradient, int | float | complex)):
        raise TypeError(
            f"the backward of {record.op} must give tensors or None, got {type(gradient).__name__}"
        )
    gx, shape = as_tensor(gradient, node.device), node.shape
    extra = gx.ndim - len(shape)
    if extra < 0 or any(n not in (1, got) for n, got in zip(shape, gx.shape[extra:], strict=True)):
        raise ValueError(
            f"the backward of {record.op} gave a gradient of shape {gx.shape} for an input of shape {shape}"
        )
    if gx.dtype.kind == "c" and node.dtype.kind != "c":
        gx = gx.real
    if gx.shape != shape:
        axes = (*range(extra), *(extra + axis for axis, n in enumerate(shape) if n != gx.shape[extra + axis]))
        gx = gx.sum(axes).reshape(shape)
    is_wide_buffer = record._definition.edits_gradient and gx.dtype == accumulator(node.dtype)
    return gx if gx.dtype == node.dtype or is_wide_buffer else gx.astype(node.dtype)


def _run_first_order(
    record: Record, backward: Any, needed: Needed, incoming: list[Any]
) -> list[tuple[Node, Any]]:
    """Like `_run`, in a recorded pass, for an op that has no second derivative.

    The gradients raise only if their own gradient is ever needed.
    """
    with recording_on(()):
        outgoing = _run_guarded(record, backward, needed, incoming)
    # They depend on the incoming gradients and on the op's inputs, for which its outputs can stand.
    sources = [gy._own_node() for gy in incoming if gy is not None] + list(record._outputs)
    return [
        (node, _first_order_gradient([_stand_in(gx, each) for each in sources], gx.detach(), str(record)))
        for node, gx in outgoing
    ]


def _stand_in(like: Tensor, node: Node) -> Tensor:
    x = like._alias(SNAPSHOT)
    x._node = node
    return x


@op(higher_order=True)
@declares(keeps_nothing=True)
def _first_order_gradient(sources: list[Tensor], gradient: Tensor, _origin: str) -> Result:
    def refuse(_: Tensor) -> None:
        raise RuntimeError(
            f"{_origin} has no second derivative. For one, build it from other ops, or, if the op is your "
            "own, write its backward in ops and use @tg.op(higher_order=True)"
        )

    return Tensor(gradient._array), refuse
