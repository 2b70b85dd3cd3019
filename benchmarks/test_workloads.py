"""Each workload under each library, grouped by workload, with the memory's speed as the ceiling."""

import importlib.util
import time

import numpy as np
import pytest

import nbtensor as nbt
from benchmarks import fusion, loops  # noqa: F401  (which add their rows)
from benchmarks.calls import SETTLING_SECONDS, bound, built
from benchmarks.workloads import WORKLOADS

LIBRARIES = [name for name in ("nbtensor", "numpy", "torch", "jax") if importlib.util.find_spec(name)]

pytestmark = [
    pytest.mark.benchmark(max_time=0.5, min_rounds=5, warmup=True, warmup_iterations=3),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:::torch"),  # about PyTorch's own code
]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", WORKLOADS, scope="module")
def test_workload(benchmark, name, library):
    inputs, functions = built(name)
    if library not in functions:
        pytest.skip(f"{library} has no comparable way")
    call = bound(library, functions[library], inputs)
    result = np.asarray(call()).astype(float)
    ours = np.asarray(bound("nbtensor", functions["nbtensor"], inputs)()).astype(float)
    assert np.linalg.norm(result - ours) <= getattr(WORKLOADS[name], "tolerance", 1e-3) * np.linalg.norm(
        result
    )
    benchmark.group = name
    benchmark.extra_info |= {
        "library": library,
        "is_compiled": WORKLOADS[name].__module__ != "benchmarks.workloads",
        "bytes": sum(a.nbytes for a in inputs) + np.asarray(call()).nbytes,
    }
    time.sleep(SETTLING_SECONDS)
    benchmark(call)


def test_memory_bandwidth(benchmark):
    """A streamed copy on every thread, of far more than any cache holds."""
    source, target = nbt.ones(1 << 25), nbt.zeros(1 << 25)
    benchmark.group = "memory_bandwidth"
    benchmark.extra_info |= {"library": "nbtensor", "bytes": 2 * source.nbytes}
    benchmark(target.__setitem__, ..., source)
    assert target.all()
