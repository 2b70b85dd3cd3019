"""Print the versions, and compile and run one kernel. `gpu_check.sh` does this before any stage."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile

import nbtensor as nbt
from nbtensor._cli import installation
from nbtensor._runtime.cuda import discovery, nvidia

PACKAGES = re.compile(r"cuda-|cupy|nvidia-(cublas|nvvm|nvjitlink)|torch$|pytest$|pytest-xdist")


def main() -> None:
    found = sorted({(each.name or "", each.version) for each in importlib.metadata.distributions()})
    print(f"{'Others':10}{', '.join(' '.join(package) for package in found if PACKAGES.match(package[0]))}")
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"])
    installation.info()
    if not nbt.cuda.is_available():
        sys.exit("No GPU can be used, for the reason above.")
    if not discovery.is_simulated():
        print(f"{'libNVVM':10}{nvidia.libnvvm()}")
    with tempfile.TemporaryDirectory() as empty:  # so that the kernel cannot come from the cache
        os.environ["NBTENSOR_CACHE_DIR"] = empty
        result = (nbt.asarray([1.0, 2.0], device="cuda") * 3).tolist()
    if result != [3, 6]:
        sys.exit(f"A kernel gave {result} for [1, 2] * 3.")
    print(f"One kernel compiled and ran on {nbt.cuda.device_name()}.")


if __name__ == "__main__":
    main()
