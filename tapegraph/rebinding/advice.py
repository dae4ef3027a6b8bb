"""What to tell a user whose code, under `tg.differentiable`, would have dropped a gradient."""

import dis
import sys
from types import FrameType

from tapegraph.numpy.namespace import GIVE_IT_A_GRADIENT
from tapegraph.rebinding import users_code
from tapegraph.utils import source

FOR_A_WRITE = (
    "The array that it is written into is a raw one, which existed before the call or came from such an "
    "array's method. Make it inside the function, with np.zeros or np.copy, or pass it as an argument"
)
_FOR_A_CONVERSION = (
    "Leave out float(), complex() and np.float64(), and write a @ x or np.dot(a, x) for a raw array's "
    "a.dot(x). For compiled code, such as Numba's, write its gradient with @tg.op. x.detach() gives the "
    "values alone"
)
_FOR_A_SPARSE_WRITE = "Collect the entries in lists, and make coo_matrix((values, (rows, columns))) of those"
FOR_A_KERNEL = (
    "Under tg.differentiable this array is a tensor, which a CuPy kernel cannot take. Make it a tg.Kernel, "
    "with a second function for its gradient, or launch it inside a @tg.op. x.data is the raw array, "
    "which carries no gradient"
)
_WRITES = {"STORE_SUBSCR", "STORE_SLICE"}


def for_this_line(remedy: str | None) -> str:
    """Return the user's line and a remedy: this one, or else one for what that line is doing."""
    frame: FrameType = sys._getframe(1)
    callee = None
    while not users_code.is_users(frame.f_globals) and frame.f_back is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("tapegraph.", "contextlib", "functools")):
            callee = _public_name(module, frame)
        frame = frame.f_back
    is_write = any(
        x.offset == frame.f_lasti and x.opname in _WRITES for x in dis.get_instructions(frame.f_code)
    )
    if remedy is None and callee is None:
        remedy = FOR_A_WRITE if is_write else _FOR_A_CONVERSION
    elif remedy is None:
        is_assembly = is_write and str(callee).startswith("scipy.sparse")
        remedy = (
            _FOR_A_SPARSE_WRITE if is_assembly else f"{callee} is not differentiated. {GIVE_IT_A_GRADIENT}"
        )
    return f"{remedy}. It happened {source.report((), frame.f_code.co_filename, frame.f_lineno)}"


def _public_name(module: str, frame: FrameType) -> str:
    """As in "scipy.interpolate.interp1d", for a frame of that class's `__init__` in a private module."""
    parts = [*module.split("."), *frame.f_code.co_qualname.split(".")]
    return ".".join([each for each in parts if not each.startswith(("_", "<"))])
