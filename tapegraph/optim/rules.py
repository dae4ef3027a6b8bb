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

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group.get("decoupled_weight_decay") and group["weight_decay"]:
            raise ValueError(
                f"{self._name}: expected weight decay that is added to the gradient, got AdamW's"
            )
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(
                f"{self._name}: expected two betas, at least 0 and below 1, got {group['betas']}"
            )

    def _update(self, weight: Array, gradient: Array, state: dict[str, Any], group: Group) -> None:
        names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
        for name in names:
            if name not in state:
                state[name] = Tensor(xp_of(weight).zeros_like(weight))
        if group["weight_decay"]:
            gradient = gradient + float(group["weight_decay"]) * weight
        state["step"] = step = state.get("step", 0) + 1
        beta1, beta2 = map(float, group["betas"])
        moments = [state[name].data for name in names]
        adam.update(weight, gradient, moments, step, float(group["lr"]), (beta1, beta2), float(group["eps"]))
