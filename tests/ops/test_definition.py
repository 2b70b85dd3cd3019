"""A reduction that has only a definition and a rule works on every path, with no kernel of its own."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._base.dtypes import averaged, float64
from nbtensor._ops.definition import Definition, constant, extremum_of, mapped, sum_of
from nbtensor._ops.reducing import Reduction, count, with_kept_axes
from tests.checks import assert_close, assert_same


@Definition
def _root_mean_square(x):
    squares = mapped("x * x", x, working=float64)
    return sum_of(squares, "math.sqrt(x / y)", averaged(x.dtype), parameter=lambda count: count)


@Definition
def _share_near_maximum(x, margin):
    """Two folds, of which the second reads the first and a constant."""
    is_near = mapped("x >= y - z", x, extremum_of(x), constant(margin), working=float64)
    return sum_of(is_near, "x / y", parameter=lambda count: count)


ROOT_MEAN_SQUARE = Reduction(
    "root_mean_square",
    _root_mean_square,
    lambda g, x, out, axes: with_kept_axes(g / out, x.shape, axes) * x / count(x.shape, axes),
)
SHARE_NEAR_MAXIMUM = Reduction("share_near_maximum", _share_near_maximum, empty=0)

VALUES = np.random.default_rng(0).normal(size=(9, 5, 11))


def results(x, axis):
    value, gradient = nbt.value_and_grad(lambda x: ROOT_MEAN_SQUARE(x, axis, False).sum())(x)
    return value, gradient, SHARE_NEAR_MAXIMUM(x, axis, True, margin=0.75)


def assert_right(found, axis):
    roots = np.sqrt((VALUES**2).mean(axis, keepdims=True))
    shares = (VALUES.max(axis, keepdims=True) - 0.75 <= VALUES).mean(axis, keepdims=True)
    expected = roots.sum(), VALUES / roots * roots.size / VALUES.size, shares
    for own, reference in zip(found, expected, strict=True):
        assert_close(own.to("cpu"), reference)


@pytest.mark.parametrize("axis", [None, 0, 2, (0, 2)])
def test_eager_code_runs_it(path, axis):
    assert_right(results(nbt.Tensor(VALUES), axis), axis)


@pytest.mark.parametrize("axis", [None, 0, 2])
def test_a_trace_fuses_it(axis):
    assert_right(nbt.fuse(lambda x: results(x, axis), strict=True)(nbt.Tensor(VALUES)), axis)


def test_an_empty_slice_gives_the_declared_value():
    x = nbt.ones((2, 0), nbt.float32)
    assert_same(ROOT_MEAN_SQUARE(x, 1, False), np.full(2, np.nan, np.float32))
    assert_same(SHARE_NEAR_MAXIMUM(x, 1, False, margin=1.0), np.zeros(2))
    assert ROOT_MEAN_SQUARE(x, 0, False).shape == (0,)
