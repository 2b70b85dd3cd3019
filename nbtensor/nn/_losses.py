"""Losses as modules. Their weights are buffers, and move with them."""

from __future__ import annotations

from typing import Any, Literal

from nbtensor._core.state import TensorLike
from nbtensor._tensor import Tensor
from nbtensor.nn import functional
from nbtensor.nn._module import Module
from nbtensor.nn.functional._arguments import Reduction


class _Loss(Module):
    _shown: tuple[str, ...] = ("reduction",)

    def __init__(self, reduction: Any, **weights: TensorLike | None) -> None:
        self.reduction = reduction
        for name, weight in weights.items():
            self.register_buffer(name, weight)


class CrossEntropyLoss(_Loss):
    """`functional.cross_entropy` as a module."""

    _shown = ("ignore_index", "reduction", "label_smoothing")

    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction, weight=weight)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.cross_entropy(
            input, target, self.weight, **{name: getattr(self, name) for name in self._shown}
        )


class NLLLoss(_Loss):
    """`functional.nll_loss` as a module."""

    _shown = ("ignore_index", "reduction")

    def __init__(
        self, weight: TensorLike | None = None, *, ignore_index: int = -100, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(reduction, weight=weight)
        self.ignore_index = ignore_index

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class MSELoss(_Loss):
    """`functional.mse_loss` as a module."""

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.mse_loss(input, target, reduction=self.reduction)


class BCELoss(_Loss):
    """`functional.binary_cross_entropy` as a module."""

    def __init__(self, weight: TensorLike | None = None, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction, weight=weight)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_Loss):
    """`functional.binary_cross_entropy_with_logits` as a module."""

    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        reduction: Reduction = "mean",
        pos_weight: TensorLike | None = None,
    ) -> None:
        super().__init__(reduction, weight=weight, pos_weight=pos_weight)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(_Loss):
    """`functional.kl_div` as a module."""

    _shown = ("reduction", "log_target")

    def __init__(
        self, *, reduction: Reduction | Literal["batchmean"] = "mean", log_target: bool = False
    ) -> None:
        super().__init__(reduction)
        self.log_target = log_target

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)
