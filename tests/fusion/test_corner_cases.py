"""Programs in which a fused function could easily differ from the eager one."""

import contextlib
import copy
import dataclasses
import enum
import types

import numpy as np
import pytest

import nbtensor as nbt
from tests.fusion.replays import assert_alike, replayed


def runs_eagerly(match):
    return pytest.warns(nbt.PerformanceWarning, match=match)


@dataclasses.dataclass(eq=False, repr=False)
class State:
    position: object
    rest: object


@pytest.mark.parametrize("how", ["copy", "imported", "replace"])
def test_a_copy_of_an_object_has_its_present_attributes(how):
    def by_copy(state):
        new = copy.copy(state)
        new.position = state.position * 2
        return new

    def by_imported(state, duplicate=copy.copy):
        new = duplicate(state)
        new.position = state.position * 2
        return new

    def by_replace(state):
        return dataclasses.replace(state, position=state.position * 2)

    fused = nbt.fuse({"copy": by_copy, "imported": by_imported, "replace": by_replace}[how])
    for _ in range(4):
        state = State(nbt.ones(2), nbt.ones(2))
        assert fused(state).rest is state.rest


def test_attributes_of_functions_are_guarded():
    def plain(x):
        return x * getattr(plain, "factor", 1)

    @nbt.fuse
    def own(x):
        return x * own.factor

    fused, x = nbt.fuse(plain), nbt.ones(2)
    fused(x)
    for factor in (2, 3):
        plain.factor = own.factor = factor
        assert_alike([fused(x), own(x)], [x * factor] * 2)
    assert_alike(replayed(own, x), x * 3)


def test_what_a_method_of_an_enum_reads_is_guarded():
    settings = types.SimpleNamespace(factor=1)

    class Kind(enum.Enum):
        SCALED = 1

        def of(self, x):
            return x * settings.factor

    fused, x = nbt.fuse(lambda x, kind: kind.of(x)), nbt.ones(2)
    for settings.factor in (2, 3):
        assert_alike(fused(x, Kind.SCALED), x * settings.factor)
    replayed(fused, x, Kind.SCALED)


def test_a_ufunc_that_calls_python_is_not_taken_to_be_pure():
    factors, x = [2.0], nbt.ones(2)
    scaled = np.frompyfunc(lambda value: value * factors[0], 1, 1)
    fused = nbt.fuse(lambda x: x * scaled(1.0))
    with runs_eagerly("ufunc"):
        fused(x)
    factors[0] = 3.0
    assert_alike(fused(x), x * 3)


def factor_or_zeros(a):
    try:
        with nbt.no_grad():
            return nbt.linalg.cholesky(a)
    except KeyError:
        return a
    except nbt.linalg.LinAlgError:
        return a * 0


def factor_or_itself(a):
    with contextlib.suppress(nbt.linalg.LinAlgError):
        a = nbt.linalg.cholesky(a)
    return a


def picked_or_first(a):
    try:
        return a[(a[0] < 0) * 5]
    except:  # noqa: E722
        return a[:1]


@pytest.mark.parametrize("function", [factor_or_zeros, factor_or_itself, picked_or_first])
def test_an_error_is_caught_within_the_function(function):
    fused = nbt.fuse(function)
    with runs_eagerly("try|suppress"):
        fused(nbt.eye(2))
    assert_alike(fused(-nbt.eye(2)), function(-nbt.eye(2)))


def test_other_handlers_do_not_stop_a_replay():
    @nbt.fuse
    def function(x, options):
        try:
            x = x * options["factor"]
        except (KeyError, TypeError):
            x = x * 2
        finally:
            x = x + 1
        with nbt.no_grad():
            return sum(x * k for k in range(2))

    try:
        function(nbt.ones(2), {})
    except IndexError:
        raise
    assert_alike(replayed(function, nbt.ones(2), {}), nbt.ones(2) * 3)


def test_a_result_that_another_comes_from_has_its_whole_gradient():
    def network(x, w):
        features = nbt.tanh(x * w)
        return (features**3 * w + x).sum(), features, features[1:]

    def observed(function):
        x, w = (nbt.Tensor(values, requires_grad=True) for values in ([0.5, 1.0], [2.0, -1.0]))
        score, features, part = function(x, w)
        gradients = (score + part.sum()).gradient(features, x, create_graph=True)
        seconds = sum(slope.sin().sum() for slope in gradients).gradient(x, w)
        score, features, _ = function(x, w)
        features.register_hook(lambda g: g * 10)
        score.backward()
        return gradients, seconds, x.grad, w.grad

    fused = nbt.fuse(network, strict=True)
    for _ in range(2):
        assert_alike(observed(fused), observed(network))


def test_a_custom_rule_gets_the_gradients_of_all_results_at_once():
    clipped = nbt.custom_vjp(lambda x: x * 1)
    clipped.defvjp(lambda x: (x * 1, None), lambda _, g: (g.clip(-1, 1),))

    @nbt.fuse
    def heads(x, a, b):
        trunk = clipped(x)
        return trunk * a, trunk * b

    x, a, b = (nbt.ones(2).requires_grad_() for _ in range(3))
    with runs_eagerly("custom_vjp"):
        sum(heads(x, a, b)).sum().backward()
    assert_alike(x.grad, nbt.ones(2))


def with_rule(backward):
    function = nbt.custom_vjp(lambda x: x * 1)
    function.defvjp(lambda x: (x * 1, None), backward)
    return function


def gradient_of(function, *arguments):
    x = nbt.ones(2).requires_grad_()
    function(x, *arguments).sum().backward()
    return x.grad


def test_a_custom_rule_reads_and_stores_when_the_gradient_is_taken():
    state = {"factor": 1.0}
    scaled = nbt.fuse(with_rule(lambda _, g: (g * state["factor"],)))
    for factor in (2.0, 3.0):
        x, state["factor"] = nbt.ones(2).requires_grad_(), 1.0
        y, state["factor"] = scaled(x), factor
        y.sum().backward()
        assert_alike(x.grad, nbt.ones(2) * factor)
    seen = []
    spy = with_rule(lambda _, g: seen.append(g) or (g,))
    fused = nbt.fuse(lambda x: spy(x) * 2)
    assert_alike([gradient_of(fused), gradient_of(fused)], seen)


def test_a_custom_rule_keeps_its_own_closure():
    def masking(mask):
        return with_rule(lambda _, g: (g * mask,))

    given, made = nbt.fuse(lambda x, function: function(x)), nbt.fuse(lambda x, mask: masking(mask)(x))
    with runs_eagerly("custom_vjp"):
        gradient_of(made, nbt.ones(2))
    for mask in nbt.eye(2):
        assert_alike([gradient_of(given, masking(mask)), gradient_of(made, mask)], [mask, mask])


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.filterwarnings("ignore::nbtensor.PerformanceWarning")
def test_an_error_in_the_first_step_leaves_the_optimizer_usable(reads):
    def trained(wrap):
        w = nbt.ones(3).requires_grad_()
        optimizer = nbt.optim.Adam([w], lr=0.1)

        @wrap
        def step(index):
            loss = (w[index] ** 2).sum()
            loss.backward()
            optimizer.step()
            return loss.item() if reads else None

        with pytest.raises(IndexError):
            step(nbt.Tensor([7]))
        assert w.grad is None
        for k in range(3):
            step(nbt.Tensor([k]))
        return w, w.grad

    assert_alike(trained(nbt.fuse), trained(lambda function: function))


def test_unrelated_results_each_take_a_backward():
    fused = nbt.fuse(lambda x: (x.exp().sum(), x.sin().sum()))
    for _ in range(2):
        x = nbt.ones(2).requires_grad_()
        for loss in fused(x):
            loss.backward()
        assert_alike(x.grad, (x.exp() + x.cos()).detach())


def test_a_parameter_group_that_is_captured_is_read_after_the_step():
    optimizer = nbt.optim.SGD([nbt.ones(2).requires_grad_()], lr=1.0)
    scheduler, (group,) = nbt.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), optimizer.param_groups

    @nbt.fuse
    def step(x):
        scheduler.step()
        return x * group["lr"]

    with runs_eagerly("SGD"):
        assert [step(nbt.ones(())).item() for _ in range(3)] == [0.5, 0.25, 0.125]


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize("row", [(), (20,)])
def test_a_scatter_whose_indices_are_all_the_same(place, row):
    def scattered(x, values, k):
        index, written = nbt.broadcast_to(k, (30,)), x.copy()
        written[index] = values
        slope = nbt.grad(lambda x: (x[[place] * 30] * values).sum())(x)
        return written, slope, nbt.index_add(x, [place] * 30, values)

    values = nbt.asarray(np.random.default_rng(0).normal(size=(30, *row)))
    arguments = nbt.zeros((7, *row)), values, nbt.Tensor(place)
    assert_alike(nbt.fuse(scattered, strict=True)(*arguments), scattered(*arguments))
