"""`fuse`: compiling a traced graph to a native program, and caching that program behind guards.

Read these in the order of a first call:

1. `fuse` tries the cached replays, and on a cache miss traces the function with `nbtensor._graph`.
2. `guards` finds what the function can read, and `guard_code` writes the checks on it.
3. `storage` chooses which symbols get memory, and `schedule` orders those into `fusion_group`s.
4. `lowering` turns each group into a loop nest, and `patterns` does so only once for equal groups.
5. `commands` lists the launches, and `program` places their buffers and makes them callable.
6. `replay` generates the one function that later calls run: the guards, the program, and the `results`.

A gradient takes one of two paths. In `fuse(grad(f))`, the backward pass runs during the trace, so the ops of
its rules join the same graph, and nothing here treats them specially. In `grad(fuse(f))`, `tape` keeps the
autograd nodes that the trace recorded, and `backward` makes each call's results one node in the caller's
graph. That node's rule traces a backward pass over the tape, and compiles it as a second program.

The other files each serve one of those steps:

- Guards: `bytecode`, `code_analysis`, `introspection`, `purity`, `captured_arrays`, `side_effects`,
  `overlap`, `guard_loops`.
- Scheduling: `overwrites`, `footprints`, `epilogue`.
- The program: `arena`, `program_scope`.
- Loops over tiny arrays, as scalar code: `scalar_loops`, `statements`, `small_matrices`.
- `interpreter` runs the graph of an abandoned trace, and `explanation` is `nbt.explain`.
"""
