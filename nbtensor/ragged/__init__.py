"""Sequences of different lengths, and ops over segments: runs of consecutive rows, or rows with one id."""

from nbtensor.ragged._extremes import segment_argmax, segment_argmin, segment_max, segment_min, segment_top_k
from nbtensor.ragged._ragged import Ragged
from nbtensor.ragged._reductions import (
    segment_logsumexp,
    segment_mean,
    segment_softmax,
    segment_std,
    segment_sum,
    segment_var,
)

__all__ = [
    "Ragged",
    "segment_argmax",
    "segment_argmin",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_softmax",
    "segment_std",
    "segment_sum",
    "segment_top_k",
    "segment_var",
]
