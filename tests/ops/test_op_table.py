"""Every case, in every dtype and on every backend, against finite differences of its reference."""

import functools
import itertools

import numpy as np
import pytest

import tapegraph as tg
from tests.conftest import HAS_REAL_GPU
from tests.support import reference
from tests.support.cases import GRID, draw
from tests.support.helpers import assert_close, host, leaf, strided, value_and_gradients
from tests.support.numpy_cases import CASES
from tests.support.standin import counting

VALUE_TOLERANCE = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-6, "float64": 1e-13}
SLOPE_TOLERANCE = {"float16": 8e-3, "bfloat16": 6e-2, "float32": 1e-5, "float64": 1e-7}
CURVE_TOLERANCE = {"float16": 2e-2, "bfloat16": 1e-1, "float32": 1e-4, "float64": 1e-5}
REAL_OF = {"complex64": "float32", "complex128": "float64"}
COMPLEX_OF = {real: name for name, real in REAL_OF.items()}


def differences(f, inputs, step):
    """The gradients of a real function, one element at a time. A complex one's is d/dx + i d/dy."""
    gradients = [np.zeros_like(x) for x in inputs]
    for position, x in enumerate(inputs):
        for index in np.ndindex(x.shape):
            for unit in (1, -1, 1j, -1j) if np.iscomplexobj(x) else (1, -1):
                moved = x.copy()
                moved[index] += unit * step
                gradients[position][index] += (
                    unit * f(*inputs[:position], moved, *inputs[position + 1 :]) / (2 * step)
                )
    return gradients


class Expected:
    def __init__(self, case, is_complex=False):
        rng = np.random.default_rng(0)
        self.inputs = draw(case, rng)
        if is_complex:
            self.inputs = [np.asarray(x + 0.5j * rng.choice(GRID, x.shape)) for x in self.inputs]

        def like(x):
            real = rng.choice(GRID, x.shape)
            return np.asarray(real + 1j * rng.choice(GRID, x.shape) if np.iscomplexobj(x) else real)

        f = functools.partial(case.function, reference)
        self.value = np.asarray(f(*self.inputs))
        self.weights = like(self.value)
        self.gradients = differences(lambda *xs: np.vdot(self.weights, f(*xs)).real, self.inputs, 1e-6)

        # The Hessian of sum(weights * f**2) times a direction. Squaring makes it tell for linear ops too.
        self.directions = list(map(like, self.inputs))

        def slope(*xs, step=1e-4):
            ends = [f(*(x + s * d for x, d in zip(xs, self.directions, strict=True))) for s in (step, -step)]
            return np.sum(self.weights * (ends[0] ** 2 - ends[1] ** 2)).real / (2 * step)

        self.curvatures = differences(slope, self.inputs, 1e-4)


expected_for = functools.cache(Expected)


def assert_all_close(got, expected, tolerance, dtype):
    assert [(x.shape, x.dtype.name) for x in got] == [(x.shape, dtype) for x in expected]
    # The leading 1 is a floor for the scale, where the true derivative is 0.
    flat = [np.concatenate([[1], *(host(x).ravel() for x in each)]) for each in (got, expected)]
    assert_close(*flat, tolerance)


@functools.cache
def launches_more_than_cupy(case, is_complex):
    """Return whether a case reaches cuBLAS, cuFFT or a kernel of ours for that op alone, on the stand-in."""
    dtype = "complex64" if is_complex else "float32"
    with counting() as counts:
        inputs = [leaf(x, dtype) for x in expected_for(case, is_complex).inputs]
        value_and_gradients(functools.partial(case.function, tg), *inputs)
    return any(
        kind in ("kernel", "cublas", "cufft") and name not in ("move", "fused") for kind, name in counts.log
    )


def table():
    """Yield every case, dtype and backend. On a GPU, each further dtype compiles many more kernels."""
    for case in CASES:
        for dtype, backend in itertools.product(case.dtypes, ["cpu", "cuda"]):
            is_slow = backend == "cuda" and dtype != "float32"
            marks = [pytest.mark.slow] if is_slow else []
            yield pytest.param(case, dtype, backend, id=f"{backend}-{case.name}-{dtype}", marks=marks)


@pytest.mark.parametrize("case, dtype, backend", list(table()), indirect=["backend"])
def test_value_gradient_and_second_derivative(case, dtype, backend):
    is_a_repeat = backend != "cpu" and not HAS_REAL_GPU and dtype in ("float16", "float64", "complex128")
    if is_a_repeat and not launches_more_than_cupy(case, dtype in REAL_OF):
        pytest.skip("on the stand-in, this dtype takes the same path as another")
    expected, real = expected_for(case, dtype in REAL_OF), REAL_OF.get(dtype, dtype)
    result = COMPLEX_OF[real] if np.iscomplexobj(expected.value) else real
    inputs = [strided(x, dtype) for x in expected.inputs]
    weights = strided(expected.weights, result)
    for x in inputs:
        x.requires_grad = True

    with tg.Graph() as g:
        y = case.function(tg, *inputs)
        slopes = g.grad((weights * y * y).real.sum(), inputs, create_graph=True)
        directions = [strided(d.conj(), dtype) for d in expected.directions]
        slope = sum((s * d).real.sum() for s, d in zip(slopes, directions, strict=True))
    assert (y.dtype.name, y.device) == (result, backend)
    assert_close(y, expected.value, VALUE_TOLERANCE[real])

    g.backward(y, weights, retain_graph=True)
    assert_all_close([x.grad for x in inputs], expected.gradients, SLOPE_TOLERANCE[real], dtype)
    assert_all_close(g.grad(slope, inputs), expected.curvatures, CURVE_TOLERANCE[real], dtype)
    for x, before in zip(inputs, expected.inputs, strict=True):
        assert_close(x, before, 0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_input_alone_gets_the_same_gradient(case):
    """A closure must not count on the other inputs being tracked, or being tensors."""
    expected = expected_for(case, False)
    for position, values in enumerate(expected.inputs):
        x = tg.tensor(values, requires_grad=True)
        others = [tg.tensor(each) if i == 0 else each for i, each in enumerate(expected.inputs)]
        with tg.Graph() as g:
            y = case.function(tg, *others[:position], x, *others[position + 1 :])
        assert_all_close(g.grad(y, [x], expected.weights), [expected.gradients[position]], 1e-7, "float64")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.slow
def test_complex_inputs_are_refused_or_differentiated_rightly(case):
    inputs = expected_for(case, False).inputs
    for chosen in {*((i,) for i in range(len(inputs))), tuple(range(len(inputs)))}:
        given = [np.asarray(x + 0.25j) if i in chosen else x for i, x in enumerate(inputs)]
        try:
            case.function(tg, *map(tg.tensor, given))
        except TypeError as error:
            assert "complex" in str(error)
        else:
            tg.testing.gradcheck(functools.partial(case.function, tg), *given)


def forward_and_batched_table():
    """Yield every case. Only float64 on the CPU is quick, since all dtypes and devices share the rules."""
    for case in CASES:
        for dtype, backend in itertools.product(case.dtypes, ["cpu", "cuda"]):
            is_quick = backend == "cpu" and dtype == "float64"
            if backend == "cpu" or dtype == "float32":
                marks = [] if is_quick else [pytest.mark.slow]
                yield pytest.param(case, dtype, backend, id=f"{backend}-{case.name}-{dtype}", marks=marks)


def members_of(case, dtype):
    """Return three sets of inputs, the first of them the table's own."""
    first = expected_for(case, dtype in REAL_OF).inputs
    others = [draw(case, np.random.default_rng(seed)) for seed in (1, 2)]
    return [
        [
            tg.tensor(x + 1j * own.imag if dtype in REAL_OF else x, dtype)
            for x, own in zip(each, first, strict=True)
        ]
        for each in ([x.real for x in first], *others)
    ]


@pytest.mark.parametrize("case, dtype, backend", list(forward_and_batched_table()), indirect=["backend"])
def test_forward_mode_agrees_with_reverse_mode(case, dtype, backend):
    f, tolerance = functools.partial(case.function, tg), 4 * SLOPE_TOLERANCE[REAL_OF.get(dtype, dtype)]
    expected = expected_for(case, dtype in REAL_OF)
    inputs, directions = (
        [strided(x, dtype) for x in each] for each in (expected.inputs, expected.directions)
    )
    value, tangent = tg.jvp(f, inputs, directions)
    y, pull = tg.vjp(f, *inputs)
    assert_close(value, y, 0)
    assert (tangent.shape, tangent.dtype) == (y.shape, y.dtype)

    # Each element of the tangent is a row of the Jacobian, from a plain backward pass, times the directions.
    rows = np.zeros(y.shape, complex if y.dtype.kind == "c" else float)
    for index, unit in itertools.product(np.ndindex(y.shape), (1, 1j) if y.dtype.kind == "c" else (1,)):
        gradients = pull(tg.zeros_like(y).at[index].set(unit))
        rows[index] += unit * sum(
            np.vdot(host(g), d).real for g, d in zip(gradients, expected.directions, strict=True)
        )
    assert_close(np.append(host(tangent), 1), np.append(rows, 1), tolerance)

    # So few arguments make `jacobian` go by columns, which pushes a batch of tangents.
    def along(steps):
        y = f(*[x + (steps[0] - 2 * steps[1]) * d for x, d in zip(inputs, directions, strict=True)])
        return tg.stack([y] * 5)

    columns = tg.jacobian(along)(tg.zeros(2, REAL_OF.get(dtype, dtype)))[0]
    assert_close(np.append(host(columns), 1), np.append(np.stack([rows, -2 * rows], -1), 1), tolerance)


@pytest.mark.parametrize("case, dtype, backend", list(forward_and_batched_table()), indirect=["backend"])
def test_a_batch_agrees_with_a_loop(case, dtype, backend):
    f, tolerance = functools.partial(case.function, tg), SLOPE_TOLERANCE[REAL_OF.get(dtype, dtype)]
    members, count = members_of(case, dtype), len(case.shapes)

    def with_gradients(*xs):
        y, pull = tg.vjp(f, *xs)
        return y, *pull(y * y + 1)

    def check(function, batch, in_axes):
        loop = [
            function(*[member[i] if axis == 0 else batch[0][i] for i, axis in enumerate(in_axes)])
            for member in batch
        ]
        given = [
            tg.stack(xs) if axis == 0 else xs[0]
            for xs, axis in zip(zip(*batch, strict=True), in_axes, strict=True)
        ]
        for got, each in zip(tg.vmap(function, in_axes)(*given), zip(*loop, strict=True), strict=True):
            assert (got.shape, got.dtype) == ((len(batch), *each[0].shape), each[0].dtype)
            assert_close(np.append(host(got), 1), np.append(host(tg.stack(each)), 1), tolerance)

    check(with_gradients, members, [0] * count)
    for position in range(count) if count > 1 else ():
        check(lambda *xs: [f(*xs)], members, [0 if i == position else None for i in range(count)])
    # Here only the gradients are batched, so it is the closures that meet the batch.
    y, pull = tg.vjp(f, *members[0])
    check(pull, [[y], [y * y + 1]], [0])


def test_the_table_covers_every_differentiable_function():
    covered = {case.name.partition("-")[0].rpartition(".")[2] for case in CASES}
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
        "to",
        "argsort",
        "fuse",
        "Kernel",
        "linear_op",
        "clip_grad_norm_",
        "clip_grad_value_",
        "PackedSequence",
        "Segments",
    }
