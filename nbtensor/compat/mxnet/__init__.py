"""MXNet's `nd`, `autograd` and a little of `sym`: ``import nbtensor.compat.mxnet as mx``.

Read `_state` first, which says how an NDArray wraps a tensor, then `autograd`, and then `ndarray/`, whose
files each hold one family of ops.
"""

from nbtensor.compat.mxnet import autograd, base, context, ndarray, random, symbol
from nbtensor.compat.mxnet.base import MXNetError, unsupported
from nbtensor.compat.mxnet.context import Context, cpu, cpu_pinned, current_context, gpu

nd, sym = ndarray, symbol

__all__ = [
    "Context", "MXNetError", "autograd", "base", "context", "cpu", "cpu_pinned", "current_context", "gpu",
    "nd", "ndarray", "random", "sym", "symbol",
]  # fmt: skip

__getattr__ = unsupported("mx")
