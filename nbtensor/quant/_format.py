"""`Format`: which values share a scale, and the shapes of the arrays that result."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType, float32
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.targets import kernels_for
from nbtensor._kernels.schemes import SCHEMES
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme


class BlockRun(NamedTuple):
    """A run of `blocks` blocks of `size` values along `axis`, from block `first` and element `start`."""

    axis: int
    first: int
    start: int
    blocks: int
    size: int

    def of_values(self, x: Array) -> Array:
        """Return a view of these blocks, with each block's values along a new axis after `axis`."""
        part = x[(slice(None),) * self.axis + (slice(self.start, self.start + self.blocks * self.size),)]
        return part.reshape(
            (*x.shape[: self.axis], self.blocks, self.size, *x.shape[self.axis + 1 :]), copy=False
        )

    def of_scales(self, scales: Array) -> Array:
        """Return a view of these blocks' scales, which broadcasts against `of_values`."""
        return scales[(slice(None),) * self.axis + (slice(self.first, self.first + self.blocks), None)]


class Format(NamedTuple):
    """The metadata of a quantized tensor. `shifted` means that it is asymmetric, and so has offsets."""

    scheme: Scheme
    shape: Shape
    axes: Shape
    block_size: int | None
    shifted: bool

    @staticmethod
    def of(name: str, shape: Shape, axis: Axes, block_size: int | None, shifted: bool, op: str) -> Format:
        """Validate the arguments and return a format. `block_size` defaults to the scheme's own."""
        if not isinstance(name, str) or name not in SCHEMES:
            raise ValueError(f"{op}: unknown scheme {name!r}; use one of {', '.join(map(repr, SCHEMES))}")
        scheme, axes = SCHEMES[name], shapes.as_axes(axis, len(shape), op)
        if block_size is None:
            block_size = scheme.block_size if len(axes) == 1 else None
        elif (block_size := shapes.as_int(block_size, "block_size", op)) < 1 or len(axes) != 1:
            raise ValueError(
                f"{op}: blocks need a positive size and one axis, not block_size={block_size} and axis={axis}"
            )
        if scheme.fixed_blocks and (block_size, axes) != (scheme.block_size, (len(shape) - 1,)):
            raise ValueError(
                f"{op}: {name} always has blocks of {scheme.block_size} along the last axis; "
                "leave out axis and block_size"
            )
        if scheme.scale == dtypes.float16 and shape[-1] % (block_size or 1):
            raise ValueError(
                f"{op}: {name} needs a last axis that is a multiple of {block_size}, not shape {shape}"
            )
        if shifted and not scheme.lowest:
            raise ValueError(
                f"{op}: {name} is always symmetric; int4, int5, int6 and int8 can have an offset"
            )
        if scheme.packed and not shape:
            raise ValueError(f"{op}: {name} packs its codes along the last axis, so it cannot hold a scalar")
        return Format(scheme, shape, axes, block_size, shifted)

    @staticmethod
    def stored(
        name: str, shape: Shape, axes: Shape, block_size: int | None, shifted: bool, op: str
    ) -> Format:
        """Return the format of existing data, for which a `block_size` of None means no blocks."""
        form = Format.of(name, shape, axes, block_size, shifted, op)
        if form.scheme.fixed_blocks and block_size is None:
            raise ValueError(f"{op}: {name} needs a block_size of {form.block_size}")
        return form if block_size else form._replace(block_size=None)

    @property
    def codes_shape(self) -> Shape:
        return (*self.shape[:-1], self.scheme.bytes_for(self.shape[-1])) if self.shape else ()

    @property
    def scale_shape(self) -> Shape:
        if self.block_size is None:
            return shapes.after_reduction(self.shape, self.axes)
        return tuple(
            -(-size // self.block_size) if k in self.axes else size for k, size in enumerate(self.shape)
        )

    def parts(self) -> Mapping[str, tuple[Shape, DType]]:
        """Return the shape and dtype of each array that holds the data: codes, scale and any offset."""
        return _parts(self)

    def views(self, values: Sequence[Array], scales: Sequence[Array]) -> Iterator[tuple[Shape, list[Array]]]:
        """Yield the whole blocks, and then any shorter last block, as views that broadcast together.

        Each item is the axes along which a scale is shared, and the views of `values` and then of `scales`.
        """
        if self.block_size is None:
            yield self.axes, [*values, *scales]
            return
        (axis,), size = self.axes, self.block_size
        whole, rest = divmod(self.shape[axis], size)
        for run in (BlockRun(axis, 0, 0, whole, size), BlockRun(axis, whole, whole * size, 1, rest)):
            if run.blocks and run.size:
                yield (axis + 1,), [*map(run.of_values, values), *map(run.of_scales, scales)]

    def as_rows(self, parts: Sequence[Array], to_read: bool) -> CodedRows | None:
        """Return the parts as rows for the fused kernels, or None if they are empty or groups are strided.

        A group is normally within one row. But if the parts are only to be read, a tensor with a single scale
        keeps the rows of its last axis.
        """
        if (sizes := _row_sizes(self, to_read)) is None:
            return None
        length, block, pitch, groups = sizes
        dense = kernels_for(parts[0].device).elementwise.contiguous
        codes, scale = dense(parts[0]).reshape((-1, pitch)), dense(parts[1]).reshape((-1, groups))
        offset = dense(parts[2]).reshape((-1, groups)) if self.shifted else None
        return CodedRows(self.scheme, codes, scale, offset, length, block)


@functools.lru_cache(maxsize=256)
def _parts(form: Format) -> Mapping[str, tuple[Shape, DType]]:
    parts = {"codes": (form.codes_shape, form.scheme.code), "scale": (form.scale_shape, form.scheme.scale)}
    return parts | ({"offset": (form.scale_shape, float32)} if form.shifted else {})


@functools.lru_cache(maxsize=256)
def _row_sizes(form: Format, to_read: bool) -> Shape | None:
    """Return the values per row, values per group, bytes per row and groups per row, or None."""
    scheme, shape, axes, block_size, _ = form
    if not (math.prod(shape) and axes and axes == tuple(range(axes[0], len(shape)))):
        return None
    one_scale = to_read and block_size is None and len(axes) == len(shape)
    length = shape[-1] if one_scale else math.prod(shape[axes[0] :])
    if length > shape[-1] and form.codes_shape[-1] * 8 > shape[-1] * scheme.bits:
        return None  # padding interrupts the group
    block = min(length, block_size or length)
    return length, block, scheme.bytes_for(length), -(-length // block)
