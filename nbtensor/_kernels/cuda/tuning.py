"""Sizes at which the CUDA kernels change strategy. They are reasoned from an H100's figures, not measured.

None depends on the card, so every card takes each sum in the same order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

# Below this many elements a launch costs more than its work, so one general kernel serves every layout,
# and spares a compile for each.
small_size = 1 << 15

# Blocks that work is cut into where it has too few of its own: a few times what a large card runs at once.
enough_blocks = 4096

# Threads that keep a large card busy. With fewer elements than this, each gets a thread of its own.
busy_threads = 1 << 17

# Rows up to this long are sorted with positions of 32 bits, which move faster.
narrow_positions = 2**31 - 1

# Blocks of attention that fill a large card. With fewer, the keys are cut into segments.
attention_blocks = 256

# Elements of an image that a convolution unfolds at a time.
unfolded = 1 << 25

# Elements of a matrix of halves that are widened at a time, for a product with wider floats.
widened = 1 << 25

_planners: list[Any] = []


def planner(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cache what `function` works out from layouts and these sizes."""
    _planners.append(functools.lru_cache(maxsize=512)(function))
    return _planners[-1]


def forget_plans() -> None:
    """Call this after changing a size."""
    for cached in _planners:
        cached.cache_clear()


def parts(count: int, size: int) -> int:
    """How many parts of `size` it takes to hold `count`."""
    return -(-count // size)


def bits_for(count: int) -> int:
    """The exponent of the least power of two that reaches `count`."""
    return max(0, count - 1).bit_length()
