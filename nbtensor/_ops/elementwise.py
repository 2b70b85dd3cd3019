"""The record from which an elementwise op gets its dtypes, its kernels and its gradient."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.quiet import quiet
from nbtensor._core.apply import apply, kernels_for
from nbtensor._core.primitive import Primitive, Rule
from nbtensor._core.state import TensorState, as_tensor, device_of, wrap
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.program import OPERAND_NAMES, Program, Shortcut, Step

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

Kind: TypeAlias = "DType | type"  # `int` and `float` stand for Python's numbers, which adapt to tensors
Signature: TypeAlias = Callable[..., Sequence[DType]]


class Loop(NamedTuple):
    """An op for certain dtypes: as a scalar program, and if NumPy gives the same, as a NumPy call."""

    program: Program
    ufunc: Callable[..., Any] | None


class Elementwise:
    """An op over the operands x, y and z, with one rule for each that gradients flow to.

    `expression` is scalar code, or a dict of it by dtype kind. `ufunc` serves small arrays. `signature`
    maps the operands' kinds to the dtypes that they are computed in, then the result's. By default it
    is that of `ufunc`.
    """

    def __init__(
        self,
        name: str,
        expression: str | dict[str, str],
        ufunc: Callable[..., Any] | None,
        *rules: Rule | None,
        signature: Signature | None = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        self.name, self.expression, self.ufunc, self.shortcut = name, expression, ufunc, shortcut
        self.signature = signature or functools.partial(ufunc_signature, ufunc)
        self.primitive = Primitive(name, _forward, *rules, inputs=OPERAND_NAMES)
        self._loops: dict[tuple[Kind, ...], Loop] = {}
        self._plain: dict[DType, Loop] = {}  # for operands that all have one dtype

    def __call__(self, *values: Any) -> Tensor:
        operands, loop, size = self.bind(values)
        return apply(self.primitive, *operands, loop=loop, size=size)

    # The next two do the same. They take a short way for untracked tensors of one dtype and shape, where
    # `bind` and `apply` would cost more than many a loop.

    def unary(self, x: Any) -> Tensor:
        if isinstance(x, TensorState) and x._node is None and x._base is None:
            a = x._data
            if loop := self._plain.get(a.dtype):
                compute = kernels_for(x._device).elementwise.compute
                return wrap(compute(loop.program, loop.ufunc, (a,), a.size), x._device)
        return self(x)

    def binary(self, x: Any, y: Any) -> Tensor:
        tensors = type(x) is type(y) and isinstance(x, TensorState)
        if tensors and x._node is y._node is x._base is y._base is None and x._device is y._device:
            a, b = x._data, y._data
            if a.dtype is b.dtype and a.shape == b.shape and (loop := self._plain.get(a.dtype)):
                program, ufunc = loop
                if ufunc is not None and 1 < a.size < tuning.small_size * tuning.PLAIN_FACTOR:
                    return wrap(quiet().run(ufunc, a, b), x._device)
                compute = kernels_for(x._device).elementwise.compute
                return wrap(compute(program, ufunc, (a, b), a.size), x._device)
        return self(x, y)

    def bind(self, values: Sequence[Any]) -> tuple[list[Tensor], Loop, int]:
        """The operands as tensors, the loop for their dtypes, and the size of the result."""
        kinds: list[Kind] = []
        operands, sizes = list(values), set()
        for k, value in enumerate(values):
            if type(value) is float or type(value) is int:
                kinds.append(type(value))
                continue
            if not isinstance(value, TensorState):
                operands[k] = value = as_tensor(value, self.name, device_of(values))
            kinds.append(value._data.dtype)
            sizes.add(value._data.shape)
        loop = self._loops.get(tuple(kinds)) or self._resolve(tuple(kinds))
        for k, kind in enumerate(kinds):
            if kind is float or kind is int:
                operands[k] = wrap(_scalar(values[k], loop.program.inputs[k], self.name), device_of(values))
        if len(sizes) == 1:
            return operands, loop, math.prod(*sizes)
        return operands, loop, math.prod(shapes.broadcast(self.name, *[x._data.shape for x in operands]))

    def _resolve(self, kinds: tuple[Kind, ...]) -> Loop:
        given = kinds
        if all(isinstance(kind, type) for kind in kinds):
            given = tuple(map(np.dtype, kinds))
        try:
            *working, dtype = self.signature(*given)
        except TypeError:
            listed = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
            raise TypeError(f"{self.name}: not defined for {listed}; convert with astype") from None
        inputs = tuple(w if isinstance(kind, type) else kind for kind, w in zip(kinds, working, strict=True))
        expression = self.expression
        if isinstance(expression, dict):
            key = "mixed" if {w.kind for w in working} == {"i", "u"} else working[0].kind
            expression = next(
                (code for keys, code in expression.items() if key in keys.split()), expression[""]
            )
        step = Step(expression, tuple(range(len(kinds))), tuple(working), dtype, self.shortcut)
        ufunc = self.ufunc
        if ufunc is not None and inputs != tuple(working):
            ufunc = functools.partial(_converting, ufunc, working)
        loop = self._loops[kinds] = Loop(Program(inputs, (step,)), ufunc)
        if all(kind is inputs[0] for kind in kinds):
            self._plain[inputs[0]] = loop
        return loop


def ufunc_signature(ufunc: Any, *kinds: Kind) -> Sequence[DType]:
    """NumPy's choice, but with float32 for small integers, where it would take float16."""
    chosen = ufunc.resolve_dtypes((*kinds, None))
    return [dtypes.float32 if dtype == np.float16 else dtype for dtype in chosen]


def floating(*kinds: Kind) -> Sequence[DType]:
    """The signature of an op that works in, and gives, the operands' common float type."""
    return [dtypes.floating(dtypes.promoted(*kinds))] * (len(kinds) + 1)


def common(*kinds: Kind) -> Sequence[DType]:
    """The signature of an op that works in, and gives, the operands' common type."""
    return [dtypes.promoted(*kinds)] * (len(kinds) + 1)


def _forward(kernels: Any, *arrays: Array, loop: Loop, size: int) -> Array:
    return kernels.elementwise.compute(loop.program, loop.ufunc, arrays, size)


def _converting(ufunc: Callable[..., Any], working: Sequence[DType], *arrays: Array) -> Array:
    return ufunc(*[a.astype(dtype, copy=False) for a, dtype in zip(arrays, working, strict=True)])


def _scalar(value: float, dtype: DType, op: str) -> Array:
    try:
        return quiet().run(np.array, value, dtype)
    except OverflowError:
        raise OverflowError(f"{op}: {value} does not fit {dtype}; convert the tensor with astype") from None
