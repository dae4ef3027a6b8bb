"""Workloads so small that they measure the cost of an op's bookkeeping."""

import numpy as np

import tapegraph as tg
from benchmarks.harness import OURS, Run, Workload

_LINKS = 500
_VALUES = np.random.default_rng(0).uniform(0.9, 1.5, 16).astype(np.float32)


def _chain(device: str) -> Run:
    x = tg.tensor(_VALUES, device=device, requires_grad=True)

    def run() -> list[tg.Tensor | None]:
        x.grad, y = None, x
        with tg.Graph() as g:
            for _ in range(_LINKS):
                y = tg.tanh(y * x)
            total = y.sum()
        g.backward(total)
        return [y, x.grad]

    return run


def _torch_chain(device: str) -> Run:
    import torch

    x = torch.tensor(_VALUES, device=device, requires_grad=True)

    def run() -> list[torch.Tensor | None]:
        x.grad, y = None, x
        for _ in range(_LINKS):
            y = torch.tanh(y * x)
        y.sum().backward()
        return [y, x.grad]

    return run


WORKLOADS = [Workload("chain", {OURS: _chain, "PyTorch": _torch_chain}, "us an op", 1e6 / (2 * _LINKS))]
