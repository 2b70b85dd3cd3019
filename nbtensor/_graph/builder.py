"""Adding symbols to a graph, with constant folding, common subexpression elimination and simple rewrites."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtensor._base import dtypes, indexing, shapes
from nbtensor._base.dtypes import Array, DType, bool_, int64
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window
from nbtensor._graph.symbols import (
    FUSIBLE,
    BodyScope,
    Call,
    Kind,
    Symbol,
    ancestors,
    base_of,
    is_store_to,
)
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import Program, ScalarStep, cast, formula

# Up to this many elements, NumPy computes an op on constants while the function is traced.
MAX_CONSTANT_FOLDED = 1 << 12

_numbers = itertools.count()


class Builder:
    """Makes the symbols of one graph. The graph itself is whatever its results and `effects` lead back to."""

    def __init__(self) -> None:
        self.name = ""  # of the op that is being traced
        # The effectful calls in program order, which run even if nothing reads them.
        self.effects: list[Symbol] = []
        self.scope: BodyScope | None = None  # the body that is being traced, if any
        self.size = 0  # how many symbols it has made
        self._interned: dict[Hashable, Symbol] = {}

    def new(
        self,
        kind: Kind,
        shape: Shape,
        dtype: DType,
        device: str,
        inputs: Sequence[Symbol] = (),
        detail: Any = None,
    ) -> Symbol:
        """Make a symbol, with no sharing and no simplification."""
        self.size += 1
        return Symbol(kind, shape, dtype, device, tuple(inputs), detail, self.name, next(_numbers))

    def empty_like(self, x: Symbol) -> Symbol:
        return self.new(Kind.EMPTY, x.shape, x.dtype, x.device)

    def interned(
        self, kind: Kind, shape: Shape, dtype: DType, inputs: Sequence[Symbol], detail: Any
    ) -> Symbol:
        """Return the symbol for this op on these inputs, and make one only if no equal symbol exists."""
        if 0 in shape:
            return self.new(Kind.EMPTY, shape, dtype, inputs[0].device)
        key = kind, shape, dtype, detail, (inputs := tuple(inputs))
        if (symbol := self._interned.get(key)) is None:
            symbol = self._interned[key] = self.new(kind, shape, dtype, inputs[0].device, inputs, detail)
        return symbol

    def constant(self, array: Array, device: str) -> Symbol:
        """Return a constant that refers to `array`, which nothing may write to afterwards."""
        if array.size != 1:
            return self.new(Kind.CONSTANT, array.shape, array.dtype, device, (), np.asarray(array, order="C"))
        key = array.dtype, array.shape, array.tobytes(), device
        if (symbol := self._interned.get(key)) is None:
            symbol = self._interned[key] = self.new(
                Kind.CONSTANT, array.shape, array.dtype, device, (), array
            )
        return symbol

    def constant_value(self, x: Symbol) -> Array | None:
        """Return the array of a constant, of a view of one, or of a symbol with no elements. Else None."""
        base = x.inputs[0] if x.kind is Kind.VIEW else x
        if base.kind is not Kind.CONSTANT:
            return None if x.size else np.empty(x.shape, x.dtype)
        return x.detail.onto(base.detail.reshape(-1).view(x.dtype)) if base is not x else x.detail

    @contextlib.contextmanager
    def scoped(self, op: str) -> Iterator[BodyScope]:
        """Trace a body within the block. The body may never run, so later ops do not share its symbols."""
        outer, effects, known = self.scope, self.effects, len(self._interned)
        self.scope = scope = BodyScope(op, outer.depth + 1 if outer else 0, next(_numbers))
        self.effects = scope.effects
        try:
            yield scope
        finally:
            self.scope, self.effects, scope.is_closed = outer, effects, True
            while len(self._interned) > known:
                self._interned.popitem()

    def parameter(self, shape: Shape, dtype: DType, device: str) -> Symbol:
        symbol = self.new(Kind.PARAMETER, shape, dtype, device)
        symbol.scope = self.scope
        return symbol

    def number(self, value: Any, dtype: DType, device: str) -> Symbol:
        return self.constant(np.array(value, dtype), device)

    def map_expression(self, expression: str, dtype: DType, *operands: Symbol) -> Symbol:
        """Apply a scalar expression in `x`, `y` and `z` to the operands, elementwise."""
        return self.map(formula(expression, tuple(x.dtype for x in operands), dtype).steps[0], operands)

    # Views and copies

    def view(self, base: Symbol, window: Window, dtype: DType | None = None) -> Symbol:
        """Return a view of `base`. `window` counts the elements of `base` in C order, as `dtype`."""
        dtype, window = base.dtype if dtype is None else dtype, window.plain()
        if dtype == base.dtype:
            if not window.offset and window == Window.whole(base.shape):
                return base
            if is_store_to(base, window):  # store-to-load forwarding
                return self.broadcast(base.inputs[1], window.shape)
        elif dtype == dtypes.real_of(base.dtype) and not any(stride % 2 for stride in window.strides):
            numbers = Window(window.offset // 2, window.shape, tuple(n // 2 for n in window.strides))
            # Taking the part as an op, rather than as a view, means that `base` needs no memory.
            return self.complex_part(self.view(base, numbers), window.offset % 2)
        if base.kind is Kind.VIEW:
            if not (base.detail.is_dense and dtype == base.dtype):
                return self.view(self.copy(base), window, dtype)
            return self.view(
                base.inputs[0], window._replace(offset=window.offset + base.detail.offset), dtype
            )
        return self.interned(Kind.VIEW, window.shape, dtype, (base,), window)

    def with_window(self, x: Symbol, change: Callable[[Window], Window]) -> Symbol:
        """Return a view of the memory behind `x`, through the window that `change` makes from that of `x`."""
        if x.kind is Kind.VIEW:
            return self.view(x.inputs[0], change(x.detail), x.dtype)
        return self.view(x, change(Window.whole(x.shape)))

    def broadcast(self, x: Symbol, shape: Shape) -> Symbol:
        return x if x.shape == shape else self.with_window(x, lambda window: window.broadcast(shape))

    def copy(self, x: Symbol, dtype: DType | None = None) -> Symbol:
        """Return `x` as a dense symbol of `dtype`. Symbols are immutable, so that may be `x` itself."""
        dtype = x.dtype if dtype is None else dtype
        return x if dtype == x.dtype and x.kind is not Kind.VIEW else self.astype(x, dtype)

    def dense(self, x: Symbol) -> Symbol:
        """Return a dense symbol, of any shape, that has the elements of `x` in C order."""
        if x.kind is not Kind.VIEW:
            return x
        if x.size == x.inputs[0].size and x.dtype == x.inputs[0].dtype and x.detail.is_dense:
            return x.inputs[0]
        return self.copy(x)

    def astype(self, x: Symbol, dtype: DType) -> Symbol:
        step = cast(x.dtype, dtype).steps[0]
        return self.map(step, [x], lambda array: array.astype(dtype, order="C"))

    def bitcast(self, x: Symbol, dtype: DType) -> Symbol:
        """Reinterpret the bytes of `x` as `dtype`, as when complex numbers are read as pairs of floats."""
        if dtype == x.dtype:
            return x
        return self.copy(self.view(x, Window.whole((x.size * x.dtype.itemsize // dtype.itemsize,)), dtype))

    def fresh_copy(self, x: Symbol) -> Symbol:
        """Return a copy of `x` that is never shared or simplified away, so it can have its own memory."""
        if not x.size:
            return self.empty_like(x)
        return self.new(Kind.MAP, x.shape, x.dtype, x.device, [x], cast(x.dtype, x.dtype).steps[0])

    # Arithmetic

    def map(
        self, step: ScalarStep, operands: Sequence[Symbol], ufunc: Callable[..., Any] | None = None
    ) -> Symbol:
        """Apply `step` elementwise. If NumPy's `ufunc` for it is given, small constants are folded."""
        shape, may_be_known = operands[0].shape, ufunc is not None
        for x in operands:
            if x.shape and x.shape != shape:
                shape = shapes.broadcast(self.name, *[x.shape for x in operands])
            if may_be_known and x.size:
                may_be_known = base_of(x).kind is Kind.CONSTANT
        if may_be_known and math.prod(shape) <= MAX_CONSTANT_FOLDED:
            values = quiet().run(ufunc, *map(self.constant_value, operands))  # type: ignore[arg-type]
            return self.constant(np.array(values, step.dtype), operands[0].device)
        return self.interned(Kind.MAP, shape, step.dtype, operands, step)

    def evaluate(self, program: Program, operands: Sequence[Symbol]) -> Symbol:
        """Apply a scalar program elementwise, with a symbol for each step that is not an identity."""
        registers = list(operands)
        for step in program.steps:
            arguments = [registers[k] for k in step.registers]
            if (
                step.expression == "x"
                and arguments[0].dtype == step.operand_dtypes[0] == step.dtype
                and not any(x.shape for x in arguments[1:])
            ):
                registers.append(arguments[0])
            else:
                registers.append(self.map(_renumber(step), arguments))
        return registers[-1]

    def fold(self, fold: Fold, operands: Sequence[Symbol], axes: Shape, parameter: float = 0.0) -> Symbol:
        """Reduce over `axes`, which are kept with size 1. A sum over broadcast axes becomes a product."""
        assert fold.finish is not None
        terms = self.evaluate(fold.terms, operands)
        shape = shapes.after_reduction(terms.shape, axes)
        if (
            fold.combine == "add"
            and terms.size
            and terms.kind is Kind.VIEW
            and not any(terms.detail.strides[k] for k in axes)
        ):
            count = self.constant(np.array(terms.size // math.prod(shape), terms.dtype), terms.device)
            times = formula("x * y", (terms.dtype,) * 2, terms.dtype).steps[0]
            terms = self.map(times, [self.with_window(terms, lambda own: own._replace(shape=shape)), count])
        elif shape != terms.shape:
            terms = self._new_fold(terms, fold.combine, axes)
        return self.evaluate(fold.finish, [terms, self.constant(np.array(float(parameter)), terms.device)])

    def _new_fold(self, terms: Symbol, combine: str, axes: Shape) -> Symbol:
        """Make the `FOLD` itself. Complex numbers can only be summed, a part at a time."""
        if terms.dtype.kind == "c":
            assert combine == "add"
            totals = [self._new_fold(self.complex_part(terms, k), combine, axes) for k in range(2)]
            return self.map_expression("complex(x, y)", terms.dtype, *totals)
        return self.interned(
            Kind.FOLD, shapes.after_reduction(terms.shape, axes), terms.dtype, [terms], (combine, axes)
        )

    def complex_part(self, z: Symbol, number: int) -> Symbol:
        """Return the real part of `z` if `number` is 0, and the imaginary part if it is 1."""
        name = ("real", "imag")[number]
        step = formula(f"x.{name}", (z.dtype,), dtypes.real_of(z.dtype)).steps[0]
        return self.map(step, [z], operator.attrgetter(name))

    # Indices

    def gather(self, x: Symbol, axis: int, indices: Sequence[Symbol], in_bounds: bool = False) -> Symbol:
        """Index `x` by `indices`, from `axis` on.

        `in_bounds` promises that they are int64, not negative and within the axes, so they need no clamping.
        """
        shape = indexing.gathered_shape(x.shape, axis, [index.shape for index in indices])
        indices = indices if in_bounds else self.clamp_indices(indices, x.shape[axis:])
        return self.interned(Kind.GATHER, shape, x.dtype, [x, *indices], axis)

    def clamp_indices(self, indices: Sequence[Symbol], sizes: Shape) -> list[Symbol]:
        """Wrap negative indices, and clamp all of them into bounds.

        A separate check reports a bad index, but may run after the access, so the access itself must be safe.
        """
        wrapped = "max(min(select(x < 0, x + y, x), y - 1), 0)"
        return [
            self.map(
                formula(wrapped, (index.dtype, int64), int64, int64).steps[0],
                [index, self.constant(np.array(size, int64), index.device)],
            )
            for index, size in zip(indices, sizes, strict=False)
        ]

    # Calls

    def call(
        self,
        function: Callable[..., Any] | Call,
        operands: Sequence[Symbol],
        results: Sequence[tuple[Shape, DType]],
        device: str,
    ) -> list[Symbol]:
        """Add a call, and return a symbol for each of the `results`, which are shapes and dtypes.

        `function` must return new arrays: one alone, or a sequence of them.
        """
        call = function if isinstance(function, Call) else Call(function, has_effect=False, may_raise=False)
        symbol = self.track_effect(self.new(Kind.CALL, (), bool_, device, operands, call))
        return [self.new(Kind.RESULT, *kind, device, [symbol], k) for k, kind in enumerate(results)]

    def check(self, flag: Symbol, report: Callable[..., Any], operands: Sequence[Symbol]) -> None:
        """Add a run-time check, which calls `report` to raise an error if the 0-d `flag` is true."""
        if flag not in self._interned:  # an earlier check of the same flag would raise first
            self._interned[flag] = flag
            call = Call(report, has_effect=True, may_raise=True, is_check=True)
            self.call(call, [flag, *operands], [], flag.device)

    def inline(
        self, results: Sequence[Symbol], given: dict[Symbol, Symbol], effects: Sequence[Symbol] = ()
    ) -> list[Symbol]:
        """Copy another graph's `results` and `effects` into this one, with the substitutions in `given`."""
        copies, name = dict(given), self.name
        for x in ancestors([*results, *effects], given.__contains__):
            if x not in given:
                copies[x] = self.rebuild(x, [copies[source] for source in x.inputs])
        self.name = name
        return [copies[x] for x in results]

    def register_residuals(self, symbols: Collection[Symbol], given: dict[Symbol, Symbol]) -> None:
        """Make a later repeat of the ops of `symbols` return their saved values, rather than recompute them.

        `symbols` belong to another graph. `given` maps them, and that graph's inputs, to symbols of this one.
        """
        copies, name = dict(given), self.name
        for x in ancestors(symbols, lambda x: x in given and x not in symbols):
            is_shared = x.kind in FUSIBLE or x.kind in (Kind.VIEW, Kind.CONSTANT)
            if is_shared and all(source in copies for source in x.inputs):
                inputs = [copies[source] for source in x.inputs]
                if x in symbols:
                    self._interned.setdefault((x.kind, x.shape, x.dtype, x.detail, tuple(inputs)), given[x])
                elif x not in given:
                    copies[x] = self.rebuild(x, inputs)
        self.name = name

    def rebuild(self, x: Symbol, inputs: Sequence[Symbol], detail: Any = None) -> Symbol:
        """Repeat the op of `x` on other inputs of the same shapes, with a new `detail` if one is given."""
        self.name, detail = x.name, x.detail if detail is None else detail
        if x.kind is Kind.VIEW and inputs[0].kind is Kind.VIEW:
            return self.view(inputs[0], detail, x.dtype)
        if x.kind is Kind.CONSTANT:
            return self.constant(detail, x.device)
        if inputs and x.kind not in (Kind.CALL, Kind.RESULT):
            return self.interned(x.kind, x.shape, x.dtype, inputs, detail)
        return self.track_effect(self.new(x.kind, x.shape, x.dtype, x.device, inputs, detail))

    def track_effect(self, symbol: Symbol) -> Symbol:
        """Add `symbol` to the graph's effects if it is an effectful call, and return it."""
        if symbol.kind is Kind.CALL and symbol.detail.has_effect:
            self.effects.append(symbol)
            symbol.scope = self.scope
        return symbol


@functools.cache
def _renumber(step: ScalarStep) -> ScalarStep:
    """Return a program's `step` with its registers numbered from 0, so that it can stand alone."""
    return step._replace(registers=tuple(range(len(step.registers))))
