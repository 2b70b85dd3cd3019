import functools

import numpy as np
import scipy.linalg

import nbtensor as nbt
from tests.samples import textbook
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
    """Against the textbook's formula where there is one.

    Factors whose signs are arbitrary are compared with NumPy's, which shows only that ours follow its
    conventions. `tests/ops/test_factorizations.py` checks them against their definitions.
    """
    reference = getattr(textbook, name, None) or getattr(np.linalg, name)
    return Row(getattr(nbt.linalg, name), reference, calls, dtypes, **options)


def lean(function, reference, calls, bad=(), dtypes=("float64", "complex128"), **options):
    """For an op that is composed of others, or that has the same code for each precision."""
    return Row(function, reference, calls, dtypes, bad=bad, halves=False, **options)


def for_each(reference, *cores):
    """SciPy's function over leading axes, for arguments that have so many axes of their own."""

    def run(*arrays, **options):
        ranks = [min(a.ndim, core) for a, core in zip(arrays, cores, strict=True)]
        stack = np.broadcast_shapes(*(a.shape[: a.ndim - n] for a, n in zip(arrays, ranks, strict=True)))
        arrays = [
            np.broadcast_to(a, stack + a.shape[a.ndim - n :]) for a, n in zip(arrays, ranks, strict=True)
        ]
        found = [reference(*(a[k] for a in arrays), **options) for k in np.ndindex(stack)]

        def stacked(parts):
            return np.reshape(parts, stack + np.shape(parts[0]))

        return tuple(map(stacked, zip(*found, strict=True))) if type(found[0]) is tuple else stacked(found)

    return run


def cho_factor(a, linalg=nbt.linalg):
    return linalg.cho_factor(a)[0]


def cho_solve(c, b, lower, linalg=nbt.linalg):
    return linalg.cho_solve((c, lower), b)


def lu_solve(lu, b, trans, linalg=nbt.linalg):
    return linalg.lu_solve((lu, np.array([2, 2, 2], np.int32)), b, trans)


def solve_banded(ab, b, counts, linalg=nbt.linalg):
    return linalg.solve_banded(counts, ab, b)


def multi_dot(*arrays, linalg=nbt.linalg):
    return linalg.multi_dot(arrays)


def in_scipy(function, *cores):
    return for_each(lambda *arrays, **options: function(*arrays, **options, linalg=scipy.linalg), *cores)


def tridiagonal(dl, d, du, b):
    return np.linalg.solve(np.diag(dl, -1) + np.diag(d) + np.diag(du, 1), b)


def eigh_without_phases(x, linalg=nbt.linalg):
    values, vectors = linalg.eigh(x)
    return values, vectors[..., :1, :] * vectors.conj()


def svd_without_phases(x, linalg=nbt.linalg):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return s, u[..., :1, :] * vh.mT


def without_phases(function, calls):
    """Complex vectors have derivatives only through results that are the same for any phase."""
    return Row(function, lambda x: function(x, np.linalg), calls, ("complex128",), halves=False)


def in_parts(function):
    """With real results, which every test of derivatives can take."""

    @functools.wraps(function)
    def run(x):
        found = function(x)
        return tuple(
            part for z in (found if isinstance(found, tuple) else [found]) for part in (z.real, z.imag)
        )

    return run


def rotating(make):
    """With complex eigenvalues and a real one, all far apart."""
    return [Call(make(2, 3, 3) / 8 + np.array([[1, -4, 0], [1, 1, 0], [0, 0, 3]], make.dtype))]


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
        bad=[(np.linalg.LinAlgError, Call(-SINGULAR))],
    ),
    same("eigh", squares(), FLOATS, bad=NOT_SQUARE),
    same("eigh", squares(), ("complex128",), order=0),
    without_phases(eigh_without_phases, lambda make: [Call(dominant(make, 3, 3))]),
    same("eigvalsh", squares()),
    Row(nbt.linalg.eig, as_complex(np.linalg.eig), squares(), INEXACT, 0, NOT_SQUARE),
    lean(in_parts(nbt.linalg.eig), in_parts(np.linalg.eig), rotating),
    Row(nbt.linalg.eigvals, as_complex(np.linalg.eigvals), squares(), INEXACT, 0),
    lean(in_parts(nbt.linalg.eigvals), in_parts(np.linalg.eigvals), rotating),
    same("qr", rectangles(), bad=[(ValueError, Call(SINGULAR, "raw"))]),
    same("qr", rectangles(mode="complete"), order=0),
    same("svd", rectangles(full_matrices=False), FLOATS, bad=[(ValueError, Call([1.0]))]),
    without_phases(svd_without_phases, lambda make: [Call(make(3, 2))]),
    same("svd", rectangles(), order=0),
    same("svdvals", rectangles()),
    same("diagonal", both(rectangles(offset=1), rectangles(offset=-3)), (*FLOATS, "int8")),
    same("trace", rectangles(), (*FLOATS, "int8"), bad=[(ValueError, Call([1.0]))]),
    lean(
        nbt.linalg.solve_triangular,
        for_each(scipy.linalg.solve_triangular, 2, 2),
        lambda make: [
            Call(dominant(make, 2, 2), make(2), trans="C", unit_diagonal=True),
            Call(dominant(make, 2, 7, 7), make(7, 2), lower=True),
        ],
        [
            (np.linalg.LinAlgError, Call(np.zeros((2, 2)), [1, 2])),
            (ValueError, Call(SINGULAR, [1])),
            (TypeError, Call(SINGULAR, [1, 2], "T")),
        ],
    ),
    lean(
        cho_factor,
        lambda a: np.linalg.cholesky(a, upper=True),
        lambda make: [Call(dominant(make, 2, 2))],
        order=0,
    ),
    lean(
        cho_solve,
        in_scipy(cho_solve, 2, 2),
        lambda make: [Call(dominant(make, 2, 2), make(2), lower=False)],
        [(np.linalg.LinAlgError, Call(np.zeros((2, 2)), [1, 2], True))],
    ),
    lean(
        nbt.linalg.lu_factor,
        for_each(scipy.linalg.lu_factor, 2),
        lambda make: [Call(np.roll(dominant(make, 2, 3, 3), 1, -2))],
        [*NOT_SQUARE, (np.linalg.LinAlgError, Call(SINGULAR))],
    ),
    lean(
        lu_solve,
        in_scipy(lu_solve, 2, 2),
        lambda make: [Call(dominant(make, 3, 3), make(3), trans=2)],
        [(np.linalg.LinAlgError, Call(np.zeros((3, 3)), np.ones(3), 0))],
        ("float64",),
    ),
    lean(
        solve_banded,
        in_scipy(solve_banded, 2, 2),
        lambda make: [Call(make(2, 4, 5) / 4 + [[0], [1], [2], [0]], make(5, 2), counts=(2, 1))],
        [
            (np.linalg.LinAlgError, Call(np.zeros((2, 3)), np.ones(3), (0, 1))),
            (ValueError, Call(SINGULAR, [1, 2], (1, 1))),
        ],
    ),
    lean(
        nbt.linalg.solve_tridiagonal,
        tridiagonal,
        lambda make: [Call(make(3), make(4) + 6, make(3), make(4))],
        [(np.linalg.LinAlgError, Call(*np.ones((4, 2)))), (ValueError, Call([1], [1, 2], [1, 2], [1, 2]))],
    ),
    lean(
        nbt.linalg.lstsq,
        for_each(lambda a, b: (*(found := np.linalg.lstsq(a, b))[:2], np.int64(found[2]), found[3]), 2, 2),
        lambda make: [Call(make(2, 4, 2), make(4))],
        [(ValueError, Call(SINGULAR, [1])), (np.linalg.LinAlgError, Call(SINGULAR * np.nan, [1, 2]))],
    ),
    lean(
        nbt.linalg.expm,
        for_each(scipy.linalg.expm, 2),
        lambda make: [Call(make(2, 3, 3) * [[[1.5]], [[0.1]]])],
        NOT_SQUARE,
    ),
    Row(
        nbt.linalg.cond,
        np.linalg.cond,
        lambda make: [Call(make(2, 3, 2)), Call(dominant(make, 3, 3), "fro")],
        ("float64",),
        bad=[(ValueError, Call(SINGULAR, 3)), (np.linalg.LinAlgError, Call(np.ones((2, 3)), 1))],
        halves=False,
    ),
    Row(
        multi_dot,
        lambda *arrays: np.linalg.multi_dot(arrays),
        lambda make: [Call(make(3, 2), make(2, 4), make(4))],
        ("float64",),
        bad=[(ValueError, Call(SINGULAR)), (ValueError, Call(SINGULAR, np.ones(3)))],
        halves=False,
    ),
]
