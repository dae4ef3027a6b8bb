"""`scipy.linalg` on tensors.

Elements that a function does not read, such as the other triangle, have gradient 0. A factor is an ordinary
result and its solve an ordinary use of it, so it may be used directly too. Nothing is overwritten, and
`check_finite` is ignored, because checking would make the host wait for a GPU.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Lacking, as_arrays, in_place_of, the_rest_of
from tapegraph.ops import checks
from tapegraph.ops.arrays import arranging, creation, joining
from tapegraph.ops.elementwise.complex_numbers import is_complex
from tapegraph.ops.elementwise.rules import conjugated
from tapegraph.ops.matrices import factors, norms, solving
from tapegraph.ops.matrices.least_squares import least_squares
from tapegraph.ops.matrices.linalg import adjoint
from tapegraph.scipy import linalg_ops
from tapegraph.scipy.promotion import cast, common_floats, doubled, with_ndim

_ours = in_place_of("scipy.linalg")


def _require_unbatched(*matrices: Tensor) -> None:
    if any(x.ndim > 2 for x in matrices):
        raise Lacking("a batch of matrices")


def _require_square(a: Tensor) -> None:
    _require_unbatched(a)
    solving.matrices(a)


def _for_columns(b: Tensor, rows: int, solver: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a solver of matrices to `b`, which may be a vector."""
    _require_unbatched(b)
    if b.shape[:1] != (rows,):
        raise ValueError(f"expected b of shape ({rows},) or ({rows}, k), got {b.shape}")
    return solver(b) if b.ndim == 2 else solver(b[:, None])[:, 0]


# Factors and their solves


@_ours
def cholesky(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    """The upper Cholesky factor, from the upper triangle; or with `lower` the lower from the lower."""
    return factors.cholesky(with_ndim(common_floats(a)[0], 2), upper=not lower)


@_ours
def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tensor, bool]:
    """`cholesky` and `lower`, for `cho_solve`. The other triangle, which SciPy leaves undefined, is 0."""
    return cholesky(a, lower), lower


@_ours
def cho_solve(c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Tensor:
    """Solve `a @ x == b`, given the Cholesky factor of `a`."""
    c, lower = c_and_lower
    c, b = common_floats(c, b)
    _require_square(c)
    left, solver = c if lower else adjoint(c), linalg_ops.solve_triangular
    return _for_columns(b, len(c), lambda b: solver(adjoint(left), solver(left, b, True), False))


@_ours
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Tensor, Tensor]:
    """The LU factors of a square matrix, packed into one, and the pivots."""
    (a,) = common_floats(a)
    if a.ndim != 2 or a.shape[0] != a.shape[1] or not a.size:
        raise Lacking(f"shape {a.shape}, which is not one square matrix,")
    return linalg_ops.lu_factor(a)


@_ours
def lu_solve(
    lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Tensor:
    """Solve `a @ x == b`, given `lu_factor(a)`. `trans` is 1 for the transpose and 2 for the adjoint."""
    lu, pivots, b = as_arrays(*lu_and_piv, b)
    lu, b = common_floats(lu, b)
    _require_square(lu)
    if pivots.shape != lu.shape[:1]:
        raise ValueError(f"expected {len(lu)} pivots, got shape {pivots.shape}")
    checks.require_choice(trans, "trans", (0, 1, 2))
    lu, order = _transposed(lu, trans), linalg_ops.row_order(pivots, bool(trans))
    solver = linalg_ops.solve_triangular
    if trans:
        return _for_columns(b, len(lu), lambda b: solver(lu, solver(lu, b, True), False, True)[order])
    return _for_columns(b, len(lu), lambda b: solver(lu, solver(lu, b[order], True, True), False))


def _transposed(a: Tensor, trans: int | str) -> Tensor:
    return a if trans in (0, "N") else a.mT if trans in (1, "T") else adjoint(a)


@_ours
def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """Solve `a @ x == b` with one triangle of `a`. `trans` is "T" for the transpose, "C" for the adjoint."""
    a, b = common_floats(a, b)
    _require_square(a)
    checks.require_choice(trans, "trans", (0, 1, 2, "N", "T", "C"))
    a, is_lower = _transposed(a, trans), bool(lower) == (trans in (0, "N"))
    return _for_columns(b, len(a), lambda b: linalg_ops.solve_triangular(a, b, is_lower, bool(unit_diagonal)))


@_ours
def solve_banded(
    l_and_u: Any,
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """Solve `a @ x == b`, where `a[i, j]` is `ab[u + i - j, j]`, with l bands below and u above."""
    below, above = checks.integers(l_and_u, "l_and_u")
    ab, b = common_floats(ab, b)
    _require_unbatched(ab)
    if ab.ndim != 2 or len(ab) != below + above + 1:
        raise ValueError(f"expected ab of shape ({below + above + 1}, n), got {ab.shape}")
    if ab.shape[1] == 1:  # where SciPy 1.14 reads the wrong band
        return _for_columns(b, 1, lambda b: b / ab[above])
    return _for_columns(b, ab.shape[1], lambda b: linalg_ops.solve_banded(ab, b, below, above))


@_ours
def solveh_banded(
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """Solve `a @ x == b` for a positive definite `a`, from its upper bands, or with `lower` its lower."""
    ab, b = common_floats(ab, b)
    _require_unbatched(ab)
    if ab.ndim != 2:
        raise ValueError(f"expected ab of shape (bands, n), got {ab.shape}")
    return _for_columns(b, ab.shape[1], lambda b: linalg_ops.solveh_banded(ab, b, bool(lower)))


# Dense matrices


def _hermitian(a: Tensor, lower: bool) -> Tensor:
    return factors.from_lower_triangle(solving.matrices(a) if lower else adjoint(solving.matrices(a)))


def _as_assumed(a: Tensor, assume_a: str | None, lower: bool) -> Tensor:
    """Return the full matrix that LAPACK sees in `a` when it assumes that structure."""
    match assume_a:
        case None | "gen" | "general" | "banded":
            return a
        case "sym" | "symmetric":
            half = a if lower else a.mT
            return arranging.tril(half) + arranging.tril(half, -1).mT
        case "her" | "hermitian":
            return _hermitian(a, lower)
        case "pos" | "positive definite":
            factors.cholesky(a.detach(), upper=not lower)  # which raises if it is not
            return _hermitian(a, lower)
        case "upper triangular":
            return arranging.triu(a)
        case "lower triangular":
            return arranging.tril(a)
        case "diagonal":
            return arranging.tril(arranging.triu(a))
        case "tridiagonal":
            return arranging.tril(arranging.triu(a, -1), 1)
    raise ValueError(f"expected assume_a to name a structure such as 'gen', 'sym' or 'pos', got {assume_a!r}")


@_ours
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Tensor:
    """Solve `a @ x == b`. `assume_a` and `lower` say which elements of `a` are read."""
    a, b = common_floats(a, b)
    if transposed and is_complex(a):
        raise Lacking("transposed=True for complex numbers")
    a = _as_assumed(solving.matrices(with_ndim(a, 2)), assume_a, lower)
    return solving.solve(a.mT if transposed else a, with_ndim(b, 1))


@_ours
def inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Tensor:
    """The inverse. `assume_a` and `lower` say which elements of `a` are read."""
    return solving.inv(_as_assumed(solving.matrices(common_floats(a)[0]), assume_a, lower))


@_ours
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    """The determinant, in double precision."""
    return factors.det(doubled(as_arrays(a)[0]))


@_ours
def expm(A: Any) -> Tensor:
    """The exponential of each matrix in (..., n, n)."""
    (a,) = as_arrays(A)
    a = with_ndim(a, 2) if a.size == 1 else a
    return linalg_ops.expm(solving.matrices(a))


@_ours
def norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Tensor:
    """The norm of vectors or matrices. The gradient at 0 is 0."""
    return norms.norm(as_arrays(a)[0], ord, axis, keepdims)


@_ours
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    """The rising eigenvalues and the eigenvectors of `a @ v == w * b @ v`, from one triangle of each."""
    if type != 1 or subset_by_value is not None:
        raise Lacking("subset_by_value" if type == 1 else f"type={type}")
    if b is None:
        w, v = factors.eigh(common_floats(a)[0], "L" if lower else "U")
    else:
        w, v = _generalised_eigh(*(_hermitian(x, lower) for x in common_floats(a, b)))
    if subset_by_index is not None:
        first, last = map(int, subset_by_index)
        if not 0 <= first <= last < w.shape[-1]:
            raise ValueError(f"expected rising indices below {w.shape[-1]}, got {subset_by_index}")
        w, v = w[..., first : last + 1], v[..., first : last + 1]
    return w if eigvals_only else (w, v)


def _generalised_eigh(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Reduce the problem to an ordinary one, by the Cholesky factor of `b`."""
    _require_unbatched(a, b)
    if a.shape != b.shape:
        raise ValueError(f"expected a and b of one shape, got {a.shape} and {b.shape}")
    left, solver = factors.cholesky(b), linalg_ops.solve_triangular
    w, v = factors.eigh(solver(left, adjoint(solver(left, a, True)), True))
    return w, solver(adjoint(left), v, False)


@_ours
def eigvalsh(a: Any, b: Any = None, **options: Any) -> Any:
    """The eigenvalues alone, with the options of `eigh`."""
    return eigh.__wrapped__(a, b, eigvals_only=True, **options)  # type: ignore[attr-defined]


@_ours
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """The singular value decomposition (U, s, Vh), or only s without `compute_uv`."""
    found = factors.svd(common_floats(a)[0], full_matrices, compute_uv)
    return tuple(found) if compute_uv else found


@_ours
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """The singular values, falling."""
    return svd(a, compute_uv=False)


@_ours
def pinv(
    a: Any,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    return_rank: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """The pseudo-inverse, without singular values below `rtol` times the largest."""
    if atol or return_rank:
        raise Lacking("return_rank=True" if return_rank else f"atol={atol}")
    if rtol is not None and rtol < 0:
        raise ValueError(f"expected rtol of at least 0, got {rtol}")
    a = solving.matrices(common_floats(a)[0], are_square=False)
    return factors.pinv(a, max(a.shape[-2:]) * dtypes.epsilon(a.dtype) if rtol is None else rtol)


@_ours
def lstsq(
    a: Any,
    b: Any,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Tensor, Tensor, int, Tensor | None]:
    """The shortest least-squares solution, the squared residuals, the rank and the singular values."""
    a, b = common_floats(a, b)
    _require_unbatched(a, b)
    checks.require_choice(lapack_driver, "lapack_driver", (None, "gelsd", "gelss", "gelsy"))
    if a.ndim != 2 or b.shape[:1] != a.shape[:1]:
        raise ValueError(f"expected a (m, n) and b (m,) or (m, k), got {a.shape} and {b.shape}")
    cut = dtypes.epsilon(a.dtype) if cond is None or cond < 0 else float(cond)
    x, rank = least_squares(a, b if b.ndim == 2 else b[:, None], cut)
    x = x if b.ndim == 2 else x[:, 0]
    residues = creation.zeros(0, a.dtype, a.device)
    if lapack_driver == "gelsy":
        return x, residues, rank, None
    if rank == a.shape[1] < a.shape[0]:
        misfit = b - a @ x
        residues = (misfit * conjugated(misfit)).real.sum(0)
    return x, residues, rank, factors.svd(a, compute_uv=False)


# Special matrices


def _promoted(*values: Any) -> list[Tensor]:
    tensors = as_arrays(*values)
    dtype = np.result_type(*[x.dtype for x in tensors])
    return [cast(x, dtype) for x in tensors]


@_ours
def block_diag(*arrs: Any) -> Tensor:
    """The matrix with these blocks along its diagonal. A vector counts as a row."""
    blocks = [with_ndim(x, 2) for x in _promoted(*arrs)]
    _require_unbatched(*blocks)
    ends = np.cumsum([x.shape[1] for x in blocks]).tolist()
    widths = [[(0, 0), (end - x.shape[1], ends[-1] - end)] for x, end in zip(blocks, ends, strict=True)]
    return joining.concatenate(map(joining.pad, blocks, widths))


@_ours
def toeplitz(c: Any, r: Any = None) -> Tensor:
    """The matrix with constant diagonals, first column `c` and first row `r`, by default `conj(c)`."""
    column, row = (with_ndim(x, 1) for x in _promoted(c, c if r is None else r))
    if column.ndim > 1 or row.ndim > 1:
        raise Lacking("a batch of vectors")
    diagonals = joining.concatenate([column[::-1], (conjugated(row) if r is None else row)[1:]])
    return diagonals[np.arange(len(column))[::-1, None] + np.arange(len(row))]


__getattr__ = the_rest_of("scipy.linalg")
