"""Subscripts of arrays: elements, views, and picks by arrays of indices or by masks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nbtensor._base.dtypes import bool_, int64
from nbtensor._frontend.typed.arrays import ARRAYS, Array, Arrays, Shape, dtype_of, may_alias, shape_of
from nbtensor._njit.program import ONE, WRAP, ZERO, Value


class Selection(NamedTuple):
    """A view, and the arrays of indices that then pick along its axes from `axis` on."""

    view: Array
    axis: int
    picks: list[Any]


class Indexing:
    """`nonzero` gives the indices of a mask."""

    def __init__(self, arrays: Arrays, checks: bool, nonzero: Callable[[Any], tuple[Array, ...]]) -> None:
        self.arrays, self.b, self._checks, self._nonzero = arrays, arrays.b, checks, nonzero

    def position(self, index: Any, size: Value) -> Value:
        failure = self.arrays.failure(IndexError, "index {} is out of bounds for an axis of size {}")
        return self.b.index(self.arrays.integer(index), size, failure if self._checks else WRAP)

    def selected(self, x: Array, key: Any) -> Selection:
        items = self._expanded(x, [*map(self.arrays.stored, key if isinstance(key, tuple) else [key])])
        axes, offset, owners = iter(enumerate(zip(x.shape, x.strides, strict=True))), x.offset, x.owners
        shape, strides, picks, first, is_dense = [], [], list[Any](), 0, x.is_dense
        for item in items:
            if item is None:
                shape.append(ONE)
                strides.append(ZERO)
                continue
            axis, (size, stride) = next(axes)
            is_leading = all(n is ONE for n in shape)
            if isinstance(item, slice):
                start, length, step = self._slice(item, size)
                offset, is_dense = (
                    offset + start * stride,
                    is_dense and step is ONE and (is_leading or length is size),
                )
                size, stride = length, stride * step
            elif isinstance(item, Array):
                first = first if picks else len(shape)
                picks.append(item)
            else:
                if dtype_of(item) == bool_:
                    raise TypeError("an index cannot be a bool; convert it with int()")
                owners |= self.arrays.owners(x, axis, self.arrays.integer(item))
                offset, is_dense = offset + self.position(item, size) * stride, is_dense and is_leading
                continue
            shape.append(size)
            strides.append(stride)
        return Selection(x.viewed(shape, strides, is_dense, offset=offset, owners=owners), first, picks)

    def _expanded(self, x: Array, items: list[Any]) -> list[Any]:
        """With an item for each axis, and indices in place of masks."""
        widths = [len(y.shape) if _is_mask(y) else int(y is not None and y is not ...) for y in items]
        if sum(widths) > len(x.shape):
            raise IndexError(f"{sum(widths)} indices are too many for an array with {len(x.shape)} axes")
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
                    failure = self.arrays.failure(IndexError, "a mask of size {} does not fit an axis of {}")
                    self.b.check(self.b.differs(size, wanted), failure, size, wanted)
                found += self._nonzero(item)
            elif isinstance(item, tuple):
                raise TypeError("a sequence cannot be an index; make it an array with np.array")
            else:
                found.append(item)
            axis += width
        advanced = [k for k, y in enumerate(found) if y is not None and not isinstance(y, slice)]
        if any(isinstance(y, Array) for y in found) and advanced[-1] - advanced[0] >= len(advanced):
            raise TypeError("integers and arrays in one index must stand side by side; index in two steps")
        return found

    def _slice(self, item: slice, size: Value) -> tuple[Value, Value, Value]:
        """Its start, length and step."""
        b = self.b
        start, stop, step = (
            None if x is None else self.arrays.integer(x) for x in (item.start, item.stop, item.step)
        )
        step = ONE if step is None else step
        self.arrays.require(b.differs(step, 0), "the step of a slice cannot be zero")
        is_trimmed = stop is None or (stop.constant is not None and stop.constant < 0)
        if step is ONE and is_trimmed and (start is None or start.is_natural):
            start = ZERO if start is None else start
            return start, b.most(size + (ZERO if stop is None else stop) - start, 0), ONE
        least = b.select(step < 0, -1, 0)

        def bound(x: Value | None, default: Value) -> Value:
            return (
                default if x is None else b.select(x < 0, b.most(x + size, least), b.least(x, size + least))
            )

        start = bound(start, b.select(step < 0, size - 1, 0))
        return start, steps_between(self.arrays, start, bound(stop, b.select(step < 0, -1, size)), step), step

    def _picker(self, selection: Selection) -> tuple[Shape, Callable[[Shape], Shape]]:
        """The shape of what it picks, and the function from indices into that to those into the view."""
        view, axis, picks = selection
        shape = self.arrays.broadcast([x.shape for x in picks])
        parts, stop, place = [self.arrays.spread(x, shape) for x in picks], axis + len(shape), self.b.place

        def indices(at: Shape) -> Shape:
            outer, self.b.place = self.b.place, place
            own = [
                self.position(x.element(at[axis:stop]), size)
                for x, size in zip(parts, view.shape[axis:], strict=False)
            ]
            self.b.place = outer
            return (*at[:axis], *own, *at[stop:])

        return (*view.shape[:axis], *shape, *view.shape[axis + len(picks) :]), indices

    def read(self, selection: Selection) -> Any:
        arrays, (view, _, picks) = self.arrays, selection
        if not picks:
            return view if view.shape else arrays.element(view, ())
        shape, indices = self._picker(selection)
        reads = [(x, False) for x in (view, *picks)]
        return arrays.expression(
            shape, lambda at: arrays.element(view, indices(at)), False, reads, view.dtype
        )

    def write(self, selection: Selection, value: Any) -> None:
        """Where an index repeats, the last value wins."""
        arrays, (view, axis, picks) = self.arrays, selection
        if not picks:
            if view.shape or shape_of(value):
                return arrays.assign(view, value)
            return arrays.put(view, (), arrays.element(value, ()))
        picks = [arrays.copy(x, int64) if may_alias(x, view) else x for x in picks]
        shape, indices = self._picker(Selection(view, axis, picks))
        source: Any = arrays.fitted(value, shape)
        if any(may_alias(x, view) for x, _ in source.reads):
            source = arrays.copy(source)
        arrays.over(
            shape, lambda at: arrays.put(view, indices(at), arrays.element(source, at)), is_independent=False
        )
        return None


def _is_mask(x: Any) -> bool:
    return isinstance(x, ARRAYS) and x.dtype == bool_


def steps_between(arrays: Arrays, start: Value, stop: Value, step: Value) -> Value:
    """The length of a range."""
    b = arrays.b
    size = b.select(step < 0, 0 - step, step)
    return (b.most(b.select(step < 0, start - stop, stop - start), 0) + (size - 1)) // size
