"""A loop over scalars as one op, which each element runs until its own condition fails.

It is differentiated forward, with slopes that are carried along with its variables, so its length costs no
memory. The slopes come from each op's own rule: an elementwise op's serves a tangent as it does a gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._compile.fuse import Traced
from nbtensor._core.apply import apply, apply_several
from nbtensor._core.node import Node
from nbtensor._core.observers import Observer, observed_by, observers
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import as_tensor, wrap
from nbtensor._core.tracing import tracing
from nbtensor._graph.symbols import Equation, Kind, LoopBody
from nbtensor._kernels.scalar.program import cast
from nbtensor._ops.chain import chain
from nbtensor._tensor import Tensor


class Body(Observer):
    """An observer that gathers the ops which depend on the loop's `variables`. Those are placeholders."""

    needs_every_op = False

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        self.variables: list[Tensor] = []
        self._ops: list[tuple[Primitive, Sequence[Tensor], Sequence[Tensor], dict[str, Any]]] = []

    def variable(self, dtype: DType) -> Tensor:
        """The first is the condition."""
        trace: Any = tracing()
        self.variables.append(wrap(trace.empty(self.shape, dtype, self.device), self.device))
        return self.variables[-1]

    def on_op(
        self,
        primitive: Primitive,
        out: Any,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        node: Node | None,
    ) -> None:
        if not primitive.view:
            self._ops.append((primitive, inputs, out if primitive.results else [out], options))

    def run(
        self, firsts: Sequence[Tensor], nexts: Sequence[Tensor], outer: Sequence[Observer]
    ) -> Sequence[Tensor]:
        """The variables at the end. The ops that depend on none of them belong to the `outer` observers."""
        inside, ops = set(self.variables), []
        for op in self._ops:
            if inside.isdisjoint(op[1]):
                for observer in outer:
                    observer.on_op(op[0], op[2] if op[0].results else op[2][0], op[1], op[3], None)
            else:
                inside.update(op[2])
                ops.append(op)
        captured = [*dict.fromkeys(x for x in (*(x for op in ops for x in op[1]), *nexts) if x not in inside)]
        registers = {
            x: k for k, x in enumerate([*self.variables, *captured, *(x for op in ops for x in op[2])])
        }
        equations = [
            Equation(
                primitive, options, tuple(registers[x] for x in inputs), _detail(inputs, results[0], options)
            )
            for primitive, inputs, results, options in ops
        ]
        body = LoopBody(tuple(equations), tuple(registers[x] for x in nexts))
        with observed_by(*outer):
            return apply_several(_LOOP, *firsts, *captured, body=body, shape=self.shape)


def _detail(inputs: Sequence[Tensor], result: Tensor, options: dict[str, Any]) -> Any:
    if "loop" in options:
        return options["loop"].program.steps[0]
    return options.get("body") or cast(inputs[0].dtype, result.dtype).steps[0]


def _lowered(trace: Any, *inputs: Tensor, body: LoopBody, shape: Shape) -> list[Tensor]:
    symbols = [*map(trace.symbol_of, inputs)]
    finals = [
        trace.graph.shared(Kind.LOOP, shape, x.dtype, symbols, (body, k))
        for k, x in enumerate(inputs[: len(body.nexts)])
    ]
    return [*map(trace.tensor_for, finals)]


def slopes_of(
    body: LoopBody, shape: Shape, inputs: Sequence[Tensor], seeds: Sequence[dict[int, Tensor]]
) -> list[dict[int, Tensor]]:
    """For each of `seeds`, which are tangents of the inputs by position, those of the final variables."""
    count, device = len(body.nexts), inputs[0].device
    floats = [k for k in range(count) if dtypes.is_float(inputs[k].dtype)]
    longer, outer = Body(shape, device), observers()

    def zero(k: int) -> Tensor:
        return as_tensor(0.0, "backward", device, inputs[k].dtype)

    values = [*(longer.variable(x.dtype) for x in inputs[:count]), *inputs[count:]]
    tangents = [seed | {k: longer.variable(inputs[k].dtype) for k in floats} for seed in seeds]
    with observed_by(longer):
        for equation in body.equations:
            _push(equation, values, tangents)
    firsts = [*inputs[:count], *(seed[k] if k in seed else zero(k) for seed in seeds for k in floats)]
    nexts = [values[k] for k in body.nexts]
    nexts += [own[body.nexts[k]] if body.nexts[k] in own else zero(k) for own in tangents for k in floats]
    finals = iter(longer.run(firsts, nexts, outer)[count:])
    return [{k: next(finals) for k in floats} for _ in seeds]


def _push(equation: Equation, values: list[Tensor], tangents: Sequence[dict[int, Tensor]]) -> None:
    """Add the results of `equation` to `values`, and their tangents to each of `tangents`."""
    primitive, options, registers, detail = equation
    inputs, first = [values[k] for k in registers], len(values)
    found: Any = (apply_several if primitive.results else apply)(primitive, *inputs, **options)
    values += found if primitive.results else [found]
    given = [{position: own[k] for position, k in enumerate(registers) if k in own} for own in tangents]
    if isinstance(detail, LoopBody):
        for own, slopes in zip(tangents, slopes_of(detail, options["shape"], inputs, given), strict=True):
            own |= {first + k: slope for k, slope in slopes.items()}
        return
    for own, pushes in zip(tangents, given, strict=True) if dtypes.is_float(found.dtype) else ():
        parts = []
        for position, tangent in pushes.items():
            if (derivative := primitive.rules[position]) is not None:
                needed = [found if place is None else inputs[place] for _, place in derivative.saves]
                parts.append(derivative.rule(tangent.astype(found.dtype, copy=False), *needed))
        if parts:
            own[first] = sum(parts[1:], parts[0]).astype(found.dtype, copy=False)


def _rule(
    g: list[Tensor | None], inputs: list[Tensor], positions: Sequence[int], body: LoopBody, shape: Shape
) -> list[Tensor]:
    if tracing() is None:  # the trace that made the loop has been abandoned
        return Traced(_rule)(g, inputs, positions, body, shape)
    seeds = [{k: as_tensor(1.0, "backward", inputs[k].device, inputs[k].dtype)} for k in positions]
    parts = [
        [chain(pull, slopes[k]) for k, pull in enumerate(g) if pull is not None]
        for slopes in slopes_of(body, shape, inputs, seeds)
    ]
    return [sum(rest, first) for first, *rest in parts]


_LOOP = Primitive("loop", lambda _, *inputs: None, _rule, results=..., lowering=_lowered, replays=False)
