import pickle

import numpy as np
import pytest
import scipy.stats

import tapegraph as tg
from tapegraph.scipy import stats
from tests.scipy.against_scipy import check, check_names, check_transforms, check_values, normal
from tests.support.helpers import INF, assert_close, value_and_gradients

X, LOC, SCALE = np.array([[0.1], [0.6]]), normal(3), np.array([0.5, 1.0, 2.0])
COV = np.array([[2.0, 9.0, 9.0], [0.3, 1.0, 9.0], [-0.2, 0.4, 1.5]])  # whose upper triangle is not read


def test_names():
    check_names(stats)


@pytest.mark.parametrize("name", ["pdf", "logpdf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf"])
def test_norm(name, device):
    check(stats, lambda m, x, loc, scale: getattr(m.norm, name)(x, loc, scale=scale), X, LOC, SCALE)
    check_values(stats, lambda m, loc, scale: getattr(m.norm(loc, scale=scale), name)(X), LOC, SCALE)
    check_values(stats, lambda m, x: getattr(m.norm(), name)(x), X.astype("float32"), tolerance=1e-6)
    check_values(stats, lambda m, scale: getattr(m.norm, name)(0.3, 0, scale), np.array([-1.0, 1.0]))


def test_norm_at_infinite_edges(device):
    check(stats, lambda m, loc, scale: m.norm.cdf([[-INF], [0.2], [INF]], loc, scale), LOC, SCALE)
    check(stats, lambda m, loc, scale: m.norm.pdf([[-INF], [0.2]], loc, scale), LOC, SCALE)
    check(stats, lambda m, x: m.norm.logsf(x), np.array([-50.0, 50.0]))


def test_a_bad_scale_has_no_gradient():
    assert np.isnan(value_and_gradients(lambda scale: stats.norm.logpdf(1, 0, scale), -1.0)[1].item())


@pytest.mark.parametrize("cov", [COV, SCALE, np.array(1.5)], ids=["matrix", "diagonal", "number"])
def test_multivariate_normal(cov, device):
    check(stats, lambda m, *given: m.multivariate_normal.logpdf(*given), normal(2, 3), LOC, cov)
    check(stats, lambda m, x, mean, cov: m.multivariate_normal(mean, cov=cov).pdf(x=x), LOC + 1, LOC, cov)


@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (2, 1, 3), (2, 2, 3)])
def test_multivariate_shapes(shape, device):
    check_values(stats, lambda m, x: m.multivariate_normal.logpdf(x, cov=COV), normal(*shape))
    if len(shape) < 2:
        check_values(stats, lambda m, x: m.multivariate_normal.logpdf(x, 0.5, 2), normal(*shape))


def test_a_singular_covariance_raises():
    with pytest.raises(np.linalg.LinAlgError):
        stats.multivariate_normal.logpdf(tg.zeros(2), cov=np.ones((2, 2)))
    with pytest.raises(TypeError, match="allow_singular"):
        tg.grad(lambda x: stats.multivariate_normal(cov=np.eye(2), allow_singular=True).pdf(x))(np.zeros(2))


def test_other_methods_run_in_scipy_unless_something_is_tracked(device):
    others = [
        lambda m, x: m.norm.entropy(0, x),
        lambda m, x: m.norm(x, 2).mean(),
        lambda m, x: m.norm(1, 2).interval(x / 4)[0],
        lambda m, x: m.multivariate_normal(x).mean,
    ]
    for other in others:
        assert_close(other(stats, tg.tensor(SCALE)), other(scipy.stats, SCALE))
        with pytest.raises(TypeError, match="not differentiated"):
            value_and_gradients(lambda x, other=other: other(stats, x), SCALE)


def test_a_frozen_distribution_keeps_its_random_state():
    ours, real = (m.multivariate_normal(LOC, seed=3) for m in (stats, scipy.stats))
    for _ in range(2):
        assert_close(ours.rvs(2), real.rvs(2))


def test_a_frozen_distribution_can_be_pickled():
    assert pickle.loads(pickle.dumps(stats.norm(1, 2))).cdf(1) == 0.5


def test_transforms(device):
    check_transforms(stats, lambda m, x, s: m.norm(1, s).logpdf(x) + m.norm.logcdf(x, 0, s), X, SCALE)
    check_transforms(
        stats, lambda m, x, cov: m.multivariate_normal.logpdf(x, cov=cov), LOC, COV, compiles=device == "cpu"
    )
