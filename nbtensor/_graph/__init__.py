"""Tracing a Python function into a typed graph, much as JAX traces one into a jaxpr.

Read these in order:

1. `symbols`: the graph. A `Symbol` is one value in SSA form, and there are only a few kinds.
2. `builder`: adding symbols, with constant folding and common subexpression elimination.
3. `abstract`: `AbstractArray`, which a traced tensor has in place of real data. It plays the tracer's part.
4. `sources`: how real tensors and arrays become the graph's inputs.
5. `state`: the symbol that each tensor holds, and the fallback to eager execution.
6. `trace`: what an op does under a trace. Gradient rules are made of ops, so they need nothing more.

The rest can be read alone. `loops` has control flow, and `batching` has the rules of `vmap`. `writes` and
`products` choose a form for each write and each matrix product. `fast_paths` shortens the tracing of common
ops, and `selections` defers `x[mask]`. `try_blocks` and `growth` find reasons to abandon a trace, `holders`
gives its tensors real memory afterwards, and `errors` reports why. `nbtensor._compile` turns the graph into
machine code.
"""
