"""Calling NumPy without floating-point warnings, for a fraction of what `np.errstate` costs."""

from __future__ import annotations

import contextvars

import numpy as np

_ignoring = contextvars.Context()
_ignoring.run(np.seterr, all="ignore")

# Use as `quiet().run(function, *arguments)`. Each call needs a copy: a context admits one thread.
quiet = _ignoring.copy


def silence() -> None:
    """Make the current context quiet for good, so call this in a copy."""
    for variable, value in _ignoring.items():
        variable.set(value)
