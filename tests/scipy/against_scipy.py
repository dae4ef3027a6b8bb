"""Compares a function of `tapegraph.scipy` with SciPy's, and its derivatives with finite differences.

A case is a function of a module and some arrays, such as `lambda m, a, b: m.solve(a, b)`.
"""

import functools
import importlib

import numpy as np

import tapegraph as tg
from tapegraph.utils.trees import leaves_of
from tests.support.helpers import assert_close


def normal(*shape, dtype="float64", seed=0):
    real, imag = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real, dtype)


def real_module(ours):
    return importlib.import_module(ours.__name__.removeprefix("tapegraph."))


def check_values(ours, case, *arrays, tolerance=1e-11):
    """The inputs are tracked if they can be, so SciPy cannot answer in our place."""
    tensors = [tg.tensor(x, requires_grad=x.dtype.kind in "fc") for x in arrays]
    with tg.Graph():
        found = case(ours, *tensors)
    for got, expected in zip(leaves_of(found), leaves_of(case(real_module(ours), *arrays)), strict=True):
        assert_close(got, expected, tolerance)
        if isinstance(got, tg.Tensor):
            assert got.device == tg.get_default_device()
            assert got.dtype == getattr(expected, "dtype", got.dtype)


def check(ours, case, *arrays, order=2):
    """Check values, and derivatives along random directions in all the inputs at once, which is quick."""
    check_values(ours, case, *arrays)
    starts = [tg.tensor(x) for x in arrays]
    steps = [tg.tensor(normal(*x.shape, 2, dtype=x.dtype, seed=i + 9)) for i, x in enumerate(arrays)]

    def moved(t):
        results = leaves_of(
            case(ours, *[x + (step * t).sum(-1) for x, step in zip(starts, steps, strict=True)])
        )
        return sum(map(_weighted_sum, results))

    tg.testing.gradcheck(moved, tg.zeros(2, "float64"), order=order)
    _check_tangent_and_batch(moved, order)


def _check_tangent_and_batch(f, order):
    """A function that the host must steer may refuse a batch, but none may get it wrong."""
    points = tg.tensor([[0, 0], [1e-3, -1e-3]], "float64")
    gradients = tg.stack([tg.grad(f)(point) for point in points])
    if order > 1:
        tangent = tg.jvp(f, (points[0],), (tg.ones(2, "float64"),))[1]
        assert_close([1, tangent.item()], [1, gradients[0].sum().item()], 1e-7)
    try:
        batch = tg.vmap(tg.grad(f))(points)
    except RuntimeError as error:
        assert "vmap" in str(error)
    else:
        assert_close(batch, gradients, 1e-9)


def _weighted_sum(y):
    if not isinstance(y, tg.Tensor) or y.dtype.kind not in "fc":
        return 0
    return (y * normal(*y.shape, dtype=y.dtype, seed=7)).real.sum()


def check_transforms(ours, case, *arrays, compiles=True):
    """Check that `checkpoint` and `compile` give a plain call's gradients, for new values at each call."""

    def loss(*tensors):
        return sum((abs(y) ** 2).sum() for y in leaves_of(case(ours, *tensors)) if isinstance(y, tg.Tensor))

    def gradients(f):
        return tg.grad(f, argnums=tuple(range(len(arrays))))

    others = [gradients(functools.partial(tg.checkpoint, loss))] + [tg.compile(gradients(loss))] * compiles
    for scale in 1, 1.1, 0.9:
        tensors = [tg.tensor(x * scale) for x in arrays]
        expected = gradients(loss)(*tensors)
        for other in others:
            for got, wanted in zip(other(*tensors), expected, strict=True):
                assert_close(got, wanted, 1e-10)


def check_names(ours):
    """None of our imports or helpers may hide a name of SciPy's."""
    real = real_module(ours)
    for name, value in vars(ours).items():
        if not name.startswith("_") and hasattr(real, name) and value is not getattr(real, name):
            is_answering = (
                getattr(value, "__code__", None) and value.__code__.co_qualname == "answering.<locals>.call"
            )
            assert is_answering or type(value).__name__ == "_Distribution" or name == "distance", name
            assert not is_answering or value.__name__ == getattr(real, name).__name__
