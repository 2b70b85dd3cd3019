"""`nbt.random` draws from NumPy's generators, so these tests check the wrapper, not the distributions."""

import copy
import json
import pickle

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_close, assert_same, tracked

DRAWS = [
    ("random", [(2, 3), np.float32]),
    ("standard_normal", [5]),
    ("normal", [[1, 2], 3, (4, 2)]),
    ("normal", []),
    ("uniform", [-1, np.array([1.0, 2])]),
    ("uniform", [np.int8(-100), np.int8(100)]),
    ("exponential", [2, 5]),
    ("integers", [3, 9, 5, np.uint8]),
    ("binomial", [9, 0.3, 5]),
    ("poisson", [4, 5]),
    ("gamma", [2, 3, 5]),
    ("beta", [2, 3, 5]),
    ("permutation", [9]),
    ("permutation", [np.arange(12).reshape(3, 4), 1]),
    ("choice", [9, 4, False]),
    ("choice", [np.arange(3.0), (2, 2), True, [0.5, 0.25, 0.25]]),
]


@pytest.mark.parametrize(("name", "arguments"), DRAWS)
def test_a_seed_gives_numpys_numbers(name, arguments):
    ours, theirs = (getattr(library.random.default_rng(7), name)(*arguments) for library in (nbt, np))
    assert_close(ours, theirs, ulps=2)


@pytest.mark.parametrize("seed", [0, np.random.MT19937(0)])
def test_the_state_can_be_saved_and_restored(seed):
    random = nbt.random.Generator(seed)
    random.random(3, nbt.float32)
    saved, clones = json.dumps(random.state), [copy.copy(random), pickle.loads(pickle.dumps(random))]
    expected = random.random(5, nbt.float32).numpy()
    random.state = json.loads(saved)
    for generator in (random, *clones):
        assert_same(generator.random(5, nbt.float32), expected)


def test_float32_parameters_and_shuffling_keep_to_numpys_stream():
    ours, theirs, x, array = nbt.random.default_rng(0), np.random.default_rng(0), nbt.arange(9), np.arange(9)
    assert_same(ours.normal(np.float32([0, 1])), theirs.normal([0, 1]).astype(np.float32))
    ours.shuffle(x), theirs.shuffle(array)
    assert_same(x, array)


def test_spawned_generators_differ():
    assert len({child.random().item() for child in nbt.random.default_rng(0).spawn(3)}) == 3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_stay_below_one(dtype):
    x = nbt.random.default_rng(0).random(100_000, dtype, device="cpu:1")
    assert (x.dtype.name, x.device, x.min().item()) == (dtype, "cpu:1", 0)
    assert 0.99 < x.max().item() < 1


def test_gradients_flow_to_location_and_scale_or_raise():
    random, loc, scale = nbt.random.default_rng(0), tracked(1.0, nbt.float32), tracked(2.0, nbt.float32)
    x = random.normal(loc, scale, 9)
    by_loc, by_scale = x.sum().gradient(loc, scale)
    assert (x.dtype, by_loc.item()) == (nbt.float32, 9)
    assert_close(by_scale, ((x - 1) / 2).sum().numpy())
    with pytest.raises(TypeError, match="detach"):
        random.gamma(scale)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("normal", [0, -1]),
        ("uniform", [1, 0]),
        ("normal", [[1, 2], 1, 3]),
        ("integers", [0]),
        ("random", [-1]),
    ],
)
def test_bad_parameters_raise_and_draw_nothing(name, arguments):
    random = nbt.random.default_rng(0)
    before = random.state
    with pytest.raises(ValueError, match=name):
        getattr(random, name)(*arguments)
    assert random.state == before
