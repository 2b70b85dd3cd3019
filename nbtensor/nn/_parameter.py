"""The tensors that a module learns."""

from __future__ import annotations

import math
from contextvars import ContextVar
from typing import Any, NoReturn, Self

from numpy.typing import DTypeLike

from nbtensor._base import devices, dtypes
from nbtensor._base.dtypes import DType
from nbtensor._base.scopes import Scope, decorating, setting
from nbtensor._base.shapes import Shape
from nbtensor._core.state import TensorLike, TensorState, as_tensor
from nbtensor._core.tracing import leave_trace
from nbtensor._ops.creation import full
from nbtensor._tensor import Tensor
from nbtensor.nn._random import generator

_skipping = ContextVar("nbtensor_skipping_init", default=False)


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


class UninitializedParameter(Parameter):
    """What layers make under `skip_init`. It has none of a tensor's fields, so every op on it raises."""

    shape: Any = None  # these hide the properties that read the fields
    dtype: Any = None
    device: Any = None
    requires_grad: Any = True

    def __init__(self, shape: Shape, dtype: DType, device: str) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def detach(self) -> Self:
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        """A constructor may set its own first weights, which are skipped too."""
        if not _skipping.get():
            self._refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name in TensorState.__slots__:
            self._refuse()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return type(self), (self.shape, self.dtype, self.device), dict(vars(self))

    def __repr__(self) -> str:
        return f"UninitializedParameter(shape={self.shape}, dtype={self.dtype})"

    def _repr_html_(self) -> None:
        return None

    def _refuse(self) -> NoReturn:
        raise RuntimeError(
            f"a parameter of shape {self.shape} was made under skip_init, and has no values yet; "
            "give it some with load_state_dict, or by setting its data"
        )

    def _fill(self, values: Tensor) -> None:
        tracked = values.detach().requires_grad_(self.requires_grad).requires_grad
        for name in ("shape", "dtype", "device", "requires_grad"):
            vars(self).pop(name, None)
        self.__class__ = Parameter  # type: ignore[assignment]
        self._become(values.detach())
        self.requires_grad_(tracked)


@decorating
def skip_init() -> Scope:
    """Within a ``with`` block, layers neither draw their first weights nor take memory for them.

    `load_state_dict` then gives them values. Until it does, to compute with one raises RuntimeError.

    Examples
    --------
    >>> with nbt.nn.skip_init():
    ...     layer = nbt.nn.Linear(100_000, 100_000)
    >>> layer.weight
    UninitializedParameter(shape=(100000, 100000), dtype=float32)
    """
    return setting(_skipping, True)


def convert(x: Tensor, dtype: DType, device: str) -> None:
    """Give the leaf `x` this type and device, as `replace` does."""
    if isinstance(x, UninitializedParameter):
        x.dtype, x.device = dtype, device
    else:
        replace(x, Tensor(x, dtype, device=device))


def replace(x: Tensor, values: Tensor) -> None:
    """Make the leaf `x` hold `values`. It stays the same object, with its hooks and gradient."""
    leave_trace("it replaces a parameter's data; write `parameter[...] = values`, under no_grad()")
    if isinstance(x, UninitializedParameter):
        return x._fill(values)
    node, grad = x._node, x.grad
    values.requires_grad_(x.requires_grad)  # which raises before anything has changed
    x._become(values.detach())
    x.grad = grad.detach() if grad is not None and grad.shape == x.shape else None
    if node is not None and node.shape == x.shape:  # graphs that exist still lead to it
        x._node, node.dtype, node.device = node, x.dtype, x.device
    else:
        x.requires_grad_(node is not None)
    return None


def filled(shape: Shape, value: float, device: str | None, dtype: DTypeLike | None) -> Parameter:
    return Parameter(full(shape, value, dtype or dtypes.float32, device=device))


def uniform(shape: Shape, inputs: float, device: str | None, dtype: DTypeLike | None) -> Parameter:
    """Within one over the root of `inputs`, as PyTorch starts weights and biases."""
    if _skipping.get():
        return _uninitialized(shape, device, dtype)
    bound = inputs**-0.5 if inputs else 0.0
    return Parameter(generator.uniform(-bound, bound, shape, dtype=dtype or dtypes.float32, device=device))


def normal(shape: Shape, spread: float, device: str | None, dtype: DTypeLike | None) -> Parameter:
    if _skipping.get():
        return _uninitialized(shape, device, dtype)
    return Parameter(generator.normal(0.0, spread, shape, dtype=dtype or dtypes.float32, device=device))


def _uninitialized(shape: Shape, device: str | None, dtype: DTypeLike | None) -> Parameter:
    kind = dtypes.as_dtype(dtype or dtypes.float32, "skip_init")
    if not dtypes.is_float(kind):
        raise TypeError(f"skip_init: a layer's dtype must be a float type, not {kind}")
    return UninitializedParameter(tuple(shape), kind, devices.as_device(device or devices.CPU, "skip_init"))
