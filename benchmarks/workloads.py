"""What is timed. A workload makes its inputs, and says how each library does the job."""

import functools

import gguf
import ml_dtypes
import numpy as np
import scipy.special

from nbtensor import ragged

WORKLOADS = {}


def workload(build):
    """`build(normal, random)` returns the inputs and `{library: function(namespace, *inputs)}`."""
    WORKLOADS[build.__name__] = build
    return build


def within(tolerance):
    """For a workload whose libraries round differently: how far their results may be apart, relatively."""

    def mark(build):
        build.tolerance = tolerance
        return build

    return mark


class Prepared:
    """`make(namespace, *inputs)` does what is not timed, and returns the call that is."""

    def __init__(self, make):
        self.make = make


def spelled(common, **own):
    """`common` for every library, but for those with their `own` spelling. None leaves one out."""
    functions = dict.fromkeys(("nbtensor", "numpy", "torch", "jax"), common) | own
    return {library: function for library, function in functions.items() if function}


def program(make, *libraries):
    """`make(xp, transforms)` gives a function, which each library compiles whole."""

    def ours(xp, *inputs):
        return functools.partial(xp.fuse(make(xp, xp), strict=True), *inputs)

    def on_jax(xp, *inputs):
        import jax

        return make(xp, jax)(*inputs)

    def on_torch(xp, *inputs):
        return functools.partial(make(xp, xp.func), *inputs)

    peers = {"jax": on_jax, "torch": Prepared(on_torch)}
    return {"nbtensor": Prepared(ours)} | {name: peers[name] for name in libraries}


@workload
def add(normal, random):
    return [normal(4000, 4000), normal(4000, 4000)], spelled(lambda xp, x, y: x + y)


@workload
def add_million(normal, random):
    return [normal(1000, 1000), normal(1000, 1000)], spelled(lambda xp, x, y: x + y)


@workload
def add_eight(normal, random):
    return [normal(8), normal(8)], spelled(lambda xp, x, y: x + y)


@workload
def add_transposed(normal, random):
    return [normal(4000, 4000), normal(4000, 4000)], spelled(lambda xp, x, y: x + y.T)


@workload
def shift_points(normal, random):
    return [normal(4_000_000, 3), normal(3)], spelled(lambda xp, x, y: x + y)


@workload
def exp(normal, random):
    return [normal(1000, 1000)], spelled(lambda xp, x: xp.exp(x))


@workload
def sum_all(normal, random):
    return [normal(4000, 4000) + 1], spelled(lambda xp, x: x.sum())


@workload
def sum_columns(normal, random):
    return [normal(4000, 4000)], spelled(lambda xp, x: x.sum(axis=0))


@workload
def argmax_rows(normal, random):
    return [normal(4000, 4000)], spelled(lambda xp, x: x.argmax(axis=1))


@workload
def row_norms(normal, random):
    return [normal(4000, 4000)], spelled(lambda xp, x: xp.linalg.vector_norm(x, axis=1))


@workload
def softmax(normal, random):
    def on_jax(_, x):
        import jax

        return jax.nn.softmax(x)

    functions = spelled(
        lambda xp, x: xp.softmax(x, -1), numpy=lambda _, x: scipy.special.softmax(x, -1), jax=on_jax
    )
    return [normal(4000, 4000)], functions


@workload
def gather_rows(normal, random):
    functions = spelled(lambda xp, x, i: xp.take(x, i, axis=0), torch=lambda _, x, i: x.index_select(0, i))
    return [normal(100_000, 64), random.integers(100_000, size=500_000)], functions


@workload
def index_add(normal, random):
    def on_numpy(_, x, i, rows):
        np.add.at(total := x.copy(), i, rows)
        return total

    functions = spelled(
        lambda xp, x, i, rows: xp.index_add(x, i, rows),
        numpy=on_numpy,
        torch=lambda _, x, i, rows: x.index_add(0, i, rows),
        jax=lambda _, x, i, rows: x.at[i].add(rows),
    )
    return [normal(100_000, 64), random.integers(100_000, size=500_000), normal(500_000, 64)], functions


@workload
def mask_select(normal, random):
    return [normal(4_000_000), normal(4_000_000) > 0], spelled(lambda xp, x, mask: x[mask], jax=None)


@workload
def mask_assign(normal, random):
    def clear(xp, x, mask):
        x[mask] = 0
        return x

    return [normal(4_000_000), normal(4_000_000) > 0], spelled(clear, jax=None)


@workload
def sort(normal, random):
    return [normal(4_000_000)], spelled(
        lambda xp, x: xp.sort(x), torch=lambda _, x: x.sort().values, jax=None
    )


@workload
def stable_argsort(normal, random):
    return [normal(4_000_000)], spelled(lambda xp, x: xp.argsort(x, stable=True), jax=None)


@workload
def top_10(normal, random):
    def on_jax(_, x):
        import jax

        return jax.lax.top_k(x, 10)[0]

    functions = spelled(
        lambda xp, x: xp.top_k(x, 10).values,
        numpy=lambda _, x: np.sort(np.partition(x, -10)[:, -10:])[:, ::-1],
        torch=lambda _, x: x.topk(10).values,
        jax=on_jax,
    )
    return [normal(200, 100_000)], functions


@workload
def quantize_int8(normal, random):
    def by_formula(xp, x):
        steps = x / (xp.amax(abs(x), axis=1, keepdims=True) / 127)
        return xp.asarray(xp.round(steps), dtype=xp.int8)

    return [normal(4000, 4000)], spelled(
        by_formula, nbtensor=lambda xp, x: xp.quant.quantize(x, "int8").codes
    )


@workload
def fp8_round_trip(normal, random):
    def by_formula(xp, x):
        scale = xp.amax(abs(x), axis=1, keepdims=True) / 448
        return xp.asarray(xp.asarray(x / scale, dtype=xp.float8_e4m3fn), dtype=xp.float32) * scale

    return [normal(4000, 4000)], spelled(
        by_formula, nbtensor=lambda xp, x: xp.quant.fake_quantize(x, "fp8_e4m3"), numpy=None
    )


@workload
def q4_0_round_trip(normal, random):
    """NumPy's way is the gguf package's."""
    kind = gguf.GGMLQuantizationType.Q4_0
    return [normal(4000, 4000)], {
        "nbtensor": lambda xp, x: xp.quant.fake_quantize(x, "q4_0"),
        "numpy": lambda xp, x: gguf.quants.dequantize(gguf.quants.quantize(x, kind), kind),
    }


def quantized_product(scheme):
    """PyTorch quantizes to int8, and rounds the activations as we do. The other two keep float32."""

    def ours(xp, x, weights):
        weights = xp.quant.quantize(weights, scheme)
        return lambda: xp.quant.linear(x, weights, activations="int8")

    def on_torch(xp, x, weights):
        layer = xp.nn.Linear(*weights.shape[::-1], bias=False)
        layer.weight.data = weights
        model = xp.ao.quantization.quantize_dynamic(xp.nn.Sequential(layer))
        return lambda: model(x)

    return spelled(lambda xp, x, weights: x @ weights.T, nbtensor=Prepared(ours), torch=Prepared(on_torch))


@workload
@within(0.05)
def int8_matmul(normal, random):
    return [normal(500, 2048), normal(2000, 2048)], quantized_product("int8")


@workload
@within(0.12)
def q4_0_matvec(normal, random):
    return [normal(1, 4096), normal(16_000, 4096)], quantized_product("q4_0")


def search(scheme):
    """The peers search float32."""

    def ours(xp, queries, corpus):
        corpus = xp.quant.quantize(corpus, scheme) if scheme else corpus
        return lambda: xp.nearest(queries, corpus, 10).values

    def on_jax(xp, queries, corpus):
        import jax

        return jax.lax.top_k(queries @ corpus.T, 10)[0]

    return {
        "nbtensor": Prepared(ours),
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


@workload
@within(0.01)
def nearest_int8(normal, random):
    return [normal(250, 384), normal(100_000, 384)], search("int8")


@workload
def training_step(normal, random):
    """The gradient of the demo's loss. NumPy has no autograd."""

    def slope(xp, weights, images, same):
        weights = weights.detach().requires_grad_()
        points = images @ weights
        points = points / xp.linalg.vector_norm(points, axis=1, keepdims=True)
        loss = -xp.log((xp.softmax(20 * points @ points.T, -1) * same).sum(axis=1)).mean()
        loss.backward()
        return weights.grad

    labels = random.integers(10, size=1400)
    inputs = [normal(64, 16), normal(1400, 64), np.equal.outer(labels, labels).astype(np.float32)]
    return inputs, spelled(slope, numpy=None, jax=None)


def training(loss, count, **own):
    """The first gradient of `loss(functional, *inputs)`, which is found by `count` leading inputs."""

    def slope(xp, *inputs, loss=loss):
        leaves = [x.detach().requires_grad_() for x in inputs[:count]]
        loss(xp.nn.functional, *leaves, *inputs[count:]).backward()
        return leaves[0].grad

    return {
        library: functools.partial(slope, loss=own.get(library, loss)) for library in ("nbtensor", "torch")
    }


@workload
def layer_norm(normal, random):
    def loss(f, x, weight, bias, pull):
        return (f.layer_norm(x, (768,), weight, bias) * pull).sum()

    return [normal(8000, 768), normal(768), normal(768), normal(8000, 768)], training(loss, 3)


@workload
def mlp(normal, random):
    def loss(f, first, second, third, x, labels):
        return f.cross_entropy(f.linear(f.gelu(f.linear(f.gelu(f.linear(x, first)), second)), third), labels)

    weights = [normal(500, 784) / 30, normal(500, 500) / 20, normal(10, 500) / 20]
    return [*weights, normal(250, 784), random.integers(10, size=250)], training(loss, 3)


@workload
def transformer(normal, random):
    """The gradient of three blocks of width 160, on 12 sequences of 144 tokens."""
    batch, length, width, heads = 12, 144, 160, 5

    def loss(f, table, *rest):
        *weights, tokens, labels = rest
        x = f.embedding(tokens, table)
        for mix, out, up, down in zip(*[iter(weights)] * 4, strict=True):
            mixed = (
                f.linear(f.layer_norm(x, (width,)), mix).reshape(batch, length, 3 * heads, -1).swapaxes(1, 2)
            )
            parts = [mixed[:, start : start + heads] for start in range(0, 3 * heads, heads)]
            seen = f.scaled_dot_product_attention(*parts, is_causal=True)
            x = x + f.linear(seen.swapaxes(1, 2).reshape(x.shape), out)
            x = x + f.linear(f.gelu(f.linear(f.layer_norm(x, (width,)), up)), down)
        return f.cross_entropy(f.linear(x, table).reshape(batch * length, -1), labels)

    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    weights = [normal(*shape) / 30 for shape in [(96, width), *block * 3]]
    tokens = random.integers(96, size=(batch, length + 1))
    return [*weights, tokens[:, :-1].copy(), tokens[:, 1:].ravel()], training(loss, len(weights))


@workload
@within(0.005)
def conv_net(normal, random):
    def loss(f, first, second, third, x, labels):
        for filters in (first, second):
            x = f.max_pool2d(f.relu(f.conv2d(x, filters, padding=1)), 2)
        return f.cross_entropy(f.linear(x.reshape(len(x), -1), third), labels)

    weights = [normal(32, 3, 3, 3) / 5, normal(64, 32, 3, 3) / 20, normal(10, 4096) / 60]
    return [*weights, normal(60, 3, 32, 32), random.integers(10, size=60)], training(loss, 3)


@workload
def ragged_attention(normal, random):
    def ours(f, x, query, lengths):
        return (ragged.segment_sum(x * ragged.segment_softmax(x @ query, lengths), lengths) ** 2).sum()

    def on_torch(f, x, query, lengths):
        import torch

        owners, scores = torch.repeat_interleave(lengths), x @ query
        powers = (scores - torch.segment_reduce(scores.detach(), "max", lengths=lengths)[owners]).exp()
        weights = powers / x.new_zeros(len(lengths), 1).index_add(0, owners, powers)[owners]
        return (x.new_zeros(len(lengths), 128).index_add(0, owners, x * weights) ** 2).sum()

    lengths = random.integers(1, 100, 2000)
    return [normal(lengths.sum(), 128), normal(128, 1) / 10, lengths], training(ours, 2, torch=on_torch)


@workload
def adam_step(normal, random):
    def make(xp, weights, gradient):
        weights.grad, optimizer = gradient, xp.optim.AdamW([weights])
        return lambda: optimizer.step() or weights

    return [normal(2000, 2000), normal(2000, 2000)], spelled(Prepared(make), numpy=None, jax=None)


@workload
def tiny_graph(normal, random):
    """Ninety ops on eight elements, and their gradient."""

    def slope(xp, x, w):
        w = w.detach().requires_grad_()
        for _ in range(30):
            x = xp.sin(x) * w + x
        x.sum().backward()
        return w.grad

    return [normal(8), normal(8) / 10], spelled(slope, numpy=None, jax=None)


@workload
def tall_jacobian(normal, random):
    def model(xp, times):
        return lambda p: p[0] * xp.exp(-p[1] * times) + p[2] * xp.sin(p[3] * times + p[4])

    def on_jax(xp, p, times):
        import jax

        return jax.jacfwd(model(xp, times))(p)

    functions = spelled(
        lambda xp, p, times: xp.jacobian(model(xp, times))(p),
        torch=lambda xp, p, times: xp.func.jacfwd(model(xp, times))(p),
        jax=on_jax,
        numpy=None,
    )
    return [abs(normal(5)), abs(normal(200_000))], functions


# A million elements each.


@workload
def add_float16(normal, random):
    return [normal(1000, 1000).astype(np.float16) for _ in range(2)], spelled(lambda xp, x, y: x + y)


@workload
def exp_float16(normal, random):
    return [normal(1000, 1000).astype(np.float16)], spelled(lambda xp, x: xp.exp(x))


@workload
def sum_float16(normal, random):
    return [normal(1000, 1000).astype(np.float16)], spelled(lambda xp, x: x.sum(axis=1))


@workload
def multiply_bfloat16(normal, random):
    inputs = [normal(1000, 1000).astype(ml_dtypes.bfloat16) for _ in range(2)]
    return inputs, spelled(lambda xp, x, y: x * y, torch=None)


@workload
def cumulative_sum(normal, random):
    return [normal(1_000_000)], spelled(lambda xp, x: xp.cumsum(x, axis=0))


@workload
def cumulative_columns(normal, random):
    return [normal(1000, 1000)], spelled(lambda xp, x: xp.cumsum(x, axis=0))


@workload
def median(normal, random):
    return [normal(1_000_001)], spelled(lambda xp, x: xp.median(x), jax=None)


@workload
def quantile_rows(normal, random):
    return [normal(1000, 1000)], spelled(lambda xp, x: xp.quantile(x, 0.9, axis=1), jax=None)


def with_gaps(normal):
    return np.where(normal(1000, 1000) > 1.3, np.nan, normal(1000, 1000) + 1)


@workload
def nanmean_columns(normal, random):
    return [with_gaps(normal)], spelled(lambda xp, x: xp.nanmean(x, axis=0))


@workload
def nanstd(normal, random):
    return [with_gaps(normal)], spelled(lambda xp, x: xp.nanstd(x), torch=None)


@workload
def nanmax_rows(normal, random):
    return [with_gaps(normal)], spelled(lambda xp, x: xp.nanmax(x, axis=1), torch=None)


@workload
def nanquantile_columns(normal, random):
    return [with_gaps(normal)], spelled(lambda xp, x: xp.nanquantile(x, 0.9, axis=0), jax=None)
