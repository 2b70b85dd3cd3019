"""Symbols that run as one kernel. To the graph, each output is one op, which saves only its inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base.dtypes import Array
from nbtensor._core.apply import noted
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import is_tracked, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._fusion.lowering import is_folded_last, lowered, space_of
from nbtensor._fusion.symbols import Kind, Symbol, reached, structure_of
from nbtensor._kernels.cpu import tuning

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

launches: ContextVar[list[Any] | None] = ContextVar("nbtensor_launches", default=None)  # for `explain`


def repeated_axes(x: Tensor) -> tuple[bool, ...]:
    return tuple([not stride for stride in x._data.strides])


class Region:
    """Call it with a tensor for each of `inputs`, of the shape and `repeated_axes` that it is for."""

    def __init__(
        self,
        inputs: list[Symbol],
        repeated: Sequence[tuple[bool, ...]],
        symbols: list[Symbol],
        outputs: list[Symbol],
    ) -> None:
        self.inputs, self.outputs, self.space = inputs, outputs, space_of(outputs[0])
        self.names = [x.name for x in symbols if x.name]
        self.is_elementwise = all(x.kind in (Kind.MAP, Kind.FINAL) for x in symbols)
        self.gradients: dict[Hashable, Any] = {}  # the tapes that `derivatives` has recorded
        self.runner = kernels_for(inputs[0].device).nest.Runner(lowered(inputs, repeated, outputs))
        carriers = [set(reached(out, set(inputs))) for out in outputs]
        self._carriers = [[x in found for x in inputs] for found in carriers]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        device, results = self.inputs[0].device, []
        primitive = _FUSED_ELEMENTWISE if self.is_elementwise else _FUSED
        for number, array in enumerate(self.compute([x._data for x in tensors])):
            pairs = zip(tensors, self._carriers[number], strict=True)
            inputs = [x if carries or not is_tracked(x) else x.detach() for x, carries in pairs]
            results.append(noted(primitive, wrap(array, device), inputs, {"region": self, "number": number}))
        return results

    def compute(self, arrays: Sequence[Array]) -> list[Array]:
        kernels, found = kernels_for(self.inputs[0].device), self.runner(arrays)
        if (log := launches.get()) is not None:
            log.append(self)
        return [_finished(kernels, array, symbol) for array, symbol in zip(found, self.outputs, strict=True)]


def _finished(kernels: Any, found: Array, symbol: Symbol) -> Array:
    if is_folded_last(symbol) and (fold := symbol.detail[0]).combine == "max":
        found = kernels.elementwise.evaluate(fold.finish, [found, np.array(0.0)])
    return kernels.nest.dense(found, symbol.dtype).reshape(symbol.shape)


def _rule(
    g: Tensor, inputs: list[Tensor], positions: tuple[int, ...], region: Region, number: int
) -> list[Tensor]:
    from nbtensor._fusion.derivatives import gradients  # which traces, and so makes regions

    return gradients(region, number, g, inputs, positions)


def _tangent(given: dict[int, Tensor], named: Callable[[str], Any]) -> Tensor:
    from nbtensor._fusion.derivatives import tangent

    return tangent(named("region"), named("number"), given, named("inputs"))


def _forward(_: Any, *inputs: Array, region: Region, number: int) -> Array:
    return region.compute(inputs)[number]


_FUSED = Primitive("fused", _forward, _rule)
_FUSED_ELEMENTWISE = Primitive("fused", _forward, _rule, tangent=_tangent)


class _Request(tuple[Hashable, ...]):
    """Equal to another if their regions would be."""

    parts: tuple[Any, ...]


@tuning.planner
def _shared(request: _Request) -> Region:
    return Region(*request.parts)


def region_for(
    inputs: list[Symbol], tensors: Sequence[Tensor], symbols: list[Symbol], outputs: list[Symbol]
) -> Region:
    """A function that is traced at every call still lowers each of its regions once."""
    repeated = [*map(repeated_axes, tensors)]
    request = _Request((structure_of(inputs, symbols, outputs), *repeated))
    request.parts = inputs, repeated, symbols, outputs
    return _shared(request)
