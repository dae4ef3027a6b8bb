"""What `__array_ufunc__` and `__array_function__` do.

A call goes to an op if we have one that honours all its arguments. If not, NumPy gets the values, unless
one of them is tracked. Then `keywords.py` may know how to do without the keyword that the op lacks, or
`tracked_only.py` may have the function.
"""

import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.backend import devices
from tapegraph.engine.create import tensor
from tapegraph.engine.state import is_tracked, local, noted_refusal, whole_of
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy import keywords, table, tracked_only, writing
from tapegraph.numpy.namespace import GIVE_IT_A_GRADIENT, on_values
from tapegraph.ops.arrays.indexing import zero_d_arrays
from tapegraph.ops.arrays.joining import stack_nested
from tapegraph.utils.trees import leaves_of

signature_of = functools.lru_cache(maxsize=512)(inspect.signature)

_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default
_USUAL = {"out": None, "dtype": None, "where": True, "casting": "same_kind", "order": "K", "subok": True}
_LISTS = {list, tuple}
_TO_CONVERT = {*_LISTS, type(_NOT_GIVEN)}
_RENAMED = {"a_min": "min", "a_max": "max", "newshape": "shape"}
_FOR_OUT = (
    "Only a tensor can take it: run the code under tg.differentiable(f), make the array with "
    "np.zeros_like(x) or like=x, or assign the result, as in total = total + x"
)
_FOR_A_WRITE = (
    "Only a tensor can take the values: run the code under tg.differentiable(f), or make the array with "
    "np.zeros_like(x) or like=x. For np.full_like, give it a tensor; for np.add.at, there is np.bincount"
)


class _NotHonoured(Exception):
    """Raised for a keyword that our op lacks. Its argument is that keyword."""


def call_ufunc(ufunc: np.ufunc, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ours = table.for_ufunc(ufunc, method)
    if ours is None and method == "__call__" and not kwargs and (theirs := _in_scipy(ufunc, args)):
        return theirs(*args)
    if ours is not None and not kwargs:
        return ours(*args) if _LISTS.isdisjoint(map(type, args)) else ours(*map(stack_nested, args))
    name = table.name_of(ufunc) + ("" if method == "__call__" else f".{method}")
    for each in "array", "indices":  # given by name, NumPy passes these on by position as well
        kwargs.pop(each, None)
    if method == "at" and isinstance(args[0], Tensor):
        return writing.apply_at(ufunc, *args)
    if any(isinstance(each, Tensor) for each in kwargs.get("out", ())):
        return writing.ufunc_into(ufunc, method, name, args, kwargs)
    keyword = None
    try:
        if ours is not None:
            options = _honoured(ours, kwargs, _USUAL)
    except _NotHonoured as error:
        keyword = error.args[0]
    if keyword and _any_tracked(args, kwargs):
        return _with_keyword(name, getattr(ufunc, method), list(map(stack_nested, args)), kwargs, keyword)
    if ours is None or keyword:
        return _on_values(getattr(ufunc, method), name, args, kwargs)
    return ours(*map(stack_nested, args), **options)


def _in_scipy(ufunc: np.ufunc, args: tuple[Any, ...]) -> Any:
    """Return our function for a ufunc of `scipy.special`, if SciPy's own would not do."""
    if "scipy.special" in sys.modules and (_any_tracked(args, {}) or local.state.tracer is not None):
        return importlib.import_module("tapegraph.scipy.special").UFUNCS.get(ufunc)
    return None


def call_function(like: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Do `__array_function__`. The result is a view or a copy, and is laid out, as NumPy's would be."""
    ours = _taking_as_given(function, len(args), *kwargs)
    if ours and _TO_CONVERT.isdisjoint(map(type, (*args, *kwargs.values()) if kwargs else args)):
        result = ours(*args, **kwargs)
    else:
        result = _call_function(like, function, args, kwargs)
    if type(result) is not Tensor:
        return result
    if not devices.is_packed(result._array) and not result.is_contiguous():
        # From row-major arrays NumPy makes a row-major one, whose `ravel()` is a view.
        given = [x for x in leaves_of((args, kwargs)) if isinstance(x, Tensor)]
        if all(x.is_contiguous() and x._root is not result._root for x in given):
            return result.copy()
    elif function in table.NEVER_SCALAR and not result.ndim:
        zero_d_arrays[result._key] = result
    return result


@functools.lru_cache(maxsize=1024)
def _taking_as_given(function: Any, count: int, *names: str) -> Callable[..., Any] | None:
    """Return our op if it takes that many arguments, and those keywords, just as NumPy's function does."""
    ours = table.functions().get(function)
    if ours is None or function in table.CONSTRUCTORS or function in writing.FUNCTIONS:
        return None
    (theirs, required, _), known = _parameters(function, ours), signature_of(ours).parameters
    own = [p.name for p in known.values() if p.kind < p.VAR_POSITIONAL]
    optional = [*theirs[required:count], *names]
    is_alike = required <= count <= len(theirs) and own[required:count] == theirs[required:count]
    is_known = all(name in known and name != "out" and name not in _RENAMED for name in optional)
    return ours if is_alike and is_known and count <= _place_of_out(function) else None


def _call_function(like: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in table.CONSTRUCTORS:  # reached only by `like=`
        return _made_like(like, function, args, kwargs)
    if function in writing.FUNCTIONS and isinstance((*args, *kwargs.values())[0], Tensor):
        return writing.FUNCTIONS[function](*args, **kwargs)
    if len(args) > (place := _place_of_out(function)) and isinstance(args[place], Tensor):
        names = list(signature_of(function).parameters)[place:] if len(args) > place + 1 else ["out"]
        args, kwargs = args[:place], kwargs | dict(zip(names, args[place:], strict=False))
    if isinstance(kwargs.get("out"), Tensor):
        return writing.function_into(function, table.name_of(function), args, kwargs)
    plain = getattr(function, "_implementation", function)
    if (ours := table.functions().get(function)) is None:
        return _on_values(plain, table.name_of(function), args, kwargs)
    leading, given = _by_name(function, ours, args, kwargs)
    try:
        options, keyword = _honoured(ours, given, _parameters(function, ours)[2]) if given else given, None
    except _NotHonoured as error:
        if not _any_tracked(args, kwargs):
            return _on_values(plain, table.name_of(function), args, kwargs)
        keyword = error.args[0]
    if function in table.JOINING and isinstance(leading[0], list | tuple):
        leading[0] = list(map(stack_nested, leading[0]))
    elif function not in table.NESTED and not _LISTS.isdisjoint(map(type, leading)):
        leading = list(map(stack_nested, leading))
    if keyword:
        return _with_keyword(table.name_of(function), function, leading, given, keyword)
    return ours(*leading, **options)


@functools.cache
def _place_of_out(function: Any) -> int:
    """Return the position at which it takes `out`, or one that no call reaches."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # before NumPy 2.4, those written in C have none
        return 2 if function in (np.dot, np.concatenate) else sys.maxsize
    names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
    return names.index("out") if "out" in names else sys.maxsize


def _made_like(like: Tensor, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`np.full` and the conversions pass on the gradient of their values."""
    values = stack_nested(args[function is np.full]) if len(args) > (function is np.full) else None
    if (
        isinstance(values, Tensor)
        and kwargs.get("order") in (None, "C", "K")
        and kwargs.keys() <= {"dtype", "order", "device"}
    ):
        dtype = values.dtype if kwargs.get("dtype") is None else kwargs["dtype"]
        if function is np.full and len(args) == 2:
            return np.full_like(like, values, dtype, shape=args[0])
        if function in table.CONVERSIONS and len(args) <= 2:
            return values.to(like.device).astype(args[1] if args[1:] else dtype, copy=function is np.array)
    return tensor(_on_values(function, table.name_of(function), args, kwargs), device=like.device)


def _by_name(
    function: Any, ours: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """What NumPy requires goes by position, since our names may differ, and all else by name."""
    names, required, _ = _parameters(function, ours)
    if len(args) == required and not kwargs:
        return list(args), kwargs
    given = dict(zip(names, args, strict=False)) | kwargs
    leading = [given.pop(name) for name in names[:required]] + list(args[len(names) :])
    return leading, given


@functools.cache
def _parameters(function: Any, ours: Callable[..., Any]) -> tuple[list[str], int, dict[str, Any]]:
    """The names that can go by position, how many of them are required, and the defaults."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # before NumPy 2.4, those written in C have none
        parameters = signature_of(ours).parameters.values()
    positional = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
    required = sum(p.default is p.empty for p in positional)
    return [p.name for p in positional], required, _USUAL | {p.name: p.default for p in parameters}


def _honoured(ours: Callable[..., Any], given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The options to pass on. One that we lack may only have its default."""
    known, options = signature_of(ours).parameters, {}
    for name, value in given.items():
        usual = defaults.get(name, _NOT_GIVEN)
        if value is _NOT_GIVEN:
            continue
        if (own := _RENAMED.get(name, name)) in known or ("options" in known and name != "out"):
            options[own] = value
        elif value is not usual and not (type(value) is type(usual) and value == usual):
            raise _NotHonoured(name)
    return options


def _any_tracked(args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether an argument is tracked, or batched, since NumPy can have the values of neither."""
    return any(
        isinstance(x, Tensor) and (is_tracked(x) or whole_of(x) is not x) for x in leaves_of((args, kwargs))
    )


def _with_keyword(name: str, function: Any, args: list[Any], options: dict[str, Any], keyword: str) -> Any:
    """Answer a call on a tracked tensor that has a keyword which the op lacks."""
    options = {each: value for each, value in options.items() if value is not _NOT_GIVEN}
    result = keywords.honour(keywords.Call(name.removeprefix("np."), function, args, options), keyword)
    if result is NotImplemented:
        cure = _FOR_OUT if keyword == "out" else "Leave it out, or pass x.detach() for the values alone"
        if (rebinding := local.state.rebinding) is not None:
            cure = rebinding.advice(rebinding.FOR_A_WRITE if keyword == "out" else cure)
        raise noted_refusal(TypeError(f"{name}: `{keyword}` is not honoured for a tracked tensor. {cure}"))
    return result


def _on_values(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in tracked_only.BY_NAME and (_any_tracked(args, kwargs) or local.state.tracer is not None):
        return tracked_only.BY_NAME[name](*args, **kwargs)
    cure, rebinding = GIVE_IT_A_GRADIENT, local.state.rebinding
    if name.endswith(".at") or function.__name__ in map(operator.attrgetter("__name__"), writing.FUNCTIONS):
        cure = _FOR_A_WRITE if rebinding is None else rebinding.FOR_A_WRITE
    return on_values(function, name, args, kwargs, cure)
