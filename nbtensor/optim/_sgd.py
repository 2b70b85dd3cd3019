"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtensor._kernels.scalar.update import Update
from nbtensor.optim._optimizer import Optimizer, ParamsLike, require_within


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    Parameters
    ----------
    params
        The tensors to optimize, (name, tensor) pairs, or parameter groups: dicts with "params" and any of the
        options below.
    lr
        The learning rate.
    momentum
        The momentum factor. The step follows ``buffer = momentum * buffer + (1 - dampening) * gradient``.
    dampening
        The dampening of the momentum. It does not apply to the first step.
    weight_decay
        The L2 penalty coefficient. This multiple of the parameter is added to its gradient.
    nesterov
        Use Nesterov momentum, which needs a nonzero `momentum` and no `dampening`.
    maximize
        Maximize the objective instead of minimizing it.

    Examples
    --------
    >>> w = nbt.nn.Parameter([3.0])
    >>> optimizer = nbt.optim.SGD([w], lr=0.25)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w
    Parameter([1.5], requires_grad=True)
    """

    def __init__(
        self,
        params: ParamsLike,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, settings | {"nesterov": nesterov, "maximize": maximize})

    def _check(self, group: Mapping[str, Any]) -> None:
        require_within(
            self, **{name: group[name] for name in ("lr", "momentum", "dampening", "weight_decay")}
        )
        if group["nesterov"] and (group["dampening"] or not group["momentum"]):
            raise ValueError(
                "SGD: nesterov needs momentum above 0 and no dampening, "
                f"not momentum={group['momentum']} and dampening={group['dampening']}"
            )

    def _state_names(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return ("momentum_buffer",) if group.get("momentum") else ()

    def _update(self, group: Mapping[str, Any]) -> Update:
        lines = []
        if group["maximize"]:
            lines.append("g = -g")
        if group["weight_decay"]:
            lines.append("g = fma(decay, p, g)")
        if group["momentum"]:
            lines.append("momentum_buffer = fma(momentum, momentum_buffer, weight * g)")
            lines.append(
                "g = fma(momentum, momentum_buffer, g)" if group["nesterov"] else "g = momentum_buffer"
            )
        lines.append("p = fma(-lr, g, p)")
        return Update(tuple(lines), self._state_names(group), ("weight", "lr", "momentum", "decay"))

    def _scalars(self, group: Mapping[str, Any], state: dict[str, Any], is_first: bool) -> tuple[float, ...]:
        weight = 1 if is_first else 1 - group["dampening"]
        return weight, group["lr"], group["momentum"], group["weight_decay"]
