"""The options that shape a training run, whatever is trained."""

import math
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from afinar import optim
from afinar.api.data_options import OptionalSources
from afinar.api.options import ByteCount, options
from afinar.errors import OptionError

if TYPE_CHECKING:
    from afinar.training.run import Hyperparameters

_Share = Annotated[float, Field(gt=0, lt=1)]


class _Unsaid(float):
    """A default that can be told from the same number, given."""


UNSAID_LR = _Unsaid(2e-4)


@options
class LoopOptions:
    _: KW_ONLY
    epochs: PositiveFloat | None = None
    """Passes over the data. The default is 1."""
    steps: PositiveInt | None = None
    """Optimizer steps, in place of epochs."""
    batch_size: PositiveInt = 8
    """Rows in a step, over all processes. It is split as memory requires."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds new weights, dropout, the order of rows and the validation split."""
    shuffle: bool = True
    """Take the rows in a new random order in each epoch."""

    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    """torch's optimizer of that name."""
    lr: PositiveFloat = UNSAID_LR
    """The peak learning rate. Unless it is given, dpo, simpo and kto take 5e-5, and grpo 1e-4."""
    lora_plus: PositiveFloat | None = None
    """Train the adapter's B factors at this many times the rate (LoRA+)."""
    schedule: Literal["warmup_cosine", "cosine", "linear", "constant", "step"] = "warmup_cosine"
    """How the rate changes after the warm-up."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the rate rises from 0. The default is a twentieth of all steps for
    warmup_cosine, and 0 for the other schedules."""
    lr_min: NonNegativeFloat = 0.0
    """The rate that the schedule decays to."""
    decay_every: PositiveInt | None = None
    """Steps between the drops of the step schedule. The default gives three equal stages."""
    decay_factor: _Share | None = None
    """What each of those drops multiplies the rate by. The default is 0.1."""
    weight_decay: NonNegativeFloat = 0.0
    """The optimizer's weight decay, for matrices only."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm; 0 turns clipping off."""

    validation: OptionalSources = None
    """Held-out rows, whose loss is measured before, during and after training."""
    validation_split: _Share | None = None
    """Hold out this share of the data for that, in place of a file."""
    validate_every: PositiveInt | None = None
    """Steps between validations. The default is an epoch, or a fifth of the run if shorter."""
    patience: PositiveInt | None = None
    """Stop early, after this many validations in a row that are no better than the best."""
    keep_best: bool = False
    """Write the weights with the lowest validation loss, and not the last."""

    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. The default is to save one every five minutes."""
    resume: bool = False
    """Go on from the checkpoint in OUTPUT.run, if there is one."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in OUTPUT.tensorboard."""
    report_to: Literal["wandb", "mlflow", "trackio"] | None = None
    """Also give the options and the metrics to this tracker, as a run named after the output."""
    max_memory: ByteCount | None = None
    """Plan for each process to use this much of its device, such as 6GB. The default is 80%."""
    shard: bool = False
    """Under torchrun, split the weights among the processes, for a model too large for one."""

    def __post_init__(self) -> None:
        problems = {}
        if self.epochs and self.steps:
            problems["steps"] = "cannot be given together with epochs."
        if self.lr_min > self.lr:
            problems["lr_min"] = f"is above the peak rate of {self.lr}."
        if self.validation and self.validation_split:
            problems["validation_split"] = "cannot be given together with a validation file."
        unused = {
            "the constant schedule": ["lr_min"] * (self.schedule == "constant"),
            "any schedule but step": ["decay_every", "decay_factor"] * (self.schedule != "step"),
            "no validation file or split": ["validate_every", "patience", "keep_best"]
            * (not (self.validation or self.validation_split)),
        }
        for case, names in unused.items():
            problems |= {
                name: f"has no effect with {case}." for name in names if getattr(self, name)
            }
        if problems:
            raise OptionError(problems)

    def repeats(self, rows: int) -> bool:
        return self.total_steps(rows) > self._epoch(rows)

    def total_steps(self, rows: int) -> int:
        # Rounded first, or 1.1 epochs of 10 steps would come to 12.
        return self.steps or max(1, math.ceil(round((self.epochs or 1) * self._epoch(rows), 9)))

    def hyperparameters(self, rows: int) -> "Hyperparameters":
        from afinar.training.run import Hyperparameters

        steps = self.total_steps(rows)
        return Hyperparameters(
            steps=steps,
            batch_size=self.batch_size,
            seed=self.seed,
            shuffle=self.shuffle,
            optimizer=self.optimizer,
            lr=self.lr,
            schedule=self._rates(steps),
            lora_plus=self.lora_plus or 1.0,
            weight_decay=self.weight_decay,
            max_grad_norm=self.max_grad_norm or None,
            validate_every=self.validate_every or min(self._epoch(rows), math.ceil(steps / 5)),
            patience=self.patience,
            keep_best=self.keep_best,
            max_memory=int(self.max_memory or 0) or None,
        )

    def warmup(self, steps: int) -> int:
        if self.warmup_steps is not None:
            return self.warmup_steps
        return steps // 20 if self.schedule == "warmup_cosine" else 0

    def _rates(self, steps: int) -> optim.Schedule:
        warmup = self.warmup(steps)
        match self.schedule:
            case "warmup_cosine" | "cosine":
                return optim.cosine(self.lr, self.lr_min, steps, warmup_steps=warmup)
            case "linear":
                return optim.linear(self.lr, self.lr_min, steps, warmup_steps=warmup)
            case "constant":
                return optim.constant(self.lr, warmup_steps=warmup)
            case "step":
                every = self.decay_every or max(1, math.ceil((steps - warmup) / 3))
                return optim.step_decay(
                    self.lr, self.lr_min, every, self.decay_factor or 0.1, warmup_steps=warmup
                )

    def _epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)
