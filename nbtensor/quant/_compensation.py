"""Rounding a layer's weights so that its outputs change little: GPTQ (Frantar et al., 2022).

Inputs are rounded one at a time, and those to come make up for the errors so far, as far as they are
correlated. With the Gram matrix factored as `U @ D @ U.T`, for a unit upper triangle `U`, input `j` gains
`U[k, j]` of each earlier error `w[k] - q[k]`. That gives the paper's codes, and needs no inverse.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from nbtensor._base.devices import CPU
from nbtensor._base.disturbances import no_fork
from nbtensor._base.dtypes import Array, float32, float64
from nbtensor._core import targets
from nbtensor._core.state import wrap
from nbtensor._kernels import cpu
from nbtensor._runtime import blas_threads
from nbtensor._tensor import Tensor
from nbtensor.quant import _coding, _packing
from nbtensor.quant._complaint import complaint
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import QuantizedTensor, made

# Damping adds a share of the median energy to each input's. More gives up some of what correlations allow,
# and trusts the samples less. The paper takes 1% of the mean, which a language model's few huge inputs set.
DAMPING = 0.3
CEILING = 1e4  # times the median energy. To make up for a larger input would push the others out of range
SLACK = 0.01  # of an input's own energy, added so that rounding errors leave the matrix positive definite

# The shares of a group's range that are tried. Near 1 the gain is in how the levels fall, so those are close.
SHARES = (1.0, *(1 + 0.02 * k for k in range(-10, 7) if k), *(0.8 * 0.92**k for k in range(1, 12)))

CHUNK = 1 << 21  # weights that are rounded at a time, which bounds the memory that takes


class Factors(NamedTuple):
    """What rounding needs of a Gram matrix."""

    energy: Array  # of each input, damped
    order: Array  # of the inputs, by falling energy
    feedback: Array  # `U.T`, in that order


class Gram:
    """`x.T @ x` for the sample inputs `x` of a layer, on any device and at any scale.

    It is factored at first use, once for all the schemes and layers that are given this object.
    """

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    @functools.cached_property
    def factors(self) -> Factors:
        return factored(self.matrix._array)


def compensated(
    weight: Tensor, gram: Gram, form: Format, clip: float | Literal["mse"] = 1.0
) -> QuantizedTensor:
    """`quantize(weight, ..., clip=clip, calibration=x)` for a float matrix, given `Gram(x.T @ x)`.

    `form` has the shape of `weight`. Scales are searched for unless `clip` is below 1. The work is done on
    the host, and the result is on the device of `weight`.
    """
    require_rows(form)
    if weight.shape != form.shape or gram.matrix.shape != form.shape[1:] * 2:
        raise ValueError(
            f"quantize: weights of shape {weight.shape} and a Gram matrix of {gram.matrix.shape} "
            f"do not fit a format of {form.shape}"
        )
    return made(form, [wrap(part, weight.device) for part in encode(weight._array, gram.factors, form, clip)])


def require_rows(form: Format) -> None:
    if len(form.shape) != 2 or form.axes != (1,):
        raise ValueError(
            "quantize: calibration needs a matrix of shape (outputs, inputs) with groups along its last "
            f"axis, not shape {form.shape} and axis={form.axes}"
        )


def factored(gram: Array) -> Factors:
    """An input that was always zero gets the damping alone, so it is rounded plainly."""
    matrix = targets.on_host(gram).astype(float64)
    if not np.isfinite(matrix).all():
        raise ValueError("quantize: the calibration inputs must be finite, and so must their squares")
    live = matrix.diagonal()[matrix.diagonal() > 0]
    typical = np.median(live) if live.size else 1.0
    units = 1 / np.sqrt(np.maximum(typical, matrix.diagonal() / CEILING))
    order = np.argsort(-matrix.diagonal(), kind="stable")
    matrix = matrix * units * units[:, None]
    energy = matrix.diagonal() * (1 + SLACK) + DAMPING
    np.fill_diagonal(matrix, energy)
    backward = matrix[np.ix_(order[::-1], order[::-1])]  # whose lower factor, reversed, is an upper one
    with no_fork():  # and on one of BLAS's threads, since the others would go on spinning
        lower = blas_threads.borrow(lambda _: np.linalg.cholesky(backward))
    upper = (lower / lower.diagonal())[::-1, ::-1]
    return Factors(energy.astype(float32), order, np.ascontiguousarray(upper.T, float32))


def encode(
    weight: Array, factors: Factors, form: Format, clip: float | Literal["mse"], *given: Array
) -> Sequence[Array]:
    """The parts of `form`, beside `weight`. Scales, and any offsets, may be `given`."""
    if not weight.size:
        return _coding.encode(weight, form, 1.0)
    scheme, host = form.scheme, targets.on_host(weight)
    if _coding.is_finite(host):
        shares = np.array(SHARES if clip in (1, "mse") else [clip], float32)
        parts = _rounded(host, factors, form, shares, [*map(targets.on_host, given)])
        if _coding.is_finite(parts[1], scheme.from_scale):
            return [targets.placed(part, weight.device) for part in parts]
    raise ValueError(f"quantize: {complaint(wrap(weight, sys.intern(weight.device)), scheme.name)}")


def _rounded(
    weight: Array, factors: Factors, form: Format, shares: Array, given: Sequence[Array]
) -> list[Array]:
    scheme, (rows, length), kernels = form.scheme, form.shape, cpu.compensation
    block, step = min(length, form.block_size or length), max(1, CHUNK // length)
    codes, scale, *offset = parts = [targets.empty(*part, CPU) for part in form.parts().values()]
    loose = _packing.loose_like(codes, scheme) if scheme.packed else codes
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        values = cpu.elementwise.copy(weight[chunk].T, float32)
        scales = [cpu.elementwise.copy(part[chunk].T) for part in given]
        scales = scales or kernels.best_scales(values, factors.energy, shares, scheme, form.shifted, block)
        found = kernels.codes_of(values, scales, factors.order, factors.feedback, scheme, block)
        cpu.elementwise.assign(loose[chunk, :length], found.T)
        cpu.elementwise.evaluate(scheme.to_scale, [scales[0].T], scale[chunk])
        if offset:
            offset[0][chunk] = scales[1].T
    if scheme.packed:
        _packing.pack(loose, length, codes, scheme)
    return parts
