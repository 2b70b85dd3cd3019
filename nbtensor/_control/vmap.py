"""`vmap`, whose gradient is the `vmap` of the function's gradient, summed for tensors that examples share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.trees import broadcast_prefix, leaves_of, paths_of, rebuilt
from nbtensor._control.body import Body, ParameterSpec, attach, named, tracked_places
from nbtensor._control.entry import require_function, tensors_of, traced
from nbtensor._core.state import as_tensor, device_of
from nbtensor._core.tracing import tracing
from nbtensor._graph.batching import Batcher
from nbtensor._graph.symbols import Kind, Symbol
from nbtensor._ops.views import moveaxis
from nbtensor._tensor import Tensor


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Return the function that applies `f` to each example along an axis, and stacks the results.

    `f` is traced once, for one example, and each of its ops is then made to work on all of them together.

    Parameters
    ----------
    f
        A function of tensors, which may be nested in lists, tuples and dicts. It may not write to them.
    in_axes
        The batch axis, or None for an argument that all examples share. Give one for all positional
        arguments, or a tuple with an entry for each, nested like that argument. Keyword arguments use axis 0.
    out_axes
        Where the batch axis goes in the result. None is for a part that is the same for all examples.

    Examples
    --------
    >>> slopes = nbt.vmap(nbt.grad(lambda w, x: (w * x).sum() ** 2), in_axes=(None, 0))
    >>> slopes(nbt.Tensor([1.0, 1.0]), nbt.Tensor([[1.0, 0.0], [1.0, 2.0]]))
    Tensor([[ 2.,  0.],
            [ 6., 12.]])
    """
    require_function(f, "vmap", "f")

    @functools.wraps(f, updated=())
    def batched(*arguments: Any, **options: Any) -> Any:
        tree = arguments, options
        axes = [*broadcast_prefix(arguments, in_axes, "vmap: in_axes"), *[0] * len(leaves_of(options))]
        names = [
            f"argument {path[1:].replace(']', '', 1)}" for path in (*paths_of(arguments), *paths_of(options))
        ]
        leaves, sizes = leaves_of(tree), dict[str, int]()
        for k, (name, axis) in enumerate(zip(names, axes, strict=True)):
            if axis is not None or isinstance(leaves[k], np.ndarray):
                leaves[k] = as_tensor(leaves[k], "vmap", device_of(leaves))
            if axis is not None:
                axes[k] = shapes.as_axis(axis, leaves[k].ndim, f"vmap, for {name}")
                sizes[name] = leaves[k].shape[axes[k]]
        if not sizes:
            raise ValueError(
                "vmap: in_axes gives no argument an axis to map over; at least one needs an integer"
            )
        (first, size), *others = sizes.items()
        for name, other in others:
            if other != size:
                raise ValueError(
                    f"vmap: {first} has {size} examples, but {name} has {other}; they must agree"
                )
        return traced("vmap", _over_axes, f, rebuilt(tree, leaves), tuple(axes), out_axes, size)

    return batched


def _over_axes(f: Callable[..., Any], tree: Any, axes: Sequence[int | None], out_axes: Any, size: int) -> Any:
    leaves = leaves_of(tree)

    def of_example(example: dict[int, Tensor]) -> Any:
        arguments, options = rebuilt(tree, [example.get(k, leaf) for k, leaf in enumerate(leaves)])
        return f(*arguments, **options)

    stacks = {
        k: moveaxis(leaves[k], axis, 0) if axis else leaves[k]
        for k, axis in enumerate(axes)
        if axis is not None
    }
    result, varies = _batched(of_example, stacks, size)
    outputs, wanted = leaves_of(result), broadcast_prefix(result, out_axes, "vmap: out_axes")
    for k, (path, axis) in enumerate(zip(paths_of(result), wanted, strict=True)):
        if axis is not None:
            place = shapes.as_axis(axis, outputs[k].ndim, f"vmap, for result{path}")
            outputs[k] = moveaxis(outputs[k], 0, place) if place else outputs[k]
        elif varies[k] or not size:
            cause = "that depends on the example" if varies[k] else "there is no example to take it from"
            raise ValueError(f"vmap: out_axes is None for result{path}, but {cause}; give it an axis")
        else:
            outputs[k] = outputs[k][0]
    return rebuilt(result, outputs)


def over_examples(f: Callable[[Any], Any], stacks: Any, size: int) -> Any:
    """In the active trace, apply `f` to each example of `stacks`, a tree with leading batch axes."""
    return _batched(f, stacks, size)[0]


def _batched(f: Callable[[Any], Any], stacks: Any, size: int) -> tuple[Any, list[bool]]:
    """Return the result of `over_examples`, and which of its leaves depend on the example."""
    trace, leaves, template = tracing(), leaves_of(stacks), []

    def function(example: list[Tensor]) -> list[Tensor]:
        template.append(tensors_of(f(rebuilt(stacks, example)), "vmap", example))
        return leaves_of(template[0])

    body = Body("vmap", [ParameterSpec.like(x, 1) for x in leaves], function, "at least once")
    inputs, count = [*leaves, *body.captured()], len(leaves)
    tracked = tracked_places(inputs)
    residuals = body.residuals(lambda x: x.kind in (Kind.RESULT, Kind.MATMUL)) if tracked else []
    given = {x: (trace.symbol_of(inputs[k]), k < count) for k, x in enumerate(body.symbols)}
    with named("vmap"):
        batcher = Batcher(trace.graph, size)
        outputs = batcher.run([*body.results, *residuals], given, body.effects)
        tensors, total = [trace.tensor_for(batcher.with_batch_axis(x)) for x in outputs], len(body.results)

    chosen = [
        x if is_reached else None for x, is_reached in zip(tensors, body.reached(tracked), strict=False)
    ]
    attach("vmap", chosen, [*inputs, *tensors[total:]], _VmapDerivatives(body, residuals, count, size))
    return rebuilt(template[0], tensors[:total]), [x.is_batched for x in outputs]


class _VmapDerivatives:
    """The node saves the `count` batched inputs, then what the body captures, then each residual, batched."""

    def __init__(self, body: Body, residuals: list[Symbol], count: int, size: int) -> None:
        self.body, self.residuals, self.count, self.size = body, residuals, count, size
        self.custom = body.custom

    def pull_back(
        self, g: list[Tensor | None], saved: list[Tensor], positions: Sequence[int]
    ) -> dict[int, Tensor]:
        parts = self._each(lambda inputs, kept, g: self.body.pull_back(inputs, kept, g, positions), saved, g)
        return {k: x if k < self.count else x.sum(0) for k, x in zip(positions, parts, strict=True)}

    def push_forward(self, tangents: dict[int, Tensor], saved: list[Tensor]) -> list[Tensor | None]:
        stacks = {k: x for k, x in tangents.items() if k < self.count}
        return self._each(
            lambda inputs, kept, own: self.body.push_forward(inputs, kept, tangents | own), saved, stacks
        )

    def _each(self, function: Callable[..., Any], saved: list[Tensor], more: Any) -> Any:
        """Batch `function`, which takes one example's inputs, its residuals, and its slice of `more`."""
        split = len(saved) - len(self.residuals)

        def of_example(x: Any) -> Any:
            return function(
                [*x[0], *saved[self.count : split]], dict(zip(self.residuals, x[1], strict=True)), x[2]
            )

        return over_examples(of_example, (saved[: self.count], saved[split:], more), self.size)
