"""A routine as an op on tensors, with its derivatives.

The gradient is an op too. It is linear in the cotangents, and its transpose is the routine of the tangents.
So its own derivatives are that routine and that routine's gradient, and so on to any order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply_several
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import is_tracked
from nbtensor._core.targets import empty
from nbtensor._core.tracing import tracing
from nbtensor._njit.analysis import result_shapes
from nbtensor._njit.routine import Positions, Routine, Tape
from nbtensor._tensor import Tensor

BATCH_BYTES = 1 << 24  # of saved values, for the examples that `vmap` differentiates together


def tracked_among(tensors: Sequence[Tensor]) -> Positions:
    return tuple(k for k, x in enumerate(tensors) if is_tracked(x)) if is_recording() else ()


def called(routine: Routine, inputs: Sequence[Tensor], numbers: tuple[Any, ...]) -> Sequence[Tensor]:
    """Its results. It writes to no input. A trace keeps no tape, so its gradient runs forward again."""
    taped = tracked_among(inputs) if tracing() is None else ()
    return apply_several(_CALL, *inputs, routine=routine, numbers=numbers, taped=taped, tapes=[])


def _forward(
    _: Any, *inputs: Array, routine: Routine, numbers: tuple[Any, ...], taped: Positions, tapes: list[Tape]
) -> tuple[Array, ...]:
    if not taped:
        return tuple(routine.run(inputs, numbers))
    tape = routine.recorded(inputs, numbers, taped)
    tapes[:] = [tape]
    return tuple(tape.results())


def _shapes(*_: Array, routine: Routine, numbers: tuple[Any, ...], **__: Any) -> Any:
    if (shapes := result_shapes(routine.program, numbers)) is None:
        return None
    return [(shape, x.pointer.dtype) for shape, x in zip(shapes, routine.program.results, strict=True)]


def _rule(
    g: list[Tensor | None],
    inputs: list[Tensor],
    positions: Positions,
    routine: Routine,
    numbers: tuple[Any, ...],
    tapes: list[Tape],
) -> Sequence[Tensor]:
    seeds = {k: x for k, x in enumerate(g) if x is not None}
    return _gradients(routine, inputs, numbers, seeds, tuple(positions), tapes if tracing() is None else [])


def _gradients(
    routine: Routine,
    inputs: Sequence[Tensor],
    numbers: tuple[Any, ...],
    seeds: dict[int, Tensor],
    wanted: Positions,
    tapes: list[Tape],
) -> Sequence[Tensor]:
    """`seeds` are the cotangents that are not zero, by the number of the result."""
    options = {
        "routine": routine,
        "numbers": numbers,
        "seeded": tuple(seeds),
        "wanted": wanted,
        "tapes": tapes,
    }
    return apply_several(_GRADIENT, *inputs, *seeds.values(), **options)


def _backward(
    kernels: Any,
    *inputs: Array,
    routine: Routine,
    numbers: tuple[Any, ...],
    seeded: Positions,
    wanted: Positions,
    tapes: list[Tape],
    stacked: tuple[bool, ...] = (),
) -> tuple[Array, ...]:
    """Under `vmap`, `stacked` says which inputs hold examples. Those are taken some at a time."""
    count = len(routine.program.buffers)

    def gradients(arrays: Sequence[Array], own: tuple[Any, ...]) -> tuple[list[Array], int]:
        return routine.gradients(
            arrays[:count], own, dict(zip(seeded, arrays[count:], strict=True)), wanted, tapes
        )

    if not stacked:
        return tuple(gradients(inputs, numbers)[0])
    found, start, step = (
        tuple(empty(inputs[k].shape, inputs[k].dtype, inputs[k].device) for k in wanted),
        0,
        2,
    )
    while (step := min(step, numbers[-1] - start)) > 0:
        some = [x[start : start + step] if flag else x for x, flag in zip(inputs, stacked, strict=True)]
        parts, size = gradients(some, (*numbers[:-1], step))
        for target, x in zip(found, parts, strict=True):
            kernels.elementwise.assign(target[start : start + step], x)
        start, step = start + step, max(2, min(32 * step, step * BATCH_BYTES // (size + 1)))
    return found


def _tangent(given: dict[int, Tensor], named: Callable[[str], Any]) -> list[Tensor | None]:
    return _pushed(named("routine"), named("inputs"), named("numbers"), given)


def _pushed(
    routine: Routine, inputs: Sequence[Tensor], numbers: tuple[Any, ...], given: dict[int, Tensor]
) -> list[Any]:
    found = iter(called(routine.tangent(tuple(given)), [*inputs, *given.values()], numbers))
    return [next(found) if x.pointer.dtype.kind == "f" else None for x in routine.program.results]


def _second_rule(
    g: list[Tensor | None],
    inputs: list[Tensor],
    positions: Positions,
    routine: Routine,
    numbers: tuple[Any, ...],
    seeded: Positions,
    wanted: Positions,
) -> list[Tensor]:
    count, found = len(routine.program.buffers), dict[int, Tensor]()
    tangents = {k: x for k, x in zip(wanted, g, strict=True) if x is not None}
    if any(k >= count for k in positions):
        pushed = _pushed(routine, inputs[:count], numbers, tangents)
        found |= {count + j: pushed[k] for j, k in enumerate(seeded)}
    if primal := tuple(k for k in positions if k < count):
        floats = [k for k, x in enumerate(routine.program.results) if x.pointer.dtype.kind == "f"]
        seeds = dict(zip(map(floats.index, seeded), inputs[count:], strict=True))
        linear = routine.tangent(tuple(tangents))
        parts = _gradients(linear, [*inputs[:count], *tangents.values()], numbers, seeds, primal, [])
        found |= zip(primal, parts, strict=True)
    return [found[k] for k in positions]


def _batching(
    flags: tuple[bool, ...], size: int, *, routine: Routine, numbers: tuple[Any, ...], **options: Any
) -> tuple[tuple[bool, ...], dict[str, Any]] | None:
    """Each example has gradients of its own, so whatever gets one, or is a cotangent, must be stacked."""
    if (shapes := result_shapes(routine.program, numbers)) is None:
        return None
    count, wanted = len(routine.program.buffers), options.get("wanted")
    flags = tuple(flag or k >= count or k in (wanted or ()) for k, flag in enumerate(flags))
    changes = {
        "routine": routine.batched(flags[:count]),
        "numbers": (*numbers, *itertools.chain(*shapes), size),
    }
    return flags, changes | ({"stacked": flags} if wanted else {})


_CALL = Primitive("njit", _forward, _rule, results=..., shape=_shapes, tangent=_tangent, batching=_batching)
_GRADIENT = Primitive(
    "njit_gradient",
    _backward,
    _second_rule,
    results=...,
    batching=_batching,
    shape=lambda *inputs, wanted, **_: [(inputs[k].shape, inputs[k].dtype) for k in wanted],
)
