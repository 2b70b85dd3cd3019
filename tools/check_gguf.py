"""Convert small random Llamas to GGUF, and compare llama.cpp's tokens and logits with `transformers`.

It needs `transformers`, PyTorch, and llama.cpp's programs on the PATH.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from nbtensor._cli.main import main
from nbtensor.io._vocabulary import LLAMA_3_WORDS

TOLERANCE = 5e-3  # relative to the largest logit; llama.cpp's cache is float16
PROMPT = "It's 12345 o'clock,  naïve  🙂\n\n  def f(x):\treturn x**20 + 3.14; the class of the object"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 1024}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
CASES = {
    "gpt-2": ([WORDS], {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "smollm": (
        [pre_tokenizers.Digits(individual_digits=True), WORDS],
        {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "llama-bpe": (
        [
            pre_tokenizers.Split(Regex(LLAMA_3_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ],
        {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 64}},
    ),
}


def trained_tokenizer(steps: list[Any], like_llama_3: bool) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE(ignore_merges=like_llama_3))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=WORDS.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*topics.values(), *[PROMPT] * 100], trainer)
    if like_llama_3:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def agrees(name: str, folder: Path) -> bool:
    """Return whether llama.cpp gives the same tokens and logits as `transformers` for one of `CASES`."""
    steps, settings = CASES[name]
    model = LlamaForCausalLM(LlamaConfig(**SIZES, **settings)).requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(0.5 * (weight.ndim == 1), 0.2)
    tokenizer = trained_tokenizer(steps, name == "llama-bpe")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    main(["convert", str(folder), str(folder / "model.gguf")])
    command = ["llama-debug", "-m", "model.gguf", "-p", PROMPT, "-t", "1", "--save-logits"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, stdin=subprocess.DEVNULL)

    tokens = tokenizer.encode(PROMPT)
    expected = model(torch.tensor([tokens])).logits[0, -1].numpy()
    same = np.fromfile(folder / "data/llamacpp-model-tokens.bin", np.int32).tolist() == tokens
    error = abs(np.fromfile(folder / "data/llamacpp-model.bin", np.float32) - expected).max()
    error /= abs(expected).max()
    print(
        f"{name}: {len(tokens)} tokens are {'equal' if same else 'NOT equal'}; logits differ by {error:.1e}"
    )
    return same and error < TOLERANCE


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as scratch:
    results = [agrees(name, Path(scratch, name)) for name in CASES]
sys.exit(not all(results))
