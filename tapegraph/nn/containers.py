"""Modules that hold other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, overload

from tapegraph.nn.module import Module


class _Ordered(Module):
    def _members(self) -> list[Module]:
        return [module for _, module in self._own(Module)]

    def append(self, module: Module) -> Self:
        if module is None:
            raise TypeError(f"{type(self).__name__}: expected a Module, got None")
        number = len(self)
        while str(number) in vars(self):
            number += 1
        self.add_module(str(number), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self._members())

    def __iter__(self) -> Iterator[Module]:
        return iter(self._members())

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._members()[index]
        if isinstance(self, Sequential):
            return Sequential(dict(self._own(Module)[index]))
        return ModuleList(self._members()[index])

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._own(Module)[index][0], module)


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


class ModuleList(_Ordered):
    """A list whose members count as children. Those in a plain list are neither trained nor saved."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def _call_it(self, name: str) -> None:
        """A list is never called, so its members' scopes carry its name: "blocks.0 (Linear)"."""
        super()._call_it(name)
        before, self._prefix = self._prefix, f"{name}."
        for key, member in self._own(Module):
            if member._scope == f"{before}{key} ({type(member).__name__})":
                member._call_it(self._prefix + key)
