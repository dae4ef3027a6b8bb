"""Forward mode and `vmap`, beside `torch.func`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import tapegraph as tg
from benchmarks import models
from benchmarks.harness import OURS, Run, Unavailable, Workload

_STEPS, _STEP = 1000, 0.01
_RATES, _START = np.array([1.1, 0.4, 0.4, 0.1]), np.array([10.0, 5.0])
_BATCH = 64
_NUDGE = 1e-8


def _trajectory(xp: Any, rates: Any, y: Any) -> Any:
    """Integrate predators and prey by RK4. A fit's residuals have the same Jacobian as this result."""
    a, b, c, d = rates

    def slope(y: Any) -> Any:
        prey, predators = y[0], y[1]
        return xp.stack([a * prey - b * prey * predators, d * prey * predators - c * predators])

    states = []
    for _ in range(_STEPS):
        k1 = slope(y)
        k2 = slope(y + _STEP / 2 * k1)
        k3 = slope(y + _STEP / 2 * k2)
        k4 = slope(y + _STEP * k3)
        y = y + _STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        states.append(y)
    return xp.stack(states)


def _ode(device: str, wrap: Any = lambda f: f) -> Run:
    rates, start = (tg.tensor(x, device=device) for x in (_RATES, _START))
    jacobian = wrap(tg.jacobian(lambda rates: _trajectory(tg, rates, start)))
    return lambda: [jacobian(rates)]


def _differences(device: str) -> Run:
    """Forward differences in NumPy, as `scipy.optimize.least_squares` takes them."""
    if device != "cpu":
        raise Unavailable("it needs no GPU")

    def run() -> list[tg.Tensor]:
        here, *moved = (_trajectory(np, _RATES + step, _START) for step in _NUDGE * np.eye(5, 4, -1))
        return [tg.asarray(np.stack([(each - here) / _NUDGE for each in moved], -1))]

    return run


def _torch_ode(device: str) -> Run:
    import torch

    rates, start = (torch.tensor(x, device=device) for x in (_RATES, _START))
    jacobian = torch.func.jacfwd(lambda rates: _trajectory(torch, rates, start))
    return lambda: [jacobian(rates)]


def _samples() -> tuple[list[Any], Any, Any]:
    """Return the parameters of `models.mlp`, and a batch of images and labels."""
    rng = np.random.default_rng(0)
    shapes = [x.shape for x in models.mlp(tg.nn, tg).parameters()]
    parameters = [rng.normal(0, 0.05, shape).astype(np.float32) for shape in shapes]
    return parameters, rng.normal(size=(_BATCH, 784)).astype(np.float32), rng.integers(10, size=_BATCH)


def _loss(functions: Any) -> Callable[..., Any]:
    """Return the loss of `models.mlp` for one sample, as a function of its parameters."""

    def loss(parameters: list[Any], x: Any, label: Any) -> Any:
        for layer in range(0, len(parameters), 2):
            x = functions.linear(functions.relu(x) if layer else x, *parameters[layer : layer + 2])
        return functions.cross_entropy(x, label)

    return loss


def _per_sample(device: str) -> Run:
    parameters, images, labels = _samples()
    given = [tg.tensor(x, device=device) for x in (*parameters, images, labels)]
    gradients = tg.vmap(tg.grad(_loss(tg)), (None, 0, 0))
    return lambda: gradients(given[:-2], *given[-2:])


def _torch_per_sample(device: str) -> Run:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    parameters, images, labels = _samples()
    given = [torch.tensor(x, device=device) for x in (*parameters, images, labels)]
    gradients = torch.func.vmap(torch.func.grad(_loss(torch.nn.functional)), (None, 0, 0))
    return lambda: gradients(given[:-2], *given[-2:])


WORKLOADS = [
    Workload("ode_jacobian", {OURS: _ode, "PyTorch": _torch_ode}, "ms", 1e3, 1e-9),
    Workload(
        "ode_compiled",
        {OURS: functools.partial(_ode, wrap=tg.compile), "differences": _differences},
        "ms",
        1e3,
    ),
    Workload("per_sample", {OURS: _per_sample, "PyTorch": _torch_per_sample}, "ms", 1e3, cpu_calls=5),
]
