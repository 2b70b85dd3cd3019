import ctypes
import gc
import itertools
import mmap
import sys

import pytest

import nbtensor as nbt
from nbtensor._kernels.cuda import tuning
from nbtensor._runtime.cuda import discovery, simulator
from tests.cuda import sm90

_allocations = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def _gpu(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--sm90"):
            patch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)  # which would disable Numba's own compiler
            patch.setattr(discovery, "is_simulated", lambda: True)
            patch.setattr(simulator.Simulator, "load", sm90.compiling(simulator.Simulator.load))
        if not nbt.cuda.is_available():
            pytest.skip("no GPU; NUMBA_ENABLE_CUDASIM=1 or --sm90 runs these on the simulator")
        if sys.platform != "win32":
            patch.setattr(simulator.Simulator, "allocate", _between_guard_pages)
        thresholds = gc.get_threshold()
        gc.set_threshold(100_000)  # Numba makes so many objects that collecting takes a fifth of its time
        yield
        gc.set_threshold(*thresholds)


@pytest.fixture
def sizes(monkeypatch):
    """Sets tuning sizes for one test."""

    def change(**values):
        for name, value in values.items():
            monkeypatch.setattr(tuning, name, value)
        tuning.forget_plans()

    yield change
    tuning.forget_plans()


def _between_guard_pages(_, size):
    """Allocate memory that starts right after an unreadable page, or alternately ends right before one."""
    page = mmap.PAGESIZE
    body = -(-size // page) * page
    try:
        memory = mmap.mmap(-1, body + 2 * page)
    except OSError:
        raise MemoryError from None
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + page
    ctypes.memset(start, simulator.POISON, body)
    for guard in (start - page, start + body):
        assert _protect(guard, page, 0) == 0
    return start + (body - size & -16) * (next(_allocations) & 1), memory


if sys.platform != "win32":
    _protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("mprotect", ctypes.CDLL(None))
    )
