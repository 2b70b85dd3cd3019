"""The straight-line scalar program from which each target generates its loops.

An eager op is a program of one step. Registers are numbered: the inputs, and then one for each step.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.dtypes import DType, float32, is_float, is_half, uint8, uint16
from nbtensor._kernels.scalar.scope import scalar_scope
from nbtensor._runtime.jit import Function, jitable

OPERAND_NAMES = "xyzw"
_EVERY_NAME = (*OPERAND_NAMES, *(f"x{k}" for k in range(4, 12)))


class Shortcut(NamedTuple):
    """A faster expression, and the condition under which it gives the same result."""

    expression: str
    condition: str
    required: bool = False  # the full expression cannot be vectorized, so fused kernels use this too


class ScalarStep(NamedTuple):
    """An `expression` in x, y, z and w, which are the `registers` converted to `operand_dtypes`."""

    expression: str
    registers: tuple[int, ...]
    operand_dtypes: tuple[DType, ...]
    dtype: DType
    shortcut: Shortcut | None = None
    ufunc: str | None = None  # the name of a NumPy ufunc whose loop is faster on the CPU


class Program(NamedTuple):
    """Steps over inputs of these dtypes. The result is the last register. Halves are held as float32."""

    inputs: tuple[DType, ...]
    steps: tuple[ScalarStep, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.steps[-1].dtype if self.steps else self.inputs[-1]

    @property
    def result(self) -> str:
        """The variable in which `statements` leaves the result."""
        return f"v{len(self.inputs) + len(self.steps) - 1}"

    def then(self, expression: str, dtype: DType, working: DType | None = None) -> Program:
        """Return this program followed by `expression`, in which x is its result as `working`."""
        step = ScalarStep(
            expression, (len(self.inputs) + len(self.steps) - 1,), (working or self.dtype,), dtype
        )
        return Program(self.inputs, (*self.steps, step))

    def statements(self, shortcuts: bool = False) -> list[str]:
        """Return Python source that computes the result from the variables v0, v1 and so on.

        With `shortcuts`, the source uses them, and clears the variable `valid` where one does not apply.
        """
        dtypes = [*self.inputs, *(step.dtype for step in self.steps)]
        lines = []
        for target, step in enumerate(self.steps, len(self.inputs)):
            for name, register, dtype in zip(_EVERY_NAME, step.registers, step.operand_dtypes, strict=False):
                lines.append(f"{name} = {_conversion_source(f'v{register}', dtypes[register], dtype)}")
            expression = step.expression
            if shortcuts and step.shortcut:
                expression = step.shortcut.expression
                lines.append(f"valid &= {step.shortcut.condition}")
            if target < len(dtypes) - 1 or not is_half(step.dtype):  # a final half is rounded by its store
                expression = _rounding_source(expression, step.dtype)
            lines.append(f"v{target} = {expression}")
        return lines


@functools.cache
def formula(
    expression: str, inputs: tuple[DType, ...], dtype: DType, working: DType | None = None
) -> Program:
    """Return the program of one step, on inputs that are converted to `working` if that is given."""
    operands = inputs if working is None else (working,) * len(inputs)
    return Program(inputs, (ScalarStep(expression, tuple(range(len(inputs))), operands, dtype),))


@functools.cache
def named_formula(expression: str, dtype: DType, /, **inputs: DType) -> Program:
    """Return a `formula` whose inputs go by these names, for when x, y, z and w are too few."""
    return formula(
        renamed(expression, dict(zip(inputs, _EVERY_NAME, strict=False))), tuple(inputs.values()), dtype
    )


def step_source(
    step: ScalarStep, operands: Sequence[tuple[str, DType]], shortcut: bool
) -> tuple[str, str | None]:
    """Return source for `step` applied to these expressions, and for the condition of any shortcut."""
    triples = zip(_EVERY_NAME, operands, step.operand_dtypes, strict=False)
    names = {name: _conversion_source(source, dtype, wanted) for name, (source, dtype), wanted in triples}
    expression, condition = step.shortcut[:2] if shortcut and step.shortcut else (step.expression, None)
    source = _rounding_source(renamed(expression, names), step.dtype)
    return source, None if condition is None else renamed(condition, names)


def renamed(expression: str, names: dict[str, str]) -> str:
    """Replace whole names in an expression, but not attributes."""
    return re.sub(r"(?<!\.)\b\w+", lambda word: names.get(word[0], word[0]), expression)


def _rounding_source(expression: str, dtype: DType) -> str:
    """Return source that converts to `dtype`, which also undoes the widening of Numba's typing rules."""
    return loaded(dtype, stored(dtype, expression)) if is_half(dtype) else f"np.{dtype.name}({expression})"


def cast(source: DType, target: DType) -> Program:
    """Return the program that converts `source` to `target`."""
    exact = float32 if source.itemsize <= 2 else None  # a wider type must round to a half in one step
    return formula("x", (source,), target, exact if is_half(target) else target)


def in_memory(dtype: DType) -> DType:
    """Return the type in which `dtype` is stored. A bool is a byte, which is true if it is not zero."""
    return uint8 if dtype.kind == "b" else uint16 if is_half(dtype) else dtype


def loaded(dtype: DType, element: str) -> str:
    """Return source that converts `element` from its stored type to its type in registers."""
    if is_half(dtype):
        return f"from_{dtype.name}({element})"
    return f"{element} != 0" if dtype.kind == "b" else element


def stored(dtype: DType, value: str) -> str:
    """Return source that converts `value` to the type in which it is stored."""
    return f"to_{dtype.name}({value})" if is_half(dtype) else value


def define(signature: str, body: Sequence[str], **names: Any) -> Any:
    """Build a function from a signature and lines, with all the scalar maths and `names` in scope."""
    scope: dict[str, Any] = {"__name__": __name__, "np": np, "math": math} | scalar_scope() | names
    exec(source := "\n    ".join([f"def {signature}:", *body]), scope)
    function = scope[signature.partition("(")[0]]
    function.source = source
    return function


@functools.cache
def scalar_function(program: Program) -> Function:
    """Return `program` as a function for a kernel to call. It takes and returns stored types."""
    names = [f"a{k}" for k in range(len(program.inputs))]
    body = [f"v{k} = {loaded(dtype, names[k])}" for k, dtype in enumerate(program.inputs)]
    body += [*program.statements(), f"return {stored(program.dtype, program.result)}"]
    return jitable(define(f"convert({', '.join(names)})", body))


def _conversion_source(variable: str, source: DType, target: DType) -> str:
    """Return source that converts `variable` from one dtype to another, as `astype` would."""
    if source == target:
        return variable
    if source.kind == "c" and target.kind not in "bc":
        raise TypeError(
            f"converting {source} to {target} would discard the imaginary part; take its real part first"
        )
    if is_half(target):
        return loaded(target, stored(target, variable))
    if is_float(source) and target.kind in "iu":  # through a wider signed type, so that it wraps
        if target == np.uint64:
            return f"select({variable} < 0, np.uint64(np.int64({variable})), np.uint64({variable}))"
        variable = f"np.{'int32' if np.can_cast(target, np.int32) else 'int64'}({variable})"
    return f"np.{target.name}({variable})"
