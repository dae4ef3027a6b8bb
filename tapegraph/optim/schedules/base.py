"""`LRScheduler`: what every schedule shares. Rates live on the host, so a replayed step follows them."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tapegraph.backend import recording
from tapegraph.ops import checks
from tapegraph.optim.optimizer import Optimizer
from tapegraph.utils.errors import named

PerGroup = float | Sequence[float]
_RATES = "_last_lr"  # their key in a `state_dict`


class LRScheduler:
    """The base of the schedules. A subclass sets its attributes, calls this constructor, and has `get_lr`.

    `last_epoch` counts the steps taken, and `base_lrs` has each group's "initial_lr": its rate before any
    schedule. A `last_epoch` other than -1 goes on from an optimizer that has been loaded.
    """

    base_lrs: list[float]
    last_epoch: int
    _is_initial = False  # whether `get_lr` is to give the first rates, before any step
    _get_lr_called_within_step = True  # which subclasses that were written for PyTorch look at
    _resets_rates = False  # whether it goes back to `base_lrs` when its turn in a sequence comes

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        checks.count(last_epoch, f"the last_epoch of {self._name}", -1)
        self._require(
            last_epoch == -1 or all("initial_lr" in group for group in optimizer.param_groups),
            "an optimizer that was saved under a schedule, since last_epoch is given; load it first",
        )
        self.base_lrs = self._new_rates(0)
        self._begin(int(last_epoch) + 1)
        optimizer._opening_rates = self.get_last_lr()

    def get_lr(self) -> list[float]:
        """The rates for the step `last_epoch`, which `step` is about to set. A subclass defines it."""
        raise NotImplementedError(f"{self._name} has no get_lr method")

    def step(self) -> None:
        """Count one step, and set the rates for the next."""
        self._before_step()
        self._go_to(self.last_epoch + 1)

    def get_last_lr(self) -> list[float]:
        """Each group's rate for the next step."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the rates, and of its attributes but for the optimizer and any functions."""
        state = {name: x for name, x in vars(self).items() if name != "optimizer" and not _holds_code(x)}
        return copy.deepcopy(state) | {_RATES: self.get_last_lr()}

    @named
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to a snapshot, and set the optimizer's rates to match."""
        keys = list(LRScheduler.state_dict(self))
        if missing := [key for key in keys if not isinstance(state_dict, Mapping) or key not in state_dict]:
            raise ValueError(f"expected the state_dict of a {self._name}, got one without {missing}")
        state = copy.deepcopy(dict(state_dict))
        self._set_rates(state.pop(_RATES))
        vars(self).update(state)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _require(self, holds: bool, expected: str, *got: object) -> None:
        if not holds:
            found = f", got {' and '.join(map(repr, got))}" if got else ""
            raise ValueError(f"{self._name}: expected {expected}{found}")

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{self._name}: expected an optimizer, got {type(optimizer).__name__}")
        self.optimizer = optimizer

    def _per_group(self, values: PerGroup, what: str) -> list[float]:
        """Return a number for each group, from one for all or from a list."""
        count = len(self.optimizer.param_groups)
        each = list(map(float, values)) if isinstance(values, list | tuple) else [float(values)] * count  # type: ignore[arg-type]
        self._require(len(each) == count, f"{what} for each of {count} groups", values)
        self._require(all(0 <= x < math.inf for x in each), f"a finite {what} of at least 0", values)
        return each

    def _new_rates(self, start: int) -> list[float]:
        """Return the base rates of the groups from `start` on, which the schedule is about to take over."""
        groups = self.optimizer.param_groups[start:]
        for group in groups:
            group.setdefault("initial_lr", group["lr"])
        return [group["initial_lr"] for group in groups]

    def _set_rates(self, rates: Iterable[float]) -> None:
        for group, rate in zip(
            self.optimizer.param_groups, self._per_group(list(rates), "rate"), strict=True
        ):
            group["lr"] = rate

    def _before_step(self) -> None:
        """Take over any new groups."""
        recording.refuse("setting lr", "Step the schedule between calls of the step")
        self.base_lrs = self.base_lrs + self._new_rates(len(self.base_lrs))
        self.optimizer._opening_rates = None

    def _go_to(self, steps: int) -> None:
        before, self.last_epoch = getattr(self, "last_epoch", 0), steps
        try:
            self._set_rates(self.get_lr())
        except Exception:
            self.last_epoch = before
            raise

    def _begin(self, steps: int = 0) -> None:
        self._is_initial = True
        try:
            self._go_to(steps)
        finally:
            del self._is_initial

    def _join_sequence(self) -> None:
        """Called when the schedule becomes part of a `SequentialLR`."""

    def _take_over(self) -> None:
        """Begin in the middle of a run, after another schedule."""
        self._before_step()
        if self._resets_rates:
            self._set_rates(self.base_lrs)
        self._go_to(0)


def _holds_code(value: object) -> bool:
    """Return whether it is a function or a schedule, or a list with one."""
    if isinstance(value, list | tuple):
        return any(map(_holds_code, value))
    return callable(value) or isinstance(value, LRScheduler)


def half_cosine(progress: float) -> float:
    """Return a share that rises smoothly from 0 to 1, as `progress` does."""
    return (1 - math.cos(math.pi * progress)) / 2
