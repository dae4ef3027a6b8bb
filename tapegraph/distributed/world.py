"""`init`, and the `World` that it gives."""

import math
import numbers
import os
import platform
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from tapegraph import saving
from tapegraph.backend import devices, dtypes, nccl, recording
from tapegraph.backend.devices import CPU, Array
from tapegraph.distributed import buckets
from tapegraph.distributed import job as jobs
from tapegraph.engine.create import as_tensor, asarray
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.training import random
from tapegraph.nn.module import Module
from tapegraph.utils.errors import named
from tapegraph.utils.source import warn

Held = TypeVar("Held")

_MAX_UNCOMPARED = 1024  # calls between two comparisons of the ranks' weights


@named
def init(device: str | None = None, timeout: float = 1800) -> "World":
    """Join the processes that `mpiexec` or `srun` started, if any. Call it before making a tensor.

    Each rank gets one of its machine's GPUs as its default device, unless `device` or the default says
    otherwise, and rank 0's random state, so all build the same weights. A rank that fails ends the job,
    and so does one that keeps the others waiting for `timeout` seconds.

    >>> import tapegraph as tg
    >>> world = tg.distributed.init()
    >>> world.rank, world.size, world.shard([1, 2, 3])
    (0, 1, [1, 2, 3])
    """
    if not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise ValueError(f"expected a timeout of more than 0 seconds, got {timeout!r}")
    if (job := jobs.find(timeout)) is not None and device != CPU:
        devices.make_current(job.local_rank)
    devices.set_default_device(device := devices.resolve(device))
    if job is None:
        return World(None, device, None)
    if device != CPU:
        devices.make_current(int(device[5:]))
    random.set_rng_state(job.gather("init", random.get_rng_state())[0])
    return World(job, device, _communicator(job, device))


def _communicator(job: jobs.Job, device: str) -> nccl.Communicator | None:
    own = None if device == CPU else (platform.node(), devices.bus_id(device), nccl.library() is not None)
    cards = job.gather("init", own)
    if not any(cards):
        return None
    if None in cards:
        problem = devices.gpu_problem() if own is None else None
        raise RuntimeError(
            f"expected all ranks on GPUs or all on CPUs, but rank {cards.index(None)} is on a CPU"
            + (f" ({problem})" if problem else "")
        )
    if len(set(cards)) < len(cards):
        why = "some ranks share a GPU, which NCCL does not allow. Start one rank for each GPU"
    elif not all(has_nccl for *_, has_nccl in cards):
        why = f"NCCL is missing: {devices.what_to_install()}"
    else:
        return nccl.Communicator(job.rank, job.size, lambda value: job.gather("init", value)[0])
    if job.rank == 0:
        warn(f"distributed.init: gradients go through the host, since {why}")
    return None


class World:
    """This process's place among the ranks; `init` makes it. Every rank must make the same calls in order.

    `rank` is from 0 to `size` - 1, and `device` is this rank's. `backend` is "nccl" or "mpi", or None for a
    process that runs alone.
    """

    def __init__(self, _job: jobs.Job | None, _device: str, _nccl: nccl.Communicator | None) -> None:
        self._job, self._nccl, self.device = _job, _nccl, _device
        self.rank, self.size = (_job.rank, _job.size) if _job else (0, 1)
        self.backend = "nccl" if _nccl else "mpi" if _job else None
        self._compared: set[int] = set()  # the keys of the parameters that were found to be alike
        self._calls: Counter[int] = Counter()  # of average_gradients, by its first parameter's key

    @named
    def shard(self, *batches: Any) -> Any:
        """This rank's run of rows from a tensor, array or list, or a tuple of the same run from each.

        If the rows do not divide evenly, the first ranks get one more. The last may get none.
        """
        for batch in batches:
            if isinstance(batch, Mapping) or not (
                hasattr(batch, "__len__") and hasattr(batch, "__getitem__")
            ):
                raise TypeError(f"expected tensors, arrays or lists, got {type(batch).__name__}")
            if isinstance(batch, tuple) and any(hasattr(each, "shape") for each in batch):
                raise TypeError("expected each array as an argument, got a tuple of them; use shard(*batch)")
        if len(lengths := set(map(len, batches))) != 1:
            raise ValueError(f"expected batches of one length, got lengths {list(map(len, batches))}")
        each, extra = divmod(lengths.pop(), self.size)
        start, stop = (rank * each + min(rank, extra) for rank in (self.rank, self.rank + 1))
        shards = tuple(batch[start:stop] for batch in batches)
        return shards[0] if len(shards) == 1 else shards

    @named
    def average_gradients(self, model: Module | Iterable[Module | Tensor], count: float) -> None:
        """After backward, give a model, or a list of models or parameters, the whole batch's gradients.

        `count` is how many terms this rank's loss is the mean of, usually the length of its shard. A
        gradient that a rank lacks counts as 0, and one that all lack stays None.
        """
        parameters = _tensors(model)
        share = self._share("average_gradients", _outline(parameters), count)
        if self._job is None:
            return
        for p in () if share else parameters:
            p.grad = None  # the mean of nothing may be NaN
        is_new = any(p._key not in self._compared for p in parameters)
        calls = self._calls[parameters[0]._key] = self._calls[parameters[0]._key] + 1
        is_due = calls.bit_count() == 1 or not calls % _MAX_UNCOMPARED
        self._job.sum(
            votes := np.array([is_new, is_due, *(p.grad is not None for p in parameters)], np.int32)
        )
        if votes[:2].any():
            self._compare(self._job, parameters, is_first=bool(votes[0]))
        buckets.exchange([p for p, n in zip(parameters, votes[2:], strict=True) if n], share, self._add_up)

    @named
    def average(self, value: Operand, count: float = 1) -> Any:
        """The mean over the ranks of a loss or a score, weighted by `count`, as a float or a NumPy array."""
        values = as_tensor(value).numpy() if hasattr(value, "dtype") else np.asarray(value, np.float64)
        dtypes.require_real(values.dtype)
        share = self._share("average", str(values.shape), count)
        total = np.array(values if share else np.zeros(values.shape), np.float64, order="C")
        total *= share
        if self._job is not None:
            self._job.sum(total)
        return total if total.ndim else float(total)

    @named
    def broadcast(self, model: Held) -> Held:
        """Overwrite a model, a tensor, an array or a list of those with rank 0's. Returns its argument."""
        tensors = _tensors(model, is_state=True)
        self._meet("broadcast", _outline(tensors))
        if self._job is not None:
            for x in tensors:
                self._job.broadcast(host := np.array(devices.to_host(x._array), order="C"))
                x.assign(host)
        return model

    @named
    def save(self, path: str | os.PathLike[str], tree: Any) -> None:
        """`tg.save` on rank 0, which the others wait for. If it fails, every rank raises its error."""
        self._meet("save")
        failure = None
        try:
            if self.rank == 0:
                saving.save(path, tree)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            failure = error
        if self._job is not None:
            failure = self._job.gather("save", failure)[0]
        if failure is not None:
            raise failure

    @named
    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self._meet("barrier")

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device={self.device!r}, backend={self.backend!r})"

    def _meet(self, purpose: str, detail: str = "", number: float = 0) -> Array:
        # Ranks with uneven shards record at different steps, and NCCL needs all to replay or none.
        recording.refuse(f"world.{purpose}", "Capture the work before it and the work after it as two steps")
        return np.array([number]) if self._job is None else self._job.meet(purpose, detail, number)

    def _share(self, purpose: str, detail: str, count: Any) -> float:
        """This rank's part of the counts of all."""
        if isinstance(count, Tensor) or devices.is_array(count):
            count = count.item()
        if not (isinstance(count, numbers.Real) and 0 <= float(count) < math.inf):
            raise ValueError(f"expected a count of at least 0, such as len(x), got {count!r}")
        if not (total := self._meet(purpose, detail, float(count)).sum()):
            raise ValueError("expected a count above 0 on at least one rank")
        return float(count) / float(total)

    def _add_up(self, array: Array) -> Array:
        assert self._job is not None
        if self._nccl is not None and devices.device_of(array) == self.device:
            self._nccl.sum(array)
            return array
        self._job.sum(host := devices.to_host(array))
        return devices.to_device(host, devices.device_of(array))

    def _compare(self, job: jobs.Job, parameters: list[Tensor], is_first: bool) -> None:
        """Check that the ranks have the same weights.

        After the first time it only warns: unlike machines can differ in the last bit, which should end no
        run.
        """
        own = [zlib.crc32(devices.to_host(p._array).tobytes()) for p in parameters]
        first, *others = job.gather("average_gradients", own)
        for rank, theirs in enumerate(others, 1):
            if odd := [p for p, a, b in zip(parameters, first, theirs, strict=True) if a != b]:
                fault = f"a parameter of shape {odd[0].shape} differs between ranks 0 and {rank}"
                if is_first:
                    raise RuntimeError(f"{fault}. Call world.broadcast(model) before the first step")
                cure = "Give every rank the same optimizer state and rate, and clip after averaging"
                warn(f"average_gradients: the ranks are drifting apart: {fault}. {cure}")
                break
        self._compared.update(p._key for p in parameters)


def _tensors(given: Any, is_state: bool = False) -> list[Tensor]:
    """Return each tensor once, with buffers and raw arrays if state is asked for.

    A set is refused, since the ranks would not agree on its order.
    """
    is_one = isinstance(given, Module | Tensor | set | frozenset) or devices.is_array(given)
    tensors: list[Tensor] = []
    for each in given if isinstance(given, Iterable) and not is_one else [given]:
        if isinstance(each, Module):
            tensors += [*each.parameters(), *(each.buffers() if is_state else ())]
        elif isinstance(each, Tensor) or (is_state and devices.is_array(each)):
            tensors.append(each if isinstance(each, Tensor) else asarray(each))
        else:
            raise TypeError(f"expected a module, a tensor or a list of those, got {type(each).__name__}")
    if not tensors:
        raise ValueError("expected at least one tensor; model.parameters() can be gone through only once")
    return list(dict.fromkeys(tensors))


def _outline(tensors: list[Tensor]) -> str:
    return repr([(x._array.shape, x._array.dtype.kind, x._array.itemsize, x._device == CPU) for x in tensors])
