"""A recurrent layer's pass along packed sequences: a matrix product and one kernel a step.

A step owns the rows between two neighbouring *edges*. Those belong to the first sequences of the batch, so
the state of a sequence that has ended, or not yet begun, stays as it is. A state is [h], or an LSTM's [h, c].

A GPU takes the steps in *runs*, each of which is one CUDA graph once it has been seen before. A run's length
is a power of two, its products are for a rounded number of sequences, and its kernels read their arrays and
edges from a table. So a few graphs serve sequences of any lengths.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import blas, launcher, repeats, sending
from tapegraph.backend.common import power_of_two
from tapegraph.backend.devices import Array, xp_of
from tapegraph.backend.launcher import Kernel
from tapegraph.kernels.training.recurrent_twins import STEPS

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}  # in the order of the kinds in recurrent.cu

_MAX_STEPS = 64  # in one run
_MAX_WORK = 2**33  # multiplications in one run, which then keeps a GPU busy while the host starts the next
_MIN_ROW_UNIT = 32
_TABLE_WORDS = 256
_ALIGNMENT = 64  # elements
# A small product leaves most of a GPU idle, so its sums are cut into parts, which the next kernel adds.
_MAX_PARTS, _MIN_TERMS, _MAX_PARTIAL_SUMS = 16, 128, 2**19


class Layer(NamedTuple):
    """What both passes need. Its arrays are row-major, and have one dtype of 32 or 64 bits."""

    kind: str
    weight: Array
    edges: Sequence[int]  # in the order of the forward pass
    batch: int
    tf32: bool = False


class Saved(NamedTuple):
    """What backward needs of each row. See recurrent.cu."""

    gates: Array
    before: Array
    memory: Array


def forward(
    layer: Layer, gates: Array, bias: Array | None, first: Sequence[Array | None]
) -> tuple[Array, list[Array], Saved]:
    """Run the steps, and return the outputs, the last state and what backward needs.

    `gates` holds the input's projections, and is overwritten. None stands for zeros.
    """
    kind, weight, edges, _, tf32 = layer
    xp, shape, state = xp_of(gates), (len(gates), weight.shape[1]), _new_state(layer, first)
    y, before = xp.empty(shape, gates.dtype), xp.empty(shape, gates.dtype)
    saved = Saved(gates, before, xp.empty(shape if GATES[kind] > 1 else 0, gates.dtype))
    if launcher.launches(gates):
        _launch(layer, False, first, state, [bias, y, *saved, None, None])
        return y, state, saved
    for rows, h, c in _steps_on_host(edges, state):
        hidden = blas.matmul(h, weight.T, tf32)
        if bias is not None:
            hidden += bias
        STEPS[kind][0](hidden, y[rows], gates[rows], before[rows], saved.memory[rows], h, c)
    return y, state, saved


def backward(
    layer: Layer, gy: Array | None, saved: Saved, to_last: Sequence[Array | None]
) -> tuple[Array, Array, list[Array]]:
    """Return the gradients of the input's and the hidden state's projections, and of the first state."""
    kind, weight, edges, _, tf32 = layer
    (gates, before, memory), to_state = saved, _new_state(layer, to_last)
    to_input = xp_of(gates).empty(gates.shape, gates.dtype)
    to_hidden = xp_of(gates).empty(gates.shape, gates.dtype) if kind == "gru" else to_input
    if launcher.launches(gates):
        _launch(layer, True, to_last, to_state, [None, gy, *saved, to_input, to_hidden])
        return to_input, to_hidden, to_state
    for rows, gh, gc in _steps_on_host(edges[::-1], to_state):
        given = 0 if gy is None else gy[rows], gates[rows], before[rows], memory[rows]
        STEPS[kind][1](*given, gh, gc, to_input[rows], to_hidden[rows])
        gh += blas.matmul(to_hidden[rows], weight, tf32)
    return to_input, to_hidden, to_state


def _new_state(layer: Layer, first: Sequence[Array | None]) -> list[Array]:
    """Return the arrays that a pass works in. On a GPU, a kernel fills them."""
    weight, shape = layer.weight, (layer.batch, layer.weight.shape[1])
    if launcher.launches(weight):
        return [type(weight)(shape, weight.dtype) for _ in first]
    return [np.zeros(shape, weight.dtype) if each is None else each.copy() for each in first]


def _steps_on_host(edges: Sequence[int], state: list[Array]) -> list[tuple[slice, Array, Array]]:
    """Return the rows of each step, and its part of h and of c, which is h again if there is none."""
    ends = map(sorted, itertools.pairwise(edges))
    return [(slice(a, b), state[0][: b - a], state[-1][: b - a]) for a, b in ends]


def _launch(
    layer: Layer, is_back: bool, first: Sequence[Array | None], state: list[Array], others: list[Array | None]
) -> None:
    """Launch a whole pass. The last three arguments are the arrays of a `Table`."""
    kind, weight, edges, batch, tf32 = layer
    edges, absent = edges[::-1] if is_back else edges, [None] * (2 - len(state))
    addresses = repeats.addresses([*first, *absent, *state, *absent, *others])
    terms, sums = weight.shape if is_back else weight.shape[::-1]
    while batch and len(edges) > 1:
        count, rows, parts = _next_run(edges, terms, sums)
        elements = rows * (terms + parts * sums) + _ALIGNMENT
        scratch = repeats.scratch(weight, _TABLE_WORDS + -(-elements * weight.itemsize // 8))
        sending.send(np.array([batch, *addresses, *edges[: count + 1]], np.uint64), scratch)
        repeats.run(_launch_run, (scratch, weight), kind, is_back, count, rows, parts, tf32)
        edges, addresses[:2] = edges[count:], addresses[2:4]  # the next run begins with this one's state


def _next_run(edges: Sequence[int], terms: int, sums: int) -> tuple[int, int, int]:
    """Return the first run's number of steps, and the rows and the parts of its products."""
    count = min(_MAX_STEPS, power_of_two(len(edges)) // 2)
    while True:  # the steps only grow or only shrink, so the largest is at one end
        rows = max(abs(edges[1] - edges[0]), abs(edges[count] - edges[count - 1]))
        if count == 1 or count * rows * terms * sums <= _MAX_WORK:
            break
        count //= 2
    whole = power_of_two(rows)
    unit = min(whole, max(_MIN_ROW_UNIT, whole // 16))  # a large batch grows by at most an eighth
    rows, parts = -(-rows // unit) * unit, math.gcd(_MAX_PARTS, terms // 4 if terms % 4 == 0 else 1)
    while parts > 1 and (terms < parts * _MIN_TERMS or parts * rows * sums > _MAX_PARTIAL_SUMS):
        parts //= 2
    return count, rows, parts


def _launch_run(
    scratch: Array, weight: Array, kind: str, is_back: bool, count: int, rows: int, parts: int, tf32: bool
) -> None:
    """Launch `count` steps. `scratch` holds the table, and then a product's factor and its result."""
    table, room = scratch[:_TABLE_WORDS], scratch[_TABLE_WORDS:].view(weight.dtype)
    (terms, sums), width = weight.shape if is_back else weight.shape[::-1], weight.shape[1]
    factor, start = room[: rows * terms], -(-rows * terms // _ALIGNMENT) * _ALIGNMENT
    product = room[start : start + parts * rows * sums].reshape(parts, rows, sums)
    left = factor.reshape(rows, parts, -1).transpose(1, 0, 2)
    right = weight.reshape(parts, -1, sums) if is_back else weight.reshape(sums, parts, -1).transpose(1, 2, 0)
    options: dict[str, Any] = {"out": factor, "size": rows * width}
    _BEGIN(table, width, **options)
    options |= {"Kind": list(GATES).index(kind), "Parts": parts}
    for number in range(count):
        if is_back:
            _STEP_BACK(table, product, number, number - 1, width, **options)
        blas.matmul_into((left, right, product), tf32)
        if not is_back:
            _STEP(table, product, number, width, **options)
    if is_back:
        _STEP_BACK(table, product, -1, count - 1, width, **options)


_SOURCE = Path(__file__).with_suffix(".cu")
_BEGIN, _STEP, _STEP_BACK = (Kernel(_SOURCE, name) for name in ("begin", "step", "step_back"))
