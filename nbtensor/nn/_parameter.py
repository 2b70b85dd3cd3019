"""Parameters, their default initialization, and `skip_init`."""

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
    """A tensor that is registered as a parameter when it is assigned to an attribute of a `Module`.

    `data` is copied, and keeps its dtype. Python floats give float64, whereas layers default to float32. Set
    `requires_grad` to False for a frozen parameter.

    Examples
    --------
    >>> nbt.nn.Parameter(nbt.zeros(2))
    Parameter([0., 0.], requires_grad=True)
    """

    def __init__(self, data: TensorLike, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad=requires_grad)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        """The values, detached from the graph. Assigning copies in new values of any shape or dtype."""
        return self.detach()

    @data.setter
    def data(self, value: TensorLike) -> None:
        replace_data(self, Tensor(as_tensor(value, "data", self.device)))


class UninitializedParameter(Parameter):
    """A parameter created under `skip_init`. It has none of a tensor's fields, so every op on it raises."""

    shape: Any = None  # these shadow the properties that would read the missing fields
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
        """Ignore a write under `skip_init`, so that a constructor's own initialization is skipped too."""
        if not _skipping.get():
            self._raise_uninitialized()

    def __getattr__(self, name: str) -> NoReturn:
        if name in TensorState.__slots__:
            self._raise_uninitialized()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return type(self), (self.shape, self.dtype, self.device), dict(vars(self))

    def __repr__(self) -> str:
        return f"UninitializedParameter(shape={self.shape}, dtype={self.dtype})"

    def _repr_html_(self) -> None:
        return None

    def _raise_uninitialized(self) -> NoReturn:
        raise RuntimeError(
            f"a parameter of shape {self.shape} was made under skip_init, and has no values yet; "
            "give it some with load_state_dict, or by setting its data"
        )

    def _fill(self, values: Tensor) -> None:
        requires_grad = values.detach().requires_grad_(self.requires_grad).requires_grad
        for name in ("shape", "dtype", "device", "requires_grad"):
            vars(self).pop(name, None)
        self.__class__ = Parameter  # type: ignore[assignment]
        self._become(values.detach())
        self.requires_grad_(requires_grad)


@decorating
def skip_init() -> Scope:
    """Return a context manager in which layers neither initialize nor allocate their random weights.

    Give the weights values with `load_state_dict`. Until then, computing with one raises RuntimeError.

    Examples
    --------
    >>> with nbt.nn.skip_init():
    ...     layer = nbt.nn.Linear(100_000, 100_000)
    >>> layer.weight
    UninitializedParameter(shape=(100000, 100000), dtype=float32)
    """
    return setting(_skipping, True)


def convert_leaf(x: Tensor, dtype: DType, device: str) -> None:
    """Change the dtype and device of the leaf `x` in place, keeping its identity as `replace` does."""
    if isinstance(x, UninitializedParameter):
        x.dtype, x.device = dtype, device
    else:
        replace_data(x, Tensor(x, dtype, device=device))


def replace_data(x: Tensor, values: Tensor) -> None:
    """Make the leaf `x` hold `values`. It stays the same object, with its hooks and gradient."""
    leave_trace("it replaces a parameter's data; write `parameter[...] = values`, under no_grad()")
    if isinstance(x, UninitializedParameter):
        return x._fill(values)
    node, grad = x._node, x.grad
    values.requires_grad_(x.requires_grad)  # may raise, so it comes before any change
    x._become(values.detach())
    x.grad = grad.detach() if grad is not None and grad.shape == x.shape else None
    if node is not None and node.shape == x.shape:  # existing graphs still reach this leaf
        x._node, node.dtype, node.device = node, x.dtype, x.device
    else:
        x.requires_grad_(node is not None)
    return None


def constant_parameter(shape: Shape, value: float, device: str | None, dtype: DTypeLike | None) -> Parameter:
    return Parameter(full(shape, value, dtype or dtypes.float32, device=device))


def uniform_parameter(shape: Shape, fan_in: float, device: str | None, dtype: DTypeLike | None) -> Parameter:
    """Return a parameter drawn uniformly within ``1 / sqrt(fan_in)`` of zero, which is PyTorch's default."""
    if _skipping.get():
        return _uninitialized(shape, device, dtype)
    bound = fan_in**-0.5 if fan_in else 0.0
    return Parameter(generator.uniform(-bound, bound, shape, dtype=dtype or dtypes.float32, device=device))


def normal_parameter(shape: Shape, std: float, device: str | None, dtype: DTypeLike | None) -> Parameter:
    if _skipping.get():
        return _uninitialized(shape, device, dtype)
    return Parameter(generator.normal(0.0, std, shape, dtype=dtype or dtypes.float32, device=device))


def _uninitialized(shape: Shape, device: str | None, dtype: DTypeLike | None) -> Parameter:
    kind = dtypes.as_dtype(dtype or dtypes.float32, "skip_init")
    if not dtypes.is_float(kind):
        raise TypeError(f"skip_init: a layer's dtype must be a float type, not {kind}")
    return UninitializedParameter(tuple(shape), kind, devices.as_device(device or devices.CPU, "skip_init"))
