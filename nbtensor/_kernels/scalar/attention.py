"""What attention's kernels share on every target: a table of the operands' layouts, and the scalar steps.

A *head* here is one matrix of keys with its values. Its *rows* are all the queries that attend to it, over
every leading axis along which keys and values are shared. So grouped-query heads and broadcast batches are
handled alike.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.layout import Axis, Layouts, coalesce
from nbtensor._kernels.scalar.exponential import exp_flushed
from nbtensor._kernels.scalar.halves import from_bfloat16, from_float16
from nbtensor._kernels.scalar.keys import random_bits
from nbtensor._runtime.intrinsics import advance, like, pointer, select
from nbtensor._runtime.jit import Pointer, Scalar, jitable

# The operands. Arrays have strides in bytes. The last three are counters: of a score for dropout, of a query,
# and of a key.
QUERY, KEY, VALUE, MASK, OUT, GRAD, SCORE_NUMBER, QUERY_NUMBER, KEY_NUMBER = range(OPERANDS := 9)

# The table. DOWN and ACROSS have the strides of each operand's last two axes. AXES has a size and strides for
# each leading axis, from the innermost: first the SHARED ones, then the UNSHARED ones, which count the heads.
# MASK_VARIES says whether the rows of a head have different masks. Dropout drops a weight whose random bits
# are below DROP_BELOW.
QUERIES, KEYS, WIDTH, VALUE_WIDTH, ROWS, SHARED, UNSHARED = range(7)
IS_CAUSAL, MASKING, MASK_VARIES, DROP_BELOW, DOWN = range(7, 12)
ACROSS, AXES = DOWN + OPERANDS, DOWN + 2 * OPERANDS
UNMASKED, BOOLEAN, ADDITIVE = range(3)

# The stored type and size of each `kind`, which is the name of a dtype.
STORED: dict[str, Any] = {"bool": np.uint8, "float32": np.float32, "float64": np.float64}
STORED |= {"float16": np.uint16, "bfloat16": np.uint16}
BYTES = {kind: np.dtype(stored).itemsize for kind, stored in STORED.items()}


class AttentionOptions(NamedTuple):
    """The options of one attention call.

    Dropout numbers the scores in C order over the shape `scores`, as `dropout` would. The result has its axis
    of queries at `axis`, which is negative.
    """

    scale: float
    is_causal: bool
    dropout: float
    scores: Shape
    axis: int

    @property
    def gain(self) -> float:
        """The factor that scales the weights which dropout keeps."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class AttentionPlan(NamedTuple):
    table: Array
    heads: int
    rows: int  # of each head


def stack_of(*arrays: Any) -> Shape:
    """Return the common batch shape of arrays of one rank. A size that divides another forms groups."""
    axes = zip(*[x.shape[:-2] for x in arrays], strict=True)
    return tuple([max(sizes) if min(sizes) else 0 for sizes in axes])


def result_types(q: Any, k: Any, v: Any, *_: Any, settings: AttentionOptions) -> list[tuple[Shape, DType]]:
    """Return shapes and dtypes: of the result, and of each query's maximum score and inverse softmax sum."""
    stack, queries, at = stack_of(q, k, v), q.shape[-2], q.ndim + settings.axis
    return [((*stack[:at], queries, *stack[at:], v.shape[-1]), q.dtype), ((*stack, queries, 2), q.dtype)]


def gradient_types(q: Any, k: Any, v: Any, *_: Any, settings: AttentionOptions) -> list[tuple[Shape, DType]]:
    """Return the gradients' shapes and dtypes. Those of keys and values are summed over shared axes."""
    stacks = stack_of(q, k, v), *[stack_of(k, v)] * 2
    return [(stack + x.shape[-2:], q.dtype) for stack, x in zip(stacks, (q, k, v), strict=True)]


def plan_for(
    q: Any, k: Any, v: Any, mask: Any, out: Any, grad: Any, settings: AttentionOptions
) -> AttentionPlan:
    """Return the layout table. `mask` is None if there is none, and `grad` is None in the forward pass."""
    masking = UNMASKED
    if mask is not None:
        masking = BOOLEAN if mask.dtype.kind == "b" else ADDITIVE
    layouts = tuple([((), ()) if x is None else (x.shape, x.strides) for x in (q, k, v, mask, out, grad)])
    return _plan(layouts, stack_of(q, k, v), None if grad is None else stack_of(k, v), masking, settings)


@functools.lru_cache(maxsize=512)
def _plan(
    given: Layouts, stack: Shape, key_stack: Shape | None, masking: int, settings: AttentionOptions
) -> AttentionPlan:
    (queries, width), (keys, value_width) = given[QUERY][0][-2:], given[VALUE][0][-2:]
    counter_shapes = settings.scores, (*stack, queries, 1), () if key_stack is None else (*key_stack, keys, 1)
    results = [(_queries_last(a, settings.axis), _queries_last(b, settings.axis)) for a, b in given[OUT:]]
    layouts = [*given[:OUT], *results, *((own, shapes.dense_strides(own)) for own in counter_shapes)]
    rank = len(stack) + 2
    sizes = [(1,) * (rank - len(own)) + own for own, _ in layouts]
    strides = [shapes.broadcast_strides(own, steps, rank) for own, steps in layouts]
    axes = []
    for k, size in enumerate(stack):  # an axis of grouped heads is two: the groups, and the heads of each
        pairs = [(own[k], steps[k]) for own, steps in zip(sizes, strides, strict=True)]
        groups = min([own for own, _ in pairs if own > 1], default=1)
        axes.append(Axis(groups, tuple(step * (own // groups) for own, step in pairs)))
        axes.append(Axis(size // groups, tuple(step * (own == size) for own, step in pairs)))
    shared = [axis for axis in axes if not any(axis.strides[k] for k in (KEY, VALUE, KEY_NUMBER))]
    shared, unshared = coalesce(shared), coalesce([axis for axis in axes if axis not in shared])
    rows = queries * math.prod(axis.size for axis in shared)
    table = [queries, keys, width, value_width, rows, len(shared), len(unshared)]
    varies = any([strides[MASK][-2], *(axis.strides[MASK] for axis in shared)])
    table += [settings.is_causal, masking, varies, round(settings.dropout * 2**32)]
    table += [steps[k] for k in (-2, -1) for steps in strides]
    table += [word for axis in (unshared + shared)[::-1] for word in (axis.size, *axis.strides)]
    return AttentionPlan(np.array(table, np.int64), math.prod(axis.size for axis in unshared), rows)


def _queries_last(items: Shape, axis: int) -> Shape:
    """Move the queries' entry of a shape or of strides from `axis` to the second to last position."""
    return items and (*items[:axis], *items[axis + 1 : -1], items[axis], items[-1])


def kinds_of(q: Any, k: Any, mask: Any) -> tuple[str, str, str]:
    """Return the dtype names that a kernel is compiled for: of its sums, its keys, and an additive mask."""
    additive = mask if mask is not None and dtypes.is_float(mask.dtype) else q
    return q.dtype.type.__name__, k.dtype.type.__name__, additive.dtype.type.__name__


@jitable
def _divmod(number: int, size: int) -> tuple[Scalar, Scalar]:
    quotient = np.int64(np.uint64(number) // np.uint64(size))
    return quotient, number - quotient * size


@jitable
def _advance_places(places: Sequence[int], axes: Pointer, count: int, number: int) -> Sequence[int]:
    """Advance each address to the element with the flat index `number` over `count` of these axes."""
    for _ in range(count):
        number, index = _divmod(number, axes[0])
        places = [places[k] + index * axes[1 + k] for k in range(OPERANDS)]
        axes = advance(axes, 1 + OPERANDS)
    return places


@jitable
def head_places(table: Pointer, origins: Sequence[int], head: int) -> Sequence[int]:
    """Return the address at which each operand starts for this head."""
    return _advance_places(
        origins, advance(table, AXES + table[SHARED] * (1 + OPERANDS)), table[UNSHARED], head
    )


@jitable
def row_places(table: Pointer, head: Sequence[int], row: int) -> tuple[Sequence[int], int]:
    """Return each operand's address for this row of a head, and the query's index in its sequence."""
    sequence, query = _divmod(row, table[QUERIES])
    places = _advance_places(head, advance(table, AXES), table[SHARED], sequence)
    return [places[k] + query * table[DOWN + k] for k in range(OPERANDS)], query


@jitable
def keys_seen(table: Pointer, query: int) -> int:
    """Return how many leading keys the query may attend to, before any explicit mask is applied."""
    return select(table[IS_CAUSAL] != 0, min(table[KEYS], query + 1), table[KEYS])


@jitable
def widened(stored: Scalar, kind: str) -> Scalar:
    """Return a stored number as a float, or a stored bool as an additive mask."""
    if kind == "bool":
        return select(stored, np.float32(0), -math.inf)
    if kind == "float16":
        return from_float16(stored)
    return from_bfloat16(stored) if kind == "bfloat16" else stored


@jitable
def element(address: int, kind: str) -> Scalar:
    """Load the element at an address, as `widened` gives it."""
    return widened(pointer(address, STORED[kind])[0], kind)


@jitable
def minus_infinity(x: Scalar) -> Scalar:
    """Return the score of a masked key, minus infinity, in the type of `x`."""
    return like(x, -math.inf)


@jitable
def masked(score: Scalar, bias: Scalar) -> Scalar:
    """Add a mask to a score. Minus infinity hides even a score that is NaN or infinite."""
    return select(bias == minus_infinity(bias), bias, score + bias)


@jitable
def shift_for(maximum: Scalar) -> Scalar:
    """Return what to subtract from scores before exp, so that masked ones give 0 even if all are masked."""
    return select(maximum == minus_infinity(maximum), like(maximum, 0), maximum)


@jitable
def inverse_of(total: Scalar) -> Scalar:
    """Return `1 / total`, or 0 for a row in which every key is masked."""
    return select(total == like(total, 0), total, like(total, 1) / total)


@jitable
def weight_of(score: Scalar, shift: Scalar, inverse: Scalar) -> Scalar:
    """Recompute a softmax weight. It is 0 for a masked score, even in a row that holds NaN."""
    return select(score == minus_infinity(score), like(score, 0), exp_flushed(score - shift) * inverse)


@jitable
def is_dropped(table: Pointer, seed: int, score_number: Scalar) -> Scalar:
    return random_bits(seed, score_number) < table[DROP_BELOW]
