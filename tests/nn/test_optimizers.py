"""Steps, state dicts, schedules and clipping, by their formulas."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.optim import lr_scheduler
from tests.checks import assert_close, assert_same, tracked

START, GRADIENTS = np.linspace(-1, 1, 600).reshape(20, 30), np.random.default_rng(0).normal(size=(5, 20, 30))


def stepped(make, x):
    optimizer = make([x])
    for g in GRADIENTS:
        x.grad = g
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd(nesterov, path):
    x, expected, sums = tracked(START.T).T.detach(), START, 0
    stepped(lambda params: optim.SGD(params, 0.1, 0.9, 0, 0.01, nesterov), x)
    for g in GRADIENTS:
        g = g + 0.01 * expected
        sums = 0.9 * sums + g
        expected = expected - 0.1 * (g + 0.9 * sums if nesterov else sums)
    assert_close(x, expected)


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_adam(kind, path):
    x, expected, mean, square = tracked(START), START, 0, 0
    stepped(lambda params: kind(params, 0.1, weight_decay=0.2), x)
    for step, g in enumerate(GRADIENTS, 1):
        g, expected = (g + 0.2 * expected, expected) if kind is optim.Adam else (g, 0.98 * expected)
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
        expected = expected - 0.1 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    assert_close(x, expected)


def test_a_half_parameter_has_float32_state_so_a_zero_gradient_gives_no_nan():
    x = tracked([1.0, 1.0], nbt.float16)
    x.grad, optimizer = [0, 1e-4], optim.Adam([x], 0.25)
    optimizer.step()
    assert (x.tolist(), optimizer.state[x]["exp_avg_sq"].dtype) == ([1, 0.75], "float32")


def test_a_step_is_a_write_that_an_old_graph_notices():
    x = tracked([1.0, 2.0])
    loss, optimizer = (x * x).sum(), optim.SGD([x], 0.5)
    assert optimizer.step(lambda: loss.backward(retain_graph=True) or 7) == 7
    with pytest.raises(RuntimeError, match="overwritten"):
        loss.backward()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: optim.SGD([]), "needs a list"),
        (lambda x: optim.SGD(x), "needs a list"),
        (lambda x: optim.SGD([x, x]), "twice"),
        (lambda x: optim.SGD([x * 2]), "result of an op"),
        (lambda x: optim.SGD([x], nesterov=True), "needs momentum"),
        (lambda x: optim.Adam([{"params": x, "lr": -1}]), "lr must be"),
        (lambda x: optim.Adam([x], betas=(0.9, 1)), "betas"),
        (lambda x: lr_scheduler.StepLR(optim.SGD([x]), 0), "at least 1"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make(tracked([1.0]))


def test_a_mismatched_state_dict_reports_every_problem_and_changes_nothing():
    state, x = stepped(optim.Adam, tracked(START)).state_dict(), tracked(START[:3])
    optimizer = optim.Adam([x], 0.5)
    del state["state"][0]["exp_avg"], state["param_groups"][0]["eps"]
    with pytest.raises(
        ValueError, match=r"(?s)lacks 'eps'.*'exp_avg' is missing.*'exp_avg_sq' has shape \(20, 30\)"
    ):
        optimizer.load_state_dict(state)
    assert (optimizer.param_groups[0]["lr"], optimizer.state) == (0.5, {})


def test_a_warm_up_and_a_cosine_multiply():
    optimizer = optim.SGD([tracked(1.0)], 2.0)
    schedules = (
        lr_scheduler.LinearLR(optimizer, 0.25, total_iters=3),
        lr_scheduler.CosineAnnealingLR(optimizer, 9),
    )
    for step in range(10):
        expected = min(1, (step + 1) / 4) * (1 + np.cos(np.pi * step / 9))
        assert optimizer.param_groups[0]["lr"] == pytest.approx(expected, abs=1e-15)
        for schedule in schedules:
            schedule.step()


@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 1.5e4), ("float32", 1e20), ("float32", 8e37), ("float64", 1e300)]
)
@pytest.mark.parametrize(("order", "norm"), [(2, 5), (1, 7), (np.inf, 4)])
def test_clipping_by_norm_does_not_overflow(dtype, size, order, norm):
    x, y = tracked([0.0], dtype), tracked([0.0, 0.0], dtype)
    x.grad, y.grad = [3 * size], [0, -4 * size]
    total = nn.utils.clip_grad_norm_([x, y, x, tracked(1.0)], 1, order)
    np.testing.assert_allclose(
        [total.item() / size, x.grad.item(), y.grad[1].item()],
        [norm, 3 / norm, -4 / norm],
        2 * nbt.finfo(dtype).eps,
    )


def test_clipping_leaves_small_gradients_and_can_refuse_nan():
    x = tracked([0.0, 0.0])
    x.grad = [0.3, 0.4]
    assert nn.utils.clip_grad_norm_(x, 1).item() == 0.5 and x.grad.tolist() == [0.3, 0.4]
    x.grad = [np.nan, 1]
    with pytest.raises(RuntimeError, match="nan"):
        nn.utils.clip_grad_norm_(x, 1, error_if_nonfinite=True)
    assert_same(x.grad, [np.nan, 1])
