"""TRL's SFTTrainer on the job of peft_lora.py, with nothing on that costs time on a CPU."""

import contextlib
import sys
import time

import datasets
import trl
from lora_job import adapted, encode, options, records, report, tokenizer

rows = [encode(record) for record in records]
labelled = [{"input_ids": ids, "labels": [-100] * start + ids[start:]} for ids, start in rows]
settings = trl.SFTConfig(
    output_dir=options.output,
    max_steps=options.steps,
    per_device_train_batch_size=options.rows_per_pass,
    gradient_accumulation_steps=options.batch_size // options.rows_per_pass,
    train_sampling_strategy="sequential",
    max_length=options.max_length,
    learning_rate=2e-4,
    lr_scheduler_type="cosine",
    optim="adamw_torch_fused",
    use_cpu=options.device == "cpu",
    bf16=options.dtype == "bfloat16",
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
with contextlib.redirect_stdout(sys.stderr):
    data = datasets.Dataset.from_list(labelled)
    trainer = trl.SFTTrainer(adapted, settings, train_dataset=data, processing_class=tokenizer)
    started = time.perf_counter()
    trainer.train()
report(started, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1])
