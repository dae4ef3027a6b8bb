"""The integer and bool arrays that NumPy's names make under `tg.differentiable`.

They can hold no gradient, and programs loop over them, hash their elements and branch on them. So they stay
NumPy's arrays. But `np.arange(n) * dx` may be a buffer, and so the floats made from one are tensors.
"""

import sys
from typing import Any

import numpy as np

from tapegraph.engine.state import local
from tapegraph.numpy import names
from tapegraph.numpy.namespace import adopted
from tapegraph.rebinding import users_code


class IntegerArray(np.ndarray[Any, Any]):
    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array is self:  # it was written in place
            return self
        return array[()] if return_scalar else _for_the_caller(array)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        array = np.ndarray.astype(self, *args, **kwargs)
        return self if array is self else _for_the_caller(array)

    def dot(self, other: Any, *out: Any) -> Any:
        is_ours = local.state.rebinding is not None and users_code.is_users_frame(sys._getframe(1))
        return (names.find("dot") if is_ours else np.dot)(np.asarray(self), other, *out)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def _for_the_caller(array: Any) -> Any:
    is_ours = local.state.rebinding is not None and users_code.is_users_frame(sys._getframe(2))
    return adopted(np.asarray(array), ()) if is_ours else np.asarray(array)
