import numpy as np

import nbtensor as nbt
from tests.samples.row import FLOATS, INEXACT, Call, Row

NOT_SQUARE = [(np.linalg.LinAlgError, Call(np.ones((2, 3)))), (ValueError, Call(np.ones(2)))]
SINGULAR = np.ones((2, 2))


def dominant(make, *shape):
    """Well conditioned, with distinct eigenvalues, and positive definite by either triangle."""
    return (make(*shape) / 4 + np.diag(2 + 2 * np.arange(shape[-1]))).astype(make.dtype)


def squares(*arguments, **options):
    return lambda make: [Call(dominant(make, *shape), *arguments, **options) for shape in [(1, 1), (2, 3, 3)]]


def rectangles(**options):
    return lambda make: [Call(make(*shape), **options) for shape in [(3, 3), (2, 4, 2), (2, 4)]]


def both(first, second):
    return lambda make: first(make) + second(make)


def systems(make):
    return [
        Call(dominant(make, *a), make(*b))
        for a, b in [((3, 3), (3,)), ((2, 3, 3), (3,)), ((3, 3), (2, 3, 4))]
    ]


def as_complex(reference):
    def run(x):
        found = reference(x)
        parts = found if isinstance(found, tuple) else [found]
        return tuple(part.astype(np.promote_types(x.dtype, np.complex64)) for part in parts)

    return run


def same(name, calls, dtypes=INEXACT, **options):
    return Row(getattr(nbt.linalg, name), getattr(np.linalg, name), calls, dtypes, **options)


ROWS = [
    same(
        "solve",
        systems,
        bad=[(np.linalg.LinAlgError, Call(SINGULAR, [1, 2])), (ValueError, Call(SINGULAR, [1]))],
    ),
    same("inv", squares(), bad=[*NOT_SQUARE, (np.linalg.LinAlgError, Call(SINGULAR))]),
    same(
        "matrix_power",
        lambda make: [Call(make(2, 3, 3), n) for n in (1, 2, 5)],
        bad=[(TypeError, Call(SINGULAR, 0.5))],
        domain=(-1, 1),
    ),
    same("matrix_power", both(squares(0), squares(-2)), order=0),
    same("det", squares(), bad=NOT_SQUARE),
    same("slogdet", squares(), bad=NOT_SQUARE),
    same("matrix_rank", lambda make: [Call(make(2, 4, 3)), Call(make(3, 1).repeat(3, 1))], order=0),
    same("pinv", rectangles()),
    same(
        "cholesky",
        both(squares(), squares(upper=True)),
        FLOATS,
        bad=[(np.linalg.LinAlgError, Call(-SINGULAR))],
    ),
    same("eigh", squares(), bad=NOT_SQUARE),
    same("eigvalsh", squares()),
    Row(nbt.linalg.eig, as_complex(np.linalg.eig), squares(), INEXACT, 0, NOT_SQUARE),
    Row(nbt.linalg.eigvals, as_complex(np.linalg.eigvals), squares(), INEXACT, 0),
    same("qr", rectangles(), bad=[(ValueError, Call(SINGULAR, "raw"))]),
    same("qr", rectangles(mode="complete"), order=0),
    same("svd", rectangles(full_matrices=False), bad=[(ValueError, Call([1.0]))]),
    same("svd", rectangles(), order=0),
    same("svdvals", rectangles()),
    same("diagonal", both(rectangles(offset=1), rectangles(offset=-3)), (*FLOATS, "int8")),
    same("trace", rectangles(), (*FLOATS, "int8"), bad=[(ValueError, Call([1.0]))]),
]
