"""Factorizations and solvers in a recording: the gufuncs that `numpy.linalg` calls, without its Python.

A gufunc fills its result with NaN when LAPACK fails. So if an input or a result is not finite, the replay
falls back to Python.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg as loops

from nbtensor._base import shapes
from nbtensor._base.dtypes import bool_, float64
from nbtensor._kernels.cpu import elementwise, solvers, statistics, tuning
from nbtensor._kernels.scalar.program import formula


def call(name: str, x: Any, *rest: Any, **options: Any) -> Any:
    """Record `linalg.call` on placeholder arrays. It computes in double precision, as NumPy does."""
    recording = x.gpu
    side = max(size for a in (x, *rest) for size in a.shape[-2:])
    statistics.is_within(x)  # this records a check that `x` is finite
    if factorize := solvers.factorizer(name, x):
        return factorize(x)
    if max(x.shape[-2:]) > tuning.recorded_lapack[1]:
        recording.refuse()
    wide, real = np.result_type(x.dtype, float64), x.real.dtype
    x = x.astype(wide, copy=name == "qr")
    rest = tuple(a.astype(wide, copy=False) for a in rest)
    stack = shapes.broadcast(name, *(a.shape[:-2] for a in (x, *rest)))

    def run(loop: np.ufunc, inputs: list[Any], *cores: shapes.Shape) -> list[Any]:
        kinds = loop.resolve_dtypes((*[wide] * loop.nin, *[None] * loop.nout))[loop.nin :]
        out = [recording.empty((*stack, *core), dtype) for core, dtype in zip(cores, kinds, strict=True)]
        recording.ufunc(loop, inputs, out, calls_blas=side > tuning.recorded_lapack[0])
        return out

    (rows, columns), rank = x.shape[-2:], min(x.shape[-2:])
    if name == "qr":
        inner = rows if options["mode"] == "complete" else rank
        (reflectors,) = run(loops.qr_r_raw, [x], (rank,))
        (q,) = run(loops.qr_complete if inner > rank else loops.qr_reduced, [x, reflectors], (rows, inner))
        r, upper = x[..., :inner, :], ~np.tri(inner, columns, -1, bool)
        for part in (r.real, r.imag) if wide.kind == "c" else (r,):
            elementwise.evaluate(formula("select(x, y, 0.0)", (bool_, float64), float64), [upper, part], part)
        results = [q, r]
    elif name == "svd" and options.get("compute_uv", True):
        u, v = (rows, columns) if options["full_matrices"] else (rank, rank)
        results = run(
            loops.svd_f if options["full_matrices"] else loops.svd_s, [x], (rows, u), (rank,), (v, columns)
        )
    elif name == "solve":
        results = run(loops.solve, [x, *rest], rest[0].shape[-2:])
    else:
        loop, ranks = _SIMPLE_LOOPS[name]
        results = run(getattr(loops, loop), [x], *[(rank,) * ndim for ndim in ranks])
    if name not in ("det", "slogdet"):  # these never fail
        statistics.is_within(results[0].real)
    results = [
        a.astype(np.result_type(real, 1j) if a.dtype.kind == "c" else real, copy=False) for a in results
    ]
    return results[0] if len(results) == 1 else tuple(results)


_SIMPLE_LOOPS = {  # the gufunc's name, and the rank of each of its results for one matrix
    "cholesky": ("cholesky_lo", [2]),
    "det": ("det", [0]),
    "eig": ("eig", [1, 2]),
    "eigh": ("eigh_lo", [1, 2]),
    "eigvals": ("eigvals", [1]),
    "eigvalsh": ("eigvalsh_lo", [1]),
    "inv": ("inv", [2]),
    "slogdet": ("slogdet", [0, 0]),
    "svd": ("svd", [1]),
}
