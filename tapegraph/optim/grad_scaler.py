"""`GradScaler`: dynamic loss scaling, for training in float16.

Whether a step overflowed is known only on the device, and the host never asks. The kernel that unscales the
gradients raises a flag there, the optimizer's kernel reads it, and a third one adjusts the scale.
"""

import functools
import math
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import devices, dtypes, recording
from tapegraph.backend.devices import Array
from tapegraph.engine import storage
from tapegraph.engine.graph import recorders_of
from tapegraph.engine.op import Result, op
from tapegraph.engine.state import local, recording_on
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.training import loss_scale
from tapegraph.ops.arrays.creation import zeros
from tapegraph.optim.optimizer import Optimizer
from tapegraph.utils.errors import named
from tapegraph.utils.trees import map_leaves

_UNSCALED, _STEPPED = "unscale_", "step"


class _OnDevice(NamedTuple):
    """The scaler's state on the device. Each member is one float32 number."""

    scale: Tensor
    good_steps: Tensor  # in a row, since the scale last changed
    overflow: Tensor  # 1 if any optimizer has had one since the last `update`


class GradScaler:
    """Multiplies the loss, so that small float16 gradients do not round to 0.

    A step whose gradients are not finite is skipped, and the scale is then multiplied by `backoff_factor`.
    After `growth_interval` good steps in a row it is multiplied by `growth_factor`. The scale lives on the
    device of the loss, whatever `device` says. Without `enabled`, nothing is scaled or skipped.

    >>> import tapegraph as tg
    >>> w, scaler = tg.ones(2, requires_grad=True), tg.GradScaler(init_scale=4.0)
    >>> opt = tg.optim.SGD([w], lr=0.25)
    >>> with tg.Graph() as g, tg.autocast("float16"):
    ...     loss = w @ w
    >>> g.backward(scaler.scale(loss))
    >>> scaler.step(opt)
    >>> scaler.update()
    >>> w.tolist()
    [0.5, 0.5]
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not isinstance(device, str):
            raise TypeError(f"GradScaler: expected a device's name first, got {device!r}; pass init_scale=")
        self._enabled = bool(enabled)
        self._settings = _checked(growth_factor, backoff_factor, growth_interval)
        self._first = _checked_scale(init_scale), 0  # the scale and the good steps, until there is a device
        self._state: _OnDevice | None = None
        self._overflows: weakref.WeakKeyDictionary[Optimizer, Tensor] = weakref.WeakKeyDictionary()
        self._done: dict[int, str] = {}  # since the last `update`, by the optimizer's id

    @named
    def scale(self, outputs: Any) -> Any:
        """A loss, or a list or tuple of them, times the scale. It is recorded even after the `with`."""
        return map_leaves(self._scale, outputs) if self._enabled else outputs

    def _scale(self, loss: Tensor) -> Tensor:
        if not isinstance(loss, Tensor):
            raise TypeError(f"expected a tensor, or a list or tuple of them, got {type(loss).__name__}")
        scale = self._on(loss.device).scale.to(loss.device)
        with recording_on(local.state.graphs or recorders_of(loss)):
            return _scale_loss(loss, scale)

    @named
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, as is needed before clipping them."""
        if not self._enabled:
            return
        if id(optimizer) in self._done:
            last = self._done[id(optimizer)]
            raise RuntimeError(f"{last} has been called for this optimizer already; call update() first")
        state, alike = self._started(), dict[dtypes.DType, list[Array]]()
        for p in dict.fromkeys(p for group in optimizer.param_groups for p in group["params"]):
            if (gradient := p.grad) is not None:
                if gradient._device != state.scale._device:
                    raise devices.mixing_error(state.scale.device, gradient.device)
                alike.setdefault(gradient._array.dtype, []).append(gradient._array)
        if dtypes.float16 in alike:
            raise ValueError("float16 gradients would round to 0 when unscaled; keep the weights in float32")
        if optimizer not in self._overflows:
            self._overflows[optimizer] = zeros((), "float32", state.scale.device)
        overflow = self._overflows[optimizer].assign(0)
        for arrays in alike.values():
            flags = [overflow.data, state.overflow.data]
            with storage.writing([*arrays, *flags]), devices.use(state.scale.device):
                loss_scale.unscale(arrays, state.scale.data, *flags)
        self._set_done(self._done | {id(optimizer): _UNSCALED})

    @named
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """`unscale_` if that has not been done, and then `optimizer.step()`, unless a gradient overflowed.

        A skipped step changes neither the weights nor the optimizer's state.
        """
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or (args and callable(args[0])):
            raise RuntimeError("a closure's gradients would not be unscaled; call it before this")
        if self._done.get(id(optimizer)) != _UNSCALED:
            self.unscale_(optimizer)
        overflow, result = self._overflows[optimizer], None
        if getattr(optimizer.step, "__func__", None) is Optimizer.step:
            optimizer._step(overflow)
        elif not overflow.item():  # a user's own `step` knows nothing of the flag
            result = optimizer.step(*args, **kwargs)
        self._set_done(self._done | {id(optimizer): _STEPPED})
        return result

    @named
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the scale, or set it to `new_scale`. Call this once a step, after every optimizer's."""
        if not self._enabled:
            return
        state = self._started()
        if new_scale is not None:
            is_tensor = isinstance(new_scale, Tensor)
            state.scale.assign(new_scale.reshape(()) if is_tensor else _checked_scale(new_scale))  # type: ignore[union-attr]
            state.overflow.assign(0)
        elif not self._done:
            raise RuntimeError("no gradient has been checked since the last update; call scaler.step(opt)")
        else:
            arrays = [each.data for each in state]
            with storage.writing(arrays), devices.use(state.scale.device):
                loss_scale.adjust(arrays, *self._settings)
        self._set_done({})

    def _on(self, device: str) -> _OnDevice:
        if self._state is None:
            self._state = _OnDevice(*[zeros((), "float32", device).assign(n) for n in (*self._first, 0)])
        return self._state

    def _started(self) -> _OnDevice:
        if self._state is None:
            raise RuntimeError("no loss has been scaled; call g.backward(scaler.scale(loss))")
        return self._state

    def _set_done(self, done: dict[int, str]) -> None:
        """A replay runs no Python, so it must start as this call did, and be left as this call leaves it."""
        if (step := recording.local.step) is not None:
            if self not in step.kept:
                before = step.kept[self] = self._done, self._settings
                step.guards.append(lambda: (self._done, self._settings) == before)
            step.effects.append(functools.partial(setattr, self, "_done", done))
        self._done = done

    def is_enabled(self) -> bool:
        """Whether it scales."""
        return self._enabled

    def get_scale(self) -> float:
        """The scale, or 1 if it is not enabled. This waits for a GPU."""
        return float(self.state_dict().get("scale", 1))

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by after `growth_interval` good steps."""
        return self._settings[0]

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by after an overflow."""
        return self._settings[1]

    def get_growth_interval(self) -> int:
        """How many good steps in a row make the scale grow."""
        return self._settings[2]

    def set_growth_factor(self, new_factor: float) -> None:
        """Change `growth_factor`."""
        self._settings = _checked(new_factor, self._settings[1], self._settings[2])

    def set_backoff_factor(self, new_factor: float) -> None:
        """Change `backoff_factor`."""
        self._settings = _checked(self._settings[0], new_factor, self._settings[2])

    def set_growth_interval(self, new_interval: int) -> None:
        """Change `growth_interval`."""
        self._settings = _checked(self._settings[0], self._settings[1], new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The scale and the settings, laid out as PyTorch's. It is empty if the scaler is not enabled."""
        state = self._state
        scale, good_steps = self._first if state is None else (state.scale.item(), int(state.good_steps))
        return dict(zip(_KEYS, (scale, *self._settings, good_steps), strict=True)) if self._enabled else {}

    @named
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` gave."""
        if not self._enabled:
            return
        if missing := [key for key in _KEYS if key not in state_dict]:
            raise ValueError(
                f"expected the state of a GradScaler that was enabled, got one without {missing}"
            )
        scale, growth, backoff, interval, good_steps = (state_dict[key] for key in _KEYS)
        first = _checked_scale(scale), int(good_steps)
        self._settings, self._first, self._done = _checked(growth, backoff, interval), first, {}
        for x, value in zip(self._state or (), (*first, 0), strict=False):
            x.assign(value)

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state_dict: dict[str, Any]) -> None:
        GradScaler.__init__(self, enabled=bool(state_dict))
        self.load_state_dict(state_dict)


_KEYS = "scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker"


def _checked(growth: float, backoff: float, interval: int) -> tuple[float, float, int]:
    if not (1 < growth < math.inf and 0 < backoff < 1 and interval >= 1):
        raise ValueError(
            "GradScaler: expected growth_factor above 1, backoff_factor between 0 and 1, and growth_interval "
            f"of at least 1, got {growth}, {backoff} and {interval}"
        )
    return float(growth), float(backoff), int(interval)


def _checked_scale(scale: float | Tensor) -> float:
    if not 0 < float(scale) <= dtypes.largest(dtypes.float32):
        raise ValueError(f"GradScaler: expected a scale above 0 that fits in float32, got {scale}")
    return float(scale)


@op(higher_order=True)
def _scale_loss(loss: Tensor, scale: Tensor) -> Result:
    def backward(gy: Tensor) -> Tensor:
        np.seterr(over="ignore", invalid="ignore")  # for the rest of this pass, where overflow is expected
        return gy * scale

    return loss * scale, backward
