"""`Tensor`: its properties, Python's protocols, and the table of its methods."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar, NoReturn, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes
from nbtensor._base.devices import is_cuda
from nbtensor._base.diagnostics import GradientWarning, warn
from nbtensor._base.dtypes import Array, DType
from nbtensor._core.conversions import note_conversion
from nbtensor._core.grad_mode import is_recording, recording, written_in_transform
from nbtensor._core.state import TensorLike, TensorState, is_tracked, storage_of
from nbtensor._core.storage import owner_of
from nbtensor._core.targets import on_host
from nbtensor._core.tracing import leave_trace, tracing
from nbtensor._exchange import (
    arrow,
    cuda_array,
    display,
    dlpack,
    ndarray_attributes,
    ndarray_methods,
    numpy_dispatch,
)
from nbtensor._ops import (
    arithmetic,
    chosen_axes,
    comparison,
    conversion,
    cumulative,
    exponential,
    float_arithmetic,
    float_parts,
    history,
    hyperbolic,
    index,
    join,
    layout,
    logic,
    matmul,
    moments,
    products,
    reduction,
    repetition,
    rounding,
    search,
    selection,
    softmax,
    subscripts,
    trigonometric,
    views,
    write,
)
from nbtensor._ops.layout import Order
from nbtensor._ops.operators import forward, in_place, reflected
from nbtensor._ops.sort import top_k
from nbtensor._pytorch.hints import hint_attributes
from nbtensor._reverse import backward as _backward

Unary: TypeAlias = Callable[["Tensor"], "Tensor"]
Binary: TypeAlias = Callable[["Tensor", TensorLike], "Tensor"]
Division: TypeAlias = Callable[["Tensor", TensorLike], tuple["Tensor", "Tensor"]]

_DROPPED = (
    "a tensor that is being differentiated became a {}, which drops its gradient; compute with nbtensor's "
    "functions and assign into tensors, or call {} if that is meant"
)


class Tensor(TensorState):
    """An n-dimensional array of numbers, which can track gradients.

    The constructor copies `data` and starts a new graph. `asarray` shares memory, and keeps the graph.

    Parameters
    ----------
    data
        A NumPy array, a tensor, a number, or nested lists of numbers.
    dtype
        A bool, integer, float or complex type. By default it is that of `data`.
    device
        "cpu", "cuda" or "cuda:N". "cpu:N" is a label over the same host memory.
    requires_grad
        Track gradients for this tensor.

    Examples
    --------
    >>> x = nbt.Tensor([[1, 2], [3, 4]], nbt.float32)
    >>> x[:, 0] * 10
    Tensor([10., 30.], dtype=float32)
    """

    _grad: Tensor | None = None

    def __init__(
        self,
        data: TensorLike,
        dtype: DTypeLike | None = None,
        *,
        device: str | None = None,
        requires_grad: bool = False,
    ) -> None:
        with recording(is_recording() and not isinstance(data, TensorState)):
            made = conversion.convert(data, dtype, device, True, False, "Tensor")
        if made._node is not None:
            raise TypeError("Tensor: a list of tracked tensors would lose its gradients; use nbt.array")
        self._become(made)
        self.requires_grad_(requires_grad)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._array.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._array.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._array.size

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        return self._array.nbytes

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype."""
        return self._array.dtype

    @property
    def device(self) -> str:
        """The device that holds the elements, such as "cpu" or "cuda"."""
        return self._device

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
        return views.transpose(self)

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return views.matrix_transpose(self)

    @property
    def real(self) -> Tensor:
        """A view of the real part."""
        return float_parts.real(self)

    @real.setter
    def real(self, value: TensorLike) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Tensor:
        """A view of the imaginary part, or zeros."""
        return float_parts.imag(self)

    @imag.setter
    def imag(self, value: TensorLike) -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"imag: a tensor of {self.dtype} has no imaginary part to set")
        self.imag[...] = value

    @property
    def requires_grad(self) -> bool:
        """Whether gradients are tracked for this tensor."""
        return is_tracked(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated. Set it to None to reset it."""
        if (trace := tracing()) is not None:
            trace.note_grad(self, True)
        return self._grad

    @grad.setter
    def grad(self, value: TensorLike | None) -> None:
        if value is not None:
            value = conversion.convert(value, self.dtype, self.device, None, False, "grad")
            if value.shape != self.shape:
                raise ValueError(
                    f"grad: the gradient has shape {value.shape}, but the tensor has {self.shape}"
                )
        if (trace := tracing()) is not None:
            trace.note_grad(self, False)
        self._grad = value

    @property
    def data(self) -> NoReturn:
        """Raise AttributeError: only a `Parameter` has `data`. Use `detach()` or `numpy()` instead."""
        raise AttributeError("a Tensor has no data; use detach() or numpy()")

    @data.setter
    def data(self, _: Any) -> None:
        raise AttributeError(
            "a Tensor's data cannot be replaced; write `tensor[...] = values`, under no_grad()"
        )

    def item(self, *index: int | Sequence[int]) -> Any:
        """Return the only element as a Python number, or that at `index`. One integer counts in C order."""
        if index:
            return ndarray_methods.element(self, _unpacked(index)).item()
        if self.size != 1:
            raise ValueError(f"item: the tensor has shape {self.shape}, not one element")
        return self._read().item()

    def tolist(self) -> Any:
        """Return the elements as nested lists of Python numbers."""
        return self._read().tolist()

    def tobytes(self, order: Order = "C") -> bytes:
        """Return a copy of the elements as raw bytes."""
        return self._read().tobytes(order)

    def reshape(self, *shape: int | Sequence[int], order: Order = "C", copy: bool | None = None) -> Tensor:
        """Return `nbtensor.reshape` of this tensor. Sizes may be given one by one. "F" is column-major."""
        if order == "C":
            return views.reshape(self, _unpacked(shape), copy=copy)
        return layout.reshape_in_order(self, _unpacked(shape), order, copy)

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """Return a view with the axes in this order, or by default in reverse."""
        return views.transpose(self, _unpacked(axes) if axes else None)

    def flatten(self, order: Order = "C") -> Tensor:
        """Return a copy with one axis."""
        x = layout.permute_to_order(self, order, "flatten")
        return x.reshape(-1).copy() if x._array.flags.c_contiguous else x.reshape(-1, copy=True)

    def ravel(self, order: Order = "C") -> Tensor:
        """Return the elements along one axis, as a view if possible."""
        return views.reshape(layout.permute_to_order(self, order, "ravel"), -1)

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """Return `to(device)`, under the Array API standard's name."""
        if stream is not None:
            raise ValueError("to_device: all work is on the default stream, so pass no other")
        return self.to(device)

    def __format__(self, spec: str) -> str:
        return format(self._scalar("a formatted number"), spec) if spec else repr(self)

    def __len__(self) -> int:
        if not (shape := self.shape):
            raise TypeError("a 0-d tensor has no length")
        return shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return value is not None and not isinstance(value, str) and bool(comparison.equal(self, value).any())

    def __bool__(self) -> bool:
        if self._array.size != 1:
            raise ValueError(f"the truth of a tensor of shape {self.shape} is ambiguous; use any() or all()")
        return bool(on_host(self._array).item())

    def __int__(self) -> int:
        return int(self._scalar("an int"))

    def __float__(self) -> float:
        if self._drops_gradient():
            warn(_DROPPED.format("float", "item()"), GradientWarning)
        return float(self._scalar("a float"))

    def __complex__(self) -> complex:
        if self._drops_gradient():
            warn(_DROPPED.format("complex number", "item()"), GradientWarning)
        return complex(self._scalar("a complex number"))

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._scalar("rounded to an int")) if ndigits is None else self.round(ndigits)

    def __index__(self) -> int:
        if self._array.dtype.kind not in "iu":
            raise TypeError(f"a tensor of {self.dtype} cannot be an index")
        return self._scalar("an index") if self._array.ndim else on_host(self._array).item()

    def _drops_gradient(self) -> bool:
        """Return whether a conversion drops a transform's gradient. Elsewhere, note it for `backward`."""
        if not (is_recording() and is_tracked(self)):
            return False
        if written_in_transform() is None and (node := self._node or self._base._node):  # type: ignore[union-attr]
            note_conversion(node)
        return written_in_transform() is not None

    def _scalar(self, what: str) -> Any:
        if self._array.ndim:
            raise TypeError(f"only a 0-d tensor can be {what}, not one of shape {self.shape}")
        return self._read().item()

    def _read(self) -> Array:
        return on_host(self._array)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._drops_gradient():
            raise TypeError(_DROPPED.format("NumPy array", "numpy()"))
        leave_trace(conversion.EXPORTED)
        return np.array(self._array if copy and not is_cuda(self._device) else self.numpy(), dtype, copy=copy)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"):
            raise ValueError(f"nbtensor follows the Array API standard up to 2025.12, not {api_version!r}")
        return sys.modules["nbtensor"]

    @property
    def _numba_type_(self) -> Any:
        from nbtensor._runtime import versions

        versions.require("numba")
        from nbtensor._exchange import numba_type

        return numba_type.type_of(self.__array__())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickles hold the values, the gradient and the user's attributes, but no graph."""
        leave_trace("it pickles a tensor or makes a deep copy; use copy()")
        if operator.index(protocol) >= 5 and not is_cuda(self._device):
            storage_of(self).expose()  # a buffer that goes out of band may come back sharing this memory
        return self._reduced(on_host(self._array), self._grad)

    def __sizeof__(self) -> int:
        """Include the elements, so that Dask knows the size of a chunk."""
        return object.__sizeof__(self) + self.nbytes

    def __copy__(self) -> Tensor:
        leave_trace("it calls copy.copy on a tensor; use the tensor's copy()")
        rebuild, arguments, extras = self._reduced(
            on_host(self._array).copy("K"), None if self._grad is None else Tensor(self._grad)
        )
        clone: Tensor = rebuild(*arguments)
        vars(clone).update(extras)
        return clone

    def _reduced(self, data: Array, grad: Tensor | None) -> tuple[Any, ...]:
        extras = dict(vars(self))
        if grad is not None:
            extras["_grad"] = grad.detach()
        plain = data.view(np.uint16) if self.dtype.kind == "V" else data  # bfloat16 has no buffer format
        if hasattr(owner := owner_of(plain), "sendable"):  # shared memory
            plain = owner.sendable(plain)
        return _rebuild, (type(self), plain, self.dtype.name, self.device, self.requires_grad), extras

    __array_priority__ = 0.0
    __array_ufunc__ = numpy_dispatch.array_ufunc
    __array_function__ = numpy_dispatch.array_function
    __arrow_c_array__ = arrow.array_capsules
    __arrow_c_schema__ = arrow.schema_capsule
    __arrow_c_stream__ = arrow.stream_capsule
    __cuda_array_interface__ = property(cuda_array.interface)
    __dlpack__ = dlpack.to_dlpack
    __dlpack_device__ = dlpack.dlpack_device
    __hash__ = object.__hash__
    __repr__: ClassVar[Callable[[Tensor], str]] = display.as_text
    _repr_html_ = display.as_html
    _catch_up = history.refresh_node
    _compute = write.compute_into
    _stack = staticmethod(join.stack)
    _store = write.store

    __getitem__: ClassVar[Callable[[Tensor, Any], Tensor]] = subscripts.getitem
    __setitem__ = subscripts.setitem
    __neg__: ClassVar[Unary] = arithmetic.negative
    __pos__: ClassVar[Unary] = arithmetic.positive
    __abs__: ClassVar[Unary] = arithmetic.abs
    __invert__: ClassVar[Unary] = logic.bitwise_invert
    __eq__: ClassVar[Binary] = forward(comparison.equal, comparison.EQUAL)  # type: ignore[assignment]
    __ne__: ClassVar[Binary] = forward(comparison.not_equal, comparison.NOT_EQUAL)  # type: ignore[assignment]
    __lt__: ClassVar[Binary] = forward(comparison.less, comparison.LESS)
    __le__: ClassVar[Binary] = forward(comparison.less_equal, comparison.LESS_EQUAL)
    __gt__: ClassVar[Binary] = forward(comparison.greater, comparison.GREATER)
    __ge__: ClassVar[Binary] = forward(comparison.greater_equal, comparison.GREATER_EQUAL)
    __add__: ClassVar[Binary] = forward(arithmetic.add, arithmetic.ADD)
    __radd__: ClassVar[Binary] = reflected(arithmetic.ADD.binary)
    __iadd__: ClassVar[Binary] = in_place(arithmetic.add, arithmetic.ADD)
    __sub__: ClassVar[Binary] = forward(arithmetic.subtract, arithmetic.SUBTRACT)
    __rsub__: ClassVar[Binary] = reflected(arithmetic.SUBTRACT.binary)
    __isub__: ClassVar[Binary] = in_place(arithmetic.subtract, arithmetic.SUBTRACT)
    __mul__: ClassVar[Binary] = forward(arithmetic.multiply, arithmetic.MULTIPLY)
    __rmul__: ClassVar[Binary] = reflected(arithmetic.MULTIPLY.binary)
    __imul__: ClassVar[Binary] = in_place(arithmetic.multiply, arithmetic.MULTIPLY)
    __truediv__: ClassVar[Binary] = forward(arithmetic.divide, arithmetic.DIVIDE)
    __rtruediv__: ClassVar[Binary] = reflected(arithmetic.DIVIDE.binary)
    __itruediv__: ClassVar[Binary] = in_place(arithmetic.divide, arithmetic.DIVIDE)
    __floordiv__: ClassVar[Binary] = forward(arithmetic.floor_divide, arithmetic.FLOOR_DIVIDE)
    __rfloordiv__: ClassVar[Binary] = reflected(arithmetic.FLOOR_DIVIDE.binary)
    __ifloordiv__: ClassVar[Binary] = in_place(arithmetic.floor_divide, arithmetic.FLOOR_DIVIDE)
    __mod__: ClassVar[Binary] = forward(arithmetic.remainder, arithmetic.REMAINDER)
    __rmod__: ClassVar[Binary] = reflected(arithmetic.REMAINDER.binary)
    __imod__: ClassVar[Binary] = in_place(arithmetic.remainder, arithmetic.REMAINDER)
    __and__: ClassVar[Binary] = forward(logic.bitwise_and, logic.BITWISE_AND)
    __rand__: ClassVar[Binary] = reflected(logic.BITWISE_AND.binary)
    __iand__: ClassVar[Binary] = in_place(logic.bitwise_and, logic.BITWISE_AND)
    __or__: ClassVar[Binary] = forward(logic.bitwise_or, logic.BITWISE_OR)
    __ror__: ClassVar[Binary] = reflected(logic.BITWISE_OR.binary)
    __ior__: ClassVar[Binary] = in_place(logic.bitwise_or, logic.BITWISE_OR)
    __xor__: ClassVar[Binary] = forward(logic.bitwise_xor, logic.BITWISE_XOR)
    __rxor__: ClassVar[Binary] = reflected(logic.BITWISE_XOR.binary)
    __ixor__: ClassVar[Binary] = in_place(logic.bitwise_xor, logic.BITWISE_XOR)
    __lshift__: ClassVar[Binary] = forward(logic.bitwise_left_shift, logic.BITWISE_LEFT_SHIFT)
    __rlshift__: ClassVar[Binary] = reflected(logic.BITWISE_LEFT_SHIFT.binary)
    __ilshift__: ClassVar[Binary] = in_place(logic.bitwise_left_shift, logic.BITWISE_LEFT_SHIFT)
    __rshift__: ClassVar[Binary] = forward(logic.bitwise_right_shift, logic.BITWISE_RIGHT_SHIFT)
    __rrshift__: ClassVar[Binary] = reflected(logic.BITWISE_RIGHT_SHIFT.binary)
    __irshift__: ClassVar[Binary] = in_place(logic.bitwise_right_shift, logic.BITWISE_RIGHT_SHIFT)
    __pow__: ClassVar[Binary] = forward(arithmetic.pow)
    __rpow__: ClassVar[Binary] = reflected(arithmetic.pow)
    __ipow__: ClassVar[Binary] = in_place(arithmetic.pow)
    __matmul__: ClassVar[Binary] = forward(matmul.matmul)
    __rmatmul__: ClassVar[Binary] = reflected(matmul.matmul)
    __imatmul__: ClassVar[Binary] = in_place(matmul.matmul)
    __divmod__: ClassVar[Division] = forward(float_arithmetic.divmod)
    __rdivmod__: ClassVar[Division] = reflected(float_arithmetic.divmod)

    base = ndarray_attributes.base
    flags = ndarray_attributes.flags
    flat = ndarray_attributes.flat
    itemsize = ndarray_attributes.itemsize
    strides = ndarray_attributes.strides

    backward = _backward.backward
    gradient = _backward.gradient
    register_hook = _backward.register_hook
    astype = conversion.astype
    copy = conversion.copy
    detach = conversion.detach
    numpy = conversion.numpy
    requires_grad_ = conversion.requires_grad_
    to = conversion.to
    squeeze = views.squeeze
    swapaxes = views.swapaxes
    repeat = repetition.repeat
    conj = float_parts.conj
    conjugate = float_parts.conj
    dot = products.dot
    cumprod = cumulative.cumprod
    cumsum = cumulative.cumsum
    abs = arithmetic.abs
    sqrt = arithmetic.sqrt
    square = arithmetic.square
    exp = exponential.exp
    log = exponential.log
    sigmoid = exponential.sigmoid
    tanh = hyperbolic.tanh
    cos = trigonometric.cos
    sin = trigonometric.sin
    clip = selection.clip
    relu = selection.relu
    all = reduction.all
    any = reduction.any
    argmax = reduction.argmax
    argmin = reduction.argmin
    max = reduction.max
    mean = moments.mean
    min = reduction.min
    prod = reduction.prod
    std = moments.std
    sum = reduction.sum
    var = moments.var
    nonzero = index.nonzero
    take = index.take
    log_softmax = softmax.log_softmax
    logsumexp = softmax.logsumexp
    softmax = softmax.softmax
    searchsorted = search.searchsorted
    top_k = top_k
    argpartition = ndarray_methods.argpartition
    argsort = ndarray_methods.argsort
    compress = ndarray_methods.compress
    diagonal = chosen_axes.diagonal
    fill = ndarray_methods.fill
    put = ndarray_methods.put
    round = rounding.round
    sort = ndarray_methods.sort
    trace = chosen_axes.trace
    view = ndarray_methods.view


hint_attributes(Tensor)


def _unpacked(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def _rebuild(kind: type[Tensor], data: Array, dtype: str, device: str, requires_grad: bool) -> Tensor:
    """Pickles name this function, so its place and parameters must stay."""
    values = data.view(dtypes.bfloat16()) if dtype == "bfloat16" else data
    tensor = kind.__new__(kind)
    tensor._become(conversion.convert(values, None, device, None, False, "unpickle"))
    return tensor.requires_grad_(requires_grad)
