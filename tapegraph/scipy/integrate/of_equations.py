"""Initial value problems.

SciPy solves the problem on untracked values, so the results are its own. If something is tracked, that
solution is then followed in recorded Dormand-Prince steps, which give the gradients. The steps are SciPy's,
cut further where the derivatives need it.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.integrate
from scipy.integrate import RK45

from tapegraph.backend import dtypes
from tapegraph.engine.create import tensor
from tapegraph.engine.state import is_tracked, local
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import adopted, as_array, in_place_of
from tapegraph.ops.arrays.joining import concatenate, stack
from tapegraph.ops.arrays.layout import broadcast_to
from tapegraph.ops.operands import narrow
from tapegraph.scipy.integrate.probing import DIRECTIONS, Host, Probe, Sampler, values_of

Slope = Callable[[Any, Tensor], Tensor]

_ODEINT_TOLERANCE = 1.49012e-8
_PROBE_RTOL = 1e-6, 1e-3  # the range of the tolerance for the derivatives
_MAX_FORCING_RTOL = 1e-5  # with a looser one, a step can pass over a whole piece of a control
_PILOT_SAMPLES = 16
_TRIAL_STEPS = 300  # after these, the pace tells whether a problem is stiff
_MAX_EXTRA_STEPS = 20_000


@in_place_of("scipy.integrate", always=True)
def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: Any = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    **options: Any,
) -> Any:
    """SciPy's solution. `t`, `y` and `sol` are differentiated, if there are no events and it is not stiff."""
    sampler = Sampler((t_span, y0, t_eval, args))
    if callable(jacobian := options.get("jac")):
        options["jac"] = _sampled(sampler, jacobian)

    def solve(dense_output: bool) -> Any:
        given = values_of((t_span, y0, method, t_eval, dense_output))
        return scipy.integrate.solve_ivp(
            _sampled(sampler, fun), *given, events, vectorized, args, **values_of(options)
        )

    # Only the solve shows whether `fun` closes over a tracked tensor, and then the whole solution is needed.
    found = solve(dense_output or (bool(local.state.graphs) and events is None))
    if not sampler.is_tracked:
        found.t, found.y = adopted((found.t, found.y), (), sampler.device)
        found.sol = found.sol if dense_output else None
        return found
    if events is not None:
        raise TypeError(
            "events are not differentiated. Find their times with detached values, and solve up to those"
        )
    if not found.success:
        raise RuntimeError(f"the solver failed, so there is no gradient: {found.message}")

    def slope(t: Any, y: Tensor) -> Any:
        return fun(t, y[:, None] if vectorized else y, *(() if args is None else args))

    start, end = t_span
    solution = Solution(slope, start, y0, found.sol, options.get("rtol", 1e-3), sampler.device)
    if t_eval is None:
        start, end = (_times(t, sampler.device).reshape(1) for t in (start, end))
        t_eval = concatenate([start, _times(found.t[1:-1], sampler.device), end])
    found.t = _times(t_eval, sampler.device).copy()
    found.y, found.sol = solution.at(found.t, found.y), solution if dense_output else None
    return found


@in_place_of("scipy.integrate", always=True)
def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    args: Any = (),
    Dfun: Any = None,
    col_deriv: int = 0,
    full_output: int = 0,
    ml: int | None = None,
    mu: int | None = None,
    rtol: Any = None,
    atol: Any = None,
    tcrit: Any = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    hmin: float = 0.0,
    ixpr: int = 0,
    mxstep: int = 0,
    mxhnil: int = 0,
    mxordn: int = 12,
    mxords: int = 5,
    printmessg: int = 0,
    tfirst: bool = False,
) -> Any:
    """SciPy's solution, with a row for each time. It is differentiated if the problem is not stiff."""
    sampler = Sampler((y0, t, args))
    start, times, rtol, atol, hmax = values_of((y0, t, rtol, atol, hmax))
    options = col_deriv, full_output, ml, mu, rtol, atol, tcrit, h0, hmax, hmin, ixpr, mxstep, mxhnil
    found = scipy.integrate.odeint(
        *(_sampled(sampler, func), start, times, args, Dfun and _sampled(sampler, Dfun)),
        *values_of((*options, mxordn, mxords, printmessg, tfirst)),
    )
    values = found[0] if full_output else found
    if not sampler.is_tracked:
        return adopted(found, (), sampler.device)

    def slope(t: Any, y: Any) -> Any:
        return func(t, y, *args) if tfirst else func(y, t, *args)

    # odeint keeps nothing between the times asked for, but solve_ivp has the same method.
    rtol, atol = (_ODEINT_TOLERANCE if each is None else each for each in (rtol, atol))
    again = scipy.integrate.solve_ivp(
        *(_sampled(sampler, slope), (times[0], times[-1]), np.ravel(start), "LSODA"),
        **{"dense_output": True, "rtol": rtol, "atol": atol, "max_step": abs(hmax) or np.inf},
    )
    margin = max(1e-3, 100 * np.max(rtol)) * np.abs(values).max() + 100 * np.max(atol)
    if not (again.success and np.abs(again.sol(times).T - values).max() <= margin):
        raise RuntimeError(
            "the solution is too uncertain to have a gradient: the solver failed, or other steps give other "
            "values. Lower rtol, atol or hmax, raise mxstep, or take a shorter time"
        )
    t = _times(t, sampler.device)
    y = Solution(slope, t[0], y0, again.sol, rtol, sampler.device).at(t, values.T).T.copy()
    return (y, found[1]) if full_output else y


def _sampled(sampler: Sampler, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what SciPy is to call. The arguments after the time and the state stay as they are."""
    return lambda a, b, *args: sampler(lambda a, b: function(a, b, *args), a, b)


def _times(t: Any, device: str) -> Tensor:
    return narrow(as_array(t, device), dtypes.float64)


def _with_values(y: Tensor, values: Host) -> Tensor:
    """Return `values`, with the derivatives of `y`."""
    return y - y.detach() + tensor(values, y.dtype, y.device)


class Solution:
    """SciPy's dense output, with derivatives. Call it with a time, or with a vector of them."""

    def __init__(self, function: Slope, start: Any, y0: Any, path: Any, rtol: Any, device: str) -> None:
        self._path, self._device = path, device
        self.t_min, self.t_max = path.t_min, path.t_max
        self._sign = 1 if path.ts[-1] >= path.ts[0] else -1
        y = as_array(y0, device).reshape(-1)
        y = narrow(y, dtypes.complex128 if y.dtype.kind == "c" else dtypes.float64)

        def f(t: Any, y: Tensor) -> Tensor:
            # The copies protect us from a function that writes into its argument, or reuses its result.
            return broadcast_to(as_array(function(t, y.copy()), device).reshape(-1), y.shape).astype(y.dtype)

        grid = np.union1d(path.ts, _steps_for_derivatives(f, path, rtol, device))[:: self._sign]
        self.ts = np.array(path.ts)
        self._grid = grid = grid if len(grid) > 1 else path.ts[[0, -1]]
        start = _times(start, device)
        times = [start if is_tracked(start) else grid[0], *grid[1:]]
        weights = [tensor(row, y.dtype, device) for row in (*(RK45.A[i, :i] for i in range(1, 6)), RK45.B)]
        states, stages = [y], [[f(times[0], y)]]
        for (t, later), values in zip(itertools.pairwise(times), path(grid[1:]).T, strict=True):
            y, slopes, h = states[-1], stages[-1][-1:], later - t
            for row, share in zip(weights, RK45.C[1:], strict=False):
                slopes.append(f(t + share * h, y + h * (row @ stack(slopes))))
            # Each step ends on SciPy's solution, so that the two cannot drift apart.
            states.append(_with_values(y + h * (weights[-1] @ stack(slopes)), values))
            stages.append([*slopes, f(later, states[-1])])
        self._times = concatenate([start.reshape(1), _times(grid[1:], device)])
        self._states = stack(states)
        self._polynomials = tensor(RK45.P.T, y.dtype, device) @ stack(list(map(stack, stages[1:])))

    def at(self, t: Tensor, values: Host) -> Tensor:
        """Return `values`, which has a column for each time, with the derivatives of the solution there."""
        if self.t_min == self.t_max and (is_tracked(t) or is_tracked(self._times)):
            raise ValueError("expected tracked times to span more than an instant")
        step = np.searchsorted(self._sign * self._grid[1:-1], self._sign * t.numpy())
        elapsed = (t - self._times[step])[:, None]
        share = elapsed / (
            (self._times[step + 1] - self._times[step])[:, None] if self.t_min < self.t_max else 1
        )
        terms = self._polynomials[step]
        slope = terms[:, 0] + share * (terms[:, 1] + share * (terms[:, 2] + share * terms[:, 3]))
        y = (self._states[step] + elapsed * slope).T
        return _with_values(y, np.reshape(values, y.shape))

    def __call__(self, t: Any) -> Tensor:
        times = _times(t, self._device)
        y = self.at(times.reshape(-1), self._path(times.numpy()))
        return y if times.ndim else y[:, 0]


def _steps_for_derivatives(f: Slope, path: Any, rtol: Any, device: str) -> list[float]:
    """Return times that resolve how the solution responds to a change of its state, or of anything else.

    SciPy's steps need not: a solution at rest gets huge ones, and a smooth start of the heat equation gets
    unstable ones. These are the steps for random probes along the solution. The first few add up the
    function's derivatives for the tracked tensors that it uses. The rest follow its Jacobian for the state.
    """
    probe, start, end = Probe(), path.ts[0], path.ts[-1]
    random = np.random.default_rng(0)
    weights = random.standard_normal(len(path(start))).astype(path(start).dtype)

    def rates(t: float, probes: Host) -> Host:
        y = tensor(path(t), device=device)
        probe.record(functools.partial(f, t, y), y)
        found = np.append(probe.for_others(weights), probe.for_state(probes[DIRECTIONS:]))
        return np.where(np.isfinite(found), found, 0)

    first = np.append(np.zeros(DIRECTIONS), weights)
    pilot = [rates(start + (end - start) * x, first)[:DIRECTIONS] for x in random.random(_PILOT_SAMPLES)]
    tolerances = np.full(len(first), np.clip(np.min(rtol), *_PROBE_RTOL))
    tolerances[:DIRECTIONS] = min(tolerances[0], _MAX_FORCING_RTOL)
    scales = np.full(len(first), 1e-3)
    scales[:DIRECTIONS] = np.abs(pilot).mean() * abs(end - start) or 1
    solver, times = RK45(rates, start, first, end, rtol=tolerances, atol=tolerances * scales), [start]
    while solver.status == "running":
        solver.step()
        times.append(solver.t)
        allowed = (_MAX_EXTRA_STEPS + 10 * len(path.ts)) * abs(solver.t - start)
        if solver.status == "failed" or (
            len(times) > _TRIAL_STEPS and len(times) * abs(end - start) > allowed
        ):
            raise RuntimeError(
                "the problem is stiff, and its gradient would need too many explicit steps. Write implicit "
                "steps with np.linalg.solve or spsolve, or set max_step (hmax in odeint) to allow that many"
            )
    return times
