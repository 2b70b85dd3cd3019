"""What goes to cuBLAS, cuSOLVER and cuFFT."""

import itertools

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.cuda import memory
from nbtensor._runtime.cuda import discovery
from tests.cuda.checks import (
    as_tuple,
    assert_agrees,
    assert_as_on_cpu,
    dense,
    fetched,
    sample,
    shifted,
    spaced,
    transposed,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "bfloat16", "float32", "float64", "complex64"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((30, 20), (20, 7)),
        ((1, 20), (20, 1)),
        ((30, 1), (1, 7)),
        ((3, 5, 20), (20, 7)),
        ((5, 20), (3, 20, 7)),
        ((2, 1, 5, 4), (3, 4, 6)),
        ((3, 0), (0, 2)),
    ],
)
def test_products_in_every_layout(dtype, shapes):
    a, b = (sample(dtype, *shape, seed=k) for k, shape in enumerate(shapes))
    for left, right in itertools.product(
        (dense, transposed, spaced, lambda a: dense(np.repeat(a, 2, -2))[..., ::2, :]), repeat=2
    ):
        assert_agrees(left(a) @ right(b), nbt.matmul(a, b), ulps=1 if a.itemsize == 2 else 16, scale=4)


def test_half_weights_are_widened_in_parts(sizes):
    sizes(upcast_elements=40)
    x, w, bias = sample("float32", 3, 8), sample("float16", 13, 8), sample("float32", 13)
    found = nbt.nn.functional.linear(*map(dense, (x, w, bias)))
    assert_agrees(found, nbt.nn.functional.linear(x, w, bias), ulps=16, scale=4)


def test_float32_products_are_not_rounded_to_tf32():
    a = np.full((256, 256), 1 + 2.0**-15, np.float32)
    assert_agrees(dense(a) @ nbt.eye(256, dtype=nbt.float32, device="cuda"), a)


@pytest.mark.parametrize("shape", [(5, 5), (2, 6, 4), (3, 7)])
def test_factors_multiply_back(shape):
    a = sample("float64", *shape)
    x = dense(a)
    (q, r), (u, s, vh), (values, vectors) = (
        nbt.linalg.qr(x),
        nbt.linalg.svd(x, False),
        nbt.linalg.eigh(x @ x.mT),
    )
    assert_agrees((q @ r, u * s[..., None, :] @ vh), (a, a), ulps=200)
    assert_agrees(vectors * values[..., None, :] @ vectors.mT, a @ a.mT, ulps=1000)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", ["cholesky", "eigh", "eigvalsh"])
def test_cusolver_gets_the_hermitian_matrix_of_the_lower_triangle(name, dtype, monkeypatch):
    def recording(module, name, arrays, options):
        given.append(memory.download(arrays[0]))
        return call(module, name, arrays, options)

    a = sample(dtype, 2, 4, 4) + 9 * np.eye(4)
    given, call = [], discovery.gpu_for("cuda").call
    monkeypatch.setattr(discovery.gpu_for("cuda"), "call", recording)
    assert_as_on_cpu(lambda a: as_tuple(getattr(nbt.linalg, name)(a))[0], a, ulps=64, layout=spaced)
    np.testing.assert_array_equal(given, [np.tril(a, -1) + np.tril(a, -1).mT.conj() + a.real * np.eye(4)])
    if dtype == "complex128":
        a[0, 1, 1] = complex(9, np.inf)
        assert_as_on_cpu(lambda a: as_tuple(getattr(nbt.linalg, name)(a))[0], a, ulps=64, layout=spaced)


def test_products_go_on_after_the_handle_is_freed():
    product, a = nbt.fuse(lambda a: a @ a + 1, strict=True), sample("float64", 40, 40)
    for _ in range(3):
        assert_agrees((product(dense(a)), dense(a) @ a), (a @ a + 1, a @ a), ulps=64, scale=8)
        nbt.empty_cache()


def test_a_singular_matrix_raises():
    with pytest.raises(np.linalg.LinAlgError, match="inv: a matrix is singular"):
        nbt.linalg.inv(nbt.zeros((3, 3), device="cuda"))


@pytest.mark.parametrize("counts", [(0, 0), (1, 2), (7, 1)])
def test_banded_systems_pivot_and_share_their_matrix(counts):
    def solution_and_gradient(bands, b):
        found = nbt.linalg.solve_banded(counts, bands.requires_grad_(), b)
        return found.detach(), *found.sum().gradient(bands)

    for stack in ((), (2, 1)):
        bands, b = sample("float64", *stack, sum(counts) + 1, 6), sample("float64", 3, 6, 2, seed=1)
        assert_as_on_cpu(solution_and_gradient, bands, b, ulps=1e5)


def test_empty_systems():
    a, b = dense(np.ones((0, 2, 2))), dense(np.ones(2))
    solvers = nbt.linalg.solve_triangular, lambda a, b: nbt.linalg.solve_banded((1, 0), a, b)
    for solve in (*solvers, lambda a, b: nbt.linalg.lu_solve(nbt.linalg.lu_factor(a), b)):
        assert solve(a, b).shape == (0, 2)


def test_lu_factors_of_a_matrix_that_is_not_finite():
    assert_as_on_cpu(nbt.linalg.lu_factor, np.array([np.diag([np.inf, 1]), [[1, 2], [4, 4]]]))


def test_singular_values_of_a_matrix_that_is_not_finite():
    x = sample("float64", 3, 2, 2)
    x[0, 0, 0], x[1, 0, 0] = np.nan, np.inf
    assert_as_on_cpu(nbt.linalg.svdvals, x, ulps=32)


def test_a_filter_through_the_spectrum():
    assert_as_on_cpu(
        lambda x, y: nbt.fft.irfft(nbt.fft.rfft(x) * nbt.fft.rfft(y).conj()),
        sample("float32", 3, 64),
        sample("float32", 64, seed=1),
        ulps=256,
    )


@pytest.mark.parametrize("layout", [shifted, transposed])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_signals_are_cut_padded_and_aligned(name, layout):
    x = sample("float32" if name in ("rfft", "ihfft") else "complex64", 3, 6)
    for n, axis in itertools.product((None, 1, 2, 5, 14), (0, 1)):
        assert_as_on_cpu(lambda x: getattr(nbt.fft, name)(x, n, axis, "ortho"), x, ulps=16, layout=layout)  # noqa: B023
    assert_as_on_cpu(getattr(nbt.fft, name), x[:0])


@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
def test_lengths_go_with_axes_in_any_order(name):
    function, x = getattr(nbt.fft, name), sample("float64", 3, 4, 5)
    for s, axes in ((None, (2, 0)), ((7, -1), (2, 0)), ((-1, 2, 9), None), ((3,), (1,))):
        assert_agrees(
            function(dense(x), s, axes, "forward"), function(x, s, axes, "forward"), ulps=16, scale=8
        )
    for options in ({"s": (0, 2)}, {"s": (2,), "axes": (0, 1)}, {"norm": "none"}):
        with pytest.raises(ValueError, match=name):
            function(dense(x), **options)


@pytest.mark.parametrize("name", ["cholesky", "det", "eigvalsh", "inv", "qr", "slogdet", "solve", "svd"])
def test_matrices_that_are_not_finite_give_nan(name):
    x = np.tile(np.diag([1.0, 2, 3]), (4, 1, 1))
    x[0, 0, 0], x[1, 1, 1], x[2, 0, 2] = np.nan, np.inf, np.nan
    right = [np.ones((2, 1, 3, 2))] * (name == "solve")
    found, expected = (as_tuple(getattr(nbt.linalg, name)(a, *right)) for a in (dense(x), x))
    for ours, theirs in zip(found, expected, strict=True):
        assert np.isnan(fetched(ours)).any()
        assert_agrees(abs(ours), abs(theirs), ulps=32)


def test_the_rank_of_a_matrix_with_nan_raises():
    with pytest.raises(np.linalg.LinAlgError, match="matrix_rank"):
        nbt.linalg.matrix_rank(dense(np.diag([np.nan, 0, 0])))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_attention_hides_masked_keys_and_values(bad):
    def attend(*inputs):
        inputs = [x.requires_grad_() for x in inputs]
        out = nbt.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)[:, :4]
        return out.detach(), *out.sum().gradient(*inputs)

    q, k, v = sample("float32", 3, 2, 5, 4)
    expected = attend(*map(nbt.Tensor, (q, k, v)))
    k[:, 4] = v[:, 4] = bad
    assert_agrees(attend(*map(dense, (q, k, v))), expected, ulps=32)
