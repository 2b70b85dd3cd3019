"""`x[mask]` replays for as long as nothing needs its length."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._compile import interpreter
from nbtensor._graph.symbols import ancestors
from tests.fusion.replays import assert_alike, replayed


def inputs(seed, **options):
    return [nbt.Tensor(a, **options) for a in np.random.default_rng(seed).normal(size=(2, 5, 3))]


def updated(x, y):
    x[x > 0] = nbt.log(x[x > 0]) ** 2 + 1 / y[x > 0] ** 0.25
    y[y < 0] *= x.sum()
    return x, y


def updated_by_rows(x, y):
    mask = y[:, 0] > 0
    rows = x[mask] * y[0] + x[mask].max(1, keepdims=True)
    x[mask], x[mask, 1] = rows, (3 * y[mask, 2]).astype(nbt.int32)
    return x


def with_later_writes(x, y):
    mask = x > 0
    picked = x[mask]
    x += 1
    mask[...] = True
    return picked.sum(), picked.dtype == x.dtype, picked.ndim


def reduced(x, y):
    picked, rows, none = nbt.sqrt(x[x > 0]), x[y[:, 0] < y[0, 0] + 1], x[x > 99]
    whole = picked.mean(), nbt.std(picked, ddof=1), picked.min(keepdims=True), (picked > 0).all()
    return *whole, rows.sum(0), rows.max(), none.sum(), none.mean()


@pytest.mark.parametrize("function", [updated, updated_by_rows, with_later_writes, reduced])
def test_what_needs_no_length_replays(function):
    fused = nbt.fuse(function, strict=True)
    assert_alike(fused(*inputs(0)), function(*inputs(0)))
    assert_alike(replayed(fused, *inputs(1)), function(*inputs(1)))


def by_another_mask(x, y):
    y[x[::-1] > 0] = x[x > 0]
    return y


def in_a_loop(x, y):
    picked = x[x > 0]
    return nbt.vmap(lambda row: row * len(picked))(y)


def after_a_branch(x, y):
    picked = x[x > 0] * 2
    return picked[:2] if y.sum() < 99 else None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: len(x[x > 0]),
        lambda x, y: (2 * x[x > 0]).shape,
        lambda x, y: x[x > 0] + 1,
        lambda x, y: nbt.concat([y[0] * 2, x[x > 0]]),
        lambda x, y: (x[x > 0] + x[::-1][x[::-1] > 0]).prod(),
        lambda x, y: (x[x > 0] * y[:, :1]).sum(),
        lambda x, y: x[x > 0].argmax(),
        by_another_mask,
        in_a_loop,
        after_a_branch,
    ],
)
def test_what_needs_the_length_runs_eagerly(function):
    with pytest.warns(nbt.PerformanceWarning, match="depends on values|needs a tensor's value"):
        assert_alike(nbt.fuse(function)(*inputs(0)), function(*inputs(0)))


def test_a_mask_of_constants_gives_a_length_that_replays():
    def function(x):
        picked = x[nbt.arange(5000) % 7 == 0] + 1
        return picked / len(picked)

    fused = nbt.fuse(function, strict=True)
    fused(nbt.zeros(5000))
    assert_alike(replayed(fused, nbt.arange(5000.0)), function(nbt.arange(5000.0)))


def test_a_loop_controlled_by_constants_is_not_run_from_its_start_at_each_step(monkeypatch):
    def function(x):
        counts = nbt.arange(5000)
        while len(counts[counts > 4990]):
            counts = counts - 1
        return x + counts

    lengths, run = [], interpreter.compile_and_run
    monkeypatch.setattr(
        interpreter, "compile_and_run", lambda *given: lengths.append(len(ancestors(given[1]))) or run(*given)
    )
    assert_alike(nbt.fuse(function, strict=True)(nbt.zeros(5000)), function(nbt.zeros(5000)))
    assert len(lengths) == 10 and lengths[-1] == lengths[1]


def test_the_maximum_of_an_empty_selection_raises_in_a_replay():
    fused = nbt.fuse(lambda x: x[x > 0].max(), strict=True)
    assert fused(nbt.Tensor([-1, 2])).item() == 2
    with pytest.raises(ValueError, match=r"max: .* no elements"):
        fused(nbt.Tensor([-1, -2]))


def test_gradients_pass_a_masked_write_and_reach_what_was_picked():
    def written(x, y):
        out, values = x * x, y.detach()
        out[values > 0] = nbt.sqrt(values[values > 0])
        return out.sum().gradient(x)

    def picked(x, y):
        values = x[y > 0]
        return (values * y.detach()[y > 0]).sum().gradient(values, x)

    x, y = inputs(0, requires_grad=True)
    assert_alike(nbt.fuse(written, strict=True)(x, y), written(x, y))
    with pytest.warns(nbt.PerformanceWarning, match="depends on values"):
        assert_alike(nbt.fuse(picked)(x, y), picked(x, y))


def test_a_row_that_the_mask_leaves_out_raises_nothing():
    fused = nbt.fuse(lambda x: nbt.nanargmax(x[~nbt.isnan(x).all(1)], axis=1).sum())
    with pytest.warns(nbt.PerformanceWarning, match="mask"):
        assert fused(nbt.Tensor([[1.0, 2.0], [np.nan, np.nan]])).item() == 1


@pytest.mark.parametrize("use", [len, lambda picked: picked.astype(nbt.float32).sum()])
def test_a_trace_may_be_abandoned_by_an_op_on_a_selection(use):
    def function(x):
        picked = x[nbt.asarray(signs) > 0]
        try:
            return use(picked) * picked.sum()
        except ValueError:
            return picked

    signs, x = np.array([1.0, -1.0, 2.0]), nbt.Tensor([3.0, 4.0, 5.0])
    with pytest.warns(nbt.PerformanceWarning, match="try"):
        assert_alike(nbt.fuse(function)(x), function(x))
