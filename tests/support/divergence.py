"""How far a quantized model's predictions are from the original's, by transformers."""

import random

import torch
import transformers

from tests.support import tiny

HELD_OUT = " ".join(random.Random(1).choices(tiny.TEXT.split(), k=800))


def between(original, changed):
    """The mean KL divergence between two arrays of logits."""
    exact, other = (torch.as_tensor(x).double().log_softmax(-1) for x in (original, changed))
    return float((exact.exp() * (exact - other)).sum(-1).mean())


def of(quantized, folder, text=HELD_OUT):
    """For a checkpoint that was made from the model in `folder`."""
    built = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    windows = tokens[0, :768].view(3, -1)
    with torch.no_grad():
        original = built(windows).logits
        for name, tensor in quantized.items():
            built.get_parameter(name).copy_(torch.from_numpy(tensor.numpy()))
        return between(original, built(windows).logits)
