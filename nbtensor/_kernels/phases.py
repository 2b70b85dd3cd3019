"""The polyphase decomposition of a transposed convolution into ordinary convolutions.

Results that are one stride apart use the same filter taps, so each such set of results, a phase, is an
ordinary convolution with stride 1.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtensor._kernels.layout import SlidingWindow, SlidingWindows


class Phase(NamedTuple):
    """One phase along one axis: its results, the taps that they use, and those taps' window."""

    results: slice
    taps: slice
    window: SlidingWindow


def phases_of(window: SlidingWindow, length: int) -> list[Phase]:
    """Return the phases of the transpose of `window`, which has `length` results.

    A phase that uses no tap has a window of size 0.
    """
    size, stride, dilation, start = window
    phases, step = [], stride // math.gcd(stride, dilation)
    for phase in range(min(stride, length)):
        taps = [k for k in range(size) if (phase - start - k * dilation) % stride == 0]
        last = max(taps, default=0)
        backward = SlidingWindow(
            len(taps), 1, step * dilation // stride, (phase - start - last * dilation) // stride
        )
        phases.append(Phase(slice(phase, None, stride), slice(last, None, -step), backward))
    return phases


def correlate_by_phases(
    correlate: Callable[..., None], assign: Callable[..., Any],
    x: Any, weight: Any, bias: Any, windows: SlidingWindows, out: Any,
) -> None:  # fmt: skip
    """Implement a target's `correlate_transposed` with its `correlate` and its `assign`."""
    pairs = list(itertools.product(*map(phases_of, windows, out.shape[2:])))
    transposed = weight.swapaxes(1, 2)
    nonempty = [(rows, columns) for rows, columns in pairs if rows.window.size and columns.window.size]
    if len(nonempty) < len(pairs):
        assign(out, np.zeros((), out.dtype) if bias is None else bias[:, None, None])
    for rows, columns in nonempty:
        part = out[..., rows.results, columns.results]
        correlate(x, transposed[..., rows.taps, columns.taps], bias, (rows.window, columns.window), part)
