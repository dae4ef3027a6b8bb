"""`capture`: decides, for each call of a step, whether to warm it up, record it or replay it.

The first call with a new key is a *warm-up run*: a plain call, during which `StepNotes` notes what the step
depends on. The next call with that key, if those guards still hold, makes a `Replay`. A step caches up to 8
of these CUDA graphs, and each reserves the memory of a whole step.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from tapegraph.backend import copying, devices, recording
from tapegraph.backend.common import ALIGNMENT
from tapegraph.backend.devices import CPU
from tapegraph.engine import storage
from tapegraph.engine.closures import held_by
from tapegraph.engine.create import as_tensor, asarray
from tapegraph.engine.graph import Graph
from tapegraph.engine.node import LEAF
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Tensor
from tapegraph.transforms.own_copies import standing_for_arrays
from tapegraph.transforms.replay import Replay
from tapegraph.transforms.step_notes import StepNotes
from tapegraph.utils.trees import leaves_of, map_leaves

P = ParamSpec("P")
R = TypeVar("R")

_MAX_REPLAYS, _MAX_WARM_UPS = 8, 32


def capture(step: Callable[P, R]) -> Callable[..., R]:
    """`step`, replayed as one CUDA graph on a GPU, and called on a CPU. Also a decorator.

    Each call has the effect of one plain call on tensors, gradients, optimizers and random numbers, and
    returns copies. The first call with new shapes, other arguments, modes or autocast runs plainly, and the
    second records. Python values from elsewhere are frozen then, but an optimizer's settings stay live.

    >>> import tapegraph as tg
    >>> tenfold = tg.capture(lambda x: 10 * x)
    >>> [y.item() for y in [tenfold(tg.tensor(n)) for n in (1, 2, 3)]]
    [10, 20, 30]
    """
    if not callable(step):
        raise TypeError(f"capture: expected a function, got {type(step).__name__}")
    cache = StepCache(_warm_up, _record)

    @functools.wraps(step, updated=())
    def captured(*args: Any, **kwargs: Any) -> Any:
        call = StepCall(step, args, kwargs)
        return call(call.inputs) if is_nested() else cache(call)

    return captured


def is_nested() -> bool:
    """Return whether an outer graph, step or `vmap` needs a call's ops, so that it must be a plain one."""
    return bool(local.state.graphs) or local.state.batch is not None or recording.local.step is not None


class Recorded(NamedTuple):
    is_valid: Callable[[], bool]
    replay: Callable[["StepCall"], Any]  # gives the results


def never() -> bool:
    """The `is_valid` of a recording that serves only the call that made it."""
    return False


class StepCache:
    """The warm-up runs and the recordings of one step. `warm_up` returns a run's notes and results."""

    def __init__(
        self,
        warm_up: Callable[["StepCall"], tuple[StepNotes, Any]],
        record: Callable[["StepCall", StepNotes], Recorded],
    ) -> None:
        self._warm_up, self._record, self._lock = warm_up, record, threading.RLock()
        self._recordings: list[tuple[Hashable, Recorded]] = []  # the last used comes first
        self._warm_ups: list[tuple[Hashable, StepNotes]] = []

    def __call__(self, call: "StepCall") -> Any:
        if call.device == CPU:  # where threads may run a step side by side
            return self._run(call)
        with self._lock, devices.use(call.device):  # a recording has one set of buffers
            if (last := self._recordings) and last[0][0] == call.key and last[0][1].is_valid():
                results = last[0][1].replay(call)  # the usual case, with no search
            else:
                results = self._run(call)
        call.write_back()
        return results

    def _run(self, call: "StepCall") -> Any:
        recordings, warm_ups = self._recordings, self._warm_ups
        found = _find_and_promote(recordings, call.key, lambda each: each.is_valid())
        if found is None and (notes := _find_and_promote(warm_ups, call.key, StepNotes.guards_hold)):
            del recordings[_MAX_REPLAYS - 1 :]
            del warm_ups[0]  # `_find_and_promote` has put it first
            found = self._record(call, notes)
            if found.is_valid is not never:
                recordings.insert(0, (call.key, found))
        if found is not None:
            return found.replay(call)
        notes, results = self._warm_up(call)
        if _is_replayable(notes, call.inputs):
            notes.settle()
            notes.run.used.clear()
            warm_ups[:] = [(call.key, notes), *warm_ups[: _MAX_WARM_UPS - 1]]
        return results


class StepCall:
    """One call of a step.

    `inputs` is the tensors whose values may differ between replays, and `key` is everything that must be the
    same.
    """

    def __init__(self, step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._step, self._arguments = step, (args, kwargs)
        given = leaves_of([*args, *kwargs.values()]) if args or kwargs else []
        first = next(filter(_has_device, given), None)
        if first is None:
            self.device = devices.get_default_device()
        else:
            self.device = first._device if isinstance(first, Tensor) else devices.device_of(first)
        is_usual = not given or {Tensor, devices.gpu_array}.issuperset(map(type, given))
        if not is_usual and self.device != CPU and any(map(_is_foreign, given)):  # no replay could follow it
            self._arguments = args, kwargs = map_leaves(
                lambda x: asarray(x).data if _is_foreign(x) else x, self._arguments
            )
        self.has_only_host_arrays = first is None and any(map(devices.is_array, given))
        self.inputs: list[Tensor] = []
        self._places: dict[int, int] = {}  # by id
        self.from_arrays: list[int] = []  # the places of the inputs that came as raw arrays
        self._host_arrays: list[tuple[np.ndarray[Any, Any], Tensor]] = []
        self.key = (
            self.device,
            local.state.precision,
            local.state.is_numpy_code,
            local.state.closure_filter,
            *map(self._describe, args),
            self._describe(kwargs) if kwargs else None,
        )

    def _describe(self, value: Any) -> Hashable:
        if (is_tensor := isinstance(value, Tensor)) and value._kind == LEAF:  # whose gradient is its own
            return LEAF, value._key
        if is_tensor or devices.is_array(value):
            if (place := self._places.setdefault(id(value), len(self.inputs))) == len(self.inputs):
                self.inputs.append(value if is_tensor else as_tensor(value, self.device))
                if not is_tensor:
                    self.from_arrays.append(place)
                if isinstance(value, np.ndarray):
                    self._host_arrays.append((value, self.inputs[place]))
            x = self.inputs[place]
            return place, is_tensor, x._array.shape, x._array.dtype, x._device
        if isinstance(value, dict):
            return type(value), *[(key, self._describe(each)) for key, each in value.items()]
        if isinstance(value, list | tuple):
            return type(value), *map(self._describe, value)
        if not isinstance(value, Hashable):
            raise TypeError(
                "capture: expected tensors, arrays, hashable values, and lists, tuples and dicts of those, "
                f"got {type(value).__name__}"
            )
        return type(value), repr(value) if isinstance(value, float | complex | np.inexact) else value

    def write_back(self) -> None:
        """Pass on the step's writes to the NumPy arrays that were uploaded for it."""
        for array, x in self._host_arrays:
            if storage.version_of(x._array):
                array[...] = x.numpy()

    def __call__(self, inputs: list[Tensor]) -> Any:
        args, kwargs = map_leaves(
            lambda x: inputs[self._places[id(x)]] if id(x) in self._places else x, self._arguments
        )
        stand_ins = [inputs[place] for place in self.from_arrays]
        with standing_for_arrays(stand_ins, len(stand_ins) == len(inputs)):
            return self._step(*args, **kwargs)


def _warm_up(call: StepCall) -> tuple[StepNotes, Any]:
    """Make a plain call, on arguments that are laid out as a replay's are.

    A layout decides the order of sums. A resumed run warms up where an unbroken one replays, and must get
    the same bits.
    """
    inputs = [x if has_replay_layout(x) else Tensor(copying.copy(x._array)) for x in call.inputs]
    notes = StepNotes(call.device)
    with notes.collecting():
        results = call(inputs)
    for x, own in zip(call.inputs, inputs, strict=True):
        if own is not x and storage.version_of(own._array):
            x.assign(own)
    return notes, map_leaves(copied, results)


def _record(call: StepCall, warm_up: StepNotes) -> Recorded:
    replay = Replay(call, call.inputs, warm_up)
    return Recorded(replay.is_valid, lambda call: map_leaves(copied, replay(call.inputs)))


def has_replay_layout(x: Tensor) -> bool:
    return x._device == CPU or (x._array._c_contiguous and not x._array.data.ptr % ALIGNMENT)


def _is_foreign(value: Any) -> bool:
    is_ours = isinstance(value, Tensor | int | float | type) or devices.is_array(value) or np.isscalar(value)
    return not is_ours and devices.is_array_like(value)


def _has_device(value: Any) -> bool:
    return isinstance(value, Tensor) or devices.is_gpu_array(value)


def _find_and_promote(
    entries: list[tuple[Hashable, R]], key: Hashable, is_valid: Callable[[R], bool]
) -> R | None:
    """Return the first valid entry with that key, or None, and move it to the front."""
    for place, (own, entry) in enumerate(entries):
        if own == key and is_valid(entry):
            entries.insert(0, entries.pop(place))
            return entry
    return None


def _is_replayable(notes: StepNotes, inputs: list[Tensor]) -> bool:
    run = notes.run
    if not run.devices - {CPU}:
        return notes.script is not None
    written = [array for each in notes.written if (array := each()) is not None]
    found = run.devices | {x.device for x in inputs} | set(map(devices.device_of, written))
    if found != {run.device}:
        raise RuntimeError(
            "capture: expected a step's arguments, writes and random draws to be on one GPU, "
            f"got {sorted(found)}. Move the arguments before the call, or pass NumPy arrays"
        )
    return True


def copied(result: Any) -> Any:
    if isinstance(result, Tensor):
        return Tensor(copying.copy(result._array))
    if devices.is_array(result):
        return result.copy()
    if not isinstance(result, Graph) and next(held_by(result, {}), None) is not None:
        raise TypeError(f"capture: expected results in lists, tuples or dicts, got a {type(result).__name__}")
    return result
