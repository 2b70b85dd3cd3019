"""Checks of a row of the sample table under `vmap`, and in forward mode."""

import warnings

import numpy as np
import pytest

import nbtensor as nbt
from tests.control.plain import PLAIN
from tests.fusion.replays import DEPEND_ON_VALUES, assert_alike, decides_shape
from tests.samples.row import Make, as_real_function

# The ops that `vmap` loops over in Python, with a warning: for real numbers, and for complex ones.
CALLED_FOR_EACH = ({"matrix_rank", "nearest"}, {"matrix_rank", "isin"})


def _examples(row, dtype, count):
    """Return, for each call of the row, `count` versions with different values."""
    makers = [Make(dtype, row.domain) for _ in range(count)]
    for seed, make in enumerate(makers):
        make.random = np.random.default_rng(seed)
    return zip(*map(row.calls, makers), strict=True)


def _of_arrays(row, call, places):
    """The op as a function of the arguments at `places`, which gives a list."""

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        found = row.function(*[given.get(k, a) for k, a in enumerate(call.arguments)], **call.options)
        return list(found) if isinstance(found, tuple) else [found]

    return function


def assert_row_batches(row, dtype, device):
    """Check `vmap` with a batch axis on all the row's arrays, and then on the second alone."""
    for calls in _examples(row, dtype, 3):
        places = [k for k, a in enumerate(calls[0].arguments) if isinstance(a, np.ndarray)]
        places = [k for k in places if not decides_shape(row, k, calls[0].arguments[k])]
        columns = [[call.arguments[k] for call in calls] for k in places]
        if not places or any(a.shape != column[0].shape for column in columns for a in column):
            continue
        function, stacks = _of_arrays(row, calls[0], places), [np.stack(column, -1) for column in columns]
        second = tuple(-1 if k == (len(places) > 1) else None for k in range(len(places)))
        for axes in dict.fromkeys([(-1,) * len(places), second]):
            given = [
                nbt.Tensor(x[..., 0] if axis is None else x, device=device)
                for x, axis in zip(stacks, axes, strict=True)
            ]
            if row.name in DEPEND_ON_VALUES:
                with pytest.raises(RuntimeError, match=r"vmap: .*(depends on values|needs a tensor's value)"):
                    nbt.vmap(function, axes)(*given)
                return
            with warnings.catch_warnings():
                if row.name in CALLED_FOR_EACH[dtype == "complex128"]:
                    warnings.filterwarnings("ignore", f"vmap: {row.name} is called from Python")
                assert_alike(nbt.vmap(function, axes)(*given), PLAIN.vmap(function, axes)(*given), 256)


def assert_row_pushes_forward(row, dtype, device):
    """Each tangent must agree with the gradient, which is checked by finite differences elsewhere."""
    is_traceable = row.name not in {*DEPEND_ON_VALUES, "dropout"}  # whose sample sets a seed
    for call in row.calls(Make(dtype, row.domain)):
        floats, arrays = as_real_function(row, call)
        primals = [nbt.Tensor(a, device=device) for a in arrays]
        tangents = [
            nbt.cos(nbt.arange(x.size, device=device) * 1.0 + k).reshape(x.shape)
            for k, x in enumerate(primals)
        ]
        values, pull_back = nbt.vjp(floats, *primals)
        cotangent = nbt.sin(nbt.arange(1.0, values.size + 1, device=device)).reshape(values.shape)
        expected = sum((g * x).sum() for g, x in zip(pull_back(cotangent), tangents, strict=True))
        for jvp in (nbt.jvp, nbt.fuse(nbt.jvp, strict=True))[: 1 + is_traceable]:
            assert_alike((jvp(floats, tuple(primals), tuple(tangents))[1] * cotangent).sum(), expected, 1e4)
