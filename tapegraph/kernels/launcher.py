"""`Kernel`: the only code that compiles and launches CUDA."""

import math
import numbers
import operator
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tapegraph.kernels import devices, dtypes, signature
from tapegraph.kernels.devices import Array, Shape
from tapegraph.kernels.dtypes import DType
from tapegraph.kernels.signature import C_NAMES, C_TYPES, Parameter

_PRELUDE = Path(__file__).with_name("prelude.cuh")
_OPTIONS = ("--std=c++17",)
_MAX_BLOCKS = 2**31 - 1
_MAX_BLOCK = 1024
# `Index` is int up to here, which leaves room for one step of `tg::each` past the end.
_INT_INDEX_LIMIT = 2**30 - _MAX_BLOCK


class Kernel:
    """A CUDA kernel, with an optional NumPy twin that stands in for it on the CPU.

    `source` is CUDA text or the `Path` of a `.cu` file, and `name` picks one of its `__global__`
    functions if it has several. That function's signature says how it is called:

    - `const T*` is an input array, and a parameter passed by value is a number. The caller gives
      these, in order, and so the twin gets them. A template type such as `T` follows its array.
    - `T*` is an output. It is allocated, not cleared, and returned.
    - `size` is filled in with the number of threads asked for. A template type named `Index` is `int`
      when every array is small enough for that, and `long long` otherwise.

    >>> import numpy as np, tapegraph as tg
    >>> scale = tg.Kernel('''
    ...     template <typename T>
    ...     __global__ void scale(const T* x, float factor, T* y, long long size) {
    ...         for (auto i : tg::each(size)) y[i] = factor * x[i];
    ...     }''', twin=lambda x, factor: factor * x)
    >>> scale(np.arange(3, dtype="float32"), 2.5)
    array([0. , 2.5, 5. ], dtype=float32)
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        name: str | None = None,
        *,
        twin: Callable[..., Any] | None = None,
    ) -> None:
        self._source = f'#line 1 "kernel.cu"\n{source}' if isinstance(source, str) else _read(Path(source))
        self._signature = signature.parse(self._source, name)
        self._twin = twin
        self._compiled: dict[tuple[str, str], Callable[..., None]] = {}
        parameters = self._signature.parameters
        self._outputs = [p for p in parameters if p.is_output]
        self._inputs = [p for p in parameters if not p.is_output and (p.is_array or p.name != "size")]
        if not self._outputs:
            raise ValueError(f"Kernel: expected {self.name} to have an output: a pointer that is not const")

    @property
    def name(self) -> str:
        return self._signature.name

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
        try:
            values = self._name_arguments(args, out)
            arrays = [values[p.name] for p in self._signature.parameters if p.is_array and p.name in values]
            device = _shared_device(arrays)
            shapes = self._output_shapes(values, shape, arrays[0].shape)
            size = math.prod(shapes[0]) if size is None else operator.index(size)
            if size < 0 or not 1 <= block <= _MAX_BLOCK:
                raise ValueError(f"expected size >= 0 and block in 1..{_MAX_BLOCK}, got {size} and {block}")
            largest = max(size, *map(math.prod, shapes), *(array.size for array in arrays))
            bound = self._bind_template(values, template, largest)
            for p in self._signature.parameters:
                if not p.is_array:
                    values[p.name] = _convert(p, values.get(p.name, size), _dtype_of(p, bound))
        except (TypeError, ValueError) as error:
            raise type(error)(f"kernel {self.name}: {error}") from None
        layouts = [(shape, _dtype_of(p, bound)) for p, shape in zip(self._outputs, shapes, strict=True)]
        if size and not launches(arrays[0]):
            constants = {name: value for name, value in bound.items() if isinstance(value, int)}
            self._run_twin(args, constants, layouts, values)
        else:
            with devices.use(device):
                for p, layout in zip(self._outputs, layouts, strict=True):
                    if p.name not in values:
                        values[p.name] = _allocate(arrays[0], *layout)
                if size:
                    self._launch(device, bound, values, size, block)
        results = tuple(values[p.name] for p in self._outputs)
        return results if len(results) > 1 else results[0]

    def _name_arguments(self, args: Sequence[Any], out: Any) -> dict[str, Any]:
        given = list(_pair(self._inputs, args, "arguments"))
        if out is not None:
            given += _pair(self._outputs, out if isinstance(out, list | tuple) else [out], "arrays in `out`")
        for p, value in given:
            if p.is_array and not devices.is_array(value):
                raise TypeError(
                    f"expected a NumPy or CuPy array for `{p.name}`, got {type(value).__name__} "
                    "(for a tensor x, pass x.data)"
                )
            if p.is_output and not value.flags.c_contiguous:
                raise ValueError(f"expected a row-major array for the output `{p.name}`")
        return {p.name: value for p, value in given}

    def _output_shapes(self, values: dict[str, Any], shape: Any, default: Shape) -> list[Shape]:
        if self._outputs[0].name in values:
            return [values[p.name].shape for p in self._outputs]
        if isinstance(shape, list) and shape and isinstance(shape[0], tuple | list):
            return [np.broadcast_shapes(each) for _, each in _pair(self._outputs, shape, "shapes")]
        if shape is None:
            shape = default
        return [shape if type(shape) is tuple else np.broadcast_shapes(shape)] * len(self._outputs)

    def _bind_template(self, values: dict[str, Any], given: dict[str, Any], largest: int) -> dict[str, Any]:
        """A dtype or a constant for each template parameter. Checks the arrays' dtypes against them."""
        arrays = [(p, values[p.name]) for p in self._signature.parameters if p.is_array and p.name in values]
        bound: dict[str, Any] = {}
        for t in self._signature.template:
            follows = [array.dtype for p, array in arrays if p.type == t.name]
            if t.type != "typename" and t.name in given:
                bound[t.name] = (bool if t.type == "bool" else operator.index)(given.pop(t.name))
            elif t.name in given or follows:
                bound[t.name] = dtypes.resolve(given.pop(t.name) if t.name in given else follows[0])
            elif t.name == "Index":
                bound[t.name] = C_TYPES["int" if largest <= _INT_INDEX_LIMIT else "long long"]
            else:
                raise TypeError(f"expected a keyword for the template parameter `{t.name}`")
        if given:
            raise TypeError(f"got keywords that are not template parameters: {', '.join(given)}")
        for p, array in arrays:
            if array.dtype != (expected := _dtype_of(p, bound)):
                raise TypeError(f"expected {expected} for `{p.type}* {p.name}`, got {array.dtype}")
        for p in self._outputs:
            _dtype_of(p, bound)
        return bound

    def _run_twin(
        self,
        args: Sequence[Any],
        constants: dict[str, int],
        layouts: list[tuple[Shape, Any]],
        values: dict[str, Any],
    ) -> None:
        if self._twin is None:
            raise RuntimeError(
                f"kernel {self.name}: got NumPy arrays but has no twin; pass twin= to Kernel, or use a GPU"
            )
        results = self._twin(*args, **constants)
        results = [np.asarray(each) for each in (results if isinstance(results, tuple) else [results])]
        expected, got = [shape for shape, _ in layouts], [each.shape for each in results]
        if got != expected:
            raise ValueError(f"kernel {self.name}: expected its twin to return shapes {expected}, got {got}")
        for p, result, (_, dtype) in zip(self._outputs, results, layouts, strict=True):
            if p.name in values:
                values[p.name][...] = result
            else:  # as on a GPU, an output is row-major memory of its own
                shared = any(np.may_share_memory(result, a) for a in args if isinstance(a, np.ndarray))
                values[p.name] = result.astype(dtype, order="C", copy=shared)

    def _launch(
        self, device: str, bound: dict[str, Any], values: dict[str, Any], size: int, block: int
    ) -> None:
        words = [str(value).lower() if isinstance(value, int) else C_NAMES[value] for value in bound.values()]
        expression = f"{self.name}<{', '.join(words)}>" if words else self.name
        if (device, expression) not in self._compiled:
            program = _PRELUDE.read_text(encoding="utf-8") + self._source
            self._compiled[device, expression] = _compile(program, expression)
        arguments = tuple(
            devices.packed(values[p.name]) if p.is_array else values[p.name]
            for p in self._signature.parameters
        )
        self._compiled[device, expression]((min(-(-size // block), _MAX_BLOCKS),), (block,), arguments)


def launches(array: Array) -> bool:
    """Whether a kernel given `array` is launched, rather than replaced by its twin."""
    return not isinstance(array, np.ndarray)


def _compile(program: str, expression: str) -> Callable[..., None]:
    import cupy

    module = cupy.RawModule(code=program, options=_OPTIONS, name_expressions=[expression])
    raw_kernel: Callable[..., None] = module.get_function(expression)
    return raw_kernel


def _allocate(like: Array, shape: Shape, dtype: Any) -> Array:
    return devices.xp_of(like).empty(shape, dtype)


def _read(path: Path) -> str:
    """A source file with its neighbours included, and lines numbered as in the files."""
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        included = re.match(r'\s*#include\s+"(.+?)"', line)
        if included and (header := path.parent / included[1]).is_file():
            line = f'{_read(header)}\n#line {number + 1} "{path.name}"'
        lines.append(line)
    return "\n".join(lines)


def _pair(parameters: list[Parameter], given: Sequence[Any], what: str) -> list[tuple[Parameter, Any]]:
    if len(given) != len(parameters):
        names = ", ".join(p.name for p in parameters)
        raise TypeError(f"expected {len(parameters)} {what} ({names}), got {len(given)}")
    return list(zip(parameters, given, strict=True))


def _shared_device(arrays: list[Array]) -> str:
    places = {devices.device_of(array) for array in arrays}
    if not places:
        raise TypeError("expected an input array or `out`, to say which device to run on")
    if len(places) > 1:
        raise ValueError(f"expected arrays on one device, got {' and '.join(sorted(places))}")
    return places.pop()


def _dtype_of(parameter: Parameter, bound: dict[str, Any]) -> DType | None:
    """The dtype of a parameter's elements, or None for a struct passed by value."""
    name = parameter.type.removeprefix("tg::Acc<").removesuffix(">")
    dtype: DType | None = bound[name] if name in bound else C_TYPES.get(name)
    if dtype is None and parameter.is_array:
        raise TypeError(f"expected a template type or one of {list(C_TYPES)} for `{parameter.name}`")
    return dtype if dtype is None or name == parameter.type else dtypes.accumulator(dtype)


def _convert(parameter: Parameter, value: Any, dtype: DType | None) -> Any:
    """`value` with exactly the bytes that the parameter's C type has."""
    declared = f"`{parameter.type} {parameter.name}`"
    if dtype is None:
        struct = np.asarray(value)
        if struct.dtype.names is None or struct.size != 1:
            raise TypeError(f"expected one element of a structured dtype for {declared}, got {value!r}")
        return struct
    if dtype in dtypes.FLOATS:
        if not isinstance(value, numbers.Real | np.bool_ | dtypes.bfloat16.type):
            raise TypeError(f"expected a number for {declared}, got {type(value).__name__}")
        number = dtype.type(value)
        return number.view(np.uint16) if dtype in dtypes.HALVES else number
    if not isinstance(value, numbers.Integral | np.bool_):
        raise TypeError(f"expected an integer for {declared}, got {type(value).__name__}")
    try:
        return dtype.type(int(value))
    except OverflowError:
        raise ValueError(f"{value} does not fit in {declared}; declare it `long long`") from None
