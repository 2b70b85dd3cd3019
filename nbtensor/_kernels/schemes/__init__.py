"""The quantization formats, one family to a file. The kernels of every target are generated from these."""

from nbtensor._kernels.schemes import fp8_e4m3, fp8_e5m2, int8, mxfp4, nf4, q8_0
from nbtensor._kernels.schemes.packed_blocks import Q4_0, Q5_0, Q6_0
from nbtensor._kernels.schemes.packed_integers import INT4, INT5, INT6

_INTEGERS = int8.SCHEME, INT6, INT5, INT4
_FLOATS = fp8_e4m3.SCHEME, fp8_e5m2.SCHEME, nf4.SCHEME, mxfp4.SCHEME
_BLOCKS = q8_0.SCHEME, Q6_0, Q5_0, Q4_0

SCHEMES = {scheme.name: scheme for scheme in (*_INTEGERS, *_FLOATS, *_BLOCKS)}
