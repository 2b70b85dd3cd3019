"""From pytest-benchmark's JSON to the manual's figures and chart: `python -m benchmarks.report FILE`."""

import collections
import importlib.metadata
import json
import re
import statistics
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PEERS = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX"}
PAST_THE_CACHE = 48 << 20  # bytes
CHARTED = [
    "stable_argsort", "mask_select", "top_10", "softmax", "nearest_int8", "gather_rows", "quantize_int8",
    "ragged_attention", "add", "conv_net", "sort", "sum_all", "int8_matmul", "tiny_graph", "add_eight",
    "tall_jacobian",
]  # fmt: skip


def table(heads, rows):
    lines = [heads, ["---", *["--:"] * (len(heads) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def milliseconds(seconds):
    return f"{float(f'{1e3 * seconds:.3g}'):g}" if seconds else ""


class Results:
    def __init__(self, runs):
        self.seconds, self.jobs, self.bytes = collections.defaultdict(dict), collections.defaultdict(dict), {}
        for run in runs:
            facts, median = run["extra_info"], run["stats"]["median"]
            if "library" in facts:
                self.seconds[run["group"]][facts["library"]] = median
                self.bytes[run["group"]] = facts["bytes"]
            elif "job" in facts:
                usual = (
                    median if "peak" in facts else run["stats"]["mean"]
                )  # under load, times have two humps
                self.jobs[facts["job"]][facts["case"]] = usual, facts.get("peak")
        copy = self.seconds.pop("memory_bandwidth", None)
        self.bandwidth = copy and self.bytes["memory_bandwidth"] / copy["nbtensor"]
        self.leads = {
            name: min(times[peer] for peer in PEERS if peer in times) / times["nbtensor"]
            for name, times in self.seconds.items()
            if "nbtensor" in times and len(times) > 1
        }

    def workloads(self):
        rows = [
            [
                name,
                *(milliseconds(times.get(library)) for library in ("nbtensor", *PEERS)),
                f"{self.leads[name]:.1f}x" if name in self.leads else "",
                milliseconds(
                    self.bandwidth and self.bytes[name] > PAST_THE_CACHE and self.bytes[name] / self.bandwidth
                ),
            ]
            for name, times in self.seconds.items()
        ]
        return table(["Median ms", "nbtensor", *PEERS.values(), "Lead", "Memory"], rows)

    def scaling(self):
        pairs = [("10x", "1x", 0), ("10x", "1x", 1), ("all", "one", 0)]
        rows = [
            [name, *(f"{job[a][k] / job[b][k]:.2f}x" if a in job and b in job else "" for a, b, k in pairs)]
            for name, job in self.jobs.items()
        ]
        return table(["Job", "Time at 10x", "Memory at 10x", "Busy cores"], rows)


def setting(machine, results):
    names = {"numba": "Numba", **PEERS}
    versions = [
        f"{name} {importlib.metadata.version(package).partition('+')[0]}" for package, name in names.items()
    ]
    return (
        f"This run had {machine['cpu']['count']} cores of an {machine['cpu']['brand_raw']}, which copy "
        f"{results.bandwidth / 1e9:.0f} GB/s, with Python {machine['python_version']},\n"
        f"{', '.join(versions)}. "
        f"Over its {len(results.leads)} workloads, the geometric mean of our lead\nis "
        f"{statistics.geometric_mean(results.leads.values()):.1f}x."
    )


def draw(leads, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "nbtensor", "font.size": 10}
    names = sorted(CHARTED, key=leads.get)
    values = [leads[name] for name in names]
    figure, panel = plt.subplots(figsize=(7, 4.2), layout="constrained")
    colours = ["#2a7ab0" if value >= 1 else "#d9622b" for value in values]
    bars = panel.barh(names, [value - 1 for value in values], left=1, color=colours)
    panel.bar_label(bars, [f"{value:.1f}x" for value in values], padding=3)
    panel.axvline(1, color="0.2", linewidth=0.8)
    panel.set(xscale="log", xlim=(min(values) / 1.6, max(values) * 1.6), xticks=[])
    panel.set_xlabel("Speed over the fastest of NumPy, PyTorch and jax.jit, on a log scale")
    panel.minorticks_off()
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def fill(name, text):
    """Replace what stands between the page's two marks of that name."""
    page = DOCS / "performance.md"
    pattern = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
    page.write_text(re.sub(pattern, lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text()))


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    for name, is_compiled in (("workloads", False), ("compiled", True)):
        runs = [
            run for run in saved["benchmarks"] if run["extra_info"].get("is_compiled", False) == is_compiled
        ]
        copy = [run for run in saved["benchmarks"] if run["group"] == "memory_bandwidth"]
        if (results := Results(runs + copy)).leads:  # a run of one kind leaves the other's figures
            fill(name, f"{setting(saved['machine_info'], results)}\n\n{results.workloads()}")
        if results.leads and not is_compiled:
            fill("scaling", results.scaling())
            draw(results.leads, DOCS / "speed.svg")
