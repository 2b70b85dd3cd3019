"""The tiles of elementwise ops, copies and reductions, over random layouts. Integer values add exactly."""

import math

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.cpu import tuning
from tests.checks import assert_same, guarded

SIZES = [1, 2, 3, 4, 5, 8, 13, 16, 17, 33, 64, 65, 130, 300, 3000]  # on each side of a vector and a tile


def random_shape(random):
    while math.prod(shape := random.choice(SIZES, random.integers(0, 5)).tolist()) > 30_000:
        pass
    return shape


def random_layout(random, shape, dtype, broadcasts=False):
    """Return an array whose axes may be permuted, padded, strided and reversed."""
    if broadcasts and random.random() < 0.4:
        shape = [size if random.random() < 0.6 else 1 for size in shape][random.integers(2) :]
    steps = random.choice([1, 1, 1, 1, 1, 2, 3, 4, -1], len(shape))
    order = random.permutation(len(shape)) if random.random() < 0.4 else np.arange(len(shape))
    padded_shape = np.array(shape, int) * abs(steps) + random.choice([0, 0, 3], len(shape))
    array = random.integers(-50, 50, padded_shape[order]).astype(dtype).transpose(np.argsort(order))
    return array[*(slice(None, None, step) for step in steps), ...][*map(slice, shape), ...]


@pytest.fixture(params=["cached", "streamed"])
def kernels(request, monkeypatch):
    """Use the kernels at every size, with tiles of their real size."""
    monkeypatch.setattr(tuning, "small_size", 0)
    monkeypatch.setattr(tuning, "task_size", 1 << 10)
    monkeypatch.setattr(tuning, "cache_bytes", lambda: 1 << 30 if request.param == "cached" else 0)
    tuning.forget_plans()


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "float64", "complex128"])
def test_a_copy_between_any_layouts_writes_only_its_target(kernels, dtype):
    random = np.random.default_rng(0)
    for _ in range(150):
        shape = random_shape(random)
        source, target = (
            random_layout(random, shape, dtype, broadcasts=True),
            random_layout(random, shape, dtype),
        )
        before = target.base.copy()
        nbt.asarray(target)[...] = source
        written = target.base.copy()
        target.base[...] = before
        target[...] = source
        assert_same(nbt.asarray(written), target.base)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_arithmetic_on_any_layouts_and_in_place(kernels, dtype):
    random = np.random.default_rng(1)
    for _ in range(150):
        shape = random_shape(random)
        x, y = (random_layout(random, shape, dtype, broadcasts=True) for _ in range(2))
        assert_same(nbt.subtract(x, y), np.asarray(x - y))
        target = random_layout(random, shape, dtype)
        expected, tensor = np.asarray(target - y), nbt.asarray(target)
        tensor -= y
        assert_same(tensor, expected)


def test_reductions_over_any_axes_of_any_layout(kernels):
    random = np.random.default_rng(2)
    for _ in range(150):
        x = random_layout(random, random_shape(random), "float32")
        axes = tuple(axis for axis in range(x.ndim) if random.random() < 0.5)
        assert_same(nbt.sum(x, axes), np.asarray(x.sum(axes)))
        for axis in (None, *axes[:1]):
            assert_same(nbt.argmax(x, axis), np.asarray(x.argmax(axis)))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("channels", [2, 3, 4, 5, 16])
def test_channels_are_split_and_merged_within_their_memory(kernels, dtype, channels):
    pixels = np.random.default_rng(3).integers(0, 200, (131, channels)).astype(dtype)
    for at_end in (False, True):
        for array in (pixels, pixels.T):
            assert_same(nbt.asarray(guarded(array, at_end)).T.copy(), array.T)


def test_a_result_is_laid_out_as_its_full_inputs_are_and_a_cast_in_c_order(kernels):
    x = nbt.ones((40, 50), nbt.float32).T
    assert (x - x[0]).flags.f_contiguous
    assert (x - x.copy()).flags.c_contiguous
    assert x.astype(nbt.float64).flags.c_contiguous


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_pieces_of_a_row_are_merged_in_order(monkeypatch, threads):
    monkeypatch.setattr(tuning, "bucket_size", 8)
    monkeypatch.setattr(tuning, "simd_sort_bytes", lambda: 1 << 37)
    nbt.set_num_threads(threads)
    for length in (17, 64, 257, 5001):
        x = np.random.default_rng(length).integers(0, length, length)
        x[::5] = np.iinfo(x.dtype).max  # which also pads the last vector
        for row in (x, np.sort(x), np.sort(x)[::-1]):
            assert_same(nbt.sort(guarded(row, at_end=True)), np.sort(x))


@pytest.mark.parametrize("density", [0, 0.001, 0.02, 0.5, 1])
def test_a_mask_selects_correctly_at_any_density(kernels, density):
    x, mask = np.arange(10_001.0), np.random.default_rng(4).random(10_001) < density
    assert_same(nbt.asarray(x)[guarded(mask, at_end=True)], x[mask])
