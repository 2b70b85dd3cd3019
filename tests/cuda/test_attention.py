"""Attention and its gradient over several tiles and segments, as on the CPU."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.nn.functional import scaled_dot_product_attention as attention
from tests.cuda.checks import assert_agrees, assert_as_on_cpu, dense, sample, spaced

pytestmark = pytest.mark.gpu


def with_gradients(**options):
    def attend(q, k, v, *mask):
        nbt.nn.manual_seed(0)
        inputs = [x.detach().requires_grad_() for x in (q.swapaxes(-3, -2), k, v)]
        out = attention(*inputs, *mask, enable_gqa=True, **options)
        return out.detach(), *(out * out).sum().gradient(*inputs)

    return attend


def operands(dtype, queries, keys, width, value_width):
    shapes = (2, queries, 4, width), (2, keys, width), (2, keys, value_width)
    return [sample(dtype, *shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("blocks", [1, 256])
@pytest.mark.parametrize("mask", ["causal", "holes", "window", "added"])
def test_masks_and_dropout(sizes, mask, blocks):
    sizes(attention_blocks=blocks)
    holes = sample("bool", 70, 150)
    holes[3] = False
    given = {
        "causal": [],
        "holes": [holes],
        "window": [abs(np.arange(150) - 100) < 9],
        "added": [np.where(holes, sample("float32", 4, 70, 150), -np.inf)],
    }
    attend = with_gradients(is_causal=mask == "causal", dropout_p=0.2 * (mask != "window"))
    assert_as_on_cpu(attend, *operands("float32", 70, 150, 35, 9), *given[mask], ulps=64, scale=8)


def test_wide_heads_of_float64_with_gaps():
    arrays = operands("float64", 9, 40, 70, 67)
    assert_as_on_cpu(with_gradients(is_causal=True), *arrays, ulps=64, scale=8, layout=spaced)


def test_a_fused_token_against_a_cache_of_halves_whose_unused_part_is_nan():
    def step(q, k, v, position):
        return attention(q, k, v, nbt.arange(300, device=q.device) <= position, enable_gqa=True)

    q, (k, v) = sample("float32", 6, 1, 16), sample("bfloat16", 2, 2, 300, 16)
    k[:, 200:] = v[:, 200:] = np.nan
    fused = nbt.fuse(step, strict=True)
    for position in map(np.array, (0, 199)):
        expected = step(*map(nbt.Tensor, (q, k, v, position)))
        assert np.isfinite(expected.numpy()).all()
        assert_agrees(fused(*map(dense, (q, k, v, position))), expected, ulps=32)
