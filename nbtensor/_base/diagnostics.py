"""The categories of our warnings, and finding the line of the user's program that a message should name."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import warnings
from types import FrameType
from typing import Any, NamedTuple


class NbtensorWarning(RuntimeWarning):
    """The base of nbtensor's warnings.

    ``warnings.simplefilter("error", nbt.NbtensorWarning)`` turns them all into exceptions.
    """


class GradientWarning(NbtensorWarning):
    """A tracked tensor was converted to plain numbers, so a gradient may lack a term."""


class FormatWarning(NbtensorWarning):
    """A file is written in another format than its name suggests."""


class PerformanceWarning(NbtensorWarning):
    """The result is right, but it was computed much more slowly than it could be."""


class Location(NamedTuple):
    """A line of source, with the globals of its module."""

    file: str
    line: int
    scope: dict[str, Any]

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line, self.scope).strip()
        return f"{self.file}, line {self.line}: {text}".rstrip(": ")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.cache
def is_installed(file: str) -> bool:
    """Whether `file` belongs to Python or to an installed package, and so not to the user's program."""
    return file.startswith(("<frozen ", os.path.join(sysconfig.get_path("stdlib"), ""))) or any(
        part in ("site-packages", "dist-packages") for part in file.split(os.sep)
    )


def user_location() -> Location:
    """The innermost line of the user's own program. If that is installed too, the line that called us."""
    frame: FrameType | None = sys._getframe(1)
    caller = None
    while frame is not None:
        if package_of(frame) not in ("nbtensor", "numpy", "contextlib"):
            caller = caller or frame
            if not is_installed(frame.f_code.co_filename):
                break
        frame = frame.f_back
    found = frame or caller or sys._getframe(1)
    return Location(found.f_code.co_filename, found.f_lineno, found.f_globals)


def warn(message: str, category: type[NbtensorWarning], location: Location | None = None) -> None:
    """Warn at a line of the user's, by default the current one. Python shows it once for each line."""
    file, line, scope = location or user_location()
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, scope.get("__name__", "<unknown>"), registry)
