"""`checkpoint`: records a function's ops as usual, but drops their closures, to make them again later."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from tapegraph.engine import source, writes
from tapegraph.engine.closures import held_by
from tapegraph.engine.graph import Graph
from tapegraph.engine.journal import Journal
from tapegraph.engine.record import Backward, Deferred, Definition, Input, Output, Record
from tapegraph.engine.state import local, recording_on
from tapegraph.engine.tensor import CONSTANT, LEAF, Tensor, new_key
from tapegraph.engine.trees import leaves_of, map_leaves
from tapegraph.kernels import copying, devices, dtypes
from tapegraph.kernels.devices import Array
from tapegraph.kernels.elementwise import widen

P = ParamSpec("P")
R = TypeVar("R")

_Firsts = dict[int, tuple[int, int]]  # by key in a second run: the key and the kind in the first

_BINS = 1021  # a prime, so that no axis of a result lines up with them


def checkpoint(f: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """`f(*args, **kwargs)`, keeping only its arguments for backward, which runs it again.

    Gradients also reach what `f` closes over. The second run has the same random draws, finds modules and
    buffers as the first did, and leaves them unchanged. If it does anything else, backward raises.

    >>> import tapegraph as tg
    >>> float(tg.grad(lambda x: checkpoint(tg.sin, x * x))(0.0))
    0.0
    """
    if not callable(f):
        raise TypeError(
            f"checkpoint: expected a function and then its arguments, got {type(f).__name__} first"
        )
    graphs = local.state.graphs
    if not graphs:
        return f(*args, **kwargs)
    call, lengths = _Call(f, (args, kwargs), graphs), [len(graph.tape) for graph in graphs]
    with call.journal.keeping():
        result = f(*args, **kwargs)
    call.defer([graph.tape[n:] for graph, n in zip(graphs, lengths, strict=True)], result)
    return result


class _Op(NamedTuple):
    """What a second run must repeat of a record."""

    definition: Definition
    inputs: Sequence[Input]
    outputs: Sequence[Output]
    kind: int

    @classmethod
    def of(cls, record: Record) -> "_Op":
        return cls(record._definition, record._inputs, record._outputs, record._kind)

    @property
    def outline(self) -> list[Any]:
        """All but the keys: the op, the shapes and dtypes, and which inputs need a gradient."""
        shapes = [each[1:3] for each in (*self.inputs, *self.outputs)]
        return [self.definition.name, shapes, [each[-1] for each in self.inputs]]


class _Echo(Graph):
    """Records a second run. It tracks what the first graph did then, whatever has been frozen since."""

    def __init__(self, keys: set[int], tracks_new_leaves: bool) -> None:
        super().__init__()
        self._keys, self._tracks_leaves, self.tracks_new_leaves = keys, False, tracks_new_leaves
        self.start = new_key()
        self.operands: dict[int, weakref.ref[Tensor]] = {}
        self.firsts: _Firsts = {}  # filled when the run has ended

    def _tracks(self, x: Tensor) -> bool:
        self.operands[id(x)] = weakref.ref(x)
        return x._key in self._keys or (self.tracks_new_leaves and x._kind == LEAF and x._key > self.start)


class _Call:
    def __init__(self, f: Callable[..., Any], arguments: Any, graphs: Sequence[Graph]) -> None:
        self._f, self._arguments = f, map_leaves(_snapshot, arguments)
        self._where = source.here(())
        self._tracks_leaves = [
            graph._tracks_leaves or getattr(graph, "tracks_new_leaves", False) for graph in graphs
        ]
        # Inside another checkpoint's second run, tensors will take the keys that they had in its first.
        self._renamed: _Firsts = getattr(graphs[0], "firsts", {})
        self._start, self._clock = new_key(), writes.clock
        self.journal = Journal()

    def defer(self, tapes: list[list[Record]], result: Any) -> None:
        self._ops = [list(map(_Op.of, tape)) for tape in tapes]
        self._closures: list[list[Backward | Deferred]] = [[] for _ in tapes]
        self._sums = _sums_of(result) if any(tapes) else []
        given = [
            x for x in leaves_of(self._arguments) if isinstance(x, Tensor) and not self.journal.wrote(x._data)
        ]
        for which, tape in enumerate(tapes):
            for place, record in enumerate(tape):
                if record.backward is not None:
                    older = [
                        x for _, x in held_by(record.backward, {}) if x is not None and x._key < self._start
                    ]
                    record.backward = Deferred(
                        functools.partial(self._closure, which, place), [*older, *given]
                    )
        self.journal.forget_freed_memory()

    def _closure(self, which: int, place: int) -> Backward | Deferred:
        """Each is handed over once, so that even a retained graph holds none between passes."""
        if len(self._closures[which]) <= place:
            self._closures[which] = [record.backward for record in self._run_again()[which].tape]
        del self._closures[which][place + 1 :]
        return self._closures[which].pop()

    def _run_again(self) -> list[_Echo]:
        echoes = [
            _Echo({self._now(each[0])[0] for op in ops for each in op.inputs if each[-1]}, tracks_leaves)
            for ops, tracks_leaves in zip(self._ops, self._tracks_leaves, strict=True)
        ]
        args, kwargs = map_leaves(_snapshot, self._arguments)
        with self.journal.rewound():
            self._require_unwritten(
                [x for x in leaves_of(self._arguments) if isinstance(x, Tensor)], self._clock
            )
            clock = writes.clock
            with recording_on(tuple(echoes)):
                result = self._f(*args, **kwargs)
            operands = [x for echo in echoes for each in echo.operands.values() if (x := each()) is not None]
            self._require_unwritten([x for x in operands if writes.stamp_of(x._data) <= clock], self._clock)
            sums = _sums_of(result)
        firsts = self._pair_keys(echoes)
        if len(sums) != len(self._sums) or not all(map(_agree, sums, self._sums)):
            raise self._differed("it gave other values")
        # The closures' tensors take the first run's keys, which is what gives second derivatives.
        held = [
            x for _, x in held_by([r.backward for echo in echoes for r in echo.tape], {}) if x is not None
        ]
        for x in {id(x): x for x in operands + held}.values():
            x._key, kind = firsts.get(x._key, (x._key, CONSTANT))
            x._kind |= kind
        echoes[0].firsts.update(firsts)
        return echoes

    def _pair_keys(self, echoes: list[_Echo]) -> _Firsts:
        firsts: _Firsts = {}
        for echo, ops in zip(echoes, self._ops, strict=True):
            for again, op in zip(map(_Op.of, echo.tape), ops, strict=False):
                name = again.definition.name
                if again.outline != op.outline:
                    other = (
                        "with other inputs"
                        if name == op.definition.name
                        else f"in place of {op.definition.name}"
                    )
                    raise self._differed(f"it ran {name} {other}")
                for (key, *_), (old, *_, is_needed) in zip(again.inputs, op.inputs, strict=True):
                    first = self._now(old)
                    known = firsts.setdefault(key, first)[0] if is_needed and key > echo.start else key
                    if is_needed and known != first[0]:
                        raise self._differed(f"it gave another tensor to {name}")
                for (key, _, dtype), (old, *_) in zip(again.outputs, op.outputs, strict=True):
                    first_key, kind = firsts.get(key, self._now(old))
                    firsts[key] = first_key, kind | op.kind * (dtype in dtypes.FLOATS)
            if len(echo.tape) != len(ops):
                raise self._differed(f"it recorded {len(echo.tape)} ops, not {len(ops)}")
        return firsts

    def _now(self, key: int) -> tuple[int, int]:
        return self._renamed.get(key, (key, CONSTANT))

    def _require_unwritten(self, tensors: list[Tensor], since: int) -> None:
        if (array := writes.find_written(tensors, since)) is not None:
            raise RuntimeError(
                f"checkpoint needs a tensor of shape {array.shape} that has been written in place since. "
                "Run backward before the write (an optimizer's step is one), or write to a copy. "
                f"It was called {self._where}"
            )

    def _differed(self, how: str) -> RuntimeError:
        return RuntimeError(
            f"checkpoint: when the function ran again, {how}. Pass what changes as an argument (a lambda "
            "made in a loop sees only the loop's last values), and draw random numbers with tapegraph. "
            f"It was called {self._where}"
        )


def _snapshot(value: Any) -> Any:
    """Nothing would see a raw array change."""
    if not devices.is_array(value):
        return value
    with devices.use(devices.device_of(value)):
        return value.copy()


def _sums_of(result: Any) -> list[tuple[Array, float]]:
    """A few partial sums of each float tensor in `result`, with their precision. They stay on its device."""
    found = []
    for array, x in held_by(result, {}):
        if x is not None and array.dtype in dtypes.FLOATS:
            with devices.use(x.device), np.errstate(all="ignore"):
                flat, whole = copying.reshape(widen(array), (array.size,)), array.size // _BINS * _BINS
                parts = [flat[:whole].reshape(-1, _BINS).sum(0), flat[whole:]]
                found.append((devices.xp_on(x.device).concatenate(parts), dtypes.epsilon(array.dtype) ** 0.5))
    return found


def _agree(got: tuple[Array, float], expected: tuple[Array, float]) -> bool:
    """To within rounding, since a user's kernel may add in any order."""
    a, b = devices.to_host(got[0]), devices.to_host(expected[0])
    limit = expected[1] * np.abs(b[np.isfinite(b)]).max(initial=0)
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=limit, equal_nan=True)
