"""Factorizations and solvers, most of which go to LAPACK through NumPy."""

from __future__ import annotations

import contextvars
import math
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg as loops

from nbtensor._base.critical_sections import no_fork
from nbtensor._base.dtypes import Array, real_of
from nbtensor._base.quiet import quiet
from nbtensor._kernels.cpu import lapack, solvers, tuning
from nbtensor._kernels.layout import READ_LOWER_TRIANGLE
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.recorders import recorder

REFUSE_NON_FINITE = ("eig", "eigvals")  # NumPy raises LinAlgError for them

# The gufuncs inside those NumPy functions whose Python overhead exceeds the work on a small matrix.
_LOOPS = {
    "cholesky": loops.cholesky_lo,
    "det": loops.det,
    "inv": loops.inv,
    "slogdet": loops.slogdet,
    "solve": loops.solve,
}
_strict = contextvars.Context()  # a gufunc reports a failure of LAPACK as an invalid operation
_strict.run(np.seterr, all="ignore", invalid="raise")


def call(name: str, x: Array, *rest: Array, **options: Any) -> Any:
    """Call the `numpy.linalg` function of this name, or "lu_factor", on arrays of single or double precision.

    A matrix of `x` that is not finite gives NaN throughout its results. LAPACK never sees it, since it could
    give a finite wrong answer or never return.
    """
    if recorder():
        return lapack.call(name, x, *rest, **options)
    if name in _LOOPS and (result := _strict.copy().run(_call_small, _LOOPS[name], x, rest)) is not None:
        return result
    return buffer_pool.reclaiming(_call_on_finite, name, x, rest, options)


def svd(x: Array, **options: bool) -> Any:
    """Call `svd`. A matrix with an infinity and no NaN gets infinite singular values, like its norm."""
    result = call("svd", x, **options)
    values = result[1] if isinstance(result, tuple) else result
    if not recorder() and np.isnan(values).any():
        np.copyto(values, np.abs(x).max((-2, -1))[..., None], where=np.isnan(values))
    return result


def _call_small(loop: np.ufunc, x: Array, rest: tuple[Array, ...]) -> Any:
    """Call a gufunc directly, in double precision as NumPy does. Return None to fall back on any failure.

    The matrices must be too small to start BLAS's threads, which a fork would have to wait for.
    """
    last, dtype = rest[0] if rest else x, x.dtype
    is_small = 0 < x.size < tuning.small_size and last.size < tuning.small_size
    if not is_small or max(last.shape[-2:]) > tuning.recorded_lapack[0]:
        return None
    try:
        if not abs(np.vdot(x, x)) < math.inf:
            return None
        is_double = dtype.char in "dD"
        result = loop(x if is_double else x.astype(np.promote_types(dtype, np.float64)), *rest)
    except FloatingPointError:
        return None
    if type(result) is tuple:
        return np.asarray(result[0], dtype), np.asarray(result[1], real_of(dtype))
    return np.asarray(result, dtype)


def _call_on_finite(name: str, x: Array, rest: tuple[Array, ...], options: dict[str, Any]) -> Any:
    """Call LAPACK with identities in place of the non-finite matrices, and fill their results with NaN."""
    finite = np.isfinite(x)
    if name in REFUSE_NON_FINITE or finite.all():
        return _lapack(name, x, *rest, **options)
    usable: Any = ~(np.tril(~finite) if name in READ_LOWER_TRIANGLE else ~finite).any((-2, -1))
    stand_ins = np.where(usable[..., None, None], x, np.eye(*x.shape[-2:], dtype=x.dtype))
    result = _lapack(name, stand_ins, *rest, **options)
    for part in result if isinstance(result, tuple) else (result,):  # a right-hand side may add leading axes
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
