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
from nbtensor.nn._module import Module
from nbtensor.nn._recipes import Recipe, Settings, matching, overriding, recipes_for
from nbtensor.nn._ties import Entry, entries_of, error_attribute, listed, warn_of_broken_ties
from nbtensor.quant import QuantizedTensor
from nbtensor.quant._compensation import require_rows

Model = TypeVar("Model", bound=Module)


def quantize(
    module: Model,
    scheme: Settings,
    axis: Axes = -1,
    block_size: int | None = None,
    symmetric: bool = True,
    *,
    clip: float | Literal["mse"] = 1.0,
    activations: Literal["float", "int8"] | None = None,
    keep: str | Iterable[str] = (),
    overrides: Mapping[str, Settings] | None = None,
    calibration: Iterable[Any] | None = None,
    budget: float | None = None,
    metric: Literal["kl", "mse"] | None = None,
) -> Model:
    """Quantize the weights of the `Linear`, `Embedding` and attention layers in `module`, and return it.

    Each layer stays the same object, and its `weight` becomes a `QuantizedTensor`. Tied weights stay tied.
    Gradients still flow to inputs and biases. If this raises, nothing has changed.

    A weight stays as floats, with a warning, if `scheme` cannot take its width, or if something other than
    such a layer holds it too. One that is quantized already keeps its codes.

    Parameters
    ----------
    scheme, axis, block_size, symmetric, clip
        As in `quant.quantize`. A scheme may also be None, for floats, or a dict of these arguments and
        `activations`, or a list of such candidates. With no `budget`, a layer takes the first that fits it.
    activations
        As in `quant.linear`. By default each layer keeps its own, which is "float" at first.
    keep
        Patterns, such as "*.head", for the names of weights or modules that stay as they are.
    overrides
        For each such pattern, what takes the place of `scheme`. The first that matches holds.
    calibration
        Batches of sample inputs, which the module runs on in eval mode. A tuple or dict is several arguments.
        Weights are then rounded so that their errors offset each other on such inputs.
    budget
        The most bytes that the module's state may take. Each layer gets the candidate that leaves the least
        estimated error in the output. `quantization_report` shows them.
    metric
        That error: "kl" for the KL divergence of logits, or "mse" for the mean squared error. The default
        is "kl" if the output has a value for each row of an `Embedding`, as a language model's does.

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
    main = recipes_for(scheme, [Recipe(None, axis, block_size, symmetric, clip, activations)])
    choices = _choices(entries, main, activations, keep, {} if overrides is None else overrides)
    batches = _batches(calibration, metric, choices)
    if budget is None:
        choices = {entry: recipes[:1] for entry, recipes in choices.items()}
    else:
        sizes, room = _sizes(entries, choices, budget)
    candidates, measured_by = candidates_for(module, choices, batches, metric)
    options = list(candidates.values())
    picks = [0] * len(options) if budget is None else cheapest(sizes, costs_of(options), room)
    _install({entry: candidates[entry][k] for entry, k in zip(candidates, picks, strict=True)}, measured_by)
    return module


def _choices(
    entries: list[Entry], main: list[Recipe], activations: str | None, keep: Any, overrides: Any
) -> dict[Entry, list[Recipe]]:
    """The recipes that each layer's weight can take, unless it is to be kept."""
    weights = [entry for entry in entries if entry.is_layer_weight]
    if not weights:
        raise ValueError("quantize: the module has no Linear or Embedding layer")
    asked = _overridden(weights, main, activations, overrides)
    kept = _kept(entries, keep)
    choices, left = {}, dict[str, list[Entry]]()
    for entry in (entry for entry in weights if entry not in kept):
        recipes, shape = asked.get(entry, main), entry.value.shape
        schemes = " or ".join(dict.fromkeys(recipe.scheme for recipe in recipes if recipe.scheme))
        fitting = [recipe for recipe in recipes if recipe.fits(shape)]
        if not schemes or isinstance(entry.value, QuantizedTensor):
            choices[entry] = [recipes[0]._replace(scheme=None)]
            if schemes:
                left.setdefault("quantized already", []).append(entry)
        elif not entry.takes_codes:
            left.setdefault(f"also held by {entry.float_holder!r}, which needs floats", []).append(entry)
        elif not fitting:
            left.setdefault(f"of a width that is not whole blocks of {schemes}", []).append(entry)
        else:
            choices[entry] = fitting
    if left:
        reasons = "; ".join(f"{listed(group)}, {reason}" for reason, group in left.items())
        if not any(recipe.scheme for recipes in choices.values() for recipe in recipes):
            raise ValueError(f"quantize: no layer can be quantized: {reasons}")
        warn(
            f"quantize: these stay as they are: {reasons}; keep= leaves them with no warning", NbtensorWarning
        )
    return choices


def _overridden(
    weights: list[Entry], main: list[Recipe], activations: str | None, overrides: Any
) -> dict[Entry, list[Recipe]]:
    if not isinstance(overrides, Mapping):
        raise TypeError(f"quantize: overrides must be a dict from patterns to schemes, not {overrides!r:.60}")
    asked: dict[Entry, list[Recipe]] = {}
    for pattern, settings in overrides.items():
        recipes, found = overriding(settings, main, activations), matching(pattern, weights, "overrides")
        if not found:
            raise ValueError(f"quantize: the override {pattern!r} matches no layer of {listed(weights)}")
        asked = dict.fromkeys(found, recipes) | asked
    return asked


def _kept(entries: list[Entry], keep: Any) -> set[Entry]:
    kept: set[Entry] = set()
    for pattern in keep if isinstance(keep, Iterable) and not isinstance(keep, str | Module) else [keep]:
        if not (found := matching(pattern, entries, "keep")):
            raise ValueError(f"quantize: keep {pattern!r} matches none of {listed(entries)}")
        kept.update(found)
    return kept


def _batches(calibration: Any, metric: str | None, choices: Mapping[Entry, list[Recipe]]) -> list[Any]:
    if metric not in (None, "kl", "mse") or (metric and calibration is None):
        raise ValueError(f"quantize: a metric needs calibration, and is 'kl' or 'mse'; got {metric!r}")
    if calibration is None:
        return []
    for entry, recipes in choices.items():
        for recipe in (recipe for recipe in recipes if recipe.scheme):
            require_rows(recipe.format_for(entry.value.shape))
    return batches_of(calibration)


def _sizes(entries: list[Entry], choices: Mapping[Entry, list[Recipe]], budget: Any) -> tuple[list[Any], int]:
    """The bytes that each choice takes, and how many the rest of the state leaves for them."""
    if isinstance(budget, bool) or not (isinstance(budget, numbers.Real) and math.isfinite(budget)):
        raise TypeError(f"quantize: budget must be a number of bytes, not {budget!r:.60}")
    sizes = [[recipe.nbytes_for(entry.value) for recipe in recipes] for entry, recipes in choices.items()]
    rest = sum(entry.value.nbytes for entry in entries if entry not in choices)
    if (least := rest + sum(map(min, sizes))) > (most := math.floor(float(budget))):
        raise ValueError(
            f"quantize: the budget is {most:,} bytes, but the smallest of these schemes need {least:,}, "
            f"of which {rest:,} are not quantized"
        )
    return sizes, most - rest


def _install(chosen: Mapping[Entry, Candidate], metric: str | None) -> None:
    floats = {entry: weakref.ref(entry.value) for entry, x in chosen.items() if x.codes is not None}
    for entry, (recipe, codes, error, cost) in chosen.items():
        if codes is not None:
            entry.set(codes)
            for layer, attribute in entry.places:
                setattr(layer, error_attribute(attribute), (error, cost, None if cost is None else metric))
        if recipe.activations and isinstance(entry.value, QuantizedTensor):
            for layer in (layer for layer, _ in entry.places if hasattr(layer, "activations")):
                layer.activations = recipe.activations
    empty_cache()  # or it would hold on to the floats
    warn_of_broken_ties(floats, "quantize", "the floats")
