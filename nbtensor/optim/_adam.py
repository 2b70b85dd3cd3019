"""Adam, and its form with decoupled weight decay."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from nbtensor._kernels.scalar.update import Update
from nbtensor.optim._optimizer import Optimizer, Parameters, require_within


class Adam(Optimizer):
    """Steps of `lr` times the running mean of the gradient, over the root of that of its square.

    Parameters
    ----------
    params
        Tensors, pairs of a name and a tensor, or dicts with "params" and any of the other settings.
    betas
        How much of each of the two means a step keeps.
    weight_decay
        This times the parameter is added to its gradient.
    amsgrad
        Divide by the greatest mean square so far.

    Examples
    --------
    >>> w = nbt.nn.Parameter([3.0])
    >>> optimizer = nbt.optim.Adam([w], lr=0.25)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w
    Parameter([2.75], requires_grad=True)
    """

    _decoupled = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params,
            settings | {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": self._decoupled},
        )

    def _check(self, group: Mapping[str, Any]) -> None:
        require_within(self, **{name: group[name] for name in ("lr", "eps", "weight_decay")})
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise ValueError(f"{type(self).__name__}: betas must be two numbers, not {group['betas']!r}")
        for beta in group["betas"]:
            require_within(self, 1, betas=beta)

    def _state_names(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group.get("amsgrad")))

    def _update(self, group: Mapping[str, Any]) -> Update:
        names = self._state_names(group)[1:]
        lines = [
            group["maximize"] and "g = -g",
            group["weight_decay"]
            and ("p = fma(-shrink, p, p)" if group["decoupled_weight_decay"] else "g = fma(decay, p, g)"),
            "exp_avg = fma(g - exp_avg, share, exp_avg)",
            "exp_avg_sq = fma(square_share * g, g, second * exp_avg_sq)",
            group["amsgrad"] and "max_exp_avg_sq = maximum(max_exp_avg_sq, exp_avg_sq)",
            f"p = p - rate * exp_avg / fma(math.sqrt({names[-1]}), correction, eps)",
        ]
        numbers = "rate", "correction", "share", "square_share", "second", "eps", "decay", "shrink"
        return Update(tuple(filter(None, lines)), names, numbers)

    def _numbers(self, group: Mapping[str, Any], state: dict[str, Any], is_first: bool) -> tuple[float, ...]:
        (first, second), step, decay = group["betas"], state.get("step", 0) + 1, group["weight_decay"]
        rate, correction = group["lr"] / (1 - first**step), 1 / math.sqrt(1 - second**step)
        state["step"] = step
        return rate, correction, 1 - first, 1 - second, second, group["eps"], decay, group["lr"] * decay


class AdamW(Adam):
    """`Adam`, but each step takes ``lr * weight_decay`` of a parameter off it, apart from the gradient.

    Examples
    --------
    >>> nbt.optim.AdamW(nbt.nn.Linear(2, 2).parameters()).defaults["weight_decay"]
    0.01
    """

    _decoupled = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
