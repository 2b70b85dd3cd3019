"""The table of op samples, which drives the generic tests in `tests/ops`. Every public op needs a row."""

from tests.samples import elementwise, indexing, norms, reductions, shapes

TABLE = [*elementwise.ROWS, *reductions.ROWS, *norms.ROWS, *indexing.ROWS, *shapes.ROWS]
