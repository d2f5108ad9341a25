"""Several models on several files. All is tokenized, and so checked, before any model is run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from afinar.adapters.classifiers import is_classifier, labels_of
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.names import embedding_name
from afinar.data.chat import Chat
from afinar.data.examples import Dataset, encode_rows, length_limit, text_windows
from afinar.data.rows import Rows
from afinar.data.store import Groups
from afinar.errors import InputError
from afinar.evaluation.records import RowScore, by_row
from afinar.evaluation.reference import remembered
from afinar.evaluation.scoring import Predictor, predictor, score
from afinar.merging.vocabulary import compare_tokens
from afinar.nn.loading import skeleton_of
from afinar.nn.network import Network

Encoded = dict[Rows, Groups]
Scored = dict[Rows, list[RowScore]]


@dataclass(frozen=True)
class Reading:
    """How rows become examples."""

    max_length: int
    max_rows: int | None = None
    llama_windows: bool = False

    def encode(
        self, files: Sequence[Rows], model: Checkpoint, chat: Chat
    ) -> tuple[Encoded, list[str]]:
        """With warnings about the files, and about rows that were cut."""
        encoded, warnings = {}, []
        for rows in files:
            data = self._encode(rows, model, chat)
            encoded[rows] = data.groups
            warnings += [*rows.warnings, *data.warnings(rows.name, self.max_length)]
        return encoded, warnings

    def _encode(self, rows: Rows, model: Checkpoint, chat: Chat) -> Dataset:
        length = self.max_length
        if rows.kind == "text" and self.llama_windows:
            if length < 3:
                raise InputError("--llama-windows needs a --max-length of at least 3.")
            windows = text_windows(rows, chat, length, length // 2 + 1, self.max_rows)
            return Dataset(Groups.singly(windows), 0, 0)
        return encode_rows(rows, chat, length, class_names(model), limit=self.max_rows)


def class_names(model: Checkpoint) -> list[str] | None:
    """A classifier's labels, by output. A language model has none."""
    if not is_classifier(model):
        return None
    config = skeleton_of(model).config
    if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
        raise InputError(
            f"{model.name} does not choose one label for each row, so it has no accuracy. "
            "`afinar predict` scores a regressor."
        )
    return labels_of(model) or [config.id2label[index] for index in range(config.num_labels)]


def common_length(models: Sequence[Checkpoint], asked: int | None) -> int:
    """One limit for all, since scores on windows of different lengths cannot be compared."""
    return min(length_limit(skeleton_of(model).config, asked) for model in models)


def check_comparable(reference: Checkpoint, model: Checkpoint) -> list[str]:
    """Refuse a pair whose outputs do not mean the same. Returns warnings."""
    clashes, warnings = compare_tokens([reference, model], None)
    sizes = [each[name].height for each in (reference, model) if (name := embedding_name(each))]
    if clashes or len(set(sizes)) > 1:
        found = next(iter(clashes.values()), f"They have {sizes[0]} and {sizes[-1]} tokens.")
        raise InputError(
            f"{model.name} has another vocabulary than the reference, {reference.name}, so there "
            f"is no KL divergence between them. {found} Leave out --reference."
        )
    if (theirs := class_names(reference)) != (ours := class_names(model)):
        raise InputError(
            f"{model.name} has the labels {ours}, and the reference, {reference.name}, has "
            f"{theirs}. Leave out --reference."
        )
    return warnings


def differently_split(files: Sequence[Rows], data: Collection[Encoded]) -> list[str]:
    """Warnings for the texts whose tokens are not the same for all the models."""
    return [
        f"The models split {rows.name} into different tokens, so their perplexities cannot be "
        "compared."
        for rows in files
        if rows.kind == "text" and len({each[rows].examples.fingerprint for each in data}) > 1
    ]


def score_network(
    network: Network, name: str, data: Encoded, reference: Predictor | None = None
) -> Scored:
    return _score_files(predictor(network), network, name, data, reference)


def score_reference(network: Network, model: Checkpoint, data: Encoded) -> tuple[Scored, Predictor]:
    """Its own scores, and the least that gives its logits on the same data again."""
    targets = sum(int(groups.examples.targets.sum()) for groups in data.values())
    memory = remembered(network, targets, model.parameters)
    scored = _score_files(memory or predictor(network), network, model.name, data, None)
    if memory:
        memory.network = None
    return scored, memory or predictor(network)


def _score_files(
    model: Predictor, network: Network, name: str, data: Encoded, reference: Predictor | None
) -> Scored:
    scored = {}
    for rows, groups in data.items():
        label = f"Scoring {name} on {Path(rows.name).name}"
        scored[rows] = by_row(
            score(model, groups.examples, label, network.compute.device, reference),
            groups.sizes.tolist(),
        )
    return scored
