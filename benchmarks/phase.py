"""The gradient of a phase-retrieval loss, from a function written for NumPy."""

import functools
from typing import Any

import numpy as np

import tapegraph as tg
from benchmarks.harness import OURS, Run, Unavailable, Workload


def _loss(xp: Any, amplitude: Any, target: Any, phase: Any) -> Any:
    return xp.sum((xp.abs(xp.fft.fft2(amplitude * xp.exp(1j * phase))) ** 2 - target) ** 2)


def _inputs(device: str) -> list[tg.Tensor]:
    """The amplitude, the target and the phase."""
    side = 512 if device == "cpu" else 2048
    amplitude, target, phase = np.random.default_rng(0).random((3, side, side))
    return [tg.tensor(each, "float32", device) for each in (amplitude / side, target, 2 * np.pi * phase)]


def _ours(device: str, is_captured: bool = False) -> Run:
    if is_captured and device == "cpu":
        raise Unavailable("it needs a GPU")
    amplitude, target, phase = (each.data for each in _inputs(device))
    gradient = tg.grad(functools.partial(_loss, np, amplitude, target))
    gradient = tg.capture(gradient) if is_captured else gradient
    return lambda: [tg.asarray(gradient(phase))]


def _torch(device: str) -> Run:
    import torch

    amplitude, target, phase = map(torch.from_dlpack, _inputs(device))
    phase.requires_grad_()
    return lambda: torch.autograd.grad(_loss(torch, amplitude, target, phase), phase)


def _autograd(device: str) -> Run:
    if device != "cpu":
        raise Unavailable("it has no GPU arrays")
    import autograd
    import autograd.numpy

    amplitude, target, phase = (each.data for each in _inputs(device))
    gradient = autograd.grad(functools.partial(_loss, autograd.numpy, amplitude, target))
    return lambda: [tg.asarray(gradient(phase))]


_CONTENDERS = {
    OURS: _ours,
    f"{OURS}, captured": functools.partial(_ours, is_captured=True),
    "PyTorch": _torch,
    "HIPS autograd": _autograd,
}
WORKLOADS = [Workload("phase", _CONTENDERS, "ms", 1e3, gpu_calls=10, cpu_calls=5)]
