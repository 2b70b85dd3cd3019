"""The functions of MediaPipe's ``quantization_util``, with NumPy arrays in and out.

A code `q` stands for ``q * scale - zp``. As in MediaPipe, float64 and integers are converted to float32, half
precision is kept, and NaN is not checked for. Unlike in MediaPipe, `axis` is never modified in place, and may
be negative with `block_size`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array

__all__ = [
    "get_best_bound",
    "get_min_max",
    "pack_4bit",
    "quantize_tensor",
    "reduce_precision",
    "update_to_uint4",
]

_FACTORS = np.linspace(1.0, 0.5, 11)  # the factors on the bound that `get_best_bound` tries
_MSE_STEPS = {8: 0.05408, 4: 0.37755}  # the step for each bit width, in units of the root mean square
_EPS = float(np.finfo(np.float32).eps)


def get_min_max(bits: int = 8, unsigned: bool = False, use_fp: bool = False) -> tuple[float, float]:
    """Return the minimum and maximum code."""
    if use_fp:
        return -448.0, 448.0
    return (0, 2**bits - 1) if unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def get_best_bound(
    t: ArrayLike,
    bound: ArrayLike,
    min_value: float,
    max_value: float,
    p_value: float = 1.0,
    per_channel: bool = False,
) -> Array:
    """Return `bound` times the factor, from 1 down to 0.5, that minimizes the mean of ``error**p_value``.

    The largest factor wins a tie. With `per_channel`, each column of the matrix `t` gets its own factor.
    """
    values = _floats(t)
    limit = _floats(bound).astype(values.dtype)
    if per_channel and (values.ndim != 2 or limit.shape not in ((1, values.shape[1]), values.shape[1:])):
        raise AssertionError(
            "get_best_bound: per_channel needs a matrix, and a bound for each of its columns, "
            f"not shapes {values.shape} and {limit.shape}"
        )
    errors = []
    for factor in _FACTORS.tolist():
        step = limit * factor / max_value
        rounded = (values / step).round().clip(min_value, max_value) * step
        errors.append((abs(rounded - values) ** p_value).mean(0 if per_channel else None))
    return (limit * nbt.asarray(_FACTORS, values.dtype)[nbt.stack(errors).argmin(0)]).numpy()


def reduce_precision(
    t: ArrayLike,
    contract_dims: Sequence[int] | None,
    need_gradient: bool = False,
    bits: int = 8,
    optimization_on_bound: bool = False,
    p_value: float = 1.0,
    percentile: float = 1.0,
    use_symmetric: bool = True,
    use_fp: bool = False,
    add_scale_eps: bool = False,
    per_channel: bool = False,
    random_rounding: bool = False,
    key: Any = None,
) -> tuple[Array, Array, Array | None]:
    """Return the codes, the scales over `contract_dims`, and the zero points or None.

    Despite its name, `percentile` is a plain factor on the range. With `need_gradient` the codes are floats,
    but they are still NumPy arrays: use `nbtensor.quant.fake_quantize` for gradients. `key` seeds
    `random_rounding`, whose noise differs from JAX's.
    """
    values, (low, high) = _floats(t), get_min_max(bits, use_fp=use_fp)
    least = values.min(contract_dims, keepdims=True)
    greatest = values.max(contract_dims, keepdims=True)
    bound = nbt.maximum(abs(least), abs(greatest)) if use_symmetric else greatest - least
    if percentile < 1:
        bound = bound * percentile
    elif optimization_on_bound:
        bound = nbt.asarray(get_best_bound(values, bound, low, high, p_value, per_channel))
    scale = bound / (high if use_symmetric else high - low)
    scale = scale + nbt.finfo(scale).eps if add_scale_eps else nbt.where(scale == 0, 1, scale)
    steps, zero_point = values / scale, None
    if not use_symmetric:
        shift = low - least / scale
        steps, zero_point = steps + shift, (scale * shift).numpy()
    if use_fp:
        finite = nbt.where(nbt.isnan(steps), 0, steps.clip(low, high))
        codes = nbt.quant.quantize(finite, "fp8_e4m3", None, scale=1.0).codes.numpy().view(np.int8)
        return codes, scale.numpy(), zero_point
    if random_rounding:
        seed = None if key is None else np.asarray(key).ravel().tolist()
        steps = steps + nbt.random.default_rng(seed).uniform(-0.5, 0.5, steps.shape, dtype=steps.dtype)
    whole = steps.round().astype(np.float64 if bits > 24 else np.float32).clip(low, high)
    dtype = values.dtype if need_gradient else _code_dtype(bits)
    return whole.astype(dtype).numpy(), scale.numpy(), zero_point


def quantize_tensor(
    var: ArrayLike,
    axis: Sequence[int],
    factor: float = 1.0,
    sym: bool = True,
    number_bits: int = 8,
    use_fp: bool = False,
    add_scale_eps: bool = False,
    optimization_on_bound: bool = False,
    p_value: float = 1.0,
    per_channel: bool = False,
    block_size: int = 0,
    use_mse_quant: bool = False,
) -> tuple[Array, ...]:
    """Return the codes and the scales over `axis`, and unless `sym`, the zero points too.

    With `block_size`, `axis` must be a single axis. It is split into blocks, and stays split in the codes.
    Symmetric scales lose the reduced axes, and asymmetric ones lose every axis of size 1.

    Examples
    --------
    >>> quantize_tensor(np.array([[0.5, -1.0]]), axis=[1])
    (array([[  64, -127]], dtype=int8), array([0.00787402], dtype=float32))
    """
    values = _floats(var)
    axes = shapes.as_axes(axis, values.ndim, "quantize_tensor")
    if number_bits not in (4, 8):
        raise AssertionError(f"quantize_tensor: number_bits must be 4 or 8, not {number_bits}")
    if block_size > 0:
        if len(axes) != 1 or values.shape[axes[0]] % block_size:
            raise AssertionError(
                f"quantize_tensor: block_size={block_size} needs a single axis whose size is a multiple of "
                f"it, not axes {axes} of shape {values.shape}"
            )
        shape, axes = values.shape, (axes[0] + 1,)
        values = values.reshape(
            *shape[: axes[0] - 1], shape[axes[0] - 1] // block_size, block_size, *shape[axes[0] :]
        )
    if use_mse_quant:
        if not sym:
            raise ValueError("quantize_tensor: use_mse_quant needs sym=True")
        step = _MSE_STEPS[number_bits] * nbt.square(values).mean(axes, keepdims=True).sqrt() + 1e-12
        top = get_min_max(number_bits)[1]
        whole = (values / step + top).round().clip(0, 2 * top) - top
        return whole.astype(np.int8).numpy(), step.squeeze(axes).numpy()
    codes, scale, zero_point = reduce_precision(
        values,
        axes,
        False,
        number_bits,
        optimization_on_bound,
        p_value,
        factor,
        sym,
        use_fp,
        add_scale_eps,
        per_channel,
    )
    return (
        (codes, scale.squeeze(axes)) if zero_point is None else (codes, scale.squeeze(), zero_point.squeeze())
    )


def update_to_uint4(qx: Array, scale: Array, zp: Array | None = None) -> tuple[Array, Array, Array]:
    """Return codes from 0 to 15, float32 scales, and one int32 zero point, truncated from the mean of `zp`.

    If `qx` has three rows, they are taken to be stacked Q, K and V, and each gets its own zero point.
    """
    if qx.dtype != np.int8 or not dtypes.is_float(scale.dtype):
        raise ValueError(
            f"update_to_uint4: needs int8 codes and float scales, not {qx.dtype} and {scale.dtype}"
        )
    stacked, steps = qx.shape[:1] == (3,), _floats(scale).astype(np.float32)
    points = np.zeros(3 if stacked else 1, np.int32)
    if zp is not None:
        points[:] = [int((_floats(part) / (steps + _EPS)).mean()) for part in (zp if stacked else [zp])]
    return (nbt.asarray(qx) + 8).numpy(), steps.numpy(), (points + 8).reshape(3 if stacked else ())


def pack_4bit(x: Array, pack_dim: int, packed_dtype: DTypeLike = np.int32) -> Array:
    """Pack 4-bit codes along `pack_dim`, eight to an int32 or two to an int8, lowest bits first."""
    wanted = np.dtype(packed_dtype)
    if (x.dtype.name, wanted.name) not in (("int8", "int8"), ("int8", "int32"), ("uint8", "int32")):
        raise ValueError(
            f"pack_4bit: packs int8 into int8 or int32, or uint8 into int32, not {x.dtype} into {wanted}"
        )
    count = 2 * wanted.itemsize
    axis = pack_dim + x.ndim if pack_dim < 0 else pack_dim
    if not 0 <= axis < x.ndim - 1 or x.shape[axis] % count:
        raise ValueError(
            f"pack_4bit: needs an axis before the last whose size is a multiple of {count}, "
            f"not axis {pack_dim} of shape {x.shape}"
        )
    groups = nbt.reshape(x, (*x.shape[:axis], x.shape[axis] // count, count, *x.shape[axis + 1 :]))
    shifts = nbt.arange(0, 4 * count, 4, dtype=wanted).reshape(count, *[1] * (x.ndim - axis - 1))
    return ((groups & 15).astype(wanted) << shifts).sum(axis + 1, dtype=wanted).numpy()


def _code_dtype(bits: int) -> type[np.signedinteger[Any]]:
    if bits <= 8:
        return np.int8
    return np.int16 if bits <= 16 else np.int32


def _floats(value: ArrayLike) -> Tensor:
    x = nbt.asarray(value).detach()
    return x if dtypes.is_half(x.dtype) else x.astype(np.float32, copy=False)
