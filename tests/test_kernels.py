"""The CUDA sources: that they compile for a GPU, and that they agree with their NumPy twins."""

import re
from pathlib import Path

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.kernels import conv, devices, indexing, launcher, pool, random, softmax
from tapegraph.kernels.window import sliding
from tests.conftest import GPU
from tests.helpers import FLOATS, assert_close, strided
from tests.variants import VARIANTS

FOLDER = Path(launcher.__file__).parent
TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-6, "float64": 1e-14}


def test_every_kernel_is_in_the_table_of_variants():
    found = {
        path.name: set(re.findall(r"__global__ void (\w+)", path.read_text())) for path in FOLDER.glob("*.cu")
    }
    assert found == {file: set(kernels) for file, kernels in VARIANTS.items()}


@pytest.mark.parametrize("file, name", [(file, name) for file in VARIANTS for name in VARIANTS[file]])
def test_nvrtc_compiles_every_variant(file, name):
    nvrtc = pytest.importorskip(
        "cuda.bindings.nvrtc", reason="needs NVRTC, which pip has for Linux and Windows"
    )
    source = launcher._PRELUDE.read_text() + launcher._read(FOLDER / file)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), file.encode(), 0, [], [])
    for expression in VARIANTS[file][name]:
        nvrtc.nvrtcAddNameExpression(program, expression.encode())
    options = [option.encode() for option in (*launcher._OPTIONS, "--gpu-architecture=sm_90")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert not log.strip(b"\0 \n"), log.decode()
    assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0


# Each of these runs some kernels on the default device, always on the same numbers.

WINDOWS = [
    ((7, 9), 3, 2, 1, 1, True),
    ((5, 1), (2, 1), 1, (1, 0), (3, 1), False),
    ((6, 11), (1, 4), (4, 3), (0, 2), (1, 2), True),
    ((18, 19), 17, 1, 0, 1, False),
    ((13,), 3, 2, 1, 2, False),
    ((4, 5, 3), (2, 3, 2), (1, 2, 1), (1, 1, 0), 1, True),
]


def noise(shape, dtype, coarse=False):
    values = np.random.default_rng(len(shape)).standard_normal(shape)
    if coarse:  # with ties, and with the values that comparisons get wrong
        values = np.round(values)
        values.flat[::37], values.flat[3::7] = np.nan, -np.inf
    return strided(tg.tensor(values, dtype, "cpu").numpy()).data


def run_pooling(dtype):
    for settings in WINDOWS:
        window = sliding(*settings)
        x = noise((2, 3, *window.input), dtype, coarse=True)
        y, winners = pool.max_pool(x, window)
        yield from (y, winners, pool.from_winners(noise(x.shape, dtype), winners, window))
        yield pool.to_winners(noise(y.shape, dtype), winners, window)


def run_convolution(dtype):
    for settings in WINDOWS:
        window = sliding(*settings[:5])
        x, w = noise((3, 4, *window.input), dtype), noise((6, 2, *window.kernel), dtype)
        y = noise((3, 6, *window.output), dtype)
        yield conv.convolve(x, w, None, window, 2)
        yield conv.image_adjoint(y, w, window, 2)
        yield conv.filter_adjoint(x, y, window, 2)


def run_softmax(dtype):
    for rows, length in (1, 1), (9, 31), (3, 33), (2, 1024), (3, 1025):
        x = noise((rows, length), dtype)
        x[0, ::2] = x[1:2] = -np.inf
        yield from (softmax.softmax(x, 1), softmax.softmax(x.T, 0, log=True))
    yield softmax.softmax(noise((3, 40), dtype, coarse=True), 1)


def run_scatter(dtype):
    for count, width in (1, 1), (300, 1), (70, 13):
        x = noise((11, width), dtype).copy()
        rows = np.random.default_rng(0).integers(-11, 11, count)
        indexing.Selection((rows,), x.shape, devices.device_of(x)).add(x, noise((count, width), dtype))
        yield x


def run_random(dtype):
    tg.manual_seed(2**63 + 12345)
    for count in 1, 7, 8, 9, 2049:
        yield random.uniform((count,), np.dtype(dtype), tg.get_default_device())


RUNS = [run_pooling, run_convolution, run_softmax, run_scatter, run_random]


def compare_with_twins(run, dtype, switch_to_cuda_source):
    twins = list(run(dtype))
    switch_to_cuda_source()
    for got, twin in zip(run(dtype), twins, strict=True):
        assert got.dtype == twin.dtype
        assert_close(got, twin, 0 if run is run_random or twin.dtype.kind == "u" else TOLERANCE[dtype])


@pytest.fixture(params=["shim", *GPU])
def switch(request):
    return (
        request.getfixturevalue("use_shim")
        if request.param == "shim"
        else lambda: tg.set_default_device("cuda")
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("run", RUNS)
def test_kernels_agree_with_their_twins(run, dtype, switch):
    compare_with_twins(run, dtype, switch)


@pytest.mark.parametrize("run", RUNS)
def test_kernels_agree_with_64_bit_indices_and_too_few_blocks(run, switch, monkeypatch):
    monkeypatch.setattr(launcher, "_INT_INDEX_LIMIT", 0)
    monkeypatch.setattr(launcher, "_MAX_BLOCKS", 1)
    compare_with_twins(run, "float32", switch)


@pytest.mark.parametrize(
    "run, module, kernel, right, wrong",
    [
        (run_pooling, pool, "_MAX_POOL", "i < Index(w.input[axis])", "i <= Index(w.input[axis])"),
        (run_pooling, pool, "_MAX_POOL", "value > best", "value >= best"),
        (run_pooling, pool, "_TO_WINNERS", "o >= 0 &&", "o > 0 &&"),
        (run_convolution, conv, "_UNFOLD", "written < w.taps()", "written <= w.taps()"),
        (run_convolution, conv, "_FOLD", "<= span", "< span"),
        (run_softmax, softmax, "_SOFTMAX", "int warp = 1;", "int warp = 2;"),
        (run_scatter, indexing, "_TOTAL_REPEATS", "k < end", "k < end - 1"),
        (run_random, random, "_UNIFORM", "i >= count", "i > count"),
    ],
)
def test_a_planted_off_by_one_is_caught(run, module, kernel, right, wrong, use_shim, monkeypatch):
    kernel = getattr(module, kernel)
    assert kernel._source.count(right) == 1
    monkeypatch.setattr(kernel, "_source", kernel._source.replace(right, wrong))
    monkeypatch.setattr(kernel, "_compiled", {})
    with pytest.raises(AssertionError, match=r"Not equal to tolerance|out of bounds"):
        compare_with_twins(run, "float32", use_shim)


def test_convolution_in_parts_equals_convolution_at_once(device, monkeypatch):
    whole = list(run_convolution("float64"))
    monkeypatch.setattr(conv, "_CPU_COLUMNS", 1500)
    monkeypatch.setattr(conv, "_GPU_COLUMNS", 1500)
    for got, expected in zip(run_convolution("float64"), whole, strict=True):
        assert_close(got, expected, 1e-14)
