"""A check is a generator that yields our result, the expected one, and optionally a tolerance.

The two must have the same shape and dtype, so round a reference that was computed in float64 with `single`.
"""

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
    """`tolerance` is relative to the largest expected value, and is 32 times the dtype's eps by default."""
    expected = np.asarray(expected)
    assert ours.shape == expected.shape, f"the shape is {ours.shape}, not {expected.shape}"
    assert ours.dtype == expected.dtype, f"the dtype is {ours.dtype}, not {expected.dtype}"
    if expected.dtype.kind in "biu" or tolerance == 0:
        return np.testing.assert_array_equal(ours, expected)
    tolerance = tolerance or 32 * float(np.finfo(expected.dtype).eps)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(ours, expected, 0, tolerance * largest)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(stop, *shape, dtype=np.int64):
    return np.random.default_rng([stop, *shape]).integers(0, stop, shape).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def single(x):
    """Round to float32, or to complex64."""
    return np.asarray(x).astype(np.complex64 if np.iscomplexobj(x) else np.float32)


def with_gradients(function, reference, *arrays):
    """Yield the value, and each input's directional derivative against central differences in float64."""
    inputs, exact, step = [nbt.Tensor(x, requires_grad=True) for x in arrays], [*map(wide, arrays)], 1e-6
    result = function(*inputs)
    yield result.detach(), np.asarray(reference(*exact), np.result_type(*arrays))
    weights = normal(*result.shape, dtype=result.dtype, seed=1)
    for k, grad in enumerate((result * weights).sum().gradient(*inputs)):
        assert (grad.shape, grad.dtype) == (arrays[k].shape, arrays[k].dtype)
        # Biasing the direction toward the gradient keeps the derivative from cancelling to zero.
        direction = normal(*grad.shape, seed=2) + np.sign(wide(grad))
        ends = [reference(*exact[:k], exact[k] + s * direction, *exact[k + 1 :]) for s in (step, -step)]
        yield (wide(grad) * direction).sum(), ((ends[0] - ends[1]) * weights).sum() / (2 * step), 1e-5
