"""Recurrent layers and their cells. A state is h, or (h, c) for an LSTM, and starts at zero unless given."""

import math
from typing import Any

from tapegraph.backend.dtypes import DTypeLike
from tapegraph.engine.create import as_tensor
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.training.recurrent import GATES
from tapegraph.nn import init
from tapegraph.nn.base import Layer, blank
from tapegraph.ops import checks
from tapegraph.ops.arrays import random
from tapegraph.ops.arrays.joining import concatenate, stack
from tapegraph.ops.networks import recurrent
from tapegraph.ops.networks.packing import PackedSequence, batch_sizes_of
from tapegraph.ops.networks.recurrent import State, Weights
from tapegraph.ops.precision import mixes
from tapegraph.utils.errors import BAD_INPUT, name_error


class _Recurrent(Layer):
    _kind: str
    _first_suffix = ""
    proj_size = 0

    def _set_sizes(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size, self.hidden_size, self.bias = (
            input_size,
            checks.count(hidden_size, "hidden_size"),
            bias,
        )

    def _set_nonlinearity(self, nonlinearity: str) -> None:
        checks.require_choice(nonlinearity, "nonlinearity", ("tanh", "relu"))
        self.nonlinearity = self._kind = nonlinearity

    def _create(self, suffix: str, inputs: int, device: str | None, dtype: DTypeLike) -> None:
        rows = GATES[self._kind] * self.hidden_size
        bias = (rows,) if self.bias else None
        projection = (self.proj_size, self.hidden_size) if self.proj_size else None
        shapes = (rows, inputs), (rows, self.proj_size or self.hidden_size), bias, bias, projection
        for name, shape in zip(Weights._fields, shapes, strict=True):
            if shape is not None:
                self.register_parameter(name + suffix, blank(shape, device, dtype))

    def reset_parameters(self) -> None:
        """Draw the weights and biases again, uniformly within 1 / sqrt(hidden_size) of 0."""
        for x in self.parameters(recurse=False):
            init.uniform_(x, -1 / math.sqrt(self.hidden_size), 1 / math.sqrt(self.hidden_size))

    def _weights(self, suffix: str) -> Weights:
        return Weights._make(getattr(self, name + suffix, None) for name in Weights._fields)

    def forward(self, x: Any, hx: Any = None) -> Any:
        try:
            return self._run(x, hx)
        except BAD_INPUT as error:
            name_error(error, type(self).__name__, replace=True)
            raise

    def _run(self, x: Any, hx: Any) -> Any:
        raise NotImplementedError

    def _input(self, x: Operand, *leading: str) -> Tensor:
        """Return the input, after checking that it has one of these sets of axes before its features."""
        weight = getattr(self, "weight_ih" + self._first_suffix)
        x = as_tensor(x, weight.device)
        checks.require_weights(x, weight, None)
        if x.ndim - 1 not in map(len, leading) or x.shape[-1] != self.input_size:
            shapes = (
                f"({', '.join([*axes, str(self.input_size)])}{'' if axes else ','})" for axes in leading
            )
            raise ValueError(f"expected an input {' or '.join(shapes)}, got {x.shape}")
        return x

    def _first_state(self, hx: Any, leading: tuple[int, ...], x: Tensor) -> State:
        widths = [self.proj_size or self.hidden_size] + ([self.hidden_size] if self._kind == "lstm" else [])
        shapes = [(*leading, width) for width in widths]
        if hx is None:
            return [None] * len(shapes)
        if len(shapes) == 2 and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"expected the state as a pair (h, c), got {type(hx).__name__}")
        if len(shapes) == 1 and isinstance(hx, tuple):
            raise TypeError("expected the state as one tensor, got a tuple")
        state = [as_tensor(each, x.device) for each in (hx if len(shapes) == 2 else [hx])]
        for name, each, shape in zip("hc", state, shapes, strict=False):
            if each.shape != shape:
                raise ValueError(f"expected a state {name} of shape {shape}, got {each.shape}")
            if each.dtype != x.dtype and not mixes(each.dtype, x.dtype):
                raise TypeError(f"expected a state {name} of the weight's dtype, {x.dtype}, got {each.dtype}")
        return state


def _indexed(state: State, index: Any) -> State:
    """Index each tensor of a state. An index of None leaves them as they are."""
    return state if index is None else [each if each is None else each[index] for each in state]


def _bundled(state: State) -> Any:
    return tuple(state) if len(state) == 2 else state[0]


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self._create("", input_size, device, dtype)
        self.reset_parameters()

    def _run(self, x: Any, hx: Any) -> Any:
        x = self._input(x, "N", "")
        state = self._first_state(hx, x.shape[:-1], x)
        rows, added, removed = (x, None, None) if x.ndim == 2 else (x[None], (None,), 0)
        _, last = recurrent.run(
            self._kind, rows, _indexed(state, added), self._weights(""), [len(rows)], False
        )
        return _bundled(_indexed(last, removed))


class LSTMCell(_Cell):
    """One step of an `LSTM`: from x (N, input_size) and (h, c), the next (h, c). N may be left out."""

    _kind = "lstm"


class GRUCell(_Cell):
    """One step of a `GRU`: from x (N, input_size) and h, the next h. N may be left out."""

    _kind = "gru"


class RNNCell(_Cell):
    """One step of an `RNN`: from x (N, input_size) and h, the next h. N may be left out."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class _Layers(_Recurrent):
    _first_suffix = "_l0"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        checks.require_probability(dropout, "dropout")
        self.num_layers, self.batch_first = checks.count(num_layers, "num_layers"), batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            for suffix in suffixes:
                inputs = len(suffixes) * (self.proj_size or hidden_size) if layer else input_size
                self._create(suffix, inputs, device, dtype)
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """Does nothing. Code written for PyTorch calls it."""

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + bool(self.bidirectional)]

    def _run(self, x: Any, hx: Any) -> Any:
        count = self.num_layers * len(self._suffixes(0))
        if isinstance(x, PackedSequence):
            rows, sizes = self._input(x.data, "R"), batch_sizes_of(x)
            state = _reordered(self._first_state(hx, (count, sizes[0]), rows), x.sorted_indices)
            y, state = self._through(rows, state, sizes)
            return x._replace(data=y), _bundled(_reordered(state, x.unsorted_indices))
        x = self._input(x, "NT" if self.batch_first else "TN", "T")
        swaps = self.batch_first and x.ndim == 3
        x = x.swapaxes(0, 1) if swaps else x
        if not len(x):
            raise ValueError("expected at least one step, got none")
        batch, state = math.prod(x.shape[1:-1]), self._first_state(hx, (count, *x.shape[1:-1]), x)
        state = state if x.ndim == 3 else _indexed(state, (slice(None), None))
        y, state = self._through(x.reshape(len(x) * batch, self.input_size), state, [batch] * len(x))
        y = y.reshape(*x.shape[:-1], y.shape[-1])
        return y.swapaxes(0, 1) if swaps else y, _bundled(
            state if x.ndim == 3 else _indexed(state, (slice(None), 0))
        )

    def _through(self, x: Tensor, first: State, sizes: list[int]) -> tuple[Tensor, State]:
        lasts: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:
                x = random.dropout(x, self.dropout)
            outputs = []
            for direction, suffix in enumerate(self._suffixes(layer)):
                state = _indexed(first, len(lasts))
                y, last = recurrent.run(self._kind, x, state, self._weights(suffix), sizes, bool(direction))
                outputs.append(y)
                lasts.append(last)
            x = concatenate(outputs, -1) if self.bidirectional else outputs[0]
        return x, [stack(each) for each in zip(*lasts, strict=True)]


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else _indexed(state, (slice(None), order))


class LSTM(_Layers):
    """Long short-term memory. `output, (h, c) = lstm(x)`, or `lstm(x, (h, c))`.

    x is (T, N, input_size), or (N, T, input_size) with `batch_first`, or without N, or a `PackedSequence`.
    The output has that form, with the last layer's h at each step, both directions side by side. A state is
    (layers * directions, N, size), after each sequence's own last step. `dropout` acts between layers, and
    `proj_size` projects h to a smaller size.
    """

    _kind = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        if checks.count(proj_size, "proj_size", 0) and proj_size >= hidden_size:
            raise ValueError(f"expected a proj_size below hidden_size, {hidden_size}, got {proj_size}")
        self.proj_size = proj_size
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device, dtype
        )


class GRU(_Layers):
    """Gated recurrent units. `output, h = gru(x)`, or `gru(x, h)`, with the shapes of `LSTM`."""

    _kind = "gru"


class RNN(_Layers):
    """Elman's network. `output, h = rnn(x)`, or `rnn(x, h)`, with the shapes of `LSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DTypeLike = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device, dtype
        )
