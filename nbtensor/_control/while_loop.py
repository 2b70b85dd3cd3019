"""`while_loop`, whose gradient recomputes carries from checkpoints, as the trip count is not known ahead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nbtensor._base.dtypes import int64
from nbtensor._base.trees import leaves_of, rebuilt
from nbtensor._control.body import Body, ParameterSpec, attach, named, tracked_places
from nbtensor._control.carry import active_inputs, loop_body
from nbtensor._control.entry import as_predicate, require_function, tensors_of, traced, weak_leaves
from nbtensor._core.grad_mode import recording
from nbtensor._core.state import device_of
from nbtensor._core.tracing import tracing
from nbtensor._graph import loops
from nbtensor._graph.symbols import Symbol, changes_state
from nbtensor._ops.creation import zeros, zeros_like
from nbtensor._ops.selection import where
from nbtensor._tensor import Tensor

CHECKPOINTS = (48, 1024)  # the fewest slots, which are enough for 2**46 iterations, and the most
CHECKPOINT_BYTES = 1 << 17  # the memory budget for more slots than the fewest, which save recomputation


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Run ``carry = body(carry)`` while ``cond(carry)`` is true, as one compiled loop, and return the carry.

    Both functions are traced once, and the carry is as for `scan`. Gradients follow the iterations that
    ran. The backward pass reruns each iteration once, or in a long loop about ``log2(iterations) / 2`` times.

    Examples
    --------
    >>> def root(a):
    ...     return nbt.while_loop(lambda x: abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, a)
    >>> nbt.value_and_grad(root)(nbt.Tensor(4.0))
    (Tensor(2.), Tensor(0.25))
    """
    require_function(cond, "while_loop", "cond")
    require_function(body, "while_loop", "body")
    return traced(
        "while_loop", _add_while_loop, body, cond, tensors_of(init, "while_loop"), weak_leaves(init)
    )


def _add_while_loop(
    function: Callable[[Any], Any], condition: Callable[[Any], Any], init: Any, weak: Sequence[bool] = ()
) -> Any:
    """Add a while loop to the active trace. It also counts its iterations, which its derivatives need."""
    trace = tracing()
    body, firsts, captured = loop_body(
        "while_loop", lambda carry, _: (function(carry), ()), init, leaves_of(init), weak, (), "any number"
    )
    graph, count, device = trace.graph, len(firsts), device_of(firsts)
    with recording(False):
        test = Body(
            "while_loop",
            [*map(ParameterSpec.like, firsts)],
            lambda carry: [
                as_predicate(condition(rebuilt(init, carry)), "while_loop", "the condition", device)
            ],
            "at least once",
        )
    symbols, tested = ([*map(trace.symbol_of, x)] for x in ([*firsts, *captured], test.captured()))

    def step(state: list[Symbol]) -> list[Symbol]:
        carry = body.inline([*state[2:], *symbols[count:]])
        return [*test.inline([*carry, *tested]), graph.map_expression("x + 1", int64, state[1]), *carry]

    with named("while_loop"):
        start = *test.inline([*symbols[:count], *tested]), graph.number(0, int64, device)
        _, steps, *results = map(
            trace.tensor_for, loops.repeat(graph, [*start, *symbols[:count]], step, "any number")
        )
    active = active_inputs(body, count, tracked_places([*firsts, *captured]))
    attach(
        "while_loop",
        [x if k in active else None for k, x in enumerate(results)],
        [*firsts, *captured, steps],
        _WhileDerivatives(body, count),
    )
    return rebuilt(init, results)


class _WhileDerivatives:
    """The node saves the `count` leaves of the initial carry, what the body captures, and the trip count."""

    def __init__(self, body: Body, count: int) -> None:
        self.body, self.count, self.custom = body, count, body.custom

    def _parts(self, saved: list[Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor]:
        if any(map(changes_state, self.body.effects)):
            raise NotImplementedError(
                "while_loop: a body that draws random numbers has no derivative; use scan instead"
            )
        return saved[: self.count], saved[self.count : -1], saved[-1]

    def push_forward(self, tangents: dict[int, Tensor], saved: list[Tensor]) -> list[Tensor | None]:
        body, (firsts, captured, steps) = self.body, self._parts(saved)
        active = [k for k in sorted(active_inputs(body, self.count, tangents)) if k < self.count]

        def step(state: Any) -> Any:
            remaining, carry, carried_tangents = state
            found = body.push_forward([*carry, *captured], {}, tangents | carried_tangents)
            return remaining - 1, body([*carry, *captured]), {k: found[k] for k in carried_tangents}

        start = steps, firsts, {k: tangents[k] if k in tangents else zeros_like(firsts[k]) for k in active}
        return [*map(_add_while_loop(step, lambda state: state[0] > 0, start)[2].get, range(self.count))]

    def pull_back(
        self, g: list[Tensor | None], saved: list[Tensor], positions: Sequence[int]
    ) -> dict[int, Tensor]:
        """Reverse the loop by bisection checkpointing, with a stack of carries and their iteration numbers.

        Reversing an iteration needs its carry on top of the stack, so the loop is rerun from the latest
        checkpoint. On the way, every carry is pushed if all of them fit, and otherwise only the one that lies
        halfway.
        """
        body, count = self.body, self.count
        firsts, captured, steps = self._parts(saved)
        places, size = sorted(active_inputs(body, count, positions)), sum(x.nbytes for x in firsts)
        capacity = min(max(CHECKPOINT_BYTES // max(1, size), CHECKPOINTS[0]), CHECKPOINTS[1])

        def store_at(stack: list[Tensor], top: Tensor, items: Sequence[Tensor]) -> list[Tensor]:
            for part, x in zip(stack, items, strict=True):
                part[top] = x
            return stack

        def advance(item: list[Tensor]) -> list[Tensor]:
            return [item[0] + 1, *body([*item[1:], *captured])]

        def step_back(state: Any) -> Any:
            remaining, top, stack, totals = state

            def push(state: Any) -> Any:
                top, stack = state
                item = [part[top] for part in stack]
                stop = item[0] + where(remaining - item[0] <= capacity - top, 1, (remaining - item[0]) // 2)
                return top + 1, store_at(
                    stack, top + 1, _add_while_loop(advance, lambda item: item[0] < stop, item)
                )

            top, stack = _add_while_loop(
                push, lambda state: state[1][0][state[0]] < remaining - 1, (top, stack)
            )
            inputs = [*(part[top] for part in stack[1:]), *captured]
            starts = {k: totals[k] for k in places if k >= count}
            found = body.pull_back(inputs, {}, [totals.get(k) for k in range(count)], places, starts)
            return remaining - 1, top - 1, stack, dict(zip(places, found, strict=True))

        zero = zeros((), int64, device=steps.device)
        stack = [zeros((capacity, *x.shape), x.dtype, device=x.device) for x in (zero, *firsts)]
        totals = {k: g[k] if k < count and g[k] is not None else zeros_like(saved[k]) for k in places}
        start = steps, zero, store_at(stack, zero, [zero, *firsts]), totals
        return _add_while_loop(step_back, lambda state: state[0] > 0, start)[3]
