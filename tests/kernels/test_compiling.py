"""NVRTC compiles every family of kernels, written or generated, for each kind of card."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import tapegraph as tg
from tapegraph.backend import driver, launcher, plans
from tapegraph.compiler import fused_source
from tests.compiler.test_fuse import BINARY, UNARY
from tests.ops.test_element_kernels import SOFT, STENCIL
from tests.support import nvrtc
from tests.support.helpers import FLOATS, value_and_gradients
from tests.support.variants import VARIANTS

FOLDER = Path(tg.__file__).parent
for_each_card = pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES, ids="sm_{}".format)


def assert_compiles(source, expressions, *settings, **options):
    assert nvrtc.build(driver.PRELUDE.read_text() + source, expressions, *settings, **options) == (True, "")


def source_of(file):
    return driver.read(next(FOLDER.rglob(file)))


def test_every_kernel_is_in_the_table_of_variants():
    found = {
        path.name: set(re.findall(r"__global__ void (?:__launch_bounds__\(.*\)\s+)?(\w+)", path.read_text()))
        for path in FOLDER.rglob("*.cu*")
    }
    listed = {file: set(kernels) for file, kernels in VARIANTS.items()}
    assert {file: kernels for file, kernels in found.items() if kernels} == listed


@pytest.mark.parametrize("file", VARIANTS)
def test_one_variant_of_each_kernel_compiles(file):
    assert_compiles(source_of(file), [each[0] for each in VARIANTS[file].values()])


@pytest.mark.slow
@for_each_card
@pytest.mark.parametrize("file", VARIANTS)
def test_every_variant_compiles_for_some_card_and_every_kernel_for_each(file, architecture):
    shares = [nvrtc.share_of(each[1:] or each, architecture) for each in VARIANTS[file].values()]
    expressions = [expression for share in shares for expression in share]
    assert_compiles(source_of(file), expressions, architecture, is_optimised=False)


def test_the_atomic_that_only_hopper_has_compiles():
    assert_compiles(source_of("planes_tf32.cu"), ["combine_tf32<1, true, true, int>"], 90)


# Each of these makes the package generate the kernels of one family.


def map_elements(dtype):
    unary, binary = UNARY.split(), [*BINARY.split(), "divide", "hypot", "arctan2", "logaddexp"]
    if dtype == "int16":
        unary, binary = ["abs", "sign", "floor", "invert"], [*BINARY.split(), "bitwise_and"]
    if dtype == "complex64":
        unary, binary = ["abs", "exp", "conj", "square"], ["add", "multiply", "divide", "equal"]

    @tg.fuse
    def everything(a, b):
        return [getattr(tg, name)(a) for name in unary] + [getattr(tg, name)(a, b) for name in binary]

    everything(tg.ones((3, 5), dtype), tg.ones(5, dtype))  # An odd length gives each thread one element.
    tg.fuse(lambda a, b, number: a * number + b)(tg.ones((3, 8), dtype), tg.ones((3, 1), dtype), 2)


def reduce_along(axis, dtype):
    x = tg.ones((64, 64), dtype)
    x.sum(axis), x.max(axis)


def call_element_functions(dtype):
    x, soft, drift = tg.ones((2, 2), dtype), tg.Kernel(SOFT), tg.Kernel(STENCIL)
    if dtype == "complex64":
        drift(x, 1)
    else:
        value_and_gradients(lambda x, k: soft(drift(x, 1), k), x, x)


# For each family: a text that only its sources hold, what generates them, and the dtypes for that.
GENERATED = {
    "mapping": ("store(y0 + ", map_elements, [*FLOATS, "int16", "complex64"]),
    "AlongRows": ("AlongRows<", functools.partial(reduce_along, 1), FLOATS),
    "DownColumns": ("DownColumns<", functools.partial(reduce_along, 0), FLOATS),
    "element function": ("void tg_launch(", call_element_functions, ["float32", "float64", "complex64"]),
}


def test_every_generator_of_kernels_has_a_sample():
    """If this fails, give the new family a row in `GENERATED`, and then name it here."""
    writes_a_kernel = re.compile(r"__global__ void [\w{]|(Elementwise|Reduction|Raw)Kernel\(")
    files = {path.name for path in FOLDER.rglob("*.py") if writes_a_kernel.search(path.read_text("utf-8"))}
    # tests/compiler/test_random_programs.py samples the kernels of a compiled step.
    assert files == {"fused_source.py", "element_functions.py", "launching.py"}
    writers = re.findall(r"^def ([a-z]\w*)", inspect.getsource(fused_source), re.MULTILINE)
    assert set(writers) == {"mapping", "reducing"}
    reductions = re.findall(r"struct (\w+) \{[^{]*static void run\(", source_of("fused.cuh"))
    assert set(reductions) == GENERATED.keys() - {"mapping", "element function"}


@pytest.fixture
def planned_kernels(gpu, monkeypatch):
    """Give the source and the instance of each kernel that is planned, as a set. None of them is run."""
    kernels = set()

    def note(function, bound, *_):
        kernels.add((function.source, bound.instance[1]))
        return functools.partial(launcher._only_allocate, bound)

    monkeypatch.setattr(driver.Function, "plan_bound", note)
    monkeypatch.setattr(plans, "_local", plans._Local())
    return kernels


@pytest.mark.slow
@for_each_card
@pytest.mark.parametrize("family", GENERATED)
def test_generated_kernels_compile_for_each_card(family, architecture, planned_kernels):
    text, generate, dtypes = GENERATED[family]
    for dtype in nvrtc.share_of(dtypes, architecture):
        generate(dtype)
    kernels = [(source, expression) for source, expression in planned_kernels if text in source]
    assert kernels
    for source, expression in kernels:
        assert_compiles(source, [expression], architecture)
