"""`MXNetError`, and the conversion of nbtensor's errors to it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NoReturn

__all__ = ["MXNetError"]


class MXNetError(RuntimeError):
    """An op has failed.

    The error is also the ValueError, TypeError or IndexError that nbtensor would raise.
    """

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return MXNetError, (str(self),)


_KINDS = (ValueError, TypeError, IndexError, OverflowError, NotImplementedError, FileNotFoundError, OSError)


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Re-raise an error from the block as an `MXNetError` that is also of its original built-in type."""
    try:
        yield
    except MXNetError:
        raise
    except (*_KINDS, RuntimeError) as error:
        kind = _also(next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError))
        raise kind(str(error)).with_traceback(error.__traceback__) from None


@functools.cache
def _also(kind: type) -> type[MXNetError]:
    return type("MXNetError", (MXNetError, kind), {"__module__": __name__})


def unsupported(owner: str) -> Callable[[str], NoReturn]:
    """Return a `__getattr__` for `owner` that says that the missing name is not supported."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"{owner}.{name} is not supported by nbtensor.compat.mxnet; docs/mxnet.md lists what is"
        )

    return refuse
