"""Solvers and factorizations beyond their rows: options, layouts, sizes, and where derivatives end."""

import itertools

import mpmath
import numpy as np
import pytest
import scipy.linalg

import nbtensor as nbt
from nbtensor import linalg
from nbtensor._kernels.cpu import solvers as kernels
from nbtensor._kernels.cpu import tuning
from nbtensor._ops import solvers
from tests.checks import assert_close, assert_gradients, assert_same, guarded, run_python, tracked
from tests.samples.linalg import dominant, eigh_without_phases, for_each, svd_without_phases
from tests.samples.row import Call, Make, Row, as_real_function

PRECISIONS = pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
KINDS = pytest.mark.parametrize("dtype", ["float64", "complex128"])


def maker(dtype="float64"):
    return Make(dtype, (-1, 1))


def assert_derivatives(function, *arrays, order=2):
    assert_gradients(*as_real_function(Row(function, None, None), Call(*arrays)), order)


@PRECISIONS
def test_triangular_solves_with_every_option_read_only_their_triangle(dtype):
    make = maker(dtype)
    a, sides = dominant(make, 4, 4), (make(4), make(4, 3))
    for lower, trans, unit, b, order in itertools.product((False, True), "NTC", (False, True), sides, "CF"):
        is_read = np.tri(4, k=-unit, dtype=bool) if lower else np.tri(4, k=-unit, dtype=bool).T
        given, options = (
            np.where(is_read, a, np.nan).copy(order),
            {"lower": lower, "trans": trans, "unit_diagonal": unit},
        )
        assert_close(
            linalg.solve_triangular(given, b, **options), scipy.linalg.solve_triangular(a, b, **options)
        )


@pytest.mark.parametrize("stacks", [((), (3,)), ((3,), ()), ((2, 1), (3,)), ((1,), (2, 3))])
def test_leading_axes_broadcast(stacks, monkeypatch):
    monkeypatch.setattr(tuning, "task_size", 1)
    nbt.set_num_threads(3)
    make = maker()
    a, b = dominant(make, *stacks[0], 4, 4), make(*stacks[1], 4, 2)
    assert_close(linalg.solve_triangular(a, b), np.linalg.solve(np.triu(a), b))
    assert_close(linalg.lu_solve(linalg.lu_factor(a[..., ::-1, :]), b), np.linalg.solve(a[..., ::-1, :], b))
    for counts in ((1, 1), (0, 2)):
        expected = for_each(lambda ab, b, counts=counts: scipy.linalg.solve_banded(counts, ab, b), 2, 2)
        assert_close(linalg.solve_banded(counts, bands := a[..., :3, :] + 3, b), expected(bands, b), 512)


@pytest.mark.parametrize("at_end", [False, True])
def test_routines_stay_within_their_operands(at_end):
    a, b = dominant(maker(), 2, 5, 5), maker()(2, 5, 3)
    for side in (b, b[0, :, 0]):
        found = linalg.solve_triangular(guarded(a, at_end).mT, guarded(side, at_end))
        assert_close(found, np.linalg.solve(np.triu(a.mT), side))


@pytest.mark.parametrize(("stack", "size", "columns"), [((0,), 2, 1), ((), 0, 2), ((2,), 2, 0), ((2,), 1, 2)])
def test_empty_and_single_systems(stack, size, columns):
    a, b = tracked(np.broadcast_to(2 * np.eye(size), (*stack, size, size))), np.ones((*stack, size, columns))
    bands = linalg.diagonal(a)[..., None, :] * [[0], [1], [0]]
    for found in (
        linalg.solve_triangular(a, b),
        linalg.cho_solve(linalg.cho_factor(a), b),
        linalg.lu_solve(linalg.lu_factor(a), b),
        linalg.solve_banded((1, 1), bands, b),
        linalg.solve_banded((0, 1), bands[..., :2, :], b),
        linalg.lstsq(a, b).solution,
        linalg.expm(a) @ b / (2 * np.e**2),
    ):
        assert_close(found.detach(), b / 2)
        assert found.sum().gradient(a)[0].shape == a.shape


@pytest.mark.parametrize(
    ("given", "expected"), [("int8", "float64"), ("float16", "float16"), ("float32", "float32")]
)
def test_the_dtype_of_a_result(given, expected):
    a, b = np.array([[2, 1], [1, 3]], given), np.ones(2, given)
    found = (
        linalg.solve_triangular(a, b),
        linalg.cho_solve(linalg.cho_factor(a), b),
        linalg.expm(a),
        linalg.cond(a),
    )
    found += (
        linalg.lu_solve(linalg.lu_factor(a), b),
        linalg.solve_banded((0, 1), a, b),
        *linalg.lstsq(a, b)[:2],
    )
    assert {x.dtype.name for x in found} == {expected}


@PRECISIONS
def test_lu_factors_go_to_and_from_scipy(dtype):
    a, b = np.roll(dominant(maker(dtype), 5, 5), 2, 0), maker(dtype)(5, 2)
    for trans in (0, 1, 2):
        expected = scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b, trans)
        assert_close(linalg.lu_solve(scipy.linalg.lu_factor(a), b, trans), expected)
        assert_close(
            nbt.asarray(scipy.linalg.lu_solve([x.numpy() for x in linalg.lu_factor(a)], b, trans)), expected
        )


def test_complex_lu_solves_have_derivatives():
    make = maker("complex128")
    assert_derivatives(
        lambda a, b: linalg.lu_solve(linalg.lu_factor(a), b, "C"), dominant(make, 3, 3)[::-1], make(3)
    )


@pytest.mark.parametrize(
    ("pivots", "error"),
    [([0, 2], IndexError), ([-1, 1], IndexError), ([1], ValueError), ([0.0, 1], ValueError)],
)
def test_bad_pivots_raise(pivots, error):
    with pytest.raises(error, match="lu_solve"):
        linalg.lu_solve((np.eye(2), pivots), [1, 2])


@pytest.mark.parametrize("solve", [linalg.cho_solve, linalg.lu_solve])
def test_a_factor_without_its_pair_raises(solve):
    with pytest.raises(TypeError, match=f"{solve.__name__}: .* must be a pair"):
        solve(nbt.eye(2), [1, 2])


def test_lu_factors_of_a_matrix_that_is_not_finite_are_nan():
    lu, _ = factors = linalg.lu_factor([np.diag([np.inf, 1]), np.eye(2)])
    assert nbt.isnan(lu[0]).all()
    assert_same(linalg.lu_solve(factors, [1, 2]), [[np.nan, np.nan], [1, 2]])


@KINDS
def test_the_gradients_of_a_large_solve_reuse_its_factors(dtype, monkeypatch):
    monkeypatch.setattr(solvers, "LU_REUSE_ROWS", 2)
    a, b = np.roll(dominant(maker(dtype), 2, 3, 3), 1, -2), maker(dtype)(3, 2)
    monkeypatch.setattr(np.linalg, "solve", None)
    assert_close(linalg.solve(tracked(a), b).detach(), np.linalg.inv(a) @ b)
    assert_derivatives(linalg.solve, a, b)
    loss = abs(linalg.solve(x := tracked(a), b)).sum()
    monkeypatch.setattr(kernels, "_lu_factor", None)
    assert nbt.isfinite(loss.gradient(x)[0]).all()


def test_a_large_tracked_solve_treats_bad_matrices_as_a_small_one_does(monkeypatch):
    monkeypatch.setattr(solvers, "LU_REUSE_ROWS", 1)
    monkeypatch.setattr(kernels, "SERIAL_LU", 1)
    with pytest.raises(np.linalg.LinAlgError, match="solve"):
        linalg.solve(tracked(np.ones((2, 2))), np.ones(2))
    assert nbt.isnan(linalg.solve(tracked(np.diag([np.inf, 1]), "float32"), nbt.ones(2, "float32"))).all()


@PRECISIONS
def test_large_cholesky_factors(dtype):
    x = dominant(maker(dtype), 3, *[tuning.recorded_lapack[1] + 1] * 2)
    x[1, 0, 5], x[2, 5, 0] = np.nan, np.inf
    found = linalg.cholesky(x)
    assert_close(found[:2], np.linalg.cholesky(x[:2]))
    assert nbt.isnan(found[2]).all()
    x[0, -1, -1] = -1
    with pytest.raises(np.linalg.LinAlgError, match=r"cholesky: .*not positive definite"):
        linalg.cholesky(x[:2])


def test_scipy_loads_on_first_use_and_its_threads_are_held_too():
    code = """
        from nbtensor._runtime import blas_threads
        import threadpoolctl
        def threads(_):
            return {x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"}
        before = blas_threads.with_one_thread(threads)
        nbt.linalg.cholesky([[1.0]])
        assert "scipy.linalg" not in sys.modules
        nbt.linalg.solve_triangular([[1.0]], [1.0])
        assert blas_threads.with_one_thread(threads) == before
    """
    run_python(code)


@KINDS
@pytest.mark.parametrize("counts", [(0, 0), (1, 1), (2, 0), (1, 2), (5, 6)])
def test_banded_solves_pivot_and_ignore_the_corners(counts, dtype):
    make, (below, above) = maker(dtype), counts
    rows = np.arange(-above, below + 1)[:, None] + np.arange(5)
    is_inside, bands, b = (rows >= 0) & (rows < 5), make(*rows.shape), make(5)
    dense = np.zeros((5, 5), dtype)
    dense[rows[is_inside], is_inside.nonzero()[1]] = bands[is_inside]
    given, full = tracked(np.where(is_inside, bands, np.nan)), tracked(dense)
    found, expected = linalg.solve_banded(counts, given, b), linalg.solve(full, b)
    assert_close(found.detach(), np.linalg.solve(dense, b), 1024)
    slope = abs(expected).sum().gradient(full)[0].numpy()[rows % 5, np.arange(5)]
    assert_close(abs(found).sum().gradient(given)[0], np.where(is_inside, slope, 0), 1024)


def test_tridiagonal_coefficients_may_come_by_equation():
    dl, d, du, b = maker()(4, 2, 5)
    assert_same(
        linalg.solve_tridiagonal(dl, d[0], du, b[0]),
        linalg.solve_tridiagonal(dl[:, 1:], d[0], du[:, :-1], b[0]),
    )


@KINDS
@pytest.mark.parametrize("shape", [(4, 2), (2, 4), (3, 3)])
def test_least_squares_of_each_shape(shape, dtype):
    a, b = maker(dtype)(*shape), maker(dtype)(shape[0], 3)[::-1]
    for ours, theirs in zip(linalg.lstsq(a, b), np.linalg.lstsq(a, b), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-11, 1e-13)
    assert_derivatives(lambda a, b: linalg.lstsq(a, b).solution, a, b, order=1)


def test_least_squares_at_less_than_full_rank():
    left, right, b = maker()(4, 2), maker()(2, 3), maker()(4)[::-1]
    solution, residuals, rank, _ = linalg.lstsq(left @ right, b)
    assert_close(solution, np.linalg.lstsq(left @ right, b)[0])
    assert_close(residuals, [np.sum((left @ right @ solution.numpy() - b) ** 2)])
    assert rank == 2 and linalg.lstsq(np.diag([1, 0.1]), [1, 1], 0.5).rank == 1
    assert_derivatives(lambda left, right: linalg.lstsq(left @ right, b, 1e-9).solution, left, right)


def test_least_squares_has_derivatives_where_singular_values_are_equal():
    assert_derivatives(lambda a, b: linalg.lstsq(a, b)[:2], np.eye(3, 2), np.arange(3.0))


@pytest.mark.parametrize(
    "a",
    [
        [[1, 1e8], [0, -1]],
        [[-49, 24], [-64, 31]],
        [[0, 40], [-40, 0]],
        [[-1e-9, 1e-9], [2e-9, -2e-9]],
        [[-300, 300], [1, -1]],
        [[0, 1e200], [0, 0]],
    ],
)
def test_the_exponential_of_a_hard_matrix(a):
    with mpmath.workdps(60):
        expected = np.array(mpmath.expm(mpmath.matrix(a)).tolist(), float)
    np.testing.assert_allclose(linalg.expm(a), expected, 5e-13)


def test_the_exponential_of_a_large_matrix():
    x = maker()(64, 64)
    np.testing.assert_allclose(linalg.expm(x), scipy.linalg.expm(x), 0, 1e-12)


def test_the_exponential_of_a_matrix_that_is_not_finite_is_nan():
    found = linalg.expm([np.diag([np.inf, 0]), np.diag([np.nan, 0]), np.zeros((2, 2))])
    assert nbt.isnan(found[:2]).all()
    assert_same(found[2], np.eye(2))


@pytest.mark.parametrize("p", [None, 2, -2, 1, -1, np.inf, -np.inf, "fro", "nuc"])
def test_condition_numbers(p):
    x = np.array([[[1, 2], [3, 5j]], [[1, 0], [0, 0]], [[0, 0], [0, 0]]])
    assert_close(linalg.cond(x, p), [np.linalg.cond(x[0], p), 0 if p == -2 else np.inf, np.inf])
    assert nbt.isnan(linalg.cond(np.diag([np.nan, 1]), p))


def test_multi_dot_takes_the_cheapest_order():
    column = nbt.broadcast_to(nbt.ones(()), (10**6, 1))  # another order would need terabytes
    assert_same(linalg.multi_dot([column.T, column, column.T, column, column.T, column[:, 0]]), [1e18])
    assert_same(linalg.multi_dot([[1, 2], [[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [3, 4]]), [11, 10])


@pytest.mark.parametrize(
    "vectors",
    [lambda x: linalg.eigh(x).eigenvectors, lambda x: linalg.svd(x).U, lambda x: linalg.svd(x).Vh],
)
def test_a_loss_that_depends_on_an_arbitrary_phase_has_no_gradient(vectors):
    x = dominant(maker("complex128"), 3, 3)
    for scale in (1e-9, 1e9):
        with pytest.raises(RuntimeError, match=r"(eigh|svd): the phase"):
            (vectors(z := tracked(x)).real.sum() * scale).gradient(z)
        (abs(vectors(z := tracked(x, "complex64"))).sum() * scale).gradient(z)
    assert_derivatives(lambda x: (vectors(x) * vectors(x).conj()).real, x)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (eigh_without_phases, (3, 3)),
        (svd_without_phases, (2, 2, 3)),
        (lambda x: (abs(linalg.svd(x).U[:, :2]),), (3, 2)),
        (linalg.slogdet, (2, 2)),
    ],
)
def test_tangents_of_complex_factors_in_a_trace(function, shape):
    x, direction = maker("complex128")(2, *shape)
    found = nbt.fuse(nbt.jvp, strict=True)(function, (nbt.Tensor(x),), (nbt.Tensor(direction),))[1]
    ends = [function(x + step * direction) for step in (1e-6, -1e-6)]
    for tangent, after, before in zip(found, *ends, strict=True):
        np.testing.assert_allclose(tangent, (after - before) / 2e-6, 1e-6, 1e-7)


def test_the_cofactors_of_a_singular_complex_matrix():
    assert_derivatives(linalg.det, np.array([[1, 2j], [1j, -2]]), order=1)


def test_eigenvalues_that_are_equal_have_first_derivatives():
    assert_close(nbt.grad(lambda x: linalg.eigvals(x).real.sum())(nbt.eye(3)), np.eye(3))


def test_a_defective_matrix_has_no_gradient_of_its_eigenvalues():
    with pytest.raises(np.linalg.LinAlgError, match="eig: a matrix has too few"):
        nbt.grad(lambda x: linalg.eigvals(x).real.sum())(np.array([[1.0, 1], [0, 1]]))


def test_the_gradient_of_qr_needs_full_rank():
    with pytest.raises(np.linalg.LinAlgError, match="qr"):
        nbt.grad(lambda x: linalg.qr(x).Q.sum())(np.diag([1.0, 0]))


def test_the_curvature_of_det_is_refused_only_where_rounding_would_decide_it():
    curvature = nbt.grad(lambda a: nbt.grad(nbt.linalg.det)(a)[0, 0])
    with pytest.raises(NotImplementedError, match="singular"):
        curvature(np.arange(1.0, 10).reshape(3, 3) / 10)
    np.testing.assert_allclose(curvature(np.diag([1.0, 1e-30, 2.0])), np.diag([0, 2, 1e-30]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a @ b @ b,
        lambda a, b: nbt.outer(b, b @ a),
        lambda a, b: linalg.solve(a, b) @ linalg.solve(a, a.T),
        lambda a, b: linalg.inv(a) * linalg.det(a) * b,
        lambda a, b: b @ linalg.cholesky(a),
        lambda a, b: linalg.solve_triangular(a, b, unit_diagonal=True),
        lambda a, b: linalg.solve_triangular(a, a * b, True, trans=1),
    ],
)
def test_small_gradients_are_the_same_with_and_without_a_graph(function, dtype):
    a = nbt.Tensor([[4.0, 1, -1], [2, 5, 0], [1, -2, 6]], dtype, requires_grad=True)
    b = nbt.Tensor([1.0, -2, 3], requires_grad=True)
    out = function(a, b)
    weights = nbt.arange(1, out.size + 1).reshape(out.shape)
    expected = out.gradient(a, b, gradient=weights, create_graph=True)
    out.backward(weights)
    for x, wanted in zip((a, b), expected, strict=True):
        assert x.grad.dtype == x.dtype
        np.testing.assert_allclose(x.grad.numpy(), wanted.detach().numpy(), rtol=1e-5, atol=1e-5)
