"""The ops behind `tapegraph.scipy.linalg` that NumPy has no name for.

The operands of each have one dtype, and `b` is a matrix of right-hand sides. For `x = solve(a, b)` of any
kind, `gb = solve(adjoint(a), gx)`, and `ga = -gb @ adjoint(x)` at the elements that are read.
"""

import numpy as np

from tapegraph.backend import devices, dtypes, scipy_library
from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.record import Backward
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays.arranging import tril, triu
from tapegraph.ops.arrays.creation import eye, full_like, zeros_like
from tapegraph.ops.arrays.joining import concatenate, pad, stack
from tapegraph.ops.elementwise.compare import where
from tapegraph.ops.elementwise.rules import conjugated
from tapegraph.ops.matrices.linalg import adjoint


@op(higher_order=True)
def solve_triangular(a: Tensor, b: Tensor, lower: bool, unit_diagonal: bool = False) -> Result:
    """Solve with one triangle of `a`, and with ones in place of its diagonal if `unit_diagonal`."""
    options = {"lower": lower, "unit_diagonal": unit_diagonal, "check_finite": False}
    x = (
        Tensor(scipy_library.call("linalg.solve_triangular", a.data, b.data, **options))
        if b.size
        else b.copy()
    )

    def backward(gx: Tensor) -> tuple[Tensor, Tensor]:
        gb = solve_triangular(adjoint(a), gx, not lower, unit_diagonal)
        ga = -gb @ adjoint(x)
        return tril(ga, -int(unit_diagonal)) if lower else triu(ga, int(unit_diagonal)), gb

    return x, backward


@op(higher_order=True)
def lu_factor(a: Tensor) -> tuple[tuple[Tensor, Tensor], Backward]:
    """Return L and U in one square matrix, and the pivots, which are constant near almost every `a`."""
    lu, pivots = map(Tensor, scipy_library.call("linalg.lu_factor", a.data, check_finite=False))

    def backward(glu: Tensor, _: None) -> Tensor:
        left = tril(lu, -1) + eye(len(lu), dtype=lu.dtype, device=lu.device)
        middle = tril(adjoint(left) @ tril(glu, -1), -1) + triu(triu(glu) @ adjoint(triu(lu)))
        middle = adjoint(solve_triangular(lu, adjoint(middle), False))
        return solve_triangular(adjoint(lu), middle, False, True)[row_order(pivots, True)]

    return (lu, pivots), backward


@op
def row_order(pivots: Tensor, is_inverse: bool) -> tuple[Tensor, None]:
    """Return the indices with `a[order] == L @ U`, or those that undo them. The host does the swaps."""
    order = list(range(len(pivots)))
    for row, other in enumerate(devices.to_host(pivots.data).tolist()):
        order[row], order[other] = order[other], order[row]
    return as_tensor(np.argsort(order) if is_inverse else np.array(order, np.int64), pivots.device), None


def _shifted(x: Tensor, by: int) -> Tensor:
    """Return the rows `x[j + by]`, with zeros where there is none."""
    start = max(by, 0)
    return pad(x, [(max(-by, 0), start), *[(0, 0)] * (x.ndim - 1)])[start : start + len(x)]


def _band_of_product(left: Tensor, right: Tensor, below: int) -> Tensor:
    """Return the elements [j + below, j] of `left @ adjoint(right)`."""
    return (_shifted(left, below) * conjugated(right)).sum(-1)


@op(higher_order=True)
def solve_banded(ab: Tensor, b: Tensor, below: int, above: int) -> Result:
    """Solve with the matrix whose element [i, j] is `ab[above + i - j, j]`."""
    found = scipy_library.call_on_host(
        "linalg.solve_banded", (below, above), ab.data, b.data, check_finite=False
    )
    x = Tensor(found)

    def backward(gx: Tensor) -> tuple[Tensor, Tensor]:
        mirrored = stack([_shifted(ab[above - k], k) for k in range(-below, above + 1)])
        gb = solve_banded(conjugated(mirrored), gx, above, below)
        return -stack([_band_of_product(gb, x, k) for k in range(-above, below + 1)]), gb

    return x, backward


@op(higher_order=True)
def solveh_banded(ab: Tensor, b: Tensor, lower: bool) -> Result:
    """Solve with a positive definite matrix, from the bands of one triangle."""
    found = scipy_library.call_on_host(
        "linalg.solveh_banded", ab.data, b.data, lower=lower, check_finite=False
    )
    x = Tensor(found)

    def backward(gx: Tensor) -> tuple[Tensor, Tensor]:
        gb = solveh_banded(ab, gx, lower)
        # Each element off the diagonal is in the matrix twice, and the diagonal is taken to be real.
        offsets = range(len(ab)) if lower else range(1 - len(ab), 1)
        bands = [(_band_of_product(gb, x, k) + _band_of_product(x, gb, k)) / (1 if k else 2) for k in offsets]
        return -stack(bands), gb

    return x, backward


@op(higher_order=True)
def expm(a: Tensor) -> Result:
    """The matrix exponential. CuPy's is not used, since it overflows for a stiff matrix."""
    y = Tensor(scipy_library.call_on_host("linalg.expm", a.data))
    return y, lambda gy: _expm_derivative(adjoint(a), gy)


def _expm_derivative(a: Tensor, direction: Tensor) -> Tensor:
    """Return the Fréchet derivative, the upper right block of `expm([[a, direction], [0, a]])`."""
    if not a.size:
        return zeros_like(a)
    # The result is linear in the direction, whose size should not decide how often SciPy squares.
    size = abs(direction.detach()).max((-2, -1), keepdims=True)
    size, n = where(size == 0, 1, size), a.shape[-1]
    # SciPy's shortcut for a triangular matrix loses all digits if two eigenvalues nearly agree.
    nearly_zero = full_like(a, dtypes.epsilon(a.dtype) ** 4)
    block = concatenate([concatenate([a, direction / size], -1), concatenate([nearly_zero, a], -1)], -2)
    return expm(block)[..., :n, n:] * size
