"""One run of `train`: the loop, the folder that it works in, and the output. Imports torch."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from afinar import distributed, optim, progress
from afinar.adapters.origin import with_base
from afinar.api.train_loop import beside
from afinar.checkpoint import Checkpoint, Json, SideFiles, Tensor
from afinar.checkpoint.side_files import METRICS
from afinar.data.store import Examples
from afinar.errors import AfinarError, InputError, refuse_any
from afinar.formats import saving
from afinar.formats.table import FOLDER
from afinar.nn import sharding
from afinar.storage import atomic
from afinar.storage.disk_space import check_disk_space
from afinar.training import checkpoints, memory, metrics, tensor_file
from afinar.training.checkpoints import Checkpoints
from afinar.training.history import History
from afinar.training.loop import DivergenceError, Validation, fit
from afinar.training.objective import Objective, batches
from afinar.training.trainee import Trainee

if TYPE_CHECKING:
    from afinar.api.train import TrainOptions

_GATHERED = "weights.safetensors"
_GPU_STEPS_BETWEEN_READINGS = 10


def check_output(output: Path, inputs: Iterable[Path], options: "TrainOptions") -> None:
    atomic.check_destination(output, inputs, is_folder=True, force=options.force)
    folder = beside(output)
    if folder.is_file():
        raise InputError(f"The run needs the folder {folder}, which is a file. Choose another -o.")
    if (folder / checkpoints.FILE_NAME).exists() and not (options.resume or options.force):
        raise InputError(
            f"{folder} holds an unfinished run. Go on with --resume, or start again with --force."
        )


@dataclass(frozen=True)
class Run:
    options: "TrainOptions"
    output: Path
    base: Checkpoint
    continued: Checkpoint | None
    """The adapter that is trained further."""
    trainee: Trainee
    examples: Examples
    held_out: Examples | None
    settings: Json
    """What the output records of the options."""

    @property
    def folder(self) -> Path:
        return beside(self.output)

    @cached_property
    def _checkpoints(self) -> Checkpoints:
        """Inputs count by their contents, so files may move between two parts of a run."""
        contents = {
            "model": _fingerprint(self.base),
            "adapter": self.continued and _fingerprint(self.continued),
            "data": self.examples.fingerprint[:12],
            "validation": self.held_out and self.held_out.fingerprint[:12],
        }
        every, resume = self.options.checkpoint_every, self.options.resume
        return Checkpoints(
            self.folder, every=every, resume=resume, settings=self.settings | contents
        )

    def check(self) -> None:
        """Refuse what does not fit, before the weights are loaded."""
        if distributed.count() > 1:
            first, *others = distributed.gather(dict(self._checkpoints.settings))
            refuse_any(
                [line for other in others for line in checkpoints.differences(first, other)],
                "The processes do not have the same data and options",
            )
        self._room()
        distributed.on_first(self._check_disk)
        saved = partial(checkpoints.saved_state, self._checkpoints)
        if self.options.resume and not distributed.on_first(saved):
            progress.say(f"{self.folder} has no checkpoint, so the run starts from step 0")

    def perform(self) -> tuple[History, tuple[str, ...]]:
        """Train and write the output. Returns the history, and warnings about the output."""
        options = self.options
        try:
            network, objective = self._build()
            trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
            if not options.resume:
                distributed.on_first(self._clear)
            history = self._fit(network, objective)
        except DivergenceError as error:
            advice = distributed.on_first(lambda: self._rescue(trained))
            raise AfinarError(f"{error}{advice}") from None
        except torch.OutOfMemoryError:
            raise AfinarError(
                f"{self.trainee.compute.device} ran out of memory. Give a --max-memory below what "
                "is free, and --resume."
            ) from None

        if options.shard:  # by way of a file, since the writer's threads cannot gather
            named = {f"weights/{name}": weight for name, weight in trained.items()}
            tensor_file.write(self.folder / _GATHERED, named, {})

        def finish() -> tuple[str, ...]:
            if options.shard:
                weights = checkpoints.stored_weights(self.folder / _GATHERED)
            else:
                weights = {name: tensor_file.lazy(weight) for name, weight in trained.items()}
            log = {METRICS: metrics.json_lines(history)}
            warnings = self._write(weights, log, self.output, force=options.force)
            self._clear()
            return warnings

        return history, distributed.on_first(finish)

    def _check_disk(self) -> None:
        """At the end the output lies beside two checkpoints. All of them hold float32."""
        options, weights = self.options, 4 * self.trainee.trainable_parameters
        checkpoint = weights * ((1 if options.optimizer == "sgd" else 3) + options.keep_best)
        reusable = sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))
        needed = weights + 2 * checkpoint + weights * options.shard - reusable
        check_disk_space(self.output, needed, " with its checkpoints")

    def _room(self) -> int:
        options = self.options
        copies = (2 if options.optimizer == "sgd" else 4) + options.keep_best
        return memory.room_for_passes(self.trainee, copies, int(options.max_memory or 0) or None)

    def _build(self) -> tuple[Any, Objective]:
        options, trainee = self.options, self.trainee
        among = f", shared among {distributed.count()} processes" * (distributed.count() > 1)
        progress.say(
            f"Training {options.total_steps(len(self.examples))} steps on {len(self.examples)} "
            f"rows with {trainee.description}{among}{', with sharded weights' * options.shard}"
        )
        network: Any = trainee.build()
        if options.shard:
            sharding.shard(network, network.unread, trainee.compute)

        device, room = trainee.compute.device, self._room()
        longest = max(int(part.lengths.max()) for part in (self.examples, self.held_out) if part)
        tokens, network.recompute = memory.plan_passes(network.pass_bytes, room, longest, device)
        if network.recompute:
            progress.say("Activations are recomputed in the backward pass, to fit in memory")
        if options.shard:  # each pass must call each layer once, in every process
            tokens = 1 if network.padding < 0 else tokens
            network.padding = math.inf
        padded = options.shard or device.type != "cpu"
        return network, Objective(tokens, lockstep=options.shard, padded=padded)

    def _fit(self, network: Any, objective: Objective) -> History:
        options, compute, held_out = self.options, self.trainee.compute, self.held_out
        steps = options.total_steps(len(self.examples))
        validation = None
        if held_out:
            validation = Validation(
                lambda network: objective.validate(network, held_out),
                every=options.validation_interval(len(self.examples)),
                patience=options.patience,
                keep_best=options.keep_best,
            )
        optimizer = optim.optimizer(
            options.optimizer,
            network,
            lr=options.lr,
            weight_decay=options.weight_decay,
            lora_plus=options.lora_plus or 1.0,
        )
        with ExitStack() as stack:
            logs = []
            if distributed.rank() == 0:
                board = beside(self.output, "tensorboard") if options.tensorboard else None
                logs = [stack.enter_context(metrics.logging_to(self.folder / METRICS, board))]
            return fit(
                network,
                batches(
                    self.examples, options.batch_size, options.seed if options.shuffle else None
                ),
                objective,
                optimizer=optimizer,
                steps=steps,
                schedule=options.rates(steps),
                max_grad_norm=options.max_grad_norm or None,
                seed=options.seed,
                validation=validation,
                checkpoints=self._checkpoints,
                callbacks=logs,
                scale_loss=compute.name == "float16",
                count_tokens=lambda batch: int(batch.lengths.sum()),
                sync_every=1 if compute.device.type == "cpu" else _GPU_STEPS_BETWEEN_READINGS,
            )

    def _write(
        self, weights: Mapping[str, Tensor], files: Mapping[str, bytes], path: Path, force: bool
    ) -> tuple[str, ...]:
        made = self.trainee.export(weights, self.settings)
        made = replace(made, files=SideFiles({**made.files, **files}))
        if self.trainee.lora:
            made = with_base(made, self.base, path)
        saving.save(made, path, format=FOLDER, force=force, sync=self.options.sync)
        return made.warnings

    def _rescue(self, trained: Iterable[str]) -> str:
        """A resumed run would diverge again, so the checkpoint's weights are made a model."""
        state = checkpoints.saved_state(replace(self._checkpoints, resume=True))
        if state is None:
            return ""
        path = self.folder / f"step-{state['step']}"
        stored = checkpoints.stored_weights(self.folder / checkpoints.FILE_NAME)  # and buffers
        self._write({name: stored[name] for name in trained}, {}, path, force=True)
        how = "--adapter" if self.trainee.lora else "the model"
        return f" To go on from there, give {how} {path}."

    def _clear(self) -> None:
        """Remove a run's own files, and the folder if nothing else is in it."""
        checkpoints.discard(self.folder)
        with atomic.claim(self.folder / _GATHERED):
            for name in (METRICS, _GATHERED):
                (self.folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()


def _fingerprint(model: Checkpoint) -> str:
    """A digest of the config and of each tensor's first row. Any tuning changes those."""
    digest = hashlib.sha256(json.dumps(model.config, sort_keys=True).encode())
    for name, tensor in model.items():
        digest.update(name.encode() + tensor.stored(slice(0, min(1, tensor.height))).tobytes())
    return digest.hexdigest()[:12]
