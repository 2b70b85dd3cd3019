"""From the arguments of `quantize` to the ways in which each weight may be stored."""

from __future__ import annotations

import fnmatch
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor import quant
from nbtensor._base.shapes import Axes, Shape
from nbtensor._tensor import Tensor
from nbtensor.nn._ties import Entry
from nbtensor.quant._format import Format

Setting: TypeAlias = str | Mapping[str, Any] | None
Settings: TypeAlias = Setting | Sequence[Setting]


class Recipe(NamedTuple):
    """The arguments of `quant.quantize`, and those of the product. With no scheme, floats stay floats."""

    scheme: str | None
    axis: Axes = -1
    block_size: int | None = None
    symmetric: bool = True
    clip: Any = 1.0
    activations: str | None = None

    def format_for(self, shape: Shape) -> Format:
        assert self.scheme is not None
        return Format.of(self.scheme, shape, self.axis, self.block_size, not self.symmetric, "quantize")

    def fits(self, shape: Shape) -> bool:
        try:
            return self.scheme is None or bool(self.format_for(shape))
        except ValueError:
            return False

    def nbytes_for(self, weight: Tensor) -> int:
        if self.scheme is None:
            return weight.nbytes
        parts = self.format_for(weight.shape).parts().values()
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)

    def rounded(self, x: Any) -> quant.QuantizedTensor:
        assert self.scheme is not None
        return quant.quantize(x, self.scheme, self.axis, self.block_size, self.symmetric, clip=self.clip)


def recipes_for(settings: Settings, defaults: Sequence[Recipe]) -> list[Recipe]:
    """Checked. What a setting does not say is as in `defaults`."""
    recipes = []
    for setting in _as_list(settings):
        fields = {"scheme": setting} if setting is None or isinstance(setting, str) else setting
        if not isinstance(fields, Mapping):
            raise TypeError(
                f"quantize: a scheme is a name, a dict of options, None or a list, not {fields!r:.60}"
            )
        for key in (key for key in fields if key not in Recipe._fields):
            raise TypeError(f"quantize: unknown option {key!r}; use {', '.join(Recipe._fields)}")
        recipes += [default._replace(**fields) for default in defaults]
    for recipe in recipes:
        if recipe.activations not in (None, "float", "int8"):
            raise ValueError(f"quantize: activations must be 'float' or 'int8', not {recipe.activations!r}")
        if recipe.scheme is not None:
            recipe.rounded(np.zeros((0, 0), np.float32))  # which checks its options
    return recipes


def overriding(settings: Settings, main: Sequence[Recipe], activations: str | None) -> list[Recipe]:
    """A setting that names no scheme amends the `main` ones. One that does starts afresh."""
    fresh = [Recipe(None, activations=activations)]
    return [
        recipe
        for x in _as_list(settings)
        for recipe in recipes_for([x], main if isinstance(x, Mapping) and "scheme" not in x else fresh)
    ]


def _as_list(settings: Settings) -> list[Any]:
    if not isinstance(settings, list | tuple):
        return [settings]
    if not settings:
        raise ValueError("quantize: the list of schemes is empty")
    return list(settings)


def matching(pattern: Any, entries: Iterable[Entry], argument: str) -> list[Entry]:
    """Those with a name that matches, or within a module whose name does."""
    if not isinstance(pattern, str):
        raise TypeError(
            f"quantize: {argument} takes patterns of names, such as '*.head', not {pattern!r:.60}"
        )
    return [
        entry
        for entry in entries
        if any(
            fnmatch.fnmatchcase(path, pattern)
            for name in entry.names
            for path in itertools.accumulate(name.split("."), "{}.{}".format)
        )
    ]
