"""Reductions and matrix products, as loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nbtensor as nbt
from nbtensor._base.dtypes import bool_, float64
from nbtensor._frontend.typed.arithmetic import widened
from nbtensor._frontend.typed.arrays import UNROLLED, Array, Arrays, Shape, dtype_of, shape_of, size_of
from nbtensor._njit.formulas import nan_larger, nan_smaller, unordered_add
from nbtensor._njit.program import ONE, ZERO, Kind, Value, constant
from nbtensor._njit.reductions import identity

REDUCTIONS: dict[str, Any] = {
    "sum": unordered_add, "mean": unordered_add, "prod": nbt.multiply, "min": nan_smaller, "max": nan_larger,
    "any": nbt.bitwise_or, "all": nbt.bitwise_and,
}  # fmt: skip


def reduced(arrays: Arrays, name: str, x: Any, axes: Sequence[int]) -> Any:
    """Floats are summed in float64."""
    b, x, shape, join = arrays.b, arrays.used(x), shape_of(x), REDUCTIONS[name]
    dtype = bool_ if name in ("any", "all") else dtype_of(x) if name in ("min", "max") else widened(x)
    dtype = float64 if name == "mean" and dtype.kind != "f" else dtype
    working = float64 if join is unordered_add and dtype.kind == "f" else dtype
    first, sizes = constant(identity(join, working), working), tuple(shape[k] for k in axes)
    if name in ("min", "max"):
        arrays.require(size_of(sizes) > 0, f"an empty array has no {name}")
    kept, is_free = [k for k in range(len(shape)) if k not in axes], name not in ("min", "max", "prod")

    def finished(total: Value) -> Value:
        return b.cast(b.call(nbt.divide, total, size_of(sizes)) if name == "mean" else total, dtype)

    def total_at(outer: Shape) -> Value:
        def step(inner: Shape, total: Value) -> list[Value]:
            at = dict(zip((*kept, *axes), (*outer, *inner), strict=True)) if kept else {}
            term = arrays.element(x, tuple(at[k] for k in range(len(shape))) if kept else inner)
            return [b.call(join, total, b.cast(term, working))]

        is_flat = not kept and getattr(x, "is_dense", False)
        return finished(arrays.over(sizes, step, [first], is_flat, is_free)[0])

    if not kept:
        return total_at(())
    own = tuple(shape[k] for k in kept)
    if len(shape) - 1 in axes or arrays.on_gpu:
        out = arrays.empty(own, dtype)
        arrays.over(own, lambda at: arrays.put(out, at, total_at(at)))
        return out
    totals = arrays.empty(own, working)  # in the order of the memory, so that the last loop runs in vectors
    arrays.assign(totals, first)

    def gather(at: Shape) -> None:
        place, term = tuple(at[k] for k in kept), b.cast(arrays.element(x, at), working)
        arrays.put(
            totals,
            place,
            b.call(nbt.add if join is unordered_add else join, arrays.element(totals, place), term),
        )

    arrays.over(shape, gather, is_independent=False)
    return totals if working == dtype and name != "mean" else arrays.mapped(finished, totals)


def product(arrays: Arrays, x: Array, y: Array) -> Any:
    """Of vectors and matrices of one dtype. Within a parallel loop, BLAS's threads would be in the way."""
    b, dtype, inner = arrays.b, x.dtype, x.shape[-1]
    arrays.require(
        b.equal(inner, y.shape[0]), "cannot multiply, as the inner sizes are {} and {}", inner, y.shape[0]
    )
    inner, rank = y.shape[0] if y.shape[0].constant is not None else inner, len(x.shape) - 1

    def entry(at: Shape) -> Value:
        def step(k: Shape, total: Value) -> list[Value]:
            term = arrays.element(x, (*at[:rank], *k)) * arrays.element(y, (*k, *at[rank:]))
            return [b.call(unordered_add if dtype != bool_ else nbt.bitwise_or, total, term)]

        return arrays.over((inner,), step, [constant(0, dtype)])[0]

    if not (shape := x.shape[:-1] + y.shape[1:]):
        return entry(())
    out, is_tiny = arrays.empty(shape, dtype), inner.constant is not None and inner.constant <= UNROLLED
    if is_tiny or dtype.kind != "f" or arrays.on_gpu or arrays.counter is not None:
        arrays.over(shape, lambda at: arrays.put(out, at, entry(at)))
        return out
    arrays.assign(out, 0)
    rows, columns = x.shape[0] if rank else ONE, y.shape[1] if y.shape[1:] else ONE
    left, right = (ZERO, *x.strides)[-2:], (*y.strides, ZERO)[:2]
    b.emit(
        Kind.PRODUCT,
        [
            rows,
            columns,
            inner,
            x.buffer,
            x.offset,
            *left,
            y.buffer,
            y.offset,
            *right,
            out.buffer,
            ZERO,
            columns,
            ONE,
        ],
        [],
    )
    return out
