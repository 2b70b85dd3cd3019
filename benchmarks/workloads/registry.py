"""How a workload is declared, and how it becomes a call that can be timed under each library."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

LIBRARIES = ("nbtensor", "numpy", "torch", "jax")


class Workload(NamedTuple):
    """`build(normal, random)` returns the inputs, and `{library: function(namespace, *inputs)}`."""

    build: Callable
    tolerance: float  # how far another library's result may be from ours, relative to its norm
    is_compiled: bool


WORKLOADS: dict[str, Workload] = {}


def workload(build=None, *, tolerance=1e-3, is_compiled=False):
    """Register `build` under its own name. Libraries that round differently need a larger `tolerance`."""
    if build is None:
        return functools.partial(workload, tolerance=tolerance, is_compiled=is_compiled)
    WORKLOADS[build.__name__] = Workload(build, tolerance, is_compiled)
    return build


compiled_workload = workload(is_compiled=True)


class WithSetup(NamedTuple):
    """`setup(namespace, *inputs)` does the work that is not timed, and returns the call that is."""

    setup: Callable


def for_each_library(common, **overrides):
    """Give every library the function `common`, unless it has an override. None leaves a library out."""
    functions = dict.fromkeys(LIBRARIES, common) | overrides
    return {library: function for library, function in functions.items() if function}


def whole_program(make, *peers):
    """Run `make(namespace, transforms)` under `nbt.fuse`, and for `peers` under `jax.jit` or `torch.func`."""

    def ours(xp, *inputs):
        return functools.partial(xp.fuse(make(xp, xp), strict=True), *inputs)

    def on_jax(xp, *inputs):
        import jax

        return make(xp, jax)(*inputs)

    def on_torch(xp, *inputs):
        return functools.partial(make(xp, xp.func), *inputs)

    functions = {"nbtensor": WithSetup(ours), "jax": on_jax, "torch": WithSetup(on_torch)}
    return {library: functions[library] for library in ("nbtensor", *peers)}


@functools.lru_cache(maxsize=1)
def inputs_and_functions(name):
    random = np.random.default_rng(0)
    return WORKLOADS[name].build(lambda *shape: random.standard_normal(shape, np.float32), random)


def call_to_time(name, library):
    """Return a function of no arguments that runs the workload on the library's own copy of the inputs."""
    inputs, functions = inputs_and_functions(name)
    module, function = importlib.import_module(library), functions[library]
    if library == "jax":
        arrays = [module.numpy.array(array) for array in inputs]
        compiled = module.jit(functools.partial(function, module.numpy))
        return lambda: compiled(*arrays).block_until_ready()
    arrays = [module.asarray(array.copy()) for array in inputs]
    if isinstance(function, WithSetup):
        return function.setup(module, *arrays)
    return functools.partial(function, module, *arrays)
