"""The passes of attention, each one plan: cuDNN's if it takes the case, and otherwise ours in blocks.

They take the arrays (query, key, value, mask), none of which is empty.
"""

from collections.abc import Callable, Sequence

from tapegraph.backend import devices
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.plans import Operands, planned
from tapegraph.kernels.attention import flash
from tapegraph.kernels.attention.blocks import Blocks
from tapegraph.kernels.attention.form import Saved, Settings, scores_shape

_PROBE = 2.0**10  # a value that float16 can still tell from 0 after division by any number of keys


def _shape_of(operands: Operands, settings: Settings) -> Shape:
    query, key, value = settings.split_all(*operands[:3])
    return scores_shape(query, key, value, operands[3], settings.enable_gqa)


@planned
def forward(operands: Operands, settings: Settings, tf32: bool) -> Callable[[Operands], tuple[Array, Saved]]:
    """Return the result, and what backward needs."""
    shape = _shape_of(operands, settings)
    return flash.plan_forward(operands, shape, settings) or Blocks(operands[0], shape, settings, tf32).forward


def backward(
    operands: Operands, y: Array, gy: Array, saved: Saved, settings: Settings, tf32: bool, to_mask: bool
) -> Sequence[Array]:
    """Return a gradient or None for each operand. The result `y` is needed only beside cuDNN's statistics."""
    if saved.statistics is not None:
        gradients = _flash_backward((*operands, y, gy, *saved[:3]), settings, to_mask)
        if gradients is not None:
            return gradients
        saved = Saved(kept=kept_by_dropout(operands, saved, settings))
    return _in_blocks((*operands, gy, saved), settings, tf32, to_mask)


@planned
def _flash_backward(
    operands: Operands, settings: Settings, to_mask: bool
) -> Callable[[Operands], Sequence[Array] | None]:
    return flash.plan_backward(operands, _shape_of(operands, settings), settings, to_mask) or (lambda _: None)


@planned
def _in_blocks(
    operands: Operands, settings: Settings, tf32: bool, to_mask: bool
) -> Callable[[Operands], Sequence[Array]]:
    blocks = Blocks(operands[0], _shape_of(operands, settings), settings, tf32)

    def run(given: Operands) -> Sequence[Array]:
        *inputs, gy, saved = given
        return blocks.backward(inputs, gy, saved, to_mask)

    return run


def kept_by_dropout(operands: Operands, saved: Saved, settings: Settings) -> Array:
    """Return which of all the weights the forward's dropout kept, or None if it had none.

    cuDNN's choice depends only on its seed and on a weight's place. With equal scores and one-hot values,
    its result shows that choice for as many keys as a value has features.
    """
    if not settings.dropout_p:
        return None
    shape, xp = _shape_of(operands, settings), devices.xp_of(operands[0])
    with devices.use(devices.device_of(operands[0])):
        if saved.seed is None:
            return Blocks(operands[0], shape, settings, False).kept(saved, operands[0])
        query, key, value = (xp.zeros(x.shape, x.dtype) for x in settings.split_all(*operands[:3]))
        plain = Settings(settings.dropout_p, enable_gqa=settings.enable_gqa)
        kept, (keys, width) = xp.empty(shape, bool), value.shape[-2:]
        for start in range(0, keys, width):
            value[...] = (xp.eye(keys, width, -start, "float32") * _PROBE).astype(value.dtype)
            y, made = forward((query, key, value, None, saved.seed), plain, False)
            if made.seed is None:
                raise RuntimeError("cuDNN cannot repeat this dropout; attend in float32, or with no dropout")
            kept[..., start : start + width] = y[..., : keys - start].astype("float32") > 0
    return kept
