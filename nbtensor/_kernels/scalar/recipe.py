"""A computation of several stages over the same axes, such as softmax, in which folds feed later stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import Program
from nbtensor._runtime.jit import Function


class Stage(NamedTuple):
    """`work` applied to `operands`, which number the input arrays and then the results of earlier stages.

    Among a recipe's `stages`, a program reads only constants and earlier results, so like a fold it gives one
    value for each row.
    """

    work: Fold | Program
    operands: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.work.dtype if isinstance(self.work, Program) else self.work.finish.dtype  # type: ignore[union-attr]


class Recipe(NamedTuple):
    """The stages that run on each row, and the numbers of the operands that are `kept` as results.

    `last` is an elementwise program, which gives a result of the input's shape. `_ops/definition.py` builds
    recipes from expressions, which spares numbering the operands.
    """

    stages: tuple[Stage, ...]
    last: Stage | None = None
    kept: tuple[int, ...] = ()


def in_passes(
    reduce: Function,
    evaluate: Function,
    recipe: Recipe,
    arrays: Sequence[Any],
    axes: Shape,
    out: Any,
    parameters: Sequence[float],
) -> list[Any]:
    """Run each stage as one call of a target's `reduce` or `evaluate`, and return the kept results.

    `parameters` has one value for each stage. The result of `recipe.last` goes to `out`.
    """
    values = list(arrays)
    for (work, operands), parameter in zip(recipe.stages, parameters, strict=True):
        inputs = [values[k] for k in operands]
        values.append(
            reduce(work, inputs, axes, parameter) if isinstance(work, Fold) else evaluate(work, inputs)
        )
    if recipe.last is not None:
        evaluate(recipe.last.work, [values[k] for k in recipe.last.operands], out)
    return [values[k] for k in recipe.kept]
