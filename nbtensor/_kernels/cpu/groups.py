"""Folds and top-k over the rows that share an id, straight into a table with a place for each id.

The rows are cut into pieces by size alone. Each has its own table, and those are merged in order. Where
that leaves threads idle, they share a piece: each owns a range of the ids, and sifts the rows for its own.
An id out of range has no owner, so it is skipped.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array, computed, int64, uint8
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import LINE, fetch
from nbtensor._kernels.cpu.picks import FETCHED_BYTES
from nbtensor._kernels.cpu.segments import merging
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.keys import sort_key
from nbtensor._kernels.scalar.program import in_memory, scalar_function
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, on_stack
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, kernel_family
from nbtensor._runtime.thread_count import get_num_threads

MOST_PIECES = 64  # more would use more threads, and more memory for tables
ROWS_PER_PLACE = 16  # that a piece needs to repay clearing and merging its table
BATCH = 1024  # rows that are sifted at a time
AHEAD = 24  # rows between asking memory for a place and using it
CACHED_BYTES = 1 << 18  # of a table that needs no such asking
UNFILLED = 2**63 - 1  # the key and the row of a place in a heap, which any real pair beats


class _Cut(NamedTuple):
    rows: int
    groups: int
    width: int
    pieces: int
    owners: int  # of each piece
    pitch: int  # between tables, which leaves a gap so that no two share a cache line


def _cut(x: Array, groups: int, places: int) -> _Cut:
    """For tables with so many `places` for each column of each group."""
    rows, width = x.shape
    most = min(MOST_PIECES, x.size // tuning.segment_piece, rows // (ROWS_PER_PLACE * groups * places))
    pieces = 1 << max(most, 1).bit_length() - 1
    owners = tuning.task_count(x.size // pieces, min(groups, -(-get_num_threads() // pieces)))
    return _Cut(rows, groups, width, pieces, owners, groups * width * places + 2 * LINE)


def fold_groups(fold: Fold, ids: Array, groups: int, x: Array, centers: Array | None = None) -> Array:
    """For contiguous arrays, of which `x` is a matrix. A second input of `fold` is the group's `centers`."""
    assert fold.finish is not None
    cut, items = _cut(x, groups, 1), x.view(in_memory(x.dtype))
    tables = buffer_pool.empty((cut.pieces, cut.pitch), fold.terms.dtype)
    out = buffer_pool.empty((groups, cut.width), fold.finish.dtype)
    others = items if centers is None else centers
    _accumulate(fold._replace(finish=None)).run(cut.pieces * cut.owners, items, ids, others, tables, *cut)
    tasks = tuning.task_count(tables.size, out.size)
    sizes = out.size, cut.pieces, cut.pitch, tasks
    _merge(fold).run(tasks, tables, out.view(in_memory(out.dtype)), *sizes)
    return out


def top_k(ids: Array, groups: int, x: Array, k: int, largest: bool) -> Array:
    """The rows of the best in each column, as (groups, k, width), with -1 where a group has too few."""
    x = elementwise.contiguous(x, uint8 if x.dtype.kind == "b" else computed(x.dtype))
    cut = _cut(x, groups, 2 * k)
    heaps = buffer_pool.empty((cut.pieces, cut.pitch), int64)
    out = buffer_pool.empty((groups, k, cut.width), int64)
    _select.run(cut.pieces * cut.owners, x, ids, heaps, k, -int(largest), *cut)
    tasks = tuning.task_count(heaps.size, groups)
    _rank.run(tasks, heaps, out, k, groups, cut.width, cut.pieces, cut.pitch, tasks)
    return out


@jitable
def _share(part: int, parts: int, size: int) -> tuple[int, int]:
    return size * part // parts, size * (part + 1) // parts


@jitable
def _sift(ids: Pointer, start: int, stop: int, low: int, high: int, mine: Pointer) -> Scalar:
    """List the rows whose ids are from `low` up to `high`, without branches, and count them."""
    found: Scalar = 0
    for i in range(start, stop):
        mine[found] = i
        found += np.uint64(np.int64(ids[i]) - low) < np.uint64(high - low)
    return found


@kernel_family
def _accumulate(fold: Fold) -> Function:
    """The keys of a lone column are staged by a vector loop, since scalar code would branch on each sign."""
    term, (merge, first), kind = scalar_function(fold.terms), merging(fold), fold.terms.dtype.type
    size, total_size = fold.terms.inputs[0].itemsize, fold.terms.dtype.itemsize
    is_staged = fold.combine == "max"

    @jitable
    def plain(value: Scalar, centers: Pointer, place: Scalar) -> Scalar:
        return term(value)

    @jitable
    def centered(value: Scalar, centers: Pointer, place: Scalar) -> Scalar:
        return term(value, centers[place])

    term_at = plain if len(fold.terms.inputs) == 1 else centered

    @jitable
    def column(
        totals: Pointer,
        x: Pointer,
        ids: Pointer,
        centers: Pointer,
        count: int,
        mine: Pointer,
        low: int,
        high: int,
        sifts: bool,
    ) -> None:
        terms = on_stack(kind, BATCH)
        if is_staged:
            for i in range(count):
                terms[i] = term_at(x[i], centers, 0)
        if sifts:
            for j in range(_sift(ids, 0, count, low, high, mine)):
                i, group = mine[j], np.int64(ids[mine[j]])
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
        start, stop = _share(task // owners, pieces, rows)
        low, high = _share(task % owners, owners, groups)
        totals, mine = advance(tables, task // owners * pitch), on_stack(np.int64, BATCH)
        is_scattered = owners > 1 or pitch * total_size > CACHED_BYTES
        for place in range(low * width, high * width):
            totals[place] = first
        for batch in range((stop - start + BATCH - 1) // BATCH):
            at, end = start + batch * BATCH, min(stop, start + batch * BATCH + BATCH)
            if width == 1:
                column(
                    totals, advance(x, at), advance(ids, at), centers, end - at, mine, low, high, owners > 1
                )
                continue
            found = _sift(ids, at, end, low, high, mine)
            for j in range(found):
                if is_scattered:
                    later = mine[min(j + AHEAD, found - 1)]
                    fetch(address_of(advance(x, later * width)), min(width * size, FETCHED_BYTES))
                    ahead = advance(totals, np.int64(ids[later]) * width)
                    fetch(address_of(ahead), min(width * total_size, FETCHED_BYTES))
                row, own = advance(x, mine[j] * width), np.int64(ids[mine[j]]) * width
                for c in range(width):
                    totals[own + c] = merge(totals[own + c], term_at(row[c], centers, own + c))

    return run


@kernel_family
def _merge(fold: Fold) -> Function:
    finish, (merge, _) = scalar_function(fold.finish), merging(fold)

    def run(task: int, tables: Pointer, out: Pointer, size: int, pieces: int, pitch: int, tasks: int) -> None:
        start, stop = _share(task, tasks, size)
        for piece in range(1, pieces):
            for i in range(start, stop):
                tables[i] = merge(tables[i], tables[piece * pitch + i])
        for i in range(start, stop):
            out[i] = finish(tables[i], 0.0)

    return run


@jitable
def _beats(key: int, row: int, heap: Pointer, place: int) -> bool:
    """A heap holds pairs of a key and a row, with the worst at its root."""
    return (key < heap[2 * place]) | ((key == heap[2 * place]) & (row < heap[2 * place + 1]))


@jitable
def _replace_root(heap: Pointer, size: int, key: int, row: int) -> None:
    place = 0
    while 2 * place + 1 < size:
        left = 2 * place + 1
        worse = left + _beats(heap[2 * left], heap[2 * left + 1], heap, min(left + 1, size - 1))
        if not _beats(key, row, heap, worse):
            break
        heap[2 * place], heap[2 * place + 1], place = heap[2 * worse], heap[2 * worse + 1], worse
    heap[2 * place], heap[2 * place + 1] = key, row


@jitable
def _offer(heap: Pointer, size: int, key: Scalar, row: int) -> None:
    if key <= heap[0] and _beats(key, row, heap, 0):
        _replace_root(heap, size, key, row)


@Kernel
def _select(
    task: int, x: Pointer, ids: Pointer, tables: Pointer, k: int, flip: int,
    rows: int, groups: int, width: int, pieces: int, owners: int, pitch: int,
) -> None:  # fmt: skip
    """Once a heap has filled, few rows get past its root. Keys are staged as in a fold."""
    start, stop = _share(task // owners, pieces, rows)
    low, high = _share(task % owners, owners, groups)
    heaps, span = advance(tables, task // owners * pitch), 2 * k * width
    mine, keys = on_stack(np.int64, BATCH), on_stack(np.int64, BATCH)
    for place in range(low * span, high * span):
        heaps[place] = UNFILLED
    for batch in range((stop - start + BATCH - 1) // BATCH):
        at, end = start + batch * BATCH, min(stop, start + batch * BATCH + BATCH)
        if width == 1:
            for i in range(at, end):
                keys[i - at] = sort_key(x[i], flip)
        found = _sift(ids, at, end, low, high, mine)
        for j in range(found):
            if 8 * pitch > CACHED_BYTES:
                later = advance(heaps, np.int64(ids[mine[min(j + AHEAD, found - 1)]]) * span)
                fetch(address_of(later), min(8 * span, FETCHED_BYTES, LINE * width))
            i, own = mine[j], advance(heaps, np.int64(ids[mine[j]]) * span)
            if width == 1:
                _offer(own, k, keys[i - at], i)
                continue
            for c in range(width):
                _offer(advance(own, 2 * k * c), k, np.int64(sort_key(x[i * width + c], flip)), i)


@Kernel
def _rank(
    task: int, tables: Pointer, out: Pointer, k: int, groups: int, width: int, pieces: int, pitch: int,
    tasks: int,
) -> None:  # fmt: skip
    """Merge the pieces' heaps into the first, and empty that from the worst to the best."""
    start, stop = _share(task, tasks, groups)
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
