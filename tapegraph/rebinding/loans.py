"""Raw arrays that a library has been given for an untracked tensor, and may keep.

An interpolator, say, can hold a view of a buffer. If tracked values are written there later, it would use
them without their gradient. So such an array is made to view a `_Loan`, which lives while any view does.
"""

import weakref
from typing import Any

import numpy as np

from tapegraph.backend.devices import owner_of
from tapegraph.engine.tensor import Tensor
from tapegraph.utils import source

_loans: dict[int, "weakref.WeakSet[_Loan]"] = {}  # by the id of the memory's owner


class _Loan:
    def __init__(self, host: np.ndarray[Any, Any], x: Tensor) -> None:
        self.base, self.__array_interface__ = host, host.__array_interface__
        self.owner = owner_of(x._array)  # held, so that no other array gets its id


def lend(x: Tensor, host: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Return a view of `host`, which has the values of `x`."""
    loan = _Loan(host, x)
    _loans.setdefault(key := id(loan.owner), weakref.WeakSet()).add(loan)
    weakref.finalize(loan, _forget_if_last, key)
    return np.asarray(loan)


def _forget_if_last(key: int) -> None:
    if not list(_loans.get(key, ())):
        _loans.pop(key, None)


def settle(array: Any) -> None:
    """Note that a tensor has taken over this view, and will follow what is written."""
    while array is not None and not isinstance(array, _Loan):
        array = getattr(array, "base", None)
    if array is not None:
        _loans.get(id(array.owner), weakref.WeakSet()).discard(array)


def before_recorded_write(x: Tensor) -> None:
    if _loans and _loans.get(key := id(owner_of(x._array))):
        del _loans[key]
        source.warn(
            "tracked values are written into an array of which a library still holds a raw view, as "
            "as_strided, a masked array or an interpolator does. If that is used again, the gradient will be "
            "wrong. Make it after the write, or of a copy"
        )
