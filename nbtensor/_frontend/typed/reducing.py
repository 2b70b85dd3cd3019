"""Reductions and matrix products, as loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbtensor._base.dtypes import bool_, float64
from nbtensor._frontend.typed.arithmetic import widened
from nbtensor._frontend.typed.arrays import (
    MAX_UNROLLED,
    ArrayBuilder,
    ArrayView,
    Dims,
    dtype_of,
    shape_of,
    size_of,
)
from nbtensor._njit import scalar_ops
from nbtensor._njit.chunking import identity
from nbtensor._njit.formulas import nan_larger, nan_smaller, unordered_add
from nbtensor._njit.program import ONE, ZERO, Opcode, Value, constant

REDUCTIONS: dict[str, Any] = {
    "sum": unordered_add, "mean": unordered_add, "prod": scalar_ops.multiply,
    "min": nan_smaller, "max": nan_larger, "any": scalar_ops.bitwise_or, "all": scalar_ops.bitwise_and,
}  # fmt: skip


def emit_reduction(arrays: ArrayBuilder, name: str, x: Any, axes: Sequence[int]) -> Any:
    """Emit the reduction `name` of `x` over `axes`. Floats are summed in float64."""
    b, x, shape, combiner = arrays.b, arrays.consume(x), shape_of(x), REDUCTIONS[name]
    if name in ("any", "all"):
        dtype = bool_
    elif name in ("min", "max"):
        dtype = dtype_of(x)
    elif name == "mean" and dtype_of(x).kind != "f":
        dtype = float64
    else:
        dtype = widened(x)
    working = float64 if combiner is unordered_add and dtype.kind == "f" else dtype
    first, sizes = constant(identity(combiner, working), working), tuple(shape[k] for k in axes)
    if name in ("min", "max"):
        arrays.require(size_of(sizes) > 0, f"an empty array has no {name}")
    kept, is_independent = [k for k in range(len(shape)) if k not in axes], name not in ("min", "max", "prod")

    def finished(total: Value) -> Value:
        return b.cast(b.call(scalar_ops.divide, total, size_of(sizes)) if name == "mean" else total, dtype)

    def total_at(outer: Dims) -> Value:
        def step(inner: Dims, total: Value) -> list[Value]:
            at = dict(zip((*kept, *axes), (*outer, *inner), strict=True)) if kept else {}
            term = arrays.element(x, tuple(at[k] for k in range(len(shape))) if kept else inner)
            return [b.call(combiner, total, b.cast(term, working))]

        is_flat = not kept and getattr(x, "is_contiguous", False)
        return finished(arrays.loop_over(sizes, step, [first], is_flat, is_independent)[0])

    if not kept:
        return total_at(())
    own = tuple(shape[k] for k in kept)
    if len(shape) - 1 in axes or arrays.on_gpu:
        out = arrays.empty(own, dtype)
        arrays.loop_over(own, lambda at: arrays.store_element(out, at, total_at(at)))
        return out
    # The last axis is kept, so visit `x` in memory order, which lets the innermost loop be vectorized.
    totals = arrays.empty(own, working)
    arrays.assign(totals, first)

    def accumulate(at: Dims) -> None:
        target, term = tuple(at[k] for k in kept), b.cast(arrays.element(x, at), working)
        combine = scalar_ops.add if combiner is unordered_add else combiner
        arrays.store_element(totals, target, b.call(combine, arrays.element(totals, target), term))

    arrays.loop_over(shape, accumulate, is_independent=False)
    return totals if working == dtype and name != "mean" else arrays.mapped(finished, totals)


def emit_product(arrays: ArrayBuilder, x: ArrayView, y: ArrayView) -> Any:
    """Emit `x @ y` for vectors and matrices of one dtype.

    Tiny, integer and GPU products are plain loops. So are those in a parallel loop, where BLAS's threads
    would compete with the loop's.
    """
    b, dtype, inner = arrays.b, x.dtype, x.shape[-1]
    arrays.require(
        b.equal(inner, y.shape[0]),
        "a matrix product needs equal inner sizes, not {} and {}",
        inner,
        y.shape[0],
    )
    inner, rank = y.shape[0] if y.shape[0].constant is not None else inner, len(x.shape) - 1

    def entry(at: Dims) -> Value:
        def step(k: Dims, total: Value) -> list[Value]:
            term = arrays.element(x, (*at[:rank], *k)) * arrays.element(y, (*k, *at[rank:]))
            return [b.call(unordered_add if dtype != bool_ else scalar_ops.bitwise_or, total, term)]

        return arrays.loop_over((inner,), step, [constant(0, dtype)])[0]

    if not (shape := x.shape[:-1] + y.shape[1:]):
        return entry(())
    out, is_tiny = arrays.empty(shape, dtype), inner.constant is not None and inner.constant <= MAX_UNROLLED
    if is_tiny or dtype.kind != "f" or arrays.on_gpu or arrays.counter is not None:
        arrays.loop_over(shape, lambda at: arrays.store_element(out, at, entry(at)))
        return out
    arrays.assign(out, 0)
    rows, columns = x.shape[0] if rank else ONE, y.shape[1] if y.shape[1:] else ONE
    left, right = (ZERO, *x.strides)[-2:], (*y.strides, ZERO)[:2]
    matrices = (x.buffer, x.offset, *left, y.buffer, y.offset, *right, out.buffer, ZERO, columns, ONE)
    b.emit(Opcode.PRODUCT, [rows, columns, inner, *matrices], [])
    return out
