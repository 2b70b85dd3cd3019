"""Compare the notebooks' sentence encoder with the reference one. It needs `transformers` and PyTorch."""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "notebooks"))
import minilm
import summaries

TOLERANCE = 1e-4

sentences = [sentence for _, _, sentence in summaries.load()]
tokens = AutoTokenizer.from_pretrained(minilm.NAME)(sentences, padding=True, return_tensors="pt")
with torch.no_grad():
    states = AutoModel.from_pretrained(minilm.NAME)(**tokens).last_hidden_state
expected = torch.nn.functional.normalize((states * tokens["attention_mask"][..., None]).sum(1))

worst = abs(minilm.embed(*minilm.download(), sentences).numpy() - expected.numpy()).max()
print(f"Over {len(sentences):,} sentences, the greatest difference is {worst:.1e}")
sys.exit(not worst < TOLERANCE)
