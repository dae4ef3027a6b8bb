"""What every way of attending shares: the settings, the checks on shapes, and the places of the heads."""

import math
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.devices import Array, Shape


class Settings(NamedTuple):
    """The settings of `scaled_dot_product_attention`, and then those of a layer.

    With `heads`, the operands and the result are a layer's sequences, whose features are those heads side by
    side. The query may then hold the key and the value too, as one projection made them, and those are None.
    """

    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    heads: int = 0
    batch_first: bool = True
    hides: bool = False  # the value by which a bool mask hides a key

    def scale_for(self, query: Any) -> float:
        return 1 / math.sqrt(query.shape[-1] or 1) if self.scale is None else self.scale

    def split(self, x: Any, parts: int = 1) -> Any:
        """Return an array or a tensor with an axis for its heads, as (N, parts * heads, length, features)."""
        if not self.heads:
            return x
        lead = x.shape[:2] if x.ndim == 3 else (1, len(x)) if self.batch_first else (len(x), 1)
        x = x.reshape(*lead, parts * self.heads, x.shape[-1] // (parts * self.heads))
        return x.transpose((0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))

    def split_all(self, query: Any, key: Any, value: Any) -> list[Any]:
        if key is not None:
            return [self.split(query), self.split(key), self.split(value)]
        packed = self.split(query, 3)
        return [packed[:, i * self.heads : (i + 1) * self.heads] for i in range(3)]

    def unsplit(self, x: Any) -> Any:
        """Return the heads in the order in which a reshape joins them."""
        return x.transpose((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))


class Saved(NamedTuple):
    """What a forward leaves for its backward."""

    statistics: Array = None  # cuDNN's logarithm of each query's sum of exponentials
    seed: Array = None  # of cuDNN's dropout
    bias: Array = None  # that cuDNN took for the mask, if it is the same for every query
    draws: Any = ()  # a list of our own dropout's, one for each block
    weights: Array = None  # before dropout, if there are few
    kept: Array = None  # dropout's mask, in place of its draws


def scores_shape(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool) -> Shape:
    """Check arrays or tensors whose heads are split, and return (..., L, S)."""
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"expected query, key and value of one dtype, got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    got, inner = f"got {query.shape}, {key.shape} and {value.shape}", 3 if enable_gqa else 2
    if (
        min(query.ndim, key.ndim, value.ndim) < inner
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        heads = "heads, " * enable_gqa
        raise ValueError(
            f"expected shapes (..., {heads}L, E), (..., {heads}S, E) and (..., {heads}S, V), {got}"
        )
    if enable_gqa and any(not x.shape[-3] or query.shape[-3] % x.shape[-3] for x in (key, value)):
        raise ValueError(f"expected the heads of key and value to divide the query's, {got}")
    batches = [x.shape[:-inner] for x in (query, key, value)]
    try:
        batch = batches[0] if len(set(batches)) == 1 else np.broadcast_shapes(*batches)
    except ValueError:
        cure = "" if enable_gqa else "; for fewer heads of key and value, pass enable_gqa=True"
        raise ValueError(f"expected leading axes that broadcast, {got}{cure}") from None
    shape = *batch, *query.shape[-inner:-1], key.shape[-2]
    if mask is not None:
        require_mask(mask)
        pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
        if mask.ndim > len(shape) or any(n not in (1, length) for n, length in pairs):
            raise ValueError(f"expected a mask that broadcasts to {shape}, got {mask.shape}")
    return shape


def require_mask(mask: Any) -> None:
    if mask.dtype not in dtypes.FLOATS and mask.dtype != dtypes.bool_:
        raise TypeError(f"expected a bool or a float mask, got {mask.dtype}; compare it, as in mask != 0")
