import numpy as np
from numpy.exceptions import AxisError

import nbtensor as nbt
from tests.samples.row import FLOATS, Call, Row

VECTOR, MATRIX = np.ones(3), np.ones((2, 3))
DOUBLE, COMPLEX = ("float64",), ("float64", "complex128")


def row(function, calls, dtypes=DOUBLE, bad=(), reference=None, **options):
    """The reference is NumPy's function of that name, with a tuple for its list."""
    theirs = reference or getattr(np, function.__name__)

    def expected(*arguments, **named):
        found = theirs(*arguments, **named)
        return tuple(found) if isinstance(found, list) else found

    return Row(function, expected, calls, dtypes, bad=bad, halves=False, **options)


def of_list(name, arranged=list, bad=()):
    """For a function that takes its tensors in a list."""

    def function(*parts):
        return getattr(np if isinstance(parts[0], np.ndarray) else nbt, name)(arranged(parts))

    function.__name__ = name
    return lambda calls: row(function, calls, bad=bad, reference=function)


def select(first, second, x, y):
    return (np if isinstance(x, np.ndarray) else nbt).select([first, second], [x, y], 2)


def on(*shapes, **options):
    return lambda make: [Call(*(make(*shape) for shape in shapes), **options)]


def gappy_pair(make):
    x = make.gappy(19)
    return [Call(x, np.where(np.isnan(x), 1, make.gappy(19)))]


def slid(make):
    return [Call(make(9), make(4), "full"), Call(make(4), make(7), "same"), Call(make(9), make(3), "valid")]


def rising(make, size):
    return np.cumsum(abs(make(size)) + 0.5)


ONE, TWO, POSITIVE = on((19,)), on((2, 9), (9,)), (0.2, 3)
UNEQUAL = [(ValueError, Call(MATRIX, np.ones((3, 2))))]
NOT_REAL, NOT_VECTORS = [(TypeError, Call(1j))], [(ValueError, Call(MATRIX, VECTOR))]
ROWS = [
    row(nbt.exp2, ONE),
    row(nbt.logaddexp2, TWO),
    row(
        nbt.ldexp,
        lambda make: [Call(make(9), make.indices(4, 9))],
        FLOATS,
        [(TypeError, Call(VECTOR, VECTOR))],
    ),
    row(nbt.frexp, ONE, bad=NOT_REAL),
    row(nbt.modf, ONE, bad=NOT_REAL),
    row(nbt.fabs, ONE, bad=NOT_REAL),
    row(nbt.fmax, gappy_pair),
    row(nbt.fmin, gappy_pair),
    row(nbt.fmod, TWO, ("float64", "int8")),
    row(nbt.divmod, TWO),
    row(nbt.float_power, TWO, domain=POSITIVE),
    row(nbt.heaviside, lambda make: [Call(make.indices(2, 9), make(9))]),
    row(nbt.deg2rad, ONE),
    row(nbt.rad2deg, ONE),
    row(nbt.sinc, ONE, domain=(-0.6, 0.6)),
    row(nbt.nan_to_num, lambda make: [Call(make.gappy(19), nan=3)]),
    row(
        select,
        lambda make: [Call(make.mask(9), make.mask(2, 1), make(9), make(2, 9))],
        bad=[(TypeError, Call(VECTOR, VECTOR, nbt.ones(3), 1))],
        reference=select,
    ),
    row(nbt.convolve, slid, COMPLEX, [*NOT_VECTORS, (ValueError, Call(VECTOR, VECTOR, "wrap"))]),
    row(nbt.correlate, lambda make: slid(make)[1:], bad=[*NOT_VECTORS, (ValueError, Call(VECTOR, []))]),
    row(
        nbt.sliding_window_view,
        lambda make: [Call(make(9), 3), Call(make(4, 5), (2, 4), (0, -1))],
        bad=[(ValueError, Call(VECTOR, 4)), (ValueError, Call(MATRIX, 2))],
        reference=np.lib.stride_tricks.sliding_window_view,
    ),
    row(
        nbt.gradient,
        lambda make: [Call(make(4, 5), 0.5, rising(make, 5), edge_order=2)],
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
        bad=[*UNEQUAL, (ValueError, Call(VECTOR, aweights=-VECTOR))],
        domain=POSITIVE,
    ),
    row(nbt.corrcoef, on((5, 3), rowvar=False), bad=UNEQUAL),
    row(nbt.percentile, lambda make: [Call(make(3, 5), 30, 1)], bad=[(ValueError, Call(VECTOR, 101))]),
    row(nbt.nanpercentile, lambda make: [Call(make.gappy(9), 30)]),
    row(nbt.polyval, on((3,), (5,)), bad=[(ValueError, Call(1.0, VECTOR))]),
    row(nbt.kron, on((2, 3), (2,))),
    row(nbt.inner, on((2, 3), (4, 3)), bad=UNEQUAL),
    row(nbt.vdot, on((2, 3), (6,)), COMPLEX, NOT_VECTORS),
    row(nbt.cross, on((3, 2), (2, 3), axisa=0, axisc=0), bad=UNEQUAL),
    row(nbt.trace, on((3, 4, 2), offset=1), bad=[(ValueError, Call(VECTOR))]),
    row(nbt.diagonal, on((3, 2, 4), axis2=2), bad=[(ValueError, Call(MATRIX, 0, 1, 1))]),
    row(nbt.linspace, on((3,), (), num=4, axis=1), bad=[*UNEQUAL, (ValueError, Call(0, 1, -1))]),
    row(nbt.logspace, on((), (), num=4, base=2)),
    row(nbt.geomspace, on((), (2,), num=4), bad=[(ValueError, Call(np.zeros(2), 1))], domain=POSITIVE),
    row(nbt.ravel, on((2, 3))),
    row(nbt.flipud, on((2, 3))),
    row(nbt.fliplr, on((2, 3)), bad=[(ValueError, Call(VECTOR))]),
    row(nbt.rot90, on((2, 3), k=-1), bad=[(AxisError, Call(VECTOR))]),
    row(nbt.atleast_1d, on(())),
    row(nbt.atleast_2d, on((3,))),
    row(nbt.atleast_3d, on((3,), (2, 3))),
    row(nbt.append, on((2, 3), (2,))),
    of_list("vstack", bad=UNEQUAL)(on((2, 3), (3,))),
    of_list("hstack", bad=UNEQUAL)(on((2, 3), (2, 1))),
    of_list("dstack")(on((3,), (1, 3))),
    of_list("column_stack")(on((2, 3), (2,))),
    of_list("block", lambda parts: [[*parts], [*parts[::-1]]], UNEQUAL)(on((2, 2), (2, 1))),
    row(nbt.array_split, lambda make: [Call(make(5), 3)], bad=[(ValueError, Call(VECTOR, 0))]),
    row(nbt.hsplit, lambda make: [Call(make(2, 4), 2)], bad=[(ValueError, Call(MATRIX, 2))]),
    row(nbt.vsplit, lambda make: [Call(make(3, 2), [1])], bad=[(ValueError, Call(VECTOR, 1))]),
    row(nbt.dsplit, lambda make: [Call(make(1, 2, 2), 2)], bad=[(ValueError, Call(MATRIX, 1))]),
]
