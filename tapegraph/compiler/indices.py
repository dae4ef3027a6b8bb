"""Integer expressions that say which element is read: sums of variables, quotients, remainders and lookups.

Each is simplified as it is made, by the ranges of its variables, and equal ones are one object. So a slice
of a padded array, or a roll and its inverse, come back to the very index that they began with:

    i = variable("i", 8)
    assert ((i + 1) % 8 - 1) % 8 is i

A *position* is a tuple with an index for each axis.
"""

import functools
import math
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from tapegraph.backend.devices import Shape

VARIABLE, QUOTIENT, REMAINDER, LOOKUP = "variable", "div", "mod", "lookup"

_remembered = functools.lru_cache(maxsize=2**15)
_all: weakref.WeakValueDictionary[Any, "Index"] = weakref.WeakValueDictionary()


class Atom(NamedTuple):
    """One term of an index, without its factor.

    By its `kind` it is a variable below `number`, the quotient or remainder of the index `of` by `number`, or
    the entry at `of` in the table `number`.
    """

    text: str  # first, so that atoms sort by it
    kind: str
    of: Any  # a variable's name, or the index
    number: int
    low: int
    high: int


class Index:
    """`constant` plus each atom times its factor. It lies from `low` to `high`, both included."""

    __slots__ = ("__weakref__", "constant", "high", "low", "terms", "text", "variables")

    def __init__(self, terms: tuple[tuple[Atom, int], ...], constant: int) -> None:
        self.terms, self.constant = terms, constant
        self.low = constant + sum([n * (atom.low if n > 0 else atom.high) for atom, n in terms])
        self.high = constant + sum([n * (atom.high if n > 0 else atom.low) for atom, n in terms])
        self.text = " + ".join([*(f"{n} * {atom.text}" for atom, n in terms), str(constant)])
        self.variables: frozenset[str] = frozenset().union(
            *[{atom.of} if atom.kind == VARIABLE else atom.of.variables for atom, _ in terms]
        )

    def __add__(self, other: "Index | int") -> "Index":
        return combination([(self, 1), (other, 1)] if isinstance(other, Index) else [(self, 1), (ONE, other)])

    def __sub__(self, other: int) -> "Index":
        return self + -other

    def __mul__(self, factor: int) -> "Index":
        return combination([(self, factor)])

    def __floordiv__(self, divisor: int) -> "Index":
        return _quotient(self, divisor)

    def __mod__(self, divisor: int) -> "Index":
        return _remainder(self, divisor)

    def __repr__(self) -> str:
        return self.text

    @property
    def is_linear(self) -> bool:
        return all(atom.kind == VARIABLE for atom, _ in self.terms)

    @property
    def has_quotient(self) -> bool:
        return any(
            atom.kind in (QUOTIENT, LOOKUP) or (atom.kind == REMAINDER and atom.of.has_quotient)
            for atom, _ in self.terms
        )

    def is_below(self, length: int) -> bool:
        """Return whether it surely lies on an axis of that length."""
        return self.low >= 0 and self.high < length

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Return its value, given an integer or an array of them for each variable. It has no lookups."""
        found: Any = self.constant
        for atom, factor in self.terms:
            if atom.kind == VARIABLE:
                found = found + factor * values[atom.of]
            else:
                inner = atom.of.evaluate(values)
                found = found + factor * (
                    inner // atom.number if atom.kind == QUOTIENT else inner % atom.number
                )
        return found


Position: TypeAlias = tuple[Index, ...]


def _index(factors: Mapping[Atom, int], constant: int) -> Index:
    terms = tuple(sorted([each for each in factors.items() if each[1]]))
    if (found := _all.get((terms, constant))) is None:
        found = _all.setdefault((terms, constant), Index(terms, constant))
    return found


def constant(value: int) -> Index:
    return _index({}, value)


ZERO, ONE = constant(0), constant(1)


def variable(name: str, length: int) -> Index:
    return (
        ZERO
        if length <= 1
        else _index({Atom(f"{name}<{length}", VARIABLE, name, length, 0, length - 1): 1}, 0)
    )


def lookup(table: int, place: Index, length: int) -> Index:
    """Return the integer at that place in a table, whose entries are from 0 up to `length`."""
    atom = Atom(f"table{table:020}[{place.text}]", LOOKUP, place, table, 0, length - 1)
    return ZERO if length <= 1 else _index({atom: 1}, 0)


def combination(parts: Iterable[tuple[Index, int]]) -> Index:
    """Return the sum of each index times its factor."""
    factors: dict[Atom, int] = {}
    total = 0
    for index, scale in parts:
        total += index.constant * scale
        for atom, factor in index.terms:
            factors[atom] = factors.get(atom, 0) + factor * scale
    for atom, factor in factors.items():
        if atom.kind == REMAINDER and factor:  # x % n + n * (x // n) is x
            whole, scale = atom.of // atom.number, factor * atom.number
            if whole.terms and all(factors.get(each) == n * scale for each, n in whole.terms):
                rest = _index({**factors, atom: 0}, total)
                return combination([(rest, 1), (whole, -scale), (atom.of, factor)])
    return _index(factors, total)


def _split(index: Index, unit: int) -> tuple[Index, Index]:
    """Return `a` and `b` such that the index is `unit * a + b`, with as much as can be in `a`."""
    whole = _index({atom: n // unit for atom, n in index.terms if not n % unit}, 0)
    rest = _index({atom: n for atom, n in index.terms if n % unit}, index.constant)
    periods = rest.low // unit
    return whole + periods, rest - periods * unit


def _common_unit(index: Index, divisor: int) -> tuple[int, Index, Index] | None:
    """Return a factor of the divisor and the `_split` by it, if what is left over is below that factor."""
    for unit in sorted({math.gcd(divisor, n) for _, n in index.terms} - {1}, reverse=True):
        whole, rest = _split(index, unit)
        if rest.high < unit:
            return unit, whole, rest
    return None


@_remembered
def _quotient(index: Index, divisor: int) -> Index:
    whole, rest = _split(index, divisor)
    if rest.high < divisor:
        return whole
    if found := _common_unit(rest, divisor):
        return whole + found[1] // (divisor // found[0])
    atom, factor = rest.terms[0]
    inner: Index = atom.of
    is_alone = factor == 1 and len(rest.terms) == 1
    if is_alone and atom.kind == QUOTIENT:
        return whole + (inner + rest.constant * atom.number) // (atom.number * divisor)
    if is_alone and atom.kind == REMAINDER and not rest.constant and not atom.number % divisor:
        return whole + inner // divisor % (atom.number // divisor)  # the form that `combination` can undo
    atom = Atom(f"({rest.text}) / {divisor}", QUOTIENT, rest, divisor, 0, rest.high // divisor)
    return whole + _index({atom: 1}, 0)


@_remembered
def _remainder(index: Index, divisor: int) -> Index:
    # Factors are reduced, or they would multiply up from one reshape to the next, and overflow.
    small = _index({atom: n % divisor if abs(n) > divisor else n for atom, n in index.terms}, index.constant)
    _, rest = _split(small, divisor)
    if rest.high < divisor:
        return rest
    for atom, factor in rest.terms:
        if atom.kind == REMAINDER and not factor * atom.number % divisor:  # the inner one changes nothing
            others = _index({**dict(rest.terms), atom: 0}, rest.constant)
            return combination([(others, 1), (atom.of, factor)]) % divisor
    if found := _common_unit(rest, divisor):
        unit, whole, small = found
        return whole % (divisor // unit) * unit + small
    return _index({Atom(f"({rest.text}) % {divisor}", REMAINDER, rest, divisor, 0, divisor - 1): 1}, 0)


@_remembered
def substituted(index: Index, values: tuple[tuple[str, Index], ...]) -> Index:
    """Return the index with other indices in place of some of its variables."""
    parts = [(ONE, index.constant)]
    for atom, factor in index.terms:
        if atom.kind == VARIABLE:
            parts.append((dict(values).get(atom.of) or _index({atom: 1}, 0), factor))
        elif atom.kind == LOOKUP:
            parts.append((lookup(atom.number, substituted(atom.of, values), atom.high + 1), factor))
        else:
            inner = substituted(atom.of, values)
            parts.append((inner // atom.number if atom.kind == QUOTIENT else inner % atom.number, factor))
    return combination(parts)


def axis_name(axis: int) -> str:
    return f"i{axis}"


@_remembered
def own(shape: Shape) -> Position:
    """Return the position of any element of that shape: a variable for each axis."""
    return tuple([variable(axis_name(axis), length) for axis, length in enumerate(shape)])


@_remembered
def composed(position: Position, at: Position) -> Position:
    """Return a position that is written in the variables of `own`, for the element `at`."""
    values = tuple([(axis_name(axis), index) for axis, index in enumerate(at)])
    return tuple([substituted(index, values) for index in position])


@_remembered
def offset(position: Position, strides: Shape) -> Index:
    return combination(zip(position, strides, strict=True))


@_remembered
def dense_strides(shape: Shape, order: Shape) -> Shape:
    """Return the strides, in elements, of an array whose axes lie in that order, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


@_remembered
def unravelled(flat: Index, shape: Shape, order: Shape) -> Position:
    """Return the position of the element that lies `flat` elements into such an array."""
    strides = dense_strides(shape, order)
    return tuple([flat // stride % max(length, 1) for length, stride in zip(shape, strides, strict=True)])
