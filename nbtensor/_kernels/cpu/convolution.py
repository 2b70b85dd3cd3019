"""Convolution of float32 or float64 images, by the kernel that suits the shape of the weights.

Weights are (groups, outputs, inputs, rows, columns). No array is empty.
"""

from __future__ import annotations

from nbtensor._base.dtypes import Array
from nbtensor._kernels.cpu import banded_convolution, depthwise, matmul, pointwise
from nbtensor._kernels.cpu.elementwise import assign, contiguous
from nbtensor._kernels.layout import SlidingWindows
from nbtensor._kernels.phases import correlate_by_phases
from nbtensor._runtime import buffer_pool


def correlate(x: Array, weight: Array, bias: Array | None, windows: SlidingWindows, out: Array) -> None:
    """Store the convolution in the contiguous `out`."""
    if not _try_depthwise(x, weight, bias, windows, out, False):
        _by_products(x, weight, bias, windows, out)


def correlate_transposed(
    x: Array, weight: Array, bias: Array | None, windows: SlidingWindows, out: Array
) -> None:
    """Apply the transpose of `correlate`, which gives its gradient with respect to the image."""
    if not _try_depthwise(x, weight, bias, windows, out, True):
        correlate_by_phases(_by_products, assign, x, weight, bias, windows, out)


def weight_gradient(x: Array, g: Array, windows: SlidingWindows, groups: int) -> Array:
    """Return the gradient of the weights, as (groups, outputs, inputs * rows * columns)."""
    shape = groups, g.shape[1] // groups, x.shape[1] // groups, windows[0].size, windows[1].size
    if bands := depthwise.bands_for(x, shape, windows, g, False, depthwise.NARROW_FOR_WEIGHTS):
        return depthwise.weight_gradient(contiguous(x), contiguous(g), groups, bands)
    if (pixels := _pixels(x, windows, g)) is not None:
        return pointwise.weight_gradient(pixels, _flatten_pixels(contiguous(g)), groups)
    return banded_convolution.weight_gradient(x, g, windows, groups)


def _try_depthwise(
    x: Array, weight: Array, bias: Array | None, windows: SlidingWindows, out: Array, transposed: bool
) -> bool:
    """Run the `depthwise` kernel if it suits, and return whether it did."""
    if bands := depthwise.bands_for(x, weight.shape, windows, out, transposed, depthwise.NARROW):
        depthwise.correlate(contiguous(x), contiguous(weight), _contiguous_bias(bias), bands, out)
    return bands is not None


def _by_products(x: Array, weight: Array, bias: Array | None, windows: SlidingWindows, out: Array) -> None:
    """Run the `pointwise` or the banded kernel. `out` may have any layout."""
    if (pixels := _pixels(x, windows, out)) is None:
        banded_convolution.correlate(x, weight, bias, windows, out)
    elif pixels.shape[2] == len(weight) == 1:  # the channels of an image are one vector
        assign(out[:, :, 0, 0], matmul.matmul(pixels[:, :, 0], weight[0, :, :, 0, 0].mT, x.dtype, bias))
    else:
        dense = out if out.flags.c_contiguous else buffer_pool.empty(out.shape, out.dtype)
        pointwise.correlate(pixels, weight[..., 0, 0], _contiguous_bias(bias), _flatten_pixels(dense))
        if dense is not out:
            assign(out, dense)


def _pixels(x: Array, windows: SlidingWindows, out: Array) -> Array | None:
    """If each result reads one pixel and no padding, return those pixels as (batch, channels, pixels)."""
    (rows, columns), (height, width) = windows, out.shape[2:]
    if rows.size * columns.size > 1 or rows.start < 0 or columns.start < 0:
        return None
    if x.shape[2:] != (height, width) or rows != columns or rows.start or rows.stride > 1:
        x = x[:, :, rows.start :: rows.stride, columns.start :: columns.stride][:, :, :height, :width]
    return _flatten_pixels(contiguous(x)) if x.shape[2:] == (height, width) else None


def _flatten_pixels(images: Array) -> Array:
    return images.reshape((*images.shape[:2], -1))


def _contiguous_bias(bias: Array | None) -> Array | None:
    return None if bias is None else contiguous(bias)
