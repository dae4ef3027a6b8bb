"""Habits of NumPy code that a tensor could silently get wrong, against plain NumPy and finite differences."""

import cmath
import copy
import io
import math
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import tapegraph as tg
from tests.support.helpers import assert_close, host

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "error::UserWarning")

X = np.array([0.7, 1.3, 2.1, 0.4])
W = np.array([[1.0, 2.0], [3.0, 5.0]])
M, H = W.view(np.matrix), sp.csr_matrix(W)


def sparse(x):
    return sp.csr_matrix((x * 1, ([0, 0, 1, 1], [0, 1, 0, 1])))


def riccati(x):
    A, P = np.matrix([[x[0], 0.1], [0, 0.5]]), np.asmatrix(np.eye(2))
    for _ in range(2):
        P = A.T * P * A - P * M * (M.T * P * M + np.eye(2)).I * P + np.diag(x[2:])
    return P**2 + P[0].sum(1) + np.exp(P[:, 1]).T * P


def matrix_in_place(x):
    D = alias = sparse(x).todense()
    D *= D
    D[0] += 1
    return alias


def scaled_sparse(x):
    A = sparse(x)
    B, data = A.T, A.data
    A *= x[0]
    return B @ data[:2]


def shuffled(make):
    def f(x):
        a = np.arange(8.0).reshape(4, 2) * x[:2]
        make().shuffle(a)
        return a

    return f


def seeded():
    np.random.seed(0)  # noqa: NPY002
    return np.random


def noise(x):
    rng = np.random.default_rng(0)
    z = rng.standard_normal(4)
    z += x
    return z * rng.normal(x[0], x[1], 4) + rng.uniform(x, 3) + rng.lognormal(0, x[3]) + rng.exponential(x)


def kalman_step(x):
    state = np.array([[1, 1], [0, 1]]).dot(np.ones(2))
    state += [x[0], x[1]]
    return np.array([[1, 0], [2, 1]]).dot(state)


def deep_copy(x):
    state = {"u": x * 2}
    saved, shallow = copy.deepcopy(state), copy.copy(state["u"])
    state["u"] += 1
    return saved["u"] * state["u"] * shallow


def printed(x):
    np.savetxt(text := io.StringIO(), x)
    assert "%.1f %g" % (x[0], x[1]) == "0.7 1.3" and text.getvalue().startswith(("6.9", "7.0"))  # noqa: UP031
    return x * len(np.array2string(x, precision=1))


def guarded_logarithm(x):
    try:
        return math.log(x[0] - 1)
    except ValueError:
        return x[1]


IDIOMS = [
    lambda x: M * np.diag(x[:2]),
    lambda x: np.diag(x[:2]) * M,
    lambda x: (M * x[0]) * (x[1] + M),
    lambda x: (x.reshape(2, 2) - M) ** 2,
    lambda x: np.asarray(H * x[np.newaxis, :2].T / H.sum(1))[:, 0] * x[2:],
    lambda x: np.asarray(sparse(x).todense()) ** 2 * W,
    lambda x: W * sparse(x).todense() * sparse(x).sum(1),
    lambda x: (sparse(x) * M) * M + np.multiply(sparse(x) - W, W) * W,
    lambda x: np.linalg.inv(sparse(x).todense()) * np.linalg.solve(M, x[:2, None]),
    riccati,
    matrix_in_place,
    scaled_sparse,
    lambda x: math.prod(x.tolist()) + x.reshape(2, 2).tolist()[1][0] + x.sum().item() * x[:1].item(),
    lambda x: (
        x * len(set(np.array([1.0, 1.0, 2.0]))) * {0.5: 2}[np.linspace(0, 1, 3)[1]] * {2: 3}[x.argmax()]
    ),
    shuffled(lambda: np.random.default_rng(0)),
    shuffled(lambda: np.random.RandomState(1)),
    shuffled(seeded),
    noise,
    lambda x: seeded().normal(x, 2) * seeded().permutation(x),
    lambda x: np.eye(3) @ [x[0], x[1], 1] + ([x[0], 2, x[2]] - x[1:]) + np.eye(3).dot([x[3], 0, 1]),
    kalman_step,
    deep_copy,
    printed,
    lambda x: (cmath.exp(-0.5j * x[0]) * cmath.sqrt(-x[1]) * cmath.rect(x[2], x[3])).imag,
    lambda x: cmath.phase(x[0] + 1j) * cmath.polar(x[1] - 2j)[0],
]


def scalar(f):
    def total(x):
        y = np.asarray(f(x)).ravel()
        return y @ np.cos(np.arange(len(y)))

    return total


def check(f, x):
    value, gradient = tg.value_and_grad(tg.differentiable(f))(x)
    assert_close(value, f(X), 1e-12)
    assert_close(host(gradient), [(f(X + h) - f(X - h)) / 2e-6 for h in 1e-6 * np.eye(4)], 1e-7)


@pytest.mark.parametrize("f", IDIOMS)
def test_the_value_is_numpys_and_so_is_the_slope(f, device):
    check(scalar(f), tg.tensor(X).data)


def test_on_a_cpu_math_raises_outside_its_domain():
    check(guarded_logarithm, X)


def test_a_loss_may_be_a_matrix():
    gradient = tg.grad(tg.differentiable(lambda x: np.matrix(x[:2]) * M * np.matrix(x[:2]).T))(X)
    assert_close(gradient[:2], (W + W.T) @ X[:2])


def test_a_matrix_that_is_an_argument_stays_one():
    assert tg.grad(tg.differentiable(lambda x, m: (m * x[:2, None])[0, 0]))(X, M).tolist() == [1, 2, 0, 0]
    with pytest.raises(TypeError, match="asmatrix"):
        tg.grad(tg.differentiable(np.sum))(M)


def test_scipys_own_matrix_cannot_be_scaled_in_place():
    def f(x):
        A = sp.eye(2, format="csr")
        A *= x[0]

    with pytest.raises(TypeError, match=r"A = A \* x"):
        tg.grad(tg.differentiable(f))(X)


def test_a_refusal_that_the_program_catches_gives_a_warning():
    def f(x):
        try:
            return scipy.linalg.sqrtm(np.diag(x)).sum()
        except Exception:
            return 1e10

    with pytest.warns(UserWarning, match="caught.*sqrtm is not differentiated"):
        tg.grad(tg.differentiable(f))(X)


@pytest.mark.parametrize("view", [np.ma.array, lambda b: np.lib.stride_tricks.as_strided(b, (2,), (16,))])
def test_a_write_under_a_librarys_raw_view_gives_a_warning(view, backend):
    def f(x, keeps):
        buffer = np.zeros(4)
        kept = view(buffer) if keeps else view(buffer).sum()
        buffer[:] = x
        return kept.sum() + buffer.sum()

    tg.grad(tg.differentiable(f))(tg.tensor(X).data, False)
    with pytest.warns(UserWarning, match="still holds a raw view"):
        tg.grad(tg.differentiable(f))(tg.tensor(X).data, True)


def test_a_mock_is_honoured_while_it_lasts():
    slope = tg.grad(tg.differentiable(lambda x: x @ np.hamming(4)))
    assert_close(slope(X), np.hamming(4))
    with mock.patch("numpy.hamming", lambda n: np.full(n, 7.0)):
        assert slope(X).tolist() == [7] * 4
    assert_close(slope(X), np.hamming(4))


def test_a_compiled_step_cannot_write_through_a_constants_array():
    def f(x):
        constant = tg.zeros(4, "float64")
        np.asarray(constant)[0] = 3
        return x + constant

    with pytest.raises(ValueError, match="read-only"):
        tg.compile(f)(X)
