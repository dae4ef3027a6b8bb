"""`tapegraph.scipy.ndimage` has SciPy's values, and the gradients of finite differences."""

import inspect

import numpy as np
import pytest
import scipy.ndimage

import tapegraph as tg
from tapegraph.scipy import ndimage
from tests.support.helpers import (
    INF,
    NAN,
    assert_close,
    assert_equal,
    host,
    leaf,
    strided,
    value_and_gradients,
)

MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap"]
in_each_mode = pytest.mark.parametrize("mode", MODES)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def assert_as_scipy(name, *args, tolerance=1e-12, **options):
    expected = getattr(scipy.ndimage, name)(*args, **options)
    got = getattr(ndimage, name)(*[strided(x) if isinstance(x, np.ndarray) else x for x in args], **options)
    assert isinstance(got, tg.Tensor) and got.dtype == expected.dtype
    assert_close(got, expected, tolerance)


def assert_slopes(f, *inputs):
    """Compare the first and second derivatives along one direction, which is quicker than `gradcheck`."""
    inputs = [np.asarray(x, float) for x in inputs]
    rng, step = np.random.default_rng(0), 1e-6
    directions = [rng.standard_normal(x.shape) for x in inputs]
    weights = tg.tensor(rng.standard_normal(f(*map(tg.tensor, inputs)).shape))

    def loss(*xs):
        return (tg.sin(f(*xs)) * weights).sum()

    def slope(*xs):
        gradients = tg.grad(loss, tuple(range(len(xs))))(*xs)
        return sum((g * tg.tensor(d)).sum() for g, d in zip(gradients, directions, strict=True))

    def moved(distance):
        return [tg.tensor(np.asarray(x + distance * d)) for x, d in zip(inputs, directions, strict=True)]

    for function in loss, slope:
        gradients = tg.grad(function, tuple(range(len(inputs))))(*moved(0))
        terms = [(host(g) * d).sum() for g, d in zip(gradients, directions, strict=True)]
        difference = float(function(*moved(step)) - function(*moved(-step))) / (2 * step)
        assert abs(sum(terms) - difference) <= 1e-6 * (1 + np.abs(terms).sum())


def test_the_names_and_signatures_are_scipys():
    def parameters(f):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values() if p.name != "axes"
        ]

    for name, value in list(vars(ndimage).items()):
        if not name.startswith("_") and callable(getattr(scipy.ndimage, name, None)):
            assert parameters(value) == parameters(getattr(scipy.ndimage, name)), name
        elif not name.startswith("_"):
            assert value is getattr(scipy.ndimage, name, value), name


# Filters


@in_each_mode
@pytest.mark.parametrize("name", ["correlate", "convolve"])
def test_weights_in_every_mode(name, mode, device):
    options = {"mode": mode, "cval": 1.5}
    for shape, origin in ((3, 3), 0), ((2, 4), (-1, 1)), ((1, 3), (0, -1)), ((9, 8), (3, -2)), ((1, 1), 0):
        assert_as_scipy(name, noise(4, 5), noise(*shape), origin=origin, **options)
    assert_as_scipy(name, noise(3, 1, 4), noise(2, 3, 3), mode=mode)
    for length, origin in (3, 1), (4, -2), (23, 5):
        assert_as_scipy(f"{name}1d", noise(4, 5), noise(length), 0, origin=origin, **options)


@in_each_mode
def test_gradients_of_the_image_the_weights_and_cval(mode, device):
    for shape, origin in ((2, 3), (-1, 1)), ((9, 4), 1):
        assert_slopes(
            lambda x, w, c, k=origin: ndimage.convolve(x, w, None, mode, c, k),
            noise(3, 5),
            noise(*shape),
            0.7,
        )
    assert_slopes(lambda x, w: ndimage.correlate1d(x, w, 1, mode=mode, origin=-1), noise(2, 5, 3), noise(4))
    assert_slopes(lambda x: ndimage.uniform_filter(x, (4, 7), mode=mode, origin=(1, -2)), noise(5, 3))


@in_each_mode
def test_named_filters(mode, device):
    x, options = noise(5, 6, 3), {"mode": mode, "cval": -2.0}
    assert_as_scipy("gaussian_filter", x, (1.2, 0, 3), order=(3, 1, 0), **options)
    assert_as_scipy(
        "gaussian_filter", x, np.array([0.8, 2]), (2, 1), radius=(2, None), axes=(2, 0), **options
    )
    assert_as_scipy("gaussian_filter1d", x, 1.5, 1, 4, truncate=2.5, **options)
    assert_as_scipy("uniform_filter", x, (4, 9), origin=(1, -3), axes=(1, 0), **options)
    assert_as_scipy("uniform_filter1d", x, 2, origin=-1, **options)
    for name in "sobel", "prewitt":
        assert_as_scipy(name, x, 1, **options)
    assert_as_scipy("laplace", x, **options)
    for name in "gaussian_laplace", "gaussian_gradient_magnitude":
        assert_as_scipy(name, x, (1, 0.5, 2), truncate=3, **options)


def test_a_mode_for_each_axis(device):
    for name, *args in (
        ["sobel"],
        ["laplace"],
        ["uniform_filter"],
        ["gaussian_filter", 1],
        ["gaussian_laplace", 1],
    ):
        assert_as_scipy(name, noise(5, 6), *args, mode=["wrap", "nearest"])


@pytest.mark.skipif(
    "axes" not in inspect.signature(scipy.ndimage.laplace).parameters, reason="an older SciPy"
)
@pytest.mark.parametrize("axes", [(0, 2), (-1, 0), (2, 0, 1)])
def test_axes(axes, device):
    x, count = noise(4, 5, 6), len(axes)
    for name in "correlate", "convolve":
        assert_as_scipy(name, x, noise(*(3, 4, 2)[:count]), origin=(1, -1, 0)[:count], axes=axes)
    assert_as_scipy("laplace", x, mode=MODES[:count], axes=axes)
    assert_as_scipy("gaussian_laplace", x, (1, 2, 0.5)[:count], axes=axes)
    assert_as_scipy("gaussian_gradient_magnitude", x, (1, 2, 0.5), axes=axes)


def test_gradients_of_sigma(device):
    assert_slopes(lambda x, s: ndimage.gaussian_filter(x, s, (0, 3)), noise(5, 6), [0.8, 1.3])
    assert_slopes(lambda x, s: ndimage.gaussian_laplace(x, [s, 1], radius=3), noise(5, 6), 0.8)
    assert_slopes(ndimage.gaussian_gradient_magnitude, noise(5, 6), 0.8)


def test_a_sigma_of_zero_leaves_the_axis_alone(device):
    y, _, gs = value_and_gradients(
        lambda x, s: ndimage.gaussian_filter(x, s, 1, radius=2), noise(4), np.array(0.0)
    )
    assert_equal(y, noise(4))
    assert gs.item() == 0


def test_a_flat_image_has_a_gradient_magnitude_without_nan(device):
    _, gx = value_and_gradients(lambda x: ndimage.gaussian_gradient_magnitude(x, 1), np.zeros((4, 4)))
    assert_equal(gx, np.zeros((4, 4)))


@pytest.mark.no_standin  # whose filters are SciPy's
@pytest.mark.parametrize("shape", [(3, 1), (3, 2)])
def test_tiny_weights_count(shape, device):
    x, w = tg.tensor(noise(4, 5)), noise(*shape)
    assert_close(ndimage.correlate(x, w * 1e-30) * 1e30, ndimage.correlate(x, w), 1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_weights_of_a_larger_image(dtype, backend):
    x, gy = noise(190, 201), noise(201, 190).T
    _, gw = value_and_gradients(
        lambda w: ndimage.correlate(tg.tensor(x, dtype), w),
        leaf(noise(2, 3), dtype),
        grad=tg.tensor(gy, dtype),
    )
    expected = [(scipy.ndimage.correlate(x, one.reshape(2, 3)) * gy).sum() for one in np.eye(6)]
    assert_close(gw.ravel(), expected, 1e-5 if dtype == "float32" else 1e-12)


# Interpolation


@in_each_mode
@pytest.mark.parametrize("order", [2, 3, 5])
def test_the_prefilter(order, mode, device):
    for length in 1, 2, 5, 24:
        assert_as_scipy("spline_filter1d", noise(length, 2), order, 0, mode=mode)
    assert_as_scipy("spline_filter", noise(3, 30), order, mode=mode)
    assert_slopes(lambda x: ndimage.spline_filter(x, order, mode=mode), noise(3, 25))


@in_each_mode
@pytest.mark.parametrize("order", range(6))
def test_values_at_and_beyond_the_borders(order, mode, device):
    points = np.arange(-30, 30, 0.25)[None]
    for length in 1, 2, 5:
        for prefilter in True, False:
            assert_as_scipy("map_coordinates", noise(length), points, None, order, mode, 0.5, prefilter)


@in_each_mode
@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.filterwarnings("ignore:The behavior of affine_transform")  # from an older SciPy
def test_transforms(order, mode, device):
    x, options = noise(5, 7), {"order": order, "mode": mode, "cval": -1.0}
    assert_as_scipy("map_coordinates", x, 4 * noise(2, 3, 9), **options)
    for distance in 1, (0.5, -2.5), np.array([9.3, 0.1]):
        assert_as_scipy("shift", x, distance, **options)
    for factor in (1, 3), 2, (0.2, 1.7), 8.4:
        assert_as_scipy("zoom", x, factor, grid_mode=mode.startswith("grid"), **options)
    for angle in 0, 30, 45, 90, -180, np.array(270.0), np.array(10.0):
        assert_as_scipy("rotate", x, angle, **options)
    assert_as_scipy("rotate", noise(4, 2, 5), 20, (2, 0), False, **options)
    for matrix in noise(2, 2), noise(2), noise(2, 3), np.vstack([noise(2, 3), [0, 0, 1]]):
        assert_as_scipy("affine_transform", x, matrix, (1, 2.5), (6, 4), **options)
    assert_as_scipy(
        "affine_transform", x, np.array([[0.25, 0.5], [0.75, -0.5]]), (0.5, -1), (20, 20), **options
    )


@pytest.mark.parametrize(("order", "mode"), [(0, "mirror"), (1, "grid-constant"), (3, "constant")])
def test_volumes(order, mode, device):
    x, options = noise(4, 5, 3), {"order": order, "mode": mode}
    assert_as_scipy("map_coordinates", x, 1.5 + noise(3, 40), **options)
    assert_as_scipy("affine_transform", x, noise(3, 2) / 3, 1, (4, 4), **options)
    assert_as_scipy("shift", noise(3, 2, 3, 4), (0.3, 0, -1, 0.6), **options)
    assert_slopes(lambda x, at: ndimage.map_coordinates(x, at, **options), x, 1.5 + noise(3, 40))


@in_each_mode
@pytest.mark.parametrize("order", [0, 1, 3])
def test_gradients_of_the_image_and_the_coordinates(order, mode, device):
    def resample(x, at, distance, cval):
        x = ndimage.shift(x, distance, None, order, mode, cval)
        return ndimage.map_coordinates(x, at, None, order, mode, cval)

    assert_slopes(resample, noise(4, 5), 2 + 3 * noise(2, 30), [0.3, -1.6], 0.4)


@pytest.mark.parametrize("order", [2, 4, 5])
def test_gradients_of_the_other_orders(order, device):
    assert_slopes(
        lambda x, at: ndimage.map_coordinates(x, at, None, order, "mirror"), noise(5), 4 * noise(1, 9)
    )


def test_gradients_of_the_transforms(device):
    x = noise(4, 5)
    assert_slopes(ndimage.rotate, noise(4, 5, 2), 25.0)
    assert_slopes(ndimage.affine_transform, x, np.eye(2) + noise(2, 2) / 9, [0.2, 0.3])
    assert_slopes(ndimage.affine_transform, x, [0.7, 1.1], 0.2)
    assert_slopes(ndimage.affine_transform, x, np.eye(2, 3) + noise(2, 3) / 9)
    assert_slopes(lambda x: ndimage.zoom(x, 1.6), x)


def test_whole_jacobians_to_the_third_order():
    tg.testing.gradcheck(ndimage.map_coordinates, noise(2, 3), np.array([[0.3], [1.4]]), order=3)
    tg.testing.gradcheck(ndimage.correlate, noise(2, 3), noise(2, 2), order=3)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_the_slope_on_the_last_pixel_is_that_of_the_inside(mode, device):
    x = tg.tensor([1.0, 2.0, 5.0])
    _, slopes = value_and_gradients(
        lambda at: ndimage.map_coordinates(x, at, None, 1, mode), [[0.0, 1.0, 2.0]]
    )
    assert slopes.tolist() == [[1, 3, 3]]


@in_each_mode
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_coordinate_gives_cval_and_no_gradient(mode, device):
    def resample(x, at):
        return ndimage.map_coordinates(x, at, mode=mode, cval=7)

    y, gx, g_at = value_and_gradients(resample, noise(4, 5), np.array([[NAN, 1.2], [1, 2.3]]))
    _, alone, _ = value_and_gradients(resample, noise(4, 5), np.array([[1.2], [2.3]]))
    assert y[0].item() == 7 and g_at[:, 0].tolist() == [0, 0]
    assert_close(gx, alone, 1e-14)
    far = value_and_gradients(resample, noise(4, 5), np.array([[INF, -INF, 1e300, 2], [1, 3e9, -1e19, INF]]))
    assert all(np.isfinite(host(each)).all() for each in far)


def test_a_cval_of_nan_stays_out_of_the_gradients(device):
    def loss(x, distance):
        y = ndimage.shift(x, distance, cval=NAN)
        return tg.where(tg.isnan(y), 0, y)

    assert_as_scipy("shift", noise(4, 5), 1.5, cval=NAN)
    assert_slopes(loss, noise(4, 5), [1.5, -0.4])


# What all of them share

CALLS = {
    "correlate": [noise(2, 3)],
    "gaussian_filter": [0.7],
    "uniform_filter": [],
    "sobel": [],
    "spline_filter": [],
    "map_coordinates": [1 + noise(2, 4, 5)],
    "shift": [0.4],
    "rotate": [20, (0, 1), False],
}
for_each_call = pytest.mark.parametrize("name", CALLS)


@for_each_call
def test_dtypes(name, device):
    x, args = noise(4, 5), CALLS[name]
    assert_as_scipy(name, x.astype("float32"), *args, tolerance=2e-6)
    assert_as_scipy(name, x.astype("float32"), *args, output=np.float64)
    assert_as_scipy(name, x, *args, output="float32", tolerance=2e-6)
    assert_as_scipy(name, (9 * x).astype("int16"), *args, output=float)
    assert_as_scipy(name, x + 1j * x[::-1], *args, output=complex)
    half = getattr(ndimage, name)(tg.tensor(x, "float16"), *args, output=None)
    assert half.dtype == "float16"
    assert_close(half, getattr(scipy.ndimage, name)(x, *args), 3e-3)


def test_complex_gradients():
    z = noise(2, 3) + 1j * noise(3, 2).T
    tg.testing.gradcheck(lambda z, by: ndimage.shift(z, by, mode="grid-constant", cval=1j), z, 0.3)
    tg.testing.gradcheck(lambda z, w: ndimage.correlate(z, w), z, noise(2, 2))


@for_each_call
def test_output_may_be_the_input_or_a_raw_array(name, device):
    function, args = getattr(ndimage, name), CALLS[name]

    def in_place(x):
        y = x * 1
        assert function(y, *args, output=y) is y
        return y

    expected = value_and_gradients(lambda x: function(x, *args), noise(4, 5))
    for got, wanted in zip(value_and_gradients(in_place, noise(4, 5)), expected, strict=True):
        assert_equal(got, wanted)
    raw = np.zeros((4, 5))
    assert function(tg.tensor(noise(4, 5)), *args, output=raw) is raw
    assert_equal(raw, expected[0])
    with pytest.raises(TypeError, match="would drop the gradient"):
        value_and_gradients(lambda x: function(x, *args, output=raw), noise(4, 5))


def test_a_result_never_shares_the_inputs_memory(device):
    x = tg.ones((3, 3), "float64")
    for y in ndimage.gaussian_filter(x, 0), ndimage.zoom(x, 1), ndimage.spline_filter1d(x, 1):
        y[...] = 0
    assert x.sum().item() == 9


def test_empty_arrays(device):
    assert_as_scipy("gaussian_filter", np.zeros((0, 3)), 1)
    assert_as_scipy("zoom", noise(3, 3), (0.1, 1))
    y, gx, _ = value_and_gradients(ndimage.map_coordinates, noise(3), np.zeros((1, 0)))
    assert y.shape == (0,) and gx.tolist() == [0, 0, 0]


def test_scipy_answers_for_what_is_lacking_unless_it_is_tracked(device):
    assert_as_scipy("shift", np.arange(12).reshape(3, 4), 0.5)
    assert_as_scipy("median_filter", noise(4, 5), 3)
    for name, *args in [
        ("correlate1d", noise(5), noise(2) * 1j),
        ("map_coordinates", noise(2, 2, 2, 2), np.full((4, 1), 0.5)),
        ("zoom", noise(5), np.array([2.0])),
    ]:
        assert_as_scipy(name, *args)
        with pytest.raises(TypeError, match="is not differentiated"):
            value_and_gradients(getattr(ndimage, name), *args)


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("correlate", [np.ones(3)], {}, "weights with 2 axes"),
        ("correlate1d", [[]], {}, "none empty"),
        ("convolve1d", [[1, 2]], {"origin": 1}, "origin"),
        ("gaussian_filter", [(1, 2, 3)], {}, "one value or 2 for sigma"),
        ("gaussian_filter", [1, -1], {}, "order"),
        ("sobel", [], {"mode": "edge"}, "mode"),
        ("sobel", [], {"output": np.zeros(3)}, "output of shape"),
        ("shift", [1], {"order": 6}, "spline order"),
        ("shift", [(1, 2, 3)], {}, "one value or 2 for shift"),
        ("map_coordinates", [np.ones((3, 2))], {}, "coordinates of shape"),
        ("affine_transform", [np.ones((3, 3))], {}, "last row"),
        ("affine_transform", [np.ones((4, 2))], {}, "matrix"),
        ("rotate", [10, (0,)], {}, "two axes"),
    ],
)
def test_bad_arguments_raise_what_scipy_raises(name, args, options, message):
    with pytest.raises((ValueError, RuntimeError)) as expected:
        getattr(scipy.ndimage, name)(noise(4, 5), *args, **options)
    with pytest.raises(expected.type, match=message):
        getattr(ndimage, name)(tg.tensor(noise(4, 5)), *args, **options)


def registration(x, weights, sigma, angle, matrix):
    x = ndimage.gaussian_filter(ndimage.convolve(x, weights), sigma, radius=2)
    x = ndimage.rotate(ndimage.uniform_filter(x), angle, reshape=False, cval=x.mean())
    x = ndimage.affine_transform(ndimage.shift(x, matrix[:2, 2], mode="reflect"), matrix)
    return (ndimage.zoom(ndimage.rotate(x, 10), 1.5) ** 2).sum()


@pytest.mark.parametrize("transform", ["compile", "checkpoint"])
def test_under_transforms(transform, device):
    def gradients_of(f):
        return tg.grad(f, (0, 1, 2, 3, 4))

    plain = gradients_of(registration)
    if transform == "compile":
        transformed = tg.compile(plain)
    else:
        transformed = gradients_of(lambda *args: tg.checkpoint(registration, *args))
    for turn in range(4):
        matrix = np.vstack([np.eye(2, 3) + turn * noise(2, 3) / 20, [0, 0, 1]])
        values = noise(6, 7) + turn, noise(2, 3), np.array(0.7 + turn), np.array(10.0 * turn + 5), matrix
        args = [tg.tensor(x) for x in values]
        for got, expected in zip(transformed(*args), plain(*args), strict=True):
            assert_close(got, expected, 1e-11)


def test_autocast_leaves_the_coordinates_and_the_prefilter_alone(device):
    x = tg.tensor(noise(6, 7), "float32")
    with tg.autocast("bfloat16"):
        y = ndimage.rotate(x, 20, mode="reflect")
    assert_equal(y, ndimage.rotate(x, 20, mode="reflect"))
