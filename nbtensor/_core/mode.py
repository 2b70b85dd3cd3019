"""The context-local state that every op reads, in one look-up. Each thread and async task has its own."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any, Final, TypeAlias

from nbtensor._base.scopes import Scope

Mode: TypeAlias = tuple[Any, tuple[Any, ...], bool]
"""The trace or None, the observers, and whether ops are recorded. A plain tuple is the quickest to unpack."""

TRACE: Final = 0
OBSERVERS: Final = 1
RECORDING: Final = 2

_mode: ContextVar[Mode] = ContextVar("nbtensor_mode", default=(None, (), True))
current_mode: Callable[[], Mode] = _mode.get

_modes = iter(current_mode, None)  # each item is the mode at that moment

# For each field: given two modes joined into one tuple, it returns the first with that field from the second.
_TAKING = [operator.itemgetter(*[k + 3 * (k == field) for k in range(3)]) for field in range(3)]


def mode_with(field: int, value: Any) -> Scope:
    """The scope in which one field has `value`.

    Leaving it restores that field alone, since a generator can leave its scopes out of order. It is built
    from `map` objects, for the reason that `_base.scopes` gives.
    """
    tokens: list[Token[Mode]] = []
    entered = map(operator.add, _modes, itertools.repeat((value,) * 3))
    restored = map(operator.itemgetter(1), zip(map(_mode.reset, iter(tokens.pop, None)), _modes, strict=True))
    left = map(operator.add, _modes, restored)
    return Scope(
        map(tokens.append, map(_mode.set, map(_TAKING[field], entered))),
        map(_mode.set, map(_TAKING[field], left)),
    )


set_mode = _mode.set  # until a scope or the context ends
