import math

import numpy as np
import pytest
import scipy.special

import tapegraph as tg
from tapegraph.scipy import special
from tests.scipy.against_scipy import check, check_names, check_transforms, check_values, normal
from tests.support.helpers import INF, assert_close

ANY, POSITIVE, UNIT = np.array([-2.3, -0.4, 0.3, 1.7]), np.array([0.4, 1.3, 5.2]), np.array([0.1, 0.5, 0.8])
WITH_0, COMPLEX = np.array([-2.3, 0, 0.3, 1.7]), np.array([0.4 + 0.7j, -1.2 + 0.3j, 1.5 - 0.8j])

ONE_ARGUMENT = {
    **dict.fromkeys(
        [
            "erf",
            "erfc",
            "erfcx",
            "erfi",
            "ndtr",
            "log_ndtr",
            "dawsn",
            "wofz",
            "expit",
            "log_expit",
            "j0",
            "j1",
            "i0",
            "i1",
        ],
        WITH_0,
    ),
    **dict.fromkeys(["gamma", "gammaln", "digamma", "psi", "i0e", "i1e"], ANY),
    **dict.fromkeys(["loggamma", "y0", "y1", "k0", "k1", "k0e", "k1e", "entr"], POSITIVE),
    **dict.fromkeys(["erfinv", "erfcinv", "ndtri", "logit"], UNIT),
    "rgamma": np.array([-2, -1.4, 0, 0.5, 3]),
}
WITH_AN_ORDER = {
    **dict.fromkeys(["jv", "jn", "iv"], ([0, 1, 2, -3], WITH_0)),
    **dict.fromkeys(["yv", "kv", "kve", "hankel1", "hankel2"], ([0, 1, 2.5, -0.3], POSITIVE)),
    **dict.fromkeys(["yn", "kn", "spherical_jn"], ([0, 1, 3], POSITIVE)),
    **dict.fromkeys(["gammainc", "gammaincc"], ([0.5, 1, 3.2], POSITIVE)),
    "ive": ([0, 1, 2], ANY),
    "polygamma": ([0, 1, 2], ANY),
}


def slope(f, x, dtype="float64"):
    return tg.grad(lambda x: f(x).real.sum())(tg.tensor(x, dtype))


def test_names():
    check_names(special)
    assert special.UFUNCS[scipy.special.digamma] is special.digamma is special.psi
    assert all(getattr(special, ufunc.__name__) is ours for ufunc, ours in special.UFUNCS.items())


@pytest.mark.parametrize("name", ONE_ARGUMENT)
def test_functions_of_one_argument(name, device):
    check(special, lambda m, x: getattr(m, name)(x), ONE_ARGUMENT[name])


@pytest.mark.parametrize("name", WITH_AN_ORDER)
def test_functions_with_an_order(name, device):
    orders, x = WITH_AN_ORDER[name]
    check(special, lambda m, x: getattr(m, name)(np.array(orders)[:, None], x), x)
    with pytest.raises(TypeError, match="tracked first argument"):
        slope(lambda v: getattr(special, name)(v, 1.0), 2.0)


@pytest.mark.parametrize("name", ["beta", "betaln", "xlogy", "xlog1py"])
def test_functions_of_two_arguments(name, device):
    check(special, lambda m, a, b: getattr(m, name)(a, b), POSITIVE[:2, None], UNIT)


@pytest.mark.parametrize("name", ["erf", "erfc", "erfcx", "erfi", "ndtr", "log_ndtr", "dawsn", "wofz"])
def test_complex_error_functions(name, device):
    check(special, lambda m, z: getattr(m, name)(z), COMPLEX)


@pytest.mark.parametrize(
    "name", ["jv", "yv", "iv", "kv", "kve", "hankel1", "spherical_jn", "xlogy", "xlog1py"]
)
def test_complex_second_arguments(name, device):
    check(special, lambda m, z: getattr(m, name)(2, z), COMPLEX)


@pytest.mark.parametrize("name", ["gamma", "loggamma", "rgamma"])
def test_the_complex_gamma_family_has_one_derivative(name):
    check(special, lambda m, z: getattr(m, name)(z), COMPLEX, order=1)
    with pytest.raises(TypeError, match="no derivative for complex"):
        check(special, lambda m, z: getattr(m, name)(z), COMPLEX)


def test_third_derivatives():
    check(special, lambda m, x: m.gammaln(x) * m.j1(x) + m.log_ndtr(-x) + m.rgamma(-x), POSITIVE, order=3)


def test_the_derivative_of_spherical_jn(device):
    check(special, lambda m, x: m.spherical_jn([[0], [1], [2]], x, derivative=True), POSITIVE)
    assert_close(slope(lambda x: special.spherical_jn([0, 1, 2], x), [0, 0, 0]), [0, 1 / 3, 0])


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
def test_dtypes_are_scipys(dtype, device):
    def case(m, x):
        mixed = m.xlogy(2, x), m.xlogy(np.float64(2), x), m.jv(1, x), m.polygamma(1, x), m.spherical_jn(1, x)
        return m.erf(x), m.expit(x), m.gammaln(x), m.wofz(x), m.erfc(x[0]), *mixed

    check_values(special, case, np.array([1, 2, 3], dtype), tolerance=1e-5)


def test_slopes_far_out_keep_their_digits(device):
    far, root_pi = 1e9, math.sqrt(math.pi)
    assert_close(slope(special.log_ndtr, -far), far, 1e-12)
    assert_close(slope(special.erfcx, far), -1 / root_pi / far**2, 1e-12)
    assert_close(slope(special.dawsn, -far), -0.5 / far**2, 1e-12)
    assert_close(slope(lambda x: special.wofz(x + 1j) * 1j, far), 1 / root_pi / far**2, 1e-12)
    assert_close(slope(special.i0e, 1e5, "float32"), -0.5 / math.sqrt(2 * math.pi) * 1e5**-1.5, 1e-4)
    assert_close(tg.hessian(special.log_ndtr)(tg.tensor(-far, "float64")), -1, 1e-12)
    assert_close(tg.hessian(special.log_ndtr)(tg.tensor(50.0, "float64")), 0)
    for f in special.erfcx, special.dawsn, lambda x: special.wofz(x + 0.5j) * (1 + 1j):
        assert_close(slope(f, 100 + 1e-9), slope(f, 99.99) * (99.99 / 100) ** 2, 1e-5)  # across the switch


def test_slopes_at_the_edges(device):
    assert_close(slope(lambda y: special.xlogy([0, 0, 2], y), [0, 3, 4]), [0, 0, 0.5])
    assert_close(slope(lambda y: special.xlog1py(0, y), -1.0), 0)
    assert_close(slope(lambda x: special.gammainc([1, 2, 2], x), [0, 0, INF]), [1, 0, 0])
    assert_close(slope(special.i1e, 0.0), 0.5)
    assert_close(slope(lambda x: special.ive([0, 1, 2], x), [0, 0, 0]), [0, 0.5, 0])
    check(special, lambda m, x, y: m.xlogy(x, y), np.zeros(3), POSITIVE)


@pytest.mark.parametrize("axis", [None, 1, (0, -1)])
def test_reductions(axis, device):
    a, b = normal(2, 3, 2), np.array([[1.0, 0.0], [2.0, 0.5], [0.0, 1.5]])
    check(special, lambda m, a: (m.softmax(a, axis), m.log_softmax(a, axis), m.logsumexp(a, axis)), a)
    check(special, lambda m, a, b: m.logsumexp(a, axis, b, keepdims=True), a, b)
    check(special, lambda m, a, b: m.logsumexp(a, axis, b, return_sign=True), a, b - 1.2)


def test_logsumexp_in_other_dtypes(device):
    check(special, lambda m, z: (m.logsumexp(z), m.logsumexp(z, return_sign=True)), COMPLEX)
    check_values(special, lambda m, a: (m.logsumexp(a), m.logsumexp(a, b=2), m.softmax(a)), np.arange(3))
    check_values(special, lambda m, a: (m.logsumexp(a), m.softmax(a)), ANY.astype("float32"), tolerance=1e-6)


def test_logsumexp_ignores_terms_of_weight_0(device):
    a, b = [1000, -INF, -1000, -1000, INF], [0, 1, 1, 3, 0]
    assert_close(special.logsumexp(tg.tensor(a, "float64"), b=b), math.log(4) - 1000, 1e-14)
    assert_close(slope(lambda a: special.logsumexp(a, b=b), a), [0, 0, 0.25, 0.75, 0])


def test_what_is_lacking_runs_in_scipy_or_raises(device):
    for f in special.zeta, lambda x: special.ive(1, x + 1j), lambda x: special.erf(x, dtype="float32"):
        assert_close(f(tg.tensor(2.0, "float64")), f(np.float64(2)))
        with pytest.raises(TypeError, match="not differentiated"):
            slope(f, 2.0)


def test_a_later_write_does_not_spoil_the_gradient():
    def f(x):
        y = special.gamma(x := x.copy())
        total = y.sum()
        x[0], y[0] = 9, 9
        return total

    assert_close(slope(f, POSITIVE), slope(special.gamma, POSITIVE))


def test_transforms(device):
    def case(m, x):
        return m.erf(x) * m.gammaln(x) + m.log_ndtr(x) + m.xlogy(2, x), m.logsumexp(x, b=x), m.softmax(x)

    check_transforms(special, case, POSITIVE)
    check_transforms(special, lambda m, x: m.jv(2, x), POSITIVE, compiles=device == "cpu")
