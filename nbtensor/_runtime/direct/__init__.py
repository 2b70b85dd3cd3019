"""The direct compiler: from Python syntax straight to LLVM IR, for code whose types follow from its text.

Numba spends seconds on importing itself and on inferring types. Here each expression is typed as it is read,
by Numba's rules. A value may be a SIMD vector, so the same scalar maths serves loops with explicit vectors,
loops that LLVM vectorizes, and Numba's CUDA kernels.

`translator` reads statements, with `expressions` and `joins`, and writes instructions through `emitter`.
`builtins` and its namesakes implement the intrinsics. `compiler` or `vectorizer` then makes machine code.
"""

from nbtensor._runtime.direct import lane_builtins, packing_builtins, tile_builtins  # noqa: F401 (they register)
