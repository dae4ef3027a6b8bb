"""Convolution and attention by cuDNN. Each function gives None if cuDNN is absent or declines the case."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapegraph.kernels import copying, devices, dtypes, recording
from tapegraph.kernels.common import WIDEST_ACCESS
from tapegraph.kernels.devices import Array, Shape
from tapegraph.kernels.dtypes import DType
from tapegraph.kernels.window import Layout, Sliding

_MOST_PLANS = 512
_MOST_ELEMENTS = 2**31 - 1
_MOST_WORKSPACE = 2**28  # bytes
_TYPE_NAMES = {dtypes.float16: "HALF", dtypes.bfloat16: "BFLOAT16", dtypes.float32: "FLOAT"}
_BY_POSITION = (0, 2, 1, 3)  # heads inside positions, so that joining them again needs no copy


class _Spec(NamedTuple):
    shape: Shape
    order: Shape  # of its axes in memory, outermost first
    dtype: DType


class _Plan(NamedTuple):
    graph: Any
    ids: list[int]  # of its inputs, and then its outputs
    workspace: int


class _Local(threading.local):
    def __init__(self) -> None:
        self.handles: dict[int, int] = {}
        self.plans: dict[object, _Plan | None] = {}


_local = _Local()


@functools.cache
def library() -> Any:
    """`nvidia-cudnn-frontend`, or None."""
    try:
        import cudnn

        return cudnn if cudnn.backend_version() >= 90000 else None
    except (ImportError, OSError, RuntimeError):
        return None


def convolution(face: str, a: Array, b: Array, shape: Shape, window: Layout, tf32: bool) -> Array | None:
    """The face "fprop" of (x, w), "dgrad" of (y, w) or "wgrad" of (x, y), which has that shape.

    Only on tensor cores: our own products are about as fast in full float32. 16-bit images come out with
    channels last in memory, as do others that came in so, since cuDNN is twice as fast on those.
    """
    if not (tf32 and _takes(a, b)) or len(window.axes) == 1 or math.prod(shape) > _MOST_ELEMENTS:
        return None
    last = (0, *range(2, a.ndim), 1)
    is_last = a.itemsize == 2 or (not a.flags.c_contiguous and a.transpose(last).flags.c_contiguous)
    order = last if is_last else tuple(range(a.ndim))
    back = copying.inverse(order)
    inputs = [
        copying.packed(x.transpose(order)).transpose(back) if is_last else copying.packed(x) for x in (a, b)
    ]
    results = _run(_convolve, (face, window), inputs, [_Spec(shape, order, a.dtype)], [order] * 2)
    return results and results[0]


def attention(query: Array, key: Array, value: Array, scale: float, is_causal: bool) -> list[Array] | None:
    """The result and what its backward needs, for 16-bit (N, heads, length, features)."""
    given = [query, key, value]
    if query.itemsize != 2 or not _takes(*given) or key.shape[1] != value.shape[1]:
        return None
    shape = query.shape[:3]
    outputs = [
        _Spec((*shape, value.shape[3]), _BY_POSITION, query.dtype),
        _Spec((*shape, 1), (0, 1, 2, 3), dtypes.float32),
    ]
    return _run(_attend, (scale, is_causal), list(map(_by_rows, given)), outputs)


def attention_backward(arrays: Sequence[Array], scale: float, is_causal: bool) -> list[Array] | None:
    """The gradients of query, key and value, from those, the result, its gradient and what was kept."""
    given = [*map(_by_rows, arrays[:5]), arrays[5]]
    return _run(
        _attend_backward,
        (scale, is_causal),
        given,
        [_Spec(x.shape, _BY_POSITION, x.dtype) for x in given[:3]],
    )


def _takes(*arrays: Array) -> bool:
    return (
        devices.is_gpu_array(arrays[0])
        and arrays[0].dtype in _TYPE_NAMES
        and all(0 < x.size <= _MOST_ELEMENTS for x in arrays)
        and library() is not None
    )


def _by_rows(x: Array) -> Array:
    fits = x.strides[-1] == x.itemsize and all(
        step > 0 and step % WIDEST_ACCESS == 0 for step in x.strides[:-1]
    )
    return x if fits else copying.copy(x)


def _convolve(graph: Any, face: str, window: Layout, a: Any, b: Any) -> Sequence[Any]:
    axes = [axis for axis in window.axes if isinstance(axis, Sliding)]
    settings = {name: [getattr(axis, name) for axis in axes] for name in ("padding", "stride", "dilation")}
    return [getattr(graph, f"conv_{face}")(a, b, **settings)]


def _attend(graph: Any, scale: float, is_causal: bool, *tensors: Any) -> Any:
    return graph.sdpa(*tensors, generate_stats=True, attn_scale=scale, use_causal_mask=is_causal)


def _attend_backward(graph: Any, scale: float, is_causal: bool, *tensors: Any) -> Any:
    return graph.sdpa_backward(
        *tensors, attn_scale=scale, use_causal_mask=is_causal, use_deterministic_algorithm=True
    )


def _run(
    build: Callable[..., Sequence[Any]],
    settings: tuple[Any, ...],
    inputs: list[Array],
    outputs: list[_Spec],
    orders: Sequence[Shape] = (),
) -> list[Array] | None:
    """`orders` is for packed inputs, whose axes of length 1 would leave their layout open."""
    xp, device = devices.xp_of(inputs[0]), inputs[0].data.device_id
    if device not in _local.handles:
        _local.handles[device] = library().create_handle()
    handle = _local.handles[device]
    library().set_stream(handle=handle, stream=xp.cuda.get_current_stream().ptr)
    inputs = [x.copy(order="K") if x.data.ptr % WIDEST_ACCESS else x for x in inputs]
    key = (build, settings, device, *outputs, *orders, *[(x.shape, x.strides, x.dtype) for x in inputs])
    if key not in _local.plans:
        if len(_local.plans) >= _MOST_PLANS:
            del _local.plans[next(iter(_local.plans))]
        strides = [_strides(x.shape, order) for x, order in zip(inputs, orders, strict=False)]
        strides = strides or [[step // x.itemsize for step in x.strides] for x in inputs]
        _local.plans[key] = _plan(
            lambda graph, *tensors: build(graph, *settings, *tensors), handle, inputs, strides, outputs
        )
    if (plan := _local.plans[key]) is None:
        return None
    if step := recording.capturing():
        step.kept[id(plan)] = plan
    results = [
        xp.ndarray([each.shape[axis] for axis in each.order], each.dtype).transpose(
            copying.inverse(each.order)
        )
        for each in outputs
    ]
    workspace = xp.ndarray(plan.workspace, np.uint8)
    addresses = {uid: x.data.ptr for uid, x in zip(plan.ids, inputs + results, strict=True)}
    plan.graph.execute(addresses, workspace.data.ptr, handle=handle)
    return results


def _strides(shape: Shape, order: Shape) -> list[int]:
    return [
        math.prod([shape[inner] for inner in order[order.index(axis) + 1 :]]) for axis in range(len(shape))
    ]


def _plan(
    build: Callable[..., Sequence[Any]],
    handle: int,
    inputs: list[Array],
    strides: list[list[int]],
    outputs: list[_Spec],
) -> _Plan | None:
    cudnn = library()
    kinds = {dtype: getattr(cudnn.data_type, name) for dtype, name in _TYPE_NAMES.items()}
    single = kinds[dtypes.float32]
    graph = cudnn.pygraph(
        handle=handle,
        io_data_type=kinds[inputs[0].dtype],
        intermediate_data_type=single,
        compute_data_type=single,
    )
    tensors = [
        graph.tensor(list(x.shape), steps, kinds[x.dtype]) for x, steps in zip(inputs, strides, strict=True)
    ]
    notes = cudnn.numerical_note
    try:
        results = list(build(graph, *tensors))
        for y, (shape, order, dtype) in zip(results, outputs, strict=True):
            y.set_output(True).set_dim(list(shape)).set_stride(_strides(shape, order)).set_data_type(
                kinds[dtype]
            )
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([notes.NONDETERMINISTIC, notes.REDUCED_PRECISION_REDUCTION])
        graph.deselect_workspace_greater_than(_MOST_WORKSPACE + sum(x.nbytes for x in inputs) * 4)
        graph.check_support()
        graph.build_plans()
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError):
        return None
    return _Plan(graph, [each.get_uid() for each in tensors + results], graph.get_workspace_size())
