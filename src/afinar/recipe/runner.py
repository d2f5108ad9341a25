"""Running a recipe."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from afinar import progress
from afinar.adapters.folding import fold
from afinar.api.options import InputPath, Resolver, command, options
from afinar.api.save import WriteOptions, save
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.side_files import ADAPTER_CONFIG
from afinar.data import sources
from afinar.errors import AfinarError, DivergenceError, InputError
from afinar.formats.loading import load, open_adapter, open_source, recorded_base
from afinar.formats.references import as_path, locate, split_reference
from afinar.formats.table import FOLDER, output_format
from afinar.printing import Printable
from afinar.quantization.file_sets import QuantizeSetReport
from afinar.recipe.grid import GridResult, SettingResult, SettingStatus, best_of, scores_of
from afinar.recipe.parsing import Step, Trial, read_recipe
from afinar.recipe.step_cache import Inputs, StepCache, fingerprint
from afinar.storage import atomic, safe_paths
from afinar.storage.run_dir import run_dir
from afinar.yaml_file import is_yaml

Status = Literal["done", "unchanged", "lazy", "planned"]


@options
class RunOptions(WriteOptions):
    recipe: InputPath
    """The recipe, a YAML file."""
    _: KW_ONLY
    output: Path | None = None
    """The folder that the steps' outputs go under. The default is the recipe's own."""


@dataclass(frozen=True)
class StepResult:
    name: str
    command: str
    status: Status
    report: Any
    """The command's report. None for a lazy step, or where a dry run cannot know it. With a grid,
    that of the best setting."""
    grid: GridResult | None = None


@dataclass(frozen=True)
class RunReport(Printable):
    steps: list[StepResult]
    warnings: list[str]


@dataclass(frozen=True)
class _Run:
    options: RunOptions
    steps: dict[str, Step]
    cache: StepCache
    models: dict[str, Checkpoint] = field(default_factory=dict)
    """What each finished step's name stands for."""
    lazy_steps: dict[str, str] = field(default_factory=dict)
    """Their fingerprints."""
    written: dict[str, Path] = field(default_factory=dict)
    """The outputs that are up to date. In a dry run, those of the steps that would run are not."""
    warnings: list[str] = field(default_factory=list)

    def may_replace(self, step: Step) -> bool:
        return self.options.force or self.cache.made_output(step)


@command(RunOptions)
def run(options: RunOptions) -> RunReport:
    """Run a recipe's steps in order, skipping those whose options and inputs have not changed."""
    folder = options.output or options.recipe.parent
    steps = read_recipe(options.recipe, folder)
    record = folder / f".{options.recipe.stem}.afinar.json"
    parts = [part for step in steps for part in step.parts]
    with ExitStack() as stack:
        written = [*(path for part in parts for path in part.writes), record]
        for path in () if options.dry_run else written:
            stack.enter_context(atomic.claim(path))
        state = _Run(options, {step.name: step for step in (*steps, *parts)}, StepCache(record))
        _check_outputs(parts, state)
        results = list(_perform_all(steps, state))
    return RunReport(results, list(dict.fromkeys(state.warnings)))


def _check_outputs(steps: list[Step], state: _Run) -> None:
    for step in steps:
        if step.output:
            asked = (step.values | step.saving).get("format")
            is_folder = step.makes_model and output_format(step.output, asked) == FOLDER
            atomic.check_destination(
                step.output,
                [state.options.recipe],
                is_folder=is_folder,
                force=state.may_replace(step),
            )


def _perform_all(steps: list[Step], state: _Run) -> Iterator[StepResult]:
    for step in steps:
        result = _search(step, state) if step.trials else _result(step, state)
        yield result
        if getattr(result.report, "check_failed", False):
            return


@contextmanager
def _blaming(step: Step) -> Iterator[None]:
    try:
        yield
    except AfinarError as error:
        kind = next(k for k in (InputError, DivergenceError, AfinarError) if isinstance(error, k))
        raise kind(f"step {step.name}: {error}") from None


def _result(step: Step, state: _Run) -> StepResult:
    with _blaming(step):
        status, report = _perform(step, state)
    state.warnings.extend(getattr(report, "warnings", ()))
    return StepResult(step.name, step.command, status, report)


def _search(step: Step, state: _Run) -> StepResult:
    """Try each setting of a grid, and let the step's name stand for the best."""
    tried = [_try(trial, step.by, state) for trial in step.trials]
    settings = [setting for setting, _ in tried]
    statuses = {setting.status for setting in settings}
    if "planned" in statuses:
        grid = GridResult(step.by, settings, None)
        return StepResult(step.name, step.command, "planned", None, grid)
    if (best := best_of(settings, step.by)) is None:
        raise AfinarError(f"step {step.name}: every setting diverged. Try a lower lr.")
    winner = step.trials[best].step
    state.steps[step.name] = replace(step, output=winner.output)
    by_name: list[dict[str, Any]] = [state.models, state.lazy_steps, state.written]
    for known in by_name:
        if winner.name in known:
            known[step.name] = known[winner.name]
    for trial in step.trials:  # each may hold open files, or a calibration's weights
        state.models.pop(trial.step.name, None)
    status: Status = "unchanged" if statuses == {"unchanged"} else "done"
    grid = GridResult(step.by, settings, best)
    return StepResult(step.name, step.command, status, tried[best][1], grid)


def _try(trial: Trial, by: str, state: _Run) -> tuple[SettingResult, Any]:
    """Also gives the report of the setting's own command."""
    try:
        made = _result(trial.step, state)
    except DivergenceError:  # a search over rates is bound to find one that is too high
        return SettingResult(trial.options, "diverged", None, None, {}), None
    scored = _result(trial.scoring, state) if trial.scoring else made
    output = str(trial.step.output) if trial.step.output else None
    if scored.status == "planned":
        return SettingResult(trial.options, "planned", output, None, {}), made.report
    with _blaming(trial.step):
        scores = scores_of(scored.report, by)
    size = scored.report.models[0].size_bytes if trial.scoring else None
    status: SettingStatus = "done" if "done" in (made.status, scored.status) else "unchanged"
    return SettingResult(trial.options, status, output, size, scores), made.report


def _perform(step: Step, state: _Run) -> tuple[Status, Any]:
    if not step.needs <= state.models.keys():  # in a dry run, an adapter that is not yet trained
        return ("lazy" if step.kind.lazy and not step.output else "planned"), None
    values, inputs = _resolve(step, state)
    writing: dict[str, Any] = {
        "dry_run": state.options.dry_run,
        "force": state.may_replace(step),
        "sync": state.options.sync,
    }
    if step.kind.lazy:
        state.models[step.name] = made = step.kind.function(**values)
        inputs.models.append(made)
    key = fingerprint(step, inputs)
    if step.kind.lazy and not step.output:
        state.lazy_steps[step.name] = key
        return "lazy", None

    status: Status = "unchanged"
    if (report := state.cache.report(step, key)) is None:
        if state.options.dry_run and not step.output:
            return "planned", None
        if not state.options.dry_run:
            progress.say(f"Step {step.name}: {step.command}")
        if step.kind.lazy and step.output:
            report = save(made, step.output, **step.saving, **writing)
        else:
            report = step.kind.function(**values | (writing if step.output else {}))
        if state.options.dry_run:
            return "planned", report
        state.cache.record(step, key, report)
        status = "done"

    if getattr(report, "parts", None):  # the first stands for a split file
        state.steps[step.name] = step = replace(step, output=Path(report.output))
    if step.output and any(step.name in later.needs for later in state.steps.values()):
        if isinstance(report, QuantizeSetReport):
            raise InputError(f"Step {step.name} makes several models, so no later step can use it.")
        state.written[step.name] = step.output
        written = str(step.output)  # later steps see what is on the disk
        base = None if values.get("full") else step.kind.base
        made = fold(values[base], open_source(written)) if base else load(written)
        state.models[step.name] = made
    return status, report


def _resolve(step: Step, state: _Run) -> tuple[dict[str, Any], Inputs]:
    """The step's options, with the names in them replaced by what they stand for."""
    root = state.options.recipe.parent
    inputs = Inputs(
        lazy_steps=[key for name, key in state.lazy_steps.items() if name in step.needs]
    )

    def source(part: str) -> str:
        path = state.steps[part].output if part in step.needs else root / as_path(part)
        return str(path) if path and path.exists() else part

    def model(reference: str) -> Checkpoint | Path | str:
        if is_yaml(reference):  # a mergekit configuration
            return file(Path(reference))
        first, *adapters = parts = split_reference(reference, root)
        if step.kind.by_path and (first not in step.needs or _path_will_do(step, first, state)):
            paths = [locate(source(part))[0] for part in parts]
            inputs.stored_models.extend(paths)
            if step.folds and _holds_adapter(paths[0]):  # its base is an input too
                inputs.models.append(load(source(first)))
            return "+".join(map(source, parts))
        opened = state.models[first] if first in step.needs else load(source(first))
        for adapter in adapters:
            opened = fold(opened, open_adapter(source(adapter)))
        inputs.models.append(replace(opened, name=reference))
        return inputs.models[-1]

    def file(path: Path) -> Path:
        inputs.files.append(root / as_path(path))
        return inputs.files[-1]

    def adapter(reference: str) -> str:
        inputs.stored_models.append(locate(source(reference))[0])
        return source(reference)

    def rows(name: str) -> str:
        found = sources.under(root, str(as_path(name)))
        inputs.files.extend(sources.locate(found).files)
        return found

    values = dict(vars(step.options(Resolver(model, file, adapter, rows))))
    if step.command == "train" and step.output and run_dir(step.output).exists():
        values["resume"] = not state.options.force
    return values, inputs


def _path_will_do(step: Step, earlier: str, state: _Run) -> bool:
    """Whether an earlier step's output is all that this one needs of it. An adapter that was
    trained on a lazy step, or on another adapter, does not lead to its base."""
    if (path := state.written.get(earlier)) is None:
        return False
    try:
        if step.folds and _holds_adapter(path):
            recorded_base(str(path), open_source(str(path)))
    except InputError:
        return False
    return True


def _holds_adapter(path: Path) -> bool:
    return safe_paths.is_file(path / ADAPTER_CONFIG)
