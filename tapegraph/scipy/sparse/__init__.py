"""`scipy.sparse`, for matrices whose values are tensors."""

import importlib
from typing import Any

import scipy.sparse as _real

from tapegraph.numpy.namespace import the_rest_of
from tapegraph.scipy.sparse.building import block_array as block_array
from tapegraph.scipy.sparse.building import block_diag as block_diag
from tapegraph.scipy.sparse.building import bmat as bmat
from tapegraph.scipy.sparse.building import constructor
from tapegraph.scipy.sparse.building import diags as diags
from tapegraph.scipy.sparse.building import diags_array as diags_array
from tapegraph.scipy.sparse.building import hstack as hstack
from tapegraph.scipy.sparse.building import kron as kron
from tapegraph.scipy.sparse.building import spdiags as spdiags
from tapegraph.scipy.sparse.building import tril as tril
from tapegraph.scipy.sparse.building import triu as triu
from tapegraph.scipy.sparse.building import vstack as vstack
from tapegraph.scipy.sparse.matrix import OPERATORS as OPERATORS
from tapegraph.scipy.sparse.matrix import SparseMatrix as SparseMatrix
from tapegraph.scipy.sparse.matrix import lifted as lifted

spmatrix, sparray = constructor("spmatrix"), constructor("sparray")
coo_matrix, coo_array = constructor("coo_matrix"), constructor("coo_array")
csr_matrix, csr_array = constructor("csr_matrix"), constructor("csr_array")
csc_matrix, csc_array = constructor("csc_matrix"), constructor("csc_array")
dia_matrix, dia_array = constructor("dia_matrix"), constructor("dia_array")
lil_matrix, lil_array = constructor("lil_matrix"), constructor("lil_array")
dok_matrix, dok_array = constructor("dok_matrix"), constructor("dok_array")


def issparse(x: Any) -> bool:
    """Whether it is one of SciPy's sparse matrices or arrays, or one of ours."""
    return isinstance(x, SparseMatrix) or _real.issparse(x)


def isspmatrix(x: Any) -> bool:
    """Whether it is sparse, and of a `_matrix` kind."""
    return isinstance(x, spmatrix)


_the_rest = the_rest_of("scipy.sparse")


def __getattr__(name: str) -> Any:
    if name in ("linalg", "csgraph"):
        return importlib.import_module(f"{__name__}.{name}")
    if name.startswith("isspmatrix_") and hasattr(_real, name):
        return lambda x: isspmatrix(x) and x.format == name.removeprefix("isspmatrix_")
    return _the_rest(name)
