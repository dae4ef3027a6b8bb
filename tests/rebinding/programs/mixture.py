"""The likelihood of a mixture of normal distributions, with a prior on its weights."""

import numpy as np
import scipy

data = np.random.default_rng(0).normal(size=20) + np.repeat([-2, 2], 10)


def loss(theta):
    theta = np.atleast_1d(np.array(theta, dtype=float))
    weights = scipy.special.softmax(np.r_[0, theta[0]])
    table = np.zeros((len(data), 2))
    for k, (mean, log_scale) in enumerate(theta[1:5].reshape(2, 2)):
        table[:, k] = np.log(weights[k]) + scipy.stats.norm.logpdf(data, mean, np.exp(log_scale))
    alpha = theta[5]
    assert np.isscalar(alpha)
    prior = scipy.special.xlogy(alpha - 1, weights).sum() - scipy.special.betaln(alpha, alpha)
    return -scipy.special.logsumexp(table, axis=1).sum() - prior


START = np.array([0.2, -1.5, 0.1, 1.7, -0.2, 2.5])
