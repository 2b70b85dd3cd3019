"""Sharing memory on a GPU. The tests with CuPy and PyTorch need those, and a real one."""

import contextlib
import gc
import sys

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._base import capsules, dtypes
from nbtensor._runtime.cuda import discovery
from tests.cuda.checks import (
    Interface,
    assert_agrees,
    dense,
    sample,
    spaced,
    transposed,
)

pytestmark = pytest.mark.gpu


class Producer:
    """Another library's array, which has DLPack and nothing else."""

    def __init__(self, x):
        self.__dlpack_device__, self.x, self.streams = x.__dlpack_device__, x, []

    def __dlpack__(self, stream=None, **options):
        self.streams.append(stream)
        return self.x.__dlpack__(stream=stream, **options)


def through_interface(x, **changes):
    fields = x.__cuda_array_interface__ | changes
    return nbt.asarray(
        Interface(fields.pop("data")[0], fields.pop("shape"), fields.pop("typestr"), x, **fields)
    )


def real(name):
    if discovery.is_simulated():
        pytest.skip("needs a real GPU")
    library = pytest.importorskip(name)
    if not library.cuda.is_available():
        pytest.skip(f"{name} was built without CUDA")
    return library


@pytest.fixture
def waits(monkeypatch):
    """The pairs of streams in which the second was made to wait for the first."""
    pairs = []
    monkeypatch.setattr(discovery.gpu_for("cuda"), "order", lambda *pair: pairs.append(pair))
    return pairs


@pytest.mark.parametrize("take", [lambda x: nbt.from_dlpack(Producer(x)), through_interface])
@pytest.mark.parametrize("layout", [dense, transposed, spaced])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4)])
def test_memory_is_shared_and_kept_alive(take, layout, shape):
    a = sample("float32", *shape)
    x = layout(a)
    y = take(x)
    x += 1
    del x
    gc.collect()
    assert_agrees(y, a + 1)


def test_dlpack_carries_bfloat16_and_copies_on_request():
    a = sample("bfloat16", 5)
    x = dense(a)
    assert x.__dlpack_device__() == (2, 0)
    copied, on_host = nbt.from_dlpack(Producer(x), copy=True), nbt.from_dlpack(Producer(x), device="cpu")
    x[...] = 0
    assert_agrees(copied, a)
    assert on_host.tolist() == a.tolist()
    assert np.from_dlpack(nbt.ones(2, device="cuda"), device="cpu").tolist() == [1, 1]


def test_streams_are_put_in_order(waits):
    x = nbt.ones(3, device="cuda")
    producer = Producer(x)
    nbt.from_dlpack(producer)
    for stream in (None, -1, 1, 2, 777):
        x.__dlpack__(stream=stream)
    through_interface(x, stream=888)
    assert (producer.streams, x.__cuda_array_interface__["stream"]) == ([1], 1)
    assert waits == [(1, 2), (1, 777), (888, 1)]


def test_what_cannot_be_shared_is_refused():
    x = nbt.ones(3, device="cuda")
    with pytest.raises(ValueError, match="read-only"):
        nbt.from_dlpack(Producer(nbt.broadcast_to(x, (2, 3))))[0] = 2
    with pytest.raises(ValueError, match="not aligned"):
        through_interface(x, strides=(4,))
    with pytest.raises(BufferError, match="detach"):
        through_interface(x.requires_grad_())
    assert not hasattr(nbt.ones(3), "__cuda_array_interface__")


@contextlib.contextmanager
def functions_that_hold_a_view_of(x):
    """The names of those with a NumPy array over `x` among their arguments or locals, at any call or return.

    A traceback prints these. Only names are kept, so that a failure here does not crash as well.
    """
    address, names, before = x._array.address, set(), sys.getprofile()

    def watch(frame, *_):
        for value in list(frame.f_locals.values()):
            for item in value if type(value) in (tuple, list) else [value]:
                if issubclass(type(item), np.ndarray) and item.__array_interface__["data"][0] == address:
                    names.add(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        yield names
    finally:
        sys.setprofile(before)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("use", "error"),
    [
        pytest.param(lambda x: nbt.broadcast_to(x, (2, 3)).__dlpack__(), BufferError, id="read-only"),
        pytest.param(lambda x: x.__dlpack__(stream="default"), TypeError, id="bad stream"),
        pytest.param(lambda x: x.__dlpack__(max_version=1), TypeError, id="bad version"),
        pytest.param(lambda x: nbt.from_dlpack(Producer(x)), None, id="import"),
        pytest.param(lambda x: np.shares_memory(x._array, x._array[1:], max_work=9), None, id="overlap"),
        pytest.param(lambda x: np.may_share_memory(x._array, x._array), None, id="bounds"),
    ],
)
def test_no_traceback_can_print_device_memory(use, error, dtype):
    x = dense(sample(dtype, 3))
    expected = pytest.raises(error) if error else contextlib.nullcontext()
    with functions_that_hold_a_view_of(x) as names, expected:
        use(x)
    assert names == set()


def test_an_import_that_fails_late_leaves_nothing_to_print(monkeypatch):
    x = dense(sample("bfloat16", 3))
    monkeypatch.setattr(dtypes, "bfloat16", lambda: __import__("no_such_package"))
    with functions_that_hold_a_view_of(x) as names, pytest.raises(ImportError):
        nbt.from_dlpack(Producer(x))
    assert names == set()


def test_a_refused_capsule_still_says_that_it_is_on_the_gpu():
    """Else its next consumer would read it as host memory."""
    source = capsules.CapsuleProducer(dense(sample("bfloat16", 3)).__dlpack__())
    fields = capsules._fields(source.capsule)
    fields.ndim = 100
    with pytest.raises((RuntimeError, BufferError), match="maxdims"):
        nbt.from_dlpack(source)
    assert (source.__dlpack_device__(), fields.code) == ((capsules.CUDA, 0), capsules.BFLOAT)


@pytest.mark.parametrize("size", [10, 200_000])
def test_a_write_from_outside_never_gives_a_wrong_gradient(size):
    x, w = nbt.ones(size, device="cuda"), nbt.ones(size, device="cuda", requires_grad=True)
    loss = (w * x).sum()
    through_interface(x)[...] = 5
    if size > 10:
        with pytest.raises(RuntimeError, match="overwritten"):
            loss.backward()
    else:
        assert loss.gradient(w)[0].tolist() == [1] * size


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("changed_op", [None, "multiply", "divide"])
def test_samples_name_the_op_whose_input_changed_even_after_it_has_moved(dtype, changed_op):
    """Our own write to another part of the memory moves the saved values out of it."""
    memory, w = nbt.ones((2, 600, 513), dtype, device="cuda"), nbt.ones((), device="cuda", requires_grad=True)
    outside, (a, b) = through_interface(memory), memory[:, ::-1, 1:]
    loss = nbt.real((w * a.T).sum() + (w / b).sum())
    if changed_op:
        outside[int(changed_op == "divide")] += 1j if dtype == "complex128" else 1
    memory[..., 0] = 7
    outside[...] = 9
    if changed_op:
        with pytest.raises(RuntimeError, match=f"gradient of {changed_op} needs .* overwritten"):
            loss.backward()
    else:
        assert loss.gradient(w)[0].item() == 2 * a.size


def test_an_index_that_changed_between_the_samples_is_checked_even_after_it_has_moved():
    memory, w = nbt.zeros(2**17 + 1, nbt.int64, device="cuda"), nbt.ones(3, device="cuda", requires_grad=True)
    outside, loss = through_interface(memory), w[memory[:-1]].sum()
    outside[1] = 3
    memory[-1] = 1
    with pytest.raises(IndexError, match="backward: index 3 is out of bounds"):
        loss.backward()


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_other_libraries_share_both_ways(name):
    library, x = real(name), nbt.zeros((3, 4), nbt.float32, device="cuda")
    library.from_dlpack(x.T)[0] += 1
    theirs = library.asarray(x) if name == "cupy" else library.as_tensor(x, device="cuda")
    theirs[0] += 2
    nbt.asarray(theirs)[1, 1] = 5
    nbt.from_dlpack(theirs)[2, 2] = 6
    assert x.tolist() == theirs.tolist() == [[3, 2, 2, 2], [1, 5, 0, 0], [1, 0, 6, 0]]


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_work_on_another_stream_is_waited_for(name):
    library = real(name)
    side = (
        library.cuda.Stream(non_blocking=True)
        if name == "cupy"
        else library.cuda.stream(library.cuda.Stream())
    )
    x = nbt.zeros(1 << 26, nbt.float32, device="cuda")
    for _ in range(50):
        x += 1
    with side:
        theirs = library.from_dlpack(x)
        for _ in range(50):
            theirs *= -1
            theirs *= -1
            theirs += 1
        assert nbt.from_dlpack(theirs).min().item() == 100
