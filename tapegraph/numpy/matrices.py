"""`np.matrix`, for a tensor. SciPy's sparse matrices give one from `todense` and `sum`.

Its `*` is a matrix product, and most results keep two axes and are matrices again. Which ones do is left to
NumPy: each call is also made on real matrices of the same shapes, and ours is given that result's form.
"""

import functools
import operator
from typing import Any

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.engine.state import setting
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Function, HoldsTensors, as_array, as_arrays, device_for, tensors_in
from tapegraph.ops.matrices.factors import pinv
from tapegraph.ops.matrices.solving import inv, matrix_power
from tapegraph.utils.trees import leaves_of, map_leaves

_OPERATORS = "add", "sub", "truediv", "matmul"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


class Matrix(HoldsTensors):
    """`A` is its tensor, which has two axes."""

    __array_ufunc__ = None  # so that arrays and tensors leave their operators to this class

    def __init__(self, tensor: Tensor) -> None:
        self.A = tensor

    def _tensors(self) -> list[Tensor]:
        return [self.A]

    def _as_array(self) -> Tensor:
        return self.A

    def _on_values(self) -> Any:
        return self.A.numpy().view(np.matrix)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.A.__array__(dtype, copy)

    def __array_function__(self, function: Function, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return as_for_matrices(function, *args, **kwargs)

    A1 = property(lambda self: self.A.ravel())
    H = property(lambda self: Matrix(self.A.T.conj()))

    @property
    def I(self) -> "Matrix":  # noqa: E743
        return Matrix((inv if self.A.shape[0] == self.A.shape[1] else pinv)(self.A))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(found := getattr(self.A, name)):
            return functools.partial(as_for_matrices, lambda x, *a, **k: getattr(x, name)(*a, **k), self)
        return Matrix(found) if isinstance(found, Tensor) else found

    def __len__(self) -> int:
        return len(self.A)

    def __bool__(self) -> bool:
        return bool(self.A)

    def __getitem__(self, index: Any) -> Any:
        return as_for_matrices(operator.getitem, self, index)

    def __setitem__(self, index: Any, values: Any) -> None:
        index, values = map_leaves(_unwrapped, (index, values))
        self.A[index] = values

    def __mul__(self, other: Any) -> Any:
        if hasattr(other, "tocsr"):
            return self @ other
        a, b = as_arrays(self, other)
        return Matrix(a @ np.atleast_2d(b) if b.ndim else a * other)

    def __rmul__(self, other: Any) -> Any:
        return as_for_matrices(np.dot, other, self)

    def __pow__(self, n: int) -> "Matrix":
        return Matrix(matrix_power(self.A, n))

    def __neg__(self) -> "Matrix":
        return Matrix(-self.A)

    def __abs__(self) -> "Matrix":
        return Matrix(abs(self.A))

    def _apply(self, function: Function, is_reflected: bool, other: Any) -> Any:
        if hasattr(other, "tocsr"):  # with a sparse matrix, the result has this one's form
            return Matrix(function(other, self.A) if is_reflected else function(self.A, other))
        return as_for_matrices(function, *((other, self) if is_reflected else (self, other)))

    def _update(self, function: Function, other: Any) -> "Matrix":
        self[...] = function(self, other)
        return self

    def __repr__(self) -> str:
        return f"matrix({self.A!r})"


for _name in *_OPERATORS, *_COMPARISONS:
    setattr(Matrix, f"__{_name}__", functools.partialmethod(Matrix._apply, getattr(operator, _name), False))
for _name in _OPERATORS:
    setattr(Matrix, f"__r{_name}__", functools.partialmethod(Matrix._apply, getattr(operator, _name), True))
for _name in *_OPERATORS, "mul", "pow":
    setattr(Matrix, f"__i{_name}__", functools.partialmethod(Matrix._update, getattr(operator, _name)))

KINDS = {Matrix, np.matrix}


def _unwrapped(x: Any) -> Any:
    return x.A if type(x) in KINDS else x


def _example(x: Any) -> Any:
    """Return a host array of the same kind. Its floats are the identity's, which every solver takes."""
    if isinstance(x, Matrix):
        return _example(x.A).view(np.matrix)
    if not isinstance(x, Tensor):
        return x
    if x.dtype not in dtypes.INEXACT:
        return x.numpy()
    return np.broadcast_to(np.eye(x.shape[-2], x.shape[-1]) if x.ndim > 1 else 1.0, x.shape).copy()


def as_for_matrices(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on the arrays of the matrices among its arguments, and give NumPy's form of result."""
    given, options = map_leaves(_unwrapped, (args, kwargs))
    result = function(*given, **options)
    with setting("rebinding", None), np.errstate(all="ignore"):
        examples, options = map_leaves(_example, (args, kwargs))
        forms = iter(leaves_of(function(*examples, **options)))

    def formed(y: Any) -> Any:
        form = next(forms, None)
        return Matrix(y.reshape(form.shape)) if isinstance(y, Tensor) and isinstance(form, np.matrix) else y

    return map_leaves(formed, result)


class Constructor:
    """`np.matrix` or `np.asmatrix`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __call__(self, data: Any, dtype: Any = None, **options: Any) -> Any:
        if not tensors_in(data):
            return self._real(data, dtype, **options)
        x = as_array(data, device_for(data))
        if x.ndim > 2:
            raise ValueError(f"matrix: expected at most two axes, got shape {x.shape}")
        is_copied = options.get("copy", self._real is np.matrix)
        return Matrix(x.astype(x.dtype if dtype is None else dtype, copy=is_copied)[(None,) * (2 - x.ndim)])

    def __instancecheck__(self, x: object) -> bool:
        return isinstance(x, Matrix | np.matrix)
