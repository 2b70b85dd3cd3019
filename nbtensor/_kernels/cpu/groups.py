"""Reductions and top-k over the rows that share an id, directly into a table with an entry for each id.

The rows are split into pieces by size alone. Each piece has its own table, and the tables are merged in
order. Where that leaves threads idle, several share a piece: each owns a range of the ids, and filters the
rows for those. An id that is out of range has no owner, so it is skipped.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array, computed, int64, uint8
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import LINE, prefetch_bytes
from nbtensor._kernels.cpu.picks import FETCHED_BYTES
from nbtensor._kernels.cpu.segments import combiner_of
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.keys import sort_key
from nbtensor._kernels.scalar.program import in_memory, scalar_function
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, on_stack
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, kernel_family
from nbtensor._runtime.thread_count import get_num_threads

MAX_PIECES = 64  # more would use more threads, and more memory for tables
ROWS_PER_ENTRY = 16  # rows for each table entry that a piece needs, to repay clearing and merging its table
BATCH = 1024  # rows that are filtered at a time
PREFETCH_DISTANCE = 24  # in rows
CACHED_BYTES = 1 << 18  # a table up to this size needs no prefetching
UNFILLED = 2**63 - 1  # the key and the row of an empty heap entry, which any real pair beats


class _Split(NamedTuple):
    rows: int
    groups: int
    width: int
    pieces: int
    owners: int  # tasks that share each piece
    pitch: int  # elements from one table to the next, with a gap so that no two share a cache line


def _split(x: Array, groups: int, entries: int) -> _Split:
    """Split the rows of `x`, for tables with `entries` elements for each column of each group."""
    rows, width = x.shape
    most = min(MAX_PIECES, x.size // tuning.segment_piece, rows // (ROWS_PER_ENTRY * groups * entries))
    pieces = 1 << (max(most, 1).bit_length() - 1)  # rounded down to a power of two
    owners = tuning.task_count(x.size // pieces, min(groups, -(-get_num_threads() // pieces)))
    return _Split(rows, groups, width, pieces, owners, groups * width * entries + 2 * LINE)


def fold_groups(fold: Fold, ids: Array, groups: int, x: Array, centers: Array | None = None) -> Array:
    """Reduce the rows of the matrix `x` by id. All arrays are contiguous.

    If `fold` has a second input, that is the group's row of `centers`.
    """
    assert fold.finish is not None
    split, items = _split(x, groups, 1), x.view(in_memory(x.dtype))
    tables = buffer_pool.empty((split.pieces, split.pitch), fold.terms.dtype)
    out = buffer_pool.empty((groups, split.width), fold.finish.dtype)
    others = items if centers is None else centers
    _accumulate(fold._replace(finish=None)).run(
        split.pieces * split.owners, items, ids, others, tables, *split
    )
    tasks = tuning.task_count(tables.size, out.size)
    sizes = out.size, split.pieces, split.pitch, tasks
    _merge(fold).run(tasks, tables, out.view(in_memory(out.dtype)), *sizes)
    return out


def top_k(ids: Array, groups: int, x: Array, k: int, largest: bool) -> Array:
    """Return the row indices of each group's best in each column, as (groups, k, width), padded with -1."""
    x = elementwise.contiguous(x, uint8 if x.dtype.kind == "b" else computed(x.dtype))
    split = _split(x, groups, 2 * k)
    heaps = buffer_pool.empty((split.pieces, split.pitch), int64)
    out = buffer_pool.empty((groups, k, split.width), int64)
    _select.run(split.pieces * split.owners, x, ids, heaps, k, -int(largest), *split)
    tasks = tuning.task_count(heaps.size, groups)
    _rank.run(tasks, heaps, out, k, groups, split.width, split.pieces, split.pitch, tasks)
    return out


@jitable
def _range_of(part: int, parts: int, size: int) -> tuple[int, int]:
    return size * part // parts, size * (part + 1) // parts


@jitable
def _filter(ids: Pointer, start: int, stop: int, low: int, high: int, filtered: Pointer) -> Scalar:
    """List the rows whose ids are in `range(low, high)`, without branches, and return their number."""
    kept: Scalar = 0
    for i in range(start, stop):
        filtered[kept] = i
        kept += np.uint64(np.int64(ids[i]) - low) < np.uint64(high - low)
    return kept


@kernel_family
def _accumulate(fold: Fold) -> Function:
    """Return the kernel that adds each row of a piece to its id's entry in that piece's table.

    For a single column, a maximum's keys are first computed by a vector loop, since scalar code would branch
    on their signs.
    """
    term = scalar_function(fold.terms)
    merge, first = combiner_of(fold)
    kind = fold.terms.dtype.type
    size, total_size = fold.terms.inputs[0].itemsize, fold.terms.dtype.itemsize
    is_staged = fold.combine == "max"

    @jitable
    def uncentered(value: Scalar, centers: Pointer, entry: Scalar) -> Scalar:
        return term(value)

    @jitable
    def centered(value: Scalar, centers: Pointer, entry: Scalar) -> Scalar:
        return term(value, centers[entry])

    term_at = uncentered if len(fold.terms.inputs) == 1 else centered

    @jitable
    def accumulate_column(
        totals: Pointer,
        x: Pointer,
        ids: Pointer,
        centers: Pointer,
        count: int,
        filtered: Pointer,
        low: int,
        high: int,
        filters: bool,
    ) -> None:
        terms = on_stack(kind, BATCH)
        if is_staged:
            for i in range(count):
                terms[i] = term_at(x[i], centers, 0)
        if filters:
            for j in range(_filter(ids, 0, count, low, high, filtered)):
                i, group = filtered[j], np.int64(ids[filtered[j]])
                totals[group] = merge(totals[group], terms[i] if is_staged else term_at(x[i], centers, group))
            return
        for i in range(count):
            group = np.int64(ids[i])
            if np.uint64(group) < np.uint64(high):
                totals[group] = merge(totals[group], terms[i] if is_staged else term_at(x[i], centers, group))

    def run(
        task: int, x: Pointer, ids: Pointer, centers: Pointer, tables: Pointer,
        rows: int, groups: int, width: int, pieces: int, owners: int, pitch: int,
    ) -> None:  # fmt: skip
        start, stop = _range_of(task // owners, pieces, rows)
        low, high = _range_of(task % owners, owners, groups)
        totals, filtered = advance(tables, task // owners * pitch), on_stack(np.int64, BATCH)
        is_scattered = owners > 1 or pitch * total_size > CACHED_BYTES
        for entry in range(low * width, high * width):
            totals[entry] = first
        for batch in range((stop - start + BATCH - 1) // BATCH):
            at, end = start + batch * BATCH, min(stop, start + batch * BATCH + BATCH)
            if width == 1:
                accumulate_column(
                    totals,
                    advance(x, at),
                    advance(ids, at),
                    centers,
                    end - at,
                    filtered,
                    low,
                    high,
                    owners > 1,
                )
                continue
            kept = _filter(ids, at, end, low, high, filtered)
            for j in range(kept):
                if is_scattered:
                    upcoming = filtered[min(j + PREFETCH_DISTANCE, kept - 1)]
                    prefetch_bytes(address_of(advance(x, upcoming * width)), min(width * size, FETCHED_BYTES))
                    ahead = advance(totals, np.int64(ids[upcoming]) * width)
                    prefetch_bytes(address_of(ahead), min(width * total_size, FETCHED_BYTES))
                row, base = advance(x, filtered[j] * width), np.int64(ids[filtered[j]]) * width
                for c in range(width):
                    totals[base + c] = merge(totals[base + c], term_at(row[c], centers, base + c))

    return run


@kernel_family
def _merge(fold: Fold) -> Function:
    """Return the kernel that merges the tables in order, and applies the final step of `fold`."""
    finish, (merge, _) = scalar_function(fold.finish), combiner_of(fold)

    def run(task: int, tables: Pointer, out: Pointer, size: int, pieces: int, pitch: int, tasks: int) -> None:
        start, stop = _range_of(task, tasks, size)
        for piece in range(1, pieces):
            for i in range(start, stop):
                tables[i] = merge(tables[i], tables[piece * pitch + i])
        for i in range(start, stop):
            out[i] = finish(tables[i], 0.0)

    return run


@jitable
def _beats(key: int, row: int, heap: Pointer, entry: int) -> bool:
    """Whether this key and row rank before a heap's entry.

    A heap holds such pairs, with the worst at its root.
    """
    return (key < heap[2 * entry]) | ((key == heap[2 * entry]) & (row < heap[2 * entry + 1]))


@jitable
def _replace_root(heap: Pointer, size: int, key: int, row: int) -> None:
    """Replace the worst entry of a heap, and sift the new one down."""
    entry = 0
    while 2 * entry + 1 < size:
        left = 2 * entry + 1
        worse = left + _beats(heap[2 * left], heap[2 * left + 1], heap, min(left + 1, size - 1))
        if not _beats(key, row, heap, worse):
            break
        heap[2 * entry], heap[2 * entry + 1], entry = heap[2 * worse], heap[2 * worse + 1], worse
    heap[2 * entry], heap[2 * entry + 1] = key, row


@jitable
def _offer(heap: Pointer, size: int, key: Scalar, row: int) -> None:
    if key <= heap[0] and _beats(key, row, heap, 0):
        _replace_root(heap, size, key, row)


@Kernel
def _select(
    task: int, x: Pointer, ids: Pointer, tables: Pointer, k: int, flip: int,
    rows: int, groups: int, width: int, pieces: int, owners: int, pitch: int,
) -> None:  # fmt: skip
    """Keep a heap for each group and column. Once one is full, few rows get past its root.

    A single column's keys are computed by a vector loop, as in `_accumulate`.
    """
    start, stop = _range_of(task // owners, pieces, rows)
    low, high = _range_of(task % owners, owners, groups)
    heaps, span = advance(tables, task // owners * pitch), 2 * k * width
    filtered, keys = on_stack(np.int64, BATCH), on_stack(np.int64, BATCH)
    for entry in range(low * span, high * span):
        heaps[entry] = UNFILLED
    for batch in range((stop - start + BATCH - 1) // BATCH):
        at, end = start + batch * BATCH, min(stop, start + batch * BATCH + BATCH)
        if width == 1:
            for i in range(at, end):
                keys[i - at] = sort_key(x[i], flip)
        kept = _filter(ids, at, end, low, high, filtered)
        for j in range(kept):
            if 8 * pitch > CACHED_BYTES:
                upcoming = advance(
                    heaps, np.int64(ids[filtered[min(j + PREFETCH_DISTANCE, kept - 1)]]) * span
                )
                prefetch_bytes(address_of(upcoming), min(8 * span, FETCHED_BYTES, LINE * width))
            i, base = filtered[j], advance(heaps, np.int64(ids[filtered[j]]) * span)
            if width == 1:
                _offer(base, k, keys[i - at], i)
                continue
            for c in range(width):
                _offer(advance(base, 2 * k * c), k, np.int64(sort_key(x[i * width + c], flip)), i)


@Kernel
def _rank(
    task: int, tables: Pointer, out: Pointer, k: int, groups: int, width: int, pieces: int, pitch: int,
    tasks: int,
) -> None:  # fmt: skip
    """Merge the pieces' heaps into the first, and pop that from the worst to the best."""
    start, stop = _range_of(task, tasks, groups)
    for group in range(start, stop):
        for c in range(width):
            heap = advance(tables, 2 * k * (group * width + c))
            for piece in range(1, pieces):
                for j in range(k):
                    _offer(heap, k, heap[piece * pitch + 2 * j], heap[piece * pitch + 2 * j + 1])
            for taken in range(k):
                last = k - 1 - taken
                out[(group * k + last) * width + c] = -1 if heap[1] == UNFILLED else heap[1]
                _replace_root(heap, last, heap[2 * last], heap[2 * last + 1])
