"""The vector functions of compiled CPU loops, against the C library in higher precision."""

import numpy as np
import pytest
import scipy.special

import tapegraph as tg
from tapegraph.compiler.cpu import jit

pytestmark = pytest.mark.skipif(bool(jit.problem()), reason=str(jit.problem()))

REFERENCES = {name: getattr(np, name) for name in ("exp", "expm1", "tanh", "log", "log1p", "sin", "cos")}
REFERENCES |= {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "erf": lambda x: scipy.special.erf(x.astype(float))}


def arguments(dtype):
    """Numbers of every size and both signs, many of the usual sizes, and the ends of the ranges."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = 2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 20_000)
    ends = [
        0,
        1,
        np.inf,
        np.nan,
        info.max,
        info.tiny,
        info.smallest_subnormal,
        np.log(float(info.max)) - 1e-3,
    ]
    usual = [rng.uniform(0, top, 20_000) for top in (2, 10, 800)]
    x = np.concatenate([sizes, *usual, np.arange(1, 2000) * np.pi / 2, ends]).astype(dtype)
    return np.concatenate([x, -x])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", REFERENCES)
def test_within_4_in_the_last_place(name, dtype):
    compiled, x = tg.compile(getattr(tg, name)), arguments(dtype)
    got = compiled(tg.tensor(x)).numpy()
    assert all(each.source for each in compiled._report().launched)
    with np.errstate(all="ignore"):
        wanted = REFERENCES[name](x.astype(np.longdouble)).astype(dtype)
        is_usual = np.isfinite(wanted)
        np.testing.assert_array_equal(got[~is_usual], wanted[~is_usual])
        errors = abs(got - wanted)[is_usual] / np.spacing(
            np.minimum(abs(wanted[is_usual]), np.finfo(dtype).max / 2)
        )
    assert errors.max() <= 4, x[is_usual][errors.argmax()]
    assert (np.signbit(got) == np.signbit(wanted))[wanted == 0].all()
