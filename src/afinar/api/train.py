"""Fine-tuning a LoRA adapter."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from afinar import progress
from afinar.adapters.origin import with_base
from afinar.api.load import load
from afinar.api.model_half import DataOptions, model_half
from afinar.api.options import InputPath, Model, OptionError, command, option_names, options
from afinar.api.save import WriteOptions
from afinar.api.train_method import MethodOptions
from afinar.checkpoint import Tensor
from afinar.formats import atomic, saving
from afinar.formats.table import FOLDER, has_model_suffix
from afinar.optim import Scheduler, warmup_cosine


@options
class TrainOptions(WriteOptions, DataOptions, MethodOptions):
    model: Model
    """The model to fine-tune."""
    _: KW_ONLY
    data: InputPath
    """JSON Lines, each row with `messages`, or with `prompt` and `completion`."""
    output: Path
    """The folder for the adapter."""
    lr: PositiveFloat = 2e-4
    """The peak learning rate."""
    lr_min: NonNegativeFloat = 0.0
    """The rate that the cosine decays to."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the rate rises from 0. The default is a twentieth of all steps."""
    epochs: PositiveFloat | None = None
    """Passes over the data. The default is 1."""
    steps: PositiveInt | None = None
    """Optimizer steps, in place of epochs."""
    batch_size: PositiveInt = 8
    """Rows in a step."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Clip the gradient to this norm."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the adapter's first values and the order of rows."""
    shuffle: bool = True
    """Take the rows in a new random order in each epoch."""

    def __post_init__(self) -> None:
        MethodOptions.__post_init__(self)
        if self.epochs and self.steps:
            raise OptionError({"steps": "cannot be given together with epochs."})
        if self.lr_min > self.lr:
            raise OptionError({"lr_min": f"is above the peak rate of {self.lr}."})
        if has_model_suffix(self.output):
            raise OptionError({"output": f"an adapter is a folder, not a {self.output.suffix}."})


@dataclass(frozen=True)
class TrainReport:
    output: str
    dry_run: bool
    rows: int
    rows_cut: int
    rows_dropped: int
    steps: int
    trainable_parameters: int
    dtype: str
    warnings: list[str]
    losses: tuple[float, ...] = ()
    final_loss: float | None = None
    tokens: int = 0
    seconds: float = 0.0
    tokens_per_second: float = 0.0


@command(TrainOptions)
def train(options: TrainOptions) -> TrainReport:
    """Train a LoRA adapter on all linear layers, with loss on the answers, in PEFT's format."""
    rows = options.read(options.data)
    model = load(options.model)
    inputs = [*model.sources, options.data]
    atomic.check_destination(options.output, inputs, is_folder=True, force=options.force)
    with model_half():
        import torch

        from afinar.data.chat import Chat
        from afinar.data.examples import encode_rows, length_limit
        from afinar.training.loop import batches, fit
        from afinar.training.trainee import prepare

        trainee = prepare(model, options.method(), options.seed)
        max_length = length_limit(trainee.skeleton.config, options.max_length)
        data = encode_rows(rows, Chat.of(model), max_length)
        steps_in_epoch = math.ceil(len(data.examples) / options.batch_size)
        steps = options.steps or math.ceil((options.epochs or 1) * steps_in_epoch)
        warmup = steps // 20 if options.warmup_steps is None else options.warmup_steps
        warnings = [*model.warnings, *data.warnings(options.data, max_length)]
        if warmup >= steps:
            warnings.append(f"All {steps} steps are warm-up, so the rate never reaches its peak.")
        plan = TrainReport(
            output=str(options.output),
            dry_run=options.dry_run,
            rows=len(data.examples),
            rows_cut=data.cut,
            rows_dropped=data.dropped,
            steps=steps,
            trainable_parameters=trainee.trainable_parameters,
            dtype=trainee.compute.name,
            warnings=warnings,
        )
        if options.dry_run:
            return plan

        progress.say(f"Training {steps} steps on {plan.rows} rows with {trainee.description}")
        network = trainee.build().train()
        trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        history = fit(
            network,
            torch.optim.AdamW(trained.values(), weight_decay=options.weight_decay, fused=True),
            Scheduler(warmup_cosine(options.lr, options.lr_min, warmup, steps)),
            batches(data.examples, options.batch_size, options.seed if options.shuffle else None),
            steps,
            options.max_grad_norm,
        )
    unrecorded = {"model", "output", "adapter", *option_names(WriteOptions)}
    settings = {name: value for name, value in vars(options).items() if name not in unrecorded}
    adapter = trainee.export(
        {name: Tensor.of(p.detach().cpu().numpy(), name) for name, p in trained.items()},
        settings | {"data": options.data.name, "dtype": plan.dtype},
    )
    if trainee.lora:
        adapter = with_base(adapter, model, options.output)
    saving.save(adapter, options.output, format=FOLDER, force=options.force, sync=options.sync)
    return replace(
        plan,
        warnings=list(dict.fromkeys([*warnings, *adapter.warnings])),
        losses=tuple(history.losses),
        final_loss=history.losses[-1],
        tokens=history.tokens,
        seconds=history.seconds,
        tokens_per_second=history.tokens / history.seconds,
    )
