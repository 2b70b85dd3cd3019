"""The record from which an elementwise op gets its dtypes, its kernels and its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import WEAK, Array, DType, OperandType
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive, Rule
from nbtensor._core.state import TensorState, as_target, as_tensor, device_of, wrap
from nbtensor._core.targets import kernel_package, placed
from nbtensor._core.tracing import tracing, tracing_with
from nbtensor._kernels.scalar.program import OPERAND_NAMES, Program, ScalarStep, Shortcut
from nbtensor._ops import eager
from nbtensor._ops.loop import ElementwiseLoop
from nbtensor._ops.signatures import Signature, ufunc_signature

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


RECORDS: dict[str, Elementwise] = {}
"""The records by name. The first of a name stays, and public ops are defined before internal variants."""


class Elementwise:
    """The record of an elementwise op over the operands x, y, z and w. Every path derives from it.

    Parameters
    ----------
    name
        The name in error messages. For a public op it is also the name of the exported function.
    expression
        Scalar code, which may call any public function of `_kernels/scalar`. A dict gives it by dtype kind,
        with "" for the default and "mixed" for signed with unsigned integers. With None, `ufunc` serves
        every size.
    ufunc
        The NumPy function for small arrays, or None to compile for every size.
    rules
        The derivative rule for each operand, or None for one that has no gradient.
    signature
        Maps the operands' kinds to the dtypes that they are computed in, followed by the result's dtype.
        The default is that of `ufunc`, so it is required unless that is a NumPy ufunc.
    takes_complex
        The default expression also holds for complex numbers. Otherwise they need one under the kind "c".
    widens
        float16 and bfloat16 are computed as float32.
    on_numbers
        How `nbt.elementwise` and `nbt.njit` pass numbers to the op: "float" converts integers first, "any"
        keeps them, and "never" leaves the op out. The default is "float" if the signature converts integers.
    numpy_first
        Given tensors, NumPy's function of this name dispatches to the op only if one is tracked, traced or
        on a GPU. Otherwise NumPy computes its own result.
    shortcut
        A faster expression for common values, with the test that says where it holds.
    scalar_call
        The float expression calls the C library and cannot be vectorized. So the CPU's threads run the
        ufunc's own loop instead, which often has a SIMD version.
    unvectorized
        An expression that is faster one element at a time, for `njit`'s loops that cannot be vectorized.
    cheap
        The reverse sweep of `njit` computes the result again, since that costs less than storing it.
    operator
        The Python operator that equals `ufunc` on NumPy's scalars, where it costs a fifth as much.
    memory_bound
        NumPy's loop is as fast as memory, so it serves larger arrays than usual. `operator` implies this.
    unmasked
        A faster `ufunc` that does not mask zeros, and so gives either the same result or NaN.
    """

    def __init__(
        self,
        name: str,
        expression: str | dict[str, str] | None,
        ufunc: Callable[..., Any] | None,
        *rules: Rule | None,
        signature: Signature | None = None,
        takes_complex: bool = False,
        widens: bool = True,
        on_numbers: Literal["float", "any", "never"] | None = None,
        numpy_first: bool = False,
        shortcut: Shortcut | None = None,
        scalar_call: bool = False,
        unvectorized: str | None = None,
        cheap: bool = False,
        operator: Callable[[Any, Any], Any] | None = None,
        memory_bound: bool = False,
        unmasked: Callable[..., Any] | None = None,
    ) -> None:
        self.name, self.expression, self.ufunc, self.shortcut = name, expression, ufunc, shortcut
        self.numpy_first, self.unvectorized, self.cheap = numpy_first, unvectorized, cheap
        self.operator, self.memory_bound = operator, memory_bound or operator is not None
        self._on_numbers, self._operand_count = on_numbers, len(rules)
        if signature is None and not isinstance(ufunc, np.ufunc):
            raise TypeError(f"{name}: an op with no NumPy ufunc needs a signature, to choose its dtypes")
        self.signature = signature or functools.partial(ufunc_signature, ufunc)
        self.primitive = Primitive(
            name, _forward, *rules, inputs=OPERAND_NAMES, stacks=True, shape=_shape, lowering=_lower
        )
        self._widens, self._scalar_call, self._unmasked = widens, scalar_call, unmasked
        self._takes_complex = takes_complex or (isinstance(expression, dict) and "c" in expression)
        self.loops: dict[tuple[OperandType | None, ...], ElementwiseLoop] = {}
        self.unary = eager.unary(self)
        self.binary = eager.binary(self, lambda x, y, out: self(x, y, out=out))
        RECORDS.setdefault(name, self)

    @property
    def on_numbers(self) -> str:
        """The option `on_numbers`, with its default worked out from the signature."""
        if self._on_numbers is not None:
            return self._on_numbers
        if self.expression is None or not self._operand_count:
            return "never"
        try:
            resolved = self.signature(*[dtypes.int64] * self._operand_count)
        except TypeError:
            return "never"
        return "float" if all(dtype.kind == "f" for dtype in resolved) else "never"

    def __call__(self, *values: Any, out: Tensor | None = None) -> Tensor:
        """Run the op on any operands, in any mode. `unary` and `binary` are its fast paths on the CPU."""
        if (trace := tracing()) is not None and (result := trace.elementwise(self, values, out)) is not None:
            return result
        if out is not None:
            return as_target(out, self.name)._compute(self, values)
        operands, loop = self.bind(values)
        return apply(self.primitive, *operands, loop=loop)

    def bind(self, values: Sequence[Any], out: Tensor | None = None) -> tuple[list[Tensor], ElementwiseLoop]:
        """Return the operands as tensors, and the loop for their dtypes."""
        kinds: list[OperandType] = []
        operands, device = list(values), device_of(values if out is None else (*values, out))
        for k, value in enumerate(values):
            if type(value) in WEAK:
                kinds.append(type(value))
                continue
            if not isinstance(value, TensorState):
                operands[k] = value = as_tensor(value, self.name, device)
            kinds.append(value._array.dtype)
        loop = self.loops.get(tuple(kinds)) or self._resolve(tuple(kinds))
        for k, kind in enumerate(kinds):
            if type(kind) is type:
                device = device_of((*operands, out))  # an operand may be another library's GPU array
                operands[k] = wrap(placed(loop.number(k, values[k]), device), device)
        if not loop.compiles and is_cuda(device_of(operands)):
            what = "" if self.expression is None else " of complex numbers"
            kernel_package(device_of(operands)).operands.unsupported(self.name + what)
        shapes.broadcast(self.name, *[x._array.shape for x in operands])
        return operands, loop

    def _resolve(self, kinds: tuple[OperandType, ...]) -> ElementwiseLoop:
        """Build and cache the loop for these kinds, each a dtype or the type of a Python number."""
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
        # A comparison rounds Python numbers first, so that a float16 equals the literal that it came from.
        numbers = promoted if dtype.kind == "b" else working
        inputs = tuple(w if isinstance(kind, type) else kind for kind, w in zip(kinds, numbers, strict=True))
        shortcut = None if working[0].kind == "c" else self.shortcut
        step = ScalarStep(self._expression_for(working), tuple(range(len(kinds))), working, dtype, shortcut)
        ufunc = self.ufunc
        if self._scalar_call and dtype.kind in "fc" and {*inputs, *working} == {dtype}:
            step = step._replace(ufunc=getattr(ufunc, "__name__", None))
        if ufunc is not None and inputs != working:
            ufunc = functools.partial(_call_in_dtypes, ufunc, working, dtype)
        unmasked = self._unmasked if inputs == working else None
        return self.loops.setdefault(
            kinds, ElementwiseLoop(self, Program(inputs, (step,)), ufunc, unmasked, compiles)
        )

    def _expression_for(self, working: Sequence[DType]) -> str:
        if not self._takes_complex and any(dtype.kind == "c" for dtype in working):
            return ""
        if not isinstance(self.expression, dict):
            return self.expression or ""
        kind = "mixed" if {dtype.kind for dtype in working} == {"i", "u"} else working[0].kind
        return next(
            (code for kinds, code in self.expression.items() if kind in kinds.split()), self.expression[""]
        )


def evaluate_program(program: Program, *operands: Tensor) -> Tensor:
    """Run a scalar program over broadcast operands, and record no gradient."""
    if (trace := tracing_with(*operands)) is not None:
        return trace.evaluate(program, operands)
    device = operands[0].device
    return wrap(kernel_package(device).elementwise.evaluate(program, [x._array for x in operands]), device)


def _forward(kernels: Any, *arrays: Array, loop: ElementwiseLoop) -> Array:
    return loop.compute(kernels, *arrays)


def _shape(*arrays: Array, loop: ElementwiseLoop) -> tuple[shapes.Shape, DType]:
    return shapes.broadcast("elementwise", *[x.shape for x in arrays]), loop.program.dtype


def _lower(trace: Any, *operands: Tensor, loop: ElementwiseLoop) -> Tensor | None:
    return trace.map(loop.program.steps[0], operands, loop.ufunc) if loop.compiles else None


def _call_in_dtypes(
    ufunc: Callable[..., Any], working: Sequence[DType], dtype: DType, *arrays: Array
) -> Array:
    """Call `ufunc` on the arrays converted to the `working` dtypes, and return `dtype`."""
    converted = [
        a != 0 if kind.kind == "b" else a.astype(kind, copy=False)
        for a, kind in zip(arrays, working, strict=True)
    ]
    result = ufunc(*converted)
    return result.astype(dtype, copy=False) if getattr(result, "ndim", 0) else np.asarray(result, dtype)
