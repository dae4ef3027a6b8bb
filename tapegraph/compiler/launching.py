"""Compiles and launches the kernels that cuda_source.py writes. CuPy keeps what it compiles on disk."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tapegraph.backend import copying, devices, driver
from tapegraph.backend.devices import Array
from tapegraph.backend.plans import Operands, planned
from tapegraph.backend.timing import seconds_in_a_graph
from tapegraph.compiler import families
from tapegraph.compiler.cuda_source import Source
from tapegraph.compiler.elements import Extent
from tapegraph.compiler.families import HOLE, Hole
from tapegraph.compiler.splits import BLOCK
from tapegraph.compiler.values import Value

# Whether a product and a sum were contracted would depend on what is fused, and so would the bits.
_OPTIONS = ("--fmad=false",)
_NAME = "fused"
_TIMED_LAUNCHES = 10
_MAX_PARAMETERS = 200  # for holes. A kernel's may have 4 KiB in all.


class Launch:
    """A compiled kernel, with the numbers for its parameters."""

    def __init__(self, source: Source, literals: tuple[str | None, ...]) -> None:
        holes = list(zip(source.holes, literals, strict=True))
        kinds = tuple([hole.type for hole, literal in holes if literal is None])
        self.text = _text(_family(source), literals, kinds)
        self.function, self._threads = _function(self.text), source.threads
        self._numbers = [hole.value for hole, literal in holes if literal is None]

    def __call__(self, inputs: Operands, addresses: Operands, outputs: Operands) -> None:
        """Launch it on flat arrays."""
        _launch((*inputs, *addresses, *self._numbers, *outputs), self.function, self._threads, len(outputs))

    def timer(self, inputs: Operands, addresses: Operands, outputs: Operands) -> Callable[[], float]:
        """Return a function that times this launch, on new arrays like these."""
        device, count = devices.device_of(outputs[0]), len(addresses)
        forms = [[(x.size, x.dtype) for x in side] for side in (inputs, outputs)]

        def seconds() -> float:
            with devices.use(device):
                given, made = ([devices.xp_on(device).ones(*form) for form in side] for side in forms)
                return seconds_in_a_graph(lambda: self(given, [None] * count, made), device, _TIMED_LAUNCHES)

        return seconds


def prepare(sources: Sequence[Source], device: str) -> collections.deque[Launch]:
    """Return a launch for each source. New kernels are compiled side by side."""
    own = [tuple(map(_literal, source.holes)) for source in sources]
    launches = collections.deque[Launch]()
    for source, literals, shared in zip(
        sources, own, families.shared(list(map(_family, sources)), own), strict=True
    ):
        launches.append(Launch(source, shared if shared.count(None) <= _MAX_PARAMETERS else literals))
    driver.compile_together((each.function, device, _NAME) for each in launches)
    return launches


def flat(value: Value) -> Array:
    """Return all the memory that a stored value spans."""
    extent = Extent.of(value)
    return copying.memory_of(value.array, extent.origin, extent.length)


@planned
def _launch(operands: Operands, function: driver.Function, threads: int, outputs: int) -> driver.Launch:
    return function.plan(operands, size=threads, block=BLOCK, outs=outputs)


def _family(source: Source) -> Any:
    return source.parameters, source.outputs, source.body, source.index_type


@functools.lru_cache(maxsize=families.MAX_FAMILIES)
def _text(family: Any, literals: tuple[str | None, ...], kinds: tuple[str, ...]) -> str:
    parameters, outputs, body, index_type = family
    numbers = [f"{index_type if kind == 'Index' else kind} number{n}" for n, kind in enumerate(kinds)]
    names = (f"number{n}" for n in range(len(kinds)))
    first, *texts = body.split(HOLE)
    filled = [(literal or next(names)) + text for literal, text in zip(literals, texts, strict=True)]
    declared = ",\n    ".join([*parameters, *numbers, *outputs])
    head = f'extern "C" __global__ void __launch_bounds__({BLOCK}) {_NAME}(\n    {declared}) {{'
    return f"using Index = {index_type};\n\n{head}\n{first}{''.join(filled)}\n}}\n"


@functools.lru_cache(maxsize=families.MAX_FAMILIES)
def _function(text: str) -> driver.Function:
    return driver.Function(f'{_header()}\n#line 1 "generated.cu"\n{text}', options=_OPTIONS)


@functools.cache
def _header() -> str:
    return driver.read(Path(__file__).with_name("generated.cuh"))


def _literal(hole: Hole) -> str:
    kind, number = hole
    if kind == "Index":
        return str(number)
    if number.dtype.kind == "c":
        part = "float" if number.real.itemsize == 4 else "double"
        return f"{kind}({_literal(Hole(part, number.real))}, {_literal(Hole(part, number.imag))})"
    if number.dtype.kind != "f":
        return f"(({kind}){int(number)}ull)" if number >= 0 else f"(({kind})({int(number) + 1}ll - 1))"
    if not math.isfinite(number):
        return f"{kind}({'0' if math.isnan(number) else int(math.copysign(1, number))} * tg::infinity())"
    text = str(number) + ("f" if kind == "float" else "")  # the shortest digits that give it back
    return f"({text})" if text.startswith("-") else text
