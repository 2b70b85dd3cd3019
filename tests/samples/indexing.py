"""Indexing, gathers and scatters, and sorting."""

import numpy as np
from numpy.exceptions import AxisError

import nbtensor as nbt
from tests.samples.row import EVERY, FLOATS, Call, Row

DTYPES = (*FLOATS, "int8")
BAD_INDICES = [
    (IndexError, Call(np.ones(3), [3])),
    (IndexError, Call(np.ones(3), [-4])),
    (IndexError, Call(np.ones(3), [0.0])),
    (IndexError, Call(np.ones(3), np.array([2**64 - 1], np.uint64))),
    (AxisError, Call(np.ones(3), [0], axis=1)),
]


def keys(make):
    """Return every form of index, for an array of shape (4, 5, 6)."""
    i = make.indices
    return [
        (1, slice(None, None, -2)),
        (..., None, 2),
        (i(4, 9),),
        (i(4),),
        (slice(None), i(5, 2, 3)),
        (i(4, 7), slice(1, 4), i(6, 7)),
        (0, slice(None), i(6, 8)),
        (make.mask(4, 5, 6),),
        (slice(None), make.mask(5, 6)),
    ]


def getitem(x, *key):
    """On a tensor this is the op, and on an array it is the reference, as is `setitem`."""
    return x[key]


def setitem(x, values, *key):
    x = x.copy()
    x[key] = values
    return x


def setitem_calls(make):
    calls = []
    for key in keys(make):
        shape = np.empty((4, 5, 6))[key].shape
        calls += [Call(make(4, 5, 6), make(*values), *key) for values in (shape, shape[-1:], ())]
    return calls


def take_calls(make):
    cases = [((7,), None), ((), 0), ((2, 3), 1), ((40,), -1), ((0,), 1)]
    return [Call(make(4, 5, 6), make.indices(4, *shape), axis=axis) for shape, axis in cases]


def take_along_axis_calls(make):
    cases = [((4, 5, 9), -1), ((2, 5, 6), 0), ((1, 3, 6), 1)]
    return [Call(make(4, 5, 6), make.indices(4, *shape), axis=axis) for shape, axis in cases]


def index_add(x, indices, values, axis):
    x = x.copy()
    np.add.at(x, (slice(None),) * (axis % x.ndim) + (indices,), values)
    return x


def index_add_calls(make):
    return [
        Call(make(4), make.indices(4, 50), make(50), axis=0),
        Call(make(4, 9), make.indices(4, 12), make(12, 9), axis=0),
        Call(make(3, 4, 2), make.indices(4, 2, 5), make(5, 1), axis=1),
        Call(make(3, 4), make.indices(4, 6), 1, axis=-1),
    ]


def maximum_at(x, indices, values):
    """NumPy itself runs this on untracked CPU tensors, so the row tests our derivatives and transforms.

    `tests/exchange/test_ufuncs.py` compares our own values with NumPy's.
    """
    x = x.copy()
    np.maximum.at(x, indices, values)
    return x


def from_nested_list(make_array):
    def array(x, y):
        return make_array([[x[0], 2], y], order="F")

    return array


def argsort(x, axis=-1, descending=False):
    """Sort by ranks, which can be negated whatever the dtype. NaN stays last."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(np.where(x == x, -ranks if descending else ranks, x.size), axis, stable=True)


def sort(x, axis=-1, descending=False):
    return np.take_along_axis(x.ravel() if axis is None else x, argsort(x, axis, descending), axis or 0)


def top_k(x, k, axis=-1, mode="largest"):
    indices = argsort(x, axis, mode == "largest").take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def sort_calls(make):
    cases = [((0,), 0), ((1,), 0), ((300,), 0), ((3, 50), -1), ((30, 4), 0), ((2, 5, 3), 1), ((3, 4), None)]
    return [Call(make(*shape), axis, descending=down) for shape, axis in cases for down in (False, True)]


def top_k_calls(make):
    cases = [((900,), 3, 0), ((3, 50), 0, 1), ((3, 50), 7, 1), ((3, 50), 50, -1), ((30, 4), 2, 0)]
    return [
        Call(make(*shape), k, axis, mode=mode) for shape, k, axis in cases for mode in ("largest", "smallest")
    ]


BAD_K = [
    (ValueError, Call(np.ones(3), 4)),
    (ValueError, Call(np.ones(3), -1)),
    (TypeError, Call(np.ones(3), 1.0)),
]
ROWS = [
    Row(getitem, getitem, lambda make: [Call(make(4, 5, 6), *key) for key in keys(make)], EVERY),
    Row(setitem, setitem, setitem_calls, (*EVERY, "complex128")),
    Row(nbt.take, np.take, take_calls, DTYPES, bad=BAD_INDICES),
    Row(
        nbt.take_along_axis,
        np.take_along_axis,
        take_along_axis_calls,
        DTYPES,
        bad=[
            *BAD_INDICES,
            (ValueError, Call(np.ones((2, 3)), [0])),
            (ValueError, Call(np.ones((2, 3)), [[0]] * 3)),
        ],
    ),
    Row(
        nbt.index_add,
        index_add,
        index_add_calls,
        DTYPES,
        bad=[
            (IndexError, Call(np.ones(3), [3], 1.0)),
            (ValueError, Call(np.ones(3), [0, 1], np.ones(3))),
            (TypeError, Call(np.ones(3, int), [0], 0.5)),
        ],
    ),
    Row(
        nbt.nonzero,
        np.nonzero,
        lambda make: [Call(make(9)), Call(make(3, 4))],
        ("bool", "int8"),
        order=0,
        bad=[(ValueError, Call(1))],
    ),
    Row(
        maximum_at,
        maximum_at,
        lambda make: [Call(make(3, 2), make.indices(3, 4), make(4, 2))],
        ("float64",),
        halves=False,
    ),
    Row(
        from_nested_list(nbt.array),
        from_nested_list(np.array),
        lambda make: [Call(make(3), make(2))],
        ("float64",),
        halves=False,
    ),
    Row(nbt.sort, sort, sort_calls, EVERY, bad=[(AxisError, Call(np.ones(3), 1)), (AxisError, Call(1.0))]),
    Row(nbt.argsort, argsort, sort_calls, EVERY, order=0, bad=[(AxisError, Call(np.ones(3), 1))]),
    Row(nbt.top_k, top_k, top_k_calls, EVERY, bad=[*BAD_K, (ValueError, Call(np.ones(3), 1, mode="best"))]),
]
