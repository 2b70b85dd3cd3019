"""Exact search, by floats and by integers."""

import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import quant
from nbtensor.quant import _nearest
from tests.checks import assert_gradients, assert_same
from tests.quant.references import normal

METRICS = ["dot", "cosine", "l2"]
metrics = pytest.mark.parametrize("metric", METRICS)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setitem(_nearest.CHUNK_ELEMENTS, False, 20_000)
    monkeypatch.setattr(_nearest, "QUERY_BATCH", 80)


def expected(queries, corpus, k, metric):
    q, c = (np.asarray(x.dequantize() if hasattr(x, "codes") else x, np.float64) for x in (queries, corpus))
    if metric == "cosine":
        q, c = (x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300) for x in (q, c))
    scores = np.linalg.norm(q[:, None] - c, axis=2) if metric == "l2" else (q[:, None] * c).sum(2)
    order = np.argsort(scores if metric == "l2" else -scores, 1, stable=True)[:, :k]
    return np.take_along_axis(scores, order, 1), order


def assert_finds(queries, corpus, k, metric):
    (values, indices), found = expected(queries, corpus, k, metric), nbt.nearest(queries, corpus, k, metric)
    assert_same(found.indices, indices)
    np.testing.assert_allclose(
        found.values, values, 1e-5, 1e-6 * np.abs(values[np.isfinite(values)]).max(initial=0)
    )


@metrics
@pytest.mark.parametrize("name", [None, "int8", "int4", "q8_0", "q6_0", "nf4"])
@pytest.mark.parametrize(("many", "k"), [(3, 1), (100, 7), (20, 40)])
def test_the_best_rows_are_found(metric, name, many, k, parallel):
    corpus = normal(1500, 64) * np.exp(normal(1500, 1, seed=2) / 4)
    corpus = corpus[:k] if k == 40 else corpus  # the whole of it, ranked
    queries = normal(many, 64, seed=3)  # for which no two of the best scores are within float32's rounding
    assert_finds(queries, quant.quantize(corpus, name) if name else corpus, k, metric)


@metrics
@pytest.mark.parametrize("quantized", [False, True])
def test_ties_go_to_the_lowest_index(metric, quantized, parallel):
    corpus = np.tile(np.float32([[127, 0, 0], [0, 127, 0], [0, 0, 0]]), (3000, 1))
    queries = np.tile(np.float32([[4, 1, 0], [0, 0, metric == "l2"]]), (10, 1))
    assert_finds(queries, quant.quantize(corpus, "int8") if quantized else corpus, 20, metric)


def test_an_integer_corpus_is_ranked_at_the_queries_full_precision():
    queries = np.tile(np.float32([1000, 1]), (16, 1))  # whose second element rounds to no int8 at all
    corpus = np.stack([np.full(255, 127), np.random.default_rng(0).permutation(255) - 127], 1)
    assert_finds(queries, quant.quantize(corpus, "int8"), 3, "dot")


def test_close_points_far_from_the_origin():
    clusters = np.repeat(np.float32([[1e4], [-1e4], [3e3]]), 400, 0)
    assert_finds((normal(1200, 8, seed=1) + clusters)[::60], normal(1200, 8) + clusters, 5, "l2")


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("size", [1e-25, 1e25])
@pytest.mark.parametrize("many", [2, 20])
@pytest.mark.parametrize("quantized", [False, True])
def test_squares_beyond_the_range_of_float32(metric, size, many, quantized):
    queries, corpus = normal(many, 32, seed=1) * np.float32(size), normal(200, 32) * np.float32(size)
    assert_finds(queries, quant.quantize(corpus, "int8") if quantized else corpus, 3, metric)


@metrics
@pytest.mark.parametrize(
    ("name", "length", "options"),
    [
        ("q4_0", 160, {}),
        ("int8", 150, {"block_size": 64, "symmetric": False}),
        ("int8", 50, {"block_size": 10}),
    ],
)
def test_a_few_queries_search_any_block_layout(metric, name, length, options, parallel):
    corpus = quant.quantize(normal(333, length), name, **options)
    assert_finds(normal(7, length, seed=3), corpus, 4, metric)


@pytest.mark.parametrize("many", [1, 20])
def test_a_row_is_at_no_distance_from_itself(many):
    corpus = quant.quantize(normal(200, 45), "int8")
    found = nbt.nearest(corpus[:many].dequantize(), corpus, 1, "l2")
    assert found.values.tolist() == [[0]] * many and found.indices[:, 0].tolist() == [*range(many)]


@pytest.mark.parametrize("many", [1, 20])
def test_each_row_may_beat_all_before_it(many, parallel):
    corpus = quant.quantize(np.arange(1, 3001, dtype=np.float32)[:, None] * np.float32([1, 1, 0]), "int8")
    assert_finds(np.abs(normal(many, 3, seed=1)), corpus, 37, "dot")


@metrics
def test_nan_comes_last(metric):
    corpus = normal(5, 3)
    corpus[1, 0] = np.nan
    found = nbt.nearest(normal(3, seed=1), corpus, 5, metric)
    assert found.indices[-1] == 1 and nbt.isnan(found.values).tolist() == [False] * 4 + [True]


def test_a_nan_query_does_not_affect_the_others():
    queries, corpus = normal(20, 32, seed=1), quant.quantize(normal(200, 32), "int8")
    queries[0] = np.nan
    assert_same(nbt.nearest(queries, corpus, 2).indices[1:], expected(queries[1:], corpus, 2, "dot")[1])


@metrics
def test_gradients_reach_queries_and_corpus(metric):
    arrays = [normal(2, 1, 3, seed=1).astype(float), normal(9, 3).astype(float)]
    assert_gradients(lambda queries, corpus: nbt.nearest(queries, corpus, 2, metric).values, arrays)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_mapped_corpus_is_searched_in_little_memory(tmp_path, quantized):
    corpus, queries = normal(100_000, 32), normal(64, 32, seed=1)
    nbt.save(tmp_path / "corpus", quant.quantize(corpus, "int8") if quantized else corpus)
    mapped = nbt.load(tmp_path / "corpus", mmap=True)
    first = nbt.nearest(queries, mapped, 3, "l2")
    nbt.empty_cache()
    tracemalloc.start()
    try:
        assert_same(nbt.nearest(queries, mapped, 3, "l2").indices, first.indices.numpy())
        assert tracemalloc.get_traced_memory()[1] < corpus.nbytes / 5
    finally:
        tracemalloc.stop()


def test_shapes_and_bad_arguments():
    corpus = normal(4, 3)
    assert nbt.nearest(normal(0, 3), corpus, 2).indices.shape == (0, 2)
    assert nbt.nearest(normal(2, 5, 3), corpus, 0).values.shape == (2, 5, 0)
    for arguments in ((normal(2), corpus, 1), (normal(3), corpus, 5), (normal(3), corpus, 1, "l1")):
        with pytest.raises(ValueError, match="nearest"):
            nbt.nearest(*arguments)
