"""The derivative rule of an elementwise op as one scalar program, for when no graph of it is needed.

The rule runs once on empty placeholder tensors, and the elementwise ops that it calls are fused. Large
arrays then pass through memory once, and small ones skip the bookkeeping of each op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import ndarray

from nbtensor._base.dtypes import Array, DType
from nbtensor._core.observers import Observer, observed_by
from nbtensor._core.primitive import Primitive, Rule
from nbtensor._core.state import alias, wrap
from nbtensor._core.storage import Storage
from nbtensor._core.targets import kernels_for
from nbtensor._kernels.scalar.program import Program

if TYPE_CHECKING:
    from nbtensor._core.node import Node
    from nbtensor._tensor import Tensor


@dataclass(frozen=True, slots=True)
class FusedRule:
    """A rule as a program over the cotangent and the saved values in `needs`. An identity has no steps."""

    needs: tuple[str, ...]
    program: Program
    constants: list[Array]  # the program's last inputs
    on_numpy: Callable[..., Array] | None  # takes the constants as default arguments
    unmasked: Callable[..., Array] | None  # a faster `on_numpy`, which gives the same result or NaN


def fused_rule(node: Node, position: int) -> FusedRule | None:
    """Return the fused rule for one input of an elementwise op, or None if it calls other kinds of op."""
    loop, (rule, needs, saves) = node.options["loop"], node.rules[position]
    if position not in loop.fused:
        dtypes = [node.dtype if place is None else loop.program.inputs[place] for _, place in saves]
        loop.fused[position] = _fuse(rule, needs, [node.dtype, *dtypes])
    return loop.fused[position]


def rules_on_arrays(node: Any, positions: tuple[int, ...]) -> Callable[..., Any] | None:
    """Return the rules at `positions` as one function `(cotangent, saved, cache)` on NumPy's values.

    That function returns a cotangent for each position. It tries plain multiplication first, and on NaN
    computes again with zero masking. The result is None if a rule needs a kernel or changes the dtype.
    """
    loop, lines, results = node.options["loop"], [], []
    if positions in loop.fused:
        return loop.fused[positions]
    needs: dict[str, None] = {}
    scope: dict[str, Any] = {"has_nan": _has_nan, "ndarray": ndarray}
    for k in positions:
        fused = fused_rule(node, k)
        if (
            fused is None
            or fused.on_numpy is None
            or not fused.program.dtype == node.dtype == loop.program.inputs[k]
        ):
            return loop.fused.setdefault(positions, None)
        results.append(f"part{k}" if fused.program.steps else "g")
        if fused.program.steps:
            scope[f"unmasked{k}"], scope[f"masked{k}"] = fused.unmasked or fused.on_numpy, fused.on_numpy
            arguments = ", ".join(["g", *(f"saved_{name}" for name in fused.needs)])
            needs.update(dict.fromkeys(fused.needs))
            lines.append(f"part{k} = unmasked{k}({arguments})")
            if fused.unmasked:
                lines.append(f"if has_nan(part{k}): part{k} = masked{k}({arguments})")
    loads = [f"saved_{name} = saved[{name!r}].load(cache)" for name in needs]
    if needs:  # arithmetic on scalars is several times faster than on 0-d arrays
        loads.append(f"if type(g) is not ndarray: {'; '.join(f'saved_{x} = saved_{x}[()]' for x in needs)}")
    exec(
        "\n    ".join(["def rules(g, saved, cache):", *loads, *lines, f"return {', '.join(results)},"]), scope
    )
    return loop.fused.setdefault(positions, scope["rules"])


def _has_nan(x: Any) -> bool:
    """Test for NaN by `argmax`, which stops at one, and takes a third of the time of `isnan` and `any`."""
    if type(x) is ndarray:
        x = x.item(x.argmax()) if x.size else 0
    return x != x


def apply_fused_rule(
    node: Any,
    position: int,
    g: Tensor,
    cache: dict[Any, Any],
    may_overwrite: bool = False,
    may_alias: bool = False,
) -> Tensor:
    """Apply the rule for one input of an elementwise op to `g`, in one pass over memory if possible.

    With `may_overwrite`, the result may reuse the memory of `g`. With `may_alias`, it may be a saved value.
    """
    fused = fused_rule(node, position)
    if fused is None or not fused.program.steps or any(step.ufunc for step in fused.program.steps):
        return node.pull_back([position], g, False, cache)[0]
    arrays = [g._array, *[node.saved[name].load(cache) for name in fused.needs], *fused.constants]
    if (
        may_alias
        and fused.program.steps[0].expression == "chain(x, y)"
        and _is_times_one(fused.program, arrays)
    ):
        return alias(arrays[1], Storage(), g.device)
    out = g._array if may_overwrite and fused.program.dtype == g.dtype else None
    return wrap(
        kernels_for(g.device).elementwise.compute(fused.program, fused.on_numpy, arrays, g.size, out),
        g.device,
    )


def _is_times_one(program: Program, arrays: list[Array]) -> bool:
    """Return whether the cotangent is a broadcast 1, as below a final sum, so the product is a no-op."""
    if len(program.steps) > 1 or len(arrays) != 2 or type(g := arrays[0]) is not np.ndarray:
        return False
    alike = (g.shape, program.dtype) == (arrays[1].shape, arrays[1].dtype)
    return alike and g.size > 1 and not any(g.strides) and g.flat[0] == 1


class RecordedOp(NamedTuple):
    primitive: Primitive
    result: Tensor
    inputs: Sequence[Tensor]
    loop: Any  # None unless the op is elementwise


class OpRecorder(Observer):
    """An observer that lists the ops which run while it is active."""

    def __init__(self) -> None:
        self.ops: list[RecordedOp] = []

    def on_op(
        self,
        primitive: Primitive,
        out: Tensor,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        node: Node | None,
    ) -> None:
        self.ops.append(RecordedOp(primitive, out, inputs, options.get("loop")))


def _fuse(rule: Rule, needs: tuple[str, ...], dtypes: list[DType]) -> FusedRule | None:
    arguments, recorder = [wrap(np.ones(0, dtype)) for dtype in dtypes], OpRecorder()
    with observed_by(recorder):
        result = rule(*arguments)
    produced = [op.result for op in recorder.ops]
    if (produced or arguments)[-1] is not result or not all(
        op.loop and op.loop.compiles for op in recorder.ops
    ):
        return None
    known = {*arguments, *produced}
    constants = list(dict.fromkeys(x for op in recorder.ops for x in op.inputs if x not in known))
    registers = {x: k for k, x in enumerate(arguments + constants + produced)}
    steps = [
        loop.program.steps[0]._replace(registers=tuple(registers[x] for x in inputs))
        for _, _, inputs, loop in recorder.ops
    ]
    program = Program(tuple(x.dtype for x in arguments + constants), tuple(steps))
    values, loops = [x._array for x in constants], [op.loop for op in recorder.ops]
    if not all(loop.ufunc for loop in loops):
        return FusedRule(needs, program, values, None, None)
    masked = [loop.on_scalars or loop.ufunc for loop in loops]
    quick = [loop.unmasked or ufunc for loop, ufunc in zip(loops, masked, strict=True)]
    unmasked = None if quick == masked else _numpy_function(program, quick, values)
    return FusedRule(needs, program, values, _numpy_function(program, masked, values), unmasked)


def _numpy_function(program: Program, ufuncs: list[Any], constants: list[Array]) -> Callable[..., Array]:
    """Generate the function that calls one of `ufuncs` for each step of the program."""
    count = len(program.inputs)
    if len(ufuncs) == 1 and not constants and program.steps[0].registers == tuple(range(count)):
        return ufuncs[0]
    lines = [f"def chained({', '.join(f'v{k}' for k in range(count))}):"]
    for k, step in enumerate(program.steps):
        call = f"ufunc{k}({', '.join(f'v{register}' for register in step.registers)})"
        lines.append(f"v{count + k} = {call}")
    scope: dict[str, Any] = {f"ufunc{k}": ufunc for k, ufunc in enumerate(ufuncs)}
    exec("\n    ".join([*lines, f"return {program.result}"]), scope)
    scope["chained"].__defaults__ = tuple(constant[()] for constant in constants)
    return scope["chained"]
