"""Compare the notebooks' Llama with the reference one. It needs `transformers` and PyTorch."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1] / "notebooks"))
import llama

TOKENS, TOLERANCE = 48, 1e-3

model, tokenizer = llama.load()
prompt = tokenizer.encode(llama.chat("Why is the sky blue?")).ids
reference = AutoModelForCausalLM.from_pretrained(llama.download(), dtype=torch.float32)
with torch.no_grad():
    tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, do_sample=False)
    logits = reference(tokens).logits.numpy()

worst = abs(model(tokens.numpy()).numpy() - logits).max()
found, expected = list(llama.generate(model, prompt, TOKENS)), tokens[0, len(prompt) :].tolist()
print(tokenizer.decode(found))
print(f"{len(found)} greedy tokens are {'equal' if found == expected else 'NOT equal'} to the reference's")
print(f"The greatest difference between logits is {worst:.1e}")
sys.exit(found != expected or not worst < TOLERANCE)
