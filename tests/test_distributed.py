"""Dask arrays of tensors, and a real cluster against one machine."""

import os
import signal

import dask
import dask.array as da
import numpy as np
import pytest
from dask.sizeof import sizeof
from distributed.protocol import deserialize, serialize

import nbtensor as nbt
from nbtensor import distributed, quant
from tests.checks import assert_close, assert_same

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=(96, 32)).astype(np.float32)
TIED = np.where(RANDOM.random((96, 32)) < 0.05, np.nan, RANDOM.integers(-2, 3, (96, 32))).astype(np.float32)
UNEVEN = [1, 1, 40, *range(45, 96, 3)]  # gives an empty shard, and needs several tasks to merge


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, other: da.exp(x) + other,
        lambda x, other: (other * x).T[3:20, [5, 1]],
        lambda x, _: x.mean(0) + x.std(0) + x.max(),
        lambda x, _: da.tensordot(x, x, 2) + x @ x.T,
        lambda x, _: da.concatenate([x, x]).rechunk(50).cumsum(0).topk(3, 0),
        lambda x, _: x.map_overlap(lambda block: block * 2, depth=1, boundary="reflect"),
    ],
)
def test_chunks_stay_tensors(compute):
    found = compute(distributed.as_tensor_chunks(VALUES, (40, 20)), nbt.asarray(VALUES)).compute(
        scheduler="sync"
    )
    expected = compute(da.from_array(VALUES, (40, 20)), VALUES).compute(scheduler="sync")
    assert type(found) is nbt.Tensor
    assert_close(found, expected, 100)


def test_dask_knows_the_size_of_a_tensor_and_serializes_it_with_no_copy():
    for x in (
        nbt.zeros((500, 100)),
        nbt.zeros((500, 100), nbt.bfloat16).T,
        quant.quantize(nbt.ones((500, 99)), "int8"),
    ):
        header, frames = serialize(x)
        back = deserialize(header, frames)
        assert type(back) is type(x) and len(frames[0]) < 1000 < x.nbytes <= sizeof(x)
        assert np.shares_memory(*(getattr(y, "codes", y).numpy() for y in (x, back)))


def test_workers_use_one_thread_each_and_return_tensors(client):
    assert set(client.run(nbt.get_num_threads).values()) == {1}
    assert_same(distributed.as_tensor_chunks(da.ones((4, 2), chunks=2)).sum(0).compute(), [4.0, 4.0])


@pytest.mark.parametrize("mode", ["largest", "smallest"])
def test_top_k_keeps_the_order_of_ties_and_nan(client, mode):
    chunked = da.from_array(TIED, (40, 7))
    for shards, k, axis in (
        (chunked, 31, 1),
        (chunked, 0, 1),
        (chunked, 50, 0),
        (np.split(TIED, UNEVEN), 95, 0),
    ):
        found, expected = distributed.top_k(shards, k, axis, mode=mode), nbt.top_k(TIED, k, axis, mode=mode)
        assert_same(found.values, expected.values.numpy())
        assert_same(found.indices, expected.indices.numpy())


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_a_search_over_shards_matches_one_over_the_whole(client, metric):
    corpus = np.concatenate([VALUES[:48]] * 2) if metric == "cosine" else np.nan_to_num(TIED)
    coded = distributed.quantize(da.from_array(VALUES, 30), "int8")
    for shards, whole in (
        (client.scatter(np.split(corpus, UNEVEN)), corpus),
        (coded, quant.quantize(VALUES, "int8")),
    ):
        found, expected = (
            search(corpus[:3], rows, 9, metric)
            for search, rows in ((distributed.nearest, shards), (nbt.nearest, whole))
        )
        assert_same(found.indices, expected.indices.numpy())
        assert_close(found.values, expected.values.numpy(), 16)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("q4_0", {}),
        ("int5", {"axis": 0}),
        ("int8", {"axis": None}),
        ("int4", {"axis": 0, "symmetric": False, "clip": 0.9}),
        ("int4", {"axis": 0, "symmetric": False, "clip": "mse"}),
        ("nf4", {"axis": None, "clip": "mse"}),
        ("fp8_e4m3", {"axis": 0, "block_size": 8}),
        ("int8", {"axis": None, "scale": 0.1}),
    ],
)
def test_quantized_shards_are_the_quantized_whole(client, scheme, options):
    shards = distributed.quantize(np.split(VALUES, [8, 8, 64]), scheme, **options)
    found, expected = quant.concat(client.gather(shards)), quant.quantize(VALUES, scheme, **options)
    assert_same(found.codes, expected.codes.numpy())
    assert_same(found.dequantize(), expected.dequantize().numpy())


def test_gradients_are_summed_over_shards_that_are_read_once(client, tmp_path):
    def loss(parameters, shard, power):
        return (abs(shard[0] @ parameters["w"] + parameters["b"] - shard[1]) ** power).sum()

    def read(block):
        with open(tmp_path / "reads", "a") as log:
            log.write("x")
        return block

    x, y = VALUES.astype(float), VALUES[:, 0].astype(float)
    inputs = da.from_array(x, (24, 32)).map_blocks(read, meta=x[:0])
    summed = distributed.value_and_grad(loss, (inputs, da.from_array(y, 50)))
    for parameters in (
        {"w": np.ones(32), "b": 0.5},
        {"w": nbt.zeros(32, requires_grad=True), "b": nbt.ones(())},
    ):
        (value, slopes), (expected, wanted) = (
            summed(parameters, 2),
            nbt.value_and_grad(loss)(parameters, (x, y), 2),
        )
        for a, b in ((value, expected), (slopes["w"], wanted["w"]), (slopes["b"], wanted["b"])):
            assert_close(nbt.asarray(a), nbt.asarray(b).numpy(), 100)
    assert (tmp_path / "reads").read_text() == "xxxx"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: distributed.top_k([VALUES], 97, 0), "together have 96"),
        (lambda: distributed.top_k([], 1), "list of shards"),
        (lambda: distributed.nearest(nbt.ones(32, requires_grad=True), [VALUES], 1), "detach"),
        (
            lambda: distributed.nearest(nbt.ones(3), [VALUES], 1),
            "the queries and the corpus must have shapes",
        ),
        (lambda: distributed.quantize([VALUES, TIED], "int8"), "finite"),
        (lambda: distributed.quantize([VALUES, TIED], "int8", None), "finite"),
        (lambda: distributed.quantize([VALUES, VALUES.T], "int8"), "only in their number of rows"),
        (lambda: distributed.quantize([VALUES, VALUES], "int8", 0, 7), "whole block"),
    ],
)
def test_bad_input_is_refused(client, call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_results_survive_a_worker_that_is_killed_midway(client, tmp_path):
    def shards(name):
        def read(k):
            if k == 5 and not (tmp_path / name).exists():
                (tmp_path / name).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return VALUES[12 * k : 12 * k + 12]

        return [dask.delayed(read)(k) for k in range(8)]

    coded = distributed.quantize(shards("quantize"), "int8", None)
    summed = distributed.value_and_grad(lambda w, x: (x @ w).sum(), shards("gradient"))
    assert_close(summed(nbt.ones(32, nbt.float32))[1], VALUES.sum(0), 16)
    assert_same(distributed.top_k(shards("top"), 5, 0).indices, nbt.top_k(VALUES, 5, 0).indices.numpy())
    expected = nbt.nearest(VALUES[:2], quant.quantize(VALUES, "int8", None), 5)
    assert_same(distributed.nearest(VALUES[:2], coded, 5).indices, expected.indices.numpy())
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_chunks_are_rechunked_between_workers(client, dtype):
    x = nbt.Tensor(VALUES, dtype)
    rows = (2 * distributed.as_tensor_chunks(x, (96, 2))).rechunk((6, 32))
    assert any("p2p" in name for name in rows.dask.layers) == (dtype == "float32")
    found = client.compute(rows).result()
    assert type(found) is nbt.Tensor
    assert_same(found, (2 * x).numpy())


def test_numpy_chunks_stay_arrays_when_rechunked(client):
    found = client.compute(da.from_array(VALUES, (96, 8)).rechunk((24, 32), method="p2p")).result()
    assert type(found) is np.ndarray
    np.testing.assert_array_equal(found, VALUES)
