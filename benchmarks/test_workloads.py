"""Each workload under each library, and the memory's bandwidth, which bounds the large ones."""

import importlib.util

import numpy as np
import pytest

import nbtensor as nbt
from benchmarks.timing import timed
from benchmarks.workloads.registry import LIBRARIES, WORKLOADS, call_to_time, inputs_and_functions

INSTALLED = [name for name in LIBRARIES if importlib.util.find_spec(name)]

pytestmark = [
    pytest.mark.benchmark(max_time=0.5, min_rounds=5, warmup=True, warmup_iterations=3),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::torch"),  # about PyTorch's own code
]


@pytest.mark.parametrize("library", INSTALLED)
@pytest.mark.parametrize("name", WORKLOADS, scope="module")
def test_workload(benchmark, name, library):
    inputs, functions = inputs_and_functions(name)
    if library not in functions:
        pytest.skip(f"{library} has no comparable function")
    call = call_to_time(name, library)
    result = np.asarray(call()).astype(float)
    ours = np.asarray(call_to_time(name, "nbtensor")()).astype(float)
    assert np.linalg.norm(result - ours) <= WORKLOADS[name].tolerance * np.linalg.norm(result)
    benchmark.extra_info |= {
        "library": library,
        "is_compiled": WORKLOADS[name].is_compiled,
        "bytes": sum(a.nbytes for a in inputs) + np.asarray(call()).nbytes,
    }
    timed(benchmark, name, call)


def test_memory_bandwidth(benchmark):
    """A streamed copy on every thread, of far more than any cache holds."""
    source, target = nbt.ones(1 << 25), nbt.zeros(1 << 25)
    benchmark.group = "memory_bandwidth"
    benchmark.extra_info |= {"bytes": 2 * source.nbytes}
    benchmark(target.__setitem__, ..., source)
    assert target.all()
