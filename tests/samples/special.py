"""Special functions, against SciPy.

Some of them call SciPy's own loops: the Bessel functions `j0`, `j1`, `y0` and `y1` and those that take an
order, `polygamma`, and the incomplete gamma and beta functions. Their rows test broadcasting, layouts and
derivatives, but not the values. `test_special.py` and `test_incomplete_values.py`, in `tests/ops`, compare
those with mpmath, and the first has the other dtypes.
"""

import scipy.special

from nbtensor import special
from tests.samples.row import Call, Row

POSITIVE, PROBABILITY, WIDE = (0.2, 3), (0.02, 0.98), (-30, 30)
ON_COMPLEX = (TypeError, Call(1j))


def unary_calls(make):
    return [Call(make(3, 7))]


def binary_calls(make):
    return [Call(make(3, 1), make(7))]


def bessel_calls(make):
    return [Call(2.5, make(3, 7))]


def row(name, calls=unary_calls, **options):
    """Return the row of `special.<name>`, in float64 only."""
    return Row(
        getattr(special, name), getattr(scipy.special, name), calls, ("float64",), halves=False, **options
    )


def logsumexp_calls(make):
    return [Call(make(3, 7), 1), Call(make(3, 7), 0, make(7), True)]


def polygamma_calls(make):
    return [Call(1, make(3, 7))]


ROWS = [
    *(row(name) for name in ("ndtr", "erfcx", "log_expit", "j0", "j1", "i0", "i1")),
    *(row(name, domain=WIDE) for name in ("log_ndtr", "i0e", "i1e")),
    *(row(name, domain=PROBABILITY) for name in ("ndtri", "erfinv", "erfcinv", "logit", "entr")),
    *(row(name, domain=POSITIVE) for name in ("y0", "y1", "k0", "k1", "k0e", "k1e")),
    *(
        row(name, binary_calls, domain=POSITIVE)
        for name in ("xlogy", "xlog1py", "beta", "betaln", "gammainc", "gammaincc")
    ),
    *(row(name, bessel_calls, domain=(1, 4)) for name in ("jv", "yv", "iv", "ive", "kv", "kve")),
    row("gamma", domain=POSITIVE, bad=[ON_COMPLEX]),
    row("polygamma", polygamma_calls, domain=POSITIVE),
    row("betainc", lambda make: [Call(make(3, 1), make(7), make(3, 7) / 3)], domain=POSITIVE),
    row("softmax"),
    row("log_softmax"),
    row("logsumexp", logsumexp_calls, domain=POSITIVE),
]
