"""Indexing of symbolic arrays: elements, views, and advanced indexing by index arrays or masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nbtensor._base.dtypes import bool_, int64
from nbtensor._frontend.typed.arrays import (
    ARRAYS,
    ArrayBuilder,
    ArrayView,
    Dims,
    dtype_of,
    may_alias,
    shape_of,
)
from nbtensor._njit.program import ONE, WRAP, ZERO, Value


class Subscript(NamedTuple):
    """The `view` that a subscript's basic indices give, and the index arrays for its axes from `axis` on."""

    view: ArrayView
    axis: int
    index_arrays: list[Any]


class Indexing:
    """Emits subscripts. `checks` turns bounds checks on, and `nonzero` converts a mask to index arrays."""

    def __init__(
        self, arrays: ArrayBuilder, checks: bool, nonzero: Callable[[Any], tuple[ArrayView, ...]]
    ) -> None:
        self.arrays, self.b, self._checks, self._nonzero = arrays, arrays.b, checks, nonzero

    def position(self, index: Any, size: Value) -> Value:
        failure = self.arrays.failure(IndexError, "index {} is out of bounds for an axis of size {}")
        return self.b.index(self.arrays.integer(index), size, failure if self._checks else WRAP)

    def subscript(self, x: ArrayView, key: Any) -> Subscript:
        items = self._expand_key(
            x, [*map(self.arrays.materialized, key if isinstance(key, tuple) else [key])]
        )
        axes, offset, owners = iter(enumerate(zip(x.shape, x.strides, strict=True))), x.offset, x.owners
        shape, strides, index_arrays = [], [], list[Any]()
        first, is_contiguous = 0, x.is_contiguous
        for item in items:
            if item is None:
                shape.append(ONE)
                strides.append(ZERO)
                continue
            axis, (size, stride) = next(axes)
            is_leading = all(n is ONE for n in shape)
            if isinstance(item, slice):
                start, length, step = self._slice(item, size)
                offset = offset + start * stride
                is_contiguous = is_contiguous and step is ONE and (is_leading or length is size)
                size, stride = length, stride * step
            elif isinstance(item, ArrayView):
                first = first if index_arrays else len(shape)
                index_arrays.append(item)
            else:
                if dtype_of(item) == bool_:
                    raise TypeError("a single bool cannot be an index; convert it with int()")
                owners |= self.arrays.owners(x, axis, self.arrays.integer(item))
                offset = offset + self.position(item, size) * stride
                is_contiguous = is_contiguous and is_leading
                continue
            shape.append(size)
            strides.append(stride)
        return Subscript(
            x.with_layout(shape, strides, is_contiguous, offset=offset, owners=owners), first, index_arrays
        )

    def _expand_key(self, x: ArrayView, items: list[Any]) -> list[Any]:
        """Return the subscript with the ellipsis expanded, and with index arrays in place of masks."""
        widths = [len(y.shape) if _is_mask(y) else int(y is not None and y is not ...) for y in items]
        if sum(widths) > len(x.shape):
            raise IndexError(f"{sum(widths)} indices are too many for a {len(x.shape)}-d array")
        if sum(y is ... for y in items) > 1:
            raise IndexError("an index can have only one ellipsis")
        found, axis = list[Any](), 0
        if not any(y is ... for y in items):
            items, widths = [*items, ...], [*widths, 0]
        for item, width in zip(items, widths, strict=True):
            if item is ...:
                width = len(x.shape) - sum(widths)
                found += [slice(None)] * width
            elif _is_mask(item):
                for size, wanted in zip(item.shape, x.shape[axis:], strict=False):
                    failure = self.arrays.failure(
                        IndexError, "a mask of size {} does not fit an axis of size {}"
                    )
                    self.b.check(self.b.not_equal(size, wanted), failure, size, wanted)
                found += self._nonzero(item)
            elif isinstance(item, tuple):
                raise TypeError("a list or tuple cannot index an axis here; make it an array with np.array")
            else:
                found.append(item)
            axis += width
        advanced = [k for k, y in enumerate(found) if y is not None and not isinstance(y, slice)]
        if any(isinstance(y, ArrayView) for y in found) and advanced[-1] - advanced[0] >= len(advanced):
            raise TypeError(
                "a slice or None between an index array and another array or integer cannot be compiled; "
                "index in two steps"
            )
        return found

    def _slice(self, item: slice, size: Value) -> tuple[Value, Value, Value]:
        """Return the start, length and step of a slice along an axis of `size`."""
        b = self.b
        start, stop, step = (
            None if x is None else self.arrays.integer(x) for x in (item.start, item.stop, item.step)
        )
        step = ONE if step is None else step
        self.arrays.require(b.not_equal(step, 0), "the step of a slice cannot be zero")
        is_trimmed = stop is None or (stop.constant is not None and stop.constant < 0)
        if step is ONE and is_trimmed and (start is None or start.is_nonnegative):
            start = ZERO if start is None else start
            return start, b.maximum(size + (ZERO if stop is None else stop) - start, 0), ONE
        lowest = b.select(step < 0, -1, 0)

        def bound(x: Value | None, default: Value) -> Value:
            return (
                default
                if x is None
                else b.select(x < 0, b.maximum(x + size, lowest), b.minimum(x, size + lowest))
            )

        start = bound(start, b.select(step < 0, size - 1, 0))
        return start, range_length(self.arrays, start, bound(stop, b.select(step < 0, -1, size)), step), step

    def _advanced_indexer(self, selection: Subscript) -> tuple[Dims, Callable[[Dims], Dims]]:
        """Return the shape of an advanced indexing result, and the map from its indices to the view's."""
        view, axis, index_arrays = selection
        shape = self.arrays.broadcast([x.shape for x in index_arrays])
        parts = [self.arrays.broadcast_to(x, shape) for x in index_arrays]
        stop, location = axis + len(shape), self.b.location  # an index error names the subscript's line

        def indices(at: Dims) -> Dims:
            outer, self.b.location = self.b.location, location
            own = [
                self.position(x.element(at[axis:stop]), size)
                for x, size in zip(parts, view.shape[axis:], strict=False)
            ]
            self.b.location = outer
            return (*at[:axis], *own, *at[stop:])

        return (*view.shape[:axis], *shape, *view.shape[axis + len(index_arrays) :]), indices

    def read(self, selection: Subscript) -> Any:
        arrays, (view, _, index_arrays) = self.arrays, selection
        if not index_arrays:
            return view if view.shape else arrays.element(view, ())
        shape, indices = self._advanced_indexer(selection)
        reads = [(x, False) for x in (view, *index_arrays)]
        return arrays.expression(
            shape, lambda at: arrays.element(view, indices(at)), False, reads, view.dtype
        )

    def write(self, selection: Subscript, value: Any) -> None:
        """Assign `value` to the subscript. Where an index repeats, the last value wins."""
        arrays, (view, axis, index_arrays) = self.arrays, selection
        if not index_arrays:
            if view.shape or shape_of(value):
                return arrays.assign(view, value)
            return arrays.store_element(view, (), arrays.element(value, ()))
        index_arrays = [arrays.copy(x, int64) if may_alias(x, view) else x for x in index_arrays]
        shape, indices = self._advanced_indexer(Subscript(view, axis, index_arrays))
        source: Any = arrays.broadcast_for_assignment(value, shape)
        if any(may_alias(x, view) for x, _ in source.reads):
            source = arrays.copy(source)
        arrays.loop_over(
            shape,
            lambda at: arrays.store_element(view, indices(at), arrays.element(source, at)),
            is_independent=False,
        )
        return None


def _is_mask(x: Any) -> bool:
    return isinstance(x, ARRAYS) and x.dtype == bool_


def range_length(arrays: ArrayBuilder, start: Value, stop: Value, step: Value) -> Value:
    """Return the length of `range(start, stop, step)`."""
    b = arrays.b
    size = b.select(step < 0, 0 - step, step)
    return (b.maximum(b.select(step < 0, start - stop, stop - start), 0) + (size - 1)) // size
