"""NumPy's keywords that our ops lack, but that a tracked tensor can be given all the same.

Each function here takes one keyword's value, and makes the call again without that keyword. So several can be
used at once. It returns `NotImplemented` if it cannot do that for this function or this value.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tapegraph as tg
from tapegraph.backend import dtypes
from tapegraph.engine.create import device_among
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.padding import pad_odd
from tapegraph.ops.matrices.factors import from_lower_triangle
from tapegraph.ops.operands import beside, first_of, tensors
from tapegraph.ops.stats.statistics import aligned_weights, quantile_by, weighted_cov
from tapegraph.utils.trees import leaves_of, map_leaves

# By a reduction's names: its neutral value, and the binary function that it repeats.
_REDUCTIONS: dict[str, tuple[float, Any]] = {
    **dict.fromkeys(["sum", "nansum", "add.reduce"], (0, np.add)),
    **dict.fromkeys(["prod", "nanprod", "multiply.reduce"], (1, np.multiply)),
    **dict.fromkeys(["max", "amax", "maximum.reduce"], (-math.inf, np.maximum)),
    **dict.fromkeys(["min", "amin", "minimum.reduce"], (math.inf, np.minimum)),
    "nanmax": (-math.inf, np.fmax),
    "nanmin": (math.inf, np.fmin),
    "any": (0, None),
    "all": (1, None),
}


class Call(NamedTuple):
    """A call of a NumPy function, with its required arguments by position and all the others by name."""

    name: str  # as in "linalg.svd"
    function: Callable[..., Any]
    args: list[Any]
    options: dict[str, Any]

    def again(self, *first: Any, **more: Any) -> Any:
        """Make the call, with other values for its first arguments and with more options."""
        return self.function(*first, *self.args[len(first) :], **self.options | more)


def honour(call: Call, keyword: str) -> Any:
    """Return the result of a call that has this keyword, or `NotImplemented`."""
    if keyword not in _BY_KEYWORD:
        return NotImplemented
    rest = {name: value for name, value in call.options.items() if name != keyword}
    return _BY_KEYWORD[keyword](call._replace(options=rest), call.options[keyword])


def _hint(call: Call, value: Any) -> Any:
    """Drop a keyword that cannot change the values of a call that NumPy accepts."""
    return call.again()


def _device(call: Call, device: Any) -> Any:
    return call.again() if device == device_among(leaves_of(call.args)) else NotImplemented


def _dtype(call: Call, dtype: Any) -> Any:
    if (dtype := dtypes.resolve(dtype)) not in dtypes.INEXACT:
        return NotImplemented

    def converted(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        dtypes.require_same_field(x.dtype, dtype)
        return x.astype(dtype, copy=False)

    if call.name == "linspace":  # it converts only its result
        return map_leaves(converted, call.again())
    return map_leaves(converted, call.again(*map_leaves(converted, call.args)))


def _order(call: Call, order: Any) -> Any:
    order = "C" if order is None else str(order).upper()
    if call.name not in ("ravel", "reshape"):  # then it is only the result's layout in memory
        return call.again() if order in ("C", "F", "A", "K") and call.name != "sort" else NotImplemented
    x = call.args[0]
    if order == "F":
        return np.transpose(np.reshape(x.T, call.again().shape[::-1]))
    return call.again() if order == "C" or x.is_contiguous() else NotImplemented


def _copy(call: Call, copy: Any) -> Any:
    if call.name != "reshape":
        return call.again() if call.name == "meshgrid" else NotImplemented
    y = call.again()
    if not copy and y.size and not np.may_share_memory(y, call.args[0]):
        raise ValueError("reshape: these strides need a copy; leave out copy=False")
    return y.copy() if copy else y


def _where(call: Call, mask: Any) -> Any:
    if call.name not in (*_REDUCTIONS, "mean", "var", "std", "nanmean", "nanvar", "nanstd"):
        return NotImplemented
    x = call.args[0]
    mask = tg.broadcast_to(beside(x, mask) != 0, x.shape)
    if call.name in _REDUCTIONS:
        return call.again(tg.where(mask, x, _REDUCTIONS[call.name][0]))
    y = getattr(np, f"nan{call.name.removeprefix('nan')}")(tg.where(mask, x, math.nan), **call.options)
    if call.name.startswith("nan"):
        return y
    return tg.where((mask & tg.isnan(x)).any(call.options.get("axis")).reshape(y.shape), math.nan, y)


def _initial(call: Call, initial: Any) -> Any:
    neutral, combine = _REDUCTIONS.get(call.name, (0, None))
    if combine is None:
        return NotImplemented
    if initial is None:
        return call.again()
    if (x := call.args[0]).size:
        return combine(call.again(), initial)
    total: Any = np.add.reduce if call.name.endswith(".reduce") else np.sum  # they differ in the usual axis
    return combine(total(x, **call.options) + neutral, initial)


def _method(call: Call, method: str) -> Any:
    if call.options.get("weights") is not None or call.options.get("out") is not None:
        return NotImplemented
    x, q = call.args
    shares = np.asarray(q) / (100 if call.name == "percentile" else 1)
    return quantile_by(method, x, shares, call.options.get("axis"), bool(call.options.get("keepdims")))


def _returned(call: Call, is_wanted: Any) -> Any:
    if not is_wanted:
        return call.again()
    y, axis, weights = call.again(), call.options.get("axis"), call.options.get("weights")
    x = first_of(call.args[0], weights)
    shares = tg.ones_like(x) if weights is None else aligned_weights(x, axis, weights)
    return y, shares.sum(axis).reshape(y.shape).astype(y.dtype)


def _retstep(call: Call, is_wanted: Any) -> Any:
    if not is_wanted:
        return call.again()
    start, stop = tensors(*call.args)
    steps = call.options.get("num", 50) - bool(call.options.get("endpoint", True))
    return call.again(), (stop - start) / steps if steps > 0 else math.nan


def _axis(call: Call, axis: int) -> Any:
    if call.name != "linspace":
        return NotImplemented
    y = call.again()
    return (tg.moveaxis(y[0], 0, axis), y[1]) if isinstance(y, tuple) else tg.moveaxis(y, 0, axis)


def _axis_of_cross(place: int) -> Callable[[Call, int], Any]:
    """For the axis of the first operand, the second, or the result. NumPy's `axis` overrules all three."""

    def moved(call: Call, axis: int) -> Any:
        if call.options.get("axis") is not None:
            return call.again()
        if place == 2:
            return tg.moveaxis(call.again(), -1, axis)
        return call.again(*call.args[:place], np.moveaxis(call.args[place], axis, -1))

    return moved


def _period(call: Call, period: float) -> Any:
    if not period:
        raise ValueError("interp: expected a period other than 0")
    x, knots, values = (each if isinstance(each, Tensor) else np.asarray(each) for each in call.args)
    knots = knots % (period := abs(period))
    order = np.asarray(np.argsort(knots))
    around = np.concatenate([order[-1:], order, order[:1]])
    turns = np.concatenate([[-1], np.zeros_like(order), [1]])
    return np.interp(x % period, knots[around] + (turns * period).tolist(), values[around])


def _reflect_type(call: Call, kind: str) -> Any:
    if kind == "odd" and call.options.keys() == {"mode"}:
        return pad_odd(call.args[0], call.args[1], call.options["mode"])
    return call.again() if kind == "even" else NotImplemented


def _weights_of_cov(keyword: str, call: Call, weights: Any) -> Any:
    options = call.options | {keyword: weights}
    dtype = options.pop("dtype", None)
    y = weighted_cov(*call.args, **options)
    return y if dtype is None else y.astype(dtype)


def _mode(call: Call, mode: Any) -> Any:
    if call.name != "linalg.qr":
        return NotImplemented
    rows, columns = call.args[0].shape[-2:]
    if mode == "complete" and rows <= columns:  # then there is nothing to complete
        return call.again()
    return call.again().R if mode == "r" else NotImplemented


def _keepdims(call: Call, keepdims: bool) -> Any:
    if call.name != "vecdot":
        return NotImplemented
    return tg.expand_dims(call.again(), call.options.get("axis", -1) if keepdims else ())


def _rtol(call: Call, rtol: float | None) -> Any:
    a = call.args[0]
    return call.again(rcond=max(a.shape[-2:]) * dtypes.epsilon(a.dtype) if rtol is None else rtol)


def _hermitian(call: Call, is_hermitian: bool) -> Any:
    return call.again(from_lower_triangle(call.args[0])) if is_hermitian else call.again()


_BY_KEYWORD: dict[str, Callable[[Call, Any], Any]] = {
    "aweights": functools.partial(_weights_of_cov, "aweights"),
    "axis": _axis,
    "axisa": _axis_of_cross(0),
    "axisb": _axis_of_cross(1),
    "axisc": _axis_of_cross(2),
    "casting": _hint,
    "copy": _copy,
    "correction": lambda call, ddof: call.again(ddof=ddof),
    "device": _device,
    "dtype": _dtype,
    "fweights": functools.partial(_weights_of_cov, "fweights"),
    "hermitian": _hermitian,
    "initial": _initial,
    "keepdims": _keepdims,
    "method": _method,
    "mode": _mode,
    "order": _order,
    "overwrite_input": _hint,
    "period": _period,
    "reflect_type": _reflect_type,
    "retstep": _retstep,
    "returned": _returned,
    "rtol": _rtol,
    "subok": _hint,
    "where": _where,
}
