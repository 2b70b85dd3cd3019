"""Two of MXNet's private ops, which programs call all the same."""

from __future__ import annotations

from typing import Any

from nbtensor import Tensor
from nbtensor.compat.mxnet._state import alike, operator
from nbtensor.compat.mxnet.base import unsupported
from nbtensor.compat.mxnet.ndarray._selection import box


@operator
def _crop_assign(lhs: Tensor, rhs: Any, begin: Any, end: Any, step: Any = ()) -> Tensor:
    """Return `lhs` with a box replaced."""
    out = lhs.copy()
    out[box(begin, end, step)] = alike("_crop_assign", lhs, rhs)[1]
    return out


def _crop_assign_scalar(data: Any, scalar: float = 0, *bounds: Any, **options: Any) -> Any:
    """Return `data` with a box filled."""
    return _crop_assign(data, scalar, *bounds, **options)


__getattr__ = unsupported("mx.nd._internal")
