"""`tg.strong_zero`."""

import numpy as np
import pytest
import scipy.special

import tapegraph as tg
from tests.support.helpers import assert_close, assert_equal

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


def root(x):
    return np.sum(np.where(x > 0, np.sqrt(x), 0))


def coulomb(x):
    r = np.sqrt(np.sum((x[:, None] - x) ** 2, -1))
    return np.sum(np.where(np.eye(len(x), dtype=bool), 0, 1 / r)) / 2


def by_pairs(x):
    i, j = np.triu_indices(len(x), 1)
    return np.sum(1 / np.linalg.norm(x[i] - x[j], axis=1))


WAYS = {
    "plain": tg.grad,
    "compiled": lambda f: tg.compile(tg.grad(f)),
    "checkpointed": lambda f: tg.grad(lambda x: tg.checkpoint(f, x)),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_unused_branch_gives_0(way, backend):
    x = tg.tensor([-1.0, 0.0, 4.0])
    assert_equal(WAYS[way](tg.strong_zero()(root))(x), [0, 0, 0.25])
    assert tg.isnan(WAYS[way](root)(x)).tolist() == [True, True, False]


def test_it_reaches_the_second_run_of_a_checkpoint_inside():
    assert_equal(tg.grad(tg.strong_zero()(lambda x: tg.checkpoint(root, x)))(np.array([0.0, 4.0])), [0, 0.25])


def test_a_fused_function(backend):
    fused = tg.fuse(lambda x: tg.where(x > 0, tg.sqrt(x), 0))
    f, x = lambda x: fused(x).sum(), tg.tensor([0.0, 4.0])
    assert tg.isnan(tg.grad(f)(x)).tolist() == [True, False]
    assert_equal(tg.grad(tg.strong_zero()(f))(x), [0, 0.25])


@pytest.mark.parametrize("transform", [tg.grad, tg.hessian])
def test_a_pair_matrixs_diagonal(transform, device):
    x = tg.tensor(np.random.default_rng(0).normal(size=(3, 2)))
    assert_close(transform(tg.strong_zero()(coulomb))(x), transform(by_pairs)(x), 1e-12)


def test_a_gradient_that_happens_to_be_0_keeps_its_own_derivative():
    f = tg.strong_zero()(lambda x: (np.exp(x) - 1) ** 2)  # at 0, exp's incoming gradient is 0
    assert tg.grad(tg.grad(f))(np.float64(0)) == 2


def test_scipys_special_functions(device):
    f = tg.strong_zero()(lambda x: np.where(x > 0, scipy.special.gammaln(x), 0).sum())
    assert_close(tg.grad(f)(tg.tensor([0.0, 1.0, -1.0])), [0, -np.euler_gamma, 0])


def test_a_used_infinity_stays():
    assert tg.grad(tg.strong_zero()(np.sqrt))(np.float64(0)) == np.inf


def test_only_ops_inside_are_changed():
    def f(x):
        y = np.sqrt(x)
        with tg.strong_zero():
            return np.where(x > 0, y, 0)

    assert np.isnan(tg.grad(f)(np.float64(0)))


@pytest.mark.parametrize(
    "f", [np.log, np.reciprocal, np.cbrt, lambda x: x**0.5, lambda x: x * np.inf, lambda x: np.arccos(1 + x)]
)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_each_kind_of_rule(f, dtype, device):
    masked = tg.strong_zero()(lambda x: np.where(x != 0, f(x), x).sum())
    assert_equal(tg.grad(masked)(tg.zeros(2, dtype)), [1, 1])
