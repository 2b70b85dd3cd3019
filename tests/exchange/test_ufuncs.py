"""The methods and options of NumPy's ufuncs, on tracked tensors."""

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_close, assert_same, tracked
from tests.exchange.transformed import assert_as_numpy, assert_transforms

X = np.random.default_rng(0).uniform(0.5, 2, (5, 3))
MASK = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]], bool)
ASSOCIATIVE = [np.add, np.multiply, np.maximum, np.minimum, np.logaddexp, np.hypot]
NOT_ASSOCIATIVE = [np.subtract, np.divide]
LOGICAL = [np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
REPEATS = np.array([4, 0, -1, 4, 2])


def updated(ufunc, x, key, *values):
    x = x.copy()
    ufunc.at(x, key, *values)
    return x


@pytest.mark.parametrize("ufunc", ASSOCIATIVE + NOT_ASSOCIATIVE)
@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: f.outer(x[:2], x[4]),
        lambda f, x: f.reduce(x),
        lambda f, x: f.reduce(x, -1, keepdims=True, initial=1.5, where=MASK),
        lambda f, x: f.accumulate(x),
        lambda f, x: f.accumulate(x[:, :2], 1),
        lambda f, x: f.reduceat(x, [0, 3, 1, 1]),
        lambda f, x: updated(f, x, REPEATS, x[::-1] + 0.1),
        lambda f, x: updated(f, x, (slice(1, 3), [[0, 0], [2, 0]]), x[0, :2]),
        lambda f, x: updated(f, x, ([0, 0, 1], [2, -1, 2]), 1.5),
        lambda f, x: f(x, x[0] + 0.1, out=x * 3, where=MASK),
    ],
)
def test_methods_have_numpys_values_and_a_gradient(ufunc, call):
    assert_as_numpy(lambda x: call(ufunc, x), X)


@pytest.mark.parametrize("ufunc", ASSOCIATIVE)
def test_reduce_takes_several_axes_or_none_or_an_empty_one(ufunc):
    for array, options in [
        (X, {"axis": None}),
        (X, {"axis": ()}),
        (X[0, 0], {}),
        (-X[:1], {}),
        (X[:0], {"initial": 2}),
        (X, {"dtype": "float32"}),
    ]:
        assert_close(ufunc.reduce(tracked(array), **options), ufunc.reduce(array, **options))


@pytest.mark.parametrize(
    "key", [1, (1, 2), slice(2), [], MASK, (..., [0, 0]), (None, [1, 1]), ([1, 1], None, [2, 2])]
)
def test_at_takes_every_form_of_index(key):
    for ufunc, values in [(np.add, [2]), (np.multiply, [2]), (np.divide, [2]), (np.square, [])]:
        assert_close(updated(ufunc, tracked(X), key, *values), updated(ufunc, X, key, *values))


def test_logical_and_bitwise_methods_are_traced():
    def calls(x):
        return [
            part
            for f in LOGICAL
            for part in (f.reduce(x, where=MASK), f.accumulate(x), updated(f, x, REPEATS, x[::-1]))
        ]

    array = (X * 7).astype(np.uint8) % 5
    for ours, theirs in zip(nbt.fuse(calls, strict=True)(nbt.asarray(array)), calls(array), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.maximum.accumulate(x) + np.logaddexp.reduce(x) + np.subtract.reduce(x),
        lambda x: np.add.reduceat(x, [0, 2]) + np.log(x - 1, out=np.zeros_like(x), where=x > 1)[:2],
        lambda x: updated(np.maximum, updated(np.add, x, REPEATS, x), (x[:, 0] * 2).astype(int), x * 3),
        lambda x: updated(np.divide, x, [1, 1], x[:2]),
    ],
)
def test_methods_fuse_and_batch(call):
    assert_transforms(call, X)


def test_what_is_masked_out_reaches_neither_value_nor_gradient():
    x, y = tracked([1.0, np.nan, np.inf, 3]), tracked([2.0, 1, 1, 0])
    ratio = np.divide(x, y, out=np.full_like(x, 7), where=np.isfinite(x) & (y != 0))
    assert ratio.tolist() == [0.5, 7, 7, 7]
    assert [g.tolist() for g in ratio.sum().gradient(x, y)] == [[0.5, 0, 0, 0], [-0.25, 0, 0, 0]]


def test_the_dtype_option_sets_the_precision_of_the_computation():
    x = tracked([1e30], nbt.float32)
    assert_same(np.multiply(x, x, dtype=np.float64), np.float32([1e30]).astype(float) ** 2)
    assert_same(np.add(x, 1, dtype=np.float64).sum().gradient(x)[0], np.float32([1]))
    assert_same(np.add(tracked([1.5]), 1.5, dtype=int, casting="unsafe"), [2])
    with pytest.raises(TypeError, match="Cannot cast"):
        np.add(x, 1, dtype=int)


def test_untracked_tensors_get_numpys_own_loops():
    x = nbt.Tensor([1, 2])
    np.add.at(x, [0, 0], 1.5)
    assert x.tolist() == [3, 2] and np.add.reduce(x) == 5
    assert_same(np.gcd.accumulate(x), [3, 1])


@pytest.mark.parametrize(
    ("error", "match", "call"),
    [
        (IndexError, "add.at: index 5", lambda x: np.add.at(x, [0, 5], 1)),
        (IndexError, "maximum.at: index 5", lambda x: np.maximum.at(x, [0, 5], 9)),
        (ValueError, "multiply.at: cannot broadcast", lambda x: np.multiply.at(x, [0], np.ones(2))),
        (IndexError, "add.reduceat: index 5", lambda x: np.add.reduceat(x, [5])),
        (ValueError, "subtract.reduce: .* one axis", lambda x: np.subtract.reduce(x, None)),
        (ValueError, "subtract.reduce: .* initial", lambda x: np.subtract.reduce(x, where=MASK)),
        (ValueError, "add: cannot broadcast", lambda x: np.add(x, 1, out=x, where=[True, False])),
        (ValueError, "add: .*shape", lambda x: np.add(x, 1, out=x[0], dtype=float)),
        (TypeError, "add", lambda x: np.add(x, 1, out=x, where=x)),
        (TypeError, "make the target a tensor", lambda x: np.add.at(np.zeros(3), [0], x[0, 0])),
        (RuntimeError, "add.at: cannot write to a leaf", lambda x: np.add.at(tracked(X), [0], x[0])),
    ],
)
def test_bad_input_raises_before_a_write(error, match, call):
    x = tracked(X).copy()
    with pytest.raises(error, match=match):
        call(x)
    assert_same(x, X)
