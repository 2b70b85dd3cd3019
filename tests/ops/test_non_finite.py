"""Singular points of `pow`, and linear algebra on NaN and infinity."""

import itertools
import math

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_close, assert_same, tracked

MATRIX = np.diag([1.0, 2, 3])
BAD = pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
FUNCTIONS = {
    name: getattr(nbt.linalg, name)
    for name in ["cholesky", "det", "eigh", "eigvalsh", "inv", "pinv", "qr", "slogdet"]
} | {
    "solve": lambda x: nbt.linalg.solve(x, [1.0, 2, 3]),
    "inverse_power": lambda x: nbt.linalg.matrix_power(x, -2),
}


def parts(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("dtype", ["int64", "float32", "float64"])
def test_a_zero_base_gives_the_exponent_no_gradient(path, dtype):
    def total(p):
        return (nbt.Tensor([0, 2], dtype) ** p).sum()

    for p in (0.0, 0.5, 2.0):
        at = nbt.Tensor(p)
        assert_close(nbt.grad(total)(at), 2**p * math.log(2))
        assert_close(nbt.jvp(total, [at], [nbt.Tensor(1.0)])[1], 2**p * math.log(2))
        assert_close(nbt.hessian(total)(at), 2**p * math.log(2) ** 2)
    assert nbt.grad(total)(nbt.Tensor(-1.0)).item() == -math.inf


def test_the_hessian_of_pow_at_base_zero(path):
    assert_same(nbt.hessian(lambda v: v[0] ** v[1])(nbt.Tensor([0.0, 2.0])), [[2.0, 0], [0, 0]])


def test_fused_pow_at_base_and_exponent_zero():
    p = tracked([0.0, 0.0])
    assert_close(
        nbt.fuse(lambda x, p: (x**p).sum())(nbt.Tensor([0.0, 2]), p).gradient(p)[0], [0, math.log(2)]
    )


@BAD
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_its_stack(name, bad):
    for place, dtype in itertools.product([(0, 0), (2, 0), (2, 2)], [float, complex]):
        stack = np.array([MATRIX, MATRIX], dtype)
        stack[0][place] = bad
        clean, alone = (parts(FUNCTIONS[name](x)) for x in stack[::-1])
        for found, expected, single in zip(parts(FUNCTIONS[name](stack)), clean, alone, strict=True):
            assert nbt.isnan(found[0]).all() and nbt.isnan(single).all()
            assert_close(found[1], expected)


def test_a_right_side_may_add_leading_axes_to_a_matrix_with_nan():
    solution = nbt.linalg.solve(np.stack([np.diag([np.inf, 1]), np.eye(2)]), np.ones((3, 1, 2, 4)))
    assert nbt.isnan(solution[:, 0]).all() and (solution[:, 1] == 1).all()


@BAD
@pytest.mark.parametrize("name", ["cholesky", "eigh", "eigvalsh"])
def test_the_triangle_that_is_not_read_may_hold_anything(name, bad):
    x = MATRIX.copy()
    x[0, 2] = bad
    for found, expected in zip(parts(FUNCTIONS[name](x)), parts(FUNCTIONS[name](MATRIX)), strict=True):
        assert_same(found, expected)


@BAD
@pytest.mark.parametrize("name", ["matrix_rank", "eig", "eigvals"])
def test_some_functions_refuse_a_matrix_that_is_not_finite(name, bad):
    with pytest.raises(np.linalg.LinAlgError, match=name):
        getattr(nbt.linalg, name)(np.diag([bad, 0, 0]))


def test_a_traced_matrix_rank_checks_each_call():
    rank = nbt.fuse(lambda x: nbt.linalg.matrix_rank(2 * x))
    assert [rank(nbt.Tensor(np.diag([v, 1.0]))).item() for v in (1, 0)] == [2, 1]
    with pytest.raises(np.linalg.LinAlgError):
        rank(nbt.Tensor(np.diag([np.nan, 1.0])))
