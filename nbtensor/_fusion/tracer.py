"""What ops do while a function is traced.

Elementwise ops, and the views and reductions of their results, wait as symbols. Any other op first has its
inputs computed, and then runs as it always does. All that runs goes on a tape.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.graphs import ordered
from nbtensor._core.apply import apply, common_device
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import wrap
from nbtensor._core.targets import placed
from nbtensor._core.tracing import traced_by
from nbtensor._fusion import views
from nbtensor._fusion.decompositions import DECOMPOSITIONS
from nbtensor._fusion.pending import Pending
from nbtensor._fusion.planner import planned
from nbtensor._fusion.region import region_for
from nbtensor._fusion.symbols import Kind, Symbol
from nbtensor._fusion.tape import Tape, run_step
from nbtensor._kernels.scalar.fold import extreme_of, totalling
from nbtensor._kernels.scalar.program import Program, cast
from nbtensor._ops.elementwise import Loop
from nbtensor._tensor import Tensor

_SETTLED = (
    bool,
    int,
    float,
    str,
    slice,
    np.dtype,
    Loop,
    type(None),
    type(...),
)  # options that hold no values


class Tracer:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tape = Tape(inputs)
        self.values: dict[Symbol, Tensor] = {}
        self._leaves: dict[int, Symbol] = {}
        self._numbers: dict[tuple[Any, ...], Tensor] = {}
        self._waiting: weakref.WeakValueDictionary[int, Pending] = weakref.WeakValueDictionary()

    # What the ops call

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
        x, _ = inputs[0], common_device(inputs, primitive.name)
        function = functools.partial(apply, primitive, **options)
        if all(part.size and part.dtype.kind != "c" for part in inputs):
            if symbol := self._as_symbol(primitive, inputs, options):
                return self.tensor_for(symbol)
            if (
                isinstance(x, Pending)
                and (found := self._of_pending(primitive, x, options, function)) is not None
            ):
                return found
        by_values = not (primitive.view or "loop" in options) and any(
            part.dtype.kind in "biu" for part in inputs[1:]
        )
        if by_values or not _is_settled(
            [*options.values()]
        ):  # such as indices, which were checked beforehand
            self.spoil()
        return self._run(function, inputs, is_recording())[0]

    def constant(self, array: Array, device: str, shared: bool) -> Tensor:
        key = array.dtype, array.shape, array.tobytes(), device
        if key not in self._numbers:
            self._numbers[key] = wrap(placed(array, device), device)
            self.tape.add_constant(self._numbers[key])
        with traced_by(self):
            return self._numbers[key] if shared else self._numbers[key].copy()

    def detach(self, x: Tensor) -> Tensor:
        if not isinstance(x, Pending):
            return self._run(Tensor.detach, [x], is_recording())[0]
        return self._view(x, views.moved(x.symbol, [*range(x.ndim)], x.shape, False), Tensor.detach)

    def replace(self, out: Tensor, result: Tensor) -> bool:
        if not isinstance(out, Pending) or out.origin or out.is_viewed or out.symbol in self.values:
            return False
        if out.symbol.records != is_recording() or (out.shape, out.device) != (result.shape, result.device):
            return False
        out.symbol = self.symbol_of(result.astype(out.dtype, copy=not isinstance(result, Pending)))
        return True

    def before_write(self, target: Tensor) -> None:
        """What has yet to read the target must do so now."""

        def reads(x: Pending) -> bool:
            if x.origin is not None:
                return not isinstance(x.origin[0], Pending) or reads(x.origin[0])
            every = ordered([x.symbol], lambda symbol: () if symbol in self.values else symbol.inputs)
            known = [self.values[s] for s in every if s in self.values and s.device == target.device]
            return any(np.may_share_memory(value._data, data) for value in known)

        data = target._data
        self.spoil()
        self.realize([x for x in self.waiting() if reads(x)])

    def spoil(self) -> None:
        self.tape.spoiled = True

    # Between tensors and symbols

    def symbol_of(self, x: Tensor) -> Symbol:
        if isinstance(x, Pending) and x.tracer is self:
            return x.symbol
        if id(x) not in self._leaves:
            room = math.prod(size for size, stride in zip(x.shape, x._data.strides, strict=True) if stride)
            self.bind(Symbol(Kind.LEAF, x.shape, x.dtype, x.device, room=room), x)
        return self._leaves[id(x)]

    def bind(self, symbol: Symbol, x: Tensor) -> None:
        self.values[symbol], self._leaves[id(x)] = x, symbol

    def tensor_for(self, symbol: Symbol, origin: Any = None) -> Tensor:
        x = Pending(self, symbol, origin)
        self._waiting[id(x)] = x
        return x

    def waiting(self) -> list[Pending]:
        return [x for x in self._waiting.values() if isinstance(x, Pending)]

    def realize(self, tensors: Iterable[Tensor]) -> None:
        """Compute those that are pending, together."""
        pending = [x for x in tensors if isinstance(x, Pending)]
        every = ordered(
            pending, lambda x: x.origin[:1] if x.origin and isinstance(x.origin[0], Pending) else ()
        )
        if any(x.symbol.within for x in every):
            raise TypeError("this needs a whole tensor, so it cannot be done within a loop")
        for outputs in planned([x.symbol for x in every if x.origin is None], self.values):
            self._compute(outputs)
        for x in every:
            symbol, origin = x.symbol, x.origin
            computed = self._run(origin[1], origin[:1], symbol.records)[0] if origin else self.values[symbol]
            x.settle(computed)
            self.tape.add_alias(x, computed)
            if origin is None:
                self.bind(symbol, x)

    def _compute(self, outputs: list[Symbol]) -> None:
        every = ordered(outputs, lambda x: () if x in self.values else x.inputs)
        inputs, symbols = [x for x in every if x in self.values], [x for x in every if x not in self.values]
        ops, values = [x for x in symbols if x.kind is not Kind.VIEW], {x: self.values[x] for x in inputs}
        if any(x.kind is Kind.FINAL for x in ops) or (len(ops) > 1 and any(x.size > 1 for x in every)):
            tensors = [*values.values()]
            found = self._run(
                region_for(inputs, tensors, symbols, outputs), tensors, any(x.records for x in outputs)
            )
            self.values |= zip(outputs, found, strict=True)
            return
        for x in symbols:  # one op, or ops on lone numbers, need no kernel of their own
            function = (
                functools.partial(apply, x.primitive, **x.options)
                if x.primitive
                else functools.partial(views.taken, view=x)
            )
            values[x] = self._run(function, [values[source] for source in x.inputs], x.records)[0]
        self.values |= {x: values[x] for x in outputs}

    def _run(self, function: Callable[..., Any], inputs: Sequence[Tensor], records: bool) -> list[Tensor]:
        self.realize(inputs)
        with traced_by(None):
            outputs = run_step(function, inputs, records)
        self.tape.add_step(function, inputs, outputs, records)
        return outputs

    def _as_symbol(
        self, primitive: Primitive, inputs: Sequence[Tensor], options: dict[str, Any]
    ) -> Symbol | None:
        x, name = inputs[0], primitive.name
        dtype, shape, kind = options.get("dtype") or x.dtype, x.shape, Kind.MAP
        if "loop" in options and options["loop"].compiles:
            detail, shape = (
                options["loop"].program.steps[0],
                shapes.broadcast(name, *(part.shape for part in inputs)),
            )
            dtype = detail.dtype
        elif name == "copy" and dtype.kind != "c":
            detail = cast(x.dtype, dtype).steps[0]
        elif name in ("sum", "max", "min") and isinstance(x, Pending) and dtype.kind != "c":
            dtype = (options["dtype"] or dtypes.summed(dtype)) if name == "sum" else dtype
            fold = (
                totalling(x.dtype, dtype, "add")
                if name == "sum"
                else extreme_of(Program((dtype,)), name == "max")
            )
            kind, detail = Kind.FOLD, (fold, options["axes"], bool(options["keepdims"]))
            shape = shapes.collapsed(x.shape, *detail[1:])
        else:
            return None
        sources = tuple(map(self.symbol_of, inputs))
        return Symbol(kind, shape, dtype, x.device, sources, detail, primitive, options, is_recording())

    def _of_pending(
        self, primitive: Primitive, x: Pending, options: dict[str, Any], function: Any
    ) -> Tensor | None:
        name = primitive.name
        if primitive.view:
            symbol = views.view_of(x.symbol, name, options, is_recording(), self.values, self._cut)
            return None if symbol is None else self._view(x, symbol, function)
        if name not in DECOMPOSITIONS or not (name == "mean" or x.symbol.is_blown_up):
            return None
        found = DECOMPOSITIONS[name](x, **{key: value for key, value in options.items() if key != "keepdims"})
        return found if found is None or options.get("keepdims", True) else found.squeeze(options["axes"])

    def _cut(self, symbol: Symbol, key: tuple[slice, ...]) -> Symbol:
        whole = self.values[symbol] if symbol in self.values else self.tensor_for(symbol)
        return self.symbol_of(self._run(lambda x: x[key], [whole], is_recording())[0])

    def _view(self, x: Pending, symbol: Symbol, function: Callable[[Tensor], Tensor]) -> Tensor:
        x.is_viewed = True
        return self.tensor_for(symbol, (x, function))


def _is_settled(option: Any) -> bool:
    return all(map(_is_settled, option)) if isinstance(option, tuple | list) else isinstance(option, _SETTLED)
