"""Where a sparse matrix has its entries, and its product with a dense tensor."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from tapegraph.backend import recording
from tapegraph.backend.devices import CPU, Shape
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.indexing.selection import Selection
from tapegraph.ops.arrays.parts import getitem, scatter
from tapegraph.ops.elementwise.rules import conjugated

Host: TypeAlias = np.ndarray[Any, Any]


class Pattern:
    """The row and column of each entry, on the host. It never changes. Entries at one place add up."""

    def __init__(self, rows: Host, columns: Host, shape: Shape) -> None:
        if len(shape) != 2:
            raise ValueError(f"expected a sparse matrix with two axes, got {shape}. For a row, use A[[i]]")
        self.rows, self.columns = rows.astype(np.int64), columns.astype(np.int64)
        self.rows.flags.writeable = self.columns.flags.writeable = False
        self.shape = int(shape[0]), int(shape[1])
        self._on_devices: dict[Any, Any] = {}

    @functools.cached_property
    def T(self) -> "Pattern":
        return Pattern(self.columns, self.rows, self.shape[::-1])

    @property
    def places(self) -> Host:
        """Each entry's index in the flattened matrix."""
        return self.rows * self.shape[1] + self.columns

    @functools.cached_property
    def is_canonical(self) -> bool:
        """Whether the entries are in row-major order, with no two at one place."""
        return bool((np.diff(self.places) > 0).all())

    @functools.cached_property
    def row_starts(self) -> Host | None:
        """SciPy's `indptr`, or None if the entries are not grouped by row."""
        is_grouped = (np.diff(self.rows) >= 0).all()
        return np.searchsorted(self.rows, np.arange(self.shape[0] + 1)) if is_grouped else None

    def filled(self, values: Host) -> Any:
        """Return a SciPy array that shares these arrays, in the format that needs no sorting."""
        if self.row_starts is not None:
            return scipy.sparse.csr_array((values, self.columns, self.row_starts), self.shape)
        if self.T.row_starts is not None:
            return scipy.sparse.csc_array((values, self.rows, self.T.row_starts), self.shape)
        return scipy.sparse.coo_array((values, (self.rows, self.columns)), self.shape)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Return `make()`, cached, so that a loop uploads its arrays to a GPU only once.

        A captured step has a cache of its own, since its arrays lie in the CUDA graph's memory.
        """
        step = recording.local.step
        cache = self._on_devices if step is None else step.kept.setdefault(self, {})
        if key not in cache:
            cache[key] = make()
        return cache[key]

    def _held(self) -> list[Any]:
        """Nothing can write into a pattern, so the tape need not look inside."""
        return []


@op(higher_order=True)
def product(values: Tensor, x: Tensor, _pattern: Pattern) -> Result:
    """Return the sparse matrix times the dense matrix `x`, which has the dtype of `values`."""
    shape = _pattern.shape[0], x.shape[1]
    if x.device == CPU:
        y = Tensor(np.reshape(_pattern.filled(values.data) @ x.data, shape))
    else:
        columns, rows = _pattern.once(
            (x.device, shape),
            lambda: [
                Selection((_pattern.columns,), x.shape, x.device),
                Selection((_pattern.rows,), shape, x.device),
            ],
        )
        y = scatter(values[:, None] * getitem(x, columns), rows, shape)
    return y, (
        lambda gy: outer_entries(gy, x, _pattern),
        lambda gy: product(conjugated(values), gy, _pattern.T),
    )


def outer_entries(a: Tensor, b: Tensor, pattern: Pattern) -> Tensor:
    """Return the entries of `a @ adjoint(b)` that lie in the pattern."""
    return (a[pattern.rows] * conjugated(b)[pattern.columns]).sum(1)
