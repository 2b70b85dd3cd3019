"""Times the NumPy programs of a checkout of spcl/npbench as they are, with nbtensor in the place of `np`.

    python -m benchmarks.npbench SUITE [NAME ...]

With no names it runs them all, and writes the summary into docs/performance.md.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import runpy
import statistics
import time
import types
import warnings
from pathlib import Path

import numpy as np

import nbtensor as nbt
from benchmarks import tables

CALLS = 5  # the fastest of this many calls counts, after one to warm up
MODES = {"Op by op": lambda function: function, "Under `fuse`": nbt.fuse}
HEADER = ["", "Right", "Wrong", "Raise", "Speedup", "Least", "Greatest", "Median first call, s"]


class Program:
    def __init__(self, suite, name, preset):
        self.info = info = json.loads((suite / "bench_info" / f"{name}.json").read_text())["benchmark"]
        self.stem = suite / "npbench/benchmarks" / info["relative_path"] / info["module_name"]
        self.values = values = dict(info["parameters"][preset])
        if setup := info.get("init"):
            made = runpy.run_path(f"{self.stem}.py")[setup["func_name"]](
                *map(values.get, setup["input_args"])
            )
            values.update(zip(setup["output_args"], made if type(made) is tuple else [made], strict=True))

    def function(self, module):
        function = runpy.run_path(f"{self.stem}_numpy.py")[self.info["func_name"]]
        function.__globals__["np"] = module
        return function

    def run(self, function, convert):
        """Call it on fresh inputs. Return the seconds, and its results followed by those inputs."""
        arrays = {name: convert(self.values[name].copy()) for name in self.info["array_args"]}
        arguments = [*map((self.values | arrays).get, self.info["input_args"])]
        start = time.perf_counter()
        found = function(*arguments)
        seconds = time.perf_counter() - start
        results = () if found is None else found if type(found) is tuple else (found,)
        return seconds, [np.asarray(x) for x in (*results, *arrays.values())]

    def agrees(self, ours, theirs):
        """Compare by the suite's own tolerances: element by element, or else in the norm."""
        limits = {"rtol": 1e-5, "atol": 1e-8, "norm_error": 1e-5} | self.info
        return ours.shape == theirs.shape and (
            np.allclose(ours, theirs, limits["rtol"], limits["atol"], equal_nan=True)
            or np.linalg.norm(ours - theirs) < limits["norm_error"] * np.linalg.norm(theirs)
        )


def numpy_replacement():
    """Return a module with our functions, and NumPy's under the names that we lack, such as `mgrid`."""
    module = types.ModuleType("nbtensor")
    vars(module).update({name: getattr(np, name) for name in np.__all__ if name in vars(np)})
    vars(module).update({name: getattr(nbt, name) for name in (*nbt.__all__, "fft", "linalg")})
    return module


def measure(suite, name, preset, mode):
    """Return our speedup over NumPy and the seconds of our first call, or else a string for the failure."""
    warnings.simplefilter("ignore")
    program = Program(suite, name, preset)
    theirs, ours = program.function(np), MODES[mode](program.function(numpy_replacement()))
    try:
        runs = [program.run(ours, nbt.asarray) for _ in range(2)]
        best = min([runs[1][0], *(program.run(ours, nbt.asarray)[0] for _ in range(CALLS - 1))])
    except Exception as error:
        return f"raises {error!r}"
    expected = program.run(theirs, np.asarray)[1]
    for _, found in runs:
        if len(found) != len(expected) or not all(map(program.agrees, found, expected)):
            return "wrong"
    return min(program.run(theirs, np.asarray)[0] for _ in range(CALLS)) / best, runs[0][0]


def summary(mode, outcomes):
    right = {name: found for name, found in outcomes.items() if type(found) is tuple}
    wrong = [*outcomes.values()].count("wrong")
    speedups, first_calls = zip(*right.values(), strict=True)
    least, most = min(right, key=right.get), max(right, key=right.get)
    ends = f"{min(speedups):.2g}x, `{least}`", f"{max(speedups):.0f}x, `{most}`"
    counts = map(str, (len(right), wrong, len(outcomes) - len(right) - wrong))
    return [
        mode,
        *counts,
        f"{statistics.geometric_mean(speedups):.2f}x",
        *ends,
        f"{statistics.median(first_calls):.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--preset", default="S")
    options = parser.parse_args()
    names = options.names or sorted(path.stem for path in options.suite.glob("bench_info/*.json"))
    if not names:
        parser.error(f"{options.suite} is not a checkout of NPBench, since it has no bench_info")
    outcomes = {mode: {} for mode in MODES}
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        for name in names:
            for mode in MODES:
                found = processes.submit(measure, options.suite, name, options.preset, mode).result()
                outcomes[mode][name] = found
                text = found if type(found) is str else "{:7.3f}x NumPy, first call {:.2f} s".format(*found)
                print(f"{name:26}{mode:14}{text}", flush=True)
    print(table := tables.markdown(HEADER, [summary(mode, outcomes[mode]) for mode in MODES]))
    if not options.names and options.preset == "S":
        tables.replace_section(tables.PERFORMANCE, "npbench", table)


if __name__ == "__main__":
    main()
