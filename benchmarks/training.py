"""Training steps of ordinary networks: forward, cross-entropy, backward and Adam."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tapegraph as tg
from benchmarks import models
from benchmarks.harness import COMPILED, OURS, Run, Unavailable, Workload, torch_graph


@dataclass(frozen=True)
class _Row:
    make: Callable[[Any, Any], Any]
    shape: tuple[int, ...]
    classes: int
    precision: str  # on a GPU; a CPU has float32
    cpu_calls: int = 0  # in a timed run; none if it needs a GPU
    tolerance: float = 5e-2

    def workload(self) -> Workload:
        contenders = {
            OURS: self._run_ours,
            f"{OURS}, captured": functools.partial(self._run_ours, speed_up=tg.capture),
            f"{OURS}, compiled": functools.partial(self._run_ours, speed_up=tg.compile),
            "PyTorch": self._run_theirs,
            "PyTorch, CUDA graph": functools.partial(self._run_theirs, is_captured=True),
            COMPILED: functools.partial(self._run_theirs, is_captured=True, is_compiled=True),
        }
        return Workload(
            self.make.__name__,
            contenders,
            "ms",
            1e3,
            tolerance=self.tolerance,
            gpu_calls=10,
            cpu_calls=self.cpu_calls,
            needs_gpu=not self.cpu_calls,
            shows_memory=True,
        )

    def start(self, device: str, is_captured: bool = False) -> tuple[Any, tg.Tensor, tg.Tensor]:
        if is_captured and device == "cpu":
            raise Unavailable("it needs a GPU")
        tg.manual_seed(0)
        is_text = self.make in (models.gpt, models.bert, models.llama, models.lstm)
        x = (
            tg.randint(0, self.classes, self.shape, device=device)
            if is_text
            else tg.randn(self.shape, device=device)
        )
        shape = x.size if is_text else x[:, 0].shape if self.make is models.unet else len(x)
        labels = tg.randint(0, self.classes, shape, device=device)
        return self.make(tg.nn, tg).to(device), x, labels

    def _run_ours(self, device: str, speed_up: Any = None) -> Run:
        is_captured = speed_up is not None
        model, x, labels = self.start(device, speed_up is tg.capture)
        parameters, start = list(model.parameters()), model.state_dict() if is_captured else {}
        opt = tg.optim.Adam(parameters)

        def step() -> tg.Tensor:
            opt.zero_grad()
            with tg.Graph() as g, tg.autocast(None if device == "cpu" else self.precision):
                loss = tg.cross_entropy(model(x), labels)
            g.backward(loss)
            opt.step()
            return loss

        timed = speed_up(step) if is_captured else step
        if is_captured:  # so that it is a replay which is compared
            timed(), timed()
            model.load_state_dict(start)
        return lambda: [timed(), *(p.grad for p in parameters[-2:])]

    def _run_theirs(self, device: str, is_captured: bool = False, is_compiled: bool = False) -> Run:
        import torch

        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        ours, *data = self.start(device, is_captured)
        x, labels = (torch.from_dlpack(each).clone() for each in data)
        model = self.make(torch.nn, torch.nn.functional).to(device)
        if self.make in (models.resnet18, models.unet):
            x, model = (each.to(memory_format=torch.channels_last) for each in (x, model))
        parameters = list(model.parameters())
        opt = torch.optim.Adam(parameters, fused=True, capturable=is_captured)

        def loss_of() -> Any:
            with torch.autocast("cuda", torch.bfloat16, enabled=self.precision == "bfloat16"):
                return torch.nn.functional.cross_entropy(model(x), labels)

        if is_compiled:
            torch.compiler.reset()
            loss_of = torch.compile(loss_of, dynamic=False, fullgraph=self.make is not models.lstm)

        def step() -> Any:
            opt.zero_grad()
            loss = loss_of()
            loss.backward()
            opt.step()
            return loss.detach()

        timed = torch_graph(torch, step) if is_captured else step
        model.load_state_dict({key: torch.from_dlpack(value) for key, value in ours.state_dict().items()})
        return lambda: [timed(), *(p.grad for p in parameters[-2:])]


ROWS = [
    _Row(models.mlp, (128, 784), 10, "tf32", cpu_calls=200),
    _Row(models.cnn, (128, 1, 28, 28), 10, "tf32", cpu_calls=10),
    _Row(models.resnet18, (128, 3, 224, 224), 1000, "bfloat16"),
    _Row(models.gpt, (32, 256), 8192, "bfloat16"),
    _Row(models.unet, (8, 3, 256, 256), 4, "bfloat16"),
    _Row(models.bert, (16, 512), 1000, "bfloat16", tolerance=0.5),  # the two draw other dropout masks
    _Row(models.llama, (16, 512), 1000, "bfloat16"),
    _Row(models.lstm, (64, 128), 1000, "tf32"),
]
WORKLOADS = [row.workload() for row in ROWS]
