"""NumPy's indexing on both devices, with range checks and a defined result at repeated indices."""

import functools
import itertools
import math
import operator
from pathlib import Path
from typing import Any

import numpy as np

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.elementwise import cast, widen
from tapegraph.backend.launcher import Kernel
from tapegraph.backend.plans import Operands, planned
from tapegraph.backend.regions import Footprint
from tapegraph.compiler import lazy
from tapegraph.compiler.cpu.script import Script
from tapegraph.compiler.trace import Trace
from tapegraph.kernels.indexing import bounds, embedding
from tapegraph.kernels.segments import grouping

_BASIC = {int, slice, type(None), type(...)}
_EXACT = frozenset({int, type(None), type(...)})  # the types whose equal values mean the same in an index
_MAX_KNOWN = 2**12
_LARGE_SHARE = 8  # a selection is large if it has one element in this many

_known: dict[tuple[Any, ...], "Selection"] = {}


def known(index: tuple[Any, ...], shape: Shape) -> "Selection | None":
    """Return the one shared selection for an index of plain ints and slices, and None for any other."""
    key: list[Any] = [shape]
    for item in index:
        if type(item) is slice:  # which cannot be hashed before Python 3.12
            item = item.start, item.stop, item.step
            if not _EXACT.issuperset(map(type, item)):
                return None
        elif type(item) not in _EXACT:
            return None
        key.append(item)
    if (selection := _known.get(whole := tuple(key))) is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        selection = _known[whole] = Selection(index, shape, devices.CPU)
    return selection


def is_large(part: Array, whole: int) -> bool:
    """Return whether work on `whole` elements is still in proportion to that part of them."""
    return bool(part.size * _LARGE_SHARE >= whole)


class _Picks:
    """An index array that has been checked, and its sorted keys once a sum has needed them."""

    def __init__(self, places: Array, script: Script | None = None) -> None:
        self.places, self.keys = places, None
        self.script = script  # if each replay of that fills the places again


class Selection:
    """An index into arrays of one shape, checked once. It keeps its own copy of any index array.

    The index is split in two: a basic part that takes a view, and integer arrays that pick from some
    axes of that view. `distinct` promises that the arrays pick no element twice. The selections of a
    `trace` share the work on equal index arrays.
    """

    result_axes: Shape = ()  # the axes of what it selects that come from the arrays
    _batched: "Selection | None" = None  # what `batched` last gave
    _script: Script | None = None  # of the CPU's trace that it was made in

    def __init__(
        self,
        index: tuple[Any, ...],
        shape: Shape,
        device: str,
        distinct: bool = False,
        trace: Trace | None = None,
    ) -> None:
        items: list[Any] = [each if type(each) is int else _item(each, device) for each in index]
        arrays = [each for each in items if type(each) not in _BASIC]
        self.items = tuple(
            ["array" if devices.is_array(each) else each for each in items] if arrays else items
        )
        widths = [1 if type(each) in (int, slice) else _axes_used(each) for each in items]
        used, ellipses = sum(widths), len([each for each in items if each is ...])
        if ellipses > 1:
            raise IndexError("expected at most one ellipsis (...) in an index")
        if used > len(shape):
            raise IndexError(f"expected at most {len(shape)} indices for shape {shape}, got {used}")
        self._is_scalar = len(items) == len(shape) and {int}.issuperset(map(type, items))
        self._distinct = distinct or not arrays or all(each.dtype == bool for each in arrays)
        self._basic: list[Any] = []
        self._axes: list[int] = []  # the axes of the view that `_arrays` pick from
        self._picks: list[_Picks] = []
        self._arrays: list[Array] = []  # their places, broadcast together
        picking = []  # the places in `items` of the indices that pick
        axis = 0
        for place, item in enumerate(items):
            width = len(shape) - used if item is ... else widths[place]
            if item is ...:
                self._basic += [slice(None)] * width
            elif item is None or isinstance(item, slice):
                self._basic.append(item)
            elif arrays:  # beside an array, an integer counts as one too
                self._pick(item, shape[axis : axis + width], device, trace)
                picking.append(place)
            elif -shape[axis] <= item < shape[axis]:
                self._basic.append(item)
            else:
                raise IndexError(bounds.INDEX.format(index=item, length=shape[axis]))
            axis += width
        self._index, self._shape = (*self._basic, ...), shape
        kept = [item for item in self._basic if type(item) is not int]
        self.ndim = len(kept) + len(shape) - axis  # of what it selects
        if trace is not None:  # two runs must agree on these
            trace.script.outline += [hash(x.tobytes()) for x in arrays if isinstance(x, np.ndarray)]
            self._script = trace.script if arrays and device == devices.CPU else None
        if arrays:
            try:
                if len(self._arrays) > 1:
                    self._arrays = list(devices.xp_on(device).broadcast_arrays(*self._arrays))
            except ValueError:
                shapes = [each.shape for each in self._arrays]
                raise IndexError(
                    f"expected index arrays that broadcast together, got shapes {shapes}"
                ) from None
            # The picked axes stay in place if their indices are neighbours, and otherwise come first.
            start = self._axes[0] if picking[-1] - picking[0] < len(picking) else 0
            self.result_axes = tuple(range(start, start + self._arrays[0].ndim))
            self.ndim += len(self.result_axes) - len(self._axes)

    @property
    def has_arrays(self) -> bool:
        return bool(self._arrays)

    def batched(self, size: int) -> "Selection":
        """Return the same selection from each of `size` arrays, which lie along a new first axis."""
        if (each := self._batched) is None or each._shape[0] != size:
            each = object.__new__(Selection)
            each.items, each._basic = (slice(None), *self.items), [slice(None), *self._basic]
            each._index, each._shape, each.ndim = (*each._basic, ...), (size, *self._shape), self.ndim + 1
            each._is_scalar, each._distinct = self._is_scalar, self._distinct
            each._picks, each._arrays, each._script = self._picks, self._arrays, self._script
            each._axes = [axis + 1 for axis in self._axes]
            each.result_axes = tuple([axis + 1 for axis in self.result_axes])
            self._batched = each
        return each

    def _as_settings(self) -> dict[str, Any]:
        return {"index": self.items}

    def _pick(self, item: Any, lengths: Shape, device: str, trace: Trace | None) -> None:
        item = np.asarray(item) if isinstance(item, int) else item
        if item.dtype != bool:

            def check() -> _Picks:
                if type(item) is not lazy.LazyArray or item.device_name != devices.CPU:
                    return _Picks(
                        devices.to_device(bounds.from_start(lazy.concrete(item), lengths[0]), device)
                    )
                places = np.empty(item.shape, np.int64)
                lazy.repeat(lambda real: np.copyto(places, bounds.from_start(real, lengths[0])), item)
                return _Picks(places, item.memory.trace.script)

            picks = [
                check() if trace is None else trace.once((_identity(trace, item), item.shape, lengths), check)
            ]
        elif item.shape != lengths:
            raise IndexError(f"expected a mask of shape {lengths}, got {item.shape}")
        else:
            picks = [_Picks(devices.to_device(each, device)) for each in item.reshape(lengths or 1).nonzero()]
        for pick in picks:
            self._axes.append(len(self._basic))
            self._basic.append(slice(None) if lengths else None)  # a lone True or False adds an axis
            self._picks.append(pick)
            self._arrays.append(pick.places)

    def gather(self, x: Array, copy: bool = False) -> Array:
        """Return the selected elements. Those of a basic index are a view, unless `copy` or a scalar."""
        if not self._arrays:
            return copying.copy(x[self._index]) if copy or self._is_scalar else x[self._index]
        if type(x) is lazy.LazyArray:
            if x.device_name == devices.CPU or not self._arrays[0].size:
                return x.namespace.on_real(self.gather, x)
            return self._to_result(self._view(x).gathered(self._arrays))
        view = self._view(x)
        if (table := self._as_table(view)) is None:
            return self._to_result(view[tuple(self._arrays)])
        rows, _ = embedding.look_up((table, self._flat_rows(view)))
        return self._to_result(rows.reshape(self._arrays[0].shape + view.shape[len(self._axes) :]))

    def set(self, x: Array, values: Array) -> None:
        """Write `values` into `x`. At a repeated index the last value stays."""
        if not self._arrays:
            view = x[self._index]
            copying.write(view, _broadcast(values, view.shape))
            return
        if type(x) is lazy.LazyArray:
            return lazy.in_place(self.set, x, values)
        values, view = lazy.concrete(values), self._view(x)
        devices.require_writable(x)
        rows = self._as_rows(values, view)
        self._put(view, rows.copy() if self._distinct else rows[self._last_writers(view)])

    def clear(self, x: Array) -> None:
        """Write zeros into `x`."""
        if self._arrays and type(x) is lazy.LazyArray:
            lazy.in_place(self.clear, x)
        elif self._arrays:
            view = self._view(x)
            view[tuple(self._arrays)] = devices.xp_of(view).zeros((), x.dtype)
        else:
            copying.write(x[self._index], None)

    def add(self, x: Array, values: Array) -> None:
        """Add `values` into `x`. At a repeated index they sum."""
        if not self._arrays:
            view = x[self._index]
            copying.write(
                view, values if values.shape == view.shape else _broadcast(values, view.shape), True
            )
            return
        if type(x) is lazy.LazyArray:
            return lazy.in_place(self.add, x, values)
        values, view = lazy.concrete(values), self._view(x)
        devices.require_writable(x)
        if self._add_as_embedding(view, values):
            return
        rows = self._as_rows(cast(values, dtypes.accumulator(x.dtype)), view)
        if not self._distinct and rows.size:
            flat, order = self._sorted_rows(view)
            rows = _TOTAL_REPEATS(rows, flat[order], order, *rows.shape)
        self._put(view, cast(widen(view[tuple(self._arrays)]).reshape(rows.shape) + rows, x.dtype))

    def _add_as_embedding(self, view: Array, values: Array) -> bool:
        """Add by the embedding's few kernels, if the view is a table of rows. Return whether it did."""
        if self._distinct or (table := self._as_table(view)) is None:
            return False
        if Footprint.of(values).overlaps(Footprint.of(view)):
            return False
        picks = self._picks[0] if len(self._picks) == 1 else _Picks(None)
        if picks.keys is None:
            picks.keys = embedding.sorted_keys((self._flat_rows(view).astype(np.int32),), len(table))
        return bool(embedding.add_rows((table, self._as_rows(values, view), picks.keys), None, False, True))

    def _as_table(self, view: Array) -> Array:
        """Return the view with a row for each place to pick, if the embedding's kernels take it."""
        if not (devices.is_gpu_array(view) and view.size and view.flags.c_contiguous):
            return None
        table = view.reshape(math.prod(view.shape[: len(self._axes)]), -1)
        return table if embedding.has_kernels(table, self._arrays[0]) else None

    def among_zeros(self, values: Array, dtype: DType) -> Array:
        """Return zeros with `values` added, which have the shape that `gather` gives."""
        # The plan depends on where the values go, so it is not worth making for each of many small parts.
        if values.dtype == dtype and is_large(values, math.prod(self._shape)) and self._is_box:
            return _among_zeros((values,), self)
        if self._arrays and type(values) is lazy.LazyArray:
            return values.namespace.on_real(lambda real: self.among_zeros(real, dtype), values)
        with devices.use(devices.device_of(values)):
            self.add(y := devices.xp_of(values).zeros(self._shape, dtype), values)
        return y

    def misses(self, other: "Selection") -> bool:
        """Return whether two selections from one shape surely have no element in common."""
        for a, b in zip(self._spans, other._spans, strict=False):
            if not (a and b) or a[-1] < b[0] or b[-1] < a[0] or (a[0] - b[0]) % math.gcd(a.step, b.step):
                return True
        return False

    @functools.cached_property
    def _spans(self) -> list[range]:
        """The places that it takes along each axis, in rising order. There are none if it has arrays."""
        items: list[Any] = [
            slice(i, i + 1 or None) if type(i) is int else i for i in self._basic if i is not None
        ]
        pairs = () if self._arrays else itertools.zip_longest(self._shape, items, fillvalue=slice(None))
        spans: list[Any] = [range(n)[item] for n, item in pairs]  # type: ignore[arg-type]
        return [each if each.step > 0 else each[::-1] for each in spans]

    @functools.cached_property
    def _is_box(self) -> bool:
        return bool(self._spans) and all(each and each.step == 1 for each in self._spans)

    def survivors(self) -> Array | None:
        """Return a mask of the values that `set` keeps, or None for all.

        It broadcasts to the shape that `gather` gives.
        """
        if self._distinct:
            return None
        script = next(filter(None, [each.script for each in self._picks]), None)
        if script is not None:
            return script.call(self._survivors, [])[0]
        mask = self._survivors()
        if self._script is not None:
            self._script.note_constant(mask)
        return mask

    def _survivors(self) -> Array:
        view = self._view(np.broadcast_to(False, self._shape))  # of which only the shape matters
        writers = self._last_writers(view)
        mask = writers == devices.xp_of(writers).arange(len(writers))
        return self._to_result(mask.reshape(self._arrays[0].shape + (1,) * (view.ndim - len(self._axes))))

    def _view(self, x: Array) -> Array:
        """Apply the basic part of the index, and move the axes that the arrays pick from to the front."""
        view = x[self._index]
        return _move(view, tuple(self._axes), tuple(range(len(self._axes)))) if self._axes else view

    def _to_result(self, picked: Array) -> Array:
        return _move(picked, tuple(range(len(self.result_axes))), self.result_axes)

    def _as_rows(self, values: Array, view: Array) -> Array:
        """Return `values` as a matrix with one row for each pick."""
        picks, rest = self._arrays[0].shape, view.shape[len(self._axes) :]
        start = self.result_axes[0]
        values = _broadcast(values, rest[:start] + picks + rest[start:])
        return _move(values, self.result_axes, tuple(range(len(picks)))).reshape(
            math.prod(picks), math.prod(rest)
        )

    def _put(self, view: Array, rows: Array) -> None:
        view[tuple(self._arrays)] = rows.reshape(self._arrays[0].shape + view.shape[len(self._axes) :])

    def _flat_rows(self, view: Array) -> Array:
        """Return a flat index for each pick."""
        flat = self._arrays[0]
        for array, length in zip(self._arrays[1:], view.shape[1:], strict=False):
            flat = flat * length + array
        return flat.ravel()

    def _sorted_rows(self, view: Array) -> tuple[Array, Array]:
        """Return `_flat_rows`, and the stable order of those indices."""
        flat, count = self._flat_rows(view), math.prod(view.shape[: len(self._axes)])
        if isinstance(flat, np.ndarray) or not 0 < flat.size < grouping.LIMIT or count >= grouping.LIMIT:
            return flat, flat.argsort(kind="stable")
        # A radix sort of so few bits takes one or two passes.
        return flat, grouping.Partition(flat.astype(np.int32)[None], count).order[0].astype(np.int64)

    def _last_writers(self, view: Array) -> Array:
        flat, order = self._sorted_rows(view)
        return order[devices.xp_of(flat).searchsorted(flat[order], flat, side="right") - 1]


@planned
def _among_zeros(operands: Operands, selection: Selection) -> copying.Maker:
    (values,), inside = operands, [slice(each.start, each.stop) for each in selection._spans]
    zeros = copying.margins(inside, [[bytes(values.itemsize)] * 2] * len(inside))
    pieces = [copying.Piece(tuple(selection._basic), 0), *zeros]
    return copying.assembling(operands, pieces, selection._shape, values)


def _identity(trace: Trace, item: Array) -> Any:
    """Return what is the same for index arrays that surely have the same values."""
    if isinstance(item, np.ndarray):
        return item.dtype, item.tobytes()
    return lazy.adopted(trace, item).read()


def _item(item: Any, device: str) -> Any:
    """Convert one entry of an index to None, an ellipsis, a slice, an int, or a bool or integer array."""
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, slice):
        return slice(*[n if n is None else operator.index(n) for n in (item.start, item.stop, item.step)])
    if isinstance(item, np.integer):
        return int(item)
    if type(item) is lazy.LazyArray and not (item.ndim and item.dtype.kind in "iu"):
        item = item.concrete()
    if devices.is_gpu_array(item) or type(item) is lazy.LazyArray:
        array = item
        if devices.device_of(item) != device:
            raise ValueError(
                f"expected an index on {device} or the host, got one on {devices.device_of(item)}"
            )
    else:
        array = np.asarray(item)
        if array.size == 0 and not isinstance(item, np.ndarray):
            array = array.astype(np.int64)
    if array.dtype.kind not in "biu":
        got = f"an array of {array.dtype}" if array.ndim else repr(item)
        raise IndexError(
            f"expected integers, slices, None, ... or integer or bool arrays as an index, got {got}"
        )
    return int(devices.to_host(array)) if array.ndim == 0 and array.dtype != bool else array


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return int(item.ndim) if devices.is_array(item) and item.dtype == dtypes.bool_ else 1


def _move(array: Array, source: Shape, destination: Shape) -> Array:
    if source == destination:
        return array
    order = [axis for axis in range(array.ndim) if axis not in source]
    for place, axis in sorted(zip(destination, source, strict=True)):
        order.insert(place, axis)
    return array.transpose(order)


def _broadcast(values: Array, shape: Shape) -> Array:
    if values.shape == shape:
        return values
    extra = max(values.ndim - len(shape), 0)
    try:
        return devices.xp_of(values).broadcast_to(values.reshape(values.shape[extra:]), shape)
    except ValueError:
        raise ValueError(f"expected values that broadcast to shape {shape}, got {values.shape}") from None


def _total_repeats_twin(values: Array, rows: Array, order: Array, count: int, width: int) -> Array:
    is_start = np.concatenate([[True], rows[1:] != rows[:-1]])
    totals = np.empty_like(values)
    totals[order] = np.add.reduceat(values[order], np.flatnonzero(is_start))[np.cumsum(is_start) - 1]
    return totals


_TOTAL_REPEATS = Kernel(Path(__file__).with_suffix(".cu"), twin=_total_repeats_twin)
