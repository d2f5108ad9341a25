"""The training loop."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from afinar import distributed, progress
from afinar.checkpoint.heap import keeping_freed_memory, returning_freed_memory
from afinar.errors import DivergenceError, InputError
from afinar.objectives.protocol import Loss
from afinar.optim.schedules import Schedule, set_rate
from afinar.training.checkpoints import Checkpoints, Saver
from afinar.training.history import History
from afinar.training.interruption import deferred_interruption
from afinar.training.state import Parts, TrainState, figures_of
from afinar.wording import counted

B = TypeVar("B")
M = TypeVar("M", bound=torch.nn.Module)

_MOST_OVERFLOWS = 32
"""In a row. Each halves the loss's scale, so after so many the scale is not the cause."""


@dataclass(frozen=True)
class Validation:
    """A loss on held-out data, measured before the first step, every so often, and at the end."""

    loss: Callable[[Any], float | Tensor | Loss]
    """Of the module, which is then in evaluation mode and records no gradients."""
    _: KW_ONLY
    every: int
    patience: int | None = None
    """Stop when this many measurements in a row have not bettered the best."""
    keep_best: bool = False
    """End with the weights that measured best, which may be those from before the first step."""

    def __post_init__(self) -> None:
        if self.every < 1 or (self.patience is not None and self.patience < 1):
            raise InputError("A validation's `every` and `patience` must be at least 1.")


def fit(
    module: M,
    batches: Iterable[B] | Callable[[int], B],
    loss: Callable[[M, B], Parts],
    *,
    optimizer: torch.optim.Optimizer,
    steps: int,
    schedule: Schedule | None = None,
    max_grad_norm: float | None = None,
    seed: int = 0,
    validation: Validation | None = None,
    checkpoints: Checkpoints | None = None,
    callbacks: Sequence[Callable[[History], object]] = (),
    scale_loss: bool = False,
    count_tokens: Callable[[B], int] = lambda batch: 0,
    sync_every: int = 1,
    metrics: Sequence[str] = (),
) -> History:
    """Train `module` in place, with one batch in each step.

    `batches` is gone through again whenever it ends, or is a function of the step, from 0.
    `loss(module, batch)` returns a scalar, or yields several that add up to the batch's loss: each
    is differentiated before the next is asked for, so a batch need not fit in memory. Under
    torchrun, losses and gradients are averaged over the processes, and buffers are the first's.
    torch's generators are seeded from `seed` and the step, and are restored at the end.
    To log other figures too, name them in `metrics`, and give a `Loss` in place of each scalar.

    `scale_loss` is for float16, where small gradients would vanish. The loop reads its figures
    from the device every `sync_every` steps, and then calls each callback with the history; one
    that returns True ends the run. With `checkpoints`, Ctrl-C, SIGTERM and SIGHUP save one before
    they raise KeyboardInterrupt, and so does a callback before its exception is passed on.
    """
    if steps < 1 or sync_every < 1:
        raise InputError(f"steps and sync_every must be at least 1, not {steps} and {sync_every}.")
    with ExitStack() as stack:
        stack.enter_context(distributed.joined())
        train_state = TrainState(module, optimizer, scale_loss)
        stack.enter_context(
            returning_freed_memory() if train_state.is_sharded else keeping_freed_memory()
        )
        stack.enter_context(_own_random_state(train_state.device))
        stack.callback(module.train, module.training)
        saver = Saver(checkpoints, train_state) if checkpoints else None
        run = _Run(train_state, validation, saver, callbacks, metrics)
        history = train_state.history
        if history.steps:
            progress.say(f"Resuming after step {history.steps}")
        else:
            run.validate()
        signals = stack.enter_context(deferred_interruption()) if saver else []
        task = stack.enter_context(progress.task("Training", steps, "steps", history.steps))

        module.train()
        stream = _stream(batches, history.steps, seed)
        for step in range(history.steps + 1, steps + 1):
            if run.has_stopped:
                break
            started = time.perf_counter()
            batch = next(stream)
            rate = schedule(step - 1) if schedule else float(optimizer.param_groups[0]["lr"])
            if schedule:
                set_rate(optimizer, rate)
            figures = train_state.differentiate(loss(module, batch), metrics, max_grad_norm)
            run.unread.append(_Step(figures, rate, count_tokens(batch)))
            validates = step == steps or (validation is not None and step % validation.every == 0)
            if looks := validates or step % sync_every == 0:
                run.read()  # before the update, so that a bad gradient spoils nothing
            train_state.update()
            history.seconds += time.perf_counter() - started

            if validates:
                run.validate()
            if looks:
                run.report(task)
            if saver:
                run.save_if_needed(saver, step, bool(signals), is_last=step == steps)

        run.validate()  # if a callback ended the run between two measurements
        if train_state.best:
            train_state.restore_best()
        train_state.share_buffers()
    return history


class _Step(NamedTuple):
    figures: Tensor
    """The gradient's norm, the loss and the metrics, still on the device."""
    rate: float
    tokens: int


class _Run:
    """What happens between steps."""

    def __init__(
        self,
        train_state: TrainState,
        validation: Validation | None,
        saver: Saver | None,
        callbacks: Sequence[Callable[[History], object]],
        metrics: Sequence[str],
    ) -> None:
        self._train_state, self._history = train_state, train_state.history
        self._validation, self._saver, self._callbacks = validation, saver, callbacks
        self._tokens, self._metrics = sum(self._history.tokens), metrics
        saved, unrecorded = self._history.metrics, [math.nan] * self._history.steps
        self._history.metrics = {name: [*saved.get(name, unrecorded)] for name in metrics}
        self.unread: list[_Step] = []
        self.has_stopped = self._is_out_of_patience()

    def read(self) -> None:
        """Move the steps' figures into the history. Only this waits for a GPU."""
        if not self.unread:
            return
        history = self._history
        figures = distributed.average(torch.stack([step.figures for step in self.unread]))
        for (norm, loss, *metrics), step in zip(figures.tolist(), self.unread, strict=True):
            if not math.isfinite(loss):
                self._diverged(f"At step {history.steps + 1} the loss is {loss}")
            allowed = _MOST_OVERFLOWS if self._train_state.scaler.is_enabled() else 0
            recent = [norm, *history.gradient_norms[: -allowed - 1 : -1]]
            if len(recent) > allowed and not any(map(math.isfinite, recent)):
                self._diverged(f"At step {history.steps + 1} the gradient's norm is {norm}")
            history.losses.append(loss)
            history.rates.append(step.rate)
            history.gradient_norms.append(norm)
            history.tokens.append(step.tokens)
            for values, value in zip(history.metrics.values(), metrics, strict=True):
                values.append(value)
            self._tokens += step.tokens
        self.unread.clear()
        if self._saver:
            self._saver.approve()

    def validate(self) -> None:
        train_state, history, validation = self._train_state, self._history, self._validation
        if validation is None or history.steps in history.validation_losses:
            return
        train_state.share_buffers()
        train_state.module.eval()
        with torch.no_grad():
            found = validation.loss(train_state.module)
        train_state.module.train()
        own = figures_of(found, self._metrics) if isinstance(found, Loss) else [found]
        figures = torch.tensor([float(figure) for figure in own], dtype=torch.float64)
        loss, *values = distributed.average(figures).tolist()
        if not math.isfinite(loss):
            self._diverged(f"After {counted(history.steps, 'step')} the validation loss is {loss}")
        history.validation_losses[history.steps] = loss
        named = zip(self._metrics, values, strict=False)
        if metrics := {name: value for name, value in named if not math.isnan(value)}:
            history.validation_metrics[history.steps] = metrics
        shown = "".join(f", {name} {value:.3f}" for name, value in metrics.items())
        progress.say(f"Step {history.steps}: validation loss {loss:.4f}{shown}")
        if validation.keep_best and history.best_step == history.steps:
            train_state.remember_best()
        self.has_stopped |= self._is_out_of_patience()

    def report(self, task: progress.Task) -> None:
        history = self._history
        figures = {"loss": history.losses, **history.metrics}
        shown = [f"{name} {values[-1]:.3f}" for name, values in figures.items()]
        shown.append(f"lr {history.rates[-1]:.1e}")
        if self._tokens:
            shown.append(f"{self._tokens / history.seconds:.0f} tokens/s")
        task.advance(history.steps - task.done, ", ".join(shown))
        try:
            stops = [callback(history) is True for callback in self._callbacks]
        except Exception:  # such as a print to a pipe that is gone
            if self._saver and distributed.count() == 1:  # other processes would not join in
                self._saver.save()
                self._saver.approve()
            raise
        self.has_stopped |= distributed.anywhere([any(stops)])[0]

    def save_if_needed(self, saver: Saver, step: int, signalled: bool, *, is_last: bool) -> None:
        # Clocks and signals differ from one process to the next.
        interrupted, is_due = distributed.anywhere([signalled, saver.is_due(step)])
        if interrupted or (is_due and not (is_last or self.has_stopped)):
            self.read()
            saver.save()
        if interrupted:
            distributed.on_first(saver.approve)  # no process ends before the file is in place
            progress.say(f"Saved step {step} in {saver.path.parent}, to be resumed.")
            raise KeyboardInterrupt

    def _is_out_of_patience(self) -> bool:
        history, patience = self._history, self._validation.patience if self._validation else None
        since_best = sum(step > (history.best_step or 0) for step in history.validation_losses)
        return patience is not None and since_best >= patience

    def _diverged(self, finding: str) -> None:
        saver = self._saver
        kept = (
            f" The last good checkpoint is from step {saver.step}." if saver and saver.step else ""
        )
        wider = ", or a --dtype with more range" if self._train_state.scaler.is_enabled() else ""
        raise DivergenceError(f"{finding}, so training stopped. Try a lower --lr{wider}.{kept}")


def _stream(batches: Iterable[B] | Callable[[int], B], first: int, seed: int) -> Iterator[B]:
    """The batches from step `first` on.

    torch's generators are seeded for each step, before its batch is drawn. Shuffling and dropout
    are then the same in a resumed run, with no generator's state to store.
    """
    if callable(batches):
        for step in itertools.count(first):
            _seed_step(seed, step)
            yield batches(step)
    else:
        endless = _again_and_again(batches)
        for step in itertools.count():
            _seed_step(seed, step)
            batch = next(endless)
            if step >= first:
                yield batch


def _again_and_again(batches: Iterable[B]) -> Iterator[B]:
    while True:
        is_empty = True
        for batch in batches:
            is_empty = False
            yield batch
        if is_empty:
            raise InputError("The batches ran out, and cannot be gone through again.")


def _seed_step(seed: int, step: int) -> None:
    sequence = np.random.SeedSequence([seed, step, distributed.rank()])
    torch.manual_seed(int(sequence.generate_state(1, np.uint64)[0]))


def _own_random_state(device: torch.device) -> Any:
    """Leaves the caller's generators as they were."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
