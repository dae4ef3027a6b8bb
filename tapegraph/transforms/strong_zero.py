"""`strong_zero`: makes 0 times an infinite or NaN slope 0, in the backward of elementwise ops."""

import functools
from typing import Any

import numpy as np

from tapegraph.engine.state import setting
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.elementwise.compare import isfinite, keep
from tapegraph.ops.elementwise.rules import Rule
from tapegraph.utils.contexts import Context


def strong_zero() -> Context:
    """For elementwise ops recorded here, an incoming gradient of 0 passes on 0, whatever the slope.

    That cures `where(x > 0, sqrt(x), 0)` and the diagonal of a matrix of distances. It is not the default,
    because it also gives `sqrt(x) ** 2` a slope of 0 at 0. Also a decorator.

    >>> import numpy as np, tapegraph as tg
    >>> root = tg.strong_zero()(lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0)))
    >>> tg.grad(root)(np.array([0.0, 4.0])).tolist()
    [0.0, 0.25]
    """
    return setting("closure_filter", _strengthened)


def _strengthened(backward: Any) -> Any:
    if type(backward) is tuple:
        return tuple(map(_strengthened, backward))
    kind: Any = type(backward)
    return _strong(kind)(backward.formula, *backward.values) if isinstance(backward, Rule) else backward


@functools.cache
def _strong(kind: Any) -> Any:
    """Return the strong form of a kind of rule. It is a rule too, so it is fused like any other."""

    class StrongRule(kind):  # type: ignore[misc]
        __slots__ = ()

        def __call__(self, gy: Tensor) -> Any:
            with np.errstate(invalid="ignore", divide="ignore"):
                return super().__call__(gy)

        def _in_ops(self, gy: Tensor) -> Tensor:
            # A finite result is kept: where `gy` merely happens to be 0, its own derivative counts.
            with strong_zero():
                gx = super()._in_ops(gy)
                return keep(gx, (gy != 0) | isfinite(gx))

    return StrongRule
