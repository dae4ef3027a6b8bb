"""The processes that `mpiexec` or `srun` started, as MPI joins them. No fault of one leaves the rest waiting.

Each exchange begins with a meeting, at which every rank says what it has come for. So ranks that disagree,
or one that has ended, are an error, where MPI would hang or add up unrelated bytes.
"""

import atexit
import faulthandler
import functools
import math
import os
import sys
import time
import zlib
from typing import Any

import numpy as np

from tapegraph.backend.devices import Array

INSTALL = 'pip install "tapegraph[mpi]"'

# The variables that MPICH and its derivatives, Open MPI, srun and torchrun set.
_SIZES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"
_RANKS_PROCESS = "TAPEGRAPH_RANK_PID"
_GREETING = np.dtype([("purpose", "S24"), ("detail", "u8"), ("number", "f8")])
_ENDING = "exit"
_MAX_ELEMENTS = 2**30  # before MPI 4, a count is an int
_BUSY_SECONDS, _NAP, _LONGEST_START = 0.05, 0.001, 86_400

_joined: "Job | None" = None


def find(timeout: float) -> "Job | None":
    """This process's job, or None if it runs alone."""
    global _joined
    if os.environ.get(_RANKS_PROCESS, str(os.getpid())) != str(os.getpid()):
        return None  # a rank's child inherits the launcher's variables, but not its connection
    if (job := _joined or _join(timeout)) is not None:
        _joined, job.timeout, os.environ[_RANKS_PROCESS] = job, timeout, str(os.getpid())
    return job


def _join(timeout: float) -> "Job | None":
    sizes = {name: int(text) for name in _SIZES if (text := os.environ.get(name, "")).isdecimal()}
    # Launchers other than MPI's also start single tasks, for which it may not be set up.
    variable = next((name for name, size in sizes.items() if size > 1 or name in _SIZES[:2]), None)
    if variable is None and "mpi4py.MPI" not in sys.modules:
        return None
    size = sizes[variable] if variable else 1
    # MPI starts by waiting for every rank, and Python cannot interrupt that if one has already failed.
    faulthandler.dump_traceback_later(min(timeout, _LONGEST_START), file=2, exit=True)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter if there is no MPI library
        if size == 1:
            return None
        raise RuntimeError(
            f"running as {size} processes needs mpi4py and an MPI library: {INSTALL}"
        ) from error
    finally:
        faulthandler.cancel_dump_traceback_later()
    if variable and MPI.COMM_WORLD.size != size:
        raise RuntimeError(
            f"{variable} says that there are {size} processes, but MPI sees {MPI.COMM_WORLD.size}, so they "
            "would train apart. Use the mpiexec of the MPI that mpi4py loads, or srun --mpi=pmi2 or pmix"
        )
    return Job(MPI)


class Job:
    """MPI's collectives, on row-major host arrays. Every rank must make the same calls in the same order."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._ranks = mpi, mpi.COMM_WORLD.Dup()  # apart from the user's own messages
        self.rank: int = self._ranks.rank
        self.size: int = self._ranks.size
        machine = self._ranks.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = machine.rank
        machine.Free()
        self.timeout = math.inf
        self._unfinished: object = None  # memory that MPI may yet write
        if self.size > 1:
            sys.excepthook = functools.partial(self._fail, sys.excepthook)
            atexit.register(self._end)

    def meet(self, purpose: str, detail: str = "", number: float = 0) -> Array:
        """Each rank's `number`, once all have come. `detail` describes the arguments, which must match."""
        greetings = self._greet(purpose, detail, number, self.timeout)
        for rank, (theirs, _, _) in enumerate(greetings.tolist()):
            if theirs.decode() != purpose:
                doing = "has ended" if theirs.decode() == _ENDING else f"called {theirs.decode()} instead"
                raise RuntimeError(f"rank {rank} {doing}. Every rank must make the same calls, in one order")
        if others := np.flatnonzero(greetings["detail"] != greetings["detail"][self.rank]).tolist():
            raise ValueError(
                f"expected the same shapes and dtypes on every rank, but rank {others[0]} has others than "
                f"rank {self.rank}"
            )
        return greetings["number"]

    def gather(self, purpose: str, value: Any) -> list[Any]:
        """Each rank's small Python value."""
        self.meet(purpose)
        values: list[Any] = self._ranks.allgather(value)
        return values

    def sum(self, array: Array) -> None:
        """Sum an array over the ranks, in place. Call `meet` first."""
        for piece in _pieces(array):
            self._wait(lambda x: self._ranks.Iallreduce(self._mpi.IN_PLACE, x), piece, self.timeout)

    def broadcast(self, array: Array) -> None:
        """Overwrite an array with rank 0's. Call `meet` first."""
        for piece in _pieces(array.reshape(-1).view(np.uint8)):
            self._wait(self._ranks.Ibcast, piece, self.timeout)

    def _greet(self, purpose: str, detail: str, number: float, timeout: float) -> Array:
        greetings = np.zeros(self.size, _GREETING)
        greetings[self.rank] = purpose, zlib.crc32(detail.encode()), number
        start = functools.partial(self._ranks.Iallgather, self._mpi.IN_PLACE)
        self._wait(start, greetings.view(np.uint8), timeout, may_nap=True)
        return greetings

    def _wait(self, start: Any, memory: Array, timeout: float, may_nap: bool = False) -> None:
        """Wait for a request. MPI moves data only while it is polled, so only a meeting may sleep."""
        if self._unfinished is not None:
            raise RuntimeError("an earlier exchange was cut short, so the ranks are out of step")
        self._unfinished = memory
        request, began = start(memory), time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - began) > timeout:
                raise TimeoutError(
                    f"rank {self.rank} has waited {timeout:g} s for the others, so one is stuck or dead. "
                    "If it may take that long, give distributed.init a longer timeout"
                )
            if may_nap and waited > _BUSY_SECONDS:
                time.sleep(_NAP)
        self._unfinished = None

    def _fail(self, report: Any, *exception: Any) -> None:
        print(f"rank {self.rank} of {self.size} failed:", file=sys.stderr)
        report(*exception)
        self._abort()

    def _end(self) -> None:
        """Tell each meeting that this rank has ended, until all have. The others may work on for hours."""
        if self._mpi.Is_finalized():
            return
        try:
            while (self._greet(_ENDING, "", 0, math.inf)["purpose"] != _ENDING.encode()).any():
                pass
        except (RuntimeError, KeyboardInterrupt):
            self._abort()

    def _abort(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(_BUSY_SECONDS * 4)  # a launcher drops the output that it has not yet passed on
        if not self._mpi.Is_finalized():
            self._mpi.COMM_WORLD.Abort(1)


def _pieces(array: Array) -> list[Array]:
    flat = array.reshape(-1)
    return [flat[start : start + _MAX_ELEMENTS] for start in range(0, flat.size, _MAX_ELEMENTS)]
