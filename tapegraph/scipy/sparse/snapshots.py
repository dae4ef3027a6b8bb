"""Copies of SciPy's and CuPy's matrices, which their owners may change before backward runs."""

import weakref
from typing import Any

import numpy as np
import scipy.sparse

from tapegraph.numpy.namespace import tensors_in
from tapegraph.scipy.sparse.pattern import Host, Pattern

# By the id of a living matrix: copies of its arrays as they last were, and its `entries_of`.
_snapshots: dict[int, tuple[list[Any], tuple[Host, Pattern]]] = {}
_ARRAYS = {
    "coo": ("row", "col"),
    "csr": ("indices", "indptr"),
    "csc": ("indices", "indptr"),
    "dia": ("offsets",),
}


def entries_of(matrix: Any) -> tuple[Host, Pattern]:
    """Return a copy of the values of SciPy's matrix, and their pattern."""
    entries = (matrix if matrix.format in ("coo", "csc") else matrix.tocsr()).tocoo()
    return np.array(entries.data), Pattern(entries.row, entries.col, entries.shape)


def snapshot(matrix: Any) -> tuple[Host, Pattern]:
    """Return `entries_of(matrix)`. The last copy is reused if nothing has changed, as in most loops."""
    if matrix.format not in _ARRAYS:
        return entries_of(matrix)
    arrays = [getattr(matrix, name) for name in ("data", *_ARRAYS[matrix.format])]
    if tensors_in(arrays):
        raise TypeError("SciPy's own matrix cannot hold a tensor. Make one with csr_matrix((data, (i, j)))")
    if id(matrix) in _snapshots:
        before, (values, pattern) = _snapshots[id(matrix)]
        if pattern.shape == matrix.shape and all(map(_is_same, arrays, before)):
            return values, pattern
    else:
        weakref.finalize(matrix, _snapshots.pop, id(matrix), None)
    entries = entries_of(matrix if scipy.sparse.issparse(matrix) else matrix.get())
    _snapshots[id(matrix)] = [each.copy() for each in arrays], entries
    return entries


def _is_same(a: Any, b: Any) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and bool((a == b).all())
