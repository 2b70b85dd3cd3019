"""The `elementwise` decorator, which compiles a scalar function into a broadcasting op."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._compile.fuse import Fused
from nbtensor._core.apply import check, node_of, raiser
from nbtensor._core.node import ancestry, next_number
from nbtensor._core.state import as_tensor, device_of
from nbtensor._core.tracing import lifted, tracing, tracing_with
from nbtensor._frontend.elementwise_frame import ElementwiseFrame
from nbtensor._frontend.messages import type_name
from nbtensor._frontend.numbers import Numbers
from nbtensor._frontend.source import source_of
from nbtensor._ops.chain import flat
from nbtensor._ops.elementwise import Elementwise
from nbtensor._tensor import Tensor

# Broadcasts x against y, and gives y a zero gradient. It ties a result to an argument that it does not use.
_BROADCAST_WITH = Elementwise("beside", "x", None, lambda g: g, flat, signature=lambda x, y: [x, y, x])


class ScalarFunction(Fused[..., Any]):
    """What `elementwise` returns."""

    _needs_trace = True

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, types.FunctionType):
            raise TypeError(
                f"elementwise: needs a Python function, not {type_name(function)}; "
                "wrap it in a `def` or a lambda"
            )
        super().__init__(function)
        source_of(function, "elementwise")  # read the source now, before its file can change

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        given, name = [*arguments, *options.values()], self._function.__name__
        device = device_of(given)
        given = [
            as_tensor(x, name, device) if isinstance(x, list | np.ndarray | np.generic) else x for x in given
        ]
        real = _float_type(given, name)
        given = [
            as_tensor(x, name, device, real if type(x) is float else None) if type(x) in dtypes.WEAK else x
            for x in given
        ]
        if (trace := tracing()) is not None:  # these calls may abandon the trace, so they come first
            trace.pick_selections()
            tracing_with(*[x for x in given if isinstance(x, Tensor)])
        return self._call(given[: len(arguments)], dict(zip(options, given[len(arguments) :], strict=True)))

    def _run(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        function: Any = self._function
        tensors = [x for x in (*arguments, *options.values()) if isinstance(x, Tensor)]
        shape = shapes.broadcast(function.__name__, *(x.shape for x in tensors))
        real = _float_type(tensors, function.__name__)
        numbers = Numbers(dtypes.computed(real), device_of(tensors))

        for x in (x for x in tensors if x.dtype == dtypes.uint64):
            message = (
                f"{function.__name__}: a uint64 argument is 2**63 or more, but integers are computed as "
                "int64; convert it with astype(float)"
            )
            check(x >= 2**63, raiser(OverflowError, message))

        def as_argument(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if 0 in shape:  # with no elements, only the types of the results matter, so a zero stands in
                return numbers.tensor(numbers.dtype_of(x).type(0).item())
            return numbers.tensor(lifted(x))

        def as_result(value: Any) -> Any:
            """Give a result the full broadcast shape, and a gradient for each argument that needs one."""
            if not isinstance(value, Tensor | int | float):
                raise frame.source.error(
                    frame.source.body[-1],
                    f"the function must return a number or a tuple of numbers, not {value!r:.40}",
                )
            out = numbers.tensor(value)
            out = out.astype(real if out.dtype.kind == "f" else out.dtype)
            found = ancestry([out._node], first_node) if out._node else []
            reached = {parent for node in found for parent in node.parents}
            for x in tensors:
                if not shapes.broadcasts_to(x.shape, out.shape) or (
                    out.dtype.kind in "fV" and (node := node_of(x)) is not None and node not in reached
                ):
                    out = _BROADCAST_WITH(out, x)
            return out

        frame, first_node = ElementwiseFrame(function, numbers, predicate=0 not in shape), next_number()
        result = frame.call(
            [*map(as_argument, arguments)], {name: as_argument(x) for name, x in options.items()}
        )
        return _map_tuples(result, as_result)


def _map_tuples(result: Any, change: Callable[[Any], Any]) -> Any:
    return (
        tuple(_map_tuples(part, change) for part in result) if isinstance(result, tuple) else change(result)
    )


def _float_type(values: list[Any], op: str) -> dtypes.DType:
    kinds = [
        x.dtype if isinstance(x, Tensor) else np.dtype(complex)
        for x in values
        if isinstance(x, Tensor | complex)
    ]
    for kind in kinds:
        dtypes.require_real(kind, op)
    floats = [kind for kind in kinds if dtypes.is_float(kind)]
    return dtypes.promoted(*floats) if floats else dtypes.float64


def elementwise(function: Callable[..., Any], /) -> ScalarFunction:
    """Compile a function of scalars into a differentiable op that broadcasts and runs on any device.

    The function may have branches, `for` and `while` loops, local variables, `math` calls, calls to other
    such functions and several results. Floats take the common type of the float tensors among the arguments,
    and integers are int64. Arithmetic never raises: where Python would, a float result is NaN or infinite.

    Raises
    ------
    TypeError
        At the first call, if the code cannot be compiled. The message shows the line.

    Examples
    --------
    >>> @nbt.elementwise
    ... def root(a):
    ...     x = a
    ...     while abs(x * x - a) > 1e-12:
    ...         x = (x + a / x) / 2
    ...     return x
    >>> a = nbt.Tensor([4.0, 25.0], requires_grad=True)
    >>> root(a).sum().gradient(a)
    [Tensor([0.25, 0.1 ])]
    """
    return ScalarFunction(function)
