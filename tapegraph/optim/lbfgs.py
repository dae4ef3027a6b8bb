"""`LBFGS`, on all the parameters as one real vector.

The history is two matrices: a row for each past step s, and one for the change y that it made in the
gradient. The usual two loops over it would launch four kernels for each step. Here each loop is two products
with those matrices, and a triangular solve on the host in the dot products s_i . y_j (Byrd, Nocedal and
Schnabel, 1994).
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tapegraph.backend import dtypes, recording
from tapegraph.engine.create import as_tensor, tensor
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays.creation import zeros, zeros_like
from tapegraph.ops.arrays.joining import concatenate
from tapegraph.optim.line_search import Trial, strong_wolfe
from tapegraph.optim.optimizer import Group, Optimizer, Params
from tapegraph.transforms.autocast import autocast
from tapegraph.utils.source import warn

State = dict[str, Any]

_LEAST_CURVATURE = 1e-10  # s . y, at or below which a step is left out of the history
_VECTORS = "steps", "changes", "last_step", "last_gradient"  # the state that lives with the parameters


class LBFGS(Optimizer):
    """Limited-memory BFGS, for a smooth loss that is the same at every call. It takes one group.

    Each `step` makes up to `max_iter` iterations, and stops once it has called the closure `max_eval` times.
    `line_search_fn` is None, for steps of length `lr`, or "strong_wolfe".
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        limits = {"max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        method = {"history_size": history_size, "line_search_fn": line_search_fn}
        super().__init__(params, {"lr": lr, **limits, **tolerances, **method})

    def add_param_group(self, group: Group) -> None:
        if self.param_groups:
            raise ValueError("LBFGS: expected one group, since it moves all the parameters as one vector")
        super().add_param_group(group)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if (search := group["line_search_fn"]) not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: expected line_search_fn to be None or 'strong_wolfe', got {search!r}")
        for name in "max_iter", "max_eval", "history_size":
            if not group[name] >= 1:
                raise ValueError(f"LBFGS: expected {name} of at least 1, got {group[name]}")

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Lower the loss, and return what it was. `closure` fills each `.grad`, and returns the loss.

        The gradients are cleared before each call of it. It may be captured or compiled, but `step` may not.
        """
        recording.refuse(
            "LBFGS.step", "It reads each loss on the host, so capture or compile only its closure"
        )
        self._check(group := self.param_groups[0])
        problem = _Problem(group["params"], closure)
        first = problem.evaluate()
        key = group["params"][0]
        state = self.state[key] = _moved(self.state.get(key) or _fresh(problem.gradient), problem.gradient)
        try:
            _iterate(problem, state, group)
        finally:
            state["func_evals"] += problem.evaluations
        return first

    def _copied_state(self, state: Mapping[str, Any], p: Tensor) -> State:
        size = sum(x.size * (1 + (x.dtype.kind == "c")) for x in self._parameters())
        if "products" not in state or state["steps"].shape[1:] != (size,):
            raise ValueError(f"expected the state of an LBFGS on {size} numbers")
        copy, used = dict(state), slice(len(state["rows"]))
        copy |= {name: state[name][used] for name in ("steps", "changes")}
        copy |= {
            name: as_tensor(copy[name]).to(p.device).copy() for name in _VECTORS if copy[name] is not None
        }
        return copy | {"rows": list(state["rows"]), "products": np.array(state["products"])}


class _Problem:
    """The parameters as one vector, with the `loss` and the `gradient` that the closure last gave."""

    def __init__(self, parameters: list[Tensor], closure: Callable[[], Any]) -> None:
        if not callable(closure):
            raise TypeError(
                f"LBFGS.step: expected a function that gives the loss, got {type(closure).__name__}"
            )
        self._parameters, self._closure, self.evaluations = parameters, closure, 0
        kinds = [dtypes.real_of(dtypes.accumulator(p.dtype)) for p in parameters]
        self._dtype = functools.reduce(dtypes.promote, kinds)

    def evaluate(self) -> Any:
        for p in self._parameters:
            p.grad = None
        result = self._closure()
        if result is None or all(p.grad is None for p in self._parameters):
            raise RuntimeError(
                "LBFGS.step: expected the closure to call g.backward(loss), and return the loss"
            )
        self.evaluations += 1
        self.gradient = self._flat(zeros_like(p) if p.grad is None else p.grad for p in self._parameters)
        self.loss = float(result.detach() if isinstance(result, Tensor) else result)
        return result

    def position(self) -> Tensor:
        return self._flat(self._parameters)

    def move_to(self, position: Tensor) -> None:
        start = 0
        for p in self._parameters:
            values, start = position[start : start + p.size], start + p.size
            if p.dtype.kind == "c":
                values, start = values + 1j * position[start : start + p.size], start + p.size
            p.assign(values.reshape(p.shape))

    def _flat(self, tensors: Iterable[Tensor]) -> Tensor:
        constants = [x.detach() for x in tensors]
        parts = [part for x in constants for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
        return concatenate([x.ravel().astype(self._dtype, copy=False) for x in parts])


def _iterate(problem: _Problem, state: State, group: Group) -> None:
    loss, gradient, tolerance = problem.loss, problem.gradient, group["tolerance_change"]
    for left in reversed(range(group["max_iter"])):
        if not math.isfinite(steepest := _largest(gradient)):
            warn(
                f"LBFGS.step: it stops at a gradient of {steepest}; line_search_fn='strong_wolfe' avoids many"
            )
            return
        if steepest <= group["tolerance_grad"]:
            return
        state["n_iter"] += 1
        _remember(state, gradient, group["history_size"])
        direction = -_times_inverse_hessian(state, gradient)
        start = Trial(0.0, loss, _dot(gradient, direction), gradient)
        if start.slope > -tolerance:
            return
        length, reach = float(group["lr"]), _largest(direction)
        if state["n_iter"] == 1:
            length *= min(1, 1 / float(abs(gradient).sum()))
        if group["line_search_fn"] is None:
            problem.move_to(problem.position() + length * direction)
        else:
            retries = group["max_eval"] - problem.evaluations
            length, loss, _, gradient = _search(problem, start, direction, length, retries, tolerance / reach)
        state["last_step"], state["last_gradient"] = length * direction, start.gradient
        if group["line_search_fn"] is None and left:
            problem.evaluate()
            loss, gradient = problem.loss, problem.gradient
        has_stalled = length * reach <= tolerance or abs(loss - start.loss) < tolerance
        if has_stalled or problem.evaluations >= group["max_eval"]:
            return


def _search(
    problem: _Problem, start: Trial, direction: Tensor, length: float, retries: int, resolution: float
) -> Trial:
    """Move to the best point along `direction`. If the closure raises, go back to the start."""
    origin = end = problem.position()

    def evaluate(length: float) -> Trial:
        problem.move_to(origin + length * direction)
        problem.evaluate()
        return Trial(length, problem.loss, _dot(problem.gradient, direction), problem.gradient)

    try:
        best = strong_wolfe(evaluate, start, length, retries, resolution)
        end = origin + best.length * direction
    finally:
        problem.move_to(end)
    return best


def _fresh(like: Tensor) -> State:
    """Return the state of an empty history.

    `rows` lists the matrices' rows from the oldest on, and `products` has s_i . y_j in that order.
    """
    matrices = {name: zeros((0, like.size), like.dtype, like.device) for name in ("steps", "changes")}
    history = {"rows": [], "products": np.zeros((0, 0)), "H_diag": 1.0, **matrices}
    return {"func_evals": 0, "n_iter": 0, "last_step": None, "last_gradient": None, **history}


def _moved(state: State, like: Tensor) -> State:
    """Follow parameters that have been moved or converted."""
    for name in _VECTORS:
        if state[name] is not None:
            state[name] = state[name].to(like.device).astype(like.dtype, copy=False)
    return state


def _remember(state: State, gradient: Tensor, capacity: int) -> None:
    """Add the last step to the history, over the oldest if that is full."""
    step, state["last_step"] = state["last_step"], None
    if step is None:
        return
    change = gradient - state["last_gradient"]
    if not (curvature := _dot(step, change)) > _LEAST_CURVATURE:
        return
    rows, products = state["rows"], state["products"]
    if len(rows) >= capacity:
        rows, products = rows[1:] + rows[:1], products[1:, 1:]
    else:
        rows = [*rows, len(rows)]
    for name, vector in ("steps", step), ("changes", change):
        if len(old := state[name]) < len(rows):
            state[name] = zeros((min(2 * len(rows), capacity), step.size), step.dtype, step.device)
            state[name][: len(old)].assign(old)
        state[name][rows[-1]].assign(vector)
    products = np.pad(products, (0, 1))
    products[:, -1] = _dots(state["steps"], rows, change)
    state.update(rows=rows, products=products, H_diag=curvature / _dot(change, change))


def _times_inverse_hessian(state: State, gradient: Tensor) -> Tensor:
    from scipy.linalg import solve_triangular

    steps, changes, rows, products = (state[name] for name in ("steps", "changes", "rows", "products"))
    if not rows:
        return gradient
    shares = solve_triangular(products, _dots(steps, rows, gradient), check_finite=False)
    rest: Tensor = state["H_diag"] * (gradient - _mixture(changes, rows, shares))
    gaps = np.diagonal(products) * shares - _dots(changes, rows, rest)
    return rest + _mixture(steps, rows, solve_triangular(products, gaps, trans="T", check_finite=False))


@autocast(None)
def _dots(matrix: Tensor, rows: list[int], vector: Tensor) -> Any:
    """Return the dot products of those rows with the vector, on the host."""
    return (matrix[: len(rows)] @ vector).numpy().astype(np.float64)[rows]


@autocast(None)
def _mixture(matrix: Tensor, rows: list[int], weights: Any) -> Tensor:
    """Return the sum of those rows, each times its weight."""
    return tensor(weights[np.argsort(rows)], matrix.dtype, matrix.device) @ matrix[: len(rows)]


@autocast(None)
def _dot(a: Tensor, b: Tensor) -> float:
    return float(a @ b)


def _largest(x: Tensor) -> float:
    return float(abs(x).max()) if x.size else 0.0
