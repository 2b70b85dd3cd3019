"""Just enough of `mx.sym` for `mx.nd.CachedOp`: variables, five layers, and arithmetic."""

from nbtensor.compat.mxnet.base import unsupported
from nbtensor.compat.mxnet.ndarray._symbols import (
    Activation,
    Convolution,
    FullyConnected,
    LeakyReLU,
    Pooling,
    Symbol,
    Variable,
    var,
)

__all__ = ["Activation", "Convolution", "FullyConnected", "LeakyReLU", "Pooling", "Symbol", "Variable", "var"]

__getattr__ = unsupported("mx.sym")
