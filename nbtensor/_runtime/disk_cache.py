"""The disk cache of compiled kernels: one checksummed file each, named by a hash of all its inputs.

A file is written under a temporary name and then renamed, so racing processes need no lock. Any failure here
costs only a recompile, and one warning if the result cannot be stored.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import struct
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import llvmlite
import numpy as np
from llvmlite import binding as llvm

from nbtensor._base.diagnostics import PerformanceWarning, warn

PACKAGE = Path(__file__).parent.parent
COMPILED_SOURCES = ("_base", "_runtime", "_kernels")  # an edit in any of these folders changes every key
DEFAULT_MEGABYTES = 500  # the cache's size limit, unless NBTENSOR_CACHE_MB is set
ABANDONED_SECONDS = 3600  # a partial file of this age is assumed to have no writer
KEY_LENGTH = 40  # in hexadecimal digits
CACHE_ERRORS = (OSError, RuntimeError, ImportError)  # what an unusable cache directory raises
CHECKSUM_BYTES = hashlib.sha256().digest_size

_bytes_until_trim = 0  # what this process may add before it checks the cache's size again
_warned = False


def key_for(description: str) -> str:
    """The name of the code that `description` compiles to in this installation, on this processor."""
    return hashlib.sha256(_environment() + description.encode()).hexdigest()[:KEY_LENGTH]


def load(key: str) -> bytes | None:
    """The code stored under `key`, or None if it is missing, damaged or writable by other users."""
    try:
        with open(path := directory() / f"{key}.kernel", "rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            checksum, code = file.read(CHECKSUM_BYTES), file.read()
    except CACHE_ERRORS:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks the file as recently used
    return code if checksum == _checksum(key, code) else None


def store(key: str, code: bytes) -> None:
    """Keep `code` for later processes. The first failure in a process gives a warning."""
    global _warned
    most = limit()
    try:
        _write(key, code)
        _make_room(len(code), most)
    except CACHE_ERRORS as error:
        if not _warned:
            _warned = True
            warn(
                f"compiled kernels cannot be cached ({error}), so each process will compile them again; "
                "set NBTENSOR_CACHE_DIR to a directory that only you can write to",
                PerformanceWarning,
            )


def _write(key: str, code: bytes) -> None:
    folder = directory()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=folder, prefix="kernel-", suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            if not _is_trusted(os.fstat(descriptor)):  # as on a mount with no Unix permissions
                raise PermissionError(f"other users could change the files in {folder}")
            file.write(_checksum(key, code) + code)
        os.replace(temporary, folder / f"{key}.kernel")
    except PermissionError:
        if load(key) is None:  # else another process was first, and Windows replaces no file that is open
            raise
    finally:
        Path(temporary).unlink(missing_ok=True)


def _make_room(added: int, most: int) -> None:
    """Keep the cache within `most` bytes. Listing it is slow, so each trim frees a sixteenth to spare."""
    global _bytes_until_trim
    _bytes_until_trim -= added
    if _bytes_until_trim < 0:
        _trim(most - most // 16)
        _bytes_until_trim = most // 16


def limit() -> int:
    """The cache's size limit, in bytes."""
    text = os.environ.get("NBTENSOR_CACHE_MB", "").strip() or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(f"NBTENSOR_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) * 10**6


def files(pattern: str = "?" * KEY_LENGTH + ".kernel") -> list[tuple[Path, os.stat_result]]:
    """The cache's files with their status, most recently used first."""
    found = []
    for path in directory().glob(pattern):
        with contextlib.suppress(OSError):  # another process may have removed it
            found.append((path, path.stat()))
    return sorted(found, key=lambda file: -file[1].st_mtime)


def _trim(room: int) -> None:
    """Delete abandoned partial files, and the least recently used kernels beyond `room` bytes."""
    evicted = [
        path
        for path, status in files("kernel-*.partial")
        if status.st_mtime < time.time() - ABANDONED_SECONDS
    ]
    for path, status in files():
        if (room := room - status.st_size) < 0:
            evicted.append(path)
    for path in evicted:
        with contextlib.suppress(OSError):
            path.unlink()


def directory() -> Path:
    """Where kernels are kept. Raises RuntimeError for a user who has no home."""
    if chosen := os.environ.get("NBTENSOR_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return Path(platformdirs.user_cache_dir("nbtensor", appauthor=False))


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Cached code is executed, so a file is trusted only if nobody but this user or root could write it."""
    if sys.platform == "win32":
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def processor() -> tuple[str, str]:
    """The target CPU's name and features. If the environment sets both, they do not depend on the host."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if str(name).lower() == "generic" else _host_features()
    return name or llvm.get_host_cpu_name(), features


def _host_features() -> str:
    """LLVM's features for the host, plus Arm's dot product instructions, which LLVM does not report.

    NumPy asks the operating system about those, and every Arm Mac has them.
    """
    is_arm_mac = llvm.get_process_triple().startswith(("arm64-apple", "aarch64-apple"))
    has_dots = is_arm_mac or np._core._multiarray_umath.__cpu_features__.get("ASIMDDP")  # type: ignore[attr-defined]
    return ",".join(filter(None, (llvm.get_host_cpu_features().flatten(), "+dotprod" if has_dots else "")))


@functools.cache
def _environment() -> bytes:
    """A digest of everything, beside a kernel's description, that its machine code depends on."""
    facts = [
        sys.implementation.cache_tag,  # for its syntax and bytecode
        sysconfig.get_config_var("EXT_SUFFIX"),  # the ABI, which tells free-threaded and debug builds apart
        object.__basicsize__,  # kernels find an array's data pointer after the object header
        struct.calcsize("P"),
        np.__version__,  # for its ABI, and for the constants that it computes
        llvmlite.__version__,
        llvm.llvm_version_info,
        llvm.get_process_triple(),
        processor(),
    ]
    digest = hashlib.sha256(repr(facts).encode())
    for folder in COMPILED_SOURCES:
        for source in sorted((PACKAGE / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()
