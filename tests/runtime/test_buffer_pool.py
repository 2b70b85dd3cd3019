import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._runtime import buffer_pool

SIZE = 100_000


@pytest.fixture(autouse=True)
def _empty_pool():
    nbt.empty_cache()


def test_freed_memory_is_reused():
    address = nbt.ones(SIZE).numpy().ctypes.data
    assert buffer_pool.idle_bytes() >= 8 * SIZE
    assert nbt.ones(SIZE).numpy().ctypes.data == address


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[5:9],
        lambda x: x.numpy()[::2].view(np.float64)[3:],
        lambda x: memoryview(x.numpy()),
        lambda x: np.from_dlpack(x.numpy()),
        lambda x: np.lib.stride_tricks.sliding_window_view(x.numpy(), 2),
    ],
)
def test_memory_is_not_reused_while_any_view_lives(view):
    kept = view(nbt.ones(SIZE))
    others = [nbt.full(SIZE, 2.0) for _ in range(3)]
    assert (np.asarray(kept) == 1).all()
    assert not any(np.shares_memory(np.asarray(kept), other.numpy()) for other in others)


def test_idle_memory_is_capped_and_can_be_released(monkeypatch):
    monkeypatch.setattr(buffer_pool, "CAPACITY", 20 * SIZE)
    results = [nbt.ones(SIZE) for _ in range(5)]
    del results
    assert 0 < buffer_pool.idle_bytes() <= 20 * SIZE
    nbt.empty_cache()
    assert buffer_pool.idle_bytes() == 0


def test_a_forgotten_block_lasts_as_long_as_its_views(monkeypatch):
    monkeypatch.setattr(buffer_pool, "MAX_BLOCKS", 2)
    results = [nbt.full(SIZE, float(k)) for k in range(6)]
    nbt.empty_cache()
    results += [nbt.full(SIZE, float(k)) for k in range(6, 12)]
    assert all((x.numpy() == k).all() for k, x in enumerate(results))
    del results
    assert buffer_pool.idle_bytes() == 2 * 8 * SIZE


def test_threads_never_get_the_same_block():
    def fill(mark):
        for _ in range(3000):
            block = buffer_pool.empty((SIZE,), np.dtype(np.int64))
            block[0] = mark
            time.sleep(0)
            assert block[0] == mark

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(fill, range(6)))
    finally:
        sys.setswitchinterval(interval)
