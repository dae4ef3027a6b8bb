"""Loads cuDNN, and turns a graph of its operations into a function of addresses, for a planner to keep.

The frontend's public graph class is a layer of Python that describes every operand again at each call. So
this builds on the C++ class beneath it, through two private names: `_pybind_module.backend_graph` and its
`_execute`. `library` tries both, so a frontend that lacks one is reported as not working.
"""

import collections
import importlib.util
import math
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tapegraph.backend import cards, devices, driver, dtypes, libraries
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.driver import Lease
from tapegraph.backend.dtypes import DType

Build = Callable[..., Sequence[Any]]  # of the graph, the settings and the inputs; it gives the outputs
Execute = Callable[..., None]  # of the addresses of the inputs that are not None, and then of the outputs

MAX_ELEMENTS = 2**31 - 1
_FLOAT_NAMES = {dtypes.float16: "HALF", dtypes.bfloat16: "BFLOAT16", dtypes.float32: "FLOAT"}
_TYPE_NAMES = _FLOAT_NAMES | {dtypes.int64: "INT64"}
# The frontend reports these with the same exception as a case that it cannot do.
_NO_MEMORY = re.compile("ALLOC(ATION)?_FAILED|MemoryAllocation|out.of.memory", re.IGNORECASE)
_INTERNAL_FAILURE = re.compile("INTERNAL_ERROR|EXECUTION_FAILED")
# An attribute that cannot be set is one that the frontend knows but this cuDNN does not.
_NOT_LOADED = re.compile(
    "SUBLIBRARY|PREREQUISITE_MISSING|VERSION_MISMATCH|(unable|failed) to load|set_attribute", re.IGNORECASE
)
_BAD_CASE = re.compile("NOT_SUPPORTED|BAD_PARAM")

# For `info`, how the last plans went: None for one that was made, and otherwise cuDNN's reason.
answers: collections.deque[str | None] = collections.deque(maxlen=8)


class Spec(NamedTuple):
    """An operand, whose address will be aligned."""

    shape: Shape
    strides: Shape  # in elements
    dtype: DType

    @classmethod
    def packed(cls, shape: Shape, dtype: DType, order: Shape | None = None) -> Self:
        """Describe an array whose axes lie in memory in that order, outermost first."""
        axes = list(range(len(shape)) if order is None else order)
        strides = [math.prod([shape[i] for i in axes[axes.index(axis) + 1 :]]) for axis in sorted(axes)]
        return cls(shape, tuple(strides), dtype)


class _Local(threading.local):
    def __init__(self) -> None:
        self.handles: dict[int, Lease] = {}
        # The graphs that some plan still holds. Plans that pad their operands to one size share a graph.
        self.graphs: weakref.WeakValueDictionary[Any, Execute] = weakref.WeakValueDictionary()


_local = _Local()


@libraries.optional("cuDNN", "cudnn")
def library() -> Any:
    """Return `nvidia-cudnn-frontend` if it can really convolve on this machine, or None."""
    if importlib.util.find_spec("cudnn") is None:
        return None
    from cuda import pathfinder

    # The frontend looks for these by their bare names, which finds a system's copies but not pip's.
    runtime, _ = map(pathfinder.load_nvidia_dynamic_lib, ("cudart", "cudnn"))
    if runtime.abs_path:
        os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", runtime.abs_path)
    import cudnn

    if (version := cudnn.backend_version()) < 90000:
        raise RuntimeError(f"expected cuDNN 9 or later, got version {version}")
    card = cards.from_cupy(sys.modules["cupy"].cuda.Device().id)
    if version >= 91100 and card.capability < (7, 5):
        raise RuntimeError(f"cuDNN 9.11 and later do not support {card}; install nvidia-cudnn-cu12==9.10.2")
    _try_a_convolution(cudnn)
    return cudnn


def _try_a_convolution(cudnn: Any) -> None:
    """Raise if it fails. cuDNN loads its parts late, and on too old a card it fails only when it runs."""
    x, y = (sys.modules["cupy"].ones((8, 8, 1, 1), dtypes.float32) for _ in range(2))
    spec = Spec.packed(x.shape, x.dtype, (0, 2, 3, 1))
    execute = plan(cudnn, [spec, spec], [spec], convolve, "fprop", (0, 0), (1, 1), (1, 1))
    refusal = answers.pop()
    if execute is not None:
        execute(x.data.ptr, x.data.ptr, y.data.ptr)
    if (y.get() != len(x)).any():
        raise RuntimeError(f"a small convolution fails: {refusal or 'its result is wrong'}")


def convolve(graph: Any, name: str, padding: Any, stride: Any, dilation: Any, a: Any, b: Any) -> list[Any]:
    """Build the pass "fprop" of (x, w), "dgrad" of (y, w) or "wgrad" of (x, y)."""
    return [getattr(graph, f"conv_{name}")(a, b, padding=[*padding], stride=[*stride], dilation=[*dilation])]


def takes(*arrays: Array) -> bool:
    """Return whether cuDNN is loaded, and these are GPU arrays of a dtype and size that it takes."""
    return (
        devices.is_gpu_array(arrays[0])
        and arrays[0].dtype in _FLOAT_NAMES
        and all(x.dtype == arrays[0].dtype and 0 < x.size <= MAX_ELEMENTS for x in arrays)
        and library() is not None
    )


def plan(
    cudnn: Any,
    inputs: Sequence[Spec | None],
    outputs: Sequence[Spec],
    build: Build,
    *settings: Any,
    max_workspace: int | None = None,
) -> Execute | None:
    """Plan the graph that `build` makes, on the current device. Return None if cuDNN declines it."""
    cupy = sys.modules["cupy"]
    device, stream, allocate = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream, cupy.ndarray
    if (found := _local.graphs.get(key := (device, build, settings, *inputs, *outputs))) is not None:
        return found
    has_room = driver.make_room()  # or cuDNN would pass over an engine that it could not load
    if device not in _local.handles:
        _local.handles[device] = Lease(cudnn.create_handle, device)
    handle, set_stream = _local.handles[device].pointer, cudnn.set_stream
    pointer = getattr(handle, "backend_handle", handle)  # frontend 1.28 wraps it in an object
    set_stream(handle, stream().ptr)
    kinds = {dtype: getattr(cudnn.data_type, name) for dtype, name in _TYPE_NAMES.items()}
    single, notes = kinds[dtypes.float32], cudnn.numerical_note
    graph = cudnn._pybind_module.backend_graph(
        handle=pointer,
        io_data_type=kinds[outputs[0].dtype],
        intermediate_data_type=single,
        compute_data_type=single,
    )
    tensors = [x and graph.tensor(list(x.shape), list(x.strides), kinds[x.dtype]) for x in inputs]
    try:
        results = list(build(graph, *settings, *tensors))
        for y, (shape, strides, dtype) in zip(results, outputs, strict=True):
            y.set_output(True).set_dim(list(shape)).set_stride(list(strides)).set_data_type(kinds[dtype])
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([notes.NONDETERMINISTIC, notes.REDUCED_PRECISION_REDUCTION])
        if max_workspace is not None:
            graph.deselect_workspace_greater_than(max_workspace)
        graph.check_support()
        graph.build_plans()
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        if _NO_MEMORY.search(str(error)) or (not has_room and _INTERNAL_FAILURE.search(str(error))):
            raise MemoryError(f"cuDNN ran out of memory while planning: {error}") from None
        is_refusal = type(error) is not RuntimeError or _BAD_CASE.search(str(error))
        if _NOT_LOADED.search(str(error)) or not is_refusal:
            libraries.report_failure("cuDNN", error)
        answers.append(str(error).strip() or type(error).__name__)
        return None
    answers.append(None)
    ids = [each.get_uid() for each in tensors + results if each is not None]
    run, workspace_size = graph._execute, graph.get_workspace_size()

    def execute(*addresses: int) -> None:
        set_stream(handle, stream().ptr)
        workspace = allocate(workspace_size, np.uint8) if workspace_size else None
        run(dict(zip(ids, addresses, strict=True)), 0 if workspace is None else workspace.data.ptr, pointer)

    _local.graphs[key] = execute
    return execute
