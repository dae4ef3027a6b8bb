"""Pooling over segments, against plain loops."""

import tracemalloc

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn
from tapegraph.backend import devices
from tapegraph.kernels.segments import grouping
from tests.support import reference
from tests.support.helpers import INF, NAN, assert_close, assert_equal, leaf, value_and_gradients

RNG = np.random.default_rng(0)
LABELS = {
    "scattered": RNG.integers(-1, 7, (2, 9, 11)),
    "tiny": RNG.integers(0, 150, (3, 100)),
    "middling": RNG.integers(0, 9, (1, 4, 5, 12)),
    "giant": np.zeros((1, 5000), int),
    "giants and dwarfs": RNG.choice([-1, 0, 2, 3, 5], (2, 9000), p=[0.2, 0.003, 0.45, 0.007, 0.34]),
    "cuts at the edges": np.repeat([0, 1, 2, 3], [1024, 2048, 2049, 1023])[None],
    "giant among many": RNG.permutation(np.maximum(np.arange(-2500, 700), 0))[None],
}


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("name", LABELS)
def test_values_and_gradients(name, reduce, backend):
    labels = LABELS[name]
    x = np.random.default_rng(1).integers(-40, 40, (max(len(labels), 2), 3, *labels.shape[1:])).astype(float)
    expected = reference.segment_pool(x, labels, reduce)
    gy = np.random.default_rng(2).standard_normal(expected.shape)
    y, gx = value_and_gradients(lambda x: tg.segment_pool(x, tg.tensor(labels), reduce), x, grad=gy)
    assert_close(y, expected, 1e-14)

    shares, rows = np.zeros(x.shape).reshape(len(x), 3, -1), x.reshape(len(x), 3, -1)
    for n, c, k in np.ndindex(gy.shape):
        (members,) = np.nonzero(labels[n % len(labels)].ravel() == k)
        if len(members) and reduce in ("max", "min"):
            members = members[[getattr(np, f"arg{reduce}")(rows[n, c, members])]]
        shares[n, c, members] = gy[n, c, k] / (max(len(members), 1) if reduce == "mean" else 1)
    assert_close(gx, shares.reshape(x.shape), 1e-14)


@pytest.mark.parametrize("name", LABELS)
def test_moments(name, backend):
    labels = LABELS[name]
    x = np.random.default_rng(1).standard_normal((len(labels), 5, *labels.shape[1:]))
    got = tg.segment_moments(x, labels)
    assert got[0].dtype == np.int64
    for each, expected in zip(got, reference.segment_moments(x, labels), strict=True):
        assert_close(each, expected, 1e-13)


@pytest.mark.parametrize("count, max_bins", [(1, 8192), (300, 8192), (300, 7), (40000, 8192)])
def test_the_sort_is_stable_in_any_number_of_passes(count, max_bins, backend, monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_BINS", max_bins)
    monkeypatch.setattr(grouping, "_passes", grouping._passes.__wrapped__)
    labels = np.random.default_rng(0).integers(-1, count, (2, 2100))
    partition = tg.Segments(tg.tensor(labels), count)._on(backend)
    assert_equal(partition.order, [sorted(range(2100), key=row.__getitem__) for row in labels])
    assert_equal(partition.sizes(), [np.bincount(row[row >= 0], minlength=count) for row in labels])


@pytest.mark.parametrize(
    "x, labels, reduce, value, gradient",
    [
        ([-5, -2, -7], [0, 0, 2], "max", [-2, 0, -7, 0], [0, 1, 1]),
        ([-INF, -INF, 4, 4], [1, 1, 3, 3], "max", [0, -INF, 0, 4], [1, 0, 1, 0]),
        ([INF, INF, 4, 4], [1, 1, 3, 3], "min", [0, INF, 0, 4], [1, 0, 1, 0]),
        ([1, NAN, INF, NAN], [0, 0, 0, 0], "max", [NAN, 0, 0, 0], [0, 1, 0, 0]),
        ([1, NAN, -INF, NAN], [0, 0, 0, 0], "min", [NAN, 0, 0, 0], [0, 1, 0, 0]),
        ([NAN, 2, 4], [-1, 1, 1], "mean", [0, 3, 0, 0], [0, 0.5, 0.5]),
        ([1, 2], [-1, -1], "max", [0, 0, 0, 0], [0, 0]),
    ],
)
def test_hard_cases(x, labels, reduce, value, gradient, backend):
    y, gx = value_and_gradients(lambda x: tg.segment_pool(x, [labels], reduce, 4), [x])
    assert_equal(y, [value])
    assert_equal(gx, [gradient])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_mean_of_many_16_bit_threes(dtype, backend):
    threes, labels = tg.full((1, 1, 70000), 3, dtype), np.zeros((1, 70000), int)
    assert tg.segment_pool(threes[..., :5000], labels[:, :5000]).item() == 3
    assert [each.item() for each in tg.segment_moments(threes, labels)] == [70000, 3, 0]


@pytest.mark.parametrize("dtype, offset", [("float32", 2**24), ("float64", 2**52), ("float16", 2**11)])
def test_the_variance_and_its_gradient_are_exact_far_from_zero(dtype, offset, backend):
    x = leaf(np.array([[0, 2, 0, 2]]) + offset, dtype)
    variance, gx = value_and_gradients(lambda x: tg.segment_moments(x, [[0] * 4])[2], x)
    assert (variance.tolist(), gx.tolist()) == ([[1]], [[-0.5, 0.5, -0.5, 0.5]])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("shape", [(2, 16, 0, 5), (2, 16, 5, 0), (0, 16, 16, 16), (2, 0, 16, 16)])
def test_no_pixels_no_images_or_no_channels(shape, reduce, backend):
    labels = tg.zeros((shape[0], *shape[2:]), "int64")
    y, gx = value_and_gradients(lambda x: tg.segment_pool(x, labels, reduce, 3), tg.zeros(shape))
    assert_equal(y, np.zeros((*shape[:2], 3)))
    assert gx.shape == tg.segment_unpool(y, labels).shape == shape


def test_what_is_left_out_may_be_nan_and_gets_no_gradient(backend):
    labels = [[-1, 0, 0]]
    y, gx = value_and_gradients(lambda x: sum(tg.segment_moments(x, labels, 2)[1:]), [[NAN, 1, 3]])
    assert (y.tolist(), gx.tolist()) == ([[3, 0]], [[0, -0.5, 1.5]])
    y, gx = value_and_gradients(lambda x: sum(tg.mask_split(x, labels, [0])), [[NAN, 1, 3]])
    assert (y.tolist(), gx.tolist()) == ([[[0, 3, 13]]], [[0, 3, 7]])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_labels_of_any_integer_dtype(dtype, backend):
    labels = tg.tensor([[1, 0, 1]], dtype)
    assert tg.segment_pool([[1.0, 2.0, 4.0]], labels, "sum").tolist() == [[2, 5]]


def test_an_ignored_label_does_not_count_towards_the_segments(backend):
    labels, x = tg.tensor([[255, 1, 0]], "uint8"), [[1.0, 2.0, 4.0]]
    assert nn.SegmentPool("sum", ignore_index=255)(x, labels).tolist() == [[4, 2]]
    assert nn.SegmentUnpool(255)([[7.0, 8.0]], labels).tolist() == [[0, 8, 7]]
    assert tg.segment_pool(x, labels).shape == (1, 256)
    assert tg.segment_pool(x, [[0, 1, 2]], ignore_index=0).tolist() == [[0, 2, 4]]
    y, gx = value_and_gradients(lambda x: tg.segment_pool(x, [[-1] * 3]), x)
    assert (y.shape, gx.tolist()) == ((1, 0), [[0, 0, 0]])


@pytest.mark.parametrize(
    "label, dtype", [(-2, "int8"), (3, "int32"), (2**40, "int64"), (2**64 - 1, "uint64")]
)
def test_a_label_out_of_range_is_an_index_error(label, dtype, backend):
    labels = tg.tensor(np.array([[0, label]], dtype))
    for call in (
        lambda: tg.segment_pool(tg.ones((1, 2)), labels, "max", 3),
        lambda: tg.segment_moments(tg.ones((1, 2)), labels, 3)[1],
        lambda: tg.segment_unpool(tg.ones((1, 3)), labels),
    ):
        with pytest.raises(IndexError, match=f"label {label} .* 3 segments"):
            call().numpy()


def test_labels_on_the_host_are_checked_at_once(device):
    with pytest.raises(IndexError, match="segment_pool: label 5"):
        tg.segment_pool(tg.ones((1, 2)), np.array([[0, 5]]), num_segments=2)


@pytest.mark.parametrize("label", [2**31 - 1, 10**12])
def test_a_stray_huge_label_is_refused_before_anything_is_allocated(label, device):
    x, labels = tg.ones((1, 2)), tg.tensor([[0, label]])
    labels.max().item()  # lets a GPU library load
    tracemalloc.start()
    with pytest.raises(IndexError, match=f"label {label} .*ignore_index"):
        tg.segment_pool(x, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_segments_stand_for_labels_and_keep_their_own_copy(device):
    labels, x = np.array([[2, 9, 0, 2]], np.int16), tg.tensor([[1.0, 2.0, 3.0, 5.0]])
    segments = tg.Segments(labels, 4, ignore_index=9)
    labels[:] = 0
    assert (segments.shape, segments.num_segments, segments.ignore_index) == ((1, 4), 4, 9)
    assert tg.segment_pool(x, segments).tolist() == [[3, 0, 3, 0]]
    assert tg.segment_unpool(x, segments).tolist() == [[3, 0, 1, 3]]
    assert tg.segment_moments(x, segments)[0].tolist() == [[1, 0, 2, 0]]
    assert tg.mask_split(x, segments, [2, 9, -1])[0].tolist() == [[[1, 0, 0, 5]], [[0, 2, 0, 0]], [[0] * 4]]


def test_labels_that_are_a_tensor_on_another_device_are_refused(gpu):
    with pytest.raises(ValueError, match="one device"):
        tg.segment_pool(tg.ones((1, 2)), tg.tensor([[0, 1]], device="cpu"))


def test_a_mask_may_be_whole_floats_but_no_others(backend):
    x = tg.tensor([[[2.0, 3.0]]])
    values, squares, ones = tg.mask_split(x, tg.tensor([[1.0, 300.0]]), np.array([300.0, 5]))
    assert [each.reshape(2, 2).tolist() for each in (values, squares, ones)] == [
        [[0, value], [0, 0]] for value in (3, 9, 1)
    ]
    with pytest.raises(ValueError, match=r"mask_split: .*whole.*0\.5"):
        tg.mask_split(x, tg.tensor([[1.0, 0.5]]), [1])


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_the_same_bits_on_every_run(reduce, device):
    x, labels = tg.randn(2, 9, 300, 300).round(1), tg.randint(0, 20, (2, 300, 300))
    grad = tg.randn(2, 9, 20)
    runs = [value_and_gradients(lambda x: tg.segment_pool(x, labels, reduce), x, grad=grad) for _ in range(3)]
    assert len({tuple(devices.to_host(each.data).tobytes() for each in run) for run in runs}) == 1
