"""The filters of `interpolate` along one axis, as banded matrices. They place samples as PyTorch does."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array


class Band(NamedTuple):
    """A banded matrix, with one run of nonzero weights per row, in the form that `resample` kernels take."""

    spans: Array  # two rows: each run's first column, and its length
    weights: Array  # one column for each run


@functools.lru_cache(maxsize=32)
def bands(
    mode: str, length: int, count: int, step: float, align_corners: bool, antialias: bool
) -> tuple[Band, Band]:
    """Return the matrix that resamples `length` inputs to `count` outputs `step` apart, and its transpose."""
    if mode == "area":
        sources, weights = _area_taps(length, count)
    elif mode.startswith("nearest"):
        sources, weights = nearest_indices(mode, length, count, step)[:, None], np.ones((count, 1))
    elif antialias:
        sources, weights = _antialiased_taps(mode, length, count, step)
    else:
        sources, weights = _fixed_taps(mode, length, count, step, align_corners)
    outputs, taps = weights.nonzero()
    sources, weights = sources[outputs, taps], weights[outputs, taps]
    return _band(outputs, sources, weights, count), _band(sources, outputs, weights, length)


def nearest_indices(mode: str, length: int, count: int, step: float) -> Array:
    """Return the input index of each output. Ties follow PyTorch's float32 rounding."""
    offset = 0.5 if mode == "nearest-exact" else 0.0
    positions = (np.arange(count) + offset) * np.float32(step)
    return np.minimum(positions.astype(np.float32).astype(np.int64), length - 1)


def _area_taps(length: int, count: int) -> tuple[Array, Array]:
    outputs = np.arange(count)[:, None]
    starts, stops = outputs * length // count, -(-(outputs + 1) * length // count)
    sources = starts + np.arange((stops - starts).max())
    return sources, (sources < stops) / (stops - starts)


def _fixed_taps(mode: str, length: int, count: int, step: float, align_corners: bool) -> tuple[Array, Array]:
    """Return the taps of a fixed-width filter. Samples beyond an edge repeat the edge's value."""
    outputs, radius = np.arange(count)[:, None], 2 if mode == "bicubic" else 1
    centres = outputs * step if align_corners else (outputs + 0.5) * step - 0.5
    sources = np.floor(centres).astype(np.int64) + np.arange(1 - radius, 1 + radius)
    distances = abs(sources - centres)
    return sources.clip(0, length - 1), _cubic(distances, -0.75) if mode == "bicubic" else 1 - distances


def _antialiased_taps(mode: str, length: int, count: int, step: float) -> tuple[Array, Array]:
    """Return the taps of a filter that widens with the step, and drops samples beyond an edge."""
    stretch = max(step, 1.0)
    radius, centres = stretch * (2 if mode == "bicubic" else 1), (np.arange(count)[:, None] + 0.5) * step
    starts = np.maximum(centres - radius + 0.5, 0).astype(np.int64)
    sources = starts + np.arange(min(length, int(2 * radius) + 2))
    distances = abs(sources + 0.5 - centres) / stretch
    weights = (_cubic(distances, -0.5) if mode == "bicubic" else (1 - distances).clip(0)) * (sources < length)
    totals = weights.sum(1, keepdims=True)
    return sources, weights / np.where(totals, totals, 1)


def _cubic(x: Array, slope: float) -> Array:
    """Evaluate Keys' cubic convolution kernel at distances `x`. Its derivative at 1 is `slope`."""
    near, far = ((slope + 2) * x - slope - 3) * x * x + 1, slope * (x - 1) * (x - 2) ** 2
    return np.where(x < 1, near, far * (x < 2))


def _band(rows: Array, columns: Array, weights: Array, count: int) -> Band:
    """Build a `Band` of `count` rows from coordinates and values. Duplicate entries are summed."""
    stops = np.zeros(count, np.int64)
    np.maximum.at(stops, rows, columns + 1)
    starts = stops.copy()
    np.minimum.at(starts, rows, columns)
    table = np.zeros(((stops - starts).max(), count))
    np.add.at(table, (columns - starts[rows], rows), weights)
    return Band(np.stack([starts, stops - starts]), table)
