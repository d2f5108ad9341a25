"""The fastest transformers + PEFT loop that we can write for LoRA on question/answer rows.

Logits are computed for the answer's positions only, the optimizer is fused, and nothing is padded
when a micro-batch holds one row. Rows, schedule and loss are those of `afinar train --no-shuffle`.
"""

import time

import torch
import transformers
from lora_job import dtype, encode, network, options, records, report

rows = [encode(record) for record in records]


@torch.autocast(options.device, dtype, enabled=dtype != network.dtype)
def summed_loss(part):
    tokens = [torch.tensor(ids, device=options.device) for ids, _ in part]
    inputs = torch.nn.utils.rnn.pad_sequence([ids[:-1] for ids in tokens], batch_first=True)
    hidden = network.base_model(input_ids=inputs, use_cache=False).last_hidden_state
    answers = [hidden[i, start - 1 : len(ids) - 1] for i, (ids, start) in enumerate(part)]
    targets = torch.cat([ids[start:] for ids, (_, start) in zip(tokens, part, strict=True)])
    states = torch.cat(answers) / getattr(network.config, "logits_scaling", 1)
    logits = network.lm_head(states).float()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")


trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=options.lr, weight_decay=0, fused=True)
schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 0, options.steps)

started = time.perf_counter()
for offset in range(0, len(rows), options.batch_size):
    batch = sorted(rows[offset : offset + options.batch_size], key=lambda row: len(row[0]))
    supervised = sum(len(ids) - start for ids, start in batch)
    loss = 0.0
    for first in range(0, len(batch), options.rows_per_pass):
        share = summed_loss(batch[first : first + options.rows_per_pass]) / supervised
        share.backward()
        loss += share.detach()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
report(started, loss.item())
