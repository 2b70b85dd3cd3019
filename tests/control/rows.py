"""Checks of a row of the sample table under `vmap`, and in forward mode."""

import numpy as np
import pytest

import nbtensor as nbt
from tests.control.plain import PLAIN
from tests.fusion.replays import DECIDED_BY_INTEGERS, DEPEND_ON_VALUES, assert_alike
from tests.samples.row import Make


def _examples(row, dtype, count):
    """For each call of the row, so many with other values."""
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
    """With an axis of examples on all its arrays, and then on the last alone."""
    for calls in _examples(row, dtype, 3):
        is_decided = row.name.startswith(DECIDED_BY_INTEGERS)
        places = [
            k
            for k, a in enumerate(calls[0].arguments)
            if isinstance(a, np.ndarray)
            and not (is_decided and a.dtype.kind in "biu" and (k or row.name[0] in "bo"))
        ]
        function = _of_arrays(row, calls[0], places)
        stacks = [
            nbt.Tensor(np.stack([call.arguments[k] for call in calls], -1), device=device) for k in places
        ]
        for shared in {0, len(places) - 1} if places else ():
            axes = (*[None] * shared, *[-1] * (len(places) - shared))
            given = [x[..., 0] if axis is None else x for x, axis in zip(stacks, axes, strict=True)]
            if row.name in DEPEND_ON_VALUES:
                with pytest.raises(TypeError, match=row.name):
                    nbt.vmap(function, axes)(*given)
            else:
                assert_alike(nbt.vmap(function, axes)(*given), PLAIN.vmap(function, axes)(*given), 256)


def assert_row_pushes_forward(row, device):
    """Each tangent must agree with the gradient, which is checked by finite differences elsewhere."""
    for call, other in _examples(row, "float64", 2):
        places = [
            k for k, a in enumerate(call.arguments) if isinstance(a, np.ndarray) and a.dtype.kind == "f"
        ]
        primals, tangents = (
            [nbt.Tensor(x.arguments[k], device=device) for k in places] for x in (call, other)
        )
        tangents = [nbt.cos(nbt.nan_to_num(x, posinf=1, neginf=2)) for x in tangents]

        def floats(*tensors, function=_of_arrays(row, call, places)):  # noqa: B008
            return nbt.concat([x for x in function(*tensors) if x.dtype.kind == "f"], None)

        values, pull_back = nbt.vjp(floats, *primals)
        cotangent = nbt.sin(nbt.arange(1.0, values.size + 1, device=device))
        expected = sum((g * x).sum() for g, x in zip(pull_back(cotangent), tangents, strict=True))
        for jvp in (nbt.jvp, nbt.fuse(nbt.jvp, strict=True)):
            assert_alike((jvp(floats, tuple(primals), tuple(tangents))[1] * cotangent).sum(), expected, 1e4)
