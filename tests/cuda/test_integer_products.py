"""`quant.linear` with int8 activations multiplies integers, and gives what NumPy and the CPU do."""

import dataclasses
import re

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.cuda import byte_dots, byte_runs, byte_tiles, linear
from nbtensor._kernels.schemes import SCHEMES
from nbtensor._runtime.cuda import images
from nbtensor.quant import QuantizedTensor
from tests.cuda.checks import (
    assert_agrees,
    assert_as_on_cpu,
    dense,
    fetched,
    sample,
    shifted,
    spaced,
    transposed,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["dots", "tiles"])
def kernel_name(request, monkeypatch):
    """Force one kernel at any size, and fail any product that falls back to floats."""
    monkeypatch.setattr(linear, "_tiles_are_quicker", lambda *_: request.param == "tiles")
    monkeypatch.setattr(linear, "with_floats", lambda *_: pytest.fail("it multiplied floats"))
    return request.param


def product(x, weights, bias=None):
    return nbt.quant.linear(x, weights, bias, "int8")


def levels_of(codes, name):
    """Decode the codes' integer levels, by the layouts in the documentation."""
    bits, count = SCHEMES[name].bits, len(codes)
    if bits == 8:
        return codes.astype(int)
    if name == "int4":
        raw = np.stack([codes & 15, codes >> 4], -1)
    else:
        runs, j = codes.reshape(count, -1, 4 * bits), np.arange(32)
        raw = np.concatenate([runs[..., -16:] & 15, runs[..., -16:] >> 4], -1)
        if bits > 4:
            tops = runs[..., j // 8] >> j % 8 & 1 if bits == 5 else runs[..., j % 8] >> j // 8 * 2 & 3
            raw = raw + 16 * tops
    raw, half = raw.astype(int).reshape(count, -1), 1 << bits - 1
    return raw - half if name.startswith("q") else np.where(raw < half, raw, raw - 2 * half)


def exact_case(name, batch, count, length, **options):
    """Vectors, weights of any codes, and their product. Scales are powers of two, so that nothing rounds."""
    random, like = np.random.default_rng(0), nbt.quant.quantize(np.ones((count, length)), name, **options)
    codes = sample(like.codes.dtype, *like.codes.shape)
    scale = random.choice([-1, 1, 2], like.scale.shape).astype(like.scale.dtype)
    offset = None if like.offset is None else random.integers(-3, 4, scale.shape).astype(np.float32)
    group = np.arange(length) // (like.block_size or length)
    values = levels_of(codes, name)[:, :length] * scale[:, group] + (
        0 if offset is None else offset[:, group]
    )
    x = random.integers(-127, 128, (batch, length))
    x[:, ::32] = 127
    steps = random.choice([1, 2], (batch, length // 32 + 1))
    x = np.float32(x * steps[:, np.arange(length) // (32 if like.block_size else length)])
    return x, dataclasses.replace(like, codes=codes, scale=scale, offset=offset), np.float32(x @ values.T)


@pytest.mark.parametrize(
    ("name", "length", "options"),
    [
        ("int8", 1056, {}),
        ("int8", 48, {"axis": None}),
        ("int8", 67, {}),
        ("int8", 164, {"block_size": 64, "symmetric": False}),
        ("int8", 96, {"block_size": 128}),
        ("int6", 70, {}),
        ("int5", 200, {"symmetric": False}),
        ("int4", 111, {}),
        ("int4", 5, {}),
        ("int4", 288, {"block_size": 96, "symmetric": False}),
        *[(name, 1120 if name == "q4_0" else 96, {}) for name in ("q8_0", "q6_0", "q5_0", "q4_0")],
    ],
    ids=str,
)
def test_products_are_exact(name, length, options, kernel_name):
    x, weights, expected = exact_case(name, 3 if kernel_name == "dots" else 70, 131, length, **options)
    assert_agrees(product(dense(x), weights.to("cuda")) + 0.0, expected + 0)  # either zero will do


@pytest.mark.parametrize("batch", [1, 2, 8, 19, 24])
def test_any_number_of_vectors(batch):
    x, weights, expected = exact_case("q4_0", batch, 18, 1056)
    assert_agrees(product(dense(x), weights.to("cuda")), expected)


def test_tiles_take_many_vectors_if_they_fill_the_card_or_rows_are_short():
    assert linear._tiles_are_quicker(256, 4096, 128) and linear._tiles_are_quicker(32, 4096, 4)
    assert not linear._tiles_are_quicker(16, 4096, 128) and not linear._tiles_are_quicker(8, 1 << 20, 4)


@pytest.mark.parametrize("length", [byte_runs.LONGEST_SUM, 2 * byte_runs.LONGEST_SUM])
def test_the_largest_sums_do_not_overflow(length, kernel_name):
    codes = np.full((1, length), -128, np.int8)
    weights = QuantizedTensor(
        scheme="int8", codes=codes, scale=np.float32([[1]]), offset=None, axis=(1,), block_size=None
    )
    x = np.float32([[127], [-127], [0]]).repeat(length, 1)
    assert_agrees(product(dense(x), weights.to("cuda")), x[:, :1] * -128 * length + 0)


@pytest.mark.parametrize("layout", [shifted, spaced, transposed])
def test_operands_in_any_layout(layout, kernel_name):
    x, weights, expected = exact_case("int8", 3, 9, 64)
    parts = {name: layout(getattr(weights, name).numpy()) for name in ("codes", "scale")}
    assert_agrees(product(layout(x), dataclasses.replace(weights, **parts)), expected)


@pytest.mark.parametrize(("name", "symmetric"), [("int8", True), ("int8", False), ("q4_0", True)])
def test_results_and_gradients_are_the_cpus(name, symmetric, kernel_name):
    def results(x, w, bias):
        leaves = x.requires_grad_(), bias.requires_grad_()
        out = product(x, nbt.quant.quantize(w, name, symmetric=symmetric), bias)
        return out.detach(), *nbt.sin(out / 26).sum().gradient(*leaves)

    operands = sample("float32", 3, 1, 672, seed=1), sample("float32", 21, 672), sample("float32", 21)
    assert_as_on_cpu(results, *operands, ulps=64, scale=26)


@pytest.mark.parametrize(("name", "options"), [("int8", {"axis": 0}), ("int4", {"block_size": 8})], ids=str)
def test_other_groups_fall_back_to_floats_on_the_rounded_values(name, options):
    def result(x, w):
        return product(x, nbt.quant.quantize(w, name, **options))

    assert_as_on_cpu(result, sample("float32", 3, 64, seed=1), sample("float32", 5, 64), ulps=64, scale=8)


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_products(shape):
    batch, count, length = shape
    weights = nbt.quant.quantize(np.ones((count, length)), "int8").to("cuda")
    out = product(dense(np.ones((batch, length), np.float32)), weights)
    assert_agrees(out, np.zeros((batch, count), np.float32))


def test_a_scale_that_is_not_finite_affects_only_its_row(kernel_name):
    x, weights, expected = exact_case("q8_0", 3, 6, 96)
    weights.scale[1, 2], weights.scale[5, 2] = np.nan, np.inf
    expected[:, 1], expected[:, 5] = np.nan, np.inf * (x[:, 64:] @ weights.codes.numpy()[5, 64:])
    np.testing.assert_array_equal(fetched(product(dense(x), weights.to("cuda"))), expected)


@pytest.mark.parametrize(("name", "length"), [("q4_0", 96), ("int8", 67)])
def test_a_fused_function_replays_them_and_still_checks_values(name, length, kernel_name, monkeypatch):
    x, weights, expected = exact_case(name, 3, 9, length)
    weights = weights.to("cuda")
    fused = nbt.fuse(lambda x: product(x, weights) + 1, strict=True)
    assert_agrees(fused(dense(x)), expected + 1)
    with monkeypatch.context() as patch:
        patch.setattr(linear, "with_bytes", lambda *_: pytest.fail("the replay went through Python"))
        assert_agrees(fused(dense(-x)), 1 - expected)
    for function, value in ((fused, np.nan), (lambda x: product(x, weights), np.inf)):
        x[1, 7] = value
        with pytest.raises(ValueError, match=rf"linear.*\(1, 7\) is {value}"):
            function(dense(x))


@pytest.mark.parametrize("capability", [(6, 0), (6, 1), (9, 0)], ids=str)
def test_cards_that_have_dp4a_use_it_on_whole_vectors(capability):
    config = byte_runs.DotConfig(SCHEMES["q4_0"], False, 16, False)
    for kernel in (byte_dots._byte_dots(config, 1), byte_tiles._byte_tiles(config)):
        code = images.ptx(kernel._make(), "products", 256, capability)
        assert ("dp4a.s32.s32" in code) == (capability >= (6, 1))
        assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", code) and ".local" not in code
