"""A stand-in GPU, "cuda:0", on which the package's GPU code runs unchanged on a machine that has none.

`packages/` holds stand-ins for CuPy and nvmath-python under their own names. `cupy/card.py` is the memory
and the streams behind them, and `tests/support/shim` compiles our kernels. NCCL and cuSPARSE are absent,
and so is cuDNN unless a test plugs in `frontend.py`. Tests get the stand-in from the fixtures `gpu` and
`standin`. A script gets it like this:

    PYTHONPATH=.:tests/support/standin/packages python script.py
"""

import collections
import contextlib
import functools
import importlib
import sys
from pathlib import Path

import tapegraph as tg
from tapegraph.backend import blas, devices, driver

PACKAGES = Path(__file__).with_name("packages")
_PACKAGE = str(Path(tg.__file__).parent)
_MODULES = (
    *("cupy", "cupy._array", "cupy.card", "cupy.cuda", "cupy.fft", "cupy.linalg"),
    *("cupyx", "cupyx.scipy", "cupyx.scipy.fft", "cupyx.scipy.special"),
    *("cupyx.scipy.linalg", "cupyx.scipy.ndimage", "cupyx.scipy.signal"),
    *("nvmath", "nvmath.bindings", "nvmath.bindings.cublas", "nvmath.bindings.cublasLt"),
)
_LAUNCHES = ("kernel", "cupy", "cublas", "cudnn", "cufft", "copy", "graph")


@functools.cache
def _modules():
    """Import the stand-in packages once, and leave no trace of them in `sys.modules`."""
    others = {name: sys.modules.pop(name) for name in _MODULES if name in sys.modules}
    sys.path.insert(0, str(PACKAGES))
    try:
        return {name: _filled(importlib.import_module(name)) for name in _MODULES}
    finally:
        sys.path.remove(str(PACKAGES))
        for name in _MODULES:
            sys.modules.pop(name, None)
        sys.modules.update(others)


def _filled(module):
    """Put into a module the functions that it makes on demand, where `tg.differentiable` looks for them."""
    if "__getattr__" in vars(module) and module.__name__.startswith("cupy"):
        like = importlib.import_module(module.__name__.replace("cupyx.", "").replace("cupy", "numpy"))
        names = [name for name in like.__all__ if callable(vars(like).get(name)) and name[0] != "_"]
        vars(module).update({name: getattr(module, name) for name in names})
    return module


def _forget_devices():
    for answer in devices.gpu_problem, devices.gpu_count, blas.library:
        answer.cache_clear()
    devices.gpu_array, devices.gpu_names[:] = None, []


def _checking_sizes(prepare):
    """The driver sees only the arguments' addresses, so their sizes are checked where a launch is planned."""

    def checked(kernel, bound, *rest):
        assert [cell.nbytes for cell in bound.cells] == kernel.parameter_sizes, (
            "an argument has the wrong size"
        )
        return prepare(kernel, bound, *rest)

    return checked


@contextlib.contextmanager
def plugged_in(monkeypatch):
    """Give this process the stand-in as its one GPU. `monkeypatch` must be undone afterwards."""
    for name, module in _modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(driver, "_make_launch", _checking_sizes(driver._make_launch))
    _forget_devices()
    try:
        assert devices.gpu_count() == 1, devices.gpu_problem()
        yield
    finally:
        _forget_devices()


class Counts:
    """What the host did within `counting`.

    `log` has a (kind, name) pair for each request to the card, in order. The kinds are "kernel" for ours,
    "cupy", "cublas", "cudnn", "cufft", "copy", "graph" for a whole replay, and "wait". `calls` counts the
    calls of the package's Python functions, by name.
    """

    def __init__(self):
        self.log, self.calls = [], collections.Counter()

    @property
    def launches(self):
        """The number of launches of each kind."""
        return collections.Counter(kind for kind, _ in self.log if kind in _LAUNCHES)

    @property
    def waits(self):
        """The number of times that the host waited for the card."""
        return sum(kind == "wait" for kind, _ in self.log)


@contextlib.contextmanager
def counting():
    """Count the stand-in's launches and waits, and this thread's Python calls. It gives a `Counts`."""
    card, counts, before = sys.modules["cupy.card"], Counts(), sys.getprofile()

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(_PACKAGE):
            counts.calls[frame.f_code.co_qualname] += 1

    card.logs.append(counts.log)
    sys.setprofile(profile)
    try:
        yield counts
    finally:
        sys.setprofile(before)
        card.logs.pop()
