"""Compiles the kernels that source.py writes, by llvmlite, and runs them on a pool of threads.

A kernel takes some microseconds, and waking a thread far longer. So the helpers wait in native code
(threads.ll) while kernels keep coming, and sleep in Python only after a pause.
"""

import ctypes
import functools
import importlib
import itertools
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend.common import address
from tapegraph.backend.dtypes import DType, int64
from tapegraph.compiler import families
from tapegraph.compiler.cpu import ir
from tapegraph.compiler.cpu.source import LENGTH, Source
from tapegraph.compiler.families import HOLE, Hole, Literals

INSTALL = 'pip install "tapegraph[cpu]"'
_WORTH_A_THREAD = 150_000  # the least `Source.cost` for each thread
_WORTH_OPTIMISING = 8000  # below this cost a kernel takes a microsecond or two anyway
_SPINS = 400  # times that a helper polls for work before it sleeps: about 0.2 ms

_next_number = itertools.count().__next__
_lock = threading.RLock()  # LLVM's context is not for two threads at once


def _binding() -> Any:
    return importlib.import_module("llvmlite.binding")


@functools.cache
def problem() -> str | None:
    """Return the reason why no loops can be compiled, or None if they can."""
    try:
        llvm = _binding()
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
    except (ImportError, OSError) as error:
        return "llvmlite is not installed" if getattr(error, "name", "") == "llvmlite" else str(error)
    return None if llvm.llvm_version_info >= (20,) else "llvmlite is older than 0.45"


def _machine(level: int) -> Any:
    """Return this processor, as a target for that level of optimisation."""
    llvm = _binding()
    name, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_default_triple().create_target_machine(name, features, opt=level, jit=True)


_kept_machine = functools.cache(_machine)


@functools.cache
def _engine() -> Any:
    """Return LLVM's execution engine, which holds all the compiled code. It needs a machine of its own."""
    return _binding().create_mcjit_compiler(_binding().parse_assembly(""), _machine(0))


@functools.cache
def vector_bytes() -> int:
    return 64 if _binding().get_host_cpu_features().get("avx512f") else 32


def _load(text: str, names: Sequence[str], is_optimised: bool = True) -> list[int]:
    """Compile a module, and return the addresses of those functions."""
    with _lock:
        llvm, machine, engine = _binding(), _kept_machine(2 * is_optimised), _engine()
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        if is_optimised:
            builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
            builder.getModulePassManager().run(module, builder)
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(module)))
        engine.finalize_object()
        return [engine.get_function_address(name) for name in names]


class Launch(NamedTuple):
    """A compiled kernel. Its words are the `header`, its arrays' addresses, and `numbers`."""

    kernel: int  # its address
    tasks: int
    cost: int
    arrays: int
    numbers: list[int]
    text: str
    task_size: int

    @property
    def threads(self) -> int:
        """The most that are worth using."""
        return min(self.tasks, self.cost // _WORTH_A_THREAD)

    @property
    def header(self) -> list[int]:
        return [self.kernel, self.tasks, self.threads, self.arrays + len(self.numbers)]

    def resized(self, length: int) -> "Launch":
        """Return it for another length, if it has one loop. The length is then its first number."""
        own, *others = self.numbers
        tasks, cost = -(-length // self.task_size), self.cost // own * length
        return self._replace(tasks=tasks, cost=cost, numbers=[length, *others])

    def run(self, addresses: list[int]) -> None:
        words = np.array([*self.header, *addresses, *self.numbers], np.int64)
        pool().run(start := address(words), start + words.nbytes, self.threads)


def prepare(sources: Sequence[Source]) -> list[Launch]:
    own = [tuple(map(_literal, source.holes)) for source in sources]
    kinds = [
        (x.body, x.declared, x.cost > _WORTH_OPTIMISING, len(x.inputs), x.output_count, *map(_dtype, x.holes))
        for x in sources
    ]
    launches = []
    for source, family, literals in zip(sources, kinds, families.shared(kinds, own), strict=True):
        kernel, text = _compiled(family, literals)
        numbers = [
            _word(hole) for hole, literal in zip(source.holes, literals, strict=True) if literal is None
        ]
        arrays = len(source.inputs) + source.output_count
        launches.append(Launch(kernel, source.tasks, source.cost, arrays, numbers, text, source.task_size))
    return launches


def _dtype(hole: Hole) -> DType:
    return int64 if hole.type == LENGTH else np.dtype(hole.type)


def _literal(hole: Hole) -> str | None:
    return None if hole.type == LENGTH else ir.literal(hole.value, _dtype(hole))


def _word(hole: Hole) -> int:
    return int.from_bytes(np.asarray(hole.value, _dtype(hole)).tobytes(), "little", signed=True)


@functools.cache  # machine code cannot be unloaded, so forgetting it would free little
def _compiled(family: Any, literals: Literals) -> tuple[int, str]:
    body, declared, is_optimised, inputs, outputs, *types = family
    first, *texts = body.split(HOLE)
    names = [literal or f"%number{n}" for n, literal in enumerate(literals)]
    words = [*[(f"%x{n}", "ptr") for n in range(inputs)], *[(f"%y{n}", "ptr") for n in range(outputs)]]
    words += [(x, ir.TYPES[kind]) for x, kind in zip(names, types, strict=True) if x[0] == "%"]
    loads = [
        f"  {name}.at = getelementptr i64, ptr %words, i64 {n}\n  {name} = load {kind}, ptr {name}.at"
        for n, (name, kind) in enumerate(words)
    ]
    body = first + "".join([name + text for name, text in zip(names, texts, strict=True)])
    with _lock:
        name = f"kernel{_next_number()}"
        head = f"define void @{name}(ptr %words, i64 %first, i64 %last) {ir.ATTRIBUTES} {{"
        text = "\n".join([head, *loads, body, "  ret void", "}", *declared, ""])
        return _load(text, [name], is_optimised)[0], re.sub(name, "kernel", text, count=1)


def thread_count() -> int:
    """Return how many threads a kernel may use: `OMP_NUM_THREADS`, or else this process's cores."""
    named = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(named)) if named.isdecimal() else cores


class _Pool:
    def __init__(self) -> None:
        give_way = (
            ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
        )
        _binding().add_symbol("give_way", ctypes.cast(give_way, ctypes.c_void_p).value)
        run, help = _load(Path(__file__).with_name("threads.ll").read_text(encoding="utf-8"), ["run", "help"])
        self._run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(run)
        self._help = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(help)
        self.reset()

    def reset(self) -> None:
        self._threads, self._in_use = thread_count(), threading.Lock()
        self._words = np.zeros(32 + 16 * self._threads, np.int64)
        self._address = address(self._words)
        self._alarms: list[threading.Lock] = []  # one for each helper, which sleeps while it is locked

    def _helper(self, number: int, alarm: threading.Lock) -> None:
        while alarm.acquire():
            self._help(self._address, number, _SPINS)

    def run(self, start: int, stop: int, threads: int) -> None:
        threads = min(threads, self._threads)
        if threads < 2 or self._in_use.locked():  # then another of Python's threads has the helpers
            self._run(0, 1, start, stop)
            return
        with self._in_use:
            while len(self._alarms) < threads - 1:
                self._alarms.append(alarm := threading.Lock())
                threading.Thread(target=self._helper, args=(len(self._alarms), alarm), daemon=True).start()
            for alarm in self._alarms[: threads - 1]:
                if alarm.locked():
                    alarm.release()
            self._run(self._address, threads, start, stop)


@functools.cache
def pool() -> _Pool:
    made = _Pool()
    if hasattr(os, "register_at_fork"):  # a child has none of the threads
        os.register_at_fork(after_in_child=made.reset)
    return made
