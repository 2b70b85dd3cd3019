"""The schemes in plain NumPy, and data for them."""

import gguf
import ml_dtypes
import numpy as np

from nbtensor._kernels.schemes import SCHEMES, nf4

NAMES = list(SCHEMES)
GGUF = {name: gguf.GGMLQuantizationType[name.upper()] for name in ("q8_0", "q5_0", "q4_0", "mxfp4")}
BLOCKS = [*GGUF, "q6_0"]  # whose blocks always have 32 values
FLOAT8 = {"fp8_e4m3": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def round_trip(x, name, axis=-1):
    """Quantize and dequantize float32 groups along `axis`. No group may be all zeros."""
    if name in ("q8_0", "q5_0", "q4_0"):
        return gguf.quants.dequantize(gguf.quants.quantize(x, GGUF[name]), GGUF[name])
    if name == "q6_0":
        step = np.take_along_axis(x, np.abs(x).argmax(axis, keepdims=True), axis) / -32
        return (np.floor(x * (1 / step) + 32.5).clip(0, 63) - 32) * step.astype(np.float16)
    peak = np.abs(x).max(axis, keepdims=True)
    if name == "nf4":
        levels = np.float32(nf4.LEVELS)
        return levels[np.abs((x * (1 / peak))[..., None] - levels).argmin(-1)] * peak
    if name == "mxfp4":
        scale = np.ldexp(np.float32(1), np.frexp(peak)[1] - 3)
        return (x / scale).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scale
    top = np.float32(
        {"int8": 127, "int6": 31, "int5": 15, "int4": 7, "fp8_e4m3": 448, "fp8_e5m2": 57344}[name]
    )
    steps = (x / (peak / top)).clip(-top, top)
    return (steps.astype(FLOAT8[name]).astype(np.float32) if name in FLOAT8 else np.rint(steps)) * (
        peak / top
    )


def blockwise(x, name, size, axis=-1):
    blocks = np.split(x, range(size, x.shape[axis], size), axis)
    return np.concatenate([round_trip(block, name, axis) for block in blocks], axis)
