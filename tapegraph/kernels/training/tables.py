"""The host's side of tensors.cuh: tables of addresses, by which one launch works on many tensors."""

import array
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from tapegraph.backend import copying
from tapegraph.backend.binding import Struct
from tapegraph.backend.devices import Array

Column = list[Array]  # one for each parameter

BLOCK = 256
_MAX_TENSORS, _MAX_STATES, _IN_FLIGHT = 64, 3, 4
_COLUMN_BYTES = 8 * _MAX_TENSORS
_NEVER = 2**62  # the first block of a row that is not used


def packed(arrays: Column) -> Column:
    """Return GPU arrays in row-major order, with copies only of those that are not."""
    return [x if x._c_contiguous else copying.copy(x) for x in arrays]


def unpack(copies: Column, arrays: Column) -> None:
    """Write what has been done to the result of `packed` back into its arrays."""
    for x, copy in zip(arrays, copies, strict=True):
        if copy is not x:
            x[...] = copy


def of(columns: list[Any], in_bytes: bool = False) -> Iterator[tuple[Struct, int]]:
    """Yield a `Tensors` for as many rows at a time as it holds, with its number of threads."""
    for start in range(0, len(columns[0]), _MAX_TENSORS):
        rows, addresses = slice(start, start + _MAX_TENSORS), b""
        for column in columns:
            found = () if column is None else [x.data.ptr for x in column[rows]]
            addresses += array.array("Q", found).tobytes().ljust(_COLUMN_BYTES, b"\0")
        extents, size = _extents(*[x.nbytes if in_bytes else x.size for x in columns[0][rows]])
        yield Struct.of_bytes(extents + addresses.ljust((2 + _MAX_STATES) * _COLUMN_BYTES, b"\0")), size


@functools.lru_cache(maxsize=256)
def _extents(*counts: int) -> tuple[bytes, int]:
    *firsts, blocks = itertools.accumulate([-(-n // (BLOCK * _IN_FLIGHT)) for n in counts], initial=0)
    spare = _MAX_TENSORS - len(counts)
    return array.array("q", [*counts, *[0] * spare, *firsts, *[_NEVER] * spare]).tobytes(), blocks * BLOCK
