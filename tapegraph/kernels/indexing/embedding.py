"""The rows of a table at some indices, and the sums of their gradients. See embedding.cu."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tapegraph.backend import devices, driver, dtypes, launcher
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, divider
from tapegraph.backend.devices import Array
from tapegraph.backend.plans import Operands, planned
from tapegraph.compiler.fused import Work
from tapegraph.kernels import ordering
from tapegraph.kernels.indexing import bounds
from tapegraph.kernels.segments.grouping import Partition

_TILE, _FAN, _CHUNK = 512, 16, 32  # as in embedding.cu
_MAX_UNCHUNKED = 4 * _CHUNK  # uses, which one thread sums sooner than a further launch would
_MAX_MERGED = 2**17  # uses; for more, a radix sort does far less work
_MAX_COUNT = 2**30  # of rows and of uses, which a key holds in 32 bits each
_SORTING_BLOCK = 64  # so that a few uses still spread over the whole GPU
_INDICES = (np.dtype(np.int32), dtypes.int64)


@planned
def look_up(operands: Operands) -> Work:
    """Plan (table, indices) -> (the rows, a copy of the indices), with `bounds.check_range`'s check."""
    table, indices = operands
    if not (has_kernels(table, indices) and indices.dtype in _INDICES):
        return _look_up_by_indexing

    def plan(given: Operands) -> Work:
        width = ordering.width_for(table.shape[1], table)
        given = (*given, bounds.fault_for(table))
        launch = _LOOK_UP.plan(
            given,
            (*given, bounds.code_of(bounds.INDEX), len(table), _packs(table, width)),
            shape=[(*indices.shape, table.shape[1]), indices.shape],
            size=indices.size * table.shape[1] // width,
            template={"Width": width},
        )
        return lambda given: launch((*given, bounds.fault_for(given[0])))

    return ordering.in_order(operands, 0, (), plan)


@planned
def add_rows(operands: Operands, padding: int | None, averages: bool, are_keys: bool = False) -> Work:
    """Plan to add, in place, (table, gradients of rows, the indices from `look_up`).

    The plan returns the table in a list. If there is no kernel for these arrays, it does nothing and the list
    is empty. Row `padding` is left alone. With `averages` a row gets the mean of its gradients.
    `are_keys` says that the indices have been through `sorted_keys`.
    """
    table, gy, ids = operands
    is_usual = (are_keys or ids.dtype == np.int32) and table.dtype in (gy.dtype, dtypes.accumulator(gy.dtype))
    if not (is_usual and has_kernels(table, ids)):
        return lambda _: []
    plan = functools.partial(_plan_adding, -1 if padding is None else padding, averages)
    return ordering.in_order(operands, 0, (), plan)


def has_kernels(table: Array, indices: Array) -> bool:
    fits = 0 < indices.size < _MAX_COUNT and table.size and len(table) < _MAX_COUNT
    return bool(
        launcher.launches(table) and fits and table.dtype in dtypes.FLOATS and table.flags.c_contiguous
    )


def _look_up_by_indexing(operands: Operands) -> Sequence[Array]:
    table, ids = operands[0], bounds.as_int64(operands[1])
    bounds.check_range(ids, 0, len(table))
    return table[ids.reshape(-1)].reshape(*ids.shape, table.shape[1]), ids


def _plan_sorting(operands: Operands, rows: int) -> Callable[[Operands], Array]:
    """Plan (int32 indices of a table with that many rows) -> their keys, in rising order."""
    (ids,), uses = operands, operands[0].size
    if uses > _MAX_MERGED:
        return lambda given: _KEYS_IN_ORDER(
            given[0], Partition(given[0].reshape(1, -1), rows).order, shape=uses
        )
    keys = devices.xp_of(ids).empty(uses, dtypes.int64)
    passes = [_SORT_TILES.plan([ids], shape=uses, block=_SORTING_BLOCK)]
    while (run := _TILE * _FAN ** (len(passes) - 1)) < uses:
        passes.append(_MERGE_RUNS.plan([keys], (keys, run), shape=uses, block=_SORTING_BLOCK))

    def merge(given: Operands) -> Array:
        for sort in passes:
            given = sort(given)
        return given[0]

    return merge


sorted_keys = planned(_plan_sorting)


def _plan_adding(padding: int, averages: bool, operands: Operands) -> Work:
    table, gy, ids = operands
    uses, length, empty = ids.size, table.shape[1], devices.xp_of(gy).empty
    width = math.gcd(ordering.width_for(length, gy, table), 4)
    packs, keys, template = _packs(table, width), empty(uses, dtypes.int64), {"Width": width}
    sort = None if ids.dtype == dtypes.int64 else _plan_sorting([ids], len(table))
    sums = sum_chunks = None
    if uses > _MAX_UNCHUNKED:
        sums = empty((uses // _CHUNK, length), dtypes.accumulator(gy.dtype))
        size = sums.size // width
        sum_chunks = _SUM_CHUNKS.plan(
            (gy, keys), (gy, keys, packs), shape=sums.shape, size=size, template=template
        )
    given = table, gy, keys, sums
    by_row = uses >= 2 * len(table)
    args = (*given, uses, packs, padding, averages, by_row)
    size = (len(table) if by_row else uses) * length // width
    add = _ADD_ROWS.plan(given, args, shape=(), size=size, template=template)

    def sort_and_add(given: Operands) -> Sequence[Array]:
        table, gy, keys = given
        keys = keys if sort is None else sort((keys,))
        add((table, gy, keys, None if sum_chunks is None else sum_chunks((gy, keys))[0]))
        return [table]

    return sort_and_add


def _packs(table: Array, width: int) -> Struct:
    return Struct(DIVIDER, *divider(table.shape[1] // width))


_SOURCE = driver.read(Path(__file__).with_suffix(".cu"))
_LOOK_UP = driver.Function(_SOURCE, "look_up")
_SORT_TILES = driver.Function(_SOURCE, "sort_tiles")
_MERGE_RUNS = driver.Function(_SOURCE, "merge_runs")
_KEYS_IN_ORDER = launcher.Kernel(Path(__file__).with_suffix(".cu"), "keys_in_order")
_SUM_CHUNKS = driver.Function(_SOURCE, "sum_chunks")
_ADD_ROWS = driver.Function(_SOURCE, "add_rows")
