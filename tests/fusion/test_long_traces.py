"""A trace past the limit runs eagerly, and what it has traced by then is not compiled."""

import gc

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._compile import fuse, interpreter
from nbtensor._graph import growth
from tests.fusion.replays import assert_alike, replayed


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr(fuse, "MAX_SYMBOLS", 100)
    monkeypatch.setattr(growth, "LONG_TRACE", 20)
    monkeypatch.setattr(interpreter, "MAX_COMPILED_SYMBOLS", 0)
    monkeypatch.setattr(interpreter, "compile_and_run", lambda *_: pytest.fail("it was compiled"))


def matrix():
    return nbt.Tensor(np.random.default_rng(0).uniform(1, 2, (30, 30)))


def swept(a, steps):
    before, total = a[0].copy(), 0
    for k in range(steps):
        i, j = k % 29 + 1, k * 7 % 30
        a[i, j] -= a[i, :j] @ a[:j, j] / 30
        a[i, j] /= a[j, j]
        a[i - 1] = a[i, ::-1]
        total = total + a[i - 1, j] + before[j]
    return total, before, a[3]


def test_a_long_trace_runs_eagerly_with_one_warning():
    fused, threshold = nbt.fuse(swept), gc.get_threshold()
    fused(matrix(), 1)
    with pytest.warns(
        nbt.PerformanceWarning, match=r"more than 100 values; .*nbt\.scan.*nbt\.njit"
    ) as caught:
        for _ in range(2):
            assert_alike([fused(ours := matrix(), 20), ours], [swept(theirs := matrix(), 20), theirs])
    assert len(caught) == 1 and gc.get_threshold() == threshold
    assert "ran eagerly" in nbt.explain(fused, matrix(), 20).reasons[0]
    replayed(fused, matrix(), 1)


def test_a_strict_function_goes_further_and_then_raises():
    fused = nbt.fuse(swept, strict=True)
    assert_alike(fused(matrix(), 10), swept(matrix(), 10))
    with pytest.raises(RuntimeError, match="more than 1,000 values"):
        fused(matrix(), 200)


def test_what_needs_a_trace_is_traced_to_its_end():
    def body(carry, x):
        for _ in range(120):
            carry = carry + x
        return carry, None

    function = nbt.value_and_grad(lambda xs: nbt.scan(body, 0.0, xs)[0] * 2)
    with pytest.warns(nbt.PerformanceWarning, match="more than 100"):
        for value, slope in function(nbt.ones(3)), nbt.fuse(function)(nbt.ones(3)):
            assert (value.item(), slope.tolist()) == (720, [240] * 3)


def test_every_kind_of_symbol_is_run_and_gradients_hold():
    def function(a, index, generator):
        b = nbt.concat([nbt.sort(a @ a)[index], a[:1] + nbt.arange(30) + generator.normal(size=30)])
        b[index] = b.max(0)
        for _ in range(200):
            b = b + 1
        return b, (b * b).sum().gradient(a)

    def arguments(index):
        return matrix().requires_grad_(), nbt.Tensor(index), nbt.random.default_rng(0)

    with pytest.warns(nbt.PerformanceWarning, match="more than 100"):
        assert_alike(nbt.fuse(function)(*arguments([2, 0, 2])), function(*arguments([2, 0, 2])))
    with pytest.raises(IndexError, match="30"):
        nbt.fuse(function)(*arguments([2, 0, 30]))
