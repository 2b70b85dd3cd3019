"""Timing a call just after another library's."""

import time

SETTLING_SECONDS = 0.2  # long enough for the last library's threads to stop spinning


def timed(benchmark, group, function, *arguments):
    """Time the call as part of `group`, and return its result."""
    benchmark.group = group
    time.sleep(SETTLING_SECONDS)
    return benchmark(function, *arguments)
