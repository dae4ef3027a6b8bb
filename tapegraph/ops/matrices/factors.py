"""Matrix factorisations and determinants. Leading axes are a batch."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import dtypes, recording
from tapegraph.backend import linalg as kernels
from tapegraph.backend.devices import CPU, Array
from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.record import Backward
from tapegraph.engine.state import is_tracked, no_grad
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.ops import checks
from tapegraph.ops.arrays.arranging import as_diagonal, diagonal, tril, triu
from tapegraph.ops.arrays.creation import arange, eye, zeros, zeros_like
from tapegraph.ops.arrays.joining import concatenate
from tapegraph.ops.elementwise.compare import keep, where
from tapegraph.ops.elementwise.complex_numbers import is_complex
from tapegraph.ops.elementwise.rules import conjugated
from tapegraph.ops.matrices.cofactors import cofactors
from tapegraph.ops.matrices.linalg import adjoint
from tapegraph.ops.matrices.polar import polar
from tapegraph.ops.matrices.solving import inv, matrices, solve
from tapegraph.ops.members import per_member
from tapegraph.ops.operands import rounded_as
from tapegraph.utils.errors import named

_ARBITRARY_TOLERANCE = 1e-3
_RCOND = 1e-15  # NumPy's default, which cuts off nothing but rounding
_MAX_WRITTEN_OUT = 3  # rows of a determinant
_EIG_TOLERANCE = 1e-9  # dividing float64's rounding by this leaves a gradient 7 digits


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Eig(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _diagonals(x: Tensor) -> Tensor:
    return diagonal(x, 0, -2, -1)


def from_lower_triangle(lower: Tensor) -> Tensor:
    """The Hermitian matrix that has this lower triangle."""
    below = tril(lower, -1)
    return below + adjoint(below) + as_diagonal(_diagonals(lower).real)


def _skew(x: Tensor) -> Tensor:
    return x - adjoint(x)


def _is_unused(gvalues: Tensor | None, *gvectors: Tensor) -> Tensor:
    """Return, for each value, whether the result depends neither on it nor on its columns of the vectors.

    A gradient of 0 for the vectors alone shows too little, since `u * s @ vh` gives that where s is 0. An
    element of that product may give 0 for all the values too. So then none counts as unused.
    """
    is_unused = functools.reduce(operator.and_, [(each == 0).all(-2) for each in gvectors])
    if gvalues is None:
        return is_unused
    is_unused = is_unused & (gvalues == 0)
    return is_unused & ~is_unused.all(-1, keepdims=True)


def _over(x: Tensor, divisor: Tensor, is_unused: Tensor) -> Tensor:
    """`x / divisor`, where dividing by 0 does no harm to a part that the result does not use."""
    is_skipped = is_unused & (divisor == 0)
    return keep(x, ~is_skipped) / where(is_skipped, 1, divisor)


def _over_gaps(x: Tensor, values: Tensor, is_unused: Tensor) -> Tensor:
    """x[i, j] / (values[j] - values[i]), and 0 on the diagonal. A repeat that is used gives no number."""
    same = eye(values.shape[-1], dtype=bool, device=x.device)
    return _over(x, values[..., None, :] - values[..., None], same | _both(is_unused))


def _both(mask: Tensor) -> Tensor:
    return mask[..., None] & mask[..., None, :]


def _require_indifferent(dependence: Tensor, gradients: list[Tensor], what: str) -> None:
    """Raise if the gradient depends on a factorisation's arbitrary choice, such as a vector's phase."""
    with no_grad():
        scale = max([0, *(abs(each.data).max().item() for each in gradients if each.size)])
        if (abs(dependence.data) > _ARBITRARY_TOLERANCE * scale).any():
            raise RuntimeError(f"the result depends on {what}, which is arbitrary and has no derivative")


@named
def cholesky(a: Operand, *, upper: bool = False) -> Tensor:
    """The lower triangular L with `L @ conj(L).T == a`, for a positive definite `a`; or L's adjoint.

    It reads only the lower triangle, or with `upper` the upper one, so the other has gradient 0.
    """
    a = as_tensor(a)
    square = matrices(a)
    factor = _cholesky(from_lower_triangle(adjoint(square) if upper else square))
    return rounded_as(adjoint(factor) if upper else factor, a)


@op(higher_order=True)
def _cholesky(a: Tensor) -> Result:
    y = Tensor(kernels.call("cholesky", a.data))

    def backward(gy: Tensor) -> Tensor:
        upper = adjoint(y)
        return solve(upper, adjoint(solve(upper, from_lower_triangle(upper @ gy)))) / 2

    return y, backward


@named
def eigh(a: Operand, UPLO: str = "L") -> Eigh:
    """The rising eigenvalues of a Hermitian matrix, and its eigenvectors as columns.

    It reads only the triangle that `UPLO` names, "L" or "U", so the other has gradient 0.
    """
    checks.require_choice(UPLO.upper(), "UPLO", ("L", "U"))
    a = as_tensor(a)
    square, triangle = matrices(a), UPLO.upper()
    found = _eigh(from_lower_triangle(square if triangle == "L" else adjoint(square)), triangle)
    return Eigh(*(rounded_as(each, a) for each in found))


@op(higher_order=True)
def _eigh(a: Tensor, _triangle: str) -> tuple[tuple[Tensor, Tensor], Backward]:
    w, v = map(Tensor, kernels.call("eigh", a.data, UPLO=_triangle))

    def backward(gw: Tensor | None, gv: Tensor | None) -> Tensor:
        middle = as_diagonal(zeros_like(w) if gw is None else gw)
        if gv is not None:
            turns = _skew(adjoint(v) @ gv) / 2
            if is_complex(v):
                _require_indifferent(_diagonals(turns), [gv], "the phase of an eigenvector")
            middle = middle + _over_gaps(turns, w, _is_unused(gw, gv))
        return v @ middle @ adjoint(v)

    return (w, v), backward


def eig(a: Tensor) -> Eig:
    """`np.linalg.eig`, which like NumPy works in double precision. A GPU's matrices go to the host."""
    square = matrices(a)
    found = _eig(square.astype(dtypes.promote(square.dtype, dtypes.float64), copy=False))
    dtype = dtypes.promote(square.dtype, dtypes.complex64) if is_complex(found[0]) else square.dtype
    return Eig(*(each.astype(dtype, copy=False) for each in found))


@op(higher_order=True)
def _eig(a: Tensor) -> tuple[tuple[Tensor, Tensor], Backward]:
    values, vectors = np.linalg.eig(matrix := a.numpy().copy())
    w, v = (as_tensor(np.ascontiguousarray(each), a.device) for each in (values, vectors))
    is_complex_matrix = is_complex(a)

    def backward(gw: Tensor | None, gv: Tensor | None) -> Tensor:
        middle = as_diagonal(zeros_like(w) if gw is None else gw)
        if not v.size:
            return middle if is_complex_matrix else middle.real
        if _is_defective(matrix, values, vectors):
            raise RuntimeError("the eigenvectors are dependent, or nearly so, and give no derivative")
        if gv is not None:
            is_unused = _is_unused(gw, gv)
            if (_repeats(values) & ~_both(is_unused).numpy()).any():
                raise RuntimeError(
                    "an eigenvalue repeats, so its vectors give no derivative, nor it a second"
                )
            if is_complex(v):  # LAPACK turns each vector until its largest element is real
                largest = np.argmax(abs(vectors.real) * (vectors.imag == 0), -2, keepdims=True)
                is_real = as_tensor(np.arange(v.shape[-1])[:, None] == largest, v.device)
                turn = (v.conj() * gv).imag.sum(-2) / keep(v.real, is_real).sum(-2)
                gv = gv - 1j * where(is_real, turn[..., None, :], 0)
            pulls = adjoint(v) @ gv
            pulls = pulls - adjoint(v) @ v * _diagonals(pulls).real[..., None, :]  # the lengths stay 1
            middle = middle + _over_gaps(pulls, conjugated(w), is_unused)
        ga = solve(adjoint(v), middle @ adjoint(v))
        return ga if is_complex_matrix else ga.real

    return (w, v), backward


def _is_defective(matrix: Array, values: Array, vectors: Array) -> bool:
    """Return whether the vectors are too nearly dependent to give `matrix` back. Bad scaling is not."""
    is_doubtful = np.linalg.cond(vectors) > 1 / _EIG_TOLERANCE
    matrix, values, vectors = (each[is_doubtful] for each in (matrix, values, vectors))
    if not np.linalg.slogdet(vectors).sign.all():
        return True
    errors = abs(np.linalg.solve(vectors.mT, (vectors * values[:, None]).mT).mT - matrix)
    scales = np.sqrt(abs(matrix).max(-1, keepdims=True) * abs(matrix).max(-2, keepdims=True))
    return not (errors <= _EIG_TOLERANCE**0.5 * scales).all()


def _repeats(values: Array) -> Array:
    """Return which pairs of eigenvalues are the same but for rounding, which seldom leaves them equal."""
    sizes = abs(values)[..., None]
    least = _EIG_TOLERANCE * (sizes + _EIG_TOLERANCE**0.5 * sizes.max(-2, keepdims=True))
    return (abs(values[..., None] - values[..., None, :]) <= least) & ~np.eye(values.shape[-1], dtype=bool)


@named
def svd(a: Operand, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """The singular value decomposition (U, S, Vh), with S falling, or only S without `compute_uv`.

    `full_matrices` makes U and Vh square. Without it, `(U * S[..., None, :]) @ Vh == a`.
    """
    a = as_tensor(a)
    u, s, vh = _svd(matrices(a, are_square=False), bool(full_matrices and compute_uv))
    return SVD(rounded_as(u, a), rounded_as(s, a), rounded_as(vh, a)) if compute_uv else rounded_as(s, a)


def singular_value(a: Tensor, index: int) -> Tensor:
    """One singular value of each matrix. It has second derivatives even where the others repeat."""
    return _svd(a, False, index % max(min(a.shape[-2:]), 1))[1][..., index]


@op(higher_order=True)
def _svd(
    a: Tensor, full_matrices: bool, _only: int | None = None
) -> tuple[tuple[Tensor, Tensor, Tensor], Backward]:
    """`_only` is a promise that the caller uses only the singular value of that index."""
    left, s, right = map(Tensor, kernels.call("svd", a.data, full_matrices=full_matrices))
    k = s.shape[-1]

    def backward(gu: Tensor | None, gs: Tensor | None, gvh: Tensor | None) -> Tensor:
        u, vh = left[..., :k], right[..., :k, :]
        middle = as_diagonal(zeros_like(s) if gs is None else gs)
        if gu is None and gvh is None:
            return u @ middle @ vh
        gu, gv = zeros_like(left) if gu is None else gu, adjoint(zeros_like(right) if gvh is None else gvh)
        of_u, of_v = _skew(adjoint(u) @ gu[..., :k]), _skew(vh @ gv[..., :k])
        if is_complex(u):
            _require_indifferent(_diagonals(of_u + of_v), [gu, gv], "the phase of a singular vector")
        if _only is None:
            is_unused = _is_unused(gs, gu[..., :k], gv[..., :k])
        else:
            is_unused = arange(k, device=s.device) != _only
        # Turning U and V alike divides by the values' gaps, and turning them apart by their sums.
        is_skipped = _both(is_unused) | eye(k, dtype=bool, device=s.device) & (not is_complex(u))
        apart = _over(of_u - of_v, s[..., None] + s[..., None, :], is_skipped)
        middle = middle + (_over_gaps(of_u + of_v, s, is_unused) + apart) / 2
        ga = u @ middle @ vh
        if left.shape[-2] > k:
            ga = ga + _out_of_span(left, gu, s, is_unused) @ vh
        if right.shape[-1] > k:
            ga = ga + u @ adjoint(_out_of_span(adjoint(right), gv, s, is_unused))
        return ga

    return (left, s, right), backward


def _out_of_span(vectors: Tensor, gradient: Tensor, s: Tensor, is_unused: Tensor) -> Tensor:
    """Return the gradient that comes from turning the longer singular vectors out of their span."""
    k = s.shape[-1]
    own, pull = vectors[..., :k], gradient[..., :k]
    pull = pull - own @ (adjoint(own) @ pull)
    if vectors.shape[-1] > k:
        rest, its_pull = vectors[..., k:], gradient[..., k:]
        _require_indifferent(_skew(adjoint(rest) @ its_pull), [gradient], "the basis that full_matrices adds")
        pull = pull - rest @ (adjoint(its_pull) @ own)
    return _over(pull, s[..., None, :], is_unused[..., None, :] & (pull == 0))


@named
@per_member
def pinv(a: Operand, rcond: float | None = None) -> Tensor:
    """The pseudo-inverse, without singular values below `rcond` (1e-15) times the largest.

    The gradient is for changes that keep the rank.
    """
    a = as_tensor(a)
    whole, cut = matrices(a, are_square=False), _RCOND if rcond is None else float(rcond)
    if (
        whole.size
        and cut > max(rounding := max(a.shape[-2:]) * dtypes.epsilon(whole.dtype), _RCOND)
        and is_tracked(whole)
    ):
        values = svd(whole.detach(), compute_uv=False)
        is_kept = values > cut * values[..., :1]
        if (~is_kept & (values > rounding * values[..., :1])).data.any():  # so it is no exact pseudo-inverse
            return rounded_as(_truncated_pinv(whole, values, is_kept, cut), a)
    return rounded_as(_pinv(whole, cut), a)


def _truncated_pinv(a: Tensor, values: Tensor, is_kept: Tensor, cut: float) -> Tensor:
    """`pinv` where the singular values that it drops are more than rounding, and so steer the others."""
    gaps = values[..., :-1] - values[..., 1:]
    if not (is_kept[..., 1:] & (gaps <= dtypes.epsilon(a.dtype) ** 0.5 * values[..., 1:])).data.any():
        u, s, vh = _svd(a, False)
        return adjoint(u * keep(1 / where(is_kept, s, 1), is_kept)[..., None, :] @ vh)
    # Values that are kept repeat, so their vectors have no derivative, but the space that they span has one.
    # The eigenvalues of `both` are plus and minus the singular values. Shifted by a level that lies between
    # those kept and those dropped, its polar factor is 1 on that space and -1 elsewhere.
    *batch, m, n = a.shape
    top, bottom = (zeros((*batch, each, each), a.dtype, a.device) for each in (m, n))
    both = concatenate([concatenate([top, a], -1), concatenate([adjoint(a), bottom], -1)], -2)
    level = (where(is_kept, values, 2 * values[..., :1]).min(-1) + keep(values, ~is_kept).max(-1)) / 2
    identity = eye(m + n, dtype=a.dtype, device=a.device)
    projector = (polar(both - level[..., None, None] * identity) + identity)[..., m:, m:]
    return _pinv(a @ projector, cut)


@op(higher_order=True)
def _pinv(a: Tensor, rcond: float) -> Result:
    y = Tensor(kernels.call("pinv", a.data, rcond=rcond))

    def backward(gy: Tensor) -> Tensor:
        back = adjoint(y)
        left, right = _thin(adjoint(gy), y, back), _thin(back, y, adjoint(gy))
        return left - _thin(a, y, left) + right - _thin(right, y, a) - _thin(back, gy, back)

    return y, backward


def _thin(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a @ b @ c` for shapes (m, n), (n, m) and (m, n), by way of the smaller square."""
    return a @ (b @ c) if a.shape[-2] > a.shape[-1] else a @ b @ c


@named
def qr(a: Operand) -> QR:
    """Orthonormal columns Q and an upper triangular R with `Q @ R == a`, in their reduced sizes."""
    a = as_tensor(a)
    whole = matrices(a, are_square=False)
    q, r = _qr(whole[..., : a.shape[-2]])
    if a.shape[-1] > a.shape[-2]:
        r = concatenate([r, adjoint(q) @ whole[..., a.shape[-2] :]], -1)
    return QR(rounded_as(q, a), rounded_as(r, a))


@op(higher_order=True)
def _qr(a: Tensor) -> tuple[tuple[Tensor, Tensor], Backward]:
    q, r = map(Tensor, kernels.call("qr", a.data))

    def backward(gq: Tensor | None, gr: Tensor | None) -> Tensor:
        of_rows = None if gq is None or gr is None else (triu(gr) != 0).any(-1)
        gq, gr = zeros_like(q) if gq is None else gq, zeros_like(r) if gr is None else triu(gr)
        pulls = r @ adjoint(gr)
        turns = gq + q @ (from_lower_triangle(pulls - adjoint(gq) @ q) - adjoint(pulls))
        # A column of Q depends on none of the later ones, so those may be dependent if they are not used.
        is_used = (~_is_unused(of_rows, gq, gr.mT))[..., ::-1].cumsum(-1)[..., ::-1] > 0
        regular = r + as_diagonal(~is_used & (_diagonals(r) == 0))
        return q @ gr + adjoint(solve(regular, adjoint(turns)))

    return (q, r), backward


@named
def det(a: Operand) -> Tensor:
    """The determinant. Its derivatives are right at singular matrices too."""
    a = as_tensor(a)
    square = matrices(a)
    if recording.local.step is not None and a.device != CPU and 0 < a.shape[-1] <= _MAX_WRITTEN_OUT:
        return rounded_as(_by_minors(square), a)  # a CUDA graph cannot hold cuSOLVER's work
    return rounded_as(_det(square), a)


def _by_minors(a: Tensor) -> Tensor:
    """The determinant, expanded along the first row."""

    def minor(row: int, columns: list[int]) -> Tensor:
        if len(columns) == 1:
            return a[..., row, columns[0]]
        terms = [a[..., row, j] * minor(row + 1, [k for k in columns if k != j]) for j in columns]
        return functools.reduce(lambda rest, term: term - rest, reversed(terms))

    return minor(0, list(range(a.shape[-1]))).copy()


@op(higher_order=True)
def _det(a: Tensor) -> Result:
    y = Tensor(kernels.call("det", a.data))
    return y, lambda gy: gy[..., None, None] * conjugated(cofactors(a, y.detach()))


@named
def slogdet(a: Operand) -> Slogdet:
    """The sign of the determinant and the logarithm of its magnitude, without overflow."""
    a = as_tensor(a)
    return Slogdet(*(rounded_as(each, a) for each in _slogdet(matrices(a))))


@op(higher_order=True)
def _slogdet(a: Tensor) -> tuple[tuple[Tensor, Tensor], Backward]:
    sign, logarithm = map(Tensor, kernels.call("slogdet", a.data))

    def backward(gsign: Tensor | None, glog: Tensor | None) -> Tensor:
        scale = zeros_like(logarithm) if glog is None else glog
        if gsign is not None and is_complex(sign):
            scale = scale + 1j * (sign.conj() * gsign).imag
        return scale[..., None, None] * adjoint(inv(a))

    return (sign, logarithm), backward
