"""Columns go to and from pyarrow and Polars."""

import gc
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import nbtensor as nbt
from tests.checks import assert_same, run_python, tracked

CUBE = np.arange(24).reshape(4, 3, 2)
PAIRS = pa.list_(pa.float32(), 2)


class Capsules:
    """A producer that has one method of the protocol, and nothing else."""

    def __init__(self, source, method):
        setattr(self, method, getattr(source, method))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float32", "float64"])
@pytest.mark.parametrize("array", [CUBE[:, 0, 0], CUBE % 3, CUBE.T[::-1], CUBE[:0], CUBE[:, :0]])
def test_any_layout_survives_a_round_trip(dtype, array):
    x = nbt.asarray(array.astype(dtype))
    column = pa.array(x)
    column.validate(full=True)
    assert column.to_pylist() == x.tolist() and pa.field(x).type == column.type
    for source in (column, Capsules(x, "__arrow_c_array__"), Capsules(x, "__arrow_c_stream__")):
        assert_same(nbt.asarray(source), x)
    assert_same(nbt.asarray(column[1:3]), x[1:3])
    assert_same(
        nbt.asarray(pa.chunked_array([column[3:], column[:0], column[:3]])), nbt.concat([x[3:], x[:3]])
    )


@pytest.mark.parametrize("column", [pa.array, pa.chunked_array, pl.Series])
@pytest.mark.parametrize("shape", [(24,), (4, 3, 2)])
def test_memory_is_shared_and_read_only_and_stays_alive(column, shape):
    array = np.arange(24.0)
    back = nbt.asarray(column(nbt.asarray(array).reshape(shape))[1:], copy=False)
    assert np.shares_memory(back.numpy(), array)
    with pytest.raises(ValueError, match="read-only"):
        back[0] = 1
    memory = weakref.ref(array)
    del array
    gc.collect()
    assert memory() is not None
    assert_same(back, np.arange(24.0).reshape(shape)[1:])
    del back
    gc.collect()
    assert memory() is None


def test_copy_false_refuses_to_join_chunks():
    with pytest.raises(ValueError, match="copy=False"):
        nbt.asarray(pa.chunked_array([[[1, 2]], [[3, 4]]], PAIRS), copy=False)


def test_a_consumer_may_ask_for_a_type():
    assert pa.array(nbt.ones((1, 2)), PAIRS).type == PAIRS


def test_tensors_are_columns_of_a_table():
    columns = {"id": nbt.arange(4), "cube": nbt.asarray(CUBE), "flag": nbt.arange(4) > 1}
    for table in (pl.DataFrame(columns), pa.table(columns)):
        for name, x in columns.items():
            assert_same(nbt.asarray(table[name]), x)


def test_arrows_fixed_shape_tensors_are_imported():
    assert_same(nbt.asarray(pa.FixedShapeTensorArray.from_numpy_ndarray(CUBE)[1:]), CUBE[1:])


@pytest.mark.parametrize(
    "source",
    [
        pa.array([1, None]),
        pa.table({"a": [1, 2], "b": [0.5, 1]}),
        pl.Series([[1, None]], dtype=pl.Array(pl.Int8, 2)),
        pl.DataFrame({"a": [1, 2], "b": [0.5, 1]}),
        pd.Series([1, None], dtype="Int64"),
    ],
)
def test_objects_with_an_array_method_convert_as_in_numpy(source):
    assert_same(nbt.asarray(source), np.asarray(source))


def test_pandas_takes_tensors_as_arrays():
    assert pd.Series(tracked([1.0, 2])).tolist() == [1, 2]
    assert pd.DataFrame(nbt.asarray(CUBE[0])).equals(pd.DataFrame(CUBE[0]))


def test_nulls_outside_a_slice_do_not_matter():
    assert nbt.asarray(pa.array([None, [1, None], [3, 4]], PAIRS)[2:]).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("source", "match"),
    [
        (pa.array([[1, 2], None], PAIRS), "has nulls"),
        (pa.array([[1, None]], PAIRS), "has nulls"),
        (pl.Series([True, None]), "has nulls"),
        (Capsules(pa.array([1, None]), "__arrow_c_array__"), "has nulls"),
        (pl.Series(["a"]), "string.* is not supported"),
        (pa.table({"name": ["a"]}), "name: string"),
        (pa.array([[1], [2]]), "cast it to a fixed-size list"),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(CUBE.mT), "must be in C order"),
        (pd.Series([1, "a"]), "cannot make a tensor of numbers"),
    ],
)
def test_nulls_and_unsupported_types_are_refused_with_the_cause(source, match):
    with pytest.raises(TypeError, match=f"asarray: .*{match}"):
        nbt.asarray(source)


@pytest.mark.parametrize(
    ("x", "error", "match"),
    [
        (tracked([1.0]), BufferError, "detach"),
        (nbt.Tensor([1j]), TypeError, "no complex128"),
        (nbt.Tensor([1], nbt.bfloat16), TypeError, "no bfloat16"),
        (nbt.Tensor(1), TypeError, "0-d"),
    ],
)
def test_what_arrow_cannot_hold_is_refused(x, error, match):
    for column in (pa.array, pl.Series):
        with pytest.raises(error, match=match):
            column(x)


def test_without_pyarrow_import_from_polars_works_and_export_says_what_to_install():
    code = """
        assert "pyarrow" not in sys.modules
        sys.modules["pyarrow"] = None
        import polars as pl

        x = nbt.asarray(pl.Series([[1, 2]], dtype=pl.Array(pl.Int8, 2)))
        try:
            pl.Series(x)
        except ImportError as error:
            print(x.tolist(), error)
    """
    assert run_python(code).startswith("[[1, 2]] export to Arrow: the Arrow protocol needs pyarrow; pip")


def test_nulls_in_a_chunked_dictionary_are_not_filled_in():
    with pytest.raises(TypeError, match="nulls"):
        nbt.asarray(pa.chunked_array([pa.array([5, 7, None]).dictionary_encode()]))
