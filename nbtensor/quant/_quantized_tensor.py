"""`QuantizedTensor`, and joining several of them."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply, common_device
from nbtensor._core.grad_mode import no_grad
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import as_tensor, device_of, wrap
from nbtensor._exchange import display
from nbtensor._ops import join
from nbtensor._ops.creation import arange
from nbtensor._ops.views import broadcast_to
from nbtensor._tensor import Tensor
from nbtensor.quant import _coding
from nbtensor.quant._format import Format

_cached_format = functools.lru_cache(maxsize=256, typed=True)(Format.stored)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantizedTensor:
    """A tensor stored as low-bit codes, each of which represents ``level(code) * scale + offset``.

    `quantize` creates one. Indexing selects rows along the first axis, by an integer, a slice, an integer
    array or a boolean mask.

    Attributes
    ----------
    scheme
        The name of the quantization scheme, such as "int8".
    codes
        One byte per value. Codes of fewer than 8 bits are packed along the last axis.
    scale
        The scales, with size 1 along `axis`, or with one entry per block if there is a `block_size`. They are
        float32, except that "q4_0" to "q8_0" use float16, and "mxfp4" uses a uint8 exponent that represents
        ``2**(scale - 127)``.
    offset
        The float32 offsets, shaped like `scale`, or None if the quantization is symmetric.
    axis
        The axes along which values share a scale.
    block_size
        The number of values along that axis that share a scale, or None if all of them do.
    length
        The unpacked size of the last axis, or None if the codes are not packed.
    """

    scheme: str
    codes: Tensor
    scale: Tensor
    offset: Tensor | None
    axis: tuple[int, ...]
    block_size: int | None
    length: int | None = None

    def __post_init__(self) -> None:
        """Convert the codes, scales and offsets to tensors, and broadcast them to their full shapes."""
        given, names = self._parts, ("codes", "scale", "offset")
        for name, part in zip(names, given, strict=False):
            if not isinstance(part, Tensor):
                object.__setattr__(self, name, as_tensor(part, "QuantizedTensor", device_of(given)))
        form, parts = self._format_and_parts()
        for (name, (shape, _)), part in zip(form.parts().items(), parts, strict=True):
            if part._array.shape != shape:
                object.__setattr__(self, name, broadcast_to(part, shape))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        shape = self.codes._array.shape
        return shape if self.length is None else (*shape[:-1], self.length)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.codes.ndim

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        """The device that holds the codes."""
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The total size of the codes, scales and offsets, in bytes."""
        return sum(part.nbytes for part in self._parts)

    @property
    def bits_per_value(self) -> float:
        """The average number of bits stored per value, including the scales and offsets."""
        return 8 * self.nbytes / self.size if self.size else float(self._format.scheme.bits)

    def dequantize(self) -> Tensor:
        """Return the float32 values that the codes represent."""
        form, parts = self._format_and_parts()
        with no_grad():
            return apply(_DECODE, *parts, form=form)

    def to(self, device: str, /) -> QuantizedTensor:
        """Return this quantized tensor on `device`, such as "cpu" or "cuda"."""
        return from_parts(self._format, [part.to(device) for part in self._parts])

    def __len__(self) -> int:
        return len(self.codes)

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.nbytes

    def __getitem__(self, key: Any) -> QuantizedTensor:
        form, items = self._format, key if isinstance(key, tuple) else (key,)
        selects_rows = 0 < len(items) <= self.ndim + 1 and items[0] is not None and items[0] is not ...
        if not selects_rows or not all(map(_keeps_whole_axis, items[1:])):
            raise IndexError(
                "a QuantizedTensor can be indexed only along its first axis; dequantize() it first"
            )
        if self.ndim < (1 if self.length is None else 2):
            raise IndexError(f"a QuantizedTensor of shape {self.shape} has no rows to take; dequantize() it")
        (codes, *scales), rows = self._parts, items[0]
        if (
            as_tensor(0 if isinstance(rows, slice) else rows, "getitem").dtype.kind == "b"
            and np.ndim(rows) != 1
        ):
            raise IndexError("a QuantizedTensor takes only a 1-D mask of its rows; dequantize() it first")
        codes, axes, block_size = codes[rows], form.axes, form.block_size
        lead = codes.ndim - self.ndim + 1  # how many axes take the place of axis 0
        if 0 not in axes:
            scales = [scale[rows] for scale in scales]
        elif block_size is None:
            scales = [scale.reshape((1,) * lead + scale.shape[1:]) for scale in scales]
        elif form.scheme.fixed_blocks:
            raise IndexError(f"{self.scheme} cannot be indexed within its blocks; dequantize() it")
        elif (
            isinstance(rows, slice)
            and (span := range(len(self))[rows]).step == 1
            and not span.start % block_size
        ):
            first = span.start // block_size
            scales = [scale[first : first - (-len(span) // block_size)] for scale in scales]
        else:  # each row keeps the scales of its block
            blocks = arange(len(self), device=self.device)[rows] // block_size
            scales, axes, block_size = [scale[blocks] for scale in scales], (), None
        leading_axes = range(lead) if 0 in axes else ()
        axes = (*leading_axes, *(axis - 1 + lead for axis in axes if axis))
        shape = codes.shape[:lead] + self.shape[1:]
        return from_parts(form._replace(shape=shape, axes=axes, block_size=block_size), [codes, *scales])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("a QuantizedTensor holds codes, not values; dequantize() it, or see nbtensor.quant")

    def __repr__(self) -> str:
        fields = [repr(self.scheme), f"shape={self.shape}", f"axis={self.axis}"]
        if self.block_size is not None:
            fields.append(f"block_size={self.block_size}")
        if self.offset is not None:
            fields.append("symmetric=False")
        fields += [f"bits_per_value={self.bits_per_value:.4g}", f"nbytes={self.nbytes}"]
        if self.device != "cpu":
            fields.append(f"device={self.device!r}")
        return f"QuantizedTensor({', '.join(fields)})"

    def _repr_html_(self) -> str | None:
        """Show the values of a matrix, dequantizing only the rows that are displayed."""
        if self.ndim != 2 or not self.size or (0 in self.axis and self._format.scheme.fixed_blocks):
            return None
        return display.grid(repr(self), self[display.shown_rows(len(self))].dequantize(), len(self))

    @property
    def _format(self) -> Format:
        shifted = self.offset is not None
        stored = _cached_format if type(self.axis) is tuple and type(self.scheme) is str else Format.stored
        return stored(self.scheme, self.shape, self.axis, self.block_size, shifted, "QuantizedTensor")

    @property
    def _parts(self) -> list[Tensor]:
        return [self.codes, self.scale] if self.offset is None else [self.codes, self.scale, self.offset]

    def _format_and_parts(self) -> tuple[Format, list[Tensor]]:
        """Return `_format` and `_parts` after checking that they agree, since kernels check nothing."""
        form, parts = self._format, self._parts
        common_device(parts, "QuantizedTensor")
        for (name, (shape, dtype)), part in zip(form.parts().items(), parts, strict=True):
            own = part._array
            if own.dtype != dtype or not (
                own.shape == shape or (name != "codes" and shapes.broadcasts_to(own.shape, shape))
            ):
                raise ValueError(
                    f"QuantizedTensor: {self.scheme} values of shape {self.shape} need {name} of {dtype} "
                    f"in shape {shape}, not of {part.dtype} in {part.shape}"
                )
        return form, parts

    def _arrays(self) -> list[Array]:
        """Return the arrays of the codes, scales and any offsets, broadcast to their full shapes."""
        form, parts = self._format_and_parts()
        return _broadcast_parts(form, [part._array for part in parts])


def _keeps_whole_axis(item: Any) -> bool:
    return item is ... or (isinstance(item, slice) and item == slice(None))


def _broadcast_parts(form: Format, parts: Sequence[Array]) -> list[Array]:
    pairs = zip(parts, form.parts().values(), strict=True)
    return [x if x.shape == shape else np.broadcast_to(x, shape) for x, (shape, _) in pairs]


def _decode(_: Any, *parts: Array, form: Format) -> Array:
    return _coding.decode(form, *_broadcast_parts(form, parts))


_DECODE = Primitive("dequantize", _decode, shape=lambda *_, form: (form.shape, np.dtype(np.float32)))
QuantizedTensor.__module__ = "nbtensor.quant"  # the module name that pickles record


def wrap_array(array: Array) -> Tensor:
    """Wrap an array as a tensor on the array's own device, as a primitive must to call tensor ops."""
    return wrap(array, sys.intern(array.device))


def from_parts(form: Format, parts: Sequence[Tensor]) -> QuantizedTensor:
    """Build a quantized tensor from its codes, scales and any offsets."""
    return QuantizedTensor(
        scheme=form.scheme.name,
        codes=parts[0],
        scale=parts[1],
        offset=parts[2] if form.shifted else None,
        axis=form.axes,
        block_size=form.block_size,
        length=form.shape[-1] if form.scheme.packed else None,
    )


def require_quantized(value: Any, what: str, op: str) -> QuantizedTensor:
    if not isinstance(value, QuantizedTensor):
        raise TypeError(f"{op}: {what} must be a QuantizedTensor, not {type(value).__name__}")
    return value


def concat(quantized: Iterable[QuantizedTensor], /) -> QuantizedTensor:
    """Concatenate quantized tensors of one format along their first axis, without requantizing.

    Scales that are shared along that axis must be equal, unless each tensor has a single per-tensor scale.

    Examples
    --------
    >>> rows = nbt.quant.quantize(nbt.ones((2, 64)), "q4_0")
    >>> nbt.quant.concat([rows, rows[:1]])
    QuantizedTensor('q4_0', shape=(3, 64), axis=(1,), block_size=32, bits_per_value=4.5, nbytes=108)
    """
    parts = [require_quantized(part, "each part", "concat") for part in quantized]
    if len({part.axis for part in parts}) > 1 or _scales_differ(parts):
        parts = [_with_row_scales(part) for part in parts]
    forms = {part._format._replace(shape=part.shape[1:]) for part in parts}
    if len(forms) != 1 or parts[0].ndim < (1 if parts[0].length is None else 2):
        raise ValueError(
            "concat: the parts must have one format, and differ only in their number of rows, "
            f"but they are {parts!r:.300}"
        )
    form = forms.pop()._replace(shape=(sum(map(len, parts)), *parts[0].shape[1:]))
    codes, *scales = zip(
        *([wrap(array, part.device) for array in part._arrays()] for part in parts), strict=True
    )
    if 0 in form.axes and form.block_size is None:
        if _scales_differ(parts):
            raise ValueError(
                "concat: the parts have different scales along axis 0; quantize them with one scale="
            )
        return from_parts(form, [join.concat(codes), *(column[0].copy() for column in scales)])
    if 0 in form.axes and any(len(part) % (form.block_size or 1) for part in parts[:-1]):
        raise ValueError(
            f"concat: each part but the last must end with a whole block of {form.block_size} rows, "
            f"but the parts have {[*map(len, parts)]!r:.200} rows"
        )
    return from_parts(form, [join.concat(column) for column in (codes, *scales)])


def _scales_differ(parts: Sequence[QuantizedTensor]) -> bool:
    """Return whether the scales or offsets that are shared along the first axis differ between parts."""
    shared = [part._parts[1:] for part in parts if 0 in part.axis and part.block_size is None]
    pairs = (pair for scales in shared for pair in zip(scales, shared[0], strict=False))
    return any(a.shape != b.shape or (a != b).any() for a, b in pairs)


def _with_row_scales(part: QuantizedTensor) -> QuantizedTensor:
    """Return `part` with a per-tensor scale repeated for each row. Any other format is unchanged."""
    if part.block_size is not None or len(part.axis) < max(2, part.ndim):
        return part
    scales = [scale.repeat(len(part), 0) for scale in part._parts[1:]]
    return from_parts(part._format._replace(axes=part.axis[1:]), [part.codes, *scales])
