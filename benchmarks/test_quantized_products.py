"""Products with quantized weights beside float32's, search, and a decoder's step under `fuse`."""

import functools

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import quant
from nbtensor.nn import functional

pytestmark = pytest.mark.benchmark(max_time=0.3, min_rounds=5, warmup=True, warmup_iterations=3)

SETTINGS = [
    ("float32", "float"),
    ("nf4", "float"),
    *((scheme, kind) for scheme in ("int8", "q8_0", "q6_0", "q5_0", "q4_0") for kind in ("float", "int8")),
]
WIDTH, INNER, LAYERS, VOCABULARY, CONTEXT = 576, 1536, 30, 49152, 256  # of a Llama with 135M parameters


@functools.cache
def normal(*shape):
    return nbt.Tensor(np.random.default_rng(0).standard_normal(shape, np.float32) / 60)


def product(shape, scheme, activations):
    if scheme == "float32":
        return functools.partial(functional.linear, weight=normal(*shape).copy())
    weights = quant.quantize(normal(*shape), scheme)
    return functools.partial(quant.linear, weights=weights, activations=activations)


@pytest.mark.parametrize(("scheme", "activations"), SETTINGS)
@pytest.mark.parametrize(("vectors", "outputs"), [(1, 16384), (4, 16384), (256, 2048)])
def test_linear(benchmark, vectors, outputs, scheme, activations):
    x, benchmark.group = normal(vectors, 4096), f"linear: {vectors} x 4096 x {outputs}"
    result = benchmark(product((outputs, 4096), scheme, activations), x)
    expected = x.numpy() @ normal(outputs, 4096).numpy().T
    assert np.linalg.norm(result.numpy() - expected) < 0.12 * np.linalg.norm(expected)


@pytest.mark.parametrize("scheme", ["float32", "int8", "q4_0"])
@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
@pytest.mark.parametrize(("queries", "rows"), [(1, 10_000), (1, 400_000), (4, 400_000)])
def test_search(benchmark, queries, rows, metric, scheme):
    corpus = normal(rows, 384) if scheme == "float32" else quant.quantize(normal(rows, 384), scheme)
    benchmark.group = f"nearest: {queries} x 384 x {rows}, {metric}"
    result = benchmark(nbt.nearest, normal(rows, 384)[:queries], corpus, 10, metric)
    assert result.indices[:, 0].tolist() == [*range(queries)]


@pytest.mark.parametrize(("scheme", "activations"), [("q8_0", "float"), ("q8_0", "int8"), ("q4_0", "int8")])
def test_decoded_token(benchmark, scheme, activations):
    attention = [(WIDTH, WIDTH), (WIDTH // 3, WIDTH), (WIDTH // 3, WIDTH), (WIDTH, WIDTH)]
    shapes = [*attention, (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)]
    layers = [[product(shape, scheme, activations) for shape in shapes] for _ in range(LAYERS)]
    head = product((VOCABULARY, WIDTH), scheme, activations)

    @nbt.fuse(strict=True)
    def step(x, cache, position):
        mask = nbt.arange(CONTEXT)[None] <= position
        for (query, key, value, out, gate, up, down), (keys, values) in zip(layers, cache, strict=True):
            h = functional.rms_norm(x, WIDTH)
            keys[:, position], values[:, position] = key(h).reshape(3, -1), value(h).reshape(3, -1)
            heads = query(h).reshape(9, 1, -1)
            attended = functional.scaled_dot_product_attention(heads, keys, values, mask, enable_gqa=True)
            x = x + out(attended.reshape(WIDTH))
            h = functional.rms_norm(x, WIDTH)
            x = x + down(functional.silu(gate(h)) * up(h))
        return head(functional.rms_norm(x, WIDTH))

    arguments = normal(WIDTH), normal(LAYERS, 2, 3, CONTEXT, 64).copy(), nbt.Tensor(CONTEXT // 2)
    benchmark.group = "a decoded token"
    step(*arguments)
    assert nbt.isfinite(benchmark(step, *arguments)).all()
