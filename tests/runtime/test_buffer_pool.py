import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._runtime import buffer_pool
from tests.checks import run_python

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


def test_an_evicted_block_lasts_as_long_as_its_views(monkeypatch):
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


SHORT_OF_MEMORY = """
    import resource

    def mapped():
        return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

    n, random = 5_000_000, nbt.random.default_rng(0)
    ones, waves, flags = np.ones(n), np.ones(n // 2, complex), np.ones(n, bool)
    swapped, matrices = ones.astype(">f8"), np.tile(np.eye(4), (n // 16, 1, 1))
    nbt.save(PATH, nbt.asarray(ones))
    calls = {
        "zeros": lambda: nbt.zeros(n),
        "arange": lambda: nbt.arange(n),
        "linspace": lambda: nbt.linspace(0, 1, n),
        "eye": lambda: nbt.eye(2300),
        "random": lambda: random.random(n),
        "permutation": lambda: random.permutation(nbt.asarray(flags)),
        "choice": lambda: random.choice(2, n, p=[0.5, 0.5]),
        "load": lambda: nbt.load(PATH),
        "conversion": lambda: nbt.asarray(swapped),
        "nonzero": lambda: nbt.nonzero(flags),
        "complex": lambda: nbt.negative(waves),
        "fft": lambda: nbt.fft.fft(waves.reshape(-1, 100)),
        "inv": lambda: nbt.linalg.inv(matrices),
        "to_shared": lambda: nbt.to_shared(ones),
    }
    limits = resource.getrlimit(resource.RLIMIT_AS)
    for name, call in calls.items():
        call()  # imports and compiles
        nbt.empty_cache()
        nbt.empty(5 * n)  # idle at once, and too large to be reused
        resource.setrlimit(resource.RLIMIT_AS, (mapped() + (16 << 20), limits[1]))
        try:
            call()
        except MemoryError:
            print(name)
        resource.setrlimit(resource.RLIMIT_AS, limits)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_idle_memory_is_released_for_every_large_allocation(tmp_path):
    assert run_python(SHORT_OF_MEMORY.replace("PATH", repr(str(tmp_path / "x.safetensors")))).split() == []
