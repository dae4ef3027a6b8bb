from collections import namedtuple

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn
from tapegraph.backend import devices
from tests.support.helpers import assert_close, assert_equal, host, leaf

pytestmark = pytest.mark.usefixtures("device")

OUT_OF_REACH = "outside its vmap, or by an op that does not take it|Unsupported type"  # the second is CuPy's


def normal(*shape):
    return tg.tensor(np.random.default_rng(shape).normal(size=shape))


def assert_as_a_loop(f, *batches, tolerance=1e-12):
    expected = [f(*[x.copy() for x in member]) for member in zip(*batches, strict=True)]
    assert_close(tg.vmap(f)(*batches), tg.stack(expected), tolerance)


def test_axes_trees_and_keywords():
    Pair = namedtuple("Pair", "a b")

    def f(pair, settings, shift):
        return {"y": pair.a * settings["scale"] + pair.b + shift, "same": pair.b, "one": 1.0}

    a, b, shift = normal(2, 3), normal(2), normal(3)
    axes = [Pair(-1, None), {"scale": None}], {"y": 1, "same": None, "one": 0}
    got = tg.vmap(f, *axes)(Pair(a, b), {"scale": 2}, shift=shift)
    assert_close(got["y"], 2 * host(a) + host(b)[:, None] + host(shift))
    assert got["same"].tolist() == b.tolist() and got["one"].tolist() == [1, 1, 1]


def test_raw_arrays_give_raw_arrays_and_stay_unchanged():
    def f(x, shared):
        x *= 2
        shared[0] = x[1]
        return shared

    x, shared = normal(3, 2).data, tg.zeros(2, "float64").data
    got = tg.vmap(f, (0, None))(x, shared)
    assert devices.is_array(got) and not shared.any()
    assert_equal(x, normal(3, 2))
    assert_equal(got, 2 * host(x)[:, ::-1] * [1, 0])


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: tg.vmap(tg.add)(tg.ones(2), tg.ones(3)), r"one length.*\[2, 3\]"),
        (lambda: tg.vmap(tg.add)(tg.ones(2), 1.0), "None in in_axes"),
        (lambda: tg.vmap(tg.add, (0,))(tg.ones(2), tg.ones(2)), "in_axes with the same"),
        (lambda: tg.vmap(tg.sin, None)(tg.ones(2)), "mapped axes"),
        (lambda: tg.vmap(tg.sin)(tg.ones(0)), "at least 1"),
        (lambda: tg.vmap(tg.sin, out_axes=None)(tg.ones(2)), "out_axes is None"),
        (lambda: tg.vmap(lambda x: x.sum(1))(tg.ones((2, 3))), "axis"),
        (lambda: tg.vmap(lambda x, y: x + y, (0, None))(tg.ones((2, 3)), tg.ones(2)), "broadcast"),
    ],
)
def test_misuse(call, words):
    with pytest.raises((ValueError, IndexError), match=words):
        call()


@pytest.mark.parametrize(
    "read",
    [
        *(float, bool, repr, np.asarray, tg.tensor, tg.Tensor.item, tg.Tensor.tolist, tg.Tensor.numpy),
        lambda x: x.data + 1,
        lambda x: np.exp(x.data),
        lambda x: x[x > 0],
        lambda x: np.array_equal(x, x) and x,
        lambda x: tg.zeros(1).assign(x),
        lambda x: [1, 2][x[0].astype(int)],
    ],
)
def test_the_host_cannot_read_a_batched_tensor(read):
    with pytest.raises(RuntimeError, match="vmap"):
        tg.vmap(read)(tg.ones((2, 1)))


def test_the_host_can_read_a_shared_tensor():
    got = tg.vmap(lambda x, w: x if w.sum() > 0 else -x, (0, None))(tg.ones(2), -tg.ones(3))
    assert got.tolist() == [-1, -1]


def test_a_batched_tensor_cannot_leave():
    kept, outside = [], tg.zeros(())
    tg.vmap(kept.append)(tg.ones(2))
    for use in lambda: kept[0] + 1, lambda: tg.vmap(lambda x: x + kept[0])(tg.ones(2)):
        with pytest.raises((RuntimeError, TypeError), match=OUT_OF_REACH):
            use()
    with pytest.raises(RuntimeError, match="from outside the function"):
        tg.vmap(outside.copy_)(tg.ones(2))
    assert outside.item() == 0


@pytest.mark.standin
def test_a_shared_buffer_and_its_views_take_batched_values():
    def f(x):
        buffer = tg.ones((2, 3), "float64")
        row, columns, before = buffer[1], buffer.T, buffer * 2
        columns[1:, 1] += x
        row[0] = row.sum()
        buffer[buffer < 0.5] = 7
        return buffer * before + row + columns.T

    assert_as_a_loop(f, normal(4, 2))
    assert_as_a_loop(tg.grad(lambda x: (f(x) ** 2).sum()), normal(4, 2))
    assert_as_a_loop(f, normal(1, 2))


@pytest.mark.parametrize(
    "make", [lambda x: x[[2, 0]], lambda x: x[:, [1, 0]].T, lambda x: x.astype("float32")]
)
def test_a_result_has_the_views_that_it_has_in_a_loop(make):
    def f(x):
        y = make(x)
        y.ravel()[0] = 5
        return (y * y).sum()

    x = normal(4, 3, 2)
    assert_as_a_loop(f, x, tolerance=1e-6)
    assert_as_a_loop(lambda _: tg.grad(f)(x[0]), x, tolerance=1e-6)


def test_a_write_under_no_grad_keeps_a_shared_buffers_gradient():
    def f(w, x):
        buffer = w * 3
        tail = buffer[1:]
        with tg.no_grad():
            buffer[0] = x
        return buffer[1] + tail.sum()

    assert tg.grad(lambda w: tg.vmap(f, (None, 0))(w, tg.ones(4)).sum())(tg.ones(2)).tolist() == [0, 24]


def test_a_detached_alias_of_a_promoted_buffer_raises():
    def f(x):
        buffer = tg.zeros(2)
        alias = buffer.detach()
        buffer[0] = x
        return alias

    with pytest.raises(RuntimeError, match="no view of it"):
        tg.vmap(f)(tg.ones(3))


INDICES = [
    lambda i, j: i,
    lambda i, j: j,
    lambda i, j: (slice(None), i),
    lambda i, j: (..., j),
    lambda i, j: (i, slice(1, None), j),
    lambda i, j: (None, slice(None), j, i),
    lambda i, j: (j[:, None], [0, 1, 0]),
    lambda i, j: (1, slice(None), j),
    lambda i, j: (np.array([True, False, True]), i),
]


@pytest.mark.parametrize("index", INDICES)
def test_indices_that_differ_between_members(index):
    x, i, j = normal(4, 3, 4, 5), tg.tensor([0, 2, -1, 1]), tg.tensor([[0, 1], [2, 2], [1, -1], [0, 0]])

    def changed(x, i, j):
        y, values = x * 1, tg.cos(x[index(i, j)])
        y[index(i, j)] = values
        return y.at[index(i, j)].add(values) + y.at[index(i, j)].set(0.5)

    for f in lambda x, i, j: x[index(i, j)], changed, tg.grad(lambda *xs: (changed(*xs) ** 2).sum()):
        assert_as_a_loop(f, x, i, j)
        assert_as_a_loop(lambda i, j, f=f: f(x[0], i, j), i, j)
        assert_as_a_loop(lambda x, f=f: tg.vmap(lambda i, j: f(x, i, j))(i, j), x)
        assert_as_a_loop(lambda i, j, f=f: tg.vmap(lambda x: f(x, i, j))(x), i, j)


@pytest.mark.parametrize("dtype", ["int64", "int32"])
@pytest.mark.parametrize(
    "f",
    [
        tg.cross_entropy,
        tg.nll_loss,
        lambda x, y: tg.cross_entropy(x[0], y[0]),
        lambda x, y: tg.cross_entropy(x, y, ignore_index=1, label_smoothing=0.1),
        lambda x, y: tg.cross_entropy(x, y, reduction="sum"),
        lambda x, y: tg.cross_entropy(x, y, x[0] ** 2),
        lambda x, y: tg.cross_entropy(x.T[None], y[None], reduction="none"),
        lambda x, y: tg.embedding(y, x),
        lambda x, y: tg.embedding(y, normal(3, 3)) * x[0],
        lambda x, y: tg.take_along_axis(x, y[:, None]),
        lambda x, y: tg.scatter_add(x[0], 0, y, x[:, 1]),
        lambda x, y: x[np.searchsorted(tg.arange(3), y)],
    ],
)
def test_labels_that_differ_between_members(f, dtype):
    x, labels = normal(3, 4, 3), tg.tensor([[0, 1, 2, 2], [1, 1, 1, 1], [2, 0, 1, 0]], dtype)
    assert_as_a_loop(f, x, labels)
    assert_as_a_loop(lambda y: tg.grad(lambda x: (f(x, y) ** 2).sum())(x[0]), labels)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: tg.rand(50),
        lambda x: tg.randn(50, dtype="complex64"),
        lambda x: tg.randint(100, size=50),
        lambda x: tg.randperm(50),
        lambda x: tg.dropout(x * tg.ones(50)),
        lambda x: tg.dropout(tg.ones(50)),
        lambda x: tg.dropout1d(x * tg.ones((50, 2))),
        lambda x: tg.grad(lambda w: tg.dropout(w).sum())(tg.ones(50)),
        lambda x: tg.scaled_dot_product_attention(*[tg.eye(8)] * 3, dropout_p=0.5),
        lambda x: tg.fractional_max_pool2d(tg.arange(8000.0).reshape(20, 20, 20), 2, 13),
        lambda x: tg.op(lambda y: (y + tg.rand(50), None))(tg.ones(50)),
        lambda x: tg.compile(lambda: tg.rand(50))(),
    ],
)
def test_each_member_draws_afresh(draw):
    members = tg.vmap(tg.vmap(draw))(tg.ones((2, 3))).reshape(6, -1)
    assert len({each.numpy().tobytes() for each in members}) == 6


def test_a_checkpoint_repeats_each_members_draws():
    def f(x):
        return tg.checkpoint(lambda x: tg.dropout(x) * tg.dropout(tg.ones(40)) * tg.rand(40), x).sum()

    values, gradients = tg.vmap(tg.value_and_grad(f))(tg.ones((3, 40)))
    assert_close(gradients.sum(1), values)
    value, gradients = tg.value_and_grad(lambda x: tg.vmap(f)(x).sum())(tg.ones((3, 40)))
    assert_close(gradients.sum(), value)


def test_a_users_op_needs_nothing_new():
    @tg.op
    def scaled_cube(x, scale):
        cube = tg.asarray(x.data**3)
        return (cube * scale, cube.sum()), lambda gy, _: (3 * x.data**2 * gy.data * scale.data, gy * cube)

    x, scale = normal(4, 3), normal(3)
    assert_as_a_loop(lambda x: scaled_cube(x, scale)[1], x)
    assert_as_a_loop(lambda x: tg.grad(lambda s: scaled_cube(x, s)[0].sum())(scale), x)
    assert_close(tg.jacobian(lambda x: scaled_cube(x, scale)[0])(x[0]), np.diag(host(3 * x[0] ** 2 * scale)))
    with pytest.raises((RuntimeError, TypeError), match=OUT_OF_REACH):
        tg.vmap(lambda x: tg.op(lambda y: (y * x, None))(scale))(x)


def test_a_fused_function():
    f = tg.fuse(lambda x, w: tg.sin(x) * w)
    assert_as_a_loop(tg.grad(lambda x: f(x, normal(3)).sum()), normal(4, 3))
    assert_close(tg.jacobian(f)(normal(3), 2.0), np.diag(2 * np.cos(host(normal(3)))))


def test_closed_over_leaves_get_their_gradients_and_detach_stops_them():
    w, x = leaf([2.0, 3.0]), leaf([[1.0, 2.0], [3.0, 4.0]])
    with tg.Graph() as g:
        y = tg.vmap(lambda x: (w * x * x.detach()).sum() + tg.grad(lambda v: v * w[0] * x[1])(1.0))(x)
    g.backward(y, tg.ones(2))
    assert w.grad.tolist() == [10 + 6, 20] and x.grad.tolist() == [[2, 6 + 2], [6, 12 + 2]]


def test_a_graph_inside_has_no_backward_pass():
    w = leaf(2.0)

    def f(x):
        with tg.Graph() as g:
            y = w * x
        g.backward(y)

    with pytest.raises(RuntimeError, match=r"use tg\.grad"):
        tg.vmap(f)(tg.ones(2))


def test_an_inner_transform_does_not_change_a_shared_argument():
    def fill(x, buffer):
        buffer[0] = x * x
        return buffer.sum()

    def f(x):
        buffer = tg.ones(2)
        return tg.grad(fill)(x, buffer) + buffer

    assert tg.vmap(f)(tg.tensor([1.0, 3.0])).tolist() == [[3, 3], [7, 7]]


def test_it_composes_with_the_other_transforms():
    w, x = normal(3, 3), normal(4, 3)

    def f(x):
        return tg.tanh(w @ x) * x[0]

    pull = tg.vjp(f, x[0])[1]
    for g in [
        *(tg.jacobian(f), tg.hessian(f), tg.compile(f), lambda v: pull(v)[0]),
        tg.jacobian(lambda x: tg.outer(f(x), x)),
        lambda v: tg.jvp(f, (x[0],), (v,))[1],
        lambda x: tg.jvp(f, (x,), (w[0],))[1],
        lambda x: tg.vmap(tg.vjp(f, x)[1])(w)[0],
        lambda x: tg.grad(lambda w: tg.vmap(f)(w * x).sum())(w),
        tg.differentiable(lambda x: np.array([x[0], 2.0]) + np.zeros(2)),
    ]:
        assert_as_a_loop(g, x)
        assert_close(tg.compile(tg.vmap(g))(x), tg.stack([g(each) for each in x]), 1e-12)
    expected = tg.stack([tg.jacobian(f)(each) @ each for each in x])
    assert_close(tg.jvp(tg.vmap(f), (x,), (x,))[1], expected, 1e-12)


def test_a_pull_cannot_leave_its_batch():
    pulls = []
    tg.vmap(lambda x: pulls.append(tg.vjp(tg.sin, x)[1]))(tg.ones(2))
    with pytest.raises(RuntimeError, match="vmap that has ended"):
        pulls[0](tg.ones(()))


def test_per_sample_gradients_of_a_network_under_autocast():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), normal(5, 4).astype("float32")
    with tg.autocast("bfloat16"):
        assert tg.vmap(model)(x).dtype.name == "bfloat16"
        assert_as_a_loop(tg.grad(lambda x: model(x).astype("float32").sum()), x, tolerance=3e-2)


def test_the_number_of_ops_does_not_grow_with_the_batch():
    def loss(w, x, label):
        return tg.cross_entropy(tg.linear(tg.relu(tg.linear(x, w)), w)[1:], label)

    def ops(size):
        with tg.Graph() as g:
            tg.vmap(tg.grad(loss), (None, 0, 0))(leaf(normal(3, 3)), normal(size, 3), tg.zeros(size, int))
        return [record.op for record in g.tape]

    assert ops(2) == ops(9)


def test_a_compiled_function_inside_draws_for_each_member():
    noisy = tg.compile(lambda x: tg.dropout(x, 0.5))
    noisy(tg.ones(64)), noisy(tg.ones(64))
    rows = tg.vmap(tg.no_grad()(lambda _: noisy(tg.ones(64))))(tg.zeros(3))
    assert len({tuple(row) for row in rows.tolist()}) == 3


def test_numpys_counts_and_places_are_batched(device):
    xs = tg.tensor([[0.0, 5.0, 1.0], [7.0, 0.0, 0.0]], device=device)
    assert tg.vmap(np.argmax)(xs).tolist() == [1, 0]
    assert tg.vmap(np.count_nonzero)(xs).tolist() == [2, 1]
    assert tg.vmap(lambda x, y: x[np.argmax(y)], (0, None))(xs, xs[0]).tolist() == [5, 0]
