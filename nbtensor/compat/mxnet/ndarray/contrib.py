"""`isfinite`, `isinf` and `isnan` from `mx.nd.contrib`."""

from nbtensor.compat.mxnet.base import unsupported
from nbtensor.compat.mxnet.ndarray._unary import isfinite, isinf, isnan

__all__ = ["isfinite", "isinf", "isnan"]

__getattr__ = unsupported("mx.nd.contrib")
