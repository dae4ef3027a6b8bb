"""`tg.Kernel` on tensors: plain functions, gradients, compile errors and `check_kernel`."""

import inspect

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.backend import driver
from tapegraph.testing import check_adjoint, check_kernel, gradcheck
from tests.conftest import HAS_REAL_GPU
from tests.support import nvrtc
from tests.support.helpers import FLOATS, assert_close, assert_equal, leaf, strided, value_and_gradients

SOFT = """
    // T not_this(T x) { }
    #define HALF 0.5f
    static T logistic(T v) { return HALF + HALF * tanh(HALF * v); }
    T soft(T x, T k) { return log1p(exp(k * x)) / k; }
    T soft_grad_x(T g, T k, T x) { return g * logistic(k * x); }
    T soft_grad_k(T g, T x, T k, T result) { return g * (x * logistic(k * x) - result) / k; }
"""
STENCIL = """
    T drift(tg::Array<T, 2> u, float rate, tg::Index i, tg::Index j) {
        return u(i, j) + rate * (u(i - 1, j) - 2 * u(i, j + 1));
    }
    __device__ T drift_grad_u(const tg::Array<T,2>& g, float rate, tg::Index i, tg::Index j) {
        return g(i, j) + rate * (g(i + 1, j) - 2 * g(i, j - 1));
    }
"""


def soft_twin(x, k):
    return np.log1p(np.exp(k * x)) / k


def drift_twin(u, rate):
    padded = np.pad(u, 1)
    return u + rate * (padded[:-2, 1:-1] - 2 * padded[1:-1, 2:])


@pytest.fixture
def soft():
    return tg.Kernel(SOFT, twin=soft_twin)


@pytest.fixture
def drift():
    return tg.Kernel(STENCIL, twin=drift_twin)


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_elementwise_kernel_broadcasts_and_has_gradients(soft, dtype, backend):
    x, k = np.array([[-1, 0, 2], [0.5, 1, -3]]), np.array([[1.0], [2.0]])
    y, gx, gk = value_and_gradients(soft, strided(x, dtype), tg.tensor(k, dtype))
    assert y.dtype.name == gx.dtype.name == dtype
    slope = 1 / (1 + np.exp(-k * x))
    expected = soft_twin(x, k), slope, ((x * slope - soft_twin(x, k)) / k).sum(1, keepdims=True)
    for got, wanted in zip((y, gx, gk), expected, strict=True):
        assert_close(got, wanted, 1e-2 if "16" in dtype else 1e-6)
    assert_close(soft(tg.tensor(x).data, 2), soft_twin(x, 2))


def test_a_stencil_reads_zeros_outside(drift, backend):
    y, gradient = value_and_gradients(lambda u: drift(u, 10), strided([[1.0, 2, 3], [4, 5, 6]]))
    assert_equal(y, [[-39, -58, 3], [-86, -95, 36]])
    assert_equal(gradient, [[11, -9, -9], [1, -19, -19]])
    assert drift(tg.ones((0, 2)), 1).shape == (0, 2)


def test_other_shapes_and_types_in_a_linear_op(backend):
    source = """
        T pick(tg::Array<T, 1> table, long long place) { return table(place); }
        T rows(tg::Array<T, 2> x, tg::Index i) {
            T total = 0;
            for (int j = 0; j < x.shape[1]; ++j) total += x(i, j);
            return total;
        }
        T copies(tg::Array<T, 1> y, tg::Index i, tg::Index size) { return y(i); }
        float power(T z, int size) { return size * real(z * conj(z)); }
    """
    pick = tg.Kernel(
        source.partition("T rows")[0], twin=lambda t, place: np.where(place < 2, t[place % 2], 0)
    )
    assert pick(tg.tensor([5.0, 7.0]), np.array([[1, 9, 0]])).tolist() == [[7, 0, 5]]
    power = tg.Kernel(source, "power", twin=lambda z, size: size * abs(z) ** 2)
    assert power(tg.tensor([3 + 4j]), 2).tolist() == [50]
    source = source.partition("float power")[0]
    rows = tg.Kernel(source, "rows", twin=lambda x: x.sum(1))
    copies = tg.Kernel(source, "copies", twin=lambda y, shape: np.repeat(y[:, None], shape[1], 1))
    op = tg.linear_op(lambda x: rows(x, shape=2), lambda y: copies(y, shape=(2, 3)))
    check_adjoint(op, op.adjoint, tg.zeros((2, 3)))
    gradcheck(lambda x: op(x) ** 3, tg.randn(2, 3), order=2)


def test_a_gradient_with_a_twin_of_its_own(backend):
    source = "T nearest(T x) { return rint(x); } T nearest_grad_x(T g) { return g; }"
    through = tg.Kernel(source, twin={"nearest": np.rint, "nearest_grad_x": lambda g: g})
    assert [each.tolist() for each in value_and_gradients(through, [0.3, 1.6])] == [[0, 2], [1, 1]]


def test_a_global_function_with_two_results(backend):
    kernel = tg.Kernel(
        """
        template <typename T, int N> __global__ void pair(const T* x, T* up, T* down, int size) {
            for (int i : tg::each(size)) up[i] = exp(x[i]), down[i] = -N * x[i];
        }
        template <typename T, int N>
        __global__ void pair_grad_x(const T* g, const T* h, const T* up, T* gx, int size) {
            for (int i : tg::each(size)) gx[i] = g[i] * up[i] - N * h[i];
        }""",
        twin=lambda x, N: (np.exp(x), -N * x),
    )
    gradcheck(lambda x: kernel(x, N=3), tg.randn(4))
    assert_equal(value_and_gradients(lambda x: kernel(x, N=2, block=32)[1], [1, 2])[1], [-2, -2])


def test_a_missing_derivative_raises(soft, drift, backend):
    with pytest.raises(RuntimeError, match="drift has no gradient for `rate`"):
        value_and_gradients(drift, [[1.0]], 2.0)
    with pytest.raises(RuntimeError, match="no second derivative"):
        tg.grad(tg.grad(soft))(1.0, 2.0)


def test_it_is_on_the_tape_and_keeps_only_what_its_gradient_names(drift, gpu):
    with tg.Graph(profile=True) as g:
        u = leaf([[1.0]]) * 2
        y = drift(u, 0.5)
    u.assign(0)
    g.backward(y)
    assert g.tape[1].backward_seconds > 0 and "drift(u, 0.5)" in g.tape[1].source
    assert "drift" in g.summary() and "drift" in g.to_dot()


def test_under_capture(soft, drift, device):
    gradient = tg.grad(lambda u: soft(drift(u, 0.5), 2.0).sum())
    step = tg.capture(gradient)
    for _ in range(4):
        u = tg.randn(5, 6)
        assert_close(step(u), tg.grad(lambda u: soft_twin(drift_twin(u, 0.5), 2.0).sum())(u.numpy()))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda soft, drift, x: soft(x), TypeError, r"2 arguments \(x, k\), got 1"),
        (lambda soft, drift, x: soft(x, "2"), TypeError, "number for `float k`"),
        (lambda soft, drift, x: soft(x, 1j), TypeError, "real number"),
        (lambda soft, drift, x: soft(1.0, 2.0), TypeError, "an array or a tensor"),
        (lambda soft, drift, x: soft(x, x.astype("float64")), TypeError, "float32 and float64"),
        (lambda soft, drift, x: soft(x, x.T), ValueError, "broadcast"),
        (lambda soft, drift, x: soft(x, 1, block=32), TypeError, "block"),
        (lambda soft, drift, x: soft(x, 1, out=x), TypeError, "raw arrays"),
        (lambda soft, drift, x: drift(x[0], 1), TypeError, r"2 axes for `u`, got shape \(3,\)"),
        (lambda soft, drift, x: drift(x, 1, shape=6), ValueError, "2 axes"),
        (lambda soft, drift, x: drift(x, x > 0), TypeError, "float32 for `rate`.*got bool"),
    ],
)
def test_a_bad_call_is_refused_before_any_launch(call, error, words, soft, drift, backend):
    with pytest.raises(error, match=f"kernel (soft|drift): .*{words}"):
        call(soft, drift, tg.ones((2, 3)))


@pytest.mark.parametrize(
    "source, words",
    [
        ("T f(T* x) { return 0; }", r"T\* x"),
        ("T f(T x) { return x * x; } T f_grad(T x) { return 2 * f(x) / x; }", "called f_grad_x"),
        ("T f(T x) { return x * x; } T slope(T x) { return 2 * x; }", "one of"),
        ("T f(T x) { return x * x; } T f_grad_x(T x) { return 2 * x; }", "under a new name"),
        ("T f(T x) { if (x) { return x; }", "braces"),
        ("void f(T x) { }", "returns `void`"),
        ("T f(T x) { return x; } T f_grad_y(T g) { return g; }", "got `y`"),
        ("T f(T x) { return x; } T f_grad_x(T x, T g) { return g; }", "incoming gradient first"),
    ],
)
def test_a_bad_source_is_refused(source, words):
    with pytest.raises(ValueError, match=words):
        tg.Kernel(source)


@pytest.fixture
def compiler(gpu, monkeypatch):
    """Make NVRTC judge each source, even where the stand-in then runs it."""
    if HAS_REAL_GPU:
        return
    for_the_host = driver._compile

    def compile_twice(program, expression, options):
        is_compiled, log = nvrtc.build(program, [expression])
        if not is_compiled:
            raise driver.CompileError(expression, log)
        return for_the_host(program, expression, options)

    monkeypatch.setattr(driver, "_compile", compile_twice)


def test_a_compile_error_names_the_users_line(compiler):
    line = inspect.currentframe().f_lineno
    broken = tg.Kernel("""
        T twice(T x) {
            return 2 * typo;
        }""")
    with pytest.raises(
        RuntimeError, match=rf"twice does not compile:\n.*test_element_kernels.py:{line + 3}: .*typo"
    ):
        broken(tg.ones(2))
    with pytest.raises(RuntimeError, match=r"kernel.cu\(2\).*missing"):
        tg.Kernel("\n".join(["T f(T x) {", "return missing; }"]))(tg.ones(2).data)


@pytest.mark.parametrize(
    "source, words",
    [("T f(T x) { x * M_PI; }", "missing return"), ("T f(tg::Array<T, 1> u) { return u(0.5); }", "integers")],
)
def test_what_c_would_let_pass_is_a_compile_error(source, words, compiler):
    with pytest.raises(RuntimeError, match=words):
        tg.Kernel(source)(tg.ones(2))


def test_check_kernel(soft, drift, gpu):
    x = np.random.default_rng(0).normal(size=(4, 5)).astype("float32")
    check_kernel(soft, x, 1 + abs(x[0]))
    check_kernel(drift, tg.tensor(x), 0.5)
    for old, new, words in [
        ("u(i - 1, j)", "u(i + 1, j)", "`result` of drift differs .* at 20 of 20"),
        ("g(i, j - 1)", "g(i, j + 1)", "gradient of drift for `u`"),
        (
            "return u(i, j)",
            "return (i + j ? u(i, j) : 0 * tg::infinity())",
            r"1 of 20 .*\[0, 0\] the CUDA gives nan",
        ),
    ]:
        with pytest.raises(AssertionError, match=words):
            check_kernel(tg.Kernel(STENCIL.replace(old, new), twin=drift_twin), x, 0.5)
