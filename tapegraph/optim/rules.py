"""The optimizers, with PyTorch's arguments and update rules."""

from typing import Any

from tapegraph.engine.tensor import Tensor
from tapegraph.kernels import adam
from tapegraph.kernels.devices import Array, xp_of
from tapegraph.optim.optimizer import Group, Optimizer, Params


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "nesterov": nesterov, "maximize": maximize})

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("SGD: nesterov needs a momentum above 0 and no dampening")

    def _update(self, weight: Array, gradient: Array, state: dict[str, Any], group: Group) -> None:
        if group["weight_decay"]:
            gradient = gradient + float(group["weight_decay"]) * weight
        if momentum := float(group["momentum"]):
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = Tensor(gradient.copy())
                velocity = state["momentum_buffer"].data
            else:
                velocity = state["momentum_buffer"].data
                velocity *= momentum
                velocity += (1 - float(group["dampening"])) * gradient
            gradient = gradient + momentum * velocity if group["nesterov"] else velocity
        weight -= float(group["lr"]) * gradient


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). `weight_decay` is added to the gradient."""

    _decouples = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "amsgrad": amsgrad, "maximize": maximize})

    def add_param_group(self, group: Group) -> None:
        # It is kept with the settings so that one kind's state is not loaded into the other.
        super().add_param_group({"decoupled_weight_decay": self._decouples, **group})

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group.get("decoupled_weight_decay", self._decouples) != self._decouples and group["weight_decay"]:
            other = "Adam" if self._decouples else "AdamW"
            raise ValueError(f"{self._name}: expected its own kind of weight decay, got {other}'s")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(
                f"{self._name}: expected two betas, at least 0 and below 1, got {group['betas']}"
            )

    def _update(self, weight: Array, gradient: Array, state: dict[str, Any], group: Group) -> None:
        names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
        if group["weight_decay"] and self._decouples:
            weight *= 1 - float(group["lr"]) * float(group["weight_decay"])
        elif group["weight_decay"]:
            gradient = gradient + float(group["weight_decay"]) * weight
        state["step"] = step = state.get("step", 0) + 1
        beta1, beta2 = map(float, group["betas"])
        moments = [_kept(state, name, weight) for name in names]
        adam.update(weight, gradient, moments, step, float(group["lr"]), (beta1, beta2), float(group["eps"]))


class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the weights directly (Loshchilov and Hutter, 2019)."""

    _decouples = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)


class RMSprop(Optimizer):
    """Divides the gradient by its running root mean square, or by its running deviation if `centered`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        settings = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, {**settings, "centered": centered, "maximize": maximize})

    def _check(self, group: Group) -> None:
        super()._check(group)
        if not 0 <= group["alpha"] <= 1:
            raise ValueError(f"RMSprop: expected alpha from 0 to 1, got {group['alpha']}")

    def _update(self, weight: Array, gradient: Array, state: dict[str, Any], group: Group) -> None:
        xp, rate = xp_of(weight), 1 - float(group["alpha"])
        if group["weight_decay"]:
            gradient = gradient + float(group["weight_decay"]) * weight
        state["step"] = state.get("step", 0) + 1
        square = _kept(state, "square_avg", weight)
        square += rate * (gradient * gradient - square)
        if group["centered"]:
            mean = _kept(state, "grad_avg", weight)
            mean += rate * (gradient - mean)
            square = xp.maximum(square - mean * mean, 0)  # rounding can take a steady gradient's below 0
        change = gradient / (xp.sqrt(square) + float(group["eps"]))
        if group["momentum"]:
            velocity = _kept(state, "momentum_buffer", weight)
            velocity *= float(group["momentum"])
            velocity += change
            change = velocity
        weight -= float(group["lr"]) * change


def _kept(state: dict[str, Any], name: str, weight: Array) -> Array:
    """A running value, which starts at 0."""
    if name not in state:
        state[name] = Tensor(xp_of(weight).zeros_like(weight))
    return state[name].data
