"""Matrix products. On a GPU they go straight to cuBLAS, since CuPy's cannot be captured."""

import functools
import math
import sys
import threading
from typing import Any, NamedTuple

import numpy as np

from tapegraph.kernels import copying, devices, dtypes, fused, recording
from tapegraph.kernels.devices import Array, Shape
from tapegraph.kernels.elementwise import cast, widen

_WORKSPACE_BYTES = 2**24
_LARGEST = 2**31 - 1
_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}  # cudaDataType
_ONE_AND_ZERO = {dtype: np.array([1, 0], dtypes.accumulator(dtype)) for dtype in _DATA_TYPES}
_ANY_ALGORITHM = -1
_ALIGNMENT = 256


class _Matrices(NamedTuple):
    """How cuBLAS reads an operand. It is column-major, so it multiplies the transposes, in reverse order."""

    is_transposed: int
    leading: int
    apart: int  # from one matrix of the batch to the next


def matmul(a: Array, b: Array, tf32: bool = False) -> Array:
    """`a @ b`, of one dtype. 16-bit floats sum in float32. `tf32` lets a GPU round float32 to 11 bits."""
    if type(a) is np.ndarray or a.dtype not in _DATA_TYPES or _is_missing():
        return cast(widen(a) @ widen(b), a.dtype)
    if a.ndim == 1 or b.ndim == 1:
        y = matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, tf32)
        return y.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))
    shape, sizes, left, right = _plan(a.shape, a.strides, b.shape, b.strides, a.itemsize)
    if not (a.size and b.size):
        return devices.xp_of(a).zeros(shape, a.dtype)
    if max(sizes) > _LARGEST:
        return cast(widen(a) @ widen(b), a.dtype)
    if left is None or right is None:
        return matmul(a if left else _packed(a, shape), b if right else _packed(b, shape), tf32)
    y = devices.xp_of(a).ndarray(shape, a.dtype)
    cublas, handle, kind = library(), _handle(a).pointer, _DATA_TYPES[a.dtype]
    (one, zero), compute, (count, rows, columns, terms) = *_settings(a.dtype, tf32), sizes
    start = handle, right.is_transposed, left.is_transposed, columns, rows, terms, one
    first, second = (b.data.ptr, kind, right.leading), (a.data.ptr, kind, left.leading)
    result = zero, y.data.ptr, kind, columns
    if count == 1:
        cublas.gemm_ex(*start, *first, *second, *result, compute, _ANY_ALGORITHM)
    else:
        operands = *first, right.apart, *second, left.apart, *result, rows * columns
        cublas.gemm_strided_batched_ex(*start, *operands, count, compute, _ANY_ALGORITHM)
    return y


def affine(x: Array, weight: Array, bias: Array | None, tf32: bool = False) -> Array:
    """`x @ weight.T + bias`, for matrices. On a GPU the product adds the bias as it stores its result."""
    if type(x) is np.ndarray or _is_missing():
        y = widen(x) @ widen(weight).T
        if bias is not None:
            y += widen(bias)
        return cast(y, x.dtype)
    if bias is None:
        return matmul(x, weight.T, tf32)
    if not (x.size and weight.size) or x.dtype == dtypes.float64 or max(x.shape + weight.shape) > _LARGEST:
        return fused.evaluate("add", x.dtype, [matmul(x, weight.T, tf32), bias])
    # cuBLASLt takes its operands to be as aligned as a new allocation.
    x, weight, bias = [
        each if each.flags.c_contiguous and not each.data.ptr % _ALIGNMENT else copying.copy(each)
        for each in (x, weight, bias)
    ]
    y, handle = devices.xp_of(x).ndarray((len(x), len(weight)), x.dtype), _handle(x)
    product = handle.biased_product(len(x), *weight.shape, x.dtype, tf32)
    product.run(handle, x.data.ptr, weight.data.ptr, bias.data.ptr, y.data.ptr)
    return y


class _BiasedProduct:
    """cuBLASLt's descriptions of one."""

    def __init__(self, rows: int, outputs: int, terms: int, dtype: dtypes.DType, tf32: bool) -> None:
        from nvmath.bindings import cublasLt

        self._lt, kind = cublasLt, _DATA_TYPES[dtype]
        (self._one, self._zero), compute = _settings(dtype, tf32)
        self._product = cublasLt.matmul_desc_create(compute, _DATA_TYPES[dtypes.float32])
        self._set("TRANSA", np.array(1, np.int32))
        self._set("EPILOGUE", np.array(cublasLt.Epilogue.BIAS, np.uint32))
        sizes = (terms, outputs), (terms, rows), (outputs, rows)
        self._layouts = [cublasLt.matrix_layout_create(kind, down, across, down) for down, across in sizes]

    def _set(self, name: str, value: Array) -> None:
        attribute = getattr(self._lt.MatmulDescAttribute, name)
        self._lt.matmul_desc_set_attribute(self._product, attribute, value.ctypes.data, value.itemsize)

    def run(self, handle: "_Handle", x: int, weight: int, bias: int, y: int) -> None:
        self._set("BIAS_POINTER", np.array(bias, np.uint64))
        (of_weight, of_x, of_y), (stream, workspace) = self._layouts, handle.in_use
        operands = self._one, weight, of_weight, x, of_x, self._zero, y, of_y, y, of_y
        self._lt.matmul(handle.pointer, self._product, *operands, 0, workspace, _WORKSPACE_BYTES, stream)

    def __del__(self) -> None:
        if hasattr(self, "_layouts") and not sys.is_finalizing():
            self._lt.matmul_desc_destroy(self._product)
            for layout in self._layouts:
                self._lt.matrix_layout_destroy(layout)


def _is_missing() -> bool:
    if library() is None and recording.capturing():
        raise RuntimeError(
            f"a matrix product can be captured only with nvmath-python: {devices.INSTALL_CUDA}"
        )
    return library() is None


@functools.cache
def library() -> Any:
    """The bindings of `nvmath-python`, or None."""
    try:
        from nvmath.bindings import cublas
    except ImportError:
        return None
    return cublas


@functools.cache
def _settings(dtype: dtypes.DType, tf32: bool) -> tuple[tuple[int, int], int]:
    """The addresses of a 1 and a 0, and the arithmetic."""
    kinds, numbers = library().ComputeType, _ONE_AND_ZERO[dtype]
    single = kinds.COMPUTE_32F_FAST_TF32 if tf32 and dtype == dtypes.float32 else kinds.COMPUTE_32F
    addresses = numbers.ctypes.data, numbers.ctypes.data + numbers.itemsize
    return addresses, int(kinds.COMPUTE_64F if dtype == dtypes.float64 else single)


@functools.lru_cache(maxsize=1024)
def _plan(
    a: Shape, a_strides: Shape, b: Shape, b_strides: Shape, itemsize: int
) -> tuple[Shape, Shape, _Matrices | None, _Matrices | None]:
    """The result's shape; the count, rows, columns and terms; and None for an operand that needs a copy."""
    batch = np.broadcast_shapes(a[:-2], b[:-2])
    shape, count = (*batch, a[-2], b[-1]), math.prod(batch)
    left, right = _matrices(a, a_strides, batch, itemsize), _matrices(b, b_strides, batch, itemsize)
    if left and right and not (left.is_transposed or right.apart) and left.apart == a[-2] * left.leading:
        return shape, (1, count * a[-2], b[-1], a[-1]), left, right  # one tall matrix
    return shape, (count, a[-2], b[-1], a[-1]), left, right


def _matrices(shape: Shape, strides: Shape, batch: Shape, itemsize: int) -> _Matrices | None:
    if any(stride < 0 or stride % itemsize for stride in strides):
        return None
    *outer, down, across = (
        0 if n == 1 else stride // itemsize for n, stride in zip(shape, strides, strict=True)
    )
    steps = [(n, step) for n, step in zip(batch[::-1], outer[::-1] + [0] * len(batch), strict=False) if n > 1]
    apart = expected = steps[0][1] if steps else 0
    for n, step in steps:
        if step != expected:
            return None
        expected *= n
    rows, columns = shape[-2:]
    for is_transposed, (lines, leading, length, step) in enumerate(
        [(rows, down, columns, across), (columns, across, rows, down)]
    ):
        if (step == 1 or length == 1) and (lines == 1 or length <= leading <= _LARGEST):
            return _Matrices(is_transposed, max(leading, length), apart)
    return None


def _packed(x: Array, product: Shape) -> Array:
    if math.prod(x.shape[:-2]) > 1 and x.shape[:-2] != product[:-2]:
        x = devices.xp_of(x).broadcast_to(x, product[:-2] + x.shape[-2:])
    return copying.copy(x)


class _Handle:
    """One thread's, on one device. Each stream, and each captured step, has a workspace of its own."""

    def __init__(self) -> None:
        self._cublas = library()
        self.pointer = self._cublas.create()
        self._cublas.set_math_mode(self.pointer, self._cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
        self._workspaces: dict[object, Array] = {}
        self.in_use = -1, -1  # the stream and the workspace
        self.biased_product = functools.lru_cache(maxsize=512)(_BiasedProduct)

    def follow_current_stream(self, xp: Any) -> None:
        stream, step = xp.cuda.get_current_stream().ptr, recording.capturing()
        workspaces, key = (self._workspaces, stream) if step is None else (step.kept, "cuBLAS")
        if key not in workspaces:
            workspaces[key] = xp.empty(_WORKSPACE_BYTES, np.uint8)
        if self.in_use != (wanted := (stream, workspaces[key].data.ptr)):
            self._cublas.set_stream(self.pointer, stream)  # which forgets the workspace
            self._cublas.set_workspace(self.pointer, wanted[1], _WORKSPACE_BYTES)
            self.in_use = wanted

    def __del__(self) -> None:
        if hasattr(self, "pointer") and not sys.is_finalizing():
            self._cublas.destroy(self.pointer)


class _Local(threading.local):
    def __init__(self) -> None:
        self.handles: dict[int, _Handle] = {}


_local = _Local()


def _handle(like: Array) -> _Handle:
    if (handle := _local.handles.get(like.data.device_id)) is None:
        handle = _local.handles[like.data.device_id] = _Handle()
    handle.follow_current_stream(devices.xp_of(like))
    return handle
