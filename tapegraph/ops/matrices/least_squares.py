"""Least squares by the singular value decomposition.

`pinv(a) @ b` is the same on paper, but it and its gradient lose all their digits on a design matrix such as a
polynomial's. So the factors are applied one at a time, and the backward pass is more such solves.
"""

from dataclasses import dataclass

from tapegraph.backend import dtypes
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.matrices.factors import pinv, svd
from tapegraph.ops.matrices.linalg import adjoint


@dataclass(frozen=True)
class _Factors:
    """Constants with `a == u * s @ adjoint(v)`, and as many columns as its rank."""

    u: Tensor
    s: Tensor
    v: Tensor


def least_squares(a: Tensor, b: Tensor, cut: float) -> tuple[Tensor, int]:
    """Return the shortest x that minimises `|a @ x - b|` for two matrices, and the rank of `a`.

    Singular values up to `cut` times the largest count as 0.
    """
    u, s, vh = svd(a.detach(), full_matrices=False)
    rank, rounding = int((s > cut * s[:1]).sum()), max(a.shape) * dtypes.epsilon(a.dtype)
    if (s[rank:] > rounding * s[:1]).any():  # what is cut off then steers the rest, which `pinv` follows
        return pinv(a, cut) @ b, rank
    return _least_squares(a, b, _Factors(u[:, :rank], s[:rank], adjoint(vh[:rank]))), rank


@op(higher_order=True)
def _least_squares(a: Tensor, b: Tensor, _factors: _Factors) -> Result:
    u, s, v = _factors.u, _factors.s, _factors.v
    x = v @ (adjoint(u) @ b / s[:, None])

    def backward(gx: Tensor) -> tuple[Tensor, Tensor]:
        back, of_back = adjoint(a), _Factors(v, s, u)
        gb = _least_squares(back, gx, of_back)
        ga = -gb @ adjoint(x)
        if len(s) < a.shape[0]:  # there is a residual
            ga = ga + (b - a @ x) @ adjoint(_least_squares(a, gb, _factors))
        if len(s) < a.shape[1]:  # there is a null space
            ga = ga + _least_squares(back, x, of_back) @ adjoint(gx - back @ gb)
        return ga, gb

    return x, backward
