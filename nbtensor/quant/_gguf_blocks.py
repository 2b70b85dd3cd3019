"""GGUF's block layout: the bytes of a block's scale, followed by its codes."""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array, uint8
from nbtensor._core import targets
from nbtensor._core.state import wrap
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import QuantizedTensor, from_parts, require_quantized


def to_gguf(quantized: QuantizedTensor, /) -> Array:
    """Return a "q8_0", "q5_0", "q4_0" or "mxfp4" tensor in GGUF's block layout, as NumPy rows of bytes.

    Examples
    --------
    >>> nbt.quant.to_gguf(nbt.quant.quantize(nbt.ones((3, 64)), "q4_0")).shape
    (3, 36)
    """
    scheme = require_quantized(quantized, "the argument", "to_gguf")._format.scheme
    if not scheme.gguf_type or quantized.shape[-1] % (scheme.block_size or 1):
        raise ValueError(f"to_gguf: needs whole blocks of q8_0, q5_0, q4_0 or mxfp4, not {quantized!r}")
    codes, scale = (np.ascontiguousarray(targets.on_host(part)) for part in quantized._arrays())
    codes = codes.view(uint8).reshape(*scale.shape, _code_bytes(scheme))
    blocks = np.concatenate([scale[..., None].view(uint8), codes], -1)
    return blocks.reshape(*scale.shape[:-1], scale.shape[-1] * blocks.shape[-1])


def from_gguf(data: Array, form: Format) -> QuantizedTensor:
    """Return a quantized tensor copied from `data`, which holds bytes in GGUF's block layout."""
    scheme = form.scheme
    blocks = data.reshape(*form.scale_shape, scheme.scale.itemsize + _code_bytes(scheme))
    scale, codes = (np.array(part) for part in np.split(blocks, [scheme.scale.itemsize], -1))
    return from_parts(
        form,
        [wrap(codes.view(scheme.code).reshape(form.codes_shape)), wrap(scale.view(scheme.scale)[..., 0])],
    )


def _code_bytes(scheme: Scheme) -> int:
    return scheme.bytes_for(scheme.block_size or 0)
