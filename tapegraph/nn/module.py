"""Modules and their parameters, with PyTorch's names and `state_dict` keys."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tapegraph.backend import devices, dtypes
from tapegraph.backend.dtypes import DTypeLike
from tapegraph.engine.create import as_tensor, tensor
from tapegraph.engine.hooks import RemovableHandle, require_callable
from tapegraph.engine.state import local, no_grad
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.nn import labelling, snapshots, strays, walking
from tapegraph.nn.hooks import Hook, ModuleHooks
from tapegraph.transforms.undo_log import Rewindable
from tapegraph.utils.advice import advise
from tapegraph.utils.errors import named
from tapegraph.utils.labels import Visit
from tapegraph.utils.source import warn

_UNSET = object()


class Parameter(Tensor):
    """A leaf that a module trains. It shares the memory of a tensor given as `data`, and copies an array."""

    __slots__ = ()
    _is_parameter = True

    def __init__(self, data: Operand, requires_grad: bool = True) -> None:
        data = _owned(data)
        super().__init__(data._array)
        self.requires_grad, self.name = requires_grad, data.name


class Buffer(Tensor):
    """Setting a module's attribute to one does `register_buffer`. It shares the memory of a tensor."""

    __slots__ = ("persistent",)

    def __init__(self, data: Operand, *, persistent: bool = True) -> None:
        super().__init__(_owned(data)._array)
        self.persistent = persistent


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class StateError(RuntimeError, ValueError):
    """A `state_dict` that does not fit. It is a RuntimeError, as PyTorch's is."""


class Module(Rewindable):
    """A function with parameters. A subclass keeps them and its layers as attributes, and has a `forward`.

    Calling a module runs `forward` in a scope named after it.
    """

    _scope: str | None = None
    _prefix = ""  # of its children's scopes, if it opens none itself
    _buffers: Mapping[str, bool] = {}  # name: whether it is saved. A Parameter of that name is no buffer.
    _module_hooks: ModuleHooks | None = None

    def __init__(self) -> None:
        super().__init__()

    if TYPE_CHECKING:
        forward: Callable[..., Any]
    else:

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            """What a call computes. A subclass defines it."""
            raise NotImplementedError(f"{type(self).__name__} has no forward method")

    @property
    def training(self) -> bool:
        """Whether it is in training mode, as it is at first. `train` and `eval` also set its children's."""
        mode: bool = vars(self).get("training", True)
        for listener in local.state.listeners:
            listener.on_mode(self, mode)
        return mode

    @training.setter
    def training(self, mode: bool) -> None:
        _ = self.training  # a captured step notes the mode that it found
        vars(self)["training"] = mode

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = local.state
        before = state.scope
        if state.graphs and not self._scope:  # it is no other's child, so its arguments are a model's inputs
            labelling.label_arguments(self, args, kwargs)
        state.scope = (*before, Visit(self._scope or type(self).__name__))
        try:
            if self._module_hooks is None:
                return self.forward(*args, **kwargs)
            return self._module_hooks.call(self, args, kwargs)
        except (TypeError, AttributeError) as error:
            advise(error)
            raise
        finally:
            state.scope = before

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before each call. It may return new arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and may return both. The handle has `remove()`.
        """
        return self._add_hook("before", "register_forward_pre_hook", Hook(hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after each call. It may return a new output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`. The handle has `remove()`.
        """
        return self._add_hook("after", "register_forward_hook", Hook(hook, with_kwargs), prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` in the backward of each call that follows.

        Both are tuples, with None for what has no gradient. It may return a new `grad_input`.
        """
        return self._add_hook("backward", "register_full_backward_hook", Hook(hook), prepend)

    def _add_hook(self, kind: str, method: str, hook: Hook, prepend: bool) -> RemovableHandle:
        require_callable(hook.function, method)
        hooks = vars(self).setdefault("_module_hooks", ModuleHooks())
        return getattr(hooks, kind).add(hook, True, prepend)  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Buffer):
            self.register_buffer(name, Tensor(value._array), getattr(value, "persistent", True))
            return
        old = vars(self).get(name, _UNSET)
        was_child, is_child = isinstance(old, Module), isinstance(value, Module)
        if was_child or isinstance(old, Parameter):
            kind, hint = (
                (Module, "") if was_child else (Parameter, "; assign() overwrites a parameter's values")
            )
            if value is not None and not isinstance(value, kind):
                raise TypeError(
                    f"{type(self).__name__}.{name}: expected a {kind.__name__} or None, "
                    f"got {type(value).__name__}{hint}"
                )
        for listener in local.state.listeners:
            listener.on_attribute(self, name, value)
        if is_child:
            if value._scope is None:
                value._set_name(self._prefix + name)
        elif isinstance(value, Parameter):
            if value.name is None:
                value.name = name
        elif name in self._buffers and value is not None:
            labelling.label_attribute(name, value := _owned(value))
        elif isinstance(value, Tensor):
            labelling.label_attribute(name, value)
        super().__setattr__(name, value)
        if is_child != was_child:
            self._children_changed(name, is_new=old is _UNSET and name in vars(self))  # not a property

    def __setstate__(self, state: Any) -> None:
        """Restore a copy's attributes as Python would, and label its tensors, which copying does not."""
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes or {})
        for name, value in slots.items():
            object.__setattr__(self, name, value)
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and not isinstance(value, Parameter):
                labelling.label_attribute(name, value)

    def __delattr__(self, name: str) -> None:
        was_child = isinstance(vars(self).get(name), Module)
        super().__delattr__(name)
        if was_child:
            self._children_changed(name, is_new=False)
        if name in self._buffers:
            self._buffers = {key: is_saved for key, is_saved in self._buffers.items() if key != name}

    def _children_changed(self, name: str, is_new: bool) -> None:
        """Called when an attribute becomes a child or stops being one, for containers to update an index."""

    def _set_name(self, name: str) -> None:
        self._scope = f"{name} ({type(self).__name__})"

    def add_module(self, name: str, module: Module | None) -> None:
        """Keep `module` as the child `name`, as setting that attribute does."""
        self._register(name, module, Module)

    def register_parameter(self, name: str, parameter: Parameter | None) -> None:
        """Keep `parameter` under `name`, as setting that attribute does."""
        self._register(name, parameter, Parameter)

    def register_buffer(self, name: str, tensor: Operand | None, persistent: bool = True) -> None:
        """Keep a tensor that moves with the module, and is saved if `persistent`, but is not trained."""
        self._register(name, None if tensor is None else _owned(tensor), Tensor)
        # A shallow copy or an undo log may share the dict. A new name does them no harm, but a change would.
        if name in self._buffers or not self._buffers:
            self._buffers = {**self._buffers, name: persistent}
        else:
            vars(self)["_buffers"][name] = persistent

    def _register(self, name: str, value: Any, kind: type) -> None:
        if not isinstance(value, kind | None):
            got = type(value).__name__
            if isinstance(value, type):
                got = f"the class {value.__name__}; make one with {value.__name__}()"
            raise TypeError(f"{type(self).__name__}: expected a {kind.__name__}, got {got}")
        if not name or "." in name or hasattr(type(self), name):
            raise ValueError(
                f"{type(self).__name__}: expected a name with no dot that is not a method's, got {name!r}"
            )
        setattr(self, name, value)

    def _own_modules(self) -> list[tuple[str, Module]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Module)]

    def _own_parameters(self) -> list[tuple[str, Parameter]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Parameter)]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        if not (names := self._buffers):
            return []
        found = [(name, x) for name, x in vars(self).items() if name in names and isinstance(x, Tensor)]
        return [(name, x) for name, x in found if not isinstance(x, Parameter)]

    def _is_saved(self, name: str) -> bool:
        x = vars(self).get(name)
        return isinstance(x, Parameter) or (isinstance(x, Tensor) and self._buffers.get(name, False))

    def _checked_walk(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Yield what `walking.walk` does, and at the end warn of anything in the model that it missed."""
        modules = []
        for path, module in walking.walk(self, prefix):
            modules.append(module)
            yield path, module
        strays.warn_of_strays(modules, Module)

    def _saved_tensors(self, method: str) -> dict[str, Tensor]:
        """Return the tensors of the `state_dict` by key. `method` names the caller."""
        firsts = list(self._checked_walk())
        for prefix, module in firsts:
            # A parent that has its own version is trusted to call its children's.
            if _overrides(module, method) and not _overrides(self, method):
                warn(
                    f"{method}: {type(module).__name__} at {prefix[:-1]!r} has its own {method}, which a "
                    "parent does not call. Keep its extra state in buffers, or save it separately"
                )
        tensors: dict[str, Tensor] = {}
        for prefix, module in walking.every_path(firsts):
            for name, x in module._own_parameters() + module._own_buffers():
                if module._is_saved(name) and tensors.setdefault(prefix + name, x) is not x:
                    raise ValueError(f"two tensors have the key {prefix + name!r}; use names with no dot")
        return tensors

    def _saved_tensor_at(self, key: object) -> Tensor | None:
        """Return the tensor that a key stands for, even one of the names that `every_path` leaves out."""
        *path, name = str(key).split(".")
        module = self
        for each in path:
            if not isinstance(child := vars(module).get(each), Module):
                return None
            module = child
        return vars(module)[name] if module._is_saved(name) else None

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each of its own child modules once, with its name."""
        return _once(self._own_modules())

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, named "", and then each one inside it once, under its first dotted name."""
        return _once((prefix[:-1], module) for prefix, module in walking.walk(self))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, under its first dotted name. Without `recurse`, only its own."""
        return self._named(Module._own_parameters, prefix, recurse)

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Each buffer once, under its first dotted name. Without `recurse`, only its own."""
        return self._named(Module._own_buffers, prefix, recurse)

    def _named(self, own: Callable[[Module], Any], prefix: str, recurse: bool) -> Iterator[tuple[str, Any]]:
        prefix += "." if prefix else ""
        modules = self._checked_walk(prefix) if recurse else [(prefix, self)]
        return _once((path + name, x) for path, module in modules for name, x in own(module))

    def get_submodule(self, target: str) -> Module:
        """The module that `named_modules` gives that dotted name."""
        module = self
        for name in target.split(".") if target else ():
            if not isinstance(child := vars(module).get(name), Module):
                raise AttributeError(f"get_submodule: {type(module).__name__} has no module called {name!r}")
            module = child
        return module

    def children(self) -> Iterator[Module]:
        """Each of its own child modules once."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module, and then each one inside it once."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once, frozen ones included. Without `recurse`, only its own."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer once. Without `recurse`, only its own."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call `function` once on every module, children first."""
        task = "apply", id(function)
        if (visited := walking.visited_in(task)) is None:
            walking.run_task(task, Module.apply, self, function)
            return self
        visited[id(self)] = self
        for child in self.children():
            if id(child) not in visited:
                child.apply(function)
        function(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set the mode of this module and all inside it, which dropout and batch normalisation follow."""
        task = "train", id(mode)
        if (visited := walking.visited_in(task)) is None:
            strays.warn_of_strays(list(Module.modules(self)), Module)
            walking.run_task(task, Module.train, self, mode)
            return self
        self.training, visited[id(self)] = mode, self
        for child in self.children():
            if id(child) not in visited or child.training != mode:  # a subclass may have changed it since
                child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`. It does not stop recording; `no_grad` does."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Unfreeze every parameter, or with False freeze them."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set every parameter's `.grad` to None, or else fill it with zeros."""
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.assign(0)

    @named
    def to(
        self,
        device: str | DTypeLike = None,
        dtype: DTypeLike = None,
        non_blocking: bool = False,
        *,
        memory_format: str | None = None,
    ) -> Self:
        """Move the tensors, and convert the float ones, in place. A lone dtype may come first.

        PyTorch's `non_blocking` and `memory_format` change nothing.
        """
        if device is not None and not str(device).startswith(("cpu", "cuda", "gpu")) and dtype is None:
            device, dtype = None, device
        device = None if device is None else devices.resolve(device)
        if dtype is not None and dtypes.resolve(dtype) not in dtypes.FLOATS:
            raise TypeError(f"expected a float dtype, got {dtypes.resolve(dtype)}")
        tensors = [*self.parameters(), *self.buffers()]
        for x in tensors + [x.grad for x in tensors if x.grad is not None]:
            moved = x.detach().to(device or x.device)
            if dtype is not None and x.dtype in dtypes.FLOATS:
                moved = moved.astype(dtype, copy=False)
            if moved._array is not x._array:
                x._replace(moved._array)
        return self

    def cpu(self) -> Self:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: int | str | None = None) -> Self:
        """`to("cuda")`, or to the GPU of that number."""
        return self.to(f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def double(self) -> Self:
        """`to("float64")`."""
        return self.to("float64")

    def float(self) -> Self:
        """`to("float32")`."""
        return self.to("float32")

    def half(self) -> Self:
        """`to("float16")`."""
        return self.to("float16")

    def bfloat16(self) -> Self:
        """`to("bfloat16")`."""
        return self.to("bfloat16")

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the parameters and buffers, by dotted name. A tied weight is one copy under each name."""
        state = self._saved_tensors("state_dict")
        with snapshots.warning_of_writes(state.values()):
            copies = {x: x.detach().copy() for _, x in _once(state.items())}
        return {key: copies[x] for key, x in state.items()}

    @named
    def load_state_dict(self, state_dict: Mapping[str, Operand], strict: bool = True) -> IncompatibleKeys:
        """Copy in tensors or arrays, whose names must all match if `strict`.

        Everything is checked first. The error lists every key that is wrong, and nothing has changed.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"expected a dict of tensors, got {type(state_dict).__name__}")
        own = self._saved_tensors("load_state_dict")
        others = {key: self._saved_tensor_at(key) for key in state_dict if key not in own}
        own |= {key: x for key, x in others.items() if x is not None}
        given = {own[key] for key in state_dict if key in own}
        keys = IncompatibleKeys(
            [key for key, x in own.items() if key not in state_dict and x not in given],
            [key for key in state_dict if key not in own],
        )
        faults = [
            f"{kind} keys {names}"
            for kind, names in zip(("missing", "unexpected"), keys, strict=True)
            if names and strict
        ]
        cure = ["strict=False loads the keys that match"] if faults else []
        updates: dict[Tensor, tuple[str, Tensor]] = {}
        for key in filter(state_dict.__contains__, own):
            try:
                value = _fitted(state_dict[key], own[key])
            except (TypeError, ValueError) as error:
                faults.append(f"{key!r}: {error}")
                continue
            first, earlier = updates.setdefault(own[key], (key, value))
            if first != key and not _same_values(earlier, value):
                faults.append(f"{first!r} and {key!r} are one tied weight, but got different values")
        if faults:
            raise StateError("\n  ".join(["the state does not fit, and nothing was loaded:", *faults, *cure]))
        for x, (_, value) in updates.items():
            x.assign(value)
        return keys

    def extra_repr(self) -> str:
        """The settings to show in `repr`."""
        return ""

    def __repr__(self) -> str:
        if (visited := walking.visited_in("repr")) is None:
            return walking.run_task("repr", Module.__repr__, self)
        members = self._own_modules()
        if members and id(self) in visited:  # what is inside a shared module is shown once
            return f"{type(self).__name__}(...)"
        visited[id(self)] = self
        shown: list[tuple[str, str]] = []
        for names, child in _runs(members, id):
            shown += zip(names, itertools.repeat(repr(child)))
        children = "".join(
            f"({first}-{rest[-1]}): {len(rest) + 1} x {text}\n" if rest else f"({first}): {text}\n"
            for (first, *rest), text in _runs(shown, str)
        )
        inside = self.extra_repr()
        if children:
            inside = "\n" + textwrap.indent(f"{inside}\n{children}".lstrip("\n"), "  ")
        return f"{type(self).__name__}({inside})"


def _overrides(module: Module, method: str) -> bool:
    return getattr(type(module), method) is not getattr(Module, method)


def _runs(pairs: list[tuple[str, Any]], key: Callable[[Any], object]) -> Iterator[tuple[list[str], Any]]:
    """Join neighbours whose names are numbers and whose values have one `key`, as (names, first value)."""
    for _, group in itertools.groupby(pairs, lambda pair: (key(pair[1]), pair[0].isdigit() or pair[0])):
        run = list(group)
        yield [name for name, _ in run], run[0][1]


def _owned(data: Operand) -> Tensor:
    """A tensor as it is. Anything else is copied, and host data goes to the default device."""
    if isinstance(data, Tensor):
        return data
    return tensor(data, device=devices.device_of(data) if devices.is_gpu_array(data) else None)


def _fitted(value: Operand, x: Tensor) -> Tensor:
    """A copy that can be written into `x`."""
    devices.require_writable(x._array)
    with no_grad():
        given = as_tensor(value)
        if given.shape != x.shape:
            raise ValueError(f"expected shape {x.shape}, got {given.shape}")
        return given.to(x.device).astype(x.dtype)


def _once(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, value in pairs:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value


def _same_values(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())
