"""Array programs under `nbt.fuse` and `nbt.elementwise`, beside `jax.jit` and `torch.compile`."""

import math

import numpy as np

from benchmarks.workloads.registry import WithSetup, compiled_workload, whole_program


def compiled(function, gradients=0, ours=None):
    """Compile `function` in each library, or in nbtensor by `ours`.

    With `gradients`, its sum is differentiated with respect to that many leading inputs, and the result is
    the first gradient.
    """

    def with_autograd(compile):
        def setup(xp, *inputs):
            run = compile(xp)

            def gradient():
                leaves = [x.detach().requires_grad_() for x in inputs[:gradients]]
                run(*leaves, *inputs[gradients:]).sum().backward()
                return leaves[0].grad

            return gradient if gradients else lambda: run(*inputs)

        return WithSetup(setup)

    def on_jax(xp, *inputs):
        import jax

        if not gradients:
            return function(xp, *inputs)
        all_gradients = jax.grad(lambda *inputs: function(xp, *inputs).sum(), range(gradients))(*inputs)
        return jax.lax.optimization_barrier(all_gradients)[0]

    return {
        "nbtensor": with_autograd(ours or (lambda xp: xp.fuse(lambda *inputs: function(xp, *inputs)))),
        "torch": with_autograd(lambda xp: xp.compile(lambda *inputs: function(xp, *inputs), dynamic=False)),
        "jax": on_jax,
    }


@compiled_workload
def fused_chain(normal, random):
    def chain(xp, x, y):
        return xp.tanh(x * y + 1) * xp.exp(-x * x) + xp.sqrt(y * y + 2)

    return [normal(4000, 4000), normal(4000, 4000)], compiled(chain)


@compiled_workload
def kernel_sum(normal, random):
    def density(xp, x, y):
        return xp.exp(-((x[:, None] - y) ** 2).sum(axis=2)).sum(axis=1)

    return [normal(4000, 3), normal(4000, 3)], compiled(density)


@compiled_workload
def likelihood_gradient(normal, random):
    def cauchy(xp, p, times, observed):
        residual = (observed - p[0] * xp.exp(-p[1] * times) - p[2]) / p[3]
        return (xp.log1p(residual * residual) + xp.log(p[3])).sum()

    return [abs(normal(4)) + 0.5, abs(normal(2_000_000)), normal(2_000_000)], compiled(cauchy, 1)


def eccentric_anomaly(maths, mean, eccentricity):
    """Solve Kepler's equation by Newton's method."""
    x = mean
    for _ in range(8):
        x = x - (x - eccentricity * maths.sin(x) - mean) / (1 - eccentricity * maths.cos(x))
    return x


@compiled_workload
def kepler_gradient(normal, random):
    inputs = [random.uniform(0, top, 500_000).astype(np.float32) for top in (6, 0.7)]
    return inputs, compiled(
        eccentric_anomaly, 2, lambda xp: xp.elementwise(lambda x, y: eccentric_anomaly(math, x, y))
    )


@compiled_workload
def logistic_gradient(normal, random):
    def make(xp, transforms):
        def negative_log_posterior(w, x, y):
            z = x @ w
            return (xp.logaddexp(0.0, z) - y * z).sum() + (w * w).sum() / 2

        return transforms.grad(negative_log_posterior)

    return [normal(25) / 5, normal(1000, 25), (normal(1000) > 0).astype(np.float32)], whole_program(
        make, "jax"
    )


@compiled_workload
def hierarchical_gradient(normal, random):
    def make(xp, transforms):
        def negative_log_posterior(p, county, floor, level):
            means = p[0] + xp.exp(p[1]) * p[4:]
            residual = (level - means[county] - p[3] * floor) / xp.exp(p[2])
            return ((residual * residual).sum() + (p * p).sum()) / 2 + len(level) * p[2]

        return transforms.grad(negative_log_posterior)

    return [normal(89) / 3, random.integers(85, size=919), normal(919), normal(919)], whole_program(
        make, "jax"
    )


@compiled_workload
def fused_training_step(normal, random):
    """The gradient of the demo's loss. PyTorch runs it eagerly."""

    def make(xp, transforms):
        softmax = transforms.nn.softmax if xp.__name__ == "jax.numpy" else xp.softmax

        def loss(weights, images, same_label):
            points = images @ weights
            points = points / xp.linalg.vector_norm(points, axis=1, keepdims=True)
            return -xp.log((softmax(20 * points @ points.T, -1) * same_label).sum(axis=1)).mean()

        return transforms.grad(loss)

    labels = random.integers(10, size=1400)
    inputs = [normal(64, 16), normal(1400, 64), np.equal.outer(labels, labels).astype(np.float32)]
    return inputs, whole_program(make, "torch", "jax")


def unrolled(ops):
    def make(xp, transforms):
        def chain(x):
            for _ in range(ops // 2):
                x = xp.tanh(x) * 1.01
            return x

        return chain

    return make


@compiled_workload
def tiny_call(normal, random):
    return [normal(8)], whole_program(unrolled(2), "jax")


@compiled_workload
def chain_of_1000(normal, random):
    return [normal(8)], whole_program(unrolled(1000), "jax")


@compiled_workload
def chain_of_10000(normal, random):
    return [normal(8)], whole_program(unrolled(10_000))
