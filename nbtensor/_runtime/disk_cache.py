"""Compiled kernels on disk: one checksummed file each, named by everything that shaped it.

A file is written under a temporary name and renamed, so racing processes need no lock. Whatever
goes wrong here costs a recompile and nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

from llvmlite import binding as llvm

PACKAGE = Path(__file__).parent.parent
COMPILED_SOURCES = ("_runtime", "_kernels")
CODE_SETTINGS = ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX")
TROUBLE = (OSError, RuntimeError, ImportError)
CHECKSUM_BYTES = hashlib.sha256().digest_size


def key_for(description: str) -> str:
    """The name of the code that `description` compiles to with this package, compiler and processor."""
    return hashlib.sha256(_environment() + description.encode()).hexdigest()[:40]


def load(key: str) -> bytes | None:
    """The code stored under `key`, or None if it is missing, damaged or open to other users."""
    try:
        with open(directory() / f"{key}.kernel", "rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            checksum, code = file.read(CHECKSUM_BYTES), file.read()
    except TROUBLE:
        return None
    return code if checksum == _checksum(key, code) else None


def store(key: str, code: bytes) -> None:
    """Keep `code` for later processes, if the directory allows it."""
    with contextlib.suppress(*TROUBLE):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=folder, suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(temporary, folder / f"{key}.kernel")
        finally:
            Path(temporary).unlink(missing_ok=True)


def directory() -> Path:
    """Where kernels are kept. Raises RuntimeError for a user who has no home."""
    if chosen := os.environ.get("NBTENSOR_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return Path(platformdirs.user_cache_dir("nbtensor", appauthor=False))


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """These files are run, so only this user or root may have been able to write them."""
    if sys.platform == "win32":
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


@functools.cache
def _environment() -> bytes:
    facts = [
        importlib.metadata.version("numba"),
        llvm.llvm_version_info,
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
        [os.environ.get(f"NUMBA_{name}") for name in CODE_SETTINGS],
    ]
    digest = hashlib.sha256(repr(facts).encode())
    for folder in COMPILED_SOURCES:
        for source in sorted((PACKAGE / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()
