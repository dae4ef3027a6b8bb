"""Every case, in every dtype and on every backend, against finite differences of its reference."""

import functools

import numpy as np
import pytest

import tapegraph as tg
from tests import reference
from tests.cases import CASES
from tests.helpers import FLOATS, assert_close, host, strided

VALUE_TOLERANCE = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-6, "float64": 1e-13}
SLOPE_TOLERANCE = {"float16": 8e-3, "bfloat16": 6e-2, "float32": 1e-5, "float64": 1e-7}
CURVE_TOLERANCE = {"float16": 2e-2, "bfloat16": 1e-1, "float32": 1e-4, "float64": 1e-5}

# Exact in every float dtype, and at least 1/128 from each other and from the kinks of the cases.
GRID = np.arange(-255, 256, 2) / 128


def differences(f, inputs, step):
    """The gradients of a scalar function, one element at a time."""
    gradients = [np.zeros(x.shape) for x in inputs]
    for position, x in enumerate(inputs):
        for index in np.ndindex(x.shape):
            for sign in 1, -1:
                moved = x.copy()
                moved[index] += sign * step
                gradients[position][index] += (
                    sign * f(*inputs[:position], moved, *inputs[position + 1 :]) / (2 * step)
                )
    return gradients


class Expected:
    def __init__(self, case):
        rng = np.random.default_rng(0)
        pool = list(rng.permutation(GRID[(case.within[0] < GRID) & (case.within[1] > GRID)]))
        self.inputs = [np.reshape([pool.pop() for _ in np.ndindex(shape)], shape) for shape in case.shapes]
        f = functools.partial(case.function, reference)
        self.value = np.asarray(f(*self.inputs))
        self.weights = np.asarray(rng.choice(GRID, self.value.shape))
        self.gradients = differences(lambda *xs: np.sum(self.weights * f(*xs)), self.inputs, 1e-6)

        # The Hessian of sum(weights * f**2) times a direction. Squaring makes it tell for linear ops too.
        self.directions = [np.asarray(rng.choice(GRID, x.shape)) for x in self.inputs]

        def slope(*xs, step=1e-4):
            ends = [f(*(x + s * d for x, d in zip(xs, self.directions, strict=True))) for s in (step, -step)]
            return np.sum(self.weights * (ends[0] ** 2 - ends[1] ** 2)) / (2 * step)

        self.curvatures = differences(slope, self.inputs, 1e-4)


expected_for = functools.cache(Expected)


def assert_all_close(got, expected, tolerance, dtype):
    assert [(x.shape, x.dtype.name) for x in got] == [(x.shape, dtype) for x in expected]
    # The leading 1 is a floor for the scale, where the true derivative is 0.
    flat = [np.concatenate([[1], *(host(x).ravel() for x in each)]) for each in (got, expected)]
    assert_close(*flat, tolerance)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_value_gradient_and_second_derivative(case, dtype, backend):
    expected = expected_for(case)
    inputs = [strided(x, dtype) for x in expected.inputs]
    weights = strided(expected.weights, dtype)
    for x in inputs:
        x.requires_grad = True

    with tg.Graph() as g:
        y = case.function(tg, *inputs)
        slopes = g.grad((weights * y * y).sum(), inputs, create_graph=True)
        slope = sum((s * strided(d, dtype)).sum() for s, d in zip(slopes, expected.directions, strict=True))
    assert (y.dtype.name, y.device) == (dtype, backend)
    assert_close(y, expected.value, VALUE_TOLERANCE[dtype])

    g.backward(y, weights, retain_graph=True)
    assert_all_close([x.grad for x in inputs], expected.gradients, SLOPE_TOLERANCE[dtype], dtype)
    assert_all_close(g.grad(slope, inputs), expected.curvatures, CURVE_TOLERANCE[dtype], dtype)
    for x, before in zip(inputs, expected.inputs, strict=True):
        assert_close(x, before, 0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_input_alone_gets_the_same_gradient(case):
    """A closure must not count on the other inputs being tracked, or being tensors."""
    expected = expected_for(case)
    for position, values in enumerate(expected.inputs):
        x = tg.tensor(values, requires_grad=True)
        others = [tg.tensor(each) if i == 0 else each for i, each in enumerate(expected.inputs)]
        with tg.Graph() as g:
            y = case.function(tg, *others[:position], x, *others[position + 1 :])
        assert_all_close(g.grad(y, [x], expected.weights), [expected.gradients[position]], 1e-7, "float64")


def test_the_table_covers_every_differentiable_function():
    covered = {case.name.partition("-")[0] for case in CASES}
    functions = {name: getattr(tg, name) for name in tg.__all__ if callable(getattr(tg, name))}
    ops = {name for name, f in functions.items() if f.__module__.startswith("tapegraph.ops.")}
    constructors = {name for name in ops if functions[name].__module__.endswith((".creation", ".random"))}
    comparisons = {name for name in ops if functions[name].__module__.endswith(".compare")}
    comparisons -= {"where", "clip", "maximum", "minimum"}
    assert ops - covered - constructors - comparisons == {
        "any",
        "all",
        "argmax",
        "argmin",
        "astype",
        "to",
        "argsort",
        "fuse",
        "clip_grad_norm_",
        "clip_grad_value_",
        "PackedSequence",
        "Segments",
    }
