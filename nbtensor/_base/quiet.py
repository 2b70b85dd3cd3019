"""Calling NumPy without floating-point warnings, for a fraction of what `np.errstate` costs."""

from __future__ import annotations

import contextvars

import numpy as np

_ignoring = contextvars.Context()
_ignoring.run(np.seterr, all="ignore")

# Use as `quiet().run(function, *arguments)`. Each call needs its own copy, since only one thread
# at a time may run in a context.
quiet = _ignoring.copy


def silence() -> None:
    """Turn the warnings off in the current context permanently. Call this only in a copied context."""
    for variable, value in _ignoring.items():
        variable.set(value)
