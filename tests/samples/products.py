"""Products of tensors. `matmul` is in `shapes.py`."""

import numpy as np

import nbtensor as nbt
from tests.samples.row import INEXACT, Call, Row

DTYPES = (*INEXACT, "int8")
MISMATCH = [(ValueError, Call(np.ones((2, 3)), np.ones((4, 2))))]
EINSUM_CASES = [
    ("ij,jk->ik", (3, 4), (4, 5)),
    ("ba,cb", (3, 4), (2, 3)),
    ("ii", (3, 3)),
    ("iji->ji", (3, 2, 3)),
    ("iii->i", (2, 2, 2)),
    ("i,j", (3,), (4,)),
    (",i->", (), (4,)),
    ("bij,bjk->bki", (2, 3, 4), (1, 4, 5)),
    ("ij,ij->i", (3, 1), (3, 4)),
    ("...ij,...j->...i", (2, 1, 3, 4), (5, 4)),
    ("i...j->j...", (2, 3, 4)),
    ("ij,jk,kl,l->i", (2, 3), (3, 4), (4, 2), (2,)),
    ("i,j,k->kij", (2,), (3,), (2,)),
    ("ij,jk->ik", (2, 0), (0, 2)),
]
BAD_SUBSCRIPTS = ["ij,jk", "i", "ij->k", "ij->ii", "ii", "i1", "...->", "i..j"]


def pair_calls(*cases, **options):
    """Make a call for each case, which is two shapes and then any further arguments."""
    return lambda make: [Call(make(*a), make(*b), *rest, **options) for a, b, *rest in cases]


def vecdot_calls(make):
    along_rows = pair_calls(((2, 3, 4), (4,)), ((4,), (3, 4)), ((3, 4), (3, 4)))
    return pair_calls(((3, 4), (3, 1)), ((2, 3, 4), (3, 4)), axis=-2)(make) + along_rows(make)


def einsum_calls(make):
    return [Call(subscripts, *(make(*shape) for shape in shapes)) for subscripts, *shapes in EINSUM_CASES]


ROWS = [
    Row(
        nbt.dot,
        np.dot,
        pair_calls(
            ((4,), (4,)), ((4,), (4, 3)), ((2, 4), (4,)), ((), (3,)), ((2, 3, 4), (4,)), ((2, 4), (3, 4, 5))
        ),
        DTYPES,
        bad=MISMATCH,
    ),
    Row(nbt.outer, np.outer, pair_calls(((3,), (4,)), ((2, 2), ())), DTYPES),
    Row(
        nbt.tensordot,
        np.tensordot,
        pair_calls(((2, 3, 4), (3, 4, 2)), ((2,), (3,), 0), ((3, 2, 4), (4, 3), ([2, 0], [0, 1]))),
        DTYPES,
        bad=[*MISMATCH, (ValueError, Call([1], [1], 2))],
    ),
    Row(nbt.vecdot, np.vecdot, vecdot_calls, DTYPES, bad=MISMATCH),
    Row(
        nbt.linalg.cross,
        np.linalg.cross,
        pair_calls(((3, 4), (2, 3, 1)), axis=-2),
        DTYPES,
        bad=[(ValueError, Call([1, 2], [3, 4]))],
    ),
    Row(
        nbt.einsum,
        np.einsum,
        einsum_calls,
        DTYPES,
        bad=[(ValueError, Call(bad, np.ones((2, 3)))) for bad in BAD_SUBSCRIPTS],
    ),
]
