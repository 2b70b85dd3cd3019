"""Parsing the arguments of `nn.quantize` into candidate configurations for each weight."""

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
from nbtensor.nn._ties import StateEntry
from nbtensor.quant._format import Format

SchemeSpec: TypeAlias = str | Mapping[str, Any] | None
SchemeSpecs: TypeAlias = SchemeSpec | Sequence[SchemeSpec]


class LayerConfig(NamedTuple):
    """The arguments of `quant.quantize` and `quant.linear` for a layer. A scheme of None keeps floats."""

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

    def quantize(self, x: Any) -> quant.QuantizedTensor:
        assert self.scheme is not None
        return quant.quantize(x, self.scheme, self.axis, self.block_size, self.symmetric, clip=self.clip)


def configs_for(settings: SchemeSpecs, defaults: Sequence[LayerConfig]) -> list[LayerConfig]:
    """Parse and validate `settings`. Options that a setting omits are taken from `defaults`."""
    configs = []
    for setting in _as_list(settings):
        fields = {"scheme": setting} if setting is None or isinstance(setting, str) else setting
        if not isinstance(fields, Mapping):
            raise TypeError(
                "quantize: a scheme must be a name such as 'int8', a dict of options, None, or a list of "
                f"these, not {fields!r:.60}"
            )
        for key in fields:
            if key not in LayerConfig._fields:
                raise TypeError(f"quantize: unknown option {key!r}; use {', '.join(LayerConfig._fields)}")
        configs += [default._replace(**fields) for default in defaults]
    for config in configs:
        if config.activations not in (None, "float", "int8"):
            raise ValueError(f"quantize: activations must be 'float' or 'int8', not {config.activations!r}")
        if config.scheme is not None:
            config.quantize(np.zeros((0, 0), np.float32))  # validates the options
    return configs


def override_configs(
    settings: SchemeSpecs, main: Sequence[LayerConfig], activations: str | None
) -> list[LayerConfig]:
    """Parse an override. It starts from the defaults if it names a scheme, and otherwise amends `main`."""
    fresh = [LayerConfig(None, activations=activations)]
    return [
        config
        for x in _as_list(settings)
        for config in configs_for([x], main if isinstance(x, Mapping) and "scheme" not in x else fresh)
    ]


def _as_list(settings: SchemeSpecs) -> list[Any]:
    if not isinstance(settings, list | tuple):
        return [settings]
    if not settings:
        raise ValueError("quantize: the list of schemes is empty")
    return list(settings)


def matching_entries(pattern: Any, entries: Iterable[StateEntry], argument: str) -> list[StateEntry]:
    """Return the entries whose name matches `pattern`, or that are inside a module whose name does."""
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
