"""One call on NumPy's arrays, on tracked tensors, and under the transforms."""

import numpy as np

import nbtensor as nbt
from tests.checks import assert_close, assert_gradients, tracked


def assert_as_numpy(call, array):
    """Compare values with NumPy, and derivatives with finite differences in both modes, to second order."""
    expected = np.asarray(call(array))
    assert_close(call(tracked(array)), expected)
    if expected.dtype.kind == "f":
        assert_gradients(call, [array], 2)


def assert_transforms(call, array):
    """Values and gradients under `fuse` and `vmap` are the plain ones, for new values too."""

    def both(x):
        return call(x), nbt.grad(lambda x: (call(x) ** 2).sum())(x)

    examples = nbt.asarray(np.stack([array, np.flip(array) * 1.25]))
    fused, batched = nbt.fuse(both, strict=True), nbt.vmap(both)(examples)
    for k, x in enumerate(examples):
        for plain, replayed, stacked in zip(both(x), fused(x), batched, strict=True):
            assert_close(replayed, plain)
            assert_close(stacked[k], plain)
