"""The loop of `elementwise` as one op, in which each element iterates until its own condition is false.

The loop is differentiated in forward mode: tangents are carried along with its variables, so memory does not
grow with the iterations. They come from each op's own rule, since an elementwise op's VJP is also its JVP.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from nbtensor._graph.symbols import Equation, Kind, ScalarLoopBody
from nbtensor._kernels.scalar.program import cast
from nbtensor._ops.chain import chain
from nbtensor._tensor import Tensor


class _ObservedOp(NamedTuple):
    primitive: Primitive
    inputs: Sequence[Tensor]
    results: Sequence[Tensor]
    options: dict[str, Any]


class LoopBodyRecorder(Observer):
    """An observer that records a loop's body: the ops that depend on the placeholders in `variables`."""

    needs_every_op = False

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        self.variables: list[Tensor] = []
        self._ops: list[_ObservedOp] = []

    def variable(self, dtype: DType) -> Tensor:
        """Add a loop-carried variable, and return its placeholder. The first one is the loop's condition."""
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
            self._ops.append(_ObservedOp(primitive, inputs, out if primitive.results else [out], options))

    def run(
        self, initials: Sequence[Tensor], nexts: Sequence[Tensor], outer: Sequence[Observer]
    ) -> Sequence[Tensor]:
        """Apply the loop op, and return the final variables.

        Loop-invariant ops go to the `outer` observers.
        """
        inside, ops = set(self.variables), []
        for op in self._ops:
            if inside.isdisjoint(op.inputs):
                out = op.results if op.primitive.results else op.results[0]
                for observer in outer:
                    observer.on_op(op.primitive, out, op.inputs, op.options, None)
            else:
                inside.update(op.results)
                ops.append(op)
        captured = [
            *dict.fromkeys(x for x in (*(x for op in ops for x in op.inputs), *nexts) if x not in inside)
        ]
        registers = {
            x: k for k, x in enumerate([*self.variables, *captured, *(x for op in ops for x in op.results)])
        }
        equations = [
            Equation(
                primitive, options, tuple(registers[x] for x in inputs), _detail(inputs, results[0], options)
            )
            for primitive, inputs, results, options in ops
        ]
        body = ScalarLoopBody(tuple(equations), tuple(registers[x] for x in nexts))
        with observed_by(*outer):
            return apply_several(_LOOP, *initials, *captured, body=body, shape=self.shape)


def _detail(inputs: Sequence[Tensor], result: Tensor, options: dict[str, Any]) -> Any:
    if "loop" in options:
        return options["loop"].program.steps[0]
    return options.get("body") or cast(inputs[0].dtype, result.dtype).steps[0]


def _lowered(trace: Any, *inputs: Tensor, body: ScalarLoopBody, shape: Shape) -> list[Tensor]:
    symbols = [*map(trace.symbol_of, inputs)]
    finals = [
        trace.graph.interned(Kind.LOOP, shape, x.dtype, symbols, (body, k))
        for k, x in enumerate(inputs[: len(body.nexts)])
    ]
    return [*map(trace.tensor_for, finals)]


def loop_tangents(
    body: ScalarLoopBody, shape: Shape, inputs: Sequence[Tensor], seeds: Sequence[dict[int, Tensor]]
) -> list[dict[int, Tensor]]:
    """Return the final variables' tangents for each of `seeds`, which maps input positions to tangents."""
    count, device = len(body.nexts), inputs[0].device
    floats = [k for k in range(count) if dtypes.is_float(inputs[k].dtype)]
    extended, outer = LoopBodyRecorder(shape, device), observers()

    def zero(k: int) -> Tensor:
        return as_tensor(0.0, "backward", device, inputs[k].dtype)

    values = [*(extended.variable(x.dtype) for x in inputs[:count]), *inputs[count:]]
    tangents = [seed | {k: extended.variable(inputs[k].dtype) for k in floats} for seed in seeds]
    with observed_by(extended):
        for equation in body.equations:
            _apply_with_tangents(equation, values, tangents)
    initials = [*inputs[:count], *(seed[k] if k in seed else zero(k) for seed in seeds for k in floats)]
    nexts = [values[k] for k in body.nexts]
    nexts += [own[body.nexts[k]] if body.nexts[k] in own else zero(k) for own in tangents for k in floats]
    finals = iter(extended.run(initials, nexts, outer)[count:])
    return [{k: next(finals) for k in floats} for _ in seeds]


def _apply_with_tangents(
    equation: Equation, values: list[Tensor], tangents: Sequence[dict[int, Tensor]]
) -> None:
    """Apply `equation`. Append its results to `values`, and add their tangents to each dict of `tangents`."""
    primitive, options, registers, detail = equation
    inputs, first = [values[k] for k in registers], len(values)
    found: Any = (apply_several if primitive.results else apply)(primitive, *inputs, **options)
    values += found if primitive.results else [found]
    given = [{position: own[k] for position, k in enumerate(registers) if k in own} for own in tangents]
    if isinstance(detail, ScalarLoopBody):
        for own, final_tangents in zip(
            tangents, loop_tangents(detail, options["shape"], inputs, given), strict=True
        ):
            own |= {first + k: tangent for k, tangent in final_tangents.items()}
        return
    if not dtypes.is_float(found.dtype):
        return
    for own, input_tangents in zip(tangents, given, strict=True):
        parts = []
        for position, tangent in input_tangents.items():
            if (derivative := primitive.rules[position]) is not None:
                needed = [found if place is None else inputs[place] for _, place in derivative.saves]
                parts.append(derivative.rule(tangent.astype(found.dtype, copy=False), *needed))
        if parts:
            own[first] = sum(parts[1:], parts[0]).astype(found.dtype, copy=False)


def _rule(
    g: list[Tensor | None], inputs: list[Tensor], positions: Sequence[int], body: ScalarLoopBody, shape: Shape
) -> list[Tensor]:
    if tracing() is None:  # the trace that made the loop has been abandoned
        return Traced(_rule)(g, inputs, positions, body, shape)
    seeds = [{k: as_tensor(1.0, "backward", inputs[k].device, inputs[k].dtype)} for k in positions]
    parts = [
        [chain(cotangent, final_tangents[k]) for k, cotangent in enumerate(g) if cotangent is not None]
        for final_tangents in loop_tangents(body, shape, inputs, seeds)
    ]
    return [sum(rest, first) for first, *rest in parts]


_LOOP = Primitive("loop", lambda _, *inputs: None, _rule, results=..., lowering=_lowered, replays=False)
