"""Packing codes of fewer than 8 bits, and the reverse, by elementwise passes on any device."""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array, uint8
from nbtensor._core import targets
from nbtensor._core.targets import kernels_for
from nbtensor._kernels.scalar.program import formula, named
from nbtensor._kernels.schemes.scheme import Scheme


def loose_like(codes: Array, scheme: Scheme) -> Array:
    """Room for a byte for each of the packed `codes`, with their padding."""
    return targets.empty((*codes.shape[:-1], codes.shape[-1] * 8 // scheme.bits), uint8, codes.device)


def pack(loose: Array, length: int, codes: Array, scheme: Scheme) -> None:
    """Fill `codes` from rows that `loose_like` made, of which the first `length` bytes are set."""
    elementwise = kernels_for(codes.device).elementwise
    elementwise.assign(loose[..., length:], np.array(scheme.padding, uint8))
    for skipped, fields, packed in _planes(loose, codes, scheme):
        width, inputs = 8 // len(fields), {f"field{k}": uint8 for k in range(len(fields))}
        terms = (f"({name} >> {skipped} & {2**width - 1}) << {k * width}" for k, name in enumerate(inputs))
        elementwise.evaluate(named(" | ".join(terms), uint8, **inputs), fields, packed)


def unpacked(codes: Array, length: int, scheme: Scheme) -> Array:
    """Rows of `length` codes, a byte for each."""
    evaluate, loose = kernels_for(codes.device).elementwise.evaluate, loose_like(codes, scheme)
    for skipped, fields, packed in _planes(loose, codes, scheme):
        width = 8 // len(fields)
        bits = f"x >> y & {2**width - 1}"
        for k, field in enumerate(fields):
            operands = [packed, np.array(k * width, uint8), *[field] * bool(skipped)]
            expression = f"z | ({bits}) << {skipped}" if skipped else bits
            evaluate(formula(expression, (uint8,) * len(operands), uint8), operands, field)
    return loose[..., :length]


def _planes(loose: Array, codes: Array, scheme: Scheme) -> list[tuple[int, list[Array], Array]]:
    """The nibbles, and any top bits. Each has how many bits of a code lie below it, and views of one shape.

    Those are the codes for each field of a byte, from its lowest, and the bytes.
    """
    lead, top_bytes = codes.shape[:-1], scheme.top_bytes
    runs, pairs = (
        codes.reshape((*lead, -1, scheme.bytes_for(1))),
        loose.reshape((*lead, -1, 2, scheme.pair_distance)),
    )
    planes = [(0, [pairs[..., k ^ scheme.high_first, :] for k in (0, 1)], runs[..., top_bytes:])]
    if top_bytes:
        eights = loose.reshape((*lead, -1, 4, 8))
        by_byte = eights if scheme.bits == 5 else eights.swapaxes(-1, -2)
        planes.append((4, [by_byte[..., k] for k in range(by_byte.shape[-1])], runs[..., :top_bytes]))
    return planes
