"""Work of several stages over the same axes, such as softmax: folds whose results feed later ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import Program
from nbtensor._runtime.jit import Function


class Stage(NamedTuple):
    """`work` on `operands`, which count through the arrays and then the results of the earlier stages.

    A program here takes constants and results only, so it too gives one value for each row.
    """

    work: Fold | Program
    operands: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.work.dtype if isinstance(self.work, Program) else self.work.finish.dtype  # type: ignore[union-attr]


class Recipe(NamedTuple):
    """The operands numbered in `kept` are returned. `last` is a program over every element."""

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
    """Run each stage by itself, on a target's `reduce` and `evaluate`. There is a parameter for each."""
    values = list(arrays)
    for (work, operands), parameter in zip(recipe.stages, parameters, strict=True):
        inputs = [values[k] for k in operands]
        values.append(
            reduce(work, inputs, axes, parameter) if isinstance(work, Fold) else evaluate(work, inputs)
        )
    if recipe.last is not None:
        evaluate(recipe.last.work, [values[k] for k in recipe.last.operands], out)
    return [values[k] for k in recipe.kept]
