"""The attributes that describe an ndarray's memory, for a tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from nbtensor._base.devices import is_cuda
from nbtensor._core.state import TensorLike
from nbtensor._core.tracing import leave_trace
from nbtensor._exchange.ndarray_methods import element, put
from nbtensor._ops.creation import arange
from nbtensor._ops.layout import axes_in, is_dense

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

Result = TypeVar("Result")


class Attribute(Generic[Result]):
    """A property that an instance attribute can shadow, since programs may use these names themselves."""

    def __init__(self, getter: Callable[[Tensor], Result]) -> None:
        self.fget, self.__doc__ = getter, getter.__doc__

    def __get__(self, x: Tensor | None, owner: type | None = None) -> Result:
        return self if x is None else self.fget(x)  # type: ignore[return-value]


class Flags:
    """NumPy's flags, as attributes or by keys such as "C_CONTIGUOUS"."""

    __slots__ = ("_tensor",)
    _NAMES = ("c_contiguous", "f_contiguous", "writeable", "aligned")

    aligned = True

    def __init__(self, x: Tensor) -> None:
        self._tensor = x

    @property
    def c_contiguous(self) -> bool:
        return self._tensor._array.flags.c_contiguous

    contiguous = c_contiguous

    @property
    def f_contiguous(self) -> bool:
        return is_dense(self._tensor, axes_in(self._tensor, "F", "flags"))

    @property
    def writeable(self) -> bool:
        leave_trace("it reads flags.writeable, which may differ between calls; read it outside")
        return self._tensor._array.flags.writeable

    @writeable.setter
    def writeable(self, value: bool) -> None:
        leave_trace("it sets flags.writeable; set it outside")
        # On a GPU we cannot tell whether the library that owns the memory allows writes.
        if value and not self.writeable and is_cuda(self._tensor.device):
            raise ValueError(
                "flags: a read-only tensor on a GPU cannot be made writeable; write to a copy instead"
            )
        data = self._tensor._array.view()  # other tensors may hold the same array
        data.flags.writeable = bool(value)
        self._tensor._array = data

    def __getitem__(self, key: str) -> bool:
        for name in (*self._NAMES, "contiguous"):
            if key in (name.upper(), name[0].upper()):
                return getattr(self, name)
        raise KeyError(f"flags: a tensor has no flag {key!r}")

    def __repr__(self) -> str:
        return "\n".join(f"  {name.upper()} : {getattr(self, name)}" for name in self._NAMES)


def _on_elements(compare: Callable[[Any, Any], Any]) -> Any:
    return lambda flat, other: compare(flat._tensor.ravel(), other[:] if isinstance(other, Flat) else other)


class Flat:
    """The elements in C order, to read, compare or assign by index in any layout."""

    __slots__ = ("_tensor",)

    __eq__, __ne__ = _on_elements(operator.eq), _on_elements(operator.ne)
    __lt__, __le__ = _on_elements(operator.lt), _on_elements(operator.le)
    __gt__, __ge__ = _on_elements(operator.gt), _on_elements(operator.ge)

    def __init__(self, x: Tensor) -> None:
        self._tensor = x

    def __len__(self) -> int:
        return self._tensor.size

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        x = self._tensor
        return (element(x, key, "flat") if type(key) is int else x.ravel()[key]).copy()

    def __setitem__(self, key: Any, values: TensorLike) -> None:
        x = self._tensor
        if type(key) is int:
            element(x, key, "flat")[...] = values
        elif type(key) is slice:
            put(x, arange(*key.indices(x.size), device=x.device), values)
        else:
            put(x, arange(x.size, device=x.device)[key], values)


@Attribute
def base(x: Tensor) -> Tensor | None:
    """The tensor of which this is a view, or None. A view that is detached from its source has no base."""
    leave_trace("it reads a tensor's base, which may differ between calls; read it outside")
    return x._base


@Attribute
def flags(x: Tensor) -> Flags:
    """The flags `c_contiguous`, `f_contiguous` and `writeable`, of which the last can be set."""
    return Flags(x)


@Attribute
def flat(x: Tensor) -> Flat:
    """The elements in C order, to iterate over, index or assign to, as in ``t.flat[::4] += 1``."""
    return Flat(x)


@Attribute
def itemsize(x: Tensor) -> int:
    """The bytes that one element takes."""
    return x._array.itemsize


@Attribute
def strides(x: Tensor) -> tuple[int, ...]:
    """The bytes from one element to the next along each axis."""
    return x._array.strides
