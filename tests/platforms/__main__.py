"""Run the checks in two new processes that share an empty cache. The second must compile nothing."""

import argparse
import faulthandler
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

TIMEOUT = 900  # seconds after which one check counts as hung


def run_once(names):
    """Run the checks, and return the digest of each one's results, or None where it failed."""
    import nbtensor as nbt
    from tests.platforms import compiler, kernels, system  # noqa: F401, as they register their checks
    from tests.platforms.check import CHECKS

    if unknown := set(names) - CHECKS.keys():
        sys.exit(f"There is no check named {', '.join(unknown)}. Choose from: {' '.join(CHECKS)}")
    faulthandler.enable()
    warnings.simplefilter("error")
    digests = dict.fromkeys(names or CHECKS)
    for name in digests:
        nbt.set_num_threads(2)
        faulthandler.dump_traceback_later(TIMEOUT, exit=True)
        start = time.monotonic()
        try:
            digests[name] = CHECKS[name]()
        except Exception:
            traceback.print_exc()
        print(
            f"{'ok' if digests[name] else 'FAILED':7}{name:28}{time.monotonic() - start:6.1f} s", flush=True
        )
    return digests


def run_twice(names):
    """Run the checks with an empty cache and then from that cache, and return what went wrong."""
    with tempfile.TemporaryDirectory() as folder:
        cache, report, digests, files = Path(folder, "kernels"), Path(folder, "digests.json"), [], []
        environment = os.environ | {"NBTENSOR_CACHE_DIR": str(cache)}
        for title, flags in (("With an empty cache", []), ("From the cache, beside Numba", ["--numba"])):
            print(f"{title}, on {platform.system()} {platform.machine()}:", flush=True)
            command = [sys.executable, "-m", __package__, "--once", "--report", report, *flags, *names]
            if status := subprocess.run(command, env=environment).returncode:
                return [f"the run ended with status {status}"]
            digests.append(json.loads(report.read_text()))
            # A kernel that was compiled again would be a new file under the old name.
            files.append({(path.name, path.stat().st_ino) for path in cache.iterdir()})
    first, second = digests
    failures = [f"{name} gave other bits from the cache" for name in first if first[name] != second[name]]
    if compiled := files[1] - files[0]:
        failures.append(f"the second run compiled {len(compiled)} kernels")
    if not failures:
        print(f"Passed: {len(first)} checks, {len(files[0])} kernels, and the same bits from the cache.")
    return failures


def main():
    parser = argparse.ArgumentParser("python -m tests.platforms", description=__doc__)
    parser.add_argument("names", nargs="*", help="the checks to run, by default all")
    parser.add_argument("--once", action="store_true", help="run in this process, with the usual cache")
    parser.add_argument("--report", type=Path, help="where a single run writes its digests")
    parser.add_argument("--numba", action="store_true", help="first let Numba give LLVM its own symbols")
    options = parser.parse_args()
    if options.numba:
        import numba

        numba.njit(lambda x: x)(0)
    if options.once:
        digests = run_once(options.names)
        failures = [name for name, digest in digests.items() if not digest]
        if options.report:
            options.report.write_text(json.dumps(digests))
    else:
        failures = run_twice(options.names)
    sys.exit(f"Failed: {'; '.join(failures)}." if failures else 0)


if __name__ == "__main__":
    main()
