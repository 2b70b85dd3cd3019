"""Quantization: storing floats as small codes and a few scales."""

from nbtensor.quant._quantize import dequantize, quantize
from nbtensor.quant._quantized_tensor import QuantizedTensor

__all__ = ["QuantizedTensor", "dequantize", "quantize"]
