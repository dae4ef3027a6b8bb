"""Batched tensors: each looks like one member of a batch, and stands for a tensor that holds them all.

Inside `vmap`, a tensor of shape (3,) may have `Members` for its array. Those lead to its *whole*, of shape
(size, 3). An op on it becomes ops on the whole (batch_rules.py), and only those are recorded or compiled.
`Members` have no values, so any code that bypasses the ops raises.

Each `vmap` is a `Level`. In a nested one, the whole may itself be batched by the level around it. A level
does its work with that outer level active, so no rule needs to know of nesting.

A view of a batched tensor is a view of its whole, so writes need nothing new, with one exception. A buffer
that all members share, such as `tg.zeros(3)`, may be given values that differ. It is then *promoted*: it and
its views become batched in place, on new memory.
"""

import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.common import address
from tapegraph.backend.devices import Array, Shape, owner_of
from tapegraph.backend.regions import Layout, Region
from tapegraph.engine import state
from tapegraph.engine.node import DETACHED, Node, new_key
from tapegraph.engine.state import local, recording_on, setting
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays import aliases, parts, writes
from tapegraph.ops.arrays.indexing import fitted, select
from tapegraph.ops.arrays.layout import broadcast_to, moveaxis, permute
from tapegraph.ops.elementwise.compare import where
from tapegraph.utils.contexts import Body, Context, restoring

_Fields = tuple[Array, Node | None, Tensor | None]  # a tensor's array, node and base


class Members(devices.VirtualArray):
    """The array of a batched tensor. It has the shape, dtype and strides of one member."""

    __slots__ = ("__weakref__", "before", "dtype", "key", "level", "shape", "whole")

    def __init__(self, level: "Level", whole: Tensor) -> None:
        self.level, self.whole = level, whole
        self.shape, self.dtype = whole._array.shape[1:], whole._array.dtype
        self.key = 0  # of its tensor; any other tensor that holds it is a detached one
        self.before: tuple[int, _Fields] | None = None  # when its tensor was promoted, and what that was

    device_name = property(lambda self: self.whole._device)
    base = property(lambda self: self.whole._array)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: self.whole._array.size // self.level.size)
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    strides = property(lambda self: self.whole._array.strides[1:])
    address = property(lambda self: address(self.whole._array))

    @property
    def flags(self) -> Any:
        layout = Layout.of(self)
        steps = [step for step in layout.strides if step]
        is_dense = layout.is_dense and min(steps, default=1) > 0
        return types.SimpleNamespace(
            c_contiguous=not self.size or (is_dense and steps == sorted(steps, reverse=True)),
            f_contiguous=not self.size or (is_dense and steps == sorted(steps)),
        )

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def _held(self) -> list[Tensor]:
        return [self.whole]

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        batch = innermost()
        if batch is None or self.level not in batch.levels:
            raise RuntimeError(
                f"a batched Tensor of shape {self.shape} is used outside its vmap, or by an op that does not "
                "take it as an argument. Return it from the mapped function, or pass it to the op"
            )
        raise RuntimeError(
            f"vmap: this needs the values of a Tensor of shape {self.shape}, which differ between the "
            "members of the batch. Use tg.where for an `if` or a mask, and a tensor for an array to fill or "
            "index; or move this work into a @tg.op, which runs for each member"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __array__ = __array_ufunc__ = __array_function__ = __getitem__ = __setitem__ = __bool__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __pow__ = __matmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __hash__ = object.__hash__


def innermost() -> "Level | None":
    return local.state.batch  # type: ignore[return-value]


def is_batched(x: Any) -> bool:
    return isinstance(x, Tensor) and type(x._array) is Members


def whole_of(x: Tensor) -> Tensor:
    """Return the plain tensor that holds all the members of `x`, which may be `x` itself."""
    while type(x._array) is Members:
        x = _whole(x)
    return x


def _whole(x: Tensor) -> Tensor:
    if x._array.key != x._key:
        _become(x, x._array.level, x._array.whole.detach())
    return x._array.whole  # type: ignore[no-any-return]


def _become(x: Tensor, level: "Level", whole: Tensor, root: Tensor | None = None) -> None:
    x._array = Members(level, whole)
    x._array.key, x._base, x._node, x._snapshot = x._key, root, None, None


class Level(state.Batch):
    """One batch of `size` members, inside whichever is active when it is made."""

    def __init__(self, size: int) -> None:
        self.size, self.outer, self._start = size, innermost(), new_key()
        # For promotion: the views that are still in use, the tensors that it changed, and the memory it left.
        self._promoted: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._left: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    @property
    def levels(self) -> list["Level"]:
        """Those around it, outermost first, and then itself."""
        return [self] if self.outer is None else [*self.outer.levels, self]

    def active(self) -> Context:
        return setting("batch", self)

    def outside(self) -> Context:
        return setting("batch", self.outer)

    def map(self, function: Callable[..., Sequence[Tensor]], wholes: Sequence[Tensor]) -> list[Tensor]:
        """Return the wholes of what `function` gives for the members of these."""
        current = local.state
        try:
            current.batch = self
            results = function(*map(self.wrap, wholes))
        finally:
            current.batch = self.outer
        return list(map(self.whole, results))

    # Between a batched tensor and its whole

    def owns(self, x: Any) -> bool:
        return isinstance(x, Tensor) and type(x._array) is Members and x._array.level is self

    def batches(self, x: Tensor) -> bool:
        """Return whether `x` differs between this level's members, though an inner level may own it."""
        while type(x._array) is Members and x._array.level is not self:
            x = x._array.whole
        return type(x._array) is Members

    def wrap(self, whole: Tensor) -> Tensor:
        x = whole._alias(0)
        x._key = x._synced = new_key()
        _become(x, self, whole)
        return x

    def result(self, whole: Tensor, x: Tensor) -> Tensor:
        """Wrap a result of an op on `x`. In new memory, each member must lie in one piece.

        Otherwise a later `ravel` would copy where in a loop it gives a view, and a write would be lost.
        """
        if not whole.is_contiguous() and whole_of(whole)._root is not whole_of(x)._root:
            first, *steps = map(abs, Layout.of(whole._array).strides)
            if 0 < first < max(steps, default=0):
                order = sorted(range(1, whole.ndim), key=lambda axis: -steps[axis - 1])
                whole = permute(permute(whole, 0, *order).copy(), copying.inverse((0, *order)))
        return self.wrap(whole)

    def whole(self, x: Tensor) -> Tensor:
        """Return all the members of `x`. If they share it, that is a read-only view which repeats it."""
        if self.owns(x):
            return _whole(x)
        self.require_current([x])
        with self.outside():
            return broadcast_to(x, (self.size, *x.shape))

    def aligned(self, x: Tensor, ndim: int) -> Tensor:
        """Return the whole of a tensor that it owns, shaped to broadcast against members of `ndim` axes."""
        whole, shape = _whole(x), x._array.shape
        return whole if len(shape) >= ndim else whole.reshape(self.size, *[1] * (ndim - len(shape)), *shape)

    def lowered(self, x: Tensor) -> Tensor:
        """Return `x` as a plain tensor, with a leading axis for each of `levels`."""
        return self.whole(x) if self.outer is None else self.outer.lowered(self.whole(x))

    def raised(self, plain: Tensor) -> Tensor:
        """Undo `lowered`."""
        return self.wrap(plain if self.outer is None else self.outer.raised(plain))

    def whole_of(self, x: Tensor) -> Tensor:
        return whole_of(x)

    def drawn(self, draw: Callable[[Shape], Tensor]) -> Tensor:
        return self.raised(draw(tuple([level.size for level in self.levels])))

    # Indices and writes

    def read(self, x: Tensor, index: Any) -> Tensor | None:
        items = index if isinstance(index, tuple) else (index,)
        if not any(map(is_batched, items)):
            return None
        self.require_current([x])
        with self.outside():
            if not (self.owns(x) or any(map(self.owns, items))):
                return x[index]
            items, picked, _ = self._picks(x, items)
            if not self.owns(x):
                return self.result(moveaxis(x[items], picked[0], 0), x)
            y = _whole(x)[self._numbers(len(picked)), *items]
            return self.wrap(moveaxis(y, range(1, len(picked)), picked[1:]))

    def _picks(self, x: Tensor, items: tuple[Any, ...]) -> tuple[tuple[Any, ...], Shape, int]:
        """Prepare an index that has batched arrays.

        Return it with their wholes, the result's axes that come from arrays (the batch first), and its ndim.
        """
        ranks = [
            1 if _is_mask(each) else each.ndim if hasattr(each, "ndim") else np.ndim(each) for each in items
        ]
        if any(is_batched(each) and _is_mask(each) for each in items):
            raise RuntimeError(
                "vmap: a mask that differs between members would select different numbers of elements. "
                "Use tg.where"
            )
        stand_in = np.zeros((1,) * (max(ranks) + 1), np.int64)
        selection = select(x, tuple([stand_in if is_batched(each) else each for each in items]))
        items = tuple([self.aligned(each, max(ranks)) if self.owns(each) else each for each in items])
        return items, selection.result_axes, selection.ndim

    def _numbers(self, ndim: int) -> Array:
        return np.arange(self.size).reshape(-1, *[1] * (ndim - 1))

    def write(self, x: Tensor, index: Any, values: Tensor, adds: bool) -> None:
        items = index if isinstance(index, tuple) else (index,)
        aliases.note_stored(whole_of(x), whole_of(values))
        if len(items) == 1 and is_batched(mask := items[0]) and _is_mask(mask):
            # As in `x[x < 0] = 0`, the values do not depend on how many elements there are.
            rest = x.ndim - mask.ndim
            if mask.shape == x.shape[: mask.ndim] and (values.ndim <= rest or values.shape == (1,)):
                values = (x + values if adds else values).astype(x.dtype, copy=False)
                return self.write(x, ..., where(mask.reshape(mask.shape + (1,) * rest), values, x), False)
        self.require_current([x, values])
        if not any(map(self.owns, (x, values, *items))):
            with self.outside():
                return writes.write(x, index, values, adds)
        whole = self.writable(x)
        if any(map(is_batched, items)):
            with self.outside():
                items, picked, ndim = self._picks(x, items)
            index = self._numbers(len(picked)), *items
            values = broadcast_to(values, (1,) * (ndim - 1 - values.ndim) + values.shape)
            values = moveaxis(values, [axis - 1 for axis in picked[1:]], range(len(picked) - 1))
        else:
            selection = select(x, index)
            index, ndim, values = selection.batched(self.size), selection.ndim + 1, fitted(values, selection)
        if values.ndim >= ndim:
            raise ValueError(f"expected values with at most {ndim - 1} axes, got shape {values.shape}")
        with self.outside():
            return writes.write(
                whole, index, self.aligned(values, ndim - 1) if self.owns(values) else values, adds
            )

    def writable(self, x: Tensor) -> Tensor:
        """Return the whole of `x`, in which each member has memory of its own."""
        root = x._root
        if not self.owns(root) or _is_repeated(whole_of(root)._array):
            self.note_view(x, root)
            self._promote(root)
        return _whole(x)

    def _promote(self, root: Tensor) -> None:
        if root._key < self._start:
            raise RuntimeError(
                f"vmap: all members share this tensor of shape {root.shape} from outside the function, so it "
                "cannot take values that differ between them. Write into its copy(), or map over it"
            )
        views = [(x, Region.of(x._array, root._array)) for x in self._views.values() if x._root is root]
        current, owner = local.state, owner_of(whole_of(root)._array)
        # The tensors keep their gradients, even if the write is under `no_grad`.
        is_paused = not {graph._key for graph in current.graphs} >= {graph._key for graph in current.entered}
        with self.outside(), recording_on(current.entered if is_paused else current.graphs):
            whole = parts.arrange(self.whole(root), Layout.of(root._array).batched(self.size))
        self._change(root, whole, None)
        if views:  # like those of any written tensor, they take their nodes when they are next read
            aliases.note_write(whole_of(whole))
        with self.outside(), setting("graphs", ()):
            for x, region in views:
                view = parts.view(whole, region.batched(self.size))
                whole_of(view)._synced = DETACHED if whole_of(x)._synced == DETACHED else 0
                self._change(x, view, root)
        self._left[id(owner)] = owner

    def _change(self, x: Tensor, whole: Tensor, root: Tensor | None) -> None:
        before = new_key(), (x._array, x._node, x._base)
        _become(x, self, whole, root)
        x._array.before, self._promoted[x._key] = before, x

    @restoring
    def rewound(self, key: int) -> Body:
        """Undo, for a while, the promotions that came after that key. A checkpoint's second run needs it."""
        present = [(x, (x._array, x._node, x._base)) for each in self.levels for x in each._promoted.values()]
        left = [(level, level._left) for level in self.levels]
        try:
            for level, _ in left:
                level._left = weakref.WeakValueDictionary()
            for x, _ in present:
                while type(x._array) is Members and x._array.before and x._array.before[0] > key:
                    x._array, x._node, x._base = x._array.before[1]
            yield
        finally:
            for x, fields in present:
                x._array, x._node, x._base = fields
            for level, memory in left:
                level._left = memory

    def note_view(self, y: Tensor, x: Tensor) -> None:
        """Note a result of an op on `x`, if it is a view of that."""
        if (plain := whole_of(y))._base is not None and plain._root is whole_of(x)._root and y is not x._root:
            if type(y._array) is Members:
                y._base = x._root
            self._views[y._key] = y

    def require_current(self, tensors: Sequence[Tensor]) -> None:
        """Refuse a tensor that promotion could not find, and whose memory it has left."""
        for x in tensors if self._left else ():
            if id(owner_of(whole_of(x)._array)) in self._left:
                raise RuntimeError(
                    f"vmap: this tensor of shape {x.shape} shares memory with one that has been given "
                    "batched values, but is no view of it. Detach after the write, or write into a copy"
                )


def _is_mask(item: Any) -> bool:
    return bool((item.dtype if hasattr(item, "dtype") else np.asarray(item).dtype) == dtypes.bool_)


def _is_repeated(array: Array) -> bool:
    return bool(Layout.of(array).repeated_axes) or not getattr(array.flags, "writeable", True)
