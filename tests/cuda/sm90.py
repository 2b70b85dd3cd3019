"""Compiling for an H100 with no GPU, and what must hold for the code of every kernel."""

import re
from typing import NamedTuple

from nbtensor._runtime.cuda.kernel import THREADS

CAPABILITY = (9, 0)
FLOAT64_ARITHMETIC = re.compile(r"^\s*(?:@\S+\s+)?(?!ld\.|st\.|mov\.|selp\.|\.reg)\S*\.f64.*", re.MULTILINE)
WIDE_TYPE = re.compile(r"'(float64|complex128|u?int(32|64))'")  # which promotes to float64
REPORT = re.compile(r"(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL)

# No kernel may use local memory, with three exceptions. NVIDIA's sine and cosine reduce huge angles in a
# local array, by this table, on a path that is seldom taken.
LARGE_ANGLES = "__cudart_i2opi"
# A kernel whose registers are limited by launch bounds may spill a few bytes in a variant that no
# benchmark launches, such as a reduction with tags, or a row of float64 that only just fits.
BOUNDED_SPILL = 256
# And a loop in scalar code runs on one thread, whose registers may be fewer than the program's live values.
SCALAR_LOOP = "nest.compiled('if thread_index() == 0:"
MOST_REGISTERS = 254  # of a thread's 255, since a float64 takes a pair


class Compiled(NamedTuple):
    """A kernel's PTX, and what each of its threads needs."""

    code: str
    stack: int  # bytes of local memory, for spills and for arrays that could not stay in registers
    spilled: int
    registers: int


_checked = {}


def compiling(load):
    """Wrap `Simulator.load`, so that each kernel is first compiled for sm_90 and checked."""

    def both(gpu, name, description, make, threads):
        check(name, description, make, threads)
        return load(gpu, name, description, make, threads)

    return both


def check(name, description, make, threads):
    from nbtensor._runtime.cuda import images

    if description not in _checked:
        code = images.ptx(make(), name, threads, CAPABILITY)
        assert ".extern" not in code, description
        if name in ("nbtensor_elementwise", "nbtensor_by_vectors", "nbtensor_transposed") and _is_narrow(
            description
        ):
            assert not FLOAT64_ARITHMETIC.findall(code), description
        kernel = assembled(code)
        assert ".local" not in code or LARGE_ANGLES in code, f"an array left its registers: {description}"
        is_bounded = ".minnctapersm" in code or threads > THREADS
        must_spill = SCALAR_LOOP in description and kernel.registers >= MOST_REGISTERS
        assert must_spill or kernel.spilled <= BOUNDED_SPILL * is_bounded, (
            f"{kernel.spilled} bytes spill, with {kernel.registers} registers: {description}"
        )
        _checked[description] = kernel
    return _checked[description]


def assembled(code):
    """Assemble as `images.assembled` does, and parse the log.

    NVIDIA's cache is off, since a hit logs nothing.
    """
    from cuda.bindings import nvjitlink

    source, options = code.encode() + b"\0", ["-arch=sm_{}{}".format(*CAPABILITY), "-verbose", "-no-cache"]
    handle = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(handle)
        nvjitlink.get_info_log(handle, log := bytearray(nvjitlink.get_info_log_size(handle)))
    finally:
        nvjitlink.destroy(handle)
    return Compiled(code, *map(int, REPORT.search(log.decode()).groups()))


def _is_narrow(description):
    """Whether a kernel has only float32 and narrower types.

    Quantization's scales use float64, to round once.
    """
    return not WIDE_TYPE.search(description) and not re.search(r"_step|offset_for|shifted_value", description)
