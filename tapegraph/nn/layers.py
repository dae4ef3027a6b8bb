"""Layers, with PyTorch's arguments, shapes and initialisation. Each calls the op of the same name."""

import inspect
import math
from typing import Any

from tapegraph.engine.create import as_tensor
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels import dtypes
from tapegraph.kernels.dtypes import DTypeLike
from tapegraph.kernels.window import PerAxis, per_axis
from tapegraph.nn.module import Module, Parameter
from tapegraph.ops import activations, conv, creation, joining, layout, linalg, losses, maths, random

_PAD_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Layer(Module):
    def extra_repr(self) -> str:
        settings = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
            value = vars(self).get(name, parameter.default)
            value = value is not None if name == "bias" else value
            if not isinstance(value, Tensor) and repr(value) != repr(parameter.default):
                settings.append(f"{name}={value!r}")
        return ", ".join(settings)


class _Weighted(Layer):
    def _create(self, shape: tuple[int, ...], bias: bool, device: str | None, dtype: DTypeLike) -> None:
        if not all(hasattr(n, "__index__") and n >= 0 for n in shape):
            raise ValueError(
                f"{type(self).__name__}: expected whole sizes of at least 0, got a weight {shape}"
            )
        self.weight = Parameter(creation.empty(shape, dtype, device))
        self.bias = Parameter(creation.empty(shape[0], dtype, device)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw them again, uniformly within 1 / sqrt(fan in) of 0."""
        fan_in = math.prod(self.weight.shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
        for x in self.weight, self.bias:
            if x is not None:
                x.assign(
                    (2 * random.rand(x.shape, dtype=dtypes.accumulator(x.dtype), device=x.device) - 1) * bound
                )


class Linear(_Weighted):
    """`linear` with a weight (out_features, in_features) and a bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self._create((out_features, in_features), bias, device, dtype)

    def forward(self, x: Operand) -> Tensor:
        return linalg.linear(x, self.weight, self.bias)


class Conv2d(_Weighted):
    """`conv2d` with a weight and a bias. `padding_mode` is "zeros", "reflect", "replicate" or "circular"."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"Conv2d: expected groups to divide {in_channels} and {out_channels} channels, got {groups}"
            )
        if padding_mode not in _PAD_MODES:
            raise ValueError(
                f"Conv2d: expected padding_mode to be one of {list(_PAD_MODES)}, got {padding_mode!r}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("kernel_size", kernel_size, 2)
        self.stride, self.padding, self.dilation, self.padding_mode = stride, padding, dilation, padding_mode
        conv.padding_of(padding, self.kernel_size, stride, dilation)  # refuses bad settings now
        self._create((out_channels, in_channels // groups, *self.kernel_size), bias, device, dtype)

    def forward(self, x: Operand) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            x = as_tensor(x, self.weight.device)
            sides = conv.padding_of(padding, self.kernel_size, self.stride, self.dilation)
            x, padding = joining.pad(x, [(0, 0)] * (x.ndim - 2) + sides, _PAD_MODES[self.padding_mode]), 0
        return conv.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Identity(Layer):
    """Returns its input."""

    def forward(self, x: Any) -> Any:
        return x


class ReLU(Layer):
    """`relu`. `inplace` is accepted, for PyTorch's sake, and has no effect."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Operand) -> Tensor:
        return activations.relu(x)


class Tanh(Layer):
    """`tanh`."""

    def forward(self, x: Operand) -> Tensor:
        return maths.tanh(x)


class Sigmoid(Layer):
    """`sigmoid`."""

    def forward(self, x: Operand) -> Tensor:
        return maths.sigmoid(x)


class _AlongAxis(Layer):
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis


class Softmax(_AlongAxis):
    """`softmax`."""

    def forward(self, x: Operand) -> Tensor:
        return activations.softmax(x, self.axis)


class LogSoftmax(_AlongAxis):
    """`log_softmax`."""

    def forward(self, x: Operand) -> Tensor:
        return activations.log_softmax(x, self.axis)


class Flatten(Layer):
    """`flatten`, which by default keeps the batch axis."""

    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis, self.end_axis = start_axis, end_axis

    def forward(self, x: Operand) -> Tensor:
        return layout.flatten(x, self.start_axis, self.end_axis)


class Dropout(Layer):
    """`dropout` in training mode, and nothing after `eval()`. `inplace` has no effect."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout: expected a probability from 0 to 1, got {p}")
        self.p, self.inplace = p, inplace

    def forward(self, x: Operand) -> Tensor:
        return random.dropout(x, self.p, self.training)


class MSELoss(Layer):
    """`mse_loss`."""

    def __init__(self, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, x: Operand, target: Operand) -> Tensor:
        return losses.mse_loss(x, target, self.reduction)


class CrossEntropyLoss(Layer):
    """`cross_entropy`, with `weight` as a buffer."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Operand | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing

    def forward(self, logits: Operand, target: Operand) -> Tensor:
        return losses.cross_entropy(
            logits,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
