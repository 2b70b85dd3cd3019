"""Norms of vectors and matrices."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, float64
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._kernels import cpu
from nbtensor._ops.arithmetic import sign
from nbtensor._ops.chain import chain, flat
from nbtensor._ops.definition import Definition, Expr, constant, converted, extremum_of, mapped, sum_of
from nbtensor._ops.diagonals import matrices
from nbtensor._ops.factorizations import svdvals
from nbtensor._ops.float_parts import from_parts
from nbtensor._ops.reducing import Reduction, broadcastable, with_kept_axes
from nbtensor._ops.reduction import split_among_ties
from nbtensor._ops.selection import maximum, where
from nbtensor._ops.views import moveaxis

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _norm_rule(g: Tensor, x: Tensor, out: Tensor, axes: Shape, order: float) -> Tensor:
    g, out = broadcastable(g, x.shape, axes), broadcastable(out, x.shape, axes)
    if order == 0:
        return flat(x)
    if order == 1:
        return chain(g, sign(x))
    if math.isinf(order):
        return chain(split_among_ties((abs(x) == out) | (x != x), g, axes), sign(x))
    ratio = x / where(out == 0, math.inf, out)
    if order == 2:
        return chain(g, ratio)
    return chain(g, chain(sign(ratio), abs(ratio) ** (order - 1)))


# The squares of float64 stay in range once they are scaled by this function of the largest magnitude. It
# gives a power of two, so the scaling is exact.
_SAFE_SCALE = f"select(x > {2.0**480}, {2.0**-600}, select(x < {2.0**-400}, {2.0**600}, 1.0))"
_UNSCALED = f"x * select(y < 1, {2.0**600}, select(y > 1, {2.0**-600}, 1.0))"  # x over that scale, y


def _magnitudes(x: Expr, dtype: dtypes.DType = float64) -> Expr:
    return mapped("abs(x)", x, dtype=dtype, working=dtype)


def _sum_of_squares(x: Expr, finish: str, dtype: dtypes.DType = float64) -> Expr:
    """Sum in float64, which holds the square of any narrower dtype. The caller must scale float64."""
    return sum_of(mapped("x * x", x, working=float64), finish, dtype)


@Definition
def _vector_norm(x: Expr, order: float) -> Expr:
    dtype = dtypes.averaged(x.dtype)
    if math.isinf(order):
        return extremum_of(_magnitudes(x, dtype), largest=order > 0)
    if order == 0:
        return sum_of(mapped("x != 0", x, working=float64), dtype=dtype)
    if order == 1:
        return sum_of(_magnitudes(x), dtype=dtype)
    if order == 2 and x.dtype != float64:
        return _sum_of_squares(x, "math.sqrt(x)", dtype)
    if order == 2:
        scale = extremum_of(_magnitudes(x), finish=_SAFE_SCALE)
        return mapped(_UNSCALED, _sum_of_squares(mapped("x * y", x, scale), "math.sqrt(x)"), scale)
    # Divide by the element that dominates the sum, so that no power is above 1.
    dominant = extremum_of(_magnitudes(x, dtypes.computed(dtype)), largest=order > 0)
    powers = mapped("ratio_power(abs(x) / y, z)", x, dominant, constant(order), working=float64)
    root = sum_of(powers, "x**y", parameter=lambda _: 1 / order)
    return mapped("select((x > 0) & (x < math.inf), x * y, x)", dominant, root, dtype=dtype, working=float64)


def _tuned_vector_norm(dtype: dtypes.DType, axes: Shape, order: float) -> Callable[[Array], Array] | None:
    if order != 2 or dtype != float64:
        return None
    return lambda x: cpu.norm.vector_norm(x, axes, order, fallback=_vector_norm.run_on_cpu)


_VECTOR_NORM = Reduction(
    "vector_norm",
    _vector_norm,
    _norm_rule,
    empty=lambda order: 0 if order >= 0 else math.inf,
    tuned=_tuned_vector_norm,
)


def vector_norm(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Return ``sum(abs(x) ** ord) ** (1 / ord)`` over `axis`, with no overflow or underflow on the way.

    Order 0 counts the elements that are not zero. Orders ``inf`` and ``-inf`` give the greatest and
    least magnitude. The gradient at a zero vector is zero.

    Examples
    --------
    >>> nbt.linalg.vector_norm(nbt.Tensor([3e20, 4e20], nbt.float32))
    Tensor(5.e+20, dtype=float32)
    """
    x = as_tensor(x, "vector_norm")
    x = abs(x) if x._array.dtype.kind == "c" else x
    return _VECTOR_NORM(x, axis, keepdims, order=_order(ord, "vector_norm"))


def _normalize_rule(g: Tensor, x: Tensor, out: Tensor, axes: Shape, order: float) -> Tensor:
    norms = vector_norm(x, axis=axes, keepdims=True, ord=order)
    along = _norm_rule(chain(g, out).sum(axes, keepdims=True), x, norms, axes, order)
    return (g - along) / where(norms == 0, math.inf, norms)


@Definition
def _normalize(x: Expr, order: float) -> Expr:
    """Avoid forming the norm itself, which could overflow where the direction is well defined."""
    if order == 2 and x.dtype != float64:
        reciprocal = _sum_of_squares(
            x, "select(x == 0, 1.0, select(x < math.inf, 1 / math.sqrt(x), math.nan))"
        )
        unit = mapped("x * y", x, reciprocal, dtype=dtypes.computed(x.dtype), working=float64)
        return converted(unit, x.dtype)
    if order == 2:
        scale = extremum_of(_magnitudes(x), finish=_SAFE_SCALE)
        scaled = mapped("x * y", x, scale)
        divisor = _sum_of_squares(scaled, "select(x == 0, 1.0, select(x < math.inf, math.sqrt(x), math.nan))")
        # Scale up before the division and down after it, so that a small element does not underflow early.
        return mapped("x * select(y > 1, y, 1.0) / z * select(y < 1, y, 1.0)", x, scale, divisor)
    # The two selects serve an infinite order, for which `ratio_power` of 1 would be NaN, and `NaN**0` is 1.
    maximum = extremum_of(_magnitudes(x))
    power = "select(abs(x) == y, y / y, ratio_power(abs(x) / y, z))"
    powers = mapped(power, x, maximum, constant(order), working=float64)
    root = sum_of(powers, "select(x == x, x**y, x)", parameter=lambda _: 1 / order)
    return mapped("select(y == 0, x, x / y / z)", x, maximum, root, dtype=x.dtype, working=float64)


def _normalize_kernel(kernels: Any, x: Array, *, axes: Shape, order: float) -> Array:
    if kernels is cpu:
        return kernels.norm.normalize(x, axes, order, fallback=_vector_norm.run_on_cpu)
    return _normalize.run(kernels, [x], axes, order=order)


def _lower_normalize(trace: Any, x: Tensor, *, axes: Shape, order: float) -> Tensor | None:
    """Leave other orders to the eager kernel, which on the CPU needs no powers for orders 1 and infinity."""
    return _normalize.lower(trace, [x], axes, order=order) if order == 2 else None


_NORMALIZE = Primitive(
    "normalize", _normalize_kernel, _normalize_rule, stacks=True, shape=like_first, lowering=_lower_normalize
)


def normalize(x: TensorLike, /, axis: Axes = -1, *, ord: float = 2) -> Tensor:
    """Return `x` scaled to norm 1 along `axis`. A zero vector stays zero, and so does its gradient.

    Examples
    --------
    >>> nbt.normalize([[3.0, 4.0], [0.0, 0.0]])
    Tensor([[0.6, 0.8],
            [0. , 0. ]])
    """
    x, order = as_tensor(x, "normalize"), _order(ord, "normalize")
    if order <= 0:
        raise ValueError(f"normalize: ord must be positive, not {ord}")
    axes = shapes.as_axes(axis, x.ndim, "normalize")
    if x.dtype.kind == "c":  # first scale it so that the norm cannot overflow or underflow
        maxima = vector_norm(maximum(abs(x.real), abs(x.imag)), axis=axes, keepdims=True, ord=math.inf)
        maxima = where(maxima == 0, 1, maxima)
        x = from_parts(x.real / maxima, x.imag / maxima)
        norms = vector_norm(x, axis=axes, keepdims=True, ord=order)
        return x / where(norms == 0, 1, norms)
    return apply(_NORMALIZE, x.astype(dtypes.averaged(x.dtype), copy=False), axes=axes, order=order)


def matrix_norm(
    x: TensorLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> Tensor:
    """Return the norm of each matrix in the last two axes.

    Parameters
    ----------
    ord
        "fro" is the root of the summed squares, and "nuc" the sum of the singular values. 1 and ``inf``
        are the greatest sum of magnitudes in a column and in a row, and 2 is the greatest singular value.
        Their negatives take the least.

    Examples
    --------
    >>> nbt.linalg.matrix_norm([[1, -2], [3, 4]], ord=1)
    Tensor(6.)
    """
    x = matrices(x, "matrix_norm")
    if ord not in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"matrix_norm: ord must be 'fro', 'nuc', or plus or minus 1, 2 or inf, not {ord!r}")
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    summed = -2 if ord in (1, -1) else -1
    magnitudes = svdvals(x) if ord in ("nuc", 2, -2) else vector_norm(x, axis=summed, ord=1)
    out = vector_norm(magnitudes, axis=-1, ord=1 if isinstance(ord, str) else math.copysign(math.inf, ord))
    return out[..., None, None] if keepdims else out


def norm(
    x: TensorLike,
    /,
    ord: float | Literal["fro", "nuc"] | None = None,
    axis: Axes = None,
    keepdims: bool = False,
) -> Tensor:
    """Return `vector_norm` over one axis or `matrix_norm` over two, as NumPy's ``norm`` does.

    With neither `ord` nor `axis`, it is the 2-norm of all the elements.

    Examples
    --------
    >>> nbt.linalg.norm([[3, 4], [6, 8]], axis=1)
    Tensor([ 5., 10.])
    """
    x = as_tensor(x, "norm")
    axes = shapes.as_ordered_axes(axis, x.ndim, "norm")
    if ord is None and (axis is None or len(axes) in (1, 2)):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=_order(ord, "norm"))
    if ord is None or len(axes) != 2:
        raise ValueError(f"norm: needs 1 or 2 axes, got {len(axes)} of shape {x.shape}; use vector_norm")
    out = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return with_kept_axes(out, x.shape, axes) if keepdims else out


def _order(ord: Any, op: str) -> float:
    if not (type(ord) in (int, float) or isinstance(ord, numbers.Real)) or ord != ord:
        raise ValueError(f"{op}: the order of a vector norm must be a number, not {ord!r}")
    return float(ord)
