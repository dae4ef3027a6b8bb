"""`python -m tapegraph info`: tries each device, and says what to install for what is missing."""

import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import numpy as np

import tapegraph as tg
from tapegraph.backend import blas, cards, cudnn, devices, libraries, nccl
from tapegraph.backend.devices import CPU
from tapegraph.cli import datasets
from tapegraph.compiler.cpu import jit
from tapegraph.distributed import job
from tapegraph.viz import render

Row = tuple[str, str]

_TOLERANCE = 0.02  # of float16, relative to the largest value
# Each op, with the shapes of its operands.
_TRIALS: dict[str, tuple[Callable[..., tg.Tensor], list[tuple[int, ...]]]] = {
    "kernel": (tg.softmax, [(32, 64)]),
    "matrix product": (tg.matmul, [(32, 64), (64, 32)]),
    "convolution": (tg.conv2d, [(2, 8, 8, 8), (8, 8, 3, 3)]),
    "attention": (tg.scaled_dot_product_attention, [(2, 2, 64, 64)] * 3),
}


def report() -> str:
    rows = [("tapegraph", f"{tg.__version__} on Python {platform.python_version()}")]
    rows += [
        (name, _version(name) or "not installed")
        for name in ("numpy", "scipy", "ml_dtypes", "safetensors", "graphviz", "tqdm")
    ]
    with warnings.catch_warnings(action="ignore"):  # the rows say the same
        rows += _device_rows()
    rows.append(("mpi4py", _version("mpi4py") or f"missing, for several processes: {job.INSTALL}"))
    renderer, sklearn = render.renderer(), _version("scikit-learn")
    pictures = f"work, with {renderer}" if renderer else "DOT text only"
    if renderer in (None, render.PLAIN):
        pictures += f": {render.remedy()}"
    rows.append(("pictures", pictures))
    rows.append(
        ("demo digits", f"work, with scikit-learn {sklearn}" if sklearn else f"missing: {datasets.INSTALL}")
    )
    return "\n".join(f"{name:<18}{' '.join(text.split())}" for name, text in rows)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _device_rows() -> Iterator[Row]:
    yield from _tried(CPU, "")
    if problem := jit.problem():
        slower = "tg.compile, and activations on large arrays, would be several times as fast"
        yield "  loops", f"by NumPy, since {problem}. With compiled ones, {slower}: {jit.INSTALL}"
    else:
        yield "  loops", f"by llvmlite {_version('llvmlite')}, on {jit.thread_count()} threads"
    if problem := devices.gpu_problem():
        present = cards.present()
        where = f"For {present[0]}" if present else "With an NVIDIA GPU"
        yield "cuda", f"not available: {problem}. {where}: {devices.what_to_install()}"
        yield from [("  limit", each) for card in present[:1] for each in card.limits()]
    for number, device in enumerate(devices.gpu_names if devices.gpu_count() else ()):
        cupy, card = sys.modules["cupy"], cards.from_cupy(number)
        memory = cupy.cuda.runtime.getDeviceProperties(number)["totalGlobalMem"] / 2**30
        yield from _tried(device, f": {card}, {memory:.0f} GiB, CuPy {cupy.__version__}")
        yield from [("  limit", each) for each in card.limits() or ["none; it has bfloat16 and TF32"]]
        yield "  extra", card.install()
    uses = {"cuBLAS": "tg.capture", "cuDNN": "fast convolution", "NCCL": "training on several GPUs"}
    for (name, use), module in zip(uses.items(), (blas, cudnn, nccl), strict=True):
        if devices.gpu_count() and (not module.library() or name in libraries.failures):
            state = f"fails ({libraries.failures[name]})" if name in libraries.failures else "missing"
            yield name, f"{state}. It is for {use}: {devices.what_to_install()}"
        elif devices.gpu_count():
            yield name, "loads"
    try:
        yield "default device", devices.get_default_device()
    except (ValueError, RuntimeError) as error:
        yield "default device", f"none: {error}"


def _tried(device: str, described: str) -> list[Row]:
    with ThreadPoolExecutor(1) as pool:  # a new thread plans afresh, so cuDNN is really asked
        rows = [(f"  {name}", pool.submit(_trial, name, device).result()) for name in _TRIALS]
    has_failed = any(text.startswith("fails") for _, text in rows)
    return [(device, ("fails" if has_failed else "works") + described), *rows]


def _trial(name: str, device: str) -> str:
    """Run an op and its backward in float16, compare with float64 on the CPU, and say what did the work."""
    function, shapes = _TRIALS[name]
    operands = [np.random.default_rng(i).standard_normal(shape) for i, shape in enumerate(shapes)]

    def results(dtype: str, device: str) -> list[np.typing.NDArray[np.float64]]:
        y, pull = tg.vjp(function, *[tg.tensor(x.astype("float16"), dtype, device) for x in operands])
        return [x.numpy().astype(float) for x in (y, *pull(y))]

    cudnn.answers.clear()
    try:
        got = results("float16", device)
    except Exception as error:
        return f"fails: {error}"
    for ours, expected in zip(got, results("float64", CPU), strict=True):
        if not np.abs(ours - expected).max() <= _TOLERANCE * np.abs(expected).max():
            return "fails: the result is wrong"
    return f"by {'NumPy' if device == CPU else _engine(name)}"


def _engine(name: str) -> str:
    """Return what has just done a trial's work on a GPU."""
    products = "cuBLAS" if blas.library() else "CuPy"
    if name in ("kernel", "matrix product"):
        return "our own CUDA" if name == "kernel" else products
    refusals = [each for each in cudnn.answers if each is not None]
    if cudnn.answers and not refusals:
        return "cuDNN"
    why = f"cuDNN declines: {refusals[0].splitlines()[0]}" if refusals else "cuDNN is not in use"
    return f"our own CUDA and {products}, which is slower, since {why}"
