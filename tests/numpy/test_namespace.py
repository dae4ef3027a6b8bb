"""`tapegraph.numpy`: NumPy's values and dtypes, its constructors, and the array API."""

import os
import subprocess
import sys
import types

import numpy as np
import pytest

import tapegraph as tg
import tapegraph.numpy as tnp
from tapegraph.utils.trees import leaves_of
from tests.support.helpers import assert_close, assert_equal, host

MATRIX = np.array([[0.5, -1.5, 2.0], [0.25, 3.0, 1.0]])

# Each takes a namespace and a matrix.
CALLS = [
    lambda xp, x: xp.array([[x[0, 0], 1], [2.5, x[1, 1]]]),
    lambda xp, x: xp.array((x[0], [1, x[0, 1], 3], xp.arange(3))),
    lambda xp, x: xp.array(x[0], ndmin=3, dtype=complex),
    lambda xp, x: xp.asarray([x[0, 0], 1j]),
    lambda xp, x: xp.ascontiguousarray(x.T).ravel("K"),
    lambda xp, x: xp.asfortranarray(x).ravel("K"),
    lambda xp, x: xp.array(x.T).flatten("A"),
    lambda xp, x: x.reshape(3, -1, order="F") + x.flatten(order="F")[:2] + x.copy("F").ravel("K")[2:4],
    lambda xp, x: xp.stack([x, 2 * x]).transpose(2, 0, 1)[::2].flatten("K"),
    lambda xp, x: xp.full((2, 3), x[0], order="F").ravel("K"),
    lambda xp, x: xp.vectorize(lambda a: 0 if a < 0.9 else a)(x + 0.25) + x[0, 0] * xp.ones(1),
    lambda xp, x: xp.full_like(MATRIX, x[0, 1]),
    lambda xp, x: xp.fromiter((each**2 for each in x[0]), float),
    lambda xp, x: xp.arange(x[0, 0], 2.1, x[1, 0]),
    lambda xp, x: xp.arange(x[1, 1] + 0.5),
    lambda xp, x: xp.r_[0, x[0], 1.5, x[1, 1], 2:5],
    lambda xp, x: xp.r_[x[0, 0] : x[1, 1] : 4j],
    lambda xp, x: xp.r_["0,2", x[0], x[1], [1, 2, 3]],
    lambda xp, x: xp.r_["-1", x, x],
    lambda xp, x: xp.c_[x[0], xp.ones(3), x.T],
    lambda xp, x: xp.c_[x[0, 0], 2],
    lambda xp, x: xp.vectorize(lambda a, b=0: a * b if a > 0.4 else -a)(x, b=x[0]),
    lambda xp, x: xp.vectorize(lambda a: (xp.multiply(a, x[0, 0]), a + 1.0))([1.0, 2.0]),
    lambda xp, x: xp.piecewise(MATRIX, [MATRIX < 1], [lambda t: t * x[0, 0], x[1, 1]]),
    lambda xp, x: xp.sum([x[0, 0], 2, x[1, 1]]),
    lambda xp, x: xp.mean([x[0], x[1]], axis=0),
    lambda xp, x: xp.linalg.norm([x[0, 0], x[0, 1]]),
    lambda xp, x: xp.exp([x[0, 0], 1]),
    lambda xp, x: xp.add.reduce([x[0], x[1]]),
    lambda xp, x: xp.multiply.outer(x[0], [x[1, 0], 2]),
    lambda xp, x: xp.concatenate([[x[0, 0]], x[1], [0]]),
    lambda xp, x: xp.polyval([x[0, 0], x[0, 1]], MATRIX),
    lambda xp, x: xp.fft.fft([x[0, 0], x[0, 1]]),
]


@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients(call, device):
    def joined(xp, x):
        return np.concatenate([np.ravel(y) for y in leaves_of(call(xp, x))])

    for dtype in "float32", "float64":
        got, expected = call(tnp, tg.tensor(MATRIX, dtype)), call(np, MATRIX.astype(dtype))
        for ours, theirs in zip(leaves_of(got), leaves_of(expected), strict=True):
            assert (ours.device, ours.dtype) == (device, theirs.dtype)
            assert_close(ours, theirs)
    direction = np.cos(MATRIX)
    up, down = (joined(np, MATRIX + side * 1e-6 * direction) for side in (1, -1))
    slope = tg.jvp(lambda x: joined(tnp, x), (tg.tensor(MATRIX),), (tg.tensor(direction),))[1]
    assert_close(slope, (up - down) / 2e-6, 1e-8)


@pytest.mark.parametrize(
    "call",
    [
        lambda xp: xp.zeros(2),
        lambda xp: xp.zeros((), bool),
        lambda xp: xp.ones((2, 3), int, "F").ravel("K"),
        lambda xp: xp.full(2, 0.1),
        lambda xp: xp.full(2, 7),
        lambda xp: xp.array([0.1, 2]),
        lambda xp: xp.arange(3),
        lambda xp: xp.arange(1, stop=2, step=0.1),
        lambda xp: xp.linspace(0, 1, 7),
        lambda xp: xp.eye(2),
        lambda xp: xp.r_[1:4, 0],
        lambda xp: xp.ogrid[0:1:3j, 0:2][0],
        lambda xp: xp.fft.fftfreq(5),
        lambda xp: xp.unique(xp.array([3.0, 1.0, 3.0])),
    ],
)
def test_new_arrays_are_tensors_with_numpys_dtypes(call, device):
    got, expected = call(tnp), call(np)
    assert (type(got), got.device, got.dtype) == (tg.Tensor, device, expected.dtype)
    assert_equal(got, expected)


def test_they_go_to_the_device_of_a_transforms_argument(gpu):
    assert_equal(tg.grad(lambda x: tnp.ones(2) @ x)(np.zeros(2)), [1, 1])


def test_none_of_our_modules_hides_a_name_of_numpys():
    hidden = [name for name in np.__all__ if isinstance(vars(tnp).get(name), types.ModuleType)]
    assert [name for name in hidden if not isinstance(getattr(np, name), types.ModuleType)] == []


def test_what_a_tensor_cannot_hold_stays_numpys():
    assert type(tnp.array(["a"])) is type(tnp.zeros(2, object)) is type(tnp.asarray(MATRIX)) is np.ndarray
    assert type(tnp.sqrt(2.0)) is np.float64 and tnp.pi == np.pi and tnp.float32 is np.float32


def test_a_view_that_numpy_makes_follows_later_writes():
    def f(x):
        buffer = tnp.zeros((2, 3))
        view = tnp.rollaxis(buffer, 1)
        buffer[...] = x
        return view[2, 0] * 3

    assert_equal(tg.grad(f)(MATRIX), [[0, 0, 3], [0, 0, 0]])


ONE = "sqrt exp sin abs square floor mean var std median average sum prod cumsum cov corrcoef"
ONE += " gradient trapezoid linalg.norm fft.fft fft.rfft nanmean diff round sign angle deg2rad ptp"
TWO = "add multiply divide power maximum hypot arctan2 remainder floor_divide logaddexp dot inner outer kron"
TWO += " matmul append convolve correlate cross polyval vdot linspace trapezoid"
DTYPES = ["int32", "int64", "float32", "float64"]


def compare_dtypes(call, *operands):
    expected = call(np, *operands)
    got = call(tnp, *[tg.tensor(x) if isinstance(x, np.ndarray) else x for x in operands])
    assert got.dtype == expected.dtype, operands
    assert_close(got, expected, 1e-6 if expected.dtype.char in "fF" else 1e-14)


def named(name):
    module, _, function = name.rpartition(".")
    return lambda xp, *args: getattr(getattr(xp, module) if module else xp, function)(*args)


@pytest.mark.parametrize("name", ONE.split())
def test_promotion_of_one_operand(name):
    for dtype in DTYPES:
        compare_dtypes(named(name), np.array([1, 2, 4], dtype))


@pytest.mark.parametrize(
    "call",
    [
        *map(named, TWO.split()),
        lambda xp, a, b: xp.concatenate([a, b]),
        lambda xp, a, b: xp.stack([a, b]),
        lambda xp, a, b: xp.where(a > 1, a, b),
        lambda xp, a, b: xp.clip(a, b, None),
        lambda xp, a, b: xp.einsum("i,i", a, b),
        lambda xp, a, b: xp.interp(a, [0, 2, 5], b),
        lambda xp, a, b: xp.array([a, b]),
    ],
)
def test_promotion_of_two(call):
    for first in DTYPES:
        for other in [np.array([3, 1, 2], dtype) for dtype in DTYPES] + [[0.1, 0.2, 0.3]]:
            compare_dtypes(call, np.array([1, 2, 4], first), other)


@pytest.mark.parametrize("number", [3, 0.1, 1j, np.float64(0.1), np.float32(0.1), np.int64(3)])
def test_promotion_of_numbers(number):
    for dtype in DTYPES:
        for name in "add", "divide":
            compare_dtypes(named(name), np.array([1, 2, 4], dtype), number)


def test_the_array_api(device):
    x = tg.tensor(MATRIX)
    xp = x.__array_namespace__(api_version="2023.12")
    assert xp is tnp and device in xp.__array_namespace_info__().devices()
    made = xp.zeros(2, device=x.device), xp.asarray([1.0], device=x.device), xp.eye(2, device=x.device)
    assert {y.device for y in (*made, x.to_device(x.device))} == {device}
    assert xp.isdtype(x.dtype, "real floating") and xp.finfo(x.dtype).bits == 64
    assert host(xp.concat([xp.permute_dims(x, (1, 0)), xp.pow(x.mT, 2)])).shape == (6, 2)
    with pytest.raises(ValueError, match="1999"):
        x.__array_namespace__(api_version="1999.12")


def test_scipy_in_its_array_api_mode_takes_tensors():
    code = """if True:
        import numpy as np, scipy.special, scipy.stats, tapegraph as tg
        x = np.array([0.5, 1.5, 4.0])
        for f in scipy.stats.variation, lambda x: scipy.special.softmax(x)[0]:
            differences = [(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
            assert np.allclose(tg.grad(f)(x), differences)
    """
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True)


def test_einops_takes_tensors():
    einops = pytest.importorskip("einops.array_api")
    gradient = tg.grad(lambda x: einops.reduce(einops.rearrange(x, "a b -> b a") ** 2, "b a -> b", "mean")[1])
    assert_close(gradient(MATRIX), [[0, -1.5, 0], [0, 3, 0]])
