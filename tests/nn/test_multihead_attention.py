"""`MultiheadAttention`, against one head at a time in NumPy."""

import numpy as np
import pytest
import scipy.special

import nbtensor as nbt
from nbtensor import nn
from tests.checks import assert_close, assert_gradients, assert_same, tracked

PADDING = np.array([[False, False, True, True], [False, True, False, False]])
LATER = ~np.tri(4, dtype=bool)
either_way = pytest.mark.parametrize("need_weights", [False, True])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def made(**options):
    layer = nn.MultiheadAttention(6, 2, dtype="float64", **options)
    for k, x in enumerate(layer.parameters()):
        x.data = normal(*x.shape, seed=k) / 2
    return layer


def attended(layer, inputs, added):
    """Return the reference attention for one sequence, with the mask `added` to each head's scores."""
    own = {name: x.numpy() for name, x in layer.state_dict().items()}
    matrices = [own.get(f"{name}_proj_weight") for name in "qkv"]
    matrices = np.split(own["in_proj_weight"], 3) if matrices[0] is None else matrices
    q, k, v = (
        x @ w.T + b for x, w, b in zip(inputs, matrices, np.split(own["in_proj_bias"], 3), strict=True)
    )
    if "bias_k" in own:
        k, v = np.vstack([k, own["bias_k"][0], np.zeros(6)]), np.vstack([v, own["bias_v"][0], np.zeros(6)])
        added = np.pad(added, [(0, 0), (0, 0), (0, 2)])
    heads = slice(3), slice(3, 6)
    weights = scipy.special.softmax([q[:, head] @ k[:, head].T / np.sqrt(3) for head in heads] + added, -1)
    out = np.hstack([part @ v[:, head] for part, head in zip(weights, heads, strict=True)])
    return out @ own["out_proj.weight"].T + own["out_proj.bias"], weights


@either_way
@pytest.mark.parametrize("extra", [False, True])
def test_causal_self_attention_with_padding(extra, need_weights):
    layer, x = made(batch_first=True, add_bias_kv=extra, add_zero_attn=extra), normal(2, 4, 6)
    out, weights = layer(x, x, x, PADDING, need_weights, is_causal=True)
    assert (weights is not None) == need_weights
    for k in range(2):
        expected = attended(layer, [x[k]] * 3, np.where([LATER | PADDING[k]] * 2, -np.inf, 0))
        assert_close(out[k], expected[0])
        if need_weights:
            assert_close(weights[k], expected[1].mean(0))


@either_way
@pytest.mark.parametrize("widths", [(6, 6), (2, 5)])
def test_cross_attention_with_an_additive_mask_for_each_head(widths, need_weights):
    layer, terms = made(kdim=widths[0], vdim=widths[1]), normal(2, 2, 3, 4)
    inputs = normal(3, 2, 6), normal(4, 2, widths[0], seed=1), normal(4, 2, widths[1], seed=2)
    out, weights = layer(*inputs, PADDING, need_weights, terms.reshape(4, 3, 4), False)
    alone = [x[:, 1] for x in inputs]
    expected = attended(layer, alone, np.where(PADDING[1], -np.inf, terms[1]))
    assert_close(out[:, 1], expected[0])
    assert_close(layer(*alone, PADDING[1], need_weights, terms[1])[0], expected[0])
    if need_weights:
        assert_close(weights[1], expected[1])


@either_way
def test_a_fully_masked_query_gives_the_bias(need_weights):
    layer, x = made(), tracked(normal(4, 6))
    out = layer(x, x, x, np.ones(4, bool), need_weights)[0]
    assert_same(out, np.tile(layer.out_proj.bias.numpy(), (4, 1)))
    assert_same(out.sum().gradient(x)[0], np.zeros((4, 6)))


@either_way
def test_transforms(need_weights):
    layer, xs = made(batch_first=True), normal(2, 4, 6)

    def attend(x, padding=PADDING):
        return layer(x, x, x, padding, need_weights, LATER)[0]

    assert_gradients(attend, [xs], 2)
    assert_close(nbt.fuse(attend, strict=True)(xs), attend(xs).numpy())
    assert_close(nbt.vmap(attend)(xs, PADDING), attend(xs).numpy())


@either_way
def test_dropout_acts_only_while_training(need_weights):
    layer, x = made(dropout=1.0, bias=False), normal(4, 6)
    assert not layer(x, x, x, None, need_weights)[0].any()
    assert_close(layer.eval()(x, x, x, None, need_weights)[0], made(bias=False)(x, x, x)[0].numpy())


def test_the_output_projection_may_be_any_module():
    layer, x = made(), normal(4, 6)
    expected, projection = layer(x, x, x)[0].numpy(), layer.out_proj
    layer.out_proj = nn.Identity()
    assert_close(projection(layer(x, x, x)[0]), expected)


X = np.ones((4, 2, 6))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda: nn.MultiheadAttention(6, 4)),
        (ValueError, lambda: nn.MultiheadAttention(6, 0)),
        (ValueError, lambda: made()(X, X[:, :1], X[:, :1])),
        (ValueError, lambda: made()(X, X, X[:3])),
        (ValueError, lambda: made(kdim=2)(X, X, X)),
        (ValueError, lambda: made()(X, X, X, PADDING.T)),
        (ValueError, lambda: made()(X, X, X, attn_mask=np.ones((2, 4, 4)))),
        (TypeError, lambda: made()(X, X, X, PADDING.astype(int))),
    ],
)
def test_bad_input_raises(error, call):
    with pytest.raises(error, match="MultiheadAttention"):
        call()
