"""Checking gradients against finite differences."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapegraph.engine.create import as_tensor, device_among, tensor
from tapegraph.engine.state import no_grad
from tapegraph.engine.tensor import Tensor
from tapegraph.engine.transforms import vjp
from tapegraph.kernels import devices, dtypes, random

__all__ = ["gradcheck"]

_Host = np.ndarray[Any, Any]
_Function = Callable[..., list[Tensor]]

_STEP = 1e-6
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-8
_LARGEST_EXHAUSTIVE = 32  # a larger input is moved in random directions, not one element at a time
_DIRECTIONS = 6


def gradcheck(f: Callable[..., Any], *inputs: Any, order: int = 1) -> None:
    """Raise AssertionError if a derivative of `f`, up to `order`, disagrees with finite differences.

    Float tensors, arrays, lists and numbers among `inputs` are copied to float64 and checked; the rest
    are passed as they are. `f` returns a tensor or several, and sees the same random numbers each time.
    Keep the inputs away from points where `f` has no derivative.

    >>> import tapegraph as tg
    >>> gradcheck(lambda a, b: tg.tanh(a @ b), tg.randn(2, 3), tg.randn(3), order=2)
    """
    if order < 1:
        raise ValueError(f"gradcheck: expected an order of at least 1, got {order}")
    device = devices.resolve(device_among(inputs))
    points = {i: point for i, x in enumerate(inputs) if (point := _as_float64(x)) is not None}
    if not points:
        raise ValueError("gradcheck: expected at least one float input")
    state, rng = random.get_rng_state(), np.random.default_rng(0)

    def float_outputs(*tensors: Tensor) -> list[Tensor]:
        given = dict(enumerate(inputs)) | dict(zip(points, tensors, strict=True))
        random.set_rng_state(state)
        result = f(*given.values())
        outputs = [as_tensor(y, None) for y in (result if isinstance(result, tuple | list) else [result])]
        outputs = [y for y in outputs if y.dtype in dtypes.FLOATS]
        if not outputs or any(y.dtype != dtypes.float64 for y in outputs):
            got = [str(y.dtype) for y in outputs]
            raise TypeError(
                f"gradcheck: expected f to give float64 results for float64 inputs, got {got}. "
                "Convert a module with module.to('float64')"
            )
        return outputs

    function: _Function = float_outputs
    values, names = list(points.values()), [f"input {i}" for i in points]
    try:
        with no_grad():
            for level in range(1, order + 1):
                weights = _check(
                    function, values, device, rng, [f"derivative {level} for {n}" for n in names]
                )
                function = _gradient_function(function, len(values))
                values, names = values + weights, names + ["the incoming gradient"] * len(weights)
    finally:
        random.set_rng_state(state)


def _as_float64(x: Any) -> _Host | None:
    if isinstance(x, list | float) or hasattr(x, "dtype"):
        with no_grad():
            if tensor(x, device=devices.CPU).dtype in dtypes.FLOATS:
                return tensor(x, dtypes.float64, devices.CPU).numpy()
    return None


def _gradient_function(function: _Function, count: int) -> _Function:
    """From the inputs and a weight for each output, to the inputs' gradients."""
    return lambda *tensors: list(vjp(function, *tensors[:count])[1](list(tensors[count:])))


def _check(
    function: _Function, values: list[_Host], device: str, rng: np.random.Generator, names: list[str]
) -> list[_Host]:
    """Check the gradient of a randomly weighted sum of the outputs, and return the weights."""
    outputs, pull = vjp(function, *(tensor(value, device=device) for value in values))
    weights = [rng.uniform(0.5, 1.5, y.shape) * rng.choice([-1, 1], y.shape) for y in outputs]
    gradients = pull([tensor(w, device=y.device) for w, y in zip(weights, outputs, strict=True)])
    magnitude = sum(np.abs(y.numpy()).sum() for y in outputs)

    def slope(position: int, direction: _Host, step: float) -> float:
        ends = []
        for sign in 1, -1:
            moved = [v + sign * step * direction if i == position else v for i, v in enumerate(values)]
            ends.append([y.numpy() for y in function(*(tensor(np.asarray(v), device=device) for v in moved))])
        return float(sum(np.sum(w * (a - b)) for w, a, b in zip(weights, *ends, strict=True)) / (2 * step))

    for position, (value, gradient) in enumerate(zip(values, gradients, strict=True)):
        for where, direction in _directions(value, rng):
            got = float(np.sum(gradient.numpy() * direction))
            expected, coarser = slope(position, direction, _STEP), slope(position, direction, 2 * _STEP)
            rounding = 4 * dtypes.epsilon(dtypes.float64) * magnitude / _STEP
            tolerance = _RELATIVE_TOLERANCE * abs(expected) + _ABSOLUTE_TOLERANCE + rounding
            # Curvature widens the tolerance, but a jump must not widen it until anything passes.
            tolerance += min(abs(expected - coarser), 100 * tolerance)
            if not abs(got - expected) <= tolerance < np.inf:  # written so that NaN fails
                raise AssertionError(
                    f"gradcheck: {names[position]} is wrong {where}: "
                    f"backward gives {got:.8g}, finite differences give {expected:.8g}"
                )
    return weights


def _directions(value: _Host, rng: np.random.Generator) -> Iterator[tuple[str, _Host]]:
    scale = np.where(np.isfinite(value), np.maximum(1, np.abs(value)), 0)
    if value.size > _LARGEST_EXHAUSTIVE:
        for _ in range(_DIRECTIONS):
            yield "in a random direction", scale * rng.uniform(-1, 1, value.shape)
        return
    for index in np.ndindex(value.shape):
        direction = np.zeros(value.shape)
        direction[index] = scale[index]
        yield f"at element {list(index)}", direction
