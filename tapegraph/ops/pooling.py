"""Pooling over windows. Backward keeps only each window's winner, neither the input nor the output."""

from typing import Literal, overload

from tapegraph.engine.create import as_tensor
from tapegraph.engine.errors import named
from tapegraph.engine.op import Result, op
from tapegraph.engine.record import Backward
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels import pool as kernels
from tapegraph.kernels.window import PerAxis, Window, sliding
from tapegraph.ops import checks


@overload
def max_pool2d(
    x: Operand, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0,
    dilation: PerAxis = 1, ceil_mode: bool = False, return_indices: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def max_pool2d(
    x: Operand, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0,
    dilation: PerAxis = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
@named
def max_pool2d(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The maximum of each window of x (N, C, H, W) or (C, H, W). `stride` defaults to `kernel_size`.

    The first largest element wins and takes the whole gradient, a NaN beats any number, and padding
    never wins. `return_indices` adds each winner's flat position in its (H, W) plane.
    """
    x = as_tensor(x)
    checks.require_float(x)
    if x.ndim not in (3, 4):
        raise ValueError(f"expected an input (N, C, H, W) or (C, H, W), got {x.shape}")
    window = sliding(
        x.shape[-2:], kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode
    )
    if window.has_empty_window:
        raise ValueError(
            f"a window holds only padding, with spatial size {window.input}, kernel_size {window.kernel}, "
            f"padding {window.padding} and dilation {window.dilation}"
        )
    if any(
        2 * p > d * (k - 1) + 1
        for p, d, k in zip(window.padding, window.dilation, window.kernel, strict=True)
    ):
        raise ValueError(
            f"expected padding of at most half the window, got {padding} for kernel_size {kernel_size}"
        )
    return _max_pool2d(x, window, return_indices)


@op(higher_order=True)
def _max_pool2d(
    x: Tensor, window: Window, return_indices: bool
) -> tuple[Tensor | tuple[Tensor, Tensor], Backward]:
    values, taps = kernels.max_pool(x.data, window)
    y, winners = Tensor(values), Tensor(taps)
    result = (y, Tensor(kernels.flat_indices(taps, window))) if return_indices else y
    return result, lambda gy, _=None: _to_winners(gy, winners, window)


@op(higher_order=True)
def _to_winners(y: Tensor, winners: Tensor, window: Window) -> Result:
    return Tensor(kernels.to_winners(y.data, winners.data, window)), lambda gx: _from_winners(
        gx, winners, window
    )


@op(higher_order=True)
def _from_winners(x: Tensor, winners: Tensor, window: Window) -> Result:
    return Tensor(kernels.from_winners(x.data, winners.data, window)), lambda gy: _to_winners(
        gy, winners, window
    )
