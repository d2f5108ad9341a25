"""Fine-tuning a LoRA adapter."""

import math
import os
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from afinar import progress
from afinar.adapters.config import new_config
from afinar.api.load import load
from afinar.api.model_half import DataOptions, model_half
from afinar.api.options import InputPath, Model, OptionError, command, option_names, options
from afinar.api.save import WriteOptions
from afinar.checkpoint import Checkpoint, SideFiles, Tensor
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.side_files import ADAPTER_CONFIG, dump_json
from afinar.data.rows import read_rows
from afinar.formats import atomic, saving
from afinar.formats.table import FOLDER, has_model_suffix
from afinar.optim import Scheduler, warmup_cosine

if TYPE_CHECKING:
    from afinar.nn.lora import Lora


@options
class TrainOptions(WriteOptions, DataOptions):
    model: Model
    """The model to fine-tune."""
    _: KW_ONLY
    data: InputPath
    """JSON Lines, each row with `messages`, or with `prompt` and `completion`."""
    output: Path
    """The folder for the adapter."""
    rank: PositiveInt = 16
    """The rank of the update to each linear layer."""
    alpha: PositiveFloat = 32.0
    """The update is scaled by alpha / rank."""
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
    dtype: Literal["auto", "float32", "bfloat16", "int16"] = "auto"
    """The arithmetic of the frozen model; auto is the fastest on this processor."""

    def __post_init__(self) -> None:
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
    rows = read_rows(options.data, options.columns)
    model = load(options.model)
    inputs = [*model.sources, options.data]
    atomic.check_destination(options.output, inputs, is_folder=True, force=options.force)
    with model_half():
        import torch

        from afinar.data.chat import Chat
        from afinar.data.examples import encode_rows, length_limit
        from afinar.nn import llama, loading
        from afinar.nn.lora import new_lora
        from afinar.nn.network import build_network
        from afinar.nn.precision import choose_precision
        from afinar.training.loop import batches, fit

        skeleton = loading.skeleton(loading.load_config(model))
        max_length = length_limit(skeleton.config, options.max_length)
        data = encode_rows(rows, Chat.of(model), max_length)
        steps_in_epoch = math.ceil(len(data.examples) / options.batch_size)
        steps = options.steps or math.ceil((options.epochs or 1) * steps_in_epoch)
        lora = new_lora(skeleton, options.rank, options.alpha, options.seed)
        own_decoder = llama.fits(model, skeleton)
        precision = choose_precision(options.dtype, own_decoder)
        warmup = steps // 20 if options.warmup_steps is None else options.warmup_steps
        warnings = [*model.warnings, *data.warnings(options.data, max_length)]
        if warmup >= steps:
            warnings.append(f"All {steps} steps are warm-up, so the rate never reaches its peak.")
        if not (model.provenance.get("model") or model.provenance.get("path")):
            warnings.append(
                f"The adapter cannot record its base: use it as MODEL+{options.output}."
            )
        plan = TrainReport(
            output=str(options.output),
            dry_run=options.dry_run,
            rows=len(data.examples),
            rows_cut=data.cut,
            rows_dropped=data.dropped,
            steps=steps,
            trainable_parameters=sum(factor.numel() for factor in lora.parameters),
            dtype=precision.name,
            warnings=warnings,
        )
        if options.dry_run:
            return plan

        code = "afinar's fused decoder" if own_decoder else "the model's own code"
        progress.say(f"Training {steps} steps on {plan.rows} rows with {code}, in {plan.dtype}")
        history = fit(
            build_network(model, skeleton, lora, precision),
            torch.optim.AdamW(lora.parameters, weight_decay=options.weight_decay, fused=True),
            Scheduler(warmup_cosine(options.lr, options.lr_min, warmup, steps)),
            batches(data.examples, options.batch_size, options.seed if options.shuffle else None),
            steps,
            options.max_grad_norm,
        )
    adapter = _adapter(model, lora, options, precision.name)
    saving.save(adapter, options.output, format=FOLDER, force=options.force, sync=options.sync)
    return replace(
        plan,
        losses=tuple(history.losses),
        final_loss=history.losses[-1],
        tokens=history.tokens,
        seconds=history.seconds,
        tokens_per_second=history.tokens / history.seconds,
    )


def _adapter(base: Checkpoint, lora: "Lora", options: TrainOptions, dtype: str) -> Checkpoint:
    """The adapter as PEFT stores it. Only a base that is one stored model can be recorded."""
    origin = base.provenance
    places = (place for source in sorted(base.sources) for place in (source.parent, source))
    local = next((place for place in places if place.absolute().name == origin.get("path")), None)
    config = new_config(
        base=str(local) if local else origin.get("model"),
        revision=origin.get("revision"),
        rank=options.rank,
        alpha=options.alpha,
        targets=sorted({module.rpartition(".")[2] for module in lora.factors}),
        fan_in_fan_out=lora.fan_in_fan_out,
    )
    unrecorded = {"model", "output", *option_names(WriteOptions)}
    settings = {name: value for name, value in vars(options).items() if name not in unrecorded}
    adapter = derive(
        "train",
        [base],
        settings | {"data": options.data.name, "dtype": dtype},
        tensors={name: Tensor.of(array, name) for name, array in lora.arrays().items()},
        files=SideFiles({ADAPTER_CONFIG: dump_json(config)}),
        name=str(options.output),
    )
    if local:
        adapter.provenance["base_path"] = os.path.relpath(local.resolve(), options.output.resolve())
    return adapter
