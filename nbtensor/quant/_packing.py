"""Packing and unpacking codes of fewer than 8 bits, by elementwise passes on any device."""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array, uint8
from nbtensor._core import targets
from nbtensor._core.targets import kernels_for
from nbtensor._kernels.scalar.program import formula, named_formula
from nbtensor._kernels.schemes.scheme import Scheme


def empty_unpacked(codes: Array, scheme: Scheme) -> Array:
    """Allocate one byte for each of the packed `codes`, including their padding."""
    return targets.empty((*codes.shape[:-1], codes.shape[-1] * 8 // scheme.bits), uint8, codes.device)


def pack(unpacked: Array, length: int, codes: Array, scheme: Scheme) -> None:
    """Pack into `codes` the first `length` bytes of each row of `unpacked`, which `empty_unpacked` made."""
    elementwise = kernels_for(codes.device).elementwise
    elementwise.assign(unpacked[..., length:], np.array(scheme.padding, uint8))
    for shift, fields, packed in _planes(unpacked, codes, scheme):
        width, inputs = 8 // len(fields), {f"field{k}": uint8 for k in range(len(fields))}
        terms = (f"({name} >> {shift} & {2**width - 1}) << {k * width}" for k, name in enumerate(inputs))
        elementwise.evaluate(named_formula(" | ".join(terms), uint8, **inputs), fields, packed)


def unpack(codes: Array, length: int, scheme: Scheme) -> Array:
    """Return rows of `length` codes, with one byte for each code."""
    evaluate, unpacked = kernels_for(codes.device).elementwise.evaluate, empty_unpacked(codes, scheme)
    for shift, fields, packed in _planes(unpacked, codes, scheme):
        width = 8 // len(fields)
        bits = f"x >> y & {2**width - 1}"
        for k, field in enumerate(fields):
            operands = [packed, np.array(k * width, uint8)]
            if shift:
                operands.append(field)
            expression = f"z | ({bits}) << {shift}" if shift else bits
            evaluate(formula(expression, (uint8,) * len(operands), uint8), operands, field)
    return unpacked[..., :length]


def _planes(unpacked: Array, codes: Array, scheme: Scheme) -> list[tuple[int, list[Array], Array]]:
    """Return the bit planes of the codes: the low nibbles, and then any high bits.

    Each plane is the number of code bits below it, a view of the unpacked codes for each bit field of a
    packed byte (lowest first), and a view of the packed bytes. A plane's views all have one shape.
    """
    lead, top_bytes = codes.shape[:-1], scheme.top_bytes
    runs = codes.reshape((*lead, -1, scheme.bytes_for(1)))
    pairs = unpacked.reshape((*lead, -1, 2, scheme.pair_distance))
    planes = [(0, [pairs[..., k ^ scheme.high_first, :] for k in (0, 1)], runs[..., top_bytes:])]
    if top_bytes:
        eights = unpacked.reshape((*lead, -1, 4, 8))
        by_byte = eights if scheme.bits == 5 else eights.swapaxes(-1, -2)
        planes.append((4, [by_byte[..., k] for k in range(by_byte.shape[-1])], runs[..., :top_bytes]))
    return planes
