"""Quantization, products with quantized weights, and nearest-neighbour search."""

import gguf

from benchmarks.workloads.registry import WithSetup, for_each_library, workload


@workload
def quantize_int8(normal, random):
    def by_formula(xp, x):
        scaled = x / (xp.amax(abs(x), axis=1, keepdims=True) / 127)
        return xp.asarray(xp.round(scaled), dtype=xp.int8)

    return [normal(4000, 4000)], for_each_library(
        by_formula, nbtensor=lambda xp, x: xp.quant.quantize(x, "int8").codes
    )


@workload
def fp8_round_trip(normal, random):
    def by_formula(xp, x):
        scale = xp.amax(abs(x), axis=1, keepdims=True) / 448
        return xp.asarray(xp.asarray(x / scale, dtype=xp.float8_e4m3fn), dtype=xp.float32) * scale

    return [normal(4000, 4000)], for_each_library(
        by_formula, nbtensor=lambda xp, x: xp.quant.fake_quantize(x, "fp8_e4m3"), numpy=None
    )


@workload
def q4_0_round_trip(normal, random):
    """The gguf package stands in for NumPy, on which it is written."""
    kind = gguf.GGMLQuantizationType.Q4_0
    return [normal(4000, 4000)], {
        "nbtensor": lambda xp, x: xp.quant.fake_quantize(x, "q4_0"),
        "numpy": lambda xp, x: gguf.quants.dequantize(gguf.quants.quantize(x, kind), kind),
    }


def quantized_product(scheme):
    """PyTorch uses int8 weights, and quantizes the activations as we do. NumPy and JAX use float32."""

    def ours(xp, x, weights):
        weights = xp.quant.quantize(weights, scheme)
        return lambda: xp.quant.linear(x, weights, activations="int8")

    def on_torch(xp, x, weights):
        layer = xp.nn.Linear(*weights.shape[::-1], bias=False)
        layer.weight.data = weights
        model = xp.ao.quantization.quantize_dynamic(xp.nn.Sequential(layer))
        return lambda: model(x)

    return for_each_library(
        lambda xp, x, weights: x @ weights.T, nbtensor=WithSetup(ours), torch=WithSetup(on_torch)
    )


@workload(tolerance=0.05)
def int8_matmul(normal, random):
    return [normal(500, 2048), normal(2000, 2048)], quantized_product("int8")


@workload(tolerance=0.12)
def q4_0_matvec(normal, random):
    return [normal(1, 4096), normal(16_000, 4096)], quantized_product("q4_0")


def search(scheme):
    """Find the ten best rows for each query. Only nbtensor quantizes the corpus, if `scheme` is given."""

    def ours(xp, queries, corpus):
        corpus = xp.quant.quantize(corpus, scheme) if scheme else corpus
        return lambda: xp.nearest(queries, corpus, 10).values

    def on_jax(xp, queries, corpus):
        import jax

        return jax.lax.top_k(queries @ corpus.T, 10)[0]

    return {
        "nbtensor": WithSetup(ours),
        "numpy": lambda xp, queries, corpus: -xp.sort(xp.partition(-queries @ corpus.T, 10)[:, :10]),
        "torch": lambda xp, queries, corpus: (queries @ corpus.T).topk(10).values,
        "jax": on_jax,
    }


@workload
def nearest_one(normal, random):
    return [normal(1, 384), normal(100_000, 384)], search(None)


@workload
def nearest(normal, random):
    return [normal(250, 384), normal(100_000, 384)], search(None)


@workload(tolerance=0.01)
def nearest_int8(normal, random):
    return [normal(250, 384), normal(100_000, 384)], search("int8")
