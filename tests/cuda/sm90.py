"""Compiling for an H100 with no GPU, and what must hold for the code of every kernel."""

import re

CAPABILITY = (9, 0)
FLOAT64_ARITHMETIC = re.compile(r"^\s*(?:@\S+\s+)?(?!ld\.|st\.|mov\.|selp\.|\.reg)\S*\.f64.*", re.MULTILINE)
WIDE_TYPE = re.compile(r"'(float64|complex128|u?int(32|64))'")  # which promotes to float64

checked = set()


def compiling(load):
    """`Simulator.load`, after the kernel has been compiled and checked."""

    def both(gpu, name, description, make, threads):
        if description not in checked:
            check(name, description, make, threads)
            checked.add(description)
        return load(gpu, name, description, make, threads)

    return both


def check(name, description, make, threads):
    from nbtensor._runtime.cuda import images

    code = images.ptx(make(), name, threads, CAPABILITY)
    assert images.assembled(code, CAPABILITY).startswith(b"\x7fELF"), description
    assert ".extern" not in code, description
    if name in ("nbtensor_elementwise", "nbtensor_by_vectors", "nbtensor_transposed") and _is_narrow(
        description
    ):
        assert not FLOAT64_ARITHMETIC.findall(code), description
    return code


def _is_narrow(description):
    """Of float32 and narrower types. Quantization's scales and offsets go by float64, to round once."""
    return not WIDE_TYPE.search(description) and not re.search(r"_step|offset_for|shifted_value", description)
