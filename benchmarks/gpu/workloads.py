"""What is timed on a GPU. Inputs are far larger than its cache, except in the rows that time a launch."""

from collections.abc import Callable
from typing import NamedTuple

import nbtensor as nbt

ROWS, COLUMNS = 32768, 4096


class Workload(NamedTuple):
    """`inputs(normal, random)` makes CuPy arrays. Each other function takes a library and views of them."""

    inputs: Callable
    nbtensor: Callable
    torch: Callable | None
    cupy: Callable | None
    dtype: str = "float32"


def same_in_each(inputs, function, dtype="float32"):
    return Workload(inputs, function, function, function if dtype == "float32" else None, dtype)


def one_matrix(normal, random):
    return [normal(ROWS, COLUMNS)]


def two_matrices(normal, random):
    return [normal(ROWS, COLUMNS), normal(ROWS, COLUMNS)]


def long_vector(normal, random):
    return [normal(ROWS * COLUMNS // 4)]


def rows_and_indices(normal, random):
    return [normal(ROWS * 8, 256), random.integers(0, ROWS * 8, ROWS * 8)]


def _cupy_softmax(xp, x):
    exponentials = xp.exp(x - x.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def softmax(inputs, dtype="float32"):
    return same_in_each(inputs, lambda xp, x: xp.softmax(x, -1), dtype)._replace(
        cupy=_cupy_softmax if dtype == "float32" else None
    )


def sort(inputs):
    return Workload(
        inputs,
        lambda xp, x: xp.sort(x),
        lambda xp, x: xp.sort(x, stable=True).values,
        lambda xp, x: xp.sort(x),
    )


def argsort(inputs):
    return Workload(
        inputs,
        lambda xp, x: xp.argsort(x),
        lambda xp, x: xp.argsort(x, stable=True),
        lambda xp, x: xp.argsort(x),
    )


def top_k(inputs, k):
    return Workload(inputs, lambda xp, x: xp.top_k(x, k).values, lambda xp, x: xp.topk(x, k).values, None)


def _cupy_index_add(xp, x, index):
    out = x.copy()
    xp.add.at(out, index, x)
    return out


def fused(inputs, function):
    """Compile `function` with `fuse`, and run it eagerly in PyTorch."""
    compiled = nbt.fuse(lambda *arrays: function(nbt, *arrays), strict=True)
    return Workload(inputs, lambda xp, *arrays: compiled(*arrays), function, None)


def fused_gradient(inputs, loss, count=1):
    """Differentiate with respect to the first `count` inputs, and return the first gradient."""

    def on_torch(xp, *arrays):
        leaves = [x.detach().requires_grad_() for x in arrays[:count]]
        return xp.autograd.grad(loss(xp, *leaves, *arrays[count:]), leaves)[0]

    compiled = nbt.fuse(nbt.grad(lambda *arrays: loss(nbt, *arrays), tuple(range(count))), strict=True)
    return Workload(inputs, lambda xp, *arrays: compiled(*arrays)[0], on_torch, None)


def _cauchy(xp, p, times, observed):
    residual = (observed - p[0] * xp.exp(-p[1] * times) - p[2]) / p[3]
    return (xp.log1p(residual * residual) + xp.log(p[3])).sum()


def _neighbour_loss(xp, w, x, same):
    """The demo's loss."""
    z = x @ w
    z = z / xp.linalg.vector_norm(z, axis=1, keepdims=True)
    return -xp.log((xp.softmax(z @ z.T * 20, 1) * same).sum(1)).mean()


def _images_and_pairs(count):
    def inputs(normal, random):
        labels = random.integers(0, 10, count)
        return [normal(64, 16), normal(count, 64), (labels[:, None] == labels).astype("float32")]

    return inputs


def _perceptron_loss(xp, w1, b1, w2, b2, w3, x, y):
    return ((xp.tanh(xp.tanh(x @ w1 + b1) @ w2 + b2) @ w3 - y) ** 2).mean()


def _perceptron(normal, random):
    layers = [normal(256, 256) / 16, normal(256), normal(256, 256) / 16, normal(256), normal(256, 16) / 16]
    return [*layers, normal(512, 256), normal(512, 16)]


def _attention(xp, q, k, v):
    return xp.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[-2] > 1, enable_gqa=True)


def _heads(queries, keys):
    return lambda normal, random: [normal(4, 16, n, 64) for n in (queries, keys, keys)]


def _quantized_layer(vectors, rows, bits):
    """Vectors, and the codes and scales of weights: int8 by rows, or int4 in blocks of 32."""

    def inputs(normal, random):
        codes = (normal(rows, COLUMNS * bits // 8) * 30).clip(-127, 127).astype("int8")
        scale = abs(normal(rows, 1 if bits == 8 else COLUMNS // 32))
        return [normal(vectors, COLUMNS), codes if bits == 8 else codes.view("uint8"), scale]

    return inputs


def _int8_linear(xp, x, codes, scale):
    weights = xp.quant.QuantizedTensor(
        scheme="int8", codes=codes, scale=scale, offset=None, axis=(1,), block_size=None
    )
    return xp.quant.linear(x, weights, activations="int8")


def _torch_int8_linear(xp, x, codes, scale):
    """PyTorch's integer product takes no fewer than 17 vectors."""
    step = x.abs().amax(1, keepdim=True) / 127
    rounded = (x / step).round().to(xp.int8)
    if len(x) < 32:
        rounded = xp.nn.functional.pad(rounded, (0, 0, 0, 32 - len(x)))
    return xp._int_mm(rounded, codes.T)[: len(x)] * step * scale.T


def _int4_linear(xp, x, codes, scale):
    weights = xp.quant.QuantizedTensor(
        scheme="int4", codes=codes, scale=scale, offset=None, axis=(1,), block_size=32, length=COLUMNS
    )
    return xp.quant.linear(x, weights, activations="int8")


WORKLOADS = {
    "add_eight": same_in_each(lambda normal, random: [normal(8), normal(8)], lambda xp, x, y: x + y),
    "add": same_in_each(two_matrices, lambda xp, x, y: x + y),
    "add_bfloat16": same_in_each(two_matrices, lambda xp, x, y: x + y, "bfloat16"),
    "add_row": same_in_each(
        lambda normal, random: [normal(ROWS, COLUMNS), normal(COLUMNS)], lambda xp, x, y: x + y
    ),
    "add_transposed": same_in_each(
        lambda normal, random: [normal(ROWS, COLUMNS), normal(COLUMNS, ROWS)], lambda xp, x, y: x + y.T
    ),
    "exp": same_in_each(one_matrix, lambda xp, x: xp.exp(x)),
    "sum_all": same_in_each(lambda normal, random: [normal(ROWS, COLUMNS) + 1], lambda xp, x: x.sum()),
    "sum_rows": same_in_each(one_matrix, lambda xp, x: x.sum(1)),
    "sum_columns": same_in_each(one_matrix, lambda xp, x: x.sum(0)),
    "argmax_rows": same_in_each(one_matrix, lambda xp, x: x.argmax(1)),
    "norm_rows": same_in_each(one_matrix, lambda xp, x: xp.linalg.norm(x, None, 1)),
    "cumsum": same_in_each(lambda normal, random: [normal(ROWS * COLUMNS) + 1], lambda xp, x: x.cumsum(0)),
    "softmax": softmax(one_matrix),
    "softmax_bfloat16": softmax(one_matrix, "bfloat16"),
    "softmax_long_rows": softmax(lambda normal, random: [normal(ROWS // 16, 50_257)]),
    "quantize": Workload(
        one_matrix,
        lambda xp, x: xp.quant.quantize(x, "int8").codes,
        lambda xp, x: (x / (x.abs().amax(1, keepdim=True) / 127)).round().to(xp.int8),
        lambda xp, x: xp.rint(x / (abs(x).max(1, keepdims=True) / 127)).astype(xp.int8),
    ),
    "gather_rows": same_in_each(rows_and_indices, lambda xp, x, index: x[index]),
    "index_add": Workload(
        rows_and_indices,
        lambda xp, x, index: xp.index_add(x, index, x),
        lambda xp, x, index: x.index_add(0, index, x),
        _cupy_index_add,
    ),
    "mask": same_in_each(
        lambda normal, random: [normal(ROWS, COLUMNS), normal(ROWS, COLUMNS) > 0], lambda xp, x, mask: x[mask]
    ),
    "sort": sort(long_vector),
    "argsort": argsort(long_vector),
    "argsort_rows": argsort(lambda normal, random: [normal(ROWS, 1000)]),
    "top_5": top_k(lambda normal, random: [normal(ROWS // 64, 300_000)], 5),
    "top_1000": top_k(long_vector, 1000),
    "matmul_bfloat16": same_in_each(
        lambda normal, random: [normal(ROWS // 4, COLUMNS), normal(COLUMNS, COLUMNS)],
        lambda xp, x, y: x @ y,
        "bfloat16",
    ),
    "int8_linear_of_one_vector": Workload(
        _quantized_layer(1, 2 * ROWS, 8), _int8_linear, _torch_int8_linear, None
    ),
    "int8_linear": Workload(
        _quantized_layer(ROWS // 16, ROWS // 4, 8), _int8_linear, _torch_int8_linear, None
    ),
    "int4_linear_of_one_vector": Workload(_quantized_layer(1, 2 * ROWS, 4), _int4_linear, None, None),
    "int4_linear": Workload(_quantized_layer(ROWS // 16, ROWS // 4, 4), _int4_linear, None, None),
    "causal_attention": Workload(_heads(ROWS // 8, ROWS // 8), _attention, _attention, None),
    "attention_of_one_token": Workload(_heads(1, ROWS), _attention, _attention, None),
    "attention_gradient": fused_gradient(
        _heads(ROWS // 8, ROWS // 8), lambda xp, *qkv: (_attention(xp, *qkv) ** 2).sum(), 3
    ),
    "fused_chain": fused(
        two_matrices, lambda xp, x, y: xp.tanh(x * y + 1) * xp.exp(-x * x) + xp.sqrt(y * y + 2)
    ),
    "fused_kernel_sum": fused(
        lambda normal, random: [normal(ROWS // 4, 3), normal(ROWS // 4, 3)],
        lambda xp, x, y: xp.exp(-((x[:, None] - y) ** 2).sum(2)).sum(1),
    ),
    "fused_standardize": fused(
        one_matrix,
        lambda xp, x: (y := x - x.mean(1, keepdims=True)) / xp.sqrt((y * y).mean(1, keepdims=True)),
    ),
    "fused_likelihood_gradient": fused_gradient(
        lambda normal, random: [abs(normal(4)) + 0.5, abs(normal(ROWS * 1024)), normal(ROWS * 1024)], _cauchy
    ),
    "fused_demo_gradient": fused_gradient(_images_and_pairs(1400), _neighbour_loss),
    "fused_large_demo_gradient": fused_gradient(_images_and_pairs(8192), _neighbour_loss),
    "fused_perceptron_gradient": fused_gradient(_perceptron, _perceptron_loss, 5),
}


def inputs_of(name, xp):
    """Made by CuPy, which takes milliseconds where NumPy would take seconds."""
    random = xp.random.default_rng(0)
    return WORKLOADS[name].inputs(lambda *shape: random.standard_normal(shape, xp.float32), random)
