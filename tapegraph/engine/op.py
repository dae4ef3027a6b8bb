"""The `op` decorator: runs a forward, and puts its backward on the graphs that track its inputs."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, ParamSpec, TypeAlias, TypeVar, overload

from tapegraph.engine import writes
from tapegraph.engine.create import as_tensor, asarray, device_among, mixed_devices
from tapegraph.engine.errors import USUAL, name_error
from tapegraph.engine.record import Backward, Input, Place, Record
from tapegraph.engine.state import State, is_tracked, local, require_argument
from tapegraph.engine.tensor import LEAF, RESULT, Tensor, new_key
from tapegraph.kernels import devices
from tapegraph.kernels.devices import CPU
from tapegraph.kernels.dtypes import FLOATS

P = ParamSpec("P")
R = TypeVar("R")
Result: TypeAlias = tuple[Tensor, Backward]
_Found: TypeAlias = list[tuple[Place, Tensor]]

_PLAIN = frozenset({int, float, bool, str, type(None), type, slice})
_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]


@overload
def op(forward: Callable[P, tuple[R, Backward]], /) -> Callable[P, R]: ...
@overload
def op(*, higher_order: bool = False) -> Callable[[Callable[P, tuple[R, Backward]]], Callable[P, R]]: ...
def op(forward: Any = None, /, *, higher_order: bool = False) -> Any:
    """Make a differentiable op of a function that returns its result and its backward.

    The backward is one closure that gives the gradients of the leading parameters, or a tuple with a
    closure for each, of which only the needed ones are kept. `higher_order=True` promises that it is
    made of ops on the arguments and the result; without that, a second derivative raises.

    >>> import tapegraph as tg
    >>> @tg.op
    ... def cube(x):
    ...     return tg.asarray(x.data**3), lambda gy: 3 * x * x * gy
    >>> float(tg.grad(cube)(2.0))
    12.0
    """
    if forward is None:
        return functools.partial(op, higher_order=higher_order)
    name = getattr(forward, "__name__", type(forward).__name__).lstrip("_")

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        state = local.state
        graphs, outer = state.graphs, state.forward
        try:
            found: _Found = []
            is_simple = not kwargs or _PLAIN.issuperset(map(type, kwargs.values()))
            for place, arg in enumerate(args):
                if isinstance(arg, Tensor):
                    found.append((place, arg))
                elif type(arg) not in _PLAIN:
                    is_simple = False
            if not is_simple:
                args, kwargs, found = _adopt_arguments(forward, args, kwargs)
            device = found[0][1]._device if found else CPU
            for _, x in found:
                if x._device != device:
                    raise mixed_devices(device, x._device)
                if outer is not None:
                    require_argument(x, state)
            if device != CPU and not devices.is_current(device):
                with devices.use(device):
                    return call(*args, **kwargs)
            start = new_key()
            if graphs:
                state.graphs, state.forward = (), (name, graphs, found, start)
                try:
                    returned = forward(*args, **kwargs)
                    result, backward = _unpack(returned, start)
                finally:
                    state.graphs, state.forward = graphs, outer
                if backward is not None:
                    _record(state, name, found, result, backward, higher_order)
                return result
            return _unpack(forward(*args, **kwargs), start)[0]
        except USUAL as error:
            name_error(error, name)
            raise

    return call


def _adopt_arguments(forward: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any], _Found]:
    """The arguments by position, with tensors for arrays and copies of lists, and those tensors."""
    if not _PLAIN.issuperset(map(type, _leaves(list(kwargs.values())))):
        bound = _signature(forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    device = device_among(_leaves([args, list(kwargs.values())]))
    found: _Found = []
    args = [_adopt(arg, (position,), device, found) for position, arg in enumerate(args)]
    for key, value in kwargs.items():
        count = len(found)
        kwargs[key] = _adopt(value, (len(args),), device, found)
        if any(is_tracked(x) for _, x in found[count:]):
            raise TypeError(f"the keyword-only argument {key} is tracked, but gradients go by position")
    return args, kwargs, found


_signature = functools.lru_cache(maxsize=512)(inspect.signature)


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) in (list, tuple):
            yield from _leaves(value)
        else:
            yield value


def _adopt(value: Any, place: tuple[int, ...], device: str | None, found: _Found) -> Any:
    if type(value) in (list, tuple):
        if _PLAIN.issuperset(map(type, value)):
            return value[:]
        return type(value)(_adopt(each, (*place, i), device, found) for i, each in enumerate(value))
    if devices.is_array(value):
        value = as_tensor(value, device)
    if isinstance(value, Tensor):
        found.append((place if len(place) > 1 else place[0], value))
    return value


def _unpack(returned: Any, start: int) -> tuple[Any, Backward]:
    """A forward's result, as tensors that nothing else has seen, and its backward."""
    if type(returned) is not tuple or len(returned) != 2:
        raise TypeError(f"expected the op to return (result, backward), got {type(returned).__name__}")
    result, backward = returned
    if type(backward) not in (FunctionType, tuple) and backward is not None and not callable(backward):
        raise TypeError(
            f"expected a closure or a tuple of closures as backward, got {type(backward).__name__}"
        )
    if type(result) is Tensor and result._key > start and not result._kind:
        return returned
    is_many = isinstance(result, tuple | list)
    results: list[Tensor] = []
    for y in map(asarray, result if is_many else [result]):
        is_new = y._key > start and not y._kind and not any(y is other for other in results)
        results.append(y if is_new else Tensor(y.data))
    return (list if isinstance(result, list) else tuple)(results) if is_many else results[0], backward


def _record(state: State, name: str, found: _Found, result: Any, backward: Any, higher_order: bool) -> None:
    results = (result,) if type(result) is Tensor else result
    for graph in state.graphs:
        inputs: list[Input] = []
        needed_at = []
        kind = 0
        for place, x in found:
            is_needed = graph._tracks(x)
            if is_needed:
                needed_at.append(place if isinstance(place, int) else place[0])
                if x._kind and graph._tracks_leaves:
                    kind = RESULT
                    if x._kind == LEAF and x._key not in graph._leaves:
                        graph._add_leaf(x)
            array = x._data
            inputs.append((x._key, array.shape, array.dtype, x._device, x.name, place, is_needed))
        if not needed_at:
            continue
        record = Record()
        record.op, record.scope, record.backward = name, state.scope, backward
        if type(backward) is tuple and len(needed_at) < len(backward):
            record.backward = tuple([each if i in needed_at else None for i, each in enumerate(backward)])
        record._inputs, record._outputs = inputs, []
        record._kind, record._higher_order, record._clock = kind, higher_order, writes.clock
        for y in results:
            array = y._data
            record._outputs.append((y._key, array.shape, array.dtype))
            if array.dtype in FLOATS:
                graph._keys.add(y._key)
                y._kind |= kind
        frame = sys._getframe(2)
        while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back:
            frame = frame.f_back
        record._code, record._offset = frame.f_code, frame.f_lasti
        graph.tape.append(record)


@op(higher_order=True)
def identity(x: Tensor) -> Result:
    """A new tensor with the same memory and the same gradient."""
    return Tensor(x.data), lambda gy: gy
