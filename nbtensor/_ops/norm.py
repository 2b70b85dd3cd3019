"""Norms of vectors and matrices."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Any, Literal

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import float64
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._kernels.scalar.fold import extreme_of, summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._ops.arithmetic import sign
from nbtensor._ops.chain import chain, flat
from nbtensor._ops.diagonals import matrices
from nbtensor._ops.factorizations import svdvals
from nbtensor._ops.float_parts import from_parts
from nbtensor._ops.reducing import Reduction, aligned, kept
from nbtensor._ops.reduction import shared_among
from nbtensor._ops.selection import maximum, where
from nbtensor._ops.views import moveaxis

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _norm_rule(g: Tensor, x: Tensor, out: Tensor, axes: Shape, order: float) -> Tensor:
    g, out = aligned(g, x.shape, axes), aligned(out, x.shape, axes)
    if order == 0:
        return flat(x)
    if order == 1:
        return chain(g, sign(x))
    if math.isinf(order):
        return chain(shared_among((abs(x) == out) | (x != x), g, axes), sign(x))
    ratio = x / where(out == 0, math.inf, out)
    if order == 2:
        return chain(g, ratio)
    return chain(g, chain(sign(ratio), abs(ratio) ** (order - 1)))


def _peak(trace: Any, x: Tensor, axes: Shape, largest: bool, dtype: dtypes.DType) -> Tensor:
    return trace.fold(extreme_of(formula("abs(x)", (x.dtype,), dtype, dtype), largest), [x], axes)


def _in_range(trace: Any, x: Tensor, axes: Shape) -> tuple[Tensor, Tensor]:
    """Powers of two that keep the squares of float64s in range, and their inverses."""
    peak, huge = _peak(trace, x, axes, True, float64), 2.0**600
    choice = f"select(x > {2.0**480}, {{}}, select(x < {2.0**-400}, {{}}, 1.0))"
    down, up = (formula(choice.format(k, 1 / k), (float64,), float64) for k in (1 / huge, huge))
    return trace.evaluate(down, [peak]), trace.evaluate(up, [peak])


def _root_of_squares(trace: Any, x: Tensor, axes: Shape, dtype: dtypes.DType) -> Tensor:
    return trace.fold(
        summing(formula("x * x", (x.dtype,), float64, float64), "math.sqrt(x)", dtype), [x], axes
    )


def _traced_norm(trace: Any, x: Tensor, axes: Shape, order: float) -> Tensor:
    dtype = dtypes.averaged(x.dtype)
    if math.isinf(order):
        return _peak(trace, x, axes, order > 0, dtype)
    if order in (0, 1):
        terms = formula("abs(x)" if order else "x != 0", (x.dtype,), float64, float64)
        return trace.fold(summing(terms, "x", dtype), [x], axes)
    if order == 2 and x.dtype != float64:
        return _root_of_squares(trace, x, axes, dtype)
    if order == 2:
        scale, inverse = _in_range(trace, x, axes)
        return _root_of_squares(trace, x * scale, axes, dtype) * inverse
    peak = _peak(trace, x, axes, order > 0, dtypes.computed(dtype))
    terms = formula("ratio_power(abs(x) / y, z)", (x.dtype, peak.dtype, float64), float64, float64)
    root = trace.fold(
        summing(terms, "x**y", float64), [x, peak, as_tensor(order, "norm", x.device)], axes, 1 / order
    )
    return where((peak > 0) & (peak < math.inf), peak * root, peak).astype(dtype, copy=False)


def _traced_normalize(trace: Any, x: Tensor, *, axes: Shape, order: float) -> Tensor | None:
    if order != 2:
        return None
    scaled = x * _in_range(trace, x, axes)[0] if x.dtype == float64 else x
    norms = _root_of_squares(trace, scaled, axes, float64)
    return (scaled / where(norms == 0, 1, where(norms == math.inf, math.nan, norms))).astype(x.dtype)


_VECTOR_NORM = Reduction(
    "vector_norm",
    lambda kernels, x, axes, order: kernels.norm.vector_norm(x, axes, order),
    _norm_rule,
    lowering=_traced_norm,
    dtype=dtypes.averaged,
)


def vector_norm(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Return ``sum(abs(x) ** ord) ** (1 / ord)`` over `axis`, with no overflow or underflow on the way.

    Order 0 counts the elements that are not zero. Orders ``inf`` and ``-inf`` give the greatest and
    least size. The gradient at a zero vector is zero.

    Examples
    --------
    >>> nbt.linalg.vector_norm(nbt.Tensor([3e20, 4e20], nbt.float32))
    Tensor(5.e+20, dtype=float32)
    """
    return _VECTOR_NORM(_sizes(as_tensor(x, "vector_norm")), axis, keepdims, order=_order(ord, "vector_norm"))


def _normalize_rule(g: Tensor, x: Tensor, out: Tensor, axes: Shape, order: float) -> Tensor:
    norms = vector_norm(x, axis=axes, keepdims=True, ord=order)
    along = _norm_rule(chain(g, out).sum(axes, keepdims=True), x, norms, axes, order)
    return (g - along) / where(norms == 0, math.inf, norms)


_NORMALIZE = Primitive(
    "normalize",
    lambda kernels, x, *, axes, order: kernels.norm.normalize(x, axes, order),
    _normalize_rule,
    stacks=True,
    shape=like_first,
    lowering=_traced_normalize,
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
    if x.dtype.kind == "c":  # first to a size at which the norm cannot overflow or underflow
        peaks = vector_norm(maximum(abs(x.real), abs(x.imag)), axis=axes, keepdims=True, ord=math.inf)
        peaks = where(peaks == 0, 1, peaks)
        x = from_parts(x.real / peaks, x.imag / peaks)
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
        are the greatest sum of sizes in a column and in a row, and 2 is the greatest singular value.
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
    sizes = svdvals(x) if ord in ("nuc", 2, -2) else vector_norm(x, axis=summed, ord=1)
    out = vector_norm(sizes, axis=-1, ord=1 if isinstance(ord, str) else math.copysign(math.inf, ord))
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
    return kept(out, x.shape, axes) if keepdims else out


def _sizes(x: Tensor) -> Tensor:
    return abs(x) if x._array.dtype.kind == "c" else x


def _order(ord: Any, op: str) -> float:
    if not (type(ord) in (int, float) or isinstance(ord, numbers.Real)) or ord != ord:
        raise ValueError(f"{op}: the order of a vector norm must be a number, not {ord!r}")
    return float(ord)
