"""The filters of `interpolate` along one axis, as banded matrices. They place samples as PyTorch does."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array


class Band(NamedTuple):
    """A matrix whose rows each have one run of weights, in the form that `resample` kernels take."""

    spans: Array
    weights: Array


@functools.lru_cache(maxsize=32)
def bands(
    mode: str, length: int, count: int, step: float, corners: bool, antialias: bool
) -> tuple[Band, Band]:
    """The matrix from `length` samples to `count` that are `step` apart, and its transpose."""
    if mode == "area":
        sources, weights = _boxes(length, count)
    elif mode.startswith("nearest"):
        sources, weights = nearest(mode, length, count, step)[:, None], np.ones((count, 1))
    elif antialias:
        sources, weights = _stretched(mode, length, count, step)
    else:
        sources, weights = _sampled(mode, length, count, step, corners)
    results, taps = weights.nonzero()
    sources, weights = sources[results, taps], weights[results, taps]
    return _band(results, sources, weights, count), _band(sources, results, weights, length)


def nearest(mode: str, length: int, count: int, step: float) -> Array:
    """The source of each result. Rounding decides ties, and follows PyTorch's for float32."""
    places = (np.arange(count) + (mode == "nearest-exact") / 2) * np.float32(step)
    return np.minimum(places.astype(np.float32).astype(np.int64), length - 1)


def _boxes(length: int, count: int) -> tuple[Array, Array]:
    results = np.arange(count)[:, None]
    starts, stops = results * length // count, -(-(results + 1) * length // count)
    sources = starts + np.arange((stops - starts).max())
    return sources, (sources < stops) / (stops - starts)


def _sampled(mode: str, length: int, count: int, step: float, corners: bool) -> tuple[Array, Array]:
    """A filter of fixed width. Beyond an edge, the edge's sample repeats."""
    results, radius = np.arange(count)[:, None], 2 if mode == "bicubic" else 1
    centres = results * step if corners else (results + 0.5) * step - 0.5
    sources = np.floor(centres).astype(np.int64) + np.arange(1 - radius, 1 + radius)
    distances = abs(sources - centres)
    return sources.clip(0, length - 1), _cubic(distances, -0.75) if mode == "bicubic" else 1 - distances


def _stretched(mode: str, length: int, count: int, step: float) -> tuple[Array, Array]:
    """A filter that widens with the step. What lies beyond an edge is left out."""
    stretch = max(step, 1.0)
    radius, centres = stretch * (2 if mode == "bicubic" else 1), (np.arange(count)[:, None] + 0.5) * step
    starts = np.maximum(centres - radius + 0.5, 0).astype(np.int64)
    sources = starts + np.arange(min(length, int(2 * radius) + 2))
    distances = abs(sources + 0.5 - centres) / stretch
    weights = (_cubic(distances, -0.5) if mode == "bicubic" else (1 - distances).clip(0)) * (sources < length)
    totals = weights.sum(1, keepdims=True)
    return sources, weights / np.where(totals, totals, 1)


def _cubic(x: Array, slope: float) -> Array:
    """Keys' cubic at distances `x`. It has this `slope` at 1."""
    near, far = ((slope + 2) * x - slope - 3) * x * x + 1, slope * (x - 1) * (x - 2) ** 2
    return np.where(x < 1, near, far * (x < 2))


def _band(rows: Array, columns: Array, weights: Array, count: int) -> Band:
    """From the entries of a matrix of `count` rows. Those at one place add up."""
    stops = np.zeros(count, np.int64)
    np.maximum.at(stops, rows, columns + 1)
    starts = stops.copy()
    np.minimum.at(starts, rows, columns)
    table = np.zeros(((stops - starts).max(), count))
    np.add.at(table, (columns - starts[rows], rows), weights)
    return Band(np.stack([starts, stops - starts]), table)
