"""Modules that hold other modules."""

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, NamedTuple, Self, overload

from tapegraph.nn.module import Module


class _Index(NamedTuple):
    """The keys of a container's members, so that counting, indexing and appending need no search.

    They are the first `length` of `keys`. An index never changes, since an undo log or a shallow copy may
    hold it. But a longer one can share its list, by adding to the end.
    """

    keys: list[str]
    length: int
    is_numbered: bool  # whether the keys are "0", "1" and so on

    def plus(self, key: str) -> "_Index":
        keys, length = self.keys, self.length
        if len(keys) > length and keys[length] != key:
            keys = keys[:length]
        if len(keys) == length:
            keys.append(key)
        return _Index(keys, length + 1, (self.is_numbered or not length) and key == str(length))

    def minus(self, key: str) -> "_Index | None":
        """Return the index without its last key. Any other change gives None, and it is made afresh."""
        is_last = self.length > 0 and self.keys[self.length - 1] == key
        return _Index(self.keys, self.length - 1, self.is_numbered) if is_last else None


class _Container(Module):
    """Its members are its attributes that are modules, in the order in which they were set."""

    _member_index: _Index | None = None  # made when it is first needed

    def _indexed(self) -> _Index:
        if (index := self._member_index) is None:
            index = _Index([], 0, True)
            for key, _ in self._own_modules():
                index = index.plus(key)
            vars(self)["_member_index"] = index
        return index

    def _children_changed(self, name: str, is_new: bool) -> None:
        if (index := self._member_index) is not None:
            index = index.plus(name) if is_new else index.minus(name)
        self._member_index = index  # set even if it is still None, so that it is rewound with the members

    def __len__(self) -> int:
        return self._indexed().length

    def add_module(self, name: str, module: Module | None) -> None:
        """Keep `module` as the member `name`. It cannot be None."""
        if module is None:  # the members after it would move up
            raise TypeError(
                f"{type(self).__name__}: expected a Module, got None; nn.Identity() fills a place"
            )
        super().add_module(name, module)

    def _has_named(self, key: str, member: Module) -> bool:
        return member._scope == f"{self._prefix}{key} ({type(member).__name__})"


class _Uncalled(_Container):
    """A container that is never called, and so opens no scope."""

    def _set_name(self, name: str) -> None:
        """Put its name before its members' scopes too: "blocks.0 (Linear)"."""
        super()._set_name(name)
        members = [(key, member) for key, member in self._own_modules() if self._has_named(key, member)]
        self._prefix = f"{name}."
        for key, member in members:
            member._set_name(self._prefix + key)


class _Ordered(_Container):
    def _keys_in(self, part: slice) -> list[str]:
        index = self._indexed()
        return [index.keys[i] for i in range(index.length)[part]]

    def _key_at(self, place: int) -> str:
        index = self._indexed()
        if not -index.length <= (place := operator.index(place)) < index.length:
            raise IndexError(
                f"{type(self).__name__}: index {place} is out of range for {index.length} modules"
            )
        return index.keys[place % index.length]

    def _members(self, part: slice) -> list[Module]:
        return [vars(self)[key] for key in self._keys_in(part)]

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        number = len(self)
        while str(number) in vars(self):
            number += 1
        self.add_module(str(number), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add each of the modules at the end."""
        for module in list(modules):
            self.append(module)
        return self

    def insert(self, index: int, module: Module) -> Self:
        """Add a module before the one at `index`. The members are numbered again."""
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__}: expected a Module, got {type(module).__name__}")
        start = range(len(self))[index:].start
        return self._replace_from(start, [module, *self._members(slice(start, None))])

    def pop(self, index: int = -1) -> Any:
        """Remove the module at `index`, and return it. The rest are numbered again, as after `del`."""
        module = self[index]
        del self[index]
        return module

    def __delitem__(self, index: int | slice) -> None:
        if not isinstance(index, slice):
            self._key_at(index)  # which checks it
            index = slice(index, index + 1 or None)
        gone = range(len(self))[index]
        start = min(gone, default=len(self))
        rest = enumerate(self._members(slice(start, None)), start)
        self._replace_from(start, [module for place, module in rest if place not in gone])

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def _replace_from(self, start: int, members: list[Module]) -> Self:
        """Put these in place of the members from `start` on, and leave them all numbered in order."""
        if not self._indexed().is_numbered:
            start, members = 0, self._members(slice(start)) + members
        for key in reversed(self._keys_in(slice(start, None))):
            if self._has_named(key, module := vars(self)[key]):
                module._scope = None
            delattr(self, key)
        return self.extend(members)

    def __iter__(self) -> Iterator[Module]:
        keys, length, _ = self._member_index or self._indexed()
        return iter(list(map(vars(self).__getitem__, keys[:length])))

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return vars(self)[self._key_at(index)]
        if isinstance(self, Sequential):
            return Sequential({key: vars(self)[key] for key in self._keys_in(index)})
        return ModuleList(self._members(index))

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._key_at(index), module)


class Sequential(_Ordered):
    """Calls its modules in turn. They are numbered, or named by a dict."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        for module in modules:
            if isinstance(module, Mapping):
                for name, member in module.items():
                    self.add_module(name, member)
            else:
                self.append(module)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class ModuleList(_Ordered, _Uncalled):
    """A list whose members count as children. Those in a plain list are neither trained nor saved."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())

    def __add__(self, other: Iterable[Module]) -> "ModuleList":
        return ModuleList([*self, *other])


class ModuleDict(_Uncalled):
    """A dict whose members count as children. A key cannot hold a dot, or be the name of a method."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or ())

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Add or replace members, from a dict or from pairs of a key and a module."""
        for key, module in dict(modules).items():
            self[key] = module

    def keys(self) -> KeysView[str]:
        """The members' keys, in order."""
        return dict(self._own_modules()).keys()

    def values(self) -> ValuesView[Any]:
        """The members, in order."""
        return dict(self._own_modules()).values()

    def items(self) -> ItemsView[str, Any]:
        """Each key with its member."""
        return dict(self._own_modules()).items()

    def pop(self, key: str) -> Any:
        """Remove the member at `key`, and return it."""
        module = self[key]
        delattr(self, key)
        return module

    def clear(self) -> None:
        """Remove every member."""
        for key in self.keys():
            self.pop(key)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return vars(self)[key]

    def __setitem__(self, key: str, module: Module) -> None:
        if not isinstance(key, str):
            raise TypeError(f"ModuleDict: expected a string as a key, got {key!r}")
        self.add_module(key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __contains__(self, key: str) -> bool:
        return isinstance(vars(self).get(key), Module)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())
