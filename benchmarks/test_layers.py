"""float32 layers beside PyTorch's, with the same weights: forward alone, and with the backward pass."""

import numpy as np
import pytest

import nbtensor as nbt

pytestmark = pytest.mark.benchmark(max_time=0.3, min_rounds=3)


def on_input(layer, x):
    return layer(x)


def first_output(layer, x):
    return layer(x)[0]


def self_attention(layer, x):
    return layer(x, x, x, need_weights=False)[0]


def against_own_magnitudes(layer, x):
    return layer(x, abs(x.detach()))


# How to make each from a library's `nn`, the shape of its input, and how to call it.
LAYERS = {
    "lstm": (lambda nn: nn.LSTM(128, 256, 2), (100, 32, 128), first_output),
    "lstm-narrow": (
        lambda nn: nn.LSTM(32, 64, batch_first=True, bidirectional=True),
        (64, 50, 32),
        first_output,
    ),
    "gru": (lambda nn: nn.GRU(128, 256, 2), (100, 32, 128), first_output),
    "gru-one-sequence": (lambda nn: nn.GRU(64, 256), (100, 64), first_output),
    "multihead": (lambda nn: nn.MultiheadAttention(256, 8, batch_first=True), (16, 128, 256), self_attention),
    "group-norm": (lambda nn: nn.GroupNorm(32, 128), (8, 128, 64, 64), on_input),
    "transposed-4x4": (lambda nn: nn.ConvTranspose2d(128, 64, 4, 2, 1), (16, 128, 16, 16), on_input),
    "transposed-2x2": (lambda nn: nn.ConvTranspose2d(128, 64, 2, 2), (4, 128, 64, 64), on_input),
    "pointwise-14x14": (lambda nn: nn.Conv2d(1024, 256, 1), (32, 1024, 14, 14), on_input),
    "pointwise-7x7": (lambda nn: nn.Conv2d(960, 160, 1), (32, 960, 7, 7), on_input),
    "depthwise-3x3": (lambda nn: nn.Conv2d(576, 576, 3, 2, 1, groups=576), (32, 576, 14, 14), on_input),
    "depthwise-7x7": (lambda nn: nn.Conv2d(384, 384, 7, 1, 3, groups=384), (32, 384, 14, 14), on_input),
    "nearest": (lambda nn: nn.Upsample(scale_factor=2), (8, 64, 64, 64), on_input),
    "bilinear": (lambda nn: nn.Upsample(scale_factor=2, mode="bilinear"), (8, 64, 64, 64), on_input),
    "bicubic": (lambda nn: nn.Upsample(scale_factor=2, mode="bicubic"), (8, 64, 64, 64), on_input),
    "kl-div": (lambda nn: nn.KLDivLoss(reduction="batchmean"), (256, 8000), against_own_magnitudes),
}


def normal(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def prepare(name, library):
    """Return the library, its layer and its input, after checking that PyTorch's result agrees with ours."""
    make, shape, call = LAYERS[name]
    ours, x = make(nbt.nn), nbt.Tensor(normal(shape), requires_grad=True)
    if library == "nbtensor":
        return nbt, ours, x
    torch = pytest.importorskip("torch")
    theirs, y = make(torch.nn), torch.tensor(normal(shape), requires_grad=True)
    ours.load_state_dict(theirs.state_dict())
    np.testing.assert_allclose(call(ours, x).numpy(), call(theirs, y).detach().numpy(), 1e-4, 1e-4)
    return torch, theirs, y


@pytest.mark.parametrize("library", ["nbtensor", "torch"])
@pytest.mark.parametrize("name", LAYERS)
def test_value(benchmark, name, library):
    (module, layer, x), call = prepare(name, library), LAYERS[name][2]
    benchmark.group = f"layer {name}"
    benchmark.extra_info |= {"layer": name, "column": library, "backward": False}
    with module.no_grad():
        call(layer, x)
        benchmark(call, layer, x)


@pytest.mark.parametrize("library", ["nbtensor", "torch"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradient(benchmark, name, library):
    (module, layer, x), call = prepare(name, library), LAYERS[name][2]
    cotangent = module.asarray(normal(tuple(call(layer, x).shape)))

    def gradient():
        layer.zero_grad()
        x.grad = None
        call(layer, x).backward(cotangent)

    benchmark.group = f"layer {name} gradient"
    benchmark.extra_info |= {"layer": name, "column": library, "backward": True}
    gradient()
    benchmark(gradient)
