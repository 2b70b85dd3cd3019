"""Two of MXNet's private ops, which users' programs call anyway."""

from __future__ import annotations

from typing import Any

from nbtensor import Tensor
from nbtensor.compat.mxnet._state import operator, same_dtype
from nbtensor.compat.mxnet.base import unsupported
from nbtensor.compat.mxnet.ndarray._selection import slices_for


@operator
def _crop_assign(lhs: Tensor, rhs: Any, begin: Any, end: Any, step: Any = ()) -> Tensor:
    """Return a copy of `lhs` with a slice replaced by `rhs`."""
    out = lhs.copy()
    out[slices_for(begin, end, step)] = same_dtype("_crop_assign", lhs, rhs)[1]
    return out


def _crop_assign_scalar(data: Any, scalar: float = 0, *bounds: Any, **options: Any) -> Any:
    """Return a copy of `data` with a slice filled with `scalar`."""
    return _crop_assign(data, scalar, *bounds, **options)


__getattr__ = unsupported("mx.nd._internal")
