"""Generating the one Python function that a cache hit runs.

That function checks the guards, calls the compiled program, wraps its arrays as tensors, attaches their
backward pass, and rebuilds the structure that the traced function returned. `guard_code` writes its first
lines, and `results` most of its last.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base.devices import CPU
from nbtensor._base.windows import Window
from nbtensor._compile.backward import CompiledBackward, independent_groups, require_separable
from nbtensor._compile.code_analysis import Origin
from nbtensor._compile.guard_code import CacheMiss
from nbtensor._compile.guard_loops import reroll
from nbtensor._compile.guards import Guards
from nbtensor._compile.overlap import overlap_test
from nbtensor._compile.program import CompiledProgram, sources_and_updates
from nbtensor._compile.purity import is_immutable
from nbtensor._compile.results import ResultCode, rebuild_record
from nbtensor._compile.tape import nodes_between
from nbtensor._core.apply import node_of
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.node import Node, ancestry
from nbtensor._core.state import alias, storage_of, wrap
from nbtensor._core.storage import Storage
from nbtensor._graph.abstract import InputSource, vector_of, view_through
from nbtensor._graph.errors import NotReplayable
from nbtensor._graph.symbols import Symbol
from nbtensor._graph.trace import Trace
from nbtensor._ops.history import base_of
from nbtensor._tensor import Tensor

# Above this many elements for each op, fusion saves more than a trace costs, even at every call.
MIN_ELEMENTS_TO_RETRACE = 1 << 20

ALIASING = "which tensors share memory"  # what `explain` says has changed, if the guard on overlaps fails


class Replay:
    """One entry of a fused function's cache.

    `checked(arguments, options)` returns the call's result, or a `CacheMiss` if a guard fails. Construct a
    replay while the trace is still active, and call `finish` after it has ended. `compiled` is as for
    `CompiledBackward`.
    """

    checked: Callable[[Sequence[Any], dict[str, Any]], Any]

    def __init__(self, trace: Trace, guards: Guards, result: Any, compiled: Callable[..., Any]) -> None:
        self._trace, self._guards, self._sources = trace, guards, trace.sources
        self._code = code = ResultCode(trace, guards)
        self._residuals: dict[Symbol, str] = {}  # the variable for each value that the backward pass needs
        self._guard_gradients()
        returned = code.expression_for(result)
        gradients = [
            (x, x._grad)
            for x in (*self._sources.grads_set, *code.tensors)
            if x in self._sources.grads_set or x._grad is not None
        ]
        assignments = [f"{code.expression_for(x)}._grad = {code.expression_for(g)}" for x, g in gradients]
        code.make_tensors()
        self._attach_backward(compiled)
        code.lines += [*assignments, f"return {returned}"]

    # Gradients

    def _guard_gradients(self) -> None:
        """Guard each `.grad` that was read.

        If the function runs a backward pass, also guard that its inputs are still leaves with no hooks.
        """
        guards, sources = self._guards, self._sources
        for x, grad in sources.grads_read.items():
            guards.visit(f"{self._code.variable(x)}._grad", grad, Origin("a gradient that it reads"))
        for x in guards.tensors if self._trace.walks_graph else ():
            if x._node is not None or x.requires_grad:
                node = f"{guards.variables[id(x)]}._node"
                if x._node is None or not x._node.is_leaf or x._node.hooks:
                    self._trace.mark_uncacheable(
                        "it calls backward or gradient, and can reach a tensor that has a hook or was "
                        "computed outside; detach() that, or use nbt.grad"
                    )
                guards.check(
                    f"{node} is None or {node}.primitive is not None or {node}.hooks", Origin("a leaf")
                )

    def _attach_backward(self, compiled: Callable[..., Any]) -> None:
        """Add the lines that give the results their autograd nodes, for a gradient from outside the call.

        Results share a node only if they depend on the same inputs, so that an unrelated input gets no
        gradient rather than a zero one. A result from which others are computed counts as an input to those,
        since the caller may put a hook on it or differentiate with respect to it.
        """
        trace, constant = self._trace, self._guards.constant
        buffers: Any = self._sources.buffers
        owners = {x._node: buffers[key].source.owner for key, x in self._sources.stand_ins.items()}
        try:
            roots = {x: node for x in self._code.tensors if (node := node_of(x)) is not None}
        except RuntimeError:
            raise NotReplayable(
                "it returns a tensor after a write to it that autograd did not record; detach() it"
            ) from None
        # For each node, the inputs and other results at which a backward pass from it stops.
        boundary_of: dict[Node | None, frozenset[Node]] = {node: frozenset([node]) for node in owners if node}
        inner = {root: self._code.tensors[x] for x, root in roots.items() if root not in owners}
        for node in ancestry([*inner], trace.first_node):
            boundary_of[node] = frozenset().union(
                *[[parent] if parent in inner else boundary_of.get(parent, ()) for parent in node.parents]
            )
        groups = collections.defaultdict(list)
        for x, root in roots.items():
            if root.is_leaf and root not in owners:
                raise NotReplayable("it returns a leaf tensor that it created; call requires_grad_ outside")
            groups[boundary_of[root]].append(x)
        parts = [
            (ends, xs)
            for ends, group in groups.items()
            for xs in independent_groups(group, roots, ends, trace)
        ]
        require_separable(
            [nodes_between([roots[x] for x in xs], ends, trace.first_node) for ends, xs in parts]
        )
        for reached, tensors in sorted(parts, key=lambda part: min(roots[x].number for x in part[1])):
            links = [node for node in (*owners, *inner) if node in reached]
            derivative = CompiledBackward(trace, [roots[x] for x in tensors], links, compiled)
            for value in derivative.custom:
                self._guard_custom_rule(value)
            parents = ", ".join(f"node_of({inner.get(x) or self._code.variable(owners[x])})" for x in links)
            residuals = ", ".join(map(self._residual, derivative.residuals))
            results = ", ".join(map(self._code.tensors.__getitem__, tensors))
            self._code.lines.append(f"{constant(derivative)}.attach([{results}], [{parents}], [{residuals}])")

    def _guard_custom_rule(self, value: Any) -> None:
        """Require a `custom_vjp` rule or value to stay the same, since every replay's gradient uses it."""
        guards = self._guards
        if id(value) in guards.variables:
            name = guards.variables[id(value)]
            guards.check(f"{name} is not {guards.constant(value)}", Origin("the rule of a custom_vjp"))
        elif not _captures_only_immutables(value):
            raise NotReplayable(
                "it makes a custom_vjp rule that captures objects; define that outside, and use residuals"
            )

    def _residual(self, symbol: Symbol) -> str:
        """Return source for a residual as a tensor. An unchanged input is saved without a copy."""
        for buffer in self._sources.buffers.values():
            if (source := buffer.source) and source.symbol is symbol is buffer.value:
                owner = self._code.variable(source.owner)
                if source.owner is source.array:
                    return f"alias(vector_of({owner}), Storage(True), {self._guards.constant(CPU)})"
                return f"alias(vector_of({owner}._array), storage_of({owner}), {owner}._device)"
        if symbol not in self._residuals:
            self._residuals[symbol] = self._code.add_symbol(symbol)
        return f"wrap({self._residuals[symbol]}, {self._guards.constant(symbol.device)})"

    # Assembling the function

    def finish(self, is_cached: bool) -> Callable[[], Any]:
        """Compile the program, and if the replay `is_cached`, the guards too.

        Returns a function that runs the call which was just traced, with no guards.
        """
        guards, (sources, updates) = self._guards, sources_and_updates(self._trace)
        self.program = program = CompiledProgram(self._trace.graph, sources, self._code.symbols, updates)
        self.is_large = program.elements_per_op > MIN_ELEMENTS_TO_RETRACE
        arrays = [self._array(sources[k], is_cached) for k in program.inputs]
        written = [self._code.variable(source.owner) for source in sources if source.is_written]
        body = [f"storage_of({x}).before_write({x}._array, True, None)" for x in written]
        results = "".join(f"r{k}, " for k in range(len(self._code.symbols)))
        body += [
            f"{results + '= ' if results else ''}{guards.constant(program.run)}({', '.join(arrays)})",
            *self._code.lines,
        ]
        scope = guards.scope
        scope |= _SCOPE
        lines = [f"def unchecked({', '.join(self._code.needed)}):", *_indented(body)]
        if is_cached:
            count = len(guards.lines)
            self._guard_aliases([source for source in sources if source.is_written])
            last = guards.lines[count:]
            checks = [
                "try:",
                *_indented([*reroll(guards.lines[:count], [*last, *body], scope, guards.constant), *last]),
                "except Exception:",
                f"    return {guards.constant(CacheMiss('what it reads', None))}",
            ]
            lines += ["def checked(arguments, options):", *_indented([*checks, *body])]
        exec(compile("\n".join(lines), "<guards>", "exec"), scope)
        self.checked = scope.pop("checked", None)
        first = scope.pop("unchecked")
        values = [*self._code.needed.values()]
        del self._trace, self._guards, self._sources, self._code, self._residuals
        return lambda: first(*values)

    def _array(self, source: InputSource, is_cached: bool) -> str:
        """Return source for the array that the program gets for this input."""
        if not is_cached:
            return self._guards.constant(source.as_first_read())
        owner = self._code.variable(source.owner)
        return owner if source.owner is source.array else f"{owner}._array"

    def _guard_aliases(self, written: list[InputSource]) -> None:
        """Guard the grad mode, that the tensors are distinct, and that `written` inputs overlap no others."""
        guards = self._guards
        names = [guards.variables[id(x)] for x in guards.tensors]
        guards.check(f"is_recording() is not {is_recording()}", Origin("no_grad"), True)
        if len(names) > 1:
            repeated = (
                f"{names[0]} is {names[1]}"
                if len(names) == 2
                else f"len({{{', '.join(names)}}}) != {len(names)}"
            )
            guards.check(repeated, Origin("which tensors are the same"), True)
        if written:
            targets = [guards.variables[id(source.owner)] for source in written]
            changed = " or ".join(
                f"not {x}._array.flags.writeable or ({x}._node is not None and {x}._node.primitive)"
                for x in targets
            )
            guards.check(changed, Origin("a tensor that it writes"))
            used = [
                buffer.source
                for buffer in self._sources.buffers.values()
                if buffer.source and self._code.is_external(buffer)
            ]
            others = [(x.owner, x.array) for x in used if not x.is_written and x.owner is not x.array]
            pairs = [*((x.owner, x.array) for x in written), *others, *((x, x) for x in guards.arrays)]
            arrays = [
                guards.variables[id(owner)] + ("" if owner is array else "._array")
                for owner, array in pairs
                if array.size
            ]
            spans = [
                (*Window(0, x.shape, x.strides).ends(), x.itemsize, k < len(written))
                for k, (_, x) in enumerate(pairs)
                if x.size
            ]
            on_host = all(isinstance(x, np.ndarray) for _, x in pairs)
            test = guards.constant(overlap_test(spans, on_host))
            guards.check(f"{test}({', '.join(arrays)})", Origin(ALIASING))


def _captures_only_immutables(value: Any) -> bool:
    """Whether `value` is immutable, or is a function whose cells and defaults all are."""
    if type(value) is not types.FunctionType:
        return is_immutable(value)
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return is_immutable((*cells, value.__defaults__, *(value.__kwdefaults__ or {}).values()))


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


_SCOPE: dict[str, Any] = {
    "Storage": Storage, "Tensor": Tensor, "alias": alias, "base_of": base_of, "is_recording": is_recording,
    "new": object.__new__, "node_of": node_of, "rebuild_record": rebuild_record,
    "storage_of": storage_of, "vector_of": vector_of, "view_through": view_through, "wrap": wrap,
}  # fmt: skip
