"""`scipy.sparse.linalg`. SciPy solves each system on the host, and backward solves the adjoint system."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg as _real

from tapegraph.backend import devices, recording
from tapegraph.backend.devices import CPU
from tapegraph.engine.create import tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.state import no_grad
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Lacking, as_array, device_for, in_place_of, tensors_in, the_rest_of
from tapegraph.ops.elementwise.rules import conjugated
from tapegraph.ops.operands import inexact
from tapegraph.scipy.sparse.matrix import as_sparse, is_sparse, on_host, promoted
from tapegraph.scipy.sparse.pattern import Host, Pattern, outer_entries

_LOOSEST_RTOL = 1e-5  # for an iterative solve of the adjoint system


@dataclass
class _System:
    """A matrix's pattern, and the functions that solve with that matrix and with its adjoint."""

    pattern: Pattern
    solvers: tuple[Callable[[Host], Host], ...]

    @property
    def adjoint(self) -> "_System":
        return _System(self.pattern.T, self.solvers[::-1])

    def solve(self, b: Tensor, values: Tensor | None) -> Tensor:
        """Return the solution. `values` are the matrix's, or None if it is a constant."""
        return _solution(b, values, tensor(self.solvers[0](_read(b)), device=b.device), self)

    def _held(self) -> list[Any]:
        """The solvers have their own copies, so the tape need not look inside."""
        return []


@op(higher_order=True)
def _solution(b: Tensor, values: Tensor | None, found: Tensor, _system: _System) -> Result:
    """Return `found`, which solves the system, with the derivatives that this implies."""
    x = found.copy()

    def backward(gx: Tensor) -> tuple[Tensor, Tensor | None]:
        if values is None:
            return _system.adjoint.solve(gx, None), None
        gb = _system.adjoint.solve(gx, conjugated(values))
        columns = (gb[:, None], x[:, None]) if x.ndim == 1 else (gb, x)
        return gb, -outer_entries(*columns, _system.pattern)

    return x, backward


def _read(x: Tensor) -> Host:
    if x.device != CPU:
        recording.refuse("a sparse solve, which runs on the host,", "Solve outside the step")
    return devices.to_host(x.data)


def _for_solving(values: Tensor, pattern: Pattern) -> Any:
    """Return a copy as SciPy's matrix. It has no zeros, which would only slow a solver."""
    copy = scipy.sparse.csc_matrix((_read(values), (pattern.rows, pattern.columns)), pattern.shape)
    copy.eliminate_zeros()
    return copy


def _operands(A: Any, b: Any) -> tuple[Tensor, Pattern, Tensor]:
    """Return the matrix's values and pattern, and `b`, which becomes a vector if it has one column."""
    device = device_for((A, b))
    matrix, b = as_sparse(A, device), as_array(b.toarray() if is_sparse(b) else b, device)
    if b.ndim not in (1, 2) or matrix.shape != (len(b), len(b)):
        raise ValueError(f"expected a square matrix and b of its length, got {matrix.shape} and {b.shape}")
    values, b = map(inexact, promoted(matrix._values, b[:, 0] if b.shape[1:] == (1,) else b))
    return values, matrix._pattern, b


def _by_factors(pattern: Pattern, factors: Any) -> _System:
    return _System(pattern, (factors.solve, lambda b: factors.solve(b, "H")))


@in_place_of("scipy.sparse.linalg")
def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    """The x with `A @ x == b`. Backward reuses the factors."""
    values, pattern, right = _operands(A, b)
    matrix = _for_solving(values, pattern)
    try:
        system = _by_factors(pattern, _real.splu(matrix, permc_spec))
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        warnings.warn("Matrix is exactly singular", _real.MatrixRankWarning, stacklevel=3)
        system = _System(pattern, (lambda b: np.full_like(b, np.nan),) * 2)
    x = system.solve(right, values if tensors_in(A) else None)
    if not is_sparse(b) or x.ndim == 1:
        return x
    columns = as_sparse(x, x.device).tocsc()
    columns.is_matrix = as_sparse(A, x.device).is_matrix
    return columns


class _Factors:
    """What `splu` gives: SciPy's `SuperLU`, with a `solve` that takes tensors."""

    def __init__(self, A: Any, *options: Any) -> None:
        self._matrix = as_sparse(A, device_for(A) if tensors_in(A) else CPU)
        self._values = inexact(self._matrix._values).copy() if tensors_in(A) else None
        pattern = self._matrix._pattern
        self._factors = _real.splu(_for_solving(inexact(self._matrix._values), pattern), *options)
        self._system = _by_factors(pattern, self._factors)

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        """The x with `A @ x == rhs`, or with the transpose ("T") or the adjoint ("H") in place of `A`."""
        if not tensors_in((rhs, self._values)):
            return self._factors.solve(rhs, trans)
        if trans not in ("N", "T", "H"):
            raise ValueError(f"solve: expected 'N', 'T' or 'H' for trans, got {trans!r}")
        b = as_array(rhs, device_for((self._values, rhs)))
        if trans == "N":
            return self._system.solve(b, self._values)
        values = None if self._values is None else conjugated(self._values)
        if trans == "H":
            return self._system.adjoint.solve(b, values)
        return conjugated(self._system.adjoint.solve(conjugated(b), values))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("L", "U") and self._values is not None and self._values.requires_grad:
            raise TypeError(
                f"splu: the factor {name} is not differentiated; factor A.detach() for its values"
            )
        return getattr(self._factors, name)


@in_place_of("scipy.sparse.linalg", always=True)
def splu(
    A: Any,
    permc_spec: str | None = None,
    diag_pivot_thresh: float | None = None,
    relax: int | None = None,
    panel_size: int | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """The LU factors, whose `solve` is differentiated for the matrix and for the right-hand side."""
    return _Factors(A, permc_spec, diag_pivot_thresh, relax, panel_size, options)


@in_place_of("scipy.sparse.linalg", always=True)
def factorized(A: Any) -> Any:
    """`splu(A).solve`."""
    return _Factors(A).solve


@in_place_of("scipy.sparse.linalg")
def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Any = None,
) -> tuple[Tensor, int]:
    """Conjugate gradients. The derivatives are the exact solution's, so backward needs it to converge."""
    if hasattr(A, "matvec"):
        raise Lacking("a LinearOperator")
    values, pattern, b = _operands(A, b)
    matrix, right = _for_solving(values, pattern), _read(b)
    x0, M, rtol, atol = map(on_host, (x0, M, rtol, atol))  # the solution does not depend on these
    with no_grad():
        x, info = _real.cg(matrix, right, x0, rtol=rtol, atol=atol, maxiter=maxiter, M=M, callback=callback)
    # A gradient's scale has nothing to do with that of b, so its tolerance must be relative.
    relative = min(max(rtol, atol / (np.linalg.norm(right) or 1)) or _LOOSEST_RTOL, _LOOSEST_RTOL)
    limit = max(maxiter or 0, 10 * len(right))

    def solve(matrix: Any, b: Host) -> Host:
        with no_grad():
            found, failure = _real.cg(matrix, b, rtol=relative, maxiter=limit, M=M)
        if info or failure:
            raise RuntimeError(
                f"cg did not converge{'' if info else ' for the adjoint system'}, so it has no gradient. "
                "Raise maxiter or rtol, give a preconditioner M, or use spsolve"
            )
        return np.array(found)

    system = _System(pattern, (lambda b: solve(matrix, b), lambda b: solve(matrix.conj().T, b)))
    return _solution(b, values if tensors_in(A) else None, tensor(x, device=b.device), system), info


__getattr__ = the_rest_of("scipy.sparse.linalg")
