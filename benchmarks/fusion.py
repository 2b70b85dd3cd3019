"""Fused work, beside `jax.jit` and `torch.compile`. As a program, it times their first calls instead."""

import math
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks import report
from benchmarks.workloads import Prepared, workload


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


def first_call(name, library):
    from benchmarks.test_workloads import bound, built

    inputs, functions = built(name)
    call, start = bound(library, functions[library], inputs), time.perf_counter()
    call()
    print(f"{time.perf_counter() - start:.1f}")


def first_calls():
    """Each in a new process. For each library the caches start empty, and keep what the rows above left."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"NBTENSOR_CACHE_DIR": f"{folder}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/torch"}

        def seconds(name, library):
            command = [sys.executable, "-m", __spec__.name, name, library]
            return subprocess.check_output(command, env=os.environ | caches, text=True).strip()

        rows = [
            [name, *(seconds(name, library) for library in ("nbtensor", "nbtensor", "torch", "jax"))]
            for name in ("fused_chain", "kernel_sum", "likelihood_gradient", "kepler_gradient")
        ]
    return report.table(["Seconds", "nbtensor", "Again, from disk", "torch.compile", "jax.jit"], rows)


if __name__ == "__main__":
    first_call(*sys.argv[1:]) if sys.argv[1:] else report.fill("first calls", first_calls())
