"""`Tensor` itself: construction, dtypes, devices, operators and Python's protocols."""

import copy
import enum
import operator
import pickle
import sys

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import Tensor
from tests.checks import assert_same, tracked

DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]
OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "matmul",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
]


def test_asarray_shares_memory_and_the_constructor_copies():
    array = np.arange(6.0)[::-2]
    assert np.shares_memory(nbt.asarray(array).numpy(), array)
    assert not np.shares_memory(Tensor(array).numpy(), array)
    with pytest.raises(ValueError, match="copy=False"):
        nbt.asarray(array, nbt.float32, copy=False)


def test_reshaping_the_numpy_array_leaves_the_tensor_alone():
    array = np.arange(4)
    x = nbt.asarray(array)
    array.shape = x.numpy().shape = (2, 2)
    assert x.shape == (4,)


def test_memory_maps_and_unaligned_arrays_are_accepted(tmp_path, path):
    np.save(tmp_path / "x.npy", np.ones(99))
    assert nbt.sum(np.load(tmp_path / "x.npy", mmap_mode="r")).item() == 99
    records = np.ones(99, [("flag", "u1"), ("value", "f8")])
    assert nbt.sum(records["value"]).item() == 99


@pytest.mark.parametrize("data", ["text", None, [1, None], np.ones(2, "M8[s]"), np.ma.ones(2), 2**70])
def test_what_is_not_a_supported_number_is_refused(data):
    with pytest.raises(TypeError, match="Tensor"):
        Tensor(data)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_of_numpys_real_dtypes_casts_computes_and_sorts(dtype, parallel):
    array = np.random.default_rng(0).integers(0, 100, 99).astype(dtype)
    assert_same(nbt.astype(array.astype(float), dtype), array)
    assert_same(nbt.asarray(array) * array, array * array)
    assert_same(nbt.sort(array), np.sort(array))


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_take_arrays_and_lists_on_either_side(name):
    op, a, b = getattr(operator, name), np.array([[5, 2], [3, 4]]), np.array([[1, 2], [3, 1]])
    for left, right in [(Tensor(a), Tensor(b)), (Tensor(a), b), (a, Tensor(b)), (a.tolist(), Tensor(b))]:
        assert_same(op(left, right), op(a, b))


def test_python_numbers_promote_weakly_and_numpy_scalars_do_not():
    x = nbt.ones(1, nbt.float32)
    assert [(x * y).dtype for y in (2, 2.5, True, np.float64(2))] == [nbt.float32] * 3 + [nbt.float64]
    assert (np.float32(2) * x).dtype == nbt.float32
    assert (nbt.ones(1, nbt.int8) * 2.5).dtype == nbt.float64


def test_an_operand_of_an_unknown_type_gets_pythons_default_behaviour():
    assert (nbt.ones(1) == None) is False  # noqa: E711
    with pytest.raises(TypeError, match="unsupported operand"):
        nbt.ones(1) + object()


def test_devices_are_labels_that_do_not_mix():
    x = nbt.ones(2, device="CPU:1")
    assert (x + np.ones(2)).device == "cpu:1" and x.to("cpu:0").device == "cpu" and x.to("cpu:1") is x
    with pytest.raises(ValueError, match="cpu:1 and cpu"):
        x + nbt.ones(2)
    with pytest.raises(ValueError, match="unknown device"):
        x.to("tpu")


def test_a_tensor_works_with_pythons_builtins():
    x = Tensor([[1, 2], [3, 4]])
    assert (len(x), [row.tolist() for row in x], 3 in x, 7 in x) == (2, [[1, 2], [3, 4]], True, False)
    assert (int(x[0, 1]), float(x[0, 1]), "abc"[x[0, 0]], f"{x.mean():.2f}") == (2, 2.0, "b", "2.50")
    assert {x: 1}[x] == 1
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
    with pytest.raises(TypeError, match="0-d"):
        iter(x[0, 0])


def test_repr_shows_the_dtype_and_shape_where_the_values_do_not():
    assert repr(tracked([[1, 2], [3, 4]], nbt.float32)) == (
        "Tensor([[1., 2.],\n        [3., 4.]], dtype=float32, requires_grad=True)"
    )
    assert repr(nbt.zeros((0, 3))) == "Tensor([], shape=(0, 3), dtype=float64)"
    assert repr(nbt.zeros(2000, bool)).endswith("False], shape=(2000,))")


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_clones_keep_values_and_attributes_but_not_memory(clone):
    x = Tensor([1.0, 2], device="cpu:1", requires_grad=True)
    x.name = "weights"
    x.sum().backward()
    y = clone(x)
    assert (y.tolist(), y.device, y.name, y.grad.tolist()) == ([1, 2], "cpu:1", "weights", [1, 1])
    assert not np.shares_memory(x.numpy(), y.numpy())
    y.sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([1, 1], [2, 2])


def test_tools_that_probe_every_module_get_attribute_errors():
    """`torch.compile` is such a tool."""
    nbt.fuse(nbt.exp)(nbt.ones(1))
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("nbtensor")]
    assert [module for module in modules if hasattr(module, "torch")] == []


@pytest.mark.parametrize("kind", [enum.IntEnum, enum.IntFlag])
def test_a_member_of_an_integer_enum_is_a_number(kind):
    member, values = kind("Level", {"HIGH": 4}).HIGH, np.arange(3, dtype=np.int32)
    np.testing.assert_array_equal((nbt.asarray(values) * member).numpy(), values * member, strict=True)
    assert nbt.asarray([member, 1]).tolist() == [4, 1]
    assert nbt.fuse(lambda x: x + member, strict=True)(values).tolist() == [4, 5, 6]
