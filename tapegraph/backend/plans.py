"""The one launch path, and the one cache of plans behind it.

Planning a launch can cost the host more than the launch costs the GPU. So every launch of our kernels,
cuBLAS, cuDNN and cuFFT is written as a planner, which does the checks and the arithmetic on shapes, and
returns a *plan*: a function of the operands that only allocates and launches.

    @planned
    def scale(operands, block):
        x, _ = operands  # an array and a number
        return _SCALE.plan(operands, shape=x.shape, block=block)

    (y,) = scale((x, 2.0), 256)

The planner runs again only if a setting differs, or an operand's type, or an array's shape, strides,
alignment, dtype or device. A plan must not keep its operands, nor depend on a number's value.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import numpy as np

from tapegraph.backend import devices, recording
from tapegraph.backend.common import WIDEST_ACCESS
from tapegraph.backend.devices import Shape
from tapegraph.backend.recording import Recording

P = ParamSpec("P")
R = TypeVar("R")
Operands: TypeAlias = Sequence[Any]  # arrays, numbers and None
Key: TypeAlias = tuple[Any, ...]

MAX_PLANS = 2**13  # in one thread
WIDEST_PACK = WIDEST_ACCESS // 2  # elements
_MAX_FLAT_SIZE = 2**30  # so that an `int` can count its elements
_NUMBERS = {bool, int, float, complex, type(None)}


class _Cache(dict[Key, Any]):
    """One thread's plans. Unlike a plain dict, it can be held weakly."""


class _Local(threading.local):
    """Each thread has its own plans, because they hold a launch's parameters and a library's handle."""

    def __init__(self) -> None:
        self.plans = _Cache()


_local = _Local()


class Limit:
    """A bound, over all threads, on a planner's plans. It drops the one that was used longest ago."""

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self._recent: collections.OrderedDict[tuple[int, Key], weakref.ref[_Cache]] = (
            collections.OrderedDict()
        )

    def note_use(self, plans: _Cache, key: Key) -> None:
        with self._lock:
            self._recent[entry := (id(plans), key)] = weakref.ref(plans)
            self._recent.move_to_end(entry)
            while len(self._recent) > self._count:
                (_, oldest), owner = self._recent.popitem(last=False)
                if (cache := owner()) is not None:
                    cache.pop(oldest, None)


def planned(
    planner: Callable[Concatenate[Operands, P], Callable[[Operands], R]], limit: Limit | None = None
) -> Callable[Concatenate[Operands, P], R]:
    """Turn `planner(operands, *settings)` into a function of the same arguments that runs its plan.

    `limit` is for plans that hold much memory.
    """

    # This runs for every launch, so the common cases are written out and call no other function.
    @functools.wraps(planner)
    def launch(operands: Operands, /, *settings: Any) -> Any:
        gpu_array, plans, described = devices.gpu_array, _local.plans, [planner, settings]
        for x in operands:
            if (kind := type(x)) is gpu_array:
                memory = x.data
                described += x.shape, x.strides, x.dtype, memory.ptr % WIDEST_ACCESS, memory.device_id
            elif kind is np.ndarray:
                described += x.shape, x.strides, x.dtype
            else:
                described.append(kind if kind in _NUMBERS or not hasattr(x, "strides") else _describe(x))
        try:
            plan = plans.get(key := tuple(described))
        except TypeError:  # a setting cannot be hashed, so its plan serves this call alone
            key, plan = (), _make_plan(planner, operands, settings)
        if plan is None:
            plan = _add_plan(key, planner, operands, settings)
        if limit is not None:
            limit.note_use(plans, key)
        if recording.local.step is not None and (step := recording.capturing()):
            _keep_for_replay(step, plan, operands)
        return plan(operands)

    return launch  # type: ignore[return-value]


def planned_for_any_size(
    planner: Callable[..., Callable[[Operands, Shape, int], R]], otherwise: Callable[..., R]
) -> Callable[..., R]:
    """Like `planned`, for elementwise work on *flat* operands: row-major GPU arrays of one shape, or 0-d.

    One plan serves those at every size, so shapes that keep changing cost no planning. The planner's first
    setting says whether the size is a multiple of `WIDEST_PACK` and all is aligned, and its plan gets the
    shape and the size after the operands. A call with any other operands goes to `otherwise`.
    """

    def launch(operands: Operands, /, *settings: Any) -> Any:
        described: list[Any] = [planner, settings]
        lead: Any = None
        odd = 0
        for x in operands:
            if type(x) is not devices.gpu_array:
                if type(x) not in _NUMBERS:
                    return otherwise(operands, *settings)
                described.append(type(x))
            elif x._c_contiguous and (x.shape == lead.shape if lead is not None else x.ndim):
                lead = x
                odd |= x.data.ptr
                described.append(x.dtype)
            elif x.ndim:
                return otherwise(operands, *settings)
            else:
                described.append((x.dtype,))
        if lead is None or not 0 < (size := lead.size) <= _MAX_FLAT_SIZE:
            return otherwise(operands, *settings)
        is_wide = not (odd % WIDEST_ACCESS or size % WIDEST_PACK)
        if (plan := _local.plans.get(key := (is_wide, lead.data.device_id, *described))) is None:
            plan = _add_plan(key, planner, operands, (is_wide, *settings))
        if recording.local.step is not None and (step := recording.capturing()):
            _keep_for_replay(step, plan, operands)
        return plan(operands, lead.shape, size)

    return launch


def _add_plan(key: Key, planner: Any, operands: Operands, settings: tuple[Any, ...]) -> Any:
    if len(_local.plans) >= MAX_PLANS:
        _local.plans.clear()
    plan = _local.plans[key] = _make_plan(planner, operands, settings)
    return plan


def _describe(x: Any) -> Any:
    """Return the part of a key for a NumPy scalar, or for an array of a subclass."""
    if isinstance(x, devices.VirtualArray):
        return []  # which cannot be hashed, since a plan for it belongs to its trace
    if devices.is_gpu_array(x):
        return x.shape, x.strides, x.dtype, x.data.ptr % WIDEST_ACCESS, x.data.device_id
    return (type(x), x.shape, x.strides, x.dtype) if isinstance(x, np.ndarray | np.generic) else type(x)


def _make_plan(planner: Any, operands: Operands, settings: tuple[Any, ...]) -> Any:
    """Run the planner on the operands' device, and return a plan that runs there too."""
    device = next((devices.device_of(x) for x in operands if devices.is_gpu_array(x)), devices.CPU)
    with devices.use(device):
        plan = planner(operands, *settings)
    if device == devices.CPU or devices.gpu_count() == 1:
        return plan

    def on_its_device(*given: Any) -> Any:
        with devices.use(device):
            return plan(*given)

    return on_its_device


def _keep_for_replay(step: Recording, plan: Any, operands: Operands) -> None:
    """Keep alive what a captured launch needs, since a CUDA graph holds only addresses.

    That is the plan, with a library's descriptors and workspace, and operands such as a table of windows.
    """
    step.kept[id(plan)] = plan
    step.used += [weakref.ref(devices.owner_of(x)) for x in operands if devices.is_gpu_array(x)]
