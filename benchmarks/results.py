"""The records of one run of pytest-benchmark, arranged as tables that compare the libraries."""

import collections
import statistics

from benchmarks.tables import markdown, milliseconds

PEERS = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX"}
LARGER_THAN_CACHE = 48 << 20  # bytes


class Results:
    """Each benchmark says in its `extra_info` which table, row and column it belongs to."""

    def __init__(self, records):
        self.eager, self.compiled, self.njit, self.layers, self.scaling = (
            collections.defaultdict(dict) for _ in range(5)
        )
        self.bytes, self.bandwidth = {}, None
        for record in records:
            info, name, median = record["extra_info"], record["group"], record["stats"]["median"]
            if name == "memory_bandwidth":
                self.bandwidth = info["bytes"] / median
            elif "library" in info:
                (self.compiled if info["is_compiled"] else self.eager)[name][info["library"]] = median
                self.bytes[name] = info["bytes"]
            elif "njit" in info:
                self.njit[info["njit"]][info["column"]] = median
            elif "layer" in info:
                self.layers[info["layer"]][info["column"], info["backward"]] = median
            elif "peak" in info:
                self.scaling[info["job"]] |= {info["case"]: median, f"{info['case']} memory": info["peak"]}
            elif "job" in info:  # times under load are bimodal, so their median would mislead
                self.scaling[info["job"]][info["case"]] = record["stats"]["mean"]

    def workload_table(self, workloads):
        """Tabulate `self.eager` or `self.compiled`."""
        rows, ratios = [], speedups(workloads)
        for name, times in workloads.items():
            is_bound = self.bandwidth and self.bytes[name] > LARGER_THAN_CACHE
            rows.append([
                name,
                *(milliseconds(times.get(library)) for library in ("nbtensor", *PEERS)),
                f"{ratios[name]:.1f}x" if name in ratios else "",
                milliseconds(self.bytes[name] / self.bandwidth) if is_bound else "",
            ])  # fmt: skip
        return markdown(["Median ms", "nbtensor", *PEERS.values(), "Speedup", "Memory"], rows)

    def layer_table(self):
        columns = [(library, backward) for backward in (False, True) for library in ("nbtensor", "torch")]
        rows = [[name, *(milliseconds(times.get(c)) for c in columns)] for name, times in self.layers.items()]
        return markdown(["Median ms", "nbtensor", "PyTorch", "With the gradient", "PyTorch"], rows)

    def scaling_table(self):
        ratios = [("10x", "1x"), ("10x memory", "1x memory"), ("all", "one")]
        rows = [
            [name, *(f"{job[a] / job[b]:.2f}x" if a in job and b in job else "" for a, b in ratios)]
            for name, job in self.scaling.items()
        ]
        return markdown(["Job", "Time at 10x", "Memory at 10x", "Busy cores"], rows)

    def njit_ratio(self, numerator, denominator):
        """Return the geometric mean of the ratio of two columns, over the `njit` rows."""
        return statistics.geometric_mean(row[numerator] / row[denominator] for row in self.njit.values())

    def njit_table(self, first_call_ratios):
        rows = [
            [
                name,
                milliseconds(times["numba"]),
                milliseconds(times["nbtensor"]),
                f"{times['nbtensor'] / times['numba']:.2f}x",
                milliseconds(times["gradient"]),
                f"{times['gradient'] / times['numba']:.1f}x",
                milliseconds(times["jax"]),
                f"{times['jax'] / times['gradient']:.1f}x",
                f"{first_call_ratios[name]:.1f}x",
            ]
            for name, times in self.njit.items()
        ]
        rows.append([
            "Geometric mean", "", "", f"{self.njit_ratio('nbtensor', 'numba'):.2f}x",
            "", f"{self.njit_ratio('gradient', 'numba'):.1f}x",
            "", f"{self.njit_ratio('jax', 'gradient'):.1f}x",
            f"{statistics.geometric_mean(first_call_ratios.values()):.1f}x",
        ])  # fmt: skip
        header = ["Median ms", "Numba", "nbtensor", "Ratio", "With gradient", "Ratio", "JAX", "Speedup"]
        return markdown([*header, "First call"], rows)


def speedups(workloads):
    """Return the fastest other library's time divided by ours, for each workload that has both."""
    return {
        name: min(times[peer] for peer in PEERS if peer in times) / times["nbtensor"]
        for name, times in workloads.items()
        if "nbtensor" in times and len(times) > 1
    }
