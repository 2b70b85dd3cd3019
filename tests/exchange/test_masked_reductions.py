"""`where` and `initial`, through NumPy's functions, our own, and the methods."""

import warnings

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_close, assert_same, tracked
from tests.exchange.transformed import assert_as_numpy, assert_transforms

X = np.random.default_rng(0).uniform(0.5, 2, (3, 4))
MASK = np.array([[1, 0, 1, 1], [0, 1, 1, 1], [1, 1, 1, 0]], bool)
WITH_INITIAL = ["sum", "prod", "max", "min", "nansum", "nanprod", "nanmax", "nanmin"]
MOMENTS = ["mean", "var", "std", "nanmean", "nanvar", "nanstd"]


def options_of(name):
    return {"initial": 1.25} if name in WITH_INITIAL else {"ddof": 1} if name[-3:] in ("var", "std") else {}


@pytest.mark.parametrize("name", [*WITH_INITIAL, *MOMENTS, "any", "all"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
def test_values_and_dtypes_are_numpys(name, dtype):
    array = (X * 3 - 2).astype(int).astype(dtype)
    for options in [{"where": MASK}, {"axis": 1, "where": MASK[0], "keepdims": True}, {"axis": 0}]:
        options |= options_of(name)
        expected = getattr(np, name)(array, **options)
        assert_close(getattr(nbt, name)(array, **options), expected)
        if hasattr(np.ndarray, name):
            assert_close(getattr(nbt.asarray(array), name)(**options), expected)


@pytest.mark.parametrize("name", WITH_INITIAL + MOMENTS)
def test_what_is_masked_out_reaches_neither_value_nor_gradient(name):
    def call(x):
        return getattr(np, name)(x, 1, where=MASK, **options_of(name))

    assert_as_numpy(call, X)
    clean, corrupted = tracked(X), tracked(np.where(MASK, X, [np.nan, np.inf, 0, -np.inf]))
    assert_same(call(corrupted), call(clean))
    assert_same(call(corrupted).sum().gradient(corrupted)[0], call(clean).sum().gradient(clean)[0])


@pytest.mark.parametrize("name", WITH_INITIAL + MOMENTS)
def test_a_slice_that_is_fully_masked_has_no_gradient(name):
    for array, mask in [(X, [[False], [True], [True]]), (X[:, :0], True)]:
        with warnings.catch_warnings(action="ignore"):
            expected = getattr(np, name)(array, 1, where=mask, **options_of(name))
        found = getattr(nbt, name)(x := tracked(array), 1, where=mask, **options_of(name))
        assert_close(found, expected)
        assert not found.sum().gradient(x)[0][0].any()


def test_masks_fuse_and_batch():
    def call(x):
        kept = x > 0.8
        return x.max(1, initial=1, where=kept) + x.std(where=kept) + np.nansum(x, 1, where=kept)

    assert_transforms(call, X)


def test_initial_may_be_tracked_or_nan():
    start = tracked(3.0)
    assert nbt.max([[1.0], [5]], 1, initial=start).sum().gradient(start)[0].item() == 1
    assert_same(nbt.nanmax([[1.0], [5]], 1, initial=np.nan, where=[[True], [False]]), [1, np.nan])


def test_complex_numbers_have_a_real_variance():
    z = X + 1j * X[::-1]
    assert_close(nbt.var(z, 1, where=MASK), np.var(z, 1, where=MASK))


def test_options_may_be_given_by_position():
    x, out = nbt.asarray(X), nbt.zeros((1, 4))
    assert x.sum(0, None, out, True, 2, MASK) is out
    assert_close(out, X.sum(0, None, None, True, 2, MASK))
    assert_close(x.std(0, np.float32, None, 1), X.std(0, np.float32, None, 1))


@pytest.mark.parametrize(
    ("error", "match", "call"),
    [
        (ValueError, "max: where needs initial", lambda: nbt.max(X, where=MASK)),
        (ValueError, "nanmin: where needs initial", lambda: nbt.nanmin(X, where=MASK)),
        (TypeError, "sum: where must be bools", lambda: nbt.sum(X, where=X)),
        (ValueError, "mean: cannot broadcast", lambda: nbt.mean(X[0], where=MASK)),
        (ValueError, "prod: initial must be one number", lambda: nbt.prod(X, 0, initial=X[0])),
    ],
)
def test_bad_options_are_refused(error, match, call):
    with pytest.raises(error, match=match):
        call()
