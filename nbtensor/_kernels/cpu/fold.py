"""The vectorized inner loops of reductions, with the scalar program inlined into each.

A fold keeps an accumulator for each result that a tile feeds. `reduce` walks the tiles, and calls the fold's
phases through one compiled function.
"""

from __future__ import annotations

import numpy as np

from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.cpu.tiles import AT, COLUMN_STEP, PITCH, SLOT
from nbtensor._kernels.cpu.vector_loop import width_of
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import Program, define, in_memory, loaded, stored
from nbtensor._runtime import lanes
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import like, pointer, select
from nbtensor._runtime.jit import Function, Scalar, jitable
from nbtensor._runtime.lanes import first_lanes, fold_lanes, lane_numbers, load_lanes, splat, store_lanes
from nbtensor._runtime.native import direct

# START clears the accumulators. ALONG folds each row of a tile into one, and ACROSS each column. MERGE adds
# another segment's accumulators, and FINISH writes the results.
START, ALONG, ACROSS, MERGE, FINISH = range(5)

# Rows that ACROSS folds between loading accumulators and storing them. The first number is for long rows,
# each of which is a stream from memory, and the second for short ones.
BANDS = (4, 16)
# Rows this long are read as four streams, which use more of the memory's bandwidth. Shorter streams use
# less of it, and on AMD's processors one stream is always quickest.
MULTI_STREAM_LENGTH = 1 << 15
# Rows are prefetched this far ahead, since the processor's own prefetcher stops at each page.
PREFETCH_BYTES = 1 << 14
NO_POSITION = 2**63 - 1  # the position with which argmax starts, which loses a tie to any real one


@jitable
def _add(a: Scalar, b: Scalar) -> Scalar:
    return like(a, a + b)


@jitable
def _multiply(a: Scalar, b: Scalar) -> Scalar:
    return like(a, a * b)


@jitable
def _greater(a: Scalar, b: Scalar) -> Scalar:
    return select(a > b, a, b)


COMBINE = {"add": _add, "multiply": _multiply, "max": _greater}


def _reader(program: Program) -> tuple[int, Function, Function, Function]:
    """Return the number of lanes in a vector, and three functions that read a tile.

    `row_of(frame, row)` returns a pointer to that row of each input. `terms(pointers, column, count)` returns
    a vector of the program's results. `prefetch_input(pointers, column, distance)` prefetches the first input
    `distance` bytes further on.
    """
    width = width_of(program)
    pointers = "".join(
        f"pointer(frame[{SLOT * k + AT}] + row * frame[{SLOT * k + PITCH}], np.{in_memory(dtype)}), "
        for k, dtype in enumerate(program.inputs)
    )
    loads = []
    # Whole vectors are loaded unmasked. Out of cache, AMD's masked loads are slow even with all lanes on.
    for k, dtype in enumerate(program.inputs):
        whole, part = (f"load_lanes(p[{k}], i, {count}, {width})" for count in (width, "count"))
        loads += [f"v{k} = {whole} if count == {width} else {part}", f"v{k} = {loaded(dtype, f'v{k}')}"]
    body = [*loads, *program.statements(), f"return splat({program.result}, {width})"]
    fetches = [
        f"prefetch(address_of(advance(p[0], i)) + distance + {offset})"
        for offset in range(0, width * program.inputs[0].itemsize, LINE)
    ]
    row_of = define("row_of(frame, row)", [f"return ({pointers})"])
    prefetch_input = define("prefetch_input(p, i, distance)", fetches)
    terms = define("terms(p, i, count)", body, **vars(lanes))
    return width, jitable(row_of), jitable(terms), jitable(prefetch_input)


@direct
def phases(fold: Fold) -> Function:
    """Return the function `(phase, frame, totals, other, rows, columns, extra)`, which takes addresses.

    For START, MERGE and FINISH, `columns` counts the accumulators. For MERGE `other` points to those to
    merge, and for FINISH to where the results go. For ALONG it is 1 if each row has an accumulator of its
    own, and 0 if all share one. `extra` points to the parameter of `finish`. For argmax, it is the distance
    in bytes from the keys to their positions.
    """
    return _argmax_phases(fold) if fold.combine == "argmax" else _reduction_phases(fold)


def _reduction_phases(fold: Fold) -> Function:
    """Return the phases of a sum, product or maximum."""
    assert fold.finish is not None
    width, row_of, terms, prefetch_input = _reader(fold.terms)
    combine, total_type, how = COMBINE[fold.combine], fold.terms.dtype.type, fold.combine
    result_type = in_memory(fold.finish.dtype).type
    start = np.iinfo(total_type).min if how == "max" else int(how == "multiply")
    result = f"return splat({stored(fold.finish.dtype, fold.finish.result)}, {width})"
    finish = jitable(define("finish(v0, v1)", [*fold.finish.statements(), result], **vars(lanes)))
    streams = not tuning.processor().startswith("znver")

    def run(phase: int, at: int, state: int, other: int, rows: int, columns: int, extra: int) -> None:
        frame, totals = pointer(at, np.int64), pointer(state, total_type)
        identity = splat(total_type(start), width)
        if phase == ALONG:
            whole = columns & -width
            part = columns >> 2 & -width if streams and columns >= MULTI_STREAM_LENGTH else 0
            for row in range(rows):
                p, total = row_of(frame, row), identity
                if streams:
                    for i in range(0, part, width):
                        for stream in range(4):
                            total = combine(total, terms(p, i + stream * part, width))
                for i in range(4 * part, whole, width):
                    prefetch_input(p, i, PREFETCH_BYTES)
                    total = combine(total, terms(p, i, width))
                if whole < columns:
                    prefetch_input(p, whole, PREFETCH_BYTES)
                    rest = terms(p, whole, columns - whole)
                    total = combine(total, select(first_lanes(columns - whole, width), rest, identity))
                totals[row * other] = combine(totals[row * other], fold_lanes(total, how))
            return
        band = BANDS[0] if columns > 4 * width else BANDS[1]
        for top in range(0, rows, band):
            done = 0
            if (phase == ACROSS) & (band == BANDS[0]) & (top + band <= rows):  # the usual case, unrolled
                lines, done = [row_of(frame, top + k) for k in range(BANDS[0])], columns & -width
                for i in range(0, done, width):
                    for k in unrolled_range(BANDS[0]):
                        prefetch_input(lines[k], i, band * frame[PITCH])
                    own = terms(lines[0], i, width)
                    for k in unrolled_range(1, BANDS[0]):
                        own = combine(own, terms(lines[k], i, width))
                    store_lanes(totals, i, width, combine(load_lanes(totals, i, width, width), own))
            for i in range(done, columns, width):
                count = min(columns - i, width)
                total = load_lanes(totals, i, count, width)
                if phase == ACROSS:
                    own = identity
                    for row in range(top, min(top + band, rows)):
                        prefetch_input(row_of(frame, row), i, max(PREFETCH_BYTES, band * frame[PITCH]))
                        own = combine(own, terms(row_of(frame, row), i, count))
                    total = combine(total, own)
                elif phase == START:
                    total = identity
                elif phase == MERGE:
                    total = combine(total, load_lanes(pointer(other, total_type), i, count, width))
                else:
                    results = finish(total, pointer(extra, np.float64)[0])
                    store_lanes(pointer(other, result_type), i, count, results)
                store_lanes(totals, i, count, total)

    return run


@jitable
def _better(best: Scalar, where: Scalar, key: Scalar, position: Scalar) -> tuple[Scalar, Scalar]:
    """Return the greater key and its position. Of equal keys, the earlier position wins."""
    wins = (key > best) | ((key == best) & (position < where))
    return select(wins, key, best), select(wins, position, where)


def _argmax_phases(fold: Fold) -> Function:
    """Return the phases of argmax. Along a row, each lane keeps its best key and where it first occurred."""
    width, row_of, terms, prefetch_input = _reader(fold.terms)
    key_type, counter = fold.terms.dtype.type, SLOT * (len(fold.terms.inputs) + 1)
    lowest = np.iinfo(key_type).min

    def run(phase: int, at: int, state: int, other: int, rows: int, columns: int, extra: int) -> None:
        frame, keys = pointer(at, np.int64), pointer(state, key_type)
        positions, identity = pointer(state + extra, np.int64), splat(key_type(lowest), width)
        origin, down, across = frame[counter + AT], frame[counter + PITCH], frame[counter + COLUMN_STEP]
        if phase == ALONG:
            whole = columns & -width
            for row in range(rows):
                p, best, found_at = row_of(frame, row), identity, splat(np.int32(0), width)
                for i in range(0, whole, width):
                    prefetch_input(p, i, PREFETCH_BYTES)
                    key = terms(p, i, width)
                    best, found_at = (
                        _greater(key, best),
                        select(key > best, splat(np.int32(i), width), found_at),
                    )
                if whole < columns:
                    prefetch_input(p, whole, PREFETCH_BYTES)
                    key = select(
                        first_lanes(columns - whole, width), terms(p, whole, columns - whole), identity
                    )
                    best, found_at = (
                        _greater(key, best),
                        select(key > best, splat(np.int32(whole), width), found_at),
                    )
                best_key, places = fold_lanes(best, "max"), np.int32(found_at + np.int32(lane_numbers(width)))
                first = ~fold_lanes(
                    select(best == best_key, ~places, splat(np.int32(-(2**31)), width)), "max"
                )
                place, position = row * other, origin + row * down + first * across
                keys[place], positions[place] = _better(keys[place], positions[place], best_key, position)
            return
        band = BANDS[0] if columns > 4 * width else BANDS[1]
        for top in range(0, rows, band):
            for i in range(0, columns, width):
                count = min(columns - i, width)
                best, where = load_lanes(keys, i, count, width), load_lanes(positions, i, count, width)
                if phase == START:
                    best, where = identity, splat(NO_POSITION, width)
                elif phase == FINISH:
                    store_lanes(pointer(other, np.int64), i, count, where)
                elif phase == MERGE:
                    key = load_lanes(pointer(other, key_type), i, count, width)
                    best, where = _better(
                        best, where, key, load_lanes(pointer(other + extra, np.int64), i, count, width)
                    )
                else:  # positions increase down a tile, so within it the first of equal keys wins
                    best_key, found_at = identity, splat(np.int32(top), width)
                    for row in range(top, min(top + band, rows)):
                        prefetch_input(row_of(frame, row), i, max(PREFETCH_BYTES, band * frame[PITCH]))
                        key = terms(row_of(frame, row), i, count)
                        best_key, found_at = (
                            _greater(key, best_key),
                            select(key > best_key, splat(np.int32(row), width), found_at),
                        )
                    best, where = _better(best, where, best_key, origin + np.int64(found_at) * down)
                store_lanes(keys, i, count, best)
                store_lanes(positions, i, count, where)

    return run
