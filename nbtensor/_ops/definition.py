"""The one definition of a reduction, as folds and scalar programs, that the CPU, CUDA and the compiler share.

A definition is a function from `Expr`s, which stand for the input arrays, to an `Expr`. The root mean square
would be::

    @Definition
    def _root_mean_square(x: Expr) -> Expr:
        squares = mapped("x * x", x, working=float64)
        return sum_of(squares, "math.sqrt(x / y)", dtypes.averaged(x.dtype), parameter=lambda count: count)

A trace adds each expression to its graph. For eager code the expressions become a `Recipe`: elementwise ones
are inlined into the folds that read them, so nothing of the input's size is stored but the result.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType, float32, float64, int64
from nbtensor._base.shapes import Shape
from nbtensor._core.state import as_tensor, wrap
from nbtensor._kernels import cpu
from nbtensor._kernels.scalar.fold import Fold, extreme_of, summing
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._kernels.scalar.recipe import Recipe, Stage

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

MAX_RECIPES = 256  # cached for one definition; an option such as the order of a norm can take any value

_dtype_of = operator.attrgetter("dtype")

FoldParameter: TypeAlias = Callable[[int], float]
"""Computes the `y` of a fold's last step from the number of elements that go into each result."""


@dataclasses.dataclass(frozen=True, eq=False)
class Expr:
    """A symbolic array. `work` is a fold or program of `operands`, a constant, or None for an input."""

    dtype: DType
    work: Fold | Program | float | None = None
    operands: tuple[Expr, ...] = ()
    parameter: FoldParameter | None = None
    gpu_fold: Fold | None = None  # a quicker form of `work` that only a GPU has

    @property
    def is_elementwise(self) -> bool:
        """Whether it has a value for each element of the inputs, rather than one for each reduced slice."""
        if isinstance(self.work, Program):
            return any(operand.is_elementwise for operand in self.operands)
        return self.work is None


def constant(value: float) -> Expr:
    """Return a float64 that is passed to the kernels when they run, so that a new value compiles nothing."""
    return Expr(float64, float(value))


def mapped(expression: str, *operands: Expr, dtype: DType = float64, working: DType | None = None) -> Expr:
    """Return a scalar `expression` in x, y, z and w, which are the `operands`.

    The operands are first cast to `working` if that is given, and the result is cast to `dtype`.
    """
    return Expr(dtype, formula(expression, tuple(x.dtype for x in operands), dtype, working), operands)


def converted(x: Expr, dtype: DType) -> Expr:
    """Return `x` cast to `dtype`."""
    return x if x.dtype == dtype else mapped("x", x, dtype=dtype)


def folded(fold: Fold, *operands: Expr, parameter: FoldParameter | None = None) -> Expr:
    """Return `fold` over each slice of `operands`. An "argmax" fold must be the whole of its definition."""
    return Expr(int64 if fold.finish is None else fold.finish.dtype, fold, operands, parameter)


def sum_of(
    terms: Expr, finish: str = "x", dtype: DType = float64, parameter: FoldParameter | None = None
) -> Expr:
    """Return the expression `finish`, where x is the double-precision sum of `terms`, and y the parameter."""
    wide = dtypes.promoted(terms.dtype, float64)
    widened = formula("x", (terms.dtype,), wide, wide)
    return folded(summing(widened, finish, dtype), terms, parameter=parameter)


def extremum_of(terms: Expr, largest: bool = True, finish: str | None = None) -> Expr:
    """Return the maximum or minimum of `terms`, which is NaN if any term is, passed as x through `finish`."""
    fold = extreme_of(Program((terms.dtype,)), largest)
    if finish is not None and fold.finish is not None:
        fold = fold._replace(finish=fold.finish.then(finish, terms.dtype))
    return folded(fold, terms)


def unchecked_maximum_of(terms: Expr) -> Expr:
    """Return the maximum of float `terms`, which is unspecified if one is NaN. That is quicker on a GPU."""
    float_maximum = Fold(Program((terms.dtype,)), "max", formula("x", (terms.dtype, float64), terms.dtype))
    return dataclasses.replace(extremum_of(terms), gpu_fold=float_maximum)


class Definition:
    """Decorates `function(*inputs, **options)`, whose options must be hashable.

    The function returns an `Expr`, which may be elementwise as for softmax, or a tuple of reduced ones.
    The inputs all have one shape. Reduced axes stay in the results, with size 1.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._expressions = functools.lru_cache(MAX_RECIPES)(self._expressions_for)
        self._compiled = functools.lru_cache(MAX_RECIPES)(self._compiled_for)

    def result_dtype(self, *inputs: DType, **options: Any) -> DType:
        dtype: DType = self._expressions(*inputs, **options)[1].dtype
        return dtype

    def run(
        self, kernels: Any, arrays: Sequence[Array], axes: Shape, out: Array | None = None, **options: Any
    ) -> Any:
        """Compute the result on a target. Reduced results need `arrays` that are not empty."""
        recipe, constants, parameters = self._compiled(kernels is cpu, *map(_dtype_of, arrays), **options)
        values = _parameter_values(parameters, arrays[0].shape, axes)
        results = kernels.recipe.run(recipe, [*arrays, *constants], axes, values, out)
        return results[0] if len(results) == 1 else results

    def run_on_cpu(
        self, arrays: Sequence[Array], axes: Shape, out: Array | None = None, **options: Any
    ) -> Any:
        """Compute the result on the CPU. A tuned kernel calls this for the cases that it does not take."""
        return self.run(cpu, arrays, axes, out, **options)

    def cpu_reducer(self, dtype: DType, axes: Shape, **options: Any) -> Callable[[Array], Array]:
        """Return `run_on_cpu` for one input, with its look-ups done now, which saves a microsecond a call."""
        recipe, constants, parameters = self._compiled(True, dtype, **options)
        fold = recipe.stages[0].work

        def run_stages(x: Array) -> Array:
            values = _parameter_values(parameters, x.shape, axes)
            return cpu.recipe.run(recipe, [x, *constants], axes, values, None)[0]

        def run_fold(x: Array) -> Array:
            value = parameters[0](math.prod([x.shape[axis] for axis in axes])) if parameters[0] else 0.0
            return cpu.reduce.reduce(fold, [x], axes, value)

        return run_fold if len(recipe.stages) == 1 and not constants else run_stages

    def lower(self, trace: Any, tensors: Sequence[Tensor], axes: Shape, **options: Any) -> Any:
        """Add the expressions to the graph of `trace`, and return the result as traced tensors."""
        inputs, result = self._expressions(*[x.dtype for x in tensors], **options)
        count = math.prod([tensors[0].shape[axis] for axis in axes])
        traced = dict(zip(inputs, tensors, strict=True))
        for x in _in_dependency_order(result):
            operands = [traced[operand] for operand in x.operands]
            if isinstance(x.work, Fold) and x.work.combine == "argmax":
                traced[x] = _lower_argmax(trace, trace.evaluate(x.work.terms, operands), axes)
            elif isinstance(x.work, Fold):
                traced[x] = trace.fold(x.work, operands, axes, x.parameter(count) if x.parameter else 0.0)
            elif isinstance(x.work, Program):
                traced[x] = trace.evaluate(x.work, operands)
            elif x.work is not None:
                traced[x] = as_tensor(x.work, "constant", tensors[0].device)
        return [traced[x] for x in result] if isinstance(result, tuple) else traced[result]

    def _expressions_for(self, *input_dtypes: DType, **options: Any) -> tuple[list[Expr], Any]:
        inputs = [Expr(dtype) for dtype in input_dtypes]
        return inputs, self.function(*inputs, **options)

    def _compiled_for(self, for_cpu: bool, *input_dtypes: DType, **options: Any) -> _BoundRecipe:
        return _as_recipe(*self._expressions(*input_dtypes, **options), for_cpu)


def _lower_argmax(trace: Any, keys: Tensor, axes: Shape) -> Tensor:
    """Find the first greatest of the integer `keys` by maxima, since a graph has no fold that gives an index.

    A key of up to 32 bits is packed into one integer with its index. A longer one takes a second pass.
    """
    slice_shape = tuple(n if k in axes else 1 for k, n in enumerate(keys.shape))
    indices = wrap(trace.iota(slice_shape, keys.device), keys.device)
    if keys.dtype.itemsize <= 4 and indices.size < 1 << 32:
        packed = formula("(x << 32) + (4294967295 - y)", (keys.dtype, int64), int64, int64)
        unpacked = formula("~x & 4294967295", (int64, float64), int64)
        return trace.fold(Fold(packed, "max", unpacked), [keys, indices], axes)
    greatest = Fold(Program((keys.dtype,)), "max", formula("x", (keys.dtype, float64), keys.dtype))
    best = trace.fold(greatest, [keys], axes)
    negated = formula(f"select(x == y, -z, {-(1 << 62)})", (keys.dtype, keys.dtype, int64), int64)
    first = Fold(negated, "max", formula("-x", (int64, float64), int64))
    return trace.fold(first, [keys, best, indices], axes)


class _BoundRecipe(NamedTuple):
    """A recipe, and the values that are passed to its kernels at run time."""

    recipe: Recipe
    constants: list[Array]  # the operands that follow the inputs
    parameters: list[FoldParameter | None]  # one for each stage


def _parameter_values(parameters: list[FoldParameter | None], shape: Shape, axes: Shape) -> list[float]:
    if not any(parameters):
        return [0.0] * len(parameters)
    count = math.prod([shape[axis] for axis in axes])
    return [parameter(count) if parameter else 0.0 for parameter in parameters]


def _in_dependency_order(results: Expr | tuple[Expr, ...]) -> list[Expr]:
    ordered: dict[Expr, None] = {}
    for x in results if isinstance(results, tuple) else (results,):
        ordered |= dict.fromkeys([*_in_dependency_order(x.operands), x])
    return list(ordered)


def _as_recipe(inputs: list[Expr], result: Expr | tuple[Expr, ...], for_cpu: bool) -> _BoundRecipe:
    """Make a stage of each fold, and of each program that has one value for a slice."""
    expressions = _in_dependency_order(result)
    constants = [x for x in expressions if isinstance(x.work, float)]
    staged = [x for x in expressions if x.operands and not x.is_elementwise]
    numbers = {x: k for k, x in enumerate([*inputs, *constants, *staged])}

    def stage_of(x: Expr) -> Stage:
        work = x.work if for_cpu or x.gpu_fold is None else x.gpu_fold
        assert isinstance(work, Fold | Program)
        if isinstance(work, Program):
            return Stage(*_inline(work, x.operands, numbers))
        terms, operands = _inline(work.terms, x.operands, numbers)
        return Stage(work._replace(terms=terms), operands)

    stages = tuple(map(stage_of, staged))
    if isinstance(result, tuple):
        recipe = Recipe(stages, kept=tuple(numbers[x] for x in result))
    elif result.is_elementwise:
        recipe = Recipe(stages, last=stage_of(result))
    else:
        recipe = Recipe(stages, kept=(numbers[result],))
    return _BoundRecipe(recipe, [np.array(x.work) for x in constants], [x.parameter for x in staged])


def _inline(
    program: Program, operands: tuple[Expr, ...], numbers: dict[Expr, int]
) -> tuple[Program, tuple[int, ...]]:
    """Inline the elementwise `operands` into `program`, so that it reads only expressions in `numbers`.

    Return the new program, and the numbers of its operands in ascending order, so an input comes first.
    """

    def stored_among(expressions: tuple[Expr, ...]) -> set[Expr]:
        return {y for x in expressions for y in ({x} if x in numbers else stored_among(x.operands))}

    stored = sorted(stored_among(operands), key=numbers.__getitem__)
    registers = {x: k for k, x in enumerate(stored)}
    steps = []

    def emit(work: Any, arguments: tuple[Expr, ...]) -> int:
        for x in arguments:
            if x not in registers:
                registers[x] = emit(x.work, x.operands)
        own = [registers[x] for x in arguments]
        for step in work.steps:
            steps.append(step._replace(registers=tuple(own[k] for k in step.registers)))
            own.append(len(stored) + len(steps) - 1)
        return own[-1]

    emit(program, operands)
    # A final cast to float64 becomes the dtype of the step before it. The GPU's online softmax matches its
    # terms only in that form.
    if len(steps) > 1:
        before, last = steps[-2:]
        is_cast = last.expression == "x" and last.registers == (len(stored) + len(steps) - 2,)
        if is_cast and last.dtype == float64 and before.dtype in (float32, float64):
            steps[-2:] = [before._replace(dtype=float64)]
    return Program(tuple(x.dtype for x in stored), tuple(steps)), tuple(numbers[x] for x in stored)
