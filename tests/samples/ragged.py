"""Reductions over segments, which are given by their lengths or by an id for each element."""

import functools

import numpy as np
import scipy.special

from nbtensor import ragged
from tests.samples.row import FLOATS, Call, Row

LENGTHS = np.array([0, 3, 1, 0, 150, 2, 0])
BAD_LENGTHS = [
    (ValueError, Call(np.ones(3), [4, -1])),
    (ValueError, Call(np.ones(3), [1, 1])),
    (ValueError, Call(np.ones(3), [2**63 - 1, 2**63 - 1, 5])),
    (ValueError, Call(np.ones(3), [[3]])),
    (TypeError, Call(np.ones(3), [3.0])),
]


def with_empty_segments(make):
    return [Call(make(156, *shape), LENGTHS) for shape in ((), (2, 3))] + [Call(make(0, 2), np.zeros(2, int))]


def without_empty_segments(make):
    return [Call(make(156, *shape), LENGTHS[LENGTHS > 0]) for shape in ((), (5,))]


def by_segment(function, empty=None, join=np.stack):
    """Return a reference that applies `function` to each segment. An empty one gives `empty(dtype)`."""

    def run(x, lengths):
        parts, example = np.split(x, lengths.cumsum()[:-1]), function(np.ones((1, *x.shape[1:]), x.dtype), 0)
        blank = example[:0] if empty is None else np.full_like(example, empty(x.dtype))
        return join([function(part, 0) if len(part) else blank for part in parts])

    return run


def least(dtype):
    return -np.inf if dtype.kind == "f" else dtype.kind != "b" and np.iinfo(dtype).min


def greatest(dtype):
    return np.inf if dtype.kind == "f" else dtype.kind == "b" or np.iinfo(dtype).max


def vector_calls(make):
    return [Call(make(156), LENGTHS)]


def top_k(x, k, lengths):
    values, indices = np.full((len(lengths), k), -np.inf), np.full((len(lengths), k), -1)
    for number, part in enumerate(np.split(x, lengths.cumsum()[:-1])):
        best = np.argsort(-part, stable=True)[:k]
        values[number, : len(best)], indices[number, : len(best)] = part[best], best
    return values, indices


GROUPS = 4
BAD_IDS = [
    (IndexError, Call(np.array([0, GROUPS]), np.ones(2))),
    (IndexError, Call(np.array([-1, 0]), np.ones(2))),
    (ValueError, Call(np.array([0]), np.ones(2))),
    (TypeError, Call(np.zeros(2), np.ones(2))),
]


def by_ids(function, reference, shapes=((2,),), join=np.stack, **options):
    """Return a row for segments by ids. The ids come first, since the tests trace only such integers.

    `reference` takes one segment's values and their positions.
    """

    @functools.wraps(function)
    def ours(ids, x):
        return function(x, ids=ids, num_segments=GROUPS)

    def theirs(ids, x):
        members = [np.flatnonzero(ids == number) for number in range(GROUPS)]
        result = join([reference(x[rows], rows) for rows in members])
        return result if join is np.stack else result[np.argsort(np.concatenate(members))]

    def calls(make):
        return [Call(make.random.permutation(np.arange(150) % GROUPS), make(150, *shape)) for shape in shapes]

    return Row(ours, theirs, calls, ("float64",), **options)


@functools.wraps(ragged.segment_top_k)
def smallest_three(x, **ids):
    return ragged.segment_top_k(x, 3, mode="smallest", **ids).values


DTYPES = (*FLOATS, "int8", "bool")
ROWS = [
    Row(
        ragged.segment_sum,
        by_segment(np.sum, lambda _: 0),
        with_empty_segments,
        DTYPES,
        bad=BAD_LENGTHS,
        domain=(-1, 1),
    ),
    Row(ragged.segment_mean, by_segment(np.mean, lambda _: 0), with_empty_segments, DTYPES),
    Row(ragged.segment_max, by_segment(np.max, least), with_empty_segments, DTYPES, order=0),
    Row(ragged.segment_max, by_segment(np.max, least), without_empty_segments),
    Row(
        ragged.segment_argmax,
        by_segment(np.argmax, lambda _: -1),
        with_empty_segments,
        (*FLOATS, "int8"),
        order=0,
    ),
    Row(ragged.segment_softmax, by_segment(scipy.special.softmax, join=np.concatenate), with_empty_segments),
    Row(ragged.segment_logsumexp, by_segment(scipy.special.logsumexp, least), with_empty_segments, order=0),
    Row(ragged.segment_logsumexp, by_segment(scipy.special.logsumexp, least), without_empty_segments),
    Row(ragged.segment_min, by_segment(np.min, greatest), vector_calls, ("float64",), order=0),
    Row(ragged.segment_std, by_segment(np.std, lambda _: 0), vector_calls, ("float64",)),
    Row(
        ragged.segment_top_k,
        top_k,
        lambda make: [Call(make(156), 2, LENGTHS)],
        ("float64",),
        order=0,
        bad=[(ValueError, Call([1.0], -1, [1])), (ValueError, Call([1.0], 1, [1], mode="best"))],
    ),
    by_ids(ragged.segment_sum, lambda x, _: x.sum(0), ((), (2, 3)), bad=BAD_IDS, domain=(-1, 1)),
    by_ids(ragged.segment_var, lambda x, _: x.var(0)),
    by_ids(ragged.segment_min, lambda x, _: x.min(0), ((),)),
    by_ids(ragged.segment_argmin, lambda x, rows: rows[x.argmin(0)], order=0),
    by_ids(ragged.segment_softmax, lambda x, _: scipy.special.softmax(x, 0), join=np.concatenate),
    by_ids(smallest_three, lambda x, _: np.sort(x, 0)[:3]),
]
