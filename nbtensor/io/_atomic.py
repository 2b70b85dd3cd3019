"""Atomic replacement of a file."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a temporary file beside `path`, and rename it to `path` once it is complete and synced to disk.

    Symbolic links are followed, and the old file's permissions are kept. If the process is killed, a hidden
    ".partial" file may remain.
    """
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.exists() and not target.is_file():
        raise ValueError(f"save: {os.fspath(path)!r} is not a regular file, so it cannot be replaced")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.partial")
    try:
        file = temporary.open("xb")
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with file:
            with contextlib.suppress(OSError):
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every system can sync a directory
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _replace(new: Path, target: Path) -> None:
    """Rename `new` to `target`.

    Windows cannot replace a memory-mapped file, but it can move one aside and delete it once it is closed.
    A kill between those two renames leaves the old file beside `target`, under a hidden ".old" name.
    """
    try:
        os.replace(new, target)
    except PermissionError:
        if sys.platform == "win32" and target.is_file():
            old = new.with_suffix(".old")
            try:
                target.rename(old)
                new.rename(target)
            except BaseException:
                if not target.exists():
                    old.rename(target)
                raise
            with contextlib.suppress(OSError):
                os.close(os.open(old, os.O_RDONLY | os.O_TEMPORARY))
        else:
            raise
