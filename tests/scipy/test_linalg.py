import numpy as np
import pytest
import scipy.linalg

import tapegraph as tg
from tapegraph.scipy import linalg
from tests.scipy.against_scipy import check, check_names, check_transforms, check_values, normal
from tests.support.helpers import NAN, assert_close, value_and_gradients

both_fields = pytest.mark.parametrize("dtype", ["float64", "complex128"])
both_triangles = pytest.mark.parametrize("lower", [False, True])


def dominant(dtype="float64", seed=0):
    """Either triangle gives a positive definite matrix, and not the same one."""
    a = normal(4, 4, dtype=dtype, seed=seed)
    np.fill_diagonal(a, [7, 8, 9, 10])
    return a


def test_names():
    check_names(linalg)


@both_fields
@both_triangles
def test_a_cholesky_factor_is_used_directly_and_through_its_solve(lower, dtype, device):
    def case(m, a, b):
        factor = m.cho_factor(a, lower)
        return (
            m.cholesky(a, lower),
            factor[0].diagonal(),
            m.cho_solve(factor, b),
            m.cho_solve((a, lower), b[:, 0]),
        )

    check(linalg, case, dominant(dtype), normal(4, 2, dtype=dtype))


@both_fields
@pytest.mark.parametrize("trans", [0, 1, 2])
def test_lu_factors_are_used_directly_and_through_their_solve(trans, dtype, device):
    def case(m, a, b):
        factors = m.lu_factor(a)
        return factors, m.lu_solve(factors, b, trans)

    check(linalg, case, dominant(dtype)[[2, 0, 3, 1]], normal(4, dtype=dtype))


def test_scipys_own_factors_serve_a_tracked_right_hand_side(device):
    lu, cho = scipy.linalg.lu_factor(normal(4, 4)), scipy.linalg.cho_factor(dominant())
    check(linalg, lambda m, b: (m.lu_solve(lu, b), m.cho_solve(cho, b)), normal(4, 2, dtype="complex128"))


@both_triangles
@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("trans", [0, "T", 2])
def test_solve_triangular(trans, unit, lower, device):
    a, b = dominant("complex128") + 1j, normal(4, 2)
    check(linalg, lambda m, a, b: m.solve_triangular(a, b, trans, lower, unit), a, b)


@both_fields
@pytest.mark.parametrize("bands", [(1, 1), (2, 1), (0, 2), (0, 0), (5, 1)])
def test_solve_banded(bands, dtype, device):
    ab = normal(sum(bands) + 1, 4, dtype=dtype)
    ab[bands[1]] += 5
    check(linalg, lambda m, ab, b: m.solve_banded(bands, ab, b), ab, normal(4, 2, dtype=dtype))


@both_fields
@both_triangles
@pytest.mark.parametrize("rows", [2, 3])
def test_solveh_banded(rows, lower, dtype, device):
    ab = normal(rows, 4, dtype=dtype)
    ab[0 if lower else -1] = 8
    check(linalg, lambda m, ab, b: m.solveh_banded(ab, b, lower=lower), ab, normal(4, dtype=dtype))


def test_elements_that_are_not_read_may_hold_anything(device):
    cases = [
        (lambda a: linalg.solve_banded((1, 1), a, [1, 2]), [[NAN, 1], [4, 4], [1, NAN]]),
        (lambda a: linalg.solveh_banded(a, [1, 2]), [[NAN, 1], [4, 4]]),
        (lambda a: linalg.cho_solve((a, True), [1, 2]), [[2, NAN], [1, 3]]),
        (lambda a: linalg.solve(a, [1, 2], assume_a="pos"), [[2, 1], [NAN, 3]]),
    ]
    for f, a in cases:
        _, ga = value_and_gradients(f, a)
        assert np.isfinite(ga.numpy()).all() and not ga.numpy()[np.isnan(a)].any()


def test_solve_banded_with_one_unknown():
    assert_close(linalg.solve_banded((1, 0), tg.tensor([[2.0], [NAN]]), [3.0]), [1.5])


@both_fields
@both_triangles
@pytest.mark.parametrize("assume_a", ["gen", "sym", "her", "pos"])
def test_solve(assume_a, lower, dtype, device):
    check(linalg, lambda m, a, b: m.solve(a, b, lower, assume_a=assume_a), dominant(dtype), normal(4))


@pytest.mark.skipif(scipy.__version__ < "1.17", reason="these options are newer")
@pytest.mark.parametrize(
    "assume_a", ["diagonal", "upper triangular", "lower triangular", "tridiagonal", "sym"]
)
def test_newer_structures(assume_a):
    a, b = np.stack([dominant(), dominant(seed=1)]), normal(4, 2)
    check(linalg, lambda m, a, b: m.solve(a, b, assume_a=assume_a, transposed=True), a, b, order=1)
    if assume_a == "sym":  # for the others, SciPy returns the unread elements among its own
        check(linalg, lambda m, a: m.inv(a, assume_a=assume_a), a, order=1)


@both_fields
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (2, 2, 2)])
def test_expm(shape, dtype, device):
    check(linalg, lambda m, a: m.expm(a), normal(*shape, dtype=dtype))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("diagonal", [[0, 0], [-9, -9 - 1e-14], [-2000, -1]])
def test_expm_at_a_diagonal_matrix(diagonal, scale, device):
    _, ga = value_and_gradients(lambda a: linalg.expm(a) * scale, np.diag(np.array(diagonal, float)))
    (p, q), gap = np.exp(diagonal), diagonal[1] - diagonal[0]
    between = (q - p) / gap if gap > 1 else p
    assert_close(ga, scale * np.array([[p, between], [between, q]]), 1e-11)


@both_fields
def test_respellings(dtype, device):
    def case(m, a):
        u, s, vh = m.svd(a[:3], full_matrices=False)
        norms = m.norm(a), m.norm(a[0], 3), m.norm(a, 1), m.norm(a, axis=0, keepdims=True)
        return (
            m.inv(a),
            m.det(a),
            u * s @ vh,
            m.svdvals(a),
            m.pinv(a[:3]),
            m.solve(a.real, a[0].real, transposed=True),
            *norms,
        )

    check(linalg, case, normal(4, 4, dtype=dtype))


@both_fields
@both_triangles
def test_eigh(lower, dtype, device):
    def case(m, a, b):
        found = m.eigh(a, lower=lower), m.eigh(a, b, lower=lower, subset_by_index=[1, 2])
        return [(w, v @ (w[:, None] * v.conj().T)) for w, v in found], m.eigvalsh(a, b, lower=lower)

    check(linalg, case, dominant(dtype) - 8 * np.eye(4), dominant(dtype, 1))


@pytest.mark.parametrize("driver", [None, "gelsy"])
@pytest.mark.parametrize(("a", "b"), [((4, 2), (4,)), ((4, 2), (4, 2)), ((2, 3), (2,))])
def test_lstsq(a, b, driver, device):
    check(linalg, lambda m, a, b: m.lstsq(a, b, lapack_driver=driver), normal(*a), normal(*b, seed=1))


def test_special_matrices(device):
    def case(m, a, c):
        return m.block_diag(a, c, 2, [[1], [2]]), m.toeplitz(c), m.toeplitz(c, a[0]), m.toeplitz(a[0], [1])

    check(linalg, case, normal(2, 2), normal(3, dtype="complex128"))


@pytest.mark.parametrize("dtype", ["float32", "complex64", "int64"])
def test_dtypes_are_scipys(dtype, device):
    def case(m, a):
        solves = m.solve(a, a), m.solve_triangular(a, [1.0, 2.0]), m.lu_solve(m.lu_factor(a), a)
        banded = m.solve_banded((1, 0), a, a), m.solveh_banded(a, a[0], lower=True)
        return solves, banded, m.det(a), m.expm(a), m.cholesky(a), m.eigvalsh(a), m.pinv(a), m.toeplitz(a[0])

    check_values(linalg, case, np.array([[4, 2], [1, 3]], dtype), tolerance=1e-5)


def test_bad_input_raises():
    a = tg.tensor([[1.0, 2.0], [2.0, 1.0]])
    with pytest.raises(np.linalg.LinAlgError):
        linalg.solve(a, a, assume_a="pos")
    with pytest.raises(np.linalg.LinAlgError):
        linalg.solve_triangular(a * 0, a)
    with pytest.raises(ValueError, match=r"cho_solve: expected b of shape \(2,\)"):
        linalg.cho_solve((a, True), [1, 2, 3])


def test_what_is_lacking_runs_in_scipy_or_raises(device):
    others = [
        lambda m, a: m.lu_factor(a[:3])[0],
        lambda m, a: m.eigvalsh(a, subset_by_value=[0, 9]),
        lambda m, a: m.pinv(a, atol=0.1),
        lambda m, a: m.cosm(a),
    ]
    for other in others:
        assert_close(other(linalg, tg.tensor(dominant())), other(scipy.linalg, dominant()))
        with pytest.raises(TypeError, match="not differentiated"):
            value_and_gradients(lambda a, other=other: other(linalg, a), dominant())


TRANSFORMED = {
    "triangular": lambda m, a, b: m.solve_triangular(a, b),
    "cholesky": lambda m, a, b: m.cho_solve(m.cho_factor(a), b),
    "lu": lambda m, a, b: m.lu_solve(m.lu_factor(a[::-1]), b),
    "banded": lambda m, a, b: (
        m.solve_banded((1, 1), a[:3], b) + m.solveh_banded(abs(a[:2]) + np.array([[0], [20]]), b)
    ),
    "expm": lambda m, a, b: m.expm(a) @ b,
    "dense": lambda m, a, b: m.solve(a + m.toeplitz(b), b, assume_a="sym"),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transforms(name, device):
    check_transforms(linalg, TRANSFORMED[name], dominant(), normal(4), compiles=device == "cpu")


def test_a_compiled_step_follows_new_pivots():
    slope = tg.grad(lambda a: linalg.lu_solve(linalg.lu_factor(a), np.arange(4.0)).sum())
    compiled = tg.compile(slope)
    for a in normal(5, 4, 4):
        assert_close(compiled(a), slope(a), 1e-10)
