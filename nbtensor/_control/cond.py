"""`cond`. Its gradient is another `cond`, so the branch that was not taken plays no part in it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor._base.dtypes import bool_
from nbtensor._base.trees import leaves_of, mapped, rebuilt
from nbtensor._control.body import Body, ParameterSpec, attach, named, tracked_places
from nbtensor._control.entry import (
    DtypeChanged,
    as_predicate,
    cast_weak,
    matching_leaves,
    require_function,
    tensors_of,
    weak_leaves,
)
from nbtensor._core.state import device_of
from nbtensor._core.tracing import tracing, tracing_with
from nbtensor._graph import loops
from nbtensor._graph.symbols import Symbol
from nbtensor._ops.conversion import copy
from nbtensor._ops.creation import zeros_like
from nbtensor._tensor import Tensor


def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """Return ``if_true(*operands)`` if `pred` is true, and else ``if_false(*operands)``.

    Unlike Python's ``if``, it works on traced values, and unlike `where`, it runs just one branch. The other
    branch raises nothing, and puts no NaN into a gradient. Within a trace, both branches must return the same
    structure, shapes and dtypes, and may not write to the operands. The results never alias the operands.

    Examples
    --------
    >>> slope = nbt.fuse(nbt.grad(lambda x: nbt.cond(x > 0, nbt.sqrt, lambda x: -x, x)))
    >>> slope(nbt.Tensor(4.0)), slope(nbt.Tensor(-4.0))
    (Tensor(0.25), Tensor(-1.))
    """
    require_function(if_true, "cond", "if_true")
    require_function(if_false, "cond", "if_false")
    operands = tensors_of(operands, "cond", pred)
    flag = as_predicate(pred, "cond", "pred", device_of(leaves_of(operands)))
    if not isinstance(pred, Tensor) or tracing_with(flag, *leaves_of(operands)) is None:
        return mapped(copy, tensors_of((if_true if pred else if_false)(*operands), "cond", flag))
    return _traced_cond(flag, if_true, if_false, operands)


def _traced_cond(
    flag: Tensor, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any
) -> Any:
    """Trace both branches, again if a Python number from the first must take its dtype from the second."""
    trace, leaves, seen = tracing(), leaves_of(operands), dict[str, Any]()
    parameters = [*map(ParameterSpec.like, leaves)]

    def first(tensors: list[Tensor]) -> list[Tensor]:
        result = if_true(*rebuilt(operands, tensors))
        seen["weak"], seen["tree"] = weak_leaves(result), tensors_of(result, "cond", flag)
        kinds = seen.get("dtypes") or [x.dtype for x in leaves_of(seen["tree"])]
        return [cast_weak(x, dtype, "cond") for x, dtype in zip(leaves_of(seen["tree"]), kinds, strict=True)]

    def second(tensors: list[Tensor]) -> list[Tensor]:
        templates = [trace.tensor_for(trace.graph.empty_like(x)) for x in yes.results]
        result, ends = if_false(*rebuilt(operands, tensors)), ("if true", "if false")
        return matching_leaves(seen["tree"], templates, result, seen["weak"], "cond", "result", ends)

    while True:
        yes = Body("cond", parameters, first, "at most once")
        try:
            no = Body("cond", parameters, second, "at most once")
            break
        except DtypeChanged as change:
            seen["dtypes"] = change.dtypes
    return rebuilt(seen["tree"], _Cond(yes, no, len(leaves)).run(flag, leaves))


class _Cond:
    """A traced `cond`, as two loops that each run at most once, and its derivatives.

    Its node saves the operands, what each branch captures, the residuals of each branch, and the predicate.
    """

    def __init__(self, yes: Body, no: Body, count: int) -> None:
        self.bodies, self.count = (yes, no), count
        self.custom = yes.custom + no.custom
        self.residuals = [body.residuals(lambda _: False) for body in self.bodies]
        self.places: list[list[int]] = []  # where the inputs of each branch are among the saved tensors

    def run(self, flag: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        trace, kept = tracing(), list[Symbol]()
        graph, inputs = trace.graph, list(inputs)
        for captured in (body.captured() for body in self.bodies):
            self.places.append([*range(self.count), *range(len(inputs), len(inputs) + len(captured))])
            inputs += captured
        symbols, taken = [*map(trace.symbol_of, inputs)], trace.symbol_of(flag)
        outputs = [graph.empty_like(x) for x in self.bodies[0].results]
        for body, places, residuals in zip(self.bodies, self.places, self.residuals, strict=True):

            def step(
                _: Any, body: Body = body, places: list[int] = places, more: Any = residuals
            ) -> list[Symbol]:
                return [
                    graph.number(False, bool_, flag.device),
                    *body.inline([symbols[k] for k in places], more),
                ]

            with named("cond"):
                unset = [graph.empty_like(x) for x in residuals]
                _, *after = loops.repeat(graph, [taken, *outputs, *unset], step, "at most once")
                outputs, kept = after[: len(outputs)], kept + after[len(outputs) :]
                taken = graph.map_expression("not x", bool_, taken)
        results, tracked = [*map(trace.tensor_for, outputs)], tracked_places(inputs)
        reached = [
            body.reached([k for k, place in enumerate(places) if place in tracked])
            for body, places in zip(self.bodies, self.places, strict=True)
        ]
        chosen = [x if any(flags) else None for x, *flags in zip(results, *reached, strict=True)]
        saved = [*inputs, *map(trace.tensor_for, kept), flag]
        attach("cond", chosen, saved, self)
        return results

    def pull_back(
        self, g: list[Tensor | None], saved: list[Tensor], positions: Sequence[int]
    ) -> dict[int, Tensor]:
        def branch(body: Body, places: list[int], *given: Any) -> dict[int, Tensor]:
            wanted = [k for k, place in enumerate(places) if place in positions]
            gradients = zip(wanted, body.pull_back(*given, g, wanted), strict=True)  # type: ignore[call-arg]
            return {k: zeros_like(saved[k]) for k in positions} | {places[k]: x for k, x in gradients}

        return self._either(branch, saved)

    def push_forward(self, tangents: dict[int, Tensor], saved: list[Tensor]) -> list[Tensor | None]:
        def branch(body: Body, places: list[int], *given: Any) -> list[Tensor]:
            seeds = {k: tangents[place] for k, place in enumerate(places) if place in tangents}
            return body.push_forward(*given, seeds)  # type: ignore[call-arg]

        return self._either(branch, saved)

    def _either(self, branch: Callable[..., Any], saved: list[Tensor]) -> Any:
        """Trace a `cond` on the saved predicate, which calls `branch(body, places, inputs, residuals)`."""
        symbols = [x for residuals in self.residuals for x in residuals]
        values = dict(zip(symbols, saved[-1 - len(symbols) : -1], strict=True))
        yes, no = (
            functools.partial(branch, body, places, [saved[k] for k in places], values)
            for body, places in zip(self.bodies, self.places, strict=True)
        )
        return _traced_cond(saved[-1], yes, no, ())
