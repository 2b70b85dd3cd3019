"""Layers, losses and modules, with PyTorch's names, arguments and default initialization."""

from nbtensor._pytorch.calls import hint_module as _hint_module
from nbtensor.nn import functional, init, utils
from nbtensor.nn._containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from nbtensor.nn._convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from nbtensor.nn._linear import Embedding, Linear
from nbtensor.nn._losses import BCELoss, BCEWithLogitsLoss, CrossEntropyLoss, KLDivLoss, MSELoss, NLLLoss
from nbtensor.nn._module import Module
from nbtensor.nn._multihead_attention import MultiheadAttention
from nbtensor.nn._normalization import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from nbtensor.nn._parameter import Parameter, skip_init
from nbtensor.nn._parametric_attention import ParametricAttention
from nbtensor.nn._plain import (
    ELU,
    GELU,
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    Dropout,
    Flatten,
    Identity,
    LeakyReLU,
    LogSoftmax,
    MaxPool1d,
    MaxPool2d,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
    Upsample,
)
from nbtensor.nn._quantize import quantize
from nbtensor.nn._random import get_rng_state, manual_seed, set_rng_state
from nbtensor.nn._recurrent import GRU, LSTM, GRUCell, LSTMCell
from nbtensor.nn._report import quantization_report
from nbtensor.nn._unused import unused_parameters

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "Identity",
    "KLDivLoss",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "Parameter",
    "ParameterDict",
    "ParameterList",
    "ParametricAttention",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "Upsample",
    "functional",
    "get_rng_state",
    "init",
    "manual_seed",
    "quantization_report",
    "quantize",
    "set_rng_state",
    "skip_init",
    "unused_parameters",
    "utils",
]

_hint_module(globals())
