"""Attention's kernels on the CPU, against NumPy with all the scores in float64."""

import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.cpu import tuning
from nbtensor.nn.functional import dropout
from nbtensor.nn.functional import scaled_dot_product_attention as attention
from tests.checks import assert_close, assert_gradients, assert_same, guarded, tracked


def normal(*shape, seed=0, dtype="float64"):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(nbt.result_type(dtype))


def summed_to(x, shape):
    """Sum `x` over the axes that were broadcast, or repeated for a group of heads."""
    x = x.sum(tuple(range(x.ndim - len(shape))))
    pairs = [n for own, size in zip(shape, x.shape, strict=True) for n in (own, size // own)]
    return x.reshape(pairs).sum(tuple(range(1, len(pairs), 2)))


def reference(q, k, v, g, attn_mask=True, is_causal=False, enable_gqa=False, kept=1):
    """Return the result and the three gradients."""
    shapes, scale = (q.shape, k.shape, v.shape), q.shape[-1] ** -0.5
    q, k, v, g, mask = (np.asarray(x, np.float64) for x in (q, k, v, g, attn_mask))
    if enable_gqa:
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * scale + (np.where(mask, 0, -np.inf) if np.asarray(attn_mask).dtype == bool else mask)
    scores = np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not is_causal), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True).clip(-1e300))
    weights /= weights.sum(-1, keepdims=True).clip(1e-300)
    weight_grads = g @ v.mT * kept
    score_grads = weights * (weight_grads - (weights * weight_grads).sum(-1, keepdims=True)) * scale
    gradients = score_grads @ k, score_grads.mT @ q, (weights * kept).mT @ g
    return [weights * kept @ v, *map(summed_to, gradients, shapes)]


def computed(q, k, v, g, **options):
    inputs = [nbt.asarray(x).requires_grad_() for x in (q, k, v)]
    out = attention(*inputs, **options)
    return [out.detach(), *out.gradient(*inputs, gradient=g)]


def check(q, k, v, ulps=64, **options):
    g = normal(*attention(q, k, v, **options).shape, seed=3, dtype=q.dtype)
    found = computed(q, k, v, g, **options)
    for ours, theirs, like in zip(found, reference(q, k, v, g, **options), (q, q, k, v), strict=True):
        assert ours.dtype == like.dtype
        np.testing.assert_allclose(
            ours.astype("float64"), theirs, *[ulps * float(nbt.finfo(like.dtype).eps)] * 2
        )


def masks(queries, keys):
    holes, positions = normal(queries, keys) > 0, np.arange(keys)
    return {
        "none": None,
        "holes": holes,
        "padding": positions < np.array([keys // 3, keys])[:, None, None, None],
        "window": abs(positions - np.arange(queries)[:, None] - keys // 2) < 5,
        "queries": normal(queries, 1) > 0,
        "transposed": holes.T.copy().T,
        "scalar": np.array(False),
        "added": np.where(holes, normal(4, queries, keys), -np.inf),
        "added window": np.broadcast_to(np.where(positions > keys // 2, 1.0, -np.inf), (2, 4, queries, keys)),
    }


@pytest.mark.parametrize("mask", masks(1, 1))
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(1, 131, 16), (3, 70, 16), (41, 133, 5), (70, 37, 19)]
)
def test_masks_over_many_blocks(parallel, queries, keys, width, is_causal, mask):
    given = masks(queries, keys)[mask]
    q, k, v = normal(2, 4, queries, width), normal(2, 2, keys, width), normal(2, 2, keys, 32 - width, seed=1)
    check(q, k, v, is_causal=is_causal, enable_gqa=True, **({} if given is None else {"attn_mask": given}))


def test_blocks_of_full_size():
    """The gradient takes two rounds."""
    q, k, v = (normal(800, 40, seed=seed, dtype="float32") for seed in range(3))
    check(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    "stacks",
    [
        [(2, 3), (), ()],
        [(), (2, 3), (2, 3)],
        [(2, 3), (2, 1), (1, 3)],
        [(3,), (3,), (2, 1)],
        [(2, 3, 2), (3, 1), (3, 1)],
    ],
)
def test_leading_axes_broadcast(parallel, stacks):
    check(normal(*stacks[0], 7, 3), normal(*stacks[1], 9, 3), normal(*stacks[2], 9, 2), is_causal=True)


@pytest.mark.parametrize("heads", [(3, 3), (1, 1), (12, 12), (1, 4), (2, 4), (4, 6)])
def test_grouped_heads(heads):
    check(normal(2, 12, 5, 3), normal(heads[0], 9, 3), normal(2, heads[1], 9, 2), enable_gqa=True)


@pytest.mark.parametrize("queries", [1, 23])
@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.mT.copy().mT,
        lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
        lambda x: np.stack([x, x], -2)[..., 0, :],
        lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
        lambda x: guarded(x, True),
        lambda x: guarded(x, False),
    ],
)
def test_layouts(parallel, layout, queries):
    for width in (7, 16):
        q, k, v = (layout(normal(3, n, width, seed=n + s)) for s, n in enumerate((queries, 37, 37)))
        check(q, k, v, attn_mask=layout(normal(3, queries, 37) > 0))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_precision_cache(dtype):
    k, v = normal(2, 40, 16, dtype=dtype), normal(2, 40, 16, seed=1, dtype=dtype)
    mask = np.where(normal(40) > 0, normal(40, seed=1), -np.inf).astype(k.dtype)
    check(normal(2, 1, 16, dtype=dtype), k, v, ulps=1, attn_mask=mask)
    q = normal(2, 20, 16, dtype="float32")
    assert_same(attention(q, k, v, mask), attention(q, *(x.astype("float32") for x in (k, v, mask))))


@pytest.mark.parametrize("queries", [1, 20])
def test_masked_out_cache_entries_do_not_affect_the_result(queries):
    q, k, v, g = (
        normal(3, queries, 16),
        normal(50, 16),
        normal(50, 16, seed=1),
        normal(3, queries, 16, seed=1),
    )
    seen = (np.arange(50) < 21) & (np.arange(50) != 4)
    expected = computed(q, k, v, g, attn_mask=seen)
    k[~seen], v[~seen] = np.inf, np.nan
    for found, clean in zip(computed(q, k, v, g, attn_mask=seen), expected, strict=True):
        assert_same(found, clean)


def test_scores_that_rise_steeply_from_block_to_block(parallel):
    k = normal(100, 2) + np.linspace(-900, 900, 100)[:, None]
    check(np.abs(normal(20, 2)), k, normal(100, 3), ulps=1e7)


@pytest.mark.parametrize("queries", [1, 20])
def test_huge_scores_keep_their_weights_in_the_gradient(queries):
    """The scores are first all equal, under a mask of the lowest float, and then one is far the largest."""
    q, k, v = (normal(n, 64, seed=seed, dtype="float32") for seed, n in enumerate((queries, 10, 10)))
    g, least = np.ones_like(q), np.full(10, np.finfo(np.float32).min)
    assert_close(computed(q, k, v, g, attn_mask=least)[3], np.full_like(v, queries / 10))
    assert_same(computed(1e9 * q, k, v, g)[3].sum(0), np.full(64, queries, np.float32))


@pytest.mark.parametrize(
    "shape", [(0, 3, 4, 2, 2), (2, 0, 4, 2, 2), (2, 3, 0, 2, 2), (2, 3, 4, 0, 2), (2, 3, 4, 2, 0)]
)
def test_empty_axes(shape):
    batch, queries, keys, width, value_width = shape
    q, k, v = (
        np.ones((batch, queries, width)),
        np.ones((batch, keys, width)),
        np.ones((batch, keys, value_width)),
    )
    out, *gradients = computed(q, k, v, np.ones((batch, queries, value_width)), is_causal=True)
    assert_close(out, np.full((batch, queries, value_width), float(keys > 0)))
    assert [x.shape for x in gradients] == [q.shape, k.shape, v.shape]


@pytest.mark.parametrize("queries", [1, 41])
@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_is_that_of_the_weights(parallel, queries, p):
    q, g = normal(2, 4, queries, 16), normal(2, 4, queries, 16, seed=1)
    k, v, options = normal(2, 133, 16), normal(2, 133, 16, seed=1), {"enable_gqa": True}
    nbt.nn.manual_seed(5)
    kept = dropout(np.ones((2, 4, queries, 133)), p).numpy()
    nbt.nn.manual_seed(5)
    found = computed(q, k, v, g, dropout_p=p, **options)
    for ours, theirs in zip(found, reference(q, k, v, g, kept=kept, **options), strict=True):
        assert_close(ours, theirs)


def test_each_replay_draws_its_own_dropout():
    def step(x):
        return nbt.grad(lambda x: (attention(x, x, x, dropout_p=0.5, is_causal=True) ** 2).sum())(x)

    x, runs = nbt.Tensor(normal(20, 3)), []
    for function in (step, nbt.fuse(step, strict=True)):
        nbt.nn.manual_seed(1)
        runs.append([function(x).numpy() for _ in range(3)])
    np.testing.assert_allclose(*runs)
    assert not np.allclose(*runs[1][1:])


def test_results_are_bitwise_equal_at_any_thread_count(monkeypatch):
    monkeypatch.setattr(tuning, "attention_blocks", ((384, 64), (12, 32)))
    arrays, runs = [normal(2, 300, 5, seed=seed) for seed in range(4)], []
    for threads in (1, 2, 5):
        monkeypatch.setattr(tuning, "task_size", 4096 // threads**4)
        nbt.set_num_threads(threads)
        nbt.nn.manual_seed(0)
        runs.append(computed(*arrays, attn_mask=masks(300, 300)["window"], dropout_p=0.1))
    for run in runs[1:]:
        for found, expected in zip(run, runs[0], strict=True):
            assert_same(found, expected)


def test_derivatives_of_a_mask_and_a_scale_to_second_order():
    def attend(q, k, v, mask, scale):
        nbt.nn.manual_seed(0)
        return attention(q.swapaxes(0, 1), k, v, mask, 0.2, True, scale=scale, enable_gqa=True)

    assert_gradients(
        attend, [normal(3, 4, 2), normal(2, 5, 2), normal(1, 5, 3), normal(4, 1, 5), normal(4, 1, 1)], 2
    )


def test_second_derivatives_of_grouped_heads_with_dropout():
    def attend(q, k, v):
        nbt.nn.manual_seed(0)
        return attention(q.swapaxes(0, 1), k, v, normal(3, 5) > -1, 0.2, enable_gqa=True)

    assert_gradients(attend, [normal(3, 4, 2), normal(2, 5, 2), normal(2, 1, 5, 3)], 2)


def test_per_example_gradients_of_shared_keys():
    def loss(k, q, mask):
        return (attention(q, k, k, mask, enable_gqa=True) ** 2).sum()

    k, qs, seen = normal(2, 5, 3), normal(3, 4, 20, 3), normal(3, 5) > 0
    expected = [nbt.grad(loss)(k, q, mask) for q, mask in zip(qs, seen, strict=True)]
    assert_close(nbt.vmap(nbt.grad(loss), (None, 0, 0))(*map(nbt.Tensor, (k, qs, seen))), np.stack(expected))


def test_heads_of_one_projection_join_again_with_no_copy():
    qkv = normal(2, 9, 3, 4, 5)
    q, k, v = (qkv[:, :, n].swapaxes(1, 2) for n in range(3))
    check(q, k, v, is_causal=True)
    assert attention(q, k, v).swapaxes(1, 2).reshape(2, 9, 20, copy=False).shape == (2, 9, 20)
    assert attention(q.copy(), k, v).numpy().flags.c_contiguous


def test_the_result_may_be_written_before_the_gradient_is_taken():
    x = tracked(normal(5, 3))
    out = attention(x, x, x)
    out *= 2
    assert_close(out.sum().gradient(x)[0], 2 * attention(x, x, x).sum().gradient(x)[0].numpy())


def test_a_fused_step_needs_no_python():
    @nbt.fuse
    def step(q, cache, position):
        return nbt.grad(lambda q: attention(q, *cache, nbt.arange(40) <= position, enable_gqa=True).sum())(q)

    found = str(nbt.explain(step, nbt.ones((6, 1, 16)), nbt.ones((2, 2, 40, 16)), nbt.asarray(7)))
    assert "scaled_dot_product_attention" in found
    assert "attention_gradient" in found
    assert "Python" not in found


def test_memory_is_linear_in_the_length():
    def peak(length):
        q, k, v = (tracked(normal(heads, length, 16, dtype="float32")) for heads in (2, 1, 1))
        seen = nbt.broadcast_to(nbt.arange(length) > 2, (2, length, length))
        nbt.empty_cache()
        tracemalloc.start()
        out = attention(q, k, v, seen, 0.1, True, enable_gqa=True)
        out.sum().gradient(q, k, v, create_graph=True)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    nbt.set_num_threads(2)
    _, short, long = map(peak, (64, 1024, 10_240))
    assert long < min(10 * short, 10_240 * 1024)


def test_an_invalid_dropout_probability_is_named_in_the_error():
    with pytest.raises(ValueError, match="scaled_dot_product_attention: dropout_p must be from 0 to 1"):
        attention(*np.ones((3, 2, 2)), dropout_p=1.5)
