"""Single layers on 4,096 rows of 768 features, forward plus backward in float32."""

import functools

import numpy as np

import tapegraph as tg
from benchmarks.harness import OURS, Run, Workload

_SHAPE = 4096, 768
_LAYERS = {"gelu": lambda nn: nn.GELU(), "layer_norm": lambda nn: nn.LayerNorm(_SHAPE[1])}


def _values() -> np.ndarray:
    """The input, and the gradient of the output."""
    return np.random.default_rng(0).standard_normal((2, *_SHAPE), np.float32)


def _ours(name: str, device: str) -> Run:
    layer, (x, gy) = _LAYERS[name](tg.nn).to(device), (tg.tensor(each, device=device) for each in _values())
    x.requires_grad = True

    def run() -> list[tg.Tensor | None]:
        x.grad = None
        with tg.Graph() as g:
            y = layer(x)
        g.backward(y, gy)
        return [y, x.grad]

    return run


def _theirs(name: str, device: str) -> Run:
    import torch

    layer, (x, gy) = (
        _LAYERS[name](torch.nn).to(device),
        (torch.tensor(each, device=device) for each in _values()),
    )
    x.requires_grad = True

    def run() -> list[torch.Tensor | None]:
        x.grad = None
        (y := layer(x)).backward(gy)
        return [y, x.grad]

    return run


WORKLOADS = [
    Workload(
        name,
        {OURS: functools.partial(_ours, name), "PyTorch": functools.partial(_theirs, name)},
        "ms",
        1e3,
        cpu_calls=20,
    )
    for name in _LAYERS
]
