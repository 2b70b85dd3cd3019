"""Fused work, beside `jax.jit` and `torch.compile`. As a program, it times their first calls instead."""

import math
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks import loops, report  # noqa: F401, as `loops` registers its workloads
from benchmarks.calls import bound, built
from benchmarks.workloads import Prepared, program, workload

KERNELS = "fused_chain", "kernel_sum", "likelihood_gradient", "kepler_gradient"
LOOPS = "epidemic_gradient", "tracking_gradient", "hidden_states_gradient", "diffusion_gradient"


def compiled(function, gradients=0, ours=None):
    """With `gradients`, the first gradient of the sum, which is found by so many leading inputs."""

    def eagerly(compile):
        def make(xp, *inputs):
            run = compile(xp)

            def slope():
                leaves = [x.detach().requires_grad_() for x in inputs[:gradients]]
                run(*leaves, *inputs[gradients:]).sum().backward()
                return leaves[0].grad

            return slope if gradients else lambda: run(*inputs)

        return Prepared(make)

    def on_jax(xp, *inputs):
        import jax

        if not gradients:
            return function(xp, *inputs)
        slopes = jax.grad(lambda *inputs: function(xp, *inputs).sum(), range(gradients))(*inputs)
        return jax.lax.optimization_barrier(slopes)[0]

    return {
        "nbtensor": eagerly(ours or (lambda xp: xp.fuse(lambda *inputs: function(xp, *inputs)))),
        "torch": eagerly(lambda xp: xp.compile(lambda *inputs: function(xp, *inputs), dynamic=False)),
        "jax": on_jax,
    }


@workload
def fused_chain(normal, random):
    def chain(xp, x, y):
        return xp.tanh(x * y + 1) * xp.exp(-x * x) + xp.sqrt(y * y + 2)

    return [normal(4000, 4000), normal(4000, 4000)], compiled(chain)


@workload
def kernel_sum(normal, random):
    def density(xp, x, y):
        return xp.exp(-((x[:, None] - y) ** 2).sum(axis=2)).sum(axis=1)

    return [normal(4000, 3), normal(4000, 3)], compiled(density)


@workload
def likelihood_gradient(normal, random):
    def cauchy(xp, p, times, observed):
        misfit = (observed - p[0] * xp.exp(-p[1] * times) - p[2]) / p[3]
        return (xp.log1p(misfit * misfit) + xp.log(p[3])).sum()

    return [abs(normal(4)) + 0.5, abs(normal(2_000_000)), normal(2_000_000)], compiled(cauchy, 1)


def anomaly(maths, mean, eccentricity):
    """Kepler's equation, by Newton's method."""
    x = mean
    for _ in range(8):
        x = x - (x - eccentricity * maths.sin(x) - mean) / (1 - eccentricity * maths.cos(x))
    return x


@workload
def kepler_gradient(normal, random):
    inputs = [random.uniform(0, top, 500_000).astype(np.float32) for top in (6, 0.7)]
    return inputs, compiled(anomaly, 2, lambda xp: xp.elementwise(lambda x, y: anomaly(math, x, y)))


@workload
def logistic_gradient(normal, random):
    def make(xp, transforms):
        def energy(w, x, y):
            z = x @ w
            return (xp.logaddexp(0.0, z) - y * z).sum() + (w * w).sum() / 2

        return transforms.grad(energy)

    return [normal(25) / 5, normal(1000, 25), (normal(1000) > 0).astype(np.float32)], program(make, "jax")


@workload
def hierarchical_gradient(normal, random):
    def make(xp, transforms):
        def energy(p, county, floor, level):
            means = p[0] + xp.exp(p[1]) * p[4:]
            misfit = (level - means[county] - p[3] * floor) / xp.exp(p[2])
            return ((misfit * misfit).sum() + (p * p).sum()) / 2 + len(level) * p[2]

        return transforms.grad(energy)

    return [normal(89) / 3, random.integers(85, size=919), normal(919), normal(919)], program(make, "jax")


@workload
def fused_training_step(normal, random):
    """The gradient of the demo's loss. PyTorch runs it eagerly."""

    def make(xp, transforms):
        softmax = transforms.nn.softmax if xp.__name__ == "jax.numpy" else xp.softmax

        def loss(weights, images, same):
            points = images @ weights
            points = points / xp.linalg.vector_norm(points, axis=1, keepdims=True)
            return -xp.log((softmax(20 * points @ points.T, -1) * same).sum(axis=1)).mean()

        return transforms.grad(loss)

    labels = random.integers(10, size=1400)
    inputs = [normal(64, 16), normal(1400, 64), np.equal.outer(labels, labels).astype(np.float32)]
    return inputs, program(make, "torch", "jax")


def unrolled(ops):
    def make(xp, transforms):
        def chain(x):
            for _ in range(ops // 2):
                x = xp.tanh(x) * 1.01
            return x

        return chain

    return make


@workload
def tiny_call(normal, random):
    return [normal(8)], program(unrolled(2), "jax")


@workload
def chain_of_1000(normal, random):
    return [normal(8)], program(unrolled(1000), "jax")


@workload
def chain_of_10000(normal, random):
    return [normal(8)], program(unrolled(10_000))


EAGER = ("add", "sort", "conv_net", "transformer")  # whose first calls are timed too


def first_call(name, library):
    inputs, functions = built(name)
    call, start = bound(library, functions[library], inputs), time.perf_counter()
    call()
    print(f"{time.perf_counter() - start:.2f}")


def first_calls():
    """Each in a new process. The cache starts empty for each row."""
    with tempfile.TemporaryDirectory() as folder:

        def seconds(name, library):
            if library not in built(name)[1]:
                return ""
            caches = {"NBTENSOR_CACHE_DIR": f"{folder}/{name}"}
            command = [sys.executable, "-m", __spec__.name, name, library]
            return subprocess.check_output(command, env=os.environ | caches, text=True).strip()

        rows = [
            [name, *(seconds(name, library) for library in ("nbtensor", "nbtensor", "jax"))]
            for name in (*KERNELS, "logistic_gradient", *LOOPS, "chain_of_1000", "chain_of_10000", *EAGER)
        ]
    return report.table(["Seconds", "nbtensor", "Again, from disk", "jax.jit"], rows)


if __name__ == "__main__":
    first_call(*sys.argv[1:]) if sys.argv[1:] else report.fill("first calls", first_calls())
