"""`fuse` and `elementwise`: ops that wait as symbols, and then run together as generated kernels.

`tracer` turns ops into `symbols`. `planner` cuts those into regions, which `lowering` makes into nests for
the targets. `derivatives` builds the symbols of a gradient. `replay` skips all that on later calls, and
`interpreter` runs scalar Python on tensors.
"""
