"""Factorizations and solvers, most of which go to LAPACK through NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base.disturbances import no_fork
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet
from nbtensor._kernels.cpu import lapack, solvers
from nbtensor._kernels.layout import READ_LOWER_TRIANGLE
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.recorders import recorder

REFUSE_NON_FINITE = ("eig", "eigvals")  # NumPy raises LinAlgError for them


def call(name: str, x: Array, *rest: Array, **options: Any) -> Any:
    """The function of `numpy.linalg` with this name, or "lu_factor", on arrays of single or double precision.

    A matrix of `x` that is not finite gives NaN throughout its results. LAPACK never sees it, since it
    could give a finite wrong answer or never return.
    """
    if recorder():
        return lapack.call(name, x, *rest, **options)
    return buffer_pool.reclaiming(_guarded, name, x, rest, options)


def svd(x: Array, **options: bool) -> Any:
    """The singular values of a matrix with an infinity and no NaN are infinite, as its norm is."""
    result = call("svd", x, **options)
    values = result[1] if isinstance(result, tuple) else result
    if not recorder() and np.isnan(values).any():
        np.copyto(values, np.abs(x).max((-2, -1))[..., None], where=np.isnan(values))
    return result


def _guarded(name: str, x: Array, rest: tuple[Array, ...], options: dict[str, Any]) -> Any:
    finite = np.isfinite(x)
    if name in REFUSE_NON_FINITE or finite.all():
        return _lapack(name, x, *rest, **options)
    usable: Any = ~(np.tril(~finite) if name in READ_LOWER_TRIANGLE else ~finite).any((-2, -1))
    stand_ins = np.where(usable[..., None, None], x, np.eye(*x.shape[-2:], dtype=x.dtype))
    result = _lapack(name, stand_ins, *rest, **options)
    for part in result if isinstance(result, tuple) else (result,):  # a right side may add leading axes
        if part.dtype.kind != "i":
            np.copyto(part, np.nan, where=~usable[..., *[None] * (2 if rest else part.ndim - usable.ndim)])
    return result


def _lapack(name: str, *arrays: Array, **options: Any) -> Any:
    try:
        if factorize := solvers.factorizer(name, arrays[0]):
            return factorize(*arrays)
        with no_fork():
            result = quiet().run(getattr(np.linalg, name), *arrays, **options)
    except np.linalg.LinAlgError as error:
        raise np.linalg.LinAlgError(f"{name}: {error}") from None
    return tuple(map(np.asarray, result)) if isinstance(result, tuple) else np.asarray(result)
