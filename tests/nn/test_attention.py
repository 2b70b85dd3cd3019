"""What a mask hides from attention stays hidden, even if it is NaN or infinite."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.nn.functional import scaled_dot_product_attention as attention
from tests.checks import assert_close, assert_same, tracked

ALLOWED = np.array(
    [[1, 0, 1, 0, 0], [1, 1, 0, 0, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1], [1, 1, 1, 1, 1]], bool
)
MASKS = {
    "boolean": {"attn_mask": ALLOWED},
    "additive": {"attn_mask": np.where(ALLOWED, 0.5, -np.inf)},
    "causal": {"is_causal": True},
}


def derivatives(q, k, v, **options):
    """Return results and derivatives for the first three queries, which never see the last two keys."""
    inputs = q, k, v = [tracked(x) for x in (q, k, v)]
    out = attention(*inputs, **options)[..., :3, :]
    loss = (out * out).sum()
    gradients = loss.gradient(*inputs, create_graph=True)
    return out, *loss.gradient(*inputs), *gradients, *sum((s * s).sum() for s in gradients).gradient(*inputs)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("poisoned", ["k", "v", "qkv"])
def test_masked_positions_change_no_result_or_derivative(path, mask, bad, poisoned):
    inputs = dict(zip("qkv", np.random.default_rng(0).normal(size=(3, 2, 5, 4)), strict=True))
    expected = derivatives(**inputs, **MASKS[mask])
    for name in poisoned:
        inputs[name][0, 3, 1] = inputs[name][:, 4] = bad
    for found, clean in zip(derivatives(**inputs, **MASKS[mask]), expected, strict=True):
        assert_close(found, clean.numpy())


def test_unmasked_values_keep_their_nan_and_infinities(path):
    v = [[2, 2, 2, 2], [np.inf, -np.inf, np.nan, 4], [-np.inf, -1, 1, 6]]
    expected = [[2, 2, 2, 2], [np.inf, -np.inf, np.nan, 3], [np.nan, -np.inf, np.nan, 4]]
    assert_close(attention(np.ones((3, 1)), np.ones((3, 1)), v, is_causal=True), expected)


def test_an_unmasked_nan_key_gives_nan_even_against_zeros(path):
    out = attention(np.zeros((2, 1)), [[1.0], [np.nan]], np.zeros((2, 1)), is_causal=True)
    assert_same(out, [[0], [np.nan]])


def test_a_trace_made_on_finite_values_still_hides_nan():
    fused = nbt.fuse(lambda x, v, mask: attention(x[:1], x, v, mask))
    for last in (5.0, np.nan):
        assert (
            fused(nbt.ones((3, 1)), nbt.Tensor([[2], [4], [last]]), nbt.Tensor([True, True, False])).item()
            == 3
        )


def test_the_operands_and_the_result_may_be_overwritten_before_the_gradient():
    arrays = [np.random.default_rng(0).normal(size=(heads, 5, 4)) for heads in (4, 2, 2)]

    def loss(overwrites, *leaves):
        operands = [x * 1 for x in leaves]
        out = attention(*operands, is_causal=True, enable_gqa=True)
        total = (out * 1 * arrays[0]).sum()
        for x in (*operands, out) if overwrites else ():
            x[...] = 7
        return total

    found, expected = (nbt.grad(loss, (1, 2, 3))(way, *map(nbt.asarray, arrays)) for way in (True, False))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
