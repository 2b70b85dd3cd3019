"""The time of a first call, which includes tracing and compiling. Each is measured in a new process."""

import os
import subprocess
import sys
import tempfile

from benchmarks.tables import markdown
from benchmarks.workloads.registry import inputs_and_functions

WORKLOADS = [
    "fused_chain", "kernel_sum", "likelihood_gradient", "kepler_gradient", "logistic_gradient",
    "epidemic_gradient", "tracking_gradient", "hidden_states_gradient", "diffusion_gradient", "chain_of_1000",
    "chain_of_10000", "add", "sort", "conv_net", "transformer",
]  # fmt: skip

WORKLOAD_SETUP = """
from benchmarks.workloads.registry import call_to_time
call = call_to_time("{name}", "{library}")
"""
NJIT_SETUP = """
import numpy, {library}
from benchmarks.njit import ROWS
loops, _, inputs = ROWS["{name}"](numpy.random.default_rng(0))
call = lambda: {function}(*inputs)
"""
TIMER = """
import time
start = time.perf_counter()
call()
print(time.perf_counter() - start)
"""


def seconds(setup, cache):
    command = [sys.executable, "-c", setup + TIMER]
    return float(subprocess.check_output(command, env=os.environ | {"NBTENSOR_CACHE_DIR": cache}))


def workload_table():
    """Run each workload with an empty cache, again with the cache that this left, and under `jax.jit`."""
    rows = []
    for name in WORKLOADS:
        row, libraries = [name], inputs_and_functions(name)[1]
        with tempfile.TemporaryDirectory() as cache:
            for library in ("nbtensor", "nbtensor", "jax"):
                setup = WORKLOAD_SETUP.format(name=name, library=library)
                row.append(f"{seconds(setup, cache):.2f}" if library in libraries else "")
        rows.append(row)
    return markdown(["Seconds", "nbtensor", "Again, from disk", "jax.jit"], rows)


def njit_ratio(name):
    """Return the time of our first value and gradient, divided by that of Numba's first value."""
    gradient = "nbtensor.value_and_grad(nbtensor.njit(loops))"
    with tempfile.TemporaryDirectory() as cache:
        ours = seconds(NJIT_SETUP.format(name=name, library="nbtensor", function=gradient), cache)
        theirs = seconds(NJIT_SETUP.format(name=name, library="numba", function="numba.njit(loops)"), cache)
    return ours / theirs
