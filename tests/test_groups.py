"""Segments by ids, `unique_inverse`, ranks and histograms, in corner cases and at full size."""

import numpy as np
import pytest
import scipy.stats

import nbtensor as nbt
from nbtensor import digitize, histogram, lexsort, ragged, rankdata
from nbtensor._kernels.cpu import hashing
from tests.checks import assert_close, assert_same, guarded, tracked
from tests.fusion.replays import replayed


def members(ids, groups):
    return np.split(np.argsort(ids, stable=True), np.bincount(ids, minlength=groups).cumsum()[:-1])


@pytest.mark.parametrize(
    ("rows", "width", "groups"), [(1_000_000, 1, 3), (90_000, 1, 5000), (30_000, 9, 700)]
)
def test_sums_and_variances_far_from_zero_are_accurate_and_the_same_at_any_thread_count(rows, width, groups):
    random = np.random.default_rng(0)
    ids = guarded(random.permutation(np.arange(rows) % groups), True)
    x = guarded(random.normal(1e4, size=(rows, width)).astype(np.float32), True)
    for function, reference in [(ragged.segment_sum, np.sum), (ragged.segment_var, np.var)]:
        one, many = (nbt.set_num_threads(count) or function(x, ids=ids) for count in (1, 5))
        assert_same(many, one)
        assert_close(one, np.float32([reference(x[own], 0, float) for own in members(ids, groups)]), 1)
    wide = x + random.normal(size=x.shape)  # float64 sums would reveal a change of order
    assert_same(*(nbt.set_num_threads(count) or ragged.segment_sum(wide, ids=ids) for count in (1, 5)))


@pytest.mark.parametrize(("groups", "k"), [(2, 1), (2, 6), (40, 20)])
def test_top_k_takes_the_first_of_ties_and_nan_last(groups, k, parallel):
    random = np.random.default_rng(0)
    ids, x = random.integers(groups, size=900), random.choice([np.nan, -np.inf, -0.0, 0, 1, 2], (900, 2))
    expected = np.full((groups, k, 2), -1)
    for found, own in zip(expected, members(ids, groups), strict=True):
        found[: len(own)] = own[np.argsort(-x[own], 0, stable=True)[:k]]
    best = ragged.segment_top_k(guarded(x, True), k, ids=guarded(ids, True))
    assert_same(best.indices, expected)
    assert_same(best.values, np.where(expected < 0, -np.inf, x[expected, [0, 1]]))


def test_nan_stays_in_its_group_and_an_empty_group_gets_a_default():
    x, by = tracked([2, np.nan, 2, 1, np.inf, 5]), {"ids": [0, 1, 0, 1, 3, 4], "num_segments": 6}
    nan, inf = np.nan, np.inf
    assert_same(ragged.segment_mean(x, **by), [2, nan, 0, inf, 5, 0])
    assert_same(ragged.segment_min(x, **by), [2, nan, inf, inf, 5, inf])
    assert_same(ragged.segment_max(x, **by), [2, nan, -inf, inf, 5, -inf])
    assert_same(ragged.segment_argmax(x, **by), [0, 1, -1, 4, 5, -1])
    assert_same(ragged.segment_var(x, **by, ddof=1), [0, nan, 0, nan, nan, 0])
    assert_close(ragged.segment_logsumexp(x, **by), [2 + np.log(2), nan, -inf, inf, 5, -inf])
    assert_same(ragged.segment_min(x, **by)[0].gradient(x)[0], [0.5, 0, 0.5, 0, 0, 0])
    assert_same(ragged.segment_std(x, **by)[0].gradient(x)[0], np.zeros(6))


def test_an_input_with_no_rows_gives_only_empty_groups():
    x = np.ones((0, 2))
    assert ragged.segment_sum(x, ids=[]).shape == (0, 2)
    assert_same(ragged.segment_var(x, ids=[], num_segments=1), [[0.0, 0]])
    assert_same(ragged.segment_min(x, ids=[], num_segments=1), [[np.inf, np.inf]])
    assert_same(ragged.segment_argmax(x, ids=[], num_segments=1), [[-1, -1]])
    assert_same(ragged.segment_top_k(x, 1, ids=[], num_segments=1).values, [[[-np.inf, -np.inf]]])


def test_narrow_ids_and_values_do_not_overflow():
    ids = np.int8([127, 0, 127])
    minima = ragged.segment_min(np.array([True, True, False]), ids=ids)
    assert minima[[0, 1, 127]].tolist() == [True, True, False]
    assert_same(ragged.segment_sum(np.uint8([200, 1, 200]), ids=ids, num_segments=300)[127], np.uint64(400))
    with pytest.raises(IndexError, match=r"segment_sum: .* row 2 is -127"):
        ragged.segment_sum([1, 2, 3], ids=np.int8([0, 1, -127]), num_segments=300)


def test_a_huge_id_is_refused_with_advice_to_renumber():
    with pytest.raises(ValueError, match=r"segment_sum: .* unique_inverse"):
        ragged.segment_sum([1.0], ids=[2**60])


@pytest.mark.parametrize("by", [{}, {"lengths": [1], "ids": [0]}, {"lengths": [1], "num_segments": 1}])
def test_segments_need_either_lengths_or_ids(by):
    with pytest.raises(TypeError, match="segment_sum: takes either"):
        ragged.segment_sum([1.0], **by)


def test_a_replay_checks_its_ids():
    fused = nbt.fuse(lambda x, ids: ragged.segment_sum(x, ids=ids, num_segments=2), strict=True)
    fused(nbt.ones(2), nbt.Tensor([0, 1]))
    assert_same(replayed(fused, nbt.ones(2), nbt.Tensor([1, 1])), [0.0, 2])
    with pytest.raises(IndexError, match="row 1 is -1"):
        fused(nbt.ones(2), nbt.Tensor([0, -1]))


def keys_of_every_kind():
    random = np.random.default_rng(0)
    few = np.append(random.integers(-(2**63), 2**63, 300), [-(2**63), 0, -1, 2**63 - 1])
    skewed = np.where(random.random(400_000) < 0.99, 7, np.arange(400_000))  # overflows the first tables
    unsigned = random.choice(few, 20_000).view(np.uint64)
    # The sample that sizes the hash table misses the key -5.
    rare = np.where(np.arange(20_000) == 9, -5, np.arange(20_000) % 3).astype(np.int8)
    return [random.choice(few, (200, 300)).T, skewed, unsigned, rare]


@pytest.mark.parametrize("keys", keys_of_every_kind(), ids=["any", "skewed", "unsigned", "rare"])
def test_hashing_gives_the_same_unique_inverse_as_a_sort(keys):
    assert hashing.unique_inverse(keys) is not None
    for ours, theirs in zip(nbt.unique_inverse(keys), np.unique(keys, return_inverse=True), strict=True):
        assert_same(ours, theirs)


def test_keys_that_all_collide_are_left_to_the_sort():
    folded = np.arange(1, 1001, dtype=np.uint64) * np.uint64(pow(0x9E3779B97F4A7C15, -1, 2**64))
    keys = np.tile(folded ^ folded >> np.uint64(32), 20)
    assert hashing.unique_inverse(keys) is None
    assert_same(nbt.unique_inverse(keys).inverse_indices, np.unique(keys, return_inverse=True)[1])


def test_lexsort_keeps_the_type_of_each_key():
    keys = [
        np.array([1j, 0, 1, -1j, 0]),
        np.array([0, np.nan, -0.0, 0, 1]),
        2**62 + np.array([1, 0, 1, 1, 0]),
    ]
    assert_same(lexsort(keys), np.lexsort(keys))


@pytest.mark.parametrize("method", ["average", "min", "max", "dense", "ordinal"])
def test_ranks_are_those_of_scipy(method):
    integers = np.random.default_rng(0).integers(4, size=(3, 8, 2))
    with_nans = np.where(np.arange(48).reshape(integers.shape) % 17 == 3, np.nan, integers)
    for axis in (None, 1):
        expected = scipy.stats.rankdata(integers, method, axis=axis)
        assert_same(
            rankdata(integers, method, axis=axis), expected.astype(float if method == "average" else int)
        )
        for policy in ("propagate", "omit"):
            options = {"axis": axis, "nan_policy": policy}
            assert_same(
                rankdata(with_nans, method, **options), scipy.stats.rankdata(with_nans, method, **options)
            )


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize(
    ("bins", "ends"),
    [(30, None), (77, (-0.7, 7)), (10, np.array([0.1, 1.1])), ("fd", None), ([0, 1, 1, 3, 3], None)],
)
def test_values_on_and_beside_the_edges_fall_where_numpy_puts_them(dtype, bins, ends):
    edges = np.histogram_bin_edges(np.array([-3, 9], dtype), bins, ends)
    x = np.concatenate([np.nextafter(edges, edges + step) for step in (-1, 0, 1)] + [[-3, 9]]).astype(dtype)
    for ours, theirs in zip(histogram(x, bins, ends), np.histogram(x, bins, ends), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        ([], {}),
        ([2.0, 2.0], {"density": True}),
        ([np.nan, np.inf, -np.inf, 0.5], {"range": (0, 1), "weights": [np.nan, 1, 2, 3]}),
        ([1.0, np.inf, np.nan], {"bins": [-np.inf, 0, np.inf]}),
        ([1.0, 2.0], {"weights": [1j, 2]}),
    ],
)
def test_histograms_of_empty_constant_or_non_finite_data_match_numpy(x, options):
    for ours, theirs in zip(histogram(x, **options), np.histogram(x, **options), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("edges", [[1, 2, 2, 4], [4, 2, 2, 1], [2, 2], []])
@pytest.mark.parametrize("right", [False, True])
def test_digitize_matches_numpy_on_tied_descending_or_empty_edges(edges, right):
    x = [0, 1, 2, 3, 4, 5, np.nan]
    assert_same(digitize(x, edges, right), np.digitize(x, edges, right))
