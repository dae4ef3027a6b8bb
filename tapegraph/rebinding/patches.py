"""The changes to the process that last while any thread is inside `tg.differentiable`.

The user's `np` stays NumPy's module, wherever it is kept. For the time, that module gets a class whose
attributes know who reads them: the user's code in such a thread gets a stand-in, and all else the real
function. A name that was imported with `from` is replaced by the stand-in itself.
"""

import builtins
import functools
import importlib
import sys
import threading
from collections.abc import Callable
from types import CellType, ModuleType
from typing import Any

import numpy as np

from tapegraph.engine.state import local, setting
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.matrices import Matrix
from tapegraph.numpy.namespace import (
    HoldsTensors,
    as_array,
    device_for,
    is_scalar,
    require_untracked,
    tensors_in,
)
from tapegraph.rebinding import stand_ins, users_code
from tapegraph.rebinding.stand_ins import StandIn

_IN_PLACE = {"__imul__": "*", "__itruediv__": "/"}
_lock = threading.RLock()
_calls: set[object] = set()  # a token for each that is running, in any thread
_undo: dict[tuple[int, str], Callable[[], Any]] = {}  # by the id of what was changed, and the name in it


class _Attribute:
    """A descriptor for one function of a library's module."""

    def __init__(self, module: ModuleType, name: str, stand_in: StandIn) -> None:
        self._variables, self._name, self._stand_in = vars(module), name, stand_in

    def __get__(self, module: Any, kind: Any = None) -> Any:
        try:
            value = self._variables[self._name]
        except KeyError:
            raise AttributeError(self._name) from None
        if local.state.rebinding is None or value is not self._stand_in._real:  # as under `mock.patch`
            return value
        return self._stand_in if users_code.is_reading(sys._getframe(1), self._name) else value

    def __set__(self, module: Any, value: Any) -> None:
        self._variables[self._name] = value._real if isinstance(value, StandIn) else value

    def __delete__(self, module: Any) -> None:
        del self._variables[self._name]


@functools.cache
def _class_for(module: ModuleType) -> type:
    found = stand_ins.for_module(module)
    return type("module", (type(module),), {name: _Attribute(module, name, found[name]) for name in found})


def _importing(real: Callable[..., Any]) -> Callable[..., Any]:
    """Return an import function under which a new module's top level sees the real libraries."""

    def call(*args: Any, **kwargs: Any) -> Any:
        state, count = local.state, len(sys.modules)
        if (rebinding := state.rebinding) is None:
            return real(*args, **kwargs)
        try:  # NumPy's C code imports all the time, and `setting` would take ten times as long
            state.rebinding = None
            module = real(*args, **kwargs)
        finally:
            state.rebinding = rebinding
        if len(sys.modules) != count:
            apply(rebinding.function)
        return module

    return call


def _taking_tensors(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    """Return an operator of NumPy's or SciPy's matrices that gives a tensor to our own matrices."""

    def call(matrix: Any, other: Any, /) -> Any:
        if local.state.rebinding is None or not isinstance(other, Tensor | HoldsTensors):
            return real(matrix, other)
        if isinstance(matrix, np.matrix):
            return Matrix(as_array(matrix, device_for(other))) * other
        if name not in _IN_PLACE:
            return getattr(_sparse().lifted(matrix, other), name)(other)
        require_untracked(f"SciPy's `{_IN_PLACE[name]}=`", tensors_in(other), "Write A = A * x, or A = A / x")
        return real(matrix, other.numpy()[()] if isinstance(other, Tensor) else other)

    return call


def _class_of(x: Tensor) -> type:
    """Return a tensor's `__class__`, which `isinstance` tries too: for a user, what it stands for."""
    if local.state.rebinding is None:
        return type(x)
    frame: Any = sys._getframe(1)
    if frame.f_globals.get("__name__") in ("abc", "functools"):  # for `numbers.Real`, or `singledispatch`
        frame = frame.f_back
    if not users_code.is_users_frame(frame):
        return type(x)
    return x.dtype.type if is_scalar(x) else np.ndarray


def _sparse() -> Any:
    return importlib.import_module("tapegraph.scipy.sparse")


@functools.cache
def _operators_of(module: ModuleType) -> list[tuple[type, str, Any]]:
    """Return the classes in which a sparse module defines its operators, each with a name and a wrapper."""
    matrices = [x for x in vars(module).values() if isinstance(x, type) and hasattr(x, "tocsr")]
    owners = {base for kind in matrices for base in kind.__mro__ if base is not object}
    return [
        (x, name, functools.partial(_taking_tensors, name))
        for x in owners
        for name in (*_sparse().OPERATORS, *_IN_PLACE)
        if name in vars(x)
    ]


def _set(owner: Any, name: str, change: Callable[[Any], Any]) -> None:
    if (id(owner), name) not in _undo:
        _undo[id(owner), name] = functools.partial(setattr, owner, name, old := getattr(owner, name))
        setattr(owner, name, change(old))


def _rebind(holder: dict[str, Any] | CellType, name: str) -> None:
    variables: Any = _Cell(holder) if isinstance(holder, CellType) else holder
    if stand_in := stand_ins.by_id.get(id(variables.get(name))):
        _undo[id(holder), name] = functools.partial(_unbind, variables, name, stand_in)
        variables[name] = stand_in


def _unbind(variables: Any, name: str, stand_in: StandIn) -> None:
    if variables.get(name) is stand_in:  # or the program has given the name another value since
        variables[name] = stand_in._real


class _Cell:
    """A closure's variable, as a mapping with one entry."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def get(self, name: str) -> Any:
        return users_code.contents_of(self._cell)

    def __setitem__(self, name: str, value: Any) -> None:
        self._cell.cell_contents = value


def apply(f: Any) -> None:
    """Make the changes that are still missing, for the modules that are loaded now and for `f`."""
    with _lock, setting("rebinding", None):
        count = 0
        while count != len(sys.modules):  # our own namespaces may load more
            count = len(sys.modules)
            for name in stand_ins.LIBRARIES:
                module = sys.modules.get(name)
                if module is not None and not getattr(module.__spec__, "_initializing", False):
                    kind = _class_for(module)
                    _set(module, "__class__", lambda _: kind)  # noqa: B023
                    for owner, method, wrap in _operators_of(module) if name.endswith(".sparse") else ():
                        _set(owner, method, wrap)
        _set(np.matrix, "__mul__", functools.partial(_taking_tensors, "__mul__"))
        _undo[id(Tensor), "__class__"] = functools.partial(Tensor._claim_class, type)
        Tensor._claim_class(_class_of)
        _set(builtins, "__import__", _importing)
        _set(importlib, "import_module", _importing)
        for holder, name in users_code.holders_of(stand_ins.by_id, f):
            _rebind(holder, name)


def acquire(token: object, f: Any) -> None:
    with _lock:
        _calls.add(token)
        apply(f)


def release(token: object) -> None:
    """Undo the changes, if this was the last call. After an interruption it can be called again."""
    with _lock:
        _calls.discard(token)
        for key in [] if _calls else list(_undo):
            _undo[key]()
            del _undo[key]
