"""`tapegraph.scipy.sparse`, against SciPy and finite differences."""

import gc

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import tapegraph as tg
from tapegraph.scipy import sparse
from tapegraph.scipy.sparse import snapshots
from tapegraph.testing import gradcheck
from tests.support.helpers import assert_close, assert_equal, host, leaf

# These are in no order, and two lie at (1, 1).
ROWS, COLUMNS = np.array([2, 0, 1, 1, 3, 0, 1, 3]), np.array([2, 0, 1, 3, 3, 2, 1, 0])
VALUES = np.array([4.0, 5.0, 2.5, -1.0, 6.0, 0.5, 1.5, 2.0])
CONSTANT = scipy.sparse.csr_matrix(np.triu(np.arange(16.0).reshape(4, 4) % 3))
MASK = np.array([True, False, True, True])


def made(sp, v, kind="csr_matrix"):
    return getattr(sp, kind)((v, (ROWS, COLUMNS)), shape=(4, 4))


def dense(x):
    return x.toarray() if sparse.issparse(x) else getattr(x, "A", x)


@pytest.fixture
def patched(monkeypatch):
    """Hand the operators of SciPy's matrices to ours if the operand holds a tensor."""

    def patch(kind, name):
        real = getattr(kind, name)

        def method(self, other):
            is_ours = isinstance(other, tg.Tensor | sparse.SparseMatrix)
            return getattr(sparse.lifted(self, other), name)(other) if is_ours else real(self, other)

        monkeypatch.setattr(kind, name, method)

    for name in sparse.OPERATORS:
        patch(scipy.sparse.csr_matrix, name)


def assigned(sp, v):
    A = made(sp, v).tolil()
    A[0, :] = 0
    A[0, 0] = 1
    A[2, 1] += v[0]
    A[np.ix_([1, 3], [1, 3])] += v[:4].reshape(2, 2)
    A.setdiag(v[5:], 1)
    return A.tocsr()


def scaled_in_place(sp, v):
    A = same = made(sp, v)
    A *= v[0]
    A /= 3
    A.data[1] = v[1]
    A.data = A.data**2
    return same


def laplacian(sp, v):
    W = made(sp, v)
    return sp.diags(W.sum(axis=1).A1) - W


def solved_by_factors(sp, v):
    factors = sp.linalg.splu(made(sp, v, "csc_matrix"))
    return factors.solve(v[:4]) + factors.solve(v[4:], "T") * factors.solve(np.ones(4), "H")


def solved_by_cg(sp, v):
    A = made(sp, v)
    return sp.linalg.cg(A.conj().T @ A, v[:4], v[4:], rtol=1e-13, M=scipy.sparse.eye(4))[0]


PROGRAMS = {
    **{
        kind: lambda sp, v, kind=kind: made(sp, v, kind)
        for kind in ("coo_matrix", "csr_matrix", "csc_matrix", "coo_array", "csr_array", "csc_array")
    },
    "lists": lambda sp, v: sp.coo_matrix(([v[0], 1.0, v[1]], ([0, 2, 0], [1, 1, 1]))),
    "csr parts": lambda sp, v: sp.csr_matrix((v[:4], [2, 0, 1, 1], [0, 2, 2, 4]), shape=(3, 4)),
    "csc parts": lambda sp, v: sp.csc_array((v[:4], [2, 0, 1, 1], [0, 2, 2, 4])),
    "dia parts": lambda sp, v: sp.dia_matrix((v.reshape(2, 4), [-1, 2]), shape=(4, 4)),
    "from dense": lambda sp, v: sp.csr_array(v.reshape(2, 4)),
    "from a vector": lambda sp, v: sp.csc_matrix(v),
    "from sparse": lambda sp, v: sp.csc_array(made(sp, v, "coo_matrix")),
    "no entries": lambda sp, v: sp.csr_matrix((v[:0], ([], [])), shape=(3, 8)) @ v,
    "diags": lambda sp, v: sp.diags([v[:3], v[4:], np.ones(2)], [-1, 0, 2]),
    "diags of one": lambda sp, v: sp.diags(v, 1, format="csc"),
    "diags of scalars": lambda sp, v: sp.diags_array([v[0], -2.0, v[1]], offsets=[-1, 0, 1], shape=(4, 5)),
    "spdiags": lambda sp, v: sp.spdiags(v.reshape(2, 4), [1, -2], 4, 4),
    "kron": lambda sp, v: sp.kron(made(sp, v), sp.kron(sp.eye(2), v[:2].reshape(1, 2)), "csr"),
    "bmat": lambda sp, v: sp.bmat([[made(sp, v), CONSTANT], [None, sp.diags(v[:4])]]),
    "block_array": lambda sp, v: sp.block_array([[made(sp, v, "coo_array")], [np.eye(4)]], format="csc"),
    "stacks": lambda sp, v: sp.vstack([sp.hstack([made(sp, v), CONSTANT]), v[None]]),
    "block_diag": lambda sp, v: sp.block_diag([made(sp, v), v[:4].reshape(2, 2)]),
    "triangles": lambda sp, v: sp.triu(made(sp, v), 1) - 2 * sp.tril(made(sp, v)),
    "order of coo": lambda sp, v: made(sp, v, "coo_matrix").data,
    "order of csr": lambda sp, v: made(sp, v).tocoo().data,
    "order of csc": lambda sp, v: made(sp, v).tocsc().data,
    "adjoint": lambda sp, v: made(sp, v).T.conj(),
    "sums of matrices": lambda sp, v: sum([made(sp, v), -made(sp, v).T / v[0], CONSTANT]) - CONSTANT.T,
    "sum with dense": lambda sp, v: v[:4] - made(sp, v) + np.eye(4),
    "scalars": lambda sp, v: v[0] * made(sp, v) * 2 + np.float64(3) * made(sp, v).dot(v[1]),
    "multiply": lambda sp, v: made(sp, v).multiply(made(sp, v, "coo_matrix").T + CONSTANT),
    "multiply dense": lambda sp, v: made(sp, v).multiply(v[:4]).multiply(v[4:, None]) / v[:4],
    "array star": lambda sp, v: v[:4] * made(sp, v, "csr_array") * made(sp, v, "csr_array"),
    "matrix star": lambda sp, v: v[:4] * made(sp, v) + made(sp, v) * made(sp, v).T * v[4:],
    "powers": lambda sp, v: made(sp, v) ** 3 + made(sp, v, "coo_array") ** 2 + abs(made(sp, v)).sqrt(),
    "products": lambda sp, v: v.reshape(2, 4) @ made(sp, v, "coo_array") @ made(sp, v).dot(v.reshape(4, 2)),
    "product with arrays": lambda sp, v: np.ones((2, 4)) @ made(sp, v) @ (made(sp, v) @ [1, 2, 3, 4]),
    "oblong product": lambda sp, v: made(sp, v)[:3] @ made(sp, v, "csc_matrix")[:, 1:3],
    "free rows": lambda sp, v: made(sp, v)[MASK, :][:, [3, 0, 0]],
    "elements": lambda sp, v: made(sp, v)[1, 1] * made(sp, v, "csr_array")[[0, 2, 1], [2, 1, 1]],
    "elements of a matrix": lambda sp, v: made(sp, v)[[0, 2, 1], [2, 1, 1]],
    "diagonal": lambda sp, v: made(sp, v, "coo_matrix").diagonal() * made(sp, v).trace(-3),
    "reshape": lambda sp, v: made(sp, v, "coo_matrix").reshape(2, 8),
    "sum": lambda sp, v: np.sum(made(sp, v)) * made(sp, v, "csr_array").mean(0),
    "np.matrix": lambda sp, v: made(sp, v).sum(0) * made(sp, v).todense() ** 2,
    "assignment": assigned,
    "in place": scaled_in_place,
    "laplacian": laplacian,
    "SciPy's products": lambda sp, v: CONSTANT @ v[:4] + v[4:] @ CONSTANT * CONSTANT.dot(CONSTANT * v[4:]),
    "SciPy's scaled": lambda sp, v: v[0] * CONSTANT + CONSTANT / v[1] + CONSTANT.multiply(v[:4]),
    "SciPy's with ours": lambda sp, v: CONSTANT - CONSTANT @ made(sp, v),
    "spsolve": lambda sp, v: sp.linalg.spsolve(made(sp, v), v[:4, None]),
    "spsolve of columns": lambda sp, v: sp.linalg.spsolve(made(sp, v, "csc_array"), v.reshape(4, 2)),
    "spsolve of sparse": lambda sp, v: sp.linalg.spsolve(made(sp, v).tocsc(), made(sp, v * v).T),
    "spsolve of constants": lambda sp, v: sp.linalg.spsolve(CONSTANT + sp.eye(4), v[:4]),
    "spsolve of a real b": lambda sp, v: sp.linalg.spsolve(made(sp, v), np.arange(4)),
    "splu": solved_by_factors,
    "factorized": lambda sp, v: sp.linalg.factorized((CONSTANT + 1j * sp.eye(4)).tocsc())(v[:4]),
    "cg": solved_by_cg,
}


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_give_scipys_results_and_their_gradients(device, patched, name):
    program = PROGRAMS[name]
    got, expected = program(sparse, tg.tensor(VALUES)), program(scipy.sparse, VALUES.copy())
    assert sparse.issparse(got) == sparse.issparse(expected)
    assert sparse.isspmatrix(got) == sparse.isspmatrix(expected)
    assert (got.dtype, got.device) == (expected.dtype, device)
    assert_close(dense(got), np.asarray(dense(expected)), 1e-10)
    if device == "cpu":
        v = VALUES + 0.3j * VALUES[::-1]
        assert_close(dense(program(sparse, tg.tensor(v))), np.asarray(dense(program(scipy.sparse, v))), 1e-10)
    gradcheck(
        lambda v: dense(program(sparse, v[0] + 0.3j * v[1])), tg.tensor(np.resize(VALUES, (5, 8)) + 0.1)
    )


@pytest.mark.parametrize("name", ["products", "oblong product", "spsolve of columns", "splu", "cg"])
def test_second_derivatives(device, name):
    def f(a, b):
        return dense(PROGRAMS[name](sparse, VALUES + a * np.arange(8.0) + b * VALUES[::-1]))

    gradcheck(f, tg.tensor(0.1), 0.2, order=2)
    gradcheck(f, tg.tensor(0.1j), 0.2, order=2)


def test_real_with_complex(device):
    def f(v, x):
        return made(sparse, v) @ x, sparse.linalg.spsolve(made(sparse, v), x)

    gradcheck(f, tg.tensor(VALUES), VALUES[:4] * (1 + 1j))
    gradcheck(lambda v, x: sparse.linalg.splu(made(sparse, v)).solve(x), tg.tensor(VALUES + 1j), VALUES[:4])


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_dtypes_are_scipys(device, dtype):
    v = VALUES.astype(dtype)
    for program in (
        lambda sp, v: made(sp, v) @ v[:4],
        lambda sp, v: made(sp, v) @ np.ones(4),
        lambda sp, v: made(sp, v) * 0.5,
        lambda sp, v: made(sp, v) / 2,
        lambda sp, v: made(sp, v) + CONSTANT,
        lambda sp, v: made(sp, v).sum(0),
        lambda sp, v: sp.diags(v, dtype="float32"),
        lambda sp, v: sp.linalg.spsolve(made(sp, v), v[:4]),
    ):
        got, expected = program(sparse, tg.tensor(v)), program(scipy.sparse, v)
        assert got.dtype == expected.dtype
        assert_close(dense(got), np.asarray(dense(expected)))


def test_a_value_of_zero_keeps_its_gradient(device):
    def f(x):
        A = sparse.csr_matrix(x) + sparse.diags(x[0]) + sparse.eye(2)
        A.eliminate_zeros()
        return sparse.linalg.spsolve(A, np.array([1.0, 2.0]))

    gradcheck(f, tg.zeros((2, 2)))


@pytest.mark.parametrize(
    "program",
    [
        lambda sp, v: sp.csr_matrix(made(sp, v).toarray()),
        lambda sp, v: made(sp, v) - sp.diags(made(sp, v).diagonal()),
        lambda sp, v: sp.hstack([sp.diags(v * (v > 2))] * 2).tocsr(),
    ],
)
def test_zeros_that_scipy_drops_are_never_shown(device, program):
    A, expected = program(sparse, tg.tensor(VALUES)), program(scipy.sparse, VALUES)
    assert A.nnz == A.detach().nnz == expected.nnz
    assert_equal(A.indices, expected.indices)
    assert_equal(A.data, expected.data)
    with tg.Graph():
        A = program(sparse, leaf(VALUES))
        assert A.nnz == expected.nnz
        with pytest.raises(ValueError, match="keeps zeros"), tg.no_grad():
            _ = A.data


def test_indices_may_be_tensors(device):
    A = sparse.csr_matrix((tg.tensor(VALUES), (tg.tensor(ROWS), tg.tensor(COLUMNS))), (tg.tensor(4), 4))
    expected = made(scipy.sparse, VALUES)
    assert_equal(A[tg.tensor(MASK)][:, tg.tensor(1)].toarray(), expected[MASK][:, 1].toarray())
    assert_equal(A.indices, expected.indices)
    assert_equal(A.indptr, expected.indptr)
    assert_equal(A.tocsc().tocoo().row, expected.tocsc().tocoo().row)
    assert A.nnz == expected.nnz


def test_both_kinds_are_instances():
    for A in made(sparse, tg.tensor(VALUES)), made(sparse, VALUES):
        assert isinstance(A, sparse.csr_matrix | None) and isinstance(A, sparse.spmatrix)
        assert not isinstance(A, (sparse.csr_array, sparse.csc_matrix, sparse.sparray))
        assert sparse.issparse(A) and sparse.isspmatrix_csr(A) and sparse.isspmatrix_csc(A.T)
    assert type(A) is scipy.sparse.csr_matrix
    assert not sparse.issparse(tg.ones(2))


def test_nothing_of_ours_hides_a_name_of_scipys():
    for ours, real in (sparse, scipy.sparse), (sparse.linalg, scipy.sparse.linalg):
        for name in set(real.__all__) & set(vars(ours)) - {"linalg", "csgraph"}:
            assert name.startswith("isspmatrix_") or getattr(ours, name).__name__ == name


def test_scipy_answers_the_rest_only_if_nothing_is_tracked(device):
    A = made(sparse, leaf(VALUES), "coo_matrix")
    assert A.max() == 6
    assert (A != A.T).nnz == 6
    assert_close(sparse.linalg.norm(A), scipy.sparse.linalg.norm(made(scipy.sparse, VALUES)))
    assert sparse.csgraph.connected_components(A)[0] == 1
    with tg.Graph():
        for call in sparse.linalg.norm, sparse.find, sparse.bsr_matrix, scipy.sparse.csr_matrix, np.asarray:
            with pytest.raises((TypeError, ValueError)):
                call(A)
        with pytest.raises(AttributeError, match="detach"):
            A.max()
        with pytest.raises((RuntimeError, ValueError)):
            sparse.lil_matrix((2, 2))[0, 0] = A.data[0]
        with pytest.raises(TypeError, match="LinearOperator"):
            sparse.linalg.cg(scipy.sparse.linalg.aslinearoperator(CONSTANT), A.data[:4])
        with pytest.raises(TypeError, match="factor L"):
            _ = sparse.linalg.splu(A).L


def test_bad_operands():
    A = made(sparse, tg.tensor(VALUES))
    for call in (
        lambda: A @ np.ones(3),
        lambda: A + A[:2],
        lambda: A.multiply(np.ones(3)),
        lambda: A.asformat("dense"),
        lambda: sparse.linalg.spsolve(A[:2], np.ones(2)),
        lambda: sparse.coo_matrix((A.data, (ROWS, COLUMNS))),
        lambda: sparse.coo_matrix((tg.tensor(VALUES), (ROWS, COLUMNS)), shape=(2, 2)),
    ):
        with pytest.raises(ValueError):
            call()
    with pytest.raises(NotImplementedError, match="scalar"):
        A + 1
    with pytest.warns(scipy.sparse.linalg.MatrixRankWarning):
        assert np.isnan(host(sparse.linalg.spsolve(0 * A, np.ones(4)))).all()


def test_cg_has_no_gradient_unless_it_converged():
    def f(v):
        A = made(sparse, v)
        return sparse.linalg.cg(A.T @ A, np.ones(4), maxiter=1)[0].sum()

    with pytest.raises(RuntimeError, match="did not converge"):
        tg.grad(f)(VALUES)


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dia", "lil", "dok", "bsr"])
def test_lifted_follows_changes_that_backward_does_not_see(device, format):
    A, x = CONSTANT.asformat(format, copy=True), leaf(np.ones(4))
    with tg.Graph() as g:
        y = (sparse.lifted(A, x) @ x).sum()
        A *= 3
        y = y + (sparse.lifted(A, x) @ x).sum()
    A *= 5
    g.backward(y)
    assert_close(x.grad, 4 * CONSTANT.toarray().sum(0))


def test_lifted_keeps_one_copy_while_the_matrix_lives():
    A, x = CONSTANT.copy(), tg.ones(4)
    assert sparse.lifted(A, x).data.data is sparse.lifted(A, x).data.data
    key = id(A)
    del A
    gc.collect()
    assert key not in snapshots._snapshots


def test_backward_reuses_the_factors_and_ignores_later_writes(monkeypatch):
    def f(v):
        A = made(sparse, v)
        factors = sparse.linalg.splu(A)
        monkeypatch.setattr(scipy.sparse.linalg, "splu", None)
        A.data[:] = 0
        return factors.solve(np.ones(4)).sum()

    expected = tg.grad(lambda v: np.linalg.solve(made(sparse, v).toarray(), np.ones(4)).sum())(VALUES)
    assert_close(tg.grad(f)(VALUES), expected)


def diffused(v):
    A, u = made(sparse, v) + sparse.diags([tg.ones(3, "float64"), v[:3]], [-1, 1]), v[:4]
    for _ in range(3):
        u = u + 0.1 * (A[:, ::-1] @ u) + sparse.lifted(CONSTANT, u) @ np.sin(u)
    return u


def test_in_a_checkpoint(device):
    def f(v):
        return sparse.linalg.spsolve(made(sparse, v), diffused(v)).sum()

    def twice(v, run):
        return run(f, v) * run(f, 2 * v)

    v = tg.tensor(VALUES)
    assert_close(tg.grad(twice)(v, tg.checkpoint), tg.grad(twice)(v, lambda f, v: f(v)), 1e-13)


def test_compiled(device):
    gradient = tg.grad(lambda v: diffused(v).sum())
    solving = tg.grad(lambda v: sparse.linalg.spsolve(made(sparse, v), v[:4] * 2).sum())
    compiled = tg.compile(gradient)
    for scale in 1, 0.5, 0.25, 2:
        v = tg.tensor(scale * VALUES)
        assert_close(compiled(v), gradient(v), 1e-12)
    if device == "cpu":
        assert_close(tg.compile(solving)(v), solving(v), 1e-12)
    else:
        with pytest.raises(RuntimeError, match="sparse solve"):
            tg.compile(solving)(v)
