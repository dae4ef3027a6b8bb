"""The CUDA kernels agree with their NumPy twins."""

import functools
import itertools

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.backend import binding, cards, copying, devices, launcher, moves, plans
from tapegraph.kernels.convolution import conv, vectors
from tapegraph.kernels.indexing import places
from tapegraph.kernels.indexing import selection as indexing
from tapegraph.kernels.msd import msd, planes
from tapegraph.kernels.msd.msd_plan import Architecture
from tapegraph.kernels.pooling import bands, fractional, pool, resample
from tapegraph.kernels.pooling.window import Tabled, adaptive, sliding
from tapegraph.kernels.reductions import reduce, softmax
from tapegraph.kernels.sampling import lags, sampling
from tapegraph.kernels.segments import grouping, masks, segments, sweeping
from tapegraph.kernels.training import averaging, random, recurrent, updates
from tests.support.helpers import FLOATS, assert_close, in_a_new_thread, leaf, strided

TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-6, "float64": 1e-14}

# Each of these runs some kernels on the default device, always on the same numbers.

WINDOWS = [
    ((7, 9), 3, 2, 1, 1, True),
    ((5, 1), (2, 1), 1, (1, 0), (3, 1), False),
    ((6, 11), (1, 4), (4, 3), (0, 2), (1, 2), True),
    ((18, 19), 17, 1, 0, 1, False),
    ((13,), 3, 2, 1, 2, False),
    ((4, 5, 3), (2, 3, 2), (1, 2, 1), (1, 1, 0), 1, True),
]


def noise(shape, dtype, coarse=False):
    values = np.random.default_rng(len(shape)).standard_normal(shape)
    if coarse:  # with ties, and with the values that comparisons get wrong
        values = np.round(values)
        values.flat[::37], values.flat[3::7] = np.nan, -np.inf
    return strided(tg.tensor(values, dtype, "cpu").numpy()).data


def fractional_windows(dtype, device):
    u = tg.tensor(np.random.default_rng(0).uniform(size=(6, 2))).data
    for axes in [(9, 6, 2), (12, 7, 3)], [(7, 4, 0, 1.6), (10, 3)]:
        yield fractional.pseudorandom(tuple(fractional.Axis(*each) for each in axes), u, dtype, device)


def run_pooling(dtype):
    device = tg.get_default_device()
    tabled = [
        adaptive((5, 8), (3, 11), device),
        adaptive((7, 7), (1, 1), device),
        *fractional_windows(np.dtype(dtype), device),
    ]
    everything = [sliding(*settings) for settings in WINDOWS] + tabled
    for windows in everything if dtype == "float32" else everything[::4]:
        x = noise((2, 3, *windows.layout.input), dtype, coarse=True)
        y, winners = pool.max_pool(x, windows)
        x, gy = noise(x.shape, dtype), noise(y.shape, dtype)
        yield from (y, winners, pool.from_winners(x, winners, windows), pool.to_winners(gy, winners, windows))
        if windows not in tabled[2:]:
            divisor = pool.divisor_of(windows, False, x.dtype, device) if windows in tabled else 3.0
            yield from (pool.average(x, windows, divisor), pool.spread(gy, windows, divisor))


def run_pooling_in_bands(dtype):
    device, u = tg.get_default_device(), tg.tensor(np.random.default_rng(0).uniform(size=(2, 3))).data
    everything = [adaptive((75, 68), (90, 41), device), adaptive((14, 380), (7, 370), device)]
    for axes in (
        [(50, 35, 2), (100, 67, 3)],
        [(131, 90, 3), (250, 167, 2)],
        [(99, 61, 0, 1.6), (51, 30)],
        [(40, 29, 2), (11, 8, 2), (12, 7, 2)],
    ):
        axes = tuple(fractional.Axis(*each) for each in axes)
        everything.append(fractional.pseudorandom(axes, u[:, : len(axes)], np.dtype(dtype), device))
    for windows in everything if dtype == "float32" else everything[2:3]:
        x = noise((1, 2, *windows.layout.input), dtype, coarse=True)
        y, winners = pool.max_pool(x, windows)
        assert (winners.dtype == "uint32") == (launcher.launches(x) and dtype != "float64")
        yield from (y, pool.winner_places(winners, windows), pool.from_winners(x, winners, windows))
        yield pool.to_winners(noise(y.shape, dtype), winners, windows)


def run_pooling_with_channels_last(dtype):
    for channels, settings in (8, ((7, 6), 3, 2, 1, 1)), (3, ((9,), 2, 2, 0, 2)), (16, ((4, 4), 2, 2, 0, 1)):
        windows = sliding(*settings)
        second = (0, len(settings[0]) + 1, *range(1, len(settings[0]) + 1))
        x = noise((2, *windows.layout.input, channels), dtype, coarse=True).copy().transpose(second)
        gy = noise((2, *windows.layout.output, channels), dtype).copy().transpose(second)
        y, winners = pool.max_pool(x, windows)
        gx = pool.to_winners(gy.copy(), winners, windows)
        assert not launcher.launches(x) or (copying.is_channels_last(y) and gx.strides == x.strides)
        yield from (y, winners, gx, pool.winner_places(winners, windows), pool.spread(gy, windows, 3.0))
        yield pool.average(
            noise(x.shape[::-1], dtype).T.transpose(copying.inverse(second)).copy().transpose(second),
            windows,
            3.0,
        )


def run_segments(dtype):
    for pixels, count, channels in (2300, 2, 9), (72, 3, 2), (35, 40, 1):
        labels = np.random.default_rng(0).integers(-1, count, (2, pixels))
        labels[1, 9:] = 1
        partition = tg.Segments(tg.tensor(labels), count)._on(tg.get_default_device())
        x, y = noise((2, channels, pixels), dtype), noise((2, channels, count), dtype)
        largest, winners = segments.extreme(noise(x.shape, dtype, coarse=True), partition, "max")
        yield from (
            largest,
            winners,
            places.put(y, winners, pixels),
            segments.to_winners(y, winners, partition),
            places.take(x, winners),
        )
        yield from (segments.total(x, partition, "mean"), segments.spread(y, partition, "mean"))
        yield from segments.moments(x, partition)
        ids = partition.ids.astype("int32") % 3 - 1
        layers = masks.split(x, ids, 2)
        yield from (*layers, masks.pick(layers[1], ids))


def run_sweeping(dtype):
    rng = np.random.default_rng(0)
    for size, count, channels, block in ((30, 70), 25, 37, 1), ((13, 31), 3, 16, 5), ((2, 9, 64), 18, 32, 4):
        labels = rng.integers(-1, count - 1, (2, *size)).repeat(block, -1)[..., : size[-1]]
        partition = tg.Segments(tg.tensor(labels), count)._on(tg.get_default_device())
        values = np.round(rng.standard_normal((2, channels, partition.pixels)))
        values[:, 0], values[:, 1, ::50], values[:, 2] = -np.inf, np.nan, values[:, 2] * 0
        values[:, 3], values[:, 4, ::9] = -1 - abs(values[:, 3]), np.inf
        x = tg.tensor(np.append(0, values), dtype).data[1:].reshape(values.shape)  # which is not aligned
        assert sweeping.should_sweep(x, partition) == (launcher.launches(x) and dtype != "float64")
        for given, how in (x, "max"), (x.copy(), "min"), (x[::-1], "max"):
            y, winners = segments.extreme(given, partition, how)
            yield from (y, winners, segments.to_winners(noise(y.shape, dtype), winners, partition))


def run_segments_of_rows(dtype):
    for rows, count, features in (1300, 3, 8), (700, 90, 6), (600, 2, 1), (35, 40, 3):
        labels = np.random.default_rng(0).integers(-1, count, rows)
        labels[rows // 8 :] = 1
        partition = tg.Segments(tg.tensor(labels), count)._on(tg.get_default_device())
        x, y = noise((1, rows, features), dtype), noise((1, count, features), dtype)
        least, winners = segments.extreme(noise(x.shape, dtype, coarse=True), partition, "min")
        yield from (least, winners, segments.to_winners(y, winners, partition))
        yield from (segments.total(x, partition, "mean"), segments.spread(y, partition, "mean"))
        yield from segments.moments(x, partition)


def run_copying(dtype):
    x = noise((3, 68, 72), dtype).copy()
    views = [x.transpose(order) for order in itertools.permutations(range(3))]
    views += [
        x[:, 1:, 1:].mT,
        x[::-1, ::-2].mT,
        x[..., 4:],
        x[..., 1:-3],
        x[..., ::-1],
        x[0, :, 0],
        x[:, :17].mT,
    ]
    yield from map(copying.copy, [*views, devices.xp_of(x).broadcast_to(x[:, :1, :1], x.shape)])
    yield from (copying.concatenate([x, x[:, :, 4:], x[::-1]], 2), copying.join([x, None, x[::-1]], 3, None))


def run_reductions(dtype):
    x = noise((67, 5, 79), dtype).copy()
    for axes in (0,), (1,), (2,), (0, 2), (0, 1), (0, 1, 2):
        yield from (reduce.reduce(x, "sum", axes), reduce.reduce(x.T[::-1], "mean", axes, keepdims=True))
    wide = noise((1500, 2, 8), dtype).copy()
    yield from (reduce.reduce(wide, "sum", axes) for axes in [(0,), (2,), (0, 2), (0, 1, 2), ()])
    yield from (reduce.reduce(noise(x.shape, dtype, coarse=True), how, (1,)) for how in ("max", "min"))


def run_convolution(dtype):
    for settings in WINDOWS:
        window = sliding(*settings[:5]).layout
        x, w = noise((3, 4, *window.input), dtype), noise((6, 2, *window.kernel), dtype)
        y = noise((3, 6, *window.output), dtype)
        yield conv.convolve(x, w, None, window, 2)
        yield conv.image_adjoint(y, w, None, window, 2)
        yield conv.filter_adjoint(x, y, window, 2)


def both_passes(f, *arrays):
    """Yield `f` of the arrays and their gradients. The incoming one lies in memory as `noise` does."""
    leaves = [tg.asarray(x) for x in arrays]
    for x in leaves:
        x.requires_grad = True
    with tg.Graph() as g:
        y = f(*leaves)
    yield from (each.data for each in (y, *g.grad(y, leaves, noise(y.shape[::-1], y.dtype).T)))


def run_softmax(dtype):
    for shape in (1, 1), (9, 31), (3, 1024), (3, 2401), (2, 5, 33), (2, 5, 3):
        x = noise(shape, dtype)
        yield from both_passes(lambda x: tg.softmax(x, 1), x.copy())
        x[0, ::2] = x[1:2] = -np.inf
        yield from both_passes(lambda x: tg.log_softmax(x, 0), x.swapaxes(0, 1))
    yield softmax.softmax([noise((3, 41), dtype, coarse=True)], 1, False)[0]


def run_cross_entropy(dtype):
    rng = np.random.default_rng(0)
    for shape in (1, 1), (300, 31), (3, 1024), (2, 5, 33), (2, 5, 3):
        x, weight = noise(shape, dtype).copy(), rng.integers(0, 3, shape[1]).tolist()
        labels = tg.tensor(rng.integers(-1, shape[1], (shape[0], *shape[2:])))
        for options in {}, {"weight": weight, "label_smoothing": 0.25, "reduction": "none"}:
            yield from both_passes(
                functools.partial(tg.cross_entropy, target=labels, ignore_index=-1, **options), x
            )


def run_embedding(dtype):
    for uses, rows, length in (1, 1, 1), (100, 7, 3), (700, 40, 8), (8300, 3, 1):
        ids = tg.tensor(np.random.default_rng(0).integers(rows, size=(uses, 2)) ** 2 // rows)[:, 0]
        # Whole numbers have exact sums, so that the order of the terms does not matter.
        gy = tg.tensor(np.random.default_rng(1).integers(-1, 2, (uses, length)), dtype)
        for options in {}, {"padding_idx": 1 % rows, "scale_grad_by_freq": True}:
            table = leaf(noise((rows, length), dtype).copy())
            with tg.Graph() as g:
                y = tg.embedding(ids, table, **options)
                twice = y + tg.embedding(ids[:1], table)
            yield from (y.data, g.grad(twice, [table], gy)[0].data)


def run_row_norms(dtype):
    for rows, length in (1, 5), (700, 3), (37, 24), (5, 531), (3, 1096):
        x, weight = noise((rows, length), dtype), noise((length,), dtype)
        yield from both_passes(
            lambda x, w, b: tg.layer_norm(x, x.shape[1], w, b), x.copy(), weight, weight[::-1]
        )
        yield from both_passes(lambda x, w: tg.rms_norm(x, x.shape[1], w, 0.1), x, weight.copy())
    yield from both_passes(lambda x: tg.layer_norm(x, (3, 4)), noise((2, 3, 4), dtype))


def run_channel_norms(dtype):
    for shape, is_last in (
        ((3, 4, 7), False),
        ((9, 2, 2, 296), False),
        ((5, 12, 301), True),
        ((2, 70, 3), True),
    ):
        x = noise(shape, dtype).copy()
        x = x.swapaxes(1, 2).copy().swapaxes(1, 2) if is_last else x
        weight, bias, *running = (
            tg.tensor(abs(noise((shape[1],), dtype).astype("float32") + n), dtype) for n in range(4)
        )
        for f in [
            lambda x, w, b, running=running: tg.batch_norm(x, *running, w, b, True, 0.25),
            lambda x, w, b, running=running: tg.batch_norm(x, *running, w, b),
            lambda x, w, b: tg.group_norm(x, 2, w, b),
        ]:
            yield from both_passes(f, x, weight.data, bias.data)
        yield from (*both_passes(tg.instance_norm, x), *(each.data for each in running))


def run_scatter(dtype):
    """The embedding's kernels add into a row-major table, and the general one into any other."""
    for (count, width), step in itertools.product([(1, 1), (300, 1), (70, 13)], [1, 2]):
        x = noise((11 * step, width), dtype).copy()[::step]
        rows = np.random.default_rng(0).integers(-11, 11, count)
        indexing.Selection((rows,), x.shape, devices.device_of(x)).add(x, noise((count, width), dtype))
        yield x


def run_random(dtype):
    tg.manual_seed(2**63 + 12345)
    for count in 1, 7, 8, 9, 2049:
        yield random.uniform((count,), np.dtype(dtype), tg.get_default_device())


def run_planes(dtype, tf32=False):
    for rows, terms, length in (1, 1, 1), (21, 11, 300), (150, 75, 40), (3, 120, 33), (9, 230, 5):
        weights, matrix = noise((rows, terms), dtype).copy(), planes.Matrix(rows, terms, terms, 1)
        a, b, others = (planes.empty(n, length, weights) for n in (terms, rows, rows))
        a[:, :length], b[:, :length] = noise((terms, length), dtype), noise((length, rows), dtype).T
        others[:, :length], dots = noise((rows, length), dtype), weights.copy()
        operands = weights, a, b, others, dots
        planes.plan_products(operands, matrix, rows - rows // 3, True, tf32)(operands)
        operands = weights, b, a, None, None
        planes.plan_products(operands, matrix.transposed(), terms, False, tf32)(operands)
        yield from (dots, a[:, :length], b[:, :length])


def run_dense_stack(dtype):
    for net, images in [
        (Architecture(2, 12, 1, (1, 5, 3, 40), 2, "reflect"), (2, 13, 21)),
        (Architecture(1, 10, 1, (1, 3, 2), 2, "reflect"), (2, 13, 12)),
        (Architecture(1, 5, 1, (1, 2, 16), 3, "symmetric"), (1, 8, 2, 2)),
        (Architecture(1, 3, 2, (2, 1, 4), 3, "zeros"), (1, 3, 4, 5)),
    ]:
        x, gy = (noise((images[0], channels, *images[1:]), dtype) for channels in (net.inputs, 3))
        filters = noise((net.filters_before(net.depth), *[3] * net.ndim), dtype) / 10
        shapes = [(net.depth * net.width,), (3, net.channels), (3,), (net.inputs,), (net.inputs,), (3,), (3,)]
        weights = msd.Weights(filters, *(noise(shape, dtype) for shape in shapes))
        y, stack = msd.forward(x, net, weights)
        yield from (y, *msd.backward(gy, stack, weights, trains=True))


def run_updates(dtype):
    wide = "float64" if dtype == "float64" else "float32"
    for rule, kept, settings in [
        (updates.SGD, [True], (-1, 0.1, 0.5, 0.9, 0.7, 1)),
        (updates.ADAM, [True, True, True], (1, 0, 0.1, 0.9, 0.8, 1e-3, 0.9)),
        (updates.RMSPROP, [True, False, True], (1, 0.1, 0.1, 0.2, 0.5, 0.5)),
    ]:
        shapes = [(19, 15), (), (0, 2), (1024,), (1025,)] + [(3,)] * (62 * (rule == updates.SGD))
        weights, gradients = [noise(s, dtype) for s in shapes], [noise(s[::-1], dtype).T for s in shapes]
        states = [[tg.full(s, 0.5, wide).data for s in shapes] if k else None for k in kept]
        on_device = updates.DeviceCount(tg.zeros((), "float64").data, None)
        for count in on_device, lambda: 2:
            updates.update(rule, weights, gradients, states, lambda settings=settings: settings, count)
        yield from (x for column in (weights, *states) for x in column or ())
        yield from (updates.norm(gradients, order).astype(wide) for order in (2.0, 1.5, float("inf")))
        updates.scale(gradients, tg.full((), 0.25, "float64").data)
        yield from gradients
    for earlier, decay in (0, 0.9), (2, 0.75), (3, None):
        averages = [tg.full(s, 0.5, dtype).data for s in shapes]
        averaging.blend(averages, gradients, tg.tensor(earlier).data, decay)
        yield from averages
    averaging.copy_all(copies := [tg.zeros(s[::-1], dtype).data.T for s in shapes], averages)
    yield from copies


def run_recurrent(dtype):
    edges = [0, 9, 18, 22, 23, 24]
    for kind, width, order in ("lstm", 33, 1), ("gru", 33, -1), ("lstm", 1, -1), ("relu", 256, 1):
        gates, count = recurrent.GATES[kind] * width, 1 + (kind == "lstm")
        layer = recurrent.Layer(kind, noise((gates, width), dtype).copy() / 16, edges[::order], 9)
        h, gh = noise((9, width), dtype).copy(), noise((width, 9), dtype).T.copy()
        given, bias = noise((24, gates), dtype).copy(), noise((gates,), dtype).copy()
        y, state, saved = recurrent.forward(layer, given, bias, [h, h * 2][:count])
        *shares, to_state = recurrent.backward(
            layer, noise(y.shape, dtype).copy(), saved, [gh, gh * 3][:count]
        )
        yield from (y, *saved, *state, *shares, *to_state)


def run_resample(dtype):
    sizes = (5, 13, "linear"), (9, 4, "cubic"), (1, 6, "nearest")
    axes = tuple(resample.Axis(n, m, n / m, method, False) for n, m, method in sizes)
    y = resample.resize(noise((3, 5, 9, 1), dtype), axes, is_adjoint=False)
    yield from (y, resample.resize(noise(y.shape, dtype), axes, is_adjoint=True))


def run_vectors(dtype):
    a, v = noise((2100,), dtype), noise((1030, 1), dtype)[:, 0]
    for window in (0, 5), (1027, 4), (3120, 9):
        yield from (vectors.convolve(a, v, *window), vectors.convolve(v, a, *window))


def run_sampling(dtype):
    x, coordinates = noise((2, 5, 4, 3), dtype), noise((2, 2, 70), dtype) * 4
    for at, *settings in [
        (coordinates, 3, "mirror", (0, 1)),
        (coordinates, 1, "bounded", (0, 0)),
        (noise((2, 7, 10, 2), dtype), 1, "zeros", (0, 0), "edges"),
        (noise((2, 7, 10, 2), dtype), 3, "mirror", (1, 0), "centres"),
    ]:
        y = sampling.sample(x, at, spline := sampling.Spline(*settings))
        yield from (y, sampling.spread(y, at, spline, x.shape), sampling.slopes(x, y, at, spline))
    yield lags.partial_sums(noise((9, 40), dtype), noise((9, 40), dtype), (3, 4)).sum(-1)


# Their ops widen 16-bit floats.
WIDE_RUNS = [run_vectors, run_planes, run_dense_stack, run_recurrent, run_sampling]
RUNS = [
    *WIDE_RUNS,
    run_pooling,
    run_pooling_in_bands,
    run_segments,
    run_segments_of_rows,
    run_sweeping,
    run_copying,
    run_reductions,
    run_convolution,
    run_resample,
    run_softmax,
    run_cross_entropy,
    run_embedding,
    run_row_norms,
    run_channel_norms,
    run_scatter,
    run_updates,
    run_random,
    run_pooling_with_channels_last,
]


def compare_with_twins(run, dtype, gpu):
    tg.set_default_device("cpu")
    twins = list(run(dtype))
    tg.set_default_device(gpu)
    for got, twin in zip(run(dtype), twins, strict=True):
        assert got.dtype == twin.dtype
        assert_close(
            got, twin, 0 if run in (run_random, run_copying) or twin.dtype.kind in "iu" else TOLERANCE[dtype]
        )


@pytest.fixture(autouse=True)
def reduce_small_arrays_too(monkeypatch):
    monkeypatch.setattr(reduce, "_MIN_KERNEL_SIZE", 2)


@pytest.fixture(autouse=True)
def spread_small_rows_in_chunks_too(monkeypatch):
    monkeypatch.setattr(segments, "_CHUNK", 100)


def use_ordinary_arithmetic(monkeypatch):
    monkeypatch.setattr(cards.Card, "has_fast_tf32", False)
    monkeypatch.setattr(plans, "_local", plans._Local())


@pytest.mark.parametrize(
    "run, dtype",
    [
        pytest.param(run, dtype, marks=[] if dtype == "float32" else [pytest.mark.slow])
        for run in RUNS
        for dtype in FLOATS[2 * (run in WIDE_RUNS) :]
    ],
)
def test_kernels_agree_with_their_twins(run, dtype, gpu):
    compare_with_twins(run, dtype, gpu)


@pytest.mark.slow
def test_products_on_tensor_cores_round_only_their_factors(gpu):
    tg.set_default_device("cpu")
    twins = list(run_planes("float32"))
    tg.set_default_device(gpu)
    for got, twin in zip(run_planes("float32", tf32=True), twins, strict=True):
        assert_close(got, twin, 2e-3)


@pytest.mark.parametrize("is_split", [True, False])
def test_float32_products_keep_float32s_accuracy(is_split, gpu, monkeypatch):
    """Positive numbers, whose sums show a bias. Plain TF32 is off by 1e-4."""
    monkeypatch.setattr(cards.Card, "has_fast_tf32", is_split)
    rng = np.random.default_rng(0)
    w, x, others = (rng.uniform(size=shape).astype("float32") for shape in [(16, 72), (72, 256), (16, 256)])
    operands = [tg.tensor(each).data for each in (w, x, others * 0, others, w * 0)]
    planes.plan_products(operands, planes.Matrix(16, 72, 72, 1), 16, False, False)(operands)
    for got, exact in (operands[2], w.astype("float64") @ x), (operands[4], others.astype("float64") @ x.T):
        errors = devices.to_host(got) / exact - 1
        assert abs(errors).max() < 6e-7
        assert abs(errors.mean()) < 1.5e-7


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.slow
def test_kernels_agree_with_64_bit_indices_and_too_few_blocks(run, gpu, monkeypatch):
    monkeypatch.setattr(binding, "_INT_INDEX_LIMIT", 0)
    # A band is too large, and the blocks on tensor cores are too few, for a grid ever to be short of them.
    if run in (run_pooling_in_bands, run_planes, run_dense_stack):
        in_a_new_thread(lambda: compare_with_twins(run, "float32", gpu))
        use_ordinary_arithmetic(monkeypatch)
    if run is not run_pooling_in_bands:
        monkeypatch.setattr(binding, "_MAX_BLOCKS", 1)
        in_a_new_thread(lambda: compare_with_twins(run, "float32", gpu))


def test_no_band_reads_more_than_its_room():
    rng, seen = np.random.default_rng(0), 0
    tg.set_default_device("cpu")
    for turn in range(600):
        length, width = int(rng.integers(30, 900)), int(rng.integers(24, 700))
        count, alpha = int(length / rng.uniform(1.15, 3)), rng.uniform(1.05, 3)
        outer = [(length, count), (length, count, 2 + turn % 2), (length, int(length / alpha), 0, alpha)][
            turn % 3
        ]
        axes = fractional.Axis(*outer), fractional.Axis(width, width * 2 // 3)
        windows = fractional.pseudorandom(axes, rng.uniform(size=(4, 2)), np.dtype("float32"), "cpu")
        if turn % 4 == 0:
            windows = fractional.shuffled(axes, 4, np.dtype("float32"), "cpu")
        elif turn % 7 == 0:
            windows = adaptive((length, width), (2 * count + 1, width * 2 // 3), "cpu")
        outer = windows.layout.axes[0]
        if (cut := bands._cut(windows.layout)) and isinstance(outer, Tabled):
            starts, rows = windows.layout.columns(windows.table, 0)[0], cut.turns * cut.depth
            edges = np.pad(starts[:, ::rows], [(0, 0), (0, 1)], constant_values=length)
            ends = np.minimum(starts[:, rows - 1 :: rows] + outer.steps, length)
            assert edges.shape[1] == cut.bands + 1
            assert (
                max(np.diff(edges).max(), (ends - edges[:, : ends.shape[1]]).max(initial=0)) * width
                <= cut.room
            )
            seen += 1
    assert seen > 300


@pytest.mark.parametrize(
    "run, module, kernel, right, wrong",
    [
        (run_pooling, pool, "_POOL", "unsigned(i) < unsigned(length)", "unsigned(i) <= unsigned(length)"),
        (run_pooling, pool, "_POOL", "!(x <= other)", "!(x < other)"),
        (run_pooling, pool, "_UNPOOL", "entry(o)[-back]", "entry(o)[1 - back]"),
        (run_pooling_in_bands, bands, "_UNPOOL", "band.row > Depth - REACH", "band.row > Depth - REACH + 1"),
        (run_pooling_in_bands, bands, "_POOL", "+ G::Outer::STEPS)", "+ G::Outer::STEPS - 1)"),
        (run_sweeping, sweeping, "_SWEEP", "int i = 0; i < SLOTS", "int i = 1; i < SLOTS"),
        (run_pooling, fractional, "_TABULATE", "o - 1 + u", "o + u"),
        (run_segments, segments, "_POOL", "; at < end;", "; at < end - 1;"),
        (run_segments, segments, "_JOIN", "piece <= (job.stop", "piece < (job.stop"),
        (run_segments, grouping, "_FIND_STARTS", "< segment", "<= segment"),
        (
            run_segments_of_rows,
            segments,
            "_POOL",
            "first_channel + c : plane",
            "first_channel + c + 1 : plane",
        ),
        (run_sampling, sampling, "_SAMPLE", "0 <= place && place < length", "0 < place && place < length"),
        (run_copying, copying, "_TRANSPOSE", "row + r < rows", "row + r <= rows"),
        (run_copying, moves, "_MOVE", "place >= boxes", "place > boxes"),
        (run_convolution, conv, "_UNFOLD", "(k < steps[axis])", "(k < steps[axis] - 1)"),
        (run_convolution, conv, "_FOLD", "window.reads(0)", "window.reads(1)"),
        (run_softmax, softmax, "_SOFTMAX", "int warp = 1;", "int warp = 2;"),
        (run_cross_entropy, softmax, "_SURPRISE_BACK", "column + k == label", "column + k <= label"),
        (run_scatter, indexing, "_TOTAL_REPEATS", "k < end", "k < end - 1"),
        (run_planes, planes, "_COMBINE", "k + t / WARP < terms_left", "k + t / WARP <= terms_left"),
        (run_planes, planes, "_DOT", "- part + parts - 1", "- part + parts"),
        (run_planes, planes, "_COMBINE_TF32", "term < terms)", "term <= terms)"),
        (run_planes, planes, "_DOT_TF32", "columns - 1);", "columns - 2);"),
        (run_dense_stack, msd, "_SHRINK", "place >= Index(margin)", "place >= Index(margin) - 1"),
        (run_dense_stack, msd, "_GROW", "2 * (lengths[axis] - 1)", "2 * lengths[axis] - 1"),
        (run_dense_stack, msd, "_SHRINK", "<= abs(shifts[axis])", "< abs(shifts[axis])"),
        (run_recurrent, recurrent, "_STEP", "[at] = own[2]", "[at] = own[1]"),
        (run_resample, resample, "_RESAMPLE", "k < starts[row + 1]", "k < starts[row + 1] - 1"),
        (run_random, random, "_UNIFORM", "if (k < left) to", "if (k <= left) to"),
    ],
)
def test_a_planted_off_by_one_is_caught(run, module, kernel, right, wrong, standin, monkeypatch):
    if module is planes and not kernel.endswith("TF32"):
        use_ordinary_arithmetic(monkeypatch)
    kernel = getattr(module, kernel)
    kernel = kernel.function if isinstance(kernel, launcher.Kernel) else kernel
    assert kernel.source.count(right) == 1
    monkeypatch.setattr(kernel, "source", kernel.source.replace(right, wrong))
    monkeypatch.setattr(kernel, "_compiled", {})
    monkeypatch.setattr(plans, "_local", plans._Local())
    with pytest.raises(AssertionError, match=r"Not equal to tolerance|out of bounds"):
        compare_with_twins(run, "float32", standin)


def test_pixels_are_grouped_alike_on_cards_before_volta(standin, monkeypatch):
    for kernel in grouping._COUNT.function, grouping._PLACE.function:
        older = f"#define __CUDA_ARCH__ 610\n#define __match_any_sync is_missing\n{kernel.source}"
        monkeypatch.setattr(kernel, "source", older)
        monkeypatch.setattr(kernel, "_compiled", {})
    monkeypatch.setattr(plans, "_local", plans._Local())
    ids = np.random.default_rng(0).integers(-1, 9, (2, 301), np.int16)
    ids[1, 40:] = 3
    order = grouping.Partition(tg.tensor(ids).data, 9).order
    assert_close(order, ids.argsort(axis=1, kind="stable"), 0)


def test_convolution_in_parts_equals_convolution_at_once(device, monkeypatch):
    whole = list(run_convolution("float64"))
    monkeypatch.setattr(conv, "_CPU_COLUMNS", 1500)
    monkeypatch.setattr(conv, "_GPU_COLUMNS", 1500)
    for got, expected in zip(run_convolution("float64"), whole, strict=True):
        assert_close(got, expected, 1e-14)
