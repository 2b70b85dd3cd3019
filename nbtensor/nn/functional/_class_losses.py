"""Losses over classes. `reduction` is "mean", "sum", or "none" for the loss of each sample."""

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
from nbtensor._kernels.scalar.program import Program, named
from nbtensor._ops.chain import chain
from nbtensor._ops.creation import arange
from nbtensor._ops.elementwise import evaluated
from nbtensor._ops.index import gather_along
from nbtensor._ops.selection import where
from nbtensor._ops.softmax import log_softmax, softmax, traced_peak_and_sum
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import (
    Reduction,
    are_below,
    floats,
    fraction,
    narrowed,
    reduced,
    require_shape,
    shared_float,
)


def _surprise_of(dtype: dtypes.DType) -> Program:
    return named("np.float64(peak) - x + rest", dtype, x=dtype, peak=dtype, rest=float64)


def _surprise(kernels: Any, x: Array, chosen: Array, labels: Array) -> tuple[Array, ...]:
    parts = kernels.softmax.peak_and_log_sum(x, (1,))
    return kernels.elementwise.evaluate(_surprise_of(x.dtype), [chosen, *parts]), *parts


def _traced_surprise(trace: Any, x: Tensor, chosen: Tensor, labels: Tensor) -> list[Tensor] | None:
    if trace.is_large(x):
        return None
    parts = traced_peak_and_sum(trace, x, (1,), "log(x)", float64)[:2]
    return [trace.evaluate(_surprise_of(x.dtype), [chosen, *parts]), *parts]


def _surprise_rule(g: Tensor, x: Tensor, labels: Tensor, peaks: Tensor, logs: Tensor) -> Tensor:
    classes = wrap(targets.arange(x.shape[1], x.device).reshape((-1, *[1] * (x.ndim - 2))), x.device)
    if is_recording():
        return chain(g, softmax(x, 1) - (classes == labels))
    slope = "chain(g, exp_nonpositive(x - peak - rest) - like(x, k == label))"
    program = named(slope, x.dtype, x=x.dtype, g=x.dtype, peak=x.dtype, rest=x.dtype, k=int64, label=int64)
    return evaluated(program, x, g, peaks, narrowed(logs, x.dtype), classes, labels)


# Minus `log_softmax` at the labels. The last two inputs are untracked, and have size 1 along the classes.
_SURPRISE = Primitive(
    "cross_entropy",
    _surprise,
    _surprise_rule,
    results=("losses", "peaks", "logs"),
    auxiliary=True,
    shape=lambda x, chosen, labels: [(chosen.shape, dtype) for dtype in (x.dtype, x.dtype, float64)],
    lowering=_traced_surprise,
)


def _total(kernels: Any, x: Array, labels: Array, *, divisor: int) -> tuple[Array, ...]:
    losses, *saved = kernels.cross_entropy.losses(x, labels)
    return quiet().run(lambda: np.array(np.add.reduce(losses) / divisor, x.dtype)), *saved


def _total_rule(g: Tensor, x: Tensor, parts: Tensor, kept: Tensor, divisor: int) -> Tensor:
    if is_recording() or tracing() is not None or not x._array.flags.c_contiguous:
        return chain(g / divisor, softmax(x, 1) - (arange(x.shape[1]) == kept[:, None]))
    return wrap(cpu.cross_entropy.gradient(x._array, parts._array, kept._array, g._array, divisor), CPU)


# The usual case on the host as one op: the sum over a matrix of scores, with labels that all count 1.
_TOTAL = Primitive("cross_entropy", _total, _total_rule, results=("total", "parts", "kept"), auxiliary=True)


def _is_usual(x: Any, labels: Any, ignore_index: int) -> bool:
    if shared_float([x]) is None or not isinstance(labels, Tensor) or x._device is not CPU:
        return False
    scores, given = x._array, labels._array
    if (
        scores.ndim != 2
        or given.shape != scores.shape[:1]
        or not scores.size
        or 0 <= ignore_index < scores.shape[1]
    ):
        return False
    return are_below(labels, scores.shape[1]) and scores.flags.c_contiguous and given.flags.c_contiguous


def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return minus `log_softmax` of the scores (batch, classes, ...) at the right classes.

    Parameters
    ----------
    target
        Integer labels in the shape (batch, ...), or probabilities in that of `input`.
    weight
        Of each class. The mean over labels divides by the sum of their weights.
    ignore_index
        A label that counts for nothing. If all are ignored, the mean is NaN and the gradient zero.
    label_smoothing
        This share of each target is spread evenly over the classes.

    Examples
    --------
    >>> nbt.nn.functional.cross_entropy([[0.0, 0.0], [1000.0, 0.0]], [0, 1], reduction="none")
    Tensor([6.93147181e-01, 1.00000000e+03])
    """
    op, smoothing = "cross_entropy", fraction(label_smoothing, "label_smoothing", "cross_entropy")
    if (
        weight is None
        and not smoothing
        and reduction in ("mean", "sum")
        and _is_usual(input, target, ignore_index)
    ):
        pair: Any = input, target
        return apply_several(_TOTAL, *pair, divisor=len(pair[0]._array) if reduction == "mean" else 1)[0]
    samples = _Samples(op, input, target, weight, reduction)
    x, weights = samples.x, samples.class_weights
    if dtypes.is_float(samples.target.dtype) and samples.target.shape == x.shape:
        shares = narrowed(samples.target, x.dtype) * (1 - smoothing) + smoothing / x.shape[1]
        return samples.reduced(-chain(shares * weights, log_softmax(x, 1)).sum(1))
    labels, counts = samples.labelled(ignore_index)
    if x.size:
        losses = apply_several(_SURPRISE, x, gather_along(x.detach(), labels, 1), labels)[0]
        if counts is None and not smoothing and reduction != "none":  # so the spare axis does no harm
            return samples.reduced(losses)
        losses = losses[:, 0]
    else:
        losses = x.sum(1)
    losses = _counted(losses, counts)
    if smoothing:
        spread = -chain(weights, log_softmax(x, 1)).mean(1) * smoothing
        losses = losses * (1 - smoothing) + where(samples.target == ignore_index, 0, spread)
    return samples.reduced(losses, counts)


def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """Return `cross_entropy` with integer labels, for an `input` that is already a `log_softmax`.

    Examples
    --------
    >>> nbt.nn.functional.nll_loss([[-1.0, -3.0], [-2.0, -5.0]], [0, 1])
    Tensor(3.)
    """
    samples = _Samples("nll_loss", input, target, weight, reduction)
    labels, counts = samples.labelled(ignore_index)
    losses = -gather_along(samples.x, labels, 1)[:, 0]
    return samples.reduced(_counted(losses, counts), counts)


def _counted(losses: Tensor, counts: Tensor | None) -> Tensor:
    return losses if counts is None else where(counts == 0, 0, losses) * counts


class _Samples:
    """The checked arguments of a loss over classes. A lone sample becomes a batch."""

    def __init__(self, op: str, input: Any, target: Any, weight: Any, reduction: str) -> None:
        (x,), self.dtype = floats(op, as_tensor(input, op, device_of((target, weight))))
        self.op, self.reduction, self.lone = op, reduction, x.ndim == 1
        target = as_tensor(target, op, x.device)
        self.x, self.target = (x[None], target[None]) if self.lone else (x, target)
        if not x.ndim or not self.x.shape[1]:
            raise ValueError(f"{op}: the input must be (batch, classes, ...), not of shape {x.shape}")
        self.weight = None if weight is None else narrowed(as_tensor(weight, op, x.device), x.dtype)
        require_shape(self.weight, self.x.shape[1:2], "the weight", op)
        common_device([x, target, *[self.weight] * (self.weight is not None)], op)  # type: ignore[list-item]
        self.class_weights = 1.0 if self.weight is None else self.weight.reshape(-1, *[1] * (x.ndim - 2))

    def labelled(self, ignore_index: int) -> tuple[Tensor, Tensor | None]:
        """Labels in range, with an axis for the classes, and what each counts for, unless all count 1."""
        x, op = self.x, self.op
        if self.target.size and self.target.dtype.kind not in "iu":
            raise TypeError(f"{op}: labels for shape {x.shape} must be integers, not {self.target.dtype}")
        require_shape(
            self.target, x.shape[:1] + x.shape[2:], f"for scores of shape {x.shape}, the labels", op
        )
        given = narrowed(self.target, int64)
        plain = self.weight is None and given.size and not 0 <= ignore_index < x.shape[1]
        # As unsigned integers, negative labels are the greatest.
        if (
            plain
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
        return labels[:, None], counted.astype(x.dtype) if self.weight is None else self.weight[
            labels
        ] * counted

    def reduced(self, losses: Tensor, counts: Tensor | None = None) -> Tensor:
        if self.reduction == "mean" and counts is not None:
            return narrowed(losses.sum() / counts.sum(), self.dtype)
        return reduced(losses[0] if self.lone else losses, self.reduction, self.dtype, self.op)
