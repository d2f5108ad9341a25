"""The table of commands, from which Python, the command line and recipes all take theirs.

A command is a row here, a module in `api` with its options and its function, and a module in `cli`
that renders its report. A row holds only names, so that no command waits for another's imports.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # type checkers cannot read the table, and take `afinar`'s functions from here
    from afinar.api.chat import chat as chat
    from afinar.api.convert import convert as convert
    from afinar.api.diff import diff as diff
    from afinar.api.evaluate import evaluate as evaluate
    from afinar.api.extract import extract as extract
    from afinar.api.generate import generate as generate
    from afinar.api.inspect import inspect as inspect
    from afinar.api.merge import merge as merge
    from afinar.api.predict import predict as predict
    from afinar.api.prune import prune as prune
    from afinar.api.push import push as push
    from afinar.api.quantize import quantize as quantize
    from afinar.api.sweep import sweep as sweep
    from afinar.api.train import train as train


class CommandRow(NamedTuple):
    name: str
    """Its function's. Beside `some_name`, the module has `SomeNameOptions` and `SomeNameReport`."""
    summary: str
    module: str | None = None
    """Where those are, if not in `api.some_name`."""
    is_step: bool = True
    """Whether a recipe may have it. The fields below are for recipes."""
    lazy: bool = False
    """The function returns a checkpoint, which is written only if the step has an `output`. The
    report is that of saving it."""
    by_path: bool = False
    """The function opens stored models itself, since it may want a part of one, or its format."""
    base: str | None = None
    """If its output is an adapter, the option that names the model which that is folded into."""
    writes_rows: bool = False
    """Its output is a data file, not a model."""
    makes_sets: bool = False
    """It may write several models, and its report is then a `SomeNameSetReport`."""

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self._member(self.name)
        return function

    @property
    def options(self) -> Any:
        return self._type("Options")

    @property
    def report(self) -> Any:
        """A dataclass, or a union of them."""
        one = self._type("Report")
        return one | self._type("SetReport") if self.makes_sets else one

    def _type(self, suffix: str) -> Any:
        return self._member(self.name.title().replace("_", "") + suffix)

    def _member(self, name: str) -> Any:
        module = self.module or f"api.{self.name}"
        return getattr(importlib.import_module(f"afinar.{module}"), name)


COMMANDS = {
    "run": CommandRow(
        "run",
        "Run a recipe of steps, skipping those already done.",
        module="recipe.runner",
        is_step=False,
    ),
    "train": CommandRow(
        "train", "Fine-tune a model: a LoRA adapter, or all of its weights.", base="model"
    ),
    "merge": CommandRow("merge", "Merge models or adapters.", lazy=True),
    "quantize": CommandRow("quantize", "Quantize a model.", lazy=True, makes_sets=True),
    "sweep": CommandRow("sweep", "Measure size against error for each quantization setting."),
    "prune": CommandRow("prune", "Set weights to zero, drop layers or narrow MLPs.", lazy=True),
    "extract": CommandRow(
        "extract", "Turn a fine-tune into a LoRA adapter for its base.", base="base"
    ),
    "convert": CommandRow("convert", "Write a model in another format or dtype.", by_path=True),
    "inspect": CommandRow("inspect", "Describe a model from its headers.", by_path=True),
    "diff": CommandRow("diff", "Show how two models differ.", by_path=True),
    "eval": CommandRow(
        "evaluate", "Score models on held-out data, alone or against a reference.", writes_rows=True
    ),
    "generate": CommandRow("generate", "Answer a prompt, or a file of them.", writes_rows=True),
    "chat": CommandRow("chat", "Talk with a model in the terminal.", is_step=False),
    "predict": CommandRow(
        "predict",
        "Run classifiers or regressors over a data file, and let them vote.",
        writes_rows=True,
    ),
    "push": CommandRow("push", "Upload a model to the Hugging Face Hub.", by_path=True),
}
"""By the word on the command line and in a recipe, which also names the module in `cli`."""

STEPS = {word: row for word, row in COMMANDS.items() if row.is_step}

TUNED_MERGE = CommandRow("tuned_merge", "Tune a merge, and write it.", by_path=True)
"""The step for `merge` with `tune`: too costly to be lazy, and it records its models by path."""
