"""The ops that read and write part of a tensor, at a cost that does not depend on the rest of it.

A read gives its gradient as a `Patch`, which the backward pass adds into a buffer of its own. A write's
backward copies the written part out of that buffer, zeroes it there, and passes the buffer on. When the
pass is recorded, those steps are these same ops, which gives derivatives of every order.
"""

from dataclasses import dataclass
from typing import Any, Self

from tapegraph.backend import devices
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.elementwise import cast
from tapegraph.backend.regions import Layout, Region
from tapegraph.engine import gradients
from tapegraph.engine.node import Node
from tapegraph.engine.op import Result, declares, op
from tapegraph.engine.state import library_on, local
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.indexing.selection import Selection
from tapegraph.ops.elementwise.compare import keep


@dataclass(slots=True)
class Part:
    """Some elements of a tensor: a selection from the tensor itself, or from a view of it at `region`."""

    selection: Selection
    region: Region | None = None

    def view(self, array: Array) -> Array:
        return array if self.region is None else self.region.within(array)

    def ready(self, x: Tensor) -> Tensor:
        """Return `x`, or a copy of it if the region would not pick the same elements from its memory."""
        return x if self.region is None or self.region.base.fits(x._array) else arrange(x, self.region.base)

    def batched(self, size: int) -> "Part":
        """Return the same part of each of `size` tensors, which lie along a new first axis."""
        return Part(self.selection.batched(size), self.region and self.region.batched(size))

    def _as_settings(self) -> dict[str, Any]:
        return self.selection._as_settings()


@dataclass(slots=True)
class Patch(gradients.Patch):
    values: Tensor
    part: Part

    def add_to(self, buffer: Tensor | None, node: Node) -> Tensor:
        part, values = self.part, self.values
        is_recorded = bool(local.state.graphs)
        if buffer is None and part.region is None and not is_recorded:
            return Tensor(part.selection.among_zeros(values._array, node.dtype))
        with devices.use(node.device):
            if buffer is None:
                buffer = Tensor(library_on(node.device).zeros(node.shape, node.dtype))
            buffer = part.ready(buffer)
            if is_recorded:
                return change(buffer, part, values, adds=True)
            part.selection.add(part.view(buffer._array), values._array)
        return buffer

    def place(self) -> tuple[Selection, int] | None:
        return None if self.part.region else (self.part.selection, self.values._array.size)

    def moved_to(self, region: Region) -> Self | None:
        return None if self.part.region else type(self)(self.values, Part(self.part.selection, region))


def whole(shape: Shape, device: str) -> Selection:
    return Selection((...,), shape, device)


@op(higher_order=True)
@declares(keeps_nothing=True)
def getitem(x: Tensor, selection: Selection) -> Result:
    return x._view(selection.gather(x._array)), lambda gy: Patch(gy, Part(selection))


@op(higher_order=True)
@declares(keeps_nothing=True)
def scatter(values: Tensor, selection: Selection, shape: Shape) -> Result:
    """Return zeros with `values` added at the selection: the adjoint of `getitem`."""
    return Tensor(selection.among_zeros(values._array, values.dtype)), lambda gy: getitem(gy, selection)


@op(higher_order=True)
@declares(keeps_nothing=True)
def view(x: Tensor, _region: Region, _make: Any = None) -> Result:
    """Return the view of `x` that lies at `_region`. If its array exists already, `_make()` gives that."""
    axes, region = _region.view.repeated_axes, _region.without_repeats()
    part = Part(whole(region.view.shape, x._device), region)
    array = _region.within(x._array) if _make is None else _make()
    if _make is None and (owner := devices.owner_of(array)) is not devices.owner_of(x._array):
        devices.note_owner(owner, x._array)  # CuPy made it from a pointer, and knows of no base
    return x._view(array), lambda gy: Patch(gy.sum(axes, keepdims=True) if axes else gy, part)


def change(x: Tensor, part: Part, values: Tensor | None, adds: bool = False) -> Tensor:
    """Write or add `values` into part of `x`, where None is zero, and give `x` the node of the result.

    This tells nobody of the write, so it is for memory that is fresh or that `writes.py` has announced.
    """
    new = (_add_at(values, x, part) if adds and values is not None else _setitem(values, x, part))._node
    if new is not None and new.graphs:
        new.name, x._node = x._label, new
    return x


# In these two `values` comes first, so that its closure reads the buffer before the other one changes it.
@op(higher_order=True)
@declares(keeps_nothing=True, edits_gradient=True)
def _setitem(values: Tensor | None, x: Tensor, part: Part) -> Result:
    target = part.view(x._array)
    if values is None:
        part.selection.clear(target)
    else:
        part.selection.set(target, cast(values._array, target.dtype))

    def to_values(gy: Tensor) -> Tensor:
        gy = part.ready(gy)
        with devices.use(gy._device):
            survivors = part.selection.survivors()
        return _copy_part(gy, part) if survivors is None else keep(_copy_part(gy, part), Tensor(survivors))

    return Tensor(x._array), (to_values, lambda gy: change(part.ready(gy), part, None))


@op(higher_order=True)
@declares(keeps_nothing=True, edits_gradient=True)
def _add_at(values: Tensor, x: Tensor, part: Part) -> Result:
    part.selection.add(part.view(x._array), values._array)
    return Tensor(x._array), (lambda gy: _copy_part(part.ready(gy), part), lambda gy: gy)


@op(higher_order=True)
@declares(keeps_nothing=True)
def _copy_part(x: Tensor, part: Part) -> Result:
    return Tensor(part.selection.gather(part.view(x._array), copy=True)), lambda gy: Patch(gy, part)


@op(higher_order=True)
@declares(keeps_nothing=True)
def arrange(x: Tensor, _layout: Layout) -> Result:
    return Tensor(_layout.copy_of(x._array)), lambda gy: gy
