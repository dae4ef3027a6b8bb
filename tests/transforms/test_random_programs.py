"""Seeded programs of views and writes: `vmap` against a loop, and forward mode against reverse mode."""

import numpy as np
import pytest

import tapegraph as tg
from tests.engine.test_random_programs import plainly, program
from tests.support.helpers import assert_close
from tests.support.programs import Program

pytestmark = pytest.mark.filterwarnings("error")


def seeds(quick, total):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total))]


def assert_all_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert_close(np.append(a, 1), np.append(b, 1), 1e-9)


def numpy_program(seed):
    """Return a function of two arrays, which gives a loss and all its arrays, and a batch for each."""
    rng = np.random.default_rng(seed)

    def f(a, b):
        loss, pool = program(seed, tg.checkpoint if seed % 4 == 1 else plainly, a, b)
        return loss, *pool

    return f, *[rng.uniform(-0.7, 0.7, (3, *shape)) for shape in [(3, 4), (6,)]]


def looped(f, *batches):
    results = [f(*[x.copy() for x in member]) for member in zip(*batches, strict=True)]
    return [np.stack(each) for each in zip(*results, strict=True)]


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_a_batch_of_a_program_that_writes(seed):
    f, a, b = numpy_program(seed)
    gradients, same = tg.grad(lambda a, b: f(a, b)[0], (0, 1)), np.stack([b[0]] * 3)
    assert_all_close(tg.vmap(f)(a, b), looped(f, a, b))
    assert_all_close(tg.vmap(gradients, (0, None))(a, b[0]), looped(gradients, a, same))
    of_a, of_b = tg.grad(lambda a, b: tg.vmap(lambda a: f(a, b.copy())[0])(a).sum(), (0, 1))(a, b[0])
    each_a, each_b = looped(gradients, a, same)
    assert_all_close([of_a, of_b], [each_a, each_b.sum(0)])

    grid = tg.vmap(lambda a: tg.vmap(lambda b: gradients(a, b))(b[:2]))(a)
    assert_all_close(grid, looped(lambda a: looped(gradients, [a, a], b[:2]), a))


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_tangents_of_a_program_that_writes(seed):
    f, (a, da, _), (b, db, _) = numpy_program(seed)

    def loss(a, b):
        return f(a, b)[0]

    def slope(a, b):
        return sum(np.sum(g * d) for g, d in zip(tg.grad(loss, (0, 1))(a, b), (da, db), strict=True))

    def forward(a, b):
        return tg.jvp(loss, (a, b), (da, db))[1]

    curves = tg.grad(slope, (0, 1))(a, b)
    curvature = np.sum(curves[0] * da) + np.sum(curves[1] * db)
    assert_all_close([forward(a, b), tg.jvp(forward, (a, b), (da, db))[1]], [slope(a, b), curvature])
    assert_all_close(tg.jvp(tg.grad(loss, (0, 1)), (a, b), (da, db))[1], curves)
    assert_all_close(tg.grad(forward, (0, 1))(a, b), curves)

    # The first goes by rows, and the second by columns.
    hessian = tg.hessian(loss, (0, 1))(a, b)
    assert_all_close([np.tensordot(row[0], da) + row[1] @ db for row in hessian], curves)
    columns = tg.jacobian(lambda t: tg.grad(loss, (0, 1))(a + t.sum() * da, b + t.sum() * db))(np.zeros(2))
    assert_all_close([each[..., 1] for each in columns], curves)


@pytest.mark.parametrize("seed", seeds(2, 120))
def test_a_program_of_many_ops_plain_and_compiled(seed, device):
    f = Program(seed)
    xs, gradients = f.inputs(device), tg.grad(f.energy, (0, 1, 2))
    batches = [tg.stack([x, tg.cos(x)]) for x in xs]
    expected = [
        each.numpy() for each in map(tg.stack, zip(gradients(*xs), gradients(*map(tg.cos, xs)), strict=True))
    ]
    slope = sum(np.sum(each[0] * x.numpy()) for each, x in zip(expected, xs, strict=True))

    def run(*batches):
        xs = [x[0] for x in batches]
        along = tg.jacobian(lambda t: tg.stack([f.energy(*[x * t.sum() for x in xs])] * 5))
        columns = along(tg.full(2, 0.5, "float64"))
        return *tg.vmap(gradients)(*batches), tg.jvp(f.energy, xs, xs)[1], columns[0, 1]

    for each in run, tg.compile(run):
        assert_all_close([y.numpy() for y in each(*batches)], [*expected, slope, slope])
