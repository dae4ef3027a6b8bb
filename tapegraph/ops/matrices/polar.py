"""The nuclear norm, and its gradient: the polar factor `U @ Vh` of the SVD.

Both are smooth where singular values repeat, though U and Vh each have no derivative there. So the polar
factor is an op of its own, whose derivative divides only by sums of singular values.
"""

from tapegraph.backend import linalg as kernels
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays.creation import eye
from tapegraph.ops.elementwise.compare import keep
from tapegraph.ops.matrices.linalg import adjoint


@op(higher_order=True)
def nuclear_norm(a: Tensor) -> Result:
    """The sum of the singular values. One that is 0 adds nothing to the gradient."""
    factors = _Factors(a)
    return factors.s.sum(-1), lambda gy: gy[..., None, None] * _polar(a, factors)


def polar(a: Tensor) -> Tensor:
    """The nearest matrix with orthonormal rows or columns."""
    return _polar(a, _Factors(a))


class _Factors:
    """The reduced SVD of one matrix, as constants."""

    def __init__(self, a: Tensor) -> None:
        self.u, self.s, self.vh = map(Tensor, kernels.call("svd", a.data, full_matrices=False))


@op(higher_order=True)
def _polar(a: Tensor, _factors: _Factors) -> Result:
    y = keep(_factors.u, _factors.s[..., None, :] != 0) @ _factors.vh

    def backward(gy: Tensor) -> Tensor:
        if a.shape[-2] < a.shape[-1]:
            return adjoint(_to_tall(adjoint(a), adjoint(y), adjoint(gy), _factors.u, _factors.s))
        return _to_tall(a, y, gy, adjoint(_factors.vh), _factors.s)

    return y, backward


def _to_tall(a: Tensor, q: Tensor, gq: Tensor, v: Tensor, s: Tensor) -> Tensor:
    """Return the gradient of `a = q @ h`, for the Hermitian `h` with eigenvectors `v` and values `s`."""
    h, within = adjoint(q) @ a, adjoint(q) @ gq
    ga = q @ _lyapunov(h, within - adjoint(within), v, s)
    if a.shape[-2] == a.shape[-1]:
        return ga
    inverse = _lyapunov(h, 2 * eye(a.shape[-1], dtype=a.dtype, device=a.device), v, s)
    return ga + (gq - q @ within) @ inverse


@op(higher_order=True)
def _lyapunov(h: Tensor, c: Tensor, v: Tensor, s: Tensor) -> Result:
    """The x with `h @ x + x @ h == c`. `v` and `s` are the eigenvectors and values of `h`."""
    x = v @ (adjoint(v) @ c @ v / (s[..., None] + s[..., None, :])) @ adjoint(v)

    def backward(gx: Tensor) -> tuple[Tensor, Tensor]:
        gc = _lyapunov(h, gx, v, s)
        return -(gc @ adjoint(x) + adjoint(x) @ gc), gc

    return x, backward
