"""Derivatives of functions, called as in JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tapegraph.backend import dtypes
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays.creation import eye, zeros
from tapegraph.ops.arrays.joining import concatenate
from tapegraph.ops.arrays.layout import as_contiguous, moveaxis
from tapegraph.transforms.batch_rules import Batch
from tapegraph.transforms.forward_mode import JacobianCall, JvpCall
from tapegraph.transforms.recorded_calls import VjpCall
from tapegraph.utils.contexts import without_collection
from tapegraph.utils.trees import leaves_of, map_leaves

Function = Callable[..., Any]
Positions = int | Sequence[int]

MAX_CHUNK_BYTES = 2**26  # of the gradients or tangents that one batched pass of a Jacobian holds at a time


def grad(f: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """The function that gives the gradient of the real scalar `f` for the arguments at `argnums`.

    An argument may be a tensor, an array, a float, or lists, tuples and dicts of them. With `has_aux`,
    `f` returns `(value, aux)` and the result is `(gradient, aux)`.

    >>> import tapegraph as tg
    >>> float(tg.grad(tg.grad(lambda x: x**3))(2.0))
    12.0
    """

    @functools.wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        call = _recorded("grad", f, args, kwargs, argnums, has_aux)
        gradients = _of_scalar(call, argnums)
        return call.export((gradients, call.aux) if has_aux else gradients)

    return gradient


def value_and_grad(f: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the function gives `(what f returns, gradient)`."""

    @functools.wraps(f)
    def both(*args: Any, **kwargs: Any) -> Any:
        call = _recorded("grad", f, args, kwargs, argnums, has_aux)
        value = call.value()
        return call.export(((value, call.aux) if has_aux else value, _of_scalar(call, argnums)))

    return both


def _recorded(
    name: str, f: Function, args: Any, kwargs: Any, argnums: Positions, has_aux: bool, kind: Any = VjpCall
) -> Any:
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-len(args) <= i < len(args) for i in positions):
        raise TypeError(f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments")
    return kind(name, f, args, kwargs, [i % len(args) for i in positions], has_aux)


def _of_scalar(call: VjpCall, argnums: Positions) -> Any:
    y = call.output
    if not isinstance(y, Tensor) or y.size != 1:
        got = f"shape {y.shape}" if isinstance(y, Tensor) else type(y).__name__
        cure = "pass has_aux=True for (value, aux)" if isinstance(y, tuple) else "sum it"
        raise TypeError(f"grad: expected the function to return a scalar, got {got}; {cure}, or use vjp")
    if y.dtype not in dtypes.FLOATS:
        cure = "; take its abs or its real part" if y.dtype.kind == "c" else ""
        raise TypeError(f"grad: expected the function to return a float, got {y.dtype}{cure}")
    gradients = call.vjp([(y, None)], retain=False)
    return gradients if isinstance(argnums, Sequence) else gradients[0]


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), pullback)`, where `pullback(cotangent)` gives a tuple with the gradient of each primal.

    `pullback` can be called many times. With `has_aux`, `f` returns `(value, aux)`, and `aux` comes third.
    """
    call = VjpCall("vjp", f, primals, {}, list(range(len(primals))), has_aux)

    def pullback(cotangent: Any) -> Any:
        pairs = _paired(call.output, cotangent, "vjp: expected a cotangent", "the output")
        return call.export(call.vjp(pairs, retain=True))

    value, aux = call.export((call.value(), call.aux))
    return (value, pullback, aux) if has_aux else (value, pullback)


def jvp(
    f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)`, and its derivative in the direction `tangents`. With `has_aux`, `aux` comes third.

    Tangents are carried along with the values, so memory does not grow with the number of ops. An op of
    your own needs `higher_order=True`.

    >>> import tapegraph as tg
    >>> [float(each) for each in tg.jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 0.0))]
    [6.0, 3.0]
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp: expected a tuple of primals and a tuple of tangents, as in jvp(f, (x,), (v,))")
    call = JvpCall(
        f, primals, lambda inputs: _paired(inputs, tangents, "jvp: expected tangents", "the primals"), has_aux
    )
    results = call.value(), call.tangents()
    return call.export((*results, call.aux) if has_aux else results)  # type: ignore[no-any-return]


def _paired(tree: Any, other: Any, expected: str, what: str) -> list[tuple[Tensor, Any]]:
    """Each leaf of `tree`, with what `other` has in its place."""
    if isinstance(tree, dict) and isinstance(other, dict) and tree.keys() == other.keys():
        return [pair for key in tree for pair in _paired(tree[key], other[key], expected, what)]
    if isinstance(tree, list | tuple) and isinstance(other, list | tuple) and len(tree) == len(other):
        return [pair for a, b in zip(tree, other, strict=True) for pair in _paired(a, b, expected, what)]
    if isinstance(tree, dict | list | tuple) or (tree is None) != (other is None):
        raise ValueError(f"{expected} with the same lists, tuples and dicts as {what}")
    return [] if tree is None else [(tree, other)]


def jacobian(
    f: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """The function that gives the derivatives of `f`, of the shape of its result and then its argument.

    `f` runs once. Then the rows are pulled back, or the columns pushed forward if those are much fewer, many
    in each pass. A complex result of a complex argument has a Jacobian only if you promise that `f` is
    `holomorphic`.

    >>> import numpy as np, tapegraph as tg
    >>> tg.jacobian(lambda x: x * x[0])(np.array([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """

    @functools.wraps(f)
    @without_collection()
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        call = _recorded("jacobian", f, args, kwargs, argnums, has_aux, JacobianCall)
        inputs, outputs = leaves_of(call.inputs), leaves_of(call.output)
        if bad := [y.dtype for y in outputs if y.dtype not in dtypes.INEXACT]:
            raise TypeError(f"jacobian: expected the function to return floats, got {bad[0]}")
        takes_complex, gives_complex = (any(x.dtype.kind == "c" for x in side) for side in (inputs, outputs))
        if takes_complex and gives_complex and not holomorphic:
            raise TypeError(
                "jacobian: a complex result of a complex argument needs holomorphic=True, if it is so. "
                "If not, differentiate for the real and the imaginary part as two arguments"
            )
        is_tall = 2 * sum(x.size for x in inputs) < sum(y.size for y in outputs)
        blocks = iter((_by_columns if is_tall and call.can_push and not takes_complex else _by_rows)(call))
        wanted = call.inputs if isinstance(argnums, Sequence) else call.inputs[0]
        found = map_leaves(lambda _: map_leaves(lambda _: next(blocks), wanted), call.output)
        return call.export((found, call.aux) if has_aux else found)

    return derivatives


def hessian(
    f: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """The `jacobian` of the `jacobian`."""
    return jacobian(jacobian(f, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


def _by_rows(call: JacobianCall) -> list[Tensor]:
    """Return the Jacobian's block for each output and input, by reverse mode."""
    inputs, blocks = leaves_of(call.inputs), []
    for y in leaves_of(call.output):
        rows = _on_units(functools.partial(_row, call, y), y, inputs, call)
        blocks += [_block(own, y, x) for own, x in zip(rows, inputs, strict=True)]
    return blocks


def _row(call: VjpCall, y: Tensor, unit: Tensor) -> list[Tensor]:
    of_real = leaves_of(call.vjp([(y, unit)], retain=True))
    if y.dtype.kind != "c":
        return of_real
    of_imag = leaves_of(call.vjp([(y, unit * 1j)], retain=True))
    return [a.conj() if a.dtype.kind == "c" else a + 1j * b for a, b in zip(of_real, of_imag, strict=True)]


def _by_columns(call: JacobianCall) -> list[Tensor]:
    """Like `_by_rows`, in forward mode.

    Each input has passes of its own, or an infinite slope for one would put NaN in the others' columns.
    """
    inputs, outputs = leaves_of(call.inputs), leaves_of(call.output)
    columns = [_on_units(functools.partial(call.jvp, x), x, outputs, call) for x in inputs]
    return [
        _block(moveaxis(own[i], 0, -1), y, x)
        for i, y in enumerate(outputs)
        for x, own in zip(inputs, columns, strict=True)
    ]


def _on_units(linear: Function, source: Tensor, targets: list[Tensor], call: JacobianCall) -> list[Tensor]:
    """Apply a pass to a unit vector for each element of the source, and stack what each target gets."""
    total, chunks = source.size, []
    if not total:
        return [zeros((0, *x.shape), x.dtype, x.device) for x in targets]
    step = 1 if total == 1 else max(MAX_CHUNK_BYTES // max(call.peak_bytes, 1), 1)
    for start in range(0, total, step):
        count = min(step, total - start)
        units = eye(count, total, k=start, dtype=source.dtype, device=source.device).reshape(
            count, *source.shape
        )
        chunks.append(
            [y[None] for y in linear(units[0])] if count == 1 else Batch(count).map(linear, [units])
        )
    return [concatenate(each) if each[1:] else each[0] for each in zip(*chunks, strict=True)]


def _block(lines: Tensor, y: Tensor, x: Tensor) -> Tensor:
    dtype = dtypes.complex_of(x.dtype) if y.dtype.kind == "c" else x.dtype
    return as_contiguous(lines.reshape(y.shape + x.shape).astype(dtype, copy=False))
