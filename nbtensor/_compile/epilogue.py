"""Recognizing a kernel that only adds a bias to a matrix product and applies an activation.

The product can do both to each tile of its result while the tile is still in the L1 cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from nbtensor._compile.fusion_group import FusionGroup
from nbtensor._graph.symbols import Kind, Symbol, base_of, window_of
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.program import Program, ScalarStep


class Epilogue(NamedTuple):
    """What a product does to its result, in place of the graph's `ops`."""

    ops: Sequence[Symbol] = ()
    bias: Symbol | None = None  # a dense row
    activation: Program | None = None


def epilogue_of(kernel: FusionGroup, product: Symbol) -> Epilogue | None:
    """Return `kernel` as an epilogue, or None unless it is just a chain of such ops on a large `product`."""
    if product.size * product.inputs[0].shape[-1] < tuning.parallel_products[0]:
        return None
    ops = sorted(kernel.body, key=lambda x: x.number)
    bias = None
    steps: list[ScalarStep] = []
    for last, x in itertools.pairwise([product, *ops]):
        if x.kind is not Kind.MAP or (x.size, x.dtype) != (product.size, product.dtype):
            return None
        others = [y for y in x.inputs if not _is_reshaped(y, last)]
        if last is product and len(x.inputs) == 2 and len(others) == 1 and _adds_row(x, others[0], product):
            bias = others[0]
        elif others or x.detail.ufunc or (x.detail.shortcut and x.detail.shortcut.required):
            return None
        else:
            steps.append(x.detail._replace(registers=(len(steps),) * len(x.inputs)))
    if not ops or (bias is not None and base_of(bias) not in kernel.leaves - {product}):
        return None
    return Epilogue(ops, bias, Program((product.dtype,), tuple(steps)) if steps else None)


def _is_reshaped(x: Symbol, base: Symbol) -> bool:
    return base_of(x) is base and x.dtype == base.dtype and x.size == base.size and window_of(x).is_dense


def _adds_row(x: Symbol, row: Symbol, product: Symbol) -> bool:
    is_sum = x.detail.expression == "x + y" and {row.dtype, *x.detail.operand_dtypes} == {x.dtype}
    columns = product.shape[-1]
    return is_sum and row.shape[-1:] == x.shape[-1:] == (columns,) == (row.size,) and window_of(row).is_dense
