"""`Record`: one op on a tape."""

import linecache
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeAlias

from tapegraph.kernels.devices import Shape
from tapegraph.kernels.dtypes import DType

Closure: TypeAlias = Callable[..., Any]
Backward: TypeAlias = Closure | tuple[Closure | None, ...] | None

# An argument's position, or the positions that lead to it inside lists.
Place: TypeAlias = int | tuple[int, ...]
# Plain tuples, because one is built for every tensor of every op.
Input: TypeAlias = tuple[
    int, Shape, DType, str, str | None, Place, bool
]  # key, ..., device, name, place, needed
Output: TypeAlias = tuple[int, Shape, DType]  # key, ...


class Record:
    """What a graph keeps of one op. Only its closure holds arrays.

    `op` is the op's name, `scope` the names of the scopes around it, outermost first, and `backward`
    its closure or closures, or None once a backward pass has released them.
    """

    __slots__ = (
        "_clock",
        "_code",
        "_higher_order",
        "_inputs",
        "_kind",
        "_offset",
        "_outputs",
        "backward",
        "op",
        "scope",
    )

    op: str
    scope: tuple[str, ...]
    backward: Backward
    _inputs: list[Input]
    _outputs: list[Output]
    _kind: int  # of its float outputs
    _higher_order: bool
    _clock: int
    _code: CodeType  # with `_offset`, the user's call; its line is looked up only when asked for
    _offset: int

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
