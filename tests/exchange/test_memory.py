"""Memory goes to other libraries and comes back with no copy."""

import copy
import pickle
import weakref

import numba
import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_same, tracked

# Tensor([1.5, 2.0], bfloat16, requires_grad=True) with the attribute name="w", as release 0.1 pickles it.
RELEASED_PICKLE = bytes.fromhex(
    "800595cb000000000000008c106e6274656e736f722e5f74656e736f72948c085f72656275696c649493942868008c065465"
    "6e736f729493948c136e756d70792e5f636f72652e6e756d65726963948c0b5f66726f6d6275666665729493942896040000"
    "0000000000c03f0040948c056e756d7079948c0564747970659493948c02753294898887945294284b038c013c944e4e4e4a"
    "ffffffff4affffffff4b007494624b0285948c014394749452948c0862666c6f61743136948c036370759488749452947d94"
    "8c046e616d65948c01779473622e"
)


def test_dlpack_shares_memory_both_ways():
    array = np.arange(6.0)[::2]
    x = nbt.from_dlpack(array)
    assert np.shares_memory(np.from_dlpack(x), array)
    assert not np.shares_memory(nbt.from_dlpack(array, copy=True).numpy(), array)
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(tracked([1.0]))


def test_bfloat16_passes_through_dlpack():
    class Foreign:
        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    x = nbt.Tensor([1.5, -2], nbt.bfloat16)
    y = nbt.from_dlpack(Foreign(x))
    x[0] = 7
    assert (y.dtype, y.tolist()) == (nbt.bfloat16, [7, -2])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "complex64", "int64", "bool"])
def test_pytorch_shares_memory_both_ways(dtype):
    torch = pytest.importorskip("torch")
    theirs = torch.zeros((2, 3), dtype=getattr(torch, dtype))
    ours = nbt.from_dlpack(theirs.T)
    ours[0] = 1
    torch.from_dlpack(ours)[2, 1] = 1
    assert ours.dtype.name == dtype and ours.tolist() == theirs.T.tolist() == [[1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_protocol_5_sends_the_buffer_out_of_band(dtype):
    x, buffers = nbt.ones((100, 100), dtype).T, []
    stream = pickle.dumps(x, 5, buffer_callback=buffers.append)
    y = pickle.loads(stream, buffers=buffers)
    assert len(stream) < 500 and y.dtype == x.dtype and np.shares_memory(x.numpy(), y.numpy())


def test_a_write_through_an_out_of_band_copy_corrupts_no_gradient():
    w, x, buffers = tracked(1.0), nbt.ones(2), []
    loss = (w * x).sum()
    pickle.loads(pickle.dumps(x, 5, buffer_callback=buffers.append), buffers=buffers)[0] = 9
    assert loss.gradient(w)[0].item() == 2


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, *(lambda x, n=n: pickle.loads(pickle.dumps(x, n)) for n in (2, 4, 5))]
)
def test_a_clone_of_a_strided_view_has_its_own_memory(clone):
    x = nbt.arange(6, dtype=nbt.float32).reshape(2, 3)[:, ::-2]
    y = clone(x)
    y[0] = 9
    assert (x.tolist(), y.tolist(), y.dtype) == ([[2, 0], [5, 3]], [[9, 9], [5, 3]], nbt.float32)


def test_a_released_pickle_opens():
    x = pickle.loads(RELEASED_PICKLE)
    assert (x.tolist(), x.dtype, x.requires_grad, x.name) == ([1.5, 2], nbt.bfloat16, True, "w")


@numba.njit
def doubled_in_place(x):
    for i in range(len(x)):
        x[i] *= 2
    return x


@numba.njit
def expression(x, y):
    return np.sin(x) * 0 + x[::-1] + y.sum()


def test_a_tensor_goes_into_a_users_compiled_function():
    x = nbt.arange(4.0)
    assert np.shares_memory(doubled_in_place(x[::2]), x.numpy()) and x.tolist() == [0, 1, 4, 3]
    assert_same(nbt.asarray(expression(tracked([1.0, 2]), nbt.arange(3))), [5.0, 4])
    memory = weakref.ref(x._array)
    del x
    assert memory() is None


def test_compiled_code_cannot_write_a_tracked_tensor():
    with pytest.raises(numba.TypingError):
        doubled_in_place(tracked([1.0]))


def test_a_variable_in_compiled_code_may_hold_a_tensor_and_then_an_array():
    @numba.njit
    def grown(x, times):
        for _ in range(times):
            x = x * 2
        return x

    for x in (nbt.ones(1), tracked([1.0])):
        assert (grown(x, 0).tolist(), grown(x, 2).tolist()) == ([1], [4])
