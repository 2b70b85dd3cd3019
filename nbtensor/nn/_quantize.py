"""`quantize`: replacing the weights of a module's layers by quantized tensors."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from nbtensor._base.diagnostics import NbtensorWarning, warn
from nbtensor._base.shapes import Axes
from nbtensor._core.targets import empty_cache
from nbtensor._core.tracing import leave_trace
from nbtensor.nn._module import Module
from nbtensor.nn._recipes import Recipe, Settings, matching, overriding, recipes_for
from nbtensor.nn._ties import Entry, entries_of
from nbtensor.quant import QuantizedTensor

Model = TypeVar("Model", bound=Module)

NAMES_SHOWN = 4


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
) -> Model:
    """Quantize the weights of the `Linear` and `Embedding` layers in `module`, in place, and return it.

    Each layer stays the same object, and its `weight` becomes a `QuantizedTensor`. Tied weights stay tied.
    Gradients still flow to inputs and biases. If this raises, nothing has changed.

    A weight stays as floats, with a warning, if `scheme` cannot take its width, or if something other than
    such a layer holds it too. One that is quantized already keeps its codes.

    Parameters
    ----------
    scheme, axis, block_size, symmetric, clip
        As in `quant.quantize`. A scheme of None leaves floats as they are.
    activations
        As in `quant.linear`. By default each layer keeps its own, which is "float" at first.
    keep
        Patterns, such as "*.head", for the names of weights or modules that stay as they are.
    overrides
        For each such pattern, another scheme, or a dict of the arguments above. The first that matches holds.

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
    chosen = {entry: recipes[0] for entry, recipes in choices.items()}
    codes = {entry: _rounded(entry, recipe) for entry, recipe in chosen.items() if recipe.scheme is not None}
    _install(chosen, codes)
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
        reasons = "; ".join(f"{_listed(group)}, {reason}" for reason, group in left.items())
        if not any(recipe.scheme for recipes in choices.values() for recipe in recipes):
            raise ValueError(f"quantize: no layer can be quantized: {reasons}")
        warn(f"quantize: these stay as they are, which keep= says in silence: {reasons}", NbtensorWarning)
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
            raise ValueError(f"quantize: the override {pattern!r} matches no layer of {_listed(weights)}")
        asked = dict.fromkeys(found, recipes) | asked
    return asked


def _kept(entries: list[Entry], keep: Any) -> set[Entry]:
    kept: set[Entry] = set()
    for pattern in keep if isinstance(keep, Iterable) and not isinstance(keep, str | Module) else [keep]:
        if not (found := matching(pattern, entries, "keep")):
            raise ValueError(f"quantize: keep {pattern!r} matches none of {_listed(entries)}")
        kept.update(found)
    return kept


def _listed(entries: Sequence[Entry]) -> str:
    names = ", ".join(repr(entry.names[0]) for entry in entries[:NAMES_SHOWN])
    return names + f" and {len(entries) - NAMES_SHOWN} more" * (len(entries) > NAMES_SHOWN)


def _rounded(entry: Entry, recipe: Recipe) -> QuantizedTensor:
    try:
        return recipe.rounded(entry.value)
    except ValueError as error:
        reason = str(error).removeprefix("quantize: ")
        raise ValueError(
            f"quantize: in {entry.names[0]!r}, {reason}; keep= leaves a layer as it is"
        ) from None


def _install(chosen: Mapping[Entry, Recipe], codes: Mapping[Entry, QuantizedTensor]) -> None:
    floats = {entry: weakref.ref(entry.value) for entry in codes}
    for entry, recipe in chosen.items():
        if entry in codes:
            entry.set(codes[entry])
        if recipe.activations and isinstance(entry.value, QuantizedTensor):
            for layer in (layer for layer, _ in entry.places if hasattr(layer, "activations")):
                layer.activations = recipe.activations
    empty_cache()  # or it would hold on to the floats
    if alive := {id(x): entry for entry, reference in floats.items() if (x := reference()) is not None}:
        _warn_of_broken_ties(alive)


def _warn_of_broken_ties(alive: Mapping[int, Entry]) -> None:
    """A module does not know its owner, so a tie to a layer outside it shows only in a search of the heap."""
    modules = (x for x in gc.get_objects() if issubclass(type(x), Module))
    untied = {alive[id(x)]: None for module in modules for x in vars(module).values() if id(x) in alive}
    if untied:
        warn(
            f"quantize: a module outside this one shared {_listed([*untied])}, and still has the floats; "
            "quantize one that holds both, to keep them tied",
            NbtensorWarning,
        )
