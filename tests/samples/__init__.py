"""The table of op samples, which drives the generic tests in `tests/ops`. Every public op needs a row."""

from tests.samples import (
    elementwise,
    indexing,
    layers,
    linalg,
    norms,
    products,
    ragged,
    reductions,
    search,
    shapes,
    statistics,
    transforms,
)

FAMILIES = (
    elementwise,
    reductions,
    statistics,
    norms,
    indexing,
    search,
    shapes,
    products,
    linalg,
    transforms,
    layers,
    ragged,
)
TABLE = [row for family in FAMILIES for row in family.ROWS]
