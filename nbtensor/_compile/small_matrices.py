"""Solves, inverses, determinants and Cholesky factors of tiny matrices, as branch-free scalar code.

They are computed in float64, and elimination uses partial pivoting, as LAPACK's does. A matrix that is not
finite gives NaN.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from nbtensor._base.dtypes import Array, float64
from nbtensor._compile.statements import Statements
from nbtensor._graph.symbols import Symbol

Matrix = list[list[str]]

# The primitives that are unrolled here, and how many inputs each takes. A loop that calls any other is still
# compiled, but not as scalar code.
_INPUTS = {"solve": 2, "inv": 1, "cholesky": 1, "det": 1, "slogdet": 1}
_FAILURES = {
    "solve": "Singular matrix",
    "inv": "Singular matrix",
    "cholesky": "Matrix is not positive definite",
}
MAX_ROWS = 6  # beyond which LAPACK is as fast


def unroll(code: Statements, call: Symbol, inputs: Sequence[Array]) -> tuple[list[Array], str | None] | None:
    """Unroll `call` into `code`. Returns its results and its failure flag, or None if it is no such op."""
    op, dtype = call.detail.op, call.inputs[0].dtype if inputs else float64
    if (
        _INPUTS.get(op) != len(inputs)
        or any(x.ndim != 2 or not x.size for x in inputs)
        or len(inputs[0]) > MAX_ROWS
    ):
        return None
    a, *rest = ([[code.value(f"np.float64({x})") for x in row] for row in matrix] for matrix in inputs)
    read = [x for k, row in enumerate(a) for x in (row[: k + 1] if op == "cholesky" else row)]
    finite = code.value(" & ".join(f"(abs({x}) < math.inf)" for x in read))
    if op == "cholesky":
        matrices, failed = _cholesky(code, a)
    else:
        units = [[code.literal(int(i == j), float64) for j in range(len(a))] for i in range(len(a))]
        no_columns: Matrix = [[]] * len(a)
        right = units if op == "inv" else no_columns
        matrices, failed = _eliminate(code, op, a, rest[0] if rest else right)
    results = [np.array(part, object) for part in matrices]
    for part in results:
        part.flat[:] = [code.value(f"np.{dtype}(select({finite}, {x}, math.nan))") for x in part.flat]
    return results, code.value(f"{finite} & ({failed})") if op in _FAILURES else None


def report(name: str, function: Callable[..., Any], *arrays: Array) -> NoReturn:
    """Raise the op's error, even if LAPACK rounds differently and so does not fail on the same matrix."""
    function(*arrays)
    raise np.linalg.LinAlgError(f"{name}: {_FAILURES.get(name, 'Singular matrix')}")


def _eliminate(code: Statements, op: str, a: Matrix, right: Matrix) -> tuple[list[Any], str]:
    """Unroll Gaussian elimination on `[a, right]`. Returns the results of `op`, and a singularity test."""
    size, value = len(a), code.value
    rows, sign = [left + more for left, more in zip(a, right, strict=True)], code.literal(1, float64)
    for k in range(size):
        for i in range(k + 1, size):
            swap = value(f"abs({rows[i][k]}) > abs({rows[k][k]})")
            pairs = [*zip(rows[k][k:], rows[i][k:], strict=True)]
            rows[k][k:] = [value(f"select({swap}, {y}, {x})") for x, y in pairs]
            rows[i][k:] = [value(f"select({swap}, {x}, {y})") for x, y in pairs]
            sign = value(f"select({swap}, -{sign}, {sign})")
        for row in rows[k + 1 :]:
            factor = value(f"select({rows[k][k]} == 0, 0.0, {row[k]} / {rows[k][k]})")
            row[k + 1 :] = [
                value(f"{x} - {factor} * {y}") for x, y in zip(row[k + 1 :], rows[k][k + 1 :], strict=True)
            ]
    pivots = [rows[k][k] for k in range(size)]
    singular = " | ".join(f"({pivot} == 0)" for pivot in pivots)
    if op in ("det", "slogdet"):
        signs = " * ".join([sign, *(f"select({pivot} < 0, -1.0, 1.0)" for pivot in pivots)])
        logarithm = value(" + ".join(value(f"log(abs({pivot}))") for pivot in pivots))
        signs = value(f"select({singular}, 0.0, {signs})")
        if op == "slogdet":
            return [logarithm, signs], singular
        stays_in_range = " & ".join(f"(abs({pivot}) > 1e-50) & (abs({pivot}) < 1e50)" for pivot in pivots)
        product = f"select({stays_in_range}, {' * '.join([sign, *pivots])}, {signs} * exp({logarithm}))"
        return [value(product)], singular
    for k, j in itertools.product(reversed(range(size)), range(size, len(rows[0]))):
        known = "".join(f" - {rows[k][i]} * {rows[i][j]}" for i in range(k + 1, size))
        rows[k][j] = value(f"({rows[k][j]}{known}) / {pivots[k]}")
    return [[row[size:] for row in rows]], singular


def _cholesky(code: Statements, a: Matrix) -> tuple[list[Any], str]:
    """Unroll the factorization by rows. Returns the lower factor, and a test for a non-positive pivot."""
    out, failures = [[code.literal(0, float64)] * len(a) for _ in a], []
    for i, j in np.argwhere(np.tri(len(a))).tolist():
        rest = code.value(a[i][j] + "".join(f" - {out[i][k]} * {out[j][k]}" for k in range(j)))
        out[i][j] = code.value(f"math.sqrt({rest})" if i == j else f"{rest} / {out[j][j]}")
        if i == j:
            failures.append(f"(not {rest} > 0)")
    return [out], " | ".join(failures)
