"""Window, adaptive and fractional pooling, against PyTorch and against plain loops."""

import itertools
import weakref

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn
from tests.support import reference
from tests.support.helpers import INF, assert_close, assert_equal, leaf, value_and_gradients


def tied(shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float64)


def assert_matches_torch(torch, name, x, *args, **options):
    """Values, indices and gradients. Where PyTorch refuses, or pools only padding, we must refuse."""
    theirs = torch.tensor(x, requires_grad=True)
    try:
        expected = getattr(torch.nn.functional, name)(theirs, *args, **options)
        expected, indices = expected if isinstance(expected, tuple) else (expected, None)
    except RuntimeError:
        expected = None
    if expected is None or expected.isinf().any() or not expected.numel():
        with pytest.raises(ValueError, match=name):
            getattr(tg, name)(x, *args, **options)
        return
    ours, gy = leaf(x), tied(expected.shape, 1)
    with tg.Graph() as g:
        y = getattr(tg, name)(ours, *args, **options)
    if indices is not None:
        y, places = y
        assert_equal(places, indices.numpy())
    assert_close(y, expected.detach().numpy(), 1e-14)
    expected.backward(torch.tensor(gy))
    np.testing.assert_allclose(g.grad(y, ours, gy)[0].numpy(), theirs.grad.numpy(), rtol=0, atol=1e-13)
    assert g.tape[0].op == name


@pytest.mark.parametrize("stride", [1, 2, 3, 5])
@pytest.mark.parametrize("kernel", [1, 2, 3, 4])
def test_every_small_geometry_along_one_axis(kernel, stride, torch, device):
    for length, padding, ceil in itertools.product(range(1, 10), range(kernel // 2 + 1), [False, True]):
        x = tied((2, 2, length))
        for dilation in 1, 2, 3:
            assert_matches_torch(
                torch, "max_pool1d", x, kernel, stride, padding, dilation, ceil, return_indices=True
            )
        for counts_padding in False, True:
            assert_matches_torch(torch, "avg_pool1d", x, kernel, stride, padding, ceil, counts_padding)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ndim", [2, 3])
def test_mixed_geometries(ndim, seed, torch, device):
    rng = np.random.default_rng(seed)
    for _ in range(150 if device == "cpu" else 6):  # each is a new kernel to compile
        kernel, stride, dilation = (tuple(rng.integers(1, stop, ndim).tolist()) for stop in (5, 4, 3))
        padding = tuple(int(rng.integers(k // 2 + 1)) for k in kernel)
        x = tied((*rng.integers(1, 3, rng.integers(1, 3)), *rng.integers(kernel, 9)), seed)
        ceil, counts_padding = rng.random(2) < 0.5
        settings = kernel, stride, padding
        assert_matches_torch(
            torch, f"max_pool{ndim}d", x, *settings, dilation, bool(ceil), return_indices=True
        )
        divisor = [None, None, 7][rng.integers(3)]
        assert_matches_torch(
            torch, f"avg_pool{ndim}d", x, *settings, bool(ceil), bool(counts_padding), divisor
        )


@pytest.mark.parametrize("length", range(1, 12))
def test_every_small_adaptive_size(length, torch, device):
    for count in range(1, 14):
        assert_matches_torch(torch, "adaptive_max_pool1d", tied((2, length)), count, return_indices=True)
        assert_matches_torch(torch, "adaptive_avg_pool1d", tied((1, 2, length)), count)


@pytest.mark.parametrize(
    "size, output",
    [
        ((7, 7), 1),
        ((9, 20), (None, 3)),
        ((5, 70), (7, 2)),
        ((40, 31), 2),
        ((4, 9, 5), (3, 2, None)),
        ((6, 7, 8), 1),
    ],
)
def test_adaptive_sizes(size, output, torch, backend):
    assert_matches_torch(
        torch, f"adaptive_max_pool{len(size)}d", tied((2, 1, *size)), output, return_indices=True
    )
    assert_matches_torch(torch, f"adaptive_avg_pool{len(size)}d", tied((2, *size)), output)


@pytest.mark.parametrize("size", [(7,), (5, 7), (4, 5, 7)])
def test_unpooling_puts_each_maximum_back(size, torch, backend):
    ndim, x = len(size), np.random.default_rng(0).standard_normal((2, 3, *size))
    y, indices = getattr(nn, f"MaxPool{ndim}d")(3, 2, 1, return_indices=True)(x)
    theirs = getattr(torch.nn, f"MaxUnpool{ndim}d")(3, 2, 1)
    expected = theirs(torch.tensor(y.numpy()), torch.tensor(indices.numpy()), x.shape).numpy()
    for output_size in x.shape, size:
        assert_equal(getattr(nn, f"MaxUnpool{ndim}d")(3, 2, 1)(y, indices, output_size), expected)


def test_at_a_repeated_index_unpooling_keeps_the_last_value_and_gives_it_the_gradient(backend):
    y, gx = value_and_gradients(lambda x: tg.max_unpool1d(x, [[1, 1, 4]], 2), [[5, 6, 7]])
    assert (y.tolist(), gx.tolist()) == ([[0, 6, 0, 0, 7, 0]], [[0, 1, 1]])


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_unpooling_refuses_an_index_out_of_range(index, backend):
    with pytest.raises(IndexError, match=str(index)):
        tg.max_unpool1d(tg.ones((1, 2)), tg.tensor([[0, index]]), 2).numpy()


@pytest.mark.parametrize(
    "size, kernel, output",
    [((9, 13), 2, (6, 9)), ((8, 5), (3, 1), (1, 5)), ((7, 6, 9), (2, 2, 3), (4, 3, 5))],
)
def test_overlapping_fractional_windows_are_pytorchs(size, kernel, output, torch, backend):
    ndim, x = len(size), tied((2, 3, *size))
    u = np.random.default_rng(0).uniform(size=(2, 3, ndim))
    samples = torch.tensor(u).flip(-1) if ndim == 2 else torch.tensor(u)
    theirs = getattr(torch.nn, f"FractionalMaxPool{ndim}d")(
        kernel, output, return_indices=True, _random_samples=samples
    )
    ours = getattr(tg, f"fractional_max_pool{ndim}d")(x, kernel, output, u=u, return_indices=True)
    for got, expected in zip(ours, theirs(torch.tensor(x)), strict=True):
        assert_equal(got, expected.numpy())


EDGE_OFFSETS = np.array([1e-30, 1e-9, 0.16, 0.25, 1 / 3, 0.5, 0.6, 2 / 3, 0.9, 1 - 1e-9, np.nextafter(1, 0)])


@pytest.mark.parametrize("n", [1, 2, 5, 8, 12, 18, 25])
def test_every_small_fractional_size(n, device):
    """Each plane has an offset of its own. The gradient is checked against the winners' places."""
    x, u = tied((1, len(EDGE_OFFSETS), 2, n)), EDGE_OFFSETS[None, :, None].repeat(2, 2)
    settings = [{"output_size": (1, m)} for m in range(1, n + 1)]
    settings += [
        {"kernel_size": (2, k), "output_size": (1, m)} for k in (1, 2, 3) for m in range(1, n - k + 2)
    ]
    settings += [{"alpha": (2, a)} for a in (1.01, 2**0.5, 1.5, 2, 2.5, 3.7, n) if 1 < a <= n]
    for options in settings:
        expected, places = reference.fractional_max_pool2d(x, u=u, return_indices=True, **options)
        ours, gy = leaf(x), tied(expected.shape, 1)
        with tg.Graph() as g:
            y, indices = tg.fractional_max_pool2d(ours, u=u, return_indices=True, **options)
        assert_equal(y, expected)
        assert_equal(indices, places)
        gx = [np.bincount(p.ravel(), w.ravel(), 2 * n) for p, w in zip(places[0], gy[0], strict=True)]
        assert_equal(g.grad(y, ours, gy)[0], np.reshape(gx, x.shape))


def test_fractional_windows_worked_by_hand(backend):
    x = tg.arange(7.0).reshape(1, 1, 7)
    # ceil(1.5 * (0.5, 1.5, 2.5)) gives the edges 0, 1, 3, 4, 7.
    assert tg.fractional_max_pool2d(tg.concatenate([x, x], 1), alpha=1.5, u=0.5).tolist() == [[[0, 2, 3, 6]]]
    # floor(7 / 3 * (0.5, 1.5, 2.5)) - 1 gives the edges 0, 2, 4, 7.
    assert tg.fractional_max_pool2d(x, output_size=(1, 3), u=0.5).tolist() == [[[1, 3, 6]]]
    assert tg.fractional_max_pool2d(tg.ones((1, 100, 100)), output_ratio=(0.29, 0.57)).shape == (1, 29, 57)


@pytest.mark.parametrize("kernel, lengths", [(None, {2: 5, 3: 2}), (3, {2: 5, 3: 1})])
def test_random_windows_shuffle_two_neighbouring_steps(kernel, lengths, backend):
    descending = -tg.broadcast_to(tg.arange(16.0), (200, 1, 16))  # so that each window's first element wins
    options = {"kernel_size": kernel and (1, kernel), "output_size": (1, 7), "mode": "random"}
    y, gx = value_and_gradients(lambda x: tg.fractional_max_pool2d(x, **options), descending)
    starts = -y.numpy()[:, 0]
    steps = np.diff(starts) if kernel else np.diff(starts, append=16)
    assert (starts[:, 0] == 0).all() and (
        np.sort(steps) == np.repeat(list(lengths), list(lengths.values()))
    ).all()
    assert (steps == 3).any(axis=0).all(), "a long step can come anywhere"
    assert_equal(gx.numpy()[:, 0].nonzero()[1].reshape(starts.shape), starts)


@pytest.mark.parametrize("mode", ["pseudorandom", "random"])
def test_a_fractional_layer_draws_in_training_and_not_in_evaluation(mode, device):
    x = tg.broadcast_to(tg.randn(20, 20), (2, 3, 20, 20))
    layer = nn.FractionalMaxPool2d(alpha=2**0.5, mode=mode)
    tg.manual_seed(1)
    first, second = layer(x), layer(x)
    assert (first != second).any() and (first[0] != first[1]).any() and (first[:, 0] != first[:, 1]).any()
    tg.manual_seed(1)
    assert_equal(layer(x), first)
    assert_equal(layer.eval()(x), reference.fractional_max_pool2d(x.numpy(), alpha=2**0.5, u=0.5))
    layer.keep_drawing = True
    assert (layer(x) != layer(x)).any()


@pytest.mark.parametrize(
    "name, args",
    [
        ("AvgPool1d", (3, 2, 1, True, False)),
        ("AvgPool2d", (3, 2, 1, True, True, 5)),
        ("AvgPool3d", (2,)),
        ("MaxPool1d", (2, 1, 1, 2)),
        ("MaxPool3d", (3, 2, 1, 1, False, True)),
        *((f"Adaptive{kind}Pool{ndim}d", (4,)) for kind in ("Max", "Avg") for ndim in (1, 2, 3)),
    ],
)
def test_layers_take_pytorchs_arguments(name, args, torch, device):
    x = tied((2, 2, *[6] * int(name[-2])))
    assert_close(getattr(nn, name)(*args)(x), getattr(torch.nn, name)(*args)(torch.tensor(x)).numpy(), 1e-14)


POOLS = {
    "max": lambda x: tg.max_pool2d(x, 3, 2, 1),
    "avg": lambda x: tg.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive_max": lambda x: tg.adaptive_max_pool2d(x, 4),
    "adaptive_avg": lambda x: tg.adaptive_avg_pool2d(x, 4),
    "unpool": lambda x: tg.max_unpool2d(*tg.max_pool2d(x, 2, return_indices=True), 2),
    "fractional": lambda x: tg.fractional_max_pool2d(x, alpha=1.5),
    "random": lambda x: tg.fractional_max_pool2d(x, 2, 4, mode="random"),
    "segment_max": lambda x: tg.segment_pool(x, np.zeros((1, 6, 6), int), "max"),
    "segment_mean": lambda x: tg.segment_pool(x, np.zeros((len(x), 6, 6), int), "mean", 3),
}


@pytest.mark.parametrize("name", POOLS)
def test_backward_keeps_neither_input_nor_output(name, device):
    source = leaf(tied((2, 2, 6, 6)))
    with tg.Graph() as g:
        x = source + 1
        y = POOLS[name](x)
        total = y.sum()
    watched = [weakref.ref(each.data if each.data.base is None else each.data.base) for each in (x, y)]
    del x, y
    assert [ref() for ref in watched] == [None, None]
    g.backward(total)
    assert source.grad.sum().item() > 0


@pytest.mark.parametrize("shape", [(0, 2, 6, 6), (2, 0, 6, 6)])
@pytest.mark.parametrize("name", POOLS)
def test_no_images_or_no_channels(name, shape, backend):
    y, gx = value_and_gradients(POOLS[name], tg.zeros(shape))
    assert (y.shape[:2], gx.shape) == (shape[:2], shape)


def test_one_window_as_tall_as_a_long_plane(backend):
    x = tied((1, 2, 6000)).astype("float32")
    y, gx = value_and_gradients(lambda x: tg.fractional_max_pool2d(x, (2, 1), (1, 6000)), x)
    assert_equal(y, x.max(1, keepdims=True))
    assert_equal(gx, np.float32(x.argmax(1, keepdims=True) == np.arange(2)[:, None]))


@pytest.mark.parametrize(
    "pool",
    [lambda x: tg.adaptive_max_pool2d(x, (25, 30)), lambda x: tg.fractional_max_pool2d(x, 2, 28, u=0.3)],
    ids=["adaptive", "fractional"],
)
def test_packed_winners_serve_second_derivatives_and_vmap(pool, gpu):
    """A GPU packs the winners of planes this large. The CPU does not."""
    gradient = tg.grad(lambda x: (pool(x) ** 3).sum())
    second = tg.vmap(tg.grad(lambda x: (gradient(x) ** 2).sum()))
    x = tied((2, 2, 50, 44))
    assert_equal(second(tg.tensor(x, "float32")), second(tg.tensor(x, "float64", "cpu")))


@pytest.mark.parametrize("name", ["avg", "adaptive_avg"])
def test_an_infinity_stays_in_its_own_windows(name, backend):
    x = tg.zeros((1, 1, 6, 6)).at[0, 0, 0, 0].set(INF)
    grad = tg.zeros_like(POOLS[name](x)).at[0, 0, 0, 0].set(INF)
    y, gx = value_and_gradients(POOLS[name], x, grad=grad)
    assert_equal(y, grad)
    assert_equal(gx, x.at[0, 0, :2, :2].set(INF))


@pytest.mark.parametrize("length", [256, 257, 2**16 + 1])
def test_the_last_tap_of_a_wide_window_can_win(length, backend):
    _, gx = value_and_gradients(lambda x: tg.max_pool1d(x, length), tg.arange(float(length))[None])
    assert gx.numpy()[0].nonzero()[0].tolist() == [length - 1]


@pytest.mark.parametrize("n, m", [(18, 2), (50, 2), (60, 20), (60, 12)])
def test_offsets_at_which_rounding_moves_an_edge(n, m, backend):
    """A whole ratio then gives windows of other widths too."""
    exact = np.arange(1, n // m) / (n // m)
    u = np.concatenate([exact, np.nextafter(exact, 0), np.nextafter(exact, 1)])[:, None].repeat(2, 1)
    x = np.broadcast_to(np.arange(2.0 * n).reshape(2, n), (len(u), 2, n))
    for options in {"output_size": (1, m)}, {"alpha": (2, n // m)}:
        y, gx = value_and_gradients(lambda x, options=options: tg.fractional_max_pool2d(x, u=u, **options), x)
        expected = reference.fractional_max_pool2d(x, u=u, **options)
        assert_equal(y, expected)
        assert_equal(gx, [np.isin(x[0], winners) for winners in expected])


@pytest.mark.parametrize("settings", [(9, 7, 4), ((6, 20), (9, 13), (3, 0)), (23,), (7, [])])
def test_a_few_wide_windows(settings, torch, device):
    x = tied((2, 23, 30))
    assert_matches_torch(torch, "avg_pool2d", x, *settings, ceil_mode=True)
    for dilation in 1, 3:
        assert_matches_torch(
            torch, "max_pool2d", x, *settings, dilation=dilation, ceil_mode=True, return_indices=True
        )


def test_the_mean_of_a_long_signal_keeps_its_precision(device):
    assert_close(tg.adaptive_avg_pool1d(tg.full((2, 100_000), 0.1), 1), [[0.1]] * 2, 1e-6)


def test_numpy_numbers_as_settings():
    assert tg.fractional_max_pool2d(tg.ones((1, 100, 100)), output_ratio=np.float32(0.7)).shape == (1, 70, 70)
    assert "kernel_size=array([2, 2])" in repr(nn.MaxPool2d(np.array([2, 2])))
