"""The `op` decorator: runs a forward, and puts its backward on the graphs that track its inputs."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar, overload

from tapegraph.backend import devices
from tapegraph.backend.devices import CPU
from tapegraph.backend.dtypes import INEXACT
from tapegraph.engine import frozen, guards
from tapegraph.engine.arguments import FORMS, PLAIN, adopt, shared_device, substitute
from tapegraph.engine.node import DETACHED, RESULT, SNAPSHOT, new_key, new_node
from tapegraph.engine.record import Backward, Definition, Place, Record, position_of
from tapegraph.engine.state import State, local, open_graphs
from tapegraph.engine.storage import noticed
from tapegraph.engine.tensor import Tensor
from tapegraph.utils import settings
from tapegraph.utils.errors import BAD_INPUT, name_error
from tapegraph.utils.labels import origin_of
from tapegraph.utils.source import USERS_FILES, users_frame

P = ParamSpec("P")
R = TypeVar("R")
Result: TypeAlias = tuple[Tensor, Backward]


def declares(**traits: bool) -> Callable[[R], R]:
    """Set traits of a built-in op's `Definition`. This goes between `@op` and the function."""

    def mark(forward: R) -> R:
        vars(forward)["_traits"] = traits
        return forward

    return mark


@overload
def op(forward: Callable[P, tuple[R, Backward]], /, *, higher_order: bool = False) -> Callable[P, R]: ...
@overload
def op(*, higher_order: bool = False) -> Callable[[Callable[P, tuple[R, Backward]]], Callable[P, R]]: ...
def op(forward: Any = None, /, *, higher_order: bool = False) -> Any:
    """Make a differentiable op of a function that returns its result and its backward.

    The backward is one closure that gives the gradients of the leading parameters, or a tuple with a
    closure for each, of which only the needed ones are kept. `higher_order=True` promises that it is
    made of ops on the arguments and the result; without that, a second derivative raises.

    >>> import tapegraph as tg
    >>> @tg.op
    ... def cube(x):
    ...     return tg.asarray(x.data**3), lambda gy: 3 * x * x * gy
    >>> float(tg.grad(cube)(2.0))
    12.0
    """
    if forward is None:
        return functools.partial(op, higher_order=higher_order)
    name = getattr(forward, "__name__", type(forward).__name__).lstrip("_")
    is_built_in = str(getattr(forward, "__module__", "")).startswith("tapegraph.")
    traits = {"calls_user_code": not is_built_in} | (getattr(forward, "_traits", {}) if is_built_in else {})
    return from_definition(
        Definition(name, forward, inspect.signature(forward), higher_order, is_built_in, **traits)
    )


def as_operator(function: Any, takes: Callable[[Any], bool]) -> Any:
    """Return a binary op as an operator, which gives NotImplemented unless it `takes` the operand."""
    return from_definition(function._definition, takes)


def from_definition(definition: Definition, takes: Callable[[Any], bool] | None = None) -> Any:
    """Return the wrapper that users call, which checks the arguments, and runs or records the forward.

    `takes` is for an operator; see `as_operator`.
    """
    forward, is_built_in = definition.forward, definition.is_built_in

    # Every op pays for each line here and in `_record`, so the usual case makes no call that it can spare.
    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            # Find the tensors.
            if form := FORMS[*map(type, args)]:
                pick, places, tuples, keep = form
                for place in tuples:
                    form = form if PLAIN.issuperset(map(type, args[place])) else None
            if form and (not kwargs or PLAIN.issuperset(map(type, kwargs.values()))):
                tensors = pick(args)
            elif takes and not takes(args[1]):
                return NotImplemented
            else:
                (args, kwargs, tensors, places), keep = adopt(definition, args, kwargs), None

            # Check that they share a device, and make it current.
            state, device = local.state, tensors[0]._device if tensors else CPU
            if tensors[1:] and (tensors[1]._device is not device or tensors[2:]):
                shared_device(tensors)
            if device is not CPU and len(devices.gpu_names) != 1 and not devices.is_current(device):
                with devices.use(device):
                    return call(*args, **kwargs)

            # Let `vmap`, listeners and `compile` see the call, or take it over.
            if state.batch is not None:
                return state.batch.run(call, tensors, args, kwargs)
            if noticed or state.listeners or len(open_graphs) > len(state.entered):
                guards.before_reading(tensors, state)
                if state.tracer is not None and (
                    other := state.tracer.op_for(definition, tensors, bool(takes))
                ):
                    return other(*args, **kwargs)

            # Run it. A user's op goes through `_record` even if no graph is open, for its checks.
            if not state.graphs:
                if is_built_in:
                    return (forward(*args, **kwargs) if kwargs else forward(*args))[0]
            elif state.watch is not None:
                return state.watch.forward(call, definition, args, kwargs, device)
            kept = settings.keep(args, kwargs) if kwargs or (places and not keep) else keep and keep(args)
            return _record(state, definition, args, kwargs, tensors, places, kept)
        except BAD_INPUT as error:
            if takes and not takes(args[1]):
                return NotImplemented
            name_error(error, definition.name)
            raise

    # `help` should show what a call gives, and that is not the forward's pair.
    vars(call)["__signature__"] = definition.signature.replace(return_annotation=inspect.Signature.empty)
    vars(call)["_definition"] = definition
    return call


def _record(
    state: State,
    definition: Definition,
    args: Any,
    kwargs: dict[str, Any],
    tensors: Sequence[Tensor],
    places: Sequence[Place] | None,
    kept_settings: settings.Kept | None,
) -> Any:
    """Run the forward on snapshots, and append a record to each graph that tracks an input."""
    # 1. Find the graphs that record it, each with the inputs that need a gradient there.
    graphs, kind = state.graphs, 0
    recorders: Any = ()
    keys: tuple[int, ...] = ()
    for graph in graphs:
        needed = []
        for number, x in enumerate(tensors):
            if node := x._node:
                if node.kind and graph._tracks_leaves:
                    kind = RESULT
                    needed.append(number)
                elif not graph._follows.isdisjoint(node.graphs):
                    needed.append(number)
        if needed:
            keys += graph._keys
            recorders += ((graph, needed),)

    # 2. Exchange the inputs for snapshots, which is all that the closure will see of them.
    inputs, given = [], args
    if recorders and not definition.keeps_nothing:
        given = []
        for x in tensors:
            node, kept = x._node or x._own_node(), x._snapshot
            if kept is None or kept._node is not node or kept._array is not x._array:
                kept = x._snapshot = x._alias(SNAPSHOT)
            inputs.append(node)
            given.append(kept)
        if not definition.is_built_in:
            given = list(map(guards.with_class_of, tensors, given))
        if places:
            given, kwargs = substitute(args, kwargs, places, given)
        elif kept_settings:
            given += args[len(tensors) :]
    else:
        for x in tensors if recorders else ():
            inputs.append(x._node or x._own_node())

    # 3. Run the forward, while nothing records.
    start = new_key()
    try:
        state.graphs = ()
        if definition.calls_user_code:
            result, backward = guards.run_forward(definition, given, kwargs, tensors, graphs)
        else:
            result, backward = definition.forward(*given, **kwargs) if kwargs else definition.forward(*given)
    finally:
        state.graphs = graphs
    if not recorders or backward is None:  # such as a comparison, which gives a mask
        result = _unrecorded(result, start, tensors, definition, has_gradient=backward is not None)
        for graph in graphs:
            if graph._records_frozen:
                frozen.note_op(graph, definition, tensors, places, kept_settings, result)
        return result

    # 4. Give the results nodes.
    if type(result) is Tensor and result._key > start and result._node is None:
        result = _recorded(result, kind, keys, tensors, definition)
        outputs: Any = (result._node,)
    elif results := [
        _recorded(y, kind, keys, tensors, definition) for y in guards.as_new_tensors(result, start)
    ]:
        result, outputs = _packed_like(result, results), tuple([y._node for y in results])
    else:
        return result

    # 5. Append the records.
    if state.closure_filter is not None:
        backward = state.closure_filter(backward)
    if (frame := sys._getframe(2)).f_code.co_filename not in USERS_FILES:
        frame = users_frame(frame)
    for graph, needed in recorders:
        record = Record()
        record.scope = state.scope
        record._definition = definition
        record._inputs = inputs
        record._places = places
        record._needed = needed
        record._outputs = outputs
        record._precision = state.precision
        record._settings = kept_settings
        record._code = frame.f_code
        record._offset = frame.f_lasti
        if type(backward) is tuple and (places or len(needed) != len(backward)):
            record.backward = _only(backward, needed, places)
        else:
            record.backward = backward
        if graph._on_record is None:
            graph.tape.append(record)
        else:
            graph._on_record(record, given, kwargs)
    return result


def _recorded(
    own: Tensor, kind: int, keys: tuple[int, ...], tensors: Sequence[Tensor], definition: Definition
) -> Tensor:
    """Give a result its node. The closure may hold it too, so it becomes the snapshot of a new tensor."""
    y, array = own, own._array
    own._node = (
        new_node(array, own._device, kind, keys) if array.dtype in INEXACT else new_node(array, own._device)
    )
    if not definition.keeps_nothing:
        y = own._alias(own._key)
        y._snapshot, own._synced = own, SNAPSHOT
    if own._base is not None:
        _link(y, own._base, tensors, definition, is_recorded=True)
    if definition.calls_user_code and guards.lies_in_a_leaf(y, tensors):
        y._synced = DETACHED
    return y


def _unrecorded(
    result: Any, start: int, tensors: Sequence[Tensor], definition: Definition, has_gradient: bool
) -> Any:
    """Finish the results of an op that no graph records: link views to their bases, and pass on names."""
    is_new = type(result) is Tensor and result._key > start and result._node is None
    results = [result] if is_new else guards.as_new_tensors(result, start)
    for y in results:
        if y._base is not None:
            _link(y, y._base, tensors, definition, is_recorded=False)
    _note_origin(results, tensors, None if has_gradient else definition.name)
    return _packed_like(result, results)


def _packed_like(result: Any, results: list[Tensor]) -> Any:
    if not isinstance(result, tuple | list):
        return results[0]
    return results if isinstance(result, list) else tuple(results)


def _link(
    y: Tensor, base: Tensor, tensors: Sequence[Tensor], definition: Definition, is_recorded: bool
) -> None:
    """If a result views an input, make that input its base, so that writes to either reach both.

    The forward saw a snapshot, so `base` is that. A user's op may return a view whose gradient is not a
    view's, so its result gets no base.
    """
    is_paused = y._synced == DETACHED and not is_recorded
    y._base, y._synced = None, y._key
    for x in tensors if definition.is_built_in else ():
        if x._base is base or x._key == base._key:
            y._base = x if x._base is None else x._base
            if x._synced >= DETACHED:
                y._synced = x._synced
            elif is_paused:
                y._synced = DETACHED
            return


def _note_origin(results: Sequence[Tensor], tensors: Sequence[Tensor], op_name: str | None) -> None:
    """Keep the inputs' names for the picture, though the op is not recorded."""
    nodes = [x._node for x in tensors if x._node is not None and (op_name or not x._node.is_parameter)]
    if not nodes:
        return
    names = [node.name or (op_name if node.kind else None) for node in nodes]
    if len(nodes) < len(tensors):
        names.append(None)  # for the inputs that have no name
    if origin := origin_of(names):
        for y in results:
            y._own_node().name = y._label or origin


def _only(closures: tuple[Any, ...], needed: list[int], places: Sequence[Place] | None) -> tuple[Any, ...]:
    """Drop the closures that no gradient is needed from, and so the arrays that they hold."""
    kept = [None] * (count := len(closures))
    for number in needed:
        if (position := number if places is None else position_of(places[number])) < count:
            kept[position] = closures[position]
    return tuple(kept)
