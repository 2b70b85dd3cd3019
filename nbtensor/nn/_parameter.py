"""The tensors that a module learns."""

from __future__ import annotations

from numpy.typing import DTypeLike

from nbtensor._base import dtypes
from nbtensor._base.shapes import Shape
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._core.tracing import leave_trace
from nbtensor._ops.creation import full
from nbtensor._tensor import Tensor
from nbtensor.nn._random import generator


class Parameter(Tensor):
    """A copy of `data` that a `Module` lists among its parameters, once it is an attribute.

    Examples
    --------
    >>> nbt.nn.Parameter(nbt.zeros(2))
    Parameter([0., 0.], requires_grad=True)
    """

    def __init__(self, data: TensorLike, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad=requires_grad)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        """The values, untracked. Assigning puts a copy of others in their place, of any shape or type."""
        return self.detach()

    @data.setter
    def data(self, value: TensorLike) -> None:
        replace(self, Tensor(as_tensor(value, "data", self.device)))


def replace(x: Tensor, values: Tensor) -> None:
    """Make the leaf `x` hold `values`. It stays the same object, with its hooks and gradient."""
    leave_trace("it replaces a parameter's data; write `parameter[...] = values`, under no_grad()")
    node, grad = x._node, x.grad
    values.requires_grad_(x.requires_grad)  # which raises before anything has changed
    x._become(values.detach())
    x.grad = grad.detach() if grad is not None and grad.shape == x.shape else None
    if node is not None and node.shape == x.shape:  # graphs that exist still lead to it
        x._node, node.dtype, node.device = node, x.dtype, x.device
    else:
        x.requires_grad_(node is not None)


def filled(shape: Shape, value: float, device: str | None, dtype: DTypeLike | None) -> Parameter:
    return Parameter(full(shape, value, dtype or dtypes.float32, device=device))


def uniform(shape: Shape, inputs: float, device: str | None, dtype: DTypeLike | None) -> Parameter:
    """Within one over the root of `inputs`, as PyTorch starts weights and biases."""
    bound = inputs**-0.5 if inputs else 0.0
    return Parameter(generator.uniform(-bound, bound, shape, dtype=dtype or dtypes.float32, device=device))


def normal(shape: Shape, spread: float, device: str | None, dtype: DTypeLike | None) -> Parameter:
    return Parameter(generator.normal(0.0, spread, shape, dtype=dtype or dtypes.float32, device=device))
