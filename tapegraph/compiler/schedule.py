"""Decides which pending values are stored, and which of those share a kernel.

A value that is not stored is computed again wherever it is read. There are three passes.

1. From last to first, find the *junctions*: values that are read at several positions or by several kernels,
   or that something outside still holds. Any other value costs nothing to inline.
2. From first to last, store each junction for which that is cheaper than recomputing its *cone*: all that it
   is made from, back to stored values.
3. Put each stored value into a recent kernel over the same elements, if its threads already have all that it
   needs from that kernel. What only its own kernel reads is not written to memory after all.
"""

import collections
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from tapegraph.compiler import indices
from tapegraph.compiler.indices import Index, Position
from tapegraph.compiler.splits import MAX_UNROLLED, Split
from tapegraph.compiler.values import BARRIER, CONSTANT, REDUCE, VIEW, Value

Element: TypeAlias = tuple[Value, Position]

# Costs, in instructions. A GPU runs about 10 in the time in which it moves a byte.
_BYTE, _LAUNCH = 10, 5 * 10**7
_INSTRUCTIONS = {
    "true_divide": 8,
    "divide_quickly": 4,
    "sqrt": 8,
    "exp": 8,
    "update": 3,
    "cast": 0.5,
} | dict.fromkeys(
    (
        *(
            "add",
            "subtract",
            "multiply",
            "fma",
            "negative",
            "square",
            "absolute",
            "where",
            "keep",
            "real",
            "imag",
        ),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "conjugate", "complex"),
        *("maximum", "minimum", "sign", "isnan", "logical_and", "logical_or", "logical_not"),
        *("bitwise_and", "bitwise_or", "invert"),
    ),
    1,
)
_OTHER_FUNCTION, _SINGLE_LOAD = 25, 4
_LATER_USES = 2  # the guess for a value that is still held
_MAX_CONE, _MAX_READS = 200, 10  # elements, and arrays
# A broadcast that is this many times the size of what it is made from is not stored, within wider limits.
_BROADCAST, _MAX_BROADCAST_CONE, _MAX_BROADCAST_REPEATS = 16, 1500, 64
_MIN_BROADCAST_BYTES = 2**20
_RECENT_KERNELS = 8
_MAX_MEMBERS, _MAX_KERNEL_ELEMENTS, _MAX_KERNEL_READS = 16, 2000, 48
_SMALL = 2**16  # elements; kernels up to this size merge even if they read nothing in common


class _Demand(NamedTuple):
    """How a junction is read."""

    repeats: float  # times that each element would be computed
    readers: list[set[Value]]  # for each kernel that needs it, the junctions and arrays that it reads anyway
    is_spread: bool  # whether it is broadcast to far more elements
    is_held: bool


class Kernel:
    """Values that one launch computes. Each of `members` has `size` elements, or one for each cell."""

    def __init__(self, number: int, size: int) -> None:
        self.number, self.size = number, size
        self.split: Split | None = None  # an elementwise kernel's may be left open
        self.members: dict[Value, int] = {}  # with the number of reductions that come before each, in a row
        self.outputs: list[Value] = []
        self.reads: set[Value] = set()
        self.loads: set[Element] = set()
        self.elements = 0

    @property
    def bytes(self) -> int:
        """What it reads and writes. An array counts once, or only for the part that is read."""
        places = collections.Counter([value for value, _ in self.loads if value not in self.members])
        read = [min(value.size, count * self.size) * value.dtype.itemsize for value, count in places.items()]
        return sum(read) + sum([value.size * value.dtype.itemsize for value in self.outputs])


def schedule(wanted: Sequence[Value], others: Sequence[Value]) -> collections.deque[Kernel]:
    """Return the kernels that store the `wanted` values, and those of the `others` that are worth it."""
    pending = pending_before([*wanted, *others])
    demands = _junctions(pending, required := set(wanted))
    kernels: list[Kernel] = []
    homes: dict[Value, Kernel] = {}
    cones: dict[Value, tuple[set[Element], set[Value]]] = {}  # of inlined values, with the arrays read
    for value in pending:
        cone, reads = _cone(value, cones)
        demand = demands.get(value)
        if value in required or _is_worth_storing(value, cone, reads, demand):
            homes[value] = _place(value, cone, reads, kernels, homes)
            required.update([each for each in reads if homes.get(each) is not homes[value]])
            if demand and demand.is_held:
                required.add(value)
        else:
            cones[value] = cone, reads
            required.update(reads if demand and demand.is_held else ())
    for kernel in kernels:
        kernel.outputs = [each for each in kernel.members if each in required]
    return collections.deque([kernel for kernel in kernels if kernel.outputs])


def pending_before(roots: Sequence[Value]) -> list[Value]:
    """Return the pending values that lead to the roots, oldest first."""
    found: dict[int, Value] = {}
    waiting = list(roots)
    while waiting:
        if (value := waiting.pop()).operands and value.serial not in found:
            found[value.serial] = value
            waiting += value.operands
    return [found[serial] for serial in sorted(found)]


def _junctions(pending: list[Value], wanted: Collection[Value]) -> dict[Value, _Demand]:
    edges = collections.Counter([each for value in pending for each in value.operands])
    held = {value for value in pending if value.users > edges[value]}
    uses: dict[Value, set[Element]] = collections.defaultdict(set)  # by which junction, and where
    direct: dict[Value, set[Value]] = collections.defaultdict(set)
    demands = {}
    for value in reversed(pending):
        own = uses.pop(value, set())
        if value.function == VIEW:
            held.update(value.operands if value in held else ())
        else:
            shares = [_computed(root, at) / value.size for root, at in own]
            is_spread, later = max(shares, default=0) >= 2, _LATER_USES * (value in held)
            if later or is_spread or len(own) != 1 or value in wanted or value.function in (REDUCE, BARRIER):
                readers = [direct[root] for root in dict.fromkeys([root for root, _ in own])]
                for each in readers:
                    each.add(value)
                demands[value] = _Demand(
                    sum(shares) + later, readers + [set()] * later, is_spread, bool(later)
                )
                own = {(value, indices.own(value.domain))}
        for root, at in own:
            for operand, where in value.inputs(at):
                if operand.operands:
                    uses[operand].add((root, where))
                else:
                    direct[root].add(operand)
    return demands


def _computed(root: Value, at: Position) -> int:
    """Return how often the root's kernel computes an element `at` that position. Lanes may share it."""
    size, lanes = math.prod(root.domain), lanes_of(root)
    if lanes > 1:
        first = indices.variable("cell", size // lanes) * lanes
        one, other = (indices.composed(at, element_at(root, first + lane)) for lane in (0, 1))
        return size // lanes if one == other else size
    return size


def lanes_of(value: Value) -> int:
    """Return the length of the innermost axis if one thread is to own all of it, and otherwise 1."""
    if value.function == REDUCE:
        return int(value.detail[1].width)
    length = next((value.shape[axis] for axis in reversed(value.order) if value.shape[axis] > 1), 1)
    return length if length <= MAX_UNROLLED else 1


def element_at(value: Value, flat: Index) -> Position:
    """Return the position in a value's domain that a kernel reaches `flat` elements from its start."""
    return indices.unravelled(flat, value.domain, (0, 1, 2) if value.function == REDUCE else value.order)


def _cone(
    value: Value, cones: dict[Value, tuple[set[Element], set[Value]]]
) -> tuple[set[Element], set[Value]]:
    own = indices.own(value.domain)
    cone, reads = set() if value.function == VIEW else {(value, own)}, set()
    for operand, at in value.inputs(own):
        if operand in cones:
            elements, arrays = cones[operand]
            is_moved = at != indices.own(operand.shape)
            cone |= (
                {(each, indices.composed(where, at)) for each, where in elements} if is_moved else elements
            )
            reads |= arrays
        elif operand.function != CONSTANT:
            cone.add((operand, at))
            reads.add(operand)
    return cone, reads


def _is_worth_storing(value: Value, cone: set[Element], reads: set[Value], demand: _Demand | None) -> bool:
    if value.function in (VIEW, REDUCE, BARRIER):
        return value.function != VIEW
    is_large = len(cone) > _MAX_CONE or len(reads) > _MAX_READS
    if demand is None and not is_large:
        return False
    own = value.size * value.dtype.itemsize
    if (
        own >= max(_BROADCAST * _bytes(reads, value.size), _MIN_BROADCAST_BYTES)
        and len(reads) <= _MAX_KERNEL_READS
    ):
        return len(cone) > _MAX_BROADCAST_CONE or (
            demand is not None and demand.repeats > _MAX_BROADCAST_REPEATS
        )
    if demand is None or is_large:
        return True
    work = sum([_instructions(each, each in reads, value.size) for each, _ in cone])
    extra = sorted([_bytes(reads - each, value.size) for each in demand.readers])[:-1]  # one must read it all
    recomputing = (demand.repeats - 1) * value.size * work + sum(extra) * _BYTE
    return recomputing > (1 + len(demand.readers)) * own * _BYTE + _LAUNCH * demand.is_spread


def _bytes(arrays: set[Value], size: int) -> int:
    """Return what a kernel of that size reads of them."""
    return sum([min(each.size, size) * each.dtype.itemsize for each in arrays])


def _instructions(value: Value, is_read: bool, size: int) -> float:
    """Return the cost of an element, in a kernel of that size. A broadcast array is seldom read in packs."""
    if is_read:
        return 1 if 2 * value.size > size else _SINGLE_LOAD
    return instructions(value.function)


def instructions(function: str) -> float:
    return _INSTRUCTIONS.get(function, _OTHER_FUNCTION)


def _place(
    value: Value, cone: set[Element], reads: set[Value], kernels: list[Kernel], homes: dict[Value, Kernel]
) -> Kernel:
    """Add a value that is to be stored to a kernel, and return that."""
    size = math.prod(value.domain)
    first = max([len(kernels) - _RECENT_KERNELS, 0, *[homes[each].number for each in reads if each in homes]])
    for kernel in reversed(kernels[first:]):
        if _gains(kernel, size, cone, reads) and _joins(kernel, value, cone):
            break
    else:
        kernels.append(kernel := Kernel(len(kernels), size))
        kernel.split = value.detail[1] if value.function == REDUCE else None
    earlier = [kernel.members[each] + (each.function == REDUCE) for each in reads if each in kernel.members]
    kernel.members[value] = max(earlier, default=0)
    kernel.reads |= reads
    kernel.loads.update([element for element in cone if element[0] in reads])
    kernel.elements += len(cone)
    return kernel


def _gains(kernel: Kernel, size: int, cone: set[Element], reads: set[Value]) -> bool:
    """Return whether sharing the kernel would save traffic or a launch, and keep within the limits."""
    if (
        len(kernel.members) >= _MAX_MEMBERS
        or kernel.elements + len(cone) > _MAX_KERNEL_ELEMENTS
        or len(kernel.reads | reads) > _MAX_KERNEL_READS
    ):
        return False
    return max(size, kernel.size) <= _SMALL or any(
        each in kernel.reads or each in kernel.members for each in reads
    )


def _joins(kernel: Kernel, value: Value, cone: set[Element]) -> bool:
    """Return whether a thread of the kernel has all that the value needs of it, and adapt it if so."""
    size, whole, split = math.prod(value.domain), kernel.size, kernel.split
    if value.function == REDUCE:
        if size != whole or split not in (None, value.detail[1]):
            return False
        split = value.detail[1]
    elif split is None and size != whole:  # one of the two may have a short axis more
        larger = value if size > whole else next(iter(kernel.members))
        if larger.size != lanes_of(larger) * min(size, whole):
            return False
        whole, split = larger.size, Split.elementwise(larger.size, lanes_of(larger))
    elif split is not None and size not in (whole, whole // split.rows):
        return False

    flat = indices.variable("flat", size)
    rows, inner = (1, 1) if split is None else (split.rows, split.inner)
    total = flat // (rows * inner) * inner + flat % inner if size == whole else flat
    for member, at in cone:
        if member in kernel.members:
            strides = indices.dense_strides(member.shape, member.order)
            found = indices.offset(indices.composed(at, element_at(value, flat)), strides)
            if member.size < whole:
                is_own = found is total
            elif size == whole and found is flat:
                is_own = True
            else:  # then a thread must own a whole row
                is_own = split is not None and rows == split.width and inner == 1 and found // rows is total
            if not is_own:
                return False
    kernel.size, kernel.split = whole, split
    return True
