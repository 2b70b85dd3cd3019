"""NumPy's less common functions, which are mostly composed of other ops and so need fewer samples."""

import numpy as np
from numpy.exceptions import AxisError

import nbtensor as nbt
from tests.samples.row import DOUBLE, FLOATS, Call, Row

VECTOR, MATRIX = np.ones(3), np.ones((2, 3))


def row(function, calls, dtypes=("float64",), bad=(), reference=None, **options):
    """Return a row whose default reference is NumPy's function of that name. Its lists become tuples."""
    theirs = reference or getattr(np, function.__name__)

    def expected(*arguments, **named):
        result = theirs(*arguments, **named)
        return tuple(result) if isinstance(result, list) else result

    return Row(function, expected, calls, dtypes, bad=bad, halves=False, **options)


def list_row(name, calls, arrange=list, bad=()):
    """Return the row of a function that takes a list, which `arrange` makes from the call's arrays."""

    def function(*parts):
        return getattr(np if isinstance(parts[0], np.ndarray) else nbt, name)(arrange(parts))

    function.__name__ = name
    return row(function, calls, bad=bad, reference=function)


def select(first, second, x, y):
    return (np if isinstance(x, np.ndarray) else nbt).select([first, second], [x, y], 2)


def with_shapes(*shapes, **options):
    """Make one call, on a random array of each shape."""
    return lambda make: [Call(*(make(*shape) for shape in shapes), **options)]


def fmax_calls(make):
    """Each operand has NaN, but never where the other does."""
    x = make.with_nans(19)
    return [Call(x, np.where(np.isnan(x), 1, make.with_nans(19)))]


def convolve_calls(make):
    return [Call(make(9), make(4), "full"), Call(make(4), make(7), "same"), Call(make(9), make(3), "valid")]


def increasing(make, size):
    return np.cumsum(abs(make(size)) + 0.5)


UNARY, BINARY, POSITIVE = with_shapes((19,)), with_shapes((2, 9), (9,)), (0.2, 3)
MISMATCH = [(ValueError, Call(MATRIX, np.ones((3, 2))))]
NOT_REAL, NOT_VECTORS = [(TypeError, Call(1j))], [(ValueError, Call(MATRIX, VECTOR))]
ROWS = [
    row(nbt.exp2, UNARY),
    row(nbt.logaddexp2, BINARY),
    row(
        nbt.ldexp,
        lambda make: [Call(make(9), make.indices(4, 9))],
        FLOATS,
        bad=[(TypeError, Call(VECTOR, VECTOR))],
    ),
    row(nbt.frexp, UNARY, bad=NOT_REAL),
    row(nbt.modf, UNARY, bad=NOT_REAL),
    row(nbt.fabs, UNARY, bad=NOT_REAL),
    row(nbt.fmax, fmax_calls),
    row(nbt.fmin, fmax_calls),
    row(nbt.fmod, BINARY, ("float64", "int8")),
    row(nbt.divmod, BINARY),
    row(nbt.float_power, BINARY, domain=POSITIVE),
    row(nbt.heaviside, lambda make: [Call(make.indices(2, 9), make(9))]),
    row(nbt.deg2rad, UNARY),
    row(nbt.rad2deg, UNARY),
    row(nbt.sinc, UNARY, domain=(-0.6, 0.6)),
    row(nbt.nan_to_num, lambda make: [Call(make.with_nans(19), nan=3)]),
    row(
        select,
        lambda make: [Call(make.mask(9), make.mask(2, 1), make(9), make(2, 9))],
        bad=[(TypeError, Call(VECTOR, VECTOR, nbt.ones(3), 1))],
        reference=select,
    ),
    row(nbt.convolve, convolve_calls, DOUBLE, bad=[*NOT_VECTORS, (ValueError, Call(VECTOR, VECTOR, "wrap"))]),
    row(
        nbt.correlate,
        lambda make: convolve_calls(make)[1:],
        bad=[*NOT_VECTORS, (ValueError, Call(VECTOR, []))],
    ),
    row(
        nbt.sliding_window_view,
        lambda make: [Call(make(9), 3), Call(make(4, 5), (2, 4), (0, -1))],
        bad=[(ValueError, Call(VECTOR, 4)), (ValueError, Call(MATRIX, 2))],
        reference=np.lib.stride_tricks.sliding_window_view,
    ),
    row(
        nbt.gradient,
        lambda make: [Call(make(4, 5), 0.5, increasing(make, 5), edge_order=2)],
        bad=[(ValueError, Call(MATRIX, edge_order=2)), (TypeError, Call(MATRIX, VECTOR))],
    ),
    row(
        nbt.average,
        lambda make: [Call(make(3, 4), 0, make(3), True)],
        bad=[(ZeroDivisionError, Call(VECTOR, 0, np.zeros(3))), (TypeError, Call(MATRIX, None, VECTOR))],
        domain=POSITIVE,
    ),
    row(
        nbt.cov,
        lambda make: [Call(make(2, 5), make(5), True, False, None, [1, 2, 1, 3, 1], make(5))],
        bad=[*MISMATCH, (ValueError, Call(VECTOR, aweights=-VECTOR))],
        domain=POSITIVE,
    ),
    row(nbt.corrcoef, with_shapes((5, 3), rowvar=False), bad=MISMATCH),
    row(nbt.percentile, lambda make: [Call(make(3, 5), 30, 1)], bad=[(ValueError, Call(VECTOR, 101))]),
    row(nbt.nanpercentile, lambda make: [Call(make.with_nans(9), 30)]),
    row(nbt.polyval, with_shapes((3,), (5,)), bad=[(ValueError, Call(1.0, VECTOR))]),
    row(nbt.kron, with_shapes((2, 3), (2,))),
    row(nbt.inner, with_shapes((2, 3), (4, 3)), bad=MISMATCH),
    row(nbt.vdot, with_shapes((2, 3), (6,)), DOUBLE, bad=NOT_VECTORS),
    row(nbt.cross, with_shapes((3, 2), (2, 3), axisa=0, axisc=0), bad=MISMATCH),
    row(nbt.trace, with_shapes((3, 4, 2), offset=1), bad=[(ValueError, Call(VECTOR))]),
    row(nbt.diagonal, with_shapes((3, 2, 4), axis2=2), bad=[(ValueError, Call(MATRIX, 0, 1, 1))]),
    row(nbt.linspace, with_shapes((3,), (), num=4, axis=1), bad=[*MISMATCH, (ValueError, Call(0, 1, -1))]),
    row(nbt.logspace, with_shapes((), (), num=4, base=2)),
    row(
        nbt.geomspace, with_shapes((), (2,), num=4), bad=[(ValueError, Call(np.zeros(2), 1))], domain=POSITIVE
    ),
    row(nbt.ravel, with_shapes((2, 3))),
    row(nbt.flipud, with_shapes((2, 3))),
    row(nbt.fliplr, with_shapes((2, 3)), bad=[(ValueError, Call(VECTOR))]),
    row(nbt.rot90, with_shapes((2, 3), k=-1), bad=[(AxisError, Call(VECTOR))]),
    row(nbt.atleast_1d, with_shapes(())),
    row(nbt.atleast_2d, with_shapes((3,))),
    row(nbt.atleast_3d, with_shapes((3,), (2, 3))),
    row(nbt.append, with_shapes((2, 3), (2,))),
    list_row("vstack", with_shapes((2, 3), (3,)), bad=MISMATCH),
    list_row("hstack", with_shapes((2, 3), (2, 1)), bad=MISMATCH),
    list_row("dstack", with_shapes((3,), (1, 3))),
    list_row("column_stack", with_shapes((2, 3), (2,))),
    list_row("block", with_shapes((2, 2), (2, 1)), lambda parts: [[*parts], [*parts[::-1]]], bad=MISMATCH),
    row(nbt.array_split, lambda make: [Call(make(5), 3)], bad=[(ValueError, Call(VECTOR, 0))]),
    row(nbt.hsplit, lambda make: [Call(make(2, 4), 2)], bad=[(ValueError, Call(MATRIX, 2))]),
    row(nbt.vsplit, lambda make: [Call(make(3, 2), [1])], bad=[(ValueError, Call(VECTOR, 1))]),
    row(nbt.dsplit, lambda make: [Call(make(1, 2, 2), 2)], bad=[(ValueError, Call(MATRIX, 1))]),
]
