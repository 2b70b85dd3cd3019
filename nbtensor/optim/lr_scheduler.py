"""Schedules of the learning rate. Call a schedule's `step` after the optimizer's, each batch or each epoch.

A step scales the rate that it finds, so several schedules on one optimizer multiply.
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
    """The base of schedules. `last_epoch` counts the steps so far. One of your own defines `get_lr`."""

    _unsaved: tuple[str, ...] = ("optimizer",)
    _has_state = True  # which a replay moves on

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: needs an optimizer, not {type(optimizer).__name__}")
        self.optimizer, self.last_epoch = optimizer, 0
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._set(self.get_lr())

    def get_lr(self) -> list[float]:
        """Return the rate of each group for step `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method")

    def get_last_lr(self) -> list[float]:
        """Return the rate that each group has now."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        """Go on to the next rates."""
        if (trace := tracing()) and trace.defer("step", [self, self.optimizer], self.step) is not None:
            return
        added = self.optimizer.param_groups[len(self.base_lrs) :]
        self.base_lrs += [group.setdefault("initial_lr", group["lr"]) for group in added]
        self.last_epoch += 1
        self._set(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """Return the settings, the count of steps and the rates, as plain values."""
        own = {name: copy.copy(value) for name, value in vars(self).items() if name not in self._unsaved}
        return own | {"last_lr": self.get_last_lr()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from there. It sets the rates too, so it may come before or after the optimizer's."""
        self._check(state_dict)
        vars(self).update(
            {k: copy.copy(v) for k, v in state_dict.items() if k != "last_lr" and k not in self._unsaved}
        )
        self._set(state_dict["last_lr"])

    def _guarded(self, taken: Collection[str], reflects: bool) -> Any:
        """None if a traced function may do more than call `step`, since a replay calls that later."""
        inner = {*vars(self), "get_last_lr", "get_lr", "load_state_dict", "state_dict"}
        return (
            self.optimizer
            if not reflects and type(self).step is LRScheduler.step and inner.isdisjoint(taken)
            else None
        )

    def _check(self, state: Mapping[str, Any]) -> None:
        own, name = self.state_dict(), type(self).__name__
        faults = [f"{key!r} is missing" for key in own if key not in state]
        faults += [f"{key!r} is not in the {name}" for key in state if key not in own]
        for key in (key for key in ("last_lr", "schedulers") if key in own and key in state):
            if len(state[key]) != len(own[key]):
                faults.append(f"{key!r} has {len(state[key])} entries, not {len(own[key])}")
        if faults:
            raise ValueError("\n  ".join([f"load_state_dict: this does not fit the {name}:", *faults]))

    def _set(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _scaled(self, factor: Callable[[int], float], floor: float = 0.0) -> list[float]:
        """Rates whose distance from `floor` goes as `factor` of the step."""
        before, now = factor(self.last_epoch - 1) if self.last_epoch else 1, factor(self.last_epoch)
        if not before:
            return [floor + (rate - floor) * now for rate in self.base_lrs]
        return [floor + (rate - floor) * (now / before) for rate in self.get_last_lr()]


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps.

    Examples
    --------
    >>> schedule = nbt.optim.lr_scheduler.StepLR(nbt.optim.SGD([nbt.zeros(1)], lr=1.0), 2, 0.5)
    >>> [schedule.step() or schedule.get_last_lr()[0] for _ in range(4)]
    [1.0, 0.5, 0.5, 0.25]
    """

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = _count(step_size, "step_size", self), gamma
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        due = self.last_epoch and not self.last_epoch % self.step_size
        return [rate * self.gamma if due else rate for rate in self.get_last_lr()]


class CosineAnnealingLR(LRScheduler):
    """Takes the rate down to `eta_min` along half a cosine of `T_max` steps. After that it rises again.

    Examples
    --------
    >>> schedule = nbt.optim.lr_scheduler.CosineAnnealingLR(nbt.optim.SGD([nbt.zeros(1)], lr=1.0), 2)
    >>> [schedule.step() or schedule.get_last_lr()[0] for _ in range(2)]
    [0.5, 0.0]
    """

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = _count(T_max, "T_max", self), eta_min
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return self._scaled(lambda step: (1 + math.cos(math.pi * (step / self.T_max))) / 2, self.eta_min)


class LinearLR(LRScheduler):
    """A warm-up: a factor on the rate goes evenly from `start_factor` to `end_factor` in `total_iters` steps.

    Examples
    --------
    >>> schedule = nbt.optim.lr_scheduler.LinearLR(nbt.optim.SGD([nbt.zeros(1)], lr=1.0), 0, total_iters=2)
    >>> [schedule.step() or schedule.get_last_lr()[0] for _ in range(3)]
    [0.5, 1.0, 1.0]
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
        return self._scaled(
            lambda step: (
                self.start_factor + rise * (1 if step >= self.total_iters else step / self.total_iters)
            )
        )


class LambdaLR(LRScheduler):
    """Sets the rate to the first one times `lr_lambda` of the step. A list gives a function for each group.

    Examples
    --------
    >>> schedule = nbt.optim.lr_scheduler.LambdaLR(nbt.optim.SGD([nbt.zeros(1)], 1.0), lambda k: 0.5**k)
    >>> schedule.step() or schedule.get_last_lr()
    [0.5]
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
            raise ValueError(f"LambdaLR: there are {len(factors)} functions for {len(self.base_lrs)} groups")
        return [rate * factor(self.last_epoch) for rate, factor in zip(self.base_lrs, factors, strict=True)]


class SequentialLR(LRScheduler):
    """Runs one schedule after another. At each of the `milestones`, the next starts from the first rate.

    Examples
    --------
    >>> from nbtensor.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
    >>> sgd = nbt.optim.SGD([nbt.zeros(1)], lr=1.0)
    >>> schedule = SequentialLR(sgd, [LinearLR(sgd, 0, total_iters=2), CosineAnnealingLR(sgd, 2)], [2])
    >>> [schedule.step() or schedule.get_last_lr()[0] for _ in range(4)]
    [0.5, 1.0, 0.5, 0.0]
    """

    _unsaved = ("optimizer", "schedulers")

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self.schedulers, self.milestones = list(schedulers), list(milestones)
        rising = all(a <= b for a, b in itertools.pairwise([0, *milestones]))
        if len(milestones) != len(schedulers) - 1 or not rising:
            raise ValueError(f"SequentialLR: {len(schedulers)} schedules need one milestone fewer, in order")
        if any(schedule.optimizer is not optimizer for schedule in schedulers):
            raise ValueError("SequentialLR: each schedule must be of this optimizer")
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        number = bisect.bisect_right(self.milestones, self.last_epoch)
        schedule = self.schedulers[number]
        schedule.last_epoch, schedule.base_lrs = (
            self.last_epoch - [0, *self.milestones][number],
            list(self.base_lrs),
        )
        if not schedule.last_epoch:
            self._set(self.base_lrs)
        return schedule.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"schedulers": [schedule.state_dict() for schedule in self.schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._check(state_dict)
        for schedule, state in zip(self.schedulers, state_dict["schedulers"], strict=True):
            schedule.load_state_dict(state)
        super().load_state_dict(state_dict)

    def _check(self, state: Mapping[str, Any]) -> None:
        super()._check(state)
        for schedule, own in zip(self.schedulers, state["schedulers"], strict=True):
            schedule._check(own)


def _count(value: int, what: str, schedule: LRScheduler) -> int:
    if shapes.as_int(value, what, type(schedule).__name__) < 1:
        raise ValueError(f"{type(schedule).__name__}: {what} must be at least 1, not {value}")
    return int(value)
