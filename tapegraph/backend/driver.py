"""Compiles our CUDA and hands it to the driver. It also finds room and handles for the libraries."""

import functools
import os
import re
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tapegraph.backend import devices, recording, signature
from tapegraph.backend.binding import Binding
from tapegraph.backend.devices import Array
from tapegraph.backend.plans import Operands

# A function of the operands. An elementwise kernel's may also be given another shape for its outputs, and the
# number of their elements.
Launch: TypeAlias = Callable[..., list[Array]]
R = TypeVar("R")

PRELUDE = Path(__file__).with_name("prelude.cuh")
OPTIONS = ("--std=c++17",)
_SPARE_BYTES = 2**28  # that a library or a new kernel may need from the driver

_idle_handles: dict[tuple[object, int], list[int]] = {}  # by what creates them, and the device


class CompileError(RuntimeError):
    def __init__(self, name: str, log: str) -> None:
        super().__init__(f"kernel {name} does not compile:\n{log.strip()}")
        self.log = log


class Function:
    """A `__global__` function of a CUDA source, which is compiled once for each device and instance.

    A planner can use one directly. `launcher.Kernel` adds a twin for the CPU, and takes strided arrays.
    """

    def __init__(self, source: str, name: str | None = None, options: tuple[str, ...] = ()) -> None:
        self.source, self.signature, self._options = source, signature.parse(source, name), options
        self.name = self.signature.name  # for errors
        self._compiled: dict[tuple[str, str], Any] = {}

    def plan(
        self,
        operands: Operands,
        args: Sequence[Any] | None = None,
        *,
        shape: Any = None,
        size: int | None = None,
        block: int = 256,
        template: Mapping[str, Any] | None = None,
        per_thread: int = 1,
        outs: int = 0,
    ) -> Launch:
        """Return a plan that allocates the outputs and launches. The options are those of `launcher.Kernel`.

        `args` is the function's arguments, if those are not just the operands. It begins with one for each
        operand, where an array may be any row-major view of that operand's memory. The rest are constants.
        `per_thread` is how many elements a thread owns, for a launch that is given another shape.
        With `outs`, that many of the last operands are the outputs, which `args` leaves out.
        """
        count = len(operands) - outs
        args, targets = operands[:count] if args is None else args, operands[count:]
        bound = Binding(self.signature, self.name, args, targets, shape, size, block, template or {})
        bound.numbers = [each for each in bound.numbers if each.position < count]
        bound.arrays = [(i if i < count else i - len(args) + count, cell) for i, cell in bound.arrays]
        bound.per_thread = per_thread
        return self.plan_bound(bound, operands, (*args[:count], *targets))

    def plan_bound(self, bound: Binding, operands: Operands, args: Sequence[Any]) -> Launch:
        """Return the plan for arguments that have been checked."""
        if (needed := _needed.get()) is not None:  # the plan will be thrown away
            needed.append((self, *bound.instance))
            return lambda *_: []
        return _make_launch(self.compile(*bound.instance), bound, operands, args)

    def compile(self, device: str, instance: str) -> Any:
        """Return an instance such as `scale<float>`, which is compiled on the current device if it is new."""
        if (device, instance) not in self._compiled:
            program = PRELUDE.read_text(encoding="utf-8") + self.source
            self._compiled[device, instance] = _compile(program, instance, self._options)
        return self._compiled[device, instance]


Instance: TypeAlias = tuple[Function, str, str]  # with the device, and a name such as `scale<float>`
_needed: ContextVar[list[Instance] | None] = ContextVar("needed", default=None)


def compile_together(instances: Iterable[Instance]) -> None:
    """Compile those that are new on all cores, if that is safe. Otherwise each waits for its first use."""

    def compile_there(instance: Instance) -> None:
        function, device, name = instance
        with devices.use(device):
            function.compile(device, name)

    new = {each for each in instances if each[1:] not in each[0]._compiled}
    if len(new) > 1 and not recording.capturing():  # whose stream another thread must not disturb
        with ThreadPoolExecutor(min(len(new), os.cpu_count() or 1)) as pool:
            list(pool.map(compile_there, new))


def plan_together(planner: Callable[[], R]) -> R:
    """Call a planner of many launches, after a first call that finds the kernels to compile together.

    The planner must launch nothing itself.
    """
    needed: list[Instance] = []
    token = _needed.set(needed)
    try:
        planner()
    finally:
        _needed.reset(token)
    compile_together(needed)
    return planner()


def _make_launch(kernel: Any, bound: Binding, operands: Operands, args: Sequence[Any]) -> Launch:
    """Return a function that writes its operands into the binding's cells, and calls the driver.

    `RawKernel` would convert every argument each time, which doubles the cost of a launch.
    """
    import cupy

    cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())  # a new thread has no context yet
    pointers = np.array([cell.ctypes.data for cell in bound.cells], np.uint64)
    reads = tuple([(i, args[i].data.ptr - operands[i].data.ptr) for i, _ in bound.arrays])
    names = {
        **{"allocate": cupy.ndarray, "stream": cupy.cuda.get_current_stream, "bound": bound},
        **{
            "launch": cupy.cuda.driver.launchKernel,
            "function": kernel.kernel.ptr,
            "kept": (kernel, pointers),
        },
        **{"parameters": pointers.ctypes.data, "size": bound.cells[-1].data, "per_thread": bound.per_thread},
        **{"usual_grid": bound.grid[0], "block": bound.block[0]},
    }
    for n, (_, cell) in enumerate(bound.arrays):
        names[f"input{n}"] = cell.data
    for n, (cell, shape, dtype) in enumerate(bound.to_allocate):
        names |= {f"output{n}": cell.data, f"shape{n}": shape, f"dtype{n}": dtype}
    code = _launch_code(reads, len(bound.to_allocate), bool(bound.numbers))
    return types.FunctionType(code, names, argdefs=((), 0))


@functools.lru_cache(maxsize=1024)
def _launch_code(reads: tuple[tuple[int, int], ...], outputs: int, has_numbers: bool) -> types.CodeType:
    """Return the code of a `Launch`, given each array's position and offset. Loops would be slower."""
    lines = [
        "def launch_kernel(given, shape, elements):",
        *(["bound.store_numbers(given)"] if has_numbers else []),
        *(f"input{n}[0] = given[{i}].data.ptr{f' + {by}' if by else ''}" for n, (i, by) in enumerate(reads)),
        *(f"output{n}[0] = (y{n} := allocate(shape or shape{n}, dtype{n})).data.ptr" for n in range(outputs)),
        "if elements: size[0] = threads = elements // per_thread",
        "grid = (threads - 1) // block + 1 if elements else usual_grid",
        "launch(function, grid, 1, 1, block, 1, 1, 0, stream().ptr, parameters, 0)",
        f"return [{', '.join(f'y{n}' for n in range(outputs))}]",
    ]
    defined: dict[str, Any] = {}
    exec(compile("\n    ".join(lines), __file__, "exec"), defined)
    return defined["launch_kernel"].__code__  # type: ignore[no-any-return]


def _compile(program: str, expression: str, options: tuple[str, ...]) -> Any:
    import cupy

    make_room()
    # CuPy's cache on disk serves only a kernel whose name it need not look up.
    names = (
        None
        if re.search(rf'extern "C" __global__ [^;{{]*\b{re.escape(expression)}\(', program)
        else [expression]
    )
    module = cupy.RawModule(code=program, options=(*OPTIONS, *options), name_expressions=names)
    try:
        return module.get_function(expression)
    except cupy.cuda.compiler.CompileException as error:
        raise CompileError(expression, error.get_message()) from None


def read(path: Path) -> str:
    """Return a source file with its neighbours included, and its lines numbered as in the files."""
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        included = "#include" in line and re.match(r'\s*#include\s+"(.+?)"', line)
        if included and (header := path.parent / included[1]).is_file():
            line = f'{read(header)}\n#line {number + 1} "{path.name}"'
        lines.append(line)
    return "\n".join(lines)


def make_room() -> bool:
    """Return whether the card has room for a library or a new kernel, after freeing the pool's idle blocks.

    Those allocate from the driver, to which the idle blocks of CuPy's pool look taken.
    """
    import cupy

    if recording.capturing():  # which began by emptying the pool, and must not wait for the device
        return True
    if cupy.cuda.runtime.memGetInfo()[0] >= _SPARE_BYTES:
        return True
    cupy.get_default_memory_pool().free_all_blocks()
    return bool(cupy.cuda.runtime.memGetInfo()[0] >= _SPARE_BYTES)


class Lease:
    """A library's handle for the current device, which goes to the next that asks once this is dropped.

    Destroying a handle waits for the whole device, which would break a capture in another thread.
    """

    def __init__(self, create: Callable[[], int], device: int) -> None:
        idle = _idle_handles.setdefault((create, device), [])
        try:
            self.pointer = idle.pop()
        except IndexError:
            make_room()
            self.pointer = create()
        weakref.finalize(self, idle.append, self.pointer)
