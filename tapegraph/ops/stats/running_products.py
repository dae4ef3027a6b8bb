"""Products along the last axis, and their derivatives. They never divide, and so are right at zeros.

They work on balanced factors, as `kernels/reductions/scans.py` explains. The powers of two are constants, so
derivatives of every order pass through unchanged.
"""

from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.reductions import scans
from tapegraph.ops.arrays.creation import ones_like
from tapegraph.ops.arrays.joining import concatenate, stack
from tapegraph.ops.elementwise.compare import isfinite, where
from tapegraph.ops.elementwise.rules import conjugated
from tapegraph.ops.naming import recorded_as


def running_products(rows: Tensor) -> Tensor:
    """`cumprod` along the last axis."""
    return recorded_as("cumprod", _forward)(rows)


def _forward(rows: Tensor) -> Result:
    return Tensor(scans.products(rows.data)), lambda gy: _to_factors(gy, conjugated(rows))


def _to_factors(gy: Tensor, rows: Tensor) -> Tensor:
    """Return the product before each factor, times the sum of `gy` weighted by the products after it.

    That sum is `totals * 2**exponents`, and each turn of the loop doubles the terms that it includes.
    """
    # A factor after the last non-zero gradient must not count, even if it is NaN.
    is_reached = (gy != 0)[..., ::-1].cumsum(-1)[..., ::-1] > 0
    factors, own, exponents = _balanced(where(is_reached | isfinite(rows), rows, 1))
    totals, spans = gy, concatenate([factors[..., 1:], ones_like(factors[..., :1])], -1)
    for reach in [2**n for n in range(max(rows.shape[-1] - 1, 0).bit_length())]:
        here, ahead, end = (..., slice(-reach)), (..., slice(reach, None)), (..., slice(-reach, None))
        near, far = totals[here], spans[here] * totals[ahead]
        of_near, of_far = exponents[here], exponents[ahead]
        top = where((far == 0) | ((near != 0) & (of_near >= of_far)), of_near, of_far)
        totals = concatenate([_ldexp(near, of_near - top) + _ldexp(far, of_far - top), totals[end]], -1)
        exponents = concatenate([top, exponents[end]], -1)
        spans = concatenate([spans[here] * spans[ahead], spans[end]], -1)
    before = concatenate([ones_like(factors[..., :1]), running_products(factors[..., :-1])], -1)
    return _ldexp(before * totals, exponents - own)


def others(rows: Tensor) -> Tensor:
    """For each element, the product of the others in its row."""
    factors, own, running = _balanced(rows)
    return _ldexp(_by_halving(factors), running[..., -1:] - own)


def _by_halving(rows: Tensor) -> Tensor:
    """`others` of balanced factors. It multiplies only neighbours, which keeps them balanced."""
    length = rows.shape[-1]
    if length <= 1:
        return ones_like(rows)
    if length % 2:
        return _by_halving(concatenate([rows, ones_like(rows[..., :1])], -1))[..., :length]
    left, right = rows[..., ::2], rows[..., 1::2]
    rest = _by_halving(left * right)
    return stack([rest * right, rest * left], -1).reshape(rows.shape)


def _balanced(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the balanced factors, the exponents that were taken out, and their running sums."""
    own, running = _exponents(rows)
    return _ldexp(rows, -own), own, running


@op
def _exponents(rows: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
    own, running = scans.balance(rows.data)
    return (Tensor(own), Tensor(running)), None


@op(higher_order=True)
def _ldexp(x: Tensor, exponents: Tensor) -> Result:
    return Tensor(scans.ldexp(x.data, exponents.data)), lambda gy: _ldexp(gy, exponents)
