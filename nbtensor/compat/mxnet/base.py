"""MXNet's one kind of error."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NoReturn

__all__ = ["MXNetError"]


class MXNetError(RuntimeError):
    """An op has failed. It is also the ValueError, TypeError or IndexError that it would be in nbtensor."""

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return MXNetError, (str(self),)


_KINDS = (ValueError, TypeError, IndexError, OverflowError, NotImplementedError, FileNotFoundError, OSError)


@contextlib.contextmanager
def translated() -> Iterator[None]:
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
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"{owner}.{name} is not supported by nbtensor.compat.mxnet; docs/mxnet.md lists what is"
        )

    return refuse
