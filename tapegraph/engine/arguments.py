"""Finds the tensors among an op's arguments, and makes tensors of its arrays."""

import operator
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import devices
from tapegraph.engine.create import as_tensor, asarray, device_among, from_array, tensor
from tapegraph.engine.record import Definition, Place, position_of
from tapegraph.engine.state import is_tracked, local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.utils import settings
from tapegraph.utils.settings import Kept
from tapegraph.utils.trees import members

# Types that hold nothing to convert or copy. `_is_plain` adds those that it meets, but for users' own
# classes, of which a notebook can make any number.
PLAIN: set[type] = {int, float, complex, bool, str, type(None), type, slice}
_MAX_FORMS = 4096


class Form(NamedTuple):
    """Where the tensors are in a call whose arguments are all tensors, plain values or tuples.

    That follows from the arguments' types, so `FORMS` caches it, and such a call needs no search.
    """

    pick: Callable[[Any], Sequence[Tensor]]  # gives the tensors among the arguments
    places: Sequence[Place] | None  # of those tensors; None if they are the leading arguments
    tuples: Sequence[int]  # the positions of the tuples, which each call must check for tensors
    keep: Callable[[Any], Kept] | None  # gives the other arguments, for the record; None if there are none


class _Forms(dict[tuple[type, ...], Form | None]):
    def __missing__(self, kinds: tuple[type, ...]) -> Form | None:
        if len(self) >= _MAX_FORMS:
            self.clear()
        return self.setdefault(kinds, _form_of(kinds))


FORMS = _Forms()  # by the arguments' types; None for a call that needs `adopt`


def _form_of(kinds: tuple[type, ...]) -> Form | None:
    places = [place for place, kind in enumerate(kinds) if issubclass(kind, Tensor)]
    others = [kind for kind in kinds if not issubclass(kind, Tensor)]
    if not all(kind is tuple or _is_plain(kind) for kind in others):
        return None
    tuples = [place for place, kind in enumerate(kinds) if kind is tuple]
    keep = settings.keeper(kinds, places) if others else None
    if places == list(range(len(places))):
        return Form(operator.itemgetter(slice(len(places))), None, tuples, keep)
    pick = (
        operator.itemgetter(*places) if places[1:] else operator.itemgetter(slice(places[0], places[0] + 1))
    )
    return Form(pick, places, tuples, keep)


def _is_plain(kind: type) -> bool:
    """Return whether a value of that type holds nothing to convert or copy, and note it in `PLAIN` if so."""
    is_known = kind.__module__.partition(".")[0] in ("builtins", "numpy", "tapegraph")
    if is_known and (issubclass(kind, np.dtype) or not issubclass(kind, Sized | devices.VirtualArray)):
        PLAIN.add(kind)
    return kind in PLAIN


class Arguments(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]
    tensors: list[Tensor]  # among those, however deeply
    places: list[Place]  # one for each tensor


def adopt(definition: Definition, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Prepare a call that has no `Form`, and return the fields of `Arguments`.

    Arrays become tensors, and lists are copied, so that the caller cannot change what a closure keeps.
    """
    raw = np.ndarray if device_among(args) == devices.CPU else devices.gpu_array
    if not kwargs and {Tensor, raw}.issuperset(map(type, args)):  # usual in NumPy and CuPy code
        needs_copy = definition.shares_memory or not definition.keeps_nothing
        args = [x if type(x) is Tensor else from_array(x, needs_copy) for x in args]
        return args, kwargs, args, None
    if (rebinding := local.state.rebinding) is not None:  # NumPy code takes a list of numbers for an array
        args = [rebinding.stacked(x) if _is_one_operand(definition, i) else x for i, x in enumerate(args)]
    if kwargs and not PLAIN.issuperset(map(type, members(kwargs.values()))):
        bound = definition.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    found, everything = Arguments([], {}, [], []), [*args, *kwargs.values()]
    for position, value in enumerate(everything):
        if _is_foreign(definition, position, value):
            stays = hasattr(value, "__cuda_array_interface__") and device_among(everything) != devices.CPU
            value = (asarray(value) if stays else tensor(value, device=devices.CPU)).data
        found.args.append(_adopt(value, (position,), everything, found))
    for place, x in zip(found.places, found.tensors, strict=True):
        position = position_of(place)
        if position >= len(args) and is_tracked(x):
            key = list(kwargs)[position - len(args)]
            raise TypeError(f"the keyword-only argument {key} is tracked, but gradients go by position")
        if position is not place and _is_one_operand(definition, position) and is_tracked(x):
            raise TypeError(
                "taking a list as one array would drop the gradients of its tensors. Use tg.stack"
            )
    found.kwargs.update(zip(kwargs, found.args[len(args) :], strict=True))
    del found.args[len(args) :]
    return found


def shared_device(tensors: Sequence[Tensor]) -> str | None:
    device = tensors[0]._device if tensors else None
    for x in tensors:
        if x._device != device:
            raise devices.mixing_error(tensors[0]._device, x._device)
    return device


def substitute(args: Any, kwargs: dict[str, Any], places: Sequence[Place], tensors: list[Tensor]) -> Any:
    """Return the arguments and the keywords, with these tensors at those places."""
    given = [*args, *kwargs.values()] if kwargs else [*args]
    if tuple in map(type, places):
        given = _with_members(given, (), dict(zip(places, tensors, strict=True)))
    for number, place in enumerate(places):
        if type(place) is int:
            given[place] = tensors[number]
    if not kwargs:
        return given, kwargs
    return given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True))


def _with_members(value: Any, place: tuple[int, ...], tensors: dict[Place, Tensor]) -> Any:
    if type(value) not in (list, tuple):
        return tensors.get(place, value)
    return type(value)([_with_members(each, (*place, i), tensors) for i, each in enumerate(value)])


def _is_one_operand(definition: Definition, position: int) -> bool:
    """Return whether the parameter is annotated `Operand`, so that a list there means one array."""
    parameters = list(definition.signature.parameters.values())
    return position < len(parameters) and parameters[position].annotation in (Operand, Operand | None)


def _is_foreign(definition: Definition, position: int, value: Any) -> bool:
    """Return whether it is an operand in another library's container, which its owner could change."""
    if type(value) in PLAIN or type(value) in (list, tuple):
        return False
    is_ours = isinstance(value, Tensor) or devices.is_array(value)
    is_container = isinstance(value, Sized) or (devices.is_array_like(value) and not np.isscalar(value))
    return not is_ours and is_container and _is_one_operand(definition, position)


def _adopt(value: Any, place: tuple[int, ...], everything: list[Any], found: Arguments) -> Any:
    if type(value) in (list, tuple):
        if PLAIN.issuperset(map(type, value)):
            return value[:]
        return type(value)([_adopt(each, (*place, i), everything, found) for i, each in enumerate(value)])
    if not isinstance(value, Tensor):
        if not devices.is_array(value):
            _is_plain(type(value))
            return value
        value = as_tensor(value, device_among(members(everything)))
    found.tensors.append(value)
    found.places.append(place if len(place) > 1 else place[0])
    return value
