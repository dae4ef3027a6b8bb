"""Your own linear maps and sparse matrices as ops.

A map and its adjoint are each other's backward, to any order.
"""

import functools
from collections.abc import Callable
from typing import Any

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.elementwise import cast, widen
from tapegraph.engine.create import as_tensor, asarray
from tapegraph.engine.op import Result, declares
from tapegraph.engine.state import setting
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.ops.naming import recorded_as

Map = Callable[[Array], Any]


class LinearOp:
    """What `linear_op` gives. `op(x)` or `op @ x` applies it, and `op.adjoint` is another such op."""

    __array_ufunc__ = None

    def __init__(self, maps: tuple[Map, Map], names: tuple[str, str]) -> None:
        self._maps, self._names = maps, names

    @property
    def adjoint(self) -> "LinearOp":
        """The conjugate transpose, as an op."""
        return LinearOp(self._maps[::-1], self._names[::-1])

    @property
    def T(self) -> "LinearOp":
        """The transpose, which for a real map is the adjoint."""
        forward, adjoint = (lambda x, f=f: f(x.conj()).conj() for f in self._maps[::-1])
        return LinearOp((forward, adjoint), self._names[::-1])

    def __call__(self, x: Operand) -> Any:
        """A raw array gives a raw array."""
        y = self._apply(as_tensor(x), None)
        return y.data if devices.is_array(x) else y

    __matmul__ = __call__

    def _apply(self, x: Tensor, target: tuple[Shape, DType] | None) -> Tensor:
        return recorded_as(self._names[0], _map)(x, self, target)

    def _held(self) -> list[Any]:
        """Tell `held_by` not to search the user's functions for arrays."""
        return []

    def __repr__(self) -> str:
        return f"<linear_op {self._names[0]}>"


def linear_op(forward: Any, adjoint: Map | None = None, *, name: str | None = None) -> LinearOp:
    """An op with derivatives of every order, from a linear function of one array and its adjoint.

    The functions take and give raw arrays. The adjoint is the conjugate transpose, which
    `testing.check_adjoint` checks. In place of both, give a SciPy or CuPy sparse matrix or `LinearOperator`.

    >>> import numpy as np, tapegraph as tg
    >>> running = tg.linear_op(np.cumsum, lambda y: np.cumsum(y[::-1])[::-1])
    >>> tg.grad(lambda x: running(x).sum())(np.zeros(3)).tolist()
    [3.0, 2.0, 1.0]
    """
    if hasattr(forward, "tocsr") or hasattr(forward, "rmatvec"):
        if adjoint is not None:
            raise TypeError("linear_op: a matrix or a LinearOperator has its own adjoint; leave that out")
        is_sparse = hasattr(forward, "tocsr")
        own, maps = ("sparse_matmul", _of_sparse(forward)) if is_sparse else ("matvec", _of_operator(forward))
    elif callable(forward) and callable(adjoint):
        own, maps = getattr(forward, "__name__", "<"), (_isolated(forward), _isolated(adjoint))
    else:
        raise TypeError(
            "linear_op: expected a function and its adjoint, a sparse matrix or a LinearOperator, "
            f"got {type(forward).__name__} and {type(adjoint).__name__}. A dense matrix needs only @"
        )
    name = name or ("linear_op" if own.startswith("<") else own)
    return LinearOp(maps, (name, f"{name}_adjoint"))


@declares(calls_user_code=True)
def _map(x: Tensor, _op: LinearOp, _target: tuple[Shape, DType] | None) -> Result:
    """The forward of a `LinearOp`. When it serves as a backward, `_target` is the input's shape and dtype."""
    y, source = _op._maps[0](x.data), (x.shape, x.dtype)
    if _target is not None:
        shape, dtype = _target
        if y.shape != shape:
            raise ValueError(f"expected the adjoint to give the input's shape, {shape}, got {y.shape}")
        y = cast(y if dtype.kind == "c" else y.real if y.dtype.kind == "c" else y, dtype)
    elif x.dtype in dtypes.INEXACT and y.dtype not in dtypes.INEXACT:
        raise TypeError(f"expected a linear function to give floats for {x.dtype}, got {y.dtype}")
    return Tensor(y), lambda gy: _op.adjoint._apply(gy, source)


def _isolated(function: Map) -> Map:
    """Wrap a user's function in copies, since it may write into its input or reuse its output buffer."""

    def call(x: Array) -> Array:
        with setting("rebinding", None):  # it works on raw arrays
            y = function(copying.copy(x))
        if not hasattr(y, "dtype"):
            raise TypeError(f"expected the function to return an array, got {type(y).__name__}")
        return devices.to_device(copying.copy(asarray(y).data), devices.device_of(x))

    return call


def _is_cupys(value: object) -> bool:
    return any(kind.__module__.startswith("cupyx.") for kind in type(value).__mro__)


def _product(multiply: Map, columns: int, x: Array) -> Array:
    if x.ndim not in (1, 2) or len(x) != columns:
        raise ValueError(f"expected a vector ({columns},) or a matrix ({columns}, k), got shape {x.shape}")
    y = multiply(widen(x))
    return (
        cast(y, dtypes.complex_of(x.dtype) if y.dtype.kind == "c" else x.dtype)
        if x.dtype in dtypes.INEXACT
        else y
    )


def _of_operator(operator: Any) -> tuple[Map, Map]:
    """Return a `LinearOperator`'s map and adjoint. SciPy's take GPU arrays by way of the host."""

    def side(own: Any, of_vector: Map) -> Map:
        def multiply(x: Array) -> Any:
            x = x if _is_cupys(operator) else devices.to_host(x)
            return of_vector(x) if x.ndim == 1 else own.matmat(x)

        return functools.partial(_product, _isolated(multiply), own.shape[1])

    return side(operator, operator.matvec), side(operator.H, operator.rmatvec)


def _of_sparse(matrix: Any) -> tuple[Map, Map]:
    """Return a sparse matrix's map and adjoint. Each keeps a copy for every device and dtype it meets."""
    if len(matrix.shape) != 2:
        raise ValueError(f"linear_op: expected a sparse matrix with two axes, got shape {matrix.shape}")
    on_host = matrix.tocsr().get() if _is_cupys(matrix) else matrix.tocsr(copy=True)

    @functools.cache
    def ready(is_adjoint: bool, device: str, like: DType) -> Any:
        dtype = like if like in dtypes.INEXACT else dtypes.float64
        rows = (on_host.conj().T.tocsr() if is_adjoint else on_host).astype(
            dtypes.complex_of(dtype) if on_host.dtype.kind == "c" else dtype
        )
        if device == devices.CPU:
            return rows
        from cupyx.scipy import sparse

        return sparse.csr_matrix(rows)

    def multiply(is_adjoint: bool, x: Array) -> Array:
        rows = ready(is_adjoint, devices.device_of(x), x.dtype)
        return rows @ copying.packed(cast(x, rows.dtype))

    forward, adjoint = (
        functools.partial(_product, functools.partial(multiply, is_adjoint), matrix.shape[not is_adjoint])
        for is_adjoint in (False, True)
    )
    return forward, adjoint
