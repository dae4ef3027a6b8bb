"""Attention by matrix products and a softmax, for a block of queries at a time, on either device.

Backward makes each block's weights again, and repeats its random draw. If there are few, it keeps them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapegraph.backend import blas, copying, devices, dtypes
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.elementwise import widen
from tapegraph.backend.plans import Operands
from tapegraph.compiler import fused, pointwise, symbols
from tapegraph.kernels.attention.form import Saved, Settings
from tapegraph.kernels.reductions.reduce import reduce
from tapegraph.kernels.reductions.softmax import softmax, softmax_backward
from tapegraph.kernels.training import random

_MAX_KEPT = 2**22  # scores
_MAX_KEPT_ON_HOST = 2**26  # where memory is cheaper, and making them again adds half to the time
_MAX_BLOCK = 2**24  # scores, unless that would leave fewer than `_MIN_QUERIES`
_MIN_QUERIES = 64

_Block = tuple[slice, slice]  # its queries, and the keys that they may see


class Blocks:
    """The passes for scores of one shape, which is not empty. They take (query, key, value, mask)."""

    def __init__(self, like: Array, shape: Shape, settings: Settings, tf32: bool) -> None:
        self.shape, self.settings, self.tf32 = shape, settings, tf32
        count, (queries, keys) = math.prod(shape), shape[-2:]
        self.keeps_weights = count <= (_MAX_KEPT if devices.is_gpu_array(like) else _MAX_KEPT_ON_HOST)
        step = queries if self.keeps_weights else max(_MAX_BLOCK * queries // count, _MIN_QUERIES)
        step = -(-queries // -(-queries // step))  # so that the blocks are alike
        # The last queries come first. They take all the keys, so the others can add to their gradients.
        self.blocks: list[_Block] = []
        for start in reversed(range(0, queries, step)):
            stop = min(start + step, queries)
            seen = min(stop, keys) if settings.is_causal and self.blocks else keys
            self.blocks.append((slice(start, stop), slice(0, seen)))

    def forward(self, given: Operands) -> tuple[Array, Saved]:
        query, key, value = self._prepared(given)
        parts, p, saved = [], self.settings.dropout_p, Saved(draws=[])
        for block in self.blocks:
            weights = self._weights(query, key, given[3], block)
            dropped, kept = weights, None
            if p:
                with random.noting([] if self.keeps_weights else saved.draws):
                    dropped, kept = random.drop(weights, p)
            parts.append(self._product(dropped, self._part(value, block[1])))
            if self.keeps_weights:
                saved = Saved(weights=weights, kept=kept)
            del weights, dropped
        y = self._in_order(parts)
        if self.settings.heads:
            y = copying.reshape(self.settings.unsplit(y), (*given[0].shape[:-1], y.shape[1] * y.shape[3]))
        return pointwise.cast(y, given[0].dtype, False), saved

    def backward(self, given: Operands, gy: Array, saved: Saved, to_mask: bool) -> Sequence[Array]:
        """Return the gradients of the operands, which may still have their broadcast axes."""
        (query, key, value), mask, settings = self._prepared(given), given[3], self.settings
        gy = _wide(settings.split(gy))
        parts, of_key, of_value = [], None, None
        of_mask = devices.xp_of(gy).zeros(mask.shape, gy.dtype) if to_mask else None
        for number, (rows, columns) in enumerate(self.blocks):
            weights, incoming = saved.weights, self._part(gy, rows)
            if weights is None:
                weights = self._weights(query, key, mask, (rows, columns))
            dropped, kept = self._dropped_again(weights, saved, number)
            of_value = self._added(of_value, dropped, incoming, value)
            del dropped
            slopes = self._product(incoming, self._part(value, columns).mT)
            if kept is not None:
                slopes = random.drop_again(slopes, kept, settings.dropout_p)
            (slopes,) = softmax_backward((slopes, weights), slopes.ndim - 1, False)
            del weights
            parts.append(self._product(slopes, self._part(key, columns)))
            of_key = self._added(of_key, slopes, self._part(query, rows), key)
            if to_mask:
                part = _of_block(of_mask, rows, columns)
                lengths = (1,) * (slopes.ndim - part.ndim) + part.shape
                axes = tuple([axis for axis, n in enumerate(lengths) if n != slopes.shape[axis]])
                copying.write(
                    part, (reduce(slopes, "sum", axes) if axes else slopes).reshape(part.shape), adds=True
                )
            del slopes
        scale = settings.scale_for(query)
        gradients = [fused.apply((self._in_order(parts), scale), _scaled)[0], of_key, of_value]
        if settings.heads:
            gradients = list(map(settings.unsplit, gradients))
            if given[1] is None:
                gradients = [copying.concatenate(gradients, 2), None, None]
            pairs = zip(gradients, given, strict=False)
            gradients = [x if x is None else copying.reshape(g, x.shape) for g, x in pairs]
        return *gradients, of_mask

    def kept(self, saved: Saved, like: Array) -> Array:
        """Return which of all the weights dropout kept."""
        xp = devices.xp_of(like)
        kept = xp.zeros(self.shape, bool)
        for number, block in enumerate(self.blocks):
            part = kept[..., *block]
            part[...] = (
                self._dropped_again(xp.ones(part.shape, dtypes.accumulator(like.dtype)), saved, number)[0]
                != 0
            )
        return kept

    def _prepared(self, given: Operands) -> list[Array]:
        """Return the scaled query, the key and the value, in row-major order and at least 32 bits."""
        query, key, value = self.settings.split_all(*given[:3])
        query = fused.apply((query, self.settings.scale_for(query)), _scaled)[0]
        if query.shape[:-1] != self.shape[:-1]:
            query = devices.xp_of(query).broadcast_to(query, (*self.shape[:-1], query.shape[-1]))
        return [_wide(query), _wide(key), _wide(value)]

    def _weights(self, query: Array, key: Array, mask: Array, block: _Block) -> Array:
        (rows, columns), is_causal = block, self.settings.is_causal
        scores = self._product(self._part(query, rows), self._part(key, columns).mT)
        if is_causal and isinstance(scores, np.ndarray):  # a fused program would choose again for each head
            scores += np.triu(np.full(scores.shape[-2:], -np.inf, scores.dtype), rows.start + 1)
            is_causal = False
        if mask is not None or is_causal:
            places = [None, None]
            if is_causal:
                indices = devices.xp_of(key).arange(max(rows.stop, columns.stop), dtype="int32")
                places = [indices[rows, None], indices[columns]]
            mask = mask if mask is None or len(self.blocks) == 1 else _of_block(mask, rows, columns)
            (scores,) = fused.apply((scores, mask, *places), _masked, self.settings.hides)
        return copying.packed(softmax((scores,), scores.ndim - 1, False)[0])

    def _dropped_again(self, weights: Array, saved: Saved, number: int) -> tuple[Array, Array]:
        """Return a block's weights after the forward's dropout, and its mask or None."""
        if saved.draws:
            with random.replaying([saved.draws[number]]):
                return random.drop(weights, self.settings.dropout_p)
        if saved.kept is None:
            return weights, None
        kept = saved.kept if len(self.blocks) == 1 else saved.kept[..., *self.blocks[number]]
        return random.drop_again(weights, kept, self.settings.dropout_p), kept

    def _part(self, x: Array, positions: slice) -> Array:
        return x if len(self.blocks) == 1 else x[..., positions, :]

    def _in_order(self, parts: list[Array]) -> Array:
        return parts[0] if len(parts) == 1 else copying.concatenate(parts[::-1], parts[0].ndim - 2)

    def _grouped(self, a: Array, b: Array) -> Array:
        """Return `a` with the heads that share one of `b` as more rows, so that `b` need not be repeated."""
        if not self.settings.enable_gqa or a.shape[-3] == b.shape[-3]:
            return a
        *batch, heads, rows, columns = a.shape
        return copying.reshape(a, (*batch, b.shape[-3], heads // b.shape[-3] * rows, columns))

    def _product(self, a: Array, b: Array) -> Array:
        y = blas.matmul(grouped := self._grouped(a, b), b, self.tf32)
        return y if grouped is a else y.reshape(*a.shape[:-1], -1)

    def _added(self, total: Array, a: Array, b: Array, like: Array) -> Array:
        """Add `a.mT @ b` to the gradient of the first positions of a key or a value."""
        product = blas.matmul(self._grouped(a, like).mT, self._grouped(b, like), self.tf32)
        if total is None:
            return product
        copying.write(total[..., : product.shape[-2], :], product, adds=True)
        return total


def _wide(x: Array) -> Array:
    return copying.packed(pointwise.cast(x, dtypes.accumulator(x.dtype), False))


def _of_block(mask: Array, rows: slice, columns: slice) -> Array:
    """Return a view of a block's part of an array that broadcasts to the scores."""
    pairs = zip((columns, rows), mask.shape[::-1], strict=False)
    return mask[..., *reversed([part if n > 1 else slice(None) for part, n in pairs])]


def _scaled(x: Any, scale: Any) -> Any:
    return widen(x) * scale.astype(dtypes.accumulator(x.dtype))


def _masked(hides: bool, scores: Any, mask: Any, rows: Any, columns: Any) -> Any:
    if mask is not None:
        is_bool = mask.dtype == dtypes.bool_
        scores = scores + (_bias(mask, scores.dtype, hides) if is_bool else mask.astype(scores.dtype))
    if rows is not None:
        scores = scores + _bias(symbols.call("less", rows, columns), scores.dtype, True)
    return scores


def _bias(mask: Any, dtype: DType, hides: bool) -> Any:
    hidden, seen = symbols.full((), -math.inf, dtype), symbols.zeros((), dtype)
    return symbols.where(mask, hidden, seen) if hides else symbols.where(mask, seen, hidden)
