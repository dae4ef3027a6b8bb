"""Sequences of different lengths: padded to one length, or packed without the padding."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import CPU
from tapegraph.engine.create import as_tensor, tensor
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.indexing.selection import Selection
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays.creation import full
from tapegraph.ops.arrays.joining import concatenate
from tapegraph.ops.arrays.parts import Part, change, getitem
from tapegraph.utils.errors import named


class PackedSequence(NamedTuple):
    """The first elements of all the sequences, longest first, then the second ones, and so on.

    `batch_sizes` counts those of each step. The indices lead from the batch's order to that one, and back,
    and are None if the two are the same. All but `data` are on the CPU.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, device: str) -> Self:
        """The same sequences, with `data` on `device`."""
        return self._replace(data=self.data.to(device))


@named
def pad_sequence(
    sequences: Iterable[Operand],
    batch_first: bool = False,
    padding_value: float = 0,
    padding_side: str = "right",
) -> Tensor:
    """Sequences (length, ...) as one tensor (longest, N, ...), or (N, longest, ...) with `batch_first`.

    >>> import tapegraph as tg
    >>> tg.pad_sequence([[1, 2, 3], [4]], batch_first=True).tolist()
    [[1, 2, 3], [4, 0, 0]]
    """
    checks.require_choice(padding_side, "padding_side", ("left", "right"))
    rows, lengths = _joined(sequences)
    samples, times = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
    times += (lengths.max() - lengths[samples]) * (padding_side == "left")
    return _padded(rows, times, samples, (int(lengths.max()), len(lengths)), batch_first, padding_value)


@named
def pack_padded_sequence(
    x: Operand, lengths: Operand, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """x (T, N, ...), or (N, T, ...) with `batch_first`, without what lies past each sequence's length.

    A recurrent layer given the result never sees the padding. The lengths are at least 1, and may come in
    any order, whatever `enforce_sorted` says.
    """
    x, counts = as_tensor(x), tensor(lengths, device=CPU).data
    if x.ndim < 2:
        raise ValueError(
            f"expected an input {'(N, T, ...)' if batch_first else '(T, N, ...)'}, got {x.shape}"
        )
    longest, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    if counts.dtype not in dtypes.INTEGERS or counts.shape != (batch,) or not batch:
        raise ValueError(
            f"expected an integer length for each of the {batch} sequences in {x.shape} with "
            f"batch_first={batch_first}, got {counts.dtype} of shape {counts.shape}"
        )
    if (wrong := counts[(counts < 1) | (counts > longest)]).size:
        raise ValueError(f"expected lengths from 1 to {longest}, got {wrong[0]}")
    order = np.argsort(-counts.astype(np.int64), kind="stable")
    is_live = np.arange(counts.max())[:, None] < counts[order]
    times, ranks = np.nonzero(is_live)
    data = getitem(x, _selection(times, order[ranks], x.shape, x.device, batch_first))
    is_sorted = (order == np.arange(batch)).all()
    indices = [] if is_sorted else [Tensor(order), Tensor(np.argsort(order))]
    return PackedSequence(data, Tensor(is_live.sum(1)), *indices)


@named
def pack_sequence(sequences: Iterable[Operand], enforce_sorted: bool = True) -> PackedSequence:
    """`pad_sequence`, and then `pack_padded_sequence`."""
    members: list[Any] = list(sequences)
    return pack_padded_sequence(pad_sequence(members), [len(each) for each in members])


@named
def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_padded_sequence`: the padded tensor, and the lengths on the CPU."""
    sizes = np.array(batch_sizes_of(sequence))
    longest = len(sizes) if total_length is None else checks.count(total_length, "total_length", len(sizes))
    times, ranks = np.nonzero(np.arange(sizes[0]) < sizes[:, None])
    samples = ranks if sequence.sorted_indices is None else sequence.sorted_indices.to(CPU).data[ranks]
    padded = _padded(sequence.data, times, samples, (longest, int(sizes[0])), batch_first, padding_value)
    return padded, Tensor(np.bincount(samples))


def batch_sizes_of(sequence: PackedSequence) -> list[int]:
    """Return a packed sequence's `batch_sizes`, after checking them, since a kernel will trust them."""
    if not isinstance(sequence, PackedSequence):
        raise TypeError(f"expected a PackedSequence, got {type(sequence).__name__}")
    sizes = list(checks.integers(tensor(sequence.batch_sizes, device=CPU).data.tolist(), "a batch size"))
    if not sizes or sizes != sorted(sizes, reverse=True) or sizes[-1] < 1 or sum(sizes) != len(sequence.data):
        raise ValueError(
            f"expected positive batch sizes that never grow and sum to the {len(sequence.data)} rows, "
            f"got {sizes!r:.80}"
        )
    return sizes


def _joined(sequences: Iterable[Operand]) -> tuple[Tensor, Any]:
    members: Sequence[Any] = list(sequences)
    if not members or not all(getattr(each, "ndim", hasattr(each, "__len__")) for each in members):
        raise ValueError("expected at least one sequence, each with a length")
    filled = [each for each in members if len(each)] or members[:1]  # an empty list would count as floats
    if all(isinstance(each, list | tuple) for each in filled):  # one copy to the device, not one for each
        rows = as_tensor([item for each in filled for item in each])
    else:
        rows = concatenate(operands.tensors(*filled))
    return rows, np.array([len(each) for each in members])


def _selection(times: Any, samples: Any, shape: devices.Shape, device: str, batch_first: bool) -> Selection:
    with devices.use(device):
        return Selection((samples, times) if batch_first else (times, samples), shape, device, distinct=True)


def _padded(
    rows: Tensor, times: Any, samples: Any, lengths: tuple[int, int], batch_first: bool, value: float
) -> Tensor:
    shape = (*lengths[:: -1 if batch_first else 1], *rows.shape[1:])
    blank = full(shape, value, rows.dtype, rows.device)
    return change(blank, Part(_selection(times, samples, shape, rows.device, batch_first)), rows)
