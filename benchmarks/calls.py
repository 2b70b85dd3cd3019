"""Turning a workload into a call that can be timed, for each library."""

import functools
import importlib

import numpy as np

from benchmarks.workloads import WORKLOADS, Prepared

SETTLING_SECONDS = 0.2  # for the last library's threads to stop spinning


@functools.lru_cache(maxsize=1)
def built(name):
    random = np.random.default_rng(0)
    return WORKLOADS[name](lambda *shape: random.standard_normal(shape, np.float32), random)


def bound(library, function, inputs):
    """The call to time, on the library's own copy of the inputs."""
    module = importlib.import_module(library)
    if library == "jax":
        arrays, compiled = (
            map(module.numpy.array, inputs),
            module.jit(functools.partial(function, module.numpy)),
        )
        return functools.partial(lambda *arrays: compiled(*arrays).block_until_ready(), *arrays)
    arrays = [module.asarray(array.copy()) for array in inputs]
    if isinstance(function, Prepared):
        return function.make(module, *arrays)
    return functools.partial(function, module, *arrays)
