"""Gives a function a second form, PyTorch's, for the calls that its own form would refuse.

    @also(reductions.var)
    def var(input, dim=None, unbiased=True, keepdim=False): ...

That makes one function. `var(x, dim=0)` has a keyword that only the second form knows, so it runs that one.
`var(x, axis=0)` and `var(x, 0)` run the op as usual. Type checkers see the two forms as overloads.

PyTorch would read that last call otherwise. So it warns in *ported* code: a file that imports us as `torch`,
our `nn.functional` as `F`, or nothing of ours but `nn`.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

import tapegraph
from tapegraph.nn.functional import relu
from tapegraph.utils import source
from tapegraph.utils.errors import BAD_INPUT, name_error, unnamed

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
R_co = TypeVar("R_co", covariant=True)
S_co = TypeVar("S_co", covariant=True)

# Importing a name, not the module, makes mypy check this package after the ops whose types it passes on.
_FUNCTIONAL = sys.modules[relu.__module__]

# Our keywords, and PyTorch's for the same thing. One call may mix the two.
KEYWORDS = {
    **{"axis": ("dim", "dims"), "axes": ("dim", "dims"), "keepdims": ("keepdim",)},
    **{"start_axis": ("start_dim",), "end_axis": ("end_dim",), "axis1": ("dim0",), "axis2": ("dim1",)},
    **{"x": ("input",), "arrays": ("tensors",), "shape": ("size",), "shift": ("shifts",)},
    **{"ddof": ("correction",), "stop": ("end",), "num": ("steps",), "ord": ("p",)},
}


class Both(Protocol[P, R_co, Q, S_co]):
    """A function with our form and PyTorch's."""

    __name__: str

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __call__(self, *args: Q.args, **kwargs: Q.kwargs) -> S_co: ...


@dataclasses.dataclass(frozen=True)
class Form:
    """PyTorch's form of a function, and how to tell a call that is in it."""

    function: Callable[..., Any]
    keywords: Collection[str]
    when: dict[int, Callable[..., bool]] = dataclasses.field(default_factory=dict)
    if_ported: Callable[..., str | bool] | None = None


def is_ported(frame: FrameType) -> bool:
    """Return whether a frame's file was written for PyTorch, by the names under which it imports us."""
    names = frame.f_globals
    if names.get("torch") is tapegraph or names.get("F") is _FUNCTIONAL:
        return True
    return names.get("nn") is tapegraph.nn and "tg" not in names and "tapegraph" not in names


def spelling(function: Callable[P, R]) -> Callable[P, R]:
    """Put a function's name on its errors, and let it take `axis` and `keepdims`, as PyTorch's do."""
    words = _words_for(("axis", "keepdims"), inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        try:
            return function(*args, **_translated(kwargs, words)) if kwargs else function(*args)  # type: ignore[call-arg]
        except BAD_INPUT as error:
            name_error(error, function.__name__, replace=True)
            raise

    return call


def also(
    ours: Callable[P, R],
    when: dict[int, Callable[..., bool]] | None = None,
    if_ported: Callable[..., str | bool] | None = None,
) -> Callable[[Callable[Q, S]], Both[P, R, Q, S]]:
    """Make the decorated function the form of `ours` for a call with other keywords, or more arguments.

    `when` has tests of the positional arguments, by their number. A call that passes is PyTorch's too.
    `if_ported` gets the arguments of any other call from ported code. It gives True if our form would refuse
    them, the text of a warning if it gives them another meaning, and otherwise False.
    """

    def decorate(function: Callable[Q, S]) -> Any:
        return _in_place_of(
            ours, Form(function, inspect.signature(function).parameters, when or {}, if_ported)
        )

    return decorate


def renamed(ours: Callable[P, R], **more: str) -> Both[P, R, ..., R]:
    """Return `ours`, which also takes PyTorch's words for its keywords. `more` maps further ones to ours."""
    own = inspect.signature(ours).parameters
    words = {word: name for name in own for word in KEYWORDS.get(name, ()) if word not in own} | more

    def function(*args: Any, **kwargs: Any) -> R:
        return ours(*args, **_translated(kwargs, words))

    return _in_place_of(ours, Form(function, words))  # type: ignore[no-any-return]


def theirs(function: Both[..., Any, Q, S]) -> Callable[Q, S]:
    """Return PyTorch's form alone, for a method that NumPy's arrays do not have."""
    return spelling(vars(function)["_form"].function)


def method(
    own: Callable[Concatenate[Any, P], R],
    function: Both[..., Any, Concatenate[Any, Q], S],
    direct: bool = True,
) -> Both[P, R, Q, S]:
    """Return a tensor's `own` method, with the second form that `function` has.

    `direct` says that the method only passes its arguments on to that function. It is then skipped, so that
    the choice between the forms costs no extra call.
    """
    call = _choosing(own, vars(function)["_ours"] if direct else own, vars(function)["_form"])
    call.__code__ = call.__code__.replace(co_name="array_method")  # by which `compile` knows its frame
    return call  # type: ignore[no-any-return]


def warn_if_ambiguous(function: Callable[..., Any], *args: Any) -> None:
    """Give the warning, if any, that this call of a function with two forms would get in ported code."""
    if if_ported := vars(function)["_form"].if_ported:
        _is_theirs(function.__name__, if_ported, args, {})


def flag_at(*counts: int) -> dict[int, Callable[..., bool]]:
    """Return the `when` for a form whose last argument is a bool, where ours has none."""
    return dict.fromkeys(counts, lambda *args: type(args[-1]) is bool)


def _in_place_of(ours: Callable[..., Any], form: Form) -> Any:
    call = _choosing(ours, ours, form)
    # It passes for the op, with the op's module. Pickle looks it up there, so it gets a path of its own.
    vars(ours)["_both"], call.__qualname__ = call, f"{ours.__qualname__}._both"
    return call


def _choosing(ours: Callable[..., Any], run: Callable[..., Any], form: Form) -> Any:
    """Return a function that looks like `ours`, and calls either `run` or PyTorch's form."""
    name, run, when, if_ported = ours.__name__, unnamed(run), form.when, form.if_ported
    own = inspect.signature(ours).parameters
    only_theirs = frozenset(form.keywords) - own.keys()
    words = _words_for(own, inspect.signature(form.function).parameters)
    kinds = [each.kind for each in own.values()]
    most = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
    most = sys.maxsize if inspect.Parameter.VAR_POSITIONAL in kinds else most

    @functools.wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if (
                (kwargs and not only_theirs.isdisjoint(kwargs))
                or (count := len(args)) > most
                or (count in when and when[count](*args))
                or (if_ported and is_ported(sys._getframe(1)) and _is_theirs(name, if_ported, args, kwargs))
            ):
                return form.function(*args, **_translated(kwargs, words))
            return run(*args, **kwargs) if kwargs else run(*args)
        except BAD_INPUT as error:
            name_error(error, name, replace=True)
            raise

    vars(call).update(_ours=ours, _form=form)
    return call


def _is_theirs(name: str, if_ported: Callable[..., str | bool], args: Any, kwargs: dict[str, Any]) -> bool:
    if not args or not kwargs.keys().isdisjoint(("axis", "keepdims", "ddof")):  # which say what is meant
        return False
    if isinstance(verdict := if_ported(*args, **kwargs), str):
        source.warn(f"{name}: this call has NumPy's meaning, not PyTorch's. {verdict}")
    return verdict is True


def _words_for(names: Collection[str], parameters: Collection[str]) -> dict[str, str]:
    """Return PyTorch's word among `parameters` for each of our `names` that is not there itself."""
    return {
        name: word
        for name in names
        for word in KEYWORDS.get(name, ())
        if word in parameters and name not in parameters
    }


def _translated(kwargs: dict[str, Any], words: dict[str, str]) -> dict[str, Any]:
    if words.keys().isdisjoint(kwargs):
        return kwargs
    found = {words.get(key, key): value for key, value in kwargs.items()}
    if len(found) < len(kwargs):
        raise TypeError(f"expected each argument under one of its names, got {', '.join(kwargs)}")
    return found
