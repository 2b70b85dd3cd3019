"""Python source compiled straight to LLVM IR does what Python does with it."""

import ctypes
import itertools
import operator

import numba
import numpy as np
import pytest
from numba.core.registry import cpu_target

from nbtensor._kernels.scalar.program import define
from nbtensor._runtime import lanes
from nbtensor._runtime.cuda import simulator_numba
from nbtensor._runtime.cuda.scalar_lowering import LOWERINGS
from nbtensor._runtime.direct.builtins import BUILTINS
from nbtensor._runtime.direct.emitter import Emitter, Register
from nbtensor._runtime.native import direct, native
from tests.checks import run_python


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


@native
def _inferred(source):
    return define("function(a, b)", source.split("\n"))


EARLY_EXITS = """\
total = 0
for i in range(a, -9, -2):
    if i == b:
        continue
    for j in range(4):
        if 0 < i * j <= b:
            return total
        total += j - i
    if total > 30:
        break
return total"""


@pytest.mark.parametrize(
    "source",
    [
        EARLY_EXITS,
        "if a < b:\n    c = np.int8(a)\nelse:\n    c = b / 4\nreturn np.int64(c * 8)",
        "x, y = np.int8(1), np.int8(0)\nfor _ in range(9):\n    y = x\n    x = x * a\nreturn y",
        "x = 0\nwhile x < 3:\n    x += 0.25\nx = np.int8(x * 100)\nreturn x",
        "x = np.float32(0)\nfor _ in range(b):\n    x += 0.1\nreturn to_bits(x)",
        "return bit_width(np.int8(a) if a else np.uint16(b)) + bit_width(np.float32(a) * np.uint16(b))",
        "return (a or b) * 100 + (a and b) + min(a, b, 1)",
        "return a // b * 100 + a % b + a // 4 * 1000 + a % 4 * 10000 + (a << 63) // (b - 1)",
    ],
)
def test_scalar_kernels_mean_what_they_do_in_numba(source):
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(_inferred(source))
    peer = simulator_numba.linker_with(LOWERINGS).link(define("function(a, b)", source.split("\n")))
    peer = numba.njit(peer, error_model="numpy")
    for a, b in itertools.product((-7, 0, 2, 9), (-3, 0, 2, 5)):
        assert function(a, b) == peer(a, b)


def test_operators_give_numbas_types():
    e, context = Emitter("", "", BUILTINS, infers_types=True), cpu_target.typing_context
    context.refresh()
    names = {
        "+": "add",
        "*": "mul",
        "/": "truediv",
        "//": "floordiv",
        "<<": "lshift",
        ">>": "rshift",
        "&": "and_",
    }
    for (symbol, name), *pair in itertools.product(
        names.items(), *[map(np.dtype, "?bBhHiIqQfd") for _ in "ab"]
    ):
        if symbol in "+*/" or all(dtype.kind != "f" for dtype in pair):
            theirs = context.resolve_function_type(
                getattr(operator, name), tuple(map(numba.from_dtype, pair)), {}
            )
            ours = e.binary(symbol, *(Register("%x", dtype) for dtype in pair))
            assert numba.from_dtype(ours.dtype) == theirs.return_type, (symbol, pair)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("if a:\n    c = 1\nreturn c", "`c` is not set"),
        ("for i in range(a):\n    pass\nreturn i", "`i` is not set"),
        ("c = 0\nwhile a:\n    c = pointer(b, np.int8)\nreturn c", "`c` is not set"),
        ("return a if a else pointer(b, np.int8)", "no common type"),
        ("return np.float32(a) ** 2", "float exponent"),
        ("return math.copysign(np.float32(a), np.int8(b))", "narrow integer"),
        ("for i in reversed(a):\n    pass", "needs a range"),
        ("return min(a, b, key=abs)", "by position"),
        ("return [k for k in range(3) if k][0]", "comprehension"),
        ("return +a", "unary plus"),
        ("assert a", "does not support the syntax `assert a`"),
    ],
)
def test_syntax_that_might_differ_from_numba_is_refused(source, message):
    with pytest.raises(TypeError, match=message):
        _inferred(source)


def test_large_ops_and_their_gradients_never_import_numba(tmp_path):
    code = """
        x = nbt.ones((300, 400), nbt.float32, requires_grad=True)
        nbt.nn.functional.layer_norm(x + x, (400,)).sum().backward()
        print("nbtensor._runtime.direct.vectorizer" in sys.modules, "numba" in sys.modules)
    """
    assert run_python(code, NBTENSOR_CACHE_DIR=tmp_path) == "True False"
