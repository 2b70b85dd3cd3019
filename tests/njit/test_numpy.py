"""Each NumPy function and form of indexing that `njit` supports, against NumPy."""

# ruff: noqa: E501

import math

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._frontend.typed import arithmetic, linalg_loops, numpy_loops
from nbtensor._frontend.typed.numpy_functions import NumPy
from nbtensor._njit import scalar_ops
from nbtensor._ops.elementwise import RECORDS
from tests.njit.checks import check, defined

RANDOM = np.random.default_rng(2)
ARGUMENTS = (
    *RANDOM.normal(size=(2, 6)), RANDOM.normal(size=(4, 6)), RANDOM.normal(size=(4, 4)),
    RANDOM.normal(size=(20, 30)), np.array([3, -1, 0, 3]), 2,
)  # fmt: skip

# The body of each function. Its arguments are two vectors, three matrices, indices and the integer 2.
CASES = {
    "slices": "return x[n:] * 1, x[-n::-n], x[9:], x[:-9], x[::n - 3], m[1:-1, n::n], m[..., None, n], x[-9:n], m[n][1:]",
    "picks": "return x[k], m[k], m[:, k], m[k, k], m[1, k], x[x > 0], m[m < 0], m[x[:4] > 0], np.take(m, k), x[k[:, None] + k % 2]",
    "picked writes": "x[k] = y[:4] ** 2\ny[k] += x[k]\nm[m > 0] = x[0]\ns[k, k] *= 2\nm[:, x > 0] = s[:, :1]\ny[y < 0] = y[y < 0] ** 2",
    "overlapping writes": "x[1:] = x[:-1] * y[1:]\ns += s.T\nm -= m[0]\ny[:] = y[::-1]\nm[0, :4] = s[:1]\nx[:2] = (y[0], 2)",
    "broadcasting": "return m * x, m[:, :n - 1] + x, m[:n - 1] * m, x[:, None] * y, np.where(m > 0, x, 2), np.clip(m, -0.5, y[0] + 2)",
    "ufuncs": "np.multiply(x, y, y)\nnp.exp(x, out=x)\nreturn np.fmax(x, y), np.sign(y) * np.degrees(x), x ** y, np.logical_or(x > 1, y > 0), np.round(m, 1), np.power(x, n)",
    "making": "return np.zeros((n, 2)) + x[0], np.ones(n, np.int32), np.full((2, n), x[1]), np.ones_like(m), np.full_like(x, y[0]), np.zeros_like(k), np.array([[x[0], 1], [2, y[1]]]), np.asarray(x) * 2",
    "empty": "a, b = np.empty((n, 6)), np.empty_like(x)\na.fill(x[0])\nb[:] = a[1] * y\nreturn b, np.copy(a), b.astype(np.int64), np.shape(a)[1], np.size(a), np.ndim(a)",
    "ranges": "return np.arange(n), np.arange(x[0], x[0] + 1.05, 0.5), np.linspace(x[0], y[0], 5), np.eye(3, 4, 1), np.identity(n), np.arange(5, -n, -n)",
    "joining": "return np.concatenate((m, s), 1), np.stack((x, y), 1), np.hstack((x, y[:n])), np.vstack((x, m)), np.column_stack((s, x[:4])), np.append(m, x[0])",
    "views": "return m.reshape(n, -1), m.reshape((n - 3, n)), m.T.flat[3],  np.reshape(x[::2], (3, 1)), m.T.ravel(), m.flatten(), np.transpose(m.reshape(2, 3, 4), (1, 2, 0)), np.swapaxes(m, 0, 1), np.expand_dims(x, 1), np.atleast_2d(x), np.atleast_1d(x[0]), np.ascontiguousarray(m.T)",
    "rearranging": "np.fill_diagonal(s, x[0])\nreturn np.flip(m), np.flipud(m), np.fliplr(m), np.roll(m, n), np.repeat(x, n), np.diag(x, -1), np.diag(m, 1), np.triu(m, 1), np.tril(m, -1), np.trace(m)",
    "reductions": "return m.sum(), m.sum(0), np.sum(m * x, axis=-1, keepdims=True), m.prod(0), m.max(), m.min(1), m.max(0), m.mean(0), (m > 1).any(0), np.all(m < 9), sum(x), max(y), k.sum(), k.sum(dtype=np.float32), m.reshape(2, 3, 4).sum((0, 2))",
    "statistics": "return m.var(), np.std(m, 0), np.ptp(x), np.average(x, weights=y * y), np.median(m), np.cov(m), np.corrcoef(m), np.cumsum(m), np.cumprod(x), np.diff(m), np.count_nonzero(k)",
    "counting": "return np.bincount(k + 1, x[:4]), np.bincount(k + 1), *np.histogram(big, 7), np.histogram(big, np.sort(x))[0], np.isclose(x, x + y * 1e-5)",
    "searching": "y.sort()\nreturn m.argmax(), np.argmin(x), np.argsort(big[0]), np.searchsorted(y, m), np.searchsorted(y, 0.0, 'right'), np.interp(m, y, x), np.interp(x[0], y, x), *np.nonzero(m > 0), np.where(x > 0)[0], np.flatnonzero(k)",
    "small products": "return x @ y, m @ x, x[:4] @ m, s @ m, np.dot(m.T, s), np.outer(x, y), np.inner(m, m), np.vdot(m, m), np.matmul(k, s), np.cross(x[:3], y[3:]), np.cross(m[:, :3], y[:3]), np.dot(x, 2.0)",
    "large products": "return big @ big.T, big.T @ big[:, 3], big[2] @ big.T, big[::2, ::2] @ big.T[::2], big[::-1] @ big[0, ::-1], big[:, :20] @ big[:, 5:], big[:, :0] @ big[:0]",
    "norms": "return np.linalg.norm(m), np.linalg.norm(x, 1), np.linalg.norm(m, axis=1), np.linalg.norm(x, np.inf), np.linalg.norm(x, 3)",
    "factorizations": "return np.linalg.cholesky(m @ m.T), np.linalg.solve(s, m), np.linalg.solve(s, x[:4]), np.linalg.inv(s), np.linalg.det(s), *np.linalg.slogdet(s)",
}  # fmt: skip


def function_of(lines):
    return defined("def f(x, y, m, s, big, k, n):\n    " + lines.replace("\n", "\n    ") + "\n")


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    check(function_of(CASES[name]), *ARGUMENTS)


def test_products_have_second_derivatives():
    check(
        function_of("for _ in range(n):\n    big[:] = np.tanh(big @ big.T @ big / 50)"), *ARGUMENTS, order=2
    )


def test_each_function_has_a_case():
    names = {name[3:] for name in vars(NumPy) if name.startswith("np_")}
    names |= {*numpy_loops.__all__, *linalg_loops.__all__}
    assert {name for name in names if f".{name}(" not in "".join(CASES.values())} == set()


def test_each_elementwise_op_is_found_by_its_name():
    names = {name for name in RECORDS if name in vars(nbt)} - {"min", "max"} | arithmetic._KNOWN
    assert [name for name in names if scalar_ops.BY_NAME.get(name) is not getattr(nbt, name)] == []


def test_numpys_name_for_an_op_leads_to_ours():
    for name, op in vars(nbt).items():
        if isinstance(ufunc := getattr(np, name, None), np.ufunc) and op.__name__ in arithmetic._KNOWN:
            assert arithmetic.ufunc_name(ufunc.__name__) == op.__name__


def test_a_norm_neither_overflows_nor_has_a_gradient_at_zero():
    norm = nbt.njit(lambda x: np.linalg.norm(x))
    assert norm(np.array([3e200, 4e200])) == pytest.approx(5e200)
    np.testing.assert_array_equal(nbt.grad(norm)(np.zeros(2)), 0)


def test_edges_as_in_numpy():
    def edges(x, u):
        knot = np.interp(0.0, np.arange(2.0), np.array([1.0, np.inf]))
        return (
            max(x),
            knot,
            np.take(x, u > 2),
            np.isclose(u, u + 1, atol=1),
            np.arange(u[0], u[1]),
            x * 2,
            x.fill(1.0),
        )

    given = np.array([1, np.nan, 3]), np.array([2, 3], np.uint8)
    np.testing.assert_equal(nbt.njit(edges)(given[0].copy(), given[1]), edges(*given))


def test_a_long_sum_of_float32_is_accurate():
    x = np.full(1 << 20, 0.1, np.float32)
    assert nbt.njit(lambda x: x.sum())(x) == np.float32(x.sum(dtype=float))


def test_an_expression_is_computed_before_a_later_call_writes_to_it():
    source = "def square(x):\n    x[:] = x * x\n    return x[0]\n\ndef f(x, y):\n    return x * y + square(x), y * 2 + np.add(y, 1, y)\n"
    check(defined(source), *ARGUMENTS[:2])


def test_order_among_ties_and_nan():
    def ordered(x):
        return np.argsort(x, kind="stable"), np.median(x), x.argmax(), x.argmin(), x.max(), x.min()

    compiled, random = nbt.njit(ordered), np.random.default_rng(0)
    for size in range(1, 80):
        x = random.choice([*range(9), *[np.nan] * (size % 3 == 0)], size).astype(float)
        np.testing.assert_equal(compiled(x), ordered(x))


def test_our_extremes_propagate_nan_in_a_scalar_function():
    extremes = nbt.elementwise(lambda x: (nbt.max((2.0, x)), nbt.min((2.0, x))))
    np.testing.assert_array_equal(extremes([1.0, np.nan]), [[2, np.nan], [1, np.nan]])


def assert_same_as_python(function, *arguments):
    for found, wanted in zip(nbt.njit(function)(*arguments), function(*arguments), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-12, strict=True)


def test_a_reduction_returns_the_dtype_that_it_is_given():
    def reduced(u):
        return u.sum(dtype=np.uint8), u.prod(0, np.int16), u.sum(1, bool), u.mean(dtype=np.int64)

    assert_same_as_python(reduced, np.array([[200, 3], [200, 254]], np.uint8))


def test_narrow_and_unsigned_integers_wrap_only_where_numpys_do():
    def narrow(u, i, j):
        return (
            np.average(u, weights=u),
            np.linspace(u[0], u[1], 4),
            np.roll(np.arange(7), u[1]),
            np.diag(u, u[1]),
            np.eye(5, k=u[1]),
            np.cross(u[:3], u[1:]),
            np.isclose(j, i, 0.1),
            np.fmod(i[:, None], j),
        )

    signed = np.array([[-128, 100, 127, -5], [-127, -128, 5, -1]], np.int8)
    assert_same_as_python(narrow, np.array([200, 3, 100, 255], np.uint8), *signed)


def test_the_hypot_of_one_number_is_its_magnitude():
    assert nbt.njit(lambda x: math.hypot(x))(-2.0) == 2


@pytest.mark.parametrize("x", [np.arange(3), np.float32([0.5, 1.5]), 3])
def test_rint_always_gives_floats(x):
    np.testing.assert_array_equal(nbt.njit(lambda x: np.rint(x))(x), np.rint(x), strict=True)


def test_clip_with_no_bounds_makes_a_copy():
    check(function_of("z = np.clip(x, None, None)\nz[0] = 5\nreturn z"), *ARGUMENTS, order=0)


@pytest.mark.parametrize("arguments", ["x / 0, 3", "x, 3, (1, 0)", "x, -np.sort(y)"])
def test_a_histogram_refuses_the_bins_that_numpy_does(arguments):
    with pytest.raises(ValueError, match=r"np\.histogram needs"):
        nbt.njit(function_of(f"return np.histogram({arguments})"))(*ARGUMENTS)
