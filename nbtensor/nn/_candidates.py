"""Quantizing each weight in each way that it may take, and estimating what that costs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor._base.diagnostics import NbtensorWarning, warn
from nbtensor._base.dtypes import float32
from nbtensor._ops.norm import vector_norm
from nbtensor._tensor import Tensor
from nbtensor.nn import _calibration
from nbtensor.nn._calibration import Sensitivity
from nbtensor.nn._module import Module
from nbtensor.nn._recipes import Recipe
from nbtensor.nn._ties import Entry, listed
from nbtensor.quant import QuantizedTensor
from nbtensor.quant._compensation import Gram, compensated

DECODED = 1 << 21  # weights at a time, while their errors are measured


class Candidate(NamedTuple):
    """One way to store a weight. With no `codes`, it stays as it is."""

    recipe: Recipe
    codes: QuantizedTensor | None = None
    error: float = 0.0  # relative, in the weights
    cost: float | None = None  # estimated, in the module's output


def candidates_for(
    module: Module, choices: Mapping[Entry, Sequence[Recipe]], batches: Sequence[Any], metric: str | None
) -> tuple[dict[Entry, list[Candidate]], str | None]:
    """For each recipe of each weight. Also the metric of their costs."""
    found, unseen = {}, []
    wanted = [entry for entry, recipes in choices.items() if any(recipe.scheme for recipe in recipes)]
    for group in _calibration.groups_of(wanted if batches else []):
        if group:
            measured, metric = _calibration.measured(module, group, batches, metric)
            unseen += [entry for entry in group if entry not in measured]
            for entry in list(measured):
                found[entry] = _candidates(entry, choices[entry], measured.pop(entry))
    if unseen:
        warn(
            f"quantize: calibration did not reach {listed(unseen)}, so those are rounded plainly",
            NbtensorWarning,
        )
    return {entry: found.get(entry) or _candidates(entry, choices[entry], None) for entry in choices}, metric


def costs_of(candidates: Sequence[Sequence[Candidate]]) -> list[list[float]]:
    """Where calibration gave none, a squared relative error is taken to cost what it typically does."""
    rates = [x.cost / x.error**2 for options in candidates for x in options if x.cost and x.error]
    rate = statistics.median(rates or [1.0])
    return [[rate * x.error**2 if x.cost is None else x.cost for x in options] for options in candidates]


def _candidates(entry: Entry, recipes: Sequence[Recipe], sensitivity: Sensitivity | None) -> list[Candidate]:
    found, gram = [], sensitivity and Gram(sensitivity.gram)
    for recipe in recipes:
        if recipe.scheme is None:
            found.append(Candidate(recipe))
            continue
        weight = entry.value.detach()
        try:
            if gram is None:
                codes = recipe.rounded(weight)
            else:
                codes = compensated(weight, gram, recipe.format_for(weight.shape), recipe.clip)
        except ValueError as error:
            reason = str(error).removeprefix("quantize: ")
            raise ValueError(
                f"quantize: in {entry.names[0]!r}, {reason}; keep= leaves a layer as it is"
            ) from None
        found.append(Candidate(recipe, codes, *_error_and_cost(weight, codes, sensitivity)))
    return found


def _error_and_cost(
    weight: Tensor, codes: QuantizedTensor, sensitivity: Sensitivity | None
) -> tuple[float, float | None]:
    gram, rows = sensitivity or (None, None)
    distance = size = cost = 0.0
    step = max(1, DECODED // max(1, weight.shape[1]))
    for part in (slice(start, start + step) for start in range(0, len(weight), step)):
        values = weight[part].astype(float32, copy=False)
        gaps = codes[part].dequantize() - values
        distance = math.hypot(distance, vector_norm(gaps).item())
        size = math.hypot(size, vector_norm(values).item())
        if gram is not None and rows is not None:
            cost += ((gaps @ gram * gaps).sum(1) * rows[part]).sum().item()
    return distance / (size or 1), None if rows is None else cost
