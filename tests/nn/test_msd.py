"""The mixed-scale dense network, against the same network composed from plain ops."""

import copy
import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapegraph as tg
from tapegraph import nn, optim
from tapegraph.testing import gradcheck
from tests.support.helpers import NAN, assert_close, assert_equal, host, leaf, slow_on_a_gpu, strided

MODES = ["reflect", "symmetric", "zeros"]


def plain(net, x):
    """Pads, slices and sums, one channel and one tap at a time."""
    per_channel, lengths = (-1, *[1] * net.ndim), x.shape[2:]
    stack = x * net.in_scale.reshape(per_channel) + net.in_shift.reshape(per_channel)
    dilations, biases, used = itertools.cycle(net.dilations), iter(net.biases), 0
    for _ in range(net.depth):
        made, reads = [], stack.shape[1]
        for d in itertools.islice(dilations, net.width):
            mode = "constant" if net.padding_mode == "zeros" else net.padding_mode
            padded, total = tg.pad(stack, [(0, 0)] * 2 + [(d, d)] * net.ndim, mode), next(biases)
            for tap in itertools.product(range(3), repeat=net.ndim):
                window = padded[(..., *(slice(k * d, k * d + n) for k, n in zip(tap, lengths, strict=True)))]
                weights = net.filters[(slice(used, used + reads), *tap)]
                total = total + (window * weights.reshape(per_channel)).sum(1, keepdims=True)
            made.append(tg.relu(total))
            used += reads
        stack = tg.concatenate([stack, *made], 1)
    y = tg.moveaxis(tg.moveaxis(stack, 1, -1) @ net.weight.T + net.bias, -1, 1)
    return y * net.out_scale.reshape(per_channel) + net.out_shift.reshape(per_channel)


def random_net(*args, dtype="float64", **options):
    net = nn.MSDNet(*args, dtype=dtype, **options)
    for each in net.weight, net.bias, net.in_shift, net.out_shift:
        each.assign(tg.randn(each.shape))
    for each in net.biases, net.in_scale, net.out_scale:
        each.assign(0.1 + tg.rand(each.shape))
    return net


def results(f, net, x, gy=None):
    x = x.detach()
    x.requires_grad = True
    with tg.Graph() as g:
        y = f(net, x)
    gy = tg.sin(tg.arange(y.size, dtype=y.dtype)).reshape(y.shape) if gy is None else gy
    return y, *g.grad(y, [x, *net.parameters()], gy)


def check_against_plain_ops(net, shape, tolerance=1e-12):
    x = tg.randn(shape[0], net.in_channels, *shape[1:], dtype=net.weight.dtype)
    ours = results(nn.MSDNet.__call__, net, x)
    gy = tg.sin(tg.arange(ours[0].size, dtype=x.dtype)).reshape(ours[0].shape).astype("float64")
    exact = results(plain, copy.deepcopy(net).to(x.device, "float64"), x.astype("float64"), gy)
    for got, expected in zip(ours, exact, strict=True):
        assert got.dtype == x.dtype
        assert_close(got, expected, tolerance)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "arguments, shape",
    [
        ((1, 1, 18), (1, 23, 29)),
        ((2, 3, 4, 3, (1, 4, 2, 9, 30)), (2, 4, 9)),
        ((9, 2, 2, 10, (3, 1)), (3, 1, 2)),
        ((2, 2, 7, 1, (1, 2, 5), 3), (2, 4, 5, 7)),
    ],
    ids=["deep", "dilation beyond the image", "wide", "volume"],
)
@slow_on_a_gpu
def test_it_equals_the_network_of_plain_ops(arguments, shape, mode, backend):
    check_against_plain_ops(random_net(*arguments, padding_mode=mode), shape)


@settings(max_examples=25)
@given(st.data())
def test_any_architecture_equals_plain_ops(device, data):
    ndim = data.draw(st.sampled_from([2, 2, 3]))
    sizes = [data.draw(st.integers(1, most)) for most in (10, 3)]
    width = data.draw(st.sampled_from([1, 1, 2, 3, 5, 9]))
    depth = data.draw(st.integers(0, 18 // width))
    dilations = data.draw(st.lists(st.integers(1, 13), min_size=1, max_size=4))
    net = random_net(*sizes, depth, width, dilations, ndim, data.draw(st.sampled_from(MODES)))
    check_against_plain_ops(net, [data.draw(st.integers(1, most)) for most in (3, 7, 7, 4)[: ndim + 1]])


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("float64", 1e-12)])
def test_the_default_depth_and_many_channels(dtype, tolerance, device):
    check_against_plain_ops(random_net(1, 1, dtype=dtype), (1, 12, 11), tolerance)
    check_against_plain_ops(random_net(130, 110, 3, dtype=dtype), (2, 12, 11), tolerance)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(3, 9, 8), (2, 9, 2, 2)])
def test_float32_rows_of_whole_packs_whose_taps_are_not_all_stored(shape, mode, device):
    check_against_plain_ops(
        random_net(1, 1, 10, 1, (1, 3, 2), len(shape) - 1, mode, dtype="float32"), shape, 2e-5
    )


@pytest.mark.parametrize("shape, mode", [((1, 512, 512), "reflect"), ((3, 61, 62, 63), "symmetric")])
def test_large_images_equal_the_cpu_and_repeat_exactly(shape, mode, real_gpu):
    """Here more blocks are launched than the GPU can hold, and each waits for others."""
    net = random_net(1, 2, 20, ndim=len(shape) - 1, padding_mode=mode)
    x = tg.randn(shape[0], 1, *shape[1:], dtype="float64")
    gy = tg.randn(shape[0], 2, *shape[1:], dtype="float64")
    on_gpu = results(nn.MSDNet.__call__, net, x, gy)
    on_cpu = results(nn.MSDNet.__call__, net.to("cpu"), x.to("cpu"), gy.to("cpu"))
    for got, expected in zip(on_gpu, on_cpu, strict=True):
        assert_close(got, expected, 1e-11)
    net, x, gy = net.to(real_gpu, "float32"), x.astype("float32"), gy.astype("float32")
    first = results(nn.MSDNet.__call__, net, x, gy)
    assert_close(first[0], on_cpu[0], 1e-5)
    for _ in range(20):
        assert all(
            (a == b).all() for a, b in zip(results(nn.MSDNet.__call__, net, x, gy), first, strict=True)
        )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(4, 5), (2, 3, 3)])
def test_finite_differences_at_every_pixel(shape, mode, device):
    net = random_net(1, 2, 5, 2, (1, 2, 7), len(shape), mode)
    names = [name for name, _ in net.named_parameters()]

    def f(x, *parameters):
        vars(net).update(zip(names, parameters, strict=True))
        return net(x)

    gradcheck(f, tg.randn(1, 1, *shape), *net.parameters())


def test_a_mirrored_tap_sends_its_gradient_to_the_pixel_that_it_read(backend):
    net = nn.MSDNet(1, 1, depth=1, dilations=5)
    net.filters.assign([[[0, 0, 0], [1, 10, 100], [0, 0, 0]]])
    net.weight.assign([[0, 1]])
    y, gx, *_ = results(nn.MSDNet.__call__, net, tg.tensor([[[[1.0, 2, 3]]]]), tg.ones((1, 1, 1, 3)))
    assert y.ravel().tolist() == [212, 321, 232] and gx.ravel().tolist() == [11, 212, 110]


def test_it_equals_pytorch(torch, device):
    net, x = random_net(2, 3, 11, dilations=(1, 3, 6)), tg.randn(2, 2, 9, 8, dtype="float64")
    theirs = [torch.tensor(host(each), requires_grad=True) for each in (x, *net.parameters())]
    scales = [torch.tensor(host(each))[:, None, None] for each in net.buffers()]
    stack, filters = theirs[0] * scales[0] + scales[1], theirs[1].split(list(range(2, 13)))
    for w, b, d in zip(filters, theirs[2], itertools.cycle(net.dilations)):
        padded = torch.nn.functional.pad(stack, [d] * 4, "reflect")
        stack = torch.cat([stack, torch.conv2d(padded, w[None], b[None], dilation=d).relu()], 1)
    y = torch.conv2d(stack, theirs[3][..., None, None], theirs[4]) * scales[2] + scales[3]
    expected = [y.detach(), *torch.autograd.grad(y.sum(), theirs)]
    for got, each in zip(
        results(nn.MSDNet.__call__, net, x, tg.ones(y.shape, "float64")), expected, strict=True
    ):
        assert_close(got, each.numpy(), 1e-12)


def test_strided_arrays_give_what_packed_ones_do(device):
    net, x, gy = (
        random_net(2, 2, 9),
        tg.randn(2, 2, 5, 6, dtype="float64"),
        tg.randn(2, 2, 5, 6, dtype="float64"),
    )
    expected, view = results(nn.MSDNet.__call__, net, x, gy), strided(x.numpy())
    for name, p in list(net.named_parameters()):
        setattr(net, name, nn.Parameter(strided(p.numpy())))
    for got, each in zip(results(nn.MSDNet.__call__, net, view, strided(gy.numpy())), expected, strict=True):
        assert_close(got, each, 1e-14)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype, device):
    net, x = nn.MSDNet(1, 2, 9, dtype=dtype), tg.randn(2, 1, 6, 7, dtype=dtype)
    net.weight.assign(tg.randn(2, 10))
    gy = tg.ones((2, 2, 6, 7), dtype)
    halves = results(nn.MSDNet.__call__, net, x, gy)
    for got, expected in zip(halves, results(plain, net.to("float64"), x.astype("float64"), gy), strict=True):
        assert got.dtype == dtype
        assert_close(got, expected, 1e-2)


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_autocast_rounds_the_products_to_tf32(precision, gpu):
    net, x = random_net(1, 2, 10, dtype="float32"), tg.randn(1, 1, 9, 11)
    net.biases.assign(9)  # so that rounding takes no ReLU across zero
    exact = results(nn.MSDNet.__call__, net, x)
    with tg.autocast(precision):
        rounded = results(nn.MSDNet.__call__, net, x)
    assert (rounded[0] != exact[0]).any() and rounded[0].dtype == "float32"
    for got, expected in zip(rounded, exact, strict=True):
        assert_close(got, expected, 5e-3)


@pytest.mark.parametrize("shape", [(0, 2, 4, 4), (3, 2, 0, 4)])
def test_no_pixels(shape, backend):
    y, gx, *gradients = results(nn.MSDNet.__call__, random_net(2, 3, 9), tg.zeros(shape, "float64"))
    assert y.shape == (shape[0], 3, *shape[2:]) and gx.shape == shape
    assert not any(each.any() for each in gradients)


def test_an_image_needs_no_batch_axis(device):
    net, x = random_net(2, 3, 4), np.random.default_rng(0).normal(size=(2, 5, 6))
    assert_equal(net(x), net(x[None])[0])


def test_nan_spreads_as_in_plain_ops(backend):
    net, x = random_net(1, 1, 1, 2, (1, 3), padding_mode="zeros"), tg.randn(1, 1, 9, 9, dtype="float64")
    x[0, 0, 4, 4] = NAN
    assert_close(net(x), plain(net, x), 1e-12)


def test_the_stack_is_one_record_and_can_run_backward_twice(device):
    net, x = random_net(1, 1, 12), leaf(tg.randn(1, 1, 5, 5), "float64")
    with tg.Graph() as g:
        total = net(x).sum()
    assert [record.op for record in g.tape] == ["dense_stack", "sum"]
    first = g.grad(total, [x, net.filters], retain_graph=True)
    for got, expected in zip(g.grad(total, [x, net.filters]), first, strict=True):
        assert_equal(got, expected)


@pytest.mark.parametrize("trained", [None, "filters", "biases", "weight", "bias"])
def test_frozen_parameters_change_no_other_gradient(trained, device):
    net, x = random_net(1, 1, 12), leaf(tg.randn(1, 1, 5, 5), "float64")
    _, gx, *gradients = results(plain, net, x, tg.ones_like(x))
    for name, p in net.named_parameters():
        p.requires_grad = name == trained
    with tg.Graph() as g:
        total = net(x).sum()
    g.backward(total)
    assert_close(x.grad, gx, 1e-12)
    for p, expected in zip(net.parameters(), gradients, strict=True):
        if p.requires_grad:
            assert_close(p.grad, expected, 1e-12)
        else:
            assert p.grad is None


def test_a_step_before_backward_and_a_second_derivative_raise(device):
    net, x = random_net(1, 1, 3), tg.randn(1, 1, 4, 4, dtype="float64")
    with pytest.raises(RuntimeError, match=r"dense_stack .* has no second derivative"):
        tg.grad(lambda x: tg.grad(lambda x: (net(x) ** 2).sum())(x).sum())(x)
    with tg.Graph() as g:
        total = net(x).sum()
    net.weight.assign(0)
    with pytest.raises(RuntimeError, match="written in place"):
        g.backward(total)


def test_tensors_that_the_kernels_cannot_use_are_refused():
    net, x = nn.MSDNet(1, 1, 3), tg.randn(1, 1, 4, 4)
    net.in_scale.requires_grad = True
    with tg.Graph(), pytest.raises(RuntimeError, match="scales and shifts get no gradient"):
        net(x)
    net.biases = nn.Parameter(tg.zeros(2))
    with pytest.raises(ValueError, match=r"biases to be float32 \(3,\), got float32 \(2,\)"):
        net(x)


def test_memory_is_linear_in_depth():
    def peak(depth):
        net, x = nn.MSDNet(1, 1, depth), tg.randn(1, 1, 256, 256)
        tracemalloc.start()
        results(nn.MSDNet.__call__, net, x)
        planes = tracemalloc.get_traced_memory()[1] / x.nbytes
        tracemalloc.stop()
        return planes

    assert peak(80) - peak(40) < 2.4 * 40


def test_initialisation():
    net = nn.MSDNet(3, 5, 40, 2)
    assert [p.shape for p in net.parameters()] == [(2 * sum(range(3, 83, 2)), 3, 3), (80,), (5, 83), (5,)]
    assert net.filters.var().item() == pytest.approx(2 / (9 * 81 + 5), rel=0.03)
    assert not (net.biases.any() or net.weight.any() or net.bias.any())
    assert nn.MSDNet(1, 1, 40, ndim=3).filters.var().item() == pytest.approx(2 / (27 * 40 + 1), rel=0.03)


def test_filters_of_a_layer_are_a_view():
    net = nn.MSDNet(3, 1, 4, 2)
    assert [net.filters_of(i).shape for i in (0, 1, -1)] == [(2, 3, 3, 3), (2, 5, 3, 3), (2, 9, 3, 3)]
    net.filters_of(1)[1].assign(7)
    assert np.flatnonzero(net.filters.numpy()[:, 0, 0] == 7).tolist() == [11, 12, 13, 14, 15]
    with pytest.raises(IndexError, match="one of the 4 layers"):
        net.filters_of(4)


def test_it_learns_and_survives_saving(device, tmp_path):
    x = 100 + 20 * tg.randn(4, 1, 16, 16)
    target = 3 * tg.pad(x, [(0, 0), (0, 0), (0, 0), (1, 0)], "reflect")[..., :-1]
    net = nn.MSDNet(1, 1, 6, dilations=1)
    net.normalize(x, target)
    opt = optim.Adam(net.parameters(), lr=0.03)
    for _ in range(150):
        with tg.Graph() as g:
            loss = tg.mse_loss(net(x), target)
        opt.zero_grad()
        g.backward(loss)
        opt.step()
    assert loss.item() < 0.01 * target.var().item()
    tg.save(tmp_path / "net", net.state_dict())
    other = nn.MSDNet(1, 1, 6, dilations=1)
    other.load_state_dict(tg.load(tmp_path / "net"))
    assert_equal(other(x), net(x))


@pytest.mark.parametrize("convert", [np.asarray, tg.tensor, lambda a: [a[0], a[1:, :, :2], a[1:, :, 2:]]])
def test_normalize(convert, device):
    rng = np.random.default_rng(0)
    inputs = (rng.normal(size=(3, 2, 5, 6)) * [[[3]], [[900]]] + [[[60000]], [[9000]]]).astype(">u2")
    targets = rng.normal(-4, 0.01, (3, 1, 5, 6)) + np.arange(3).reshape(3, 1, 1, 1)
    net = nn.MSDNet(2, 1, 2, dtype="float64")
    net.normalize(convert(inputs), convert(targets))
    seen = inputs * host(net.in_scale)[:, None, None] + host(net.in_shift)[:, None, None]
    assert_close([seen.mean((0, 2, 3)), seen.std((0, 2, 3))], [[0.0, 0], [1, 1]], 1e-10)
    net.normalize(convert(inputs // 2))
    assert_close([net.out_shift.item(), net.out_scale.item()], [targets.mean(), targets.std()], 1e-12)


def test_normalize_only_shifts_a_constant_channel(device):
    net, data = nn.MSDNet(1, 1, 2), np.full((3, 1, 7, 7), 0.1)
    net.normalize(data, 2 * data)
    assert_close([each.item() for each in net.buffers()], [1, -0.1, 1, 0.2])


@pytest.mark.parametrize(
    "inputs, targets, message",
    [
        (
            np.eye(2)[None, None],
            np.full((1, 1, 2, 2), NAN),
            "finite targets, got NaN or infinity in channel 0",
        ),
        (np.full((1, 1, 2, 2), np.inf), None, "finite inputs"),
        (np.ones((1, 4, 4, 3)), None, r"inputs of shape \(N, 1, H, W\) or \(1, H, W\), got \(1, 4, 4, 3\)"),
        (np.ones((0, 1, 2, 2)), None, "at least one pixel"),
        (1e-60 * np.eye(2)[None], None, "do not fit in float32"),
        (1e60 * np.eye(2)[None], None, "do not fit in float32"),
        (1e200 * np.eye(2)[None], None, "do not fit in float32"),
        (np.eye(2)[None], 1e-60 * np.eye(2)[None], "do not fit in float32"),
    ],
)
def test_normalize_refuses_bad_data_and_changes_nothing(inputs, targets, message, device):
    net = nn.MSDNet(1, 1, 2)
    with pytest.raises(ValueError, match=f"normalize: .*{message}"):
        net.normalize(inputs, targets)
    assert [each.item() for each in net.buffers()] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: nn.MSDNet(0, 1), ValueError, "in_channels to be at least 1, got 0"),
        (lambda: nn.MSDNet(1, 1, 2.5), TypeError, "an integer for depth"),
        (lambda: nn.MSDNet(1, 1, np.array(2.5)), TypeError, "an integer for depth"),
        (lambda: nn.MSDNet(1, 1, dilations=np.array([[1, 2]])), TypeError, "a dilation"),
        (lambda: nn.MSDNet(1, 1, dilations=range(10)), ValueError, "a dilation .* got 0"),
        (lambda: nn.MSDNet(1, 1, dilations=[]), ValueError, "at least one dilation"),
        (lambda: nn.MSDNet(1, 1, ndim=1), ValueError, "2 or 3"),
        (lambda: nn.MSDNet(1, 1, padding_mode="edge"), ValueError, "symmetric"),
        (lambda: nn.MSDNet(1, 1, 10**6), ValueError, "depth squared"),
        (lambda: nn.MSDNet(3, 1, 2)(tg.zeros((1, 8, 8, 3))), ValueError, r"\(N, 3, H, W\)"),
        (lambda: nn.MSDNet(1, 1, 2)(tg.zeros((8, 8))), ValueError, r"got \(8, 8\)"),
        (lambda: nn.MSDNet(1, 1, 2)(np.zeros((1, 8, 8))), TypeError, "float32, got float64"),
        (lambda: nn.MSDNet(1, 1, 2)(np.zeros((1, 8, 8), "uint8")), TypeError, "float32, got uint8"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=f"^MSDNet: .*{message}"):
        call()
