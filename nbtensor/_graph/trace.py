"""`Trace`, which ops call in place of their kernels while a function is traced.

`Trace.apply` asks a primitive for its `lowering`, which adds symbols through `map`, `fold`, `gather` and the
like. A primitive with no lowering becomes an opaque call of its `forward`.

Autograd records its nodes just as in eager mode. A backward pass within the function therefore calls each
op's ordinary rule, and the ops of that rule join the graph like any others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor._base import dtypes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._core import apply as eager
from nbtensor._core.grad_mode import recording
from nbtensor._core.observers import observed_by, observers
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import is_tracked, wrap
from nbtensor._core.targets import kernel_package
from nbtensor._core.tracing import traced_by
from nbtensor._graph import fast_paths, products, selections
from nbtensor._graph.abstract import is_abstract
from nbtensor._graph.builder import MAX_CONSTANT_FOLDED
from nbtensor._graph.state import TraceState
from nbtensor._graph.symbols import FUSIBLE, Call, base_of
from nbtensor._kernels.scalar.fold import Fold, truth_of
from nbtensor._kernels.scalar.program import Program, ScalarStep
from nbtensor._tensor import Tensor

LARGE = 1 << 18  # elements, above which an op on a stored array prefers the library's kernel to fusion


class Trace(TraceState):
    """The ops of a trace. `tracing()` returns the active one."""

    # Fast paths. Each returns None or False to leave the op to the general path, through `apply`.

    getitem = fast_paths.getitem
    setitem = fast_paths.setitem
    elementwise = fast_paths.elementwise
    reduced = selections.try_reduce

    def apply(self, primitive: Primitive, given: Sequence[Tensor], options: dict[str, Any]) -> Any:
        """Trace `primitive`, and record its autograd node as an eager op would.

        The caller has already passed the tensors to `try_lift`.
        """
        if primitive.view:
            x = self.lifted(given[0])
            return eager.record_result(
                primitive, eager.view_of(x, primitive.forward(None, x._array, **options)), (x,), options
            )
        device, inputs = eager.common_device(given, primitive.name), [self.lifted(x) for x in given]
        outer, self.graph.name = self.graph.name, self.graph.name or primitive.name
        try:
            results = self._lower(primitive, inputs, options) or self._call_forward(
                primitive, inputs, options, device
            )
        finally:
            self.graph.name = outer
        if results is None:
            self.abandon(
                f"the shape of {primitive.name}'s result depends on values; keep shapes fixed with nbt.where"
            )
            return (eager.apply_several if primitive.results else eager.apply)(primitive, *given, **options)
        if primitive.results:
            return eager.record_results(primitive, tuple(results), inputs, options)
        return eager.record_result(primitive, results[0], inputs, options)

    def _lower(
        self, primitive: Primitive, inputs: list[Tensor], options: dict[str, Any]
    ) -> list[Tensor] | None:
        """Return the results of the primitive's `lowering`, or None if it has none or declines.

        Autograd does not record the ops of a lowering, since the primitive's own rule gives its gradient.
        """
        if primitive.lowering is None:
            return None
        is_watched = bool(observers())
        for x in inputs:
            if not x._array.size:
                return None
            is_watched = is_watched or is_tracked(x)
        outer, self._is_lowering = self._is_lowering, True
        try:
            if is_watched:
                with recording(False), observed_by():
                    lowered = primitive.lowering(self, *inputs, **options)
            else:  # nothing would be recorded anyway, so skip the cost of the two scopes
                lowered = primitive.lowering(self, *inputs, **options)
        finally:
            self._is_lowering = outer
        if lowered is None:
            return None
        # An op's results must be new tensors, but a lowering may return views of the memory that it made.
        results = lowered if primitive.results else [lowered]
        return [x if x._storage is None else wrap(x._array, x._device) for x in results]

    def _call_forward(
        self, primitive: Primitive, inputs: list[Tensor], options: dict[str, Any], device: str
    ) -> list[Tensor] | None:
        """Return the results of an opaque call of the primitive's `forward`.

        With no shape rule, the op runs now if its inputs' values are known. Otherwise this returns None.
        """
        types = primitive.shape and primitive.shape(*[x._array for x in inputs], **options)
        if types is not None and not primitive.results:
            types = [types]
        if types is not None and not self._is_constant(inputs, types):
            function = functools.partial(primitive.forward, kernel_package(device), **options)
            call = Call(
                function,
                has_effect=False,
                may_raise=True,
                op=primitive.name,
                stacks=primitive.stacks,
                batching=primitive.batching,
            )
            operands, place = [*map(self.symbol_of, inputs)], options.get("device", device)
            return [*map(self.tensor_for, self.graph.call(call, operands, types, place))]
        arrays = [self.known_values(x._array) for x in inputs]
        if any(array is None for array in arrays):
            return None
        with traced_by(None):
            computed = primitive.forward(kernel_package(CPU), *arrays, **options)
        return [wrap(array, device) for array in (computed if primitive.results else [computed])]

    def _is_constant(self, inputs: list[Tensor], types: Sequence[tuple[Shape, DType]]) -> bool:
        """Whether the op reads no elements and has small results, as a product of empty vectors does."""
        is_small = all(math.prod(shape) <= MAX_CONSTANT_FOLDED for shape, _ in types)
        return is_small and all(not x._array.size and x._device is CPU for x in inputs)

    # What lowerings are written in

    def map(
        self, step: ScalarStep, operands: Sequence[Tensor], ufunc: Callable[..., Any] | None = None
    ) -> Tensor:
        symbols, arrays = [self.symbol_of(x) for x in operands], [x._array for x in operands]
        return wrap(self.map_symbols(step, symbols, arrays, ufunc), operands[0]._device)

    def evaluate(self, program: Program, operands: Sequence[Tensor]) -> Tensor:
        return self.tensor_for(self.graph.evaluate(program, [*map(self.symbol_of, operands)]))

    def copy(self, x: Tensor, dtype: DType | None) -> Tensor:
        symbol = self.symbol_of(x)
        return self.tensor_for(
            symbol if dtype is None or dtype == x.dtype else self.graph.astype(symbol, dtype)
        )

    def fold(self, fold: Fold, operands: Sequence[Tensor], axes: Shape, parameter: float = 0.0) -> Tensor:
        return self.tensor_for(self.graph.fold(fold, [*map(self.symbol_of, operands)], axes, parameter))

    def gather(self, x: Tensor, axis: int, indices: Sequence[Tensor]) -> Tensor:
        return self.tensor_for(self.graph.gather(self.symbol_of(x), axis, [*map(self.symbol_of, indices)]))

    def is_expanded(self, x: Tensor) -> bool:
        return self.symbol_of(x).is_expanded

    def is_large(self, x: Tensor) -> bool:
        """Whether a library kernel, with one pass over `x`, would beat several fused kernels.

        It would not if `x` had to be stored just for it.
        """
        symbol = self.symbol_of(x)
        return x.size > LARGE and not symbol.is_expanded and base_of(symbol).kind not in FUSIBLE

    def matmul(self, x: Tensor, y: Tensor) -> Tensor | None:
        a, b = self.symbol_of(x), self.symbol_of(y)
        dtype = a.dtype if a.dtype is b.dtype else dtypes.promoted(a.dtype, b.dtype)
        product = products.product(self.graph, a, b, dtype)
        return None if product is None else self.tensor_for(product)

    # Effects

    def prepare_write(self, target: Tensor, recorded: bool) -> None:
        """Abandon the trace unless a replay could write to `target`."""
        array: Any = self.lifted(target)._array
        if not self.is_abandoned:
            self.can_write(array, recorded)

    def write(self, target: Tensor, values: Tensor, axis: int, indices: Sequence[Tensor], adds: bool) -> None:
        array: Any = self.lifted(target)._array
        picks = [*map(self.symbol_of, indices)]
        self.store(array, self.symbol_of(values), axis, picks, adds)

    def check(self, wrong: Tensor, report: Callable[..., Any], operands: Sequence[Tensor]) -> None:
        """Add a run-time check: if any of `wrong` is true, `report` gets the real `operands`, and raises."""
        device, known = wrong.device, self.graph.constant_value(symbol := self.symbol_of(wrong))
        if known is None or known.any():
            outer, self.graph.name = self.graph.name, "check"
            flag = self.graph.fold(truth_of(wrong.dtype, False), [symbol], tuple(range(wrong.ndim)))
            symbols = [*map(self.symbol_of, operands)]
            self.graph.check(
                flag, lambda *arrays: report(*[wrap(array, device) for array in arrays]), symbols
            )
            self.graph.name = outer

    def defer(
        self,
        name: str,
        owners: Sequence[object],
        function: Callable[..., Any],
        operands: Sequence[Tensor] = (),
        results: Sequence[tuple[Shape, DType]] = (),
        device: str = "cpu",
    ) -> list[Tensor] | None:
        """Add a call of `function` that each replay makes at this point, for its effect on `owners`.

        Returns its results, or None if the trace has been abandoned, so that the caller must act at once.
        """
        for x in operands:
            self.lifted(x)
        if unguarded := [owner for owner in owners if id(owner) not in self.sources.owners]:
            kind = type(unguarded[0]).__name__
            self.abandon(f"{name}: its {kind} is made or read within the function; do that outside")
        if self.is_abandoned:
            return None
        outer, self.graph.name = self.graph.name, name
        symbols = self.graph.call(
            Call(function, has_effect=True, may_raise=bool(operands)),
            [*map(self.symbol_of, operands)],
            results,
            device,
        )
        self.graph.name = outer
        return [*map(self.tensor_for, symbols)]

    def note_grad(self, x: Tensor, is_read: bool) -> None:
        """Record that `x.grad` is about to be read or set, so that a replay can guard it or set it too."""
        owner: Any = getattr(x._array, "owner", None)
        if not is_read and self.graph.scope not in (None, getattr(owner, "scope", None)):
            self.abandon("it sets the gradient of a tensor from outside; use nbt.grad")
        if not is_abstract(x._array) and not self.is_abandoned:
            self.sources.note_grad(x, is_read)
