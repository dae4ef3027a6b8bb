"""What every optimizer shares: parameter groups, state, and the step."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tapegraph.backend import copying, devices, dtypes, recording
from tapegraph.backend.devices import Array
from tapegraph.compiler import lazy
from tapegraph.engine import storage
from tapegraph.engine.create import as_tensor, tensor
from tapegraph.engine.node import LEAF, RESULT
from tapegraph.engine.state import local, no_grad
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.training import updates
from tapegraph.nn.snapshots import warning_of_writes
from tapegraph.optim.groups import OTHER_SPELLINGS, Settings, check_params
from tapegraph.utils.errors import named
from tapegraph.utils.source import warn

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group]
_Settings = Settings  # the name by which old pickles know it


class Optimizer:
    """The base of the optimizers. `param_groups` holds the settings, and `state` what is kept per parameter.

    State and arithmetic are float32 for 16-bit parameters.
    """

    _rule: int
    _counts_steps = True  # SGD does so only under a `GradScaler`
    _taken: set[Tensor] | None = None
    _opening_rates: list[float] | None = None  # that a new schedule has set, until its first step
    _other_keys: tuple[str, ...] = ("params",)  # that a group has, besides those of `defaults`

    def __init__(self, params: Params, defaults: Group) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Any]] = {}
        if isinstance(params, Tensor | set) or not isinstance(params, Iterable):
            raise TypeError(
                f"{self._name}: expected a list of tensors or of groups, such as model.parameters(), "
                f"got {type(params).__name__}"
            )
        check_params(self._name, params)
        given = list(params)
        if not given:
            raise ValueError(f"{self._name}: expected at least one parameter, got none")
        groups: list[Any] = given if isinstance(given[0], dict) else [{"params": given}]
        self._taken = set()  # the parameters so far, while nothing else can change them
        for group in groups:
            self.add_param_group(group)
        self._taken = None

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _is_built_in(self) -> bool:
        """Whether its settings are all known. A user's subclass may read any key or attribute."""
        return type(self).__module__.startswith("tapegraph.")

    def __setattr__(self, name: str, value: Any) -> None:
        setting = OTHER_SPELLINGS.get(name, name)
        if name != "lr" and setting in getattr(self, "defaults", ()) and self._is_built_in:
            warn(f"{self._name}: the attribute {name} changes nothing; set param_groups[i][{setting!r}]")
        super().__setattr__(name, value)

    @property
    def lr(self) -> float:
        """The learning rate of every group. It raises if their rates differ."""
        rates = [group["lr"] for group in self.param_groups]
        if any(rate != rates[0] for rate in rates):
            raise ValueError(f"{self._name}: the groups' rates differ ({rates}); use param_groups[i]['lr']")
        return float(rates[0])

    @lr.setter
    def lr(self, rate: float) -> None:
        self._check({**self.param_groups[0], "lr": rate})
        _ = self.lr  # setting one rate would wipe out a difference between the groups
        for group in self.param_groups:
            group["lr"] = float(rate)

    def add_param_group(self, group: Group) -> None:
        """Add `{"params": [...], setting: value, ...}`. A tensor listed twice in it counts once."""
        if "params" not in group:
            raise ValueError(f"{self._name}: expected a group to have the key 'params', got {list(group)}")
        check_params(self._name, group["params"])
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        taken = set(self._parameters()) if self._taken is None else self._taken
        for p in params:
            if not isinstance(p, Tensor):
                raise TypeError(f"{self._name}: expected tensors to optimize, got {type(p).__name__}")
            if p._kind == RESULT:
                raise ValueError(
                    f"{self._name}: expected leaves to optimize, got an op's result of shape {p.shape}"
                )
            if p in taken:
                raise ValueError(
                    f"{self._name}: a parameter of shape {p.shape} is in two groups; keep it in one"
                )
        settings = Settings({**self.defaults, **group, "params": list(dict.fromkeys(params))})
        settings.reader = self._name if self._is_built_in else None
        self._check(settings)
        for name, value in group.items():
            if name not in (*self.defaults, *self._other_keys):
                settings.check_key(name, value, self.defaults)
        self.param_groups.append(settings)
        taken.update(params)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each `.grad` to None, or without `set_to_none` to zeros."""
        for p in self._parameters():
            if set_to_none or p.grad is None:
                p.grad = None
            else:
                p.grad.assign(0)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure` is called first, and its result returned."""
        loss = None if closure is None else closure()
        if (tracer := local.state.tracer) is None:
            self._step(None)
        else:
            taking = [p for p in self._parameters() if p.grad is not None]
            tracer.repeat(functools.partial(self._step_by, taking), [p._grad._array for p in taking])  # type: ignore[union-attr]
        return loss

    def _step_by(self, parameters: list[Tensor], *gradients: Array) -> None:
        """Do the step for these gradients, which a replay has not left in `.grad`."""
        if local.state.tracer is None:
            for p in self._parameters():
                p._grad = None
            for p, gradient in zip(parameters, gradients, strict=True):
                p._grad = Tensor(gradient)
        self._step(None)

    def _step(self, overflow: Tensor | None) -> None:
        """Do the step, unless the 0-d `overflow` is other than 0, which only its device looks at."""
        turns: dict[int, int] = {}  # two parameters that hold one array cannot be updated at once
        batches: list[tuple[Group, list[Tensor]]] = []
        constants = []
        for group in self.param_groups:
            alike: dict[object, list[Tensor]] = {}
            for p in group["params"]:
                if p.grad is not None:
                    devices.require_writable(array := p._array)
                    turn = turns[id(array)] = turns.get(id(array), 0) + 1
                    alike.setdefault((p._device, array.dtype, self._steps_taken(p), turn), []).append(p)
                elif type(p) is Tensor and p._kind != LEAF:  # a frozen Parameter is deliberate
                    constants.append(p)
            batches += [(group, each) for each in alike.values()]
        if not batches:
            warn(f"{self._name}.step: no parameter has a gradient; call g.backward(loss) first")
        for p in constants:
            warn(
                f"{self._name}.step: a tensor of shape {p.shape} is a constant, so it is not "
                "trained. Scaling or moving a leaf gives one; set requires_grad=True afterwards"
            )
        for group, parameters in batches:
            with devices.use(parameters[0]._device):
                self._update(group, parameters, overflow)
        if (step := recording.local.step) is not None:
            outline = self._outline()
            step.guards.append(lambda: self._outline() == outline)

    def _update(self, group: Group, parameters: list[Tensor], overflow: Tensor | None) -> None:
        """Update parameters of one dtype and device, that have taken as many steps as each other."""
        taken, step = self._steps_taken(parameters[0]), recording.local.step
        states = [self.state.setdefault(p, {}) for p in parameters]
        kept = [name and _ready(states, name, parameters) for name in self._kept(group)]
        for listener in local.state.listeners:
            for x in itertools.chain(parameters, *[each or () for each in kept]):
                listener.on_use(x)

        def current() -> Sequence[float]:
            return -1.0 if group["maximize"] else 1.0, *map(float, self._settings(group))

        def count_on_host() -> int:
            number: int = states[0].get("step", taken) + 1
            for state in states if self._counts_steps or "step" in states[0] else ():
                state["step"] = number
            return number

        count: Any = count_on_host
        if overflow is not None or isinstance(taken, Tensor):
            steps = self._count_on_device(parameters, taken)
            count = updates.DeviceCount(steps.data, None if overflow is None else overflow.data)
        weights, gradients = memory_of(parameters), [p._grad._array for p in parameters]  # type: ignore[union-attr]
        columns = [memory_of(each) if each else None for each in kept]
        with storage.writing(weights):
            updates.update(self._rule, weights, gradients, columns, current, count)
        if step is not None:
            before = [(each, name, x) for each in states for name, x in each.items() if type(x) is not int]
            is_on_device = type(states[0].get("step")) is Tensor
            step.guards.append(functools.partial(self._is_in_step, states, is_on_device, before))
            step.guards.append(lambda: all(map(operator.is_, map(self.state.get, parameters), states)))

    def _steps_taken(self, p: Tensor) -> Any:
        """Return the count, which may be a tensor. Without one, return whether there has been any step."""
        state = self.state.get(p, {})
        if "step" in state or self._counts_steps:
            return state.get("step", 0)
        return int(any(x is not None for x in state.values()))

    def _count_on_device(self, parameters: list[Tensor], taken: int | Tensor) -> Tensor:
        """Return their count of steps as a tensor on their device, which no other parameter shares."""
        device, sharers = parameters[0]._device, sum([s.get("step") is taken for s in self.state.values()])
        if isinstance(taken, Tensor) and taken._device == device and sharers == len(parameters):
            return taken
        if recording.capturing():
            raise RuntimeError("other parameters have gradients than in the step's first call")
        count = tensor(taken, "float64", device)
        for p in parameters:
            self.state[p]["step"] = count
        return count

    def _outline(self) -> list[Any]:
        """Return the groups' members and state names. A replay is valid only while these stay the same."""
        return [(id(group), self._kept(group), *map(id, group["params"])) for group in self.param_groups]

    def _is_in_step(self, states: list[dict[str, Any]], is_on_device: bool, before: list[Any]) -> bool:
        """Return whether the states still have the tensors in `before`, and share one count of steps."""
        count = states[0].get("step")
        if (type(count) is Tensor) != is_on_device:
            return False
        for state in states:
            if (own := state.get("step")) is not count and (
                is_on_device or type(own) is Tensor or own != count
            ):
                return False
        for state, name, x in before:  # noqa: SIM110
            if state.get(name) is not x:
                return False
        return True

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the state and the settings, laid out as PyTorch's."""
        numbers = {p: number for number, p in enumerate(self._parameters())}
        with warning_of_writes(numbers):
            states = {numbers[p]: self._copied_state(x, p) for p, x in self.state.items() if p in numbers}
        return {
            "state": states,
            "param_groups": [{**g, "params": [numbers[p] for p in g["params"]]} for g in self.param_groups],
        }

    @named
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to a snapshot from an optimizer of the same kind, on parameters of the same shapes."""
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError("expected an optimizer's state_dict, with the keys 'state' and 'param_groups'")
        saved = state_dict["param_groups"]
        expected, got = ([len(group["params"]) for group in groups] for groups in (self.param_groups, saved))
        if got != expected:
            raise ValueError(f"expected groups of {expected} parameters, got {got}")
        for group in saved:
            if missing := sorted(set(self.defaults) - set(group)):
                raise ValueError(f"expected the state of {self._name}, got settings without {missing}")
            self._check(group)
        numbered = dict(zip((n for group in saved for n in group["params"]), self._parameters(), strict=True))
        self.state = {
            numbered[n]: self._copied_state(state, numbered[n]) for n, state in state_dict["state"].items()
        }
        for group, settings in zip(self.param_groups, saved, strict=True):
            dict.update(group, settings, params=group["params"])  # with no warning for a saved key

    def _copied_state(self, state: Mapping[str, Any], p: Tensor) -> dict[str, Any]:
        return _follow(state, p, copy=True)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _check(self, group: Group) -> None:
        for name in "lr", "weight_decay", "momentum", "eps":
            if name in group and not group[name] >= 0:
                raise ValueError(f"{self._name}: expected {name} of at least 0, got {group[name]}")

    def _kept(self, group: Group) -> tuple[str | None, ...]:
        """The names of the rule's states, with None for one that these settings do without."""
        raise NotImplementedError

    def _settings(self, group: Group) -> Sequence[float]:
        """Return the rule's settings that follow the sign."""
        raise NotImplementedError


def memory_of(tensors: list[Tensor]) -> list[devices.Array]:
    """Return the memory to update. A tensor that was made inside a compiled step may have none yet."""
    arrays = [x._array for x in tensors]
    return list(map(lazy.pinned, arrays)) if lazy.among(arrays) else arrays


def _ready(states: list[dict[str, Any]], name: str, parameters: list[Tensor]) -> list[Tensor]:
    """Return each parameter's state of that name. It starts at 0, and follows a parameter that moves."""
    device, dtype = parameters[0]._device, dtypes.accumulator(parameters[0]._array.dtype)
    for state, p in zip(states, parameters, strict=True):
        if (x := state.get(name)) is None:
            if recording.capturing():
                raise RuntimeError(
                    "a parameter has its first gradient, though it had none in the step's first call"
                )
            state[name] = Tensor(devices.xp_on(device).zeros(p.shape, dtype))
        elif x._device != device or x._array.dtype != dtype or not devices.is_packed(x._array):
            state[name] = Tensor(copying.packed(_follow({name: x}, p)[name]._array))
    return list(map(operator.itemgetter(name), states))


def _follow(state: Mapping[str, Any], p: Tensor, copy: bool = False) -> dict[str, Any]:
    """`state` with its tensors on the parameter's device, and in the dtype of its arithmetic."""
    result, dtype = dict(state), dtypes.accumulator(p.dtype)
    for name, value in state.items():
        if name == "step":
            result[name] = int(value)
        elif value is not None and (copy or value.device != p.device or value.dtype != dtype):
            if value.shape != p.shape:
                raise ValueError(f"expected {name} of the parameter's shape, {p.shape}, got {value.shape}")
            with no_grad():
                result[name] = as_tensor(value).to(p.device).astype(dtype)
    return result
