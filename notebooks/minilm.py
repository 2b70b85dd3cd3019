"""The forward pass of all-MiniLM-L6-v2, on float or quantized weights."""

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import disable_progress_bars
from tokenizers import Tokenizer

import nbtensor as nbt
from nbtensor.nn import functional
from nbtensor.quant import QuantizedTensor

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, WIDTH = 6, 12, 384


def download():
    """Return the weights and the tokenizer."""
    disable_progress_bars()
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding()
    return nbt.load(hf_hub_download(NAME, "model.safetensors")), tokenizer


def encode(weights, ids, mask):
    def rows(name, which):
        found = weights[f"embeddings.{name}_embeddings.weight"][which]
        return found.dequantize() if isinstance(found, QuantizedTensor) else found

    def linear(name, x):
        weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return (nbt.quant if isinstance(weight, QuantizedTensor) else functional).linear(x, weight, bias)

    def norm(name, x):
        weight, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return functional.layer_norm(x, WIDTH, weight, bias, eps=1e-12)

    x = norm("embeddings", rows("word", ids) + rows("position", slice(ids.shape[1])) + rows("token_type", 0))
    for layer in (f"encoder.layer.{k}" for k in range(LAYERS)):
        query, key, value = (
            linear(f"{layer}.attention.self.{part}", x).reshape(*ids.shape, HEADS, -1).swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, mask[:, None, None])
        mixed = linear(f"{layer}.attention.output.dense", mixed.swapaxes(1, 2).reshape(x.shape))
        x = norm(f"{layer}.attention.output", x + mixed)
        hidden = functional.gelu(linear(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", hidden))
    return nbt.normalize((x * mask[..., None]).sum(axis=1))


def embed(weights, tokenizer, sentences, batch=64):
    """Return a unit vector for each sentence. Batches are sorted by length, to need little padding."""
    vectors = nbt.empty((len(sentences), WIDTH), dtype=nbt.float32)
    order = np.argsort([len(sentence) for sentence in sentences])
    for part in np.split(order, range(batch, len(order), batch)):
        tokens = tokenizer.encode_batch([sentences[k] for k in part])
        ids, mask = np.array([t.ids for t in tokens]), np.array([t.attention_mask for t in tokens], bool)
        vectors[part] = encode(weights, ids, mask)
    return vectors
