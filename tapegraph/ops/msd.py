"""The mixed-scale dense stack as one op, for `nn.MSDNet`."""

from tapegraph.engine.op import Result, op
from tapegraph.engine.state import is_tracked
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels import msd as kernels
from tapegraph.kernels.elementwise import cast, widen
from tapegraph.kernels.msd_plan import Architecture
from tapegraph.ops import checks


def dense_stack(
    x: Tensor, filters: Tensor, biases: Tensor, weight: Tensor, bias: Tensor, net: Architecture
) -> Tensor:
    """Grow the stack from x (N, C, *spatial), and read it with `weight` (O, channels) and `bias`."""
    expected = (
        (net.filters_before(net.depth), *[3] * net.ndim),
        (net.depth * net.width,),
        (len(weight), net.channels),
    )
    if (filters.shape, biases.shape, weight.shape) != expected:
        raise ValueError(
            f"expected filters, biases and a weight of shapes {expected}, "
            f"got {(filters.shape, biases.shape, weight.shape)}"
        )
    for each in x, filters, biases:
        checks.require_weights(each, weight, bias)
    trains = any(map(is_tracked, (filters, biases, weight, bias)))
    return _dense_stack(x, filters, biases, weight, bias, net, trains)


@op
def _dense_stack(
    x: Tensor, filters: Tensor, biases: Tensor, weight: Tensor, bias: Tensor, net: Architecture, trains: bool
) -> Result:
    y, stack = kernels.forward(net, *(widen(each.data) for each in (x, filters, biases, weight, bias)))

    def backward(gy: Tensor) -> tuple[Tensor | None, ...]:
        gradients = kernels.backward(widen(gy.data), widen(weight.data), stack, trains)
        return tuple(None if each is None else Tensor(each) for each in gradients)

    return Tensor(cast(y, x.dtype)), backward
