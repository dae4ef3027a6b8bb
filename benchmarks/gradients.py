"""The gradients of the array programs, in float32, by each library."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import tapegraph as tg
from benchmarks import programs
from benchmarks.harness import COMPILED, JITTED, OURS, Run, Unavailable, Workload, torch_graph


class _Library:
    """A module of array functions, with what the programs need besides."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def loop(self, count: int, step: Callable[..., Any], state: Any, *fixed: Any, each: Any = ()) -> Any:
        """Return the state after `count` steps, each of which also gets a row of the arrays in `each`."""
        for t in range(count):
            state = step(*state, *fixed, *[x[t] for x in each])
        return state

    def add_inside(self, u: Any, change: Any) -> Any:
        u[1:-1, 1:-1] += change
        return u


class _Torch(_Library):
    def __init__(self, torch: Any, compiles_steps: bool) -> None:
        super().__init__(torch)
        self._compiles_steps, self._steps = compiles_steps, {}

    def loop(self, count: int, step: Callable[..., Any], state: Any, *fixed: Any, each: Any = ()) -> Any:
        if self._compiles_steps:
            step = self._steps.setdefault(step.__code__, self.compile(step, dynamic=False, fullgraph=True))
        return super().loop(count, step, state, *fixed, each=each)

    def add_inside(self, u: Any, change: Any) -> Any:
        return super().add_inside(u.clone() if self._compiles_steps else u, change)


class _Jax(_Library):
    def loop(self, count: int, step: Callable[..., Any], state: Any, *fixed: Any, each: Any = ()) -> Any:
        import jax

        return jax.lax.scan(lambda state, rows: (step(*state, *fixed, *rows), None), state, each, count)[0]

    def add_inside(self, u: Any, change: Any) -> Any:
        return u.at[1:-1, 1:-1].add(change)


@dataclass(frozen=True)
class _Row:
    loss: Callable[..., Any]
    has_loop: bool = False
    tolerance: float = 1e-3

    def workload(self) -> Workload:
        contenders = {
            OURS: self._run_ours,
            f"{OURS}, captured": functools.partial(self._run_ours, speed_up=tg.capture),
            f"{OURS}, compiled": functools.partial(self._run_ours, speed_up=tg.compile),
            "PyTorch": self._run_torch,
            COMPILED: functools.partial(self._run_torch, is_compiled=True),
            JITTED: self._run_jax,
        }
        if self.loss is programs.phase:
            contenders["HIPS autograd"] = self._run_autograd
        if self.loss is programs.heat:  # it takes its turn beside the plain run
            wrapped = functools.partial(self._run_ours, wrap=tg.differentiable)
            contenders = {OURS: self._run_ours, f"{OURS}, differentiable": wrapped} | contenders
        calls = (1, 1) if self.has_loop else (10, 5)
        return Workload(
            self.loss.__name__, contenders, "ms", 1e3, self.tolerance, None, *calls, shows_memory=True
        )

    def start(self, device: str) -> list[tg.Tensor]:
        draw = getattr(programs, f"{self.loss.__name__}_inputs")
        return [tg.tensor(x, "float32", device) for x in draw(np.random.default_rng(0), device == "cpu")]

    def _run_ours(self, device: str, speed_up: Any = None, wrap: Any = lambda f: f) -> Run:
        if speed_up is tg.capture and device == "cpu":
            raise Unavailable("it needs a GPU")
        x, *data = (each.data for each in self.start(device))
        data = (
            [tg.asarray(each) for each in data] if self.loss is programs.heat else data
        )  # which writes there
        gradient = tg.grad(wrap(lambda x: self.loss(_Library(np), x, *data)))
        if (
            speed_up is tg.compile
        ):  # like JAX, it fuses work on its arguments, and not NumPy's on other arrays
            compiled = tg.compile(tg.grad(functools.partial(self.loss, _Library(np))))
            gradient = lambda x: compiled(x, *data)  # noqa: E731
        elif speed_up:
            gradient = speed_up(gradient)
        for _ in range(2 * bool(speed_up)):  # so that it is a replay which is compared
            gradient(x)
        return lambda: [tg.asarray(gradient(x))]

    def _run_torch(self, device: str, is_compiled: bool = False) -> Run:
        import torch

        torch.backends.cuda.matmul.allow_tf32 = False
        x, *data = (torch.from_dlpack(each).clone() for each in self.start(device))
        x.requires_grad_()
        loss = functools.partial(self.loss, _Torch(torch, True) if is_compiled and self.has_loop else torch)
        if self.has_loop and not is_compiled:
            loss = functools.partial(self.loss, _Torch(torch, False))
        if is_compiled and self.loss is programs.phase:
            raise Unavailable("it fails on complex numbers")
        if is_compiled:
            torch.compiler.reset()
            loss = loss if self.has_loop else torch.compile(loss, dynamic=False)

        def run() -> Any:
            return torch.autograd.grad(loss(x, *data), x)

        return torch_graph(torch, run) if is_compiled and device != "cpu" else run

    def _run_jax(self, device: str) -> Run:
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")
        place = jax.devices("cpu")[0] if device == "cpu" else jax.devices("gpu")[int(device[5:])]
        arrays = [jax.device_put(each.numpy(), place) for each in self.start(device)]
        gradient = jax.jit(jax.grad(functools.partial(self.loss, _Jax(jax.numpy))))
        return lambda: [gradient(*arrays)]

    def _run_autograd(self, device: str) -> Run:
        if device != "cpu":
            raise Unavailable("it has no GPU arrays")
        import autograd
        import autograd.numpy

        arrays = [each.data for each in self.start(device)]
        gradient = autograd.grad(functools.partial(self.loss, autograd.numpy))
        return lambda: [tg.asarray(gradient(*arrays))]


ROWS = [
    *map(_Row, (programs.tv, programs.pairs)),
    _Row(programs.wave, has_loop=True, tolerance=1e-2),
    _Row(programs.heat, has_loop=True),
    *map(_Row, (programs.softfit, programs.phase, programs.mixture)),
    _Row(programs.option, has_loop=True),
    _Row(programs.splat),
]
WORKLOADS = [row.workload() for row in ROWS]
