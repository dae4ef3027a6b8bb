"""How each op runs on a batch: by the rule for its family, or else once for each member.

A rule gets the level, the op and its arguments, and returns the wholes of the results. It runs with the
outer level active. It may return NotImplemented, which also means the loop.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapegraph.backend.regions import Layout, Region
from tapegraph.engine.create import as_tensor
from tapegraph.engine.record import Definition
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.indexing.selection import Selection
from tapegraph.kernels.training import random
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays import joining, parts
from tapegraph.ops.arrays.layout import _permutation, as_contiguous, lengths_for, moveaxis
from tapegraph.ops.arrays.parts import Part
from tapegraph.transforms.batching import Level
from tapegraph.utils.trees import map_leaves

Op = Any
Rule = Callable[..., Any]


class Batch(Level):
    """A level that runs ops."""

    def run(self, op: Op, tensors: Sequence[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        definition, state = getattr(op, "_definition", None), local.state
        rule = _rule_for(definition) if definition and definition.is_built_in else None
        self.require_current(tensors)
        try:
            state.batch = self.outer
            if any(map(self.owns, tensors)):
                wholes = NotImplemented if rule is None else rule(self, op, *args, **kwargs)
                if wholes is NotImplemented:
                    wholes = _stacked(self._each(op, tensors, args, kwargs))
                result = map_leaves(lambda whole: self.result(whole, tensors[0]), wholes)
            elif rule is None or rule is _dropout:
                result = self._shared(op, args, kwargs)
            else:
                result = op(*args, **kwargs)
        finally:
            state.batch = self
        for y in () if not tensors else result if isinstance(result, tuple | list) else (result,):
            if isinstance(y, Tensor):
                self.note_view(y, tensors[0])
        return result

    def _each(self, op: Op, tensors: Sequence[Tensor], args: Any, kwargs: dict[str, Any]) -> list[Any]:
        members = {id(x): joining.unstack(self.whole(x), 0) for x in tensors if self.owns(x)}

        def run(i: int) -> Any:
            given, named = map_leaves(lambda x: members[id(x)][i] if id(x) in members else x, (args, kwargs))
            return op(*given, **named)

        return list(map(run, range(self.size)))

    def _shared(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op on tensors that the members share: once, unless it draws random numbers."""
        draws: list[random.Draw] = []
        with random.noting(draws):
            result = op(*args, **kwargs)
        if not draws:
            return result
        return map_leaves(self.wrap, _stacked([result, *[op(*args, **kwargs) for _ in range(1, self.size)]]))


def _stacked(results: list[Any]) -> Any:
    if isinstance(results[0], Tensor):
        return joining.stack(results)
    if isinstance(results[0], np.ndarray | np.generic):  # such as `np.argmax`'s
        return joining.stack(list(map(as_tensor, results)))
    if not isinstance(results[0], tuple | list):
        raise RuntimeError(f"vmap: this gives a {type(results[0]).__name__} for each member, not a Tensor")
    columns = [_stacked(list(each)) for each in zip(*results, strict=True)]
    return getattr(results[0], "_make", type(results[0]))(columns)


def _elementwise(level: Level, op: Op, *args: Any, **kwargs: Any) -> Any:
    ndim = max(map(_ndim, (*args, *kwargs.values())))
    args = tuple([level.aligned(x, ndim) if level.owns(x) else x for x in args])
    return op(*args, **{key: level.aligned(x, ndim) if level.owns(x) else x for key, x in kwargs.items()})


def _ndim(x: Any) -> int:
    return len(x._array.shape) if isinstance(x, Tensor) else np.ndim(x) if type(x) in (list, tuple) else 0


def _dropout(level: Level, op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(level.whole(x), *args, **kwargs)


def _of_first(rule: Rule) -> Rule:
    """Limit a rule to calls where only the first argument is batched. It gets the others by name."""

    def checked(level: Level, op: Op, *args: Any, **kwargs: Any) -> Any:
        names, defaults = _parameters(op._definition)
        given = defaults | dict(zip(names, args, strict=False)) | kwargs
        x = given.pop(names[0], None)
        if len(args) > len(names) or not level.owns(x) or any(map(level.owns, given.values())):
            return NotImplemented
        return rule(op, level.whole(x), **given)

    return checked


@functools.cache
def _parameters(definition: Definition) -> tuple[list[str], dict[str, Any]]:
    """Return the names of those that may be given by position, and all the defaults."""
    found = definition.signature.parameters.values()
    names = [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names, {each.name: each.default for each in found if each.default is not each.empty}


def _shifted(axis: Any, whole: Tensor) -> Any:
    """Return a member's axis or axes as those of the whole. None is all of them."""
    if axis is None:
        return tuple(range(1, whole.ndim))
    axes = tuple([checks.one_axis(each, whole.ndim - 1) + 1 for each in checks.integers(axis, "axis")])
    return axes if np.iterable(axis) else axes[0]


@_of_first
def _over_axes(op: Op, x: Tensor, axis: Any, **rest: Any) -> Any:
    return op(x, axis=_shifted(axis, x), **rest)


@_of_first
def _along_axis(op: Op, x: Tensor, axis: Any, **rest: Any) -> Any:
    """The rule for ops to which an axis of None means the flattened tensor."""
    if axis is None and x.ndim != 2:
        return NotImplemented
    return op(x, axis=1 if axis is None else _shifted(axis, x), **rest)


@_of_first
def _on_matrices(op: Op, x: Tensor, **rest: Any) -> Any:
    return op(x, **rest) if x.ndim > 2 else NotImplemented


@_of_first
def _on_samples(op: Op, x: Tensor, **rest: Any) -> Any:
    """The rule for ops whose first axis is a batch already. Ours is merged into that."""
    y = op(x.reshape(len(x) * x.shape[1], *x.shape[2:]), *map(rest.get, _parameters(op._definition)[0][1:]))
    return y.reshape(*x.shape[:2], *y.shape[1:])


@_of_first
def _deviations(op: Op, x: Tensor, axes: Any, _centre: Any) -> Any:
    return op(x, _shifted(axes, x))


@_of_first
def _diagonal(op: Op, x: Tensor, axis1: int, axis2: int, **rest: Any) -> Any:
    return op(x, axis1=_shifted(axis1, x), axis2=_shifted(axis2, x), **rest)


@_of_first
def _reshape(op: Op, x: Tensor, shape: Any) -> Any:
    return op(x, (len(x), *lengths_for(x.shape[1:], checks.integers(shape, "a length"))))


@_of_first
def _pad(op: Op, x: Tensor, pad_width: Any, mode: str, constant_values: Any) -> Any:
    return op(x, ((0, 0), *pad_width), mode, constant_values and [[0, 0], *constant_values])


def _as_contiguous(level: Level, op: Op, x: Tensor) -> Any:
    whole = level.whole(x)
    return whole[...] if x.is_contiguous() else op(whole)


def _broadcast_to(level: Level, op: Op, x: Tensor, shape: Any) -> Any:
    shape = checks.shape_of(shape)
    return op(level.aligned(x, len(shape)), (level.size, *shape))


def _permute(level: Level, op: Op, x: Tensor, *axes: Any) -> Any:
    order = _permutation(checks.integers(axes[0] if len(axes) == 1 else axes, "axis"), x.ndim)
    return op(level.whole(x), (0, *[axis + 1 for axis in order]))


def _join(level: Level, op: Op, *members: Tensor, axis: int) -> Any:
    return op(*map(level.whole, members), axis=axis + 1)


def _on_part(level: Level, op: Op, x: Tensor, place: Selection | Layout | Region | Part) -> Any:
    whole, place = level.whole(x), place.batched(level.size)
    return op(place.ready(whole) if isinstance(place, Part) else whole, place)


def _view(level: Level, op: Op, x: Tensor, region: Region) -> Any:
    whole, region = level.whole(x), region.batched(level.size)
    return op(whole if region.base.fits(whole._array) else parts.arrange(whole, region.base), region)


def _scatter(level: Level, op: Op, values: Tensor, selection: Selection, shape: Any) -> Any:
    return op(level.whole(values), selection.batched(level.size), (level.size, *shape))


def _change(level: Level, op: Op, values: Tensor | None, x: Tensor, part: Part) -> Any:
    """The rule for writes into the buffers of gradients and tangents. Users' go to `Level.write`."""
    if values is not None and level.owns(values):
        values = level.aligned(values, part.selection.ndim)
    part = part.batched(level.size)
    x._array.whole = whole = part.ready(level.writable(x))
    return parts.change(whole, part, values, adds=op is parts._add_at)


def _matmul(level: Level, op: Op, a: Any, b: Any) -> Any:
    a, b = operands.tensors(a, b)
    if not (a.ndim and b.ndim):
        return NotImplemented
    if not level.owns(b) and b.ndim <= 2:
        return op(level.whole(a), b)
    if not level.owns(a) and a.ndim <= 2 and b.ndim == 1:
        return op(level.whole(b), a.T)
    with level.active():
        left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    ndim = max(left.ndim, right.ndim)
    y = op(*[level.aligned(x, ndim) if level.owns(x) else x for x in (left, right)])
    return y.reshape(y.shape[:-2] + y.shape[-2:-1] * (a.ndim > 1) + y.shape[-1:] * (b.ndim > 1))


def _linear(level: Level, op: Op, x: Any, weight: Any, bias: Any = None) -> Any:
    x, weight, bias = operands.layer_tensors(x, weight, bias)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        return NotImplemented
    if not (level.owns(weight) or level.owns(bias)):
        return op(level.whole(x), weight, bias)
    checks.require_weights(x, weight, bias)
    with level.active():
        # With the weight on the left, each member's gradient for it comes out in row-major order.
        columns = weight @ x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).T
        y = as_contiguous(columns.T).reshape(*x.shape[:-1], len(weight))
        return level.whole(y if bias is None else y + bias)


def _embedding(level: Level, op: Op, weight: Tensor, ids: Tensor, padding: Any, averages: bool) -> Any:
    return NotImplemented if level.owns(weight) or averages else op(weight, level.whole(ids), padding, False)


def _cross_entropy(level: Level, op: Op, logits: Tensor, labels: Tensor, weight: Any, *settings: Any) -> Any:
    axis, reduction, smoothing, ignored = settings
    if weight is not None:
        return NotImplemented
    logits, labels = level.whole(logits), as_contiguous(level.whole(labels))
    losses = op(moveaxis(logits, axis + 1, 1), labels, None, 1, "none", smoothing, ignored)
    if reduction == "none" or labels.ndim == 1:
        return losses
    total = losses.sum(axes := tuple(range(1, labels.ndim)))
    return total if reduction == "sum" else total / (labels != ignored).sum(axes).clip(1).astype(total.dtype)


# The ops of each rule, by their file. Any other op in `ops/elementwise` has the elementwise rule.
_FAMILIES: list[tuple[Rule | None, dict[str, str]]] = [
    (None, {"activations": "prelu"}),
    (_elementwise, {"layout": "astype copy to", "recorded_calls": "identity own_copy"}),
    (
        _over_axes,
        {
            "activations": "log_softmax softmax",
            "joining": "split unstack",
            "layout": "flip",
            "reductions": "all any logsumexp max mean min prod std sum var",
        },
    ),
    (_along_axis, {"arranging": "roll", "reductions": "argmax argmin cumsum", "sorting": "argsort sort"}),
    (_on_matrices, {"arranging": "tril triu", "factors": "cholesky det slogdet", "solving": "inv"}),
    (_on_samples, {"conv": "convolve image_adjoint"}),
    (_cross_entropy, {"class_losses": "cross_entropy"}),
    (_embedding, {"gathering": "embedding"}),
    (_on_part, {"parts": "arrange copy_part getitem"}),
    (_change, {"parts": "add_at setitem"}),
    (_join, {"joining": "concatenate stack"}),
    (_as_contiguous, {"layout": "as_contiguous"}),
    (_broadcast_to, {"layout": "broadcast_to"}),
    (_deviations, {"reductions": "deviations"}),
    (_diagonal, {"arranging": "diagonal_view"}),
    (_dropout, {"random": "drop dropout"}),
    (_linear, {"linalg": "linear"}),
    (_matmul, {"linalg": "matmul"}),
    (_pad, {"joining": "pad"}),
    (_permute, {"layout": "permute"}),
    (_reshape, {"layout": "reshape"}),
    (_scatter, {"parts": "scatter"}),
    (_view, {"parts": "view"}),
]
_RULES = {
    (module, name): rule for rule, ops in _FAMILIES for module, names in ops.items() for name in names.split()
}


@functools.lru_cache(maxsize=1024)
def key_of(definition: Definition) -> tuple[str, str]:
    """Return the names of a built-in op's file and forward. Its name on the tape may be another."""
    forward = inspect.unwrap(definition.forward)
    return forward.__module__.rpartition(".")[2], forward.__name__.lstrip("_")


@functools.lru_cache(maxsize=1024)
def _rule_for(definition: Definition) -> Rule | None:
    is_elementwise = definition.forward.__module__.startswith("tapegraph.ops.elementwise.")
    return _RULES.get(key_of(definition), _elementwise if is_elementwise else None)
