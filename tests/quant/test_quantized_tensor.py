"""Taking, joining and pickling quantized rows."""

import dataclasses
import pickle

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import quant
from tests.checks import assert_same
from tests.quant.references import normal, round_trip

X = normal(6, 4, 64)
FORMATS = [
    ("q4_0", {}),
    ("int4", {"symmetric": False}),
    ("q6_0", {}),
    ("int5", {"axis": 0}),
    ("int8", {"axis": None}),
    ("int8", {"axis": 0}),
    ("nf4", {"axis": 0, "block_size": 2}),
    ("fp8_e4m3", {"axis": (0, 2)}),
]
formats = pytest.mark.parametrize(("name", "options"), FORMATS, ids=str)


@formats
@pytest.mark.parametrize(
    "key",
    [3, -1, slice(1, None, 2), slice(0), [4, 4, 0], np.array([[1], [5]]), np.arange(6) > 3, (2, ...)],
    ids=str,
)
def test_rows_keep_their_values(name, options, key):
    q = quant.quantize(X, name, **options)
    assert_same(q[key].dequantize(), q.dequantize()[key].numpy())


@formats
def test_joined_rows_keep_their_values(name, options):
    q = quant.quantize(X, name, **options)
    parts = [q, q] if q.block_size == 2 else [q[4:], q]
    assert_same(quant.concat(parts).dequantize(), nbt.concat([part.dequantize() for part in parts]).numpy())


def test_tensors_with_one_scale_each_join_with_one_for_each_row():
    parts = [quant.quantize(X * factor, "int8", None) for factor in (1, 2)]
    joined = quant.concat(parts)
    assert joined.scale.shape == (12, 1, 1)
    assert_same(joined.dequantize(), nbt.concat([part.dequantize() for part in parts]).numpy())


def test_what_would_change_a_value_is_refused():
    with pytest.raises(ValueError, match="different scales"):
        quant.concat([quant.quantize(X * factor, "int8", 0) for factor in (1, 2)])
    with pytest.raises(ValueError, match="differ only in their number of rows"):
        quant.concat([quant.quantize(X, name) for name in ("int8", "int4")])
    q = quant.quantize(X, "int4")
    for key in ((0, 1), None, np.ones((6, 4), bool), 6):
        with pytest.raises(IndexError):
            q[key]
    with pytest.raises(IndexError, match="no rows"):
        q[0][0][0]
    with pytest.raises(TypeError, match="dequantize"):
        nbt.ones(1) + nbt.asarray(q)


def test_parts_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="need codes of uint8 in shape"):
        dataclasses.replace(quant.quantize(X, "int4"), length=100)


@formats
def test_pickles_and_moves(name, options):
    q = quant.quantize(X, name, **options)
    moved = pickle.loads(pickle.dumps(q)).to("cpu:1")
    assert moved.device == "cpu:1"
    assert_same(moved.dequantize(), q.dequantize().numpy())


@formats
def test_saves_and_loads(name, options, tmp_path):
    q = quant.quantize(X, name, **options)
    nbt.save(tmp_path / "f", {"q": q})
    assert_same(nbt.load(tmp_path / "f")["q"].dequantize(), q.dequantize().numpy())


def test_a_pickle_from_before_codes_were_packed_opens():
    q = quant.quantize(X, "int8")
    del vars(q)["length"]
    assert_same(pickle.loads(pickle.dumps(q)).dequantize(), round_trip(X, "int8"))


def test_a_scale_with_fewer_axes_is_broadcast():
    codes, scale = np.arange(16, dtype=np.int8).reshape(4, 4), np.float32([1, 10, 100, 1000])
    q = quant.QuantizedTensor(scheme="int8", codes=codes, scale=scale, offset=None, axis=(), block_size=None)
    assert_same(q[::-1][1].dequantize(), codes[2] * scale)


def test_pieces_join_again_and_again():
    a, b, c = (quant.quantize(normal(4, 6, seed=k), "int8", None) for k in range(3))
    assert_same(
        quant.concat([quant.concat([a, b]), c]).dequantize(), nbt.concat([q.dequantize() for q in (a, b, c)])
    )
    blocks = quant.quantize(normal(8, 6), "int8", 0, 4)
    assert blocks[4:7].scale.shape == (1, 6)
    assert_same(quant.concat([blocks, blocks[4:7]]).dequantize(), blocks.dequantize()[[*range(8), 4, 5, 6]])


def test_a_round_trip_of_the_largest_half_stays_finite():
    assert quant.fake_quantize(np.full(32, 65504, np.float16), "q8_0").max() == 65504
