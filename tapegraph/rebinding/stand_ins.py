"""For each of the libraries' functions, the object that a user's code gets in its place."""

import functools
import importlib
from types import ModuleType
from typing import Any

from tapegraph.engine.state import local
from tapegraph.rebinding import cupy_names, math_names

_SCIPY = "fft integrate linalg ndimage signal sparse sparse.linalg spatial.distance special stats"
_NUMPY = ["numpy", "numpy.fft", "numpy.linalg", "numpy.random"]
_WITH_A_NAMESPACE = [*_NUMPY, *[f"scipy.{name}" for name in _SCIPY.split()]]

# By the name of each module that is rebound, that of the one whose namespace answers for it.
LIBRARIES = {
    **{name: name for name in _WITH_A_NAMESPACE},
    **{name.replace("scipy", "cupyx.scipy").replace("numpy", "cupy"): name for name in _WITH_A_NAMESPACE},
    **{"cupyx": "", "cupyx.scipy": "", "math": "", "cmath": ""},
}


class StandIn:
    """It is `ours` in a thread that is inside `tg.differentiable`, and `real` in any other, or afterwards."""

    __slots__ = ("_ours", "_real")

    def __init__(self, real: Any, ours: Any) -> None:
        self._real, self._ours = real, ours

    def _meant(self) -> Any:
        return self._real if local.state.rebinding is None else self._ours

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._real if local.state.rebinding is None else self._ours)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        meant = self._meant()
        return getattr(meant if hasattr(meant, name) else self._real, name)

    def __getitem__(self, index: Any) -> Any:
        return self._meant()[index]

    def __instancecheck__(self, x: object) -> bool:
        return isinstance(x, self._meant())

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._real)

    def __mro_entries__(self, bases: Any) -> tuple[Any, ...]:
        return (self._real,)

    def __or__(self, other: Any) -> Any:
        return self._meant() | other

    def __ror__(self, other: Any) -> Any:
        return other | self._meant()

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)

    def __repr__(self) -> str:
        return repr(self._real)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple.__getitem__, ((self._real,), 0)


by_id: dict[int, StandIn] = {}  # of the real object


@functools.cache
def for_module(module: ModuleType) -> dict[str, StandIn]:
    """Return the stand-ins of one of the `LIBRARIES`, by name."""
    library, found = module.__name__, {}
    ours = importlib.import_module(f"tapegraph.{LIBRARIES[library]}") if LIBRARIES[library] else None
    for name, real in list(vars(module).items()):
        if name.startswith("_") or isinstance(real, ModuleType):
            continue
        if library in ("math", "cmath"):
            own = math_names.find(name, real, library)
        elif library.startswith("cupy"):
            own = cupy_names.find(name, real, ours, library)
        else:  # a tensor's `__class__` answers for `np.ndarray`
            own = real if name == "ndarray" else getattr(ours, name)
        if own is not real:
            found[name] = by_id.setdefault(id(real), StandIn(real, own))
    return found
