"""Tracing the body of a loop, whose carry must keep its structure, shapes and dtypes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from nbtensor._base.trees import rebuilt
from nbtensor._control.body import Body, ParameterSpec
from nbtensor._control.entry import DtypeChanged, cast_weak, matching_leaves
from nbtensor._core.grad_mode import is_recording, written_in_transform
from nbtensor._core.state import is_tracked
from nbtensor._core.tracing import tracing
from nbtensor._graph.loops import TripCount
from nbtensor._tensor import Tensor


def loop_body(
    op: str,
    step: Callable[[Any, list[Tensor]], tuple[Any, Sequence[Tensor]]],
    init: Any,
    firsts: list[Tensor],
    weak: Sequence[bool],
    slices: Sequence[ParameterSpec],
    runs: TripCount,
) -> tuple[Body, list[Tensor], list[Tensor]]:
    """Trace `step`, and return its body, the initial carry, and the tensors that the body captures.

    `step` takes a carry with the structure of `init`, whose leaves are `firsts`, and the `slices`. It returns
    the next carry and any further outputs.

    The body is traced again if a `weak` leaf, which was a Python number, turns out to need another dtype, or
    if the carry turns out to require gradients.
    """
    count, given = len(firsts), [*firsts, *tracing().sources.tensors.values()]
    tracks = (
        written_in_transform() is not None or any(map(is_tracked, given)) or any(x.is_tracked for x in slices)
    )

    def function(tensors: list[Tensor]) -> list[Tensor]:
        carry, more = step(rebuilt(init, tensors[:count]), tensors[count:])
        return [*matching_leaves(init, firsts, carry, weak, op, "carry", ("at first", "after a step")), *more]

    while True:
        carried = [ParameterSpec(x.shape, x.dtype, x.device, tracks, True) for x in firsts]
        try:
            body = Body(op, [*carried, *slices], function, runs)
        except DtypeChanged as change:
            pairs = [*zip(firsts, change.dtypes, strict=True)]
            weak = [was and x.dtype == dtype for was, (x, dtype) in zip(weak, pairs, strict=True)]
            firsts = [cast_weak(x, dtype, op) for x, dtype in pairs]
            continue
        captured = body.captured()
        if tracks or not (is_recording() and any(map(is_tracked, captured))):
            return body, firsts, captured
        tracks = True


def active_inputs(body: Body, count: int, places: Collection[int]) -> set[int]:
    """Return `places`, and the places of those of the `count` carried values that come to depend on them."""
    active = set(places)
    while more := {k for k, is_reached in enumerate(body.reached(active)[:count]) if is_reached} - active:
        active |= more
    return active
