"""A transposed convolution as plain ones. Results that are a stride apart meet the same taps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtensor._kernels.layout import Window


class Phase(NamedTuple):
    """Along one axis: some results, the taps that they meet, and the window of those over the input."""

    results: slice
    taps: slice
    window: Window


def phases_of(window: Window, length: int) -> list[Phase]:
    """For the transpose of `window`, with `length` results. A phase that meets no tap has a size of 0."""
    size, stride, dilation, start = window
    phases, step = [], stride // math.gcd(stride, dilation)
    for phase in range(min(stride, length)):
        taps = [k for k in range(size) if (phase - start - k * dilation) % stride == 0]
        last = max(taps, default=0)
        backward = Window(
            len(taps), 1, step * dilation // stride, (phase - start - last * dilation) // stride
        )
        phases.append(Phase(slice(phase, None, stride), slice(last, None, -step), backward))
    return phases


def correlate_by_phases(
    correlate: Callable[..., None], assign: Callable[..., Any],
    x: Any, weight: Any, bias: Any, windows: tuple[Window, Window], out: Any,
) -> None:  # fmt: skip
    """A target's `correlate_transposed`, from its `correlate` and its `assign`."""
    pairs, turned = list(itertools.product(*map(phases_of, windows, out.shape[2:]))), weight.swapaxes(1, 2)
    met = [(rows, columns) for rows, columns in pairs if rows.window.size and columns.window.size]
    if len(met) < len(pairs):
        assign(out, np.zeros((), out.dtype) if bias is None else bias[:, None, None])
    for rows, columns in met:
        part = out[..., rows.results, columns.results]
        correlate(x, turned[..., rows.taps, columns.taps], bias, (rows.window, columns.window), part)
