import numpy as np
import scipy.special

from nbtensor import ragged
from tests.samples.row import FLOATS, Call, Row

LENGTHS = np.array([0, 3, 1, 0, 150, 2, 0])
BAD = [
    (ValueError, Call(np.ones(3), [4, -1])),
    (ValueError, Call(np.ones(3), [1, 1])),
    (ValueError, Call(np.ones(3), [2**63 - 1, 2**63 - 1, 5])),
    (ValueError, Call(np.ones(3), [[3]])),
    (TypeError, Call(np.ones(3), [3.0])),
]


def with_gaps(make):
    return [Call(make(156, *shape), LENGTHS) for shape in ((), (2, 3))] + [Call(make(0, 2), np.zeros(2, int))]


def without_gaps(make):
    return [Call(make(156, *shape), LENGTHS[LENGTHS > 0]) for shape in ((), (5,))]


def by_segment(function, empty=None, join=np.stack):
    def run(x, lengths):
        parts, kind = np.split(x, lengths.cumsum()[:-1]), function(np.ones((1, *x.shape[1:]), x.dtype), 0)
        blank = kind[:0] if empty is None else np.full_like(kind, empty(x.dtype))
        return join([function(part, 0) if len(part) else blank for part in parts])

    return run


def least(dtype):
    return -np.inf if dtype.kind == "f" else dtype.kind != "b" and np.iinfo(dtype).min


KINDS = (*FLOATS, "int8", "bool")
ROWS = [
    Row(ragged.segment_sum, by_segment(np.sum, lambda _: 0), with_gaps, KINDS, bad=BAD, domain=(-1, 1)),
    Row(ragged.segment_mean, by_segment(np.mean, lambda _: 0), with_gaps, KINDS),
    Row(ragged.segment_max, by_segment(np.max, least), with_gaps, KINDS, 0),
    Row(ragged.segment_max, by_segment(np.max, least), without_gaps),
    Row(ragged.segment_argmax, by_segment(np.argmax, lambda _: -1), with_gaps, (*FLOATS, "int8"), 0),
    Row(ragged.segment_softmax, by_segment(scipy.special.softmax, join=np.concatenate), with_gaps),
    Row(ragged.segment_logsumexp, by_segment(scipy.special.logsumexp, least), with_gaps, order=0),
    Row(ragged.segment_logsumexp, by_segment(scipy.special.logsumexp, least), without_gaps),
]
