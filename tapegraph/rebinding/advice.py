"""What to tell a user whose code, under `tg.differentiable`, would have dropped a gradient."""

import sys
from types import FrameType

from tapegraph.numpy.namespace import GIVE_IT_A_GRADIENT
from tapegraph.rebinding import users_code
from tapegraph.utils import source

FOR_A_WRITE = (
    "The array that it is written into is a raw one: it existed before the call, came from such an array or "
    "from an older random generator, or does not hold floats. Make it inside the function, with np.zeros or "
    "np.copy, or pass it as an argument"
)
_FOR_A_CONVERSION = (
    "Something on this line needs plain numbers. Leave out float(), complex() and np.float64(). Beside a raw "
    "array a, write a @ x for a.dot(x), and np.array([...]) for a list. Give compiled code, such as Numba's, "
    "a gradient with @tg.op. x.detach() gives the values alone"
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
    is_write = getattr(users_code.instruction_of(frame), "opname", None) in _WRITES
    if remedy is None and callee is None:
        remedy = FOR_A_WRITE if is_write else _FOR_A_CONVERSION
    elif remedy is None:
        is_assembly = str(callee).startswith("scipy.sparse") and (is_write or "linalg" not in str(callee))
        remedy = (
            _FOR_A_SPARSE_WRITE if is_assembly else f"{callee} is not differentiated. {GIVE_IT_A_GRADIENT}"
        )
    return f"{remedy}. It happened {source.report((), frame.f_code.co_filename, frame.f_lineno)}"


def _public_name(module: str, frame: FrameType) -> str:
    """As in "scipy.interpolate.interp1d", for a frame of that class's `__init__` in a private module."""
    parts = [*module.split("."), *frame.f_code.co_qualname.split(".")]
    return ".".join([each for each in parts if not each.startswith(("_", "<"))])
