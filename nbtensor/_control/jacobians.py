"""Jacobians and Hessians, whose passes run as one batch where that is possible and faster."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._control.entry import traced_once
from nbtensor._control.vmap import over_examples
from nbtensor._core.observers import observers
from nbtensor._core.state import wrap
from nbtensor._core.targets import placed
from nbtensor._core.tracing import tracing_with
from nbtensor._graph.errors import Untraceable
from nbtensor._ops.creation import zeros_like
from nbtensor._ops.join import concat, stack
from nbtensor._ops.views import moveaxis
from nbtensor._tensor import Tensor
from nbtensor.autograd._evaluation import Evaluation
from nbtensor.autograd._transforms import Argnums, Function, transformed

MAX_BATCH_ELEMENTS = 1 << 24  # the most that one op may have in a batch of passes, which bounds memory
# Outside `fuse`, batching pays for its trace from this many passes on, if no op has more elements than this.
MIN_BATCHED_PASSES, MAX_BATCHED_OP_SIZE = 64, 1 << 14


def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that computes the Jacobian of `f` with respect to its argument.

    The shape is the result's followed by the argument's, and a nested result holds the argument's structure
    at each leaf. `f` is called once. Forward mode then takes a pass for each element of the argument, or
    reverse mode one for each element of the result, whichever are fewer. Within `fuse`, or if the passes
    are many and small, they run as a batch.
    Arguments are as for `grad`. The result or the argument may be complex, but not both.

    Examples
    --------
    >>> times = np.array([0.0, 1.0, 2.0])
    >>> nbt.jacobian(lambda p: p[0] + p[1] * times**2)(np.ones(2))
    array([[1., 0.],
           [1., 1.],
           [1., 4.]])
    """
    return transformed(f, argnums, has_aux, "jacobian", _jacobian)


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that computes the Hessian of `f`, as the `jacobian` of its `jacobian`.

    Examples
    --------
    >>> nbt.hessian(lambda p: p[0] ** 2 * p[1])(np.array([1.0, 3.0]))
    array([[6., 2.],
           [2., 0.]])
    """
    first = transformed(f, argnums, has_aux, "hessian", _jacobian)
    return transformed(first, argnums, has_aux, "hessian", _jacobian)


def _jacobian(evaluation: Evaluation, unflatten: Function) -> Any:
    if all(any(x.dtype.kind == "c" for x in part) for part in (evaluation.inputs, evaluation.outputs)):
        raise TypeError(
            f"{evaluation.op}: a complex result of a complex argument has two derivatives; "
            "pass the real and imaginary parts as real arguments, or use jvp"
        )
    inputs, outputs = (sum(x.size for x in part) for part in (evaluation.inputs, evaluation.outputs))
    # In a trace, forward mode wins a tie, because it stores nothing.
    if inputs < outputs or (inputs == outputs > 1 and tracing_with() is not None):
        try:
            columns = [_blocks(evaluation, True, k) for k in range(len(evaluation.inputs))]
            return evaluation.with_aux(
                evaluation.over_outputs([unflatten(row) for row in zip(*columns, strict=True)])
            )
        except NotImplementedError:  # hooks, and rules that cannot be differentiated, have no forward mode
            pass
    return evaluation.with_aux(
        evaluation.over_outputs(
            [unflatten(_blocks(evaluation, False, k)) for k in range(len(evaluation.outputs))]
        )
    )


def _blocks(evaluation: Evaluation, is_forward: bool, k: int) -> list[Tensor]:
    """Return the Jacobian of each output with respect to input `k`, by forward mode.

    If not `is_forward`, return that of output `k` with respect to each input, by reverse mode.
    """
    sources, images = (
        (evaluation.inputs, evaluation.outputs) if is_forward else (evaluation.outputs, evaluation.inputs)
    )
    source, linear = sources[k], evaluation.push_forward if is_forward else evaluation.pull_back

    def along(direction: Tensor) -> list[Tensor]:
        return linear([direction if j == k else None for j in range(len(sources))])

    def one(unit: Tensor) -> list[Tensor]:
        if unit.dtype.kind != "c":
            return along(unit)
        return [a + 1j * b for a, b in zip(along(unit), along(1j * unit), strict=True)]

    stacks = _batched_passes(evaluation, one, source) if source.size > 1 else None
    if stacks is None:
        passes = [one(_basis_vectors(source, element, 1)[0]) for element in range(source.size)]
        stacks = [stack(lines) for lines in zip(*passes, strict=True)] or [
            zeros_like(x)[None][:0] for x in images
        ]
    blocks = []
    for lines, image in zip(stacks, images, strict=True):
        lines = lines.astype(dtypes.promoted(source.dtype, image.dtype), copy=False)
        if is_forward:
            blocks.append(moveaxis(lines, 0, -1).reshape(image.shape + source.shape))
        else:
            blocks.append(lines.reshape(source.shape + image.shape))
    return blocks


def _basis_vectors(x: Tensor, start: int, count: int) -> Tensor:
    """Return a stack of `count` one-hot tensors like `x`, for its elements from number `start` on."""
    return wrap(placed(np.eye(count, x.size, start, x.dtype).reshape(count, *x.shape), x.device), x.device)


def _batched_passes(
    evaluation: Evaluation, one: Callable[[Tensor], Sequence[Tensor]], source: Tensor
) -> list[Tensor] | None:
    """Apply `one` to every basis vector of `source` under `vmap`. None if the passes must run one by one."""

    def stacks() -> list[Tensor]:
        size, step = source.size, max(1, MAX_BATCH_ELEMENTS // max(evaluation.largest, source.size))
        pieces = [_basis_vectors(source, start, min(step, size - start)) for start in range(0, size, step)]
        batches = [over_examples(one, piece, len(piece)) for piece in pieces]
        return [concat(parts) if len(parts) > 1 else parts[0] for parts in zip(*batches, strict=True)]

    is_traced = tracing_with() is not None
    is_worthwhile = source.size >= MIN_BATCHED_PASSES and evaluation.largest <= MAX_BATCHED_OP_SIZE
    may_start_trace = is_worthwhile and evaluation.is_traceable and not observers()
    if evaluation.has_hooks or not (is_traced or may_start_trace):
        return None
    with contextlib.suppress(Untraceable):
        return traced_once(stacks)
    return None
