"""Tensors as text, and as HTML for notebooks. Only the displayed edges of a large tensor are read."""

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
    return f"{name}({', '.join(fields + _extra_fields(x))})"


def as_html(x: Tensor) -> str | None:
    """Return a real matrix as an HTML table. Other tensors give None, so the notebook shows their text."""
    if x.ndim != 2 or not x.size or x.dtype.kind == "c":
        return None
    return grid(
        ", ".join([f"{type(x).__name__} of shape {x.shape}", x.dtype.name, *_extra_fields(x)]), x, len(x)
    )


def shown_rows(count: int) -> list[int]:
    """Return the positions that a grid displays. If some are left out, the middle one stands for them."""
    return [*range(count)] if count <= 2 * EDGE + 1 else [*range(EDGE + 1), *range(count - EDGE, count)]


def grid(caption: str, x: Tensor, height: int) -> str:
    """Return a table tinted by magnitude. `x` has all `height` rows of a matrix, or only its `shown_rows`."""
    values = _edges(x._array, EDGE)
    magnitudes = np.abs(values.astype(np.float64))
    largest = float(magnitudes[np.isfinite(magnitudes)].max(initial=0)) or 1.0
    rows, columns = (
        ["…" if k == EDGE and count > 2 * EDGE + 1 else str(k) for k in shown_rows(count)]
        for count in (height, x.shape[1])
    )

    def cell(value: Any) -> str:
        number = float(value)
        strength = 0.0 if np.isnan(number) else 0.45 * min(abs(number) / largest, 1)
        text = f"{number:.4g}" if dtypes.is_float(x.dtype) else value
        return f'<td style="background: rgba({TINTS[number > 0]}, {strength:.2f})">{text}</td>'

    lines = [
        f"<th>{row}</th>"
        + "".join("<td>…</td>" if "…" in (row, k) else cell(v) for k, v in zip(columns, line, strict=True))
        for row, line in zip(rows, values, strict=True)
    ]
    return _framed(caption, ["", *columns], lines)


def table(caption: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    style = "text-align: left; white-space: pre"
    lines = ["".join(f'<td style="{style}">{html.escape(text)}</td>' for text in row) for row in rows]
    return _framed(caption, headers, lines, style)


def _framed(caption: str, headers: Sequence[str], lines: Iterable[str], style: str = "") -> str:
    head = "".join(f'<th style="{style}">{html.escape(text)}</th>' for text in headers)
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return (
        f"<div><code>{html.escape(caption)}</code>"
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def _extra_fields(x: Tensor) -> list[str]:
    fields = [] if x.device is CPU else [f"device={x.device!r}"]
    return [*fields, "requires_grad=True"] if x.requires_grad else fields


def _edges(data: Any, edge: int) -> Array:
    """Copy to the host `edge` slices from each end of each axis, and one more that stands for the gap."""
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
