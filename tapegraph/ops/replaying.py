"""Lets a CPU replay the work of a compiled step that is not an ordinary op, such as a random draw.

A CPU has no CUDA graphs, so `compile` lists a step's work in a *script*; see compiler/cpu/script.py.
"""

from collections.abc import Callable
from typing import Any

from tapegraph.backend.devices import CPU, Array
from tapegraph.compiler import lazy
from tapegraph.engine.op import Result
from tapegraph.engine.state import library_on, local, no_grad, setting
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.naming import recorded_as


def is_scripted(device: str) -> bool:
    """Return whether work on that device is being traced for a script, outside any call that it notes."""
    if local.state.tracer is None or device != CPU:
        return False
    return type(library := library_on(CPU)) is lazy.Namespace and library.trace.script.running is None


def scripted(x: Tensor) -> Array:
    """Return the array of `x`, in a form whose reads and writes the script hears of, if there is one."""
    if x._device == CPU and is_scripted(CPU):
        return lazy.adopted(library_on(CPU).trace, x._array)
    return x._array


def in_each_replay(name: str, device: str, function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Return `function(*args)`, which may draw, write or take `x.data`. A script notes it as one op.

    It has no gradient, and takes no batched tensors.
    """
    if not is_scripted(device):
        return function(*args)
    with setting("batch", None), no_grad():
        return recorded_as(name, _call)(function, *args)


def _call(_function: Callable[..., Tensor], *args: Any) -> Result:
    return _function(*args), ()
