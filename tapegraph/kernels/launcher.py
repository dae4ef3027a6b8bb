"""`Kernel`: the only code that compiles and launches CUDA."""

import os
import re
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tapegraph.kernels import devices, recording, signature
from tapegraph.kernels.binding import Binding
from tapegraph.kernels.devices import Array, Shape

_PRELUDE = Path(__file__).with_name("prelude.cuh")
_OPTIONS = ("--std=c++17",)
_MOST_BINDINGS = 4096

_bindings: dict[tuple[Any, ...], Binding] = {}


class CompileError(RuntimeError):
    def __init__(self, name: str, log: str) -> None:
        super().__init__(f"kernel {name} does not compile:\n{log.strip()}")
        self.log = log


class Kernel:
    """A `__global__` function, with an optional NumPy twin that stands in for it on the CPU.

    `source` is CUDA text or the `Path` of a `.cu` file, and `name` picks one of its functions if it has
    several. That function's signature says how it is called:

    - `const T*` is an input array, and a parameter passed by value is a number. The caller gives
      these, in order, and so the twin gets them. A template type such as `T` follows its array.
    - `T*` is an output. It is allocated, not cleared, and returned.
    - `size` is filled in with the number of threads asked for. A template type named `Index` is `int`
      when every array is small enough for that, and `long long` otherwise.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        name: str | None = None,
        *,
        twin: Callable[..., Any] | None = None,
    ) -> None:
        self._source = numbered(source) if isinstance(source, str) else read(Path(source))
        self._signature = signature.parse(self._source, name)
        self.name, self.inputs = self._signature.name, self._signature.inputs
        self.template = [each.name for each in self._signature.template]
        self._twin = twin
        self._compiled: dict[tuple[str, str], Callable[..., None]] = {}
        self._input_arrays = [i for i, p in enumerate(self._signature.inputs) if p.is_array]
        if not self._signature.outputs:
            raise ValueError(f"Kernel: expected {self.name} to have an output: a pointer that is not const")

    def __call__(
        self,
        *args: Any,
        shape: Shape | list[Shape] | None = None,
        out: Array | Sequence[Array] | None = None,
        size: int | None = None,
        block: int = 256,
        **template: Any,
    ) -> Any:
        """Run on the arguments' device, and return the output, or a tuple of several.

        `shape` is the outputs' shape, or a list of one for each; the default is the first array's.
        `out` gives row-major arrays to write into instead. `size` is the number of threads, by default
        one for each element of the first output, in blocks of `block`. Other keywords set template
        parameters: a dtype that no input fixes, or a constant, which the twin gets too.
        """
        given = args
        if out is not None:
            given += tuple(out) if isinstance(out, list | tuple) else (out,)
        try:
            bound = self._bind(given, len(args), shape, size, block, template)
            values = bound.fill(given)
        except (TypeError, ValueError) as error:
            raise type(error)(f"kernel {self.name}: {error}") from None
        like = given[bound.first_array]
        if bound.size and not launches(like):
            self._run_twin(args, bound, values)
        elif devices.is_current(bound.device):
            self._pack_and_launch(like, bound, values)
        else:
            with devices.use(bound.device):
                self._pack_and_launch(like, bound, values)
        return bound.results(values)

    def _prepared(
        self,
        operands: Sequence[Any],
        flat: Callable[[Sequence[Any]], Sequence[Any]],
        fixed: Sequence[Any],
        shape: Shape,
        size: int,
        block: int,
    ) -> Callable[[Sequence[Any]], list[Array]]:
        """Launches, by this thread on this device, that differ only in the values of `operands`.

        Nothing is checked again. The parameters are `flat(operands)`, which gives row-major views of the
        same memory, and then the fixed ones, the outputs and the size.
        """
        args = [*flat(operands), *fixed]
        bound = Binding(self._signature, args, (), shape, size, block, {})
        self._ready(args[bound.first_array], bound)
        if devices.is_gpu_array(args[bound.first_array]):
            return _by_the_driver(bound, operands, bound.fill(args))

        def launch(given: Sequence[Any]) -> list[Array]:
            self._launch(bound, values := bound.fill([*flat(given), *fixed]))
            return values[len(args) : -1]

        return launch

    def _bind(
        self, given: Sequence[Any], count: int, shape: Any, size: Any, block: int, template: Any
    ) -> Binding:
        """The checks can cost the host more than the kernel costs the GPU, so like calls share them."""
        key = [
            self._signature,
            count,
            tuple(shape) if type(shape) is list else shape,
            size,
            block,
            *template.items(),
        ]
        try:
            for position in (*self._input_arrays, *range(count, len(given))):
                array = given[position]
                if array is None:
                    key.append(None)
                elif type(array) is np.ndarray:
                    key += array.shape, array.dtype
                else:
                    key += array.shape, array.dtype, array.data.device_id, type(array)
            return _bindings[tuple(key)]
        except (AttributeError, LookupError, TypeError, ValueError) as miss:
            can_share = isinstance(miss, KeyError)
        bound = Binding(self._signature, given[:count], given[count:], shape, size, block, template)
        if len(_bindings) >= _MOST_BINDINGS:
            _bindings.clear()
        if can_share:
            _bindings[tuple(key)] = bound
        return bound

    def _run_twin(self, args: Sequence[Any], bound: Binding, values: list[Any]) -> None:
        if self._twin is None:
            raise RuntimeError(
                f"kernel {self.name}: got NumPy arrays but has no twin; pass twin= to Kernel, or use a GPU"
            )
        results = self._twin(*args, **bound.constants)
        results = [np.asarray(each) for each in (results if isinstance(results, tuple) else [results])]
        expected, got = [shape for _, shape, _ in bound.outputs], [each.shape for each in results]
        if got != expected:
            raise ValueError(f"kernel {self.name}: expected its twin to return shapes {expected}, got {got}")
        for result, (slot, _, dtype) in zip(results, bound.outputs, strict=True):
            if bound.to_allocate:  # as on a GPU, an output is row-major memory of its own
                shared = any(np.may_share_memory(result, a) for a in args if isinstance(a, np.ndarray))
                values[slot] = result.astype(dtype, order="C", copy=shared)
            else:
                values[slot][...] = result

    def _ready(self, like: Array, bound: Binding) -> None:
        if bound.size and bound.instance not in self._compiled:
            program = _PRELUDE.read_text(encoding="utf-8") + self._source
            self._compiled[bound.instance] = _compile(program, bound.instance[1])
        bound.compiled, bound.allocate = self._compiled.get(bound.instance), _allocator(like)

    def _pack_and_launch(self, like: Array, bound: Binding, values: list[Any]) -> None:
        if bound.allocate is None:
            self._ready(like, bound)
        for slot in bound.input_slots:
            if not values[slot].flags.c_contiguous:
                from tapegraph.kernels import copying  # which is itself made of kernels

                values[slot] = copying.copy(values[slot])
        self._launch(bound, values)

    def _launch(self, bound: Binding, values: list[Any]) -> None:
        for slot, shape, dtype in bound.to_allocate:
            values[slot] = bound.allocate(shape, dtype)
        if recording.local.step is not None:
            _keep_for_replays([values[slot] for slot in bound.input_slots])
        if bound.size:
            bound.compiled(bound.grid, bound.block, tuple(values))


def _keep_for_replays(arrays: list[Array]) -> None:
    """Such as a table, which its cache may drop."""
    if step := recording.capturing():
        step.used += [weakref.ref(devices.owner_of(each)) for each in arrays]


def _by_the_driver(
    bound: Binding, operands: Sequence[Any], values: list[Any]
) -> Callable[[Sequence[Any]], list[Array]]:
    """`RawKernel` converts each argument each time, which doubles the cost of a launch."""
    import cupy

    cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())  # a new thread has no context yet
    arrays = [(slot, values[slot].data.ptr - operands[slot].data.ptr) for slot in bound.input_slots]
    # The bytes of each parameter. An output's value is so far a null pointer.
    cells = [np.zeros(1, np.uint64) if devices.is_gpu_array(x) else np.array(x, ndmin=1) for x in values]
    pointers = np.array([cell.ctypes.data for cell in cells], np.uint64)
    inputs = [(slot, cells[slot].data, offset) for slot, offset in arrays]
    outputs = [(cells[slot].data, shape, dtype) for slot, shape, dtype in bound.outputs]
    numbers = [(slot, cells[slot]) for slot, *_ in bound.numbers if slot < len(operands)]
    function, start = (
        cupy.cuda.driver.launchKernel,
        (bound.compiled.kernel.ptr, *bound.grid, 1, 1, *bound.block, 1, 1, 0),
    )
    allocate, stream, parameters = bound.allocate, cupy.cuda.get_current_stream, pointers.ctypes.data

    def launch(given: Sequence[Any], _kept: object = (cells, pointers, bound)) -> list[Array]:
        results = []
        for word, shape, dtype in outputs:
            results.append(y := allocate(shape, dtype))
            word[0] = y.data.ptr
        for slot, word, offset in inputs:
            word[0] = given[slot].data.ptr + offset
        for slot, cell in numbers:
            cell[0] = given[slot]
        if recording.local.step is not None:
            _keep_for_replays([given[slot] for slot, _, _ in inputs])
        function(*start, stream().ptr, parameters, 0)
        return results

    return launch


def launches(array: Array) -> bool:
    """Whether a kernel given `array` is launched, rather than replaced by its twin."""
    return not isinstance(array, np.ndarray)


def _compile(program: str, expression: str) -> Callable[..., None]:
    import cupy

    module = cupy.RawModule(code=program, options=_OPTIONS, name_expressions=[expression])
    try:
        raw_kernel: Callable[..., None] = module.get_function(expression)
    except cupy.cuda.compiler.CompileException as error:
        raise CompileError(expression, error.get_message()) from None
    return raw_kernel


def _allocator(like: Array) -> Callable[[Shape, Any], Array]:
    return devices.xp_of(like).ndarray  # type: ignore[no-any-return]


def numbered(source: str) -> str:
    return f'#line 1 "kernel.cu"\n{source}'


def read(path: Path) -> str:
    """A source file with its neighbours included, and lines numbered as in the files."""
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        included = re.match(r'\s*#include\s+"(.+?)"', line)
        if included and (header := path.parent / included[1]).is_file():
            line = f'{read(header)}\n#line {number + 1} "{path.name}"'
        lines.append(line)
    return "\n".join(lines)
