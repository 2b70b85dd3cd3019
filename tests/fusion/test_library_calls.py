"""The library's own kernels, LAPACK and the FFT within a replay, where no Python comes between them."""

import concurrent.futures

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import fft, linalg, quant
from nbtensor._ops import solvers
from nbtensor.nn import functional
from tests.fusion.replays import assert_alike


def normal(*shape, seed=0, dtype="float64"):
    return nbt.Tensor(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def positive_definite(x):
    return x @ x.mT + nbt.eye(x.shape[-2], dtype=x.dtype)


def with_gradient(function):
    return nbt.value_and_grad(lambda x: nbt.sin(function(x)).sum())


def other_solvers(x):
    square, right = positive_definite(x), x[..., :2]
    found = linalg.lu_solve(linalg.lu_factor(square), right) + linalg.lstsq(square, right).solution
    found += linalg.solve_banded((1, 1), square[..., :3, :] / 64 + nbt.eye(3, dtype=x.dtype)[:, 1:2], right)
    return found + linalg.expm(square / -4) @ right


def image_layers(x):
    hidden = functional.max_pool2d(functional.conv2d(x, x[:, :, :3, :3], padding=1), 2)
    return functional.avg_pool2d(hidden, 2)


def product_with(scheme, activations):
    weights = quant.quantize(normal(24, 64, seed=9), scheme)
    return lambda x: quant.linear(x, weights, activations=activations)


CASES = {
    "order": (lambda x: (nbt.sort(x, 0), nbt.argsort(x, descending=True), nbt.top_k(x.T, 3)), (30, 70)),
    "running": (lambda x: (x.cumsum(0), x.cumsum(1), nbt.cumulative_prod(x / 2, axis=1), x.prod(0)), (6, 9)),
    "long_running_sum": (lambda x: x.cumsum(0), (70_000,)),
    "search": (lambda x: nbt.searchsorted(nbt.sort(x), x * 2), (90,)),
    "solve": (with_gradient(lambda x: linalg.solve(positive_definite(x), x[0])), (3, 5, 5)),
    "broadcast_solve": (lambda x: linalg.solve(positive_definite(x)[:, :, None], x[:, None]), (2, 3, 4, 4)),
    "cholesky": (with_gradient(lambda x: linalg.cholesky(positive_definite(x))), (60, 70)),
    "large_factors": (
        with_gradient(lambda x: linalg.cho_solve(linalg.cho_factor(positive_definite(x)), x[0])),
        (100, 100),
    ),
    "other_solvers": (with_gradient(other_solvers), (2, 7, 7)),
    "determinants": (with_gradient(lambda x: linalg.det(x) + linalg.slogdet(x)[1]), (4, 3, 3)),
    "factors": (lambda x: (linalg.svd(x), linalg.qr(x), linalg.qr(x.T), linalg.qr(x, "complete")), (7, 4)),
    "eigenvalues": (lambda x: (linalg.eigh(x), linalg.eigvals(x), linalg.svdvals(x), linalg.inv(x)), (5, 5)),
    "complex_factors": (
        lambda x: (linalg.qr(z := x + 1j * x.T), linalg.slogdet(z), linalg.eigvalsh(z)),
        (4, 4),
    ),
    "filter": (lambda x: fft.irfft(fft.rfft(x, 21) * fft.rfft(x[0], 21).conj(), 21), (3, 16)),
    "spectrum": (lambda x: (abs(z := fft.fftn(x, norm="ortho")).sum(), fft.ifft(z, 5, 0).sum(1)), (6, 10)),
    "real_spectrum": (lambda x: fft.irfftn(fft.rfftn(x, norm="forward"), norm="forward"), (4, 3, 8)),
    "images": (with_gradient(image_layers), (2, 3, 12, 12)),
    "quantize": (lambda x: (quant.fake_quantize(x, "int8"), quant.quantize(x, "q4_0").codes), (5, 64)),
    "few_quantized_products": (product_with("nf4", "float"), (3, 64)),
    "few_integer_products": (product_with("q4_0", "int8"), (3, 64)),
    "many_quantized_products": (with_gradient(product_with("int8", "float")), (40, 64)),
    "many_integer_products": (product_with("int8", "int8"), (40, 64)),
    "large_rows": (with_gradient(lambda x: nbt.softmax(x, 1) + functional.layer_norm(x, (600,))), (500, 600)),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float32") for name in CASES), ("solve", "float64"), ("filter", "float64")]
)
def test_a_replay_needs_no_python(name, dtype):
    function, shape = CASES[name]
    fused = nbt.fuse(function, strict=True)
    for seed in range(2):
        x = normal(*shape, seed=seed, dtype=dtype)
        assert_alike(fused(x), function(x), 2048)
    assert [str(step) for step in nbt.explain(fused, x).steps if step.in_python] == []


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_matrices_that_are_not_finite_give_what_they_do_eagerly_and_the_program_goes_on(bad):
    def function(x):
        return linalg.inv(x) * 2, linalg.svdvals(x + 1) - 1, linalg.eigh(x)[0], nbt.sort(x)

    fused, x = nbt.fuse(function, strict=True), normal(3, 4, 4)
    poisoned = x.copy()
    poisoned[1, 0, 2] = bad
    for given in (x, poisoned, x):
        assert_alike(fused(given), function(given))


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (linalg.inv, 0.0, np.linalg.LinAlgError),
        (linalg.cholesky, -1.0, np.linalg.LinAlgError),
        (lambda x: linalg.solve_triangular(x, x[0]), 0.0, np.linalg.LinAlgError),
        (
            lambda x: linalg.solve_banded((0, 1), x.sum(0) * nbt.ones((2, 1)), x[0]),
            0.0,
            np.linalg.LinAlgError,
        ),
        (lambda x: quant.quantize(x, "int8").codes, np.inf, ValueError),
    ],
)
def test_an_error_is_raised_before_the_callers_tensors_are_written(function, bad, error):
    def step(x, count):
        found = function(x)
        count += 1
        return found

    fused, count, x = nbt.fuse(step, strict=True), nbt.zeros(()), nbt.eye(3)
    fused(x, count)
    with pytest.raises(error):
        fused(nbt.where(x == 1, bad, x), count)
    assert_alike(fused(x, count), function(x))
    assert count.item() == 2


def test_a_replay_checks_a_large_cholesky_factor():
    fused, x = nbt.fuse(linalg.cholesky, strict=True), nbt.eye(100)
    assert_alike(fused(4 * x), 2 * x)
    assert nbt.isnan(fused(x / 0)).all()
    with pytest.raises(np.linalg.LinAlgError, match="cholesky"):
        fused(-x)


def test_a_solve_that_reuses_its_factors_replays_and_batches(monkeypatch):
    monkeypatch.setattr(solvers, "LU_REUSE_ROWS", 1)
    function = with_gradient(lambda x: linalg.solve(positive_definite(x), x[0]))
    x = normal(2, 3, 5, 5, dtype="float32")
    fused = nbt.fuse(nbt.vmap(function), strict=True)
    assert_alike([part[1] for part in fused(x)], function(x[1]), 2048)
    assert not any(step.in_python for step in nbt.explain(fused, x).steps)


def test_tiny_triangular_systems_in_a_loop_are_scalar_code():
    def total(x, steps):
        def step(z, y):
            return linalg.cho_solve((linalg.cholesky(positive_definite(x * z)), True), y), None

        return nbt.scan(step, x[0], steps)[0].sum()

    found = nbt.explain(nbt.fuse(nbt.grad(total), strict=True), normal(2, 2), normal(5, 2))
    assert [bool(step.source) for step in found.steps if step.loop] == [True, True]


def test_the_gradient_of_a_singular_determinant_takes_the_fallback_path():
    fused = nbt.fuse(nbt.grad(linalg.det), strict=True)
    for x in (nbt.eye(2) * 3, nbt.Tensor([[1.0, 2.0], [2.0, 4.0]])):
        assert_alike(fused(x), nbt.grad(linalg.det)(x))


def test_threads_share_recorded_kernels_and_the_pool_may_grow():
    nbt.set_num_threads(1)
    fused = nbt.fuse(lambda x: (nbt.argsort(x), nbt.top_k(x, 5).values.cumsum(1)), strict=True)
    inputs = [normal(200, 300, seed=seed) for seed in range(6)]
    expected = [*map(fused, inputs)]
    nbt.set_num_threads(4)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert_alike([*pool.map(fused, inputs * 4)], expected * 4, 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [2, 3, 8, 13, 25, 48, 97])
def test_a_narrow_matrix_times_a_vector(width, dtype):
    def products(x, w, g):
        every_other = nbt.stack([g, g], axis=1)[:, 0]
        return x @ w, g @ x, w @ x.T, x.T @ g, x[::-2, 1:] @ w[1:], every_other @ x, x @ w[::-1]

    fused = nbt.fuse(products, strict=True)
    x, w, g = normal(601, width, dtype=dtype), normal(width, dtype=dtype), normal(601, dtype=dtype)
    assert_alike(fused(x, w, g), products(x, w, g))
    for column in range(width):  # some are read twice, and must count once
        x[column, column] = np.inf
    with np.errstate(invalid="ignore"):
        for ours, theirs in zip(fused(x, w, g), products(x, w, g), strict=True):
            np.testing.assert_array_equal(ours.numpy() == np.inf, theirs.numpy() == np.inf)
            np.testing.assert_array_equal(np.isfinite(ours.numpy()), np.isfinite(theirs.numpy()))
