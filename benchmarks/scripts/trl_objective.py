"""TRL's trainers for DPO, GRPO and distillation, with nothing on that costs time on a CPU."""

import contextlib
import json
import sys
import time

import datasets
import rewards
import transformers
import trl
from lora_job import adapted, dtype, encode, options, records, tokenizer
from trl.experimental import gkd

STEP = options.batch_size * (options.samples if options.objective == "grpo" else 1)
COMMON = {
    "output_dir": options.output,
    "max_steps": options.steps,
    "per_device_train_batch_size": options.rows_per_pass,
    "gradient_accumulation_steps": STEP // options.rows_per_pass,
    "train_sampling_strategy": "sequential",
    "learning_rate": options.lr,
    "lr_scheduler_type": "cosine",
    "optim": "adamw_torch_fused",
    "use_cpu": options.device == "cpu",
    "bf16": options.dtype == "bfloat16",
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def prompt(record):
    asked = [{"role": "user", "content": record["question"]}]
    return tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)


def dpo():
    rows = [
        {"prompt": prompt(r), "chosen": r["chosen"], "rejected": r["rejected"]} for r in records
    ]
    return trl.DPOTrainer, trl.DPOConfig(**COMMON), rows, {}


def distill():
    rows = [{"prompt": prompt(record), "input_ids": encode(record)[0]} for record in records]
    teacher = transformers.AutoModelForCausalLM.from_pretrained(
        options.teacher, dtype=dtype, attn_implementation=options.attention
    )
    return (
        gkd.GKDTrainer,
        gkd.GKDConfig(beta=0, lmbda=0, **COMMON),
        rows,
        {"teacher_model": teacher},
    )


def grpo():
    """All of a step's answers are written in one batch."""

    def digits(completions, **_):
        return [*map(rewards.digits, completions)]

    settings = trl.GRPOConfig(
        num_generations=options.samples,
        max_completion_length=options.max_tokens,
        shuffle_dataset=False,
        **COMMON,
    )
    rows = [{"prompt": prompt(record)} for record in records]
    return trl.GRPOTrainer, settings, rows, {"reward_funcs": digits}


with contextlib.redirect_stdout(sys.stderr):
    kind, settings, rows, more = {"dpo": dpo, "distill": distill, "grpo": grpo}[options.objective]()
    data = datasets.Dataset.from_list(rows)
    trainer = kind(adapted, args=settings, train_dataset=data, processing_class=tokenizer, **more)
    started = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - started
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(json.dumps({"seconds": seconds, "final_loss": losses[-1]}))
