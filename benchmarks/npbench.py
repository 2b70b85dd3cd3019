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
from benchmarks import report

CALLS = 5  # after the first, of which the quickest counts
WAYS = {"Op by op": lambda function: function, "Under `fuse`": nbt.fuse}
HEADS = ["", "Right", "Wrong", "Raise", "Lead, geometric mean", "Least", "Greatest", "Median first call, s"]


class Program:
    def __init__(self, suite, name, preset):
        self.facts = facts = json.loads((suite / "bench_info" / f"{name}.json").read_text())["benchmark"]
        self.stem = suite / "npbench/benchmarks" / facts["relative_path"] / facts["module_name"]
        self.values = values = dict(facts["parameters"][preset])
        if setup := facts.get("init"):
            made = runpy.run_path(f"{self.stem}.py")[setup["func_name"]](
                *map(values.get, setup["input_args"])
            )
            values.update(zip(setup["output_args"], made if type(made) is tuple else [made], strict=True))

    def function(self, module):
        function = runpy.run_path(f"{self.stem}_numpy.py")[self.facts["func_name"]]
        function.__globals__["np"] = module
        return function

    def run(self, function, convert):
        """The seconds of one call on fresh inputs, and its results followed by those inputs."""
        arrays = {name: convert(self.values[name].copy()) for name in self.facts["array_args"]}
        arguments = [*map((self.values | arrays).get, self.facts["input_args"])]
        start = time.perf_counter()
        found = function(*arguments)
        seconds = time.perf_counter() - start
        results = () if found is None else found if type(found) is tuple else (found,)
        return seconds, [np.asarray(x) for x in (*results, *arrays.values())]

    def agrees(self, ours, theirs):
        """By the suite's own tolerances: element by element, or else in the norm."""
        limits = {"rtol": 1e-5, "atol": 1e-8, "norm_error": 1e-5} | self.facts
        return ours.shape == theirs.shape and (
            np.allclose(ours, theirs, limits["rtol"], limits["atol"], equal_nan=True)
            or np.linalg.norm(ours - theirs) < limits["norm_error"] * np.linalg.norm(theirs)
        )


def stand_in():
    """A module with our functions, and NumPy's under the names that we lack, such as `mgrid`."""
    module = types.ModuleType("nbtensor")
    vars(module).update({name: getattr(np, name) for name in np.__all__ if name in vars(np)})
    vars(module).update({name: getattr(nbt, name) for name in (*nbt.__all__, "fft", "linalg")})
    return module


def measure(suite, name, preset, way):
    """Our lead over NumPy and the seconds of our first call, or else what went wrong."""
    warnings.simplefilter("ignore")
    program = Program(suite, name, preset)
    plain, ours = program.function(np), WAYS[way](program.function(stand_in()))
    try:
        runs = [program.run(ours, nbt.asarray) for _ in range(2)]
        best = min([runs[1][0], *(program.run(ours, nbt.asarray)[0] for _ in range(CALLS - 1))])
    except Exception as error:
        return f"raises {error!r}"
    expected = program.run(plain, np.asarray)[1]
    for _, found in runs:
        if len(found) != len(expected) or not all(map(program.agrees, found, expected)):
            return "wrong"
    return min(program.run(plain, np.asarray)[0] for _ in range(CALLS)) / best, runs[0][0]


def summary(way, outcomes):
    right = {name: found for name, found in outcomes.items() if type(found) is tuple}
    wrong = [*outcomes.values()].count("wrong")
    leads, firsts = zip(*right.values(), strict=True)
    least, most = min(right, key=right.get), max(right, key=right.get)
    ends = f"{min(leads):.2g}x, `{least}`", f"{max(leads):.0f}x, `{most}`"
    counts = map(str, (len(right), wrong, len(outcomes) - len(right) - wrong))
    return [
        way,
        *counts,
        f"{statistics.geometric_mean(leads):.2f}x",
        *ends,
        f"{statistics.median(firsts):.2f}",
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
    outcomes = {way: {} for way in WAYS}
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        for name in names:
            for way in WAYS:
                found = processes.submit(measure, options.suite, name, options.preset, way).result()
                outcomes[way][name] = found
                text = found if type(found) is str else "{:7.3f}x NumPy, first call {:.2f} s".format(*found)
                print(f"{name:26}{way:14}{text}", flush=True)
    print(table := report.table(HEADS, [summary(way, outcomes[way]) for way in WAYS]))
    if not options.names and options.preset == "S":
        report.fill("npbench", table)


if __name__ == "__main__":
    main()
