"""The library's elementwise ops and their derivative rules, as steps on scalars.

A function of tensors runs once on empty placeholders, and the ops that it calls are recorded. So a loop has
the same arithmetic and the same derivative rules as the rest of the library.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.dtypes import DType
from nbtensor._core.observers import observed_by
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import wrap
from nbtensor._core.tracing import traced_by
from nbtensor._ops.chain import flat
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.fused_rules import OpRecorder
from nbtensor._ops.selection import where
from nbtensor._ops.signatures import common


class Formula(NamedTuple):
    """An elementwise op for certain dtypes, with facts from its record. `expression` is in x, y and z."""

    name: str
    expression: str
    primitive: Primitive | None = None
    ufunc: Callable[..., Any] | None = None
    cheap: bool = False
    unvectorized: str | None = None

    def has_derivative(self, position: int) -> bool:
        """Return whether the derivative with respect to this operand may be nonzero."""
        if self.primitive is None:
            return True
        return (derivative := self.primitive.rules[position]) is not None and derivative.rule is not flat


CAST = Formula("cast", "x", cheap=True)


class FormulaStep(NamedTuple):
    formula: Formula
    registers: tuple[int, ...]
    operand_dtypes: tuple[DType, ...]
    dtype: DType


class FormulaSteps(NamedTuple):
    """A straight-line program. Its registers are the arguments, the constants, and then one for each step."""

    constants: tuple[Any, ...]
    steps: tuple[FormulaStep, ...]
    result: int


@functools.cache
def steps_of(function: Callable[..., Any], dtypes: tuple[DType, ...]) -> FormulaSteps:
    """Return the steps that `function` performs on scalars of these dtypes."""
    recorder = OpRecorder()
    with traced_by(None), observed_by(recorder):
        arguments = [wrap(np.ones(0, dtype)) for dtype in dtypes]
        result = function(*arguments)
    produced = [op.result for op in recorder.ops]
    known = {*arguments, *produced}
    constants = [*dict.fromkeys(x for op in recorder.ops for x in op.inputs if x not in known)]
    registers = {x: k for k, x in enumerate([*arguments, *constants, *produced])}
    steps = [_step(op, tuple(registers[x] for x in op.inputs)) for op in recorder.ops]
    return FormulaSteps(tuple(x._array[()] for x in constants), tuple(steps), registers[result])


def _step(op: Any, registers: tuple[int, ...]) -> FormulaStep:
    if op.loop is None:
        if op.primitive.name != "copy":  # which is also the primitive of a cast
            raise TypeError(f"{op.primitive.name} cannot be compiled into a loop")
        return FormulaStep(CAST, registers, (op.inputs[0].dtype,), op.result.dtype)
    if not op.loop.compiles:
        raise TypeError(f"{op.primitive.name} cannot be compiled into a loop")
    step, record = op.loop.program.steps[0], op.loop.op
    formula = Formula(
        record.name, step.expression, op.primitive, op.loop.ufunc, record.cheap, record.unvectorized
    )
    return FormulaStep(formula, registers, step.operand_dtypes, step.dtype)


def rule_of(formula: Formula, position: int, operands: Sequence[Any], out: Any) -> tuple[Any, list[Any]]:
    """Return the derivative rule for one operand, and its arguments after the cotangent."""
    derivative: Any = formula.primitive and formula.primitive.rules[position]
    if derivative is None:
        return _unchanged, []
    return derivative.rule, [out if place is None else operands[place] for _, place in derivative.saves]


def _unchanged(g: Any) -> Any:
    return g


def _choice(
    name: str, expression: str | dict[str, str], second: Callable[[Any, Any], Any]
) -> Callable[..., Any]:
    """Return the op that selects y where `second` holds, and else x. Only that operand gets a gradient."""
    return Elementwise(
        name,
        expression,
        lambda x, y: np.where(second(x, y), y, x),
        lambda g, x, y: where(second(x, y), 0, g),
        lambda g, x, y: where(second(x, y), g, 0),
        signature=common,
        cheap=True,
    )


_SMALLER, _LARGER = "select(y < x, y, x)", "select(y > x, y, x)"

# Python's `min` and `max`, and one step of NumPy's reductions, which propagate NaN.
smaller = _choice("min", _SMALLER, lambda x, y: y < x)
larger = _choice("max", _LARGER, lambda x, y: y > x)
nan_smaller = _choice(
    "nan_min", {"f": "extreme(x, y, 'minimum')", "": _SMALLER}, lambda x, y: (y < x) | (y != y)
)
nan_larger = _choice(
    "nan_max", {"f": "extreme(x, y, 'maximum')", "": _LARGER}, lambda x, y: (y > x) | (y != y)
)

# An addition within a long sum, whose terms the compiler may add in any order, and so vectorize.
# It is not `cheap`: recomputed, it could give other bits, and the sweeps could take different branches.
unordered_add = Elementwise(
    "add", {"f": "add_in_any_order(x, y)", "": "x + y"}, np.add, _unchanged, _unchanged, operator=operator.add
)
