"""The parts of complex numbers.

The gradient of a real loss for z = a + ib is dL/da + i dL/db. So a complex-differentiable op multiplies the
incoming gradient by the conjugate of its derivative.
"""

from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, declares, op
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.ops.arrays.creation import zeros_like
from tapegraph.ops.elementwise.rules import Rule, conjugated, flat, same
from tapegraph.ops.operands import apply


def is_complex(x: Tensor) -> bool:
    return bool(x._array.dtype.kind == "c")


@op(higher_order=True)
def conj(x: Operand) -> Result:
    """The complex conjugate."""
    x = as_tensor(x)
    return apply("conjugate", x) if is_complex(x) else x.copy(), Rule(lambda gy: conjugated(gy))


@op(higher_order=True)
@declares(keeps_nothing=True)
def real(x: Operand) -> Result:
    """A view of the real part."""
    x = as_tensor(x)
    return x._view(x.data.real if is_complex(x) else x.data), same


@op(higher_order=True)
@declares(keeps_nothing=True)
def imag(x: Operand) -> Result:
    """A view of the imaginary part, or zeros if there is none."""
    x = as_tensor(x)
    if not is_complex(x):
        return zeros_like(x), flat
    return x._view(x.data.imag), Rule(lambda gy: gy * 1j)
