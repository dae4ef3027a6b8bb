import tracemalloc

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.transforms import derivatives
from tests.support.helpers import assert_close, host, leaf


def peak_bytes(run):
    run()  # which fills the caches
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def simulate(x, steps):
    u = x * 1
    for _ in range(steps):
        u[1:] += 0.01 * np.sin(u[:-1])
        u = u / np.max(u)
    return u


@pytest.mark.no_standin
@pytest.mark.parametrize("steps", [100, pytest.param(10_000, marks=pytest.mark.slow)])
def test_the_memory_of_jvp_does_not_grow_with_the_steps(steps):
    x = np.linspace(1, 2, 10_000)
    short, long = (peak_bytes(lambda n=n: tg.jvp(lambda x: simulate(x, n), (x,), (x,))) for n in (5, steps))
    assert long < 1.5 * short


@pytest.mark.no_standin
def test_a_small_write_does_not_copy_the_whole_tangent():
    def f(x):
        x[0] = x[1] * 2
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        for i in range(1, 20):
            x[i : i + 2] += x[i - 1] * x[i + 2 : i + 4]
        grown.append(tracemalloc.get_traced_memory()[1] - before)
        return x[20]

    x, grown = np.full(10**6, 0.1), []
    peak_bytes(lambda: tg.jvp(f, (x,), (x,)))
    assert grown[-1] < x.nbytes / 10


def test_nested_tangents_are_not_confused(device):
    def slope(f, x):
        return tg.jvp(f, (x,), (1.0,))[1]

    assert float(slope(lambda x: x * slope(lambda y: x + y, x), 1.0)) == 1
    assert float(slope(lambda x: x * slope(lambda y: x * y, 2.0), 3.0)) == 6


def test_closed_over_leaves_and_tangents_get_gradients(device):
    w, v = leaf(3.0), leaf(5.0)
    with tg.Graph() as g:
        tangent = tg.jvp(lambda x: w * w * x * x, (2.0,), (v,))[1]
    g.backward(tangent)
    assert (tangent.item(), w.grad.item(), v.grad.item()) == (180, 120, 36)


def test_no_grad_and_detach_stop_a_tangent(device):
    def f(x):
        with tg.no_grad():
            constant = x * x
        return x * constant * x.detach()

    assert float(tg.jvp(f, (2.0,), (1.0,))[1]) == 8


def test_an_op_without_a_second_derivative_matters_only_if_the_result_needs_it(device):
    double = tg.op(lambda x: (tg.asarray(2 * x.data), lambda gy: 2 * gy.data))
    _, tangent, aux = tg.jvp(lambda x: (x * x, double(x) + 1), (3.0,), (1.0,), has_aux=True)
    assert (float(tangent), float(aux)) == (6, 7)
    with pytest.raises(RuntimeError, match="no second derivative"):
        tg.jvp(lambda x: x * x + double(x), (3.0,), (1.0,))


def test_a_result_that_ignores_an_arbitrary_phase_has_a_tangent(device):
    def f(a):
        b = a * 1
        b[0, 0] *= 2
        vectors = np.linalg.eigh(b)[1]
        b[0, 0] *= 2
        return (abs(vectors[0]) ** 2 * b[0].real).sum()

    a, v = np.array([[2, 1 - 1j], [1 + 1j, 5]]), np.array([[1, 2j], [-2j, 0.5]])
    expected = (f(a + 1e-6 * v) - f(a - 1e-6 * v)) / 2e-6
    assert_close(tg.jvp(f, (tg.tensor(a),), (tg.tensor(v),))[1], expected, 1e-7)


def test_an_unused_column_of_zeros_does_not_stop_a_tangent(device):
    def f(a):
        return np.linalg.qr(a)[1][0].sum()

    a, v = np.array([[1.0, 0, 1], [1, 0, 0], [2, 0, 3]]), np.arange(9.0).reshape(3, 3)
    expected = (f(a + 1e-6 * v) - f(a - 1e-6 * v)) / 2e-6
    assert_close(tg.jvp(f, (tg.tensor(a),), (tg.tensor(v),))[1], expected, 1e-8)


def test_tangents_under_autocast_and_a_watch(device):
    w, x = (tg.tensor(np.cos(np.arange(n * 4.0)).reshape(n, 4), "float32") for n in (4, 3))

    def f(x):
        return tg.relu(tg.linear(x, w, w[0])) @ x.T

    expected = (tg.jacobian(f)(x) * x).sum((2, 3))
    with tg.autocast("bfloat16"):
        tangent = tg.jvp(f, (x,), (x,))[1]
    assert tangent.dtype.name == "bfloat16"
    assert_close(tangent, expected, 3e-2)
    w.requires_grad = True
    with tg.Graph(check_nan=True, profile=True):
        assert_close(tg.vmap(lambda v: tg.jvp(f, (x,), (v,))[1])(x[None])[0], expected)


def test_strong_zero_holds_for_tangents(device):
    def f(x):
        columns = (x * 1).T
        with tg.strong_zero():
            return tg.sqrt(columns[0, 0]) * 0 + tg.sqrt(columns[1, 0])

    x = tg.zeros((5, 5)).at[0, 1].set(4)
    assert tg.jvp(f, (x,), (tg.ones((5, 5)),))[1].item() == 0.25


@pytest.mark.parametrize("size", [2, 40])  # by rows, and by columns
@pytest.mark.parametrize("limit", [1, 1500, 2**20])
@pytest.mark.parametrize("call", [lambda f, *args: f(*args), tg.checkpoint])
def test_a_jacobian_is_the_same_in_any_chunks_and_compiled(size, limit, call, monkeypatch, device):
    monkeypatch.setattr(derivatives, "MAX_CHUNK_BYTES", limit)
    m, x = np.sin(np.arange(size * 4.0)).reshape(size, 4), np.linspace(0, 1, 4)
    matrix, calls = tg.tensor(m), []

    def f(x, c):
        calls.append(c)
        return call(lambda x, c: tg.sin(matrix @ x) * c, x, c)

    jacobian = tg.jacobian(f, (0, 1))
    for each in jacobian, tg.compile(jacobian):
        calls.clear()
        of_x, of_c = each(tg.tensor(x), tg.tensor(3.0, "float64"))
        assert_close(of_x, 3 * np.cos(m @ x)[:, None] * m, 1e-14)
        assert_close(of_c, np.sin(m @ x), 1e-14)
        assert len(calls) == 1


def test_a_compiled_hessian(device):
    hessian = tg.compile(tg.hessian(lambda x: (x[1:] * x[:-1] ** 2).sum()))
    for a, b, c in (1.0, 2.0, 3.0), (4.0, 5.0, 6.0), (7.0, 8.0, 9.0):
        assert hessian(tg.tensor([a, b, c])).tolist() == [
            [2 * b, 2 * a, 0],
            [2 * a, 2 * c, 2 * b],
            [0, 2 * b, 0],
        ]


def test_the_columns_of_a_jacobian_share_their_draws_and_may_branch(device):
    def f(x):
        return tg.dropout(tg.ones(50)) * (x[0] + x[1] if x[0] > 0 else x[0])

    first, second = host(tg.jacobian(f)(tg.ones(2))).T
    assert set(first) == {0, 2} and first.tolist() == second.tolist()


@pytest.mark.no_standin
def test_chunks_bound_the_memory_of_a_jacobian(monkeypatch):
    monkeypatch.setattr(derivatives, "MAX_CHUNK_BYTES", 2**20)
    x = np.linspace(0, 1, 200)
    all_at_once = x.size * np.outer(x, x).nbytes
    assert peak_bytes(lambda: tg.jacobian(lambda x: np.sin(np.outer(x, x)).sum(1))(x)) < all_at_once / 10


def test_an_infinite_slope_for_one_argument_stays_out_of_the_others_columns():
    line = np.arange(9.0)
    with np.errstate(all="ignore"):
        by_a, _ = tg.jacobian(lambda a, b: a * line + np.sqrt(b), (0, 1))(np.ones(1), np.zeros(1))
    assert by_a[:, 0].tolist() == line.tolist()
