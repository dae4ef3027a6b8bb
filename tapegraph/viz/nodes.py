"""The pieces of a picture."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tapegraph.engine.record import Record
from tapegraph.viz.folding import OP, Part

INPUT, PARAMETER, COLLAPSED, BACKWARD = "input", "parameter", "collapsed scope", "backward"
FILLS = {INPUT: "#d9f0d3", PARAMETER: "#fde9c8", OP: "#dbe9f6", COLLAPSED: "#b9d3ec", BACKWARD: "#f3dcec"}


@dataclass(eq=False)
class Node:
    """A node of a picture.

    It stands for ops, with a `part` and `records`, or for tensors that enter the tape, with `keys` and
    `names`.
    """

    number: int
    role: str
    around: tuple[Part, ...]  # its boxes, outermost first
    fill: str
    lines: list[str] = field(default_factory=list)
    part: Part | None = None
    records: list[Record] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    beside: "Node | None" = None  # the forward node of a backward one
    has_fault: bool = False
    code: dict[str, str] = field(default_factory=dict)  # the generated kernels that its ops are in, by name

    @property
    def name(self) -> str:
        return f"n{self.number}"


class Edge(NamedTuple):
    """An edge, in the forward's direction even for a gradient. A carried one goes to a loop's next step."""

    source: Node
    target: Node
    is_carried: bool
    is_gradient: bool = False
