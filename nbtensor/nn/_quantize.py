"""`quantize`: replacing the weights of a module's layers by quantized tensors."""

from __future__ import annotations

import math
import numbers
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from nbtensor._base.diagnostics import NbtensorWarning, warn
from nbtensor._base.shapes import Axes
from nbtensor._core.targets import empty_cache
from nbtensor._core.tracing import leave_trace
from nbtensor.nn._budget import cheapest
from nbtensor.nn._calibration import batches_of
from nbtensor.nn._candidates import Candidate, candidates_for, costs_of
from nbtensor.nn._layer_configs import (
    LayerConfig,
    SchemeSpecs,
    configs_for,
    matching_entries,
    override_configs,
)
from nbtensor.nn._module import Module
from nbtensor.nn._ties import StateEntry, entries_of, error_attribute, format_names, warn_of_broken_ties
from nbtensor.quant import QuantizedTensor
from nbtensor.quant._compensation import require_rows

ModuleT = TypeVar("ModuleT", bound=Module)


def quantize(
    module: ModuleT,
    scheme: SchemeSpecs,
    axis: Axes = -1,
    block_size: int | None = None,
    symmetric: bool = True,
    *,
    clip: float | Literal["mse"] = 1.0,
    activations: Literal["float", "int8"] | None = None,
    keep: str | Iterable[str] = (),
    overrides: Mapping[str, SchemeSpecs] | None = None,
    calibration: Iterable[Any] | None = None,
    budget: float | None = None,
    metric: Literal["kl", "mse"] | None = None,
) -> ModuleT:
    """Quantize the `Linear`, `Embedding` and attention weights of `module` in place, and return the module.

    Each layer stays the same object, and its `weight` becomes a `QuantizedTensor`. Tied weights stay tied.
    Gradients still flow to inputs and biases. If this raises, nothing has changed.

    A weight is left unquantized, with a warning, if its width is not a multiple of the scheme's block size,
    or if something other than such a layer also holds it. A weight that is already quantized is left
    unchanged.

    Parameters
    ----------
    module
        A model, or a single layer.
    scheme, axis, block_size, symmetric, clip
        See `quant.quantize`. `scheme` may also be None for no quantization, a dict of these arguments and
        `activations`, or a list of such candidates. Without a `budget`, each layer takes the first candidate
        that fits its shape.
    activations
        See `quant.linear`. By default each layer keeps its current setting, which is initially "float".
    keep
        Glob patterns, such as "*.head", for the names of weights or modules to leave unchanged.
    overrides
        A dict from such patterns to settings that replace `scheme`. The first matching pattern wins.
    calibration
        Batches of sample inputs, on which the module is run in eval mode. A tuple or dict is unpacked into
        arguments. Weights are then rounded so that their errors cancel on such inputs, as in GPTQ.
    budget
        The maximum size of the module's state, in bytes. Candidates are chosen per layer to minimize the
        estimated error in the output. `quantization_report` shows the choices.
    metric
        How that error is measured: "kl" for the KL divergence of logits, or "mse" for the mean squared error.
        The default is "kl" if the output has one value per row of an `Embedding`, as a language model's does.

    Examples
    --------
    >>> model = nbt.nn.Sequential(nbt.nn.Embedding(100, 64), nbt.nn.Linear(64, 64), nbt.nn.Linear(64, 2))
    >>> nbt.nn.quantize(model, "q4_0", keep="2", overrides={"0": "int8"})
    Sequential(
      (0): Embedding(num_embeddings=100, embedding_dim=64, padding_idx=None, scheme='int8')
      (1): Linear(in_features=64, out_features=64, bias=True, scheme='q4_0', block_size=32)
      (2): Linear(in_features=64, out_features=2, bias=True)
    )
    """
    if not isinstance(module, Module):
        raise TypeError(
            f"quantize: needs a Module, not {type(module).__name__}; quant.quantize takes tensors"
        )
    leave_trace("it quantizes a module; do that outside")
    entries = entries_of(module)
    main = configs_for(scheme, [LayerConfig(None, axis, block_size, symmetric, clip, activations)])
    choices = _choices(entries, main, activations, keep, {} if overrides is None else overrides)
    batches = _batches(calibration, metric, choices)
    if budget is None:
        choices = {entry: configs[:1] for entry, configs in choices.items()}
    else:
        sizes, available = _sizes(entries, choices, budget)
    candidates, measured_by = candidates_for(module, choices, batches, metric)
    options = list(candidates.values())
    chosen_indices = [0] * len(options) if budget is None else cheapest(sizes, costs_of(options), available)
    _install(
        {entry: candidates[entry][k] for entry, k in zip(candidates, chosen_indices, strict=True)},
        measured_by,
    )
    return module


def _choices(
    entries: list[StateEntry], main: list[LayerConfig], activations: str | None, keep: Any, overrides: Any
) -> dict[StateEntry, list[LayerConfig]]:
    """Return the configurations that fit each layer weight, leaving out the weights that `keep` matches."""
    weights = [entry for entry in entries if entry.is_layer_weight]
    if not weights:
        raise ValueError("quantize: the module has no Linear or Embedding layer")
    asked = _apply_overrides(weights, main, activations, overrides)
    kept = _entries_to_keep(entries, keep)
    choices, skipped = {}, dict[str, list[StateEntry]]()
    for entry in (entry for entry in weights if entry not in kept):
        configs, shape = asked.get(entry, main), entry.value.shape
        schemes = " or ".join(dict.fromkeys(config.scheme for config in configs if config.scheme))
        fitting = [config for config in configs if config.fits(shape)]
        if not schemes or isinstance(entry.value, QuantizedTensor):
            choices[entry] = [configs[0]._replace(scheme=None)]
            if schemes:
                skipped.setdefault("quantized already", []).append(entry)
        elif not entry.can_be_quantized:
            skipped.setdefault(f"also held by {entry.float_holder!r}, which needs floats", []).append(entry)
        elif not fitting:
            skipped.setdefault(f"whose rows are not whole blocks of {schemes}", []).append(entry)
        else:
            choices[entry] = fitting
    if skipped:
        reasons = "; ".join(f"{format_names(group)}, {reason}" for reason, group in skipped.items())
        if not any(config.scheme for configs in choices.values() for config in configs):
            raise ValueError(f"quantize: no layer can be quantized: {reasons}")
        warn(
            f"quantize: these weights are left unchanged: {reasons}; list them in keep= to silence this",
            NbtensorWarning,
        )
    return choices


def _apply_overrides(
    weights: list[StateEntry], main: list[LayerConfig], activations: str | None, overrides: Any
) -> dict[StateEntry, list[LayerConfig]]:
    if not isinstance(overrides, Mapping):
        raise TypeError(f"quantize: overrides must be a dict from patterns to schemes, not {overrides!r:.60}")
    asked: dict[StateEntry, list[LayerConfig]] = {}
    for pattern, settings in overrides.items():
        configs, matches = (
            override_configs(settings, main, activations),
            matching_entries(pattern, weights, "overrides"),
        )
        if not matches:
            raise ValueError(
                f"quantize: the override {pattern!r} matches no layer of {format_names(weights)}"
            )
        asked = dict.fromkeys(matches, configs) | asked
    return asked


def _entries_to_keep(entries: list[StateEntry], keep: Any) -> set[StateEntry]:
    kept: set[StateEntry] = set()
    for pattern in keep if isinstance(keep, Iterable) and not isinstance(keep, str | Module) else [keep]:
        if not (matches := matching_entries(pattern, entries, "keep")):
            raise ValueError(f"quantize: keep {pattern!r} matches none of {format_names(entries)}")
        kept.update(matches)
    return kept


def _batches(
    calibration: Any, metric: str | None, choices: Mapping[StateEntry, list[LayerConfig]]
) -> list[Any]:
    if metric not in (None, "kl", "mse"):
        raise ValueError(f"quantize: metric must be 'kl' or 'mse', not {metric!r}")
    if metric and calibration is None:
        raise ValueError(f"quantize: metric={metric!r} needs calibration; pass some sample inputs")
    if calibration is None:
        return []
    for entry, configs in choices.items():
        for config in (config for config in configs if config.scheme):
            require_rows(config.format_for(entry.value.shape))
    return batches_of(calibration)


def _sizes(
    entries: list[StateEntry], choices: Mapping[StateEntry, list[LayerConfig]], budget: Any
) -> tuple[list[Any], int]:
    """Return the size in bytes of each choice, and how much of the budget the rest of the state leaves."""
    if isinstance(budget, bool) or not (isinstance(budget, numbers.Real) and math.isfinite(budget)):
        raise TypeError(f"quantize: budget must be a number of bytes, not {budget!r:.60}")
    sizes = [[config.nbytes_for(entry.value) for config in configs] for entry, configs in choices.items()]
    rest = sum(entry.value.nbytes for entry in entries if entry not in choices)
    if (least := rest + sum(map(min, sizes))) > (most := math.floor(float(budget))):
        raise ValueError(
            f"quantize: the budget is {most:,} bytes, but the smallest of these schemes need {least:,}, "
            f"of which {rest:,} are not quantized"
        )
    return sizes, most - rest


def _install(chosen: Mapping[StateEntry, Candidate], metric: str | None) -> None:
    floats = {entry: weakref.ref(entry.value) for entry, x in chosen.items() if x.codes is not None}
    for entry, (config, codes, error, cost) in chosen.items():
        if codes is not None:
            entry.set(codes)
            for layer, attribute in entry.places:
                setattr(layer, error_attribute(attribute), (error, cost, None if cost is None else metric))
        if config.activations and isinstance(entry.value, QuantizedTensor):
            for layer in (layer for layer, _ in entry.places if hasattr(layer, "activations")):
                layer.activations = config.activations
    empty_cache()  # releases the memory of the float weights
    warn_of_broken_ties(floats, "quantize", "the floats")
