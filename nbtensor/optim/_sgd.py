"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtensor._kernels.scalar.update import Update
from nbtensor.optim._optimizer import Optimizer, Parameters, require_within


class SGD(Optimizer):
    """Steps of `lr` times the gradient, or with `momentum`, times a decaying sum of gradients.

    Parameters
    ----------
    params
        Tensors, pairs of a name and a tensor, or dicts with "params" and any of the other settings.
    dampening
        The share of each new gradient, after the first, that is left out of that sum.
    weight_decay
        This times the parameter is added to its gradient.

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
        params: Parameters,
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
            raise ValueError("SGD: nesterov needs momentum, and no dampening")

    def _state_names(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return ("momentum_buffer",) if group.get("momentum") else ()

    def _update(self, group: Mapping[str, Any]) -> Update:
        lines = [
            group["maximize"] and "g = -g",
            group["weight_decay"] and "g = fma(decay, p, g)",
            group["momentum"] and "momentum_buffer = fma(momentum, momentum_buffer, share * g)",
            group["momentum"]
            and ("g = fma(momentum, momentum_buffer, g)" if group["nesterov"] else "g = momentum_buffer"),
            "p = fma(-lr, g, p)",
        ]
        return Update(
            tuple(filter(None, lines)), self._state_names(group), ("share", "lr", "momentum", "decay")
        )

    def _numbers(self, group: Mapping[str, Any], state: dict[str, Any], is_first: bool) -> tuple[float, ...]:
        return (
            1 if is_first else 1 - group["dampening"],
            group["lr"],
            group["momentum"],
            group["weight_decay"],
        )
