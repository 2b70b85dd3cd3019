"""A table that sets the libraries side by side, and beside the card's bandwidth."""

import collections

import pytest

import nbtensor as nbt


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    seconds, sizes = collections.defaultdict(dict), {}
    for run in config._benchmarksession.benchmarks:
        if run and "on_gpu" in run.extra_info:
            seconds[run.group][run.extra_info["on_gpu"]] = run.stats.median
            sizes[run.group] = run.extra_info["bytes"]
    if not seconds:
        return
    copy = seconds.pop("copy", None)
    bandwidth, write = copy and sizes["copy"] / copy["cupy"], terminalreporter.write_line
    terminalreporter.section(f"median microseconds on {nbt.cuda.device_name()}")
    write(f"| Workload | nbtensor | PyTorch | CuPy | Over PyTorch | Of a copy |\n|---{'|--:' * 5}|")
    for name, times in seconds.items():
        ours, torch, cupy = (times.get(library) for library in ("nbtensor", "torch", "cupy"))
        lead = f"{torch / ours:.2f}x" if ours and torch else ""
        share = f"{sizes[name] / ours / bandwidth:.0%}" if ours and bandwidth else ""
        figures = [f"{1e6 * time:.1f}" if time else "" for time in (ours, torch, cupy)]
        write(f"| {' | '.join([name, *figures, lead, share])} |")
    if bandwidth:
        write(f"\nOf a copy: the inputs and the result moved once, against its {bandwidth / 1e9:,.0f} GB/s.")
