import itertools

import numpy as np
import pytest
import scipy.signal

import tapegraph as tg
from tapegraph.scipy import signal
from tests.scipy.against_scipy import check, check_names, check_transforms, check_values, normal
from tests.support.helpers import NAN, assert_close

each_mode = pytest.mark.parametrize("mode", ["full", "same", "valid"])


def test_names():
    check_names(signal)


@each_mode
@pytest.mark.parametrize("shapes", [((), ()), ((5,), (2,)), ((4, 5), (1, 4)), ((3, 2, 3), (2, 2, 1))])
def test_convolve_and_correlate(shapes, mode, device):
    def case(m, a, v):
        choices = itertools.product((m.convolve, m.correlate), ("auto", "direct", "fft"))
        return [f(a, v, mode, method) for f, method in choices], m.fftconvolve(a, v, mode)

    a, v = normal(*shapes[0]), normal(*shapes[1], seed=1)
    check_values(signal, case, a, v)
    check_values(signal, case, v * (1 + 2j), a * (2 - 1j))


@pytest.mark.parametrize("method", ["direct", "fft"])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shapes", [((3,), (4,)), ((4, 3), (2, 3)), ((2, 3, 2), (2, 2, 1))])
def test_gradients(shapes, dtype, method, device):
    a, v = (normal(*shape, dtype=dtype) for shape in shapes)
    check(signal, lambda m, a, v: m.correlate(a, v, "same", method), a, v)


@each_mode
@pytest.mark.parametrize("shapes", [((3, 5), (3, 2)), ((1, 5), (3, 2)), ((3, 2), (1, 5)), ((2, 1), (2, 4))])
def test_chosen_axes(shapes, mode, device):
    a, v = normal(*shapes[0]), normal(*shapes[1])
    check(signal, lambda m, a, v: m.fftconvolve(a, v, mode, axes=-1), a, v, order=1)
    check_values(signal, lambda m, a, v: m.oaconvolve(a, v, mode, axes=[1]), a, v)


@each_mode
@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
@pytest.mark.parametrize("shapes", [((4, 5), (2, 3)), ((2, 3), (7, 4)), ((3, 3), (3, 3))])
def test_boundaries(shapes, name, mode, device):
    def case(m, a, v):
        f = getattr(m, name)
        return f(a, v, mode), f(a, v, mode, "wrap"), f(a, v, mode, "symm"), f(a, v, mode, fillvalue=1.5)

    check_values(
        signal, case, *[normal(*shape, dtype="complex128", seed=i) for i, shape in enumerate(shapes)]
    )


@pytest.mark.parametrize("boundary", ["fill", "wrap", "symm"])
def test_gradients_at_boundaries(boundary, device):
    def case(m, a, v, fill):
        return m.correlate2d(a, v, "same", boundary, fill)

    check(signal, case, normal(3, 4), normal(2, 3), normal())


@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("float32", "uint8"), ("int64", "int64")])
def test_dtypes_are_scipys(dtypes, device):
    a, v = (np.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes)
    check_values(
        signal,
        lambda m, a, v: (m.convolve(a, v), m.fftconvolve(a, v), m.convolve2d(a, v)),
        a,
        v,
        tolerance=1e-5,
    )


def test_direct_sums_do_not_spread_nan(device):
    a, v = normal(5, 5), normal(2, 2)
    a[0, 0] = NAN
    assert_close(signal.convolve2d(tg.tensor(a), v), scipy.signal.convolve2d(a, v))


def test_many_axes():
    check_values(signal, lambda m, a: m.convolve(a, a), normal(2, 2, 2, 2))


def test_bad_shapes_raise():
    for f in signal.convolve, signal.fftconvolve, signal.convolve2d:
        with pytest.raises(ValueError, match="fit inside"):
            f(tg.ones((2, 3)), tg.ones((3, 2)), "valid")
    with pytest.raises(ValueError, match="broadcast"):
        signal.fftconvolve(tg.ones((2, 3)), tg.ones((3, 2)), axes=1)


def test_transforms(device):
    def case(m, a, v):
        return m.convolve2d(a, v, "same", "symm"), m.fftconvolve(a, v), m.correlate(a[0], v[0])

    check_transforms(signal, case, normal(4, 4), normal(2, 3))
