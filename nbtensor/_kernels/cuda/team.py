"""Reductions and scans over a team: the threads of a block that cooperate on one result.

A team is the threads whose indices differ only in the bits from `low` up to `high`. If those are the lowest
bits, adjacent threads share a result, and if they are the highest, adjacent threads have adjacent results.
Partial results are combined in a fixed tree, by shuffles within a warp and through shared memory between
warps, so the result is deterministic.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType, int32
from nbtensor._kernels.cuda import tuning
from nbtensor._kernels.scalar.floats import SMALLEST_NORMAL, power_of_two
from nbtensor._runtime.cuda.intrinsics import WARP, barrier, block_index, shuffle, shuffle_xor, thread_index
from nbtensor._runtime.cuda.kernel import THREADS
from nbtensor._runtime.intrinsics import from_bits, like, select, to_bits
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable

WARP_BITS, BLOCK_BITS = tuning.ceil_log2(WARP), tuning.ceil_log2(THREADS)
NO_POSITION = 2**63 - 1  # the tag of the identity of argmax, which loses every tie
SUBNORMAL_SHIFT = 54  # a shift of the exponent that makes any subnormal float64 normal
SHARE = 16  # the vectors that each thread should get, to amortize the team's reduction


class Partition(NamedTuple):
    """How reductions are assigned to blocks.

    Each is split into `segments` of `span` terms, one for each team.
    """

    low: int
    high: int
    groups: int  # groups of results; one block takes each segment of a group
    segments: int
    span: int


def split(results: int, length: int, across: bool, step: int, most_segments: int) -> Partition:
    """Assign `results` reductions of `length` terms, of which a thread takes `step` at a time.

    With `across`, adjacent threads take adjacent results. Only sizes matter, so the order of a sum never
    depends on the GPU.
    """
    bits = min(BLOCK_BITS, tuning.ceil_log2(tuning.ceil_div(length, SHARE)))
    if across:
        bits = min(bits, BLOCK_BITS - min(WARP_BITS, tuning.ceil_log2(results)))
    else:  # at least a few adjacent threads, so that their loads coalesce
        bits = max(bits, min(3, tuning.ceil_log2(length)))
    groups = tuning.ceil_div(results, THREADS >> bits)
    wanted = tuning.enough_blocks // groups if 4 * groups < tuning.enough_blocks else 1
    segments = max(1, min(wanted, most_segments, length // (SHARE << bits)))
    span = max(1, tuning.ceil_div(length, segments * step << bits)) * step << bits
    low = BLOCK_BITS - bits if across else 0
    return Partition(low, low + bits, groups, max(1, tuning.ceil_div(length, span)), span)


@jitable
def team_position(low: int, high: int, groups: int) -> tuple[int, int, int]:
    """The index of this thread's result, its segment of that reduction, and its rank in the team."""
    thread, segment = thread_index(), block_index() // groups
    slot = thread & (1 << low) - 1 | thread >> high << low
    first = (block_index() - segment * groups) * (THREADS >> high - low)
    return first + slot, segment, thread >> low & (1 << high - low) - 1


class Combiner(NamedTuple):
    """The identity and the functions of a reduction.

    A partial result is a value and an int64 tag, which only some reductions use. The tag of "argmax" is a
    position. The tag of a float product is a binary exponent, kept separately so that no grouping of the
    factors overflows or underflows unless the whole product does.
    """

    dtype: DType
    start: Any  # the identity
    first_tag: int  # the identity's tag
    tagged: bool
    merge: Function  # (value, tag, value, tag) to (value, tag)
    value: Function  # (value, tag) to the number that they represent
    join: Function  # an all-reduce and an exclusive scan over a team; see `_joiner`


@functools.cache
def combiner_for(combine: str, terms: DType) -> Combiner:
    dtype = terms if terms.itemsize >= 4 else int32
    scaled = combine == "multiply" and dtype.kind == "f"
    tag = NO_POSITION if combine == "argmax" else 0
    start = dtype.type(dtypes.limits(dtype)[0] if combine.endswith("max") else combine == "multiply")
    merges = {"add": _sum, "multiply": _product, "max": _maximum, "argmax": _argmax}
    merge = _scaled_product if scaled else merges[combine]
    tagged = scaled or combine == "argmax"
    return Combiner(
        dtype,
        start,
        tag,
        tagged,
        merge,
        _ldexp if scaled else _value_only,
        _joiner(merge, start, tag, tagged),
    )


@functools.cache
def joiner(combine: str, terms: DType) -> Function:
    """The function `joined(value, low, high, values, tags)`, which reduces untagged values over a team.

    `values` and `tags` are scratch arrays in shared memory.
    """
    join, value_of = (combiner := combiner_for(combine, terms)).join, combiner.value

    @jitable
    def joined(value: Scalar, low: int, high: int, values: Pointer, tags: Pointer) -> Scalar:
        total, tag, _, _ = join(value, np.int64(0), low, high, values, tags)
        return value_of(total, tag)

    return joined


def _joiner(merge: Function, start: Any, first_tag: int, tagged: bool) -> Function:
    @jitable
    def in_warp(value: Scalar, tag: int, low: int, high: int) -> tuple[Scalar, Scalar, Scalar, Scalar]:
        before, before_tag, wanted = start, np.int64(first_tag), np.int32((1 << high) - (1 << low))
        for bit in range(WARP_BITS):
            if wanted & 1 << bit:
                other, other_tag = shuffle_xor(value, 1 << bit), shuffle_xor(tag, 1 << bit) if tagged else tag
                if thread_index() & 1 << bit:
                    before, before_tag = merge(other, other_tag, before, before_tag)
                value, tag = merge(value, tag, other, other_tag)
        return value, tag, before, before_tag

    @jitable
    def join(
        value: Scalar, tag: Scalar, low: int, high: int, values: Pointer, tags: Pointer
    ) -> tuple[Scalar, Scalar, Scalar, Scalar]:
        """Return the team's reduction and this thread's exclusive prefix, each as a value and a tag.

        `values` and `tags` are scratch arrays in shared memory, with an element for each thread.
        """
        value, tag, before, before_tag = in_warp(value, tag, low, high)
        thread, lowest = thread_index(), max(low, WARP_BITS)
        if high <= lowest:
            return value, tag, before, before_tag
        barrier()
        values[thread] = value
        if tagged:
            tags[thread] = tag
        barrier()
        first, warps = thread & ~((1 << high) - (1 << lowest)), 1 << high - lowest
        earlier, earlier_tag = start, np.int64(first_tag)
        if low == 0:  # the warps' partial results fit one more tree of shuffles
            place = first + ((thread & warps - 1) << WARP_BITS)
            value, tag, earlier, earlier_tag = in_warp(
                values[place], tags[place] if tagged else tag, 0, high - lowest
            )
            warp = (thread - first) >> WARP_BITS
            earlier, earlier_tag = shuffle(earlier, warp), shuffle(earlier_tag, warp) if tagged else tag
        else:
            value, tag = earlier, earlier_tag
            for k in range(warps):
                place = first + (k << lowest)
                if place == thread:
                    earlier, earlier_tag = value, tag
                value, tag = merge(value, tag, values[place], tags[place] if tagged else tag)
        before, before_tag = merge(earlier, earlier_tag, before, before_tag)
        return value, tag, before, before_tag

    return join


@jitable
def _sum(a: Scalar, tag: int, b: Scalar, _: int) -> tuple[Scalar, int]:
    return like(a, a + b), tag


@jitable
def _product(a: Scalar, tag: int, b: Scalar, _: int) -> tuple[Scalar, int]:
    return like(a, a * b), tag


@jitable
def _maximum(a: Scalar, tag: int, b: Scalar, _: int) -> tuple[Scalar, int]:
    return max(a, b), tag


@jitable
def _argmax(a: Scalar, a_at: int, b: Scalar, b_at: int) -> tuple[Scalar, int]:
    stays = (a > b) | ((a == b) & (a_at < b_at))
    return select(stays, a, b), select(stays, a_at, b_at)


@jitable
def _normalize(x: Scalar, exponent: int) -> tuple[Scalar, int]:
    """Scale a float64 to a magnitude from 1 to 2, unless it is zero or not finite, and adjust `exponent`."""
    subnormal = abs(x) < SMALLEST_NORMAL[1]
    bits = to_bits(select(subnormal, x * 2.0**SUBNORMAL_SHIFT, x))
    field = bits >> 52 & 0x7FF
    shift = select((field > 0) & (field < 0x7FF), field - 1023, 0)
    return from_bits(x, bits - (shift << 52)), exponent + shift - SUBNORMAL_SHIFT * subnormal


@jitable
def _scaled_product(a: Scalar, a_exponent: int, b: Scalar, b_exponent: int) -> tuple[Scalar, int]:
    factor, exponent = _normalize(b, b_exponent)
    return _normalize(a * factor, a_exponent + exponent)


@jitable
def _ldexp(x: Scalar, exponent: int) -> Scalar:
    """`x * 2**exponent`, in two steps so that each factor is a normal float64."""
    whole = min(max(exponent, -2000), 2000)
    return x * power_of_two(x, whole >> 1) * power_of_two(x, whole - (whole >> 1))


@jitable
def _value_only(x: Scalar, _: int) -> Scalar:
    return x


_join_counts = combiner_for("add", int32).join


@jitable
def sum_and_prefix(count: Scalar, bits: int, scratch: Pointer) -> tuple[Scalar, Scalar]:
    """The sum of an int32 over `2**bits` adjacent threads, and this thread's exclusive prefix sum."""
    whole, _, before, _ = _join_counts(
        np.int32(count), np.int64(0), np.int64(0), np.int64(bits), scratch, scratch
    )
    return whole, before
