"""Special functions against mpmath in their tails, and against SciPy at their edges."""

import ast
import functools
import itertools

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import nbtensor as nbt
from nbtensor import special
from tests.checks import assert_close, assert_same, run_python, tracked
from tests.samples.special import ROWS


def erfcx(x):
    return mp.erfc(x) * mp.exp(x * x)


def erfcinv(y):
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / y), scipy.special.erfcinv(float(y)))


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def ive(v, x):
    return mp.besseli(v, x) * mp.exp(-abs(x))


def kve(v, x):
    return mp.besselk(v, x) * mp.exp(x)


def betaln(a, b):
    return mp.log(abs(mp.beta(a, b)))


def order(function, v):
    return functools.partial(function, v)


TAILS = [1e-300, 1e-35, 1e-9, 0.002, 0.3, 0.5001, 0.9999999]
I_POINTS, K_POINTS = [-30, 1e-9, 0.09, 0.11, 7.9, 8.1, 24, 26, 91], [1e-9, 0.99, 1.01, 80]
SHAPES = [(1e-9, 3), (0.4, 0.7), (30, 45), (1e12, 0.5), (-2.5, 1.25), (-2.5, 7), (-2.25, -3.5)]

# The reference, the points, and the errors allowed in the value and the derivative, in units of eps.
CASES = {
    "ndtr": (mp.ncdf, [-37.3, -12.7, -1.1, 1e-9, 5.3], 4, 4),
    "log_ndtr": (log_ndtr, [-1e15, -1e5, -40, -0.3, 0.3, 12.7, 37.3], 4, 4),
    "erfcx": (erfcx, [-26.3, -9.1, -0.2, 1e-9, 0.7, 30, 1e8, 1e15], 4, 4),
    "erfinv": (mp.erfinv, [-0.9999999, 1e-30, 0.3, 0.9987, 0.9988], 4, 64),
    # The slopes of these two magnify the rounding of the result by its square.
    "erfcinv": (erfcinv, [*TAILS, 1.9999999], 4, 2000),
    "ndtri": (lambda p: -mp.sqrt(2) * erfcinv(2 * p), TAILS, 4, 2000),
    "logit": (lambda p: mp.log(p / (1 - p)), TAILS, 4, 4),
    "log_expit": (lambda x: -mp.log1p(mp.exp(-x)), [-1e10, -3, 0.1, 80, 700], 4, 4),
    "entr": (lambda x: -x * mp.log(x), [*TAILS, 1e30], 4, 8),
    "xlogy": (lambda x, y: x * mp.log(y), [(3, 1e-30), (1e-9, 1.0001)], 4, 4),
    "xlog1py": (lambda x, y: x * mp.log1p(y), [(3, 1e-30), (1e-9, -0.9999)], 4, 4),
    "gamma": (mp.gamma, [-170.3, -32.2, -31.9, -3.001, -1e-9, 1e-15, 0.6, 31.9, 33.3, 170.3], 8, 16),
    "digamma": (mp.digamma, [-100.2, -1.0001, 1e-15, 0.9, 1.4616321, 1.99, 2.01, 1e15], 4, 8),
    "polygamma 1": (order(mp.psi, 1), [-100.2, 1e-9, 0.9, 11, 1e12], 8, 8),
    "polygamma 20": (order(mp.psi, 20), [-2.3, 0.9, 21, 1e9], 32, 32),
    "betaln": (betaln, SHAPES, 16, 16),
    "beta": (mp.beta, SHAPES, 64, 64),
    "j0": (order(mp.besselj, 0), [1e-9, 1.1, 44], 32, 32),
    "j1": (order(mp.besselj, 1), [1e-9, 0.09, 1.1, 44], 32, 32),
    "y0": (order(mp.bessely, 0), [1e-9, 1.5, 44], 32, 32),
    "y1": (order(mp.bessely, 1), [1e-9, 1.5, 44], 32, 32),
    "i0": (order(mp.besseli, 0), [*I_POINTS, 713], 4, 4),
    "i1": (order(mp.besseli, 1), [*I_POINTS, 713], 4, 8),
    "k0": (order(mp.besselk, 0), [*K_POINTS, 700], 4, 4),
    "k1": (order(mp.besselk, 1), [*K_POINTS, 700], 4, 4),
    # Up to 25, the slopes of the scaled ones are differences that cancel by a factor of 2x.
    "i0e": (order(ive, 0), [*I_POINTS, 1e12], 4, 100),
    "i1e": (order(ive, 1), [*I_POINTS, 1e12], 4, 100),
    "k0e": (order(kve, 0), [*K_POINTS, 1e12], 4, 100),
    "k1e": (order(kve, 1), [*K_POINTS, 1e12], 4, 100),
    "jv 2.25": (order(mp.besselj, 2.25), [1e-9, 1.1, 1e6], 32, 32),
    "yv 2.25": (order(mp.bessely, 2.25), [1e-9, 1.1, 1e6], 32, 32),
    "iv 2.25": (order(mp.besseli, 2.25), [1e-9, 1.1, 700], 32, 32),
    "kv 2.25": (order(mp.besselk, 2.25), [1e-9, 1.1, 600], 32, 32),
    "ive 3": (order(ive, 3), [-1e6, -2, 1e-9, 1.1, 30, 1e8], 64, 100),
    "kve 2.25": (order(kve, 2.25), [1e-9, 1.1, 28, 1e8], 32, 100),
}


@functools.cache
def exactly(function, point, *orders):
    """Central differences, in so many digits that nothing cancels."""
    with mp.workdps(36):
        scales = [mp.mpf(min(abs(x), 1)) for x in point]

        def moved(*steps):
            return function(*(x + step * scale for x, step, scale in zip(point, steps, scales, strict=True)))

        found = mp.diff(moved, [0] * len(point), orders, h=mp.mpf(1e-18)) if any(orders) else moved(*orders)
        return float(found / mp.fprod(scale**n for scale, n in zip(scales, orders, strict=True)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_slopes_hold_in_the_tails(case, dtype):
    """float32 goes through `fuse`, whose compiler is quicker."""
    (name, *fixed), (reference, points, *ulps), limits = case.split(), CASES[case], np.finfo(dtype)
    points = np.array(points, dtype).reshape(len(points), -1)
    points = points[points.all(1)]

    function = functools.partial(getattr(special, name), *map(ast.literal_eval, fixed))

    def ours(*inputs):
        values, pull_back = nbt.vjp(function, *inputs)
        return values, *pull_back(nbt.ones_like(values))

    found = (nbt.fuse(ours, strict=True) if dtype == "float32" else ours)(*map(nbt.Tensor, points.T))
    for k, orders in enumerate(np.eye(len(found), dtype=int)[:, 1:].tolist()):
        exact = np.array([exactly(reference, (*point,), *orders) for point in points.tolist()])
        expected = np.where(abs(exact) > limits.max, np.copysign(np.inf, exact), exact)
        kept = np.isfinite(found[0].numpy()) | (k == 0)
        assert found[k].dtype == dtype
        np.testing.assert_allclose(
            found[k].numpy()[kept], expected[kept], ulps[k > 0] * limits.eps, limits.tiny
        )


@pytest.mark.parametrize(
    ("function", "reference", "points"),
    [
        (special.log_ndtr, log_ndtr, [-1e8, -40.0, 9.0]),
        (special.erfcx, erfcx, [-5.0, 1e8]),
        (special.i0e, order(ive, 0), [1e8]),
        (special.i1, order(mp.besseli, 1), [1e-9]),
    ],
)
def test_second_derivatives_hold_in_the_tails(function, reference, points):
    found = nbt.grad(lambda x: nbt.grad(lambda x: function(x).sum())(x).sum())(nbt.Tensor(points))
    np.testing.assert_allclose(found.numpy(), [exactly(reference, (x,), 2) for x in points], 1e-14)


def gammainc(a, x):
    """Subtract 1 in the upper tail, as for `betainc`, which keeps the digits of the derivatives."""
    return -mp.gammainc(a, x, regularized=True) if x > 2 * a + 50 else mp.gammainc(a, 0, x, regularized=True)


def betainc(a, b, x):
    if x > 1.1 * a / (a + b):
        return -mp.betainc(b, a, 0, 1 - x, regularized=True)
    return mp.betainc(a, b, 0, x, regularized=True)


GAMMA_POINTS = [
    (1e-8, 0.3),
    (1e-8, 5),
    (0.5, 1e-30),
    (1, 1.5),
    (1, 2.5),
    (3, 600),
    (100, 3),
    (400, 390),
    (400.5, 420),
]
BETA_POINTS = [(0.01, 2, 0.1), (0.5, 0.5, 0.999999), (2, 3, 0.2), (2, 3, 0.7), (1, 2, 0.4), (30, 2, 1e-7)]
BETA_POINTS += [(3, 200, 0.9), (400, 500, 0.44), (0.5, 1e6, 3e-6)]


@pytest.mark.parametrize(
    ("function", "reference", "points"),
    [(special.gammainc, gammainc, GAMMA_POINTS), (special.betainc, betainc, BETA_POINTS)],
)
def test_incomplete_functions_have_two_derivatives_by_every_argument(function, reference, points):
    inputs, unit = [*map(tracked, np.transpose(points))], np.eye(len(points[0]), dtype=int)
    for slope, first in zip(function(*inputs).sum().gradient(*inputs, create_graph=True), unit, strict=True):
        exact = [exactly(reference, point, *first.tolist()) for point in points]
        np.testing.assert_allclose(slope.detach().numpy(), exact, 1e-12)
        for curvature, second in zip(slope.sum().gradient(*inputs), unit, strict=True):
            exact = [exactly(reference, point, *(first + second).tolist()) for point in points]
            np.testing.assert_allclose(curvature.numpy(), exact, 1e-10)


EDGES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    2.0,
    -2.0,
    -3.0,
    0.5,
    -0.5,
    -1.5,
    1e-310,
    1e300,
    -1e300,
    np.inf,
    -np.inf,
    np.nan,
]
UFUNCS = [row.name for row in ROWS if isinstance(row.reference, np.ufunc)]


@pytest.mark.parametrize("name", [*UFUNCS, "digamma"])
def test_edges_are_as_in_scipy(name):
    ufunc = getattr(scipy.special, name)
    edges = EDGES if ufunc.nin == 1 else [x for x in EDGES if abs(x) not in (1e-310, 1e300)]
    inputs = np.transpose([*itertools.product(edges, repeat=ufunc.nin)])
    expected = ufunc(*inputs)
    if name in ("i0", "i1"):  # SciPy's are NaN at infinity
        expected = np.where(np.isinf(inputs[0]), inputs[0] if name == "i1" else np.inf, expected)
    if name in ("beta", "betaln"):  # SciPy's put a pole before NaN, and a sign on two poles
        poles = ((inputs <= 0) & (inputs == np.floor(inputs))).all(0)
        expected = np.select([np.isnan(inputs).any(0), poles], [np.nan, np.inf], expected)
        expected[(inputs == np.inf).all(0)] = 0 if name == "beta" else -np.inf
    np.testing.assert_allclose(getattr(special, name)(*inputs).numpy(), expected, 1e-13, 1e-320)


@pytest.mark.parametrize("n", [0, 1, 2, 25, -1, np.arange(3)[:, None]], ids=str)
def test_polygamma_takes_any_orders(n):
    x = np.array([x for x in EDGES if x not in (-0.5, -1.5)] + [-1.25])
    np.testing.assert_allclose(special.polygamma(n, x).numpy(), scipy.special.polygamma(n, x), 1e-13)


@pytest.mark.parametrize(
    ("function", "point", "slopes"),
    [
        (special.xlogy, (0, 0), [-np.inf, 0]),
        (special.xlog1py, (0, -1), [-np.inf, 0]),
        (special.log_ndtr, (np.inf,), [0]),
        (special.gammainc, (2, 0), [0, 0]),
        (special.gammainc, (1, 0), [0, 1]),
        (special.gammaincc, (2, np.inf), [0, 0]),
        (special.gammainc, (-1, 1), [np.nan] * 2),
        (special.gammainc, (1e20, 1e20), [np.nan, 1e-10 / np.sqrt(2 * np.pi)]),
        (special.betainc, (1, 3, 0), [0, 0, 3]),
        (special.betainc, (2, 0.5, 1), [0, 0, np.inf]),
        (special.betainc, (2, 3, 1.5), [np.nan] * 3),
        (special.j1, (0,), [0.5]),
        (special.i1, (0,), [0.5]),
        (special.i1e, (0,), [0.5]),
        (order(special.jv, 1), (0,), [0.5]),
    ],
)
def test_slopes_at_the_edges(function, point, slopes):
    inputs = [tracked(float(x)) for x in point]
    np.testing.assert_allclose([x.item() for x in function(*inputs).gradient(*inputs)], slopes, 1e-13)


@pytest.mark.parametrize("name", ["jv", "yv", "iv", "ive", "kv", "kve", "polygamma"])
def test_a_derivative_by_the_order_raises(name):
    v = tracked([1.0, 2.0])
    with pytest.raises(
        NotImplementedError, match=f"{name}: there is no derivative with respect to the order"
    ):
        getattr(special, name)(v, 3.0).sum().backward()
    with pytest.raises(NotImplementedError, match="with respect to the order"):
        nbt.jvp(lambda v: getattr(special, name)(v, 3.0), (v,), (v,))


@pytest.mark.parametrize(
    "function", [lambda a: special.gammainc(a, 1.0), lambda a: special.betainc(a, 2.0, 0.5)]
)
def test_a_third_derivative_by_a_shape_raises(function):
    with pytest.raises(NotImplementedError, match="only to second order"):
        nbt.grad(nbt.grad(nbt.grad(function)))(nbt.Tensor(2.0))


@pytest.mark.parametrize("name", [*UFUNCS, "digamma", "gammaln"])
def test_scipys_ufuncs_keep_the_graph(name):
    ufunc = getattr(scipy.special, name)
    found = ufunc(*[0.5] * (ufunc.nin - 1), tracked([0.25]))
    assert found.requires_grad
    assert_close(found, ufunc(*[0.5] * (ufunc.nin - 1), [0.25]))


@pytest.mark.parametrize("name", ["ndtr", "log_ndtr", "erfcx", "gamma", "digamma", "xlogy", "jv", "kve"])
def test_complex_tensors_are_left_to_scipy(name):
    ufunc, z = getattr(scipy.special, name), np.array([0.5 + 1j])
    fixed = [0.5] * (ufunc.nin - 1)
    assert_same(ufunc(*fixed, nbt.Tensor(z)), ufunc(*fixed, z))
    with pytest.raises(TypeError, match="would drop the gradient"):
        ufunc(*fixed, tracked(z))


@pytest.mark.parametrize("dtype", ["int64", "float16", "float32"])
@pytest.mark.parametrize("name", ["ndtr", "betaln", "kv"])
def test_a_result_has_the_float_type_of_its_arguments(name, dtype):
    ufunc, x = getattr(scipy.special, name), np.arange(1, 5, dtype=dtype)
    fixed = [2] * (ufunc.nin - 1)
    expected = ufunc(*fixed, x.astype(float)).astype(dtype.replace("int", "float"))
    assert_close(getattr(special, name)(*fixed, x), expected, 2)


def test_an_unsigned_order_does_not_wrap_around():
    x, v = tracked([1.0, 2.0]), np.array([0, 255], np.uint8)
    assert_close(special.jv(v, x).sum().gradient(x)[0], scipy.special.jvp(v.astype(float), [1.0, 2.0]))


def test_scipys_loops_broadcast_and_write_to_out_on_any_thread(path):
    random = np.random.default_rng(0)
    a, x, out = random.uniform(1, 5, (40, 1)), random.random((60, 40)).T, nbt.empty((40, 60))
    assert special.betainc(a, 2.0, x, out=out) is out
    assert_same(out, scipy.special.betainc(a, 2.0, x))
    assert special.jv(a[:0], x[0]).shape == (0, 60)


@pytest.mark.parametrize("b", [None, 2.0, [1, -3.0, 0.5], [[0.5], [1]]], ids=str)
@pytest.mark.parametrize("axis", [None, 1])
def test_logsumexp_takes_weights_and_gives_signs(b, axis):
    a = np.array([[2000, 1.0, -np.inf], [-np.inf, -np.inf, -np.inf]])
    for options in ({}, {"return_sign": True}, {"keepdims": True}):
        found = special.logsumexp(a, axis, b, **options)
        found = nbt.stack(found) if isinstance(found, tuple) else found
        assert_close(found, scipy.special.logsumexp(a, axis, b, **options))


def test_a_weight_of_zero_leaves_its_element_out_of_logsumexp():
    a = tracked([2000, np.inf, 1.0])
    found = special.logsumexp(a, b=[0, 0, 1])
    assert (found.item(), found.gradient(a)[0].tolist()) == (1, [0, 0, 1])


def test_scipy_is_imported_only_by_the_functions_that_call_it():
    assert run_python("nbt.special.ndtr; print('scipy.special' in sys.modules)") == "False"
