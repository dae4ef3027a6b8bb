"""Views, joins and strided copies: their values in any layout, and what they ask of the card and the host."""

import weakref

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn
from tapegraph.backend import copying, moves, plans
from tapegraph.kernels.indexing import embedding, selection
from tests.support.helpers import assert_equal, leaf, value_and_gradients
from tests.support.standin import counting

MODES = "constant", "reflect", "symmetric", "edge", "wrap"


def numbered(*shape, dtype="float32"):
    """Small whole numbers with a long period, whose sums are exact in any dtype."""
    return (np.arange(np.prod(shape, dtype=int)) * 7 % 61).reshape(shape).astype(dtype)


def in_any_layout(rng, values):
    """A tensor of these values with its axes in any order in memory, perhaps reversed, spaced or offset."""
    order = rng.permutation(values.ndim) if rng.random() < 0.5 else np.arange(values.ndim)
    steps, starts = rng.choice([1, 1, 1, 2, -1], values.ndim), rng.choice([0, 0, 1, 4], values.ndim)
    lengths = starts + abs(steps) * values.shape
    store = tg.zeros(lengths[order].tolist(), values.dtype).data.transpose(np.argsort(order).tolist())
    view = store[tuple(map(slice, starts.tolist(), lengths.tolist()))]
    view = view[tuple(slice(None, None, step) for step in steps.tolist())]
    view[...] = tg.tensor(values).data
    return tg.asarray(view)


def check_random_moves(dtype, runs):
    rng = np.random.default_rng(0)
    for _ in range(runs):
        shape = rng.choice([1, 2, 3, 4, 8, 16], rng.integers(1, 5)).tolist()
        a, axis = numbered(*shape, dtype=dtype), int(rng.integers(len(shape)))
        b = np.flip(a).take(range(rng.integers(shape[axis] + 1)), axis)
        x, y = in_any_layout(rng, a), in_any_layout(rng, b)
        shifts, axes = rng.integers(-9, 9, 3).tolist(), rng.integers(len(shape), size=3).tolist()
        widths, mode = [rng.integers(n, size=2).tolist() for n in shape], str(rng.choice(MODES))
        options = {"constant_values": rng.integers(3, size=(len(shape), 2))} if mode == "constant" else {}
        assert_equal(x.copy(), a)
        assert_equal(tg.concatenate([x, y, x], axis), np.concatenate([a, b, a], axis))
        assert_equal(tg.stack([x, tg.flip(x)], axis + 1), np.stack([a, np.flip(a)], axis + 1))
        assert_equal(tg.roll(x, shifts, axes), np.roll(a, shifts, axes))
        assert_equal(tg.pad(x, widths, mode, **options), np.pad(a, widths, mode, **options))
        index = (*[slice(None)] * axis, slice(b.shape[axis]))
        np.add.at(x, index, y)
        a[index] += b
        assert_equal(x, a)
        x[index], a[index] = y, b
        assert_equal(x, a)


def test_moves_agree_with_numpy_in_any_layout(backend):
    check_random_moves("float32", 4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "float64", "complex128"])
def test_moves_agree_with_numpy_in_any_layout_and_dtype(dtype, backend):
    check_random_moves(tg.zeros(1, dtype).dtype, 60)


def test_boxes_of_unequal_sizes_share_several_rounds(gpu, monkeypatch):
    monkeypatch.setattr(moves, "_ROUND", 3)
    parts = [numbered(70, n) for n in (301, 1, 95)]
    assert_equal(tg.concatenate(list(map(tg.tensor, parts)), 1), np.concatenate(parts, 1))


@pytest.mark.parametrize("join", ["stack", "concatenate"])
def test_a_long_list_is_joined_by_plans_that_serve_other_lengths(join, backend):
    values = numbered(200, 2, 3)
    members = [tg.tensor(each) for each in values]
    for count in range(2 * moves.MAX_BOXES + 1, 200, moves.MAX_BOXES):
        assert_equal(getattr(tg, join)(members[:count], 0), getattr(np, join)(values[:count], 0))
        if count == 2 * moves.MAX_BOXES + 1:
            known = len(plans._local.plans)
    assert len(plans._local.plans) == known


def test_a_large_member_that_lies_across_the_others_is_transposed_by_tiles(backend, monkeypatch):
    monkeypatch.setattr(copying, "_LARGE", 0)
    a, b = numbered(20, 28), numbered(24, 20)
    assert_equal(tg.concatenate([tg.tensor(a), tg.tensor(b).T], 1), np.concatenate([a, b.T], 1))


def test_more_axes_than_the_kernel_takes(backend):
    a = numbered(*[3] * 9)
    index = (slice(2),) * 9
    assert_equal(tg.stack([tg.tensor(a)[index]] * 2), np.stack([a[index]] * 2))


@pytest.mark.parametrize("source", [np.s_[:-1], np.s_[:0:-1], np.s_[1:]])
def test_a_write_may_overlap_its_values(source, backend):
    a = numbered(5000)
    x = tg.tensor(a)
    x[1:], a[1:] = x[source], a[source].copy()
    np.add.at(x, np.s_[1:], x[source])
    a[1:] += a[source].copy()
    assert_equal(x, a)


def test_padding_keeps_the_bits_of_its_constant(backend):
    x = tg.ones(2)
    for value in 0.0, -0.0, np.nan, -np.inf:
        expected = np.pad(np.ones(2, "float32"), 1, constant_values=value)
        assert tg.pad(x, 1, constant_values=value).numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("mode", MODES)
def test_the_gradient_of_padding_counts_each_use(mode, backend):
    widths, places = [(2, 1), (0, 0), (1, 3)], np.arange(1, 25).reshape(3, 2, 4)
    uses = np.pad(places, widths, mode)
    gy = numbered(*uses.shape)
    _, gx = value_and_gradients(lambda x: tg.pad(x, widths, mode), places, grad=tg.tensor(gy))
    assert_equal(gx, np.bincount(uses.ravel(), gy.ravel())[1:].reshape(places.shape))


@pytest.mark.parametrize(
    "index", [np.s_[1:, None, :-1], np.s_[-1], np.s_[::-1, 2:0:-1], np.s_[..., ::2], np.s_[:, 1], np.s_[3:]]
)
def test_the_gradient_of_a_slice_is_zero_around_it(index, backend):
    expected = np.zeros((3, 4))
    expected[index] = gy = 1 + numbered(*expected[index].shape)
    assert_equal(value_and_gradients(lambda x: x[index], np.ones((3, 4)), grad=tg.tensor(gy))[1], expected)


@pytest.mark.parametrize(
    "parts",
    [np.s_[:2, 2:], np.s_[::2, 1::2], np.s_[:3, 2:], np.s_[::-2, 1::2], np.s_[:2, :2], np.s_[0, :1]],
)
def test_16_bit_slices_are_summed_in_float32_where_they_meet(parts):
    """In bfloat16, 256 + 1 is 256."""
    x, weights, expected = leaf(np.ones(4), "bfloat16"), [1, 1, 1, 1, 1, 1, 1, 256], np.zeros(4)
    with tg.Graph() as g:
        loss = sum((x[part] * weight).sum() for part, weight in zip(parts * 4, weights, strict=True))
    for part, weight in zip(parts * 4, weights, strict=True):
        np.add.at(expected, part, weight)
    assert_equal(g.grad(loss, x)[0], expected.astype(x.dtype))


def test_results_keep_their_channels_last(backend):
    x = tg.ones((2, 4, 4, 8), "bfloat16").permute(0, 3, 1, 2)
    for y in tg.concatenate([x, x[:, :1]], 1), tg.roll(x, 1, 2), tg.pad(x, 1), tg.pad(x, 1, "edge"):
        assert copying.is_channels_last(y.data)
    assert tg.concatenate([x.copy(), x.copy()], 1).is_contiguous()


def test_what_is_remembered_tells_equal_settings_apart():
    x = tg.tensor(numbered(2, 3))
    for f in (
        lambda n: x.reshape(n, 6),
        lambda n: x.permute(n, 0),
        lambda n: x.swapaxes(0, n),
        lambda n: x.flatten(n),
        lambda n: x[:, None].squeeze(n),
        lambda n: tg.expand_dims(x, n),
        lambda n: tg.roll(x, n, n),
        lambda n: tg.pad(x, ((n, 0), (0, 0))),
        lambda n: x[n],
        lambda n: x[n:],
    ):
        f(1)
        with pytest.raises((TypeError, ValueError, IndexError), match=r"integer|whole"):
            f(1.0)
    assert (x[1].shape, x[True].shape) == ((3,), (1, 2, 3))
    assert (x[:, 0:2:1].shape, x[:, (0, 2, 1)].shape) == ((2, 2), (2, 3))


def test_an_index_that_is_a_tensor_is_read_each_time():
    x, i = tg.arange(4), tg.tensor(1)
    assert x[i:].tolist() == [1, 2, 3] and x.reshape(i, -1).shape == (1, 4)
    i.assign(2)
    assert x[i:].tolist() == [2, 3] and x.reshape(i, -1).shape == (2, 2)


def test_the_known_selections_are_bounded(monkeypatch):
    monkeypatch.setattr(selection, "_MAX_KNOWN", 4)
    assert [int(each) for each in tg.arange(11)] == list(range(11))
    assert len(selection._known) <= 4


def test_a_replay_moves_the_new_values(gpu):
    def f(m, x):
        return m.pad(m.roll(m.concatenate([x[1:], x.T[:1]]), 1, 1), 1)

    step = tg.capture(lambda x: f(tg, x))
    for shift in range(4):
        assert_equal(step(tg.tensor(numbered(3, 3) + shift)), f(np, numbered(3, 3) + shift))


@tg.op
def without_gradient(x):
    """So that a backward pass ends here, and copies nothing into `.grad`."""
    return tg.asarray(x.data.copy()), lambda _: None


def costs(f):
    """Return the counts of a recorded call like an earlier one, and those of its backward pass."""
    x = leaf(numbered(2, 6, 8), "bfloat16")
    for _ in range(2):
        x.grad = None
        with tg.Graph() as g:
            start = without_gradient(x)
            with counting() as forward:
                y = f(start)
        gy = tg.ones_like(y)
        with counting() as backward:
            g.backward(y, gy)
    return forward, backward


def halves(x):
    return tg.concatenate([x[..., 4:], x[..., :4]], -1)


def thirds(x):
    q, _, v = tg.split(x, 3, 1)
    return tg.stack([q, v])


# For each pass: the launches, and the most Python calls. Backward's are those beyond the pass's own.
BUDGETS = {
    "reshape": (lambda x: x.reshape(-1, 8), 0, 22, 0, 6),
    "swapaxes": (lambda x: x.swapaxes(0, 1), 0, 25, 0, 6),
    "flatten": (lambda x: x.flatten(1), 0, 25, 0, 6),
    "slice": (lambda x: x[:, 1:], 0, 25, 1, 20),
    "halves": (halves, 1, 70, 2, 55),
    "thirds": (thirds, 1, 85, 1, 28),
    "roll": (lambda x: tg.roll(x, (1, -1), (1, 2)), 1, 22, 1, 11),
    "pad": (lambda x: tg.pad(x, ((0, 0), (1, 1), (1, 1))), 1, 47, 0, 6),
}


@pytest.mark.parametrize("name", BUDGETS)
def test_an_op_keeps_to_its_budget(name, standin):
    f, forward_launches, forward_calls, backward_launches, backward_calls = BUDGETS[name]
    (forward, backward), (_, least) = costs(f), costs(tg.as_contiguous)
    assert forward.log == [("kernel", "move")] * forward_launches
    assert backward.log == [("kernel", "move")] * backward_launches
    assert forward.calls.total() <= forward_calls
    assert backward.calls.total() - least.calls.total() <= backward_calls


SHIFTS = (1, 0), (-1, 0), (3, 1), ((2, -1), (0, 1)), (0, 1), (5, None)


@pytest.mark.standin
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_rolls_add_their_gradients_up_in_any_layout(dtype, device):
    rng, weights = np.random.default_rng(0), numbered(6, 8) % 16
    expected = weights + sum(np.roll(weights, np.negative(shift), axis) for shift, axis in SHIFTS)
    for _ in range(6):
        x, gy = leaf(np.zeros((6, 8)), dtype), in_any_layout(rng, weights.astype(dtype))
        terms = [*[lambda x, s=s, a=a: tg.roll(x, s, a) for s, a in SHIFTS], lambda x: x]
        with tg.Graph() as g:
            y = sum(terms[i](x) for i in rng.permutation(len(terms)))
        g.backward(y, gy)
        assert_equal(x.grad, expected.astype(dtype))
        assert_equal(gy, weights.astype(dtype))


def test_each_roll_of_a_stencil_is_one_launch_in_backward(standin):
    x, gy = leaf(np.zeros((6, 8))), tg.ones((6, 8), "float64")
    with tg.Graph() as g:
        y = tg.roll(x, 1, 0) + tg.roll(x, -1, 0) + tg.roll(x, 1, 1) + tg.roll(x, -1, 1)
    with counting() as counts:
        g.backward(y, gy)
    assert counts.log == [("kernel", "move")] * 4


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_repeated_picks_add_up_as_in_numpy(dtype, gpu):
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(-5, 5, (2, 150)), rng.integers(3, size=150)
    for index in rows, (rows, columns), (1, columns), (slice(1, 4), 2, columns), (..., columns), rows[:0]:
        expected = numbered(5, 3, 4).astype("float64")
        x, values = tg.tensor(expected, dtype), rng.integers(-1, 2, expected[index].shape)
        np.add.at(expected, index, values)
        np.add.at(x, index, tg.tensor(values, dtype))
        assert_equal(x, expected)
        np.add.at(expected, [1, 0, 1], expected[:3].copy())
        np.add.at(x, [1, 0, 1], x[:3])
        assert_equal(x, expected.astype(dtype))


@pytest.mark.parametrize("rows", [3, 90, 700, 9000])
@pytest.mark.parametrize("by_radix", [False, True])
def test_many_picks_are_gathered_and_added_as_in_numpy(rows, by_radix, gpu, monkeypatch):
    monkeypatch.setattr(embedding, "_MAX_MERGED", 0 if by_radix else 10**6)
    monkeypatch.setattr(plans, "_local", plans._Local())
    rng = np.random.default_rng(rows)
    index = (rng.random((2, 600)) ** 3 * (rows - 1)).astype("int16") - rows * rng.integers(2, size=600)
    table, values = (rng.integers(-9, 9, shape).astype("float32") for shape in [(rows, 6), (2, 600, 6)])
    y, gradient = value_and_gradients(lambda x: x[tg.tensor(index)], table, grad=values)
    assert_equal(y, table[index])
    np.add.at(expected := np.zeros_like(table), index, values)
    assert_equal(gradient, expected)


@pytest.mark.parametrize("view", [lambda x: x[1:], lambda x: x[None, 1:][0], lambda x: x.reshape(-1)[1:]])
def test_picks_added_through_a_tracked_view_read_the_values_from_before(view, backend):
    w = leaf([1.0, 2, 3, 4, 5], "float64")
    with tg.Graph() as g:
        x = w * 1
        np.add.at(view(x), [0, 1, 2], x[:3])
        total = (x * x).sum()
    g.backward(total)
    assert_equal(x, [1, 3, 5, 7, 5])
    assert_equal(w.grad, [8, 16, 24, 14, 10])


def test_the_gradient_of_gathered_rows_takes_few_launches(standin):
    x, picks = leaf(np.zeros((50, 8)), "float32"), np.arange(100) % 40
    with tg.Graph() as g:
        y = x[picks]
    gy = tg.ones_like(y)
    with counting() as counts:
        g.backward(y, gy)
    assert counts.launches.total() <= 4
    assert_equal(x.grad[:, 0], np.bincount(picks, minlength=50))


def test_a_new_shape_binds_no_kernel_and_its_plan_keeps_no_array(standin):
    tg.concatenate([tg.ones((3, 4)), tg.ones((3, 8))], 1)
    x = tg.ones((5, 12))
    with counting() as counts:
        y = tg.concatenate([x, x], 1)
    assert counts.calls["Binding.__init__"] == 0
    references = weakref.ref(x.data), weakref.ref(y.data)
    del x, y
    assert [each() for each in references] == [None, None]


def test_a_write_is_one_launch(standin):
    x, v = tg.zeros((4, 8)), tg.ones(8)
    with counting() as counts:
        x[1:3] = v
        x.assign(v)
    assert counts.log == [("kernel", "move")] * 2


def test_a_module_costs_one_call_besides_its_forward(standin):
    model, x = nn.Sequential(*[nn.Identity() for _ in range(5)]), tg.ones(1)
    with counting() as counts:
        model(x)
    assert counts.calls.total() <= 2 * 6 + 1


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "float64", "complex128"])
def test_copies_are_compared_by_their_bytes(dtype, device):
    values = np.zeros((3, 700), dtype)
    values[0, 0] = np.nan  # which is the same as itself here
    changed = values.copy()
    changed[-1, -1] = True if dtype == "bool" else -0.0
    a, same, other = (tg.tensor(each, device=device).data.T for each in (values, values, changed))
    assert copying.has_same_bytes(a, same) and not copying.has_same_bytes(a, other)
