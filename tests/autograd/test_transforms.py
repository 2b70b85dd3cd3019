import collections
import math

import numpy as np
import pytest
import scipy.optimize

import nbtensor as nbt
from nbtensor._reverse.walk import Walk
from tests.checks import assert_same, tracked

Point = collections.namedtuple("Point", "x y")


def test_gradients_keep_the_structure_of_their_argument():
    given = {"layers": [nbt.ones(2), Point(2.0, np.ones(1, np.float32))], "unused": nbt.ones(3), "none": None}

    def loss(p):
        first, second = p["layers"]
        return (first * second.x * second.y).sum()

    found = nbt.grad(loss)(given)
    assert found["none"] is None and isinstance(found["layers"][1], Point)
    assert_same(found["layers"][0], [2.0, 2])
    assert_same(found["layers"][1].y, np.float32([4]))
    assert_same(found["unused"], np.zeros(3))


def test_argnums_picks_arguments_and_the_rest_pass_untouched():
    def f(a, label, b, *, scale):
        assert label == "text"
        return scale * a * b

    assert nbt.grad(f, (-1, 0))(2, "text", 5, scale=10) == (20, 50)


def test_numpy_in_gives_writable_numpy_out():
    value, slope = nbt.value_and_grad(lambda x: x.sum())([1.0, 2])
    assert (type(value), type(slope), slope.flags.writeable) == (np.float64, np.ndarray, True)


def test_results_are_tracked_only_if_something_outside_is():
    x, w = nbt.Tensor(3.0), tracked(2.0)
    assert not any(part.requires_grad for part in nbt.value_and_grad(lambda x: x * x)(x))
    assert nbt.grad(lambda x: w * x * x)(3.0).gradient(w)[0].item() == 6
    with nbt.no_grad():
        assert_same(nbt.grad(lambda x: x * x * w)(w), 8.0)
    assert w.grad is None and not x.requires_grad


def test_nested_levels_are_not_confused():
    assert nbt.grad(lambda x: x * nbt.grad(lambda y: x + y)(x))(1.0) == 1
    assert nbt.grad(lambda x: x * nbt.jvp(lambda y: x * y, (x,), (1.0,))[1])(3.0) == 6


def test_any_order_in_any_mix_of_modes():
    def forward(f):
        return lambda x: nbt.jvp(f, (x,), (1.0,))[1]

    fourth = nbt.grad(forward(nbt.jacobian(forward(lambda x: x**6))))
    assert fourth(2.0) == pytest.approx(360 * 4)


def test_a_polynomial_has_zero_derivatives_beyond_its_degree():
    assert nbt.grad(nbt.grad(nbt.grad(lambda x: 3 * x)))(1.0) == 0


@pytest.mark.parametrize("rows", [0, 2, 9])
def test_jacobians_agree_in_both_modes(rows):
    a, x = np.arange(rows * 4.0).reshape(rows, 2, 2), np.ones((2, 2))
    np.testing.assert_array_equal(nbt.jacobian(lambda x: (a * x * x).sum((1, 2)))(x), 2 * a, strict=True)


@pytest.mark.parametrize("size", [1, 5])
def test_a_nested_result_holds_the_arguments_at_each_leaf(size):
    found = nbt.jacobian(lambda p, q: {"both": nbt.ones(size) * p * q.sum(), "same": (p, p)}, (0, 1))(
        2.0, np.ones(3)
    )
    assert [part.tolist() for part in found["both"]] == [[3] * size, [[2] * 3] * size]
    assert [[part.tolist() for part in pair] for pair in found["same"]] == [[1, [0] * 3]] * 2


@pytest.mark.parametrize("shape", [(5000, 3), (3, 5000)])
def test_a_jacobian_takes_the_mode_with_fewer_passes(shape, monkeypatch):
    matrix, passes, run = np.random.default_rng(0).normal(size=shape), [], Walk.run
    monkeypatch.setattr(Walk, "run", lambda *given, **options: passes.append(1) or run(*given, **options))
    np.testing.assert_allclose(nbt.jacobian(lambda x: matrix @ x)(np.ones(shape[1])), matrix)
    assert len(passes) <= 4


def test_a_hessian_is_right_where_the_residual_is_zero():
    np.testing.assert_allclose(
        nbt.hessian(lambda x: ((nbt.exp(x) - 1) ** 2).sum())(np.zeros(2)), 2 * np.eye(2)
    )


def test_the_branch_not_taken_leaks_into_no_mode():
    def f(x):
        return nbt.where(x > 0, nbt.sqrt(x), 0)

    x = np.array([-1.0, 0, 4])
    assert nbt.jvp(f, (x,), (np.ones(3),))[1].tolist() == [0, 0, 0.25]
    assert nbt.hessian(lambda x: f(x).sum())(x).diagonal().tolist() == [0, 0, -1 / 32]


def test_a_pull_back_can_be_used_again_and_differentiated():
    value, pull_back = nbt.vjp(lambda x: (x * x, x.sum()), nbt.Tensor([1.0, 2]))
    weight = tracked([1.0, 1])
    assert_same(pull_back((nbt.ones(2), 1))[0], [3.0, 5])
    assert_same(pull_back((weight, 0))[0].sum().gradient(weight)[0], [2.0, 4])
    assert value[1].item() == 3


@pytest.mark.parametrize(
    ("error", "advice", "call"),
    [
        (RuntimeError, "jacobian", lambda: nbt.grad(nbt.exp)(np.ones(2))),
        (RuntimeError, "int64", lambda: nbt.grad(nbt.sum)(np.arange(2))),
        (TypeError, "drop the gradient", lambda: nbt.grad(lambda x: x.item())(1.0)),
        (TypeError, "argnums", lambda: nbt.grad(nbt.exp, 1)(1.0)),
        (TypeError, "needs a function", lambda: nbt.grad(nbt.ones(1))),
        (ValueError, "read-only", lambda: nbt.grad(lambda x: x.__iadd__(1))(1.0)),
        (ValueError, "shape", lambda: nbt.jvp(nbt.exp, (np.ones(2),), (np.ones(3),))),
        (ValueError, "keys", lambda: nbt.jvp(lambda p: p["a"], ({"a": 1.0},), ({"b": 1.0},))),
        (TypeError, "tuple", lambda: nbt.jvp(nbt.exp, np.ones(2), np.ones(2))),
    ],
)
def test_misuse_says_what_to_do(error, advice, call):
    with pytest.raises(error, match=advice):
        call()


def test_scipy_minimizes_with_our_gradient_and_hessian():
    def rosenbrock(x):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    for options in [{"method": "L-BFGS-B"}, {"method": "trust-exact", "hess": nbt.hessian(rosenbrock)}]:
        fit = scipy.optimize.minimize(nbt.value_and_grad(rosenbrock), np.zeros(4), jac=True, **options)
        np.testing.assert_allclose(fit.x, 1, atol=1e-4)


def test_least_squares_reaches_nists_certified_values():
    """BoxBOD, from NIST's Statistical Reference Datasets. The data are Box, Hunter and Hunter's (1978)."""
    days, demand = np.array([1, 2, 3, 5, 7, 10]), np.array([109, 149, 149, 191, 213, 224])

    def residuals(b):
        return b[0] * (1 - nbt.exp(-b[1] * days)) - demand

    fit = scipy.optimize.least_squares(
        residuals, [100, 0.75], jac=nbt.jacobian(residuals), ftol=1e-14, xtol=1e-14
    )
    deviations = np.sqrt(np.linalg.inv(fit.jac.T @ fit.jac).diagonal() * 2 * fit.cost / 4)
    np.testing.assert_allclose(fit.x, [2.1380940889e02, 5.4723748542e-01], rtol=1e-6)
    np.testing.assert_allclose(deviations, [1.2354515176e01, 1.0455993237e-01], rtol=1e-4)


def test_a_silent_conversion_inside_a_transform_is_not_silent():
    with pytest.raises(TypeError, match="drops its gradient"):
        nbt.grad(lambda p: (np.array([p[0], p[1]]) * p).sum())([1.0, 2])
    with pytest.warns(RuntimeWarning, match="drops its gradient"):
        nbt.grad(lambda x: math.exp(x) * x)(1.0)
    assert nbt.grad(lambda x: x.item() * x.numpy() * x)(2.0) == 4


def test_a_workspace_outside_the_function_carries_no_graph_from_call_to_call():
    y, w = nbt.zeros(3), tracked(2.0)
    tail = y[1:]

    def f(p):
        y[0] = p
        tail[...] = y[0] * y[0]
        return tail.sum()

    assert [nbt.grad(f)(p) for p in (1.0, 2.0)] == [4, 8] and not (tail * 1).requires_grad
    nbt.grad(lambda p: f(p * w))(1.0)
    assert y[0].gradient(w)[0].item() == 1
