"""What the tests save. `version_1.safetensors` holds `everything()`, and is never to be written again."""

import json
import math

import numpy as np

import nbtensor as nbt
from nbtensor.quant import QuantizedTensor, quantize

RAMP = (np.arange(128, dtype=np.float32).reshape(2, 64) - 50) / 8
SCHEMES = ["int8", "int4", "fp8_e4m3", "fp8_e5m2", "nf4", "mxfp4", "q8_0", "q4_0"]
DTYPES = "bool int8 uint16 int32 uint64 float16 bfloat16 float32 float64 complex64 complex128"

# By safetensors type: the shape, the bytes, and what they load as.
NARROW = {
    "F4": ([2, 2], b"\x21\xf5", np.float32([[0.5, 1], [3, -6]])),
    "F6_E2M3": ([4], b"abc", np.uint8([97, 98, 99])),
    "F8_E4M3FNUZ": ([3], b"\x40\xff\x80", np.float32([1, -240, np.nan])),
    "F8_E5M2FNUZ": ([], b"\x44", np.float32(2)),
    "F8_E8M0": ([1], b"\x7f", np.uint8([127])),
    "C64": ([1], np.complex64(1 + 2j).tobytes(), np.complex64([1 + 2j])),
    "F8_E4M3": ([2], b"\x38\xc0", np.float32([1, -2])),
    "F32": ([1], np.float32(7).tobytes(), np.float32([7])),
}


def write_safetensors(path, header, data=b"", lead=b""):
    text = lead + json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_narrow(path, codes=NARROW):
    """Each tensor is named for its type."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for code in codes:
        shape, content, _ = NARROW[code]
        header[code] = {"dtype": code, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    write_safetensors(path, header, data)


def everything():
    return {
        "dtypes": {name: nbt.asarray([[0, 1, 2]], name) for name in DTYPES.split()},
        "schemes": [quantize(RAMP, name) for name in SCHEMES],
        "odd": quantize(RAMP[:, :5], "int4", 0, 1, symmetric=False),
        "weight": nbt.Tensor(RAMP[:, :3], requires_grad=True).T.detach().requires_grad_(),
        "shapes": (nbt.asarray(2.5), nbt.zeros((0, 3))),
        "plain": {1: None, "é": True, "big": 2**70, "floats": [0.1, -math.inf], "z": 1j, "none": [{}, ()]},
        "dtypes.bool": nbt.ones(1),
    }


def described(value):
    """Return a description of `value` that `==` compares in full."""
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    if isinstance(value, QuantizedTensor):
        return repr(value), described([value.codes, value.scale, value.offset, value.dequantize()])
    if isinstance(value, nbt.Tensor):
        return value.dtype, value.shape, value.requires_grad, value.tolist()
    return type(value), value
