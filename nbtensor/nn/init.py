"""Weight initialization. Each function fills a tensor in place, records no gradient, and returns it.

Random values come from `generator`, or by default from the global generator that `nn.manual_seed` seeds. They
are the same on every device. For a weight of shape (outputs, inputs, ...), the fan-in is `inputs` times the
size of the remaining axes, and the fan-out is `outputs` times that size.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.critical_sections import imported
from nbtensor._core.grad_mode import no_grad
from nbtensor._core.state import TensorLike
from nbtensor._ops.creation import eye
from nbtensor._ops.factorizations import qr
from nbtensor._ops.selection import where
from nbtensor._tensor import Tensor
from nbtensor.nn import _random
from nbtensor.nn._parameter import UninitializedParameter
from nbtensor.random import Generator

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

TensorT = TypeVar("TensorT", bound=Tensor)
FanMode = Literal["fan_in", "fan_out"]

_LINEAR = ["linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the recommended gain for a nonlinearity: a factor on the weights' standard deviation.

    `nonlinearity` is "relu", "leaky_relu", "selu", "tanh", "sigmoid", "linear", or a convolution's name such
    as "conv2d". `param` is the negative slope of "leaky_relu", by default 0.01.

    Examples
    --------
    >>> nbt.nn.init.calculate_gain("leaky_relu", 1.0)
    1.0
    """
    if nonlinearity == "leaky_relu":
        if isinstance(param, bool) or not isinstance(param, numbers.Real | None):
            raise ValueError(f"calculate_gain: the slope must be a number, not {param!r:.60}")
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: {nonlinearity!r} is not one of leaky_relu, {', '.join(_GAINS)}")
    return _GAINS[nonlinearity]


def constant_(tensor: TensorT, val: float) -> TensorT:
    """Fill `tensor` with the value `val`.

    Examples
    --------
    >>> nbt.nn.init.constant_(nbt.nn.Linear(3, 2).bias, 0.5)
    Parameter([0.5, 0.5], dtype=float32, requires_grad=True)
    """
    _require(tensor, "constant_")
    with no_grad():
        tensor.fill(val)
    return tensor


def zeros_(tensor: TensorT) -> TensorT:
    """Fill `tensor` with zeros.

    Examples
    --------
    >>> nbt.nn.init.zeros_(nbt.empty(2))
    Tensor([0., 0.])
    """
    _require(tensor, "zeros_")
    return constant_(tensor, 0)


def ones_(tensor: TensorT) -> TensorT:
    """Fill `tensor` with ones.

    Examples
    --------
    >>> nbt.nn.init.ones_(nbt.empty(2))
    Tensor([1., 1.])
    """
    _require(tensor, "ones_")
    return constant_(tensor, 1)


def eye_(tensor: TensorT) -> TensorT:
    """Fill a matrix with ones on its diagonal and zeros elsewhere.

    Examples
    --------
    >>> nbt.nn.init.eye_(nbt.empty((2, 3))).tolist()
    [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    _require(tensor, "eye_", 2, 2)
    return _fill(tensor, lambda: eye(*tensor.shape, dtype=tensor.dtype, device=tensor.device))


def dirac_(tensor: TensorT, groups: int = 1) -> TensorT:
    """Fill a convolution's weight with the Dirac delta, which preserves as many channels as possible.

    With `groups`, each group of output channels preserves its inputs.

    Examples
    --------
    >>> nbt.nn.init.dirac_(nbt.empty((2, 1, 3))).tolist()
    [[[0.0, 1.0, 0.0]], [[0.0, 0.0, 0.0]]]
    """
    _require(tensor, "dirac_", 3, 5)
    outputs, inputs, *window = tensor.shape
    if shapes.as_int(groups, "groups", "dirac_") < 1 or outputs % groups:
        raise ValueError(f"dirac_: groups={groups} must divide the {outputs} output channels")
    delta = np.zeros(tensor.shape, bool)
    if tensor.size:
        centre: Any = (..., *(size // 2 for size in window))
        delta[centre] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _fill(tensor, lambda: delta)


def uniform_(tensor: TensorT, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> TensorT:
    """Fill `tensor` from the uniform distribution between `a` and `b`.

    Examples
    --------
    >>> nbt.nn.init.uniform_(nbt.empty(100), 2, 3).min() >= 2
    Tensor(True)
    """
    return _uniform(tensor, a, b, generator, "uniform_")


def normal_(
    tensor: TensorT, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> TensorT:
    """Fill `tensor` from the normal distribution with the given mean and standard deviation.

    Examples
    --------
    >>> nbt.nn.init.normal_(nbt.empty(10_000), std=0.02).std().round(2)
    Tensor(0.02)
    """
    return _normal(tensor, mean, std, generator, "normal_")


def trunc_normal_(
    tensor: TensorT,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> TensorT:
    """Fill `tensor` from a normal distribution truncated to the interval from `a` to `b`.

    The bounds are absolute values, not multiples of `std`.

    Examples
    --------
    >>> nbt.nn.init.trunc_normal_(nbt.empty(1000)).max() <= 2
    Tensor(True)
    """
    rng = _generator_for(tensor, generator, "trunc_normal_")
    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_: needs std above 0 and a below b, not std={std}, a={a} and b={b}")
    # The inverse CDF is accurate only in the lower tail, so an interval in the upper tail is mirrored.
    scale = -std if a > mean else std
    low, high = sorted(math.erfc((mean - end) / scale / math.sqrt(2)) / 2 for end in (a, b))
    if not low < high:
        raise ValueError(
            f"trunc_normal_: with mean {mean} and std {std}, the probability from {a} to {b} rounds to "
            "zero; the bounds are absolute values, not multiples of std"
        )

    def draw() -> Tensor:
        probabilities = rng.uniform(low, high, tensor.shape, device=tensor.device)
        return (mean + scale * imported("nbtensor.special").ndtri(probabilities)).clip(a, b)

    return _fill(tensor, draw)


def xavier_uniform_(tensor: TensorT, gain: float = 1.0, generator: Generator | None = None) -> TensorT:
    """Fill `tensor` by Xavier (Glorot) uniform initialization.

    The values are uniform within ``gain * sqrt(6 / (fan_in + fan_out))`` of zero.

    Examples
    --------
    >>> nbt.nn.init.xavier_uniform_(nbt.empty((200, 400))).max().round(3)
    Tensor(0.1)
    """
    bound = math.sqrt(3) * _xavier_std(tensor, gain, "xavier_uniform_")
    return _uniform(tensor, -bound, bound, generator, "xavier_uniform_")


def xavier_normal_(tensor: TensorT, gain: float = 1.0, generator: Generator | None = None) -> TensorT:
    """Fill `tensor` by Xavier (Glorot) normal initialization.

    The standard deviation is ``gain * sqrt(2 / (fan_in + fan_out))``.

    Examples
    --------
    >>> nbt.nn.init.xavier_normal_(nbt.empty((100, 100))).std().round(2)
    Tensor(0.1)
    """
    return _normal(tensor, 0.0, _xavier_std(tensor, gain, "xavier_normal_"), generator, "xavier_normal_")


def kaiming_uniform_(
    tensor: TensorT,
    a: float = 0,
    mode: FanMode = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> TensorT:
    """Fill `tensor` by Kaiming (He) uniform initialization.

    The values are uniform within ``calculate_gain(nonlinearity, a) * sqrt(3 / fan)`` of zero. `mode` selects
    the fan: "fan_in" preserves the variance of the activations, and "fan_out" that of the gradients.
    `nonlinearity` names the activation after the layer, and `a` is its negative slope if it is "leaky_relu".

    Examples
    --------
    >>> nbt.nn.init.kaiming_uniform_(nbt.empty((100, 600))).max().round(3)
    Tensor(0.1)
    """
    bound = math.sqrt(3) * _kaiming_std(tensor, calculate_gain(nonlinearity, a), mode, "kaiming_uniform_")
    return _uniform(tensor, -bound, bound, generator, "kaiming_uniform_")


def kaiming_normal_(
    tensor: TensorT,
    a: float = 0,
    mode: FanMode = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> TensorT:
    """Fill `tensor` by Kaiming (He) normal initialization.

    The standard deviation is ``calculate_gain(nonlinearity, a) / sqrt(fan)``. The parameters are those of
    `kaiming_uniform_`.

    Examples
    --------
    >>> nbt.nn.init.kaiming_normal_(nbt.empty((100, 200))).std().round(2)
    Tensor(0.1)
    """
    std = _kaiming_std(tensor, calculate_gain(nonlinearity, a), mode, "kaiming_normal_")
    return _normal(tensor, 0.0, std, generator, "kaiming_normal_")


def orthogonal_(tensor: TensorT, gain: float = 1, generator: Generator | None = None) -> TensorT:
    """Fill `tensor` with a random (semi-)orthogonal matrix, scaled by `gain`.

    The axes after the first are flattened. The rows are orthogonal, or the columns if there are fewer.

    Examples
    --------
    >>> w = nbt.nn.init.orthogonal_(nbt.empty((2, 5)))
    >>> abs(w @ w.T).round(9).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    rng = _generator_for(tensor, generator, "orthogonal_")
    _require(tensor, "orthogonal_", 2)
    rows, columns = len(tensor), math.prod(tensor.shape[1:])

    def draw() -> Tensor:
        q, r = qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q = q * where(r.diagonal() < 0, -gain, gain)  # LAPACK's choice of signs would bias the distribution
        return (q.T if rows < columns else q).reshape(tensor.shape).to(tensor.device)

    return _fill(tensor, draw)


def _require(tensor: Tensor, op: str, min_ndim: int = 0, max_ndim: float = math.inf) -> None:
    """Raise unless `tensor` is a tensor with `min_ndim` to `max_ndim` axes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: needs a tensor to fill, such as layer.weight, not a {type(tensor).__name__}")
    if not min_ndim <= tensor.ndim <= max_ndim:
        if max_ndim == min_ndim:
            more = ""
        elif max_ndim == math.inf:
            more = " or more"
        else:
            more = f" to {max_ndim}"
        raise ValueError(f"{op}: needs {min_ndim}{more} axes, not shape {tensor.shape}")


def _generator_for(tensor: Tensor, generator: Generator | None, op: str) -> Generator:
    """Check that `tensor` holds floats, and return the generator to draw from."""
    _require(tensor, op)
    if not dtypes.is_float(tensor.dtype):
        raise TypeError(f"{op}: the tensor must hold real floats, not {tensor.dtype}")
    if not isinstance(generator, Generator | None):
        raise TypeError(f"{op}: needs a generator from nbt.random.default_rng, not {generator!r:.60}")
    return generator or _random.generator


def _fill(tensor: TensorT, make: Callable[[], TensorLike]) -> TensorT:
    """Write ``make()`` into `tensor`. Nothing is drawn for a parameter from `skip_init`."""
    with no_grad():
        tensor[...] = 0 if isinstance(tensor, UninitializedParameter) else make()
    return tensor


def _uniform(tensor: TensorT, low: float, high: float, generator: Generator | None, op: str) -> TensorT:
    rng = _generator_for(tensor, generator, op)
    if not -math.inf < low <= high < math.inf:
        raise ValueError(
            f"{op}: cannot draw uniformly from {low} to {high}; the bounds must be finite and in order"
        )
    return _fill(
        tensor, lambda: rng.uniform(low, high, tensor.shape, dtype=tensor.dtype, device=tensor.device)
    )


def _normal(tensor: TensorT, mean: float, std: float, generator: Generator | None, op: str) -> TensorT:
    rng = _generator_for(tensor, generator, op)
    if not std >= 0:
        raise ValueError(f"{op}: the standard deviation must be non-negative, not {std}")
    return _fill(
        tensor, lambda: rng.normal(mean, std, tensor.shape, dtype=tensor.dtype, device=tensor.device)
    )


def _fans(tensor: Tensor, op: str) -> dict[str, int]:
    _require(tensor, op, 2)
    outputs, inputs, *window = (max(size, 1) for size in tensor.shape)  # avoids dividing by zero
    return {"fan_in": inputs * math.prod(window), "fan_out": outputs * math.prod(window)}


def _xavier_std(tensor: Tensor, gain: float, op: str) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor, op).values()))


def _kaiming_std(tensor: Tensor, gain: float, mode: str, op: str) -> float:
    if mode not in (fans := _fans(tensor, op)):
        raise ValueError(f"{op}: mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return gain / math.sqrt(fans[mode])
