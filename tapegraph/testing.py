"""Checks for your own ops, adjoints and kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.engine.create import as_tensor, device_among, tensor
from tapegraph.engine.state import no_grad
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.training import random
from tapegraph.ops.custom.custom_kernels import Kernel, raw
from tapegraph.transforms.derivatives import vjp

__all__ = ["check_adjoint", "check_kernel", "gradcheck"]

_Host = np.ndarray[Any, Any]
_Function = Callable[..., list[Tensor]]

_STEP = 1e-6
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-8
_LARGEST_EXHAUSTIVE = 32  # a larger input is moved in random directions, not one element at a time
_DIRECTIONS = 6


def gradcheck(f: Callable[..., Any], *inputs: Any, order: int = 1) -> None:
    """Raise AssertionError if a derivative of `f`, up to `order`, disagrees with finite differences.

    Float or complex tensors, arrays, lists and numbers among `inputs` are copied to double precision and
    checked; the rest are passed as they are. `f` returns a tensor or several, and sees the same random
    numbers each time. Keep the inputs away from points where `f` has no derivative.

    >>> import tapegraph as tg
    >>> tg.testing.gradcheck(lambda a, b: tg.tanh(a @ b), tg.randn(2, 3), tg.randn(3), order=2)
    """
    if order < 1:
        raise ValueError(f"gradcheck: expected an order of at least 1, got {order}")
    device = devices.resolve(device_among(inputs))
    points = {i: point for i, x in enumerate(inputs) if (point := _as_double(x)) is not None}
    if not points:
        raise ValueError("gradcheck: expected at least one float input")
    state, rng = random.get_rng_state(), np.random.default_rng(0)

    def float_outputs(*tensors: Tensor) -> list[Tensor]:
        given = dict(enumerate(inputs)) | dict(zip(points, tensors, strict=True))
        random.set_rng_state(state)
        result = f(*given.values())
        outputs = [as_tensor(y, None) for y in (result if isinstance(result, tuple | list) else [result])]
        outputs = [y for y in outputs if y.dtype in dtypes.INEXACT]
        if not outputs or any(dtypes.real_of(y.dtype) != dtypes.float64 for y in outputs):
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


def _as_double(x: Any) -> _Host | None:
    if isinstance(x, list | float | complex) or hasattr(x, "dtype"):
        with no_grad():
            if (dtype := tensor(x, device=devices.CPU).dtype) in dtypes.INEXACT:
                return tensor(x, dtypes.promote(dtype, dtypes.float64), devices.CPU).numpy()
    return None


def _gradient_function(function: _Function, count: int) -> _Function:
    """Return the function from the inputs and a weight for each output to the inputs' gradients."""
    return lambda *tensors: list(vjp(function, *tensors[:count])[1](list(tensors[count:])))


def _check(
    function: _Function, values: list[_Host], device: str, rng: np.random.Generator, names: list[str]
) -> list[_Host]:
    """Check the gradient of a randomly weighted sum of the outputs, and return the weights."""
    outputs, pull = vjp(function, *(tensor(value, device=device) for value in values))
    weights = [_weights(y.shape, y.dtype, rng) for y in outputs]
    gradients = pull([tensor(w, device=y.device) for w, y in zip(weights, outputs, strict=True)])
    magnitude = sum(np.abs(y.numpy()).sum() for y in outputs)

    def slope(position: int, direction: _Host, step: float) -> float:
        ends = []
        for sign in 1, -1:
            moved = [v + sign * step * direction if i == position else v for i, v in enumerate(values)]
            ends.append([y.numpy() for y in function(*(tensor(np.asarray(v), device=device) for v in moved))])
        return sum(_inner(w, a - b) for w, a, b in zip(weights, *ends, strict=True)) / (2 * step)

    for position, (value, gradient) in enumerate(zip(values, gradients, strict=True)):
        for where, direction in _directions(value, rng):
            got = _inner(gradient.numpy(), direction)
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


def _weights(shape: devices.Shape, dtype: dtypes.DType, rng: np.random.Generator) -> _Host:
    """Return random weights in double precision, none of which is near 0."""
    turns = np.exp(2j * np.pi * rng.random(shape)) if dtype.kind == "c" else rng.choice([-1, 1], shape)
    return np.asarray(rng.uniform(0.5, 1.5, shape) * turns)


def _inner(a: _Host, b: _Host) -> float:
    return float(np.vdot(a, b).real)


def _directions(value: _Host, rng: np.random.Generator) -> Iterator[tuple[str, _Host]]:
    scale = np.where(np.isfinite(value), np.maximum(1, np.abs(value)), 0)
    if value.size > _LARGEST_EXHAUSTIVE:
        for _ in range(_DIRECTIONS):
            yield "in a random direction", scale * _weights(value.shape, value.dtype, rng) / 1.5
        return
    for index in np.ndindex(value.shape):
        direction = np.zeros(value.shape)
        direction[index] = scale[index]
        yield f"at element {list(index)}", direction
        if value.dtype.kind == "c":
            yield f"at the imaginary part of element {list(index)}", direction * 1j


def check_adjoint(
    forward: Callable[[Any], Any], adjoint: Callable[[Any], Any], x: Any, tolerance: float | None = None
) -> None:
    """Raise AssertionError unless `<forward(u), v>` equals `<u, adjoint(v)>` for random `u` and `v`.

    `x` gives the shape, dtype and device of the input. The functions get raw arrays. `tolerance` is relative
    to the usual size of such a product, and by default the square root of the dtype's precision.

    >>> import numpy as np, tapegraph as tg
    >>> tg.testing.check_adjoint(np.cumsum, lambda y: np.cumsum(y[::-1])[::-1], np.zeros(5))
    """
    like, rng = as_tensor(x), np.random.default_rng(0)
    if like.dtype not in dtypes.INEXACT:
        raise TypeError(f"check_adjoint: expected a float or complex input, got {like.dtype}")

    def there_and_back(function: Callable[[Any], Any], like: Tensor) -> tuple[_Host, Tensor]:
        given = tensor(_weights(like.shape, like.dtype, rng), like.dtype, like.device)
        return _in_double(given), as_tensor(function(given.data))

    with no_grad():
        for _ in range(_DIRECTIONS):
            u, y = there_and_back(forward, like)
            v, back = there_and_back(adjoint, y.to(like.device))
            if back.shape != like.shape:
                raise AssertionError(f"check_adjoint: the adjoint gives shape {back.shape}, not {like.shape}")
            there, here = _inner(_in_double(y), v), _inner(u, _in_double(back))
            usual = np.linalg.norm(_in_double(y)) + np.linalg.norm(_in_double(back))
            if not abs(there - here) <= _tolerance(tolerance, like, y) * usual < np.inf:
                raise AssertionError(
                    f"check_adjoint: <forward(u), v> is {there:.8g}, but <u, adjoint(v)> is {here:.8g}"
                )


def _in_double(x: Tensor) -> _Host:
    return x.numpy().astype(dtypes.promote(x.dtype, dtypes.float64))


def _tolerance(given: float | None, *tensors: Tensor) -> float:
    steps = [dtypes.epsilon(x.dtype) for x in tensors if x.dtype in dtypes.INEXACT]
    return max(steps, default=0) ** 0.5 if given is None else given


def check_kernel(kernel: Kernel, *args: Any, tolerance: float | None = None, **options: Any) -> None:
    """Raise AssertionError if the CUDA of `kernel` and its twin disagree on these arguments. It needs a GPU.

    Each gradient function is compared too, with its own twin or else the twin's derivative. `tolerance` is
    relative to the largest element, and by default the square root of the dtype's precision. `options` go to
    the kernel.
    """
    if not isinstance(kernel, Kernel) or kernel.name not in kernel._twins:
        raise TypeError("check_kernel: expected a tg.Kernel that has a twin")
    if problem := devices.gpu_problem():
        raise RuntimeError(f"check_kernel: running the CUDA needs a GPU, but {problem}")
    device = devices.resolve("cuda")
    rng = np.random.default_rng(0)
    with no_grad():
        on_host, there = (
            [tensor(x, device=each) if isinstance(x, Tensor) or devices.is_array(x) else x for x in args]
            for each in (devices.CPU, device)
        )
        results = _as_list(kernel(*there, **options))
        expected = kernel._run_twin(kernel._forward, raw(on_host), options, results[0].shape)
        values = dict(zip(kernel._results + kernel._inputs, expected + on_host, strict=True))
        for name, y, wanted in zip(kernel._results, results, expected, strict=True):
            _compare(f"`{name}` of {kernel.name}", y, as_tensor(wanted, devices.CPU), tolerance)
        weights = [tensor(_weights(y.shape, y.dtype, rng), y.dtype, devices.CPU) for y in results]
        for place, name in enumerate(kernel._inputs):
            if name in kernel._gradients and isinstance(there[place], Tensor):
                of_one = functools.partial(_with_argument, kernel, there, options, place)
                (got,) = vjp(of_one, there[place])[1]([each.to(device) for each in weights])
                wanted = kernel._twins_gradient(name, values, options, weights)
                if (extra := wanted.ndim - got.ndim) or wanted.shape != got.shape:  # it was broadcast
                    axes = [axis for axis, n in enumerate((1,) * extra + got.shape) if n == 1]
                    wanted = wanted.sum(axes).reshape(got.shape)
                wanted = wanted if got.dtype.kind == "c" else wanted.real
                _compare(f"the gradient of {kernel.name} for `{name}`", got, wanted, tolerance)


def _with_argument(kernel: Kernel, args: list[Any], options: dict[str, Any], place: int, x: Tensor) -> Any:
    return _as_list(kernel(*args[:place], x, *args[place + 1 :], **options))


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def _compare(what: str, got: Tensor, expected: Tensor, tolerance: float | None) -> None:
    """Raise AssertionError unless they are close, with NaN and infinities at the same places."""
    if got.shape != expected.shape:
        raise AssertionError(
            f"check_kernel: {what} has shape {got.shape}, but the twin's has {expected.shape}"
        )
    a, b = _in_double(got), _in_double(expected)
    limit = _tolerance(tolerance, got) * np.abs(b[np.isfinite(b)]).max(initial=0)
    if len(wrong := np.argwhere(~np.isclose(a, b, rtol=0, atol=limit, equal_nan=True))):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"check_kernel: {what} differs from the twin's at {len(wrong):,} of {a.size:,} elements. "
            f"At {list(first)} the CUDA gives {a[first]:.8g}, and the twin {b[first]:.8g}"
        )
