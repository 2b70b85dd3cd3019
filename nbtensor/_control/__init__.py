"""`scan`, `while_loop`, `cond`, `vmap` and Jacobians: the ops that take a function and trace it once.

Read these in order:

1. `entry` starts a trace if none is active, and checks the trees that the user's functions return.
2. `body` traces a function once, with its autograd tape, so that it can be inlined and differentiated.
3. `cond` is the shortest op that is built on a body. Its gradient is another `cond`.
4. `carry` traces a loop's body, for `scan` and then `while_loop`. Their gradients are loops too.
5. `vmap` rewrites a body's graph with `_graph.batching`, and `jacobians` batches derivative passes with it.

Each op adds its loop or batch to the graph, and then calls `body.attach` to record a single autograd node.
That node's rules trace the same kind of op over the body's tape, so derivatives of any order need no more
code.
"""
