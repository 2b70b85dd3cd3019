"""Layers that change the size of an image, group norm, and the divergence of distributions."""

import itertools

import numpy as np
import scipy.special

from nbtensor.nn import functional
from tests.samples.layers import IMAGE, MISMATCH, adaptive_avg_pool, layer_row, standardize
from tests.samples.row import Call


def conv_transpose(x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    """Scatter the product of each input pixel and each kernel tap, and then crop the padding."""
    lengths, kernel = np.array(x.shape[2:]), np.array(weight.shape[2:])
    unpadded = (lengths - 1) * stride + (kernel - 1) * dilation + 1 + output_padding
    out = np.zeros((len(x), weight.shape[1] * groups, *unpadded))
    for pixel, tap in itertools.product(np.ndindex(*lengths), np.ndindex(*kernel)):
        products = map(np.matmul, np.split(x[..., *pixel], groups, 1), np.split(weight[..., *tap], groups))
        out[..., *np.multiply(pixel, stride) + np.multiply(tap, dilation)] += np.hstack([*products])
    out = out[..., *map(slice, np.broadcast_to(padding, unpadded.shape), unpadded - padding)]
    return out if bias is None else out + bias.reshape(-1, *[1] * len(kernel))


def interpolate(x, size, mode):
    """The "area" mode, or else linear interpolation along each axis in turn."""
    if mode == "area":
        return adaptive_avg_pool(x, size)
    for axis, count in enumerate(size, 2):
        length = x.shape[axis]
        places = (np.arange(count) + 0.5) * length / count - 0.5
        x = np.apply_along_axis(lambda line, at: np.interp(at, np.arange(len(line)), line), axis, x, places)
    return x


def group_norm(x, groups, weight, bias):
    column, parts = (-1, *[1] * (x.ndim - 2)), np.split(x, groups, 1)
    normed = np.hstack([standardize(part, tuple(range(1, x.ndim)), 1e-5) for part in parts])
    return normed * weight.reshape(column) + bias.reshape(column)


def kl_div(x, target, reduction, log_target=False):
    losses = scipy.special.rel_entr(np.exp(target) if log_target else target, np.exp(x))
    return losses if reduction == "none" else losses.sum() / len(x)


FLOAT64_ONLY = {"dtypes": ("float64",), "halves": False}
ROWS = [
    layer_row(
        functional.conv_transpose1d,
        conv_transpose,
        lambda make: [Call(make(2, 2, 5), make(2, 3, 2), make(3), 3, 1, 2)],
        Call(IMAGE, IMAGE),
        **FLOAT64_ONLY,
    ),
    layer_row(
        functional.conv_transpose2d,
        conv_transpose,
        lambda make: [
            Call(make(2, 4, 3, 5), make(4, 3, 3, 2), make(6), (2, 1), (1, 0), (1, 1), 2, (1, 2)),
            Call(make(2, 3, 1, 1), make(3, 2, 2, 3), make(2)),
        ],
        Call(IMAGE, IMAGE),
        Call(IMAGE, np.ones((2, 1, 1, 1)), padding=2),
        Call(IMAGE, np.ones((2, 1, 1, 1)), output_padding=1),
        Call(IMAGE, np.ones((2, 1, 1, 1)), np.ones(2)),
        **FLOAT64_ONLY,
    ),
    layer_row(
        functional.interpolate,
        interpolate,
        lambda make: [
            Call(make(2, 3, 9, 5), (4, 11), mode="bilinear"),
            Call(make(1, 2, 3, 2, 20), (2, 3, 9), mode="area"),
        ],
        Call(IMAGE),
        Call(IMAGE, 2, 2.0),
        Call(IMAGE, (1, 2, 3)),
        Call(IMAGE, scale_factor=0.1),
        Call(IMAGE, scale_factor=np.nan),
        Call(IMAGE, 2, mode="linear"),
        Call(IMAGE, 2, mode="cubic"),
        Call(IMAGE, 2, align_corners=True),
        Call(IMAGE, 2, antialias=True),
        Call(IMAGE, 2, recompute_scale_factor=True),
        Call(np.ones((1, 1, 0)), 2),
        halves=False,
    ),
    layer_row(
        functional.group_norm,
        group_norm,
        lambda make: [Call(make(*shape), 2, make(6), make(6)) for shape in ((3, 6, 4, 5), (4, 6))],
        Call(IMAGE, 3),
        Call(IMAGE, 1, np.ones(3)),
        **FLOAT64_ONLY,
    ),
    layer_row(
        functional.kl_div,
        kl_div,
        lambda make: [
            Call(-make(3, 20), make(3, 20), reduction="batchmean"),
            Call(-make(20), -make(20), reduction="none", log_target=True),
        ],
        MISMATCH,
        Call([0.0], [1.0], reduction="max"),
        domain=(0.05, 0.95),
        **FLOAT64_ONLY,
    ),
]
