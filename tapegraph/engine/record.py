"""`Record`: one op on a tape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Signature
from types import CodeType
from typing import Any, TypeAlias

from tapegraph.engine.node import Node
from tapegraph.methods.records import RecordMethods
from tapegraph.utils.settings import Kept

Closure: TypeAlias = Callable[..., Any]
Backward: TypeAlias = Closure | tuple[Closure | None, ...] | None

# An argument's position, or the positions that lead to it inside lists.
Place: TypeAlias = int | tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Definition:
    """What all the records of one op have in common. A built-in op sets the traits with `op.declares`."""

    name: str
    forward: Callable[..., Any]
    signature: Signature
    is_higher_order: bool
    is_built_in: bool
    calls_user_code: bool  # so it is checked for what it reads, writes and keeps
    keeps_nothing: bool = False  # its closure holds no operand or result, so it needs no snapshots
    shares_memory: bool = True  # its result may lie in an operand's memory
    edits_gradient: bool = False  # its closure may write into the incoming gradient, and gives fresh ones


class Deferred:
    """Stands for a closure that is made only when backward reaches its record."""

    def resolve(self, scratch: dict[Any, Any]) -> "Backward | Deferred":
        """Return the closure. `scratch` lasts as long as the backward pass."""
        raise NotImplementedError


class Record(RecordMethods):
    """What a graph keeps of one op, as a member of `g.tape`. Only its closure holds arrays.

    `scope` is the names of the scopes around it, outermost first, and `backward` its closure or
    closures, or None once a backward pass has released them.
    """

    __slots__ = (
        *("_code", "_definition", "_inputs", "_measured", "_needed", "_offset", "_outputs"),
        *("_places", "_precision", "_settings", "backward", "scope"),
    )

    scope: tuple[str, ...]
    backward: Backward | Deferred
    _definition: Definition
    _inputs: Sequence[Node]
    _places: Sequence[Place] | None  # of the inputs in the call; None if they were its leading arguments
    _needed: Sequence[int]  # which inputs need a gradient
    _outputs: tuple[Node, ...]
    _precision: str | None
    _settings: Kept | None
    _code: CodeType  # with `_offset`, the user's call; its line is looked up only when asked for
    _offset: int

    @property
    def _edges(self) -> list[tuple[Place, Node]]:
        """The inputs that need a gradient, each after its place."""
        return [(i if self._places is None else self._places[i], self._inputs[i]) for i in self._needed]


def position_of(place: Place) -> int:
    return place if isinstance(place, int) else place[0]
