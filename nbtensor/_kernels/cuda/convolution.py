"""Convolution of float32 or float64 images, by im2col and cuBLAS, in chunks that bound the extra memory.

Weights are (groups, outputs, inputs, rows, columns). No array may be empty.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from nbtensor._base.device_array import DeviceArray
from nbtensor._kernels.cuda import elementwise, matmul, tuning
from nbtensor._kernels.layout import SlidingWindows
from nbtensor._kernels.phases import correlate_by_phases
from nbtensor._kernels.scalar.program import formula

BY_CHANNEL = (1, 0, 2, 3)


def correlate(
    x: DeviceArray,
    weight: DeviceArray,
    bias: DeviceArray | None,
    windows: SlidingWindows,
    out: DeviceArray,
) -> None:
    """Fill `out`, which may have any layout, with the cross-correlation of `x` and `weight`, plus `bias`."""
    filters = elementwise.contiguous(weight).reshape((*weight.shape[:2], -1))
    for patches, target in _im2col(x, windows, len(weight), out):
        sums = elementwise.contiguous(matmul.matmul(filters, patches, x.dtype)).reshape(target.shape)
        if bias is None:
            elementwise.assign(target, sums)
        else:
            elementwise.evaluate(
                formula("x + y", (x.dtype,) * 2, x.dtype), [sums, bias[:, None, None, None]], target
            )


correlate_transposed = functools.partial(correlate_by_phases, correlate, elementwise.assign)


def weight_gradient(x: DeviceArray, g: DeviceArray, windows: SlidingWindows, groups: int) -> DeviceArray:
    """The gradient of the weights for the cotangent `g`, as (groups, outputs, inputs * rows * columns)."""
    total = None
    for patches, part in _im2col(x, windows, groups, g):
        cotangents = elementwise.contiguous(part).reshape((groups, -1, patches.shape[2]))
        gradient = elementwise.contiguous(matmul.matmul(cotangents, patches.swapaxes(1, 2), x.dtype))
        if total is None:
            total = gradient
        else:
            elementwise.evaluate(formula("x + y", (x.dtype,) * 2, x.dtype), [total, gradient], total)
    assert total is not None
    return total


def _im2col(
    x: DeviceArray, windows: SlidingWindows, groups: int, out: DeviceArray
) -> Iterator[tuple[DeviceArray, DeviceArray]]:
    """Yield chunks of patches, each with its part of `out`.

    Patches are (group, tap, pixel), and the parts are (channel, image, row, column).
    """
    room, cuts = (
        tuning.im2col_elements // max(x.shape[1] * windows[0].size * windows[1].size, out.shape[1]),
        [],
    )
    for size in (out.shape[3], out.shape[2], len(out)):
        step = max(1, min(size, room))
        cuts.append([slice(start, min(size, start + step)) for start in range(0, size, step)])
        room //= size
    for images, rows, columns in itertools.product(*reversed(cuts)):
        target = out[images, :, rows, columns].transpose(BY_CHANNEL)
        region = _padded_region(x[images], windows, rows, columns)
        image, channel, down, across = region.strides
        taps = down * windows[0].dilation, across * windows[1].dilation
        patches = region.restrided(
            (x.shape[1], windows[0].size, windows[1].size, *target.shape[1:]),
            (channel, *taps, image, down * windows[0].stride, across * windows[1].stride),
        )
        yield elementwise.copy(patches).reshape((groups, -1, target[0].size)), target


def _padded_region(x: DeviceArray, windows: SlidingWindows, *results: slice) -> DeviceArray:
    """The region of `x` that the output rows and columns in `results` read, padded with zeros."""
    sizes, sources, targets = [], [], []
    for window, part, length in zip(windows, results, x.shape[2:], strict=True):
        start = window.start + part.start * window.stride
        sizes.append((part.stop - part.start - 1) * window.stride + window.span)
        first, stop = max(start, 0), max(start, 0, min(start + sizes[-1], length))
        sources.append(slice(first, stop))
        targets.append(slice(first - start, stop - start))
    inside = x[..., *sources]
    if list(inside.shape[2:]) == sizes:
        return inside
    region = elementwise.filled(x.gpu, (*x.shape[:2], *sizes), 0, x.dtype)
    elementwise.assign(region[..., *targets], inside)
    return region
