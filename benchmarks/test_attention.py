"""Attention and its gradient, beside PyTorch on the same data."""

import numpy as np
import pytest

import nbtensor as nbt

# The batch size, the numbers of query heads, key heads, queries and keys, the width of a head, and options
CASES = {
    "causal_grouped": (1, 9, 3, 2048, 2048, 64, {"is_causal": True}),
    "causal": (2, 4, 4, 1024, 1024, 64, {"is_causal": True}),
    "short": (16, 4, 4, 128, 128, 32, {"is_causal": True}),
    "one_long_head": (1, 1, 1, 4096, 4096, 64, {"is_causal": True}),
    "unmasked": (2, 4, 4, 1024, 1024, 64, {}),
    "padding": (2, 4, 4, 1024, 1024, 64, {"attn_mask": "padding"}),
    "added_mask": (2, 4, 4, 1024, 1024, 64, {"attn_mask": "added"}),
    "dropout": (2, 4, 4, 512, 512, 64, {"is_causal": True, "dropout_p": 0.1}),
    "odd_sizes": (3, 5, 5, 333, 517, 43, {}),
    "one_token": (1, 32, 8, 1, 4096, 128, {}),
}


def attention_call(library, name, backward):
    """Return a call that gives the attention, or with `backward` the gradient of the queries."""
    batch, heads, key_heads, queries, keys, width, options = CASES[name]
    random = np.random.default_rng(0)
    sizes = (heads, queries), (key_heads, keys), (key_heads, keys), (heads, queries)
    *inputs, cotangent = (
        library.asarray(random.standard_normal((batch, *n, width), np.float32)) for n in sizes
    )
    if options.get("attn_mask") == "padding":
        mask = np.arange(keys) < np.linspace(keys, keys // 2, batch)[:, None, None, None]
        options = {"attn_mask": library.asarray(mask)}
    elif options.get("attn_mask") == "added":
        options = {"attn_mask": library.asarray(random.standard_normal((queries, keys), np.float32))}

    def call():
        leaves = [x.detach().requires_grad_(backward) for x in inputs]
        out = library.nn.functional.scaled_dot_product_attention(
            *leaves, enable_gqa=heads > key_heads, **options
        )
        if not backward:
            return out
        out.backward(cotangent)
        return leaves[0].grad

    return call


@pytest.mark.parametrize("library", ["nbtensor", "torch"])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "gradient"])
@pytest.mark.parametrize("name", CASES)
def test_attention(benchmark, name, backward, library):
    benchmark.group = f"attention {name} gradient" if backward else f"attention {name}"
    benchmark.extra_info |= {"layer": name, "column": library, "backward": backward}
    call = attention_call(pytest.importorskip(library), name, backward)
    result = benchmark.pedantic(call, rounds=5, warmup_rounds=1)
    if name != "dropout":
        np.testing.assert_allclose(attention_call(nbt, name, backward)(), result.numpy(), 1e-4, 1e-4)
