"""Gradients of losses and networks, op by op. NumPy has no autograd, so it takes no part."""

import functools

import numpy as np

from benchmarks.workloads.registry import WithSetup, for_each_library, workload
from nbtensor import ragged


@workload
def training_step(normal, random):
    """The gradient of the demo's loss."""

    def gradient(xp, weights, images, same_label):
        weights = weights.detach().requires_grad_()
        points = images @ weights
        points = points / xp.linalg.vector_norm(points, axis=1, keepdims=True)
        loss = -xp.log((xp.softmax(20 * points @ points.T, -1) * same_label).sum(axis=1)).mean()
        loss.backward()
        return weights.grad

    labels = random.integers(10, size=1400)
    inputs = [normal(64, 16), normal(1400, 64), np.equal.outer(labels, labels).astype(np.float32)]
    return inputs, for_each_library(gradient, numpy=None, jax=None)


def gradient_of(loss, count, **overrides):
    """Run `backward` on `loss(functional, *inputs)` for `count` leading inputs. Return the first gradient."""

    def gradient(xp, *inputs, loss=loss):
        leaves = [x.detach().requires_grad_() for x in inputs[:count]]
        loss(xp.nn.functional, *leaves, *inputs[count:]).backward()
        return leaves[0].grad

    return {
        library: functools.partial(gradient, loss=overrides.get(library, loss))
        for library in ("nbtensor", "torch")
    }


@workload
def layer_norm(normal, random):
    def loss(f, x, weight, bias, cotangent):
        return (f.layer_norm(x, (768,), weight, bias) * cotangent).sum()

    return [normal(8000, 768), normal(768), normal(768), normal(8000, 768)], gradient_of(loss, 3)


@workload
def mlp(normal, random):
    def loss(f, first, second, third, x, labels):
        return f.cross_entropy(f.linear(f.gelu(f.linear(f.gelu(f.linear(x, first)), second)), third), labels)

    weights = [normal(500, 784) / 30, normal(500, 500) / 20, normal(10, 500) / 20]
    return [*weights, normal(250, 784), random.integers(10, size=250)], gradient_of(loss, 3)


@workload
def transformer(normal, random):
    """The gradient of three blocks of width 160, on 12 sequences of 144 tokens."""
    batch, length, width, heads = 12, 144, 160, 5

    def loss(f, table, *rest):
        *weights, tokens, labels = rest
        x = f.embedding(tokens, table)
        for qkv, out, up, down in zip(*[iter(weights)] * 4, strict=True):
            projected = (
                f.linear(f.layer_norm(x, (width,)), qkv).reshape(batch, length, 3 * heads, -1).swapaxes(1, 2)
            )
            parts = [projected[:, start : start + heads] for start in range(0, 3 * heads, heads)]
            attended = f.scaled_dot_product_attention(*parts, is_causal=True)
            x = x + f.linear(attended.swapaxes(1, 2).reshape(x.shape), out)
            x = x + f.linear(f.gelu(f.linear(f.layer_norm(x, (width,)), up)), down)
        return f.cross_entropy(f.linear(x, table).reshape(batch * length, -1), labels)

    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    weights = [normal(*shape) / 30 for shape in [(96, width), *block * 3]]
    tokens = random.integers(96, size=(batch, length + 1))
    return [*weights, tokens[:, :-1].copy(), tokens[:, 1:].ravel()], gradient_of(loss, len(weights))


@workload(tolerance=0.005)
def conv_net(normal, random):
    def loss(f, first, second, third, x, labels):
        for filters in (first, second):
            x = f.max_pool2d(f.relu(f.conv2d(x, filters, padding=1)), 2)
        return f.cross_entropy(f.linear(x.reshape(len(x), -1), third), labels)

    weights = [normal(32, 3, 3, 3) / 5, normal(64, 32, 3, 3) / 20, normal(10, 4096) / 60]
    return [*weights, normal(60, 3, 32, 32), random.integers(10, size=60)], gradient_of(loss, 3)


@workload
def ragged_attention(normal, random):
    def ours(f, x, query, lengths):
        return (ragged.segment_sum(x * ragged.segment_softmax(x @ query, lengths), lengths) ** 2).sum()

    def on_torch(f, x, query, lengths):
        import torch

        segment_ids, scores = torch.repeat_interleave(lengths), x @ query
        exponentials = (
            scores - torch.segment_reduce(scores.detach(), "max", lengths=lengths)[segment_ids]
        ).exp()
        weights = (
            exponentials / x.new_zeros(len(lengths), 1).index_add(0, segment_ids, exponentials)[segment_ids]
        )
        return (x.new_zeros(len(lengths), 128).index_add(0, segment_ids, x * weights) ** 2).sum()

    lengths = random.integers(1, 100, 2000)
    return [normal(lengths.sum(), 128), normal(128, 1) / 10, lengths], gradient_of(ours, 2, torch=on_torch)


@workload
def adam_step(normal, random):
    def setup(xp, weights, gradient):
        weights.grad, optimizer = gradient, xp.optim.AdamW([weights])
        return lambda: optimizer.step() or weights

    return [normal(2000, 2000), normal(2000, 2000)], for_each_library(WithSetup(setup), numpy=None, jax=None)


@workload
def tiny_graph(normal, random):
    """Ninety ops on eight elements, and their gradient."""

    def gradient(xp, x, w):
        w = w.detach().requires_grad_()
        for _ in range(30):
            x = xp.sin(x) * w + x
        x.sum().backward()
        return w.grad

    return [normal(8), normal(8) / 10], for_each_library(gradient, numpy=None, jax=None)


@workload
def tall_jacobian(normal, random):
    def model(xp, times):
        return lambda p: p[0] * xp.exp(-p[1] * times) + p[2] * xp.sin(p[3] * times + p[4])

    def on_jax(xp, p, times):
        import jax

        return jax.jacfwd(model(xp, times))(p)

    functions = for_each_library(
        lambda xp, p, times: xp.jacobian(model(xp, times))(p),
        torch=lambda xp, p, times: xp.func.jacfwd(model(xp, times))(p),
        jax=on_jax,
        numpy=None,
    )
    return [abs(normal(5)), abs(normal(200_000))], functions
