"""`SparseMatrix`: a pattern on the host, and a tensor with a value for each of its entries.

An entry that happens to be zero stays, since its derivative need not be zero. SciPy drops it from a sum, from
a product and from a dense array. Such a result of ours is *padded*: it computes the same, but must not show
its extra entries in `data` or `indices`.

Whatever only moves entries is left to SciPy, which is given their numbers in place of their values:

    values   [a, b, c]        numbered  [[1, 0],     numbered[::-1]  [[2, 3],     result  values[[1, 2, 0]]
                                         [2, 3]]                      [1, 0]]
"""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from tapegraph.backend import devices, dtypes, recording
from tapegraph.backend.devices import CPU, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.engine.create import asarray
from tapegraph.engine.state import is_tracked
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.matrices import KINDS, Matrix
from tapegraph.numpy.namespace import HoldsTensors, as_array, device_for, tensors_in
from tapegraph.ops.arrays.creation import zeros
from tapegraph.ops.arrays.joining import concatenate
from tapegraph.scipy.sparse.pattern import Host, Pattern, product
from tapegraph.scipy.sparse.snapshots import entries_of, snapshot
from tapegraph.utils.trees import map_leaves

# The methods of SciPy's matrices that `lifted(matrix, other)` can answer, if `other` holds a tensor.
OPERATORS = (
    *("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__", "__truediv__"),
    *("__matmul__", "__rmatmul__", "dot", "multiply"),
)
# The methods of SciPy's that change nothing, so that a copy can answer them if nothing is tracked.
_READERS = {"argmax", "argmin", "count_nonzero", "getnnz", "max", "maximum", "min", "minimum", "nonzero"}
_READERS |= {"ceil", "floor", "nanmax", "nanmin", "rint", "sign", "tobsr"}


class SparseMatrix(HoldsTensors):
    """Any of SciPy's sparse classes, with a tensor of values. `is_matrix` is whether `*` means `@`."""

    __array_ufunc__ = None  # so that arrays and tensors leave their operators to this class
    ndim = 2

    def __init__(
        self, values: Tensor, pattern: Pattern, format: str, is_matrix: bool, is_padded: bool = False
    ) -> None:
        self._values, self._pattern, self._is_padded = values, pattern, is_padded
        self.format, self.is_matrix = format, is_matrix

    def _with(self, values: Tensor, pattern: Pattern | None = None, format: str = "") -> "SparseMatrix":
        pattern, format = pattern or self._pattern, format or self.format
        return SparseMatrix(values, pattern, format, self.is_matrix, self._is_padded)

    def _dense(self, x: Tensor) -> Any:
        return Matrix(x) if self.is_matrix else x

    def _tensors(self) -> list[Tensor]:
        return [self._values]

    @property
    def _scipys_class(self) -> Any:
        return getattr(scipy.sparse, f"{self.format}_{'matrix' if self.is_matrix else 'array'}")

    def _as_scipys(self, values: Host, kept: Any = slice(None)) -> Any:
        entries = self._pattern.rows[kept].copy(), self._pattern.columns[kept].copy()
        return self._scipys_class(scipy.sparse.coo_matrix((values[kept], entries), self.shape))

    def detach(self) -> Any:
        """SciPy's own matrix, with a copy of the values."""
        values = self._values.numpy()
        return self._as_scipys(values, values != 0 if self._is_padded else slice(None))

    _on_values = detach

    # Attributes

    @property
    def shape(self) -> Shape:
        return self._pattern.shape

    @property
    def dtype(self) -> DType:
        return self._values.dtype

    @property
    def device(self) -> str:
        return self._values.device

    @property
    def nnz(self) -> int:
        return int(np.count_nonzero(self._values.numpy())) if self._is_padded else self._values.size

    size = nnz

    @property
    def data(self) -> Tensor:
        self._show_entries("coo", "csr", "csc")
        return self._values

    @data.setter
    def data(self, values: Any) -> None:
        if (values := as_array(values, self.device)).shape != self.data.shape:
            raise ValueError(f"data: expected shape {self.data.shape}, got {values.shape}")
        self._values = values

    @property
    def coords(self) -> tuple[Host, Host]:
        self._show_entries("coo")
        return self._pattern.rows, self._pattern.columns

    @property
    def _compressed(self) -> Pattern:
        self._show_entries("csr", "csc")
        return self._pattern if self.format == "csr" else self._pattern.T

    row = property(lambda self: self.coords[0])
    col = property(lambda self: self.coords[1])
    indices = property(lambda self: self._compressed.columns)
    indptr = property(lambda self: np.broadcast_to(starts := self._compressed.row_starts, starts.shape))

    def _show_entries(self, *formats: str) -> None:
        """Check the format, and make the entries those that SciPy would have."""
        if self.format not in formats:
            raise TypeError(f"expected the format {' or '.join(formats)}, got {self.format}; use asformat")
        if self._is_padded and not (kept := self._values.numpy() != 0).all():
            if _may_need_gradient(self._values):
                raise ValueError(
                    "this matrix keeps zeros that SciPy would drop, since they have gradients. Its entries "
                    "are not SciPy's. Choose the entries yourself, as in csr_matrix((values, (i, j)))"
                )
            self._values, pattern = self._values[kept], self._pattern
            self._pattern = Pattern(pattern.rows[kept], pattern.columns[kept], self.shape)
        self._is_padded = False

    def __getattr__(self, name: str) -> Any:
        if name in _READERS and not is_tracked(self._values):
            return getattr(self.detach(), name)
        raise AttributeError(
            f"a sparse matrix of tensors has no {name}. Use A.toarray(), or A.detach() for the values alone"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError(
            "NumPy and SciPy cannot take a sparse matrix of tensors. Call them under tg.differentiable or "
            "through tapegraph.scipy, use A.toarray(), or pass A.detach() for the values alone"
        )

    def __bool__(self) -> bool:
        return bool(self.detach())

    def __repr__(self) -> str:
        return f"<{self.format} matrix of shape {self.shape}, with a tensor of {self.dtype} values>"

    # Conversions

    def _canonical(self) -> "SparseMatrix":
        """Return it in row-major order, with the entries at one place summed."""
        if self._pattern.is_canonical:
            return self._with(self._values, format="csr")
        places, targets = np.unique(self._pattern.places, return_inverse=True)
        values = zeros(len(places), self.dtype, self.device).at[targets].add(self._values)
        return self._with(values, Pattern(*np.divmod(places, self.shape[1]), self.shape), "csr")

    def _in_format(self, format: str) -> "SparseMatrix":
        if format not in ("coo", "csr", "csc", "dia", "lil", "dok", "bsr"):
            raise ValueError(f"expected the name of a sparse format, got {format!r}")
        ordered = self.T._canonical().T if format == "csc" else self._canonical()
        return ordered._with(ordered._values, format=format)

    def asformat(self, format: str | None, copy: bool = False) -> "SparseMatrix":
        if format in (None, self.format):
            return self.copy() if copy else self
        return (self._with(self._values, format="coo") if format == "coo" else self._in_format(format)).copy()

    tocoo = functools.partialmethod(asformat, "coo")
    tocsr = functools.partialmethod(asformat, "csr")
    tocsc = functools.partialmethod(asformat, "csc")
    todia = functools.partialmethod(asformat, "dia")
    tolil = functools.partialmethod(asformat, "lil")
    todok = functools.partialmethod(asformat, "dok")

    def toarray(self) -> Tensor:
        entries = self._pattern.rows, self._pattern.columns
        return zeros(self.shape, self.dtype, self.device).at[entries].add(self._values)

    def todense(self) -> Any:
        return self._dense(self.toarray())

    def copy(self) -> "SparseMatrix":
        return self._with(self._values.copy())

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> "SparseMatrix":
        return self._with(self._values.astype(np.dtype(dtype), copy=copy))

    def transpose(self, axes: None = None, copy: bool = False) -> "SparseMatrix":
        if axes not in (None, (1, 0)):
            raise ValueError(f"transpose: expected no axes, got {axes}")
        format = {"csr": "csc", "csc": "csr"}.get(self.format, self.format)
        return self._with(self._values.copy() if copy else self._values, self._pattern.T, format)

    T = property(transpose)
    real = property(lambda self: self._with(self._values.real))
    imag = property(lambda self: self._with(self._values.imag))

    def conjugate(self, copy: bool = True) -> "SparseMatrix":
        return self._with(self._values.conj())

    conj = conjugate

    # Parts

    def __getitem__(self, key: Any) -> Any:
        return rearranged(lambda numbered: numbered[on_host(key)], [self._indexable()])

    def diagonal(self, k: int = 0) -> Any:
        return rearranged(lambda numbered: numbered.diagonal(k), [self._canonical()])

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        return rearranged(lambda numbered: numbered.reshape(*shape, order=order), [self])

    def _indexable(self) -> "SparseMatrix":
        return self if self.format == "csc" else self._canonical()

    def _become(self, other: "SparseMatrix") -> None:
        other = other._in_format(self.format)
        self._values, self._pattern, self._is_padded = other._values, other._pattern, other._is_padded

    def _assign(self, write: Callable[[Any, Host], None], value: Any) -> None:
        """Change it as `write(matrix, value)` changes SciPy's. A constant zero leaves no entry."""
        is_constant = not (tensors_in(value) or devices.is_gpu_array(value))
        value = value.toarray() if is_sparse(value) else value

        def written(numbered: Any, new: Host) -> Any:
            with warnings.catch_warnings(action="ignore", category=scipy.sparse.SparseEfficiencyWarning):
                write(numbered, new * (np.asarray(value) != 0) if is_constant else new)
            numbered.eliminate_zeros()
            return numbered

        values = as_array(value, self.device).astype(self.dtype, copy=False)
        self._become(rearranged(written, [self._canonical(), values]))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._assign(lambda numbered, new: operator.setitem(numbered, on_host(key), new), value)

    def setdiag(self, values: Any, k: int = 0) -> None:
        self._assign(lambda numbered, new: numbered.setdiag(new, k), values)

    def sum_duplicates(self) -> None:
        self._become(self)

    sort_indices = sum_duplicates

    def eliminate_zeros(self) -> None:
        self._is_padded = True

    # Sums

    def sum(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Any:
        if out is not None:
            raise TypeError("sum: `out` is not honoured; assign the result")
        values = self._values.astype(np.zeros(0, self.dtype).sum(dtype=dtype).dtype, copy=False)
        if axis is None:
            return values.sum()
        if axis not in (-2, -1, 0, 1):
            raise ValueError(f"sum: expected an axis from -2 to 1, got {axis}")
        kept = self._pattern if axis % 2 else self._pattern.T
        sums = zeros(kept.shape[0], values.dtype, self.device).at[kept.rows].add(values)
        return Matrix(sums[:, None] if axis % 2 else sums[None]) if self.is_matrix else sums

    def mean(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Any:
        return (self / (self.shape[0] * self.shape[1] if axis is None else self.shape[axis])).sum(
            axis, dtype, out
        )

    def trace(self, offset: int = 0) -> Any:
        return self.diagonal(offset).sum()

    # Arithmetic

    def _result(self, values: Tensor, rows: Host, columns: Host, shape: Shape) -> "SparseMatrix":
        """Return the sum of those entries, in the format that SciPy gives to a result of two matrices."""
        entries = SparseMatrix(values, Pattern(rows, columns, shape), "coo", self.is_matrix, is_padded=True)
        return entries._in_format("csc" if self.format == "csc" else "csr")

    def _of_same_shape(self, other: Any) -> "SparseMatrix":
        if other.shape != self.shape:
            raise ValueError(f"expected sparse matrices of one shape, got {self.shape} and {other.shape}")
        return lifted(other, self)

    def __add__(self, other: Any) -> Any:
        if is_sparse(other):
            other = self._of_same_shape(other)
            a, b, values = self._pattern, other._pattern, concatenate(promoted(self._values, other._values))
            return self._result(values, np.r_[a.rows, b.rows], np.r_[a.columns, b.columns], self.shape)
        if not _is_scalar(other):
            return self._dense(operator.add(*promoted(self.toarray(), as_array(other, self.device))))
        if isinstance(other, Tensor) or other != 0:  # Python's `sum` begins with 0
            raise NotImplementedError("a scalar cannot be added to a sparse matrix; use A.toarray()")
        return self.copy()

    __radd__ = __add__

    def __neg__(self) -> "SparseMatrix":
        return self._with(-self._values)

    def __sub__(self, other: Any) -> Any:
        return (
            -(-self + other)
            if is_sparse(other) or _is_scalar(other)
            else self + -as_array(other, self.device)
        )

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _with_dense(self, function: Callable[[Any, Any], Tensor], other: Any) -> "SparseMatrix":
        """Apply a linear `function` to each value, and to the element of `other` that it broadcasts with."""
        if isinstance(other, int | float | complex) and not isinstance(other, np.generic):
            return self._with(
                function(self._values.astype(np.result_type(self.dtype, other), copy=False), other)
            )
        values, x = promoted(self._values, as_array(other, self.device))
        if not x.ndim:
            return self._with(function(values, x))
        if np.broadcast_shapes(x.shape, self.shape) != self.shape:
            raise ValueError(f"expected an array that broadcasts to shape {self.shape}, got {x.shape}")
        x = x[None] if x.ndim == 1 else x
        picked = x[self._pattern.rows % x.shape[0], self._pattern.columns % x.shape[1]]
        return self._with(function(values, picked), format="coo")

    def multiply(self, other: Any) -> "SparseMatrix":
        if not is_sparse(other):
            return self._with_dense(operator.mul, other)
        a, b = self._canonical(), self._of_same_shape(other)._canonical()
        _, in_a, in_b = np.intersect1d(a._pattern.places, b._pattern.places, True, return_indices=True)
        values = operator.mul(*promoted(a._values[in_a], b._values[in_b]))
        return self._result(values, a._pattern.rows[in_a], a._pattern.columns[in_a], self.shape)

    def __mul__(self, other: Any) -> Any:
        return self @ other if self.is_matrix and not _is_scalar(other) else self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        return self.__rmatmul__(other) if self.is_matrix and not _is_scalar(other) else self.multiply(other)

    def __truediv__(self, other: Any) -> "SparseMatrix":
        if is_sparse(other):
            raise TypeError("dividing by a sparse matrix would divide by its zeros; use A.toarray()")
        dtype = np.result_type(self.dtype, np.float64 if _is_scalar(other) else np.float32)
        return self.astype(dtype, copy=False)._with_dense(operator.truediv, other)

    def __imul__(self, other: Any) -> Any:
        if not _is_scalar(other):
            return self * other
        self._values[...] = (self * other)._values  # which its transposes share
        return self

    def __itruediv__(self, other: Any) -> Any:
        return self.__imul__(1 / other) if _is_scalar(other) else self / other

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "SparseMatrix":
        summed = self._in_format(self.format)
        return summed._with(function(summed._values))

    def __abs__(self) -> "SparseMatrix":
        return self._mapped(abs)

    def sqrt(self) -> "SparseMatrix":
        return self.power(0.5)

    def power(self, n: Any) -> "SparseMatrix":
        if not _is_scalar(n) or not n > 0:
            raise ValueError(f"power: expected a positive scalar, which leaves zeros as they are, got {n}")
        return self._mapped(lambda values: values**n)

    def __pow__(self, n: Any) -> Any:
        if not self.is_matrix:
            return self.power(n)
        if operator.index(n) < 1:
            raise ValueError(f"expected a positive power of a sparse matrix, got {n}")
        return functools.reduce(operator.matmul, [self] * (n - 1), self.copy())

    def dot(self, other: Any) -> Any:
        return self.multiply(other) if _is_scalar(other) else self @ other

    def __matmul__(self, other: Any) -> Any:
        x = lifted(other, self) if is_sparse(other) else as_array(other, self.device)
        if x.ndim not in (1, 2) or x.shape[0] != self.shape[1]:
            raise ValueError(f"matmul: expected a vector or matrix of length {self.shape[1]}, got {x.shape}")
        if isinstance(x, SparseMatrix):
            return self._times_sparse(x._canonical())
        values, x = promoted(self._values, x)
        y = product(values, x[:, None] if x.ndim == 1 else x, self._pattern)
        return y.reshape(-1) if x.ndim == 1 else Matrix(y) if type(other) in KINDS else y

    def __rmatmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return lifted(other, self) @ self
        y = (self.T @ as_array(other, self.device).T).T
        return Matrix(y) if type(other) in KINDS else y

    def _times_sparse(self, other: "SparseMatrix") -> "SparseMatrix":
        """Pair each entry (i, k) with every entry in row k of `other`, which is canonical."""
        a, b = self._pattern, other._pattern
        starts = np.asarray(b.row_starts)
        counts = np.diff(starts)[a.columns]
        in_a = np.repeat(np.arange(len(counts)), counts)
        in_b = np.arange(len(in_a)) + (starts[a.columns] - (np.cumsum(counts) - counts))[in_a]
        values = operator.mul(*promoted(self._values[in_a], other._values[in_b]))
        return self._result(values, a.rows[in_a], b.columns[in_b], (a.shape[0], b.shape[1]))

    def _compare(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        """A mask has no gradient, so SciPy can make it."""
        return function(self.detach(), on_host(other))

    __eq__ = functools.partialmethod(_compare, operator.eq)
    __ne__ = functools.partialmethod(_compare, operator.ne)
    __lt__ = functools.partialmethod(_compare, operator.lt)
    __le__ = functools.partialmethod(_compare, operator.le)
    __gt__ = functools.partialmethod(_compare, operator.gt)
    __ge__ = functools.partialmethod(_compare, operator.ge)


def is_sparse(x: Any) -> bool:
    """Return whether it is a sparse matrix of ours, of SciPy's or of CuPy's."""
    return hasattr(type(x), "tocsr")


def _is_scalar(x: Any) -> bool:
    return np.isscalar(x) or getattr(x, "shape", None) == ()


def _may_need_gradient(x: Tensor) -> bool:
    """Return whether it is tracked, or would be outside `no_grad`."""
    return x.requires_grad or bool(x._node and x._node.graphs)


def promoted(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors in the dtype that SciPy gives them together, which has at least 32-bit floats."""
    dtype = np.result_type(*[dtypes.float32 if x.dtype in dtypes.HALVES else x.dtype for x in tensors])
    return [x if x.dtype == dtype else x.astype(dtype) for x in tensors]


def on_host(tree: Any) -> Any:
    """Return indices, or other things that have no gradient, as SciPy takes them."""

    def convert(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.numpy()[()]
        if isinstance(x, SparseMatrix):
            return x.detach()
        return devices.to_host(x) if devices.is_gpu_array(x) else x

    return convert(tree) if is_sparse(tree) else map_leaves(convert, tree)


def rearranged(function: Callable[..., Any], operands: Sequence[SparseMatrix | Tensor]) -> Any:
    """Return `function(*operands)`, for a SciPy function that moves or repeats values but never adds them."""
    values, numbered, count, is_padded = [], [], 0, False
    for x in operands:
        x = x._in_format(x.format) if isinstance(x, SparseMatrix) else x
        values.append(x._values if isinstance(x, SparseMatrix) else x.ravel())
        numbers = count + 1.0 + np.arange(values[-1].size)  # 0 stands for a place without an entry
        numbered.append(x._as_scipys(numbers) if isinstance(x, SparseMatrix) else numbers.reshape(x.shape))
        count += len(numbers)
        is_padded |= not isinstance(x, SparseMatrix) or x._is_padded
    found, values = function(*numbered), promoted(*values)
    table = concatenate([zeros(1, values[0].dtype, values[0].device), *values])
    if not is_sparse(found):
        picked = table[np.asarray(found, np.int64)]
        return Matrix(picked) if isinstance(found, np.matrix) else picked
    numbers, pattern = entries_of(found)
    picked = table[numbers.astype(np.int64)]
    return SparseMatrix(picked, pattern, found.format, scipy.sparse.isspmatrix(found), is_padded)


def as_sparse(x: Any, device: str) -> SparseMatrix:
    """Return any matrix as one of ours. Every element of a tracked dense tensor becomes an entry."""
    if is_sparse(x):
        return _on_device(x, device)
    if not (tensors_in(x) or devices.is_gpu_array(x)):
        return _on_device(scipy.sparse.coo_matrix(x), device)
    dense = as_array(x, device)
    if not _may_need_gradient(dense) and recording.local.step is None:  # a captured step cannot read it
        return _on_device(scipy.sparse.coo_matrix(np.atleast_2d(promoted(dense)[0].numpy())), device).copy()
    shape = (1, 1, *dense.shape)[-max(dense.ndim, 2) :]
    pattern = Pattern(*np.divmod(np.arange(dense.size), shape[-1]), shape)
    return SparseMatrix(dense.flatten(), pattern, "coo", is_matrix=True, is_padded=True)


def lifted(matrix: Any, like: Any) -> SparseMatrix:
    """Return SciPy's or CuPy's sparse matrix as one of ours, on the device of the tensor or matrix `like`.

    The calls for one matrix share a copy of it until it changes, so do not write into the result's `data`.
    """
    return _on_device(matrix, device_for(like))


def _on_device(matrix: Any, device: str) -> SparseMatrix:
    if isinstance(matrix, SparseMatrix):
        return matrix if matrix.device == device else matrix._with(matrix._values.to(device))
    values, pattern = snapshot(matrix)
    array = values if device == CPU else pattern.once(device, lambda: devices.to_device(values, device))
    return SparseMatrix(asarray(array), pattern, matrix.format, not isinstance(matrix, scipy.sparse.sparray))
