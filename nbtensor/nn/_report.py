"""A report of each quantized layer's size and error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from nbtensor._exchange import display
from nbtensor.nn._module import Module
from nbtensor.nn._ties import StateEntry, entries_of, error_attribute


class LayerReport(NamedTuple):
    """One weight's row of the report. `error` and `cost` are None unless `quantize` measured them."""

    name: str  # a tied weight's first name
    shape: tuple[int, ...]
    scheme: str  # the dtype's name, if the weight is not quantized
    nbytes: int
    error: float | None  # the norm of the quantization error, relative to the weight's norm
    cost: float | None  # the estimated increase in the metric


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """The result of `quantization_report`. It prints as a table."""

    layers: list[LayerReport]
    nbytes: int  # the size of the whole state dict, counting tied weights once
    metric: str | None  # the unit of the costs: "kl" or "mse"

    @property
    def cost(self) -> float | None:
        """The sum of the layers' costs."""
        return sum(layer.cost or 0.0 for layer in self.layers) if self.metric else None

    def __repr__(self) -> str:
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (zip(row, "<<<>>>", widths, strict=False) for row in rows)
        return "\n".join(
            "  ".join(f"{x:{side}{width}}" for x, side, width in line).rstrip() for line in lines
        )

    def _repr_html_(self) -> str:
        head, *rows = self._cells()
        return display.table(f"{self.nbytes:,} bytes", head, rows)

    def _cells(self) -> list[list[str]]:
        def text(value: float | None, spec: str) -> str:
            return "" if value is None else format(value, spec)

        rows = [
            [x.name, str(x.shape), x.scheme, f"{x.nbytes:,}", text(x.error, ".2%"), text(x.cost, ".1e")]
            for x in self.layers
        ]
        rest = self.nbytes - sum(layer.nbytes for layer in self.layers)
        table = [
            ["Weight", "Shape", "Scheme", "Bytes", "Error", str(self.metric).upper()],
            *rows,
            ["All else", "", "", f"{rest:,}", "", ""],
            ["Total", "", "", f"{self.nbytes:,}", "", text(self.cost, ".1e")],
        ]
        return [row if self.metric else row[:-1] for row in table]


def quantization_report(module: Module) -> QuantizationReport:
    """Return the scheme, size and measured error of each weight that `quantize` supports.

    The report prints as a table. Its `layers` are named tuples of `name`, `shape`, `scheme`, `nbytes`,
    `error` and `cost`. `error` is the weight's relative error, and `cost` is the increase in the report's
    `metric` that calibration predicts. The report's own `nbytes` is the size of the whole state, which is
    what `budget` limits.

    Examples
    --------
    >>> nbt.nn.manual_seed(0)
    >>> nbt.nn.quantization_report(nbt.nn.quantize(nbt.nn.Linear(64, 10), "q4_0"))
    Weight    Shape     Scheme  Bytes  Error
    weight    (10, 64)  q4_0      360  6.49%
    All else                       40
    Total                         400
    """
    if not isinstance(module, Module):
        raise TypeError(f"quantization_report: needs a Module, not {type(module).__name__}")
    entries = entries_of(module)
    rows = [_layer(entry) for entry in entries if entry.is_layer_weight]
    metric = next((metric for _, metric in rows if metric), None)
    layers = [layer if own == metric else layer._replace(cost=None) for layer, own in rows]
    return QuantizationReport(layers, sum(entry.value.nbytes for entry in entries), metric)


def _layer(entry: StateEntry) -> tuple[LayerReport, str | None]:
    x, (module, attribute) = entry.value, entry.places[0]
    error, cost, metric = vars(module).get(error_attribute(attribute), (None, None, None))
    scheme = x.scheme if hasattr(x, "scheme") else x.dtype.name
    return LayerReport(entry.names[0], x.shape, scheme, x.nbytes, error, cost), metric
