"""The functions that we answer only for a tracked tensor, beside NumPy's values and finite differences."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.numpy import tracked_only
from tapegraph.utils.trees import leaves_of
from tests.support.helpers import assert_close, host, leaf

RNG = np.random.default_rng(0)
LINE, TALL, SQUARES = RNG.normal(size=9), RNG.normal(size=(9, 3)), RNG.normal(size=(2, 4, 4))
COMPLEX = SQUARES[0] + 1j * SQUARES[1]
STARTS = [0, 4, 1, 5, 5, 2, 7]

CASES = {
    "linalg.eig": (np.linalg.eig, SQUARES),
    "linalg.eig-real": (np.linalg.eig, np.diag([1.0, 3.0, 5.0]) + TALL[:3] / 9),
    "linalg.eig-complex": (np.linalg.eig, COMPLEX),
    "linalg.eigvals": (np.linalg.eigvals, SQUARES),
    "linalg.lstsq": (lambda a: np.linalg.lstsq(a, LINE), TALL),
    "linalg.lstsq-right": (lambda b: np.linalg.lstsq(TALL[::-1, :2] ** 2, b, rcond=-1), TALL),
    "linalg.lstsq-wide": (lambda a: np.linalg.lstsq(a.T, [a[1, 1], a[2, 0], a[0, 0]]), TALL),
    "linalg.lstsq-rank": (lambda a: np.linalg.lstsq(a[:, [0, 1, 0]], LINE)[:3], TALL),
    "linalg.lstsq-cut": (lambda a: np.linalg.lstsq(a * [1, 1, 0.01], LINE, 0.1), TALL),
    "linalg.lstsq-complex": (lambda a: np.linalg.lstsq(a[:, :2], a[:, 2:]), COMPLEX),
    "polyfit": (lambda a: np.polyfit(a[:, 0], a[:, 1], 2, w=a[:, 2], cov=True), TALL),
    "polyfit-full": (lambda y: np.polyfit(range(9), y, 3, full=True), TALL),
    "polyfit-unscaled": (lambda x: np.polyfit(x, TALL, 1, cov="unscaled"), LINE),
    "ediff1d": (lambda a: np.ediff1d(a, to_begin=a[0, 0], to_end=[1, 2]), TALL),
    "geomspace": (lambda x: np.geomspace(x[0] ** 2, x[1:3] ** 2, 4), LINE),
    "partition": (lambda x: np.partition(x, 4)[4], LINE),
    "real_if_close": (lambda x: np.real_if_close(x + 1e-20j), LINE),
    "vander": (np.vander, np.array([0.0, 1.5, -2.0])),
    "vander-rising": (lambda x: [np.vander(x, n, True) for n in (0, 1, 4)], LINE),
    "logspace": (lambda x: np.logspace(x[0], 2, 5), LINE),
    "logspace-axis": (lambda x: np.logspace(x[:3], 1, 4, False, x[3:5, None] ** 2 + 1, axis=1), LINE),
    "logspace-base": (lambda x: np.logspace(0, 1, 3, base=x[0] ** 2), LINE),
    "piecewise": (lambda x: np.piecewise(x, [x > 0, x > 1], [np.sqrt, 2.0, np.sin]), LINE),
    "piecewise-one": (lambda x: np.piecewise(x, x > 0, [lambda v, k: k * v**2], x[0]), LINE),
    "piecewise-rows": (lambda x: np.piecewise(x, [x[:, 0] > 0], [np.sin, np.exp]), TALL),
    "piecewise-0d": (lambda x: np.piecewise(x[0], [x[0] > 9, x[0] < 9], [np.sin, np.exp]), LINE),
    "histogram": (lambda w: np.histogram(LINE, 3, (-0.6, 1), weights=w), LINE[::-1].copy()),
    "histogram-density": (lambda a: np.histogram(a, 4, weights=a**2, density=True), TALL),
    "histogram-bins": (lambda x: np.histogram(LINE, np.sort(x[:4]) + 0.01, None, True, x**2), LINE),
    **{
        f"{name}.reduceat": (lambda x, name=name: getattr(np, name).reduceat(x, STARTS), TALL)
        for name in ("add", "multiply", "maximum", "minimum", "logaddexp")
    },
    "add.reduceat-axis": (lambda x: [np.add.reduceat(x, at, axis=-1) for at in ([2, 0], [])], TALL),
}


def test_each_has_a_case():
    assert {"np." + name.partition("-")[0] for name in CASES} == set(tracked_only.BY_NAME)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("is_single", [False, True])
def test_values_are_numpys(name, is_single, device):
    f, x = CASES[name]
    x = x.astype("F" if x.dtype.kind == "c" else "f") if is_single else x
    with tg.Graph():
        got = f(tg.tensor(x, x.dtype, requires_grad=True))
    for ours, theirs in zip(leaves_of(got), leaves_of(f(x)), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        assert np.result_type(ours) == np.result_type(theirs)
        assert np.allclose(host(ours), theirs, 1e-5 if is_single else 1e-10, 1e-6 if is_single else 1e-12)


@pytest.mark.parametrize("name", CASES)
def test_two_derivatives_are_those_of_finite_differences(name, device):
    f, x = CASES[name]
    direction = np.cos(np.arange(x.size)).reshape(x.shape) * (1 + 2j if x.dtype.kind == "c" else 1)

    def loss(x):
        parts = [
            y * (1 - 0.5j) * np.sin(1 + np.arange(np.size(y))).reshape(np.shape(y)) for y in leaves_of(f(x))
        ]
        return sum(np.sum(np.sin(np.real(y))) for y in parts)

    def slope(x):
        return np.sum(np.real(np.conj(tg.grad(loss)(x)) * direction))

    for g in loss, slope:
        expected = (g(x + 1e-7 * direction) - g(x - 1e-7 * direction)) / 2e-7
        got = host(tg.grad(g)(tg.tensor(x, x.dtype)))
        assert_close(np.sum(np.real(np.conj(got) * direction)), expected, 1e-5)


def test_untracked_tensors_give_numpys_arrays(device):
    assert all(type(y) is np.ndarray for y in np.linalg.eig(tg.tensor(SQUARES)))


def test_a_fit_to_many_points_makes_no_square_of_them():
    x = np.linspace(0, 1, 300_000)  # whose square would take 720 GB
    slope = tg.grad(lambda x: np.polyfit(x, 3 * x**2, 2)[0])(x)
    assert abs(slope).max() < 1e-10  # the parabola is the same wherever its points are
    assert_close(tg.grad(lambda a: np.linalg.pinv(a) @ x @ [1])(x[:, None]), -x[:, None] / (x @ x))


@pytest.mark.parametrize(
    "f, error, words",
    [
        (lambda x: np.histogram(x), TypeError, "counts have no gradient"),
        (lambda x: np.histogram(x, weights=[1.0]), ValueError, "expected weights of shape"),
        (lambda x: np.add.reduceat(x, [0, 9]), IndexError, "from 0 to 8, got 9"),
        (lambda x: np.subtract.reduceat(x, [0]), TypeError, "would drop the gradient"),
        (lambda x: np.linalg.lstsq(TALL[1:], x), np.linalg.LinAlgError, "expected shapes"),
        (lambda x: np.piecewise(x, [x > 0], [1, 2, 3]), ValueError, "1 or 2 functions, got 3"),
        (lambda x: np.polyfit(x, LINE[1:], 1), TypeError, "expected x of shape"),
        (lambda x: np.vander(x[None]), ValueError, "expected a vector"),
    ],
)
def test_bad_input(f, error, words):
    with tg.Graph(), pytest.raises(error, match=words):
        f(leaf(LINE))


@pytest.mark.parametrize("a", [[[1, 1], [0, 1]], np.eye(3, k=1), [[1, 1, 0], [0, 1, 0], [0, 0, 1e9]]])
def test_a_defective_matrix_has_no_gradient(a, device):
    with pytest.raises(RuntimeError, match="eigenvectors are dependent"):
        tg.grad(lambda a: np.sum(np.linalg.eigvals(a).real ** 2))(tg.tensor(a, "float64"))


@pytest.mark.parametrize("degree, tolerance", [(2, 1e-8), (3, 1e-6), (4, 1e-3)])
def test_a_trend_over_years_has_the_gradient_of_one_about_0(degree, tolerance, device):
    years = np.arange(2000.0, 2021)

    def fitted(x):
        return np.polyval(np.polyfit(x, np.sin(years / 5), degree), x)[3]

    centred = years - 2010
    expected = [(fitted(centred + step) - fitted(centred - step)) / 2e-5 for step in 1e-5 * np.eye(21)]
    assert abs(host(tg.grad(fitted)(tg.tensor(years, "float64"))) - expected).max() < tolerance


def test_a_fit_of_a_high_degree_keeps_its_digits(device):
    x = np.linspace(0, 1, 50)
    with tg.Graph():
        coefficients = np.polyfit(x, leaf(np.exp(x)), 14)
    assert abs(np.polyval(host(coefficients), x) - np.exp(x)).max() < 1e-11


def test_a_repeated_eigenvalue_gives_first_derivatives_and_refuses_second(device):
    chain = tg.tensor(np.full((3, 3), 0.1) + 0.7 * np.eye(3), "float64")

    def squares(a):
        return np.sum(np.linalg.eigvals(a) ** 2).real

    assert_close(tg.grad(squares)(chain), 2 * host(chain).T)
    for derivative in tg.hessian(squares), tg.grad(lambda a: np.linalg.eig(a)[1].real.sum()):
        with pytest.raises(RuntimeError, match="an eigenvalue repeats"):
            derivative(chain)


def test_a_badly_scaled_matrix_is_not_defective(device):
    def largest(polynomial):
        companion = np.concatenate([-polynomial[None], np.eye(3, 4)])
        return np.max(abs(np.linalg.eigvals(companion)))

    gradient = tg.grad(largest)(tg.tensor(np.poly([1e3, 2e3, 3e3, 4e3])[1:], "float64"))
    assert np.allclose(host(gradient), -(4e3 ** np.arange(3, -1, -1)) / 6e9, 1e-8, 0)


def test_reduceat_takes_its_arguments_by_name():
    slope = tg.grad(lambda x: np.add.reduceat(array=x, indices=[1, 3]) @ [2, 5])(np.ones(4))
    assert slope.tolist() == [0, 2, 2, 5]


def test_those_that_read_no_values_can_be_compiled(device):
    def f(x):
        return np.add.reduceat(np.vander(x, 3), [0, 4]) * np.logspace(x[0], 1, 3)

    compiled = tg.compile(f)
    for _ in range(3):
        assert_close(compiled(tg.tensor(LINE, "float64")), f(LINE))
