"""What the PEFT and TRL contenders share: their arguments, rows and model, and their report."""

import argparse
import ctypes
import itertools
import json
import platform
import time
from pathlib import Path

import peft
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("-o", dest="output", required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--max-length", type=int, default=2048)
parser.add_argument("--quantize-base", choices=["nf4"])
parser.add_argument("--full", action="store_true")
parser.add_argument("--targets", choices=["all-linear"], help="with experts and routers")
parser.add_argument("--experts", help="transformers' implementation of them")
parser.add_argument("--device", default="cpu")
parser.add_argument("--dtype", default="float32")
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--rows-per-pass", type=int, default=1)
parser.add_argument("--objective", default="sft")
parser.add_argument("--lr", type=float, default=2e-4)
parser.add_argument("--teacher")
parser.add_argument("--samples", type=int)
parser.add_argument("--max-tokens", type=int)
parser.add_argument("--default-allocator", action="store_true")
options = parser.parse_args()

# Keeping freed memory saves a page fault for every 4 KiB.
if platform.libc_ver()[0] == "glibc" and not options.default_allocator:
    for threshold in (-1, -3):  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(threshold, 2**31 - 1)

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)


def encode(row):
    """A row's tokens, and where its answer starts."""
    question = [{"role": "user", "content": row["question"]}]
    prompt = row["question"]
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(prompt + row["answer"] + tokenizer.eos_token)
    return ids[: options.max_length], len(tokenizer.encode(prompt))


with options.data.open() as file:
    records = [*map(json.loads, itertools.islice(file, options.batch_size * options.steps))]

dtype = getattr(torch, options.dtype)
quantization = options.quantize_base and transformers.BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=dtype,
)
torch.manual_seed(0)
network = transformers.AutoModelForCausalLM.from_pretrained(
    options.model,
    dtype=torch.float32 if options.full else dtype,  # bfloat16 would round small steps away
    attn_implementation=options.attention,
    experts_implementation=options.experts,
    quantization_config=quantization,
    device_map=options.device,
)
config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
if options.targets:  # what PEFT's all-linear does for Mixtral and Qwen, and not for Granite
    config.target_parameters = ["experts.gate_up_proj", "experts.down_proj", "router.weight"]
    config.rank_pattern, config.alpha_pattern = {"gate_up_proj": 32}, {"gate_up_proj": 64}
if options.full:
    adapted = network.train()
else:
    adapted = peft.get_peft_model(network, config, autocast_adapter_dtype=False).train()


def report(started, loss):
    seconds = time.perf_counter() - started
    adapted.save_pretrained(options.output)
    tokens = sum(len(encode(record)[0]) for record in records)
    print(json.dumps({"tokens_per_second": tokens / seconds, "final_loss": loss}))
