"""`predict_tiled`, against the same model on the whole image."""

import re
import threading
import warnings

import h5py
import numpy as np
import pytest
import zarr

import tapegraph as tg
from tapegraph import nn
from tapegraph.imaging import memory, predict_tiled
from tapegraph.imaging.tiling import geometry
from tests.imaging.support import RNG
from tests.support.helpers import assert_close
from tests.support.standin import counting

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class UNet(nn.Module):
    """With a padding of 0 it is the original, whose output is smaller than its input."""

    def __init__(self, ndim=2, levels=2, padding=1):
        conv, up, norm = (getattr(nn, f"{kind}{ndim}d") for kind in ("Conv", "ConvTranspose", "BatchNorm"))
        self.pool = getattr(nn, f"MaxPool{ndim}d")(2)
        self.first = nn.Sequential(conv(2, 2, 3, padding=padding), norm(2), nn.Tanh(), nn.Dropout())
        self.inner = UNet(ndim, levels - 1, padding) if levels else None
        self.up, self.last = up(2, 2, 2, 2), conv(4, 2, 3, padding=padding)

    def forward(self, x):
        x = self.first(x)
        if self.inner is None:
            return x
        y = self.up(self.inner(self.pool(x)))
        cuts = [slice((n - m) // 2, n - (n - m) // 2) for n, m in zip(x.shape, y.shape, strict=True)]
        return self.last(tg.concatenate([x[tuple(cuts)], y], 1))


def dense(ndim=2, **settings):
    net = nn.MSDNet(2, 3, 4, ndim=ndim, **{"dilations": [1, 3], **settings})
    net.weight.assign(tg.randn(net.weight.shape))
    return net


def labels():
    net = UNet().eval()
    return lambda x: net(x).argmax(1, keepdims=True)


def chain(*layers):
    return lambda: nn.Sequential(*(layer() for layer in layers))


def conv(*sizes, **settings):
    return lambda: nn.Conv2d(2, 2, *sizes, **settings)


MODELS = {
    "dense": (dense, (37, 50), 7),
    "wide dense": (lambda: dense(width=2, dilations=[1, 4, 2], padding_mode="symmetric"), (40, 61), 9),
    "dense in 3-D": (lambda: dense(3, dilations=[1]), (17, 12, 21), (5, 12, 8)),
    "U-Net": (UNet, (72, 100), 10),
    "U-Net in 3-D": (lambda: UNet(3, 1), (26, 8, 30), 8),
    "unpadded U-Net": (lambda: UNet(padding=0), (102, 90), 16),
    "labels": (labels, (72, 100), 20),
    "stride 3": (chain(conv(5, 3, 2), conv(3, 1, 1)), (50, 71), 11),
    "even kernel": (chain(conv(4, (2, 1), 1), lambda: nn.AvgPool2d(2, ceil_mode=True)), (53, 47), 9),
    "upsampling": (chain(conv(3, 1, 1), lambda: nn.Upsample(scale_factor=2, mode="bilinear")), (31, 40), 8),
    "pointwise": (chain(conv(1)), (9, 10), 1),
    "reflecting": (chain(conv(7, 1, 3, padding_mode="reflect")), (41, 33), 8),
}


def images(*shape):
    return RNG(0).normal(size=shape).astype("float32")


@pytest.mark.parametrize("name", MODELS)
def test_tiles_give_the_whole_images_result(name, device):
    make, sides, tile = MODELS[name]
    tg.manual_seed(0)
    model, x = make(), images(2, 2, *sides)
    result = predict_tiled(model, x, tile=tile)
    if isinstance(model, nn.Module):
        assert all(each.training for each in model.modules())
        model.eval()
    assert_close(result, model(tg.tensor(x)).numpy(), 1e-5)


def random_layer(rng):
    size, stride = int(rng.integers(1, 6)), int(rng.choice([1, 1, 2, 3]))
    padding = int(rng.integers(size // 2 + 1))
    return [
        lambda: nn.Conv2d(2, 2, size, stride, padding, dilation=(int(rng.integers(1, 3)), 1)),
        lambda: nn.ConvTranspose2d(2, 2, size, min(stride, 2), padding),
        lambda: nn.MaxPool2d(size, min(stride, size), padding, ceil_mode=bool(rng.integers(2))),
        lambda: nn.Upsample(scale_factor=2, mode=str(rng.choice(["nearest", "bicubic"]))),
        nn.ReLU,
    ][rng.integers(5)]()


@pytest.mark.parametrize(
    "seeds", [[0, 1, 17, 27, 51, 56, 104, 203], pytest.param(range(100), marks=pytest.mark.slow)]
)
def test_random_models_are_tiled_exactly(seeds):
    for seed in seeds:
        tg.manual_seed(seed), (rng := RNG(seed))
        model = nn.Sequential(*(random_layer(rng) for _ in range(3)))
        x, tile = images(1, 2, *rng.integers(100, 130, 2)), rng.integers(12, 50, 2).tolist()
        result = predict_tiled(model, x, tile=tile)
        np.testing.assert_allclose(result, model(tg.tensor(x)).numpy(), atol=1e-4, err_msg=f"{seed}: {model}")


@pytest.mark.parametrize("wrap", [tg.capture, tg.compile])
def test_a_captured_or_compiled_model_is_tiled(wrap, backend):
    model, x = chain(conv(3, 2, 1), conv(3, 1, 1))(), images(1, 2, 64, 24)
    assert_close(predict_tiled(wrap(model), x, tile=(8, 24)), model(tg.tensor(x)).numpy(), 1e-5)


def test_the_margin_is_the_receptive_field_and_less_is_announced():
    model, x = chain(conv(5, 1, 2), conv(3, 1, 3, dilation=3))(), images(1, 2, 40, 40)
    whole = model(tg.tensor(x)).numpy()
    assert_close(predict_tiled(model, x, tile=16, margin=5), whole, 1e-5)
    with pytest.warns(UserWarning, match="margin of 4 pixels is less than the 5 "):
        short = predict_tiled(model, x, tile=16, margin=4)
    assert abs(short - whole).max() > 1e-3
    assert_close(short[..., :15, :15], whole[..., :15, :15], 1e-5)


def test_a_dense_networks_margin_by_formula_is_the_one_that_probing_finds():
    net = dense(width=2, dilations=[1, 4, 2])
    probed = geometry.measure(net.forward, (2, 99, 99), np.dtype("f4"), "cpu", (0, 1))
    assert probed.axes == geometry.of_dense_network(net).axes == (geometry.Axis(4 + 2 + 4 + 4),) * 2


def test_a_model_that_hides_its_ops_from_the_tape_is_tiled(backend):
    model, x = UNet(levels=1).eval(), images(1, 2, 40, 48)
    expected = model(tg.tensor(x)).numpy()

    def hidden(x):
        with tg.no_grad():
            return model(x)

    assert_close(predict_tiled(hidden, x, tile=8), expected, 1e-5)


@pytest.mark.parametrize(
    "layer",
    [lambda: nn.GroupNorm(1, 2), lambda: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)],
)
def test_a_model_that_no_margin_suits_is_announced(layer):
    model, x = chain(conv(3, 1, 1), layer)(), images(1, 2, 150, 150)
    with pytest.warns(UserWarning, match="no margin makes"):
        predict_tiled(model, x, tile=32)
    assert_close(predict_tiled(model, x), model(tg.tensor(x)).numpy(), 1e-5)  # in one tile


def test_nan_stays_where_it_is(backend):
    model, x = dense(), images(2, 2, 30, 30)
    x[0, 1, :12, :9], x[1, 0, 20, 20] = np.nan, np.inf
    expected = model(tg.tensor(np.nan_to_num(x, nan=0.5, posinf=0.5))).numpy()
    expected[0, :, :12, :9] = expected[1, :, 20, 20] = np.nan
    np.testing.assert_allclose(predict_tiled(model, x, tile=8, fill=0.5), expected, atol=1e-4)
    assert np.isnan(x).sum() == 108


def test_nan_keeps_its_place_where_the_size_changes():
    x = images(1, 2, 20, 20)
    x[0, 0, 7, 9] = np.nan
    cropped = predict_tiled(conv(5)(), x, tile=4)
    enlarged = predict_tiled(nn.ConvTranspose2d(2, 2, 2, 2), x, tile=4)
    assert np.argwhere(np.isnan(cropped[0, 0])).tolist() == [[5, 7]]
    assert np.argwhere(np.isnan(enlarged[0, 0])).tolist() == [[14, 18], [14, 19], [15, 18], [15, 19]]


def test_files_are_read_and_written_a_tile_at_a_time(backend):
    model, x = dense(), (50 * abs(images(3, 2, 30, 40))).astype(">u2")
    out = zarr.create_array("out.zarr", shape=(3, 3, 30, 40), chunks=(2, 3, 13, 13), dtype="float32")
    with h5py.File("in.h5", "w") as file:
        assert predict_tiled(model, file.create_dataset("x", data=x), tile=16, out=out) is out
    assert_close(out[...], model(tg.tensor(x.astype("f4"))).numpy(), 1e-5)


@pytest.mark.parametrize(
    "axes, outputs, result_axes",
    [("nyx", 1, "nyx"), ("nyx", 3, "ncyx"), ("zyx", 3, "czyx"), ("yxc", 1, "yxc"), ("xzcy", 3, "xzcy")],
)
def test_a_stored_stack_is_taken_with_the_axes_that_it_has(axes, outputs, result_axes, backend):
    full = "nczyx" if "z" in axes else "ncyx"
    x = images(*({"n": 4, "c": 2, "z": 5, "y": 21, "x": 30}[each] if each in axes else 1 for each in full))
    model = (nn.Conv3d if "z" in axes else nn.Conv2d)(x.shape[1], outputs, 3, padding=1)
    with h5py.File("a.h5", "w") as file:
        file["x"] = np.einsum(f"{full}->{axes}", x)
        expected = np.einsum(f"{full}->{result_axes}", model(tg.tensor(x)).numpy())
        assert_close(predict_tiled(model, file["x"], axes=axes, tile=16), expected, 1e-5)
        predict_tiled(
            model, file["x"], axes=axes, tile=16, out=file.create_dataset("y", expected.shape, "f4")
        )
        assert_close(file["y"][()], expected, 1e-5)


def test_reading_and_writing_go_on_while_the_model_runs():
    """The model waits in tile 1 until tile 2 is being read, and the writing of tile 0 waits for that."""
    reading, computing, waits = threading.Event(), threading.Event(), []

    class Source:
        shape, dtype = (4, 1, 8, 8), np.dtype("f4")

        def __getitem__(self, box):
            if box[0].start == 2:
                reading.set()
            return np.full((1, 1, 8, 8), 100 + box[0].start)

    class Sink(Source):
        def __setitem__(self, box, values):
            waits.append(computing.wait(20))

    def model(x):
        if (x == 101).all():
            waits.append(reading.wait(20))
            computing.set()
        return x * 2

    predict_tiled(model, Source(), tile=8, out=Sink())
    assert waits == [True] * 5


def test_a_gpu_gets_pinned_copies_both_ways(standin):
    model, x = dense(), images(1, 2, 32, 32)
    predict_tiled(model, x, tile=16)
    with counting() as counts:
        predict_tiled(model, x, tile=16)
    copies = [name for kind, name in counts.log if kind == "copy" and "host" in name]
    assert sorted(copies) == ["device to pinned host"] * 4 + ["pinned host to device"] * 4


@pytest.mark.parametrize("free, is_exact", [(2**23, True), (2**19, False)])
def test_the_tile_is_chosen_from_the_free_memory(free, is_exact, monkeypatch):
    monkeypatch.setattr(memory, "free_on_host", lambda: free)
    net, x, sizes = dense(dilations=[3]), images(1, 2, 150, 120), []
    whole = net(tg.tensor(x)).numpy()
    net.register_forward_pre_hook(lambda _, args: sizes.append(args[0][0, 0].size))
    with warnings.catch_warnings(record=True, action="always") as said:
        result = predict_tiled(net, x, device="cpu")
    assert len(sizes) > 1 and max(sizes) * 4 * 40 < free
    assert (not said) == is_exact == np.allclose(result, whole, atol=1e-4)


@pytest.mark.parametrize(
    "line, files",
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "5000",
                "job/memory.current": "3000",
                "job/memory.stat": "anon 1\ninactive_file 700\nactive_file 300",
                "job/step/memory.max": "max",
                "job/step/memory.current": "10",
                "job/step/memory.stat": "inactive_file 0\nactive_file 0",
            },
        ),
        (
            "4:memory:/docker/hidden",
            {
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.usage_in_bytes": "3000",
                "memory/memory.stat": "total_inactive_file 1000\ntotal_active_file 0",
            },
        ),
    ],
)
def test_a_cgroups_cap_counts(line, files, tmp_path, monkeypatch):
    for name, text in {**files, "own": f"3:cpu:/\n{line}\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.free_on_host() == 3000


X = images(1, 2, 20, 20)


@pytest.mark.parametrize(
    "model, x, options, kind, message",
    [
        (dense, X[0], {}, ValueError, "expected real images (N, C, H, W)"),
        (dense, X[0], {"axes": "TYX"}, ValueError, "a letter for each axis of (2, 20, 20)"),
        (dense, X, {"tile": 0}, ValueError, "tile to be at least 1"),
        (dense, X, {"margin": (1, 2, 3)}, ValueError, "one number or 2"),
        (dense, X, {"out": X}, ValueError, "apart from the images"),
        (dense, X, {"out": np.empty((1, 3, 20, 21))}, ValueError, "shape (1, 3, 20, 20)"),
        (dense, X[:, :1], {}, ValueError, "expected an input of shape (N, 2, H, W)"),
        (nn.Flatten, X, {}, TypeError, "to give a tensor (N, C, *spatial)"),
        (lambda: nn.AdaptiveAvgPool2d(1), X, {}, ValueError, "does not grow"),
    ],
)
def test_bad_arguments_are_named(model, x, options, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        predict_tiled(model(), x, **options)


@pytest.mark.parametrize("scale, before", [(1, tg.log), (1, tg.sqrt), (65535, lambda x: x / 65535)])
def test_a_model_that_suits_only_its_images_values_is_tiled(scale, before):
    layer, x = nn.Conv2d(1, 1, 7, padding=3), scale * RNG(0).uniform(0.1, 1, (1, 1, 40, 48)).astype("f4")
    expected = layer(before(tg.tensor(x))).numpy()
    assert_close(predict_tiled(lambda x: layer(before(x)), x, tile=8), expected, 1e-5)


@pytest.mark.parametrize("decide", [lambda y: y.argmax(1, keepdims=True), lambda y: (y[:, 1:] > 0).float()])
def test_labels_that_noise_never_gets_are_tiled(decide):
    """Class 1 needs 25 dark pixels together, which no probe has."""
    layer, x = nn.Conv2d(1, 2, 5, padding=2, padding_mode="reflect"), np.ones((1, 1, 40, 48), "f4")
    layer.weight[0].assign(0), layer.weight[1].assign(-1), layer.bias.assign([0, 0.5])
    x[..., 5:18, 6:26] = 0
    expected = decide(layer(tg.tensor(x))).numpy()
    assert expected.sum() == 9 * 16
    assert (predict_tiled(lambda x: decide(layer(x)), x, tile=8) == expected).all()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_model_that_gives_nan_for_the_probes_is_announced():
    layer = nn.Conv2d(2, 1, 3, padding=1)
    with pytest.warns(UserWarning, match="no margin makes"):
        predict_tiled(lambda x: layer(tg.log(x)), X, tile=8, margin=0)


@pytest.mark.parametrize("wrap", [lambda net: lambda x: net(x), tg.compile], ids=["function", "compiled"])
def test_layers_inside_a_function_are_evaluated_and_learn_nothing(wrap):
    net, x = UNet(levels=0), images(1, 2, 24, 24)
    result = predict_tiled(wrap(net), x, tile=8)
    assert all(each.training for each in net.modules())
    assert net.first[1].running_mean.tolist() == [0, 0]
    assert_close(result, net.eval()(tg.tensor(x)).numpy(), 1e-5)


def test_another_handle_on_the_images_is_refused_as_out():
    np.save("x.npy", X), zarr.create_array("x.zarr", data=X)
    with h5py.File("x.h5", "w") as file:
        file["x"], file["y"] = X, X
        for opened in lambda: file["x"], lambda: np.load("x.npy", "r+"), lambda: zarr.open("x.zarr"):
            with pytest.raises(ValueError, match="apart from the images"):
                predict_tiled(lambda x: 2 * x, opened(), out=opened())
            assert (opened()[...] == X).all()
        assert (predict_tiled(lambda x: 2 * x, file["x"], out=file["y"])[...] == 2 * X).all()
    halves = np.memmap("both", "f4", "w+", shape=(2, *X.shape))
    halves[0] = X
    assert (predict_tiled(lambda x: 2 * x, halves[0], out=halves[1]) == 2 * X).all()
