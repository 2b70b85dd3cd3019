"""`nbt.linalg`, apart from its norms and products.

On the CPU most of these ops call LAPACK, as NumPy and SciPy do, so their references are the formulas in
`textbook.py`. The exceptions are `qr`, `svd`, `eigh`, `eig` and `eigvals`, whose signs or order are
arbitrary. Comparing those with NumPy shows only that we follow its conventions, so
`tests/ops/test_factorizations.py` checks them against their definitions.
"""

import functools

import numpy as np
import scipy.linalg

import nbtensor as nbt
from tests.samples import textbook
from tests.samples.row import FLOATS, INEXACT, Call, Row

NOT_SQUARE = [(np.linalg.LinAlgError, Call(np.ones((2, 3)))), (ValueError, Call(np.ones(2)))]
SINGULAR = np.ones((2, 2))
PIVOTS = (2, 2, 2)


def dominant(make, *shape):
    """Return well-conditioned matrices with distinct eigenvalues, positive definite by either triangle."""
    return (make(*shape) / 4 + np.diag(2 + 2 * np.arange(shape[-1]))).astype(make.dtype)


def square_calls(*arguments, **options):
    return lambda make: [Call(dominant(make, *shape), *arguments, **options) for shape in [(1, 1), (2, 3, 3)]]


def rectangular_calls(**options):
    return lambda make: [Call(make(*shape), **options) for shape in [(3, 3), (2, 4, 2), (2, 4)]]


def joined(first, second):
    return lambda make: first(make) + second(make)


def solve_calls(make):
    return [
        Call(dominant(make, *a), make(*b))
        for a, b in [((3, 3), (3,)), ((2, 3, 3), (3,)), ((3, 3), (2, 3, 4))]
    ]


def as_complex(reference):
    """Wrap `reference` to return complex numbers, as our `eig` does even where all are real."""

    def run(x):
        result = reference(x)
        parts = result if isinstance(result, tuple) else [result]
        return tuple(part.astype(np.promote_types(x.dtype, np.complex64)) for part in parts)

    return run


def row(name, calls, dtypes=INEXACT, **options):
    """Return the row of `nbt.linalg.<name>`, against `textbook.<name>` if there is one, or else NumPy."""
    reference = getattr(textbook, name, None) or getattr(np.linalg, name)
    return Row(getattr(nbt.linalg, name), reference, calls, dtypes, **options)


def double_row(function, reference, calls, bad=(), dtypes=("float64", "complex128"), **options):
    """Return a row in double precision only, for an op that is composite, or alike in every precision."""
    return Row(function, reference, calls, dtypes, bad=bad, halves=False, **options)


def for_each(reference, *core_ranks):
    """Map `reference` over broadcast batch axes. Each argument has at most its `core_ranks` other axes."""

    def run(*arrays, **options):
        ranks = [min(a.ndim, core) for a, core in zip(arrays, core_ranks, strict=True)]
        stack = np.broadcast_shapes(*(a.shape[: a.ndim - n] for a, n in zip(arrays, ranks, strict=True)))
        arrays = [
            np.broadcast_to(a, stack + a.shape[a.ndim - n :]) for a, n in zip(arrays, ranks, strict=True)
        ]
        result = [reference(*(a[k] for a in arrays), **options) for k in np.ndindex(stack)]

        def stacked(parts):
            return np.reshape(parts, stack + np.shape(parts[0]))

        return tuple(map(stacked, zip(*result, strict=True))) if type(result[0]) is tuple else stacked(result)

    return run


# A row's arrays must be positional arguments, so these functions unpack the ops' tuples and lists.
def cho_factor(a):
    return nbt.linalg.cho_factor(a)[0]


def cho_solve(c, b, lower):
    return nbt.linalg.cho_solve((c, lower), b)


def lu_solve(lu, b, trans):
    return nbt.linalg.lu_solve((lu, np.array(PIVOTS, np.int32)), b, trans)


def solve_banded(ab, b, counts):
    return nbt.linalg.solve_banded(counts, ab, b)


def multi_dot(*arrays):
    return nbt.linalg.multi_dot(arrays)


def eigh_without_phases(x, linalg=nbt.linalg):
    values, vectors = linalg.eigh(x)
    return values, vectors[..., :1, :] * vectors.conj()


def svd_without_phases(x, linalg=nbt.linalg):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return s, u[..., :1, :] * vh.mT


def phase_free_row(function, calls):
    """A complex vector's phase is arbitrary, so only results that cancel it have derivatives."""
    return Row(function, lambda x: function(x, np.linalg), calls, ("complex128",), halves=False)


def as_real_parts(function):
    """Wrap `function` to return real and imaginary parts, which every test of derivatives accepts."""

    @functools.wraps(function)
    def run(x):
        result = function(x)
        results = result if isinstance(result, tuple) else [result]
        return tuple(part for z in results for part in (z.real, z.imag))

    return run


def complex_eigenvalue_calls(make):
    """Matrices with two complex eigenvalues and a real one, all far apart."""
    return [Call(make(2, 3, 3) / 8 + np.array([[1, -4, 0], [1, 1, 0], [0, 0, 3]], make.dtype))]


ROWS = [
    row(
        "solve",
        solve_calls,
        bad=[(np.linalg.LinAlgError, Call(SINGULAR, [1, 2])), (ValueError, Call(SINGULAR, [1]))],
    ),
    row("inv", square_calls(), bad=[*NOT_SQUARE, (np.linalg.LinAlgError, Call(SINGULAR))]),
    row(
        "matrix_power",
        lambda make: [Call(make(2, 3, 3), n) for n in (1, 2, 5)],
        bad=[(TypeError, Call(SINGULAR, 0.5))],
        domain=(-1, 1),
    ),
    row("matrix_power", joined(square_calls(0), square_calls(-2)), order=0),
    row("det", square_calls(), bad=NOT_SQUARE),
    row("slogdet", square_calls(), bad=NOT_SQUARE),
    row("matrix_rank", lambda make: [Call(make(2, 4, 3)), Call(make(3, 1).repeat(3, 1))], order=0),
    row("pinv", rectangular_calls()),
    row(
        "cholesky",
        joined(square_calls(), square_calls(upper=True)),
        bad=[(np.linalg.LinAlgError, Call(-SINGULAR))],
    ),
    row("eigh", square_calls(), FLOATS, bad=NOT_SQUARE),
    row("eigh", square_calls(), ("complex128",), order=0),
    phase_free_row(eigh_without_phases, lambda make: [Call(dominant(make, 3, 3))]),
    row("eigvalsh", square_calls()),
    Row(nbt.linalg.eig, as_complex(np.linalg.eig), square_calls(), INEXACT, order=0, bad=NOT_SQUARE),
    double_row(as_real_parts(nbt.linalg.eig), as_real_parts(np.linalg.eig), complex_eigenvalue_calls),
    Row(nbt.linalg.eigvals, as_complex(np.linalg.eigvals), square_calls(), INEXACT, order=0),
    double_row(as_real_parts(nbt.linalg.eigvals), as_real_parts(np.linalg.eigvals), complex_eigenvalue_calls),
    row("qr", rectangular_calls(), bad=[(ValueError, Call(SINGULAR, "raw"))]),
    row("qr", rectangular_calls(mode="complete"), order=0),
    row("svd", rectangular_calls(full_matrices=False), FLOATS, bad=[(ValueError, Call([1.0]))]),
    phase_free_row(svd_without_phases, lambda make: [Call(make(3, 2))]),
    row("svd", rectangular_calls(), order=0),
    row("svdvals", rectangular_calls()),
    row("diagonal", joined(rectangular_calls(offset=1), rectangular_calls(offset=-3)), (*FLOATS, "int8")),
    row("trace", rectangular_calls(), (*FLOATS, "int8"), bad=[(ValueError, Call([1.0]))]),
    double_row(
        nbt.linalg.solve_triangular,
        for_each(textbook.solve_triangular, 2, 2),
        lambda make: [
            Call(dominant(make, 2, 2), make(2), trans="C", unit_diagonal=True),
            Call(dominant(make, 2, 7, 7), make(7, 2), lower=True),
        ],
        bad=[
            (np.linalg.LinAlgError, Call(np.zeros((2, 2)), [1, 2])),
            (ValueError, Call(SINGULAR, [1])),
            (TypeError, Call(SINGULAR, [1, 2], "T")),
        ],
    ),
    double_row(
        cho_factor,
        functools.partial(textbook.cholesky, upper=True),
        lambda make: [Call(dominant(make, 2, 2))],
        order=0,
    ),
    double_row(
        cho_solve,
        textbook.cho_solve,
        lambda make: [Call(dominant(make, 2, 2), make(2), lower=False)],
        bad=[(np.linalg.LinAlgError, Call(np.zeros((2, 2)), [1, 2], True))],
    ),
    double_row(
        nbt.linalg.lu_factor,
        for_each(textbook.lu_factor, 2),
        lambda make: [Call(np.roll(dominant(make, 2, 3, 3), 1, -2))],
        bad=[*NOT_SQUARE, (np.linalg.LinAlgError, Call(SINGULAR))],
    ),
    double_row(
        lu_solve,
        functools.partial(textbook.lu_solve, pivots=PIVOTS),
        lambda make: [Call(dominant(make, 3, 3), make(3), trans=2)],
        bad=[(np.linalg.LinAlgError, Call(np.zeros((3, 3)), np.ones(3), 0))],
        dtypes=("float64",),
    ),
    double_row(
        solve_banded,
        for_each(textbook.solve_banded, 2, 2),
        lambda make: [Call(make(2, 4, 5) / 4 + [[0], [1], [2], [0]], make(5, 2), counts=(2, 1))],
        bad=[
            (np.linalg.LinAlgError, Call(np.zeros((2, 3)), np.ones(3), (0, 1))),
            (ValueError, Call(SINGULAR, [1, 2], (1, 1))),
        ],
    ),
    double_row(
        nbt.linalg.solve_tridiagonal,
        textbook.solve_tridiagonal,
        lambda make: [Call(make(3), make(4) + 6, make(3), make(4))],
        bad=[
            (np.linalg.LinAlgError, Call(*np.ones((4, 2)))),
            (ValueError, Call([1], [1, 2], [1, 2], [1, 2])),
        ],
    ),
    double_row(
        nbt.linalg.lstsq,
        for_each(textbook.lstsq, 2, 2),
        lambda make: [Call(make(2, 4, 2), make(4))],
        bad=[(ValueError, Call(SINGULAR, [1])), (np.linalg.LinAlgError, Call(SINGULAR * np.nan, [1, 2]))],
    ),
    double_row(
        nbt.linalg.expm,
        for_each(scipy.linalg.expm, 2),
        lambda make: [Call(make(2, 3, 3) * [[[1.5]], [[0.1]]])],
        bad=NOT_SQUARE,
    ),
    Row(
        nbt.linalg.cond,
        textbook.cond,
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
