"""What to say of an option that a command lacks. No hint is better than a wrong one."""

import difflib
import re
from collections.abc import Callable, Collection

_THEIR_NAMES = {
    "model": "model_name_or_path model_name base_model hf_path",
    "data": "dataset_name dataset datasets train_file train_dataset data_path",
    "output": "output_dir out_dir out_path outfile save_path mlx_path",
    "lr": "learning_rate",
    "lr_min": "min_lr",
    "schedule": "lr_scheduler_type lr_scheduler lr_schedule scheduler",
    "optimizer": "optim",
    "epochs": "num_train_epochs num_epochs",
    "steps": "max_steps iters",
    "batch_size": "per_device_train_batch_size train_batch_size",
    "max_length": "max_seq_length max_seq_len sequence_len cutoff_len",
    "max_grad_norm": "gradient_clipping",
    "rank": "r lora_r lora_rank max_rank",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "targets": "lora_target_modules target_modules",
    "rslora": "use_rslora peft_use_rslora",
    "dora": "use_dora peft_use_dora",
    "lora_plus": "loraplus_lr_ratio",
    "adapter": "resume_adapter_file lora_model_dir",
    "objective": "rl",
    "beta": "rl_beta dpo_beta pref_beta orpo_alpha",
    "sft_weight": "rpo_alpha cpo_alpha pref_ftx",
    "gamma": "simpo_gamma",
    "teacher": "teacher_model teacher_model_name_or_path",
    "on_policy": "lmbda",
    "reward": "reward_funcs",
    "samples": "num_generations",
    "validation": "eval_dataset test_datasets validation_file",
    "validation_split": "val_set_size",
    "validate_every": "eval_steps steps_per_eval",
    "patience": "early_stopping_patience",
    "keep_best": "load_best_model_at_end",
    "checkpoint_every": "save_steps save_every",
    "resume": "resume_from_checkpoint auto_resume_from_checkpoints",
    "force": "overwrite_output_dir overwrite",
    "text_column": "dataset_text_field",
    "chat_template": "chat_template_path chat_template_jinja",
    "template_args": "chat_template_kwargs chat_template_config",
    "shard": "fsdp deepspeed",
    "seed": "random_seed",
    "threads": "num_threads",
    "max_tokens": "max_new_tokens max_completion_length",
    "temperature": "temp",
    "system": "system_prompt",
    "dtype": "torch_dtype out_dtype",
    "type": "outtype",
    "group_size": "q_group_size",
    "method": "merge_method",
    "base": "base_model",
    "tokenizer": "tokenizer_source",
    "max_shard_size": "out_shard_size",
}
"""Our options, each with what TRL, Axolotl, mlx-lm, mergekit or llama.cpp call the same thing."""

_ADVICE = {
    "gradient_accumulation_steps grad_accumulation_steps micro_batch_size": (
        "{batch_size} counts the rows of a whole step, which is split as memory requires."
    ),
    "gradient_checkpointing grad_checkpoint": (
        "Activations are recomputed whenever they would not fit in {max_memory}."
    ),
    "warmup_ratio": "{warmup_steps} takes a number of steps.",
    "use_peft lora train fine_tune_type": "The default is LoRA. See also {dora} and {full}.",
    "lora_target_linear": "Every linear layer is adapted, unless there are {targets}.",
    "num_layers lora_layers": "{targets} chooses layers by name, such as 'layers.2?.*'.",
    "load_in_4bit qlora": "For QLoRA, give {quantize_base} the value nf4.",
    "bf16": "Give {dtype} the value bfloat16.",
    "fp16": "Give {dtype} the value float16.",
    "use_cpu no_cuda": "Give {device} the value cpu.",
    "q_bits bits": "Choose a {type}, such as int4 or q4_k_m.",
    "wandb use_wandb wandb_project": "Give {report_to} the value wandb.",
    "mlflow use_mlflow": "Give {report_to} the value mlflow.",
    "trackio": "Give {report_to} the value trackio.",
    "logging_steps steps_per_report": "Every step is in metrics.jsonl, and goes to {report_to}.",
    "eval_strategy evaluation_strategy": "A {validation} is run every {validate_every} steps.",
    "packing sample_packing": "The {batch_size} rows of a step are always packed.",
    "mask_prompt completion_only_loss assistant_only_loss train_on_inputs": (
        "Only answers are trained, as {preview} shows."
    ),
    "tokenizer processing_class": "A {model} has its own. In Python: afinar.load(m, tokenizer=t).",
    "push_to_hub hub_model_id upload_repo": "`afinar push` uploads an {output}.",
    "adapter_path": "The {output} is where it is written, and {adapter} one to go on training.",
    "adapter adapter_path": "Name the {model} as BASE+ADAPTER.",
}
"""For those that are not the same thing. A sentence fits a command that has the options in it."""


def hint(given: str, valid: Collection[str], spell: Callable[[str], str] = str) -> str:
    """A sentence with a leading space, or nothing. `spell` gives an option as the user must."""
    name = given.lstrip("-").replace("-", "_").lower()
    ours = [own for own, theirs in _THEIR_NAMES.items() if name in theirs.split() and own in valid]
    advice = [text for theirs, text in _ADVICE.items() if name in theirs.split()]
    if name in valid:
        ours = [name]
    for text in () if ours else advice:
        if all(option in valid for option in re.findall(r"{(\w+)}", text)):
            return " " + re.sub(r"{(\w+)}", lambda option: spell(option[1]), text)
    if not (ours or advice):
        ours = [own for own in valid if _is_slip(name, own)]
    return f" Did you mean '{spell(ours[0])}'?" if len(ours) == 1 else ""


def _is_slip(given: str, own: str) -> bool:
    """Whether each word is ours, cut short or mistyped. Sharing a word, as top_k and top_p do, is
    no sign of meaning the same."""
    if given.replace("_", "") == own.replace("_", ""):
        return True
    words, ours = given.split("_"), own.split("_")
    return len(words) == len(ours) and all(map(_is_near, words, ours))


def _is_near(word: str, ours: str) -> bool:
    is_cut = len(word) >= 4 and ours.startswith(word)
    is_mistyped = word[:1] == ours[:1] and difflib.SequenceMatcher(None, word, ours).ratio() >= 0.75
    return is_cut or (is_mistyped and word.isalpha())
