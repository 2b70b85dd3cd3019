"""The formats of quantization, one file each. Every kernel on every target is generated from these."""

from nbtensor._kernels.schemes import fp8_e4m3, fp8_e5m2, int4, int8, mxfp4, nf4, q4_0, q8_0

SCHEMES = {
    module.SCHEME.name: module.SCHEME for module in (int8, int4, fp8_e4m3, fp8_e5m2, nf4, mxfp4, q8_0, q4_0)
}
