"""Compiling Python straight to LLVM IR, for code whose types follow from its text.

Numba spends seconds on importing itself and on inferring types. Here each expression is typed as it is read,
by Numba's rules. A value may be a vector of lanes, so the same scalar maths serves loops in explicit vectors,
those that LLVM vectorizes, and Numba's CUDA kernels.
"""

from nbtensor._runtime.direct import lane_builtins, packing_builtins, tile_builtins  # noqa: F401 (they register)
