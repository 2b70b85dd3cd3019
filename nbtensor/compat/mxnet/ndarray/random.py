"""Random arrays from one global generator. A seed gives NumPy's numbers, which differ from MXNet's."""

from __future__ import annotations

from typing import Any

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import shapes
from nbtensor.compat.mxnet._state import State, operator
from nbtensor.compat.mxnet.base import MXNetError, unsupported
from nbtensor.compat.mxnet.context import Context
from nbtensor.compat.mxnet.ndarray._creation import create

__all__ = ["normal", "randint", "randn", "seed", "shuffle", "uniform"]

generator = nbt.random.Generator()


def seed(seed_state: int, ctx: Any = "all") -> None:
    """Seed the global generator."""
    generator.state = nbt.random.Generator(shapes.as_int(seed_state, "the seed", "seed") % 2**64).state


def uniform(
    low: float = 0,
    high: float = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: Any = None,
) -> Any:
    """Return uniformly distributed numbers from `low` up to `high`."""
    return _drawn("uniform", (low, high), shape, dtype, ctx, out)


def normal(
    loc: float = 0,
    scale: float = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: Any = None,
) -> Any:
    """Return normally distributed numbers."""
    return _drawn("normal", (loc, scale), shape, dtype, ctx, out)


def randn(*shape: int, **options: Any) -> Any:
    """Return `normal` numbers, with each size of the shape as a separate argument."""
    return normal(shape=shape or None, **options)


def randint(
    low: int, high: int, shape: Any = None, dtype: Any = None, ctx: Context | None = None, out: Any = None
) -> Any:
    """Return integers from `low` up to `high`, as int32 by default."""
    return _drawn("integers", (low, high), shape, dtype or getattr(out, "dtype", "int32"), ctx, out)


@operator
def shuffle(data: Tensor) -> Tensor:
    """Return the rows in a random order."""
    return generator.permutation(data.detach())


def _drawn(
    name: str, parameters: tuple[Any, ...], shape: Any, dtype: Any, ctx: Context | None, out: Any
) -> Any:
    if any(isinstance(value, State) for value in parameters):
        raise MXNetError(f"{name}: arrays of parameters are not supported; scale and shift the result")
    sizes = getattr(out, "shape", (1,)) if shape is None else shape
    return create(
        name, lambda **options: getattr(generator, name)(*parameters, sizes, **options), ctx, dtype, out
    )


__getattr__ = unsupported("mx.nd.random")
