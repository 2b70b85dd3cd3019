import numpy as np

import nbtensor as nbt
from tests.samples.row import INEXACT, Call, Row

KINDS = (*INEXACT, "int8")
UNEQUAL = [(ValueError, Call(np.ones((2, 3)), np.ones((4, 2))))]
SUMS = [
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
BAD_SUMS = ["ij,jk", "i", "ij->k", "ij->ii", "ii", "i1", "...->", "i..j"]


def pairs(*cases, **options):
    return lambda make: [Call(make(*a), make(*b), *rest, **options) for a, b, *rest in cases]


def vectors(make):
    along_rows = pairs(((2, 3, 4), (4,)), ((4,), (3, 4)), ((3, 4), (3, 4)))
    return pairs(((3, 4), (3, 1)), ((2, 3, 4), (3, 4)), axis=-2)(make) + along_rows(make)


def sums(make):
    return [Call(subscripts, *(make(*shape) for shape in shapes)) for subscripts, *shapes in SUMS]


ROWS = [
    Row(
        nbt.dot,
        np.dot,
        pairs(
            ((4,), (4,)), ((4,), (4, 3)), ((2, 4), (4,)), ((), (3,)), ((2, 3, 4), (4,)), ((2, 4), (3, 4, 5))
        ),
        KINDS,
        bad=UNEQUAL,
    ),
    Row(nbt.outer, np.outer, pairs(((3,), (4,)), ((2, 2), ())), KINDS),
    Row(
        nbt.tensordot,
        np.tensordot,
        pairs(((2, 3, 4), (3, 4, 2)), ((2,), (3,), 0), ((3, 2, 4), (4, 3), ([2, 0], [0, 1]))),
        KINDS,
        bad=[*UNEQUAL, (ValueError, Call([1], [1], 2))],
    ),
    Row(nbt.vecdot, np.vecdot, vectors, KINDS, bad=UNEQUAL),
    Row(
        nbt.linalg.cross,
        np.linalg.cross,
        pairs(((3, 4), (2, 3, 1)), axis=-2),
        KINDS,
        bad=[(ValueError, Call([1, 2], [3, 4]))],
    ),
    Row(
        nbt.einsum, np.einsum, sums, KINDS, bad=[(ValueError, Call(bad, np.ones((2, 3)))) for bad in BAD_SUMS]
    ),
]
