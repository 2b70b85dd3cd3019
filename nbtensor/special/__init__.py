"""Special functions under SciPy's names. SciPy's own ufuncs call these for tensors, and so keep the graph."""

from nbtensor._ops.arithmetic import cbrt
from nbtensor._ops.exponential import expm1, log1p
from nbtensor._ops.exponential import sigmoid as expit
from nbtensor._ops.special import digamma, erf, erfc
from nbtensor._ops.special import digamma as psi
from nbtensor._ops.special import lgamma as gammaln
from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor.special._bessel import (
    i0,
    i0e,
    i1,
    i1e,
    iv,
    ive,
    j0,
    j1,
    jv,
    k0,
    k0e,
    k1,
    k1e,
    kv,
    kve,
    y0,
    y1,
    yv,
)
from nbtensor.special._gamma import beta, betaln, gamma, polygamma
from nbtensor.special._incomplete import betainc, gammainc, gammaincc
from nbtensor.special._logarithms import (
    entr,
    log_expit,
    log_softmax,
    logit,
    logsumexp,
    softmax,
    xlog1py,
    xlogy,
)
from nbtensor.special._normal import erfcinv, erfcx, erfinv, log_ndtr, ndtr, ndtri

__all__ = [
    "beta",
    "betainc",
    "betaln",
    "cbrt",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcinv",
    "erfcx",
    "erfinv",
    "expit",
    "expm1",
    "gamma",
    "gammainc",
    "gammaincc",
    "gammaln",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "iv",
    "ive",
    "j0",
    "j1",
    "jv",
    "k0",
    "k0e",
    "k1",
    "k1e",
    "kv",
    "kve",
    "log1p",
    "log_expit",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "softmax",
    "xlog1py",
    "xlogy",
    "y0",
    "y1",
    "yv",
]

_hint_module(globals())
