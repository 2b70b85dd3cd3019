"""Compiling, caching and running kernels. This layer knows nothing of what they compute.

- Writing a kernel: `jit` has the decorators, and `intrinsics`, `lanes`, `byte_lanes`, `byte_intrinsics` and
  `hints` declare what compiled code may call.
- Compiling it: `native` gets machine code from `disk_cache`, or else from the compiler in `direct`.
- Running it: `kernel` packs the arguments, and `launcher` hands the tasks to `thread_pool`, whose workers run
  `scheduler`. `executor` runs a compiled program's whole list of kernels.
- Memory: `buffer_pool` has the results, and `workspace` the local arrays of an `njit` call.
- `cuda` compiles and launches kernels for a GPU.
"""
