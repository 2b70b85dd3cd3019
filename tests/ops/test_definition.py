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


@pytest.mark.parametrize("name", ["argmax", "argmin", "nanargmax", "nanargmin"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_definition_may_give_an_index(name, dtype):
    values = VALUES.round().astype(dtype)  # with ties, and zeros of both signs
    values[::2, 0, ::2] = np.nan

    def indices(library, x):
        find = getattr(library, name)
        return find(x), find(x, -1), find(x, 1, keepdims=True), find(x.T, keepdims=True)

    x, fused = nbt.Tensor(values), nbt.fuse(lambda x: indices(nbt, x), strict=True)
    for eager, traced, expected in zip(indices(nbt, x), fused(x), indices(np, values), strict=True):
        assert_same(eager, np.asarray(expected))
        assert_same(traced, np.asarray(expected))
    assert_same(nbt.vmap(getattr(nbt, name))(x), getattr(np, name)(values.reshape(len(values), -1), 1))


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: nbt.fuse(f, strict=True), nbt.vmap])
def test_nanargmax_raises_only_for_a_slice_that_is_all_nan(transform):
    find = transform(lambda x: nbt.nanargmax(x, -1))
    assert find(nbt.Tensor([[np.nan, -np.inf], [-np.inf, np.nan]])).tolist() == [1, 0]
    with pytest.raises(ValueError, match="nothing but NaN"):
        find(nbt.Tensor([[1.0, 2.0], [np.nan, np.nan]]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_nanargmin_finds_an_all_nan_slice_along_any_axis(axis, keepdims, dtype):
    x = nbt.Tensor([[np.nan, 2.0], [1.0, np.nan]], dtype)
    expected = np.nanargmin(np.asarray(x, float), axis, keepdims=keepdims)
    assert_same(nbt.nanargmin(x, axis, keepdims=keepdims), np.asarray(expected))
    with pytest.raises(ValueError, match="nothing but NaN"):
        nbt.nanargmin(x * np.nan, axis, keepdims=keepdims)


def test_a_reduction_with_an_identity_skips_what_a_traced_mask_leaves_out():
    def statistics(x):
        rows = x[x[:, 0] > 0]
        return nbt.nanmax(rows), nbt.nanmin(rows, 0), nbt.nanmean(rows), nbt.nanstd(rows, 0)

    x = nbt.Tensor([[1.0, np.nan], [-5.0, 9.0], [3.0, 2.0]])
    for traced, eager in zip(nbt.fuse(statistics, strict=True)(x), statistics(x), strict=True):
        assert_close(traced, eager.numpy())


def test_nanargmax_of_a_large_batch_searches_several_axes():
    values = np.random.default_rng(0).normal(size=(300, 3, 400)).transpose(1, 2, 0)
    values[:, 0, 0] = np.nan
    expected, find = np.nanargmax(values.reshape(3, -1), 1), nbt.fuse(nbt.vmap(nbt.nanargmax), strict=True)
    for _ in range(2):
        assert_same(find(nbt.asarray(values)), expected)
