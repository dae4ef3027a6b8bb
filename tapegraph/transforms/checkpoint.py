"""`checkpoint`: records a function's ops as usual, but drops their closures, to make them again later.

When backward first needs one, an undo log puts tensors, memory and modules back as they were, and the
function runs again on private copies of the graphs. The two tapes are compared record by record. The new
closures' snapshots then take the first run's nodes, which is what gives second derivatives.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

from tapegraph.backend import devices, dtypes, recording
from tapegraph.backend.devices import Array, owner_of
from tapegraph.compiler import lazy
from tapegraph.engine import storage
from tapegraph.engine.closures import held_by
from tapegraph.engine.graph import Graph
from tapegraph.engine.node import SNAPSHOT, Node, new_key
from tapegraph.engine.record import Deferred, Record
from tapegraph.engine.state import listening, local, recording_on, setting
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.training import random
from tapegraph.transforms import samples, undo_log
from tapegraph.transforms.undo_log import UndoLog
from tapegraph.utils import source
from tapegraph.utils.contexts import Body, restoring
from tapegraph.utils.trees import leaves_of, map_leaves

P = ParamSpec("P")
R = TypeVar("R")

# A second run has these settings of the first.
_SETTINGS = "array_device", "batch", "closure_filter", "is_numpy_code", "precision"
_NodeMap = dict[Node, Node]  # for a node of a second run, the one that it stands for in the first


def checkpoint(f: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """`f(*args, **kwargs)`, keeping only its arguments for backward, which runs it again.

    Gradients also reach what `f` closes over. The second run has the same random draws, finds modules and
    buffers as the first did, and leaves them unchanged. If it does anything else, backward raises.

    >>> import tapegraph as tg
    >>> float(tg.grad(lambda x: tg.checkpoint(tg.sin, x * x))(0.0))
    0.0
    """
    if not callable(f):
        raise TypeError(
            f"checkpoint: expected a function and then its arguments, got {type(f).__name__} first"
        )
    if "use_reentrant" in kwargs:
        raise TypeError("checkpoint: keywords go to the function; leave out PyTorch's use_reentrant")
    graphs = local.state.graphs
    if not graphs or not all(graph._keeps_tape for graph in graphs):  # `jvp` needs each closure at once
        return f(*args, **kwargs)
    call, lengths = _Call(f, (args, kwargs), graphs), [len(graph.tape) for graph in graphs]
    with listening(call.log), random.noting(call.draws):
        result = f(*args, **kwargs)
    call.defer(graphs, lengths, result)
    return result


class _Op(NamedTuple):
    """What a second run must repeat of a record."""

    name: str
    outline: list[Any]  # its settings, shapes and dtypes, and the places of the inputs that need a gradient
    needed: list[Node]
    outputs: Sequence[Node]
    held: list[samples.Sample]  # of what its closure keeps, which with the settings decides its gradient

    @classmethod
    def along(cls, tape: list[Record]) -> list["_Op"]:
        seen: dict[int, object] = {}
        ops, picked = [], _picked_from_lazy_arrays(tape)
        for r in tape:
            shapes = [(node.shape, node.dtype) for node in (*r._inputs, *r._outputs)]
            outline = [repr(r._settings), shapes, [place for place, _ in r._edges]]
            ops.append(
                cls(r.op, outline, [node for _, node in r._edges], r._outputs, _samples_of(r, seen, picked))
            )
        return ops


class _Dropped(Deferred):
    """Stands for a dropped closure: that of the call's record number `place`, on its graph `which`."""

    def __init__(
        self, call: "_Call", which: int, place: int, snapshots: list[Tensor], is_first: bool
    ) -> None:
        self.call, self.which, self.place = call, which, place
        self.is_first = is_first  # the first is released last, so it reports the call's inputs as held
        self.snapshots = snapshots  # those of its closure that lie in older memory, which is still guarded

    def resolve(self, scratch: dict[Any, Any]) -> Any:
        # A pass keeps the closures of one call at each depth of nesting, until it is past them.
        runs = scratch.setdefault(_Dropped, [])
        depth = min(len(self.call.renamings), len(runs))
        if len(runs) == depth or runs[depth][0] is not self.call:
            del runs[depth:]
            runs.append((self.call, self.call.run_again(self.which)))
        closures = runs[depth][1]
        del closures[self.place + 1 :]
        return closures.pop()

    def _held(self) -> list[Any]:
        return [self.snapshots, self.call.inputs if self.is_first else None]


class _Call:
    def __init__(self, f: Callable[..., Any], arguments: Any, graphs: Sequence[Graph]) -> None:
        state = local.state
        self._f, self._arguments, self._where = f, _copied(arguments), source.here(())
        self._settings, self._rebinding = {name: getattr(state, name) for name in _SETTINGS}, state.rebinding
        self._graphs = list(map(_blank_copy, graphs))
        # Inside other checkpoints' second runs, its nodes stand for earlier ones in turn.
        self.renamings: tuple[_NodeMap, ...] = vars(graphs[0]).get("_renamings", ())
        self.draws: list[random.Draw] = []
        self.log = UndoLog()
        undo_log.follow_attributes(self.log)

    def defer(self, graphs: Sequence[Graph], lengths: list[int], result: Any) -> None:
        """Drop the closures of the records that came after those `lengths`."""
        tapes = [graph.tape[n:] for graph, n in zip(graphs, lengths, strict=True)]
        self._sums = _sums_of(result, self.log.start) if any(tapes) else []
        self._ops = list(map(_Op.along, tapes))
        # The older tensors that it only read are kept as a closure's are: a recorded write preserves them.
        used = [each for key, each in self.log.tensors.items() if key in self.log.used]
        self._read = [each for each in used if not self.log.wrote(each.array)]
        with self._unpromoted():
            self.inputs = [each.tensor._alias(SNAPSHOT) for each in self._read]
        for which, (graph, tape) in enumerate(zip(graphs, tapes, strict=True)):
            dropped = []
            for place, record in enumerate(tape):
                # A closure whose memory was overwritten stays, so that backward refuses it as usual.
                if record.backward is not None and type(record.backward) is not storage.Overwritten:
                    held = _snapshots_in(record.backward)
                    kept = [x for x in held if id(owner_of(x._array)) in self.log.old_memory]
                    dropped.append(record)
                    record.backward = _Dropped(self, which, place, kept, is_first=len(dropped) == 1)
            if dropped and graph._readers is not None:
                graph._readers.add(dropped[0], [id(owner_of(x._array)) for x in self.inputs])

    def held_at(self, which: int, place: int) -> list[samples.Sample]:
        return self._ops[which][place].held

    def run_again(self, which: int) -> list[Any]:
        """Return the closures for one of the graphs."""
        firsts: _NodeMap = {}
        start = new_key()
        graphs = tuple(map(_blank_copy, self._graphs))
        for graph in graphs:
            graph._readers = storage.ReaderIndex(graph.tape)
            vars(graph)["_renamings"] = (firsts, *self.renamings)
        args, kwargs = _copied(self._arguments)
        with self._unpromoted(), self._rewound(graphs), recording_on(graphs):
            sums = _sums_of(self._f(*args, **kwargs), start)
            again = [_Op.along(graph.tape) for graph in graphs]
        self._pair_nodes(again, firsts, start)
        before, after = (
            [each for ops in run for op in ops for each in op.held] for run in (self._ops, again)
        )
        if not samples.agree(before + self._sums, after + sums):
            raise self._differed("it gave other values")
        closures = [record.backward for record in graphs[which].tape]
        for x in _snapshots_in(closures):
            for renaming in firsts, *self.renamings:
                x._node = x._node and renaming.get(x._node, x._node)
        return closures

    def _unpromoted(self) -> contextlib.AbstractContextManager[None]:
        """Inside `vmap`, make the tensors that all members shared at the call shared again."""
        batch = self._settings["batch"]
        return contextlib.nullcontext() if batch is None else batch.rewound(self.log.start)

    @restoring
    def _rewound(self, graphs: tuple[Graph, ...]) -> Body:
        """Make things as they were at the call. Afterwards they are as they are now, whatever was done."""
        old_values = []
        for was, kept in zip(self._read, self.inputs, strict=True):
            if kept._array is not was.array:  # a recorded write has moved it
                old_values.append((was.array, kept._array))
            elif storage.version_of(was.array) > self.log.start or was.tensor._array is not was.array:
                raise RuntimeError(
                    f"checkpoint needs a tensor of shape {kept.shape} that has been written in place since. "
                    "Run backward before the write (an optimizer's step is one), or write to a copy. "
                    f"It was called {self._where}"
                )
        is_real = any(type(array) is not lazy.LazyArray for array, _ in old_values + self.log.values())
        if (tracer := local.state.tracer) is not None and (self.draws or is_real):
            tracer.cannot_replay("a checkpoint draws random numbers, or writes into an older tensor")
        present = UndoLog()
        undo_log.follow_attributes(present)
        try:
            for each in self.log.tensors.values():
                present.on_use(each.tensor)
            for array, values in old_values + self.log.values():
                present.keep(array)
                undo_log.put_back(array, values)
            undo_log.restore_state(self.log.tensors.values(), self.log.attributes)
            with listening(present), random.replaying(self.draws), contextlib.ExitStack() as contexts:
                if self._rebinding is not None:
                    contexts.enter_context(self._rebinding.entered(None))
                for name, value in (self._settings | {"entered": local.state.entered + graphs}).items():
                    contexts.enter_context(setting(name, value))
                yield
        finally:
            present.restore()

    def _pair_nodes(self, second_runs: list[list[_Op]], firsts: _NodeMap, start: int) -> None:
        """Fill `firsts`. The second run began at the key `start`."""
        for second, ops in zip(second_runs, self._ops, strict=True):
            for again, op in zip(second, ops, strict=False):
                if (again.name, again.outline) != (op.name, op.outline):
                    other = "with other inputs" if again.name == op.name else f"in place of {op.name}"
                    raise self._differed(f"it ran {again.name} {other}")
                for node, first in zip(again.needed, op.needed, strict=True):
                    if (firsts.setdefault(node, first) if node.key > start else node) is not first:
                        raise self._differed(f"it gave another tensor to {op.name}")
                firsts.update(zip(again.outputs, op.outputs, strict=True))
            if len(second) != len(ops):
                raise self._differed(f"it recorded {len(second)} ops, not {len(ops)}")

    def _differed(self, how: str) -> RuntimeError:
        return RuntimeError(
            f"checkpoint: when the function ran again, {how}. Pass what changes as an argument (a lambda "
            "made in a loop sees only the loop's last values), and draw random numbers with tapegraph. "
            f"It was called {self._where}"
        )


def _copied(arguments: Any) -> Any:
    """Return new containers, with a copy of each raw array, since nothing would see those change."""
    copies = {}
    for value in leaves_of(arguments):
        if devices.is_array(value) and id(value) not in copies:
            with devices.use(devices.device_of(value)):
                copies[id(value)] = value.copy()
    return map_leaves(lambda value: copies.get(id(value), value), arguments)


def _snapshots_in(closures: Any) -> list[Tensor]:
    return [x for _, x in held_by(closures, {}) if x is not None and x._synced == SNAPSHOT]


def _blank_copy(graph: Graph) -> Graph:
    """Return a graph with an empty tape that tracks the same nodes, and marks its own alike."""
    blank = Graph()
    blank._key, blank._keys = graph._key, graph._keys
    blank._follows, blank._tracks_leaves = graph._follows, graph._tracks_leaves
    return blank


def _picked_from_lazy_arrays(tape: list[Record]) -> dict[int, Array]:
    """Return, by id, the elements to sample of each lazy array that is kept, stored in one flush."""
    if local.state.tracer is None or recording.capturing():
        return {}
    held = held_by([record.backward for record in tape], {})
    picked = {id(x): samples.pick(x).copy() for x, _ in held if type(x) is lazy.LazyArray}
    lazy.store(list(picked.values()))
    return picked


def _samples_of(record: Record, seen: dict[int, object], picked: dict[int, Array]) -> list[samples.Sample]:
    if recording.capturing():  # a replay cannot compare them; the step's first call did
        return []
    if type(backward := record.backward) is _Dropped:
        return backward.call.held_at(backward.which, backward.place)
    found = []
    for array, x in held_by(backward, seen):
        if x is not None:
            found.append(samples.spread(picked.get(id(array), array)))
        if array.dtype.kind in "biu" and (x is not None or record._definition.keeps_nothing):
            found.append(samples.sums(array))  # an index or a mask, of which every element matters
    return found


def _sums_of(result: Any, start: int) -> list[samples.Sample]:
    """Return samples of the float tensors in a result that were made since the key `start`.

    Lazy ones are stored, or they would keep all that they are made from.
    """
    made = [array for array, x in held_by(result, {}) if x is not None and x._key > start]
    lazy.store(made)
    return [] if recording.capturing() else [samples.sums(x) for x in made if x.dtype in dtypes.INEXACT]
