"""The gradient of a region, as more symbols: each op's own rule, traced.

Nothing that the region computed is stored, so the backward kernel computes again what it needs. A loop is
differentiated forward, with slopes that are carried along with its variables, so its length costs no memory.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nbtensor._base import dtypes
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.state import as_tensor, storage_of
from nbtensor._core.tracing import traced_by
from nbtensor._fusion.region import Region, repeated_axes
from nbtensor._fusion.symbols import Kind, Loop, Symbol, reached
from nbtensor._fusion.tracer import Tracer
from nbtensor._ops.chain import chain
from nbtensor._ops.views import permute_dims
from nbtensor._tensor import Tensor


def gradients(
    region: Region, number: int, g: Tensor, inputs: list[Tensor], positions: tuple[int, ...]
) -> list[Tensor]:
    """Of the inputs at `positions`, given that of output `number`."""
    wanted = [region.inputs[k] for k in positions]
    found = _traced(
        region,
        (number, positions),
        [g],
        inputs,
        lambda rules: rules.pulled_back(region.outputs[number], g, wanted),
    )
    if len(set(found)) < len(found):  # so that the walk adds into none of them
        for x in found:
            storage_of(x)
    return found


def tangent(region: Region, number: int, given: dict[int, Tensor], inputs: list[Tensor]) -> Tensor:
    """Of output `number` of an elementwise region, for those `given` of its inputs. It may be smaller."""
    own = {region.inputs[k]: x.detach() for k, x in given.items()}  # two inputs may have one tangent

    def derive(rules: _Rules) -> list[Tensor]:
        output, slopes = region.outputs[number], dict(own)
        rules.push([x for x in reached(output, region.inputs) if x not in region.inputs], slopes)
        return [slopes[output] if output in slopes else as_tensor(0.0, "jvp", output.device, output.dtype)]

    return _traced(region, ("forward", number, *given), [*own.values()], inputs, derive)[0]


def _traced(
    region: Region,
    purpose: Hashable,
    weights: list[Tensor],
    inputs: list[Tensor],
    derive: Callable[[_Rules], list[Tensor]],
) -> list[Tensor]:
    """What `derive` makes of `weights` and the region's `inputs`, from a tape if there is one."""
    key = purpose, is_recording(), *map(repeated_axes, (*weights, *inputs))
    if key in region.gradients:
        return region.gradients[key].replay([*weights, *inputs])
    tracer = Tracer([*weights, *inputs])
    for symbol, x in zip(region.inputs, inputs, strict=True):
        tracer.bind(symbol, x)
    with traced_by(tracer):
        found = derive(_Rules(tracer))
        tracer.realize(found)
    tracer.tape.finish(found)
    if not tracer.tape.spoiled:
        region.gradients[key] = tracer.tape
    return found


class _Rules:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._slopes: dict[tuple[Any, ...], dict[tuple[int, Symbol], Symbol]] = {}

    def pulled_back(self, output: Symbol, g: Tensor, wanted: list[Symbol]) -> list[Tensor]:
        given = set(self.tracer.values)
        leading, totals = dict.fromkeys(wanted), {output: g}
        for x in reached(output, given):
            if x not in given and any(x.inputs[k] in leading for k in x.carriers()):
                leading[x] = None
        for x in (x for x in reversed(leading) if x not in given):
            positions = [k for k in x.carriers() if x.inputs[k] in leading]
            for k, part in zip(
                positions, self._parts(x, positions, [totals[x]] * len(positions)), strict=True
            ):
                source, part = x.inputs[k], _conformed(part, x.inputs[k])
                totals[source] = totals[source] + part if source in totals else part
        return [totals[x] for x in wanted]

    def push(self, symbols: Sequence[Symbol], slopes: dict[Symbol, Tensor]) -> None:
        """Add to `slopes` those of `symbols`, which are elementwise and have their inputs first."""
        for x in symbols:
            if positions := [k for k in x.carriers() if x.inputs[k] in slopes]:
                pushes = [slopes[x.inputs[k]].astype(x.dtype, copy=False) for k in positions]
                first, *more = pushes if x.kind is Kind.VIEW else self._parts(x, positions, pushes)
                slopes[x] = sum(more, first).astype(x.dtype, copy=False)

    def _parts(self, x: Symbol, positions: Sequence[int], pulls: Sequence[Tensor]) -> list[Tensor]:
        """Each of `pulls` times the slope of `x` by the input at that position."""
        if x.kind is Kind.VIEW:
            return [_unviewed(pulls[0], x)]
        if x.kind is not Kind.FINAL:
            return [self._by_rule(x, k, pull) for k, pull in zip(positions, pulls, strict=True)]
        (loop, number), sources = x.detail, [x.inputs[k] for k in positions]
        if (key := (loop, *sources)) not in self._slopes:
            self._slopes[key] = self._with_slopes(loop, sources)
        slopes = [self._tensor(self._slopes[key][number, source]) for source in sources]
        return [*map(chain, pulls, slopes)]

    def _by_rule(self, x: Symbol, position: int, pull: Tensor) -> Tensor:
        assert x.primitive is not None
        rule, needs, saves = x.primitive.rules[position]  # type: ignore[misc]
        known = {name: self._tensor(x.inputs[k] if isinstance(k, int) else x) for name, k in saves}
        arguments = x.options | {"shapes": [source.shape for source in x.inputs]} | known
        return rule(pull, *(arguments[name] for name in needs))

    def _with_slopes(self, loop: Loop, sources: list[Symbol]) -> dict[tuple[int, Symbol], Symbol]:
        """The last value of each float variable's slope by each source, from one longer loop."""
        floats = [k for k, x in enumerate(loop.carried) if dtypes.is_float(x.dtype)]
        carried, firsts, nexts = list(loop.carried), list(loop.firsts), list(loop.nexts)

        def number(value: bool, like: Symbol) -> Tensor:
            return as_tensor(float(value), "backward", like.device, like.dtype)

        for source in sources:
            own = {
                x: Symbol(Kind.CARRIED, x.shape, x.dtype, x.device, within=x.within)
                for x in (loop.carried[k] for k in floats)
            }
            slopes = {source: number(True, source)} | {x: self._tensor(slope) for x, slope in own.items()}
            self.push(loop.body, slopes)
            carried += own.values()
            for k in floats:
                firsts.append(self.tracer.symbol_of(number(loop.firsts[k] is source, loop.carried[k])))
                last = slopes[loop.nexts[k]] if loop.nexts[k] in slopes else number(False, loop.carried[k])
                nexts.append(self.tracer.symbol_of(last))
        finals = Loop(loop.token, carried, firsts, nexts).finals(is_recording())[len(loop.carried) :]
        return dict(zip([(k, source) for source in sources for k in floats], finals, strict=True))

    def _tensor(self, symbol: Symbol) -> Tensor:
        known = self.tracer.values.get(symbol)
        return self.tracer.tensor_for(symbol) if known is None else known


def _unviewed(g: Tensor, view: Symbol) -> Tensor:
    places = [place for place in view.detail if place is not None]
    others = [axis for axis in range(g.ndim) if axis not in places]
    repeats = tuple(axis for axis in others if g.shape[axis] > 1)
    return permute_dims(g.sum(repeats, keepdims=True) if repeats else g, places + others).reshape(
        view.inputs[0].shape
    )


def _conformed(part: Tensor, x: Symbol) -> Tensor:
    """With the shape and dtype of `x`."""
    extra = part.ndim - len(x.shape)
    repeats = tuple(
        k for k, size in enumerate(part.shape) if size > 1 and (k < extra or x.shape[k - extra] == 1)
    )
    part = part.sum(repeats, keepdims=True) if repeats else part
    return (part if part.shape == x.shape else part.reshape(x.shape)).astype(x.dtype, copy=False)
