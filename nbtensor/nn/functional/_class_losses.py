"""Classification losses: cross-entropy and negative log-likelihood."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import Array, float64, int64, uint64
from nbtensor._base.quiet import quiet
from nbtensor._core import targets
from nbtensor._core.apply import apply_several, check, common_device
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor, device_of, wrap
from nbtensor._core.tracing import tracing
from nbtensor._kernels import cpu
from nbtensor._kernels.scalar.program import Program, named_formula
from nbtensor._ops.chain import chain
from nbtensor._ops.creation import arange
from nbtensor._ops.elementwise import evaluate_program
from nbtensor._ops.index import gather_along
from nbtensor._ops.selection import where
from nbtensor._ops.softmax import log_softmax, logsumexp_terms, maximum_and_log_sum, softmax
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import (
    LossReduction,
    as_floats,
    as_fraction,
    as_type,
    common_float_dtype,
    known_in_range,
    reduce_losses,
    require_shape,
)


def _nll_program(dtype: dtypes.DType) -> Program:
    return named_formula("np.float64(peak) - x + rest", dtype, x=dtype, peak=dtype, rest=float64)


def _negative_log_likelihood(kernels: Any, x: Array, chosen: Array, labels: Array) -> tuple[Array, ...]:
    parts = maximum_and_log_sum(kernels, x, (1,))
    return kernels.elementwise.evaluate(_nll_program(x.dtype), [chosen, *parts]), *parts


def _traced_nll(trace: Any, x: Tensor, chosen: Tensor, labels: Tensor) -> list[Tensor] | None:
    if trace.is_large(x):
        return None
    parts = logsumexp_terms.lower(trace, [x], (1,))
    return [trace.evaluate(_nll_program(x.dtype), [chosen, *parts]), *parts]


def _nll_rule(g: Tensor, x: Tensor, labels: Tensor, maxima: Tensor, logs: Tensor) -> Tensor:
    classes = wrap(targets.arange(x.shape[1], x.device).reshape((-1, *[1] * (x.ndim - 2))), x.device)
    if is_recording():
        return chain(g, softmax(x, 1) - (classes == labels))
    gradient = "chain(g, exp_nonpositive(x - peak - rest) - like(x, k == label))"
    program = named_formula(
        gradient, x.dtype, x=x.dtype, g=x.dtype, peak=x.dtype, rest=x.dtype, k=int64, label=int64
    )
    return evaluate_program(program, x, g, maxima, as_type(logs, x.dtype), classes, labels)


# The negative `log_softmax` at the labels. Its inputs are the logits, the logits at the labels, and the
# labels. The last two need no gradient, and have size 1 along the class axis.
_NEGATIVE_LOG_LIKELIHOOD = Primitive(
    "cross_entropy",
    _negative_log_likelihood,
    _nll_rule,
    results=("losses", "maxima", "logs"),
    auxiliary=True,
    shape=lambda x, chosen, labels: [(chosen.shape, dtype) for dtype in (x.dtype, x.dtype, float64)],
    lowering=_traced_nll,
)


def _summed_loss(kernels: Any, x: Array, labels: Array, *, divisor: int) -> tuple[Array, ...]:
    losses, *saved = kernels.cross_entropy.losses(x, labels)
    return quiet().run(lambda: np.array(np.add.reduce(losses) / divisor, x.dtype)), *saved


def _summed_loss_rule(g: Tensor, x: Tensor, parts: Tensor, kept: Tensor, divisor: int) -> Tensor:
    if is_recording() or tracing() is not None or not x._array.flags.c_contiguous:
        return chain(g / divisor, softmax(x, 1) - (arange(x.shape[1]) == kept[:, None]))
    return wrap(cpu.cross_entropy.gradient(x._array, parts._array, kept._array, g._array, divisor), CPU)


# The fast path on the CPU, as one op: the summed loss of a matrix of logits, with no weights or ignored
# labels. It saves the terms of each row's logsumexp as `parts`, and a copy of the labels as `kept`.
_SUMMED_LOSS = Primitive(
    "cross_entropy", _summed_loss, _summed_loss_rule, results=("total", "parts", "kept"), auxiliary=True
)


def _fits_fast_path(x: Any, labels: Any, ignore_index: int) -> bool:
    if common_float_dtype([x]) is None or not isinstance(labels, Tensor) or x._device is not CPU:
        return False
    scores, given = x._array, labels._array
    if (
        scores.ndim != 2
        or given.shape != scores.shape[:1]
        or not scores.size
        or 0 <= ignore_index < scores.shape[1]
    ):
        return False
    return known_in_range(labels, scores.shape[1]) and scores.flags.c_contiguous and given.flags.c_contiguous


def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: LossReduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross-entropy loss between logits and targets.

    Parameters
    ----------
    input
        Unnormalized logits, of shape (batch, classes, ...) or (classes,).
    target
        Class indices of shape (batch, ...), or class probabilities with the shape of `input`.
    weight
        A weight for each class. With class indices, the mean divides by the sum of their weights.
    ignore_index
        A target value that adds nothing to the loss. If all are ignored, the mean is NaN and the gradient
        zero.
    reduction
        "mean", "sum", or "none" for the loss of each sample.
    label_smoothing
        The fraction of each target that is spread uniformly over the classes.

    Examples
    --------
    >>> nbt.nn.functional.cross_entropy([[0.0, 0.0], [1000.0, 0.0]], [0, 1], reduction="none")
    Tensor([6.93147181e-01, 1.00000000e+03])
    """
    op = "cross_entropy"
    smoothing = as_fraction(label_smoothing, "label_smoothing", op)
    if (
        weight is None
        and not smoothing
        and reduction in ("mean", "sum")
        and _fits_fast_path(input, target, ignore_index)
    ):
        pair: Any = input, target
        divisor = len(pair[0]._array) if reduction == "mean" else 1
        return apply_several(_SUMMED_LOSS, *pair, divisor=divisor)[0]
    samples = _Samples(op, input, target, weight, reduction)
    x, weights = samples.x, samples.class_weights
    if dtypes.is_float(samples.target.dtype) and samples.target.shape == x.shape:
        probabilities = as_type(samples.target, x.dtype) * (1 - smoothing) + smoothing / x.shape[1]
        return samples.reduce(-chain(probabilities * weights, log_softmax(x, 1)).sum(1))
    labels, sample_weights = samples.labels_and_weights(ignore_index)
    if x.size:
        losses = apply_several(_NEGATIVE_LOG_LIKELIHOOD, x, gather_along(x.detach(), labels, 1), labels)[0]
        if sample_weights is None and not smoothing and reduction != "none":
            return samples.reduce(losses)  # which also removes the class axis of size 1
        losses = losses[:, 0]
    else:
        losses = x.sum(1)
    losses = _apply_weights(losses, sample_weights)
    if smoothing:
        uniform_loss = -chain(weights, log_softmax(x, 1)).mean(1) * smoothing
        losses = losses * (1 - smoothing) + where(samples.target == ignore_index, 0, uniform_loss)
    return samples.reduce(losses, sample_weights)


def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: LossReduction = "mean",
) -> Tensor:
    """Return the negative log-likelihood loss.

    `input` holds log-probabilities, such as the result of `log_softmax`, and `target` holds class indices.
    The other parameters are those of `cross_entropy`.

    Examples
    --------
    >>> nbt.nn.functional.nll_loss([[-1.0, -3.0], [-2.0, -5.0]], [0, 1])
    Tensor(3.)
    """
    samples = _Samples("nll_loss", input, target, weight, reduction)
    labels, sample_weights = samples.labels_and_weights(ignore_index)
    losses = -gather_along(samples.x, labels, 1)[:, 0]
    return samples.reduce(_apply_weights(losses, sample_weights), sample_weights)


def _apply_weights(losses: Tensor, sample_weights: Tensor | None) -> Tensor:
    return losses if sample_weights is None else where(sample_weights == 0, 0, losses) * sample_weights


class _Samples:
    """The validated arguments of a classification loss. An unbatched sample becomes a batch of one."""

    def __init__(self, op: str, input: Any, target: Any, weight: Any, reduction: str) -> None:
        (x,), self.dtype = as_floats(op, as_tensor(input, op, device_of((target, weight))))
        self.op, self.reduction, self.is_unbatched = op, reduction, x.ndim == 1
        target = as_tensor(target, op, x.device)
        self.x, self.target = (x[None], target[None]) if self.is_unbatched else (x, target)
        if not x.ndim or not self.x.shape[1]:
            raise ValueError(f"{op}: the input must have shape (batch, classes, ...), not {x.shape}")
        self.weight = None if weight is None else as_type(as_tensor(weight, op, x.device), x.dtype)
        require_shape(self.weight, self.x.shape[1:2], "the weight", op)
        common_device([x, target] if self.weight is None else [x, target, self.weight], op)
        self.class_weights = 1.0 if self.weight is None else self.weight.reshape(-1, *[1] * (x.ndim - 2))

    def labels_and_weights(self, ignore_index: int) -> tuple[Tensor, Tensor | None]:
        """Return the validated labels with a class axis, and each one's weight, or None if all are 1."""
        x, op = self.x, self.op
        if self.target.size and self.target.dtype.kind not in "iu":
            raise TypeError(
                f"{op}: the labels for an input of shape {x.shape} must be integers, not {self.target.dtype}"
            )
        if self.target.shape != (shape := x.shape[:1] + x.shape[2:]):
            raise ValueError(
                f"{op}: for an input of shape {x.shape}, the labels must have shape {shape}, "
                f"not {self.target.shape}"
            )
        given = as_type(self.target, int64)
        may_be_unweighted = self.weight is None and given.size and not 0 <= ignore_index < x.shape[1]
        # As unsigned integers, negative labels are the greatest.
        if (
            may_be_unweighted
            and tracing() is None
            and wrap(given._array.view(uint64), x.device).max().item() < x.shape[1]
        ):
            return given[:, None].copy(), None
        counted = given != ignore_index
        labels = given * counted
        classes = x.shape[1]

        def report(labels: Tensor) -> None:
            first = labels[(labels < 0) | (labels >= classes)][0].item()
            raise IndexError(f"{op}: label {first} is not among the {classes} classes")

        check((labels < 0) | (labels >= classes), report, labels)
        if self.weight is None:
            return labels[:, None], counted.astype(x.dtype)
        return labels[:, None], self.weight[labels] * counted

    def reduce(self, losses: Tensor, sample_weights: Tensor | None = None) -> Tensor:
        if self.reduction == "mean" and sample_weights is not None:
            return as_type(losses.sum() / sample_weights.sum(), self.dtype)
        return reduce_losses(losses[0] if self.is_unbatched else losses, self.reduction, self.dtype, self.op)
