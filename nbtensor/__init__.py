"""NumPy-backed tensors on parallel Numba kernels, with autograd."""

import typing as _typing
from math import e, inf, nan, pi

from nbtensor._base import dtypes as _dtypes
from nbtensor._base.diagnostics import FormatWarning, GradientWarning, NbtensorWarning, PerformanceWarning
from nbtensor._base.disturbances import imported as _imported
from nbtensor._base.dtypes import bool_ as bool
from nbtensor._base.dtypes import (
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from nbtensor._core.grad_mode import no_grad
from nbtensor._core.targets import empty_cache
from nbtensor._exchange.dlpack import from_dlpack
from nbtensor._ops.angles import deg2rad, rad2deg, sinc
from nbtensor._ops.arithmetic import (
    abs,
    add,
    cbrt,
    divide,
    floor_divide,
    multiply,
    negative,
    positive,
    pow,
    reciprocal,
    remainder,
    rsqrt,
    sign,
    sqrt,
    square,
    subtract,
)
from nbtensor._ops.base_two import exp2, frexp, ldexp, logaddexp2
from nbtensor._ops.chosen_axes import cross, diagonal, trace
from nbtensor._ops.comparison import (
    allclose,
    equal,
    greater,
    greater_equal,
    isclose,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    not_equal,
)
from nbtensor._ops.conversion import array, asarray, astype, copy
from nbtensor._ops.convolution import convolve, correlate
from nbtensor._ops.covariance import average, corrcoef, cov
from nbtensor._ops.creation import (
    arange,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from nbtensor._ops.cumulative import cumprod, cumsum, cumulative_prod, cumulative_sum, diff, trapezoid
from nbtensor._ops.data_types import NamespaceInfo as __array_namespace_info__  # noqa: F401
from nbtensor._ops.data_types import can_cast, finfo, iinfo, isdtype, result_type
from nbtensor._ops.diagonals import diag, tril, triu
from nbtensor._ops.einsum import einsum
from nbtensor._ops.exponential import exp, expm1, log, log1p, log2, log10, logaddexp, sigmoid, softplus
from nbtensor._ops.finite_differences import gradient
from nbtensor._ops.float_arithmetic import divmod, fabs, float_power, fmax, fmin, fmod, heaviside, modf
from nbtensor._ops.float_parts import angle, conj, copysign, imag, nextafter, real, signbit
from nbtensor._ops.histogram import digitize, histogram
from nbtensor._ops.hyperbolic import acosh, asinh, atanh, cosh, sinh, tanh
from nbtensor._ops.index import index_add, nonzero, take, take_along_axis
from nbtensor._ops.join import concat, split, stack, unstack
from nbtensor._ops.logic import (
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
)
from nbtensor._ops.matmul import matmul
from nbtensor._ops.moments import mean, std, var
from nbtensor._ops.nan_reduction import (
    nanargmax,
    nanargmin,
    nancumprod,
    nancumsum,
    nanmax,
    nanmean,
    nanmin,
    nanprod,
    nanstd,
    nansum,
    nanvar,
)
from nbtensor._ops.norm import normalize
from nbtensor._ops.polynomials import polyval
from nbtensor._ops.products import dot, inner, kron, outer, tensordot, vdot, vecdot
from nbtensor._ops.quantile import median, nanmedian, nanpercentile, nanquantile, percentile, quantile
from nbtensor._ops.ranking import rankdata
from nbtensor._ops.reduction import all, any, argmax, argmin, max, min, prod, sum
from nbtensor._ops.repetition import meshgrid, pad, repeat, roll, tile
from nbtensor._ops.replacement import nan_to_num, select
from nbtensor._ops.rounding import ceil, floor, round, trunc
from nbtensor._ops.search import bincount, count_nonzero, interp, isin, one_hot, searchsorted
from nbtensor._ops.selection import clip, maximum, minimum, relu, where
from nbtensor._ops.sliding_windows import sliding_window_view
from nbtensor._ops.softmax import log_softmax, logsumexp, softmax
from nbtensor._ops.sort import argsort, lexsort, sort, top_k
from nbtensor._ops.spacing import geomspace, linspace, logspace
from nbtensor._ops.special import digamma, erf, erfc, lgamma
from nbtensor._ops.stacking import (
    append,
    array_split,
    atleast_1d,
    atleast_2d,
    atleast_3d,
    block,
    column_stack,
    dsplit,
    dstack,
    hsplit,
    hstack,
    vsplit,
    vstack,
)
from nbtensor._ops.trigonometric import acos, asin, atan, atan2, cos, hypot, sin, tan
from nbtensor._ops.unique import unique_all, unique_counts, unique_inverse, unique_values
from nbtensor._ops.views import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    flip,
    fliplr,
    flipud,
    matrix_transpose,
    moveaxis,
    permute_dims,
    ravel,
    reshape,
    rot90,
    squeeze,
    swapaxes,
    transpose,
)
from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor._pytorch.hints import refuse_name as _refuse_name
from nbtensor._runtime.thread_count import get_num_threads, set_num_threads
from nbtensor._tensor import Tensor

if _typing.TYPE_CHECKING:  # `__getattr__` loads these on first use
    from nbtensor import autograd, cuda, fft, io, linalg, nn, optim, quant, ragged, random, sparse, special
    from nbtensor._compile.explanation import explain
    from nbtensor._compile.fuse import fuse
    from nbtensor._control.cond import cond
    from nbtensor._control.jacobians import hessian, jacobian
    from nbtensor._control.scan import scan
    from nbtensor._control.vmap import vmap
    from nbtensor._control.while_loop import while_loop
    from nbtensor._frontend.njit import njit, prange
    from nbtensor._frontend.scalar_function import elementwise
    from nbtensor.autograd._custom import custom_vjp
    from nbtensor.autograd._transforms import grad, jvp, value_and_grad, vjp
    from nbtensor.io import load, save
    from nbtensor.io._shared_memory import is_shared, to_shared
    from nbtensor.quant._nearest import nearest

    bfloat16: _dtypes.DType

__version__ = "0.1.0"
__array_api_version__ = "2025.12"
newaxis = None

# NumPy's own spellings
absolute, conjugate, mod, power, true_divide = abs, conj, remainder, pow, divide
arccos, arcsin, arctan, arctan2 = acos, asin, atan, atan2
arccosh, arcsinh, arctanh = acosh, asinh, atanh
degrees, radians = rad2deg, deg2rad
around, fix, rint = round, trunc, round
invert, left_shift, right_shift = bitwise_invert, bitwise_left_shift, bitwise_right_shift
amax, amin, concatenate = max, min, concat

__all__ = [
    "FormatWarning", "GradientWarning", "NbtensorWarning", "PerformanceWarning", "Tensor", "abs", "absolute",
    "acos", "acosh", "add", "all", "allclose", "amax", "amin", "angle", "any", "append", "arange", "arccos",
    "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "around",
    "array", "array_split", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "atleast_1d",
    "atleast_2d", "atleast_3d", "autograd", "average", "bfloat16", "bincount", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "block",
    "bool", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "can_cast", "cbrt", "ceil", "clip",
    "column_stack", "complex64", "complex128", "concat", "concatenate", "cond", "conj", "conjugate",
    "convolve", "copy", "copysign", "corrcoef", "correlate", "cos", "cosh", "count_nonzero", "cov", "cross",
    "cuda", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "custom_vjp", "deg2rad", "degrees",
    "diag", "diagonal", "diff", "digamma", "digitize", "divide", "divmod", "dot", "dsplit", "dstack", "e",
    "einsum", "elementwise", "empty", "empty_cache", "empty_like", "equal", "erf", "erfc", "exp", "exp2",
    "expand_dims", "explain", "expm1", "eye", "fabs", "fft", "finfo", "fix", "flip", "fliplr", "flipud",
    "float16", "float32", "float64", "float_power", "floor", "floor_divide", "fmax", "fmin", "fmod", "frexp",
    "from_dlpack", "full", "full_like", "fuse", "geomspace", "get_num_threads", "grad", "gradient", "greater",
    "greater_equal", "heaviside", "hessian", "histogram", "hsplit", "hstack", "hypot", "iinfo", "imag",
    "index_add", "inf", "inner", "int8", "int16", "int32", "int64", "interp", "invert", "io", "is_shared",
    "isclose", "isdtype", "isfinite", "isin", "isinf", "isnan", "jacobian", "jvp", "kron", "ldexp",
    "left_shift", "less", "less_equal", "lexsort", "lgamma", "linalg", "linspace", "load", "log", "log1p",
    "log2", "log10", "log_softmax", "logaddexp", "logaddexp2", "logical_and", "logical_not", "logical_or",
    "logical_xor", "logspace", "logsumexp", "matmul", "matrix_transpose", "max", "maximum", "mean", "median",
    "meshgrid", "min", "minimum", "mod", "modf", "moveaxis", "multiply", "nan", "nan_to_num", "nanargmax",
    "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmedian", "nanmin", "nanpercentile",
    "nanprod", "nanquantile", "nanstd", "nansum", "nanvar", "nearest", "negative", "newaxis", "nextafter",
    "njit", "nn", "no_grad", "nonzero", "normalize", "not_equal", "one_hot", "ones", "ones_like", "optim",
    "outer", "pad", "percentile", "permute_dims", "pi", "polyval", "positive", "pow", "power", "prange",
    "prod", "quant", "quantile", "rad2deg", "radians", "ragged", "random", "rankdata", "ravel", "real",
    "reciprocal", "relu", "remainder", "repeat", "reshape", "result_type", "right_shift", "rint", "roll",
    "rot90", "round", "rsqrt", "save", "scan", "searchsorted", "select", "set_num_threads", "sigmoid", "sign",
    "signbit", "sin", "sinc", "sinh", "sliding_window_view", "softmax", "softplus", "sort", "sparse",
    "special", "split", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum", "swapaxes", "take",
    "take_along_axis", "tan", "tanh", "tensordot", "tile", "to_shared", "top_k", "trace", "transpose",
    "trapezoid", "tril", "triu", "true_divide", "trunc", "uint8", "uint16", "uint32", "uint64", "unique_all",
    "unique_counts", "unique_inverse", "unique_values", "unstack", "value_and_grad", "var", "vdot", "vecdot",
    "vjp", "vmap", "vsplit", "vstack", "where", "while_loop", "zeros", "zeros_like",
]  # fmt: skip

_MODULES = (
    "autograd", "cuda", "distributed", "fft", "io", "linalg", "nn", "optim", "quant", "ragged", "random",
    "sparse", "special",
)  # fmt: skip
_HOMES = {
    "is_shared": "io._shared_memory",
    "to_shared": "io._shared_memory",
    "custom_vjp": "autograd._custom",
    "cond": "_control.cond",
    "hessian": "_control.jacobians",
    "jacobian": "_control.jacobians",
    "scan": "_control.scan",
    "vmap": "_control.vmap",
    "while_loop": "_control.while_loop",
    "elementwise": "_frontend.scalar_function",
    "njit": "_frontend.njit",
    "prange": "_frontend.njit",
    "explain": "_compile.explanation",
    "fuse": "_compile.fuse",
    "load": "io",
    "nearest": "quant._nearest",
    "save": "io",
}


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__ and name != "distributed":  # which needs an extra, so `*` leaves it out
            _refuse_name(__name__, name)
        if name in _MODULES:
            return _imported(f"nbtensor.{name}")
        if name == "bfloat16":
            return _dtypes.bfloat16()
        module = _imported(f"nbtensor.{_HOMES.get(name, 'autograd._transforms')}")
        return globals().setdefault(name, getattr(module, name))


_hint_module(globals())
