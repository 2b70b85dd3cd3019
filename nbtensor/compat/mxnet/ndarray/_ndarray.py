"""`NDArray`: its protocols, its indexing, and the table of its methods."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape
from nbtensor.compat.mxnet import autograd
from nbtensor.compat.mxnet._state import (
    Leaf,
    State,
    as_dtype,
    is_recorded,
    modes,
    operator,
    refuse_write,
    wrapped,
)
from nbtensor.compat.mxnet.base import MXNetError, translated, unsupported
from nbtensor.compat.mxnet.context import Context
from nbtensor.compat.mxnet.ndarray import (
    _binary,
    _creation,
    _exchange,
    _reductions,
    _selection,
    _shapes,
    _unary,
)


def _reflected(op: Any) -> Any:
    return lambda x, y: op(y, x)


def _in_place(op: Any) -> Any:
    return lambda x, y: op(x, y, out=x)


def _key(key: Any, x: Tensor) -> tuple[Any, ...]:
    """Convert an MXNet subscript.

    Each array in it holds integer positions, even an array of floats or bools.
    """

    def item(part: Any) -> Any:
        if isinstance(part, State):
            return part._tensor.astype(nbt.int64).to(x.device)
        return np.asarray(part).astype(np.int64) if isinstance(part, list | tuple | np.ndarray) else part

    whole = not x.ndim and isinstance(key, slice) and key == slice(None)
    return (...,) if whole else tuple(map(item, key if isinstance(key, tuple) else (key,)))


def _taken(data: Tensor, key: tuple[Any, ...]) -> Tensor:
    """Return `data[key]`, as a view if it is contiguous or if `data` itself is not, and else as a copy."""
    found = data[key]
    return found if found._array.flags.c_contiguous or not data._array.flags.c_contiguous else found.copy()


_getitem = operator(_taken, view=True, name="getitem")
_reshape = operator(lambda data, shape: data.reshape(shape), view=True, name="reshape")
_moved = operator(lambda data, device, dtype: data.astype(dtype, device=device), casts=True, name="copyto")
_broadcast = operator(nbt.broadcast_to)


class NDArray(State):
    """An array with MXNet's defaults, over an nbtensor tensor. `mx.nd.array` makes one.

    Examples
    --------
    >>> import nbtensor.compat.mxnet as mx
    >>> (mx.nd.arange(6).reshape(2, -1) > 2).sum(1).asnumpy()
    array([0., 3.], dtype=float32)
    """

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("an NDArray is made by mx.nd.array, mx.nd.from_tensor or an op")

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._tensor.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._tensor.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._tensor.size

    @property
    def dtype(self) -> Any:
        """The NumPy scalar type of the elements."""
        return self._tensor.dtype.type

    @property
    def context(self) -> Context:
        """The device that holds the array."""
        return self._context

    @property
    def grad(self) -> NDArray | None:
        """The gradient that `backward` stores, or None before `attach_grad`."""
        return self._record.grad if isinstance(self._record, Leaf) else None

    @property
    def _fresh_grad(self) -> bool:
        """Whether `backward` has filled `grad` since this was last cleared. MXNet's trainers read it."""
        return isinstance(self._record, Leaf) and self._record.is_fresh

    @_fresh_grad.setter
    def _fresh_grad(self, state: bool) -> None:
        if not isinstance(self._record, Leaf):
            raise MXNetError("the array has no gradient; call attach_grad()")
        self._record.is_fresh = bool(state)

    @property
    def T(self) -> NDArray:
        """A copy with the axes reversed."""
        return self.transpose()

    ctx = context
    stype = "default"

    def to_tensor(self) -> Tensor:
        """Return an nbtensor tensor over the same memory. No gradient flows between the two."""
        return self._tensor.detach()

    def asnumpy(self) -> Array:
        """Return a copy as a NumPy array."""
        return Tensor(self._tensor, device="cpu").numpy()

    def asscalar(self) -> Any:
        """Return the only element as a NumPy scalar."""
        if self.size != 1:
            raise ValueError(f"asscalar: the array has shape {self.shape}, not one element")
        return self.asnumpy().flat[0]

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        """Return a copy as `dtype`.

        With ``copy=False``, return the array itself if it already has that dtype.
        """
        return (
            self if not copy and as_dtype(dtype, "astype") == self._tensor.dtype else _unary.cast(self, dtype)
        )

    def copy(self) -> NDArray:
        """Return a copy in the same context."""
        return _unary.identity(self)

    def tostype(self, stype: str) -> NDArray:
        """Return a copy. Only the "default" storage type, which is dense, is supported."""
        if stype != "default":
            raise MXNetError(f"tostype: sparse arrays, such as {stype!r}, are not supported")
        return self.copy()

    def copyto(self, other: NDArray | Context) -> NDArray:
        """Return a copy in a context, or fill another array of the same shape and return that."""
        if isinstance(other, NDArray):
            return _moved(self, other._tensor.device, other._tensor.dtype, out=other)
        if not isinstance(other, Context):
            raise TypeError(f"copyto: needs an NDArray or a Context, not {type(other).__name__}")
        moved = _moved(self, other.device, self._tensor.dtype)
        moved._context = other
        return moved

    def as_in_context(self, context: Context) -> NDArray:
        """Return the array itself if it is in `context`, and else a copy there."""
        return self if context == self._context else self.copyto(context)

    as_in_ctx = as_in_context

    def wait_to_read(self) -> None:
        """Wait until the array has been computed."""
        _exchange.waitall()

    def reshape(self, *shape: Any, reverse: bool = False, **named: Any) -> NDArray:
        """Return a view in this shape, which may contain the special values of `mx.nd.reshape`."""
        if bool(shape) == bool(named) or named.keys() - {"shape"}:
            raise TypeError("reshape: give the sizes one by one, as a tuple, or as shape=")
        with translated():
            codes = named.get("shape", shape[0] if len(shape) == 1 else shape)
            return _reshape(self, _shapes.resolved_shape(self.shape, codes, reverse))

    def broadcast_to(self, shape: Any) -> NDArray:
        """Return a copy that is broadcast to `shape`, which may have more axes."""
        return _broadcast(self, shape)

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """Make the array a leaf, with a `grad` of zeros that `backward` will "write" or "add" to."""
        if stype not in (None, "default"):
            raise MXNetError("attach_grad: sparse gradients are not supported")
        autograd.mark_variables(self, _creation.zeros(self.shape, self._context, self.dtype), grad_req)

    def backward(
        self, out_grad: NDArray | None = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        """Fill `grad` of each leaf that this array was computed from. `out_grad` defaults to ones."""
        autograd.backward(self, out_grad, retain_graph, train_mode)

    def detach(self) -> NDArray:
        """Return a view with no history."""
        return wrapped(self._tensor.detach(), self._context)

    def __getitem__(self, key: Any) -> NDArray:
        with translated():
            return _getitem(self, _key(key, self._tensor))

    def __setitem__(self, key: Any, value: Any) -> None:
        records, given = modes.get()[0], isinstance(value, NDArray)
        if given and isinstance(key, slice) and key == slice(None):
            value = value if value.shape == self.shape else _broadcast(value, self.shape)
            value.copyto(self)
        elif records and (given or is_recorded(self)):
            refuse_write()
        else:
            with translated():
                self._tensor[_key(key, self._tensor)] = (
                    value._tensor.to(self._tensor.device) if given else np.asarray(value)
                )

    def __len__(self) -> int:
        return len(self._tensor)

    def __iter__(self) -> Iterator[NDArray]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.size) and bool(self._tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._tensor.__array__(dtype, copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return _exchange.from_tensor, (Tensor(self._tensor, device="cpu"),)

    def __deepcopy__(self, _: Any) -> NDArray:
        return self.detach().copy()

    def __repr__(self) -> str:
        return f"\n{self.asnumpy()}\n<NDArray {'x'.join(map(str, self.shape))} @{self._context}>"

    def __getattr__(self, name: str) -> NoReturn:
        unsupported("NDArray")(name)

    __array_ufunc__ = None
    __hash__ = object.__hash__
    __neg__, __abs__ = _unary.negative, _unary.abs
    __add__, __radd__, __iadd__ = _binary.add, _reflected(_binary.add), _in_place(_binary.add)
    __sub__, __rsub__, __isub__ = _binary.subtract, _reflected(_binary.subtract), _in_place(_binary.subtract)
    __mul__, __rmul__, __imul__ = _binary.multiply, _reflected(_binary.multiply), _in_place(_binary.multiply)
    __truediv__, __rtruediv__, __itruediv__ = (
        _binary.divide,
        _reflected(_binary.divide),
        _in_place(_binary.divide),
    )
    __mod__, __rmod__, __imod__ = _binary.modulo, _reflected(_binary.modulo), _in_place(_binary.modulo)
    __pow__, __rpow__, __ipow__ = _binary.power, _reflected(_binary.power), _in_place(_binary.power)
    __eq__, __ne__ = _binary.equal, _binary.not_equal
    __lt__, __le__ = _binary.lesser, _binary.lesser_equal
    __gt__, __ge__ = _binary.greater, _binary.greater_equal

    to_dlpack_for_read = to_dlpack_for_write = _exchange.to_dlpack_for_read
    abs = _unary.abs
    arccos = _unary.arccos
    arccosh = _unary.arccosh
    arcsin = _unary.arcsin
    arcsinh = _unary.arcsinh
    arctan = _unary.arctan
    arctanh = _unary.arctanh
    cbrt = _unary.cbrt
    ceil = _unary.ceil
    clip = _unary.clip
    cos = _unary.cos
    cosh = _unary.cosh
    degrees = _unary.degrees
    exp = _unary.exp
    expm1 = _unary.expm1
    fix = _unary.fix
    floor = _unary.floor
    log = _unary.log
    log10 = _unary.log10
    log1p = _unary.log1p
    log2 = _unary.log2
    log_softmax = _unary.log_softmax
    ones_like = _unary.ones_like
    radians = _unary.radians
    rcbrt = _unary.rcbrt
    reciprocal = _unary.reciprocal
    relu = _unary.relu
    rint = _unary.rint
    round = _unary.round
    rsqrt = _unary.rsqrt
    sigmoid = _unary.sigmoid
    sign = _unary.sign
    sin = _unary.sin
    sinh = _unary.sinh
    softmax = _unary.softmax
    softmin = _unary.softmin
    sqrt = _unary.sqrt
    square = _unary.square
    tan = _unary.tan
    tanh = _unary.tanh
    trunc = _unary.trunc
    zeros_like = _unary.zeros_like
    argmax = _reductions.argmax
    argmax_channel = _reductions.argmax_channel
    argmin = _reductions.argmin
    max = _reductions.max
    mean = _reductions.mean
    min = _reductions.min
    nanprod = _reductions.nanprod
    nansum = _reductions.nansum
    norm = _reductions.norm
    prod = _reductions.prod
    sum = _reductions.sum
    broadcast_axes = _shapes.broadcast_axes
    broadcast_like = _shapes.broadcast_like
    expand_dims = _shapes.expand_dims
    flatten = _shapes.flatten
    flip = _shapes.flip
    pad = _shapes.pad
    repeat = _shapes.repeat
    reshape_like = _shapes.reshape_like
    shape_array = _shapes.shape_array
    size_array = _shapes.size_array
    split = _shapes.split
    split_v2 = _shapes.split_v2
    squeeze = _shapes.squeeze
    swapaxes = _shapes.swapaxes
    tile = _shapes.tile
    transpose = _shapes.transpose
    argsort = _selection.argsort
    one_hot = _selection.one_hot
    pick = _selection.pick
    slice = _selection.slice
    slice_axis = _selection.slice_axis
    slice_like = _selection.slice_like
    sort = _selection.sort
    take = _selection.take
    topk = _selection.topk
