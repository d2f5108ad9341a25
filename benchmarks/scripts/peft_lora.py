"""The fastest transformers + PEFT loop that we can write for LoRA on question/answer rows.

Logits are computed for the answer's positions only, the optimizer is fused, nothing is padded when
a pass holds one row, and glibc is told to keep freed memory, which saves a page fault for every
4 KiB. Rows, schedule and loss are those of `afinar train --no-shuffle`.
"""

import argparse
import ctypes
import json
import platform
import time

import peft
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--dtype", default="float32")
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--rows-per-pass", type=int, default=1)
parser.add_argument("--default-allocator", action="store_true")
options = parser.parse_args()
BATCH = 8

if platform.libc_ver()[0] == "glibc" and not options.default_allocator:
    for threshold in (-1, -3):  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(threshold, 2**31 - 1)

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)


def encode(line):
    row = json.loads(line)
    question = [{"role": "user", "content": row["question"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(prompt + row["answer"] + tokenizer.eos_token)
    return torch.tensor(ids), len(tokenizer.encode(prompt))


def summed_loss(rows):
    inputs = torch.nn.utils.rnn.pad_sequence([ids[:-1] for ids, _ in rows], batch_first=True)
    hidden = network.model(input_ids=inputs, use_cache=False).last_hidden_state
    answers = [hidden[i, start - 1 : len(ids) - 1] for i, (ids, start) in enumerate(rows)]
    targets = torch.cat([ids[start:] for ids, start in rows])
    logits = network.lm_head(torch.cat(answers)).float()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")


with open(options.data) as file:  # noqa: PTH123
    rows = [encode(next(file)) for _ in range(BATCH * options.steps)]
torch.manual_seed(0)
network = transformers.AutoModelForCausalLM.from_pretrained(
    options.model, dtype=getattr(torch, options.dtype), attn_implementation=options.attention
)
config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
peft.get_peft_model(network, config, autocast_adapter_dtype=False).train()
trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0, fused=True)
schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 0, options.steps)

started = time.perf_counter()
for step in range(options.steps):
    batch = sorted(rows[BATCH * step : BATCH * (step + 1)], key=lambda row: len(row[0]))
    supervised = sum(len(ids) - start for ids, start in batch)
    loss = 0.0
    for first in range(0, BATCH, options.rows_per_pass):
        share = summed_loss(batch[first : first + options.rows_per_pass]) / supervised
        share.backward()
        loss += share.item()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
seconds = time.perf_counter() - started

tokens = sum(len(ids) for ids, _ in rows)
print(json.dumps({"tokens_per_second": tokens / seconds, "final_loss": loss, "tokens": tokens}))
