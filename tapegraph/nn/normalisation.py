"""Normalisation layers. Each calls the op of the same name. A weight starts at 1, and a bias at 0."""

from collections.abc import Sequence
from typing import Any

from tapegraph.backend import dtypes
from tapegraph.backend.dtypes import DTypeLike
from tapegraph.engine.create import as_tensor
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.nn.base import Layer, blank
from tapegraph.nn.module import Parameter
from tapegraph.ops import checks
from tapegraph.ops.arrays import creation
from tapegraph.ops.networks.normalisation import (
    by_channel,
    group_norm,
    layer_norm,
    require_groups,
    rms_norm,
)
from tapegraph.ops.spatial.dimensions import Form


class _Affine(Layer):
    bias: Parameter | None = None

    def _create(
        self, shape: tuple[int, ...], weight: bool, bias: bool, device: str | None, dtype: DTypeLike
    ) -> None:
        self.weight = blank(shape, device, dtype) if weight else None
        if weight:
            self.bias = blank(shape, device, dtype) if bias else None
        _Affine.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Set the weight back to 1, and the bias to 0."""
        for x, value in (self.weight, 1), (self.bias, 0):
            if x is not None:
                x.assign(value)


class LayerNorm(_Affine):
    """`layer_norm`: the last axes, of `normalized_shape`, to mean 0 and variance 1, with weight and bias."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.normalized_shape = checks.shape_of(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._create(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, x: Operand) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Affine):
    """`rms_norm`: the last axes, of `normalized_shape`, over their root mean square, with a weight."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.normalized_shape = checks.shape_of(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._create(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: Operand) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Affine):
    """`group_norm` of (N, C, ...): each sample's groups of channels have their own statistics."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        require_groups(num_groups, num_channels)
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self._create((num_channels,), affine, bias, device, dtype)

    def forward(self, x: Operand) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _ByChannel(_Affine):
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._create((num_features,), affine, bias, device, dtype)
        for name, shape, kind in (
            ("running_mean", (num_features,), dtype),
            ("running_var", (num_features,), dtype),
            ("num_batches_tracked", (), dtypes.int64),
        ):
            self.register_buffer(name, creation.empty(shape, kind, device) if track_running_stats else None)
        self.reset_running_stats()

    def reset_running_stats(self) -> None:
        """Set the running mean and the count of batches back to 0, and the running variance to 1."""
        for x, value in (self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0):
            if x is not None:
                x.assign(value)

    def reset_parameters(self) -> None:
        """Set the weight back to 1 and the bias to 0, and reset the running statistics."""
        super().reset_parameters()
        self.reset_running_stats()

    def _normalise(self, is_batch: bool, x: Tensor) -> Tensor:
        training, mean, variance, batches = self.training, self.running_mean, self.running_var, None
        if mean is None or (training and not self.track_running_stats):
            mean = variance = None
        if is_batch and training and self.track_running_stats:
            batches = self.num_batches_tracked
        momentum = 0.0 if batches is None and (is_batch or self.momentum is None) else self.momentum
        measures = training or mean is None
        return by_channel(
            is_batch, x, mean, variance, self.weight, self.bias, measures, momentum, self.eps, batches
        )

    def _input(self, x: Operand) -> Tensor:
        held = self.weight if self.weight is not None else self.running_mean
        return as_tensor(x, None if held is None else held._device)


class _BatchNorm(_ByChannel):
    def forward(self, x: Operand) -> Any:
        x = self._input(x)
        if x._array.ndim != self._ndim + 2 and (self._ndim, x.ndim) != (1, 2):
            form = Form(type(self).__name__, self._ndim)
            shapes = f"(N, C, {form.axes})" + (" or (N, C)" if self._ndim == 1 else "")
            raise ValueError(f"{form.name}: expected an input {shapes}, got {x.shape}")
        return self._normalise(True, x)


class _InstanceNorm(_ByChannel):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | None = None,
        dtype: DTypeLike = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, x: Operand) -> Any:
        x = Form(type(self).__name__, self._ndim).planes(self._input(x))
        is_batch = x.ndim == self._ndim + 2
        y = self._normalise(False, x if is_batch else x[None])
        return y if is_batch else y[0]


class BatchNorm1d(_BatchNorm, ndim=1):
    """`batch_norm` of (N, C) or (N, C, L): each channel to mean 0 and variance 1, then scaled and shifted.

    After `eval()` it uses the running statistics, if it tracks them. With `momentum=None`, all past batches
    weigh alike in those.
    """


class BatchNorm2d(_BatchNorm, ndim=2):
    """`batch_norm` of (N, C, H, W): each channel to mean 0 and variance 1, then scaled and shifted.

    After `eval()` it uses the running statistics, if it tracks them. With `momentum=None`, all past batches
    weigh alike in those.
    """


class BatchNorm3d(_BatchNorm, ndim=3):
    """`batch_norm` of (N, C, D, H, W): each channel to mean 0 and variance 1, then scaled and shifted.

    After `eval()` it uses the running statistics, if it tracks them. With `momentum=None`, all past batches
    weigh alike in those.
    """


class InstanceNorm1d(_InstanceNorm, ndim=1):
    """`instance_norm` of (N, C, L) or (C, L): each sample's channels are normalised apart."""


class InstanceNorm2d(_InstanceNorm, ndim=2):
    """`instance_norm` of (N, C, H, W) or (C, H, W): each sample's channels are normalised apart."""


class InstanceNorm3d(_InstanceNorm, ndim=3):
    """`instance_norm` of (N, C, D, H, W) or (C, D, H, W): each sample's channels are normalised apart."""
