"""Factorizations and solvers, which go to LAPACK through NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base.disturbances import no_fork
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet


def call(name: str, *arrays: Array, **options: Any) -> Any:
    """The function of `numpy.linalg` with this name, on arrays of single or double precision."""
    try:
        with no_fork():
            result = quiet().run(getattr(np.linalg, name), *arrays, **options)
    except np.linalg.LinAlgError as error:
        raise np.linalg.LinAlgError(f"{name}: {error}") from None
    return tuple(map(np.asarray, result)) if isinstance(result, tuple) else np.asarray(result)


def svd(x: Array, **options: bool) -> Any:
    """A matrix that is not finite, on which LAPACK may fail or never return, gives NaN or infinity."""
    finite: Any = np.isfinite(x).all((-2, -1), keepdims=True)
    if finite.all():
        return call("svd", x, **options)
    left, values, right = call("svd", np.where(finite, x, 0), **options | {"compute_uv": True})
    values = np.where(finite[..., 0], values, np.abs(x).max((-2, -1))[..., None])
    if not options.get("compute_uv", True):
        return values
    return np.where(finite, left, np.nan), values, np.where(finite, right, np.nan)
