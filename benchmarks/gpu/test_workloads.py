"""Each workload under nbtensor, PyTorch and CuPy, timed by events, with a plain copy as the ceiling."""

import functools
import importlib

import pytest

import nbtensor as nbt
from benchmarks.gpu import workloads
from nbtensor._runtime.cuda import discovery

ROUNDS = {"iterations": 10, "rounds": 9, "warmup_rounds": 2}


class EventClock:
    """Seconds of the default stream's time. Each reading waits for it, so a round includes its launches."""

    def __init__(self):
        self.__name__, self.last, self.seconds = "cuda_events", None, 0.0

    def __call__(self):
        cuda = importlib.import_module("cupy").cuda
        event = cuda.Event()
        event.record()
        event.synchronize()
        self.seconds += cuda.get_elapsed_time(self.last, event) / 1e3 if self.last else 0
        self.last = event
        return self.seconds


pytestmark = [
    pytest.mark.skipif(discovery.is_simulated() or not nbt.cuda.is_available(), reason="needs a real GPU"),
    pytest.mark.benchmark(timer=EventClock()),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),  # the other libraries', about their own code
]


@functools.lru_cache(maxsize=1)
def on_gpu(name):
    """Every library reads the same memory."""
    dtype = workloads.WORKLOADS[name].dtype
    arrays = workloads.inputs_of(name, importlib.import_module("cupy"))
    return [nbt.asarray(a, dtype if a.dtype.kind == "f" else None) for a in arrays]


@pytest.mark.parametrize("library", ["nbtensor", "torch", "cupy"])
@pytest.mark.parametrize("name", workloads.WORKLOADS, scope="module")
def test_workload(benchmark, name, library):
    workload, module = workloads.WORKLOADS[name], pytest.importorskip(library)
    if getattr(workload, library) is None or not module.cuda.is_available():
        pytest.skip(f"{library} has no comparable function")
    call = functools.partial(getattr(workload, library), module, *map(module.from_dlpack, on_gpu(name)))
    result, ours = nbt.from_dlpack(call()), workload.nbtensor(nbt, *on_gpu(name))
    error = nbt.linalg.vector_norm(result.astype("float32") - ours.astype("float32")).item()
    tolerance = 1e-3 if workload.dtype == "float32" else 1e-2
    assert error <= tolerance * nbt.linalg.vector_norm(ours.astype("float32")).item()
    benchmark.group = name
    benchmark.extra_info |= {"on_gpu": library, "bytes": sum(x.nbytes for x in (*on_gpu(name), ours))}
    benchmark.pedantic(call, **ROUNDS)


def test_copy_bandwidth(benchmark):
    """The driver's own copy."""
    source = nbt.ones(workloads.ROWS * workloads.COLUMNS, device="cuda")
    target = nbt.zeros_like(source)
    to, origin = (importlib.import_module("cupy").from_dlpack(x).data for x in (target, source))
    benchmark.group = "copy"
    benchmark.extra_info |= {"on_gpu": "cupy", "bytes": 2 * source.nbytes}
    benchmark.pedantic(lambda: to.copy_from_device_async(origin, source.nbytes), **ROUNDS)
    assert target.all()
