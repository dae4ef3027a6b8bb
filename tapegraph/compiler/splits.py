"""`Split`: how a generated kernel shares its elements among threads.

The elements are seen as (outer, rows, inner), and a reduction is along the rows. A thread works on `width`
neighbours at a time, its *lanes*: along the rows if `inner` is 1, and otherwise along `inner`. A *cell* is
what gives one total, or one for each lane. A *team* of threads owns a cell, and takes turns down its rows.
An elementwise kernel is the case of one thread and one turn for each cell.
"""

import math
from typing import NamedTuple

from tapegraph.backend.common import WARP, power_of_two
from tapegraph.backend.devices import Shape

BLOCK = 256  # threads, as in fused.cuh
MAX_UNROLLED = 16  # an axis up to this length is written out, and one thread owns all of it
_WIDTH = 4
_ENOUGH_THREADS = 2**18  # to fill a large GPU. It is fixed, so that sums have the same order on every card.
_TURNS, _MAX_TURNS = 8, 32  # of a thread: after its rows have been cut into parts, and before
_CPU_PARTS, _CPU_PART = 16, 2**14  # at most so many, of at least so many elements
_ACROSS = 16  # neighbouring cells in a block, for a reduction down columns


class Split(NamedTuple):
    outer: int
    rows: int
    inner: int
    width: int
    team: int

    @classmethod
    def elementwise(cls, size: int, width: int) -> "Split":
        return cls(size // width, width, 1, width, 1)

    @property
    def shape(self) -> Shape:
        return self.outer, self.rows, self.inner

    @property
    def cells(self) -> int:
        return self.outer if self.inner == 1 else self.outer * self.inner // self.width

    @property
    def steps(self) -> int:
        """The turns that a team's threads take in all."""
        return self.rows // self.width if self.inner == 1 else self.rows

    @property
    def apart(self) -> int:
        """How far apart a team's threads are. Neighbouring threads always read neighbouring memory."""
        return 1 if self.inner in (1, self.width) else BLOCK // self.team

    @property
    def threads(self) -> int:
        return -(-self.cells * self.team // BLOCK) * BLOCK


def choose(shape: Shape, innermost: int) -> tuple[Split, int]:
    """Return a reduction's split, and the parts into which its rows are cut, the last perhaps padded.

    `innermost` is the length of the array's own innermost axis.
    """
    outer, rows, inner = shape
    width = innermost if innermost <= MAX_UNROLLED else math.gcd(_WIDTH, innermost)
    split = _with_team(Split(outer, rows, inner, width, 1))
    most = min(_ENOUGH_THREADS // (split.cells * split.team), split.steps // (split.team * _TURNS))
    if most < 2 or split.steps <= split.team * _MAX_TURNS:
        return split, 1
    # Without padding, the kernel can also store what it reduces.
    parts = next((n for n in range(most, most // 2, -1) if not split.steps % n), most)
    own = -(-split.steps // parts) * (rows // split.steps)
    parts = -(-rows // own)
    return split._replace(outer=outer * parts, rows=own), parts


def choose_for_cpu(shape: Shape, innermost: int, outermost: int) -> tuple[Split, int]:
    """Like `choose`. Rows are cut only where too few totals would leave threads idle, and never padded.

    `outermost` is the length of the first reduced axis. Parts that cut across others would need divisions.
    """
    outer, rows, inner = shape
    most = (
        min(_CPU_PARTS, rows // (MAX_UNROLLED + 1), math.prod(shape) // _CPU_PART)
        if outer < _CPU_PARTS
        else 1
    )
    parts = next((n for n in range(most, 1, -1) if not outermost % n), 1)
    return Split(outer * parts, rows // parts, inner, innermost if innermost <= MAX_UNROLLED else 1, 1), parts


def _with_team(split: Split) -> Split:
    wanted = power_of_two(-(-split.steps // _TURNS))
    if split.inner in (1, split.width):
        return split._replace(team=min(power_of_two(split.steps), max(wanted, WARP), BLOCK))
    across = min(_ACROSS, power_of_two(split.inner // split.width))
    return split._replace(team=min(wanted, BLOCK // across))
