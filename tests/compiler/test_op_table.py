"""Every case of the op table under `compile`, against a plain call."""

import numpy as np
import pytest

import tapegraph as tg
from tests.support.cases import draw
from tests.support.numpy_cases import CASES

TOLERANCE = {"float16": 1e-2, "bfloat16": 6e-2, "float32": 2e-5, "complex64": 2e-5}


def derivatives(case, order):
    """Return the function that gives a case's value, and gradients of that order."""

    def energy(*xs):
        y = case.function(tg, *xs)
        return (abs(y) ** 2).sum() + y.real.sum(), y

    def first(*xs):
        (_, y), gradients = tg.value_and_grad(energy, range(len(xs)), has_aux=True)(*xs)
        return y, *gradients

    def second(*xs):
        return tg.grad(lambda *xs: sum((abs(g) ** 2).sum() for g in first(*xs)[1:]), range(len(xs)))(*xs)

    return first if order == 1 else second


def check(case, dtype, order, device):
    rng = np.random.default_rng(0)
    xs = [
        tg.tensor(x + 0.5j * x[..., ::-1] if "complex" in dtype and x.ndim else x, dtype, device)
        for x in draw(case, rng)
    ]
    f = derivatives(case, order)
    try:
        expected = f(*xs)
    except RuntimeError as error:
        assert order == 2 and "no second derivative" in str(error)
        return
    compiled = tg.compile(f)
    try:
        calls = [compiled(*xs)]
        if device != "cpu":
            calls.append(compiled(*xs))
        elif dtype == "float64":  # a script must keep nothing of the inputs that both its runs had
            compiled, others = tg.compile(f), [tg.tensor(x, dtype) for x in draw(case, rng)]
            compiled(*others), compiled(*others)
            calls.append(compiled(*xs))
    except RuntimeError as error:  # then it must be an op that `capture` cannot take either
        with pytest.raises(RuntimeError, match="capture"):
            captured = tg.capture(f)
            captured(*xs), captured(*xs)
        assert "capture" in str(error)
        return
    for got, again, wanted in zip(calls[0], calls[-1], expected, strict=True):
        assert (got.shape, got.dtype, got.device) == (wanted.shape, wanted.dtype, wanted.device)
        assert got.numpy().tobytes() == again.numpy().tobytes()
        got, wanted = (x.numpy().astype(complex) for x in (got, wanted))
        tolerance = TOLERANCE.get(dtype, 1e-10)
        scale = abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * scale)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values_and_gradients_in_every_dtype(case, device):
    for dtype in case.dtypes:
        check(case, dtype, 1, device)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_second_derivatives(case, device):
    check(case, "float64" if "float64" in case.dtypes else case.dtypes[0], 2, device)
