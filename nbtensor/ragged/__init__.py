"""Sequences of different lengths, stored end to end, and ops over each."""

from nbtensor.ragged._ragged import Ragged
from nbtensor.ragged._reductions import (
    segment_argmax,
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_softmax,
    segment_sum,
)

__all__ = [
    "Ragged",
    "segment_argmax",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_softmax",
    "segment_sum",
]
