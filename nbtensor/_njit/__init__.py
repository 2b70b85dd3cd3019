"""The back end of `njit`: an IR of loops over flat buffers, its derivatives, and its machine code.

`_frontend/typed` translates Python into this IR. Read the files in this order:

1. The IR. `program` defines it, `builder` emits it, `analysis` queries it, and `rewriting` copies it, which
   every pass builds on. `scalar_ops`, `formulas` and `maths` supply the arithmetic and its derivative rules.
2. Differentiation. `tangents` is forward mode. `adjoint` is reverse mode, with the help of `augmented` (its
   forward sweep), `cotangents` (its arithmetic), `saving` (what to save or recompute), `stack` (where saved
   values go) and `checkpoints`.
3. Parallel loops. `dependences` finds conflicts between iterations, `chunking` splits the loops, and
   `launches` turns the chunks into tasks or GPU kernels. `batching` builds such a loop for `vmap`.
4. Code generation. `versioning` removes bounds checks from inner loops, `codegen` writes the source, and
   `executable` compiles it.
5. Running. `memory` and `gpu_memory` hold the memory of one call, which machine code asks for through
   `callback`. `routine` drives the passes and runs the result on arrays, and `op` makes it an op on tensors.
"""
