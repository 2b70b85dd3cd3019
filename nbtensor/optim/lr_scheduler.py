"""Learning rate schedulers. Call a scheduler's `step` after the optimizer's, once per batch or epoch.

`StepLR`, `CosineAnnealingLR` and `LinearLR` scale the current learning rate, so several of them on one
optimizer multiply.
"""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from nbtensor._base import shapes
from nbtensor._core.tracing import tracing
from nbtensor.optim._optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "LRScheduler", "LambdaLR", "LinearLR", "SequentialLR", "StepLR"]


class LRScheduler:
    """The base class of learning rate schedulers. To write your own, subclass it and define `get_lr`.

    `last_epoch` is the number of steps so far, and `base_lrs` holds each parameter group's initial learning
    rate. Creating a scheduler sets the rates of `optimizer` for step 0.
    """

    _unsaved: tuple[str, ...] = ("optimizer",)
    _has_state = True  # each replay of a traced step advances the state

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: needs an optimizer, not {type(optimizer).__name__}")
        self.optimizer, self.last_epoch = optimizer, 0
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._set(self.get_lr())

    def get_lr(self) -> list[float]:
        """Compute the learning rate of each parameter group for step `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method")

    def get_last_lr(self) -> list[float]:
        """Return the current learning rate of each parameter group."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        """Advance the schedule by one step, and update the optimizer's learning rates."""
        if (trace := tracing()) and trace.defer("step", [self, self.optimizer], self.step) is not None:
            return
        added = self.optimizer.param_groups[len(self.base_lrs) :]
        self.base_lrs += [group.setdefault("initial_lr", group["lr"]) for group in added]
        self.last_epoch += 1
        self._set(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """Return the settings, the step count and the current learning rates, as plain Python values."""
        own = {name: copy.copy(value) for name, value in vars(self).items() if name not in self._unsaved}
        return own | {"last_lr": self.get_last_lr()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the state and the learning rates. The optimizer may be loaded before or after this."""
        self._check(state_dict)
        vars(self).update(
            {k: copy.copy(v) for k, v in state_dict.items() if k != "last_lr" and k not in self._unsaved}
        )
        self._set(state_dict["last_lr"])

    def _guarded(self, attributes: Collection[str], uses_reflection: bool) -> Any:
        """Have `fuse` guard only the optimizer, unless the traced function may do more than call `step`."""
        inner = {*vars(self), "get_last_lr", "get_lr", "load_state_dict", "state_dict"}
        if uses_reflection or type(self).step is not LRScheduler.step or not inner.isdisjoint(attributes):
            return None
        return self.optimizer

    def _check(self, state: Mapping[str, Any]) -> None:
        own, name = self.state_dict(), type(self).__name__
        problems = [f"{key!r} is missing" for key in own if key not in state]
        problems += [f"{key!r} is not in the {name}" for key in state if key not in own]
        for key in (key for key in ("last_lr", "schedulers") if key in own and key in state):
            if len(state[key]) != len(own[key]):
                problems.append(f"{key!r} has {len(state[key])} entries, not {len(own[key])}")
        if problems:
            heading = f"load_state_dict: the state dict does not match the {name}:"
            raise ValueError("\n  ".join([heading, *problems]))

    def _set(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _scale_rates(self, factor: Callable[[int], float], floor: float = 0.0) -> list[float]:
        """Return learning rates whose distance above `floor` is proportional to ``factor(step)``.

        They scale the current rates, so that schedulers chain. After a factor of 0, they scale `base_lrs`.
        """
        before = factor(self.last_epoch - 1) if self.last_epoch else 1
        now = factor(self.last_epoch)
        if not before:
            return [floor + (rate - floor) * now for rate in self.base_lrs]
        return [floor + (rate - floor) * (now / before) for rate in self.get_last_lr()]


class StepLR(LRScheduler):
    """Decay the learning rate by a factor of `gamma` every `step_size` steps.

    Examples
    --------
    >>> sgd = nbt.optim.SGD([nbt.zeros(1)], lr=1.0)
    >>> schedule = nbt.optim.lr_scheduler.StepLR(sgd, step_size=2, gamma=0.5)
    >>> for _ in range(4):
    ...     schedule.step()
    ...     print(schedule.get_last_lr())
    [1.0]
    [0.5]
    [0.5]
    [0.25]
    """

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = _count(step_size, "step_size", self), gamma
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        due = self.last_epoch and not self.last_epoch % self.step_size
        return [rate * self.gamma if due else rate for rate in self.get_last_lr()]


class CosineAnnealingLR(LRScheduler):
    """Anneal the learning rate to `eta_min` over `T_max` steps, along half a cosine wave.

    After `T_max` steps, the rate rises again along the same wave.

    Examples
    --------
    >>> sgd = nbt.optim.SGD([nbt.zeros(1)], lr=1.0)
    >>> schedule = nbt.optim.lr_scheduler.CosineAnnealingLR(sgd, T_max=2)
    >>> for _ in range(2):
    ...     schedule.step()
    ...     print(schedule.get_last_lr())
    [0.5]
    [0.0]
    """

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = _count(T_max, "T_max", self), eta_min
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return self._scale_rates(lambda step: (1 + math.cos(math.pi * (step / self.T_max))) / 2, self.eta_min)


class LinearLR(LRScheduler):
    """Scale the learning rate by a factor that changes linearly, as for a warm-up.

    The factor goes from `start_factor` to `end_factor` over `total_iters` steps, and then stays there.

    Examples
    --------
    >>> sgd = nbt.optim.SGD([nbt.zeros(1)], lr=1.0)
    >>> schedule = nbt.optim.lr_scheduler.LinearLR(sgd, start_factor=0, total_iters=2)
    >>> for _ in range(3):
    ...     schedule.step()
    ...     print(schedule.get_last_lr())
    [0.5]
    [1.0]
    [1.0]
    """

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        if not (0 <= start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                f"LinearLR: the factors must be from 0 to 1, not {start_factor} and {end_factor}"
            )
        self.start_factor, self.end_factor = start_factor, end_factor
        self.total_iters = total_iters and _count(total_iters, "total_iters", self)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        rise = self.end_factor - self.start_factor
        return self._scale_rates(
            lambda step: (
                self.start_factor + rise * (1 if step >= self.total_iters else step / self.total_iters)
            )
        )


class LambdaLR(LRScheduler):
    """Set the learning rate to its initial value times ``lr_lambda(step)``.

    `lr_lambda` may also be a list, with one function for each parameter group.

    Examples
    --------
    >>> sgd = nbt.optim.SGD([nbt.zeros(1)], lr=1.0)
    >>> schedule = nbt.optim.lr_scheduler.LambdaLR(sgd, lambda step: 0.5**step)
    >>> for _ in range(2):
    ...     schedule.step()
    ...     print(schedule.get_last_lr())
    [0.5]
    [0.25]
    """

    _unsaved = ("optimizer", "lr_lambda")

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]]
    ) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        factors = [self.lr_lambda] * len(self.base_lrs) if callable(self.lr_lambda) else self.lr_lambda
        if len(factors) != len(self.base_lrs):
            raise ValueError(
                f"LambdaLR: lr_lambda has {len(factors)} functions for {len(self.base_lrs)} groups; "
                "give one function, or one for each parameter group"
            )
        return [rate * factor(self.last_epoch) for rate, factor in zip(self.base_lrs, factors, strict=True)]


class SequentialLR(LRScheduler):
    """Run several schedulers one after another.

    At each step in `milestones`, the next scheduler takes over, starting from the initial learning rate. So
    there is one milestone fewer than `schedulers`, all of which must use `optimizer`.

    Examples
    --------
    >>> from nbtensor.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
    >>> sgd = nbt.optim.SGD([nbt.zeros(1)], lr=1.0)
    >>> schedule = SequentialLR(sgd, [LinearLR(sgd, 0, total_iters=2), CosineAnnealingLR(sgd, 2)], [2])
    >>> for _ in range(4):
    ...     schedule.step()
    ...     print(schedule.get_last_lr())
    [0.5]
    [1.0]
    [0.5]
    [0.0]
    """

    _unsaved = ("optimizer", "schedulers")

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self.schedulers, self.milestones = list(schedulers), list(milestones)
        is_sorted = all(a <= b for a, b in itertools.pairwise([0, *milestones]))
        if len(milestones) != len(schedulers) - 1 or not is_sorted:
            raise ValueError(
                f"SequentialLR: {len(schedulers)} schedulers need {len(schedulers) - 1} milestones in "
                f"increasing order, not {list(milestones)}"
            )
        if any(scheduler.optimizer is not optimizer for scheduler in schedulers):
            raise ValueError("SequentialLR: every scheduler must use the optimizer that is given here")
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        number = bisect.bisect_right(self.milestones, self.last_epoch)
        scheduler = self.schedulers[number]
        scheduler.last_epoch = self.last_epoch - [0, *self.milestones][number]
        scheduler.base_lrs = list(self.base_lrs)
        if not scheduler.last_epoch:
            self._set(self.base_lrs)
        return scheduler.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "schedulers": [scheduler.state_dict() for scheduler in self.schedulers]
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._check(state_dict)
        for scheduler, state in zip(self.schedulers, state_dict["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        super().load_state_dict(state_dict)

    def _check(self, state: Mapping[str, Any]) -> None:
        super()._check(state)
        for scheduler, own in zip(self.schedulers, state["schedulers"], strict=True):
            scheduler._check(own)


def _count(value: int, what: str, scheduler: LRScheduler) -> int:
    if shapes.as_int(value, what, type(scheduler).__name__) < 1:
        raise ValueError(f"{type(scheduler).__name__}: {what} must be at least 1, not {value}")
    return int(value)
