"""Perplexity by transformers: transformers_perplexity.py MODEL TEXT LENGTH WINDOWS"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, text, length, count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
tokens = AutoTokenizer.from_pretrained(folder).encode(text.read_text()[: 16 * length * count])
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
with torch.inference_mode():
    windows = torch.tensor(tokens).unfold(0, length, length - 1)[:count]
    losses = [model(window, labels=window, use_cache=False).loss for window in windows.split(1)]
print(torch.stack(losses).mean().exp().item())
