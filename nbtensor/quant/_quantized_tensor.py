"""The result of quantization."""

from __future__ import annotations

from dataclasses import dataclass

from nbtensor._base.dtypes import float32
from nbtensor._core import targets
from nbtensor._core.state import wrap
from nbtensor._core.targets import kernels_for
from nbtensor._tensor import Tensor
from nbtensor.quant._blocks import runs


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantizedTensor:
    """Codes that stand for ``codes * scale + offset``. `quantize` makes these.

    Attributes
    ----------
    scheme
        The name of the format.
    codes
        One int8 for each value.
    scale
        float32. It has size 1 along `axis`, or with `block_size`, one entry for each block.
    offset
        float32 in the shape of `scale`, or None if the quantization is symmetric.
    axis
        The axes along which values share a scale.
    block_size
        How many values along that axis do, or None if all do.

    Examples
    --------
    >>> nbt.quant.quantize(nbt.ones((4, 64)), "int8")
    QuantizedTensor('int8', shape=(4, 64), axis=(1,), nbytes=272)
    """

    scheme: str
    codes: Tensor
    scale: Tensor
    offset: Tensor | None
    axis: tuple[int, ...]
    block_size: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return self.codes.shape

    @property
    def device(self) -> str:
        """Where the codes are."""
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The bytes that codes, scales and offsets take together."""
        return self.codes.nbytes + self.scale.nbytes + (0 if self.offset is None else self.offset.nbytes)

    def dequantize(self) -> Tensor:
        """Return the values that the codes stand for, as float32."""
        decode, out = (
            kernels_for(self.device).quantize.dequantize,
            targets.empty(self.shape, float32, self.device),
        )
        codes, scale, offset = (
            self.codes._data,
            self.scale._data,
            None if self.offset is None else self.offset._data,
        )
        if self.block_size is None:
            decode(codes, scale, offset, out)
        else:
            for run in runs(self.axis[0], self.shape[self.axis[0]], self.block_size):
                offsets = None if offset is None else run.of_scales(offset)
                decode(run.of_values(codes), run.of_scales(scale), offsets, run.of_values(out))
        return wrap(out, self.device)

    def __repr__(self) -> str:
        fields = [repr(self.scheme), f"shape={self.shape}", f"axis={self.axis}"]
        fields += [f"block_size={self.block_size}"] * (self.block_size is not None)
        fields += ["symmetric=False"] * (self.offset is not None)
        return f"QuantizedTensor({', '.join(fields)}, nbytes={self.nbytes})"
