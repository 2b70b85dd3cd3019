"""Whole steps: gradients, writes, draws and optimizers in one replay."""

import concurrent.futures
import copy

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from tests.checks import guarded
from tests.fusion.replays import assert_alike, assert_trains_alike, replayed

T = nbt.Tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: optim.SGD(parameters, 0.1, 0.9, 0.5, weight_decay=0.01),
        lambda parameters: optim.AdamW(parameters, 0.01, eps=1e-4, amsgrad=True),
    ],
)
def test_a_training_step_under_a_schedule(make):
    assert_trains_alike(make, "cpu")


def test_a_rate_that_is_set_outside_needs_no_new_trace():
    w = T([1.0], requires_grad=True)
    optimizer = optim.SGD([w], 1.0)

    @nbt.fuse(strict=True)
    def step():
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()

    step()
    optimizer.param_groups[0]["lr"] = 0.25
    replayed(step)
    assert (w.item(), w.grad.item()) == (-0.25, 1)


def test_draws_follow_the_stream_of_the_eager_function():
    def draws(generator, x):
        picked = generator.choice(x, 2), generator.permutation(x), generator.integers(9, size=3)
        return *picked, generator.normal(x, 2.0), generator.poisson(x), generator.gamma(2.0, size=2)

    ours, x, fused = nbt.random.default_rng(3), nbt.arange(1.0, 5.0), nbt.fuse(draws)
    theirs = copy.copy(ours)
    assert_alike(fused(ours, x), draws(theirs, x))
    assert_alike(replayed(fused, ours, x), draws(theirs, x))
    assert ours.state == theirs.state


def test_quantized_products_and_search():
    weights = nbt.quant.quantize(np.random.default_rng(0).normal(size=(8, 64)), "int8")

    def plain(x):
        coded = nbt.quant.quantize(x, "int4").dequantize() + nbt.quant.fake_quantize(x, "nf4")
        slope = nbt.grad(lambda x: nbt.tanh(nbt.quant.linear(x, weights)).sum())(x)
        return coded, slope, *nbt.nearest(x, weights, 2)

    fused, (first, second) = (
        nbt.fuse(plain),
        nbt.random.default_rng(1).normal(size=(2, 3, 64), dtype="float32"),
    )
    fused(first)
    assert_alike(replayed(fused, second), plain(second))


@pytest.mark.parametrize("bad", [5, -6, 2**40])
def test_a_bad_index_raises_and_writes_nothing(bad):
    @nbt.fuse(strict=True)
    def function(x, out, index):
        out[index] = x[index] + 1

    x, out = nbt.ones(5), nbt.asarray(guarded(np.zeros(5), True))
    function(x, out, T([0, 1]))
    with pytest.raises(IndexError, match=str(bad)):
        function(x, out, T([3, bad]))
    assert out.tolist() == [2, 2, 0, 0, 0]


def test_what_came_before_an_error_has_happened():
    @nbt.fuse
    def function(x):
        x += 1
        return x.reshape(7)

    with pytest.raises(ValueError, match="reshape"):
        function(x := nbt.zeros(2))
    assert x.tolist() == [1, 1]


def test_arguments_that_share_memory_are_noticed():
    def plain(a, b):
        a += 1
        return a * b

    fused = nbt.fuse(plain)
    fused(nbt.zeros(2), nbt.zeros(2))
    x, y = nbt.arange(3.0), nbt.arange(3.0)
    with pytest.warns(nbt.PerformanceWarning, match="memory"):
        assert_alike([fused(x[:2], x[1:]), x], [plain(y[:2], y[1:]), y])


def test_threads_share_one_function_and_no_results():
    layer = nn.Linear(300, 300)
    function = nbt.fuse(lambda x: nbt.tanh(layer(x)).sum(1) * x.std(), strict=True)
    inputs = list(nbt.random.default_rng(0).normal(size=(8, 100, 300), dtype="float32"))
    expected = [function(x) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_alike(list(pool.map(function, inputs * 8)), expected * 8, 0)


def test_a_step_of_kernels_and_products_never_returns_to_python():
    def energy(w, x, group):
        return nbt.logaddexp(0.0, x @ w + w[group]).sum()

    arguments = nbt.ones(25), nbt.ones((1000, 25)), nbt.arange(1000) % 25
    steps = nbt.explain(nbt.fuse(nbt.value_and_grad(energy)), *arguments).steps
    assert steps and not any(step.in_python for step in steps)
