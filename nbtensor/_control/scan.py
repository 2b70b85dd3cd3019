"""`scan`. Its gradient is another scan, in the opposite direction, over the carries that the first saved."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor._base import shapes
from nbtensor._base.trees import leaves_of, mapped, paths_of, rebuilt
from nbtensor._control.body import Body, ParameterSpec, attach, is_expensive, named, tracked_places
from nbtensor._control.carry import active_inputs, loop_body
from nbtensor._control.entry import require_function, tensors_of, traced, weak_leaves
from nbtensor._core.tracing import tracing
from nbtensor._graph import loops
from nbtensor._graph.symbols import Kind, Symbol
from nbtensor._kernels.scalar.nest import is_transcendental
from nbtensor._ops.creation import zeros_like
from nbtensor._ops.join import concat
from nbtensor._tensor import Tensor

# Up to this many elements, a costly value is saved at each iteration for the gradient, not recomputed.
MAX_STACKED = 1 << 8


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    checkpoint: bool = False,
) -> tuple[Any, Any]:
    """Run ``carry, y = f(carry, x)`` for each `x` along the first axis of `xs`, as one compiled loop.

    Returns the last carry, and the values of `y` stacked. `f` is traced once, so it cannot branch on a value
    in Python. It may capture tensors, and they get gradients.

    Parameters
    ----------
    f
        It must return a carry with the structure, shapes and dtypes of the one that it gets. It may write to
        that carry, which is its own copy.
    init, xs
        Tensors, arrays or numbers, alone or in nested lists, tuples and dicts. None has no leaves.
    length
        The number of steps, which is needed if `xs` has no leaves.
    reverse
        Go from the last `x` to the first. The stacks keep the order of `xs`.
    checkpoint
        Recompute the steps once in the gradient, which then stores about ``2 * sqrt(length)`` carries instead
        of all of them.

    Examples
    --------
    >>> nbt.scan(lambda total, x: (total + x, total * x), 0.0, nbt.Tensor([1.0, 2.0, 3.0]))
    (Tensor(6.), Tensor([0., 2., 9.]))
    """
    require_function(f, "scan", "f")
    weak, init, xs = weak_leaves(init), tensors_of(init, "scan", xs), tensors_of(xs, "scan", init)
    length = _length(xs, length)
    return traced("scan", _in_segments if checkpoint else add_scan, f, init, xs, length, bool(reverse), weak)


def _length(xs: Any, length: int | None) -> int:
    lengths = {} if length is None else {"length": shapes.as_int(length, "length", "scan")}
    for path, x in zip(paths_of(xs), leaves_of(xs), strict=True):
        if not x.ndim:
            raise ValueError(f"scan: xs{path} has no axis to scan over; let f capture it instead")
        lengths[f"xs{path}"] = len(x)
    if not lengths:
        raise ValueError("scan: the number of steps is unknown, since xs has no tensors; pass xs or length")
    (first, steps), *others = lengths.items()
    for name, other in others:
        if other != steps:
            raise ValueError(f"scan: {first} gives {steps} steps, but {name} gives {other}; they must agree")
    if steps < 0:
        raise ValueError(f"scan: length must be 0 or more, not {steps}")
    return steps


def add_scan(
    f: Callable[..., Any], init: Any, xs: Any, length: int, reverse: bool, weak: Sequence[bool] = ()
) -> tuple[Any, Any]:
    """Add a scan to the active trace. The leaves of `init` and `xs` must be tensors already."""
    stacks, template = leaves_of(xs), list[Any]()

    def step(carry: Any, slices: list[Tensor]) -> tuple[Any, list[Tensor]]:
        pair = f(carry, rebuilt(xs, slices))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            given = f"{len(pair)} values" if isinstance(pair, tuple | list) else type(pair).__name__
            raise TypeError(f"scan: f must return the pair (carry, y), not {given}; y may be None")
        template[:] = [tensors_of(pair[1], "scan", carry)]
        return pair[0], leaves_of(template[0])

    slices = [ParameterSpec.like(x, 1) for x in stacks]
    runs: loops.TripCount = "at least once" if length else "at most once"
    body, firsts, captured = loop_body("scan", step, init, leaves_of(init), weak, slices, runs)
    results = _Scan(body, len(firsts), len(stacks), length, reverse).run([*firsts, *stacks, *captured])
    return rebuilt(init, results[: len(firsts)]), rebuilt(template[0], results[len(firsts) :])


def _in_segments(
    f: Callable[..., Any], init: Any, xs: Any, length: int, reverse: bool, weak: Sequence[bool]
) -> tuple[Any, Any]:
    """Checkpoint a scan as a scan of scans, whose gradient reruns each inner one. Leftover steps go first."""
    size = max(1, math.isqrt(length))
    count, spare = divmod(length, size)
    first, rest = (
        (slice(length - spare, None), slice(length - spare))
        if reverse
        else (slice(spare), slice(spare, None))
    )
    carry, head = add_scan(f, init, mapped(lambda x: x[first], xs), spare, reverse, weak)
    segments = mapped(lambda x: x[rest].reshape(count, size, *x.shape[1:]), xs)
    carry, ys = add_scan(
        lambda carry, x: add_scan(f, carry, x, size, reverse), carry, segments, count, reverse
    )
    pairs = zip(leaves_of(head), (y.reshape(count * size, *y.shape[2:]) for y in leaves_of(ys)), strict=True)
    return carry, rebuilt(
        ys, [concat(pair[::-1] if reverse else pair) if spare else pair[1] for pair in pairs]
    )


def _is_worth_stacking(x: Symbol) -> bool:
    """Whether `x` is costly to recompute, and small enough to save at every iteration."""
    return x.size <= MAX_STACKED and (
        x.kind is Kind.FOLD or (x.kind is Kind.MAP and is_transcendental(x.detail))
    )


class _Scan:
    """A traced scan and its derivatives. Its inputs are the initial carry, `xs`, and what the body captures.

    The results of its node are the final carry, the stacked outputs, and the history: the carry before each
    iteration. The gradient reads the history, so a higher derivative needs it to be a result too.
    """

    def __init__(self, body: Body, count: int, stacks: int, length: int, reverse: bool) -> None:
        self.body, self.length, self.reverse = body, length, reverse
        self.count = count  # leaves in the carry
        self.own = count + stacks  # inputs before the captured ones
        self.residuals: list[Symbol] = []
        self.custom = body.custom

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        trace, body, count, own = tracing(), self.body, self.count, self.own
        symbols, is_tracked = [*map(trace.symbol_of, inputs)], bool(tracked_places(inputs))
        if is_tracked:  # residuals that the gradient turns out not to read are pruned later
            self.residuals = body.residuals(
                lambda x: is_expensive(x) or _is_worth_stacking(x), _is_worth_stacking
            )

        def step(given: list[Symbol]) -> list[Symbol]:
            return body.inline([*given, *symbols[own:]], self.residuals)

        with named("scan"):
            outputs = loops.scan(
                trace.graph, self.length, symbols[:count], symbols[count:own], step,
                [*body.results[count:], *self.residuals], self.reverse, is_tracked,
            )  # fmt: skip
        tensors, total = [*map(trace.tensor_for, outputs)], len(body.results)
        history = tensors[count : 2 * count] if is_tracked else []
        del tensors[count : count + len(history)]
        self._attach([*tensors[:total], *[None] * count], [*inputs, *history, *tensors[total:]], len(inputs))
        return tensors[:total]

    def _attach(self, results: Sequence[Tensor | None], saved: list[Tensor], inputs: int) -> None:
        """Record the scan's node. `saved` has this many `inputs`, and then the history and the residuals."""
        active = active_inputs(self.body, self.count, tracked_places(saved[:inputs]))
        carried = [k in active for k in range(self.count)]
        flags = [*carried, *self.body.reached(active)[self.count :], *carried]
        chosen = [x if is_active else None for x, is_active in zip(results, flags, strict=True)]
        attach("scan", chosen, saved, self)

    def _steps(
        self, saved: list[Tensor]
    ) -> tuple[Any, Callable[[Any], tuple[list[Tensor], dict[Symbol, Tensor]]]]:
        """Return the stacks that a derivative scans over, and a function that unpacks one slice of them.

        That function returns the inputs and the residuals of the slice's iteration.
        """
        count, split = self.count, len(saved) - self.count - len(self.residuals)
        history, captured = [x.detach() for x in saved[split : split + count]], saved[self.own : split]
        self._attach([*[None] * len(self.body.results), *history], saved, split)
        stacks = [*history, *saved[count : self.own]], saved[split + count :]
        return stacks, lambda x: ([*x[0], *captured], dict(zip(self.residuals, x[1], strict=True)))

    def push_forward(self, tangents: dict[int, Tensor], saved: list[Tensor]) -> list[Tensor | None]:
        (stacks, unpack), count = self._steps(saved), self.count
        active = active_inputs(self.body, count, tangents)
        firsts = {
            k: tangents[k] if k in tangents else zeros_like(saved[k]) for k in sorted(active) if k < count
        }

        def step(carry: dict[int, Tensor], x: Any) -> tuple[dict[int, Tensor], Any]:
            found = self.body.push_forward(*unpack(x[0]), tangents | carry | x[1])
            return {k: found[k] for k in carry}, (found[count:], carry)

        sliced = {k: x for k, x in tangents.items() if count <= k < self.own}
        last, (ys, history) = add_scan(step, firsts, (stacks, sliced), self.length, self.reverse)
        return [*map(last.get, range(count)), *ys, *map(history.get, range(count))]

    def pull_back(
        self, g: list[Tensor | None], saved: list[Tensor], positions: Sequence[int]
    ) -> dict[int, Tensor]:
        """Scan backward, carrying the carry's cotangents and the running gradients of captured tensors."""
        body, count, own, total = self.body, self.count, self.own, len(self.body.results)
        stacks, unpack = self._steps(saved)
        places = sorted(active_inputs(body, count, positions))
        carried, sliced = [k for k in places if k < count], [k for k in places if count <= k < own]
        firsts = {
            k: g[k] if k < count and g[k] is not None else zeros_like(saved[k])
            for k in places
            if k not in sliced
        }

        def step(totals: dict[int, Tensor], x: Any) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
            given, step_cotangents = x
            cotangents = [*(totals.get(k) for k in range(count)), *step_cotangents[: total - count]]
            starts = {k: totals[k] for k in places if k >= own}
            starts |= {
                k: cotangent for k in carried if (cotangent := step_cotangents[total - count + k]) is not None
            }
            found = dict(zip(places, body.pull_back(*unpack(given), cotangents, places, starts), strict=True))
            return {k: found[k] for k in totals}, {k: found[k] for k in sliced}

        totals, ys = add_scan(step, firsts, (stacks, g[count:]), self.length, not self.reverse)
        return totals | ys
