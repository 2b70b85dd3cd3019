"""Quantization: storing floats as low-bit codes with shared scales, and computing with them."""

from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor.quant._gguf_blocks import to_gguf
from nbtensor.quant._linear import linear
from nbtensor.quant._quantize import dequantize, error, fake_quantize, quantize
from nbtensor.quant._quantized_tensor import QuantizedTensor, concat

__all__ = [
    "QuantizedTensor",
    "concat",
    "dequantize",
    "error",
    "fake_quantize",
    "linear",
    "quantize",
    "to_gguf",
]

_hint_module(globals())
