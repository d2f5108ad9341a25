"""The figures of `afinar diff`, by safetensors and torch: torch_diff.py FIRST SECOND [ROWS]

With ROWS, each tensor is taken that many rows at a time, which keeps the work in the cache.
"""

import json
import sys

import torch
from safetensors import safe_open

first, second = (safe_open(path, "pt") for path in sys.argv[1:3])
rows = int(sys.argv[3]) if sys.argv[3:] else sys.maxsize
figures = {}
for name in first.keys():  # noqa: SIM118
    whole = first.get_tensor(name), second.get_tensor(name)
    parts = []
    for pair in zip(*(tensor.split(min(rows, len(tensor))) for tensor in whole), strict=True):
        a, b = (part.flatten().double() for part in pair)
        products = a @ b, a @ a, b @ b
        gap = b.sub_(a).abs_()
        parts.append(torch.stack([gap.max(), gap.sum(), a.abs_().sum(), *products]))
    sums = torch.stack(parts)
    distance, magnitude, ab, aa, bb = sums[:, 1:].sum(0).tolist()
    figures[name] = {
        "mean_absolute_diff": distance / whole[0].numel(),
        "max_absolute_diff": sums[:, 0].max().item(),
        "relative_diff_percent": 100 * distance / magnitude,
        "cosine_similarity": ab / (aa * bb) ** 0.5,
    }
print(json.dumps(figures))
