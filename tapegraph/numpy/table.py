"""Which of NumPy's functions a tensor answers, and with what."""

import functools
from typing import Any

import numpy as np

import tapegraph as tg
from tapegraph.backend import devices
from tapegraph.engine.create import device_among
from tapegraph.engine.state import known_values, local
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy import spellings
from tapegraph.numpy.spellings import Function
from tapegraph.ops.members import per_member
from tapegraph.utils.trees import leaves_of, map_leaves

_OPS = "tapegraph.ops."

# NumPy's other names for our ops.
_ALIASES = {"amax": "max", "amin": "min", "around": "round", "fabs": "abs", "fix": "trunc", "rint": "round"}
_ALIASES |= {"positive": "copy"}

# The functions whose results are shapes, indices, counts or truth values.
_WITHOUT_GRADIENT = """
    allclose argmax argmin argpartition argwhere array_equal array_equiv can_cast count_nonzero digitize
    flatnonzero isclose iscomplex iscomplexobj isin isneginf isposinf isreal isrealobj lexsort
    linalg.matrix_rank may_share_memory nanargmax nanargmin ndim nonzero result_type searchsorted shape
    shares_memory signbit size unravel_index diag_indices_from tril_indices_from triu_indices_from
"""

CONVERSIONS: set[Any] = {np.array, np.asarray, np.asanyarray}
CONSTRUCTORS: set[Any] = {
    *CONVERSIONS,
    np.arange,
    np.empty,
    np.eye,
    np.full,
    np.identity,
    np.ones,
    np.tri,
    np.zeros,
}

# The functions that take a list of arrays first. In any other, a list that holds tensors is one array.
JOINING: set[Any] = {
    np.concatenate,
    np.stack,
    np.hstack,
    np.vstack,
    np.dstack,
    np.column_stack,
    np.linalg.multi_dot,
}
# The functions whose 0-d result is an array and not a scalar, so that `+=` writes into it.
NEVER_SCALAR: set[Any] = CONSTRUCTORS | {np.copy, np.reshape, np.squeeze}
NEVER_SCALAR |= {np.empty_like, np.full_like, np.ones_like, np.zeros_like}
NESTED: set[Any] = {np.block, np.select, np.apply_along_axis}
# The functions for which CuPy takes no numbers or tuples as the first two arguments.
_COMPARING: set[Any] = {
    np.allclose,
    np.array_equal,
    np.array_equiv,
    np.digitize,
    np.isclose,
    np.isin,
    np.searchsorted,
}
_ABOUT_TYPES: set[Any] = {
    np.can_cast,
    np.iscomplexobj,
    np.isrealobj,
    np.ndim,
    np.result_type,
    np.shape,
    np.size,
}

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min", "logaddexp": "logsumexp"}
_REDUCTIONS |= {"logical_and": "all", "logical_or": "any"}
_ACCUMULATIONS = {"add": "cumsum", "multiply": "cumprod"}


def _numpys(name: str) -> Any:
    """Return NumPy's function of that name, or None if this release lacks it."""
    found: Any = np
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def name_of(function: Any) -> str:
    """Return a name such as "np.fft.fft2". Another library's ufunc has only its own name."""
    names = [f"{module}{function.__name__}" for module in ("", "fft.", "linalg.", "lib.stride_tricks.")]
    return next((f"np.{name}" for name in names if _numpys(name) is function), str(function.__name__))


@functools.cache
def functions() -> dict[Any, Function]:
    """Return our function for each of NumPy's. A public op answers for the one that has its name."""
    public = {name: getattr(tg, name) for name in tg.__all__}
    ops = {  # without the second forms that some have for PyTorch's arguments
        name: getattr(f, "_ours", f)
        for name, f in public.items()
        if getattr(f, "__module__", "").startswith(_OPS)
    }
    named = (
        ops | {f"fft.{name}": f for name, f in ops.items()} | {f"linalg.{name}": f for name, f in ops.items()}
    )
    named |= {alias: ops[name] for alias, name in _ALIASES.items()}
    named |= spellings.BY_NAME
    named |= {name: _without_gradient(_numpys(name)) for name in _WITHOUT_GRADIENT.split()}
    found = {theirs: ours for name, ours in named.items() if callable(theirs := _numpys(name))}
    return {theirs: ours for theirs, ours in found.items() if theirs not in CONSTRUCTORS}


def for_ufunc(ufunc: np.ufunc, method: str) -> Function | None:
    ours = functions().get(ufunc)
    if ours is None or method == "__call__":
        return ours
    if method == "outer":
        return functools.partial(spellings.all_pairs, ours)
    name = {"reduce": _REDUCTIONS, "accumulate": _ACCUMULATIONS}.get(method, {}).get(ufunc.__name__)
    return None if name is None else functools.partial(getattr(tg, name), axis=0)


def _without_values(x: Any) -> Any:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Tensor) else x


def _known(x: Any) -> Any:
    return values if isinstance(x, Tensor) and (values := known_values(x)) is not None else x


def _without_gradient(function: Any) -> Function:
    """NumPy's function of the raw arrays, which is CuPy's on a GPU."""

    def call(*args: Any, **options: Any) -> Any:
        device = device_among(leaves_of((args, options))) or devices.CPU
        if (local.state.tracer or local.state.batch) and function in _ABOUT_TYPES:  # which need no values
            return function(*map_leaves(_without_values, args), **map_leaves(_without_values, options))

        if local.state.tracer is not None and function not in (np.may_share_memory, np.shares_memory):
            known = map_leaves(_known, (args, options))
            if not any(isinstance(x, Tensor) or devices.is_gpu_array(x) for x in leaves_of(known)):
                found = function(*known[0], **known[1])
                return map_leaves(lambda y: tg.tensor(y, device=device) if devices.is_array(y) else y, found)

        def raw(x: Any, is_array: bool = False) -> Any:
            if function is np.lexsort and type(x) in (list, tuple):
                x = tg.stack(x)
            if isinstance(x, Tensor) or devices.is_gpu_array(x):
                return x.data if isinstance(x, Tensor) else x
            return (
                devices.to_device(np.asarray(x), device)
                if is_array or isinstance(x, list | np.ndarray)
                else x
            )

        with devices.use(device):
            given = [raw(x, place < 2 and function in _COMPARING) for place, x in enumerate(args)]
            result = function(*given, **{name: raw(x) for name, x in options.items()})
        return map_leaves(lambda y: Tensor(y) if devices.is_array(y) else y, result)

    return call if function in _ABOUT_TYPES else per_member(call)
