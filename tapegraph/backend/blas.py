"""Matrix products. On a GPU they go straight to cuBLAS, since CuPy's cannot be captured."""

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import copying, devices, driver, dtypes, libraries, recording
from tapegraph.backend.common import ALIGNMENT
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.elementwise import cast, widen
from tapegraph.backend.plans import Operands, planned

_WORKSPACE_BYTES = 2**24
_MAX_LENGTH = 2**31 - 1
_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}  # cudaDataType
_DATA_TYPES |= {dtypes.complex64: 4, dtypes.complex128: 5}
_ONE_AND_ZERO = {dtype: np.array([1, 0], dtypes.accumulator(dtype)) for dtype in _DATA_TYPES}
_ANY_ALGORITHM = -1
_ALLOC_FAILED, _NOT_SUPPORTED = 3, 15  # cublasStatus_t


class _MatrixLayout(NamedTuple):
    """The layout in which cuBLAS reads an operand.

    cuBLAS is column-major, so it multiplies the transposes, in reverse order.
    """

    is_transposed: int
    leading: int
    batch_stride: int  # from one matrix of the batch to the next


def matmul(a: Array, b: Array, tf32: bool = False, dtype: DType | None = None) -> Array:
    """Return `a @ b`. `tf32` lets a GPU round float32 to 11 bits.

    16-bit floats sum in float32, which `dtype` may ask to keep.
    """
    return _multiply_by_operator((a, b), dtype) if type(a) is np.ndarray else _multiply((a, b), tf32, dtype)


def _multiply_by_operator(operands: Operands, dtype: DType | None) -> Array:
    """Multiply with NumPy's or CuPy's own `@`, where cuBLAS cannot be called directly."""
    a, b = operands
    if type(a) is not np.ndarray and library() is None and recording.capturing():
        raise RuntimeError(
            f"a matrix product can be captured only with nvmath-python: {devices.what_to_install()}"
        )
    return cast(widen(a) @ widen(b), a.dtype if dtype is None else dtype)


def _lacks_dtype(x: Array) -> bool:
    """Return whether cuBLAS may not have that dtype on that card."""
    return x.dtype == dtypes.bfloat16 and not devices.card_of(x).has_bfloat16


def _of_one_dtype(arrays: Operands) -> Operands:
    """Cast the arrays to one dtype, since cuBLAS would read them all as the first."""
    dtype = functools.reduce(dtypes.promote, [x.dtype for x in arrays])
    return [cast(x, dtype) for x in arrays]


@planned
def _multiply(operands: Operands, tf32: bool, dtype: DType | None) -> Callable[[Operands], Array]:
    a, b = operands
    if direct := plan_direct(a, b, tf32, dtype):
        return direct
    if a.dtype != b.dtype:
        return lambda given: _multiply(_of_one_dtype(given), tf32, dtype)
    kind, xp = a.dtype if dtype is None else dtype, devices.xp_of(a)
    if a.dtype not in _DATA_TYPES or library() is None:
        return functools.partial(_multiply_by_operator, dtype=dtype)
    if _lacks_dtype(a):
        return lambda given: cast(_multiply(list(map(widen, given)), tf32, None), kind)
    if a.ndim == 1 or b.ndim == 1:
        row, column = None if a.ndim == 1 else ..., (..., None) if b.ndim == 1 else ...
        added = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
        return lambda given: matmul(given[0][row], given[1][column], tf32, dtype).squeeze(added)
    shape, sizes, left, right = _gemm_layout(a.shape, a.strides, b.shape, b.strides, a.itemsize)
    if not (a.size and b.size):
        return lambda _: xp.zeros(shape, kind)
    if max(sizes) > _MAX_LENGTH:
        return functools.partial(_multiply_by_operator, dtype=dtype)
    if left and right:  # so it is the result's dtype that cuBLAS lacks
        return lambda given: cast(_multiply(given, tf32, None), kind)
    return lambda given: _multiply(
        [x if fits else _packed(x, shape) for x, fits in zip(given, (left, right), strict=True)], tf32, dtype
    )


def plan_direct(
    a: Array, b: Array, tf32: bool, dtype: DType | None, shape: Shape | None = None
) -> Callable[..., Array] | None:
    """Plan `matmul` as one call to cuBLAS, or return None. `shape` reshapes the row-major result.

    The plan reads only its operands' addresses, so `a` and `b` may be any views that start at those.
    """
    dtype = a.dtype if dtype is None else dtype
    is_known = (
        a.dtype == b.dtype and a.dtype in _DATA_TYPES and dtype in (a.dtype, dtypes.accumulator(a.dtype))
    )
    if not (is_known and min(a.ndim, b.ndim) > 1 and a.size and b.size and library()) or _lacks_dtype(a):
        return None
    product, sizes, left, right = _gemm_layout(a.shape, a.strides, b.shape, b.strides, a.itemsize)
    if left is None or right is None or max(sizes) > _MAX_LENGTH:
        return None
    cublas, handle, kind, allocate = library(), _handle(a), _DATA_TYPES[a.dtype], devices.xp_of(a).ndarray
    shape = product if shape is None else shape
    (one, zero), compute, (count, rows, columns, terms) = *_settings(a.dtype, tf32), sizes
    start = handle.pointer, right.is_transposed, left.is_transposed, columns, rows, terms, one
    of_a, of_b, of_y = (
        (kind, left.leading, left.batch_stride),
        (kind, right.leading, right.batch_stride),
        (_DATA_TYPES[dtype], columns, rows * columns, count),
    )
    gemm, taken = (cublas.gemm_ex, 2) if count == 1 else (cublas.gemm_strided_batched_ex, None)
    first, second, last = of_b[:taken], (*of_a[:taken], zero), (*of_y[:taken], compute, _ANY_ALGORITHM)
    # 16-bit floats must not keep partial sums in 16 bits.
    mode = int(cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION) if a.dtype in dtypes.HALVES else 0

    def multiply(given: Operands, out: Array | None = None) -> Array:
        y = allocate(shape, dtype) if out is None else out
        handle.follow_current_stream()
        if handle.mode != mode:
            handle.set_mode(mode)
        try:
            gemm(*start, given[1].data.ptr, *first, given[0].data.ptr, *second, y.data.ptr, *last)
        except cublas.cuBLASError as error:
            raise _failure(error) from error
        return y

    return multiply


@planned
def matmul_into(operands: Operands, tf32: bool) -> Callable[[Operands], object]:
    """For GPU arrays (a, b, y) of one dtype, put `a @ b` into y, which is row-major."""
    if direct := plan_direct(operands[0], operands[1], tf32, None):
        return lambda given: direct(given, given[2])
    return lambda given: copying.write(given[2], matmul(given[0], given[1], tf32))


def plan_with_bias(
    operands: Operands, tf32: bool, replan: Callable[[Operands, bool], Array]
) -> Callable[[Operands], Array] | None:
    """Plan `x @ weight.T + bias` as one product, or return None if cuBLASLt cannot do it.

    Operands that must first be cast or packed go to `replan` after that.
    """
    x, weight, bias = operands
    if not x.dtype == weight.dtype == bias.dtype:
        return lambda given: replan(_of_one_dtype(given), tf32)
    is_large = max(math.prod(x.shape[:-1]), *weight.shape) > _MAX_LENGTH
    if (
        library() is None
        or not (x.size and weight.size)
        or x.dtype == dtypes.float64
        or is_large
        or _lacks_dtype(x)
    ):
        return None
    if not all(each.flags.c_contiguous for each in operands):
        return lambda given: replan(list(map(copying.packed, given)), tf32)
    product = _BiasedProduct(x, len(weight), tf32)
    return product.run if x.dtype not in dtypes.HALVES or product.sum_in_float32() else None


class _BiasedProduct:
    """cuBLASLt's descriptors for one shape of product, which adds a bias as it stores its result."""

    def __init__(self, x: Array, outputs: int, tf32: bool) -> None:
        from nvmath.bindings import cublasLt

        self._lt, self._handle, self._allocate = cublasLt, _handle(x), devices.xp_of(x).ndarray
        self._shape, self._dtype, kind = (*x.shape[:-1], outputs), x.dtype, _DATA_TYPES[x.dtype]
        (self._one, self._zero), compute = _settings(x.dtype, tf32)
        self._product = cublasLt.matmul_desc_create(compute, _DATA_TYPES[dtypes.float32])
        self._set("TRANSA", np.array(1, np.int32))
        self._set("EPILOGUE", np.array(cublasLt.Epilogue.BIAS, np.uint32))
        self._bias = 0  # the address that it has been told
        self._choice, self._algorithm = np.zeros(1, cublasLt.matmul_heuristic_result_dtype), 0
        rows, terms = math.prod(x.shape[:-1]), x.shape[-1]
        sizes = (terms, outputs), (terms, rows), (outputs, rows)
        self._layouts = [cublasLt.matrix_layout_create(kind, down, across, down) for down, across in sizes]

    def _set(self, name: str, value: Array) -> None:
        attribute = getattr(self._lt.MatmulDescAttribute, name)
        self._lt.matmul_desc_set_attribute(self._product, attribute, value.ctypes.data, value.itemsize)

    def sum_in_float32(self) -> bool:
        """Choose an algorithm that keeps no partial sum in 16 bits, and return whether there is one."""
        lt, (of_weight, of_x, of_y), found = self._lt, self._layouts, np.zeros(1, np.int32)
        self._set("BIAS_POINTER", np.array(ALIGNMENT, np.uint64))  # only its alignment is looked at
        preferences: dict[str, Array] = {
            "MAX_WORKSPACE_BYTES": np.array(_WORKSPACE_BYTES, np.uint64),
            "REDUCTION_SCHEME_MASK": np.array(lt.ReductionScheme.COMPUTE_TYPE, np.uint32),
        }
        preference = lt.matmul_preference_create()
        try:
            for name, value in preferences.items():
                attribute = getattr(lt.MatmulPreferenceAttribute, name)
                lt.matmul_preference_set_attribute(preference, attribute, value.ctypes.data, value.itemsize)
            problem = self._handle.pointer, self._product, of_weight, of_x, of_y, of_y
            lt.matmul_algo_get_heuristic(*problem, preference, 1, self._choice.ctypes.data, found.ctypes.data)
        except lt.cuBLASLtError as error:
            if error.status != _NOT_SUPPORTED:
                raise _failure(error) from error
        finally:
            lt.matmul_preference_destroy(preference)
        self._algorithm = self._choice.ctypes.data  # it is the first field
        return bool(found[0])

    def run(self, given: Operands) -> Array:
        x, weight, bias = given[0].data.ptr, given[1].data.ptr, given[2].data.ptr
        if (x | weight | bias) % ALIGNMENT:  # cuBLASLt takes them to be as aligned as a new allocation
            return self.run([copying.copy(each) if each.data.ptr % ALIGNMENT else each for each in given])
        if bias != self._bias:
            self._set("BIAS_POINTER", np.array(bias, np.uint64))
            self._bias = bias
        y, handle = self._allocate(self._shape, self._dtype), self._handle
        handle.follow_current_stream()
        (of_weight, of_x, of_y), (stream, workspace), at = self._layouts, handle.in_use, y.data.ptr
        operands = self._one, weight, of_weight, x, of_x, self._zero, at, of_y, at, of_y, self._algorithm
        try:
            self._lt.matmul(handle.pointer, self._product, *operands, workspace, _WORKSPACE_BYTES, stream)
        except self._lt.cuBLASLtError as error:
            raise _failure(error) from error
        return y

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "_layouts") and not is_finalizing():
            self._lt.matmul_desc_destroy(self._product)
            for layout in self._layouts:
                self._lt.matrix_layout_destroy(layout)


def _failure(error: Any) -> Exception:
    """Return the error as a built-in type, and make room for another try: cuBLAS loads kernels lazily."""
    with contextlib.suppress(RuntimeError):  # the device itself has failed, and `error` says how
        driver.make_room()
    return (MemoryError if error.status == _ALLOC_FAILED else RuntimeError)(f"cuBLAS failed: {error}")


@libraries.optional("cuBLAS", "nvmath")
def library() -> Any:
    """Return the bindings of `nvmath-python`, or None."""
    from nvmath.bindings import cublas

    return cublas


@functools.cache
def _settings(dtype: dtypes.DType, tf32: bool) -> tuple[tuple[int, int], int]:
    """Return the addresses of a 1 and a 0, and cuBLAS's name for the arithmetic."""
    kinds, numbers = library().ComputeType, _ONE_AND_ZERO[dtype]
    single = kinds.COMPUTE_32F_FAST_TF32 if tf32 and dtype == dtypes.float32 else kinds.COMPUTE_32F
    addresses = numbers.ctypes.data, numbers.ctypes.data + numbers.itemsize
    return addresses, int(kinds.COMPUTE_64F if dtypes.real_of(dtype) == dtypes.float64 else single)


def _gemm_layout(
    a: Shape, a_strides: Shape, b: Shape, b_strides: Shape, itemsize: int
) -> tuple[Shape, Shape, _MatrixLayout | None, _MatrixLayout | None]:
    """Return the result's shape; the count, rows, columns and terms; and each operand's layout, or None."""
    batch = np.broadcast_shapes(a[:-2], b[:-2])
    shape, count = (*batch, a[-2], b[-1]), math.prod(batch)
    left, right = _matrix_layout(a, a_strides, batch, itemsize), _matrix_layout(b, b_strides, batch, itemsize)
    if (
        left
        and right
        and not (left.is_transposed or right.batch_stride)
        and left.batch_stride == a[-2] * left.leading
    ):
        return shape, (1, count * a[-2], b[-1], a[-1]), left, right  # one tall matrix
    return shape, (count, a[-2], b[-1], a[-1]), left, right


def _matrix_layout(shape: Shape, strides: Shape, batch: Shape, itemsize: int) -> _MatrixLayout | None:
    if any(stride < 0 or stride % itemsize for stride in strides):
        return None
    *outer, down, across = (
        0 if n == 1 else stride // itemsize for n, stride in zip(shape, strides, strict=True)
    )
    steps = [(n, step) for n, step in zip(batch[::-1], outer[::-1] + [0] * len(batch), strict=False) if n > 1]
    batch_stride = expected = steps[0][1] if steps else 0
    for n, step in steps:
        if step != expected:
            return None
        expected *= n
    rows, columns = shape[-2:]
    for is_transposed, (lines, leading, length, step) in enumerate(
        [(rows, down, columns, across), (columns, across, rows, down)]
    ):
        if (step == 1 or length == 1) and (lines == 1 or length <= leading <= _MAX_LENGTH):
            return _MatrixLayout(is_transposed, max(leading, length), batch_stride)
    return None


def _packed(x: Array, product: Shape) -> Array:
    if math.prod(x.shape[:-2]) > 1 and x.shape[:-2] != product[:-2]:
        x = devices.xp_of(x).broadcast_to(x, product[:-2] + x.shape[-2:])
    return copying.copy(x)


class _Handle:
    """One thread's handle for one device. Each stream, and each captured step, has its own workspace."""

    def __init__(self, xp: Any, device: int) -> None:
        self._cublas, self._xp, self._current_stream = library(), xp, xp.cuda.get_current_stream
        try:
            self._lease = driver.Lease(self._cublas.create, device)
        except self._cublas.cuBLASError as error:
            raise _failure(error) from error
        self.pointer = self._lease.pointer
        self.mode: int | None = None
        self._workspaces: dict[object, Array] = {}
        self.in_use = -1, -1  # the stream and the workspace
        self._plain_stream = None  # the one in use, unless it is being captured

    def set_mode(self, mode: int) -> None:
        self._cublas.set_math_mode(self.pointer, mode)
        self.mode = mode

    def follow_current_stream(self) -> None:
        stream = self._current_stream().ptr
        if stream == self._plain_stream and recording.local.step is None:
            return
        step = recording.capturing()
        workspaces, key = (self._workspaces, stream) if step is None else (step.kept, "cuBLAS")
        if key not in workspaces:
            workspaces[key] = self._xp.empty(_WORKSPACE_BYTES, np.uint8)
        if self.in_use != (wanted := (stream, workspaces[key].data.ptr)):
            self._cublas.set_stream(self.pointer, stream)  # which forgets the workspace
            self._cublas.set_workspace(self.pointer, wanted[1], _WORKSPACE_BYTES)
            self.in_use = wanted
        self._plain_stream = stream if step is None else None  # last, since the allocation can fail


class _Local(threading.local):
    def __init__(self) -> None:
        self.handles: dict[int, _Handle] = {}


_local = _Local()


def _handle(like: Array) -> _Handle:
    if (handle := _local.handles.get(like.data.device_id)) is None:
        handle = _local.handles[like.data.device_id] = _Handle(devices.xp_of(like), like.data.device_id)
    return handle


def lend_workspace(step: recording.Recording, like: Array) -> None:
    """Give the current stream's workspace to a recording that will be replayed only on that stream."""
    (handle := _handle(like)).follow_current_stream()
    step.kept["cuBLAS"] = handle._workspaces[handle.in_use[0]]
