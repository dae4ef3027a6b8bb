"""What a function needs under `vmap`, if it reads values or draws random numbers outside its ops."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tapegraph.engine.state import local
from tapegraph.engine.tensor import Tensor
from tapegraph.utils.trees import leaves_of

P = ParamSpec("P")
R = TypeVar("R")


def per_member(function: Callable[P, R]) -> Callable[P, R]:
    """Make `vmap` call a function once for each member, as it does an op that has no rule."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (batch := local.state.batch) is None:
            return function(*args, **kwargs)
        return batch.run(call, [x for x in leaves_of((args, kwargs)) if isinstance(x, Tensor)], args, kwargs)

    return call
