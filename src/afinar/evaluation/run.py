"""One run of `eval`: everything is checked, and then one model at a time is loaded and scored."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from afinar.checkpoint import Checkpoint
from afinar.data.chat import Chat
from afinar.data.rows import Row, Rows
from afinar.errors import InputError
from afinar.evaluation import comparison
from afinar.evaluation.answering import judge_rows
from afinar.evaluation.metrics import summarise
from afinar.evaluation.pairing import Outcome
from afinar.evaluation.questions import Judges
from afinar.evaluation.records import Judged
from afinar.evaluation.scoring import Predictor
from afinar.generation.jobs import Decoding, answer_rows, survey
from afinar.generation.text import Answerer
from afinar.nn.inference import InferencePlan
from afinar.nn.network import Network
from afinar.nn.precision import Compute
from afinar.wording import counted


@dataclass(frozen=True)
class Source:
    """One source of rows, as each kind of score reads it."""

    name: str
    kind: str
    scored: Rows | None
    """For the loss and the like. None if its rows have no answers to score."""
    asked: Sequence[Row] = ()
    """For the metrics that judge answers."""


@dataclass(kw_only=True)
class Evaluation:
    models: Sequence[Checkpoint]
    """Any reference comes first."""
    reference: Checkpoint | None
    sources: Sequence[Source]
    reading: comparison.Reading
    chat_of: Callable[[Checkpoint], Chat]
    compute: Compute
    judges: Judges
    decoding: Decoding
    batch_size: int | None
    shown: int
    """How many of each file's rows to give answers to."""
    questions: Sequence[Row]
    """Those rows, and any prompts."""
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.chat_of = functools.cache(self.chat_of)
        reference, files = self.reference, [each.scored for each in self.sources if each.scored]
        for model in self.models[1:] if reference else ():
            self.warnings += comparison.check_comparable(self.models[0], model)
        self._data = {}
        for model in [reference] if reference else self.models:  # KL needs the same tokens in both
            self._data[model], found = self.reading.encode(files, model, self.chat_of(model))
            self.warnings += found
        self.warnings += comparison.differently_split(files, self._data.values())
        kept = self._kept_of(reference) if reference else 0
        self._plans = {model: InferencePlan(model, self.compute, kept) for model in self.models}
        self._widths = {model: self._width(model) for model in self.models}

    def _kept_of(self, reference: Checkpoint) -> int:
        """About the bytes of its head and that head's inputs, which stay while the others run."""
        plan = InferencePlan(reference, self.compute)
        targets = sum(
            int(groups.examples.targets.sum()) for groups in self._data[reference].values()
        )
        rows = targets + getattr(plan.config, "vocab_size", 0)
        return int(min(4 * rows * plan.config.hidden_size, 4 * reference.parameters + 2**30))

    def _width(self, model: Checkpoint) -> int:
        """How many answers it writes at once. A model that does not fit is refused."""
        plan = self._plans[model]
        rows = [*self.questions, *(row for source in self.sources for row in source.asked)]
        if not rows or comparison.class_names(model):
            plan.check()
            return 0
        try:
            prompts = survey(rows, self.chat_of(model), plan.config, self.decoding.max_tokens)
        except InputError as error:
            raise InputError(f"{model.name} cannot answer {error}") from None
        return plan.rows(self.batch_size, prompts.count, prompts.longest)

    def run(self) -> Mapping[Checkpoint, tuple[list[Outcome], list[str]]]:
        """Each model's outcome on each source, and its answers to the questions."""
        results, baseline = {}, None
        for model in self.models:
            results[model], baseline = self._run(model, self._plans[model].load(), baseline)
        return results

    def _run(
        self, model: Checkpoint, network: Network, baseline: Predictor | None
    ) -> tuple[tuple[list[Outcome], list[str]], Predictor | None]:
        judged, answers = self._answers(model, network)
        if model is self.reference:
            scored, baseline = comparison.score_reference(network, model, self._data[model])
        else:
            data = self._data[self.reference or model]
            scored = comparison.score_network(network, model.name, data, baseline)
        if labels := comparison.class_names(model):
            first = (row for rows in scored.values() for row in rows[: self.shown])
            answers = [labels[row.predicted or 0] for row in first]
        outcomes = []
        for source, own in zip(self.sources, judged, strict=True):
            rows = scored[source.scored] if source.scored else []
            score = summarise(source.name, source.kind, rows, own)
            outcomes.append(Outcome(model.name, score, rows, own))
        return (outcomes, answers), baseline

    def _answers(self, model: Checkpoint, network: Network) -> tuple[list[list[Judged]], list[str]]:
        if not self._widths[model]:
            return [[] for _ in self.sources], []
        answerer = Answerer(network, self.chat_of(model), self._widths[model])
        label, asked = f"Answering with {model.name}", self.questions
        found = dict(answer_rows(answerer, asked, len(asked), self.decoding, label))
        answers = [found[n].text + ("" if found[n].finished else "…") for n in range(len(asked))]
        judged = [
            judge_rows(answerer, source.asked, self.judges, self.decoding, label)
            if source.asked
            else []
            for source in self.sources
        ]
        if cut := sum(not row.finished for rows in judged for row in rows):
            self.warnings.append(
                f"{model.name}: {counted(cut, 'answer')} reached the limit of "
                f"{counted(self.decoding.max_tokens, 'token')}. See --max-tokens."
            )
        return judged, answers
