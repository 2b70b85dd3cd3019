"""The fast paths for operators and subscripts must agree with the general ones, which an observer forces."""

import contextlib
import itertools
import operator
import sys

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._core.observers import Observer, observed_by, observers
from tests.checks import assert_same

BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex128",
]
NUMBERS = [0, 3, -1, 300, 2**70, 0.0, -0.0, 0.1, 1e300, np.nan, 1j, True, np.float64(0.1), np.int32(70)]


def outcome(function, general):
    """Return the function's result, to the bit, or else its error."""
    try:
        with observed_by(Observer()) if general else contextlib.nullcontext():
            results = function()
    except (IndexError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        return type(error), str(error)
    return [(x.dtype, x.shape, x.requires_grad, repr(x.astype(np.complex128).tolist())) for x in results]


def assert_ways_agree(function, *labels):
    expected = outcome(function, True)  # this also caches the loop that the fast path looks for
    assert outcome(function, False) == expected, labels


def tensor(dtype, shape):
    return nbt.Tensor([-100, 0, 7, 2, 127, 1])[: int(np.prod(shape))].astype(dtype).reshape(shape)


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("name", BINARY + COMPARISONS)
def test_operators_on_any_dtypes_and_numbers(name, shape):
    apply, in_place = getattr(operator, name), getattr(operator, f"i{name.rstrip('_')}", None)
    others = [*NUMBERS, *(tensor(dtype, shape) for dtype in DTYPES), np.full(shape, 2, np.int16)]
    for dtype, y in itertools.product(DTYPES, others):
        x = tensor(dtype, shape)
        assert_ways_agree(lambda x=x, y=y: [apply(x, y)], dtype, y)
        assert_ways_agree(lambda x=x, y=y: [apply(y, x)], y, dtype)
        if in_place:
            assert_ways_agree(lambda x=x, y=y: [in_place(x.copy(), y)], dtype, y)


KEYS = [
    1, -7, np.int64(2), True, 1.5, None, ..., (), (1, 2), (1, 9), (1, 2, 3), (..., 0), (..., ...),
    (0, ..., None), slice(1, None), slice(None, None, -2), slice(0, 0), slice(None, None, 0), slice(0.5),
    (slice(None), 1), [0, 0], nbt.Tensor(1), nbt.Tensor(9), nbt.Tensor(1.0), nbt.Tensor(True),
    (slice(None), nbt.Tensor(-1)), slice(nbt.Tensor(1), None), nbt.Tensor([2, 0, 2]), nbt.Tensor([3]),
    nbt.Tensor([2**64 - 1], np.uint64), nbt.Tensor([1], np.uint8), nbt.Tensor([True, False, True]),
    nbt.arange(12).reshape(3, 4) % 3 == 0, nbt.zeros((4, 3), bool), (nbt.Tensor([0, 1]), 1),
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS, ids=lambda key: " ".join(repr(key).split()))
def test_subscripts(key):
    def read(tracked):
        x = nbt.arange(12.0).reshape(3, 4).copy().requires_grad_(tracked)
        picked = x[key]
        if tracked:
            return [picked, *(picked * picked).sum().gradient(x)]
        picked += 1  # this shows whether it is a view
        return [picked, x]

    def written(dtype, value):
        x = nbt.arange(12).reshape(3, 4).astype(dtype)
        x[key] = value(x) if callable(value) else value
        return [x]

    for tracked in (False, True):
        assert_ways_agree(lambda tracked=tracked: read(tracked))
    values = [*NUMBERS, [1, 2, 3, 4], nbt.ones((1, 1, 4)), nbt.ones(4, complex), nbt.arange(4), nbt.ones(5)]
    values += [
        lambda x: x[0],
        lambda x: x[::-1],
        lambda x: x[2, 1],
        lambda x: x.reshape(-1)[1:5],
        lambda x: x,
    ]
    for dtype, value in itertools.product([np.int8, np.float32, np.float64], values):
        assert_ways_agree(lambda dtype=dtype, value=value: written(dtype, value), dtype, value)


@pytest.mark.parametrize("size", [12, 40_000])
def test_a_write_reads_what_was_there_before_it(size):
    half = size // 2
    lines = [slice(half), slice(half, None), slice(1, half + 1), slice(None, None, 2), slice(None, None, -2)]
    for target, source in itertools.product(lines, repeat=2):
        x, y, expected = nbt.arange(float(size)), nbt.arange(float(size)), np.arange(float(size))
        x[target] = x[source]
        y[target] += y[source]
        before = expected.copy()
        expected[target] = before[source]
        assert_same(x, expected)
        expected[target] += before[target]
        assert_same(y, expected)


@pytest.mark.parametrize("strides", [(0,), (8, 8)])
def test_an_operator_in_place_changes_a_repeated_element_once(strides):
    memory = np.zeros(6)
    for _ in range(2):
        x = nbt.asarray(np.lib.stride_tricks.as_strided(memory, (3,) * len(strides), strides))
        x += 1.0
    assert memory.max() == 2


def test_a_write_that_fails_does_not_count():
    w = nbt.ones(3, requires_grad=True)
    y = w + w
    alias = y.detach()
    with pytest.raises(ValueError, match="broadcast"):
        alias[:] = nbt.ones(2)
    with pytest.raises(ValueError, match="broadcast"):
        alias += nbt.ones(2)
    assert_same(y.sum().gradient(w)[0], [2.0, 2, 2])
    alias[0] = 0.0
    with pytest.raises(RuntimeError, match="overwritten"):
        y.sum()


def test_a_small_gradient_passes_through_views_and_keeps_zeros_free_of_nan():
    x = nbt.Tensor([[0.0, 4.0], [9.0, 0.0]], requires_grad=True)
    roots = nbt.sqrt(x).T
    loss = roots[0, 1] * roots[1, 0] + nbt.flip(roots, 0)[0, :1].sum() + (x * x)[1, 0]
    assert_same(loss.gradient(x)[0], [[0.0, 1.0], [18 + 2 / 6, 0.0]])


def test_a_scope_that_is_exited_out_of_order_restores_only_its_own_setting():
    def untracked():
        with nbt.no_grad():
            yield

    w, steps, observer = nbt.ones(1, requires_grad=True), untracked(), Observer()
    next(steps)
    with observed_by(observer):
        steps.close()
        assert observers() == (observer,)
        assert (w * w).requires_grad
    assert not observers()
    assert (w * w).requires_grad


@pytest.mark.parametrize(
    ("code", "most"),
    [
        ("a + a", 2),
        ("2.0 * a", 4),
        ("w * 2.0", 9),
        ("a[1, 2]", 2),
        ("a[1:] += a[0]", 6),
        ("a @ a", 6),
        ("w[0]", 5),
    ],
)
def test_a_small_op_makes_few_python_calls(code, most):
    scope, calls = {"a": nbt.ones((3, 3)), "w": nbt.ones(3, requires_grad=True)}, []
    exec(compiled := compile(code, "<op>", "exec"), scope)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        exec(compiled, scope)
    finally:
        sys.setprofile(None)
    assert len(calls[1:]) <= most, calls
