"""Tensors as text, and as HTML for notebooks. Of a large one, only the edges that are shown are read."""

from __future__ import annotations

import contextvars
import html
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import Array
from nbtensor._core.targets import kernels_for, on_host
from nbtensor._core.tracing import leave_trace

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

EDGE = 5  # rows and columns at each end of a grid
TINTS = ("66, 133, 244", "234, 88, 53")  # of negative and positive cells, over a light or a dark theme


def as_text(x: Tensor) -> str:
    leave_trace("it prints a tensor; return that, and print it outside")
    name, options = type(x).__name__, np.get_printoptions()
    summarized = x.size > options["threshold"]
    values = _edges(x._array, options["edgeitems"]) if summarized else on_host(x._array)
    fields = [
        contextvars.copy_context().run(  # so that an interrupt cannot leave its `errstate` in force
            np.array2string,
            values.astype(np.float32) if x.dtype.kind == "V" else values,
            separator=", ",
            prefix=f"{name}(",
            threshold=0 if summarized else None,
        )
    ]
    if summarized or (not x.size and x.ndim > 1):
        fields.append(f"shape={x.shape}")
    if x.dtype not in (dtypes.bool_, dtypes.int64, dtypes.float64, dtypes.complex128) or not x.size:
        fields.append(f"dtype={x.dtype}")
    return f"{name}({', '.join(fields + _remarks(x))})"


def as_html(x: Tensor) -> str | None:
    """A real matrix is a grid. For the rest there is none, so the notebook shows the text."""
    if x.ndim != 2 or not x.size or x.dtype.kind == "c":
        return None
    return grid(", ".join([f"{type(x).__name__} of shape {x.shape}", x.dtype.name, *_remarks(x)]), x, len(x))


def shown_rows(count: int) -> list[int]:
    """The positions that a grid needs. If some are left out, the middle one stands for those."""
    return [*range(count)] if count <= 2 * EDGE + 1 else [*range(EDGE + 1), *range(count - EDGE, count)]


def grid(caption: str, x: Tensor, height: int) -> str:
    """Tinted by size. `x` has all the rows of a matrix of that `height`, or just its `shown_rows`."""
    values = _edges(x._array, EDGE)
    sizes = np.abs(values.astype(np.float64))
    peak = float(sizes[np.isfinite(sizes)].max(initial=0)) or 1.0
    rows, columns = (
        ["…" if k == EDGE and count > 2 * EDGE + 1 else str(k) for k in shown_rows(count)]
        for count in (height, x.shape[1])
    )

    def cell(value: Any) -> str:
        number = float(value)
        strength = 0.0 if np.isnan(number) else 0.45 * min(abs(number) / peak, 1)
        text = f"{number:.4g}" if dtypes.is_float(x.dtype) else value
        return f'<td style="background: rgba({TINTS[number > 0]}, {strength:.2f})">{text}</td>'

    lines = [
        f"<th>{row}</th>"
        + "".join("<td>…</td>" if "…" in (row, k) else cell(v) for k, v in zip(columns, line, strict=True))
        for row, line in zip(rows, values, strict=True)
    ]
    return _framed(caption, ["", *columns], lines)


def table(caption: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    style = "text-align: left; white-space: pre"
    lines = ["".join(f'<td style="{style}">{html.escape(text)}</td>' for text in row) for row in rows]
    return _framed(caption, heads, lines, style)


def _framed(caption: str, heads: Sequence[str], lines: Iterable[str], style: str = "") -> str:
    head = "".join(f'<th style="{style}">{html.escape(text)}</th>' for text in heads)
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return (
        f"<div><code>{html.escape(caption)}</code>"
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def _remarks(x: Tensor) -> list[str]:
    return [f"device={x.device!r}"] * (x.device is not CPU) + ["requires_grad=True"] * x.requires_grad


def _edges(data: Any, edge: int) -> Array:
    """On the host: that many slices at each end of each axis, and one for the gap."""
    for axis in (axis for axis, size in enumerate(data.shape) if size > 2 * edge + 1):
        ends = [
            data[*[slice(None)] * axis, part]
            for part in (slice(edge + 1), slice(data.shape[axis] - edge, None))
        ]
        if type(data) is np.ndarray:
            data = np.concatenate(ends, axis)
        else:
            data = kernels_for(data.device).elementwise.concatenate(ends, axis, data.dtype)
    return on_host(data)
