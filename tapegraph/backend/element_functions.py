"""Kernels that are written as a plain C++ function for one element of the result."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import devices, driver, dtypes, launcher
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.elementwise import cast, widen
from tapegraph.backend.signature import C_NAMES, C_TYPES, without_comments

_HEADER = Path(__file__).with_suffix(".cuh")
_DIRECTIVE = re.compile(r"^[ \t]*#(?:.*\\\n)*.*", re.MULTILINE)
_HEAD = re.compile(
    r"(?<![\w:<>,\s*&])\s*+"  # tried only where a declaration can begin, or a long one takes quadratic time
    r"(?:template\s*<[^<>]*>\s*)?(?P<type>[\w:][\w:<>,\s*&]*?)\s(?P<name>\w+)\s*\((?P<list>[^()]*)\)\s*\{"
)
_QUALIFIER = re.compile(r"\b(?:const|static|inline|__device__|__forceinline__)\b|&")
_PARAMETER = re.compile(
    r"(?:tg::Array\s*<(?P<of>[^,]+),\s*(?P<axes>[1-9])\s*>\s*|(?P<type>[\w:\s]+)\s)(?P<name>\w+)"
)
_POSITION = "tg::Index"


class Input(NamedTuple):
    name: str
    type: str
    axes: int | None  # of a whole array; None for one element or a number


def heads(source: str) -> list[re.Match[str]]:
    """Return the start of each function that is not inside braces, at its place in the source."""
    code, depth, outline = _DIRECTIVE.sub(lambda line: " " * len(line[0]), without_comments(source)), 0, []
    for character in code:
        depth -= character == "}"
        outline.append(character if depth == 0 else " ")
        depth += character == "{"
    if depth:
        raise ValueError(
            f"Kernel: expected braces that pair up, got {abs(depth)} too many `{'{' if depth > 0 else '}'}`"
        )
    return list(_HEAD.finditer("".join(outline)))


def _bare(declaration: str) -> str:
    return " ".join(_QUALIFIER.sub(" ", declaration).split())


def _input(declaration: str) -> Input:
    match = _PARAMETER.fullmatch(_bare(declaration))
    kind = (match["type"] or match["of"]).strip() if match else ""
    if match is None or kind not in ("T", _POSITION, *C_TYPES):
        raise ValueError(
            "Kernel: expected a parameter like `T x`, `float a`, `tg::Array<T, 2> u` or `tg::Index i`, "
            f"got `{declaration.strip()}`"
        )
    return Input(match["name"], kind, int(match["axes"]) if match["axes"] else None)


class ElementFunction:
    """An element function, called like a `launcher.Kernel`. It writes a kernel for each mix of arguments."""

    template = ()

    def __init__(self, source: str, name: str, twin: Callable[..., Any] | None) -> None:
        found = heads(source)
        head = next(each for each in found if each["name"] == name)
        for each in reversed(found):
            start = each.start("type")
            source = (
                source if "__device__" in each["type"] else f"{source[:start]}__device__ {source[start:]}"
            )
        self.name, self._source, self._result = name, source, _bare(head["type"])
        self._twin = twin
        self._parameters = list(map(_input, re.findall(r"(?:<[^<>]*>|[^,])++", head["list"].strip())))
        self.inputs = [p for p in self._parameters if p.type != _POSITION]
        self._kernels: dict[tuple[Any, ...], launcher.Kernel] = {}
        if self._result not in ("T", *C_TYPES):
            raise ValueError(
                f"Kernel: expected {name} to return an element, such as a `T`, or to be `__global__`; "
                f"it returns `{self._result}`"
            )

    def __call__(self, *args: Any, shape: Shape | None = None) -> Array:
        try:
            dtype, shape = self._checked(args, shape)
        except (TypeError, ValueError) as error:
            raise type(error)(f"kernel {self.name}: {error}") from None
        given, lengths = list(args), list(shape) if len(self._parameters) > len(self.inputs) else []
        for place, (p, x) in enumerate(zip(self.inputs, args, strict=True)):
            if devices.is_array(x):
                x = widen(x) if p.type == "T" else x
                given[place] = x if p.axes or x.shape == shape else devices.xp_of(x).broadcast_to(x, shape)
                lengths += x.shape if p.axes else ()
        key = dtypes.accumulator(dtype), tuple(map(devices.is_array, args))
        if key not in self._kernels:
            self._kernels[key] = self._kernel(*key)
        y = self._kernels[key](*given, *lengths, shape=shape)
        return cast(y, dtype) if self._result == "T" else y

    def _on_host(self, shape: Shape, flat: Sequence[Any]) -> Any:
        assert self._twin is not None
        args = flat[: len(self.inputs)]
        return self._twin(*args, **launcher.shape_for(self._twin, args, shape))

    def _checked(self, args: Sequence[Any], shape: Any) -> tuple[DType, Shape]:
        """Return what `T` stands for, and the result's shape. The launcher checks the rest."""
        if len(args) != len(self.inputs):
            names = ", ".join(p.name for p in self.inputs)
            lacks_an_int = any(p.type == "int" for p in self.inputs[len(args) :])
            remedy = f"; a position is a `{_POSITION}`" if lacks_an_int else ""
            raise TypeError(f"expected {len(self.inputs)} arguments ({names}), got {len(args)}{remedy}")
        arrays = {p: x for p, x in zip(self.inputs, args, strict=True) if devices.is_array(x)}
        for p, x in zip(self.inputs, args, strict=True):
            if p.axes and (p not in arrays or x.ndim != p.axes):
                got = f"shape {x.shape}" if p in arrays else type(x).__name__
                raise TypeError(f"expected an array with {p.axes} axes for `{p.name}`, got {got}")
            if p in arrays and p.type != "T" and x.dtype != C_TYPES[p.type]:
                raise TypeError(
                    f"expected {C_TYPES[p.type]} for `{p.name}`, which is `{p.type}`, got {x.dtype}"
                )
        if not arrays:
            raise TypeError("expected an array or a tensor among the arguments")
        kinds = {dtypes.resolve(x.dtype) for p, x in arrays.items() if p.type == "T"} or {dtypes.float32}
        if len(kinds) > 1:
            raise TypeError(f"expected one dtype for `T`, got {' and '.join(sorted(map(str, kinds)))}")
        positions = len(self._parameters) - len(self.inputs)
        whole, elements = (
            [x.shape for p, x in arrays.items() if bool(p.axes) == side] for side in (True, False)
        )
        if shape is None:
            shape = whole[0] if whole and (positions or not elements) else np.broadcast_shapes(*elements)
        shape = np.broadcast_shapes(shape)
        if np.broadcast_shapes(shape, *elements) != shape:
            raise ValueError(f"expected shapes that broadcast to the result's, {shape}, got {elements}")
        if positions and positions != len(shape):
            raise ValueError(
                f"expected {positions} axes in the result, one for each position, got {shape}; pass shape="
            )
        return kinds.pop(), shape

    def _kernel(self, dtype: DType, are_arrays: Sequence[bool]) -> launcher.Kernel:
        """Write the kernel that calls the function for each element.

        Its parameters are the inputs, the result's lengths if the function takes positions, and the lengths
        of each whole array.
        """
        names = {"T": C_NAMES[dtype]}
        positions = [p for p in self._parameters if p.type == _POSITION]
        declared, lengths = [], [f"tg_length{axis}" for axis in range(len(positions))]
        passed = {p: f"tg_at{axis}" for axis, p in enumerate(positions)}
        for p, is_array in zip(self.inputs, are_arrays, strict=True):
            kind = names.get(p.type, p.type)
            name = f"{p.name}_" if p.name in ("size", "Index") else p.name  # the launch has these two itself
            declared.append(f"const {kind}* __restrict__ {name}" if is_array else f"{kind} {name}")
            lengths += (own := [f"tg_{name}_{axis}" for axis in range(p.axes or 0)])
            passed[p] = (
                f"{{{name}, {{{', '.join(own)}}}}}" if p.axes else f"{name}[tg_i]" if is_array else name
            )
        declared += [*(f"int {each}" for each in lengths), f"{names.get(self._result, self._result)}* tg_y"]
        source = [
            f'{driver.read(_HEADER)}\nusing T = {names["T"]};\n{self._source}\n#line 1 "launch"',
            f"template <typename Index> __global__ void tg_launch({', '.join(declared)}, Index size) {{",
            "for (Index tg_i : tg::each(size)) {",
            "Index tg_rest = tg_i;" if positions else "",
            *(
                f"const int tg_at{axis} = tg_rest % tg_length{axis}; tg_rest /= tg_length{axis};"
                for axis in reversed(range(len(positions)))
            ),
            f"tg_y[tg_i] = ::{self.name}({', '.join(map(passed.__getitem__, self._parameters))});",
            "}}",
        ]
        kernel = launcher.Kernel(
            "\n".join(source), twin=self._twin and (lambda *flat, shape: self._on_host(shape, flat))
        )
        kernel.function.name = self.name
        return kernel
