"""How many threads kernels may use."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import sys

import threadpoolctl

MAX_THREADS = 1024
CGROUP_ROOT = "/sys/fs/cgroup"

_count: int | None = None


def get_num_threads() -> int:
    """Return the number of threads that a kernel may use, the calling one included.

    It starts as ``NBTENSOR_NUM_THREADS`` if that is set. Otherwise it is the number of cores that CPU
    affinity, the container's quota, ``OMP_NUM_THREADS`` and ``NUMBA_NUM_THREADS`` all allow.

    Examples
    --------
    >>> nbt.get_num_threads() >= 1
    True
    """
    global _count
    if _count is None:
        _count = _from_environment() or min([available_cores(), *_limits()])
    return _count


def set_num_threads(count: int, /) -> None:
    """Set the number of threads that kernels use, for the whole process.

    Results do not depend on it. BLAS, which runs some matrix products, has its own setting.

    Examples
    --------
    >>> before = nbt.get_num_threads()
    >>> nbt.set_num_threads(1)
    >>> nbt.get_num_threads()
    1
    >>> nbt.set_num_threads(before)
    """
    global _count
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"set_num_threads: the count must be from 1 to {MAX_THREADS}, not {count}")
    _count = operator.index(count)


def _from_environment() -> int | None:
    text = os.environ.get("NBTENSOR_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"NBTENSOR_NUM_THREADS must be a number from 1 to {MAX_THREADS}, not {text!r}")
    return int(text) if text else None


def _limits() -> list[int]:
    """The thread limits that joblib, Dask and job schedulers set to avoid oversubscription."""
    texts = [os.environ.get(f"{name}_NUM_THREADS", "").partition(",")[0].strip() for name in ("OMP", "NUMBA")]
    return [int(text) for text in texts if text.isdecimal() and int(text)]


def available_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, MAX_THREADS, *_quotas())


def _quotas() -> list[int]:
    """The CPU quotas, in cores, of this process's control groups and their ancestors."""
    groups = {"/"}
    for line in _words("/proc/self/cgroup"):
        group = line.rpartition(":")[2]
        while group.startswith("/") and group not in groups:
            groups.add(group)
            group = os.path.dirname(group)
    quotas = []
    for group in groups:
        limit = _words(f"{CGROUP_ROOT}{group}/cpu.max")
        if not limit:  # cgroup v1
            prefix = f"{CGROUP_ROOT}/cpu{group}/cpu.cfs_"
            limit = _words(f"{prefix}quota_us") + _words(f"{prefix}period_us")
        if len(limit) == 2 and all(word.isdecimal() for word in limit):  # "max" and -1 mean no quota
            quotas.append(max(1, math.ceil(int(limit[0]) / int(limit[1]))))
    return quotas


def _words(path: str) -> list[str]:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read().split()
    return []


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """Exposes our pool to threadpoolctl, which finds pools by shared library. So this claims NumPy's."""

    user_api = internal_api = "nbtensor"
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(max(1, min(num_threads, MAX_THREADS)))

    def get_version(self) -> str | None:
        return getattr(sys.modules["nbtensor"], "__version__", None)


threadpoolctl.register(_Controller)
