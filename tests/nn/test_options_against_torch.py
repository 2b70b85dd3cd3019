"""Layers with many options, compared with PyTorch's on random combinations, if it is installed."""

import inspect

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn

torch = pytest.importorskip("torch")

from tests.nn.test_against_torch import assert_agree, normal  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(dropout option adds|mismatched key_padding_mask|oneDNN)")


def flat(results):
    """All the tensors in nested tuples as one, and their shapes."""
    if not isinstance(results, tuple):
        return results.reshape(-1), tuple(results.shape)
    parts, shapes = zip(*(flat(part) for part in results if part is not None), strict=True)
    return (nbt.concat if isinstance(parts[0], nbt.Tensor) else torch.cat)(parts), shapes


def assert_modules_agree(name, options, call, *arrays):
    ours, theirs = (getattr(library, name)(**options) for library in (nn, torch.nn))
    ours, theirs, shapes = ours.to("float64").eval(), theirs.double().eval(), []
    for k, x in enumerate(theirs.parameters()):
        x.data += torch.tensor(normal(*x.shape, seed=k + 1) / 4)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())

    def calling(module):
        def run(*inputs):
            values, shape = flat(call(module, *inputs))
            shapes.append(shape)
            return values

        return run

    assert_agree(
        *map(calling, (ours, theirs)), *arrays, parameters=[[*m.parameters()] for m in (ours, theirs)]
    )
    assert shapes[0] == shapes[1]


def flips(random, *names):
    return {name: bool(random.integers(2)) for name in names}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_recurrent_layers(name, seed):
    random = np.random.default_rng(seed)
    options = {"input_size": 3, "hidden_size": 5, "num_layers": 1 + seed % 3, "dropout": 0.5}
    options |= flips(random, "bias", "batch_first", "bidirectional")
    options |= {"proj_size": 2} if name == "LSTM" and random.integers(2) else {}
    length, batch = int(random.choice([4, 6, 68])), (2,) if random.integers(4) else ()
    x = normal(*batch, length, 3) if options["batch_first"] else normal(length, *batch, 3)
    count, widths = options["num_layers"] * (1 + options["bidirectional"]), [options.get("proj_size", 5), 5]
    state = [normal(count, *batch, width, seed=width) for width in widths[: 1 + (name == "LSTM")]] * (
        seed % 2
    )

    def call(module, x, *state):
        return module(x, state) if state[1:] else module(x, *state)

    assert_modules_agree(name, options, call, x, *state)


@pytest.mark.parametrize("batch", [(), (4,)])
@pytest.mark.parametrize("bias", [False, True])
def test_cells(batch, bias):
    options, x, h = {"input_size": 3, "hidden_size": 5, "bias": bias}, normal(*batch, 3), normal(*batch, 5)
    assert_modules_agree("LSTMCell", options, lambda cell, x: cell(x, cell(x)), x)
    assert_modules_agree("GRUCell", options, lambda cell, x, h: (cell(x), cell(x, h)), x, h)


@pytest.mark.parametrize("seed", range(60))
def test_multihead_attention(seed):
    random = np.random.default_rng(seed)
    is_self, batch = seed % 3 == 0, (3,) if random.integers(4) else ()
    options = {"embed_dim": 8, "num_heads": 2, "dropout": 0.5} | (
        {"kdim": 3, "vdim": 5} if seed % 3 == 1 else {}
    )
    options |= flips(random, "bias", "add_bias_kv", "add_zero_attn", "batch_first")
    settings, keys = flips(random, "need_weights", "average_attn_weights"), 4 if is_self else 6
    inputs = [
        normal(*((*batch, length) if options["batch_first"] else (length, *batch)), width, seed=k)
        for k, (length, width) in enumerate(
            [(4, 8), (keys, options.get("kdim", 8)), (keys, options.get("vdim", 8))]
        )
    ][: 1 if is_self else 3]
    masks, pairs = {}, (4, keys) if random.integers(2) else (6 if batch else 2, 4, keys)
    for name, shape in (("key_padding_mask", (*batch, keys)), ("attn_mask", pairs)):
        hidden = (random.random(shape) < 0.4) & (np.arange(keys) > 0)
        if kind := random.integers(3):
            masks[name] = hidden if kind == 1 else np.where(hidden, -np.inf, normal(*shape))

    def call(module, *given):
        operands, own = given[: len(inputs)], dict(zip(masks, given[len(inputs) :], strict=True))
        return module(*operands * (3 if is_self else 1), **own, **settings)

    assert_modules_agree("MultiheadAttention", options, call, *inputs, *masks.values())


@pytest.mark.parametrize("seed", range(40))
def test_transposed_convolutions_of_any_geometry(seed, path):
    random, axes = np.random.default_rng(seed), 1 + seed % 2
    kernel, stride, dilation = (random.integers(1, top, axes) for top in (6, 5, 4))
    groups, channels, outputs = random.integers(1, (4, 9, 12)).tolist()
    padding, extra = random.integers(0, 4, axes), random.integers(np.maximum(stride, dilation))
    x = normal(*[2] * (seed % 5 > 0), groups * channels, *random.integers(7, 30, axes))
    options = stride.tolist(), padding.tolist(), extra.tolist(), groups, dilation.tolist()
    calls = (
        lambda *arrays, library=library: getattr(library.functional, f"conv_transpose{axes}d")(
            *arrays, *options
        )
        for library in (nn, torch.nn)
    )
    weight = normal(groups * channels, outputs, *kernel, seed=1)
    assert_agree(*calls, x, weight, normal(groups * outputs), ulps=1e4)


@pytest.mark.parametrize(
    "mode", ["nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear"]
)
def test_interpolate(mode, path):
    random = np.random.default_rng(0)
    for k in range(40):
        axes = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode, 1 + k % 3)
        lengths, counts = random.integers([[4], [2]], 90 // axes**2 + 4, (2, axes)).tolist()
        options = {"size": counts} if k % 2 else flips(random, "recompute_scale_factor")
        if "size" not in options:
            options["scale_factor"] = random.choice([0.5, 0.7, 1, 1.3, 2, 2.5, 3], axes).tolist()
        if mode.endswith(("linear", "cubic")):
            options |= flips(random, "align_corners", *["antialias"] * (axes == 2))
        calls = (
            lambda x, m=m, o=options: m.functional.interpolate(x, mode=mode, **o) for m in (nn, torch.nn)
        )
        if mode.startswith("nearest"):  # where PyTorch breaks ties by the dtype
            assert_agree(*calls, normal(2, 3, *lengths).astype("float32"))
        else:
            assert_agree(*calls, normal(2, 3, *lengths), ulps=1e4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ConvTranspose2d", {"in_channels": 30, "out_channels": 900, "kernel_size": 3}),
        ("LSTM", {"input_size": 100, "hidden_size": 300, "proj_size": 200}),
        ("GRUCell", {"input_size": 100, "hidden_size": 300}),
        ("MultiheadAttention", {"embed_dim": 900, "num_heads": 2, "add_bias_kv": True}),
        ("MultiheadAttention", {"embed_dim": 200, "num_heads": 2, "kdim": 50}),
    ],
)
def test_default_initialization(name, options):
    nn.manual_seed(0), torch.manual_seed(0)
    for pair in zip(*(getattr(m, name)(**options).parameters() for m in (nn, torch.nn)), strict=True):
        spreads = [np.quantile(abs(x.detach().numpy()), [0.7, 0.95]) for x in pair]
        np.testing.assert_allclose(*spreads, 0.02 if pair[0].size > 5000 else 0.15)


def test_signatures():
    def parameters(function):
        return [(x.name, x.default, x.kind) for x in inspect.signature(function).parameters.values()]

    for name in ("ConvTranspose2d", "GroupNorm", "GRUCell", "LSTMCell", "MultiheadAttention", "Upsample"):
        ours, theirs = getattr(nn, name), getattr(torch.nn, name)
        assert parameters(ours) == parameters(theirs)
        assert parameters(ours.forward) == parameters(theirs.forward)
    for name in ("group_norm", "interpolate"):
        assert parameters(getattr(nn.functional, name)) == parameters(getattr(torch.nn.functional, name))
    assert parameters(nn.LSTM) == parameters(nn.GRU) == parameters(torch.nn.RNNBase)[1:]
