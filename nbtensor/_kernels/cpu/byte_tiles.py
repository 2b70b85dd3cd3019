"""Exact integer products of many int8 vectors with quantized rows, which `linear` and `nearest` share.

The vectors are packed into panels, one to a lane. The rows need no packing: a chunk of them is copied to the
cache as signed bytes, and broadcast four at a time. Where the processor would saturate on a pair of them, one
is taken out of the row and added afterwards, which is rare enough to cost little.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, int8, int32, int64, uint8
from nbtensor._kernels.cpu import elementwise
from nbtensor._kernels.cpu.coded import BLOCK, CODES, LENGTH, PITCH, SCALE_PITCH, SCALES, unpacker
from nbtensor._kernels.cpu.move import LINE, fetch
from nbtensor._kernels.scalar.program import formula, in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime.byte_intrinsics import LANES, NIBBLES, TILE_ROWS, crowded_pairs, multiply_bytes
from nbtensor._runtime.intrinsics import address_of, advance, bit_length, pointer, select
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.kernel import Scratch
from nbtensor._runtime.native import native

CHUNK = 8 * TILE_ROWS  # rows
SWEEP = 96  # quads of a panel, which stay in the first-level cache while the chunk passes
LONGEST_GROUP = 1 << 16  # whose sums fit 32 bits

# A thread's scratch starts with these words. The first seven are addresses within it.
WEIGHTS, TOTALS, SUMS, BIASES, FACTORS, MOVED, COUNTS, WIDTH, GROUPS, QUADS, HEADER = range(11)


def suits(rows: CodedRows) -> bool:
    """Whether their levels are integers, in groups that whole vectors cover."""
    whole = rows.block == rows.length or rows.block % NIBBLES == 0
    return rows.scheme.integer_flip is not None and whole and rows.block <= LONGEST_GROUP


def panels_of(codes: Array) -> Array:
    """The rows of an int8 matrix, plus 128, as (panel, quad, lane) of four bytes each."""
    count, quads = -(-len(codes) // LANES), -(-codes.shape[1] // 4)
    padded = elementwise.full((count * LANES, 4 * quads), np.zeros((), uint8))
    elementwise.evaluate(formula("x ^ 128", (int8,), uint8), [codes], padded[: len(codes), : codes.shape[1]])
    return elementwise.copy(padded.view(int32).reshape(count, LANES, quads).mT)


def scratch_for(rows: CodedRows) -> Scratch:
    width, groups = (rows.length + 2 * LINE - 1) & -LINE, -(-rows.length // rows.block)
    return Scratch(int64, (LINE * 16 + CHUNK * (5 * width + 8 * LANES + 8 * groups + 8)) // 8)


@jitable
def begin(rows: Pointer, own: Pointer) -> None:
    """Lay out the scratch."""
    width, groups = (rows[LENGTH] + 2 * LINE - 1) & -LINE, (rows[LENGTH] + rows[BLOCK] - 1) // rows[BLOCK]
    own[WIDTH], own[GROUPS], own[QUADS] = width, groups, (rows[LENGTH] + 3) // 4
    own[WEIGHTS] = address_of(own) + 2 * LINE
    own[TOTALS] = own[WEIGHTS] + CHUNK * width
    own[SUMS] = own[TOTALS] + CHUNK * LANES * 4
    own[BIASES] = own[SUMS] + CHUNK * LANES * 4
    own[FACTORS] = own[BIASES] + CHUNK * groups * 4
    own[MOVED] = own[FACTORS] + CHUNK * groups * 4  # for each row, pairs of a quad's number and its bytes
    own[COUNTS] = own[MOVED] + CHUNK * width * 4


@native
def loader(scheme: Scheme) -> Function:
    """The function that takes in `count` rows from `first` on, and puts their norms at `norms`, if not 0."""
    packed, flip, unpack = scheme.packed, scheme.integer_flip, unpacker(scheme)
    zero = 1 << scheme.bits - 1
    scale, factor_of = in_memory(scheme.scale).type, scalar_function(scheme.from_scale)

    def load(description: int, scratch: int, first: int, count: int, norms: int) -> None:
        rows, own = pointer(description, np.int64), pointer(scratch, np.int64)
        length, block, groups, width = rows[LENGTH], rows[BLOCK], own[GROUPS], own[WIDTH]
        for r in range(count):
            codes = pointer(rows[CODES] + (first + r) * rows[PITCH], np.int8)
            row = pointer(own[WEIGHTS] + r * width, np.int8)
            fetch(address_of(codes) + 2 * rows[PITCH], rows[PITCH])
            if packed:
                unpack(codes, length, row)
                for i in range(length):
                    row[i] = (row[i] ^ flip) - zero
            else:
                for i in range(length):
                    row[i] = codes[i]
            for i in range(length, width - LINE):
                row[i] = 0
            scales, square = advance(pointer(rows[SCALES], scale), (first + r) * rows[SCALE_PITCH]), 0.0
            for g in range(groups):
                total, power, factor = np.int32(0), np.int32(0), factor_of(scales[g])
                for i in range(g * block, min(length, g * block + block)):
                    total, power = np.int32(total + row[i]), np.int32(power + row[i] * row[i])
                pointer(own[BIASES], np.int32)[r * groups + g] = 128 * total
                pointer(own[FACTORS], np.float32)[r * groups + g] = factor
                square += np.float64(factor) * factor * power
            if norms:
                pointer(norms, np.float32)[r] = math.sqrt(square)
            moved, many = advance(pointer(own[MOVED], np.int32), r * width), 0
            for line in range(0 if packed else width // LINE - 1):
                pairs = crowded_pairs(address_of(row) + line * LINE)
                while pairs:
                    i = line * LINE + 2 * bit_length(pairs & -pairs) - 1
                    moved[2 * many], moved[2 * many + 1] = i >> 2, (row[i] & 255) << 8 * (i & 3)
                    row[i], many, pairs = 0, many + 1, pairs & pairs - 1
            pointer(own[COUNTS], np.int32)[r] = many

    return load


@native
def multiplier() -> Function:
    """The function that leaves the float32 products of `count` loaded rows with a panel at `SUMS`."""

    def multiply(description: int, scratch: int, count: int, panel: int, lanes: int) -> None:
        own, step = pointer(scratch, np.int64), (pointer(description, np.int64)[BLOCK] + 3) // 4
        groups, width, totals = own[GROUPS], own[WIDTH], pointer(own[TOTALS], np.int32)
        counts = pointer(own[COUNTS], np.int32)
        for g in range(groups):
            first, stop = g * step, min(own[QUADS], g * step + step)
            for sweep in range((stop - first + SWEEP - 1) // SWEEP):
                quad = first + sweep * SWEEP
                part, quads = panel + quad * 4 * LANES, min(SWEEP, stop - quad)
                for tile in range((count + TILE_ROWS - 1) // TILE_ROWS):
                    weights = own[WEIGHTS] + tile * TILE_ROWS * width + 4 * quad
                    multiply_bytes(
                        advance(totals, tile * TILE_ROWS * LANES),
                        part,
                        weights,
                        width,
                        quads,
                        sweep > 0,
                        TILE_ROWS,
                    )
            for r in range(count):
                line, moved = advance(totals, r * LANES), advance(pointer(own[MOVED], np.int32), r * width)
                k = counts[CHUNK + r] if g else 0
                while k < counts[r] and moved[2 * k] < stop:
                    multiply_bytes(
                        line, panel + moved[2 * k] * 4 * LANES, address_of(moved) + 8 * k + 4, 0, 1, True, 1
                    )
                    k += 1
                counts[CHUNK + r] = k
                bias = pointer(own[BIASES], np.int32)[r * groups + g]
                factor = pointer(own[FACTORS], np.float32)[r * groups + g]
                sums = advance(pointer(own[SUMS], np.float32), r * LANES)
                for m in range(
                    lanes
                ):  # which is LANES, but as a constant would be unrolled and not vectorized
                    sums[m] = select(g > 0, sums[m], 0) + np.float32(np.int32(line[m] - bias)) * factor

    return multiply
