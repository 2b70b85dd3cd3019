"""Generating the one Python function that a cache hit runs.

That function checks the guards, calls the compiled program, wraps its arrays as tensors, attaches their
backward pass, and rebuilds the structure that the traced function returned. In its source, `r<k>` is a result
of the program, `t<k>` a tensor, and `o<k>` any other returned object.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import Array
from nbtensor._base.windows import Window
from nbtensor._compile.backward import CompiledBackward, independent_groups, require_separable
from nbtensor._compile.code_analysis import Origin
from nbtensor._compile.guard_code import CacheMiss
from nbtensor._compile.guard_loops import rolled
from nbtensor._compile.guards import Guards
from nbtensor._compile.overlap import overlap_test
from nbtensor._compile.program import CompiledProgram
from nbtensor._compile.purity import is_immutable, is_transparent
from nbtensor._compile.schedule import InputUpdate
from nbtensor._compile.tape import nodes_between
from nbtensor._core.apply import node_of
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.node import Node, ancestry
from nbtensor._core.state import alias, storage_of, wrap
from nbtensor._core.storage import Storage
from nbtensor._graph.abstract import Buffer, InputSource, is_abstract, vector_of, viewed
from nbtensor._graph.builder import Builder
from nbtensor._graph.errors import NotReplayable
from nbtensor._graph.state import TraceState
from nbtensor._graph.symbols import Symbol
from nbtensor._graph.trace import Trace
from nbtensor._ops.history import base_of
from nbtensor._tensor import Tensor

# Above this many elements for each op, fusion saves more than a trace costs, so tracing every call still
# pays.
MIN_ELEMENTS_TO_RETRACE = 1 << 20

ALIASED = "a tensor that it writes, which shares memory with another,"


def compile_and_run(trace: TraceState, symbols: list[Symbol], with_effects: bool) -> list[Array]:
    """Compile and run the part of an unfinished trace that gives `symbols`; see `interpreter.run_so_far`."""
    sources, updates = _sources_of(trace)
    program = CompiledProgram(
        trace.graph if with_effects else Builder(), sources, symbols, updates if with_effects else []
    )
    for source in (source for source in sources if source.is_written and with_effects):
        storage_of(source.owner).before_write(source.array, True, None)  # type: ignore[arg-type]
    return list(program.run(*[_as_first_read(sources[k]) for k in program.inputs]))


def _sources_of(trace: TraceState) -> tuple[list[InputSource], list[InputUpdate]]:
    pairs = [(buffer.source, buffer.value) for buffer in trace.sources.buffers.values() if buffer.source]
    return [x for x, _ in pairs], [
        InputUpdate(x.symbol, x.window, value) for x, value in pairs if x.is_written
    ]


def _as_first_read(source: InputSource) -> Array:
    """Return an input's values as the trace first read them, before any change through NumPy."""
    return (
        source.array
        if source.snapshot is None
        else viewed(source.snapshot, source.window, source.array.dtype)
    )


class Replay:
    """One entry of a fused function's cache.

    `checked(arguments, options)` returns the call's result, or a `CacheMiss` if a guard fails. Construct a
    replay while the trace is still active, and call `finish` after it has ended.
    """

    checked: Callable[[Sequence[Any], dict[str, Any]], Any]

    def __init__(self, trace: Trace, guards: Guards, result: Any, compiled: Callable[..., Any]) -> None:
        self._trace, self._guards, self._sources = trace, guards, trace.sources
        self._results: list[Symbol] = []  # what the program must return
        # the variable for each value that is saved for the backward pass
        self._residuals: dict[Symbol, str] = {}
        self._lines: list[str] = []  # the source that follows the call of the program
        self._names: dict[Tensor, str] = {}  # the variable for each traced tensor that leaves the call
        self._objects: dict[int, tuple[str, Any]] = {}  # other returned objects, by id, with their variables
        self._needed: dict[str, Any] = {}  # the guards' variables that later lines use, and their values
        self._guard_gradients()
        # This also collects the traced tensors that leave the call, in `_names`.
        returned = self._expression_for(result, 0)
        effects = [
            (x, x._grad)
            for x in (*self._sources.grads_set, *self._names)
            if x in self._sources.grads_set or x._grad is not None
        ]
        last = [
            f"{self._expression_for(x, 0)}._grad = {self._expression_for(grad, 0)}" for x, grad in effects
        ]
        self._make_tensors()
        self._attach_backward(compiled)
        self._lines += [*last, f"return {returned}"]

    # Rebuilding the results

    def _variable(self, value: Any) -> str:
        """Return the variable for an object that existed before the call."""
        name = self._guards.variables.get(id(value)) or self._guards.constant(value)
        self._needed[name] = value
        return name

    def _expression_for(self, value: Any, depth: int) -> str:
        """Return source that rebuilds `value`. An object that appears twice is built once."""
        if isinstance(value, Tensor | tuple) or is_immutable(value):
            return self._constructor_for(value, depth)
        if id(value) not in self._objects:
            source = self._constructor_for(value, depth)
            self._objects[id(value)] = (name := f"o{len(self._objects)}"), value
            return f"({name} := {source})"
        return self._objects[id(value)][0]

    def _constructor_for(self, value: Any, depth: int) -> str:
        kind, constant = type(value), self._guards.constant
        if is_immutable(value):
            return constant(value)
        if id(value) in self._guards.variables or (
            isinstance(value, Tensor) and not is_abstract(value._array)
        ):
            return self._variable(value)
        if kind is Tensor and vars(value).keys() <= {"_grad"}:
            return self._names.setdefault(value, f"t{len(self._names)}")
        if (
            kind is np.ndarray
            and not value.dtype.hasobject
            and not any(np.may_share_memory(value, x) for x in self._guards.arrays)
        ):
            return f"{constant(value.copy())}.copy()"
        if depth < 50 and not isinstance(value, Tensor):
            if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_make")):
                items = "".join(f"{self._expression_for(item, depth + 1)}, " for item in value)
                if kind is tuple:
                    return f"({items})"
                return f"[{items}]" if kind is list else f"{constant(kind)}._make(({items}))"
            if kind in (dict, collections.OrderedDict):
                pairs = ", ".join(
                    f"{self._expression_for(k, depth + 1)}: {self._expression_for(x, depth + 1)}"
                    for k, x in value.items()
                )
                return f"{{{pairs}}}" if kind is dict else f"{constant(kind)}({{{pairs}}})"
            if _is_record(kind):
                return f"rebuilt({constant(kind)}, {self._expression_for(dict(vars(value)), depth + 1)})"
        raise NotReplayable(
            f"it returns a {kind.__name__}; return tensors, alone or in tuples, lists and dicts"
        )

    def _result(self, symbol: Symbol) -> str:
        """Make `symbol` a result of the program, and return its variable."""
        self._results.append(symbol)
        return f"r{len(self._results) - 1}"

    def _is_external(self, buffer: Buffer) -> bool:
        """Whether the buffer is the caller's memory, rather than a NumPy array that the function made."""
        return buffer.source is not None and (
            id(buffer.source.owner) in self._guards.variables
            or buffer.source.owner is not buffer.source.array
        )

    def _make_tensors(self) -> None:
        """Add the lines that build the returned tensors, which share memory just as the traced ones do."""
        groups: dict[Buffer, list[Tensor]] = collections.defaultdict(list)
        for x in self._names:
            groups[x._array.owner].append(x)  # type: ignore[attr-defined]
        for buffer, tensors in groups.items():
            array: Any = tensors[0]._array
            if self._is_external(buffer):
                self._views_of_input(buffer, tensors)
            elif (
                len(tensors) == 1 and array.size < buffer.value.size and not shapes.may_overlap_itself(array)
            ):
                self._tensor(
                    tensors[0], self._result(self._trace.read(array)), Window.whole(array.shape), array.shape
                )
            else:
                for base in [x._base for x in tensors if x._base is not None and len(tensors) > 1]:
                    if base not in self._names:
                        self._names[base] = f"t{len(self._names)}"
                        tensors.append(base)
                data, storage = self._result(buffer.value), "None"
                if len(tensors) > 1:
                    self._lines.append(f"{(storage := f'{data}_storage')} = Storage()")
                for x in sorted(tensors, key=lambda x: x._base is not None):
                    name = self._names[x._base] if x._base is not None and len(tensors) > 1 else "None"
                    shape = buffer.value.shape if x.dtype == buffer.value.dtype else None
                    self._tensor(x, data, x._array.window, shape, storage, name)  # type: ignore[attr-defined]

    def _views_of_input(self, buffer: Buffer, tensors: list[Tensor]) -> None:
        source: Any = buffer.source
        owner = self._variable(source.owner)
        is_array = source.owner is source.array
        for x in tensors:
            if (
                x._base is not None
                and x._base is not self._sources.stand_ins.get(id(source.owner))
                and x._node
            ):
                raise NotReplayable(
                    "it returns a view of a detached argument that requires gradients; return a copy"
                )
            base = (
                "None"
                if x._base is not self._sources.stand_ins.get(id(source.owner), x)
                else f"base_of({owner})"
            )
            data, storage = (
                (owner, "Storage(True)") if is_array else (f"{owner}._array", f"storage_of({owner})")
            )
            self._tensor(x, f"vector_of({data})", x._array.window, None, storage, base)  # type: ignore[attr-defined]

    def _tensor(
        self, x: Tensor, data: str, window: Window, shape: Any, storage: str = "None", base: str = "None"
    ) -> None:
        """Add the lines that build `x` as a view of the array `data`, whose `shape` may be None."""
        constant, name, writeable = self._guards.constant, self._names[x], x._array.flags.writeable
        if (
            shape is not None
            and writeable
            and not window.offset
            and window.is_dense
            and np.prod(shape) == x.size
        ):
            data = data if shape == x.shape else f"{data}.reshape({x.shape})"
        else:
            data = f"viewed({data}, {constant(window)}, {constant(x.dtype)}, {writeable})"
        self._lines += [
            f"{name} = new(Tensor); {name}._array = {data}; {name}._device = {constant(x._device)}",
            f"{name}._storage = {storage}; {name}._base = {base}; {name}._node = None",
            f"{name}._version = {0 if storage == 'None' else f'{name}._storage.version'}",
        ]

    # Gradients

    def _guard_gradients(self) -> None:
        """Guard each `.grad` that was read, and that an inner backward pass ends at hookless leaves."""
        guards, sources = self._guards, self._sources
        for x, grad in sources.grads_read.items():
            guards.visit(f"{self._variable(x)}._grad", grad, Origin("a gradient that it reads"))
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
            roots = {x: node for x in self._names if (node := node_of(x)) is not None}
        except RuntimeError:
            raise NotReplayable(
                "it returns a tensor after a write to it that autograd did not record; detach() it"
            ) from None
        # For each node, the inputs and other results at which a backward pass from it stops.
        boundary_of: dict[Node | None, frozenset[Node]] = {node: frozenset([node]) for node in owners if node}
        inner = {root: self._names[x] for x, root in roots.items() if root not in owners}
        for node in ancestry([*inner], trace.first_node):
            boundary_of[node] = frozenset().union(
                *[[parent] if parent in inner else boundary_of.get(parent, ()) for parent in node.parents]
            )
        groups = collections.defaultdict(list)
        for x, root in roots.items():
            if root.is_leaf and root not in owners:
                raise NotReplayable("it returns a tensor that it made a leaf; call requires_grad_ outside")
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
            parents = ", ".join(f"node_of({inner.get(x) or self._variable(owners[x])})" for x in links)
            residuals = ", ".join(map(self._residual, derivative.residuals))
            results = ", ".join(map(self._names.__getitem__, tensors))
            self._lines.append(f"{constant(derivative)}.attach([{results}], [{parents}], [{residuals}])")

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
                owner = self._variable(source.owner)
                if source.owner is source.array:
                    return f"alias(vector_of({owner}), Storage(True), {self._guards.constant(CPU)})"
                return f"alias(vector_of({owner}._array), storage_of({owner}), {owner}._device)"
        if symbol not in self._residuals:
            self._residuals[symbol] = self._result(symbol)
        return f"wrap({self._residuals[symbol]}, {self._guards.constant(symbol.device)})"

    # Assembling the function

    def finish(self, is_cached: bool) -> Callable[[], Any]:
        """Compile the program, and if the replay `is_cached`, the guards too.

        Returns a function that runs the call which was just traced, with no guards.
        """
        guards, (sources, updates) = self._guards, _sources_of(self._trace)
        self.program = program = CompiledProgram(self._trace.graph, sources, self._results, updates)
        self.is_large = program.elements_per_op > MIN_ELEMENTS_TO_RETRACE
        arrays = [self._array(sources[k], is_cached) for k in program.inputs]
        written = [self._variable(source.owner) for source in sources if source.is_written]
        body = [f"storage_of({x}).before_write({x}._array, True, None)" for x in written]
        results = "".join(f"r{k}, " for k in range(len(self._results)))
        body += [
            f"{results + '= ' if results else ''}{guards.constant(program.run)}({', '.join(arrays)})",
            *self._lines,
        ]
        scope = guards.scope
        scope |= _SCOPE
        lines = [f"def unchecked({', '.join(self._needed)}):", *_indented(body)]
        if is_cached:
            count = len(guards.lines)
            self._guard_aliases([source for source in sources if source.is_written])
            last = guards.lines[count:]
            checks = [
                "try:",
                *_indented([*rolled(guards.lines[:count], [*last, *body], scope, guards.constant), *last]),
                "except Exception:",
                f"    return {guards.constant(CacheMiss('what it reads', None))}",
            ]
            lines += ["def checked(arguments, options):", *_indented([*checks, *body])]
        exec(compile("\n".join(lines), "<guards>", "exec"), scope)
        self.checked = scope.pop("checked", None)
        first = scope.pop("unchecked")
        values = [*self._needed.values()]
        del self._trace, self._guards, self._sources, self._names, self._needed, self._results
        del self._residuals, self._objects
        return lambda: first(*values)

    def _array(self, source: InputSource, is_cached: bool) -> str:
        if not is_cached:
            return self._guards.constant(_as_first_read(source))
        owner = self._variable(source.owner)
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
                if buffer.source and self._is_external(buffer)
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
            guards.check(f"{test}({', '.join(arrays)})", Origin(ALIASED))


def _captures_only_immutables(value: Any) -> bool:
    """Whether `value` is immutable, or is a function whose cells and defaults all are."""
    if type(value) is not types.FunctionType:
        return is_immutable(value)
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return is_immutable((*cells, value.__defaults__, *(value.__kwdefaults__ or {}).values()))


def _is_record(kind: type) -> bool:
    """Whether instances of `kind` are their attributes and nothing more, as those of a dataclass are."""
    plain = kind.__module__ == "types" and kind.__name__ == "SimpleNamespace"
    slotted = any(vars(base).get("__slots__") for base in kind.__mro__)
    return plain or (
        bool(kind.__dictoffset__) and not slotted and is_transparent(kind, ()) and not issubclass(kind, type)
    )


def _rebuilt(kind: Any, attributes: dict[str, Any]) -> Any:
    instance = kind() if kind.__module__ == "types" else object.__new__(kind)
    vars(instance).update(attributes)
    return instance


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


_SCOPE: dict[str, Any] = {
    "Storage": Storage, "Tensor": Tensor, "alias": alias, "base_of": base_of, "is_recording": is_recording,
    "new": object.__new__, "node_of": node_of, "rebuilt": _rebuilt,
    "storage_of": storage_of, "vector_of": vector_of, "viewed": viewed, "wrap": wrap,
}  # fmt: skip
