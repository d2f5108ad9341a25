"""Reading a recipe, and checking all of it before any step starts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from afinar.api.commands import STEPS, TUNED_MERGE, CommandRow
from afinar.api.options import Resolver, option_names, validate
from afinar.api.save import SaveOptions, WriteOptions
from afinar.checkpoint import Json
from afinar.data import sources
from afinar.errors import InputError, OptionError, choose, refuse_any, suggestion
from afinar.formats.references import as_path, exists, on_hub, split_reference
from afinar.merging.mergekit.plan import read_plan
from afinar.recipe import grid
from afinar.yaml_file import is_yaml, read_yaml

FORMAT_VERSION = 1

_RUN_OPTIONS = option_names(WriteOptions)
TRAIN_ALONE = ("preview", "resume")
"""A preview makes no model for later steps, and the run itself knows when to resume."""


class Trial(NamedTuple):
    """One setting of a grid."""

    options: Json
    step: "Step"
    scoring: "Step | None"


@dataclass(frozen=True)
class Step:
    name: str
    command: str
    kind: CommandRow
    values: Json
    """The command's options as the recipe has them, but for those below."""
    saving: Json
    """For a lazy step, how its model is to be written."""
    output: Path | None
    page: Path | None
    """Where its `html` goes."""
    needs: frozenset[str] = frozenset()
    """The earlier steps that it names."""
    reads: tuple[Path, ...] = ()
    """Where the other models and the files that it names would be, if they are local."""
    trials: tuple[Trial, ...] = ()
    """With a grid, what runs in its place. Its `output` is then the folder that holds theirs."""
    by: str = ""
    """The metric that chooses among them."""

    @property
    def parts(self) -> list["Step"]:
        """The steps that really run."""
        return [part for _, *parts in self.trials for part in parts if part] or [self]

    @property
    def makes_model(self) -> bool:
        return self.kind.lazy or (self.output is not None and not self.kind.writes_rows)

    @property
    def folds(self) -> bool:
        """Whether an adapter that it names stands for its base with it folded in."""
        return self.command not in ("inspect", "push") and not self.values.get("as_adapter")

    @property
    def writes(self) -> list[Path]:
        return [path for path in (self.output, self.page) if path]

    def options(self, resolver: Resolver) -> Any:
        paths = {"output": None if self.kind.lazy else self.output, "html": self.page}
        given = self.values | {key: path for key, path in paths.items() if path}
        return validate(self.kind.options, given, resolver)


def read_recipe(path: Path, outputs: Path) -> list[Step]:
    document = read_yaml(path)
    version, listed = document.content.get("version"), document.content.get("steps")
    problems = document.unknown_keys(document.content, ("version", "steps"))
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        problems.append(f"{document.place('version')}: it needs `version: {FORMAT_VERSION}`.")
    if not isinstance(listed, dict) or not listed:
        problems.append(f"{document.place('steps')}: `steps` should map names to steps.")
        listed = {}

    steps: dict[str, Step] = {}
    for name, body in listed.items():
        try:
            steps[name] = step = _step(name, body, outputs)
            if body.keys() & grid.KEYS:
                steps[name] = _with_trials(step, body, steps, list(listed), outputs, path.parent)
            else:
                steps[name] = _checked(step, steps, list(listed), path.parent)
        except OptionError as error:
            problems += [
                f"{document.place('steps', name, *_way_to(key, body))}: step {name}: {line}"
                for key, line in zip(error.problems, error.lines(str), strict=True)
            ]
        except InputError as error:
            problems.append(f"{document.place('steps', name)}: step {name}: {error}")
    if not problems:
        problems += [
            f"{document.place('steps', maker.name)}: the output of step {maker.name} would replace "
            f"{source}, an input of step {reader.name}."
            for index, reader in enumerate(steps.values())
            for source in reader.reads
            for maker in list(steps.values())[index:]
            if maker.output and source.resolve().is_relative_to(maker.output.resolve())
        ]
        used = {name for step in steps.values() for name in step.needs}
        problems += [
            f"{document.place('steps', name)}: step {name} has no output and no step uses it."
            for name, step in steps.items()
            if step.kind.lazy and not (step.output or step.trials) and name not in used
        ]
    refuse_any(problems, f"{path} cannot be run")
    return list(steps.values())


def _way_to(key: str, body: Json) -> list[str]:
    """The keys that lead to an option in a step."""
    if key.partition(".")[0] in grid.KEYS:
        return key.split(".")
    holders = (part for part, values in body.items() if isinstance(values, dict) and key in values)
    return [next(holders, next(iter(body))), key]


def _step(name: str, body: Any, outputs: Path) -> Step:
    commands = {k: v for k, v in body.items() if k not in grid.KEYS} if type(body) is dict else {}
    if [type(value) for value in commands.values()] != [dict]:
        near = "".join(suggestion(key, grid.KEYS) for key in commands if key not in STEPS)
        raise InputError(
            f"it should be one command and its options, as in {{merge: {{...}}}}.{near}"
        )
    [(command, values)] = commands.items()
    kind = choose(STEPS, command, "command")
    if command == "merge" and values.get("tune"):
        kind = TUNED_MERGE
    if misplaced := [key for key in values if key in _RUN_OPTIONS]:
        raise OptionError(dict.fromkeys(misplaced, "is an option of `afinar run`, not of a step."))
    if misplaced := [key for key in values if key in TRAIN_ALONE and command == "train"]:
        raise OptionError(dict.fromkeys(misplaced, "is for `afinar train` alone, not for a step."))
    values, own = dict(values), option_names(kind.options)
    saved = [key for key in option_names(SaveOptions) if kind.lazy and key not in (*own, "model")]
    saving = {key: values.pop(key) for key in saved if key in values}
    usual = None if kind.writes_rows else name
    output = values.pop("output", usual) if "output" in own else saving.pop("output", None)
    if output is None and saving:
        raise OptionError(dict.fromkeys(saving, "has no effect without an output."))
    page = _under(outputs, "html", values.get("html"))
    return Step(name, command, kind, values, saving, _under(outputs, "output", output), page)


def _with_trials(
    step: Step, body: Json, steps: dict[str, Step], names: list[str], outputs: Path, root: Path
) -> Step:
    """A checked step for each setting of its grid, and another that scores it."""
    if not step.makes_model:
        raise OptionError({"grid": f"is for steps that make a model, and {step.command} does not."})
    search, trials, at = grid.read_grid(body, step.command), [], names.index(step.name)
    for label, options in search.settings.items():
        name, scoring = f"{step.name}/{label}", None
        own = _step(step.name, {step.command: body[step.command] | options}, outputs)
        own = replace(own, name=name, output=own.output and grid.place_of(own.output, label))
        order = [*names[:at], name, f"{name}/score", *names[at:]]
        own = _checked(own, steps, order, root)
        if search.score:
            try:
                scoring = _step(order[at + 1], {"eval": search.score | {"models": name}}, outputs)
                scoring = _checked(scoring, steps | {name: own}, order, root)
            except OptionError as error:
                raise OptionError({f"score.{k}": v for k, v in error.problems.items()}) from None
        trials.append(Trial(options, own, scoring))
    step = replace(step, output=own.output and own.output.parent, trials=(*trials,), by=search.by)
    needs = {name for part in step.parts for name in (part.name, *part.needs)}
    reads = dict.fromkeys(path for part in step.parts for path in part.reads)
    return replace(step, needs=frozenset(needs), reads=(*reads,))


def _under(outputs: Path, key: str, value: Any) -> Path | None:
    if isinstance(value, list | dict | bool):
        raise OptionError({key: f"should be one path, and is {value}."})
    return None if value is None else outputs / as_path(str(value))


def _checked(step: Step, steps: dict[str, Step], names: list[str], root: Path) -> Step:
    needs, reads = set(), list[Path]()
    earlier = names[: names.index(step.name)]

    def check_model(reference: Any) -> Any:
        if not isinstance(reference, str):
            raise ValueError("should name a step, a path or a hub id.")
        if is_yaml(reference):
            for model in read_plan(root / as_path(reference)).references:
                parts = map(as_path, model.split("+"))
                reads.extend(place / part for part in parts for place in (root, Path()))
        for index, part in enumerate(split_reference(reference, root)):
            if part in earlier:
                if part in steps and not steps[part].makes_model:
                    raise ValueError(f"step {part} makes no model.")
                if index and part in steps and steps[part].kind.lazy:
                    raise ValueError(f"step {part} makes no adapter, so it cannot follow a +.")
                needs.add(part)
                continue
            is_local = exists(note_file(Path(part)))
            if part in names and not is_local:
                raise ValueError(f"step {part} does not come before this one.")
            if not (is_local or _is_hub_id(part, earlier)):
                raise ValueError(f"'{part}' is no step, path or hub id.{suggestion(part, earlier)}")
        return reference

    def note_file(file: Path) -> Path:
        reads.append(root / as_path(file))
        return reads[-1]

    def note_source(name: str) -> str:
        note_file(Path(name))
        return sources.under(root, str(as_path(name)))

    step.options(Resolver(check_model, note_file, check_model, note_source))
    if step.output:
        if step.kind.lazy:
            validate(SaveOptions, {"model": {}, "output": step.output, **step.saving})
        for other in (steps[name] for name in earlier if name in steps):
            if other.output and _overlap(other.output, step.output):
                raise OptionError({"output": f"overlaps the output of step {other.name}."})
    return replace(step, needs=frozenset(needs), reads=tuple(reads))


def _is_hub_id(reference: str, step_names: list[str]) -> bool:
    """A bare word may be an old hub id, such as gpt2, unless it looks like a misspelt step."""
    return bool(on_hub(reference)) and ("/" in reference or not suggestion(reference, step_names))


def _overlap(first: Path, second: Path) -> bool:
    first, second = first.resolve(), second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)
