"""`tapegraph.scipy.integrate`, against SciPy, finite differences and exact solutions."""

import math

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg

import tapegraph as tg
from tapegraph.scipy import integrate
from tapegraph.testing import gradcheck
from tests.support.helpers import assert_close, assert_equal, host, leaf

RULES = ["trapezoid", "cumulative_trapezoid", "simpson", "cumulative_simpson"]
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


def random(*shape):
    return np.random.default_rng(len(shape)).random(shape) + 0.5


def double(values):
    return tg.tensor(np.asarray(values, float))


def test_it_has_scipys_names_and_nothing_of_ours_hides_one():
    for name in scipy.integrate.__all__:
        ours, real = getattr(integrate, name), getattr(scipy.integrate, name)
        assert ours is real or ours.__name__ == real.__name__


# Samples


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("count", [2, 3, 4, 7, 8])
def test_rules_give_scipys_values(device, name, count):
    y, x = random(count, 3), random(count, 3).cumsum(0)
    for options in {}, {"dx": 0.3}, {"x": x[:, 0]}, {"x": x}:
        expected = getattr(scipy.integrate, name)(y, axis=0, **options)
        assert_close(getattr(integrate, name)(double(y), axis=0, **options), expected, 1e-13)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("count", [5, 6])
def test_gradients_of_rules(device, name, count):
    rule = getattr(integrate, name)
    gradcheck(lambda y, x: rule(y, x=x), double(random(count)), random(count).cumsum(), order=2)
    gradcheck(lambda y, dx: rule(y, dx=dx), tg.tensor(random(2, count) * (1 + 2j)), 0.3)


@pytest.mark.parametrize("name", [*RULES, "romb"])
@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_rules_give_scipys_dtypes(name, dtype):
    y = np.arange(5).astype(dtype)
    assert getattr(integrate, name)(tg.tensor(y)).dtype == getattr(scipy.integrate, name)(y).dtype


def test_rules_take_one_sample_and_initial_values(device):
    y = random(2, 5)
    assert_equal(integrate.simpson(double(y[:, :1])), np.zeros(2))
    for name, initial in (
        ("cumulative_trapezoid", 0),
        ("cumulative_simpson", 2.5),
        ("cumulative_simpson", y[:, :1]),
    ):
        expected = getattr(scipy.integrate, name)(y, initial=initial)
        assert_close(getattr(integrate, name)(double(y), initial=initial), expected, 1e-13)
    gradcheck(lambda y, c: integrate.cumulative_simpson(y, initial=c), double(y), 0.5)
    with pytest.raises(ValueError, match="None or 0"):
        integrate.cumulative_trapezoid(double(y), initial=1)
    with pytest.raises(ValueError, match="5 points"):
        integrate.simpson(double(y), x=np.arange(4.0))


@pytest.mark.parametrize("count", [2, 3, 17])
def test_romb(device, count):
    y = random(count, 2)
    assert_close(integrate.romb(double(y), 0.2, axis=0), scipy.integrate.romb(y, 0.2, axis=0), 1e-13)
    gradcheck(lambda y, dx: integrate.romb(y, dx, axis=0), double(y), 0.2)
    with pytest.raises(ValueError, match=r"2\*\*k \+ 1"):
        integrate.romb(double(random(6)))


def test_fixed_rules_compile(device):
    def f(y):
        gauss = integrate.fixed_quad(lambda x: np.sin(x * y[0]), 0, y[1])[0]
        return integrate.simpson(y * y, x=y.cumsum()) + integrate.romb(y[1:]) + gauss

    compiled = tg.compile(tg.grad(f))
    for scale in 1, 2, 3:
        y = double(scale * random(6))
        assert_close(compiled(y), tg.grad(f)(y), 1e-12)


# Functions


def test_fixed_quad(device):
    def f(x, k):
        return [np.sin(k * x), x**2]

    expected = scipy.integrate.fixed_quad(f, 0.5, 2, (3.0,), n=7)[0]
    assert_close(integrate.fixed_quad(f, 0.5, 2, (3.0,), n=7)[0], expected, 1e-14)
    assert_close(integrate.fixed_quad(f, 0.5, 2, (double(3.0),), n=7)[0], expected, 1e-14)
    gradcheck(lambda a, b, k: integrate.fixed_quad(f, a, b, (k,))[0], double(0.5), 2.0, 3.0, order=2)
    gradcheck(lambda k: integrate.fixed_quad(lambda x: f(x, k)[0], 0, 1)[0], double(3.0))


INTEGRALS = {  # of a parameter: its value, and the integral's derivative there
    "closure": (lambda k: integrate.quad(lambda x: np.exp(k * x), 0, 1), 1.0, 1.0),
    "args": (lambda k: integrate.quad(lambda x, k: k * k * x, 0, 2, k), 3.0, 12.0),
    "limits": (lambda k: integrate.quad(np.cos, k * k, -k), 2.0, -math.cos(2) - 4 * math.cos(4)),
    "empty range": (lambda k: integrate.quad(np.exp, 1, k), 1.0, math.e),
    "half line": (lambda k: integrate.quad(lambda x: np.exp(-x), k, np.inf), 1.0, -1 / math.e),
    "from infinity": (lambda k: integrate.quad(np.exp, -np.inf, k), 1.0, math.e),
    "whole line": (
        lambda k: integrate.quad(lambda x: np.exp(-k * x * x), -np.inf, np.inf),
        1.0,
        -(math.pi**0.5) / 2,
    ),
    "overflow": (
        lambda k: integrate.quad(lambda x: x**3 / np.expm1(x / k), 0, np.inf),
        1.0,
        4 * math.pi**4 / 15,
    ),
    "singular end": (lambda k: integrate.quad(lambda x: x**k, 0, 1), -0.5, -4.0),
    "singular derivative": (lambda k: integrate.quad(lambda x: x**k, 0, 1), 0.0, -1.0),
    "hidden by a zero": (
        lambda k: integrate.quad(lambda x: k * np.cos(90 * x), 0, 1),
        0.0,
        math.sin(90) / 90,
    ),
    "moving jump": (lambda k: integrate.quad(lambda x: x if x < k else 0, 0, 1, points=[k]), 0.3, 0.3),
    "complex": (
        lambda k: integrate.quad(lambda x: np.exp(1j * k * x), 0, 1, complex_func=True),
        math.pi,
        -1 / math.pi,
    ),
}


@pytest.mark.filterwarnings("ignore:.*encountered in")
@pytest.mark.parametrize("name", INTEGRALS)
def test_quad(name):
    f, k, expected = INTEGRALS[name]
    value, gradient = tg.value_and_grad(lambda k: f(k)[0].real)(np.float64(k))
    assert_close(value, f(k)[0].real, 1e-14)
    assert_close(gradient, expected, 1e-8)


def test_quad_has_second_derivatives(device):
    def f(k):
        return integrate.quad(lambda x: np.exp(k * x), 0, k)[0]

    assert_close(
        tg.grad(tg.grad(f))(double(0.7)), tg.grad(tg.grad(lambda k: np.expm1(k * k) / k))(double(0.7))
    )


def test_quad_refuses_what_it_would_get_wrong():
    with pytest.raises(RuntimeError, match="points="):
        tg.grad(lambda k: integrate.quad(lambda x: k if x < k else 0, 0, 1)[0])(double(0.3))
    with pytest.raises(TypeError, match="multiply by the weight"):
        tg.grad(lambda k: integrate.quad(np.exp, 0, 1, weight="sin", wvar=k)[0])(double(0.3))


# Differential equations


def pendulum(t, y, k):
    return [y[1], np.cos(t) - k * np.sin(y[0])]


def differences(f, x):
    steps = 1e-5 * np.eye(len(x))
    return np.array([(f(x + step) - f(x - step)) / 2e-5 for step in steps])


def swing(library, p, method="RK45", **options):
    """A loss of the start and end, the first state, a closed-over value and a time in between."""
    found = library.solve_ivp(
        lambda t, y: pendulum(t, y, p[4]), p[:2], [p[2], p[3]], method, [p[5], p[1]], **options
    )
    return (found.y**2).sum() + found.t[0]


@pytest.mark.parametrize("method", ["RK45", "RK23", "DOP853", "LSODA", "Radau"])
def test_solve_ivp_has_scipys_values_and_their_gradient(method):
    p = np.array([0.1, 1.0, 0.5, -0.3, 2.0, 0.6])
    value, gradient = tg.value_and_grad(lambda p: swing(integrate, p, method, rtol=1e-6, atol=1e-8))(p)
    assert_close(value, swing(scipy.integrate, p, method, rtol=1e-6, atol=1e-8), 1e-12)
    assert_close(gradient, differences(lambda p: swing(scipy.integrate, p, **TIGHT), p), 2e-5)


def test_solve_ivp_backwards_and_to_second_order(device):
    p, v = np.array([1.0, 0.6, 0.5, -0.3, 2.0, 0.8]), random(6)
    gradient = tg.grad(lambda p: swing(integrate, p, rtol=1e-7, atol=1e-9))
    assert_close(gradient(double(p)), differences(lambda p: swing(scipy.integrate, p, **TIGHT), p), 1e-5)
    expected = (host(gradient(double(p + 1e-4 * v))) - host(gradient(double(p - 1e-4 * v)))) / 2e-4
    assert_close(tg.grad(lambda p: gradient(p) @ v)(double(p)), expected, 1e-3)


def test_solve_ivp_gives_scipys_steps_and_dense_output(device):
    options = {"dense_output": True, "max_step": 0.4, "first_step": 0.1}
    expected = scipy.integrate.solve_ivp(lambda t, y, k: -k * y, (0, 1), [1, 2], args=(2.0,), **options)
    k, t, end = leaf(double(2.0)), leaf(double(0.3)), leaf(double(1.0))
    with tg.Graph() as g:
        found = integrate.solve_ivp(lambda t, y, k: -k * y, (0, end), [1, 2], args=(k,), **options)
        between, last = found.sol(t)[0], found.y[0, -1]
    assert_close(found.t, expected.t, 1e-13)
    assert_close(found.y, expected.y, 1e-13)
    assert_close(found.sol([0.2, 0.9]), expected.sol([0.2, 0.9]), 1e-13)
    assert_close(
        tg.stack(g.grad(between, [k, t], retain_graph=True)), np.array([-0.3, -2]) * math.exp(-0.6), 1e-3
    )
    assert_close(tg.stack(g.grad(last, [k, end])), np.array([-1, -2]) * math.exp(-2), 1e-3)


def test_a_complex_state(device):
    def f(k):
        found = integrate.solve_ivp(lambda t, y: k * y, (0, 1), [1 + 1j], vectorized=True, rtol=1e-6)
        return found.y[0, -1].real

    k = tg.tensor(np.array(0.3 + 1j))
    assert_close(tg.grad(f)(k), tg.grad(lambda k: ((1 + 1j) * np.exp(k)).real)(k), 1e-4)


def test_a_solution_at_rest_has_the_right_gradient():
    """SciPy crosses the whole span in a few huge steps."""

    def f(p):
        return integrate.solve_ivp(lambda t, y: p[1] * np.sin(9 * t) - y, (0, 3), p[:1]).y[0, -1]

    expected = [math.exp(-3), (math.sin(27) - 9 * math.cos(27) + 9 * math.exp(-3)) / 82]
    assert_close(tg.grad(f)(np.zeros(2)), expected, 1e-2)


def test_a_control_of_zero_has_a_gradient_for_each_piece():
    def f(u):
        return integrate.solve_ivp(lambda t, y: u[min(int(t * 8), 7)] - y, (0, 1), [1.0]).y[0, -1]

    assert_close(tg.grad(f)(np.zeros(8)), np.diff(np.exp(np.arange(9) / 8 - 1)), 0.02)


def test_a_smooth_start_of_the_heat_equation_has_the_right_gradient():
    """SciPy's steps are unstable for the rough modes, which the solution lacks but its gradient has."""
    A = 100 * (np.eye(15, k=1) - 2 * np.eye(15) + np.eye(15, k=-1))

    def f(y0):
        return integrate.solve_ivp(lambda t, y: A @ y, (0, 0.2), y0).y[3, -1]

    assert_close(tg.grad(f)(np.sin(np.pi * np.arange(1, 16) / 16)), scipy.linalg.expm(0.2 * A)[3], 1e-3)


def test_a_tensor_that_is_used_only_later_is_found():
    def f(k):
        return integrate.solve_ivp(lambda t, y: k * (t - 0.5) ** 3 if t > 0.5 else 0, (0, 1), [0.0]).y[0, -1]

    assert_close(tg.grad(f)(double(2.0)), 1 / 64, 1e-2)


def test_a_function_may_reuse_a_buffer():
    def f(k):
        A, out = tg.zeros((2, 2), "float64"), tg.zeros(2, "float64")
        A[0, 0] = -k

        def slope(t, y):
            A[1, 0] = t
            out[:] = A @ y
            return out

        return integrate.solve_ivp(slope, (0, 1), double([1, 0]), rtol=1e-6).y[1, -1]

    expected = tg.grad(lambda k: (1 - (1 + k) * np.exp(-k)) / k**2)(double(2.0))
    assert_close(tg.grad(f)(double(2.0)), expected, 1e-4)


def test_odeint(device):
    def loss(library, p, **options):
        y = library.odeint(
            pendulum, p[:2], p[2] * np.array([0.1, 0.3, 0.3, 0.5]), (p[3],), tfirst=True, **options
        )
        return (y**2).sum()

    p = np.array([0.5, -0.3, 1.2, 2.0])
    value, gradient = tg.value_and_grad(lambda p: loss(integrate, p))(double(p))
    assert_close(value, loss(scipy.integrate, p), 1e-12)
    assert_close(gradient, differences(lambda p: loss(scipy.integrate, p, rtol=1e-12, atol=1e-12), p), 1e-5)


@pytest.mark.parametrize("end", [0.0, -0.5])
def test_odeint_with_a_scalar_state_and_full_output(end):
    def f(p):
        y, info = integrate.odeint(lambda y, t: p[1] * y, p[0], [0, end], full_output=True, rtol=1e-6)
        assert "nst" in info
        return y[-1, 0]

    assert_close(tg.grad(f)(np.array([3.0, 2.0])), np.array([1, 3 * end]) * math.exp(2 * end), 1e-4)


def test_solvers_in_a_checkpoint(device):
    def f(k):
        y = integrate.solve_ivp(pendulum, (0, 0.5), [1.0, 0.0], args=(k,)).y[0, -1]
        return y * integrate.quad(lambda x: k * x, 0, 1)[0]

    assert_close(tg.grad(lambda k: tg.checkpoint(f, k))(double(2.0)), tg.grad(f)(double(2.0)), 1e-13)


def stiff(t, y, k):
    return k * (np.cos(t) - y)


def test_with_nothing_tracked_scipy_does_everything(device):
    def crossing(t, y, k):
        return y[0]

    options = {"method": "BDF", "events": crossing, "jac": lambda t, y, k: [[-k]]}
    expected = scipy.integrate.solve_ivp(stiff, (0, 2), [1.0], args=(1e6,), **options)
    with tg.Graph():
        found = integrate.solve_ivp(stiff, (0, 2), double([1.0]), args=(double(1e6),), **options)
    assert (found.y.device, found.sol) == (device, None)
    assert_close(found.y, expected.y)
    assert_close(found.t_events[0], expected.t_events[0])
    assert_close(integrate.odeint(stiff, double([1.0]), [0, 2], (1e6,), tfirst=True)[-1], [math.cos(2)], 1e-5)


@pytest.mark.filterwarnings("ignore::scipy.integrate.ODEintWarning")
@pytest.mark.parametrize(
    ("solve", "error", "message"),
    [
        (lambda k: integrate.odeint(stiff, 1.0, [0, 2], (1e6 * k,), tfirst=True), RuntimeError, "is stiff"),
        (
            lambda k: integrate.odeint(pendulum, [1, 0], [0, 9], (k,), tfirst=True, mxstep=5),
            RuntimeError,
            "mxstep",
        ),
        (lambda k: integrate.solve_ivp(lambda t, y: k * y * y, (0, 2), [1.0]), RuntimeError, "solver failed"),
        (
            lambda k: integrate.solve_ivp(lambda t, y: k, (0, 2), [1.0], events=lambda t, y: 1),
            TypeError,
            "events",
        ),
        (
            lambda k: integrate.solve_ivp(lambda t, y: 1, (0, 2), [0.0], events=lambda t, y: y[0] - k),
            RuntimeError,
            "drop",
        ),
        (lambda k: integrate.odeint(lambda y, t: y, 1.0, [1.0, k]), ValueError, "instant"),
    ],
)
def test_solvers_refuse_what_they_would_get_wrong(solve, error, message):
    with pytest.raises(error, match=message), tg.Graph():
        solve(leaf(double(1.0)))
