"""SciPy's ways to make a sparse matrix. Without a tensor among their arguments they give SciPy's own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from tapegraph.backend import dtypes
from tapegraph.numpy.namespace import Lacking, answering, as_array, device_for, in_place_of, tensors_in
from tapegraph.scipy.sparse.matrix import SparseMatrix, as_sparse, is_sparse, on_host, promoted, rearranged
from tapegraph.scipy.sparse.pattern import Pattern

_sparse = in_place_of("scipy.sparse")


class Constructor(type):
    """The type of our `csr_matrix` and its kin. Both SciPy's matrices and ours count as their instances."""

    _real: type
    _make: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._make(*args, **kwargs)

    def __instancecheck__(cls, x: Any) -> bool:
        return issubclass(x._scipys_class if isinstance(x, SparseMatrix) else type(x), cls._real)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other._real if isinstance(other, Constructor) else other, cls._real)


def constructor(name: str) -> Constructor:
    """Return what stands for SciPy's class of that name."""
    real = getattr(scipy.sparse, name)
    make = answering(real, f"scipy.sparse.{name}", functools.partial(_construct, name))
    members = {"_real": real, "_make": make, "__doc__": f"SciPy's {name}.", "__module__": __package__}
    return Constructor(name, (), members)


def _construct(
    name: str, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, *, maxprint: Any = None
) -> Any:
    format, device, shape = name[:3], device_for(arg1), on_host(shape)
    real = getattr(scipy.sparse, name)
    if not isinstance(arg1, tuple):
        found = as_sparse(arg1, device)
        if name.endswith("array") and not is_sparse(arg1) and as_array(arg1, device).ndim != 2:
            raise Lacking("other than two axes")
        if shape is not None and tuple(shape) != found.shape:
            raise ValueError(f"expected the matrix's own shape, {found.shape}, got {shape}")
    elif not (data := as_array(arg1[0], device)).ndim:  # the tuple is a shape
        return real(on_host(arg1), shape, dtype)
    elif format == "dia":
        found = rearranged(lambda numbers: real((numbers, *on_host(arg1[1:])), shape), [data])
    elif format in ("coo", "csr", "csc"):
        # SciPy checks the indices, and keeps their order in these two forms.
        form = scipy.sparse.coo_array if len(arg1) == 2 else real
        entries = form((np.empty(data.shape), *on_host(arg1[1:])), shape).tocoo()
        values = data if entries.nnz == len(data) else data[: entries.nnz]
        pattern = Pattern(entries.row, entries.col, entries.shape)
        found = SparseMatrix(values, pattern, "coo" if len(arg1) == 2 else format, True)
    else:
        raise Lacking("a tuple")
    found = _typed(found, dtype).asformat(format, copy)
    return SparseMatrix(found._values, found._pattern, format, name.endswith("matrix"), found._is_padded)


def _typed(matrix: SparseMatrix, dtype: Any) -> SparseMatrix:
    return matrix if dtype is None else matrix.astype(dtype, copy=False)


def _diagonals(real: Any, diagonals: Any, offsets: Any, shape: Any, format: Any, dtype: Any) -> SparseMatrix:
    offsets, device = on_host(offsets), device_for(diagonals)
    is_one = np.ndim(offsets) == 0

    def place(*numbers: Any) -> Any:
        return real(numbers[0] if is_one else numbers, offsets=offsets, shape=shape, format=format)

    given = [as_array(each, device) for each in ([diagonals] if is_one else diagonals)]
    floats = [x if x.dtype in dtypes.INEXACT or dtype is not None else x.astype("float64") for x in given]
    return _typed(rearranged(place, floats), dtype)


@_sparse
def diags(diagonals: Any, offsets: Any = 0, shape: Any = None, format: Any = None, dtype: Any = None) -> Any:
    """The matrix with those diagonals."""
    return _diagonals(scipy.sparse.diags, diagonals, offsets, shape, format, dtype)


@_sparse
def diags_array(
    diagonals: Any, /, *, offsets: Any = 0, shape: Any = None, format: Any = None, dtype: Any = None
) -> Any:
    """The array with those diagonals."""
    return _diagonals(scipy.sparse.diags_array, diagonals, offsets, shape, format, dtype)


@_sparse
def spdiags(data: Any, diags: Any, m: Any = None, n: Any = None, format: Any = None) -> Any:
    """The matrix whose diagonals are the rows of `data`, which line up with its columns."""
    rows = as_array(data, device_for(data))
    return rearranged(lambda numbers: scipy.sparse.spdiags(numbers, on_host(diags), m, n, format), [rows])


@_sparse
def kron(A: Any, B: Any, format: Any = None) -> Any:
    """The Kronecker product."""
    left, right = (as_sparse(x, device_for((A, B))) for x in (A, B))
    a, b = left._pattern, right._pattern
    rows = np.add.outer(a.rows * b.shape[0], b.rows).ravel()
    columns = np.add.outer(a.columns * b.shape[1], b.columns).ravel()
    pattern = Pattern(rows, columns, (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]))
    x, y = promoted(left._values, right._values)
    is_matrix, is_padded = left.is_matrix and right.is_matrix, left._is_padded or right._is_padded
    return SparseMatrix((x[:, None] * y).ravel(), pattern, "coo", is_matrix, is_padded).asformat(format)


def _joined(real: Any, blocks: Any, format: Any, dtype: Any) -> SparseMatrix:
    """Return `real(blocks)`, for a flat sequence of them in which None stands for zeros."""
    blocks = list(blocks)
    device = device_for([each for each in blocks if tensors_in(each)])

    def join(*numbered: Any) -> Any:
        rest = iter(numbered)
        return real([None if each is None else next(rest) for each in blocks], format=format)

    return _typed(rearranged(join, [as_sparse(each, device) for each in blocks if each is not None]), dtype)


def _grid(real: Any, blocks: Any, format: Any, dtype: Any) -> SparseMatrix:
    def join(flat: list[Any], format: Any) -> Any:
        rest = iter(flat)
        return real([[next(rest) for _ in row] for row in blocks], format=format)

    return _joined(join, [each for row in blocks for each in row], format, dtype)


@_sparse
def bmat(blocks: Any, format: Any = None, dtype: Any = None) -> Any:
    """The matrix made of rows of blocks."""
    return _grid(scipy.sparse.bmat, blocks, format, dtype)


@_sparse
def block_array(blocks: Any, *, format: Any = None, dtype: Any = None) -> Any:
    """The array made of rows of blocks."""
    return _grid(scipy.sparse.block_array, blocks, format, dtype)


@_sparse
def hstack(blocks: Any, format: Any = None, dtype: Any = None) -> Any:
    """The blocks side by side."""
    return _joined(scipy.sparse.hstack, blocks, format, dtype)


@_sparse
def vstack(blocks: Any, format: Any = None, dtype: Any = None) -> Any:
    """The blocks one above the other."""
    return _joined(scipy.sparse.vstack, blocks, format, dtype)


@_sparse
def block_diag(mats: Any, format: Any = None, dtype: Any = None) -> Any:
    """The matrix with those blocks along its diagonal."""
    return _joined(scipy.sparse.block_diag, mats, format, dtype)


@_sparse
def tril(A: Any, k: int = 0, format: Any = None) -> Any:
    """The entries on and below diagonal `k`."""
    return rearranged(lambda numbered: scipy.sparse.tril(numbered, k, format), [as_sparse(A, device_for(A))])


@_sparse
def triu(A: Any, k: int = 0, format: Any = None) -> Any:
    """The entries on and above diagonal `k`."""
    return rearranged(lambda numbered: scipy.sparse.triu(numbered, k, format), [as_sparse(A, device_for(A))])
