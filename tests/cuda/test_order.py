"""Sorting and selection: in shared memory, through memory, and over segments."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.cuda import sort
from tests.cuda.checks import assert_agrees, assert_as_on_cpu, dense, sample

pytestmark = pytest.mark.gpu


def awkward(dtype, *shape):
    """With many ties, and for floats, both zeros, infinities and NaNs of either sign."""
    x, random = sample(dtype, *shape), np.random.default_rng(1)
    pool = (
        x.reshape(-1)[:5]
        if x.dtype.kind in "biu"
        else np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan])
    )
    return np.where(random.random(shape) < 0.3, random.choice(pool, shape).astype(x.dtype), x)


def assert_sorts(x, descending):
    order = nbt.argsort(x, descending=descending).numpy()
    assert_agrees(nbt.argsort(dense(x), descending=descending), order)
    assert_agrees(nbt.sort(dense(x), descending=descending), np.take_along_axis(x, order, -1))


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "float16", "bfloat16", "float32", "uint64", "float64"]
)
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("shape", [(100, 70), (2, 9000)])
def test_sorts_are_stable_and_keep_every_bit(dtype, descending, shape):
    assert_sorts(awkward(dtype, *shape), descending)


@pytest.mark.parametrize(
    "shape", [(700, 1), (700, 2), (600, 16), (3, 2048), (3, 2049), (2, 4096), (2, 4097), (100_000,)]
)
def test_lengths_around_a_tile(shape):
    assert_sorts(awkward("float32", *shape), False)


def test_blocks_that_take_several_tiles_and_wide_positions(sizes):
    sizes(enough_blocks=6, narrow_positions=0)
    assert_sorts(awkward("float32", 50_001), True)


def test_many_spans_have_their_counts_summed_beforehand(monkeypatch):
    monkeypatch.setattr(sort, "FEW_SPANS", 2)
    assert_sorts(awkward("float32", 2, 20_000), False)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "float32", "int64", "float64"])
@pytest.mark.parametrize("mode", ["largest", "smallest"])
@pytest.mark.parametrize(
    ("shape", "k"), [((5, 1000), 1), ((3, 20_000), 5), ((2, 30_000), 700), ((9, 100), 3)]
)
def test_top_k_breaks_ties_by_index(dtype, mode, shape, k):
    for x in (awkward(dtype, *shape), sample(dtype, *shape)):
        assert_as_on_cpu(lambda x: nbt.top_k(x, k, mode=mode), x)


@pytest.mark.parametrize("make", [np.arange, np.zeros, lambda size: np.full(size, np.nan)])
def test_top_k_over_several_rounds_of_ordered_or_equal_values(make):
    assert_as_on_cpu(lambda x: nbt.top_k(x, 200), make(120_000).astype(np.float32))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(side):
    ordered, values = np.sort(awkward("float32", 3000)), awkward("float32", 50, 70)
    assert_as_on_cpu(lambda x, values: nbt.searchsorted(x, values, side), ordered, values)
