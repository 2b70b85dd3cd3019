"""GPTQ (Frantar et al., 2022): rounding a layer's weights so that its outputs change little.

The weight's columns are rounded one at a time, and later columns compensate for the errors so far, to the
extent that their inputs are correlated. With the Gram matrix factored as `U @ D @ U.T` for a unit upper
triangular `U`, column `j` gains `U[k, j]` times each earlier error `w[k] - q[k]`. That gives the paper's
codes without inverting a matrix.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from nbtensor._base.critical_sections import no_fork
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import Array, float32, float64
from nbtensor._core import targets
from nbtensor._core.state import wrap
from nbtensor._kernels import cpu
from nbtensor._runtime import blas_threads
from nbtensor._tensor import Tensor
from nbtensor.quant import _coding, _packing
from nbtensor.quant._bad_values import describe_bad_value
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import QuantizedTensor, from_parts, wrap_array

# An input's energy is its entry on the Gram matrix's diagonal. Damping adds this fraction of the median
# energy to each. More damping trusts the samples less, and gains less from correlations. The paper uses 1% of
# the mean, but a language model's few outlier inputs dominate the mean.
DAMPING = 0.3
# The cap on an energy, as a multiple of the median. Compensating for a larger input would push the other
# weights out of range.
MAX_ENERGY = 1e4
# The fraction of its own energy that is added to each input, to keep the matrix positive definite in spite of
# rounding errors.
JITTER = 0.01

# The clipping ratios to try. They are dense near 1, where the gain comes from how the levels align with the
# weights.
SEARCH_RATIOS = (1.0, *(1 + 0.02 * k for k in range(-10, 7) if k), *(0.8 * 0.92**k for k in range(1, 12)))

CHUNK = 1 << 21  # how many weights are rounded at a time, which bounds the temporary memory


class GramFactors(NamedTuple):
    """The factorization of a Gram matrix that GPTQ needs."""

    energy: Array  # the damped diagonal
    order: Array  # the inputs, by decreasing energy
    feedback: Array  # `U.T`, in that order


class Gram:
    """The Gram matrix `x.T @ x` of a layer's sample inputs `x`, on any device and at any scale.

    It is factorized on first use, once for all the schemes and layers that share this object.
    """

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    @functools.cached_property
    def factors(self) -> GramFactors:
        return factorize(self.matrix._array)


def quantize_gptq(
    weight: Tensor, gram: Gram, form: Format, clip: float | Literal["mse"] = 1.0
) -> QuantizedTensor:
    """Compute `quantize(weight, ..., clip=clip, calibration=x)` for a float matrix, from `Gram(x.T @ x)`.

    `form` has the shape of `weight`. Scales are searched for unless `clip` is below 1. The work is done on
    the host, and the result is on the device of `weight`.
    """
    require_rows(form)
    if weight.shape != form.shape or gram.matrix.shape != form.shape[1:] * 2:
        raise ValueError(
            f"quantize: weights of shape {weight.shape} and a Gram matrix of {gram.matrix.shape} "
            f"do not fit a format of {form.shape}"
        )
    return from_parts(
        form, [wrap(part, weight.device) for part in encode(weight._array, gram.factors, form, clip)]
    )


def require_rows(form: Format) -> None:
    if len(form.shape) != 2 or form.axes != (1,):
        raise ValueError(
            "quantize: calibration needs a matrix of shape (outputs, inputs) with groups along its last "
            f"axis, not shape {form.shape} and axis={form.axes}"
        )


def factorize(gram: Array) -> GramFactors:
    """Damp and factorize a Gram matrix. An input that is always zero ends up with round-to-nearest."""
    matrix = targets.on_host(gram).astype(float64)
    if not np.isfinite(matrix).all():
        raise ValueError("quantize: the calibration inputs must be finite, and so must their squares")
    positive = matrix.diagonal()[matrix.diagonal() > 0]
    median = np.median(positive) if positive.size else 1.0
    units = 1 / np.sqrt(np.maximum(median, matrix.diagonal() / MAX_ENERGY))
    order = np.argsort(-matrix.diagonal(), kind="stable")
    matrix = matrix * units * units[:, None]
    energy = matrix.diagonal() * (1 + JITTER) + DAMPING
    np.fill_diagonal(matrix, energy)
    # Reversing the lower Cholesky factor of the reversed matrix gives an upper triangular factor.
    flipped = matrix[np.ix_(order[::-1], order[::-1])]
    with no_fork():  # on a single BLAS thread, since the others would spin afterwards
        lower = blas_threads.with_one_thread(lambda _: np.linalg.cholesky(flipped))
    upper = (lower / lower.diagonal())[::-1, ::-1]
    return GramFactors(energy.astype(float32), order, np.ascontiguousarray(upper.T, float32))


def encode(
    weight: Array, factors: GramFactors, form: Format, clip: float | Literal["mse"], *given: Array
) -> Sequence[Array]:
    """Return the codes, scales and any offsets on the device of `weight`. `given` fixes the last two."""
    if not weight.size:
        return _coding.encode(weight, form, 1.0)
    scheme, host = form.scheme, targets.on_host(weight)
    if _coding.is_finite(host):
        ratios = np.array(SEARCH_RATIOS if clip in (1, "mse") else [clip], float32)
        parts = _round_weights(host, factors, form, ratios, [*map(targets.on_host, given)])
        if _coding.is_finite(parts[1], scheme.from_scale):
            return [targets.placed(part, weight.device) for part in parts]
    raise ValueError(f"quantize: {describe_bad_value(wrap_array(weight), scheme.name)}")


def _round_weights(
    weight: Array, factors: GramFactors, form: Format, ratios: Array, given: Sequence[Array]
) -> list[Array]:
    scheme, (rows, length), kernels = form.scheme, form.shape, cpu.compensation
    block, step = min(length, form.block_size or length), max(1, CHUNK // length)
    codes, scale, *offset = parts = [targets.empty(*part, CPU) for part in form.parts().values()]
    unpacked = _packing.empty_unpacked(codes, scheme) if scheme.packed else codes
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        values = cpu.elementwise.copy(weight[chunk].T, float32)
        scales = [cpu.elementwise.copy(part[chunk].T) for part in given]
        scales = scales or kernels.best_scales(values, factors.energy, ratios, scheme, form.shifted, block)
        transposed_codes = kernels.codes_of(values, scales, factors.order, factors.feedback, scheme, block)
        cpu.elementwise.assign(unpacked[chunk, :length], transposed_codes.T)
        cpu.elementwise.evaluate(scheme.to_scale, [scales[0].T], scale[chunk])
        if offset:
            offset[0][chunk] = scales[1].T
    if scheme.packed:
        _packing.pack(unpacked, length, codes, scheme)
    return parts
