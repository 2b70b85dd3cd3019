"""Compiling a kernel to PTX, by either compiler, and assembling that. This needs no GPU and no driver."""

from __future__ import annotations

import contextlib
import importlib

from nbtensor._runtime import versions
from nbtensor._runtime.jit import Function


def ptx(function: Function, name: str, threads: int, capability: tuple[int, int]) -> str:
    """Compile `function`, which takes 64-bit integers, as the kernel `name` for blocks of up to `threads`."""
    versions.require(*versions.BOUNDS)
    compiler = "direct_compiler" if hasattr(function, "is_direct") else "compiler"
    return importlib.import_module(f"{__package__}.{compiler}").ptx(function, name, threads, capability)


def assembled(code: str, capability: tuple[int, int]) -> bytes:
    """Assemble PTX into a cubin. A driver loads that with no compile, even if it is older than the toolkit.

    If nvJitLink is missing or too old, this returns the PTX itself, which the driver also accepts.
    """
    from cuda.bindings import nvjitlink

    source = code.encode() + b"\0"
    with contextlib.suppress(RuntimeError, nvjitlink.nvJitLinkError):
        handle = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
        try:
            nvjitlink.add_data(handle, nvjitlink.InputType.PTX, source, len(source), "kernel")
            nvjitlink.complete(handle)
            image = bytearray(nvjitlink.get_linked_cubin_size(handle))
            nvjitlink.get_linked_cubin(handle, image)
            return bytes(image)
        finally:
            nvjitlink.destroy(handle)
    return source
