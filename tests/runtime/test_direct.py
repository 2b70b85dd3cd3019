"""Python source compiled straight to LLVM IR does what Python does with it."""

import ctypes
import itertools

import numpy as np
import pytest

from nbtensor._kernels.scalar.program import define
from nbtensor._runtime import lanes
from nbtensor._runtime.native import direct


@direct
def _address(source):
    return define("function(a, b)", source.split("\n"), **vars(lanes))


def compiled(source):
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(_address(source))


@pytest.mark.parametrize(
    "source",
    [
        "return a // b * 100 + a % b",
        "return (a >> 1) + (a << 2) - (~a & b | 1 ^ a)",
        "return min(a, b) * max(a, b) + abs(a)",
        "if a < b:\n    a, b = b, a\nelif a == b:\n    return 0\nreturn a - 2 * b",
        "total = 0\nfor k in range(a, 20, 3):\n    if k == b:\n        break\n    total += k\nreturn total",
        "while a < 50:\n    a += abs(b)\nreturn a",
    ],
)
def test_integers_branches_and_loops(source):
    function, in_python = compiled(source), define("function(a, b)", source.split("\n"))
    for a, b in itertools.product((-7, 0, 2, 9), (-3, 2, 5)):
        assert function(a, b) == in_python(a, b)


@pytest.mark.parametrize("count", [1, 7, 16])
def test_a_vector_touches_only_its_first_lanes(count):
    source = (
        "p = pointer(a, np.float32)\nstore_lanes(p, 0, b, load_lanes(p, 0, b, 16) * np.float32(2))\nreturn 0"
    )
    values = np.ones(20, np.float32)
    compiled(source)(values.ctypes.data, count)
    assert values.tolist() == [2] * count + [1] * (20 - count)
