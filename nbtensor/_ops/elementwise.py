"""The record from which an elementwise op gets its dtypes, its kernels and its gradient."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.dtypes import WEAK, Array, DType, Kind
from nbtensor._base.quiet import quiet
from nbtensor._core.apply import apply, noted, record
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.observers import observers
from nbtensor._core.primitive import Primitive, Rule
from nbtensor._core.state import TensorState, as_target, as_tensor, device_of, wrap
from nbtensor._core.targets import kernels_of, placed
from nbtensor._core.tracing import tracing, tracing_with
from nbtensor._kernels import cpu
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.program import OPERAND_NAMES, Program, Shortcut, Step
from nbtensor._ops.signatures import Signature, ufunc_signature

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_BOUND_BY_MEMORY = {
    np.add, np.subtract, np.multiply, np.divide, np.negative, np.absolute, np.square,
    np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal,
    np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert,
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Loop:
    """An op for certain dtypes: as a scalar program, and if NumPy gives the same, as a NumPy call."""

    program: Program
    ufunc: Callable[..., Any] | None
    hasty: Callable[..., Any] | None
    compiles: bool  # if not, `ufunc` serves every size
    fused: dict[Any, Any]  # what `fused_rules` has made of its rules, by position
    small: dict[str, Any]  # the options of each node whose operands are small, alike, and on the CPU
    patience: int  # how many times `tuning.small_size` NumPy keeps up for, on operands of one shape


class Elementwise:
    """An op over the operands x, y and z, with one rule for each that gradients flow to.

    `expression` is scalar code, or a dict of it by dtype kind. `ufunc` serves small
    arrays, and all if there is no expression. `signature` maps the operands' kinds to the dtypes that they
    are computed in, then the result's. By default it is that of `ufunc`. Unless `widens` is false,
    halves are computed as float32. With `scalar_call`, the float expression calls the C library and
    cannot vectorize, so the CPU's threads run the ufunc's own loop, which often does. `hasty` is
    quicker than `ufunc`, and gives the same or else NaN. Complex numbers have an expression only under
    the kind "c", or if `takes_complex` says that the general one holds for them.
    """

    def __init__(
        self,
        name: str,
        expression: str | dict[str, str] | None,
        ufunc: Callable[..., Any] | None,
        *rules: Rule | None,
        signature: Signature | None = None,
        shortcut: Shortcut | None = None,
        widens: bool = True,
        scalar_call: bool = False,
        hasty: np.ufunc | None = None,
        takes_complex: bool = False,
    ) -> None:
        self.name, self.expression, self.ufunc, self.shortcut = name, expression, ufunc, shortcut
        self.signature = signature or functools.partial(ufunc_signature, ufunc)
        self.primitive = Primitive(
            name, _forward, *rules, inputs=OPERAND_NAMES, stacks=True, shape=_shape, lowering=_lowered
        )
        self._widens, self._scalar_call, self._hasty = widens, scalar_call, hasty
        self._takes_complex = takes_complex or (isinstance(expression, dict) and "c" in expression)
        self._loops: dict[tuple[Kind, ...], Loop] = {}
        self._plain: dict[DType, Loop] = {}  # for operands that all have one dtype

    def __call__(self, *values: Any, out: Tensor | None = None) -> Tensor:
        if out is not None:
            return as_target(out, self.name)._compute(self, values)
        if tracing() is None and not observers() and (data := self._untracked(values)) is not None:
            return wrap(data)
        operands, loop, size = self.bind(values)
        return apply(self.primitive, *operands, loop=loop, size=size)

    # The next two do the same. They take a short way for tensors of one dtype and shape, where `bind`
    # would cost more than many a loop.

    def unary(self, x: Any, out: Tensor | None = None) -> Tensor:
        if out is None is tracing() and isinstance(x, TensorState):
            a = x._array
            if loop := self._plain.get(a.dtype):
                if 0 < a.size < tuning.small_size and a.ndim and loop.ufunc and x._device is CPU:
                    result, options = wrap(quiet().run(loop.ufunc, a)), loop.small
                else:
                    result, options = _computed(loop, x._device, a), {"loop": loop}
                if x._node is not None and is_recording():
                    result._node = record(self.primitive, result, (x,), options)  # type: ignore[arg-type]
                    return result
                if x._base is None and not observers():
                    return result
                return noted(self.primitive, result, (x,), options)  # type: ignore[arg-type]
        return self(x, out=out)

    def binary(self, x: Any, y: Any, out: Tensor | None = None) -> Tensor:
        if out is None is tracing() and isinstance(x, TensorState) and isinstance(y, TensorState):
            a, b, device = x._array, y._array, x._device
            alike = a.dtype is b.dtype and a.shape == b.shape and device is y._device
            if alike and (loop := self._plain.get(a.dtype)):
                if 0 < a.size < tuning.small_size and a.ndim and loop.ufunc and device is CPU:
                    result, options = wrap(quiet().run(loop.ufunc, a, b)), loop.small
                else:
                    result, options = _computed(loop, device, a, b), {"loop": loop}
                if (x._node is not None or y._node is not None) and is_recording():
                    result._node = record(self.primitive, result, (x, y), options)  # type: ignore[arg-type]
                    return result
                if x._base is y._base is None and not observers():
                    return result
                return noted(self.primitive, result, (x, y), options)  # type: ignore[arg-type]
        return self(x, y, out=out)

    def _untracked(self, values: tuple[Any, ...]) -> Array | None:
        """The result for Python numbers and untracked tensors on the CPU, whose loop is known. Else None."""
        kinds: list[Kind] = []
        arrays, sizes = [], set()
        for value in values:
            if isinstance(value, TensorState):
                if value._device is not CPU or value._node or (value._base is not None and value._base._node):
                    return None
                value = value._array
                kinds.append(value.dtype)
                sizes.add(value.shape)
            else:
                kinds.append(type(value))
            arrays.append(value)
        loop = self._loops.get(tuple(kinds))
        if loop is None or not loop.compiles or not sizes:
            return None
        for k, kind in enumerate(kinds):
            if type(kind) is type:
                arrays[k] = _scalar(arrays[k], loop.program.inputs[k], self.name)
        if len(sizes) == 1:
            size = math.prod(sizes.pop()) // loop.patience
        else:
            size = math.prod(shapes.broadcast(self.name, *[a.shape for a in arrays]))
        return cpu.elementwise.compute(loop.program, loop.ufunc, arrays, size)

    def bind(self, values: Sequence[Any], out: Tensor | None = None) -> tuple[list[Tensor], Loop, int]:
        """The operands as tensors, the loop for their dtypes, and the size that decides how it is run."""
        kinds: list[Kind] = []
        operands, sizes = list(values), set()
        for k, value in enumerate(values):
            if type(value) in WEAK:
                kinds.append(type(value))
                continue
            if not isinstance(value, TensorState):
                operands[k] = value = as_tensor(value, self.name, device_of((*values, out)))
            kinds.append(value.dtype)
            sizes.add(value.shape)
        loop = self._loops.get(tuple(kinds)) or self._resolve(tuple(kinds))
        for k, kind in enumerate(kinds):
            if type(kind) is type:
                device = device_of((*operands, out))
                number = _scalar(values[k], loop.program.inputs[k], self.name)
                operands[k] = wrap(placed(number, device), device)
        if not loop.compiles and is_cuda(device_of(operands)):
            what = " of complex numbers" * (self.expression is not None)
            kernels_of(device_of(operands)).operands.unsupported(self.name + what)
        shape = sizes.pop() if len(sizes) == 1 else shapes.broadcast(self.name, *[x.shape for x in operands])
        return operands, loop, math.prod(shape) if loop.compiles else -1

    def _resolve(self, kinds: tuple[Kind, ...]) -> Loop:
        given = tuple(map(np.dtype, kinds)) if all(isinstance(kind, type) for kind in kinds) else kinds
        try:
            *promoted, dtype = dtypes.resolved(self.signature, given)
            compiles = bool(self._expression_for(promoted))
            if not compiles and self.ufunc is None:
                raise TypeError
        except TypeError:
            listed = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
            raise TypeError(f"{self.name}: not defined for {listed}; convert with astype") from None
        working = tuple(map(dtypes.computed, promoted) if self._widens else promoted)
        numbers = promoted if dtype.kind == "b" else working  # so that a half equals the literal it came from
        inputs = tuple(w if isinstance(kind, type) else kind for kind, w in zip(kinds, numbers, strict=True))
        shortcut = None if working[0].kind == "c" else self.shortcut
        step = Step(self._expression_for(working), tuple(range(len(kinds))), working, dtype, shortcut)
        ufunc = self.ufunc
        if self._scalar_call and dtype.kind in "fc" and {*inputs, *working} == {dtype}:
            step = step._replace(ufunc=getattr(ufunc, "__name__", None))
        if ufunc is not None and inputs != working:
            ufunc = functools.partial(_converting, ufunc, working, dtype)
        hasty = self._hasty if self._hasty and inputs == working else ufunc
        plain = isinstance(ufunc, np.ufunc) and ufunc in _BOUND_BY_MEMORY
        patience = tuning.patience(working[0]) if plain else 1
        loop = self._loops[kinds] = Loop(Program(inputs, (step,)), ufunc, hasty, compiles, {}, {}, patience)
        loop.small["loop"] = loop
        turns_complex = dtype.kind == "c" != inputs[0].kind  # then the walk must take a cotangent's real part
        if compiles and all(kind is inputs[0] for kind in kinds) and not turns_complex:
            self._plain[inputs[0]] = loop
        return loop

    def _expression_for(self, working: Sequence[DType]) -> str:
        if not self._takes_complex and any(dtype.kind == "c" for dtype in working):
            return ""
        if not isinstance(self.expression, dict):
            return self.expression or ""
        kind = "mixed" if {dtype.kind for dtype in working} == {"i", "u"} else working[0].kind
        return next(
            (code for kinds, code in self.expression.items() if kind in kinds.split()), self.expression[""]
        )


def evaluated(program: Program, *operands: Tensor) -> Tensor:
    """A scalar program over broadcast operands, with no gradient."""
    if (trace := tracing_with(*operands)) is not None:
        return trace.evaluate(program, operands)
    device = operands[0].device
    return wrap(kernels_of(device).elementwise.evaluate(program, [x._array for x in operands]), device)


def _computed(loop: Loop, device: str, *arrays: Array) -> Tensor:
    """For arrays of one shape."""
    size = arrays[0].size // loop.patience
    return wrap(kernels_of(device).elementwise.compute(loop.program, loop.ufunc, arrays, size), device)


def _forward(kernels: Any, *arrays: Array, loop: Loop, size: int | None = None) -> Array:
    size = arrays[0].size if size is None else size
    return kernels.elementwise.compute(loop.program, loop.ufunc, arrays, size)


def _shape(*arrays: Array, loop: Loop, size: int | None = None) -> tuple[shapes.Shape, DType]:
    return shapes.broadcast("elementwise", *[x.shape for x in arrays]), loop.program.dtype


def _lowered(trace: Any, *operands: Tensor, loop: Loop, size: int | None = None) -> Tensor | None:
    return trace.map(loop.program.steps[0], operands, loop.ufunc) if loop.compiles else None


def _converting(ufunc: Callable[..., Any], working: Sequence[DType], dtype: DType, *arrays: Array) -> Array:
    converted = [
        a != 0 if kind.kind == "b" else a.astype(kind, copy=False)
        for a, kind in zip(arrays, working, strict=True)
    ]
    found = ufunc(*converted)
    return found.astype(dtype, copy=False) if getattr(found, "ndim", 0) else np.asarray(found, dtype)


def _scalar(value: float, dtype: DType, op: str) -> Array:
    try:
        return quiet().run(np.array, value, dtype)
    except OverflowError:
        raise OverflowError(f"{op}: {value} does not fit {dtype}; convert the tensor with astype") from None
