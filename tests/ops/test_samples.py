"""What holds for every row of the sample table."""

import inspect

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_close, assert_gradients
from tests.samples import TABLE
from tests.samples.row import Make

NOT_OPS = {"no_grad", "empty_cache", "get_num_threads", "set_num_threads"}
NOT_OPS |= {"grad", "value_and_grad", "jacobian", "hessian", "vjp", "jvp"}
BY_DTYPE = [pytest.param(row, dtype, id=f"{row.name}-{dtype}") for row in TABLE for dtype in row.dtypes]


def rows(condition):
    return pytest.mark.parametrize("row", [row for row in TABLE if condition(row)], ids=lambda row: row.name)


def spaced(a):
    """The same values, backward and with gaps."""
    wide = np.zeros([2 * size for size in a.shape], a.dtype)[(*[slice(None, None, -2)] * a.ndim, ...)]
    wide[...] = a
    return wide


def read_only(a):
    a = a.copy()
    a.flags.writeable = False
    return a


LAYOUTS = [read_only, lambda a: a.copy("F"), spaced]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def run(row, call, layout=np.copy):
    arguments = [nbt.asarray(layout(a)) if isinstance(a, np.ndarray) else a for a in call.arguments]
    return row.function(*arguments, **call.options)


def test_every_public_op_has_a_row():
    public = {
        name
        for module in (nbt, nbt.linalg)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    assert public - NOT_OPS - {row.name for row in TABLE} == set()


@pytest.mark.parametrize(("row", "dtype"), BY_DTYPE)
def test_values_match_the_reference_in_every_layout(row, dtype, path):
    for call in row.calls(Make(dtype, row.domain)):
        with np.errstate(all="ignore"):
            expected = as_tuple(row.reference(*call.arguments, **call.options))
        for layout in LAYOUTS:
            for ours, theirs in zip(as_tuple(run(row, call, layout)), expected, strict=True):
                assert_close(ours, theirs)


@rows(lambda row: row.order)
@pytest.mark.parametrize("path", ["small", "parallel"], indirect=True)
def test_derivatives_match_finite_differences(row, path):
    for call in row.calls(Make("float64", row.domain)):
        places = [
            k for k, a in enumerate(call.arguments) if isinstance(a, np.ndarray) and a.dtype.kind == "f"
        ]

        def function(*inputs, call=call, places=places):
            given = dict(zip(places, inputs, strict=True))
            arguments = [given.get(k, a) for k, a in enumerate(call.arguments)]
            return as_tuple(row.function(*arguments, **call.options))[0]

        assert_gradients(function, [call.arguments[k] for k in places], row.order)


@rows(lambda row: row.bad)
def test_bad_input_raises_and_names_the_op(row, path):
    for error, call in row.bad:
        with pytest.raises(error, match=row.name):
            run(row, call)
