"""Run one stage of the GPU tests within a time limit. `gpu_check.sh` sets the environment for this."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nbtensor._runtime import thread_count
from nbtensor._runtime.cuda import discovery
from tools import journal

LIMIT = 480  # seconds, for the probe and the stage together
GRACE = 20  # seconds of the limit that are kept for pytest to print its report after an interrupt
TIMED_OUT = 124  # the exit status that `timeout` also uses
MAX_WORKERS = 16  # each holds a CUDA context

LIBRARIES = ["tests/cuda/test_exchange.py", "tests/cuda/test_libraries.py"]
TABLE = ["tests/cuda/test_table.py"]
STAGES = {
    "libraries": LIBRARIES,
    # Whatever no other stage takes, so a new file needs no entry here.
    "kernels": ["tests/cuda", *(f"--ignore={path}" for path in LIBRARIES + TABLE)],
    "table": TABLE,
    "benchmarks": ["benchmarks/gpu", "--benchmark-columns=median,iqr,rounds"],
}


def run(arguments: list[str], deadline: float) -> int:
    """Run Python, and return its status. It is interrupted before `deadline`, and killed at it."""
    process = subprocess.Popen([sys.executable, *arguments], stdin=subprocess.DEVNULL, process_group=0)
    try:
        return process.wait(deadline - GRACE - time.monotonic())
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return TIMED_OUT if isinstance(stop, subprocess.TimeoutExpired) else 128 + signal.SIGINT
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a worker that waits for the GPU ignores an interrupt
        process.wait()


def run_tests(arguments: list[str], deadline: float) -> int:
    """Run pytest, and print what it found, however it ends."""
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        plugin = ["-p", journal.__name__, f"--journal={file.name}"]
        status = run(["-m", "pytest", "-q", "--tb=short", "-rN", *plugin, *arguments], deadline)
        print(f"\n{journal.summary(Path(file.name))}")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(
        "tools/gpu_check.sh", epilog="Other options go to pytest.", allow_abbrev=False
    )
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--limit", type=float, default=LIMIT, metavar="SECONDS", help=f"(default: {LIMIT})")
    options, others = parser.parse_known_args()
    if options.limit <= GRACE:
        parser.error(f"--limit must be over {GRACE}, since that many seconds are kept for the report")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    # `-n auto` would count physical cores only. Benchmarks need the GPU to themselves.
    workers = ["-n", str(min(thread_count.available_cores(), MAX_WORKERS)), "--dist=worksteal"]
    workers += ["-p", "no:benchmark"]  # some versions warn about workers, and warnings are errors here
    arguments = [*STAGES[options.stage], *([] if options.stage == "benchmarks" else workers), *others]
    start = time.monotonic()
    deadline = start + options.limit
    status = run(["-X", "faulthandler", "-m", "tools.gpu_probe"], deadline) or run_tests(arguments, deadline)
    endings = {0: "ended with no failure", TIMED_OUT: "ran out of time"}
    ending = endings.get(status, f"failed with status {status}")
    print(f"Stage {options.stage} {ending} after {time.monotonic() - start:.0f} s.")
    if discovery.is_simulated():
        print("This ran on the simulator, not on a GPU.")
    return status


if __name__ == "__main__":
    sys.exit(main())
