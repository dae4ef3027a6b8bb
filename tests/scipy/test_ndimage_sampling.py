"""The sampling op under `ndimage`, with a batch and channels, by its twin and by its kernels."""

import numpy as np
import pytest
import scipy.ndimage

import tapegraph as tg
from tapegraph.backend import binding
from tapegraph.kernels.sampling import sampling as kernels
from tapegraph.ops.spatial.sampling import sample
from tests.support.helpers import assert_close, assert_equal, host, in_a_new_thread, leaf, value_and_gradients

SCIPYS_MODES = {"bounded": "constant", "wrap": "grid-wrap"}


def problem(lengths, points=(4, 5), channels=3):
    """Return images, coordinates in and around them, and a gradient of their samples."""
    rng = np.random.default_rng(0)
    coordinates = np.stack([rng.uniform(-2, n + 1, (2, *points)) for n in lengths])
    return rng.normal(size=(2, *lengths, channels)), coordinates, rng.normal(size=(2, *points, channels))


def reference(x, coordinates, order, border):
    options = {"order": order, "mode": SCIPYS_MODES.get(border, border), "prefilter": False}
    images = [
        [scipy.ndimage.map_coordinates(plane, at, **options) for plane in np.moveaxis(image, -1, 0)]
        for image, at in zip(x, coordinates.swapaxes(0, 1), strict=True)
    ]
    return np.moveaxis(images, 1, -1)


def run(x, coordinates, gy, order=3, border="bounded", dtype="float64"):
    leaves = leaf(x, dtype), leaf(coordinates, dtype)
    return value_and_gradients(lambda *args: sample(*args, order, border), *leaves, grad=tg.tensor(gy, dtype))


@pytest.mark.parametrize(
    ("lengths", "order", "border"),
    [
        ((7,), 0, "wrap"),
        ((5,), 4, "reflect"),
        ((9, 8), 3, "bounded"),
        ((3, 1), 2, "mirror"),
        ((3, 2, 4), 1, "nearest"),
    ],
)
def test_values_and_gradients(lengths, order, border, backend):
    x, coordinates, gy = problem(lengths)
    y, gx, g_at = run(x, coordinates, gy, order, border)
    assert_close(y, reference(x, coordinates, order, border), 1e-13)
    other = np.cos(9 * x)
    assert_close((host(gx) * other).sum(), (reference(other, coordinates, order, border) * gy).sum(), 1e-12)
    for axis, step in enumerate(np.eye(len(lengths))[..., None, None, None] * 1e-6):
        ahead, behind = [reference(x, at, order, border) for at in (coordinates + step, coordinates - step)]
        np.testing.assert_allclose(host(g_at[axis]), ((ahead - behind) / 2e-6 * gy).sum(-1), atol=1e-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_narrower_floats(dtype, tolerance, backend):
    given = [each.astype(dtype) for each in problem((9, 8))]
    for got, expected in zip(run(*given, dtype=dtype), run(*given), strict=True):
        assert got.dtype == dtype
        assert_close(got, expected, tolerance)


def test_points_that_are_not_finite_read_nothing(backend):
    x, coordinates, gy = problem((9, 8))
    coordinates[0, :, :, :3], coordinates[1, :, :, 3:] = [np.nan, np.inf, -np.inf], [1e300, np.nan]
    for each in run(x * np.nan, coordinates, gy):
        assert not host(each).any()


def test_work_in_parts_equals_work_at_once(backend, monkeypatch):
    whole = run(*problem((9, 8)))
    monkeypatch.setattr(kernels, "_GPU_TERMS", 7 * 16 * 3)
    monkeypatch.setattr(kernels, "_HOST_TERMS", 7 * 16 * 3)
    for got, expected in zip(run(*problem((9, 8))), whole, strict=True):
        assert_close(got, expected, 1e-14)


def test_many_points_on_few_pixels_give_the_same_bits_again(backend):
    x, coordinates, gy = problem((9, 8), (5000,), 1)
    _, first, _ = run(x, coordinates, gy)
    assert_equal(run(x, coordinates, gy)[1], first)
    assert_close((host(first) * x).sum(), (reference(x, coordinates, 3, "bounded") * gy).sum(), 1e-11)


@pytest.mark.slow
def test_64_bit_indices_and_too_few_blocks(gpu, monkeypatch):
    given = problem((9, 8), (99,))
    expected = run(*given)
    monkeypatch.setattr(binding, "_INT_INDEX_LIMIT", 0)
    monkeypatch.setattr(binding, "_MAX_BLOCKS", 1)
    for got, wanted in zip(in_a_new_thread(lambda: run(*given)), expected, strict=True):
        assert_close(got, wanted, 1e-14)


@pytest.mark.parametrize(
    ("padding", "border"), [("border", "nearest"), ("reflection", "mirror"), ("zeros", "nearest")]
)
def test_it_can_stand_for_grid_sample(padding, border, torch):
    x, coordinates, _ = problem((6, 6))
    grid = torch.tensor(np.moveaxis(coordinates[::-1] / 2.5 - 1, 0, -1))
    expected = torch.nn.functional.grid_sample(
        torch.tensor(x).movedim(-1, 1), grid, "bilinear", padding, True
    )
    margin = int(padding == "zeros")
    padded = tg.pad(x, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    assert_close(
        sample(padded, tg.tensor(coordinates + margin), 1, border), expected.movedim(1, -1).numpy(), 1e-13
    )


def test_coordinates_must_match_the_images():
    with pytest.raises(ValueError, match=r"coordinates \(axes, N, ...\)"):
        sample(tg.ones((2, 4, 4, 1)), tg.ones((2, 1, 5)), 1, "wrap")
