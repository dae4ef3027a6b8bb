"""Which Python code is the user's, and where it keeps the names that it has imported.

Code is the user's unless it belongs to the standard library, to an array library, or to an installed package
that has compiled parts. Such a package hands its arrays to C, which cannot take a tensor.
"""

import dis
import functools
import importlib.machinery
import inspect
import sys
import sysconfig
from collections.abc import Container, Iterator
from pathlib import Path
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

Namespace: TypeAlias = dict[str, Any]

_ARRAY_LIBRARIES = {"cudnn", "cupy", "cupy_backends", "cupyx", "jax", "numpy", "nvmath", "scipy", "tapegraph"}
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = Path(sysconfig.get_path("stdlib"))
_READS = {"LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"}
_MAX_CODES = 8192
_CACHE = type(functools.cache(len))

_admitted: set[str] = set()  # the packages of the functions that `differentiable` was given
_reads: dict[int, tuple[CodeType, dict[int, str] | None]] = {}  # by id; holding the code keeps its id unique
_cached_codes: dict[int, CodeType] = {}  # of the functions under `functools.cache` and its kin, by id


def is_users(namespace: Namespace) -> bool:
    """Return whether these are the globals of a user's code."""
    package = (name := str(namespace.get("__name__"))).partition(".")[0]
    if package in _ARRAY_LIBRARIES and namespace is getattr(sys.modules.get(name), "__dict__", namespace):
        return False
    if not isinstance(file := namespace.get("__file__"), str):  # a notebook's cell, or a built-in module
        return package not in sys.stdlib_module_names
    return package in _admitted or not _is_a_librarys(file)


@functools.cache
def _installed_at(file: str) -> Path | None:
    """Return the folder of the installed package that holds this file."""
    return next((x for x in (Path(file), *Path(file).parents) if x.parent.name in _INSTALLED), None)


@functools.cache
def _is_a_librarys(file: str) -> bool:
    folder = _installed_at(file)
    return Path(file).is_relative_to(_STANDARD) if folder is None else _has_compiled_parts(folder)


@functools.cache
def _has_compiled_parts(folder: Path) -> bool:
    return any(folder.rglob(f"*{importlib.machinery.EXTENSION_SUFFIXES[-1]}"))


def admit(f: Any) -> None:
    """Count the package of this function as the user's, whatever else is in it."""
    package = str(getattr(f, "__module__", None)).partition(".")[0]
    if package not in _admitted and package not in sys.stdlib_module_names:
        _admitted.add(package)
        _reads.clear()
        _survey.modules = []


def is_reading(frame: FrameType, name: str) -> bool:
    """Return whether the frame is the user's, and is at an instruction that reads this attribute.

    Compiled code has no frame of its own. So the `np.empty` inside a random generator's method looks like a
    read by the user's frame, but that is then at a call.
    """
    reads = _reads_of(frame)
    return reads is not None and reads.get(frame.f_lasti) == name


def is_users_frame(frame: FrameType) -> bool:
    return _reads_of(frame) is not None


def _reads_of(frame: FrameType) -> dict[int, str] | None:
    """Return the attributes that a user's code reads, by offset, and None for any other code."""
    if (known := _reads.get(id(code := frame.f_code))) is None:
        if len(_reads) >= _MAX_CODES:
            _reads.clear()
        reads = None
        if is_users(frame.f_globals):
            reads = {x.offset: x.argval for x in dis.get_instructions(code) if x.opname in _READS}
        known = _reads[id(code)] = code, reads
    return known[1]


def instruction_of(frame: FrameType) -> dis.Instruction | None:
    return _instructions(frame.f_code).get(frame.f_lasti)


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    return {each.offset: each for each in dis.get_instructions(code)}


def is_formatting(frame: FrameType) -> bool:
    """Return whether a frame that asks for a number is at a `%`, which then has a string on its left."""
    return (at := instruction_of(frame)) is not None and (at.opname, at.argrepr) == ("BINARY_OP", "%")


def is_filling_a_cache() -> bool:
    """Return whether a cached function is running, whose result will outlive the call that needs it."""
    frame: FrameType | None = sys._getframe(1) if _cached_codes else None
    while frame is not None and id(frame.f_code) not in _cached_codes:
        if frame.f_code.co_name == "_call_rebound":  # what lies beyond that call gets raw arrays from it
            return False
        frame = frame.f_back
    return frame is not None


class _Contents(NamedTuple):
    """What a namespace held when it was last searched."""

    ids: list[int]
    names: list[str]  # of the libraries' functions
    links: list[str]  # of the user's modules, and of functions with closures or other globals


class _Survey:
    """What the last search found. A later one looks again only at what has changed."""

    def __init__(self) -> None:
        self.modules: list[ModuleType] = []
        self.namespaces: list[Namespace] = []  # those of the modules that are worth a look
        self.contents: dict[int, _Contents] = {}  # by id

    def of_modules(self, wanted: Container[int]) -> list[Namespace]:
        if (modules := list(sys.modules.values())) != self.modules:
            found = [_variables(x) for x in modules if issubclass(type(x), ModuleType)]
            self.modules, self.namespaces = modules, []
            for namespace in filter(is_users, found):  # an installed module's names are taken not to change
                if not _installed_at(str(namespace.get("__file__"))) or self.within(namespace, wanted).names:
                    self.namespaces.append(namespace)
        return self.namespaces

    def within(self, namespace: Namespace, wanted: Container[int]) -> _Contents:
        ids, known = list(map(id, list(namespace.values()))), self.contents.get(id(namespace))
        if known is not None and known.ids == ids:
            return known
        if len(self.contents) >= _MAX_CODES:
            self.contents.clear()
        known = self.contents[id(namespace)] = _Contents(ids, [], [])
        for name, value in list(namespace.items()):
            if id(value) in wanted:
                known.names.append(name)
            elif type(value) is FunctionType:
                if is_users(value.__globals__) and (value.__closure__ or value.__globals__ is not namespace):
                    known.links.append(name)
            elif type(value) is ModuleType:
                if sys.modules.get(getattr(value, "__name__", "")) is not value:
                    known.links.append(name)
            else:
                _note_caches(value)
        return known


_survey = _Survey()


def _variables(module: ModuleType) -> Namespace:
    """Return a module's globals, without waking one that loads when it is first used."""
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def _note_caches(value: Any, is_member: bool = False) -> None:
    kind = type(value)
    if kind in (staticmethod, classmethod, property):
        _note_caches(value.fget if kind is property else value.__func__)
    elif kind in (_CACHE, functools.cached_property):
        if code := getattr(inspect.unwrap(value if kind is _CACHE else value.func), "__code__", None):
            _cached_codes[id(code)] = code
    elif issubclass(kind, type) and not is_member:
        for member in list(vars(value).values()):
            _note_caches(member, True)


def holders_of(wanted: Container[int], f: Any) -> Iterator[tuple[Namespace | CellType, str]]:
    """Yield each global of the user's, and each closure's cell, that holds an object with one of those ids.

    It searches the user's modules, and what `f` leads to: the globals of a script that is no module, say.
    """
    pending: list[Any] = [f, *_survey.of_modules(wanted)]
    seen: dict[int, Any] = {}
    while pending:
        if id(x := pending.pop()) in seen:
            continue
        seen[id(x)], kind = x, type(x)
        if kind is dict:
            contents = _survey.within(x, wanted)
            yield from [(x, name) for name in contents.names]
            pending += [each for each in map(x.get, contents.links) if type(each) is not dict]
        elif kind is FunctionType:
            pending += [x.__globals__, *(x.__closure__ or ())] if is_users(x.__globals__) else []
            pending += [x.__wrapped__] if "__wrapped__" in vars(x) else []
        elif kind is CellType:
            if id(value := contents_of(x)) in wanted:
                yield x, ""
            elif type(value) is not dict:
                pending.append(value)
        elif kind is ModuleType:
            pending += [vars(x)] if is_users(vars(x)) else []
        elif kind in (MethodType, functools.partial):
            pending.append(x.__func__ if kind is MethodType else x.func)
        else:
            _note_caches(x)


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None
