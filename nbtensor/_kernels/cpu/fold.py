"""The inner loops of reductions, with the scalar program inlined into each.

A fold keeps one running total for each result that a tile feeds. `reduce` walks the tiles and calls
the fold's phases through one compiled function.
"""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.tiles import AT, COLUMN_STEP, PITCH, SLOT
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import Program, define, in_memory, loaded, stored
from nbtensor._runtime.intrinsics import add_in_any_order, like, multiply_in_any_order, pointer, select
from nbtensor._runtime.jit import Function, Pointer, Scalar, by_kind, jitable
from nbtensor._runtime.native import native

# ALONG folds each row into a total, and ACROSS each column. MERGE takes in another set of totals.
START, ALONG, ACROSS, MERGE, FINISH = range(5)

BLOCK = 256  # argmax notes the best block of this many, and searches only that one for the position
# Rows this long are read as four streams, which use more of the memory's bandwidth. Short streams use less,
# and so does any number but one on AMD's processors.
STREAMED = 1 << 15
NOWHERE = 2**63 - 1


@jitable
def _wrapping_add(a: Scalar, b: Scalar) -> Scalar:
    return a + b


@jitable
def _wrapping_multiply(a: Scalar, b: Scalar) -> Scalar:
    return a * b


@jitable
def _float_add(a: Scalar, b: Scalar) -> Scalar:
    return add_in_any_order(a, b)


@jitable
def _float_multiply(a: Scalar, b: Scalar) -> Scalar:
    return multiply_in_any_order(a, b)


@jitable
def _greater(a: Scalar, b: Scalar) -> Scalar:
    return select(a > b, a, b)


COMBINE = {
    "add": by_kind(f=_float_add, iu=_wrapping_add),
    "multiply": by_kind(f=_float_multiply, iu=_wrapping_multiply),
    "max": _greater,
}


@functools.cache
def _reader(program: Program) -> tuple[Function, Function]:
    """`row_of(frame, row)`, the pointers to a row of each input, and `term(pointers, column)`."""
    pointers = "".join(
        f"pointer(frame[{SLOT * k + AT}] + row * frame[{SLOT * k + PITCH}], np.{in_memory(dtype)}), "
        for k, dtype in enumerate(program.inputs)
    )
    loads = [f"v{k} = {loaded(dtype, f'p[{k}][i]')}" for k, dtype in enumerate(program.inputs)]
    row_of = define("row_of(frame, row)", [f"return ({pointers})"])
    term = define("term(p, i)", [*loads, *program.statements(), f"return {program.result}"])
    return jitable(row_of), jitable(term)


@native
def phases(fold: Fold) -> Function:
    """The function `(phase, frame, totals, other, rows, columns, extra)`, over addresses.

    For START, MERGE and FINISH, `columns` counts the totals. `other` is the totals to merge, or where
    results go. For ALONG it is 1 if each row has a total of its own, and 0 if all share one. `extra`
    points to the parameter of `finish`; for argmax it is the distance from totals to their positions.
    """
    return _locating(fold) if fold.combine == "argmax" else _combining(fold)


def _combining(fold: Fold) -> Function:
    assert fold.finish is not None
    row_of, term = _reader(fold.terms)
    combine, total_type, result_type = (
        COMBINE[fold.combine],
        fold.terms.dtype.type,
        in_memory(fold.finish.dtype).type,
    )
    start = np.iinfo(total_type).min if fold.combine == "max" else int(fold.combine == "multiply")
    finish = jitable(
        define(
            "finish(v0, v1)",
            [*fold.finish.statements(), f"return {stored(fold.finish.dtype, fold.finish.result)}"],
        )
    )
    streams = not tuning.processor().startswith("znver")

    def run(phase: int, at: int, state: int, other: int, rows: int, columns: int, extra: int) -> None:
        frame, totals = pointer(at, np.int64), pointer(state, total_type)
        if phase == START:
            for i in range(columns):
                totals[i] = start
        elif phase == ALONG:
            part = columns >> 7 << 5 if streams and columns >= STREAMED else 0
            for row in range(rows):
                p, total = row_of(frame, row), total_type(start)
                for i in range(part):
                    first = combine(term(p, i), term(p, i + part))
                    second = combine(term(p, i + 2 * part), term(p, i + 3 * part))
                    total = combine(total, combine(first, second))
                for i in range(4 * part, columns):
                    total = combine(total, term(p, i))
                totals[row * other] = combine(totals[row * other], total)
        elif phase == ACROSS:
            for group in range(rows >> 2):
                p, q = row_of(frame, 4 * group), row_of(frame, 4 * group + 1)
                r, s = row_of(frame, 4 * group + 2), row_of(frame, 4 * group + 3)
                for i in range(columns):
                    four = combine(combine(term(p, i), term(q, i)), combine(term(r, i), term(s, i)))
                    totals[i] = combine(totals[i], four)
            for row in range(rows & -4, rows):
                p = row_of(frame, row)
                for i in range(columns):
                    totals[i] = combine(totals[i], term(p, i))
        elif phase == MERGE:
            for i in range(columns):
                totals[i] = combine(totals[i], pointer(other, total_type)[i])
        else:
            parameter = pointer(extra, np.float64)[0]
            for i in range(columns):
                pointer(other, result_type)[i] = finish(totals[i], parameter)

    return run


@jitable
def _offer(keys: Pointer, positions: Pointer, i: int, key: Scalar, position: int) -> None:
    best, where = keys[i], positions[i]
    better = (key > best) | ((key == best) & (position < where))
    keys[i], positions[i] = select(better, key, best), select(better, like(where, position), where)


def _locating(fold: Fold) -> Function:
    row_of, term = _reader(fold.terms)
    key_type, counter = fold.terms.dtype.type, SLOT * len(fold.terms.inputs)
    lowest = np.iinfo(key_type).min

    def run(phase: int, at: int, state: int, other: int, rows: int, columns: int, extra: int) -> None:
        frame, keys = pointer(at, np.int64), pointer(state, key_type)
        positions = pointer(state + extra, np.int64)
        origin, down, across = frame[counter + AT], frame[counter + PITCH], frame[counter + COLUMN_STEP]
        if phase == START:
            for i in range(columns):
                keys[i], positions[i] = lowest, NOWHERE
        elif phase == ALONG:
            for row in range(rows):
                p, best, found = row_of(frame, row), key_type(lowest), 0
                for block in range((columns + BLOCK - 1) // BLOCK):
                    peak = key_type(lowest)
                    for i in range(block * BLOCK, min(columns, block * BLOCK + BLOCK)):
                        peak = _greater(peak, term(p, i))
                    best, found = _greater(best, peak), select(peak > best, block * BLOCK, found)
                first = np.int32(BLOCK)
                for i in range(min(BLOCK, columns - found)):
                    first = min(first, select(term(p, found + i) == best, np.int32(i), BLOCK))
                _offer(keys, positions, row * other, best, origin + row * down + (found + first) * across)
        elif phase == ACROSS:
            for row in range(rows):
                p = row_of(frame, row)
                for i in range(columns):
                    _offer(keys, positions, i, term(p, i), origin + row * down)
        elif phase == MERGE:
            for i in range(columns):
                _offer(keys, positions, i, pointer(other, key_type)[i], pointer(other + extra, np.int64)[i])
        else:
            for i in range(columns):
                pointer(other, np.int64)[i] = positions[i]

    return run
