"""One run of `train`: from a plan and rows, through the loop, to the output."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from afinar import distributed, optim, progress
from afinar.adapters.origin import with_base
from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.checkpoint.fingerprint import fingerprint
from afinar.checkpoint.heap import keeping_freed_memory
from afinar.checkpoint.side_files import GENERATION_CONFIG, METRICS, MODEL_CARD, is_of_tokenizer
from afinar.data.splitting import Splitting
from afinar.errors import AfinarError, DivergenceError, refuse_any
from afinar.formats import saving
from afinar.formats.huggingface import cards
from afinar.formats.table import FOLDER
from afinar.memory import is_gpu_exhaustion
from afinar.nn.network import Network
from afinar.objectives.protocol import Job, Needs, Objective, Prepare, Setting
from afinar.training import checkpoints, memory, metrics, tensor_file
from afinar.training.batches import BatchLoss, batches
from afinar.training.checkpoints import Checkpoints
from afinar.training.destination import Destination
from afinar.training.history import History
from afinar.training.loop import Validation, fit
from afinar.training.plan import ModelPlan
from afinar.wording import counted

_GPU_STEPS_BETWEEN_READINGS = 10


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """`LoopOptions` with its defaults worked out."""

    steps: int
    batch_size: int
    seed: int
    shuffle: bool
    optimizer: str
    lr: float
    schedule: optim.Schedule
    lora_plus: float
    weight_decay: float
    max_grad_norm: float | None
    validate_every: int
    patience: int | None
    keep_best: bool
    max_memory: int | None

    @property
    def stored_copies(self) -> int:
        """Of each trained weight in a checkpoint: itself, any moments, and any best value."""
        return (1 if self.optimizer == "sgd" else 3) + self.keep_best


@dataclass(frozen=True, kw_only=True)
class Run:
    base: Checkpoint
    continued: Checkpoint | None
    """The adapter that is trained further."""
    plan: ModelPlan
    objective: Objective
    job: Job
    needs: Needs
    hyper: Hyperparameters
    destination: Destination
    settings: Json
    """What the output records of the options."""
    callbacks: Sequence[Callable[[History], object]]

    @cached_property
    def _checkpoints(self) -> Checkpoints:
        """Inputs count by their contents, so files may move between two parts of a run."""
        contents = {
            "model": fingerprint(self.base),
            "adapter": self.continued and fingerprint(self.continued),
            "data": self.job.rows.examples.fingerprint[:12],
            "validation": self.job.held_out and self.job.held_out.examples.fingerprint[:12],
        }
        to, settings = self.destination, self.settings | contents | self.needs.contents
        return Checkpoints(
            to.folder, every=to.checkpoint_every, resume=to.resume, settings=settings
        )

    def check(self) -> None:
        """Refuse what does not fit, before the weights are loaded."""
        if distributed.count() > 1:
            first, *others = distributed.gather(dict(self._checkpoints.settings))
            refuse_any(
                [line for other in others for line in checkpoints.differences(first, other)],
                "The processes do not have the same data and options",
            )
        _ = self._memory_budget
        # At the end the output lies beside two checkpoints. All of them hold float32.
        copies, to = 1 + 2 * self.hyper.stored_copies + self.plan.sharded, self.destination
        distributed.on_first(lambda: to.check_space(4 * copies * self.plan.trainable_parameters))
        saved = partial(checkpoints.saved_state, self._checkpoints)
        if to.resume and not distributed.on_first(saved):
            progress.say(f"{to.folder} has no checkpoint, so the run starts from step 0")

    def perform(self) -> tuple[History, tuple[str, ...]]:
        """Train and write the output. Returns the history, and warnings about the output."""
        to, sharded = self.destination, self.plan.sharded
        try:
            network, prepare, loss = self._build()
            trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
            if not to.resume:
                distributed.on_first(to.clear)
            history = self._fit(network, prepare, loss)
        except DivergenceError as error:
            advice = distributed.on_first(lambda: self._rescue(trained))
            raise DivergenceError(f"{error}{advice}") from None
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or is_gpu_exhaustion(error)):
                raise
            raise AfinarError(
                f"{self.plan.compute.device} ran out of memory. Give a --max-memory below what "
                "is free, and --resume."
            ) from None

        if sharded:  # the writer's threads cannot gather
            tensor_file.write(to.gathered, {f"weights/{n}": w for n, w in trained.items()}, {})

        def finish() -> tuple[str, ...]:
            if sharded:
                weights = checkpoints.stored_weights(to.gathered)
            else:
                weights = {name: tensor_file.lazy(weight) for name, weight in trained.items()}
            warnings = self._write(weights, history, to.output, force=to.force)
            to.clear()
            return warnings

        return history, distributed.on_first(finish)

    @cached_property
    def _memory_budget(self) -> int:
        """Found before the weights are loaded: what a ulimit leaves would count them twice."""
        copies = self.hyper.stored_copies + 1 + self.job.has_reference  # with the gradient
        return memory.memory_budget(self.plan, copies, self.hyper.max_memory, self.needs.held_bytes)

    def _build(self) -> tuple[Network, Prepare, BatchLoss]:
        plan, device = self.plan, self.plan.compute.device
        among = f", shared among {distributed.count()} processes" if distributed.count() > 1 else ""
        progress.say(
            f"Training {counted(self.hyper.steps, 'step')} on {counted(len(self.job.rows), 'row')} "
            f"with {plan.description}{among}{', with sharded weights' if plan.sharded else ''}"
        )
        network = plan.build()
        longest = self.needs.longest
        needed = partial(network.activation_bytes, longest=longest)
        best = memory.preferred(plan, needed, bool(self.hyper.max_memory))
        tokens, network.recompute = memory.plan_micro_batches(
            needed, self._memory_budget, longest, best, device
        )
        if network.recompute:
            progress.say("Activations are recomputed in the backward pass, to save memory")
        if plan.sharded and network.takes_rows_singly:
            tokens = 1  # each micro-batch must call each layer once, in every process
        padded = plan.sharded or device.type != "cpu"
        splitting = Splitting(tokens, padded=padded, lockstep=plan.sharded)
        with keeping_freed_memory():
            prepare = self.objective.start(
                Setting(self.job, network, splitting, self._memory_budget)
            )
        return network, prepare, BatchLoss(device, splitting, self.objective.metrics)

    def _fit(self, network: Network, prepare: Prepare, loss: BatchLoss) -> History:
        hyper, compute, to = self.hyper, self.plan.compute, self.destination
        rows_at = batches(self.job.rows, hyper.batch_size, hyper.seed if hyper.shuffle else None)
        validation = None
        if held_out := self.job.held_out:
            validation = Validation(
                lambda _: loss.validate(prepare(held_out, None)),
                every=hyper.validate_every,
                patience=hyper.patience,
                keep_best=hyper.keep_best,
            )
        optimizer = optim.optimizer(
            hyper.optimizer,
            network,
            lr=hyper.lr,
            weight_decay=hyper.weight_decay,
            lora_plus=hyper.lora_plus,
        )
        with ExitStack() as stack:
            logs = []
            if distributed.rank() == 0:
                logs = [stack.enter_context(to.logging(self.settings))]
            return fit(
                network,
                lambda step: prepare(rows_at(step), step),
                lambda _, batch: loss.parts(batch),
                optimizer=optimizer,
                steps=hyper.steps,
                schedule=hyper.schedule,
                max_grad_norm=hyper.max_grad_norm,
                seed=hyper.seed,
                validation=validation,
                checkpoints=self._checkpoints,
                callbacks=[*logs, *self.callbacks],
                scale_loss=compute.name == "float16",
                count_tokens=lambda batch: batch.tokens or int(batch.groups.lengths.sum()),
                sync_every=1 if compute.device.type == "cpu" else _GPU_STEPS_BETWEEN_READINGS,
                metrics=self.objective.metrics,
            )

    def _write(
        self, weights: Mapping[str, Tensor], history: History | None, path: Path, force: bool
    ) -> tuple[str, ...]:
        made = self.plan.export(weights, self.settings)
        if history:
            files = made.files.replacing({METRICS: metrics.json_lines(history)})
            made = replace(made, files=files, provenance=made.provenance | self._scores(history))
        if self.plan.lora:
            made = replace(made, files=made.files.replacing(self._changed_files()))
            made = with_base(made, self.base, path)
        saved = saving.save(made, path, format=FOLDER, force=force, sync=self.destination.sync)
        # An adapter leaves its base as it is, and every output has a card and a log of its own.
        lost = [name for name in saved.not_carried if name not in (MODEL_CARD, METRICS)]
        if lost and not self.plan.lora:
            return (*saved.warnings, f"Not carried over from the base: {', '.join(lost)}.")
        return tuple(saved.warnings)

    def _scores(self, history: History) -> Json:
        """For the model card: those of the step that was kept, on the held-out rows."""
        step = (history.best_step or 0) if self.hyper.keep_best else history.steps
        found = {"loss": history.validation_losses.get(step, math.nan)}
        found |= history.validation_metrics.get(step, {})
        finite = {name: value for name, value in found.items() if math.isfinite(value)}
        return {cards.SCORES: [cards.Result("validation", finite)._asdict()]} if finite else {}

    def _changed_files(self) -> dict[str, bytes]:
        """An adapter carries the tokenizer and the stop tokens, where they are not its base's."""
        ours, theirs = self.plan.model.files, self.base.files
        changed = {name for name in ours if ours.source(name) != theirs.source(name)}
        names = [*filter(is_of_tokenizer, ours)] if any(map(is_of_tokenizer, changed)) else []
        return {name: ours[name] for name in (*names, *changed & {GENERATION_CONFIG})}

    def _rescue(self, trained: Iterable[str]) -> str:
        """A resumed run would diverge again, so the checkpoint's weights are made a model."""
        state = checkpoints.saved_state(replace(self._checkpoints, resume=True))
        if state is None:
            return ""
        path = self.destination.folder / f"step-{state['step']}"
        stored = checkpoints.stored_weights(self.destination.checkpoint)  # and buffers
        self._write({name: stored[name] for name in trained}, None, path, force=True)
        how = "--adapter" if self.plan.lora else "the model"
        return f" To go on from there, give {how} {path}."
