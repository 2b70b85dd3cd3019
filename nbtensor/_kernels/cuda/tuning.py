"""Sizes at which the CUDA kernels change strategy. They are estimated from an H100's specs, not measured.

None depends on the GPU in use, so every GPU takes each sum in the same order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

# Below this many elements a launch costs more than its work, so one general kernel serves every layout,
# and spares a compile for each.
small_size = 1 << 15

# The number of blocks to aim for when splitting work into segments: a few times what a large GPU runs at
# once.
enough_blocks = 4096

# The threads that keep a large GPU busy. With fewer elements than this, each gets a thread of its own.
busy_threads = 1 << 17

# Rows up to this long are sorted with positions of 32 bits, which move faster.
narrow_positions = 2**31 - 1

# The blocks of attention that fill a large GPU. With fewer, the keys are split into segments.
attention_blocks = 256

# The elements in one chunk of a convolution's im2col buffer. More means fewer launches, but more memory.
im2col_elements = 1 << 25

# The elements of a half-precision matrix that are upcast at a time, for a product with wider floats. More
# means fewer launches, but more memory.
upcast_elements = 1 << 25

_planners: list[Any] = []


def planner(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cache a function of layouts and of these sizes, until `forget_plans`."""
    _planners.append(functools.lru_cache(maxsize=512)(function))
    return _planners[-1]


def forget_plans() -> None:
    """Clear the cached plans. Call this after changing a size."""
    for cached in _planners:
        cached.cache_clear()


def ceil_div(count: int, size: int) -> int:
    """`count / size`, rounded up."""
    return -(-count // size)


def ceil_log2(count: int) -> int:
    """The exponent of the smallest power of two that is at least `count`."""
    return max(0, count - 1).bit_length()
