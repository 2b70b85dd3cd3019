"""The kernels with their real tuning constants, on arrays large enough to cross the thresholds."""

import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.cpu import tuning
from tests.checks import assert_close, assert_same, guarded, run_python

RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.standard_normal((1100, 1030), np.float32)
ROWS = RANDOM.integers(0, 50, 1100)
LENGTH = 300_000
PATTERNS = {
    "random": RANDOM.normal(size=LENGTH),
    "rising": np.arange(LENGTH),
    "falling": -np.arange(LENGTH),
    "equal": np.ones(LENGTH),
    "two values": RANDOM.integers(0, 2, LENGTH),
    "organ pipe": abs(np.arange(LENGTH) - LENGTH // 2),
    "outliers": np.where(RANDOM.random(LENGTH) < 0.01, 2e9, RANDOM.integers(0, 999, LENGTH)),
    "every scale": 2 ** RANDOM.uniform(0, 60, LENGTH),
}


def test_argmax_returns_indices_beyond_32_bits():
    array = np.zeros(2**31 + 2, np.uint8)
    array[-1] = 1
    assert nbt.argmax(array).item() == 2147483649


def test_float32_sums_do_not_stall():
    assert nbt.ones((17_000_000, 2), nbt.float32).sum(axis=0).tolist() == [17_000_000] * 2


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_float32_sums_are_correctly_rounded_or_next_to_it(axis):
    x = MATRIX + 100
    assert_close(nbt.sum(x, axis), x.sum(axis, np.float64).astype(np.float32), ulps=1)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_ordering_of_patterns(pattern, dtype):
    x = PATTERNS[pattern].astype(dtype)
    assert_same(nbt.sort(x), np.sort(x))
    assert_same(nbt.argsort(x), np.argsort(x, stable=True))
    for k in (1, 100, 50_000):
        assert_same(nbt.top_k(x, k).indices, np.argsort(-x, stable=True)[:k])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.astype(nbt.float64).sum(),
        lambda x: x.astype(nbt.float64).sum(axis=0),
        lambda x: x.var(),
        lambda x: nbt.softmax(x),
        lambda x: nbt.softmax(x, axis=None),
        lambda x: nbt.sin(x * 1e6),
        lambda x: nbt.index_add(x[:50], ROWS, x),
    ],
)
def test_results_are_bitwise_equal_at_any_thread_count(function):
    results = set()
    for threads in (1, 2, 5, 16):
        nbt.set_num_threads(threads)
        results.add(function(nbt.asarray(MATRIX)).numpy().tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x[0],
        lambda x: x[:, :1] * x[0].astype(nbt.float64),
        lambda x: x + x.T,
        lambda x: x.T.sum(axis=0),
        lambda x: x.T.argmax(),
        lambda x: x[:, ::2].var(),
        lambda x: x.reshape(-1, 2).std(axis=1),
        lambda x: nbt.logsumexp(x.reshape(-1, 2), axis=1),
        lambda x: nbt.linalg.vector_norm(x, ord=3),
    ],
)
def test_no_memory_is_needed_beyond_the_result(function):
    x = nbt.ones((3000, 3000), nbt.float32)
    nbt.set_num_threads(2)
    function(x)
    nbt.empty_cache()
    tracemalloc.start()
    try:
        result = function(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < result.nbytes + (4 << 20)


def test_a_new_shape_or_rank_compiles_nothing():
    code = """
        from nbtensor._runtime import native

        def work(shape, axis):
            x = nbt.Tensor(np.random.default_rng(0).normal(size=shape), nbt.float32)
            order = nbt.argsort(x, axis)
            x + x.T.copy().T[..., :1], x * 2.5, x.sum(axis), x.argmax(axis), nbt.softmax(x, axis), x[x > 0]
            nbt.sort(x, axis), nbt.top_k(x, 1, axis), nbt.take_along_axis(x, order, axis)
            nbt.quant.quantize(x, "int8", axis), nbt.linalg.vector_norm(x, axis=axis)

        work((400, 400), 1)
        nbt.quant.quantize(nbt.ones((3, 9000), nbt.float32), "int8", 0)  # by columns, it is made of other ops
        before = native.loaded()
        cases = [((200_000,), 0), ((50_000, 3), 1), ((300, 400), 0), ((9, 8, 7, 6, 50), 2), ((3,), 0)]
        for shape, axis in cases:
            work(shape, axis)
        print([name for name in native.loaded() if name not in before])
    """
    assert run_python(code) == "[]"


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (3, 67), (65, 129)])
def test_kernels_stay_within_their_input(path, shape, at_end):
    array = guarded(MATRIX[: shape[0], : shape[1]], at_end)
    for x in (nbt.asarray(array), nbt.asarray(array.T)):
        for axis in (0, 1):
            x.sum(axis), x.argmax(axis), nbt.softmax(x, axis), nbt.sort(x, axis), nbt.top_k(x, 1, axis)
            nbt.quant.quantize(x, "int8", axis), nbt.take(x, [0, -1], axis), x.cumsum(axis), nbt.tan(x)
        x @ nbt.ones((x.shape[1], 5), x.dtype), nbt.ones((5, len(x)), x.dtype) @ x
        x[x > 9] = x[x > 9]
        x[[0, -1]] = x[[0, -1]]
        x += x.copy()
    assert_same(nbt.asarray(array), 4 * MATRIX[: shape[0], : shape[1]])


def test_a_generic_processor_gives_the_same_results(tmp_path):
    code = """
        x = np.random.default_rng(0).standard_normal((3000, 3000), np.float32)
        powers = np.exp(x.astype(float))
        error = abs(nbt.exp(x).numpy() / powers - 1).max()
        print(np.array_equal(nbt.add(x, x.T), x + x.T), error < 3 * np.finfo(np.float32).eps)

        every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
        with np.errstate(all="ignore"):
            print(np.array_equal(nbt.multiply(every, 1.5).numpy(), every * np.float16(1.5), equal_nan=True))
        print(np.allclose(nbt.matmul(x, x[:, :9]).numpy(), x @ x[:, :9], atol=1e-2))
    """
    assert run_python(code, NUMBA_CPU_NAME="generic", NBTENSOR_CACHE_DIR=tmp_path).split() == ["True"] * 4


@pytest.mark.parametrize("kind", ["spread", "ties", "gaps", "rising"])
def test_quantiles_of_one_long_line(kind):
    x = np.random.default_rng(0).normal(size=200_001)
    x = {"spread": x, "ties": x.round(), "gaps": np.where(x > 0.1, np.nan, x), "rising": np.sort(x)}[kind]
    for q in (0, 0.001, 0.5, 0.999, 1, [0.4, 0.45], [0.1, 0.9]):
        np.testing.assert_allclose(nbt.nanquantile(x, q).numpy(), np.nanquantile(x, q), 1e-14)


@pytest.mark.parametrize("simd_bytes", [0, 1 << 37])
@pytest.mark.parametrize("shape", [(300_000,), (9, 70_000), (50, 3000)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_both_ways_of_sorting_are_stable_on_long_rows(simd_bytes, shape, dtype, monkeypatch):
    monkeypatch.setattr(tuning, "packed_argsort", True)
    monkeypatch.setattr(tuning, "simd_sort_bytes", lambda: simd_bytes)
    spread = np.random.default_rng(0).standard_normal(shape, dtype)
    for x in (spread, spread.round(2), np.where(spread > 2, np.nan, np.maximum(spread, 1))):
        assert_same(nbt.argsort(x), np.argsort(x, stable=True))
        assert_same(nbt.sort(x), np.sort(x, stable=True))
        assert_same(nbt.sort(x, descending=True), -np.sort(-x, stable=True))
