"""The functions of `tapegraph.numpy` that make arrays, and that NumPy's protocols would not send to us."""

import functools
import itertools
import math
from typing import Any

import numpy as np

import tapegraph as tg
from tapegraph.backend import devices, dtypes
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy import namespace
from tapegraph.numpy.namespace import (
    Function,
    Lacking,
    adopted,
    as_array,
    as_arrays,
    as_numpys,
    is_scalar,
    tensors_in,
)
from tapegraph.utils.trees import map_leaves


def _device(device: str | None, *given: Any) -> str:
    return namespace.device_for(given) if device is None else devices.resolve(device)


def _supported(dtype: Any) -> dtypes.DType:
    found: dtypes.DType = np.dtype(dtype)
    if found not in dtypes.SUPPORTED:
        raise Lacking(f"dtype={found}")
    return found


def _blank(
    name: str, shape: Any, dtype: Any = None, order: str = "C", *, device: Any = None, like: Any = None
) -> Any:
    """`zeros`, `ones` or `empty`, made where it is to be."""
    dtype, rebinding = np.dtype(dtype), local.state.rebinding
    if dtype not in dtypes.SUPPORTED or (rebinding is not None and not rebinding.wants_tensor(dtype)):
        return adopted(getattr(np, name)(shape, dtype, order), ())
    if order in ("F", "f"):
        x = getattr(tg, name)(np.atleast_1d(shape).tolist()[::-1], dtype, _device(device, like)).T
    else:
        x = getattr(tg, name)(shape, dtype, _device(device, like))
    return namespace.noted_raw(as_numpys(x), ())


def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", **place: Any) -> Any:
    if tensors_in(fill_value):
        fill_value = as_array(fill_value, _device(place.get("device"), place.get("like"), fill_value))
        x = tg.empty(shape, _supported(fill_value.dtype if dtype is None else dtype), fill_value.device)
        x = x if order == "C" else x.copy(order)
    else:
        x = _blank("empty", shape, np.asarray(fill_value).dtype if dtype is None else dtype, order, **place)
    x[...] = fill_value
    return as_numpys(x) if isinstance(x, Tensor) else x


def full_like(a: Any, fill_value: Any, *args: Any, device: Any = None, **options: Any) -> Any:
    a, fill_value = as_arrays(a, fill_value)
    return np.full_like(a, fill_value, *args, **options).to(device or a.device)


def _converted(
    values: Any, dtype: Any, copy: bool | None, order: str | None, device: Any, like: Any, ndmin: int = 0
) -> Tensor:
    values = values._as_array() if isinstance(values, namespace.HoldsTensors) else values
    x = as_array(values, _device(device, like, values))
    x = x if dtype is None or x.dtype == np.dtype(dtype) else x.astype(_supported(dtype))
    if order in ("C", "F") and not (x if order == "C" else x.T).is_contiguous():
        x = x.copy(order)
    if x is not values and copy is False:
        raise ValueError("these values need a copy; leave out copy=False")
    if x is values and (copy or is_scalar(x)):
        x = x.copy(order or "K")
    return as_numpys(x if x.ndim >= ndmin else x[(None,) * (ndmin - x.ndim)])


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
) -> Tensor:
    return _converted(object, dtype, copy, order, None, like, ndmin)


def asarray(
    a: Any,
    dtype: Any = None,
    order: str | None = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Tensor:
    return _converted(a, dtype, copy, order, device, like)


def _laid_out(order: str, a: Any, dtype: Any = None, *, like: Any = None) -> Tensor:
    return _converted(a, dtype, None, order, None, like, 1)


def fromiter(iter: Any, dtype: Any, count: int = -1, *, like: Any = None) -> Any:
    members = list(iter if count < 0 else itertools.islice(iter, count))
    if tensors_in(members) and len(members) >= count:
        return array(members, dtype, like=like)
    return adopted(np.fromiter(members, dtype, count), like)


def arange(*args: Any, dtype: Any = None, device: Any = None, like: Any = None, **named: Any) -> Any:
    """The elements have a gradient for the start and the step."""
    given = dict(zip(("start", "stop", "step", "dtype"), args, strict=False)) | named
    if given.get("stop") is None:
        given |= {"start": 0, "stop": given.get("start")}
    limits = [given.get("start", 0), given["stop"], 1 if given.get("step") is None else given["step"]]
    plain = map_leaves(lambda x: x.numpy()[()] if isinstance(x, Tensor) else x, limits)
    values, (start, _, step) = np.arange(*plain, dtype=given.get("dtype", dtype)), limits
    y = adopted(values, (), _device(device, like, limits))
    if not tensors_in([start, step]) or values.dtype not in dtypes.INEXACT:
        return y
    moving = as_array(start + step * np.arange(len(values), dtype=float), namespace.device_for(y))
    return y + (moving - moving.detach()).astype(values.dtype)  # NumPy's values, to the last bit


class _Joiner:
    """`r_` or `c_`. NumPy joins the places of the elements, and so settles every directive and slice."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, items: Any) -> Any:
        items = items if type(items) is tuple else (items,)
        items = tuple([_spaced(x) if isinstance(x, slice) else x for x in items])
        if not tensors_in(items):
            return adopted(self._real[items], ())
        directives, parts = (items[:1], items[1:]) if isinstance(items[0], str) else ((), items)
        arrays = as_arrays(*parts)
        dtype = np.result_type(
            *[x if type(x) in (int, float, complex) else y.dtype for x, y in zip(parts, arrays, strict=True)]
        )
        ends = itertools.accumulate(x.size for x in arrays)
        places = [np.arange(end - x.size, end).reshape(x.shape) for x, end in zip(arrays, ends, strict=True)]
        order = np.asarray(self._real[(*directives, *places)])
        joined = tg.concatenate([x.ravel().astype(dtype, copy=False) for x in arrays])
        is_in_order = np.array_equal(order.ravel(), np.arange(order.size))
        return namespace.noted_raw(joined.reshape(order.shape) if is_in_order else joined[order], items)


def _spaced(item: slice) -> Any:
    """Return the values of a slice whose limits may be tensors. An imaginary step is a count."""
    start, step = 0 if item.start is None else item.start, 1 if item.step is None else item.step
    if not tensors_in([start, item.stop, step]):
        return np.r_[item]
    if isinstance(step, complex):
        ends: Any = as_arrays(start, item.stop)
        return np.linspace(ends[0], ends[1], int(abs(step)))
    return arange(start, item.stop, step)


class _Grid:
    """`mgrid` or `ogrid`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, slices: Any) -> Any:
        return adopted(self._real[slices], ())


def vectorize(pyfunc: Any = None, otypes: Any = None, *more: Any, **options: Any) -> Any:
    """Call the function on each element in turn, and stack the results in the first one's dtype."""
    if pyfunc is None or more or options.keys() - {"doc", "cache"}:
        return np.vectorize(pyfunc, otypes, *more, **options)

    @functools.wraps(pyfunc, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        given = [x if isinstance(x, Tensor) else np.asarray(x) for x in (*args, *kwargs.values())]
        shape = np.broadcast_shapes(*[x.shape for x in given])
        columns = [np.broadcast_to(x, shape).ravel() for x in given]
        rows = [[column[i] for column in columns] for i in range(math.prod(shape))]
        found = [
            pyfunc(*row[: len(args)], **dict(zip(kwargs, row[len(args) :], strict=True))) for row in rows
        ]
        is_several = bool(found) and type(found[0]) is tuple
        results = [
            BY_NAME["array"](list(each), otypes[i] if otypes else _dtype_of(each[0])).reshape(shape)
            for i, each in enumerate(zip(*found, strict=True) if is_several else [found])
        ]
        return tuple(results) if is_several else results[0]

    return call


def _dtype_of(x: Any) -> Any:
    return x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype


def _answer(name: str, ours: Function, always: bool = False) -> Function:
    answer = namespace.answering(getattr(np, name), f"np.{name}", ours, always)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not always and kwargs.get("device") is not None:  # NumPy itself takes only "cpu"
            return ours(*args, **kwargs)
        return answer(*args, **kwargs)

    return functools.update_wrapper(call, getattr(np, name), updated=())


BY_NAME: dict[str, Any] = {
    **{name: _answer(name, functools.partial(_blank, name), True) for name in ("empty", "ones", "zeros")},
    **{each.__name__: _answer(each.__name__, each, True) for each in (arange, fromiter, full)},
    **{each.__name__: _answer(each.__name__, each) for each in (array, asarray, full_like)},
    "asanyarray": _answer("asanyarray", asarray),
    "ascontiguousarray": _answer("ascontiguousarray", functools.partial(_laid_out, "C")),
    "asfortranarray": _answer("asfortranarray", functools.partial(_laid_out, "F")),
    "from_dlpack": _answer("from_dlpack", asarray),
    "c_": _Joiner(np.c_),
    "mgrid": _Grid(np.mgrid),
    "ogrid": _Grid(np.ogrid),
    "r_": _Joiner(np.r_),
    "vectorize": vectorize,
}
