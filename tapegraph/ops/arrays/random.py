"""Random tensors and dropout, all governed by `manual_seed`."""

import functools
from collections.abc import Callable

from tapegraph.backend import devices, dtypes
from tapegraph.backend.dtypes import DType, DTypeLike
from tapegraph.backend.elementwise import joined
from tapegraph.compiler import symbols
from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.training import random
from tapegraph.ops import checks
from tapegraph.ops.arrays.creation import ShapeLike, construct
from tapegraph.ops.naming import recorded_as
from tapegraph.ops.replaying import in_each_replay
from tapegraph.ops.spatial.dimensions import Form, in_dimensions
from tapegraph.utils.errors import named

_WIDEST_RANGE = 2**53


def _real_or_complex(draw: Callable[..., devices.Array], scale: float) -> Callable[..., devices.Array]:
    """Extend a draw of floats to complex dtypes, whose two parts are each a draw times `scale`."""

    def make(shape: devices.Shape, dtype: DType, device: str) -> devices.Array:
        if dtype in dtypes.COMPLEXES:
            return joined(draw((*shape, 2), dtypes.real_of(dtype), device) * scale)
        if dtype not in dtypes.FLOATS:
            raise TypeError(f"expected a float dtype, got {dtype}; randint gives integers")
        return draw(shape, dtype, device)

    return make


def _drawn(
    make: Callable[..., devices.Array],
    shape: ShapeLike,
    dtype: DTypeLike,
    device: str | None,
    is_leaf: bool,
    *settings: int,
) -> Tensor:
    """`construct`, with other numbers in each replay, and for each member of a batch."""

    def draw(shape: devices.Shape, dtype: DType, device: str) -> devices.Array:
        given = shape, dtype, device, *settings
        return in_each_replay("random", device, lambda *args: Tensor(make(*args)), *given)._array

    if (batch := local.state.batch) is None:
        return construct(draw, shape, dtype, device, is_leaf)
    return batch.drawn(lambda sizes: construct(draw, sizes + checks.shape_of(shape), dtype, device, is_leaf))


@named
def rand(
    *shape: ShapeLike, dtype: DTypeLike = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """Uniform numbers in [0, 1). The shape is `rand(2, 3)` or `rand((2, 3))`."""
    return _drawn(_real_or_complex(random.uniform, 1), checks.unpack(shape), dtype, device, requires_grad)


@named
def randn(
    *shape: ShapeLike, dtype: DTypeLike = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """Normal numbers of variance 1, real or complex. The shape is `randn(2, 3)` or `randn((2, 3))`."""
    return _drawn(
        _real_or_complex(random.normal, 0.5**0.5), checks.unpack(shape), dtype, device, requires_grad
    )


@named
def randint(
    low: int,
    high: int | None = None,
    size: ShapeLike = (),
    dtype: DTypeLike = "int64",
    device: str | None = None,
) -> Tensor:
    """Integers from `low` up to but not including `high`, or from 0 up to `low`. At most 2**53 of them."""
    first, stop = checks.integers((0, low) if high is None else (low, high), "low and high")
    if not 0 < stop - first <= _WIDEST_RANGE:
        raise ValueError(f"expected low < high, at most 2**53 apart, got {first} and {stop}")
    dtypes.resolve(dtype).type(first), dtypes.resolve(dtype).type(stop - 1)  # raises if one does not fit

    def draw(shape: devices.Shape, dtype: DType, device: str, first: int, stop: int) -> devices.Array:
        offsets = random.uniform(shape, dtypes.float64, device) * (stop - first)
        return (offsets.astype(dtypes.int64) + first).astype(dtype)

    return _drawn(draw, size, dtype, device, False, first, stop)


@named
def randperm(n: int, device: str | None = None) -> Tensor:
    """The integers from 0 up to `n`, in random order."""

    def draw(shape: devices.Shape, dtype: DType, device: str) -> devices.Array:
        return random.uniform(shape, dtype, device).argsort(kind="stable")

    return _drawn(draw, checks.integer(n, "n"), dtypes.float64, device, False)


def _drop(x: Tensor, p: float = 0.5, training: bool = True, _shared_axes: int = 0) -> Result:
    checks.require_float(x)
    checks.require_probability(p)
    if type(x._array) is symbols.Symbol and training:
        raise TypeError("a fused function cannot draw random numbers; pass a mask as an argument")
    if not training or p == 0:
        return x._view(x._array), lambda gy: gy
    y, mask = random.drop(x._array, float(p), _shared_axes)
    return Tensor(y), functools.partial(_masked, mask, float(p))


def _masked(mask: devices.Array, p: float, x: Tensor) -> Tensor:
    """Apply a mask from `random.drop`, as an op if anything records."""
    if local.state.graphs:
        return recorded_as("dropout", _drop_again)(x, p, Tensor(mask))
    return Tensor(random.drop_again(x._array, mask, p))


def _drop_again(x: Tensor, p: float, _mask: Tensor) -> Result:
    mask = _mask._array
    return Tensor(random.drop_again(x._array, mask, p)), functools.partial(_masked, mask, p)


@op(higher_order=True)
def dropout(x: Operand, p: float = 0.5, training: bool = True) -> Result:
    """In `training`, zero each element with probability `p`, and scale the rest by 1 / (1 - p)."""
    return _drop(as_tensor(x), p, training)


def _dropout(form: Form, x: Operand, p: float = 0.5, training: bool = True) -> Tensor:
    """`dropout` of whole channels of x (N, C, {axes}) or (C, {axes})."""
    return recorded_as(form.name, _drop)(form.planes(x), p, training, form.ndim)


dropout1d, dropout2d, dropout3d = (in_dimensions(_dropout, n) for n in (1, 2, 3))
