"""`Rebinding`: what the engine and the tensors' methods ask while a differentiable function runs."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.devices import Array
from tapegraph.engine.state import is_tracked, local
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy import names
from tapegraph.rebinding import advice, loans, patches, users_code
from tapegraph.rebinding.host_arrays import IntegerArray
from tapegraph.utils.contexts import Body, restoring


class Rebinding:
    """What `State.rebinding` is during one call. `refusals` has its errors for dropped gradients."""

    FOR_A_WRITE = advice.FOR_A_WRITE
    advice = staticmethod(advice.for_this_line)
    is_called_by_user = staticmethod(users_code.is_users_frame)
    is_formatting = staticmethod(users_code.is_formatting)
    stacked = staticmethod(names.stacked)
    lend, settle = staticmethod(loans.lend), staticmethod(loans.settle)
    before_recorded_write = staticmethod(loans.before_recorded_write)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.refusals = function, list[str]()

    @restoring
    def entered(self, device: str | None) -> Body:
        state, token = local.state, object()
        before = state.rebinding, state.array_device, state.is_numpy_code
        try:
            patches.acquire(token, self.function)
            state.rebinding, state.array_device, state.is_numpy_code = self, device, True
            yield
        finally:
            try:
                state.rebinding, state.array_device, state.is_numpy_code = before
                patches.release(token)
            except KeyboardInterrupt:
                state.rebinding, state.array_device, state.is_numpy_code = before
                patches.release(token)
                raise

    def wants_tensor(self, dtype: dtypes.DType) -> bool:
        """Return whether a new array of that dtype is to be a tensor."""
        return dtype in dtypes.INEXACT and not users_code.is_filling_a_cache()

    def kept_raw(self, array: Array) -> Array:
        """Return what the user's code gets for a new array that is not to be a tensor."""
        is_ours = type(array) is np.ndarray and not users_code.is_filling_a_cache()
        return array.view(IntegerArray) if is_ours else array

    def keeps_gradient(self, x: Tensor) -> bool:
        """Return whether the method that asks is to give tensors, in place of Python's numbers."""
        return is_tracked(x) and users_code.is_users_frame(sys._getframe(2))
