"""The same as `mx.nd.random`."""

from nbtensor.compat.mxnet.base import unsupported
from nbtensor.compat.mxnet.ndarray.random import normal, randint, randn, seed, shuffle, uniform

__all__ = ["normal", "randint", "randn", "seed", "shuffle", "uniform"]

__getattr__ = unsupported("mx.random")
