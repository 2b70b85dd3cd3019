"""A tensor whose values have not been computed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbtensor._base.dtypes import DType
from nbtensor._core.state import TensorState, storage_of
from nbtensor._fusion.symbols import Symbol
from nbtensor._tensor import Tensor

if TYPE_CHECKING:
    from nbtensor._fusion.tracer import Tracer


class Pending(Tensor):
    """It has a shape, a dtype and a device. Reading any other field makes it a plain, computed tensor."""

    def __init__(
        self, tracer: Tracer, symbol: Symbol, origin: tuple[Pending, Callable[[Tensor], Tensor]] | None
    ) -> None:
        """A view has an `origin`: what it shows and how, so that the two will share their memory."""
        self._device, self.tracer, self.symbol, self.origin, self.is_viewed = (
            symbol.device,
            tracer,
            symbol,
            origin,
            False,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.symbol.shape

    @property
    def ndim(self) -> int:
        return len(self.symbol.shape)

    @property
    def size(self) -> int:
        return self.symbol.size

    @property
    def dtype(self) -> DType:
        return self.symbol.dtype

    def settle(self, computed: Tensor) -> None:
        storage_of(computed)
        self._become(computed)
        if self._node is not None:
            self._node.tensor = weakref.ref(self)
        del self.tracer, self.symbol, self.origin, self.is_viewed
        self.__class__ = Tensor  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name not in TensorState.__slots__:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        self.tracer.realize([self])
        return getattr(self, name)

    def __repr__(self) -> str:
        self.tracer.realize([self])
        return repr(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        self.tracer.realize([self])
        return self.__reduce_ex__(protocol)
