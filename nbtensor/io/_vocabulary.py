"""Converting a Hugging Face tokenizer to GGUF metadata."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nbtensor.io import _gguf

LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
SPLIT = {"type": "Split", "pattern": {"Regex": LLAMA_3_WORDS}, "behavior": "Isolated", "invert": False}
# A GGUF file only names one of llama.cpp's built-in pre-tokenizers. For each name, these are its steps and
# its `ignore_merges`: whether a word that is in the vocabulary skips the BPE merges.
PRE_TOKENIZERS = {
    "gpt-2": ([BYTES], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, BYTES], False),
    "llama-bpe": ([SPLIT, BYTES | {"use_regex": False}], True),
}


def add(writer: Any, tokenizer: dict[str, Any], folder: Path, size: int, eos_ids: Any) -> None:
    """Add the tokenizer's metadata to `writer`.

    `size` is the number of rows in the embedding, which may exceed the number of tokens. `eos_ids` is the
    config's `eos_token_id`, which the `gguf` package ignores if it is a list.
    """
    gguf = _gguf.import_gguf()
    writer.add_tokenizer_model(gguf.BpeVocab.tokenizer_model)
    writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
    tokens, kinds = zip(*_tokens(tokenizer, size), strict=True)
    writer.add_token_list(list(tokens))
    writer.add_token_types([gguf.TokenType[kind].value for kind in kinds])
    special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=size)
    if not special.merges:
        raise ValueError("its tokenizer has no merges")
    special.add_special_token.setdefault("bos", False)  # otherwise llama.cpp uses the pre-tokenizer's default
    if isinstance(eos_ids, list) and eos_ids:
        special.special_token_ids.setdefault("eos", eos_ids[0])
    special.add_to_gguf(writer, quiet=True)


def _pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    model, outer = tokenizer["model"], tokenizer.get("pre_tokenizer") or {}
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type", "BPE") != "BPE" or model.get("byte_fallback") or affixed:
        raise ValueError("only byte-level BPE tokenizers are converted, and not SentencePiece or others")
    if tokenizer.get("normalizer") not in (None, {"type": "Sequence", "normalizers": []}):
        raise ValueError("its tokenizer has a normalizer, which llama.cpp would not apply")
    steps = [
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for step in outer.get("pretokenizers", [outer])
    ]
    steps = [{"use_regex": True} | step if step.get("type") == "ByteLevel" else step for step in steps]
    for name, known in PRE_TOKENIZERS.items():
        if (steps, bool(model.get("ignore_merges"))) == known:
            return name
    raise ValueError(
        "its pre-tokenizer is not that of GPT-2, SmolLM or Llama 3, so llama.cpp might split text wrongly"
    )


def _tokens(tokenizer: dict[str, Any], size: int) -> list[tuple[str, str]]:
    """Return each id's text and type. `gguf.BpeVocab` would lose special tokens in the main vocabulary."""
    by_id = {number: (text, "NORMAL") for text, number in tokenizer["model"]["vocab"].items()}
    for token in tokenizer.get("added_tokens") or []:
        for option in ("lstrip", "rstrip", "single_word"):
            if token.get(option):
                raise ValueError(f"its token {token['content']!r} has {option}, which GGUF cannot express")
        by_id[token["id"]] = token["content"], "CONTROL" if token.get("special") else "USER_DEFINED"
    if (last := max(by_id, default=0)) >= size:
        raise ValueError(f"its tokenizer has the id {last:,}, but the embedding has {size:,} rows")
    return [by_id.get(number) or (f"[PAD{number}]", "UNUSED") for number in range(size)]
