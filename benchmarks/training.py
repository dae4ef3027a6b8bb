"""Training steps of ordinary networks: forward, cross-entropy, backward and Adam, in float32."""

import functools
from collections.abc import Callable
from typing import Any

import tapegraph as tg
from benchmarks.harness import OURS, Run, Workload

_BATCH, _CLASSES = 128, 10
_Make = Callable[[Any], Any]  # from either library's `nn` to a model


def _mlp(nn: Any) -> Any:
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, _CLASSES)
    )


def _cnn(nn: Any) -> Any:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Linear(128, _CLASSES)),
    )


def _start(make: _Make, shape: tuple[int, ...], device: str) -> tuple[Any, tg.Tensor, tg.Tensor]:
    tg.manual_seed(0)
    x, labels = tg.randn(_BATCH, *shape, device=device), tg.randint(0, _CLASSES, _BATCH, device=device)
    return make(tg.nn).to(device), x, labels


def _ours(make: _Make, shape: tuple[int, ...], device: str) -> Run:
    model, x, labels = _start(make, shape, device)
    parameters = list(model.parameters())
    opt = tg.optim.Adam(parameters)

    def run() -> list[Any]:
        with tg.Graph() as g:
            loss = tg.cross_entropy(model(x), labels)
        opt.zero_grad()
        g.backward(loss)
        opt.step()
        return [loss, *(p.grad for p in parameters)]

    return run


def _theirs(make: _Make, shape: tuple[int, ...], device: str) -> Run:
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    ours, *data = _start(make, shape, device)
    x, labels = map(torch.from_dlpack, data)
    model = make(torch.nn).to(device)
    model.load_state_dict({key: torch.from_dlpack(value) for key, value in ours.state_dict().items()})
    parameters = list(model.parameters())
    opt = torch.optim.Adam(parameters, fused=True)

    def run() -> list[Any]:
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        opt.zero_grad()
        loss.backward()
        opt.step()
        return [loss, *(p.grad for p in parameters)]

    return run


def _workload(name: str, make: _Make, shape: tuple[int, ...], calls: int) -> Workload:
    runs = {OURS: _ours, "PyTorch": _theirs}
    contenders = {who: functools.partial(run, make, shape) for who, run in runs.items()}
    return Workload(name, contenders, "ms", 1e3, tolerance=1e-3, gpu_calls=10, cpu_calls=calls)


WORKLOADS = [_workload("mlp", _mlp, (784,), calls=200), _workload("cnn", _cnn, (1, 28, 28), calls=10)]
