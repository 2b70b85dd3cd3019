"""Loss modules. Their weights are buffers, so they move with the module."""

from __future__ import annotations

from typing import Any, Literal

from nbtensor._core.state import TensorLike
from nbtensor._tensor import Tensor
from nbtensor.nn import functional
from nbtensor.nn._module import Module
from nbtensor.nn.functional._arguments import LossReduction


class _Loss(Module):
    _repr_fields: tuple[str, ...] = ("reduction",)

    def __init__(self, reduction: Any, **weights: TensorLike | None) -> None:
        self.reduction = reduction
        for name, weight in weights.items():
            self.register_buffer(name, weight)


class CrossEntropyLoss(_Loss):
    """The cross-entropy loss between logits and targets. See `functional.cross_entropy`.

    Examples
    --------
    >>> nbt.nn.CrossEntropyLoss()([[0.0, 0.0]], [1])
    Tensor(0.69314718)
    """

    _repr_fields = ("ignore_index", "reduction", "label_smoothing")

    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: LossReduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction, weight=weight)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.cross_entropy(
            input, target, self.weight, **{name: getattr(self, name) for name in self._repr_fields}
        )


class NLLLoss(_Loss):
    """The negative log-likelihood loss. See `functional.nll_loss`.

    Examples
    --------
    >>> nbt.nn.NLLLoss()([[-1.0, -3.0]], [1])
    Tensor(3.)
    """

    _repr_fields = ("ignore_index", "reduction")

    def __init__(
        self, weight: TensorLike | None = None, *, ignore_index: int = -100, reduction: LossReduction = "mean"
    ) -> None:
        super().__init__(reduction, weight=weight)
        self.ignore_index = ignore_index

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class MSELoss(_Loss):
    """The mean squared error. See `functional.mse_loss`.

    Examples
    --------
    >>> nbt.nn.MSELoss(reduction="sum")([1.0, 2.0], [1.0, 5.0])
    Tensor(9.)
    """

    def __init__(self, *, reduction: LossReduction = "mean") -> None:
        super().__init__(reduction)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.mse_loss(input, target, reduction=self.reduction)


class BCELoss(_Loss):
    """The binary cross-entropy loss of probabilities. See `functional.binary_cross_entropy`.

    Examples
    --------
    >>> nbt.nn.BCELoss()([0.5], [1.0])
    Tensor(0.69314718)
    """

    def __init__(self, weight: TensorLike | None = None, *, reduction: LossReduction = "mean") -> None:
        super().__init__(reduction, weight=weight)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_Loss):
    """The binary cross-entropy loss of logits. See `functional.binary_cross_entropy_with_logits`.

    Examples
    --------
    >>> nbt.nn.BCEWithLogitsLoss()([0.0], [1.0])
    Tensor(0.69314718)
    """

    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        reduction: LossReduction = "mean",
        pos_weight: TensorLike | None = None,
    ) -> None:
        super().__init__(reduction, weight=weight, pos_weight=pos_weight)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(_Loss):
    """The Kullback-Leibler divergence loss. See `functional.kl_div`.

    Examples
    --------
    >>> nbt.nn.KLDivLoss(reduction="batchmean")(nbt.log([[0.5, 0.5]]), [[1.0, 0.0]])
    Tensor(0.69314718)
    """

    _repr_fields = ("reduction", "log_target")

    def __init__(
        self, *, reduction: LossReduction | Literal["batchmean"] = "mean", log_target: bool = False
    ) -> None:
        super().__init__(reduction)
        self.log_target = log_target

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)
