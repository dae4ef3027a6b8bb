"""Copies of strided arrays: into row-major order, into part of another array, or several into a new one."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import devices, driver, dtypes, moves
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, divider, pack_width
from tapegraph.backend.devices import Array, Shape, VirtualArray
from tapegraph.backend.elementwise import cast, parts
from tapegraph.backend.moves import MAX_AXES, Axis, Box, Move
from tapegraph.backend.plans import Operands, planned

Maker = Callable[[Operands], Array]

_WALK = np.dtype(
    [("lengths", DIVIDER, MAX_AXES), ("from", "i8", MAX_AXES), ("to", "i8", MAX_AXES), ("origin", "i8")]
)
_TILE, _BLOCK = 64, 256
_MIN_TILED_LENGTH = 16  # along a shorter axis most of a tile would be idle
_MAX_ITEMSIZE = 8  # bytes; a tile of wider ones does not fit in shared memory
_LARGE = 2**16  # elements; from here on, it pays to transpose by tiles in a pass of its own
_CPU_TILE = 64
_ON_HOST = frozenset({np.ndarray})
_MAX_FUSED_MEMBERS = 8  # of a join of lazy arrays, since a fused kernel reads every member for each element


class Piece(NamedTuple):
    """A step in making an array `y`, with basic indices: `y[put] = operands[source][take]`."""

    put: tuple[Any, ...]
    source: int | bytes  # or the bytes of one element to fill it with
    take: tuple[Any, ...] = ()


def packed(array: Array) -> Array:
    """Return `array` in row-major order, copied only if it is not. A 0-d array stays 0-d."""
    is_row_major = array._c_contiguous if type(array) is devices.gpu_array else array.flags.c_contiguous
    return array if is_row_major else copy(array)


def is_channels_last(images: Array) -> bool:
    """Return whether (N, C, ...) is packed with its channels innermost, and not also in row-major order."""
    if images.ndim < 3 or images.flags.c_contiguous:
        return False
    return bool(images.transpose(0, *range(2, images.ndim), 1).flags.c_contiguous)


def reshape(array: Array, shape: Shape) -> Array:
    """Return a view if the strides allow one, and otherwise a copy."""
    if _is_viewable(array.shape, array.strides, shape):
        return array.reshape(shape)
    return copy(array).reshape(shape)


def copy(array: Array) -> Array:
    """Return a row-major copy."""
    if type(array) is not devices.gpu_array:
        return (
            _copy_on_host(array) if isinstance(array, np.ndarray) and array.size >= _LARGE else array.copy()
        )
    if not array._c_contiguous:
        return _copy_on_gpu((array,))
    if not array.size or len(devices.gpu_names) > 1:
        return array.copy()
    result = devices.gpu_array(array.shape, array.dtype)  # quicker for the host than CuPy's kernel
    result.data.copy_from_device_async(array.data, array.nbytes)
    return result


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    """Join arrays of one dtype, whose shapes differ only along `axis`."""
    return join(arrays, axis, tuple([each.shape[axis] for each in arrays]))


def join(arrays: Sequence[Array], axis: int, lengths: Shape | None) -> Array:
    """Join arrays that have these lengths along `axis`, or without lengths stack them along a new one.

    None stands for zeros, but not for all of them.
    """
    outer = (slice(None),) * axis
    if _ON_HOST.issuperset(map(type, arrays)):
        return np.concatenate(arrays if lengths else [each[(*outer, None)] for each in arrays], axis)
    if len(arrays) > _MAX_FUSED_MEMBERS and (virtual := [x for x in arrays if isinstance(x, VirtualArray)]):
        return virtual[0].namespace.on_real(lambda *real: join(real, axis, lengths), *arrays)
    if len(arrays) <= moves.MAX_BOXES:
        return _join(arrays, axis, lengths)
    # One plan for a long list would be large, and would serve no list of another length.
    y, start = _allocating(*_joined_form(arrays, axis, lengths))(), 0
    for first in range(0, len(arrays), moves.MAX_BOXES):
        some = arrays[first : first + moves.MAX_BOXES]
        own = lengths and lengths[first : first + moves.MAX_BOXES]
        stop = start + (sum(own) if own else len(some))
        _join_into((*some, y[(*outer, slice(start, stop))]), axis, own)
        start = stop
    return y


@planned
def _join(operands: Operands, axis: int, lengths: Shape | None) -> Maker:
    shape, like = _joined_form(operands, axis, lengths)
    return assembling(operands, _members(operands, axis, lengths, like.itemsize), shape, like)


@planned
def _join_into(operands: Operands, axis: int, lengths: Shape | None) -> Move:
    return placing(operands, _members(operands[:-1], axis, lengths, operands[-1].itemsize))


def _joined_form(arrays: Operands, axis: int, lengths: Shape | None) -> tuple[Shape, Array]:
    """Return the result's shape, and the largest member with the result's axes."""
    like = max([each for each in arrays if each is not None], key=lambda each: each.size)
    like = like if lengths else like[(*[slice(None)] * axis, None)]
    return (*like.shape[:axis], sum(lengths) if lengths else len(arrays), *like.shape[axis + 1 :]), like


def _members(arrays: Operands, axis: int, lengths: Shape | None, itemsize: int) -> list[Piece]:
    edges = itertools.pairwise([0, *itertools.accumulate(lengths or ())])
    places = list(itertools.starmap(slice, edges)) or range(len(arrays))
    return [
        Piece((*[slice(None)] * axis, place), bytes(itemsize) if arrays[i] is None else i)
        for i, place in enumerate(places)
    ]


def margins(inside: Sequence[slice], fills: Sequence[Sequence[bytes]]) -> list[Piece]:
    """Return the pieces around a box, given each axis's fill before and after. Later axes get the corners."""
    return [
        Piece((*[slice(None)] * axis, side, *inside[axis + 1 :]), fill)
        for axis, kept in enumerate(inside)
        for side, fill in zip((slice(kept.start), slice(kept.stop, None)), fills[axis], strict=True)
        if side.stop != 0
    ]


def crossed(runs: Sequence[Sequence[tuple[slice, slice]]]) -> list[Piece]:
    """Return the pieces of the first operand that take one (put, take) pair from each axis's list."""
    puts, takes = ([[pair[side] for pair in each] for each in runs] for side in (0, 1))
    return list(map(Piece, itertools.product(*puts), itertools.repeat(0), itertools.product(*takes)))


def assembling(
    operands: Operands, pieces: Sequence[Piece], shape: Shape, like: Array, keeps_order: bool = True
) -> Maker:
    """Plan a new array of pieces that cover it once. It has the dtype of `like`, and its order in memory."""
    allocate = _allocating(shape, like, keeps_order and like.ndim == len(shape))
    place = placing((*operands, allocate()), pieces)

    def assemble(given: Operands) -> Array:
        place((*given, y := allocate()))
        return y

    return assemble


def _allocating(shape: Shape, like: Array, keeps_order: bool = True) -> Callable[[], Array]:
    empty, dtype = devices.xp_of(like).ndarray, like.dtype
    if (
        like.flags.c_contiguous
        or not keeps_order
        or (order := order_of(like.shape, like.strides)) == tuple(sorted(order))
    ):
        return functools.partial(empty, shape, dtype)
    stored, back = tuple([shape[axis] for axis in order]), inverse(order)
    return lambda: empty(stored, dtype).transpose(back)


@functools.lru_cache(maxsize=4096)
def order_of(shape: Shape, strides: Shape) -> Shape:
    """Return the axes from outermost to innermost. Those of length 1, or broadcast, stay in their places."""
    steps = [abs(stride) * (n > 1) for n, stride in zip(shape, strides, strict=True)]
    inward = iter(sorted([axis for axis, step in enumerate(steps) if step], key=lambda axis: -steps[axis]))
    return tuple([next(inward) if step else axis for axis, step in enumerate(steps)])


def write(target: Array, values: Array | None, adds: bool = False) -> None:
    """Do `target[...] = values` or `target += values`, even if the two overlap. None stands for zeros.

    The values broadcast, and 16-bit floats are added in float32.
    """
    if type(target) is np.ndarray:
        devices.require_writable(target)
        _write_plainly(target, 0 if values is None else values, adds)
    else:
        _write((values, target), adds)


def _write_plainly(target: Array, values: Any, adds: bool) -> None:
    if not adds:
        target[...] = values
    elif target.dtype in dtypes.HALVES:
        target[...] = (target.astype(np.float32) + cast(values, dtypes.float32)).astype(target.dtype)
    else:
        target += cast(values, target.dtype)


@planned
def _write(operands: Operands, adds: bool) -> Move:
    values, target = operands
    devices.require_writable(target)
    if isinstance(target, VirtualArray):
        return lambda given: _write_plainly(given[1], 0 if given[0] is None else given[0], adds)
    if isinstance(values, VirtualArray):
        return lambda given: write(given[1], given[0].concrete(), adds)
    if values is None:
        return placing(operands, [Piece((), bytes(target.itemsize))])
    if values.shape != target.shape and np.broadcast_shapes(values.shape, target.shape) != target.shape:
        raise ValueError(f"expected values that broadcast to shape {target.shape}, got {values.shape}")
    if adds and target.dtype in dtypes.COMPLEXES and values.dtype in dtypes.COMPLEXES:
        return lambda given: write(parts(given[1]), parts(given[0]), adds)
    place = placing(operands, [Piece((), 0)], adds)
    (values_below, values_above), (target_below, target_above) = _reach(values), _reach(target)
    below, above = target_below + values_above, target_above + values_below

    def write_apart(given: Operands) -> None:
        values, target = given
        if not -below < values.data.ptr - target.data.ptr < above:
            place(given)
        elif values.size:
            write(target, copy(values), adds)

    return write_apart


def _reach(array: Array) -> tuple[int, int]:
    """Return the bytes that an array spans below its first element, and from there up."""
    steps = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    return -sum([step for step in steps if step < 0]), array.itemsize + sum(
        [step for step in steps if step > 0]
    )


def placing(operands: Operands, pieces: Sequence[Piece], adds: bool = False) -> Move:
    """Plan to write or add pieces into the last operand. On a GPU that is usually one launch."""
    y, boxes = operands[-1], []
    steps: list[Move] = []
    if not devices.is_gpu_array(y):
        return functools.partial(_place_plainly, pieces, adds)
    for piece in pieces:
        if not (view := y[(*piece.put, ...)]).size:
            continue
        box, dtype = _box(operands, piece, view), y.dtype
        if isinstance(piece.source, int):
            dtype = operands[piece.source].dtype
        if box is None or not (dtypes.FLOATS.issuperset([dtype, y.dtype]) if adds else dtype == y.dtype):
            steps.append(functools.partial(_place_plainly, [piece], adds))
        elif view.size >= _LARGE and _source_rows(box.axes, y.itemsize):
            steps.append(functools.partial(_place_transposed, piece, adds))
        else:
            boxes.append(box)
    steps += moves.plan(operands, boxes, adds) if boxes else ()
    return steps[0] if len(steps) == 1 else lambda given: [step(given) for step in steps]


def _box(operands: Operands, piece: Piece, view: Array) -> Box | None:
    """Return a piece as the kernel takes it, or None if it has too many axes or is not aligned."""
    start, sources, arrays = 0, [0] * view.ndim, [view]
    if isinstance(piece.source, int):
        x = operands[piece.source]
        arrays.append(taken := x[(*piece.take, ...)] if piece.take else x)
        start = taken.data.ptr - x.data.ptr
        sources[view.ndim - taken.ndim :] = [
            stride // x.itemsize * (n > 1) for n, stride in zip(taken.shape, taken.strides, strict=True)
        ]
    axes = moves.merged_axes(view.shape, sources, [stride // view.itemsize for stride in view.strides])
    if len(axes) > MAX_AXES or any(math.gcd(each.data.ptr, *each.strides) % each.itemsize for each in arrays):
        return None
    return Box(piece.source, start, view.data.ptr - operands[-1].data.ptr, axes)


def _place_plainly(pieces: Sequence[Piece], adds: bool, operands: Operands) -> None:
    y = operands[-1]
    for put, source, take in pieces:
        if isinstance(source, bytes):
            y[put] = np.frombuffer(source, y.dtype)[0]
        elif adds:
            _write_plainly(y[(*put, ...)], operands[source][(*take, ...)], adds)
        else:
            y[put] = operands[source][take] if take else operands[source]


def _place_transposed(piece: Piece, adds: bool, operands: Operands) -> None:
    view, values = operands[-1][piece.put], operands[piece.source][piece.take]  # type: ignore[index]
    order = order_of(view.shape, view.strides)
    values = devices.xp_of(view).broadcast_to(values, view.shape)
    write(view.transpose(order), copy(values.transpose(order)), adds)


@functools.cache
def inverse(order: Shape) -> Shape:
    """Return the transposition that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _merged_axes(shape: Shape, strides: Shape, itemsize: int) -> list[Axis]:
    """Return the axes of a row-major copy, innermost first."""
    targets = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return moves.merged_axes(shape, [stride // itemsize for stride in strides], targets)


@functools.lru_cache(maxsize=4096)
def _is_viewable(shape: Shape, strides: Shape, new_shape: Shape) -> bool:
    """Return whether no new axis straddles two that do not merge."""
    edge, stride = 1, None
    for length, own in zip(shape[::-1], strides[::-1], strict=True):
        if length > 1:
            if stride not in (None, own) and edge not in itertools.accumulate(new_shape[::-1], operator.mul):
                return 0 in shape
            edge, stride = edge * length, own * length
    return True


def _source_rows(axes: list[Axis], itemsize: int) -> Axis | None:
    """Return the source's innermost axis, if it is not the target's and the two can be copied by tiles."""
    rows = next((axis for axis in axes if axis.source == 1), axes[0])
    is_tiled = rows is not axes[0] and min(rows.length, axes[0].length) >= _MIN_TILED_LENGTH
    return rows if is_tiled and itemsize <= _MAX_ITEMSIZE else None


@planned
def _copy_on_gpu(operands: Operands) -> Maker:
    """Plan one box, or a tiled transposition if the source's innermost axis is not the copy's."""
    (array,) = operands
    shape, strides, itemsize = array.shape, array.strides, array.itemsize
    axes = _merged_axes(shape, strides, itemsize)
    rows = _source_rows(axes, itemsize)
    if rows is None or len(axes) > MAX_AXES or any(stride % itemsize for stride in strides):
        return assembling(operands, [Piece((), 0)], shape, array, keeps_order=False)
    origin = -sum((axis.length - 1) * min(axis.source, 0) for axis in axes)
    memory = memory_of(array, origin, 1 + sum((axis.length - 1) * abs(axis.source) for axis in axes))
    inner, *outer = axes
    others = [axis.source for axis in axes if axis is not rows]
    width = pack_width(itemsize, array.data.ptr // itemsize, inner.length, rows.length, *others)
    tiles = [axis._replace(length=-(-axis.length // _TILE)) for axis in (inner, rows)]
    tiles += [axis for axis in outer if axis is not rows]
    size = math.prod(axis.length for axis in tiles) * _BLOCK
    args = memory, _walk(tiles, origin), inner.length, rows.length
    template = {"Width": width, "Axes": len(axes), "Tile": _TILE, "Block": _BLOCK}
    launch = _TRANSPOSE.plan(operands, args, shape=shape, size=size, block=_BLOCK, template=template)
    return lambda given: launch(given)[0]


def _walk(axes: list[Axis], origin: int) -> Struct:
    lengths, sources, targets = zip(*axes, *[Axis(1, 0, 0)] * (MAX_AXES - len(axes)), strict=True)
    return Struct(_WALK, list(map(divider, lengths)), sources, targets, origin)


def memory_of(array: Array, origin: int, extent: int) -> Array:
    """Return all the memory that a GPU array spans, as a flat array. Its first element is at `origin`."""
    lowest = array.data - origin * array.itemsize if origin else array.data
    return devices.xp_of(array).ndarray((extent,), array.dtype, lowest)


def _copy_on_host(array: Array) -> Array:
    """Copy a transposed array a strip at a time, because NumPy walks the source in the copy's order."""
    axes = _merged_axes(array.shape, array.strides, 1)
    if abs(axes[0].source) <= array.itemsize or axes[0].length <= _CPU_TILE:
        return array.copy(order="C")
    source = array.reshape([axis.length for axis in reversed(axes)])
    result = np.empty(source.shape, array.dtype)
    for start in range(0, axes[0].length, _CPU_TILE):
        result[..., start : start + _CPU_TILE] = source[..., start : start + _CPU_TILE]
    return result.reshape(array.shape)


def has_same_bytes(a: Array, b: Array) -> bool:
    """Compare two arrays of one shape and dtype. It waits for a GPU."""
    a, b = (packed(each).reshape(-1).view(f"u{min(each.itemsize, 8)}") for each in (a, b))
    if type(a) is np.ndarray:
        return np.array_equal(a, b)
    differs = devices.xp_of(a).zeros(1, np.int32)
    _compare((a, b, differs))  # CuPy's own comparison takes seconds to compile
    return not differs.item()


@planned
def _compare(operands: Operands) -> driver.Launch:
    return _COMPARE.plan(operands, size=operands[0].size, outs=1)


_SOURCE = driver.read(Path(__file__).with_suffix(".cu"))
_COMPARE = driver.Function(_SOURCE, "find_difference")
_TRANSPOSE = driver.Function(_SOURCE, "transpose")
