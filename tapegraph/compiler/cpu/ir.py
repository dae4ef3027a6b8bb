"""Writes LLVM's text. Arithmetic on `Lanes` appends instructions to their `Code`.

    x = code.load(pointer, place, float32, 16)
    code.store(pointer, place, (x * x + 1).sqrt())

No instruction has a fast-math flag, so LLVM changes no result by a bit.
"""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tapegraph.backend.dtypes import INTEGERS, DType, bool_, float32, float64, int64

TYPES = {bool_: "i1", float32: "float", float64: "double"} | {x: f"i{8 * x.itemsize}" for x in INTEGERS}
ATTRIBUTES = 'nounwind "min-legal-vector-width"="512"'  # or LLVM would halve the widest vectors
_IN_NAMES = {"float": "f32", "double": "f64"}


class Unsupported(Exception):
    """A kernel has a dtype or a function for which there is no code here."""


def literal(number: Any, dtype: DType) -> str:
    if dtype.kind == "f":  # a float is written as the double that equals it
        return f"0x{struct.pack('>d', float(dtype.type(number))).hex()}"
    return str(int(number))


class Lanes:
    """A vector of `width` numbers. With a width of 1 it is a scalar, which serves for any width."""

    __slots__ = ("code", "dtype", "name", "width")

    def __init__(self, code: "Code", name: str, dtype: DType, width: int = 1) -> None:
        self.code, self.name, self.dtype, self.width = code, name, dtype, width

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, x: Any) -> "Lanes":
        return x if isinstance(x, Lanes) else self.code.constant(x, self.dtype)

    def spread(self, width: int) -> "Lanes":
        if width == self.width:
            return self
        kind = type_of(self.dtype, width)
        first = self.code.emit(f"insertelement {kind} poison, {self}, i32 0", self.dtype, width)
        mask = f"<{width} x i32> zeroinitializer"
        return self.code.emit(f"shufflevector {first}, {kind} poison, {mask}", self.dtype, width)

    def picked(self, places: Sequence[int], other: "Lanes | None" = None) -> "Lanes":
        """Return the lanes at these places, which go on into `other`."""
        if len(places) == 1:
            return self.code.emit(f"extractelement {self}, i32 {places[0]}", self.dtype)
        mask = f"<{len(places)} x i32> <{', '.join([f'i32 {each}' for each in places])}>"
        second = f"{self.type} poison" if other is None else other
        return self.code.emit(f"shufflevector {self}, {second}, {mask}", self.dtype, len(places))

    def binary(self, forms: str, other: Any, dtype: DType | None = None) -> "Lanes":
        """`forms` has the instruction for floats, for signed integers and for others, between commas."""
        a, b = alike(self, self.like(other))
        form = forms.split(",")[{"f": 0, "i": 1}.get(self.dtype.kind, 2)]
        return self.code.emit(f"{form} {a}, {b.name}", self.dtype if dtype is None else dtype, a.width)

    def __add__(self, other: Any) -> "Lanes":
        return self.binary("fadd,add,add", other)

    def __sub__(self, other: Any) -> "Lanes":
        return self.binary("fsub,sub,sub", other)

    def __mul__(self, other: Any) -> "Lanes":
        return self.binary("fmul,mul,mul", other)

    def __truediv__(self, other: Any) -> "Lanes":
        return self.binary("fdiv,udiv,udiv", other)  # an integer is an index, which is never negative

    def __mod__(self, other: Any) -> "Lanes":
        return self.binary("frem,urem,urem", other)

    def __and__(self, other: Any) -> "Lanes":
        return self.binary(",and,and", other)

    def __or__(self, other: Any) -> "Lanes":
        return self.binary(",or,or", other)

    def __xor__(self, other: Any) -> "Lanes":
        return self.binary(",xor,xor", other)

    def __lshift__(self, other: Any) -> "Lanes":
        return self.binary(",shl,shl", other)

    def __rshift__(self, other: Any) -> "Lanes":
        return self.binary(",ashr,lshr", other)

    def __lt__(self, other: Any) -> "Lanes":
        return self.binary("fcmp olt,icmp slt,icmp ult", other, bool_)

    def __le__(self, other: Any) -> "Lanes":
        return self.binary("fcmp ole,icmp sle,icmp ule", other, bool_)

    def __gt__(self, other: Any) -> "Lanes":
        return self.like(other) < self

    def __ge__(self, other: Any) -> "Lanes":
        return self.like(other) <= self

    def equals(self, other: Any) -> "Lanes":
        return self.binary("fcmp oeq,icmp eq,icmp eq", other, bool_)

    def is_below(self, limit: Any) -> "Lanes":
        """Return whether an index is from 0 up to `limit`."""
        return self.binary(",icmp ult,", limit, bool_)

    def __invert__(self) -> "Lanes":
        return self ^ -1

    def __neg__(self) -> "Lanes":
        is_float = self.dtype.kind == "f"
        return self.code.emit(f"fneg {self}", self.dtype, self.width) if is_float else self.like(0) - self

    def call(self, name: str, *others: Any) -> "Lanes":
        """Call one of LLVM's intrinsics, whose operands and result have one type."""
        given = alike(self, *map(self.like, others))
        return self.code.call(f"llvm.{name}.{suffix(given[0])}", given, self.dtype, given[0].width)

    def sqrt(self) -> "Lanes":
        return self.call("sqrt")

    def converted(self, instruction: str, dtype: DType) -> "Lanes":
        return self.code.emit(f"{instruction} {self} to {type_of(dtype, self.width)}", dtype, self.width)

    def astype(self, dtype: DType) -> "Lanes":
        own = self.dtype
        if dtype == own:
            return self
        if dtype == bool_:
            return ~self.equals(0)
        if own.kind == dtype.kind == "f":
            return self.converted("fpext" if dtype == float64 else "fptrunc", dtype)
        if dtype.kind == "f":
            return self.converted("sitofp" if own.kind == "i" else "uitofp", dtype)
        if own.kind == "f":  # what does not fit gives some number, as in NumPy, and must not give poison
            whole = self.converted(*("fptoui", dtype) if dtype == np.uint64 else ("fptosi", int64))
            return self.code.emit(f"freeze {whole}", whole.dtype, self.width).astype(dtype)
        if own == bool_ or own.itemsize < dtype.itemsize:
            return self.converted("sext" if own.kind == "i" else "zext", dtype)
        return self.converted("trunc" if own.itemsize > dtype.itemsize else "bitcast", dtype)


@functools.cache
def type_of(dtype: DType, width: int) -> str:
    if dtype not in TYPES:
        raise Unsupported(dtype)
    return TYPES[dtype] if width == 1 else f"<{width} x {TYPES[dtype]}>"


def suffix(x: Lanes) -> str:
    """Return a type as an intrinsic's name has it."""
    name = _IN_NAMES.get(TYPES[x.dtype], TYPES[x.dtype])
    return name if x.width == 1 else f"v{x.width}{name}"


def alike(*values: Lanes) -> list[Lanes]:
    width = max([x.width for x in values])
    return [x.spread(width) for x in values]


def where(mask: Lanes, a: Any, b: Any) -> Lanes:
    known = a if isinstance(a, Lanes) else b
    given = alike(mask, known.like(a), known.like(b))
    return mask.code.emit(f"select {', '.join(map(str, given))}", known.dtype, given[0].width)


class Code:
    """The body of one function. `head` is its first block, and `declared` the functions that it calls."""

    def __init__(self) -> None:
        self.head: list[str] = []
        self.lines: list[str] = []
        self.declared: dict[str, None] = {}
        self._count = 0

    def name(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, instruction: str, dtype: DType, width: int = 1) -> Lanes:
        self.lines.append(f"  {(name := self.name())} = {instruction}")
        return Lanes(self, name, dtype, width)

    def constant(self, number: Any, dtype: DType) -> Lanes:
        return Lanes(self, literal(number, dtype), dtype)

    def counting(self, width: int) -> Lanes:
        """Return each lane's number."""
        numbers = ", ".join([f"i64 {n}" for n in range(width)])
        return Lanes(self, f"<{numbers}>", int64, width) if width > 1 else self.constant(0, int64)

    def call(self, name: str, given: Sequence[Any], dtype: DType, width: int = 1) -> Lanes:
        kinds = ", ".join([x.type if isinstance(x, Lanes) else x.rpartition(" ")[0] for x in given])
        self.declared[f"declare {type_of(dtype, width)} @{name}({kinds})"] = None
        return self.emit(f"call {type_of(dtype, width)} @{name}({', '.join(map(str, given))})", dtype, width)

    # Memory, where a bool is a byte

    def _address(self, pointer: str, place: Lanes, dtype: DType) -> str:
        return self.emit(f"getelementptr {type_of(dtype, 1)}, ptr {pointer}, {place}", int64).name

    def load(self, pointer: str, place: Lanes, dtype: DType, width: int = 1) -> Lanes:
        """Read an input: `width` neighbours from a scalar place, or an element for each lane's place."""
        stored = np.dtype(np.uint8) if dtype == bool_ else dtype
        address = self._address(pointer, place, stored)
        if (count := place.width) == 1:
            kind = type_of(stored, width)
            x = self.emit(f"load {kind}, ptr {address}, align 1, !invariant.load !{{}}", stored, width)
        else:
            nothing, mask = Lanes(self, "poison", stored, count), self.constant(1, bool_).spread(count)
            given = f"<{count} x ptr> {address}", "i32 1", mask, nothing
            x = self.call(f"llvm.masked.gather.{suffix(nothing)}.v{count}p0", given, stored, count)
        return x.astype(dtype)

    def store(self, pointer: str, place: Lanes, x: Lanes) -> None:
        x = x.astype(np.dtype(np.uint8)) if x.dtype == bool_ else x
        self.lines.append(f"  store {x}, ptr {self._address(pointer, place, x.dtype)}, align 1")

    def interleaved(self, parts: Sequence[Lanes], width: int) -> Lanes:
        """Return the first lane of each part, then the second of each, and so on."""
        joined, count = [x.spread(width) for x in parts], len(parts)
        if count == 1:
            return joined[0]
        while len(joined) > 1:
            joined += joined[-1:] * (len(joined) % 2)
            pairs = zip(joined[::2], joined[1::2], strict=True)
            joined = [a.picked(range(2 * a.width), b) for a, b in pairs]
        return joined[0].picked([part * width + lane for lane in range(width) for part in range(count)])

    # Control

    def _begin(self, label: str) -> None:
        self.lines += f"  br label %{label}", f"{label}:"

    @contextlib.contextmanager
    def only_if(self, test: Lanes) -> Iterator[None]:
        inside, after = self.name("then"), self.name("after")
        self.lines += f"  br {test}, label %{inside}, label %{after}", f"{inside}:"
        yield
        self._begin(after)

    @contextlib.contextmanager
    def loop(self, start: Lanes, stop: Lanes) -> Iterator[Lanes]:
        counter, top = Variable(start), self.name("loop")
        self._begin(top)
        with self.only_if((at := counter.get()) < stop):
            yield at
            counter.set(at + 1)
            self.lines += f"  br label %{top}", f"{self.name('unreached')}:"


def subroutine(function: Callable[[Lanes], Lanes]) -> Callable[[Lanes], Lanes]:
    """Make a long function of one vector one of LLVM's, so that its text is written only once."""

    @functools.cache
    def defined(dtype: DType, width: int) -> tuple[str, dict[str, None]]:
        y = function(x := Lanes(code := Code(), "%x", dtype, width))
        name = f"own_{function.__name__}_{suffix(x)}"
        head = f"define internal {x.type} @{name}({x}) alwaysinline {ATTRIBUTES} {{"
        return name, code.declared | {"\n".join([head, *code.head, *code.lines, f"  ret {y}", "}"]): None}

    def call(x: Lanes) -> Lanes:
        name, needed = defined(x.dtype, x.width)
        x.code.declared |= needed
        return x.code.emit(f"call {x.type} @{name}({x})", x.dtype, x.width)

    return call


class Variable:
    """What a loop or a branch may change. LLVM keeps it in registers."""

    def __init__(self, first: Lanes) -> None:
        self._like, self._place = first, first.code.name("%variable")
        first.code.head.append(f"  {self._place} = alloca {first.type}")
        self.set(first)

    def get(self) -> Lanes:
        x = self._like
        return x.code.emit(f"load {x.type}, ptr {self._place}", x.dtype, x.width)

    def set(self, x: Lanes) -> None:
        x.code.lines.append(f"  store {x.spread(self._like.width)}, ptr {self._place}")
