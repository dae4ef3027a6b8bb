import copy
import operator
import pickle

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.backend import devices
from tests.support.helpers import FLOATS, assert_close, assert_equal, leaf, value_and_gradients

pytestmark = pytest.mark.usefixtures("device")


def shares(a, b):
    return devices.xp_of(a.data).may_share_memory(a.data, b.data)


@pytest.mark.parametrize(
    "data, dtype",
    [
        (1.5, "float32"),
        ([1, 2.5], "float32"),
        ([], "float32"),
        ([[1], [2]], "int64"),
        (range(3), "int64"),
        (True, "bool"),
        (np.float64(1), "float64"),
        ([np.zeros(2), np.ones(2)], "float64"),
        ([np.float32(1), 2.0], "float32"),
        (np.arange(3, dtype=">i2"), "int16"),
        (np.arange(6.0).reshape(2, 3).T[::-1], "float64"),
        (np.broadcast_to(np.float16(2), (2, 2)), "float16"),
    ],
)
def test_tensor_copies_and_keeps_an_arrays_dtype(data, dtype, device):
    x = tg.tensor(data)
    assert (x.dtype, x.device, x.is_contiguous()) == (np.dtype(dtype), device, True)
    assert_equal(x, data)
    before = np.array(data)
    x.assign(0)
    assert_equal(data, before)


def test_tensor_reads_a_read_only_memory_map(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(4.0))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_equal(tg.tensor(mapped).assign(tg.ones(4) * mapped * 2), [0, 2, 4, 6])
    with pytest.raises(ValueError, match="read-only"):
        tg.asarray(mapped).assign(1)


def test_python_floats_keep_their_digits_in_float64():
    x = tg.tensor([0.1], "float64")
    for y in x, tg.full(1, 0.1, "float64"), x * 0 + [0.1], tg.concatenate([x[:0], [0.1]]), x.at[0].set(0.1):
        assert y.item() == 0.1


def test_asarray_and_dlpack_share_memory_and_numpy_copies():
    x = tg.zeros(2)
    tg.asarray(x.data)[0] = 1
    tg.from_dlpack(x.data)[1] = 2
    x.numpy()[:] = 9
    assert x.tolist() == [1, 2] and tg.asarray(np.zeros(1)).device == "cpu"
    devices.xp_of(x.data).from_dlpack(x)[0] = 3
    assert x.tolist() == [3, 2]


def test_a_reversed_view_exports_with_positive_strides():
    exported = devices.xp_of(tg.zeros(1).data).from_dlpack(tg.arange(3.0)[::-1])
    assert exported.strides == (4,) and exported.tolist() == [2, 1, 0]


def test_views_share_memory_and_copies_do_not():
    x = tg.arange(24.0).reshape(2, 3, 4)
    views = [
        x.permute(2, 0, 1),
        x.view(-1, 4),
        x[1, ::2],
        x.as_contiguous(),
        x.T.reshape(2, 2, 3, 2),
        x.detach(),
    ]
    assert all(shares(x, view) for view in views)
    assert not any(
        shares(x, other) for other in [x.T.view(-1), x.T.as_contiguous(), x[[0]], x[0, 0, 0], x.copy()]
    )
    assert not x.T.is_contiguous() and x.T.as_contiguous().is_contiguous()
    assert tg.tensor(1.0).as_contiguous().shape == ()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "other", [2, 2.0, True, [2.0], np.float64(2), np.int64(2), np.array([2]), np.array([True])]
)
def test_these_never_raise_a_floats_precision(dtype, other):
    x = tg.ones(1, dtype)
    results = [
        x * other,
        other / x,
        x**other,
        tg.maximum(other, x),
        tg.where([True], other, x),
        tg.hypot(x, other),
    ]
    assert {y.dtype.name for y in results} == {dtype}


@pytest.mark.parametrize(
    "f, dtype",
    [
        (lambda: tg.ones(1) + np.ones(1), "float64"),
        (lambda: tg.ones(1, "float16") + tg.ones((), "float32"), "float32"),
        (lambda: tg.ones(1, "float16") + tg.ones(1, "bfloat16"), "float32"),
        (lambda: tg.ones(1, "int8") + 1, "int8"),
        (lambda: tg.ones(1, "int8") + np.int32(1), "int32"),
        (lambda: tg.ones(1, "int8") + tg.ones(1, "uint8"), "int16"),
        (lambda: tg.ones(1, "int32") * 0.5, "float64"),
        (lambda: tg.ones(1, "int64") / tg.ones(1, "int64"), "float32"),
        (lambda: tg.ones(1, "uint8") / 255.0, "float32"),
        (lambda: tg.ones(1, "int32") // 2, "int32"),
        (lambda: tg.ones(1, "bool").sum(), "int64"),
        (lambda: tg.ones(1, "int32").mean(), "float64"),
        (lambda: tg.ones((1, 1), "int64") @ tg.ones(1, "float16"), "float16"),
        (lambda: tg.concatenate([tg.ones(1, "int64"), tg.ones(1)]), "float32"),
        (lambda: tg.where(tg.ones(1) > 0, 1, 0.5), "float32"),
        (lambda: tg.exp(1.0), "float32"),
        (lambda: tg.exp(tg.ones(1, "int64")), "float64"),
    ],
)
def test_promotion(f, dtype):
    assert f().dtype.name == dtype


@pytest.mark.parametrize("dtype", [*FLOATS, "int32", "uint8"])
def test_comparisons_logic_and_positions_match_numpy(dtype):
    a, b = np.array([[0, 3, 3], [2, 0, 1]]), np.array([0, 3, 2])
    x, y = tg.tensor(a, dtype), tg.tensor(b, dtype)
    for f in operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge:
        assert f(x, y).dtype == bool
        assert_equal(f(x, y), f(a, b))
        assert_equal(f(b, x), f(b, a))
        assert_equal(f(x, 2.5), f(a, 2.5))
    for f in operator.and_, operator.or_, operator.xor:
        assert_equal(f(x > 0, ~(y > 2)), f(a > 0, ~(b > 2)))
    for name in "logical_and", "logical_or", "logical_xor":
        assert_equal(getattr(tg, name)(x, tg.logical_not(y)), getattr(np, name)(a, np.logical_not(b)))
    for name in "argmax", "argmin", "any", "all", "max", "sum":
        assert_equal(getattr(x, name)(), getattr(a, name)())
        assert_equal(getattr(x, name)(-1, keepdims=True), getattr(a, name)(-1, keepdims=True))


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_are_found(dtype):
    x = tg.tensor([0.1, np.inf, np.nan], dtype)
    assert [f(x).tolist().index(True) for f in (tg.isfinite, tg.isinf, tg.isnan)] == [0, 1, 2]
    assert (x == 0.1).tolist() == [True, False, False]


def test_a_host_array_follows_the_tensor_from_either_side(device):
    x, a = tg.ones(2), np.array([2, 3], np.float32)
    for y in a * x, x * a, np.diag(a) @ x, tg.where(a > 0, a, x), tg.stack([a, x])[0], tg.clip(a, x):
        assert isinstance(y, tg.Tensor) and y.device == device and y.tolist() == [2, 3]


def test_other_mixes_of_devices_raise(gpu):
    here, there = tg.ones(2, device="cpu"), tg.ones(2)
    for f in operator.add, operator.matmul, tg.mse_loss, tg.Tensor.assign, lambda a, b: tg.stack([a, b]):
        for other in there, there.data:
            with pytest.raises(ValueError, match=r"one device, got cpu and cuda:0"):
                f(here, other)
    assert (there.data * there).device == gpu


def test_in_place_operators_write_when_nothing_is_tracked():
    p = leaf([1, 2])
    alias, grad = p.detach(), value_and_gradients(lambda x: x * x, p)[1]
    p -= 0.25 * grad
    p.data *= 4
    with tg.Graph(), tg.no_grad():
        p[1] += 1
    assert alias.tolist() == [2, 5] and p.requires_grad


def test_an_overlapping_write_reads_before_it_writes():
    x = tg.arange(100_000.0)
    x[1:] = x[:-1]
    x += x[::-1]
    assert_equal(x[1:-1], np.full(99_998, 99_997))


def test_in_place_operators_make_a_new_tensor_when_tracked():
    x, start = leaf([1, 2]), tg.zeros(2)
    with tg.Graph() as g:
        total = start
        total += x
        total *= total
        with pytest.raises(RuntimeError, match=r"leaf.*no_grad"):
            x += 1
    g.backward(total, [1, 1])
    with pytest.warns(UserWarning, match=r"x = x \+ v .* x\[\.\.\.\] \+= v"):
        assert (start.tolist(), x.grad.tolist()) == ([0, 0], [2, 4])


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        float,
        tg.tensor,
        np.from_dlpack,
        tg.from_dlpack,
        np.spacing,
        complex,
        np.i0,
        copy.deepcopy,
        lambda y: tg.tensor([y, y]),
        lambda y: y * [y],
        lambda y: tg.full(2, y),
        lambda y: tg.linspace(0, y),
    ],
)
def test_a_gradient_is_never_dropped_silently(convert):
    with tg.Graph():
        y = leaf(1.0) * 2
        with pytest.raises((RuntimeError, TypeError), match="drop the gradient"):
            convert(y)
        assert (y.item(), y.numpy(), f"{y:.1f}", float(y.detach())) == (2, 2, "2.0", 2)
    assert float(y) == np.asarray(y) == 2


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_leaf_of_its_own(duplicate):
    x = leaf(2.0)
    _, gx, gy = value_and_gradients(lambda a, b: a + 10 * b, x, duplicate(x))
    assert (gx.item(), gy.item()) == (1, 10)


def test_grad_and_requires_grad_can_be_set_on_a_leaf():
    x, given = tg.ones(2), tg.ones(2)
    x.requires_grad, x.grad = True, given
    assert not shares(x.grad, given)
    assert value_and_gradients(tg.sum, x)[1].tolist() == [2, 2]
    with tg.Graph():
        y = x * 2
    for target, name, value, error in [
        (x, "grad", tg.ones(3), ValueError),
        (x, "grad", tg.ones(2, "float64"), TypeError),
        (y, "grad", given, RuntimeError),
        (y, "requires_grad", False, RuntimeError),
        (tg.arange(2), "requires_grad", True, TypeError),
    ]:
        with pytest.raises(error):
            setattr(target, name, value)


def test_python_protocols():
    x = tg.tensor([[1, 2], [3, 4]], name="x")
    assert (len(x), x.ndim, x.size, x.nbytes, [row.tolist() for row in x]) == (2, 2, 4, 32, [[1, 2], [3, 4]])
    assert "abc"[x[0, 1]] == "c" and 3 in x and 5 not in x and {x: 1}[x] == 1
    assert operator.ne(x, None) is True
    assert repr(x.to("cpu")[0]) == "Tensor([1, 2], dtype=int64)"


def test_constructors(device):
    x = tg.zeros((2, 1), "int16")
    for y, expected, dtype in [
        (tg.ones((1, 2)), [[1, 1]], "float32"),
        (tg.full(2, 7), [7, 7], "int64"),
        (tg.full_like(x, 3), [[3], [3]], "int16"),
        (tg.ones_like(x, "bfloat16"), [[1], [1]], "bfloat16"),
        (tg.empty_like(x).assign([5]), [[5], [5]], "int16"),
        (tg.arange(3), [0, 1, 2], "int64"),
        (tg.arange(1, 2, 0.5), [1, 1.5], "float32"),
        (tg.linspace(0, 1, 3), [0, 0.5, 1], "float32"),
        (tg.eye(2, 3, 1), [[0, 1, 0], [0, 0, 1]], "float32"),
    ]:
        assert (y.tolist(), y.dtype.name, y.device) == (expected, dtype, device)
    assert tg.zeros(1, requires_grad=True).requires_grad and tg.randn(1, requires_grad=True).requires_grad
    assert_close(tg.round([1.26, 0.5], 1), [1.3, 0.5])


def test_the_default_device(monkeypatch):
    tg.set_default_device(None)
    monkeypatch.delenv("TAPEGRAPH_DEVICE", raising=False)
    assert tg.ones(1).device == ("cuda:0" if devices.gpu_count() else "cpu")
    monkeypatch.setenv("TAPEGRAPH_DEVICE", "cpu")
    assert tg.ones(1).device == "cpu"
    monkeypatch.setenv("TAPEGRAPH_DEVICE", "tpu")
    with pytest.raises(ValueError, match=r"TAPEGRAPH_DEVICE.*'tpu'"):
        tg.ones(1)
    tg.set_default_device("cpu")
    assert tg.ones(1).device == "cpu"
    with pytest.raises(RuntimeError, match="last GPU" if devices.gpu_count() else r"pip install.*cuda13"):
        tg.ones(1, device="cuda:99")


def test_setting_data_swaps_the_array_and_loses_neither(device):
    a, b = tg.tensor([1.0]), tg.tensor([2.0])
    a.data, b.data = b.data, a.data
    assert (a.item(), b.item()) == (2, 1)
    with pytest.raises(ValueError, match="float64"):
        a.data = a.data.astype("float64")


def test_astype_and_flatten_copy_as_numpys_do(device):
    x = tg.ones((2, 2))
    x.astype("float32").assign(5), x.flatten().assign(6)
    assert x.sum().item() == 4
    x.astype("float32", copy=False).assign(5)
    assert x.sum().item() == 20


def test_a_number_among_float64_operands_is_not_rounded_to_float32(device):
    limits = tg.tensor([0, 1], "float64")
    assert tg.clip(0.1, *limits).item() == tg.where(limits[1] > 0, 0.1, np.float64(2)).item() == 0.1


def test_long_sums_down_a_column_keep_their_precision(device):
    x = np.random.default_rng(0).normal(1000, 1, (10**6, 2)).astype(np.float32)
    assert_close(tg.tensor(x).mean(0), x.mean(0, np.float64), 1e-6)
    assert_close(tg.tensor(x).std(0), x.std(0, np.float64), 1e-5)
