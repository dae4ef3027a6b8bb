"""Integrals of functions."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.integrate
import scipy.special

from tapegraph.backend import dtypes
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import as_array, as_arrays, in_place_of, tensors_in
from tapegraph.ops.arrays.creation import zeros_like
from tapegraph.ops.arrays.joining import stack
from tapegraph.ops.operands import narrow
from tapegraph.scipy.integrate.probing import DIRECTIONS, Probe, Sampler, values_of

_MAX_HALVINGS = 10  # the last has about 4,000 points
_REACH = 4  # in the variable of the tanh-sinh rule; its last points are within 1e-37 of the ends
_TOLERANCE = 1e-6  # on the change in a halving. For a smooth function the error is then about its square.


@in_place_of("scipy.integrate", always=True)
def fixed_quad(func: Callable[..., Any], a: Any, b: Any, args: Any = (), n: int = 5) -> tuple[Any, None]:
    """The integral by the Gauss-Legendre rule with `n` points, at all of which `func` is called at once."""
    if any(not isinstance(end, Tensor) and np.isinf(end) for end in (a, b)):
        raise ValueError("expected finite limits")
    points, weights = scipy.special.roots_legendre(n)
    if tensors_in((a, b, args)):
        points, a, b, *_ = as_arrays(points, a, b, *tensors_in(args)[:1])
    values = func(a + (b - a) * (points + 1) / 2, *args)
    if tensors_in((values, a)):
        values, weights, a, b = as_arrays(values, weights, a, b)
    return (b - a) / 2 * (weights * values).sum(-1), None


@in_place_of("scipy.integrate", always=True)
def quad(
    func: Any,
    a: Any,
    b: Any,
    args: Any = (),
    full_output: int = 0,
    epsabs: float = 1.49e-8,
    epsrel: float = 1.49e-8,
    limit: int = 50,
    points: Any = None,
    weight: str | None = None,
    wvar: Any = None,
    wopts: Any = None,
    maxp1: int = 50,
    limlst: int = 50,
    complex_func: bool = False,
) -> Any:
    """SciPy's integral and error. The gradient is a tanh-sinh rule's, between the limits and `points`."""
    args = args if isinstance(args, tuple) else (args,)
    sampler = Sampler((a, b, args, points, wvar))
    # A compiled function holds no tensors, and SciPy must be given it as it is.
    is_compiled = isinstance(func, scipy.LowLevelCallable) or hasattr(func, "argtypes")
    sampled = (func, args) if is_compiled else (lambda x: sampler(lambda: func(x, *args)), ())
    options = full_output, epsabs, epsrel, limit, points, weight, wvar, wopts, maxp1, limlst, complex_func
    low, high = values_of((a, b))
    found = scipy.integrate.quad(sampled[0], low, high, sampled[1], *values_of(options))
    if not sampler.is_tracked:
        return found
    if weight is not None or is_compiled:
        raise TypeError("only a Python function without a weight is differentiated; multiply by the weight")
    inside = [x for x in (() if points is None else points) if min(low, high) < x < max(low, high)]
    inside = [0.0] if math.isinf(low) and math.isinf(high) else sorted(inside, reverse=bool(low > high))
    ends = [narrow(as_array(x, sampler.device), dtypes.float64) for x in (a, *inside, b)]
    dtype = dtypes.complex128 if complex_func else dtypes.float64
    total = _tanh_sinh(lambda x: narrow(as_array(func(x, *args), sampler.device), dtype), ends, *found[:2])
    return (total - total.detach() + found[0], *found[1:])


def _tanh_sinh(
    f: Callable[[Tensor], Tensor], ends: list[Tensor], expected: complex, error: complex
) -> Tensor:
    """Halve the rule's step until its derivative has settled, and its value is SciPy's.

    A jump or a kink that is not among the `ends` keeps that from happening. So does a jump that moves with a
    tracked tensor, whose share of the derivative no sample would show.
    """
    probe, terms = Probe(), []
    sums = sizes = np.zeros(1 + DIRECTIONS)  # of the terms' values and derivatives
    for halvings in range(_MAX_HALVINGS):
        before, count = sums, _REACH * 2**halvings
        new = np.arange(1 - count, count, 2) if halvings else np.arange(-count, count + 1)
        for (a, b), t in itertools.product(itertools.pairwise(ends), (new / 2**halvings).tolist()):
            y = probe.record(functools.partial(_term, f, a, b, t))
            sample = np.append(y.item(), probe.for_others(1 + 0.7j if y.dtype.kind == "c" else 1))
            if abs(t) <= 1 or np.isfinite(sample).all():  # far out, a formula may overflow
                terms.append(y)
                sums, sizes = sums + sample, sizes + abs(sample)
        is_scipys = abs(sums[0] - expected * 2**halvings) <= _TOLERANCE * sizes[0] + abs(error) * 2**halvings
        if halvings > 1 and is_scipys and (abs(sums - 2 * before) <= _TOLERANCE * sizes).all():
            return stack(terms).sum() / 2**halvings  # type: ignore[no-any-return]
    raise RuntimeError(
        "the derivative of the integral does not converge. Pass the places of jumps, kinks and narrow peaks "
        "as points= (they may be tracked), or split the range there"
    )


def _term(f: Callable[[Tensor], Tensor], a: Tensor, b: Tensor, t: float) -> Tensor:
    """Return the integrand for the variable `t`, which runs over all numbers as x runs from `a` to `b`."""
    ratio = math.exp(math.pi * math.sinh(t))  # of the distances to the two ends
    slope = math.pi * math.cosh(t) * ratio
    start, end = a.item(), b.item()
    weight: Tensor | float
    if math.isinf(end):
        x, weight = a + math.copysign(ratio, end), math.copysign(slope, end)
    elif math.isinf(start):
        x, weight = b + math.copysign(ratio, start), math.copysign(slope, -start)
    else:
        x = a + (b - a) * (ratio / (1 + ratio)) if t < 0 else b - (b - a) / (1 + ratio)
        weight = (b - a) * (slope / (1 + ratio) ** 2)
    if start != end and x.item() in (start, end):  # by rounding; the function may be infinite there
        return zeros_like(a)
    return f(x).reshape(()) * weight
