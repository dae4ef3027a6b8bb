"""`vmap`. Its tensors are in batching.py, and what ops do with them in batch_rules.py."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.engine.create import as_tensor
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Tensor
from tapegraph.ops import checks
from tapegraph.ops.arrays.layout import as_contiguous, moveaxis
from tapegraph.transforms.batch_rules import Batch
from tapegraph.transforms.recorded_calls import RecordedCall
from tapegraph.utils.trees import leaves_of, map_leaves


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that gives `f` of each member of a batch, stacked. `f` runs once, on all of them.

    `in_axes` is the axis of the batch in every argument, or a tuple with one for each, where None means that
    the members share it. An argument that is a list, tuple or dict may have such a container of axes.
    Keywords are mapped over axis 0. `out_axes` says the same of the result.

    >>> import numpy as np, tapegraph as tg
    >>> slopes = tg.vmap(tg.grad(lambda w, x: (w * x) ** 2), in_axes=(None, 0))
    >>> slopes(3.0, np.array([1.0, 2.0])).tolist()
    [6.0, 24.0]
    """
    if not callable(f):
        raise TypeError(f"vmap: expected a function, got {type(f).__name__}")

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = _axes_of(args, in_axes, "in_axes") + _axes_of(kwargs, 0, "in_axes")
        leaves = leaves_of((args, kwargs))
        moving = {place: leaves[place] for place, axis in enumerate(axes) if axis is not None}
        shared = {place: leaves[place] for place, axis in enumerate(axes) if axis is None}
        batch = Batch(_size([(x, axes[place]) for place, x in moving.items()]))

        @functools.wraps(f, updated=())
        def run(moving: dict[int, Tensor], shared: dict[int, Any]) -> Any:
            members = {place: batch.wrap(_batch_first(x, axes[place])) for place, x in moving.items()}
            given, named = _with_leaves((args, kwargs), [x for _, x in sorted((shared | members).items())])
            for x in shared.values():
                if isinstance(x, Tensor):  # which may be a view
                    batch.note_view(x, x)
            with batch.active():
                output = f(*given, **named)
            pairs = zip(leaves_of(output), _axes_of(output, out_axes, "out_axes"), strict=True)
            return _with_leaves(output, [_stacked(batch, y, axis) for y, axis in pairs])

        vars(run)["_is_differentiable"] = vars(mapped)["_is_differentiable"]
        call = RecordedCall("vmap", run, [moving, shared], {}, [0], has_aux=False)
        made = zip(leaves_of(call.output), _axes_of(call.output, out_axes, "out_axes"), strict=True)
        call.fresh = {y._key for y, axis in made if axis is not None}
        return call.export(call.output)

    vars(mapped)["_is_differentiable"] = getattr(f, "_is_differentiable", False)
    return mapped


def _axes_of(tree: Any, axes: Any, what: str) -> list[Any]:
    """Return the axis of each leaf of `tree`. One axis, or None, stands for all the leaves in its place."""
    if not isinstance(axes, list | tuple | dict):
        return [None if axes is None else checks.integer(axes, what)] * len(leaves_of(tree))
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        return [axis for key in tree for axis in _axes_of(tree[key], axes[key], what)]
    if isinstance(axes, list | tuple) and isinstance(tree, list | tuple) and len(axes) == len(tree):
        return [axis for pair in zip(tree, axes, strict=True) for axis in _axes_of(*pair, what)]
    got = f"a {type(tree).__name__}" + (f" of {len(tree)}" if isinstance(tree, list | tuple | dict) else "")
    raise ValueError(
        f"vmap: expected {what} with the same lists, tuples and dicts as the values, got {axes} for {got}"
    )


def _size(moving: list[tuple[Any, int]]) -> int:
    shapes = [(np.shape(x) if hasattr(x, "shape") else (), axis) for x, axis in moving]
    for shape, axis in shapes:
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"vmap: expected an array with an axis {axis} to map over, got shape {shape}. "
                "Give None in in_axes for an argument that the members share"
            )
    sizes = [shape[axis] for shape, axis in shapes]
    if len(set(sizes)) != 1 or not sizes[0]:
        raise ValueError(f"vmap: expected mapped axes of one length, which is at least 1, got {sizes}")
    return int(sizes[0])


def _with_leaves(tree: Any, leaves: list[Any]) -> Any:
    found = iter(leaves)
    return map_leaves(lambda _: next(found), tree)


def _batch_first(x: Tensor, axis: int) -> Tensor:
    """Return it with each member in one piece of memory, so that the same reshapes are views as in a loop."""
    return as_contiguous(moveaxis(x, axis, 0)) if axis or not x.is_contiguous() else x


def _stacked(batch: Batch, y: Any, axis: int | None) -> Any:
    if axis is None:
        if batch.owns(y):
            raise ValueError("vmap: out_axes is None for a result that differs between the members")
        return y
    y = y._as_array() if hasattr(y, "_as_array") else y
    whole = batch.whole(y if isinstance(y, Tensor) else as_tensor(y, local.state.array_device))
    whole = whole.copy() if not batch.owns(y) or 0 in whole._array.strides[:1] else whole
    return moveaxis(whole, 0, axis) if axis else whole
