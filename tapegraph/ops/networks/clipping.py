"""Clipping the gradients in `.grad`, in place. A tensor that has none is skipped."""

import math
from collections.abc import Iterable, Iterator

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import Array
from tapegraph.engine import storage
from tapegraph.engine.state import no_grad
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.training import updates
from tapegraph.ops.arrays.creation import zeros
from tapegraph.ops.arrays.joining import stack
from tapegraph.ops.elementwise.compare import minimum
from tapegraph.ops.replaying import in_each_replay
from tapegraph.utils.errors import named
from tapegraph.utils.source import warn

_EPS = 1e-6  # PyTorch's, against a norm of 0


@named
@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale all the gradients alike, so that together their norm is at most `max_norm`. Returns what it was.

    It does not wait for a GPU, except to honour `error_if_nonfinite`.
    """
    order, gradients = float(norm_type), _gradients(parameters)
    if not ((isinstance(max_norm, Tensor) or max_norm >= 0) and order > 0):
        raise ValueError(
            f"expected max_norm of at least 0 and norm_type above 0, got {max_norm} and {norm_type}"
        )
    if not gradients:
        return zeros(())
    device = max(each.device for each in gradients)  # a GPU, if any is on one
    return in_each_replay("clip_grad_norm_", device, _clip, max_norm, order, error_if_nonfinite, *gradients)


def _clip(max_norm: float | Tensor, order: float, error_if_nonfinite: bool, *gradients: Tensor) -> Tensor:
    alike: dict[tuple[str, dtypes.DType], list[Array]] = {}
    for each in gradients:
        alike.setdefault((each.device, each.dtype), []).append(each.data)
    norms = [_norm(arrays, order).to(gradients[0].device) for arrays in alike.values()]
    total = norms[0] if len(norms) == 1 else _norm([stack(norms).data], order)
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise RuntimeError(f"the gradients' norm is {total.item()}; tg.Graph(check_nan=True) finds the cause")
    scale = minimum(max_norm / (total + _EPS), 1.0)
    for (device, _), arrays in alike.items():
        if device != devices.CPU or scale.to(device).data != 1:
            with storage.writing(arrays), devices.use(device):
                updates.scale(arrays, scale.to(device).data)
    return total.astype(dtypes.real_of(dtypes.accumulator(gradients[0].dtype)))


@named
@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit each element of each gradient to within `clip_value` of 0."""
    if not clip_value >= 0:
        raise ValueError(f"expected clip_value of at least 0, got {clip_value}")
    for each in _gradients(parameters):
        each.assign(each.clip(-clip_value, clip_value))


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Return the parameters' gradients. A tensor that is listed twice counts once."""
    if not isinstance(parameters, Iterable):
        raise TypeError(f"expected tensors, such as model.parameters(), got {type(parameters).__name__}")
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not given and isinstance(parameters, Iterator):
        warn("got an iterator with no parameters left, so nothing is clipped; call model.parameters() again")
    for x in given:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"expected tensors, such as model.parameters(), got {type(x).__name__} among them"
            )
    return [x.grad for x in dict.fromkeys(given) if x.grad is not None]


def _norm(arrays: list[Array], order: float) -> Tensor:
    with devices.use(devices.device_of(arrays[0])):
        return Tensor(updates.norm(arrays, order))
