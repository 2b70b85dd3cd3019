"""Tensors over NumPy's memory, with autograd, compiled kernels, and a compiler for whole programs."""

# To export a name, import it as `name as name`. Type checkers need that form, and `__all__` is derived.

import typing as _typing
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

from nbtensor._base import dtypes as _dtypes
from nbtensor._base import old_names as _old_names
from nbtensor._base.critical_sections import imported as _imported
from nbtensor._base.diagnostics import FormatWarning as FormatWarning
from nbtensor._base.diagnostics import GradientWarning as GradientWarning
from nbtensor._base.diagnostics import NbtensorWarning as NbtensorWarning
from nbtensor._base.diagnostics import PerformanceWarning as PerformanceWarning
from nbtensor._base.dtypes import complex64 as complex64
from nbtensor._base.dtypes import complex128 as complex128
from nbtensor._base.dtypes import float16 as float16
from nbtensor._base.dtypes import float32 as float32
from nbtensor._base.dtypes import float64 as float64
from nbtensor._base.dtypes import int8 as int8
from nbtensor._base.dtypes import int16 as int16
from nbtensor._base.dtypes import int32 as int32
from nbtensor._base.dtypes import int64 as int64
from nbtensor._base.dtypes import uint8 as uint8
from nbtensor._base.dtypes import uint16 as uint16
from nbtensor._base.dtypes import uint32 as uint32
from nbtensor._base.dtypes import uint64 as uint64
from nbtensor._core.grad_mode import no_grad as no_grad
from nbtensor._core.targets import empty_cache as empty_cache
from nbtensor._exchange.dlpack import from_dlpack as from_dlpack
from nbtensor._ops.angles import deg2rad as deg2rad
from nbtensor._ops.angles import rad2deg as rad2deg
from nbtensor._ops.angles import sinc as sinc
from nbtensor._ops.arithmetic import abs as abs
from nbtensor._ops.arithmetic import add as add
from nbtensor._ops.arithmetic import cbrt as cbrt
from nbtensor._ops.arithmetic import divide as divide
from nbtensor._ops.arithmetic import floor_divide as floor_divide
from nbtensor._ops.arithmetic import multiply as multiply
from nbtensor._ops.arithmetic import negative as negative
from nbtensor._ops.arithmetic import positive as positive
from nbtensor._ops.arithmetic import pow as pow
from nbtensor._ops.arithmetic import reciprocal as reciprocal
from nbtensor._ops.arithmetic import remainder as remainder
from nbtensor._ops.arithmetic import rsqrt as rsqrt
from nbtensor._ops.arithmetic import sign as sign
from nbtensor._ops.arithmetic import sqrt as sqrt
from nbtensor._ops.arithmetic import square as square
from nbtensor._ops.arithmetic import subtract as subtract
from nbtensor._ops.base_two import exp2 as exp2
from nbtensor._ops.base_two import frexp as frexp
from nbtensor._ops.base_two import ldexp as ldexp
from nbtensor._ops.base_two import logaddexp2 as logaddexp2
from nbtensor._ops.chosen_axes import cross as cross
from nbtensor._ops.chosen_axes import diagonal as diagonal
from nbtensor._ops.chosen_axes import trace as trace
from nbtensor._ops.comparison import allclose as allclose
from nbtensor._ops.comparison import equal as equal
from nbtensor._ops.comparison import greater as greater
from nbtensor._ops.comparison import greater_equal as greater_equal
from nbtensor._ops.comparison import isclose as isclose
from nbtensor._ops.comparison import isfinite as isfinite
from nbtensor._ops.comparison import isinf as isinf
from nbtensor._ops.comparison import isnan as isnan
from nbtensor._ops.comparison import less as less
from nbtensor._ops.comparison import less_equal as less_equal
from nbtensor._ops.comparison import not_equal as not_equal
from nbtensor._ops.conversion import array as array
from nbtensor._ops.conversion import asarray as asarray
from nbtensor._ops.conversion import astype as astype
from nbtensor._ops.conversion import copy as copy
from nbtensor._ops.convolution import convolve as convolve
from nbtensor._ops.convolution import correlate as correlate
from nbtensor._ops.covariance import average as average
from nbtensor._ops.covariance import corrcoef as corrcoef
from nbtensor._ops.covariance import cov as cov
from nbtensor._ops.creation import arange as arange
from nbtensor._ops.creation import empty as empty
from nbtensor._ops.creation import empty_like as empty_like
from nbtensor._ops.creation import eye as eye
from nbtensor._ops.creation import full as full
from nbtensor._ops.creation import full_like as full_like
from nbtensor._ops.creation import ones as ones
from nbtensor._ops.creation import ones_like as ones_like
from nbtensor._ops.creation import zeros as zeros
from nbtensor._ops.creation import zeros_like as zeros_like
from nbtensor._ops.cumulative import cumprod as cumprod
from nbtensor._ops.cumulative import cumsum as cumsum
from nbtensor._ops.cumulative import cumulative_prod as cumulative_prod
from nbtensor._ops.cumulative import cumulative_sum as cumulative_sum
from nbtensor._ops.cumulative import diff as diff
from nbtensor._ops.cumulative import trapezoid as trapezoid
from nbtensor._ops.data_types import NamespaceInfo as __array_namespace_info__  # noqa: F401
from nbtensor._ops.data_types import can_cast as can_cast
from nbtensor._ops.data_types import finfo as finfo
from nbtensor._ops.data_types import iinfo as iinfo
from nbtensor._ops.data_types import isdtype as isdtype
from nbtensor._ops.data_types import result_type as result_type
from nbtensor._ops.diagonals import diag as diag
from nbtensor._ops.diagonals import tril as tril
from nbtensor._ops.diagonals import triu as triu
from nbtensor._ops.einsum import einsum as einsum
from nbtensor._ops.exponential import exp as exp
from nbtensor._ops.exponential import expm1 as expm1
from nbtensor._ops.exponential import log as log
from nbtensor._ops.exponential import log1p as log1p
from nbtensor._ops.exponential import log2 as log2
from nbtensor._ops.exponential import log10 as log10
from nbtensor._ops.exponential import logaddexp as logaddexp
from nbtensor._ops.exponential import sigmoid as sigmoid
from nbtensor._ops.exponential import softplus as softplus
from nbtensor._ops.finite_differences import gradient as gradient
from nbtensor._ops.float_arithmetic import divmod as divmod
from nbtensor._ops.float_arithmetic import fabs as fabs
from nbtensor._ops.float_arithmetic import float_power as float_power
from nbtensor._ops.float_arithmetic import fmax as fmax
from nbtensor._ops.float_arithmetic import fmin as fmin
from nbtensor._ops.float_arithmetic import fmod as fmod
from nbtensor._ops.float_arithmetic import heaviside as heaviside
from nbtensor._ops.float_arithmetic import modf as modf
from nbtensor._ops.float_parts import angle as angle
from nbtensor._ops.float_parts import conj as conj
from nbtensor._ops.float_parts import copysign as copysign
from nbtensor._ops.float_parts import imag as imag
from nbtensor._ops.float_parts import nextafter as nextafter
from nbtensor._ops.float_parts import real as real
from nbtensor._ops.float_parts import signbit as signbit
from nbtensor._ops.histogram import digitize as digitize
from nbtensor._ops.histogram import histogram as histogram
from nbtensor._ops.hyperbolic import acosh as acosh
from nbtensor._ops.hyperbolic import asinh as asinh
from nbtensor._ops.hyperbolic import atanh as atanh
from nbtensor._ops.hyperbolic import cosh as cosh
from nbtensor._ops.hyperbolic import sinh as sinh
from nbtensor._ops.hyperbolic import tanh as tanh
from nbtensor._ops.index import index_add as index_add
from nbtensor._ops.index import nonzero as nonzero
from nbtensor._ops.index import take as take
from nbtensor._ops.index import take_along_axis as take_along_axis
from nbtensor._ops.join import concat as concat
from nbtensor._ops.join import split as split
from nbtensor._ops.join import stack as stack
from nbtensor._ops.join import unstack as unstack
from nbtensor._ops.logic import bitwise_and as bitwise_and
from nbtensor._ops.logic import bitwise_invert as bitwise_invert
from nbtensor._ops.logic import bitwise_left_shift as bitwise_left_shift
from nbtensor._ops.logic import bitwise_or as bitwise_or
from nbtensor._ops.logic import bitwise_right_shift as bitwise_right_shift
from nbtensor._ops.logic import bitwise_xor as bitwise_xor
from nbtensor._ops.logic import logical_and as logical_and
from nbtensor._ops.logic import logical_not as logical_not
from nbtensor._ops.logic import logical_or as logical_or
from nbtensor._ops.logic import logical_xor as logical_xor
from nbtensor._ops.matmul import matmul as matmul
from nbtensor._ops.moments import mean as mean
from nbtensor._ops.moments import std as std
from nbtensor._ops.moments import var as var
from nbtensor._ops.nan_reduction import nanargmax as nanargmax
from nbtensor._ops.nan_reduction import nanargmin as nanargmin
from nbtensor._ops.nan_reduction import nancumprod as nancumprod
from nbtensor._ops.nan_reduction import nancumsum as nancumsum
from nbtensor._ops.nan_reduction import nanmax as nanmax
from nbtensor._ops.nan_reduction import nanmean as nanmean
from nbtensor._ops.nan_reduction import nanmin as nanmin
from nbtensor._ops.nan_reduction import nanprod as nanprod
from nbtensor._ops.nan_reduction import nanstd as nanstd
from nbtensor._ops.nan_reduction import nansum as nansum
from nbtensor._ops.nan_reduction import nanvar as nanvar
from nbtensor._ops.norm import normalize as normalize
from nbtensor._ops.polynomials import polyval as polyval
from nbtensor._ops.products import dot as dot
from nbtensor._ops.products import inner as inner
from nbtensor._ops.products import kron as kron
from nbtensor._ops.products import outer as outer
from nbtensor._ops.products import tensordot as tensordot
from nbtensor._ops.products import vdot as vdot
from nbtensor._ops.products import vecdot as vecdot
from nbtensor._ops.quantile import median as median
from nbtensor._ops.quantile import nanmedian as nanmedian
from nbtensor._ops.quantile import nanpercentile as nanpercentile
from nbtensor._ops.quantile import nanquantile as nanquantile
from nbtensor._ops.quantile import percentile as percentile
from nbtensor._ops.quantile import quantile as quantile
from nbtensor._ops.ranking import rankdata as rankdata
from nbtensor._ops.reduction import all as all
from nbtensor._ops.reduction import any as any
from nbtensor._ops.reduction import argmax as argmax
from nbtensor._ops.reduction import argmin as argmin
from nbtensor._ops.reduction import max as max
from nbtensor._ops.reduction import min as min
from nbtensor._ops.reduction import prod as prod
from nbtensor._ops.reduction import sum as sum
from nbtensor._ops.repetition import meshgrid as meshgrid
from nbtensor._ops.repetition import pad as pad
from nbtensor._ops.repetition import repeat as repeat
from nbtensor._ops.repetition import roll as roll
from nbtensor._ops.repetition import tile as tile
from nbtensor._ops.replacement import nan_to_num as nan_to_num
from nbtensor._ops.replacement import select as select
from nbtensor._ops.rounding import ceil as ceil
from nbtensor._ops.rounding import floor as floor
from nbtensor._ops.rounding import round as round
from nbtensor._ops.rounding import trunc as trunc
from nbtensor._ops.search import bincount as bincount
from nbtensor._ops.search import count_nonzero as count_nonzero
from nbtensor._ops.search import interp as interp
from nbtensor._ops.search import isin as isin
from nbtensor._ops.search import one_hot as one_hot
from nbtensor._ops.search import searchsorted as searchsorted
from nbtensor._ops.selection import clip as clip
from nbtensor._ops.selection import maximum as maximum
from nbtensor._ops.selection import minimum as minimum
from nbtensor._ops.selection import relu as relu
from nbtensor._ops.selection import where as where
from nbtensor._ops.sliding_windows import sliding_window_view as sliding_window_view
from nbtensor._ops.softmax import log_softmax as log_softmax
from nbtensor._ops.softmax import logsumexp as logsumexp
from nbtensor._ops.softmax import softmax as softmax
from nbtensor._ops.sort import argsort as argsort
from nbtensor._ops.sort import lexsort as lexsort
from nbtensor._ops.sort import sort as sort
from nbtensor._ops.sort import top_k as top_k
from nbtensor._ops.spacing import geomspace as geomspace
from nbtensor._ops.spacing import linspace as linspace
from nbtensor._ops.spacing import logspace as logspace
from nbtensor._ops.special import digamma as digamma
from nbtensor._ops.special import erf as erf
from nbtensor._ops.special import erfc as erfc
from nbtensor._ops.special import lgamma as lgamma
from nbtensor._ops.stacking import append as append
from nbtensor._ops.stacking import array_split as array_split
from nbtensor._ops.stacking import atleast_1d as atleast_1d
from nbtensor._ops.stacking import atleast_2d as atleast_2d
from nbtensor._ops.stacking import atleast_3d as atleast_3d
from nbtensor._ops.stacking import block as block
from nbtensor._ops.stacking import column_stack as column_stack
from nbtensor._ops.stacking import dsplit as dsplit
from nbtensor._ops.stacking import dstack as dstack
from nbtensor._ops.stacking import hsplit as hsplit
from nbtensor._ops.stacking import hstack as hstack
from nbtensor._ops.stacking import vsplit as vsplit
from nbtensor._ops.stacking import vstack as vstack
from nbtensor._ops.trigonometric import acos as acos
from nbtensor._ops.trigonometric import asin as asin
from nbtensor._ops.trigonometric import atan as atan
from nbtensor._ops.trigonometric import atan2 as atan2
from nbtensor._ops.trigonometric import cos as cos
from nbtensor._ops.trigonometric import hypot as hypot
from nbtensor._ops.trigonometric import sin as sin
from nbtensor._ops.trigonometric import tan as tan
from nbtensor._ops.unique import unique_all as unique_all
from nbtensor._ops.unique import unique_counts as unique_counts
from nbtensor._ops.unique import unique_inverse as unique_inverse
from nbtensor._ops.unique import unique_values as unique_values
from nbtensor._ops.views import broadcast_arrays as broadcast_arrays
from nbtensor._ops.views import broadcast_shapes as broadcast_shapes
from nbtensor._ops.views import broadcast_to as broadcast_to
from nbtensor._ops.views import expand_dims as expand_dims
from nbtensor._ops.views import flip as flip
from nbtensor._ops.views import fliplr as fliplr
from nbtensor._ops.views import flipud as flipud
from nbtensor._ops.views import matrix_transpose as matrix_transpose
from nbtensor._ops.views import moveaxis as moveaxis
from nbtensor._ops.views import permute_dims as permute_dims
from nbtensor._ops.views import ravel as ravel
from nbtensor._ops.views import reshape as reshape
from nbtensor._ops.views import rot90 as rot90
from nbtensor._ops.views import squeeze as squeeze
from nbtensor._ops.views import swapaxes as swapaxes
from nbtensor._ops.views import transpose as transpose
from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor._pytorch.hints import refuse_name as _refuse_name
from nbtensor._runtime.thread_count import get_num_threads as get_num_threads
from nbtensor._runtime.thread_count import set_num_threads as set_num_threads
from nbtensor._tensor import Tensor as Tensor

if _typing.TYPE_CHECKING:  # at run time, `__getattr__` loads these from `_LAZY`
    from nbtensor import autograd as autograd
    from nbtensor import cuda as cuda
    from nbtensor import fft as fft
    from nbtensor import io as io
    from nbtensor import linalg as linalg
    from nbtensor import nn as nn
    from nbtensor import optim as optim
    from nbtensor import quant as quant
    from nbtensor import ragged as ragged
    from nbtensor import random as random
    from nbtensor import sparse as sparse
    from nbtensor import special as special
    from nbtensor._compile.explanation import explain as explain
    from nbtensor._compile.fuse import fuse as fuse
    from nbtensor._control.cond import cond as cond
    from nbtensor._control.jacobians import hessian as hessian
    from nbtensor._control.jacobians import jacobian as jacobian
    from nbtensor._control.scan import scan as scan
    from nbtensor._control.vmap import vmap as vmap
    from nbtensor._control.while_loop import while_loop as while_loop
    from nbtensor._frontend.njit import njit as njit
    from nbtensor._frontend.njit import prange as prange
    from nbtensor._frontend.scalar_function import elementwise as elementwise
    from nbtensor.autograd._custom import custom_vjp as custom_vjp
    from nbtensor.autograd._transforms import grad as grad
    from nbtensor.autograd._transforms import jvp as jvp
    from nbtensor.autograd._transforms import value_and_grad as value_and_grad
    from nbtensor.autograd._transforms import vjp as vjp
    from nbtensor.io import load as load
    from nbtensor.io import save as save
    from nbtensor.io._shared_memory import is_shared as is_shared
    from nbtensor.io._shared_memory import to_shared as to_shared
    from nbtensor.quant._nearest import nearest as nearest

    bfloat16: _dtypes.DType

__version__ = "0.1.0"
__array_api_version__ = "2025.12"
bool = _dtypes.bool_
newaxis = None

# NumPy's own spellings
absolute, conjugate, mod, power, true_divide = abs, conj, remainder, pow, divide
arccos, arcsin, arctan, arctan2 = acos, asin, atan, atan2
arccosh, arcsinh, arctanh = acosh, asinh, atanh
degrees, radians = rad2deg, deg2rad
around, fix, rint = round, trunc, round
invert, left_shift, right_shift = bitwise_invert, bitwise_left_shift, bitwise_right_shift
amax, amin, concatenate = max, min, concat

# The module that defines each name which is loaded on first use. A submodule maps to itself.
_LAZY = {
    **{name: name for name in ("autograd", "cuda", "distributed", "fft", "io", "linalg", "nn", "optim")},
    **{name: name for name in ("quant", "ragged", "random", "sparse", "special")},
    **dict.fromkeys(("grad", "jvp", "value_and_grad", "vjp"), "autograd._transforms"),
    **dict.fromkeys(("hessian", "jacobian"), "_control.jacobians"),
    **dict.fromkeys(("is_shared", "to_shared"), "io._shared_memory"),
    **dict.fromkeys(("load", "save"), "io"),
    **dict.fromkeys(("njit", "prange"), "_frontend.njit"),
    "cond": "_control.cond",
    "custom_vjp": "autograd._custom",
    "elementwise": "_frontend.scalar_function",
    "explain": "_compile.explanation",
    "fuse": "_compile.fuse",
    "nearest": "quant._nearest",
    "scan": "_control.scan",
    "vmap": "_control.vmap",
    "while_loop": "_control.while_loop",
}

if not _typing.TYPE_CHECKING:
    # `distributed` needs an optional dependency, so `from nbtensor import *` leaves it out.
    __all__ = sorted({name for name in (*globals(), *_LAZY, "bfloat16") if name[0] != "_"} - {"distributed"})

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]

    def __getattr__(name: str) -> object:
        if name == "bfloat16":
            return _dtypes.bfloat16()
        if name not in _LAZY:
            _refuse_name(__name__, name)
        module = _imported(f"nbtensor.{_LAZY[name]}")
        return module if _LAZY[name] == name else globals().setdefault(name, getattr(module, name))


_hint_module(globals())
_old_names.add_removed_modules()
