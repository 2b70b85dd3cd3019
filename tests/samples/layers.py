"""The functions of `nn.functional`, against formulas in NumPy. `resizing.py` has the rest."""

import numpy as np
import scipy.special

import nbtensor as nbt
from nbtensor.nn import functional
from tests.samples.row import Call, Row


def all_in_float64(reference):
    """Wrap `reference` to compute in float64, and round to the dtype of its first float argument."""

    def run(*arguments, **options):
        floats = [a for a in arguments if isinstance(a, np.ndarray) and a.dtype.kind == "f"]
        given = [a.astype(float) if any(a is x for x in floats) else a for a in arguments]
        return np.asarray(reference(*given, **options)).astype(floats[0].dtype)

    return run


def windows(x, kernel, stride, padding, dilation, fill):
    """Return the windows of the last axes, as (..., results, taps)."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - len(kernel)) + [(p, p) for p in padding], constant_values=fill)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(-len(kernel), 0)))
    return every[..., *(slice(None, None, step) for step in (*stride, *dilation))]


def conv2d(x, weight, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    patches = np.split(windows(x, weight.shape[2:], stride, padding, dilation, 0), groups, 1)
    out = np.concatenate(
        [
            np.einsum("ncijab,ocab->noij", *pair)
            for pair in zip(patches, np.split(weight, groups), strict=True)
        ],
        1,
    )
    return out if bias is None else out + bias[:, None, None]


def conv1d(x, weight, bias, stride, padding, dilation):
    return conv2d(x[:, :, None], weight[:, :, None], bias, (1, stride), (0, padding), (1, dilation))[:, :, 0]


def conv2d_calls(make):
    return [
        Call(make(2, 3, 5, 7), make(7, 3, 2, 3), make(7), (1, 1), (1, 1)),
        Call(make(1, 4, 9, 8), make(6, 2, 3, 2), None, (2, 3), (2, 0), (2, 1), 2),
        Call(make(0, 1, 2, 2), make(1, 1, 1, 1), make(1)),
    ]


def max_pool(x, kernel, stride, padding, dilation):
    return windows(x, kernel, stride, padding, dilation, -np.inf).max(tuple(range(-len(kernel), 0)))


def avg_pool(x, kernel, stride, padding, count_include_pad=True):
    patches = windows(x, kernel, stride, padding, (1,) * len(kernel), 0 if count_include_pad else np.nan)
    return np.nanmean(patches, tuple(range(-len(kernel), 0)))


def adaptive_avg_pool(x, sizes):
    for axis, count in enumerate(sizes, -len(sizes)):
        spans = [
            range(k * x.shape[axis] // count, -(-(k + 1) * x.shape[axis] // count)) for k in range(count)
        ]
        x = np.stack([x.take(span, axis).mean(axis) for span in spans], axis)
    return x


def standardize(x, axes, eps, centred=True):
    """Scale `x` to a mean square of 1 over `axes`, after subtracting its mean if `centred`."""
    x = x - x.mean(axes, keepdims=True) * centred
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + eps)


def batch_norm(x, mean, variance, weight, bias, training):
    """Training mode only, which uses the batch's own statistics."""
    column = (-1, *[1] * (x.ndim - 2))
    return standardize(x, (0, *range(2, x.ndim)), 1e-5) * weight.reshape(column) + bias.reshape(column)


def nll_loss(x, labels, reduction="mean"):
    losses = np.where(labels < 0, 0, -np.take_along_axis(x, labels.clip(0)[:, None], 1)[:, 0])
    return losses if reduction == "none" else losses.sum() / (labels >= 0).sum()


def cross_entropy(x, target, reduction="mean"):
    logs = scipy.special.log_softmax(x, 1)
    return -(logs * target).sum(1).mean() if target.dtype.kind == "f" else nll_loss(logs, target, reduction)


def label_calls(make):
    return [
        Call(make(3, 40), np.array([39, 0, 7])),
        Call(make(2, 3, 2), np.array([[2, -100], [0, 1]]), reduction="none"),
    ]


def binary_cross_entropy(x, y):
    return -(y * np.log(x) + (1 - y) * np.log1p(-x)).mean()


def attention(q, k, v, mask=True, is_causal=False):
    visible = mask & (np.tri(q.shape[-2], k.shape[-2], dtype=bool) | (not is_causal))
    powers = np.exp(q @ k.mT / np.sqrt(q.shape[-1])) * visible
    return powers / powers.sum(-1, keepdims=True).clip(1e-300) @ v


def dropout(x, p):
    """Reset the seed, so that each call draws the same mask."""
    nbt.nn.manual_seed(0)
    return functional.dropout(x, p)


def dropout_reference(x, p):
    """The mask has to come from the op itself, so its density is checked here."""
    kept = dropout(np.ones(x.size), p).numpy().reshape(x.shape) > 0
    assert abs(kept.mean() - (1 - p)) < 0.05
    return x * kept / (1 - p)


def gelu(x, approximate="none"):
    tanh = (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return x * (scipy.special.ndtr(x) if approximate == "none" else tanh)


def activation_calls(*settings):
    """Make one call for each tuple of further arguments, or a single call with none."""
    return lambda make: [Call(make(3, 20), *setting) for setting in settings or [()]]


def loss_calls(make):
    return [Call(make(3, 20), make(3, 20))]


def layer_row(function, reference, calls, *bad, domain=(-1, 1), **options):
    """Return a row whose reference computes in float64. Each call in `bad` must raise ValueError."""
    return Row(
        function,
        all_in_float64(reference),
        calls,
        bad=[(ValueError, call) for call in bad],
        domain=domain,
        **options,
    )


IMAGE, MISMATCH = np.ones((1, 2, 3, 3)), Call(np.ones((3, 1)), np.ones(3))
ROWS = [
    layer_row(
        functional.linear,
        lambda x, w, b=0: x @ w.T + b,
        lambda make: [Call(make(2, 3, 5), make(4, 5), make(4)), Call(make(5), make(2, 5))],
        Call(np.ones(3), np.ones((3, 2))),
    ),
    layer_row(
        functional.embedding,
        lambda index, w: w[index],
        lambda make: [Call(np.array([[3, 0], [3, 1]]), make(4, 5))],
        Call([0], np.ones(2)),
    ),
    layer_row(
        functional.conv1d,
        conv1d,
        lambda make: [Call(make(2, 2, 70), make(3, 2, 3), make(3), 2, 30, 25)],
        Call(IMAGE, IMAGE),
    ),
    layer_row(
        functional.conv2d,
        conv2d,
        conv2d_calls,
        Call(IMAGE, np.ones((1, 2, 4, 1))),
        Call(IMAGE, IMAGE, groups=2),
        Call(IMAGE, IMAGE, stride=0),
        Call(IMAGE, IMAGE, np.ones(2)),
        Call(IMAGE, IMAGE, None, 2, "same"),
    ),
    layer_row(functional.max_pool1d, max_pool, lambda make: [Call(make(2, 30), (3,), (1,), (1,), (2,))]),
    layer_row(
        functional.max_pool2d,
        max_pool,
        lambda make: [Call(make(2, 3, 7, 9), (3, 2), (2, 2), (1, 0), (1, 2))],
        Call(IMAGE, 4),
        Call(IMAGE, 2, 1, 2),
    ),
    layer_row(functional.avg_pool1d, avg_pool, lambda make: [Call(make(2, 30), (3,), (4,), (1,))]),
    layer_row(
        functional.avg_pool2d,
        avg_pool,
        lambda make: [Call(make(3, 7, 9), (3, 2), (2, 1), (1, 1), count_include_pad=False)],
        Call(np.ones(4), 2),
    ),
    layer_row(functional.adaptive_avg_pool1d, adaptive_avg_pool, lambda make: [Call(make(2, 5), (7,))]),
    layer_row(
        functional.adaptive_avg_pool2d,
        adaptive_avg_pool,
        lambda make: [Call(make(2, 7, 5), sizes) for sizes in ((3, 2), (1, 1))],
        Call(IMAGE, 0),
    ),
    layer_row(
        functional.layer_norm,
        lambda x, shape, w=1, b=0: standardize(x, tuple(range(-len(shape), 0)), 1e-5) * w + b,
        lambda make: [Call(make(20, 3, 4), (3, 4), make(3, 4), make(3, 4)), Call(make(300), (300,))],
        Call(IMAGE, 2),
        Call(IMAGE, 3, np.ones(2)),
        Call(IMAGE, 3, eps=-1),
    ),
    layer_row(
        functional.rms_norm,
        lambda x, size, w, eps: standardize(x, -1, eps, False) * w,
        lambda make: [Call(make(9, 40), 40, make(40), 0.1)],
    ),
    layer_row(
        functional.batch_norm,
        batch_norm,
        lambda make: [
            Call(make(*shape), None, None, make(3), make(3), True) for shape in ((9, 3), (2, 3, 4, 5))
        ],
        Call(IMAGE, None, None),
        Call(np.ones((1, 2)), None, None, training=True),
    ),
    layer_row(functional.relu, lambda x: x.clip(0), activation_calls()),
    layer_row(
        functional.leaky_relu, lambda x, slope: np.where(x > 0, x, x * slope), activation_calls((0.25,))
    ),
    layer_row(
        functional.elu, lambda x, alpha: np.where(x > 0, x, np.expm1(x) * alpha), activation_calls((2.0,))
    ),
    layer_row(functional.silu, lambda x: x * scipy.special.expit(x), activation_calls(), domain=(-6, 6)),
    layer_row(functional.gelu, gelu, activation_calls((), ("tanh",)), Call(IMAGE, "exact"), domain=(-4, 4)),
    layer_row(
        functional.softplus,
        lambda x, beta: np.logaddexp(0, x * beta) / beta,
        activation_calls((1.0,), (4.0,)),
    ),
    layer_row(dropout, dropout_reference, lambda make: [Call(make(7, 311), 0.5)], Call(IMAGE, 1.5)),
    layer_row(
        functional.cross_entropy,
        cross_entropy,
        lambda make: [*label_calls(make), Call(make(3, 4), abs(make(3, 4)))],
        Call(np.ones((2, 3)), [0]),
        Call(np.ones((1, 3)), [0], reduction="max"),
    ),
    layer_row(functional.nll_loss, nll_loss, label_calls),
    layer_row(functional.mse_loss, lambda x, y: ((x - y) ** 2).mean(), loss_calls, MISMATCH),
    layer_row(
        functional.binary_cross_entropy,
        binary_cross_entropy,
        loss_calls,
        MISMATCH,
        Call([1.5], [1]),
        domain=(0.05, 0.95),
    ),
    layer_row(
        functional.binary_cross_entropy_with_logits,
        lambda x, y: binary_cross_entropy(scipy.special.expit(x), y),
        loss_calls,
        MISMATCH,
    ),
    layer_row(
        functional.scaled_dot_product_attention,
        attention,
        lambda make: [
            Call(make(2, 3, 4), make(2, 5, 4), make(5, 2), *rest, is_causal=bool(rest))
            for rest in ((), (np.array([[False], [True], [True]]),))
        ],
        Call(np.ones((2, 3)), np.ones((2, 4)), np.ones((2, 4))),
    ),
]
