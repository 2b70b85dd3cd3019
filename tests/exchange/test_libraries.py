"""Tensors go into other libraries, and come out as tensors."""

import numpy as np
import pytest
import xarray
from einops import array_api as einops

import nbtensor as nbt
from tests.checks import assert_close, assert_same, run_python, tracked

DATA = np.random.default_rng(0).normal(size=(30, 4))

# SciPy reads SCIPY_ARRAY_API once, as it is imported.
PRELUDE = """
        data = np.random.default_rng(0).normal(size=(30, 4))

        def compare(call):
            ours, theirs = call(nbt.asarray(data)), call(data)
            assert isinstance(ours, nbt.Tensor), type(ours)
            np.testing.assert_allclose(ours.numpy(), theirs, atol=1e-9)
"""


def test_scipy_returns_tensors_with_the_values_it_gives_for_arrays():
    code = """
        from scipy import fft, integrate, special, stats
        from scipy.cluster import vq

        compare(lambda x: special.logsumexp(x, axis=0))
        compare(special.erf)
        compare(lambda x: special.softmax(x, axis=1))
        compare(fft.rfft)
        compare(stats.zscore)
        compare(stats.skew)
        compare(lambda x: stats.ttest_ind(x[:, 0], x[:, 1]).pvalue)
        compare(integrate.trapezoid)
        compare(vq.whiten)
        print("done")
    """
    assert run_python(PRELUDE + code, SCIPY_ARRAY_API=1) == "done"


def test_scikit_learn_returns_tensors_with_the_values_it_gives_for_arrays():
    code = """
        import sklearn
        from sklearn.decomposition import PCA
        from sklearn.linear_model import Ridge

        sklearn.set_config(array_api_dispatch=True)
        compare(lambda x: PCA(2, svd_solver="full").fit_transform(x))
        compare(lambda x: PCA(2, svd_solver="covariance_eigh").fit(x).components_)
        compare(lambda x: Ridge(solver="svd").fit(x[:, 1:], x[:, 0]).predict(x[:, 1:]))
        print("done")
    """
    assert run_python(PRELUDE + code, SCIPY_ARRAY_API=1) == "done"


@pytest.mark.parametrize(
    "call",
    [
        lambda a: np.exp(a) + a.isel(x=0),
        lambda a: a.where(a > 0).mean("t"),
        lambda a: a.sum("x") + a.std("x") + a.var("x", ddof=1) + a.max("x") + a.median("x"),
        lambda a: a.mean("t", skipna=False) + a.std("t", skipna=False),
        lambda a: a.cumsum("t") + a.cumsum("x", skipna=False),
        lambda a: a.weighted(xarray.DataArray([1, 2, 3, 4], dims="x")).mean("x"),
        lambda a: a.groupby(a.t % 3).mean(),
        lambda a: a.transpose().sel(t=[3, 1]),
        lambda a: xarray.concat([a, a], "t"),
        lambda a: a.shift(t=1).fillna(0),
        lambda a: a.dot(a.isel(t=0, drop=True)),
    ],
)
def test_xarray_keeps_its_data_a_tracked_tensor(call):
    ours, theirs = (
        call(xarray.DataArray(data, {"t": range(30)}, ("t", "x"))) for data in (tracked(DATA), DATA)
    )
    assert isinstance(ours.data, nbt.Tensor) and ours.data.requires_grad
    assert_close(ours.data, theirs.data)


def test_einops_rearranges_and_reduces_with_gradients():
    x = tracked(DATA)
    pooled = einops.reduce(einops.rearrange(x, "(a b) c -> c a b", b=5), "c a b -> a c", "mean")
    assert_close(pooled, DATA.reshape(6, 5, 4).mean(1))
    assert_same(einops.repeat(pooled, "a c -> a c 5").sum().gradient(x)[0], np.ones((30, 4)))
