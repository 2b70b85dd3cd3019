import scipy.special

from nbtensor import special
from tests.samples.row import Call, Row

POSITIVE, PROBABILITY, WIDE = (0.2, 3), (0.02, 0.98), (-30, 30)
ON_COMPLEX = (TypeError, Call(1j))


def one(make):
    return [Call(make(3, 7))]


def two(make):
    return [Call(make(3, 1), make(7))]


def with_order(make):
    return [Call(2.5, make(3, 7))]


def row(name, calls=one, **options):
    """tests/ops/test_special.py has the other dtypes."""
    return Row(
        getattr(special, name), getattr(scipy.special, name), calls, ("float64",), halves=False, **options
    )


def weighted(make):
    return [Call(make(3, 7), 1), Call(make(3, 7), 0, make(7), True)]


def polygammas(make):
    return [Call(1, make(3, 7))]


ROWS = [
    *(row(name) for name in ("ndtr", "erfcx", "log_expit", "j0", "j1", "i0", "i1")),
    *(row(name, domain=WIDE) for name in ("log_ndtr", "i0e", "i1e")),
    *(row(name, domain=PROBABILITY) for name in ("ndtri", "erfinv", "erfcinv", "logit", "entr")),
    *(row(name, domain=POSITIVE) for name in ("y0", "y1", "k0", "k1", "k0e", "k1e")),
    *(
        row(name, two, domain=POSITIVE)
        for name in ("xlogy", "xlog1py", "beta", "betaln", "gammainc", "gammaincc")
    ),
    *(row(name, with_order, domain=(1, 4)) for name in ("jv", "yv", "iv", "ive", "kv", "kve")),
    row("gamma", domain=POSITIVE, bad=[ON_COMPLEX]),
    row("polygamma", polygammas, domain=POSITIVE),
    row("betainc", lambda make: [Call(make(3, 1), make(7), make(3, 7) / 3)], domain=POSITIVE),
    row("softmax"),
    row("log_softmax"),
    row("logsumexp", weighted, domain=POSITIVE),
]
