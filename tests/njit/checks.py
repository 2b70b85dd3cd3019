"""Comparing a compiled function with the same function in Python, and with its finite differences."""

import linecache
import math

import numpy as np

import nbtensor as nbt


def defined(source, name="f"):
    """Return the function `name` that `source` defines. Its lines go into `linecache`, as a notebook's do."""
    file = f"<program {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    scope = {"np": np, "math": math, "nbt": nbt, "prange": nbt.prange, "__name__": "program"}
    exec(compile(source, file, "exec"), scope)
    return scope[name]


def is_array(x):
    return isinstance(x, np.ndarray | nbt.Tensor)


def outcome(function, arguments):
    """Call `function` on copies of the arrays, and return its results followed by those copies."""
    own = [x.copy() if is_array(x) else x for x in arguments]
    found = function(*own)
    if found is None:
        found = ()
    results = [*found] if isinstance(found, tuple) else [found]
    return results + [x for x in own if is_array(x)]


def on_host(x):
    return np.asarray(x.detach().to("cpu") if isinstance(x, nbt.Tensor) else x)


def is_well_conditioned(function, *arguments):
    """Return whether finite differences are reliable here. A chaotic loop amplifies a small perturbation."""
    moved = [x + 1e-9 * np.cos(9 * x) if is_array(x) and x.dtype.kind == "f" else x for x in arguments]
    pairs = zip(outcome(function, arguments), outcome(function, moved), strict=True)
    return all(np.allclose(x, y, rtol=0, atol=1e-7) for x, y in pairs)


def check(function, *arguments, order=1, device="cpu", **options):
    """Check the compiled function's values against Python's, and its gradient against finite differences.

    With `order=2`, also check forward mode and the second derivative. All are taken along random directions.
    """
    compiled, random = nbt.njit(function, **options), np.random.default_rng(0)
    given = [nbt.Tensor(x, device=device) if is_array(x) else x for x in arguments]
    with np.errstate(all="ignore"):
        expected = outcome(function, arguments)
    for found, wanted in zip(outcome(compiled, given), expected, strict=True):
        assert found.shape == np.shape(wanted)
        np.testing.assert_allclose(on_host(found), wanted, rtol=1e-10, atol=1e-12)
    differentiated = [k for k, x in enumerate(arguments) if is_array(x) and x.dtype.kind == "f"]
    if not (order and differentiated):
        return
    weights = [random.normal(size=np.shape(x)) for x in expected]

    def loss(f, *values):
        own = [
            dict(zip(differentiated, values, strict=True)).get(k, x)
            for k, x in enumerate(given if f is compiled else arguments)
        ]
        return sum((x * w).sum() for x, w in zip(outcome(f, own), weights, strict=True))

    def central(f, step=1e-6):
        with np.errstate(all="ignore"):
            ends = [
                f(*(arguments[k] + h * d for k, d in zip(differentiated, directions, strict=True)))
                for h in (step, -step)
            ]
        return (np.asarray(ends[0]) - ends[1]) / (2 * step)

    def ours(*values):
        return loss(compiled, *values)

    def gradient(*values):
        parts = nbt.grad(ours, tuple(range(len(differentiated))))(
            *(nbt.asarray(x, device=device) for x in values)
        )
        return sum((part * d).sum() for part, d in zip(parts, directions, strict=True))

    directions = tuple(random.normal(size=arguments[k].shape) for k in differentiated)
    primals, tolerance = tuple(given[k] for k in differentiated), {"rtol": 2e-6, "atol": 2e-6}
    reverse = on_host(gradient(*primals))
    np.testing.assert_allclose(reverse, central(lambda *values: loss(function, *values)), **tolerance)
    if order > 1:
        value, forward = nbt.jvp(ours, primals, directions)
        np.testing.assert_allclose(
            on_host(value), loss(function, *(arguments[k] for k in differentiated)), rtol=1e-10, atol=1e-12
        )
        np.testing.assert_allclose(on_host(forward), reverse, rtol=1e-9, atol=1e-10)
        parts = nbt.grad(gradient, tuple(range(len(differentiated))))(*primals)
        second = sum((on_host(part) * d).sum() for part, d in zip(parts, directions, strict=True))
        np.testing.assert_allclose(second, central(lambda *values: on_host(gradient(*values))), **tolerance)
