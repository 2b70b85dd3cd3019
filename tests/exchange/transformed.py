"""Assertions that one call agrees on NumPy's arrays, on tracked tensors, and under `fuse` and `vmap`."""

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
    """Compare values and gradients under `fuse` and `vmap` with the eager ones, on two sets of values."""

    def value_and_gradient(x):
        return call(x), nbt.grad(lambda x: (call(x) ** 2).sum())(x)

    examples = nbt.asarray(np.stack([array, np.flip(array) * 1.25]))
    fused, batched = nbt.fuse(value_and_gradient, strict=True), nbt.vmap(value_and_gradient)(examples)
    for k, x in enumerate(examples):
        for eager, replayed, stacked in zip(value_and_gradient(x), fused(x), batched, strict=True):
            assert_close(replayed, eager)
            assert_close(stacked[k], eager)
