"""`Record`: one op on a tape."""

import linecache
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from tapegraph.engine.arguments import Place
from tapegraph.kernels.devices import Shape
from tapegraph.kernels.dtypes import DType

Closure: TypeAlias = Callable[..., Any]
Backward: TypeAlias = Closure | tuple[Closure | None, ...] | None

# Plain tuples, because one is built for every tensor of every op.
# An input is (key, shape, dtype, device, name, place, whether it needs a gradient).
Input: TypeAlias = tuple[int, Shape, DType, str, str | None, Place, bool]
Output: TypeAlias = tuple[int, Shape, DType]  # (key, shape, dtype)


class Definition(NamedTuple):
    """What all the records of one op have in common."""

    name: str
    is_higher_order: bool
    positions: float  # how many arguments it can take by position


class Record:
    """What a graph keeps of one op. Only its closure holds arrays.

    `scope` is the names of the scopes around it, outermost first, and `backward` its closure or
    closures, or None once a backward pass has released them.
    """

    __slots__ = (
        "_clock",
        "_code",
        "_definition",
        "_inputs",
        "_kind",
        "_offset",
        "_outputs",
        "backward",
        "scope",
    )

    scope: tuple[str, ...]
    backward: Backward
    _definition: Definition
    _inputs: tuple[Input, ...]
    _outputs: tuple[Output, ...]
    _kind: int  # of its float outputs
    _clock: int
    _code: CodeType  # with `_offset`, the user's call; its line is looked up only when asked for
    _offset: int

    @property
    def op(self) -> str:
        """The op's name."""
        return self._definition.name

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(each[1] for each in self._inputs)

    @property
    def input_dtypes(self) -> tuple[DType, ...]:
        return tuple(each[2] for each in self._inputs)

    @property
    def output_shapes(self) -> tuple[Shape, ...]:
        return tuple(each[1] for each in self._outputs)

    @property
    def output_dtypes(self) -> tuple[DType, ...]:
        return tuple(each[2] for each in self._outputs)

    @property
    def filename(self) -> str:
        """The file of the innermost call from outside tapegraph."""
        return self._code.co_filename

    @property
    def lineno(self) -> int:
        lines = (line for start, end, line in self._code.co_lines() if start <= self._offset < end)
        return next(lines, None) or self._code.co_firstlineno

    @property
    def source(self) -> str:
        """The text of that line, or "" if it cannot be read."""
        return linecache.getline(self.filename, self.lineno).strip()

    def __str__(self) -> str:
        return f"{self.op} (recorded at {self.filename}:{self.lineno})"

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, each)) for each in (self.input_shapes, self.output_shapes))
        return f"<Record {'/'.join((*self.scope, self.op))}: {inputs} -> {outputs}>"
