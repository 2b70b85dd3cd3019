"""The Adam and AdamW optimizers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from nbtensor._kernels.scalar.update import Update
from nbtensor.optim._optimizer import Optimizer, ParamsLike, require_within


class Adam(Optimizer):
    """The Adam optimizer (Kingma and Ba, 2015).

    Each step subtracts `lr` times the moving average of the gradient, divided by the square root of the
    moving average of its square. Both averages are bias-corrected.

    Parameters
    ----------
    params
        The tensors to optimize, (name, tensor) pairs, or parameter groups: dicts with "params" and any of the
        options below.
    lr
        The learning rate.
    betas
        The decay rates of the moving averages of the gradient and of its square.
    eps
        Added to the denominator, for numerical stability.
    weight_decay
        The L2 penalty coefficient. This multiple of the parameter is added to its gradient.
    amsgrad
        Use the AMSGrad variant, which divides by the running maximum of the average squared gradient.
    maximize
        Maximize the objective instead of minimizing it.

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
        params: ParamsLike,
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
        names = "step", "exp_avg", "exp_avg_sq"
        return (*names, "max_exp_avg_sq") if group.get("amsgrad") else names

    def _update(self, group: Mapping[str, Any]) -> Update:
        names = self._state_names(group)[1:]
        lines = []
        if group["maximize"]:
            lines.append("g = -g")
        if group["weight_decay"]:
            is_decoupled = group["decoupled_weight_decay"]
            lines.append("p = fma(-lr_decay, p, p)" if is_decoupled else "g = fma(decay, p, g)")
        lines.append("exp_avg = fma(g - exp_avg, weight1, exp_avg)")
        lines.append("exp_avg_sq = fma(weight2 * g, g, beta2 * exp_avg_sq)")
        if group["amsgrad"]:
            lines.append("max_exp_avg_sq = maximum(max_exp_avg_sq, exp_avg_sq)")
        lines.append(f"p = p - step_size * exp_avg / fma(math.sqrt({names[-1]}), correction, eps)")
        scalars = "step_size", "correction", "weight1", "weight2", "beta2", "eps", "decay", "lr_decay"
        return Update(tuple(lines), names, scalars)

    def _scalars(self, group: Mapping[str, Any], state: dict[str, Any], is_first: bool) -> tuple[float, ...]:
        beta1, beta2 = group["betas"]
        lr, decay = group["lr"], group["weight_decay"]
        step = state.get("step", 0) + 1
        step_size = lr / (1 - beta1**step)
        correction = 1 / math.sqrt(1 - beta2**step)
        state["step"] = step
        return step_size, correction, 1 - beta1, 1 - beta2, beta2, group["eps"], decay, lr * decay


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Each step multiplies a parameter by ``1 - lr * weight_decay``, instead of adding a penalty to its
    gradient. The other parameters are those of `Adam`.

    Examples
    --------
    >>> nbt.optim.AdamW(nbt.nn.Linear(2, 2).parameters()).defaults["weight_decay"]
    0.01
    """

    _decoupled = True

    def __init__(
        self,
        params: ParamsLike,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
