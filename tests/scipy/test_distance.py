import numpy as np
import pytest

import tapegraph as tg
from tapegraph.scipy import spatial
from tapegraph.scipy.spatial import distance
from tests.scipy.against_scipy import check, check_names, check_transforms, check_values, normal
from tests.support.helpers import assert_close, value_and_gradients

A, B, WEIGHTS = normal(4, 2), normal(3, 2), np.array([0.5, 2.0])
METRICS = [
    *[
        (name, {})
        for name in [
            "euclidean",
            "sqeuclidean",
            "cityblock",
            "chebyshev",
            "cosine",
            "seuclidean",
            "mahalanobis",
        ]
    ],
    *[("minkowski", {"p": p}) for p in (0.5, 1.5, 3, np.inf)],
]


def test_names():
    check_names(spatial)
    check_names(distance)


@pytest.mark.parametrize(("metric", "options"), METRICS, ids=str)
def test_metrics(metric, options, device):
    def case(m, a, b):
        return m.cdist(a, b, metric, **options), m.pdist(a, metric, **options)

    check(distance, case, A, B)
    check_values(distance, case, A.astype("float32"), B.astype("float32"), tolerance=1e-5)


@pytest.mark.parametrize(
    ("metric", "key"), [("eu", "w"), ("sqe", "w"), ("cb", "w"), ("se", "V"), ("mah", "VI")]
)
def test_weights_have_gradients(metric, key, device):
    weights = np.array([[2.0, 0.5], [-0.1, 1.0]]) if key == "VI" else WEIGHTS
    check(distance, lambda m, a, b, w: m.cdist(a, b, metric, **{key: w}), A, B, weights)


@pytest.mark.parametrize("metric", ["euclidean", "minkowski", "seuclidean", "mahalanobis", "cityblock"])
def test_a_distance_of_0_has_gradient_0(metric, device):
    _, of_all = value_and_gradients(lambda a: distance.cdist(a, a, metric), A)
    _, of_pairs = value_and_gradients(lambda a: distance.pdist(a, metric), A)
    assert np.isfinite(of_all.numpy()).all()
    if metric not in ("seuclidean", "mahalanobis"):  # whose defaults count each point twice in `cdist`
        assert_close(of_all, 2 * of_pairs)


@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine"])
def test_second_derivatives_where_points_coincide(metric, device):
    check(distance, lambda m, a, b: m.cdist(a, b, metric), A, A.copy())


def test_close_points_far_from_the_origin(device):
    _, ga = value_and_gradients(distance.pdist, 1e8 + np.array([[0, 0], [3, 4]]) / 1024)
    assert_close(ga, [[-0.6, -0.8], [0.6, 0.8]], 1e-14)


def test_blocks(monkeypatch, device):
    monkeypatch.setattr(distance, "_MAX_DIFFERENCES", 18)
    check(distance, lambda m, a, b, w: m.cdist(a, b, w=w), A, B, WEIGHTS)
    check_transforms(distance, lambda m, a: m.pdist(a), A)


@pytest.mark.parametrize("size", [0, 1, 6])
def test_squareform(size, device):
    check(distance, lambda m, x: (m.squareform(x), m.squareform(m.squareform(x))), normal(size))
    check_values(distance, lambda m, x: m.squareform(x, checks=False), normal(size, size))


def test_bad_input_raises():
    with pytest.raises(ValueError, match="distances"):
        distance.squareform(tg.ones(4))
    with pytest.raises(ValueError, match="rows of one length"):
        distance.cdist(tg.ones((2, 3)), tg.ones((2, 1)))
    with pytest.raises(TypeError, match="metric='canberra'"):
        value_and_gradients(lambda a: distance.pdist(a, "canberra"), A)


def test_transforms(device):
    check_transforms(distance, lambda m, a, b: (m.cdist(a, b), m.squareform(m.pdist(a, "cosine"))), A, B)
