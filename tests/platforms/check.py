"""A check is a generator of pairs: our result, and NumPy's or SciPy's. A third item is a tolerance."""

import hashlib
import re

import numpy as np

import nbtensor as nbt
from nbtensor._runtime import native

CHECKS = {}


def check(*modules):
    """Register a check. By its end, kernels must have been loaded from modules or functions of these names.

    A kernel that an earlier check loaded counts too, so run a check alone to see that it reaches its own.
    """

    def register(pairs):
        def run():
            digest = hashlib.sha256()
            for ours, *expected in pairs():
                _compare(ours := np.asarray(ours), *expected)
                digest.update(ours.tobytes())
            loaded = "\n".join(native.loaded())
            missed = [name for name in modules if not re.search(rf"(?m)^[\w.]+\.{name}[.(]", loaded)]
            assert not missed, f"no kernel of {missed} was reached"
            return digest.hexdigest()

        CHECKS[pairs.__name__] = run
        return pairs

    return register


def _compare(ours, expected, tolerance=None):
    """By default, floats may differ by 32 units in the last place of the largest, or by 1 for halves."""
    expected = np.asarray(expected)
    assert ours.shape == expected.shape, f"the shape is {ours.shape}, not {expected.shape}"
    if ours.dtype.kind in "biu" or tolerance == 0:
        return np.testing.assert_array_equal(ours, expected)
    tolerance = tolerance or (32 if ours.itemsize > 2 else 1) * float(nbt.finfo(ours.dtype).eps)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(ours.astype(expected.dtype), expected, 0, tolerance * largest)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(stop, *shape, dtype=np.int64):
    return np.random.default_rng([stop, *shape]).integers(0, stop, shape).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def with_gradients(function, reference, *arrays):
    """Yield the pair for the value, and one for each input's directional derivative, by differences."""
    inputs, exact, step = [nbt.Tensor(x, requires_grad=True) for x in arrays], [*map(wide, arrays)], 1e-6
    found = function(*inputs)
    yield found.detach(), reference(*exact)
    weights = normal(*found.shape, dtype=found.dtype, seed=1)
    for k, grad in enumerate((found * weights).sum().gradient(*inputs)):
        # Biasing the direction toward the gradient keeps the derivative from cancelling to zero.
        direction = normal(*grad.shape, seed=2) + np.sign(wide(grad))
        ends = [reference(*exact[:k], exact[k] + s * direction, *exact[k + 1 :]) for s in (step, -step)]
        yield (wide(grad) * direction).sum(), ((ends[0] - ends[1]) * weights).sum() / (2 * step), 1e-5
