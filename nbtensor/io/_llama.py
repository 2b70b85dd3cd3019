"""Converting a Hugging Face Llama for llama.cpp: its tensor names, row order and hyperparameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, float32, float64
from nbtensor._base.shapes import Shape
from nbtensor._core.state import wrap
from nbtensor.io import _gguf, _gguf_metadata, _safetensors, _vocabulary
from nbtensor.io._source import Entry, StoredValue
from nbtensor.quant import QuantizedTensor

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ROPE_DEFAULTS = {"rope_theta": 10000.0, "partial_rotary_factor": 1, "rope_type": "default"}


class GgufModel(NamedTuple):
    """A model ready to write as GGUF. `origins` maps each llama.cpp tensor name to Hugging Face's."""

    entries: dict[str, Entry]
    metadata: dict[str, Any]
    origins: dict[str, str]


class LlamaConfig:
    """A Llama's config.json, with the defaults that `transformers` would apply."""

    def __init__(self, settings: dict[str, Any]) -> None:
        if (kind := settings.get("model_type")) != "llama":
            raise ValueError(f"its architecture is {kind!r}, and only 'llama' is converted for llama.cpp")
        self.settings = settings = {key: value for key, value in settings.items() if value is not None}
        self.rope: dict[str, Any] = ROPE_DEFAULTS | settings
        for key in ("rope_parameters", "rope_scaling"):  # the newer and the older name
            rope = settings.get(key, {})
            self.rope |= ({"rope_type": rope["type"]} if "type" in rope else {}) | rope
        self.width, self.inner = self.size("hidden_size"), self.size("intermediate_size")
        self.layers, self.tokens = self.size("num_hidden_layers"), self.size("vocab_size")
        self.heads = self.size("num_attention_heads")
        self.key_heads = self.size("num_key_value_heads", self.heads)
        self.head_width = self.size("head_dim", self.width // self.heads)
        for what, value, known in (
            ("activation", settings.get("hidden_act", "silu"), ("silu", "swish")),
            ("rope scaling", self.rope["rope_type"], ("default", "linear", "llama3")),
            ("partial_rotary_factor", self.rope["partial_rotary_factor"], (1,)),
        ):
            if value not in known:
                raise ValueError(
                    f"its {what} is {value!r}, and only {' or '.join(map(repr, known))} is converted"
                )
        if self.head_width % 2 or self.heads % self.key_heads:
            raise ValueError(
                f"its head_dim ({self.head_width}) must be even, and its {self.heads} attention heads "
                f"must be a multiple of its {self.key_heads} key-value heads"
            )

    def size(self, key: str, default: int | None = None) -> int:
        if type(value := self.settings.get(key, default)) is not int or value < 1:
            raise ValueError(f"its config.json needs a positive integer as {key!r}, not {value!r:.40}")
        return value

    def shapes(self) -> dict[str, Shape]:
        """Return the shape of every tensor, by its Hugging Face name."""
        width, inner = self.width, self.inner
        queries, keys = self.heads * self.head_width, self.key_heads * self.head_width
        attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
        mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        layer: dict[str, Shape] = {
            f"{part}_layernorm.weight": (width,) for part in ("input", "post_attention")
        }
        for part, matrices, bias in (("self_attn", attention, "attention_bias"), ("mlp", mlp, "mlp_bias")):
            for name, shape in matrices.items():
                layer[f"{part}.{name}_proj.weight"] = shape
                if self.settings.get(bias):
                    layer[f"{part}.{name}_proj.bias"] = shape[:1]
        layers = {f"model.layers.{k}.{name}": layer[name] for k in range(self.layers) for name in layer}
        table = self.tokens, width
        return {EMBEDDING: table, **layers, "model.norm.weight": (width,), HEAD: table}


def convert_model(entries: Mapping[str, Entry], folder: Path) -> GgufModel:
    """Convert a model whose config and tokenizer are in `folder`. An unsupported one raises ValueError."""
    try:
        return _convert_model(entries, folder)
    except ValueError as error:
        cause = str(error)
    except (AttributeError, KeyError, TypeError) as error:  # a JSON field had an unexpected type
        cause = f"its configuration or tokenizer is damaged ({error!r})"
    raise ValueError(f"cannot convert {str(folder)!r} to GGUF: {cause}")


def _convert_model(entries: Mapping[str, Entry], folder: Path) -> GgufModel:
    gguf, config = _gguf.import_gguf(), LlamaConfig(given := _json(folder / "config.json"))
    writer = gguf.GGUFWriter(None, "llama")  # it knows each setting's key and type
    _add_settings(writer, config)
    _vocabulary.add(
        writer, _json(folder / "tokenizer.json"), folder, config.tokens, given.get("eos_token_id")
    )
    metadata = {
        key: numbers.type(item.value) if (numbers := _gguf_metadata.NUMBERS.get(item.type)) else item.value
        for key, item in writer.kv_data[0].items()
    }
    entries, names = (
        _validate_weights(entries, config),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers),
    )
    origins = {names.get_name(name, (".weight", ".bias")): name for name in entries}
    tensors = {new: _reorder_rows(old, entries[old], config.head_width) for new, old in origins.items()}
    if config.rope["rope_type"] == "llama3":
        divisors = wrap(_frequency_divisors(config))
        tensors["rope_freqs.weight"] = Entry(divisors.shape, float32, lambda: divisors)
    return GgufModel(tensors, metadata, origins)


def _json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"it has no {path.name}")
    return _safetensors.parse_json(path.read_bytes(), f"its {path.name}")


def _add_settings(writer: Any, config: LlamaConfig) -> None:
    writer.add_file_type(0)  # a placeholder until the tensors' types are known
    writer.add_vocab_size(config.tokens)
    writer.add_context_length(config.size("max_position_embeddings", 2048))
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.inner)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.key_heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_layer_norm_rms_eps(config.settings.get("rms_norm_eps", 1e-6))
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rope["rope_theta"])
    if config.rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(_gguf.import_gguf().RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope["factor"])


def _frequency_divisors(config: LlamaConfig) -> Array:
    """Return Llama 3's RoPE scaling: `factor` at low frequencies, 1 at high ones, and a blend in between."""
    rope, width = config.rope, config.head_width
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, width, 2) / width)
    rotations = frequencies * rope["original_max_position_embeddings"] / math.tau
    multipliers = np.interp(
        rotations, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
    )
    return (1 / multipliers).astype(float32)


def _validate_weights(entries: Mapping[str, Entry], config: LlamaConfig) -> dict[str, Entry]:
    """Validate the entries against `config`, and return them in layer order, without a tied output head."""
    weights = {name: entry for name, entry in entries.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.layers > len(weights):
        raise ValueError(
            f"it has {len(weights)} tensors, too few for the {config.layers} layers in config.json"
        )
    shapes, tied = config.shapes(), config.settings.get("tie_word_embeddings")
    if tied and HEAD in weights:
        weights.setdefault(EMBEDDING, weights[HEAD])
    if tied and (HEAD not in weights or _same(weights[HEAD].read(), weights[EMBEDDING].read())):
        weights.pop(HEAD, None)
        del shapes[HEAD]
    for name in weights:
        if name not in shapes:
            raise ValueError(f"{name!r} is not a tensor of the Llama that config.json describes")
    for name, shape in shapes.items():
        if name not in weights:
            raise ValueError(f"{name!r} is missing")
        if weights[name].shape != shape or not dtypes.is_float(weights[name].dtype):
            has = f"{weights[name].kind} of shape {weights[name].shape}"
            raise ValueError(f"{name!r} is {has}, but config.json calls for floats of shape {shape}")
    return {name: weights[name] for name in shapes}


def _same(a: StoredValue, b: StoredValue) -> bool:
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
        return a._format == b._format and all(map(_same, a._parts, b._parts))
    if isinstance(a, QuantizedTensor) or isinstance(b, QuantizedTensor):
        return False
    return a.shape == b.shape and bool((a == b.to(a.device)).all())


def _reorder_rows(name: str, entry: Entry, head_width: int) -> Entry:
    """Return `entry` with its rows in llama.cpp's order, and in float32 if it is a vector or float64.

    For rotary embeddings, Hugging Face pairs each row in the first half of a head with one in the second
    half, while llama.cpp pairs adjacent rows. Only whole rows move, so no code or scale changes.
    """
    as_float32 = len(entry.shape) == 1 or entry.dtype == float64

    def read() -> StoredValue:
        value = entry.read()
        if as_float32:
            value = value.dequantize() if isinstance(value, QuantizedTensor) else value.astype(float32)
        if ".q_proj." in name or ".k_proj." in name:
            value = value[np.arange(len(value)).reshape(-1, 2, head_width // 2).swapaxes(1, 2).ravel()]
        return value

    return (
        Entry(entry.shape, float32, read) if as_float32 else Entry(entry.shape, entry.dtype, read, entry.form)
    )
