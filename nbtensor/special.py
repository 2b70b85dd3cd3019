"""Special functions under SciPy's names. SciPy's own ufuncs call these for tensors, and so keep the graph."""

from nbtensor._ops.arithmetic import cbrt
from nbtensor._ops.exponential import expm1, log1p
from nbtensor._ops.exponential import sigmoid as expit
from nbtensor._ops.special import digamma, erf, erfc
from nbtensor._ops.special import digamma as psi
from nbtensor._ops.special import lgamma as gammaln

__all__ = ["cbrt", "digamma", "erf", "erfc", "expit", "expm1", "gammaln", "log1p", "psi"]
