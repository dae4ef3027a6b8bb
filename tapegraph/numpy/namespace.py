"""What every function of `tapegraph.numpy` and `tapegraph.scipy` does around its own work.

Its new arrays are tensors, so that tracked values can be written into them later. And where we have no
answer of our own, the real library gives one, unless that would drop a gradient.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import CPU, Array, owner_of
from tapegraph.engine.create import as_tensor, device_among, tensor
from tapegraph.engine.state import is_tracked, local, noted_refusal
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays.indexing import zero_d_arrays
from tapegraph.ops.arrays.joining import stack
from tapegraph.utils import source
from tapegraph.utils.errors import BAD_INPUT, name_error
from tapegraph.utils.trees import leaves_of, map_leaves

Function = Callable[..., Any]

GIVE_IT_A_GRADIENT = "tg.linear_op or @tg.op can give it one, or pass x.detach() for the values alone"
_PLAIN_ARRAYS = "ndarray", "IntegerArray"


class Lacking(Exception):
    """Raised by a function of ours for arguments that it does not support, as in `Lacking("order=5")`."""


class HoldsTensors:
    """The base of objects that count as an argument with tensors in it, such as our sparse matrices."""

    def _tensors(self) -> list[Tensor]:
        raise NotImplementedError

    def _as_array(self) -> Tensor:
        raise TypeError("expected a dense array, got a sparse matrix; use its toarray()")

    def _on_values(self) -> Any:
        """Return the real library's object, with these values, on the host."""
        raise NotImplementedError


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for x in leaves_of(tree):
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, HoldsTensors):
            found += x._tensors()
    return found


def device_for(tree: Any = None) -> str:
    """Return where a call with these arguments makes its arrays."""
    given = [*tensors_in(tree), *filter(devices.is_gpu_array, leaves_of(tree))]
    return device_among(given) or local.state.array_device or devices.get_default_device()


def as_array(value: Any, device: str) -> Tensor:
    """Return `np.asarray(value)` as a tensor. Lists may hold tensors, and numbers get NumPy's dtypes."""
    if isinstance(value, HoldsTensors):
        value = value._as_array()
    if isinstance(value, Tensor):
        return value.to(device) if value._device != device else value
    if not (isinstance(value, list | tuple) and (known := tensors_in(value))):
        return as_tensor(value if devices.is_array(value) else np.asarray(value), device)
    others = [x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype for x in leaves_of(value)]
    dtype = known[0].dtype if len(set(others)) == 1 else np.result_type(*map(dtypes.accumulator, others))
    members = [as_array(each, device) for each in value]
    return stack([x if x.dtype == dtype else x.astype(dtype) for x in members])


def as_arrays(*values: Any) -> list[Tensor]:
    """Return `as_array` of each, on one device."""
    device = device_for(values)
    return [as_array(each, device) for each in values]


def adopted(result: Any, given: Any, device: str | None = None) -> Any:
    """Return the result of a real library's function, with tensors in place of its new arrays."""
    if devices.is_array(result) and not isinstance(result, np.generic):
        return _adopted_array(result, given, device or device_for(given))
    if type(result) in (tuple, list) or hasattr(result, "_make"):
        return getattr(result, "_make", type(result))([adopted(each, given, device) for each in result])
    return result


def _adopted_array(array: Array, given: Any, device: str) -> Any:
    state, owner = local.state, owner_of(array)
    if type(array).__name__ not in _PLAIN_ARRAYS or array.dtype not in dtypes.SUPPORTED:
        return array  # such as a masked array, or strings
    for x in leaves_of(given):
        if isinstance(x, Tensor) and owner_of(x._array) is owner and array.dtype in dtypes.INEXACT:
            if state.rebinding is not None:
                state.rebinding.settle(array)
            return x._view(array)
        if devices.is_array(x) and not isinstance(x, np.generic) and owner_of(x) is owner:
            return array  # a view of a raw array, which must go on sharing its memory
    if isinstance(array, np.ndarray) and not (owner.flags.owndata and array.flags.writeable):
        if device != CPU and owner.flags.owndata and array.dtype in dtypes.INEXACT and tensors_in(given):
            raise TypeError("it gives a view that a GPU tensor cannot have. Pass x.numpy() for a copy's")
        return array  # such as a file's memory
    if state.rebinding is not None and not state.rebinding.wants_tensor(array.dtype):
        return state.rebinding.kept_raw(array)
    is_in_place = state.tracer is None and devices.device_of(array) == device
    return noted_raw(as_numpys(Tensor(array) if is_in_place else tensor(array, device=device)), ())


def as_numpys(x: Tensor) -> Tensor:
    """Return `x`, which is to count as an array and not a scalar even if it has no axes."""
    if not x.ndim:
        zero_d_arrays[x._key] = x
    return x


def is_scalar(x: Tensor) -> bool:
    """Return whether NumPy would have a scalar in its place."""
    return not x.ndim and x._key not in zero_d_arrays


def noted_raw(result: Any, given: Any) -> Any:
    """Tell `tg.compile` that the result stands for raw arrays if the arguments do, and return it."""
    if (tracer := local.state.tracer) is not None:
        tracer.note_raw([result], [given])
    return result


def require_untracked(name: str, tensors: list[Tensor], cure: str) -> None:
    if any(map(is_tracked, tensors)):
        fault = f"{name} is not differentiated, and would drop the gradient of a tracked tensor"
        raise noted_refusal(TypeError(f"{fault}. {cure}. It was called {source.here(())}"))


def on_values(function: Function, name: str, args: Any, kwargs: dict[str, Any], cure: str) -> Any:
    """Call the real library on read-only host arrays, or raise if a tensor is tracked."""
    require_untracked(name, tensors_in((args, kwargs)), cure)
    args, kwargs = map_leaves(_read_only, (args, kwargs))
    return function(*args, **kwargs)


def _read_only(value: Any) -> Any:
    """Return a read-only host array. A write would be lost on a GPU, and hidden from the tape on a CPU."""
    if isinstance(value, HoldsTensors):
        return value._on_values()
    if not isinstance(value, Tensor):
        return value
    array = np.asarray(value).view()
    array.flags.writeable = False
    return array


def answering(real: Function, name: str, ours: Function | None = None, always: bool = False) -> Function:
    """Return the function that is `ours` if an argument holds a tensor, and otherwise `real`.

    `ours` may raise `Lacking`. With `always` it answers without a tensor too, since a function among the
    arguments may close over one.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        given, what = (args, kwargs), name
        has_tensors = bool(tensors_in(given))
        try:
            if ours is not None and (has_tensors or always):
                return noted_raw(ours(*args, **kwargs), given)
        except Lacking as lacking:
            what = f"{name} with {lacking}"
        except BAD_INPUT as error:
            name_error(error, name, replace=True)
            raise
        if not has_tensors:
            return adopted(real(*args, **kwargs), given)
        return adopted(on_values(real, what, args, kwargs, GIVE_IT_A_GRADIENT), given)

    return functools.update_wrapper(call, real if ours is None else ours, updated=())


def in_place_of(library: str, always: bool = False) -> Callable[[Function], Function]:
    """Make a function the `answering` one for its namesake in that module, such as "scipy.linalg"."""

    def decorate(ours: Function) -> Function:
        real = getattr(importlib.import_module(library), ours.__name__)
        return answering(real, f"{library}.{ours.__name__}", ours, always)

    return decorate


def is_function(value: Any) -> bool:
    """Return whether a library's attribute is a function or a ufunc, and not a class or other object."""
    kind = type(value).__name__
    return callable(value) and not isinstance(value, type) and ("func" in kind.lower() or "method" in kind)


def the_rest_of(library: str, wrap: Callable[[Any, str], Any] = answering) -> Callable[[str], Any]:
    """Return the `__getattr__` that gives our module the other names of the real one."""

    def find(name: str) -> Any:
        own = f"tapegraph.{library}"
        if name == "__all__":
            return list(importlib.import_module(library).__all__)
        if name.startswith("_") and name != "__version__":
            raise AttributeError(f"module {own!r} has no attribute {name!r}")
        real = getattr(importlib.import_module(library), name)
        found = wrap(real, f"{library}.{name}") if is_function(real) else real
        vars(sys.modules[own])[name] = found
        return found

    return find
