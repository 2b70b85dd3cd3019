"""Assertions and tools that many tests share."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import nbtensor as nbt

ROOT = Path(__file__).parent.parent


def assert_same(tensor, expected):
    """Assert that the shapes, the dtypes and all values are equal."""
    np.testing.assert_array_equal(tensor.numpy(), np.asarray(expected), strict=True)


def assert_close(tensor, expected, ulps=32):
    """As `assert_same`, but a float may be off by `ulps * eps * (1 + abs(expected))`."""
    expected = np.asarray(expected)
    if expected.dtype.kind not in "fc":
        return assert_same(tensor, expected)
    tolerance = ulps * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(tensor.numpy(), expected, tolerance, tolerance, strict=True)


def tracked(data, dtype=None):
    """Return a new tensor that requires gradients."""
    return nbt.Tensor(data, dtype, requires_grad=True)


def assert_gradients(function, arrays, order=1, seed=0):
    """Compare the gradient of a random projection with central differences, along random directions.

    An `order` above 1 also checks forward mode, and then the gradient's own derivatives in the same way.
    """
    random, step = np.random.default_rng(seed), 1e-6
    weights = random.normal(size=function(*map(tracked, arrays)).shape)

    def projected(*inputs):
        return (function(*inputs) * weights).sum()

    def gradients(*inputs):
        parts = projected(*inputs).gradient(*inputs, create_graph=True)
        zero = sum(0 * nbt.nansum(x) for x in inputs)  # keeps a constant gradient on the graph
        return nbt.concat(parts, axis=None) + zero

    inputs = list(map(tracked, arrays))
    for k, gradient in enumerate(projected(*inputs).gradient(*inputs)):
        assert (gradient.shape, gradient.dtype) == (arrays[k].shape, arrays[k].dtype)
        direction = random.normal(size=gradient.shape)
        moved = [[*arrays[:k], arrays[k] + sign * step * direction, *arrays[k + 1 :]] for sign in (1, -1)]
        ends = [projected(*map(tracked, point)).item() for point in moved]
        expected = (ends[0] - ends[1]) / (2 * step)
        np.testing.assert_allclose((gradient.numpy() * direction).sum(), expected, rtol=1e-5, atol=1e-6)
        if order > 1:
            tangents = [direction if j == k else np.zeros(a.shape) for j, a in enumerate(arrays)]
            forward = (nbt.jvp(function, arrays, tangents)[1] * weights).sum()
            np.testing.assert_allclose(forward, expected, rtol=1e-5, atol=1e-6)
    if order > 1:
        assert_gradients(gradients, arrays, order - 1, seed + 1)


def start_python(code, **environment):
    """Start a new interpreter on `code`, with `sys`, `np` and `nbt` imported and these variables set."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | {k: str(v) for k, v in environment.items()}
    source = "import sys, numpy as np, nbtensor as nbt\n" + textwrap.dedent(code)
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, "-c", source], env=environment, stdout=pipe, stderr=pipe, text=True
    )


def output_of(process):
    """Wait for `process` to succeed, and return what it printed."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run_python(code, **environment):
    """Return what `code` prints in a new interpreter, which has imported `sys`, `np` and `nbt`."""
    return output_of(start_python(code, **environment))


def guarded(array, at_end):
    """Return a copy that lies against a guard page: at its end if `at_end`, or else at its start.

    Kernels use raw pointers, which nothing checks, so this turns an access past that edge into a crash.
    """
    if sys.platform == "win32":
        pytest.skip("needs mprotect")
    page, size = mmap.PAGESIZE, array.nbytes
    memory = np.frombuffer(mmap.mmap(-1, (size // page + 3) * page), np.uint8)
    for start in (0, len(memory) - page):
        place = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(place, ctypes.c_size_t(page), 0) == 0
    inside = memory[page:-page]
    copy = (inside[-size:] if at_end else inside[:size]).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
