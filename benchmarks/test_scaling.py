"""How each kernel family behaves at ten times the size, and on a machine whose cores are all busy."""

import contextlib
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt

ROWS, WIDTH = 20_000, 512  # even the smaller size does not fit in the cache


def _gradient(x):
    return nbt.grad(lambda x: (nbt.softmax(x) * x).sum())(x)


JOBS = {
    "add": lambda x: x + x[0],
    "sum": lambda x: x.sum(0),
    "softmax": nbt.softmax,
    "gather": lambda x: x[nbt.arange(len(x)) * 7919 % len(x)],
    "mask": lambda x: x[x > 0],
    "sort": nbt.sort,
    "top_k": lambda x: nbt.top_k(x, 10).values,
    "quantize": lambda x: nbt.quant.quantize(x, "int8").codes,
    "nearest": lambda x: nbt.nearest(x[:16], x, 10).values,
    "gradient": _gradient,
}

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=5, warmup=True, warmup_iterations=2)


@pytest.fixture(scope="module")
def rows():
    return nbt.asarray(np.random.default_rng(0).standard_normal((10 * ROWS, WIDTH), np.float32))


def peak_bytes(job, x):
    nbt.empty_cache()
    tracemalloc.start()
    try:
        job(x)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def every_core_busy():
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(os.cpu_count()):
            spinner = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(spinner.kill)
            spinner.stdout.readline()
        yield


@pytest.mark.parametrize("times", [1, 10])
@pytest.mark.parametrize("name", JOBS)
def test_size(benchmark, rows, name, times):
    x = rows[: times * ROWS]
    benchmark.group = f"{name}, by size"
    assert nbt.isfinite(benchmark(JOBS[name], x)).all()
    benchmark.extra_info |= {"job": name, "case": f"{times}x", "peak": peak_bytes(JOBS[name], x)}


@pytest.mark.benchmark(max_time=2, warmup=True, warmup_iterations=2)
@pytest.mark.parametrize("threads", ["one", "all"])
@pytest.mark.parametrize("name", JOBS)
def test_under_load(benchmark, rows, name, threads):
    before = nbt.get_num_threads()
    benchmark.group = f"{name}, under load"
    benchmark.extra_info |= {"job": name, "case": threads}
    nbt.set_num_threads(1 if threads == "one" else before)
    try:
        with every_core_busy():
            assert nbt.isfinite(benchmark(JOBS[name], rows[:ROWS])).all()
    finally:
        nbt.set_num_threads(before)
