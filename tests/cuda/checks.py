"""Running one function on the CPU and on the GPU."""

import numpy as np

import nbtensor as nbt


def dense(a):
    return nbt.asarray(a, device="cuda")


def transposed(a):
    return dense(a.T).T


def spaced(a):
    """A view with negative strides and gaps."""
    view = nbt.zeros([2 * size for size in a.shape], a.dtype, device="cuda")[
        *[slice(None, None, -2)] * a.ndim, ...
    ]
    view[...] = a
    return view


def shifted(a):
    """A view that is contiguous, but not aligned for vector loads."""
    view = nbt.zeros(a.size + 1, a.dtype, device="cuda")[1:].reshape(a.shape)
    view[...] = a
    return view


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def fetched(result):
    """Check that a result is on the GPU, and return it as a NumPy array."""
    if not isinstance(result, nbt.Tensor):
        return np.asarray(result)
    assert result.device == "cuda"
    return result.to("cpu").numpy()


def assert_agrees(ours, theirs, ulps=0, scale=1):
    """With no `ulps`, require identical bits.

    Otherwise floats may differ by `ulps` of their size or of `scale`.
    """
    for got, expected in zip(as_tuple(ours), as_tuple(theirs), strict=True):
        got, expected = fetched(got), np.asarray(expected)
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if ulps and expected.dtype.kind in "fVc":
            tolerance = ulps * nbt.finfo(expected.dtype).eps
            np.testing.assert_allclose(
                got.astype(complex), expected.astype(complex), tolerance, tolerance * scale
            )
        else:
            bits = f"u{min(8, got.itemsize)}"
            np.testing.assert_array_equal(*(np.ascontiguousarray(a).view(bits) for a in (got, expected)))


def assert_as_on_cpu(function, *arrays, ulps=0, scale=1, layout=dense):
    expected = function(*(nbt.Tensor(a) for a in arrays))
    assert_agrees(function(*map(layout, arrays)), expected, ulps, scale)


def sample(dtype, *shape, seed=0):
    """Normal floats, or integers from the whole range."""
    random, dtype = np.random.default_rng(seed), nbt.result_type(dtype)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = random.normal(size=shape)
    if dtype.kind == "c":
        values = values + 1j * random.normal(size=shape)
    return np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)


class Interface:
    """Another library's array, which has the CUDA array interface and nothing else."""

    def __init__(self, address, shape, typestr, owner, read_only=False, **fields):
        self.owner = owner
        self.__cuda_array_interface__ = {
            "data": (address, read_only),
            "shape": shape,
            "typestr": typestr,
            "version": 3,
        } | fields
