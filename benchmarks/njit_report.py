"""The manual's table for `njit`, from pytest-benchmark's JSON: `python -m benchmarks.njit_report FILE`."""

import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import report

FIRST_CALL = """
import time, numpy as np, {library}
from benchmarks.njit import ROWS
loops, _, inputs = ROWS["{name}"](np.random.default_rng(0))
start = time.perf_counter()
{call}(*inputs)
print(time.perf_counter() - start)
"""
HEADS = ["Median ms", "Numba", "nbtensor", "Ratio", "With gradient", "Ratio", "JAX", "Lead", "First call"]


def first_call(name, library, call):
    """In a new process, with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", FIRST_CALL.format(name=name, library=library, call=call)]
        return float(subprocess.check_output(command, env=os.environ | {"NBTENSOR_CACHE_DIR": folder}))


def table(runs):
    seconds, rows, ratios = collections.defaultdict(dict), [], []
    for run in (run for run in runs if "njit" in run["extra_info"]):
        seconds[run["extra_info"]["njit"]][run["extra_info"]["column"]] = run["stats"]["median"]
    for name, times in seconds.items():
        numba, ours, gradient, jax = (times[column] for column in ("numba", "nbtensor", "gradient", "jax"))
        first = first_call(name, "nbtensor", "nbtensor.value_and_grad(nbtensor.njit(loops))")
        ratios.append(
            [
                ours / numba,
                gradient / numba,
                jax / gradient,
                first / first_call(name, "numba", "numba.njit(loops)"),
            ]
        )
        rows.append([name, *map(report.milliseconds, (numba, ours, gradient, jax))])
    ratios.append([*map(statistics.geometric_mean, zip(*ratios, strict=True))])
    rows.append(["Geometric mean", "", "", "", ""])
    lines = [
        [name, numba, ours, f"{a:.2f}x", gradient, f"{b:.1f}x", jax, f"{c:.1f}x", f"{d:.1f}x"]
        for (name, numba, ours, gradient, jax), (a, b, c, d) in zip(rows, ratios, strict=True)
    ]
    return report.table(HEADS, lines)


if __name__ == "__main__":
    report.fill("njit", table(json.loads(Path(sys.argv[1]).read_text())["benchmarks"]))
