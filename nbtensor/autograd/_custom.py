"""`custom_vjp`: functions whose reverse-mode rule the user writes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.trees import leaves_of, mapped, matching, rebuilt
from nbtensor._core.apply import node_of, record_result
from nbtensor._core.grad_mode import is_recording, no_grad
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import as_tensor, device_of, is_tracked
from nbtensor._core.tracing import lifted
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import zeros
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.join import concat
from nbtensor._tensor import Tensor


class custom_vjp:
    """Decorate a function to give it a derivative of your own, with `defvjp`.

    The function may compute in any way, such as with NumPy or a compiled loop, and return arrays or tensors,
    alone or nested. Gradients flow to the tensors among its positional arguments. It must not capture a
    tensor that requires gradients.

    Examples
    --------
    >>> @nbt.custom_vjp
    ... def rounded(x):
    ...     return np.rint(x.numpy())
    >>> rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (g,))
    >>> nbt.value_and_grad(lambda x: 3 * rounded(x))(1.4)
    (np.float64(3.0), np.float64(3.0))
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", "custom_vjp")
        self._rules: tuple[Callable[..., Any], Callable[..., Any], bool] | None = None

    def defvjp(
        self, forward: Callable[..., Any], backward: Callable[..., Any], *, differentiable: bool = False
    ) -> None:
        """Set the derivative.

        Parameters
        ----------
        forward
            Runs in place of the function when an argument requires gradients. It returns the function's
            result and the residuals: the tensors, arrays and plain values that `backward` needs, alone or
            nested. Arrays are copied, and come back as tensors.
        backward
            Takes the residuals and the result's gradient. It returns a tuple with the gradient of each
            positional argument, or None for one that has none.
        differentiable
            Promise that both use only tensor ops and this function, so that higher derivatives and `jvp`
            can go through them. Without it, those raise NotImplementedError.
        """
        self._rules = forward, backward, differentiable

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        inputs = [leaf for leaf in leaves_of(arguments) if isinstance(leaf, Tensor)]
        device = device_of(inputs)
        if is_recording() and any(isinstance(x, Tensor) and is_tracked(x) for x in leaves_of(options)):
            raise TypeError(f"{self._name}: pass tensors that require gradients by position, not by keyword")
        if not is_recording() or not any(map(is_tracked, inputs)):
            return mapped(
                lambda leaf: as_tensor(leaf, self._name, device), self._function(*arguments, **options)
            )
        if self._rules is None:
            raise RuntimeError(f"{self._name}: has no derivative yet; give it one with defvjp")
        return _CustomCall(self._name, *self._rules, arguments, options).run(inputs, device)


_TENSOR = object()  # marks a tensor's place in a tree, since a node must not keep tensors alive


class _CustomCall:
    """One call that is differentiated. Its float results are joined for one node, and sliced out again."""

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        differentiable: bool,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        self.name, self.backward, self.differentiable = name, backward, differentiable
        self.forward, self.arguments = functools.partial(forward, **options), _without_tensors(arguments)

    def run(self, inputs: list[Tensor], device: str) -> Any:
        result, residuals = self._run_forward([x.detach() for x in inputs])
        result = mapped(lambda leaf: as_tensor(leaf, self.name, device), result)
        residuals = mapped(self._protect_residual, residuals)
        if any(map(is_tracked, leaves_of(result))):
            raise TypeError(
                f"{self.name}: uses a captured tensor that requires gradients; pass that as an argument"
            )
        outputs = [out for out in leaves_of(result) if dtypes.is_inexact(out.dtype)]
        joined = concat(outputs, None) if outputs else None
        if joined is None:
            return result
        self.result, self.residuals = _without_tensors(result), _without_tensors(residuals)
        self.layout = [(out.shape, out.dtype) for out in leaves_of(result)]
        self.inputs = [(x.shape, x.dtype, x.device) for x in inputs]
        kept = [leaf.detach() for leaf in leaves_of(residuals) if isinstance(leaf, Tensor)]
        rule = self._differentiable_rule if self.differentiable else self._rule
        held = [*map(lifted, inputs), *kept]
        if not self.differentiable:  # only the residuals need to be protected from writes
            held = [_placeholder(x) for x in inputs] + kept
        primitive = Primitive(
            self.name,
            lambda _, *residuals: None,
            lambda g, residuals, positions: rule(g, residuals, positions),
            replays=False,
        )
        primitive.custom = (self.backward,)
        if self.differentiable:
            constants = [
                leaf for leaf in leaves_of((self.arguments, self.forward.keywords)) if leaf is not _TENSOR
            ]
            primitive.custom += (self.forward.func, *constants)
        record_result(primitive, joined, held, {})
        pieces = self._pieces(joined)
        return rebuilt(
            result,
            [out if piece is None else piece for out, piece in zip(leaves_of(result), pieces, strict=True)],
        )

    def _run_forward(self, inputs: Sequence[Tensor]) -> tuple[Any, Any]:
        pair = self.forward(*_with_tensors(self.arguments, inputs))
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise TypeError(f"{self.name}: its forward function must return the pair (result, residuals)")
        return pair

    def _protect_residual(self, leaf: Any) -> Any:
        """Return a residual that cannot change unnoticed. An array is copied, as it may view a tensor."""
        if isinstance(leaf, np.ndarray):
            return Tensor(leaf)
        if not isinstance(leaf, Tensor | int | float | complex | str | slice | list | np.generic | np.dtype):
            raise TypeError(
                f"{self.name}: residuals must be tensors, arrays or plain values, in lists, tuples or dicts, "
                f"not {type(leaf).__name__}"
            )
        return leaf

    def _pieces(self, joined: Tensor) -> list[Tensor | None]:
        """Split `joined` into the results' shapes and dtypes, with None for each that is not a float."""
        pieces: list[Tensor | None] = []
        start = 0
        for shape, dtype in self.layout:
            if dtypes.is_inexact(dtype):
                piece = joined[start : (start := start + math.prod(shape))]
                piece = piece if dtype.kind == "c" else piece.real
                pieces.append(piece.reshape(shape).astype(dtype, copy=False))
            else:
                pieces.append(None)
        return pieces

    def _gradients(self, residuals: Any, g: Tensor, positions: Sequence[int]) -> list[Tensor]:
        """Call the user's `backward`, and check and convert the gradients at `positions`."""
        given = self.backward(residuals, _with_tensors(self.result, self._pieces(conjugated(g).copy())))
        what = f"{self.name}: the result of its backward function"
        pairs = zip(leaves_of(self.arguments), matching(self.arguments, given, what), strict=True)
        returned = [gradient for leaf, gradient in pairs if leaf is _TENSOR]
        gradients = []
        for k in positions:
            shape, dtype, device = self.inputs[k]
            gradient = (
                zeros(shape, dtype, device=device)
                if returned[k] is None
                else convert(returned[k], dtype, device, None, False, self.name)
            )
            if gradient.shape != shape:
                raise ValueError(f"{what} has shape {gradient.shape} for an argument of shape {shape}")
            gradients.append(conjugated(gradient)[...])  # a view, so the backward pass will not write to it
        return gradients

    def _differentiable_rule(self, g: Tensor, held: list[Tensor], positions: Sequence[int]) -> list[Tensor]:
        """The rule if `differentiable`. For a higher order it reruns `forward`, to record the residuals."""
        count = len(self.inputs)
        residuals = (
            self._run_forward(held[:count])[1]
            if is_recording()
            else _with_tensors(self.residuals, held[count:])
        )
        return self._gradients(residuals, g, positions)

    def _rule(self, g: Tensor, held: list[Tensor], positions: Sequence[int]) -> list[Tensor]:
        """The rule if not `differentiable`. Its gradients get a node that raises in a backward pass."""

        def refuse(g: Tensor) -> Tensor:
            raise NotImplementedError(
                f"{self.name}: has a first derivative in reverse mode only; for jvp or higher "
                "orders, write the rule in tensor ops and pass differentiable=True to defvjp"
            )

        count = len(self.inputs)
        with no_grad():
            gradients = self._gradients(_with_tensors(self.residuals, held[count:]), g, positions)
        if not is_recording():
            return gradients
        barrier = Primitive(self.name, lambda _, *sources: None, refuse, replays=False)
        return [record_result(barrier, gradient.copy(), [g, *held[:count]], {}) for gradient in gradients]


def _placeholder(x: Tensor) -> Tensor:
    """Return a tensor that has the node of `x`, but none of its memory."""
    placeholder = zeros((), x.dtype, device=x.device)
    placeholder._node = node_of(x)
    return placeholder


def _without_tensors(tree: Any) -> Any:
    return mapped(lambda leaf: _TENSOR if isinstance(leaf, Tensor) else leaf, tree)


def _with_tensors(tree: Any, tensors: Sequence[Tensor | None]) -> Any:
    remaining = iter(tensors)
    return mapped(lambda leaf: next(remaining) if leaf is _TENSOR else leaf, tree)
