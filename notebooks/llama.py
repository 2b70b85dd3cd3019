"""A Llama, with the parameter names that Hugging Face gives it, and greedy generation."""

import json
from pathlib import Path
from types import SimpleNamespace

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from tokenizers import Tokenizer

import nbtensor as nbt
from nbtensor import nn
from nbtensor.nn import functional

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rotate(x, cos, sin):
    """Apply the rotary embedding. Each value in the first half of a head pairs with one in the second."""
    first, second = nbt.split(x, 2, axis=-1)
    return nbt.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nn.Module):
    def __init__(self, config):
        width, self.head_width = config.hidden_size, config.hidden_size // config.num_attention_heads
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.head_width, bias=False)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.head_width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)

    def forward(self, x, cos, sin, positions, cache):
        query, key, value = (
            project(x).reshape(*x.shape[:2], -1, self.head_width).swapaxes(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key, seen = rotate(query, cos, sin), rotate(key, cos, sin), None
        if cache is not None:
            cache[0][:, :, positions], cache[1][:, :, positions] = key, value
            key, value = cache
            seen = nbt.arange(key.shape[2], device=x.device) <= positions[:, None]
        mixed = functional.scaled_dot_product_attention(
            query, key, value, seen, is_causal=cache is None, enable_gqa=True
        )
        return self.o_proj(mixed.swapaxes(1, 2).reshape(x.shape))


class FeedForward(nn.Module):
    def __init__(self, config):
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config):
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x, cos, sin, positions, cache):
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, positions, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config):
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        pairs = config.hidden_size // config.num_attention_heads // 2
        frequencies = config.rope_theta ** (-nbt.arange(pairs, dtype=nbt.float32) / pairs)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, tokens, start, caches):
        x = self.embed_tokens(tokens)
        positions = start + nbt.arange(x.shape[1], device=x.device)
        angles = positions[:, None].astype(nbt.float32) * self.frequencies
        cos, sin = nbt.cos(angles).astype(x.dtype), nbt.sin(angles).astype(x.dtype)
        for layer, cache in zip(self.layers, caches or [None] * len(self.layers), strict=True):
            x = layer(x, cos, sin, positions, cache)
        return self.norm(x)


class Llama(nn.Module):
    def __init__(self, config):
        if getattr(config, "rope_scaling", None) or not config.tie_word_embeddings:
            raise ValueError("this Llama needs a config with tie_word_embeddings and with no rope_scaling")
        self.config = config
        self.model = Decoder(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, tokens, start=0, caches=None):
        """Return the logits for `tokens` of shape (batch, length), which follow `start` cached tokens."""
        return self.lm_head(self.model(tokens, start, caches))

    def empty_caches(self, length, batch=1):
        """Return a key-value cache of `length` tokens for each layer."""
        config, like = self.config, self.model.norm.weight
        shape = batch, config.num_key_value_heads, length, config.hidden_size // config.num_attention_heads
        return [[nbt.zeros(shape, like.dtype, device=like.device) for _ in "kv"] for _ in self.model.layers]


def download(name=NAME):
    """Return the directory that has the model's files."""
    disable_progress_bars()
    return Path(
        snapshot_download(name, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"])
    )


def load(name=NAME):
    """Return the model, in float32 and frozen, and its tokenizer."""
    folder = download(name)
    config = SimpleNamespace(**json.loads((folder / "config.json").read_bytes()))
    with nn.skip_init():
        model = Llama(config)
    weights = nbt.load(folder, mmap=True)
    model.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    return model.requires_grad_(False).eval(), Tokenizer.from_file(str(folder / "tokenizer.json"))


@nbt.fuse(strict=True)
def step(model, token, position, caches):
    """The likeliest next token. The position is a tensor and no shape changes, so one trace serves."""
    return model(token, position, caches).argmax(-1)


def generate(model, prompt, count, room=256):
    """Yield up to `count` tokens that follow those of `prompt`. The cache holds `room` tokens in all."""
    caches, device = model.empty_caches(room), model.model.norm.weight.device
    token = model(nbt.Tensor([prompt], device=device), 0, caches)[:, -1:].argmax(-1)
    for position in range(len(prompt), len(prompt) + count):
        yield token.item()
        if token.item() == model.config.eos_token_id:
            return
        token = step(model, token, nbt.Tensor(position, device=device), caches)


def chat(question):
    """Return `question` in SmolLM2's chat template."""
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
