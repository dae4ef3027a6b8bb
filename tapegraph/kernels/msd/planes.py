"""Matrix products on *planes*: arrays (rows, pitch) with few rows and a great many columns.

On these shapes cuBLAS takes about twice as long as our kernels. planes.cu has them in ordinary arithmetic,
and planes_tf32.cu on tensor cores.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tapegraph.backend import devices, driver, launcher
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, WARP, WIDEST_ACCESS, divider, threads_for
from tapegraph.backend.devices import Array, xp_of
from tapegraph.backend.plans import Operands

Step: TypeAlias = Callable[[Operands], object]  # a plan that writes into its operands

_PITCH = 128
_TILE = 8  # every kernel takes rows, and columns, in multiples of this
_CPU_COLUMNS = 2**14  # at a time, so that a temporary stays in the cache
# As in planes.cu. So many tiles fit in the threads' registers. Those of `dot` are for 4-byte elements.
_ADDERS, _COMBINE_BLOCK, _DOT_BLOCK = 8, 128, 256
_COMBINE_TILES, _DOT_ROW_TILES, _DOT_COLUMN_TILES = 13, 13, 9
# As in planes_tf32.cu: a block's threads, and each kernel's blocks on a multiprocessor.
_TF32_BLOCK, _TF32_COMBINE_BLOCKS, _TF32_DOT_BLOCKS = 128, 3, 2
_TF32_COMBINE_TILES, _TF32_DOT_TILE_PAIRS = 12, 3  # of rows, whose sums fit in the threads' registers
_TF32_WEIGHT_TILES = 112  # in a block's shared memory
_TF32_TERMS = _TF32_WEIGHT_TILES // 4 * _TILE  # in one launch, so that a block can hold four tiles of rows
_MAX_ALIASES = 112  # a run has at most 108 taps

INTERIOR = np.dtype([("image", DIVIDER), ("pixels", "i8"), ("margin", "i8")])
_ALIASES = np.dtype([("interior", INTERIOR), ("starts", "i8", _MAX_ALIASES)])


class Matrix(NamedTuple):
    """Where a matrix (rows, terms) lies in a row-major array: from element `at`, with these steps."""

    rows: int
    terms: int
    row_step: int
    term_step: int
    at: int = 0

    def transposed(self) -> "Matrix":
        return Matrix(self.terms, self.rows, self.term_step, self.row_step, self.at)

    def view(self, array: Array) -> Array:
        """Return it as a view of a NumPy array."""
        strides = self.row_step * array.itemsize, self.term_step * array.itemsize
        return np.ndarray((self.rows, self.terms), array.dtype, array, self.at * array.itemsize, strides)


class Aliases(NamedTuple):
    """Where to read planes that are not stored in the *interior*, because they repeat others there.

    The interior is those of the first `pixels` that lie at least `margin` from both ends of their `image`.
    There, plane k is read as if it began at element `starts[k]`. All these count elements, in whole packs
    of 16 bytes. A plane that is stored everywhere has `starts[k] == k * pitch`.
    """

    image: int = 1
    pixels: int = 0
    margin: int = 0
    starts: tuple[int, ...] = ()

    def interior(self) -> tuple[Any, ...]:
        """Return the fields of an `Interior`."""
        return divider(self.image), self.pixels, self.margin

    def struct(self) -> Struct:
        return Struct(_ALIASES, self.interior(), np.pad(self.starts, (0, _MAX_ALIASES - len(self.starts))))


NO_ALIASES = Aliases()


def empty(rows: int, length: int, like: Array) -> Array:
    """Return planes with room for `length` elements, padded with zeros to the pitch that the kernels need."""
    pitch = -(-length // _PITCH) * _PITCH if launcher.launches(like) else length
    planes = xp_of(like).empty((rows, pitch), like.dtype)
    if pitch > length:
        planes[:, length:] = 0
    return planes


def uses_tensor_cores(planes: Array, tf32: bool) -> bool:
    """Return whether products of these planes run on tensor cores. Only those take `Aliases`."""
    if not launcher.launches(planes) or planes.dtype != np.float32:
        return False
    card = devices.card_of(planes)
    return card.has_bfloat16 if tf32 else card.has_fast_tf32


def plan_products(
    operands: Operands, matrix: Matrix, out_rows: int, adds: bool, tf32: bool, aliases: Aliases = NO_ALIASES
) -> Step:
    """Plan the products of (weights, planes, out, others, dots), of which the last two may be None.

    With `w` for that matrix of the weights, and `x` for as many planes as it has terms, it writes
    `w[:out_rows] @ x` to the first rows of `out`, or adds it. It writes `others[:len(w)] @ x.T` to that
    matrix of `dots`. With `tf32`, tensor cores may round the factors. `aliases` apply to `x`.
    """
    if not launcher.launches(operands[1]):
        return functools.partial(_multiply_twin, matrix, out_rows, adds)
    planes, dots = operands[1], operands[-1]
    if not planes.size:
        return lambda given: None if given[-1] is None else given[-1].fill(0)  # sums of no pixels
    if uses_tensor_cores(planes, tf32):
        steps = [] if dots is None else [_plan_dot_tf32(operands, matrix, not tf32, aliases)]
        for first in range(0, matrix.terms if out_rows else 0, _TF32_TERMS):
            part = matrix._replace(rows=out_rows, terms=min(matrix.terms - first, _TF32_TERMS))
            steps.append(_plan_combine_tf32(operands, part, first, adds or first > 0, not tf32, aliases))
        return _in_turn(steps)
    steps = [] if dots is None else [_plan_dot(operands, matrix)]
    return _in_turn([*steps, _plan_combine(operands, matrix, out_rows, adds)] if out_rows else steps)


def _in_turn(steps: list[Step]) -> Step:
    def run(given: Operands) -> None:
        for step in steps:
            step(given)

    return steps[0] if len(steps) == 1 else run


def combine(weights: Array, planes: Array, out: Array, adds: bool) -> None:
    """Write `weights @ planes` to `out`, or add it, on the CPU."""
    product = np.multiply if len(planes) == 1 else np.matmul  # which would not take one term to BLAS
    if not adds:
        product(weights, planes, out=out)
        return
    for start in range(0, planes.shape[1], _CPU_COLUMNS):
        out[:, start : start + _CPU_COLUMNS] += product(weights, planes[:, start : start + _CPU_COLUMNS])


def _multiply_twin(matrix: Matrix, out_rows: int, adds: bool, given: Operands) -> None:
    weights, planes, out, others, dots = given
    if dots is not None:
        np.matmul(others[: matrix.rows], planes[: matrix.terms].T, out=matrix.view(dots))
    if out_rows:
        combine(matrix.view(weights)[:out_rows], planes[: matrix.terms], out[:out_rows], adds)


def _plan_combine(operands: Operands, matrix: Matrix, rows: int, adds: bool) -> Step:
    weights, planes = operands[:2]
    pitch, (bands, each) = planes.shape[1], _bands(rows, _COMBINE_TILES)
    sizes = matrix.row_step, matrix.term_step, rows, matrix.terms, pitch
    return _COMBINE.plan(
        operands[:3],
        (weights.reshape(-1)[matrix.at :], planes, *sizes, adds, 1.0),
        size=bands * pitch * planes.itemsize // (WARP * WIDEST_ACCESS) * _COMBINE_BLOCK,
        block=_COMBINE_BLOCK,
        template={"Rows": each},
        outs=1,
    )


def _plan_combine_tf32(
    operands: Operands, matrix: Matrix, first_term: int, adds: bool, splits: bool, aliases: Aliases
) -> Step:
    weights, planes = operands[:2]
    max_tiles = min(_TF32_COMBINE_TILES, _TF32_WEIGHT_TILES // -(-matrix.terms // _TILE))
    bands, tiles = _bands(matrix.rows, max_tiles)
    parts = _parts(planes, _TF32_COMBINE_BLOCKS / bands)
    arrays = weights.reshape(-1)[matrix.at + first_term * matrix.term_step :], planes[first_term:]
    return _COMBINE_TF32.plan(
        operands[:3],
        (*arrays, *matrix[:4], planes.shape[1], parts, aliases.struct()),
        size=parts * bands * _TF32_BLOCK,
        block=_TF32_BLOCK,
        template={"Tiles": tiles, "Splits": splits, "Adds": adds},
        outs=1,
    )


def _plan_dot(operands: Operands, matrix: Matrix) -> Step:
    row_bands, rows = _bands(matrix.rows, _DOT_ROW_TILES * 4 // operands[1].itemsize)
    column_bands, columns = _bands(matrix.terms, _DOT_COLUMN_TILES)
    bands, template = row_bands * column_bands, {"Rows": rows, "Columns": columns}
    return _plan_in_parts(_DOT, operands, matrix, _parts(operands[1], 1), bands, _DOT_BLOCK, template)


def _plan_dot_tf32(operands: Operands, matrix: Matrix, splits: bool, aliases: Aliases) -> Step:
    row_bands, rows = _bands(matrix.rows, _TF32_DOT_TILE_PAIRS, 2 * _TILE)
    column_bands, columns = _bands(matrix.terms, _DOT_COLUMN_TILES)
    bands, template = row_bands * column_bands, {"Rows": rows, "Columns": columns, "Splits": splits}
    parts = _parts(operands[1], _TF32_DOT_BLOCKS / bands)
    return _plan_in_parts(_DOT_TF32, operands, matrix, parts, bands, _TF32_BLOCK, template, aliases.struct())


def _plan_in_parts(
    kernel: driver.Function,
    operands: Operands,
    matrix: Matrix,
    parts: int,
    bands: int,
    block: int,
    template: dict[str, int],
    *rest: Struct,
) -> Step:
    """Plan a `dot` whose `parts` each have `bands` blocks, and then the sum of the parts."""
    _, planes, _, others, dots = operands
    partials = xp_of(dots).empty((parts, matrix.rows, matrix.terms), dots.dtype)
    args = others, planes, matrix.rows, matrix.terms, planes.shape[1], parts, *rest
    dot = kernel.plan(
        args[:2], args, shape=partials.shape, size=parts * bands * block, block=block, template=template
    )
    adders = threads_for(matrix.rows * matrix.terms * _ADDERS)
    add_parts = _ADD_PARTS.plan((partials, dots), (partials, parts, *matrix), size=adders, outs=1)
    return lambda given: add_parts((*dot((given[3], given[1])), given[4]))


def _parts(planes: Array, per_multiprocessor: float) -> int:
    """Return how many blocks share the pixels."""
    blocks = int(devices.multiprocessors(devices.device_of(planes)) * per_multiprocessor)
    return max(1, min(blocks, int(planes.shape[1]) // _PITCH))


def _bands(rows: int, max_tiles: int, tile: int = _TILE) -> tuple[int, int]:
    """Return how many blocks share the rows, and how many tiles each then has."""
    bands = -(-rows // (tile * max_tiles))
    return bands, -(-rows // (tile * bands))


_SOURCE = driver.read(Path(__file__).with_suffix(".cu"))
_COMBINE = driver.Function(_SOURCE, "combine")
_DOT = driver.Function(_SOURCE, "dot")
_ADD_PARTS = driver.Function(_SOURCE, "add_parts")
_TF32_SOURCE = driver.read(Path(__file__).with_name("planes_tf32.cu"))
_COMBINE_TF32 = driver.Function(_TF32_SOURCE, "combine_tf32")
_DOT_TF32 = driver.Function(_TF32_SOURCE, "dot_tf32")
