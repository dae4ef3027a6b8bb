"""NumPy's own functions on tensors: what reaches an op, and that nothing else drops a gradient."""

import contextlib
import importlib
import inspect
import io
import operator
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.ndimage
import scipy.signal
import scipy.sparse
import scipy.special

import tapegraph as tg
from tapegraph.engine.state import is_tracked
from tapegraph.numpy import table
from tapegraph.numpy.namespace import HoldsTensors
from tapegraph.rebinding import stand_ins
from tapegraph.utils.trees import leaves_of
from tests.support.helpers import INF, NAN, assert_close, assert_equal, host, leaf, value_and_gradients
from tests.support.numpy_cases import CASES, projectors

VALUES = np.array([[0.5, -1.5, 2.0], [0.0, NAN, 2.0]])

# Each is called on a tracked tensor, and on its array for reference.
WITHOUT_GRADIENT = {
    **dict.fromkeys(["shape", "ndim", "size", "nonzero", "flatnonzero", "argwhere", "count_nonzero"], ()),
    **dict.fromkeys(["isnan", "isinf", "isfinite", "isposinf", "isneginf", "signbit", "logical_not"], ()),
    **dict.fromkeys(["isreal", "iscomplex", "isrealobj", "iscomplexobj", "any", "all", "argsort"], ()),
    **dict.fromkeys(["argmax", "argmin", "nanargmax", "nanargmin"], (1,)),
    **dict.fromkeys(["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"], (0.5,)),
    **dict.fromkeys(["logical_and", "logical_or", "logical_xor", "isclose", "allclose"], (2.0,)),
    **dict.fromkeys(["array_equal", "array_equiv", "may_share_memory", "shares_memory"], (np.ones((2, 3)),)),
    "isin": ([2.0, 7.0],),
    "result_type": (np.complex64,),
    "can_cast": (np.float32,),
    "digitize": lambda f, x: f(x[0], [0.0, 1.0]),
    "searchsorted": lambda f, x: f(np.array([-2.0, 1.0]), x[0]),
    "lexsort": lambda f, x: f(x[:, ::2]),
    "argpartition": lambda f, x: f(x[0], 1),
    "linalg.matrix_rank": lambda f, x: f(x[:, ::2]),
    "unravel_index": lambda f, x: f(np.argsort(x[0]), (2, 2)),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], lambda f, x: f(x > 0, x < 1)),
    **{f"{part}_indices_from": lambda f, x: f(x[:, :2]) for part in ("diag", "tril", "triu")},
    "invert": lambda f, x: f(x > 0),
}


def numpys(name):
    return operator.attrgetter(name)(np)


def differentiated():
    return {numpys(case.name[3:].partition("-")[0]) for case in CASES if case.name.startswith("np.")}


def test_each_function_that_dispatches_has_a_case():
    assert set(table.functions()) == differentiated() | set(map(numpys, WITHOUT_GRADIENT))
    assert len(differentiated()) >= 150


def test_the_manual_lists_them():
    text = (Path(__file__).parents[2] / "docs/numpy.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.*?) \| (`.*) \|$", text.partition("## The functions")[2], re.MULTILINE)
    listed = {False: set(), True: set()}
    for family, names in rows:
        module = re.fullmatch(r"`np\.(.*)`", family)
        for name in re.findall(r"`([\w.]+)`", names):
            with (
                contextlib.suppress(AttributeError)
                if name in ("matvec", "vecmat")
                else contextlib.nullcontext()
            ):
                listed[family == "No gradient"].add(numpys(f"{module[1]}.{name}" if module else name))
    assert listed == {False: differentiated(), True: set(map(numpys, WITHOUT_GRADIENT))}


@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_shapes_indices_and_comparisons_have_numpys_values(name, device):
    how = WITHOUT_GRADIENT[name]
    call = how if callable(how) else lambda f, x: f(x, *how)
    with tg.Graph():
        got = call(numpys(name), leaf(VALUES))
    for ours, theirs in zip(leaves_of(got), leaves_of(call(numpys(name), VALUES)), strict=True):
        assert np.array_equal(host(ours), theirs)


def test_our_defaults_are_numpys():
    for theirs, ours in table.functions().items():
        with contextlib.suppress(ValueError):  # it has no signature
            for name, p in inspect.signature(theirs).parameters.items():
                own = inspect.signature(ours).parameters.get(name)
                if own and p.default is not p.empty and repr(p.default) != "<no value>":
                    harmless = theirs, name
                    assert own.default == p.default or harmless in [
                        (np.einsum, "optimize"),
                        (np.linalg.cross, "axis"),
                        (np.reshape, "shape"),
                    ], (theirs, name)


def public_functions():
    modules = (
        np,
        np.fft,
        np.linalg,
        np.emath,
        np.ma,
        np.lib.stride_tricks,
        np.polynomial.polynomial,
        np.random,
    )
    skipped = {"test", "info", "show_config", "show_runtime", "set_printoptions", "seed", "set_bit_generator"}
    for module in modules:
        for name in sorted(set(getattr(module, "__all__", dir(module))) - skipped):
            if callable(f := getattr(module, name)) and not name.startswith(("_", "seterr", "setbuf")):
                yield pytest.param(f, id=f"{module.__name__}.{name}")


def ways_to_call(seed):
    """Many arguments for a function, with tracked tensors whose values follow `seed`."""
    rng, constant = np.random.default_rng(seed), np.array([[2.25, 0.5], [0.5, 1.75]])
    for values in constant + rng.random((2, 2)) / 2, np.sort(rng.random(2)) + 0.25, np.asarray(rng.random()):
        x, other = leaf(values), constant[(0,) * (2 - values.ndim)]
        yield from [(x,), (x, x), (x, x, x), (x, 1), (x, 0, 1), (x, (2,)), (x, [0]), ([x, x],), (other, x)]
        yield from [(x, other), (other > 1, x), (other > 1, x, x), (other, 0, x), (other, other, x), (2, x)]
        yield from [(np.sin, x), (np.sin, 0, x), ("i", x), (x, float), (x, object), (x, [other > 1], [1.5])]


def outcome(f, given):
    """The floats that no graph tracks, in the result and in the arrays that `f` changed."""
    np.random.seed(0)  # noqa: NPY002
    args = [np.array(each) if isinstance(each, np.ndarray) else each for each in given]
    with tg.Graph():
        try:
            result = f(*args)
        except Exception:
            result = None
        pairs = zip(args, given, strict=True)
        changed = [now for now, old in pairs if isinstance(now, np.ndarray) and not np.array_equal(now, old)]
        return list(detached([result, changed]))


def detached(value):
    """The floats in `value` that no graph tracks."""
    if isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.dtype == object):
        for each in value if isinstance(value, tuple | list) else value.flat:
            yield from detached(each)
    elif isinstance(value, HoldsTensors):
        yield from detached(value._tensors())
    elif isinstance(value, tg.Tensor):
        yield from [] if is_tracked(value) else detached(value.numpy())
    elif (
        isinstance(value, float | complex | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "fc"
    ):
        yield np.asarray(value)


def drops_a_gradient(f):
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return any(
            a.shape == b.shape and not np.array_equal(a, b, equal_nan=True)
            for first, second in zip(ways_to_call(0), ways_to_call(1), strict=True)
            if (found := outcome(f, first))
            for a, b in zip(found, outcome(f, second), strict=False)
        )


@pytest.mark.parametrize("f", list(public_functions()))
def test_no_numpy_function_gives_detached_values(f, request, tmp_path, monkeypatch):
    """Floats that change with a tracked input must be tracked, or the call must raise."""
    monkeypatch.chdir(tmp_path)
    is_uninitialised = re.search(r"\.(empty|ndarray|masked_all|recarray)", request.node.name)
    assert is_uninitialised or not drops_a_gradient(f)


@pytest.mark.parametrize("library", sorted(set(stand_ins.LIBRARIES.values()) - {""}))
def test_no_function_of_our_namespaces_gives_detached_values(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = stand_ins.for_module(importlib.import_module(library))
    names = [name for name in found if not re.match("empty|ndarray|test|info|show_|se[te]", name)]
    names = [name for name in names if name != "quad"]  # whose estimate of its error has no gradient
    ours = importlib.import_module(f"tapegraph.{library}")
    assert names and [name for name in names if drops_a_gradient(getattr(ours, name))] == []


def test_that_search_finds_a_dropped_gradient():
    assert drops_a_gradient(lambda x: np.sin(x.numpy())) and drops_a_gradient(
        lambda a, x: np.copyto(a, x.data)
    )


def model(x, weights):
    """As a scientist might have written it."""
    field = np.pad(x, 1, mode="edge")
    for _ in range(3):
        field = field + 0.1 * (np.roll(field, 1, 0) + np.roll(field, -1, 1) - 2 * field)
    spectrum = np.fft.fftshift(np.fft.fft2(field * np.exp(1j * field)))
    rows = np.where(abs(spectrum) > 0.5, np.log(1 + np.abs(spectrum)), 0.1) * np.where(field > 0, 1.0, 0.3)
    gram = rows @ rows.T + np.eye(len(rows))
    total = np.linalg.slogdet(gram)[1] + np.linalg.norm(np.linalg.solve(gram, weights))
    total += np.sum(np.interp(x, [-2, 0, 2], [1, 0, 3])) + np.linalg.eigvalsh(gram)[0]
    return total + np.fft.irfft(np.fft.rfft(np.diff(x, axis=0)) * np.arange(3), 4).std()


def test_one_function_has_one_gradient_on_each_device(device):
    rng = np.random.default_rng(0)
    x, weights, direction = rng.normal(size=(3, 4)), rng.normal(size=5), rng.normal(size=(3, 4))
    given = tg.tensor(x).data
    for constant in weights, tg.tensor(weights).data:
        value, gradient = tg.value_and_grad(model)(given, constant)
        assert type(gradient) is type(given) and gradient.dtype == x.dtype
        assert_close(value, model(x, weights), 1e-13)
        slope = (model(x + 1e-6 * direction, weights) - model(x - 1e-6 * direction, weights)) / 2e-6
        assert_close(np.sum(host(gradient) * direction), slope, 1e-7)
        assert_close(gradient, tg.grad(model)(x, weights), 1e-11)


def test_an_array_on_the_left_of_an_operator(device):
    array = tg.tensor([[1.0, 2.0], [3.0, 4.0]]).data
    for left in array, host(array).astype("float32"):
        f = lambda x: (left + x) * (left > x) + left @ x - left / x + np.float64(2) ** x  # noqa: B023, E731
        y, gradient = value_and_gradients(f, [1.5, 2.0])
        assert y.dtype == np.float32
        assert_close(gradient, [1 + 8 + 4 / 2.25 + 2**2.5 * np.log(2), 1 + 12 + 1.5 + 8 * np.log(2)])


@pytest.mark.parametrize(
    "call, keyword",
    [
        (lambda x: np.sin(x, out=np.empty(3)), "out"),
        (lambda x: operator.iadd(np.zeros(3), x), "out"),
        (lambda x: np.add(x, 1, where=[True, False, True]), "where"),
        (lambda x: np.exp(x, signature="d->d"), "signature"),
        (lambda x: np.sum(x, None, None, np.empty(())), "out"),
        (lambda x: np.std(x, mean=1), "mean"),
        (lambda x: np.quantile(x, 0.5, method="inverted_cdf", weights=[1, 2, 3]), "method"),
        (lambda x: np.linalg.qr(x[:, None] + 1, "complete")[1], "mode"),
        (lambda x: np.concatenate([x, x], dtype="int32", casting="unsafe"), "dtype"),
    ],
)
def test_a_keyword_that_is_not_honoured_raises_only_when_tracked(call, keyword):
    x = leaf(np.arange(3.0))
    with tg.Graph(), pytest.raises(TypeError, match=f"np.*`{keyword}` is not honoured"):
        call(x)
    if keyword != "where":
        assert_equal(call(x), call(np.arange(3.0)))


def test_a_function_that_we_lack_gets_the_values_but_cannot_write(device):
    x = tg.tensor([3.0, 1.0, 3.0])
    assert np.unique(x).tolist() == [1, 3] and np.histogram(x, 2)[0].tolist() == [1, 2]
    with pytest.raises(ValueError, match="read-only"):
        np.nan_to_num(x, copy=False)
    assert x.tolist() == [3, 1, 3]


def test_like_makes_a_constant_on_the_tensors_device(device):
    x = leaf([1.0])
    with tg.Graph():
        made = [np.zeros(2, like=x), np.arange(2.0, like=x), np.asarray([1.0, 2.0], like=x)]
        assert is_tracked(np.asarray(x, like=x)) and is_tracked(np.array([x[0], 2.0], like=x))
    assert [(y.device, y.dtype, y.tolist()) for y in made] == [
        (device, float, v) for v in ([0, 0], [0, 1], [1, 2])
    ]


@pytest.mark.parametrize(
    "f",
    [
        scipy.special.zeta,
        scipy.special.logsumexp,
        scipy.special.softmax,
        scipy.fft.fft2,
        scipy.linalg.expm,
        scipy.linalg.norm,
        lambda x: scipy.ndimage.gaussian_filter(x, 1),
        lambda x: scipy.signal.convolve2d(x, np.ones((2, 2))),
        lambda x: scipy.sparse.eye(2).tocsr() @ x,
    ],
)
def test_scipy_fails_loudly(f):
    with tg.Graph(), pytest.raises((TypeError, RuntimeError), match="drop the gradient"):
        f(leaf(np.eye(2)))


def test_no_cupy_function_gives_detached_values(gpu):
    import cupy

    x = leaf([[2.0, 0.5], [0.5, 1.0]])
    functions = [cupy.exp, cupy.asarray, cupy.array, cupy.sum, cupy.mean, cupy.fft.fft2, cupy.linalg.inv]
    functions += [cupy.ascontiguousarray, lambda x: cupy.concatenate([x, x]), lambda x: cupy.dot(x.data, x)]
    for f in functions:
        with tg.Graph(), pytest.raises((TypeError, RuntimeError, AttributeError, ValueError)):
            f(x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_are_computed_in_float32(dtype, device):
    values = np.array([[2.0, 0.5], [0.5, 3.0]])
    for f in (
        np.linalg.inv,
        np.linalg.det,
        np.linalg.norm,
        np.median,
        np.cumprod,
        np.sinc,
        np.cov,
        np.trapezoid,
    ):
        y, gradient = value_and_gradients(f, tg.tensor(values, dtype, requires_grad=True))
        assert y.dtype.name == gradient.dtype.name == dtype
        assert_close(y, f(values), 1e-2)
    assert np.fft.fft(tg.tensor(values, dtype)).dtype == np.complex64


@pytest.mark.parametrize(
    "f, x, expected",
    [
        (np.linalg.norm, [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x, "nuc"), [[0, 0], [0, 0]], [[0, 0], [0, 0]]),
        (np.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (np.linalg.det, [[0, 0], [0, 0]], [[0, 0], [0, 0]]),
        (np.linalg.eigvalsh, [[1, 0], [0, 1]], [[1, 0], [0, 1]]),
        (np.cumprod, [2, 0, 3], [1, 8, 0]),
        (np.sinc, [0, 1], [0, -1]),
        (np.nanmean, [1, NAN, 2], [0.5, 0, 0.5]),
        (np.nanstd, [1, NAN, 1], [0, 0, 0]),
        (np.median, [1, INF, 0], [1, 0, 0]),
        (lambda x: np.interp(x, [0, 1, 1], [0, 2, 5]), [-INF, 0.5, 3], [0, 2, 0]),
    ],
)
def test_singular_points(f, x, expected, device):
    y, gradient = value_and_gradients(f, np.array(x, float))
    assert_close(y + 1, f(np.array(x, float)) + 1)
    assert_close(gradient + 1, np.add(expected, 1))


def test_second_derivatives_at_zeros(device):
    assert_close(tg.hessian(np.linalg.norm)(tg.tensor([0.0, 2.0])), [[0.5, 0], [0, 0]])
    assert_close(tg.hessian(np.sinc)(tg.tensor(0.0)), -(np.pi**2) / 3)


@pytest.mark.parametrize("f", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, [1, 2])])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_singular_matrix_raises(f, batch, device):
    with pytest.raises(np.linalg.LinAlgError):
        f(tg.ones((*batch, 2, 2)))


def test_a_loss_that_depends_on_an_arbitrary_choice_raises(device):
    z = tg.tensor([[2, 1 - 1j], [1 + 2j, 5]], "complex128")
    for f, x in [
        (lambda a: np.linalg.eigh(a)[1].real.sum(), z),
        (lambda a: 1e-6 * np.linalg.svd(a)[0].real.sum(), z),
        (lambda a: np.linalg.svd(a)[0][0, -1], tg.tensor([[1.0], [2.0], [3.0]])),
    ]:
        with pytest.raises(RuntimeError, match="arbitrary"):
            tg.grad(f)(x)
        with pytest.raises(RuntimeError, match="arbitrary"):
            tg.jvp(f, (x,), (x,))


def test_repeated_eigenvalues_give_no_finite_gradient_through_the_vectors(device):
    with np.errstate(all="ignore"):
        gradient = tg.grad(lambda a: projectors(np.linalg.eigh(a)[1])[0, 1, 0])(tg.eye(2))
    assert not tg.isfinite(gradient).all()


def test_a_0d_result_is_a_scalar_as_in_numpy(device):
    def f(y):
        low = high = y.argmax()
        low -= 1
        high += 1
        copy = np.array(ones := np.ones_like(y), like=y)
        copy *= 2
        return (y[high] - y[low]) * ones[0] + np.full(2, y[1], like=y).sum()

    assert tg.grad(f)(tg.tensor([1.0, 5.0, 2.0])).tolist() == [-1, 2, 1]
    assert np.argmax(tg.tensor([1.0, 5.0], device="cpu")) in {1}


def test_a_tracked_update_keeps_the_shape_and_dtype():
    with tg.Graph():
        y = leaf([1.0]) * 2
        y += np.ones(1)
        assert y.dtype == np.float32
        with pytest.raises(ValueError, match="does not fit"):
            y += np.ones(3)


@pytest.mark.parametrize("name", ["arcsin", "arccos", "arccosh", "arcsinh", "arctanh", "sqrt", "log"])
def test_gradients_along_branch_cuts(name, device):
    onto = (lambda x: 1j * x) if name == "arcsinh" else (lambda x: x + 0j)
    tg.testing.gradcheck(lambda x: numpys(name)(onto(x)), tg.tensor([-2.0, 2.0]), order=2)


def test_the_hessian_of_a_determinant_that_is_0_but_for_rounding(device):
    hessian = tg.hessian(np.linalg.det)(tg.tensor(np.outer([0.1, 0.7], [0.3, 0.9])))
    assert_close(hessian.reshape(4, 4), np.fliplr(np.diag([1.0, -1, -1, 1])), 1e-12)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.gradient([1e8 + 1, 1e8 + 2], x[0]),
        lambda x: np.average([1e8 + 1, 1e8 + 2, 0.1], weights=x),
        lambda x: np.trapezoid([0.1, 0.2, 0.3], x),
        lambda x: np.diff([1e8 + 1, 1e8 + 2], prepend=x[0]),
        lambda x: np.bincount(x.astype(int), [0.1, 0.2, 0.3]),
        lambda x: np.gradient(x, np.array([2, 1, 0], "uint8")),
        lambda x: np.gradient(x * [1, NAN, 1]),
        lambda x: np.interp(x, [1, 2, 3, 4], [-INF, 1e20, NAN, 1]),
        lambda x: np.interp(x - 0.5, [0, 1], [-INF, 1]),
        lambda x: np.linspace(x[0], 50, 50).astype(int),
        lambda x: np.convolve(np.pad(x * [1, INF, 1], 3), [1, 2]),
        lambda x: np.convolve(x * [INF, 1, 1], [1, 2, 3, 4], "same"),
        lambda x: np.insert(x, [1], 7),
        lambda x: np.lexsort((x, -x)),
        lambda x: np.digitize(1.5, x) + np.isin(x, (1, 2)) + np.array_equal(x, 0),
    ],
)
def test_awkward_values_are_numpys(call, device):
    x = np.array([1.0, 2.0, 4.0])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(host(call(tg.tensor(x))), call(x), rtol=1e-15)
