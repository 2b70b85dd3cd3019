"""The functional forms of the layers and losses, with PyTorch's names and arguments."""

from nbtensor._ops.exponential import sigmoid
from nbtensor._ops.hyperbolic import tanh
from nbtensor._ops.softmax import log_softmax, softmax
from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor.nn.functional._activations import elu, gelu, leaky_relu, relu, silu, softplus
from nbtensor.nn.functional._attention import scaled_dot_product_attention
from nbtensor.nn.functional._class_losses import cross_entropy, nll_loss
from nbtensor.nn.functional._convolution import conv1d, conv2d
from nbtensor.nn.functional._dropout import dropout
from nbtensor.nn.functional._elementwise_losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    kl_div,
    mse_loss,
)
from nbtensor.nn.functional._interpolation import interpolate
from nbtensor.nn.functional._linear import embedding, linear
from nbtensor.nn.functional._normalization import batch_norm, group_norm, layer_norm, rms_norm
from nbtensor.nn.functional._pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from nbtensor.nn.functional._transposed_convolution import conv_transpose1d, conv_transpose2d

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "interpolate",
    "kl_div",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]

_hint_module(globals())
