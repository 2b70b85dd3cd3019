"""Quantizing each weight with each candidate configuration, and estimating the resulting error."""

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
from nbtensor.nn._layer_configs import LayerConfig
from nbtensor.nn._module import Module
from nbtensor.nn._ties import StateEntry, format_names
from nbtensor.quant import QuantizedTensor
from nbtensor.quant._compensation import Gram, quantize_gptq

# How many weights to dequantize at a time while measuring errors. It trades memory for per-call overhead.
DEQUANTIZE_CHUNK = 1 << 21


class Candidate(NamedTuple):
    """One way to store a weight. If `codes` is None, the weight is left unchanged."""

    config: LayerConfig
    codes: QuantizedTensor | None = None
    error: float = 0.0  # the relative error of the weights
    cost: float | None = None  # the estimated increase in the output metric


def candidates_for(
    module: Module,
    choices: Mapping[StateEntry, Sequence[LayerConfig]],
    batches: Sequence[Any],
    metric: str | None,
) -> tuple[dict[StateEntry, list[Candidate]], str | None]:
    """Return a candidate for each configuration of each weight, and the metric that their costs are in."""
    calibrated, unseen = {}, []
    wanted = [entry for entry, configs in choices.items() if any(config.scheme for config in configs)]
    for group in _calibration.groups_of(wanted if batches else []):
        if group:
            measured, metric = _calibration.measure_sensitivities(module, group, batches, metric)
            unseen += [entry for entry in group if entry not in measured]
            for entry in list(measured):
                calibrated[entry] = _candidates(entry, choices[entry], measured.pop(entry))
    if unseen:
        warn(
            f"quantize: calibration did not reach {format_names(unseen)}, so those use round-to-nearest",
            NbtensorWarning,
        )
    return {
        entry: calibrated.get(entry) or _candidates(entry, choices[entry], None) for entry in choices
    }, metric


def costs_of(candidates: Sequence[Sequence[Candidate]]) -> list[list[float]]:
    """Return each candidate's cost. One that was not calibrated gets the median cost per squared error."""
    rates = [x.cost / x.error**2 for options in candidates for x in options if x.cost and x.error]
    rate = statistics.median(rates or [1.0])
    return [[rate * x.error**2 if x.cost is None else x.cost for x in options] for options in candidates]


def _candidates(
    entry: StateEntry, configs: Sequence[LayerConfig], sensitivity: Sensitivity | None
) -> list[Candidate]:
    candidates, gram = [], sensitivity and Gram(sensitivity.gram)
    for config in configs:
        if config.scheme is None:
            candidates.append(Candidate(config))
            continue
        weight = entry.value.detach()
        try:
            if gram is None:
                codes = config.quantize(weight)
            else:
                codes = quantize_gptq(weight, gram, config.format_for(weight.shape), config.clip)
        except ValueError as error:
            reason = str(error).removeprefix("quantize: ")
            raise ValueError(
                f"quantize: in {entry.names[0]!r}, {reason}; use keep= to leave this layer unquantized"
            ) from None
        candidates.append(Candidate(config, codes, *_error_and_cost(weight, codes, sensitivity)))
    return candidates


def _error_and_cost(
    weight: Tensor, codes: QuantizedTensor, sensitivity: Sensitivity | None
) -> tuple[float, float | None]:
    gram, rows = sensitivity or (None, None)
    distance = size = cost = 0.0
    step = max(1, DEQUANTIZE_CHUNK // max(1, weight.shape[1]))
    for part in (slice(start, start + step) for start in range(0, len(weight), step)):
        values = weight[part].astype(float32, copy=False)
        errors = codes[part].dequantize() - values
        distance = math.hypot(distance, vector_norm(errors).item())
        size = math.hypot(size, vector_norm(values).item())
        if gram is not None and rows is not None:
            cost += ((errors @ gram * errors).sum(1) * rows[part]).sum().item()
    return distance / (size or 1), None if rows is None else cost
