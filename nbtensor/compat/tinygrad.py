"""tinygrad's API for tensors and their gradients.

Float tensors require gradients by default, Python's numbers become float32 and int32, and device names are
upper case. Ops run eagerly, so `realize` does nothing.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

import nbtensor as nbt
from nbtensor._base.dtypes import Array, DType, is_float

__all__ = ["Tensor", "dtypes"]


class dtypes:
    """NumPy's dtypes under tinygrad's names."""

    bool = nbt.bool
    int8, int16, int32, int64 = nbt.int8, nbt.int16, nbt.int32, nbt.int64
    uint8, uint16, uint32, uint64 = nbt.uint8, nbt.uint16, nbt.uint32, nbt.uint64
    float16, bfloat16, float32, float64 = nbt.float16, nbt.bfloat16, nbt.float32, nbt.float64
    half, float, double, int, long = float16, float32, float64, int32, int64
    default_float, default_int = float32, int32


def _unwrapped(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_unwrapped, value))
    return value.core if isinstance(value, Tensor) else value


def _shape(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


def _method(function: Callable[..., nbt.Tensor]) -> Callable[..., Tensor]:
    """Return `function` as a method on wrapped tensors. The result is float64 only if an operand is."""

    def method(*arguments: Any, **options: Any) -> Tensor:
        given = _unwrapped(arguments)
        result = function(*given, **options)
        if result.dtype == nbt.float64 and not any(getattr(x, "dtype", None) is nbt.float64 for x in given):
            result = result.astype(nbt.float32)
        return Tensor.over(result)

    return method


def _reflected(function: Callable[..., nbt.Tensor]) -> Callable[..., Tensor]:
    return _method(lambda x, y: function(y, x))


def _reduction(function: Callable[..., nbt.Tensor]) -> Callable[..., Tensor]:
    return _method(lambda x, axis=None, keepdim=False: function(x, axis, keepdims=keepdim))


def _getitem(x: nbt.Tensor, key: Any) -> nbt.Tensor:
    """Index as tinygrad does: integers and slices first, so only arrays decide where their axes go."""
    items = key if isinstance(key, tuple) else (key,)
    spans = [_axes_picked(item) for item in items]
    if all(span is None for span in spans):
        return x[key]
    used = sum(span for span in spans if span is not None)
    used += sum(
        item is not None and item is not ... for item, span in zip(items, spans, strict=True) if span is None
    )
    view: list[Any] = []
    picks: list[Any] = []
    for item, span in zip(items, spans, strict=True):
        if span is not None:
            view += [slice(None)] * span
            picks.append(item)
        else:
            view.append(item)
            if item is ...:
                picks += [slice(None)] * (x.ndim - used)
            elif item is None or isinstance(item, slice):
                picks.append(slice(None))
    return x[tuple(view)][tuple(picks)]


def _axes_picked(item: Any) -> int | None:
    """Return how many axes an index array or a mask addresses, or None for any other kind of index."""
    if not isinstance(item, nbt.Tensor | np.ndarray | Sequence | bool | np.bool_):
        return None
    index = item if isinstance(item, nbt.Tensor) else np.asarray(item)
    return index.ndim if index.dtype == nbt.bool else 1


class Tensor:
    """A tensor with a copy of `data`. Its attribute `core` is the underlying `nbtensor.Tensor`.

    A float tensor requires gradients unless `requires_grad` is False.

    Examples
    --------
    >>> x = Tensor([1.0, 2.0])
    >>> (x * x).sum().gradient(x)[0].tolist()
    [2.0, 4.0]
    """

    _random: ClassVar[nbt.random.Generator] = nbt.random.default_rng()
    _grad: Tensor | None = None

    def __init__(
        self,
        data: Any,
        device: str | None = None,
        dtype: DType | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        core = nbt.Tensor(_unwrapped(data), dtype, device=device)
        if dtype is None and not hasattr(data, "dtype") and core.dtype.kind in "fi":
            core = nbt.Tensor(data, nbt.float32 if is_float(core.dtype) else nbt.int32, device=device)
        self.core = core.requires_grad_(is_float(core.dtype) if requires_grad is None else requires_grad)

    @classmethod
    def over(cls, core: nbt.Tensor) -> Tensor:
        """Return a wrapper that shares the memory and the graph of an `nbtensor.Tensor`."""
        tensor = cls.__new__(cls)
        tensor.core = nbt.asarray(core, requires_grad=is_float(core.dtype))
        return tensor

    @classmethod
    def manual_seed(cls, seed: builtins.int = 0) -> None:
        Tensor._random = nbt.random.default_rng(seed)

    @classmethod
    def rand(cls, *shape: Any, **options: Any) -> Tensor:
        return cls(cls._random.random(_shape(shape), options.pop("dtype", nbt.float32)), **options)

    @classmethod
    def randn(cls, *shape: Any, **options: Any) -> Tensor:
        return cls(cls._random.standard_normal(_shape(shape), options.pop("dtype", nbt.float32)), **options)

    @classmethod
    def zeros(cls, *shape: Any, **options: Any) -> Tensor:
        return cls(nbt.zeros(_shape(shape), nbt.float32), **options)

    @classmethod
    def ones(cls, *shape: Any, **options: Any) -> Tensor:
        return cls(nbt.ones(_shape(shape), nbt.float32), **options)

    @classmethod
    def eye(cls, n: builtins.int, m: builtins.int | None = None, **options: Any) -> Tensor:
        return cls(nbt.eye(n, m, dtype=nbt.float32), **options)

    @property
    def shape(self) -> tuple[builtins.int, ...]:
        return self.core.shape

    @property
    def ndim(self) -> builtins.int:
        return self.core.ndim

    @property
    def dtype(self) -> DType:
        return self.core.dtype

    @property
    def device(self) -> str:
        return self.core.device.upper()

    @property
    def requires_grad(self) -> bool:
        return self.core.requires_grad

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated. It stays the same object until it is set."""
        if self.core.grad is None:
            return None
        if self._grad is None or self._grad.core is not self.core.grad:
            self._grad = Tensor.__new__(Tensor)
            self._grad.core = self.core.grad
        return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.core.grad = _unwrapped(value)

    def gradient(self, *targets: Tensor, gradient: Tensor | None = None) -> list[Tensor]:
        """Return the gradient with respect to each of `targets`. The results can be differentiated again."""
        found = self.core.gradient(*_unwrapped(targets), gradient=self._seed(gradient), create_graph=True)
        return [Tensor.over(grad) for grad in found]

    def backward(self, gradient: Tensor | None = None) -> Tensor:
        """Add to `grad` of each float tensor that this one was computed from, and return this tensor."""
        self.core.backward(self._seed(gradient), retain_graph=True)
        return self

    def _seed(self, gradient: Tensor | None) -> nbt.Tensor | None:
        if gradient is not None:
            return gradient.core.reshape(self.shape) if self.core.size == 1 else gradient.core
        if self.shape:
            raise AssertionError(f"a tensor of shape {self.shape} is not a scalar; sum it, or pass gradient=")
        return None

    def assign(self, value: Any) -> Tensor:
        """Overwrite the values, outside the graph, as an optimizer does."""
        with nbt.no_grad():
            self.core[...] = _unwrapped(value)
        return self

    def detach(self) -> Tensor:
        return Tensor(self.core, requires_grad=False)

    def realize(self) -> Tensor:
        return self

    def numpy(self) -> Array:
        """Return a copy as a NumPy array."""
        return np.array(self.core.detach().to("cpu"))

    def tolist(self) -> Any:
        return self.core.tolist()

    def item(self) -> Any:
        return self.core.item()

    def cast(self, dtype: DType) -> Tensor:
        return Tensor.over(self.core.astype(dtype, copy=False))

    def float(self) -> Tensor:
        return self.cast(nbt.float32)

    def half(self) -> Tensor:
        return self.cast(nbt.float16)

    def int(self) -> Tensor:
        return self.cast(nbt.int32)

    def expand(self, *shape: Any) -> Tensor:
        """Return a broadcast view. A size of -1 stays as it is."""
        sizes = _shape(shape)
        kept = [self.shape[axis - len(sizes)] if size == -1 else size for axis, size in enumerate(sizes)]
        return Tensor.over(nbt.broadcast_to(self.core, kept))

    def __repr__(self) -> str:
        return f"<tinygrad {self.core!r}>"

    def __bool__(self) -> bool:
        return bool(self.core)

    def __len__(self) -> builtins.int:
        return len(self.core)

    __array_ufunc__ = None  # so that NumPy's operators defer to the reflected ones here
    __hash__ = object.__hash__
    __getitem__ = _method(_getitem)
    to = _method(nbt.Tensor.to)
    reshape = _method(nbt.Tensor.reshape)
    permute = _method(nbt.Tensor.transpose)
    transpose = _method(lambda x, dim0=1, dim1=0: x.swapaxes(dim0, dim1))
    where = _method(nbt.where)
    maximum = _method(nbt.maximum)
    minimum = _method(nbt.minimum)
    softmax = _method(nbt.softmax)
    log_softmax = _method(nbt.log_softmax)
    sum, mean = _reduction(nbt.sum), _reduction(nbt.mean)
    max, min = _reduction(nbt.max), _reduction(nbt.min)
    exp, log, sqrt, square, sin, cos = map(
        _method, (nbt.exp, nbt.log, nbt.sqrt, nbt.square, nbt.sin, nbt.cos)
    )
    abs, relu, sigmoid, tanh = map(_method, (nbt.abs, nbt.relu, nbt.sigmoid, nbt.tanh))
    neg = __neg__ = _method(nbt.negative)
    add = __add__ = __radd__ = _method(nbt.add)
    mul = __mul__ = __rmul__ = _method(nbt.multiply)
    sub = __sub__ = _method(nbt.subtract)
    div = __truediv__ = _method(nbt.divide)
    pow = __pow__ = _method(nbt.pow)
    dot = matmul = __matmul__ = _method(nbt.matmul)
    __rsub__, __rtruediv__, __rpow__, __rmatmul__ = map(
        _reflected, (nbt.subtract, nbt.divide, nbt.pow, nbt.matmul)
    )
    __lt__, __le__, __gt__, __ge__ = map(_method, (nbt.less, nbt.less_equal, nbt.greater, nbt.greater_equal))
    __eq__, __ne__ = map(_method, (nbt.equal, nbt.not_equal))  # type: ignore[assignment]
