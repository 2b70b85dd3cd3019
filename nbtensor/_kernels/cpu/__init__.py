"""The CPU target. Ops reach its modules as attributes, so another target needs only the same names."""

from nbtensor._kernels.cpu import (
    elementwise,
    index,
    mask,
    matmul,
    norm,
    quantize,
    scan,
    softmax,
    sort,
    statistics,
    top_k,
    tuning,
)

__all__ = [
    "elementwise",
    "index",
    "mask",
    "matmul",
    "norm",
    "quantize",
    "scan",
    "softmax",
    "sort",
    "statistics",
    "top_k",
    "tuning",
]
