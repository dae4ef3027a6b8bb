"""Sampling images at scattered points, by B-splines.

Sampling is linear in the image, and its derivative along a coordinate is a sampling by the differentiated
spline. So it and its adjoint, spreading, are each other's backward, which gives derivatives of every order.
"""

from tapegraph.backend import dtypes
from tapegraph.backend.devices import Shape
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.sampling import sampling as kernels
from tapegraph.kernels.sampling.sampling import BORDERS, MAX_DIMS, MAX_ORDER, Spline
from tapegraph.ops import checks
from tapegraph.ops.arrays.joining import stack


def sample(x: Tensor, coordinates: Tensor, order: int, border: str) -> Tensor:
    """Evaluate the B-spline with coefficients x (N, *lengths, C) at coordinates (axes, N, *points).

    The result is (N, *points, C). Pixels lie at whole coordinates, order 0 takes the nearest one, and order 1
    is linear. `border` extends the image: "nearest" repeats its edge, "mirror" turns at the edge pixel's
    centre and "reflect" at its outer side, and "wrap" is periodic. "bounded" is "mirror" between the edge
    pixels' centres, and 0 beyond them. A point with a NaN coordinate gives 0, and has no gradient.
    """
    checks.require_float(x)
    checks.require_float(coordinates, "coordinates")
    checks.require_choice(order, "order", range(MAX_ORDER + 1))
    checks.require_choice(border, "border", BORDERS)
    dims = x.ndim - 2
    if not 1 <= dims <= MAX_DIMS or 0 in x.shape[1:-1] or coordinates.shape[:2] != (dims, len(x)):
        raise ValueError(
            f"expected an input (N, ..., C) with 1 to {MAX_DIMS} spatial axes, none empty, and coordinates "
            f"(axes, N, ...), got {x.shape} and {coordinates.shape}"
        )
    points = _widened(coordinates).flatten(2) if coordinates.ndim > 2 else _widened(coordinates)[..., None]
    y = _sample(_widened(x), points, int(order), border, (0,) * dims)
    return y.reshape(*coordinates.shape[1:], x.shape[-1]).astype(x.dtype, copy=False)


def _widened(x: Tensor) -> Tensor:
    return x.astype(dtypes.float32) if x.dtype in dtypes.HALVES else x


@op(higher_order=True)
def _sample(x: Tensor, coordinates: Tensor, order: int, border: str, derivatives: Shape) -> Result:
    spline, shape = Spline(order, border, derivatives), x.shape
    return Tensor(kernels.sample(x._array, coordinates._array, spline)), (
        lambda gy: _spread(gy, coordinates, *spline, shape),
        lambda gy: _to_coordinates(x, gy, coordinates, spline),
    )


@op(higher_order=True)
def _spread(
    y: Tensor, coordinates: Tensor, order: int, border: str, derivatives: Shape, shape: Shape
) -> Result:
    spline = Spline(order, border, derivatives)
    return Tensor(kernels.spread(y._array, coordinates._array, spline, shape)), (
        lambda gx: _sample(gx, coordinates, *spline),
        lambda gx: _to_coordinates(gx, y, coordinates, spline),
    )


def _to_coordinates(x: Tensor, y: Tensor, coordinates: Tensor, spline: Spline) -> Tensor:
    """Return the gradient of the dot product of `y` and the samples of `x`."""
    order, border, derivatives = spline
    slopes = []
    for axis in range(len(derivatives)):
        further = tuple([count + (i == axis) for i, count in enumerate(derivatives)])
        slopes.append((_sample(x, coordinates, order, border, further) * y).sum(-1))
    return stack(slopes)
