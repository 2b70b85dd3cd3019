"""After pytest-benchmark's own tables, one that sets the libraries side by side."""

import collections

import pytest

PEERS = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX"}


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    seconds, sizes = collections.defaultdict(dict), {}
    for run in config._benchmarksession.benchmarks:
        if run and "library" in run.extra_info:
            seconds[run.group][run.extra_info["library"]] = run.stats.median
            sizes[run.group] = run.extra_info["bytes"]
    if not seconds:
        return
    ceiling = seconds.pop("memory_bandwidth", None)
    bandwidth = sizes["memory_bandwidth"] / ceiling["nbtensor"] if ceiling else None

    def milliseconds(value):
        return f"{1e3 * value:.3g}" if value else ""

    write = terminalreporter.write_line
    terminalreporter.section("median milliseconds")
    write(f"| Workload | nbtensor | {' | '.join(PEERS.values())} | Lead | Memory |\n|---{'|--:' * 6}|")
    for name, times in seconds.items():
        ours, theirs = times.get("nbtensor"), [times.get(peer) for peer in PEERS]
        lead = f"{min(filter(None, theirs)) / ours:.1f}x" if ours and any(theirs) else ""
        floor = sizes[name] / bandwidth if bandwidth and sizes[name] > 48 << 20 else None  # past the cache
        write(f"| {' | '.join([name, *map(milliseconds, [ours, *theirs]), lead, milliseconds(floor)])} |")
    if bandwidth:
        write(f"\nMemory: the time to move the inputs and the result once, at {bandwidth / 1e9:.1f} GB/s.")
