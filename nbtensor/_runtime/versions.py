"""The supported versions of the compilers whose internals we use.

A test checks `pyproject.toml` against them.
"""

from __future__ import annotations

import functools
import re
import sys

# The first release that is supported, and the first that is not.
BOUNDS = {"llvmlite": ("0.50", "0.51"), "numba": ("0.68", "0.69"), "numba-cuda": ("0.30", "0.31")}


@functools.cache
def require(*packages: str) -> None:
    """Raise RuntimeError if a package's version is unsupported. Call this before importing its internals."""
    if message := mismatch(*packages):
        raise RuntimeError(f"nbtensor cannot compile: {message}")


def mismatch(*packages: str) -> str | None:
    """A message that names the unsupported versions and the fix, or None. Missing packages are ignored."""
    wrong = {name: found for name in packages if (found := _version(name)) and not _is_supported(name, found)}
    if not wrong:
        return None
    # Each release of Numba needs a matching llvmlite, so the command installs both.
    wanted = [name for name in BOUNDS if name in wrong or name != "numba-cuda"]
    return (
        f"found {' and '.join(f'{name} {found}' for name, found in wrong.items())}, "
        f"but this release needs {' and '.join(map(requirement, wrong))}. "
        f"""Run `pip install {" ".join(f'"{requirement(name)}"' for name in wanted)}`, or upgrade nbtensor"""
    )


def requirement(package: str) -> str:
    return "{}>={},<{}".format(package, *BOUNDS[package])


def _is_supported(package: str, version: str) -> bool:
    first, stop = map(_release, BOUNDS[package])
    return first <= _release(version) < stop


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _version(package: str) -> str | None:
    """The package's version.

    A loaded module is asked first, since reading metadata is slower than loading a kernel.
    """
    if version := getattr(sys.modules.get(package.replace("-", "_")), "__version__", None):
        return str(version)
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
