"""A Hugging Face Llama as GGUF. `tools/check_gguf.py` has llama.cpp itself run such files."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._cli.main import main
from nbtensor.io import load_metadata, save_gguf
from nbtensor.quant import quantize
from tests.checks import assert_same
from tests.io.test_commands import failure
from tests.io.test_gguf import in_a_folder, read  # noqa: F401

CONFIG = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 6, "tie_word_embeddings": True}
CONFIG |= {"rope_theta": 100, "rope_scaling": None, "eos_token_id": 0}
TOKENIZER = {
    "model": {"type": "BPE", "vocab": {"<end>": 0, "a": 1, "é": 2, "aé": 3}, "merges": [["a", "é"]]},
    "added_tokens": [{"id": 0, "content": "<end>", "special": True}, {"id": 4, "content": "<x>"}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
}
LAYER = "model.layers.0"
TENSORS = {
    "model.embed_tokens": ("token_embd", (6, 32)),
    f"{LAYER}.input_layernorm": ("blk.0.attn_norm", (32,)),
    f"{LAYER}.post_attention_layernorm": ("blk.0.ffn_norm", (32,)),
    f"{LAYER}.self_attn.q_proj": ("blk.0.attn_q", (32, 32)),
    f"{LAYER}.self_attn.k_proj": ("blk.0.attn_k", (16, 32)),
    f"{LAYER}.self_attn.v_proj": ("blk.0.attn_v", (16, 32)),
    f"{LAYER}.self_attn.o_proj": ("blk.0.attn_output", (32, 32)),
    f"{LAYER}.mlp.gate_proj": ("blk.0.ffn_gate", (64, 32)),
    f"{LAYER}.mlp.up_proj": ("blk.0.ffn_up", (64, 32)),
    f"{LAYER}.mlp.down_proj": ("blk.0.ffn_down", (32, 64)),
    "model.norm": ("output_norm", (32,)),
}
RANDOM = np.random.default_rng(0)
WEIGHTS = {f"{name}.weight": RANDOM.normal(size=shape).astype("f2") for name, (_, shape) in TENSORS.items()}


def write_model(config=(), tokenizer=(), weights=WEIGHTS):
    Path("model").mkdir()
    files = {"config": CONFIG | dict(config), "tokenizer": TOKENIZER | dict(tokenizer)}
    for name, content in (files | {"tokenizer_config": {"chat_template": "{{ é }}"}}).items():
        Path(f"model/{name}.json").write_text(json.dumps(content, ensure_ascii=False), "utf-8")
    nbt.save("model/model.safetensors", weights)


def assert_holds(path, weights):
    """Within each head of the queries and keys, the two halves are interleaved."""
    tensors = read(path)[0]
    assert list(tensors) == [f"{name}.weight" for name, _ in TENSORS.values()]
    for name, found in zip(WEIGHTS, tensors.values(), strict=True):
        x = weights[name]
        x = x.dequantize().numpy() if isinstance(x, nbt.quant.QuantizedTensor) else x.astype("f4")
        if "q_proj" in name or "k_proj" in name:
            x = x[[head + row for head in range(0, len(x), 8) for row in (0, 4, 1, 5, 2, 6, 3, 7)]]
        np.testing.assert_array_equal(gguf.quants.dequantize(found.data, found.tensor_type), x)
    return [x.tensor_type.name for x in tensors.values()]


def test_a_directory_becomes_a_model():
    write_model()
    main(["convert", "model", "out.gguf"])
    assert assert_holds("out.gguf", WEIGHTS) == ["F16", "F32", "F32", *["F16"] * 7, "F32"]
    expected = {
        "general.architecture": "llama",
        "general.file_type": np.uint32(gguf.LlamaFileType.MOSTLY_F16),
        "llama.attention.head_count_kv": np.uint32(2),
        "llama.rope.dimension_count": np.uint32(8),
        "llama.rope.freq_base": np.float32(100),
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": ["<end>", "a", "é", "aé", "<x>", "[PAD5]"],
        "tokenizer.ggml.token_type": np.int32([3, 1, 1, 1, 4, 5]),
        "tokenizer.ggml.merges": ["a é"],
        "tokenizer.ggml.eos_token_id": np.uint32(0),
        "tokenizer.ggml.add_bos_token": np.False_,
        "tokenizer.chat_template": "{{ é }}",
    }
    assert repr({key: load_metadata("out.gguf")[key] for key in expected}) == repr(expected)


def test_keep_patterns_match_hugging_face_names():
    write_model()
    main(["quantize", "model", "out.gguf", "--scheme", "q4_0", "--keep", "*embed_tokens*"])
    weights = {name: quantize(x, "q4_0") if "proj" in name else x for name, x in WEIGHTS.items()}
    assert assert_holds("out.gguf", weights) == ["F16", "F32", "F32", *["Q4_0"] * 7, "F32"]


def test_a_quantized_state_dict_keeps_its_values_and_its_tie():
    write_model()
    state = {name: quantize(x, "q5_0") if x.ndim == 2 else x for name, x in WEIGHTS.items()}
    table = WEIGHTS["model.embed_tokens.weight"]
    save_gguf("a.gguf", state | {"lm_head.weight": quantize(table, "q5_0")}, {"a": "b"}, pretrained="model")
    assert assert_holds("a.gguf", state).count("Q5_0") == 8 and load_metadata("a.gguf")["a"] == "b"
    save_gguf("a.gguf", state | {"lm_head.weight": table}, pretrained="model")
    assert_same(nbt.load("a.gguf")["output.weight"], table)


def test_llama_3_gets_a_divisor_for_each_frequency():
    rope = {
        "rope_type": "llama3",
        "rope_theta": 1e4,
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
    }
    write_model({"rope_parameters": rope | {"original_max_position_embeddings": 50 * np.pi}})
    main(["convert", "model", "out.gguf"])
    # The frequencies rotate 25, 2.5, 0.25 and 0.025 times in the old context, and 2.5 is halfway from 1 to 4.
    np.testing.assert_allclose(nbt.load("out.gguf")["rope_freqs.weight"], [1, 2 / (1 + 1 / 8), 8, 8], 1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"model_type": "gpt2"}}, "architecture is 'gpt2'"),
        ({"config": {"rope_scaling": {"type": "yarn"}}}, "rope scaling is 'yarn'"),
        ({"config": {"rope_scaling": {"type": "linear"}}}, "damaged (KeyError('factor'))"),
        ({"config": {"hidden_act": "gelu"}}, "activation is 'gelu'"),
        ({"config": {"hidden_size": None}}, "'hidden_size'"),
        ({"config": {"num_key_value_heads": 4}}, "calls for floats of shape (32, 32)"),
        ({"config": {"tie_word_embeddings": False}}, "'lm_head.weight' is missing"),
        ({"config": {"vocab_size": 4}}, "has the id 4"),
        ({"weights": WEIGHTS | {"extra": np.ones(1)}}, "'extra' is not a tensor of the Llama"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Whitespace"}}}, "its pre-tokenizer"),
        ({"tokenizer": {"normalizer": {"type": "NFC"}}}, "normalizer"),
        ({"tokenizer": {"model": {"byte_fallback": True}}}, "SentencePiece"),
        ({"tokenizer": {"added_tokens": [{"id": 0, "content": "a", "lstrip": True}]}}, "lstrip"),
    ],
)
def test_what_would_come_out_wrong_is_refused(capsys, changes, message):
    write_model(**changes)
    assert message in failure(capsys, "convert", "model", "out.gguf")
    assert not Path("out.gguf").exists()
