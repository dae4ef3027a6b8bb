"""Modules that hold parameters, as a list or as a dict."""

import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import Any, Self, TypeAlias, overload

from tapegraph.engine.tensor import Tensor
from tapegraph.nn.module import Module, Parameter

Entries: TypeAlias = "Mapping[str, Any] | ParameterDict | Iterable[tuple[str, Any]]"


class _Parameters(Module):
    """Its members are attributes. A tensor becomes a `Parameter`, and any other value is kept as it is."""

    def _keys(self) -> Iterable[str]:
        raise NotImplementedError

    def _keep(self, key: str, value: Any) -> None:
        if isinstance(value, Tensor):
            value = value if isinstance(value, Parameter) else Parameter(value)
            value.name = value.name or self._prefix + key
        setattr(self, key, value)

    def _set_name(self, name: str) -> None:
        """It opens no scope, so its members' names carry its own: "weights.0"."""
        super()._set_name(name)
        for key, member in self._own_parameters():
            if member.name == self._prefix + key:
                member.name = f"{name}.{key}"
        self._prefix = f"{name}."

    def __repr__(self) -> str:
        lines = [f"\n  ({key}): {_described(vars(self)[key])}" for key in self._keys()]
        return f"{type(self).__name__}({''.join(lines)}\n)" if lines else f"{type(self).__name__}()"


def _described(value: Any) -> str:
    return f"Parameter {value.shape} {value.dtype}" if isinstance(value, Parameter) else type(value).__name__


class ParameterList(_Parameters):
    """A list whose members are trained and saved, under their numbers. A tensor becomes a `Parameter`."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self._length = 0
        self.extend(() if values is None else values)

    def _keys(self) -> Iterable[str]:
        return map(str, range(self._length))

    def _key_at(self, place: int) -> str:
        if not -self._length <= (place := operator.index(place)) < self._length:
            raise IndexError(f"ParameterList: index {place} is out of range for {self._length} members")
        return str(place % self._length)

    def append(self, value: Any) -> Self:
        """Add a member at the end."""
        self._keep(str(self._length), value)
        self._length += 1
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        """Add each of the values at the end."""
        if isinstance(values, Tensor) or not isinstance(values, Iterable):
            raise TypeError(f"ParameterList: expected a list of parameters, got a {type(values).__name__}")
        for value in list(values):
            self.append(value)
        return self

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter([vars(self)[key] for key in self._keys()])

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "ParameterList": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return ParameterList([self[place] for place in range(self._length)[index]])
        return vars(self)[self._key_at(index)]

    def __setitem__(self, index: int, value: Any) -> None:
        self._keep(self._key_at(index), value)


class ParameterDict(_Parameters):
    """A dict whose members are trained and saved, under their keys. A tensor becomes a `Parameter`.

    A key cannot hold a dot, or be the name of a method. As in PyTorch, the members of a plain dict are
    added in the order of their sorted keys, and those of an `OrderedDict` or a list of pairs in their own.
    """

    def __init__(self, parameters: "Entries | None" = None) -> None:
        self._order: dict[str, None] = {}
        self.update(() if parameters is None else parameters)

    def _keys(self) -> Iterable[str]:
        return self._order

    def update(self, parameters: Entries) -> None:
        """Add or replace members, from a dict or from pairs of a key and a value."""
        members = dict(parameters)
        is_sorted = isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict)
        for key in sorted(members, key=str) if is_sorted else members:
            self[key] = members[key]

    def keys(self) -> KeysView[str]:
        """The members' keys, in order."""
        return self._order.keys()

    def values(self) -> list[Any]:
        """The members, in order."""
        return [self[key] for key in self]

    def items(self) -> list[tuple[str, Any]]:
        """Each key with its member."""
        return [(key, self[key]) for key in self]

    def get(self, key: str, default: Any = None) -> Any:
        """The member at `key`, or `default` if there is none."""
        return vars(self)[key] if key in self else default

    def setdefault(self, key: str, default: Any = None) -> Any:
        """The member at `key`, which becomes `default` if there is none."""
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: str) -> Any:
        """Remove the member at `key`, and return it."""
        value = self[key]
        delattr(self, key)
        del self._order[key]
        return value

    def popitem(self) -> tuple[str, Any]:
        """Remove the last member, and return it with its key."""
        if not self._order:
            raise KeyError("popitem: the ParameterDict is empty")
        key = next(reversed(self._order))
        return key, self.pop(key)

    def clear(self) -> None:
        """Remove every member."""
        for key in list(self):
            self.pop(key)

    def copy(self) -> "ParameterDict":
        """A new dict of the same members."""
        return ParameterDict(self)

    @staticmethod
    def fromkeys(keys: Iterable[str], default: Any = None) -> "ParameterDict":
        """A new dict, with `default` at each of the keys."""
        return ParameterDict([(key, default) for key in keys])

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return vars(self)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise TypeError(f"ParameterDict: expected a string as a key, got {key!r}")
        if not key or "." in key or hasattr(type(self), key) or key == "_order":
            raise ValueError(f"ParameterDict: expected a key with no dot that is not a method's, got {key!r}")
        self._keep(key, value)
        self._order[key] = None

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __contains__(self, key: object) -> bool:
        return key in self._order

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[str]:
        return iter(self._order)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._order)

    def __or__(self, other: Entries) -> "ParameterDict":
        return self.copy().__ior__(other)

    def __ror__(self, other: Entries) -> "ParameterDict":
        return ParameterDict(other).__ior__(self)

    def __ior__(self, other: Entries) -> Self:
        self.update(other)
        return self
