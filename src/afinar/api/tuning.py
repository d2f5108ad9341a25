"""`merge --tune`: its options, its run and its report."""

import json
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

from pydantic import PositiveFloat, PositiveInt

from afinar import progress
from afinar.adapters.classifiers import chooses_one_label, is_classifier
from afinar.api.data_options import TaskOptions
from afinar.api.options import SEVERAL, InputPath, option_names, options
from afinar.api.require_torch import require_torch
from afinar.api.tuning_report import HeldOut, Tuned, TuningReport
from afinar.checkpoint import Checkpoint
from afinar.data.rows import Rows
from afinar.errors import InputError, OptionError
from afinar.evaluation.records import summarise
from afinar.merging.merge import Blended
from afinar.merging.mergekit.writing import Draft

if TYPE_CHECKING:
    from afinar.training.history import History
    from afinar.training.tuning import Task

_STEPS, _BATCH_SIZE, _LR = 40, 4, 0.1
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 32


@options
class TuneOptions(TaskOptions):
    _: KW_ONLY
    tune: Annotated[Sequence[InputPath], SEVERAL] = ()
    """Learn a weight for each model and layer on these files, one for each task."""
    steps: PositiveInt | None = None
    """The most steps to tune for. The default is 40."""
    batch_size: PositiveInt | None = None
    """Rows of each task in a step. The default is 4."""
    lr: PositiveFloat | None = None
    """About the share by which a step changes a weight, at first. The default is 0.1."""
    held_out: PositiveInt | None = None
    """Rows of each task to keep for choosing when to stop. The default is a fifth, up to 32."""
    device: str | None = None
    """Where to tune: cpu, cuda, cuda:N or mps. The default is a GPU if there is one."""

    def __post_init__(self) -> None:
        given = [name for name in option_names(TuneOptions) if getattr(self, name)]
        if given and not self.tune:
            raise OptionError(dict.fromkeys(given, "has no effect unless the merge is tuned."))


@dataclass(frozen=True)
class Tuning:
    """A merge that has been checked, and awaits its coefficients."""

    options: TuneOptions
    seed: int
    draft: Draft
    blended: Blended
    """The untuned merge's parts, before any quantization."""
    finish: Callable[[str], Checkpoint]
    """From a configuration's text to the model that would be written."""
    unstored: list[str]
    """What the configuration calls the inputs that have no path or hub id."""

    def untuned(self) -> Checkpoint:
        return self.finish(self.draft.text())

    def read(self) -> list[Rows]:
        classifies, task = is_classifier(self.blended.result), self.options.task
        if task and (task == "classify") != classifies:
            raise OptionError({"task": f"the merge is {'not ' * (not classifies)}a classifier."})
        if classifies and not chooses_one_label(self.blended.result):
            reason = (
                "needs language models, or classifiers that choose one label for each row. For "
                "regressors, try --weights, and compare the merges with `afinar predict`."
            )
            raise OptionError({"tune": reason})
        return [self.options.read(path, classifies) for path in dict.fromkeys(self.options.tune)]

    def run(self) -> Tuned:
        files, untuned = self.read(), self.untuned()  # which may be refused, so before any work
        with require_torch():
            from afinar.training.tuning import as_stored

            tasks, warnings = self._tasks(files)
            configuration, history, low_rank = self._learn(tasks)
            merged, held_out = self.finish(configuration), partial(self._held_out, files, tasks)
            report = TuningReport(
                [held_out(parent, parent.name) for parent in self._parents()],
                held_out(as_stored(untuned), "untuned merge"),
                held_out(as_stored(merged), "tuned merge"),
                history.steps,
                history.best_step or 0,
                low_rank,
                configuration,
                self.unstored,
            )
        if not report.best_step:
            warnings.append("No step lowered the held-out loss, so the weights are as they were.")
        own = {name: getattr(merged, name) for name in option_names(Checkpoint)}
        own["warnings"] = (*merged.warnings, *warnings)
        return Tuned(**own, tuning=report, merged=merged)

    def _learn(self, tasks: Sequence["Task"]) -> tuple[str, "History", bool]:
        """The tuned configuration, the run's history, and whether it was in low rank."""
        from afinar.nn.precision import choose_compute
        from afinar.training.learned_merge import LearnedMerge
        from afinar.training.tuning import tune

        options, method = self.options, self.draft.settings.method
        compute = choose_compute(options.device or "auto")
        learned = LearnedMerge(self.blended.result, method, self.blended.operands, compute)
        progress.say(f"Tuning on {'low-rank' if learned.low_rank else 'full-size'} deltas")
        history = tune(
            learned,
            tasks,
            steps=options.steps or _STEPS,
            batch_size=options.batch_size or _BATCH_SIZE,
            lr=options.lr or _LR,
            seed=self.seed,
        )
        files = json.dumps([path.name for path in options.tune])
        heading = f"# Tuned on {files} with seed {self.seed}, up to step {history.best_step}.\n"
        text = self.draft.text((learned.layers, learned.table), self.blended.averaged)
        return heading + text, history, learned.low_rank

    def _held_out(
        self, files: Sequence[Rows], tasks: Sequence["Task"], model: Checkpoint, name: str
    ) -> HeldOut:
        from afinar.evaluation.comparison import score_model
        from afinar.nn.precision import choose_compute

        data = {file.path: task.held_out for file, task in zip(files, tasks, strict=True)}
        compute = choose_compute(self.options.device or "auto", "float32")
        scored = score_model(replace(model, name=name), data, compute)
        scores = [summarise(str(file.path), file.kind, scored[file.path]) for file in files]
        return HeldOut(name, fmean(score.loss for score in scores), scores)

    def _tasks(self, files: Sequence[Rows]) -> tuple[list["Task"], list[str]]:
        from afinar.data.chat import Chat
        from afinar.evaluation.comparison import Reading, common_length
        from afinar.training.objective import hold_out
        from afinar.training.tuning import Task

        model, tasks = self.blended.result, []
        reading = Reading(common_length([model], self.options.max_length))
        encoded, warnings = reading.encode(files, model, Chat.of(model))
        for path, examples in encoded.items():
            count = self.options.held_out or min(_HELD_OUT_SHARE * len(examples), _MOST_HELD_OUT)
            try:
                tasks.append(Task(*hold_out(examples, count / len(examples), self.seed)))
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
        return tasks, warnings

    def _parents(self) -> list[Checkpoint]:
        """With their names and vocabulary as the merge has them. A state dict takes its config."""
        files = self.blended.result.files
        return [m if m.config else replace(m, files=files) for m in self.blended.inputs]
