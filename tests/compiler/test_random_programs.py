"""Random programs, compiled, against plain runs. On the stand-in their generated CUDA runs on the shim."""

import os

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.backend import driver
from tapegraph.compiler import launching
from tapegraph.compiler.cpu import jit
from tests.conftest import HAS_REAL_GPU
from tests.support import nvrtc
from tests.support.helpers import host
from tests.support.programs import Program

FIRST = int(os.environ.get("FIRST_SEED", 0))
ON_A_CPU, ON_A_GPU = (int(os.environ.get("SEEDS", n)) for n in (150, 40 if HAS_REAL_GPU else 8))
MIXES = {("float64",): 1e-9, ("float32", "float64"): 3e-4, ("float32", "bfloat16", "float16"): 0.25}


def derivatives(program, order):
    gradient = tg.grad(program.energy, (0, 1, 2))
    if order == 1:
        return lambda *xs: [*program(*xs), *gradient(*xs)]
    return tg.grad(lambda *xs: sum(tg.sin(each).sum() for each in gradient(*xs)), (0, 1, 2))


def check(seed, device):
    mix = list(MIXES)[[0, 0, 1, 2, 0][seed % 5]]
    order = 2 if seed % 5 == 4 else 1
    program = Program(seed, mix, 14 if order == 1 else 8)
    f, inputs = derivatives(program, order), program.inputs(device)
    compiled = tg.compile(f)
    # A recording that froze any of its own inputs' values would give other results in the last call.
    first, _, last = (compiled(*xs) for xs in (inputs, [0.5 - x for x in inputs], inputs))
    for got, wanted in zip(first, f(*inputs), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = host(got), host(wanted)
        np.testing.assert_allclose(got, wanted, 0, MIXES[mix] * abs(wanted).max(initial=1))
    assert [x.numpy().tobytes() for x in last] == [x.numpy().tobytes() for x in first]


@pytest.mark.parametrize(
    "seed", [pytest.param(FIRST + n, marks=[pytest.mark.slow] * (n >= 30)) for n in range(ON_A_CPU)]
)
def test_on_a_cpu(seed):
    check(seed, "cpu")


@pytest.mark.parametrize("seed", range(FIRST, FIRST + 20))
def test_on_a_cpu_without_llvm(seed, monkeypatch):
    monkeypatch.setattr(jit, "problem", lambda: "llvmlite is not installed")
    check(seed, "cpu")


@pytest.mark.parametrize("seed", range(FIRST, FIRST + ON_A_GPU))
def test_on_a_gpu(seed, gpu):
    check(seed, gpu)


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
def test_nvrtc_compiles_the_generated_source_without_a_warning(architecture, gpu):
    sources = {}
    for seed in range(5):
        program = Program(seed, list(MIXES)[seed % 3])
        compiled = tg.compile(derivatives(program, 1))
        compiled(*program.inputs(gpu))
        sources |= dict.fromkeys(each.source for each in compiled._report().launched)
    for text in nvrtc.share_of(list(sources), architecture)[:6]:
        whole = driver.PRELUDE.read_text() + launching._function(text).source
        assert nvrtc.build(whole, [], architecture, is_optimised=False) == (True, "")
