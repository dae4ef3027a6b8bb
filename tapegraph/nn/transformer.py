"""Transformer layers and stacks of them. Masks are those of `MultiheadAttention`: True hides a key."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from tapegraph.backend import devices, dtypes
from tapegraph.backend.dtypes import DTypeLike
from tapegraph.engine.create import as_tensor
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.nn import init
from tapegraph.nn.attention import MultiheadAttention
from tapegraph.nn.base import Layer
from tapegraph.nn.containers import ModuleList
from tapegraph.nn.layers import Dropout, Linear
from tapegraph.nn.module import Module
from tapegraph.nn.normalisation import LayerNorm
from tapegraph.ops import checks
from tapegraph.ops.elementwise import activations
from tapegraph.ops.networks.attention import causal_bias

_Function = Callable[[Tensor], Tensor]
_Mask = Operand | None
_ACTIVATIONS: dict[str, Any] = {"relu": activations.relu, "gelu": activations.gelu}


class _Block(Layer):
    _attentions: tuple[str, ...]
    self_attn: MultiheadAttention
    multihead_attn: MultiheadAttention

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | _Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        if not callable(activation):
            checks.require_choice(activation, "activation", _ACTIVATIONS)
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.norm_first = norm_first
        for name in self._attentions:
            self.add_module(
                name, MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared)
            )
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        for number in range(1, len(self._attentions) + 2):
            self.add_module(f"norm{number}", LayerNorm(d_model, layer_norm_eps, **shared))
            self.add_module(f"dropout{number}", Dropout(dropout))
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]

    def extra_repr(self) -> str:
        return "norm_first=True" if self.norm_first else ""

    def _residuals(self, x: Operand, *attentions: _Function) -> Tensor:
        y = as_tensor(x, self.linear1.weight.device)
        for number, branch in enumerate([*attentions, self._feed_forward], 1):
            norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            y = y + dropout(branch(norm(y))) if self.norm_first else norm(y + dropout(branch(y)))
        return y

    def _feed_forward(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _looking(
    attention: MultiheadAttention, memory: Operand | None, mask: _Mask, padding: _Mask, is_causal: bool | None
) -> _Function:
    def look(x: Tensor) -> Any:
        seen = x if memory is None else memory
        return attention(x, seen, seen, padding, False, mask, is_causal=bool(is_causal))[0]

    return look


class TransformerEncoderLayer(_Block):
    """Self-attention and then two linear layers, each with a residual connection and layer normalisation.

    That comes after the sum, or with `norm_first` before the branch. `activation` is "relu", "gelu" or
    a function. Sequences are (L, N, d_model), or (N, L, d_model) with `batch_first`, or without N.
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Operand,
        src_mask: _Mask = None,
        src_key_padding_mask: _Mask = None,
        is_causal: bool = False,
    ) -> Tensor:
        return self._residuals(src, _looking(self.self_attn, None, src_mask, src_key_padding_mask, is_causal))


class TransformerDecoderLayer(_Block):
    """A `TransformerEncoderLayer` that also attends to `memory`, after attending to itself."""

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Operand,
        memory: Operand,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if memory is None:
            raise TypeError("TransformerDecoderLayer: expected the encoder's output as memory, got None")
        return self._residuals(
            tgt,
            _looking(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            _looking(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
        )


class _Stack(Layer):
    def _stack(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.num_layers = checks.count(num_layers, "num_layers", 0)
        self.layers = ModuleList()
        for _ in range(num_layers):
            clone = copy.deepcopy(layer)
            clone._scope = None
            self.layers.append(clone)
        self.norm = norm

    def _through(self, x: Any, *others: Any, **masks: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *others, **masks)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`num_layers` copies of an encoder layer, which start with its weights, and then `norm`.

    `enable_nested_tensor` and `mask_check` only steer PyTorch's implementation, and have no effect.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        self._stack(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Operand,
        mask: _Mask = None,
        src_key_padding_mask: _Mask = None,
        is_causal: bool | None = None,
    ) -> Any:
        return self._through(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    """`num_layers` copies of a decoder layer, which start with its weights, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self._stack(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Operand,
        memory: Operand,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        return self._through(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Layer):
    """An encoder and a decoder, each ending in layer normalisation. It adds no embeddings or positions."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | _Function = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        sizes = d_model, nhead, dim_feedforward
        settings = *sizes, dropout, activation, layer_norm_eps, batch_first, norm_first, bias, device, dtype
        norm = functools.partial(LayerNorm, d_model, layer_norm_eps, True, bias, device, dtype)
        if custom_encoder is None:
            custom_encoder = TransformerEncoder(
                TransformerEncoderLayer(*settings), num_encoder_layers, norm()
            )
        if custom_decoder is None:
            custom_decoder = TransformerDecoder(
                TransformerDecoderLayer(*settings), num_decoder_layers, norm()
            )
        self.encoder, self.decoder = custom_encoder, custom_decoder
        for x in self.parameters():
            if x.ndim > 1:
                init.xavier_uniform_(x)

    def forward(
        self,
        src: Operand,
        tgt: Operand,
        src_mask: _Mask = None,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        src_key_padding_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: str | None = None, dtype: DTypeLike = None
    ) -> Tensor:
        """The causal mask (sz, sz), with -inf above the diagonal and 0 elsewhere."""
        return causal_bias(sz, sz, dtypes.resolve(dtype or "float32"), devices.resolve(device))
