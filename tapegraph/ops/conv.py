"""Convolution. Its three faces are each other's backward, which gives derivatives of every order."""

from tapegraph.engine.errors import named
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels import conv as kernels
from tapegraph.kernels.window import Layout, PerAxis, per_axis, sliding
from tapegraph.ops import checks, operands
from tapegraph.ops.joining import pad


@named
def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate x (N, C, H, W), or (C, H, W), with weight (O, C / groups, kH, kW), and add bias (O,).

    `padding` adds zeros: that many on each side, none for "valid", or enough to keep the size for "same".
    """
    x, weight = operands.tensors(x, weight)
    bias = None if bias is None else operands.tensors(weight, bias)[1]
    if weight.ndim != 4 or x.ndim not in (3, 4):
        raise ValueError(
            f"expected an input (N, C, H, W) or (C, H, W) and a weight (O, C, kH, kW), "
            f"got {x.shape} and {weight.shape}"
        )
    if checks.integer(groups, "groups") < 1 or len(weight) % groups:
        raise ValueError(f"expected groups to divide the {len(weight)} filters, got {groups}")
    if x.shape[-3] != weight.shape[1] * groups:
        raise ValueError(
            f"expected {weight.shape[1] * groups} input channels for a weight {weight.shape} "
            f"with groups={groups}, got an input {x.shape}"
        )
    checks.require_weights(x, weight, bias)
    sides = padding_of(padding, weight.shape[2:], stride, dilation)
    images = x if x.ndim == 4 else x[None]
    if any(before != after for before, after in sides):
        images = pad(images, [(0, 0), (0, 0), *((0, after - before) for before, after in sides)])
    window = sliding(images.shape[2:], weight.shape[2:], stride, [before for before, _ in sides], dilation)
    y = _conv2d(images, weight, bias, window.layout, groups)
    return y if x.ndim == 4 else y[0]


def padding_of(
    padding: PerAxis | str, kernel: tuple[int, ...], stride: PerAxis, dilation: PerAxis
) -> list[tuple[int, int]]:
    """The padding before and after each spatial axis."""
    ndim = len(kernel)
    if not isinstance(padding, str):
        return [(n, n) for n in per_axis("padding", padding, ndim, least=0)]
    if padding == "valid":
        return [(0, 0)] * ndim
    if padding != "same":
        raise ValueError(f"expected padding to be integers, 'same' or 'valid', got {padding!r}")
    if set(per_axis("stride", stride, ndim)) != {1}:
        raise ValueError(f"expected stride 1 with padding='same', got {stride}")
    spans = [d * (k - 1) for k, d in zip(kernel, per_axis("dilation", dilation, ndim), strict=True)]
    return [(span // 2, span - span // 2) for span in spans]


@op(higher_order=True)
def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, window: Layout, groups: int = 1) -> Result:
    y = kernels.convolve(x.data, weight.data, None if bias is None else bias.data, window, groups)
    return Tensor(y), (
        lambda gy: _conv_image_adjoint(gy, weight, window, groups),
        lambda gy: _conv_filter_adjoint(x, gy, window, groups),
        lambda gy: gy.sum((0, *range(2, gy.ndim))),
    )


@op(higher_order=True)
def _conv_image_adjoint(y: Tensor, weight: Tensor, window: Layout, groups: int = 1) -> Result:
    return Tensor(kernels.image_adjoint(y.data, weight.data, window, groups)), (
        lambda gx: _conv2d(gx, weight, None, window, groups),
        lambda gx: _conv_filter_adjoint(gx, y, window, groups),
    )


@op(higher_order=True)
def _conv_filter_adjoint(x: Tensor, y: Tensor, window: Layout, groups: int = 1) -> Result:
    return Tensor(kernels.filter_adjoint(x.data, y.data, window, groups)), (
        lambda gw: _conv_image_adjoint(y, gw, window, groups),
        lambda gw: _conv2d(x, gw, None, window, groups),
    )
