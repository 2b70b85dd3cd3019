"""Rounding a layer's weights so that its outputs change little: GPTQ (Frantar et al., 2022).

Inputs are rounded one at a time, and those to come make up for the errors so far, as far as they are
correlated. With the Gram matrix factored as `U @ D @ U.T`, for a unit upper triangle `U`, input `j` gains
`U[k, j]` of each earlier error `w[k] - q[k]`. That gives the paper's codes, and needs no inverse.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from nbtensor._base.disturbances import no_fork
from nbtensor._base.dtypes import Array, float32, float64
from nbtensor._core import targets
from nbtensor._core.state import wrap
from nbtensor._kernels import cpu
from nbtensor._tensor import Tensor
from nbtensor.quant import _coding, _packing
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import QuantizedTensor, made

DAMPING = 0.01
FLOOR = 0.01
CHUNK = 1 << 21  # weights that are rounded at a time, which bounds the memory that takes


class Factors(NamedTuple):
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


def factored(gram: Array) -> Factors:
    matrix = targets.on_host(gram).astype(float64)
    if not np.isfinite(matrix).all():
        raise ValueError("quantize: the calibration inputs must be finite, and so must their squares")
    matrix /= matrix.diagonal().mean() or 1
    energy = matrix.diagonal() * (1 + DAMPING) + FLOOR
    np.fill_diagonal(matrix, energy)
    order = np.argsort(-energy, kind="stable")
    with no_fork():
        lower = np.linalg.cholesky(matrix[np.ix_(order[::-1], order[::-1])])
    upper = (lower / lower.diagonal())[::-1, ::-1]
    return Factors(energy.astype(float32), order, np.ascontiguousarray(upper.T, float32))


def shares_for(form: Format, clip: float) -> Array:
    return np.array(_coding.FACTORS, float32) * float32.type(clip)


def compensated(
    weight: Tensor, gram: Gram, form: Format, clip: float | Literal["mse"] = 1.0
) -> QuantizedTensor:
    """`quantize(weight, ..., calibration=x)` for a float matrix, given `Gram(x.T @ x)`.

    `form` has the shape of `weight`, and groups along its rows. Scales are always searched for, from the
    share `clip` of each range down, so "mse" is the same as 1. The result is on the device of `weight`.
    """
    parts = encode(weight._array, gram.factors, form, 1.0 if clip == "mse" else float(clip))
    return made(form, [wrap(part, weight.device) for part in parts])


def encode(weight: Array, factors: Factors, form: Format, clip: float) -> Sequence[Array]:
    """The parts of `form`."""
    scheme, (rows, length), host = form.scheme, form.shape, targets.on_host(weight)
    block, step = min(length, form.block_size or length), max(1, CHUNK // length)
    codes, *scales = parts = [np.empty(*part) for part in form.parts().values()]
    loose = _packing.loose_like(codes, scheme) if scheme.packed else codes
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        values = cpu.elementwise.copy(host[chunk].T, float32)
        found = cpu.compensation.best_scales(
            values, factors.energy, shares_for(form, clip), scheme, form.shifted, block
        )
        rounded = cpu.compensation.codes_of(values, found, *factors[1:], scheme, form.shifted, block)
        cpu.elementwise.assign(loose[chunk, :length], rounded.T)
        cpu.elementwise.evaluate(scheme.to_scale, [found[0].T], scales[0][chunk])
        if form.shifted:
            scales[1][chunk] = found[1].T
    if scheme.packed:
        _packing.pack(loose, length, codes, scheme)
    return [targets.placed(part, weight.device) for part in parts]
