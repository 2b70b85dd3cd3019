"""The backward pass: from an output's cotangent to those of the tensors that it was computed from.

Within the pass, the cotangent of a complex `x + iy` is `dL/dx - i dL/dy`. A holomorphic op then has the rule
that it has for real numbers, with no conjugate. Users see the conjugate of that, so whatever takes a
gradient from them or hands one to them passes it through `conjugated`.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from nbtensor._base.quiet import silence
from nbtensor._core.grad_mode import recording
from nbtensor._core.mode import current_mode, set_mode
from nbtensor._core.node import Node
from nbtensor._core.observers import observed_by
from nbtensor._core.primitive import IndexedCotangent, ResultCotangent
from nbtensor._core.state import as_tensor, is_tracked
from nbtensor._core.storage import Saved, are_unchanged
from nbtensor._core.tracing import tracing
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.fused_rules import apply_fused_rule
from nbtensor._ops.join import concat
from nbtensor._reverse.cotangents import Cotangents, unbroadcast

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

# The positions of the inputs that need gradients, by whether each of two does. A look-up is quickest.
_POSITIONS: Any = (((), (1,)), ((0,), (0, 1)))


class Walk:
    """A backward pass over those of `nodes` that depend on `targets`. `nodes` are in topological order."""

    def __init__(self, nodes: Sequence[Node], targets: Collection[Node]) -> None:
        self.targets = targets
        self.edges: dict[Node, tuple[int, ...]] = {}  # for each of those, which inputs need gradients
        edges = self.edges
        for node in nodes:
            parents = node.parents
            if (count := len(parents)) == 2:
                needed = _POSITIONS[parents[0] in edges][parents[1] in edges]
            elif count == 1:
                needed = (0,) if parents[0] in edges else ()
            else:
                needed = tuple([k for k, parent in enumerate(parents) if parent in edges])
            if needed or node in targets:
                edges[node] = needed

    def check(self) -> None:
        """Raise if a rule needs a saved value that has been freed or overwritten."""
        postponed: list[Saved] = []
        for node, positions in self.edges.items():
            if node.saved:
                for saved in node.saved.values():
                    if type(saved) is not Saved or saved.overwritten or saved.fingerprint is not None:
                        node.check(positions, postponed)
                        break
            elif node.saved is None:
                node.check(positions)
        if postponed and not are_unchanged(postponed):
            for node, positions in self.edges.items():  # one at a time, to name the op
                node.check(positions)

    def run(
        self,
        seeds: dict[Node, Tensor],
        *,
        create_graph: bool = False,
        free: bool = False,
        skip_zeros: bool = False,
    ) -> dict[Node, Tensor]:
        """The cotangent of each target that the `seeds` reach, in memory that nothing else refers to.

        With `free`, saved values are released as the pass goes. With `skip_zeros`, a cotangent that is a
        single untracked zero is not propagated.
        """
        self.check()
        trace, observers, _ = current_mode()
        if trace is not None:
            with recording(create_graph), observed_by():
                return self._gradients(Cotangents(seeds), create_graph, free, False, observers)
        own = contextvars.copy_context()  # an interrupt cannot leave it in force, unlike `errstate`
        own.run(set_mode, (None, (), create_graph))
        own.run(silence)
        return own.run(self._gradients, Cotangents(seeds), create_graph, free, skip_zeros, observers)

    def _gradients(
        self, totals: Cotangents, tracked: bool, free: bool, skip_zeros: bool, observers: Sequence[Any]
    ) -> dict[Node, Tensor]:
        found, targets, arrays = {}, self.targets, totals.arrays
        cache: dict[Any, Any] = {}
        takes_arrays = not (tracked or observers or tracing())
        for node, positions in reversed(self.edges.items()):
            if node not in arrays and node not in totals:
                continue
            if node.hooks:
                totals.replace(node, _hooked(node, totals.whole(node)))
            if node in targets:
                total = totals.whole(node)
                found[node] = total.copy() if positions else totals.own(node)
            if positions and not (
                takes_arrays and totals.propagate_on_arrays(node, positions, cache, skip_zeros)
            ):
                total = totals.whole(node)
                if not (skip_zeros and is_zero(total)):
                    self._propagate(node, positions, totals, tracked, cache, observers)
            if free and node.saved:
                node.saved = None
        return found

    def _propagate(
        self,
        node: Any,
        positions: tuple[int, ...],
        totals: Cotangents,
        tracked: bool,
        cache: dict[Any, Any],
        observers: Sequence[Any],
    ) -> None:
        """Run the rules of `node` on its total, and add the results to those of its parents."""
        if node.primitive.consumes:
            totals.own(node, dense=True)
        total = totals.pop(node)
        owned = node in totals.owned and not observers
        is_exclusive = node.primitive.consumes or (owned and len(positions) == 1)
        if tracked or "loop" not in node.options or tracing() is not None:
            parts = node.pull_back(positions, total, tracked, cache, is_exclusive and not tracked)
        else:
            parts = [
                apply_fused_rule(node, position, total, cache, False, self._runs_no_user_code)
                for position in positions[:-1]
            ]
            may_overwrite = owned and all(part is not total for part in parts)
            parts.append(
                apply_fused_rule(node, positions[-1], total, cache, may_overwrite, self._runs_no_user_code)
            )
        for position, part in zip(positions, parts, strict=True):
            parent = node.parents[position]
            if type(part) is ResultCotangent:
                totals.add_result(parent, part)
                continue
            for observer in observers:
                observer.on_gradient(
                    node, _joined(total), part.values if type(part) is IndexedCotangent else part
                )
            if type(part) is IndexedCotangent:
                totals.add_part(*self._through_views(parent, part))
            else:
                part = unbroadcast(part, parent)
                same = part is total or (not tracked and node.primitive.view and _is_all_of(part, total))
                totals.add(parent, part, is_exclusive if same else part._storage is None)
                for observer in observers:  # infinities can cancel in the sum
                    observer.on_gradient(node, part, totals[parent])

    @functools.cached_property
    def _runs_no_user_code(self) -> bool:
        """Whether the pass calls no hook or custom rule, so that no saved value can change during it."""
        return not any(node.hooks or (node.primitive and not node.primitive.replays) for node in self.edges)

    def _through_views(self, node: Any, part: IndexedCotangent) -> tuple[Node, IndexedCotangent]:
        """Move `part` through views to their base, so that the views need no dense cotangents."""
        while node.primitive and node.primitive.one_to_one and node not in self.targets and not node.hooks:
            part = part._replace(steps=((node.primitive, node.options), *part.steps))
            node = node.parents[0]
        return node, part


def _joined(total: Any) -> Tensor:
    """For an observer, the cotangents of several results as one tensor."""
    return concat([g for g in total if g is not None], None) if type(total) is list else total


def _is_all_of(part: Tensor, total: Tensor) -> bool:
    """Whether `part` is a dense view that shows each element of `total` once."""
    shared = part._storage is not None and part._storage is total._storage
    return shared and part.size == total.size and part._array.flags.c_contiguous


def is_zero(total: Tensor) -> bool:
    return not isinstance(total, list) and total.size == 1 and not is_tracked(total) and not total


def _hooked(node: Node, total: Tensor) -> Tensor:
    for hook in list((node.hooks or {}).values()):
        given = conjugated(total).copy()
        result = hook(given)
        total = conjugated(given if result is None else as_tensor(result, "register_hook", node.device))
        if total.shape != node.shape:
            raise ValueError(
                f"register_hook: a hook returned shape {total.shape} for a gradient of {node.shape}"
            )
    return unbroadcast(total, node)
