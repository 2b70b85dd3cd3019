"""Writes the figures in the README and docs/performance.md, and the chart, from one whole run.

    python -m benchmarks.report FILE

FILE is the JSON that pytest-benchmark saved, with PyTorch and JAX installed. First calls are timed here.
"""

import importlib.metadata
import json
import statistics
import sys
from pathlib import Path

from benchmarks import first_calls
from benchmarks.results import PEERS, Results, speedups
from benchmarks.tables import PERFORMANCE, README, markdown, replace_section
from benchmarks.workloads.registry import WORKLOADS

# The workloads in the chart, with their labels. It also shows every other workload on which we lose.
CHARTED = {
    "tracking_gradient": "Kalman filter's gradient, under scan",
    "hidden_states_gradient": "Hidden Markov model's gradient, under scan",
    "diffusion_gradient": "Diffusion's gradient, under scan",
    "logistic_gradient": "Logistic regression's gradient, under fuse",
    "transformer": "Small transformer's gradient",
    "stable_argsort": "Stable argsort",
    "mask_select": "x[mask]",
    "softmax": "Softmax",
    "top_10": "Top-k",
    "nearest_int8": "Search of int8 vectors",
    "add": "Adding large arrays",
    "sum_all": "Sum of a large array",
    "sum_float16": "Sums of float16 rows",
    "nearest_one": "Search for one query",
    "tall_jacobian": "Jacobian, without fuse",
    "tiny_graph": "Gradient of 90 tiny ops, without fuse",
    "add_eight": "Adding 8 numbers",
}


def describe_machine(machine, results):
    versions = [
        f"{name} {importlib.metadata.version(package).partition('+')[0]}"
        for package, name in {"numba": "Numba", **PEERS}.items()
    ]
    return (
        f"The run had {machine['cpu']['count']} cores of an {machine['cpu']['brand_raw']}, which copy "
        f"{results.bandwidth / 1e9:.0f} GB/s, with Python {machine['python_version']},\n"
        f"{', '.join(versions)}."
    )


def summary_table(results):
    loops = results.njit.values()
    layers = [(times, backward) for times in results.layers.values() for backward in (False, True)]
    eager, compiled = speedups(results.eager).values(), speedups(results.compiled).values()
    comparisons = [
        ("Gradients of loops, under `njit`", "`jax.jit`", [row["jax"] / row["gradient"] for row in loops]),
        ("The same loops, with no gradient", "Numba", [row["numba"] / row["nbtensor"] for row in loops]),
        ("Programs under `fuse`", "The faster of `jax.jit` and PyTorch", compiled),
        ("Eager ops and gradients", "The fastest of NumPy, PyTorch and `jax.jit`", eager),
        ("Layers and attention", "PyTorch", [row["torch", k] / row["nbtensor", k] for row, k in layers]),
    ]
    rows = [
        [
            work,
            peer,
            f"{statistics.geometric_mean(ratios):.1f}x",
            f"{min(ratios):.1f}x to {max(ratios):.1f}x",
            f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)}",
        ]
        for work, peer, ratios in comparisons
    ]
    return markdown(["Work", "Against", "Speedup", "Range", "Slower on"], rows, text_columns=2)


def draw_chart(ratios, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "nbtensor", "font.size": 10}
    names = sorted((name for name in ratios if name in CHARTED or ratios[name] < 1), key=ratios.get)
    labels, values = [CHARTED.get(name, name) for name in names], [ratios[name] for name in names]
    figure, panel = plt.subplots(figsize=(8, 0.5 + 0.24 * len(names)), layout="constrained")
    colours = ["#2a7ab0" if value >= 1 else "#d9622b" for value in values]
    bars = panel.barh(labels, [value - 1 for value in values], left=1, color=colours)
    panel.bar_label(bars, [f"{value:.1f}x" for value in values], padding=3)
    panel.axvline(1, color="0.2", linewidth=0.8)
    panel.set(xscale="log", xlim=(min(values) / 1.6, max(values) * 1.6), xticks=[])
    panel.set_xlabel("Speedup over the fastest of NumPy, PyTorch and jax.jit (log scale)")
    panel.minorticks_off()
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(path):
    saved = json.loads(Path(path).read_text())
    results = Results(saved["benchmarks"])
    if missing := WORKLOADS.keys() - results.eager.keys() - results.compiled.keys():
        sys.exit(f"{path} lacks {len(missing)} workloads. The report needs a whole run: make bench-report")
    summary = summary_table(results)
    sections = {
        "summary": f"{summary}\n\n{describe_machine(saved['machine_info'], results)}",
        "eager": results.workload_table(results.eager),
        "compiled": results.workload_table(results.compiled),
        "layers": results.layer_table(),
        "njit": results.njit_table({name: first_calls.njit_ratio(name) for name in results.njit}),
        "first calls": first_calls.workload_table(),
        "scaling": results.scaling_table(),
    }
    for name, text in sections.items():
        replace_section(PERFORMANCE, name, text)
    replace_section(README, "summary", summary)
    draw_chart(speedups(results.eager | results.compiled), PERFORMANCE.with_name("speed.svg"))


if __name__ == "__main__":
    main(sys.argv[1])
