"""Whether ops are recorded and in what precision they run, and the modules beside `torch.nn`."""

from tapegraph.backend import devices, dtypes
from tapegraph.backend.dtypes import DTypeLike
from tapegraph.engine.state import local, no_grad
from tapegraph.pytorch import cuda, jit, linalg
from tapegraph.pytorch.forms import also
from tapegraph.transforms import autocast as precision
from tapegraph.utils.contexts import Body, Context, restoring
from tapegraph.utils.source import warn

# fmt: off
__all__ = [
    "_assert", "autocast", "cuda", "inference_mode", "is_autocast_enabled", "is_grad_enabled", "jit",
    "linalg", "set_grad_enabled",
]
# fmt: on


@also(precision.autocast, {1: lambda first: isinstance(first, str) and first in ("cpu", "cuda")})
def autocast(device_type: str, dtype: DTypeLike = None, enabled: bool = True) -> Context:
    if dtype is None:
        dtype = dtypes.bfloat16 if device_type == devices.CPU else dtypes.float16
    is_lower = enabled and dtypes.resolve(dtype) in dtypes.HALVES
    return precision.autocast(dtype if is_lower else None)


def is_autocast_enabled(device_type: str | None = None) -> bool:
    """Whether this thread is inside an `autocast` to 16 bits."""
    return local.state.precision in ("float16", "bfloat16")


def is_grad_enabled() -> bool:
    """Whether this thread is outside `no_grad`, or has opened a graph inside it."""
    return bool(local.state.graphs) or not local.state.is_paused


class _GradMode(Context):
    """`set_grad_enabled`, as a context. PyTorch's also works as a bare statement, and ours warns of that."""

    def __init__(self, context: Context, mode: bool) -> None:
        super().__init__(context._make, context._args)
        self._mode = mode

    def __del__(self) -> None:
        if self._body is None and local.state.entered and is_grad_enabled() != self._mode:
            warn("set_grad_enabled does nothing by itself; use it in a `with` statement")


def set_grad_enabled(mode: bool) -> Context:
    """`no_grad` if `mode` is false, and otherwise a context that changes nothing."""
    return _GradMode(_unpaused() if mode else no_grad(), bool(mode))


def inference_mode(mode: bool = True) -> Context:
    """`no_grad` if `mode` is true."""
    return set_grad_enabled(not mode)


@restoring
def _unpaused() -> Body:
    if not is_grad_enabled():
        raise RuntimeError("no_grad cannot be undone from inside; open a new `with tg.Graph()` there")
    yield


def _assert(condition: object, message: str) -> None:
    """`assert`, as a function."""
    if not condition:
        raise AssertionError(message)
