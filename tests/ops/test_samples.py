"""What holds for every row of the sample table."""

import inspect

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_close, assert_gradients
from tests.samples import TABLE
from tests.samples.row import Make, as_real_function

NOT_OPS = {"no_grad", "empty_cache", "get_num_threads", "set_num_threads", "load", "save"}
NOT_OPS |= {"grad", "value_and_grad", "jacobian", "hessian", "vjp", "jvp", "fuse", "elementwise", "explain"}
NOT_OPS |= {"scan", "while_loop", "cond", "vmap", "njit", "prange"}
NOT_OPS |= {
    "is_shared",
    "to_shared",
    "broadcast_shapes",
    "can_cast",
    "finfo",
    "iinfo",
    "isdtype",
    "result_type",
}
COMPOSITE = {"einsum", "cross", "matrix_power", "diff", "trapezoid", "linear"}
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
        getattr(module, name).__name__
        for module in (nbt, nbt.linalg, nbt.fft, nbt.nn.functional, nbt.ragged, nbt.special)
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
                assert_close(nbt.asarray(ours), theirs)


@rows(lambda row: row.halves and "float32" in row.dtypes)
@pytest.mark.parametrize(
    ("path", "half"),
    [("small", "float16"), ("small", "bfloat16"), ("parallel", "float16")],
    indirect=["path"],
)
def test_halves_give_the_float32_result_rounded(row, half, path):
    dtype = getattr(nbt, half)
    for call in row.calls(Make(dtype, row.domain)):
        widened = run(row, call, lambda a: a.astype(np.float32) if a.dtype == dtype else a.copy())
        for ours, wide in zip(as_tuple(run(row, call, spaced)), as_tuple(widened), strict=True):
            ours, wide = np.asarray(ours), np.asarray(wide)
            assert ours.dtype == (
                dtype if wide.dtype == np.float32 and ours.dtype.itemsize == 2 else wide.dtype
            )
            assert ours.dtype != np.float32 or np.float32 in call.arguments[1:]
            # Ops that are made of several round more than once.
            tolerance = 4 * nbt.finfo(dtype).eps if ours.dtype == dtype else 1e-6
            scale = np.abs(wide[np.isfinite(wide)]).max(initial=0) if row.name in COMPOSITE else 1e-3
            np.testing.assert_allclose(
                ours.astype(complex), wide.astype(complex), tolerance, tolerance * scale
            )


@rows(lambda row: "float64" in row.differentiated)
@pytest.mark.parametrize("path", ["small", "parallel"], indirect=True)
def test_derivatives_match_finite_differences(row, path):
    for call in row.calls(Make("float64", row.domain)):
        assert_gradients(*as_real_function(row, call), row.order)


@rows(lambda row: "complex128" in row.differentiated)
def test_derivatives_through_complex_numbers_match_finite_differences(row):
    for call in row.calls(Make("complex128", row.domain)):
        assert_gradients(*as_real_function(row, call), row.order)


@rows(lambda row: row.bad)
def test_bad_input_raises_and_names_the_op(row, path):
    for error, call in row.bad:
        with pytest.raises(error, match=row.name):
            run(row, call)
