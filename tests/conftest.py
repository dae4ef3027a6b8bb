"""The fixtures for devices and peers, and how the tests are marked and run in parallel."""

import contextlib
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

import tapegraph as tg
from tapegraph.backend import devices
from tapegraph.kernels.indexing import bounds
from tests.support import shim
from tests.support import standin as standin_gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[
        HealthCheck.function_scoped_fixture,
        HealthCheck.too_slow,
        HealthCheck.differing_executors,
    ],
)
settings.load_profile("seeded")

# The stand-in's packages can be imported only under their own names, and some of the programs need CuPy.
collect_ignore = ["support/standin", "rebinding/programs"]

HAS_REAL_GPU = bool(devices.gpu_count())
PEERS = {"torch", "jax"}  # the fixtures that import one


def pytest_addoption(parser):
    parser.addoption(
        "--standin", action="store_true", help="without a GPU, run every `device` test on the stand-in too"
    )


def pytest_configure(config):
    """Give each worker one thread, or the workers' matrix products would fight over the cores."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every child process would compile the package again
    if config.getoption("numprocesses", None):
        for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS":
            os.environ.setdefault(name, "1")


def pytest_itemcollected(item):
    if PEERS & set(getattr(item, "fixturenames", ())):
        item.add_marker("peers")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Put the tests of one case of the op table together, so that one worker alone takes its differences."""
    firsts = {}

    def place(numbered):
        number, item = numbered
        case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
        return number if case is None else firsts.setdefault(id(case), number)

    items[:] = [item for _, item in sorted(enumerate(items), key=place)]


def pytest_collection_finish():
    """Hide the collected tests from the cycle collector, which would otherwise walk them again and again."""
    gc.freeze()


def pytest_generate_tests(metafunc):
    """Give the fixture `device` its devices."""
    if "device" in metafunc.fixturenames:
        marks = {mark.name for mark in metafunc.definition.iter_markers()}
        is_asked = "standin" in marks or metafunc.config.getoption("standin")
        has_gpu = HAS_REAL_GPU or (is_asked and "no_standin" not in marks)
        metafunc.parametrize("device", ["cpu", "cuda"] if has_gpu else ["cpu"], indirect=True)


@pytest.fixture(autouse=True)
def fresh_state():
    tg.set_default_device("cpu")
    tg.manual_seed(0)
    yield
    tg.set_default_device(None)
    devices.pending_checks.clear()
    bounds._faults.clear()


@pytest.fixture
def gpu(monkeypatch):
    """Make a GPU the default device: the real one if there is one, and otherwise the stand-in."""
    if not HAS_REAL_GPU and (reason := shim.problem()):
        pytest.skip(reason)
    with contextlib.nullcontext() if HAS_REAL_GPU else standin_gpu.plugged_in(monkeypatch):
        tg.set_default_device("cuda")
        yield tg.get_default_device()


@pytest.fixture
def real_gpu(request):
    """Like `gpu`, for a test of speed, of size, or of a library that the stand-in lacks."""
    if not HAS_REAL_GPU:
        pytest.skip("needs a real GPU")
    return request.getfixturevalue("gpu")


@pytest.fixture
def standin(request):
    """Like `gpu`, for a test that counts launches or relies on poisoned memory."""
    if HAS_REAL_GPU:
        pytest.skip("the stand-in cannot share a process with a real GPU")
    return request.getfixturevalue("gpu")


@pytest.fixture
def device(request):
    """Run the test on the CPU and on a real GPU. The marker `standin` or `--standin` adds the stand-in."""
    return request.param if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    """Run the test on the CPU and on `gpu`, so that it reaches both the twins and the CUDA kernels."""
    return request.param if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="the oracle tests need PyTorch")
