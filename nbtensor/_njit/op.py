"""A `Routine` as a differentiable op on tensors.

The gradient is an op too. It is linear in the cotangents, and its transpose is the tangent routine. So its
own derivatives are the tangent routine and that routine's gradient, and so on to any order.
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
from nbtensor._njit.routine import ForwardSweep, Positions, Routine
from nbtensor._tensor import Tensor

# The bytes of saved values to aim for when `vmap` differentiates a group of examples. Larger groups take
# fewer calls and more memory.
BATCH_BYTES = 1 << 24


def tracked_among(tensors: Sequence[Tensor]) -> Positions:
    """Return the positions of the tensors that need gradients."""
    return tuple(k for k, x in enumerate(tensors) if is_tracked(x)) if is_recording() else ()


def apply_routine(routine: Routine, inputs: Sequence[Tensor], numbers: tuple[Any, ...]) -> Sequence[Tensor]:
    """Apply `routine` as an op, and return its results. The inputs are never written.

    If an input is tracked, the op puts its `ForwardSweep` in the list `kept_sweeps`, for the first backward
    pass to consume. A trace keeps none, so there the gradient runs the forward sweep again.
    """
    tracked = tracked_among(inputs) if tracing() is None else ()
    return apply_several(_CALL, *inputs, routine=routine, numbers=numbers, tracked=tracked, kept_sweeps=[])


def _forward(
    _: Any,
    *inputs: Array,
    routine: Routine,
    numbers: tuple[Any, ...],
    tracked: Positions,
    kept_sweeps: list[ForwardSweep],
) -> tuple[Array, ...]:
    if not tracked:
        return tuple(routine.run(inputs, numbers))
    sweep = routine.run_forward_sweep(inputs, numbers, tracked)
    kept_sweeps[:] = [sweep]
    return tuple(sweep.results())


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
    kept_sweeps: list[ForwardSweep],
) -> Sequence[Tensor]:
    seeds = {k: x for k, x in enumerate(g) if x is not None}
    return _gradients(
        routine, inputs, numbers, seeds, tuple(positions), kept_sweeps if tracing() is None else []
    )


def _gradients(
    routine: Routine,
    inputs: Sequence[Tensor],
    numbers: tuple[Any, ...],
    seeds: dict[int, Tensor],
    wanted: Positions,
    kept_sweeps: list[ForwardSweep],
) -> Sequence[Tensor]:
    """Apply the gradient op for the inputs at `wanted`.

    `seeds` maps results' positions to nonzero cotangents.
    """
    options = {
        "routine": routine,
        "numbers": numbers,
        "seeded": tuple(seeds),
        "wanted": wanted,
        "kept_sweeps": kept_sweeps,
    }
    return apply_several(_GRADIENT, *inputs, *seeds.values(), **options)


def _backward(
    kernels: Any,
    *inputs: Array,
    routine: Routine,
    numbers: tuple[Any, ...],
    seeded: Positions,
    wanted: Positions,
    kept_sweeps: list[ForwardSweep],
    stacked: tuple[bool, ...] = (),
) -> tuple[Array, ...]:
    """Compute the gradients on arrays.

    Under `vmap`, `stacked` marks the batched inputs, which run in groups.
    """
    count = len(routine.program.buffers)

    def gradients(arrays: Sequence[Array], own: tuple[Any, ...]) -> tuple[list[Array], int]:
        return routine.gradients(
            arrays[:count], own, dict(zip(seeded, arrays[count:], strict=True)), wanted, kept_sweeps
        )

    if not stacked:
        return tuple(gradients(inputs, numbers)[0])
    found = tuple(empty(inputs[k].shape, inputs[k].dtype, inputs[k].device) for k in wanted)
    start, step = 0, 2
    while (step := min(step, numbers[-1] - start)) > 0:
        some = [x[start : start + step] if flag else x for x, flag in zip(inputs, stacked, strict=True)]
        parts, size = gradients(some, (*numbers[:-1], step))
        for target, x in zip(found, parts, strict=True):
            kernels.elementwise.assign(target[start : start + step], x)
        start, step = start + step, max(2, min(32 * step, step * BATCH_BYTES // (size + 1)))
    return found


def _tangent(given: dict[int, Tensor], named: Callable[[str], Any]) -> list[Tensor | None]:
    return _jvp(named("routine"), named("inputs"), named("numbers"), given)


def _jvp(
    routine: Routine, inputs: Sequence[Tensor], numbers: tuple[Any, ...], given: dict[int, Tensor]
) -> list[Any]:
    """Return the tangent of each result, or None for one that is not a float, from the inputs' tangents."""
    found = iter(apply_routine(routine.tangent(tuple(given)), [*inputs, *given.values()], numbers))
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
        output_tangents = _jvp(routine, inputs[:count], numbers, tangents)
        found |= {count + j: output_tangents[k] for j, k in enumerate(seeded)}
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
    """The `vmap` rule.

    Each example has its own gradients, so cotangents and wanted inputs must be batched.
    """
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
