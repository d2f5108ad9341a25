"""Runs in the peers' environment: a few steps of plain gradient descent in each of TRL's trainers.

Its argument is a JSON file of cases. Each leaves its adapter and its losses in its output folder.
"""

import json
import sys
from pathlib import Path

import datasets
import peft
import transformers
import trl
from trl.experimental import cpo, gkd, orpo


class ReplayingGrpo(trl.GRPOTrainer):
    """Is handed its samples."""

    def _generate_single_turn(self, prompt_ids, *_, **__):
        written = {tuple(prompt): answers for prompt, answers in self.replayed.pop(0)}
        return [written[tuple(prompt)].pop(0) for prompt in prompt_ids], None, None


def texts(completion_ids):
    """TRL hides every special token from a reward. afinar hides only the answer's end."""
    tokenizer = trainer.processing_class
    return [tokenizer.decode(ids).removesuffix(tokenizer.eos_token) for ids in completion_ids]


def letters(completion_ids, **_):
    return [text.count("e") for text in texts(completion_ids)]


def evenness(completion_ids, **_):
    return [None if "z" in text else len(text) % 2 for text in texts(completion_ids)]


TRAINERS = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig),
    "simpo": (cpo.CPOTrainer, cpo.CPOConfig),
    "distill": (gkd.GKDTrainer, gkd.GKDConfig),
    "grpo": (ReplayingGrpo, trl.GRPOConfig),
}
load = transformers.AutoModelForCausalLM.from_pretrained
datasets.Dataset.shuffle = lambda self, **_: self  # KTO's estimate depends on the rows' order

for case in json.loads(Path(sys.argv[1]).read_text()):
    trainer_type, config_type = TRAINERS[case["objective"]]
    config = config_type(
        output_dir=case["output"],
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        train_sampling_strategy="sequential",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **case["settings"],
    )
    extra = {"teacher_model": load(case["teacher"])} if "teacher" in case else {}
    extra |= {"reward_funcs": [letters, evenness]} if "samples" in case else {}
    trainer = trainer_type(
        model=peft.PeftModel.from_pretrained(
            load(case["base"]), case["adapter"], is_trainable=True
        ),
        args=config,
        train_dataset=datasets.Dataset.from_list(case["rows"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(case["base"]),
        **extra,
    )
    trainer.replayed = case.get("samples")
    trainer.train()
    trainer.model.save_pretrained(case["output"], selected_adapters=["default"])
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    Path(case["output"], "losses.json").write_text(json.dumps(losses))
