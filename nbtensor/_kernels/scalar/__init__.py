"""What every target's kernels are generated from.

Most modules hold maths on single numbers, written without branches so that loops over it vectorize. The rest
describe work in terms of that maths: a `program` is an elementwise op, a `fold` a reduction, a `recipe`
several folds over the same axes, and a `nest` a fused kernel.
"""
