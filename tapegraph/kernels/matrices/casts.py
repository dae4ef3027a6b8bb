"""Autocast's conversions. A layer's input, weight and bias share one launch."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tapegraph.backend import devices, driver, dtypes
from tapegraph.backend.common import WIDEST_ACCESS
from tapegraph.backend.devices import Array
from tapegraph.backend.dtypes import DType
from tapegraph.backend.plans import Operands, planned
from tapegraph.compiler import lazy, pointwise

_RUN, _MAX_ARRAYS = 8, 3


def together(arrays: Sequence[Array], dtype: DType) -> Sequence[Array]:
    """Return arrays of one device in a 16-bit dtype."""
    if len(arrays) > 1 and devices.device_of(arrays[0]) != devices.CPU:
        return _together(arrays, dtype)
    return [pointwise.cast(x, dtype, False) for x in arrays]


@planned
def _together(operands: Operands, dtype: DType) -> Callable[[Operands], Sequence[Array]]:
    joint = [i for i, x in enumerate(operands) if _fits(x)][:_MAX_ARRAYS]
    if len(joint) < 2:
        return lambda given: [pointwise.cast(x, dtype, False) for x in given]
    arrays, spare = [operands[i] for i in joint], _MAX_ARRAYS - len(joint)
    counts = [x.size for x in arrays] + [0] * spare
    shapes = [x.shape for x in arrays] + [(0,)] * spare
    size, arrays = sum(-(-n // _RUN) for n in counts), arrays + arrays[:spare]
    launch = _ROUND.plan(arrays, (*arrays, *counts), shape=shapes, size=size, template={"T": dtype})
    if len(joint) == len(operands):
        return lambda given: launch([*given, *given[:spare]])[: len(given)]

    def run(given: Operands) -> list[Array]:
        made = dict(zip(joint, launch([given[i] for i in joint + joint[:spare]]), strict=False))
        return [made[i] if i in made else pointwise.cast(x, dtype, False) for i, x in enumerate(given)]

    return run


def _fits(x: Array) -> bool:
    if type(x) is lazy.LazyArray:  # whose conversion is fused with what makes it
        return False
    return bool(
        x.dtype == dtypes.float32 and x.size and x.flags.c_contiguous and not x.data.ptr % WIDEST_ACCESS
    )


_ROUND = driver.Function(driver.read(Path(__file__).with_suffix(".cu")))
