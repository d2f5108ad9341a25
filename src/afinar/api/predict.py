"""Running classifiers or regressors over a data file, and letting them vote."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Literal

from pydantic import PositiveInt

from afinar.api.data_options import Encoding, Sources, labelled_columns, read_sources
from afinar.api.options import COMMA_SEPARATED, Models, command, options
from afinar.api.require_torch import require_torch
from afinar.api.save import WriteOptions, claiming_output
from afinar.data.rows import joined
from afinar.data.writing import check_suffix
from afinar.errors import InputError, OptionError
from afinar.evaluation.voting import Job, PredictReport, Rule, with_text
from afinar.formats.loading import load
from afinar.merging.voting import Voting, vote_weights


@options
class PredictOptions(WriteOptions):
    models: Models
    """Classifiers with the same labels, or regressors."""
    _: KW_ONLY
    data: Sources
    """Rows with a text, and perhaps a label to score against; or a .txt file with one on a line."""
    output: Path
    """A .csv or .jsonl file, for the rows with their predictions."""
    voting: Voting = "weighted"
    """average and weighted are of numbers or logits, soft of probabilities, majority of labels."""
    weights: Annotated[Sequence[float] | None, COMMA_SEPARATED] = None
    """A weight for each model, such as 0.7,0.3. The default is equal weights."""
    normalize: bool = True
    """Divide the weights by their sum."""
    text_column: str | None = None
    """The column that holds a row's text, if it is not `text`."""
    pair_column: str | None = None
    """The column that holds the second text of a pair, if it is not `sentence2` or the like."""
    label_column: str | None = None
    """The column that holds a row's true label or number, if it is not `label`."""
    sheet: str | None = None
    """The sheet to read of a spreadsheet. The default is the one that has the columns."""
    encoding: Encoding | None = None
    """The text files' encoding, such as cp1250. By default it is detected."""
    score: bool = True
    """Score the models on the rows that have a label."""
    max_length: PositiveInt | None = None
    """Cut texts to this many tokens. The default is 2048, or a model's context if shorter."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps; auto is a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"
    """The arithmetic of the matrix multiplications; auto is the fastest on the device."""

    def __post_init__(self) -> None:
        if empty := [name for name in ("models", "data") if not getattr(self, name)]:
            raise OptionError(dict.fromkeys(empty, "needs at least one."))
        check_suffix(self.output)
        if self.label_column and not self.score:
            raise OptionError({"label_column": "has no effect when nothing is scored."})
        if self.weights and self.normalize and len(self.models) == 1:
            raise OptionError({"weights": "have no effect on a single model."})
        try:
            vote_weights(self.voting, self.weights, self.normalize, len(self.models))
        except InputError as error:
            raise OptionError({"": str(error)}) from None


@command(PredictOptions)
@claiming_output
def predict(options: PredictOptions) -> PredictReport:
    """Write each row with the models' vote on it. One model is in memory at a time."""
    every_row = joined(read_sources(options.data, labelled_columns("predict", options)))
    job = Job(
        every_row=every_row,
        rows=with_text(every_row),
        models=[load(model) for model in options.models],
        rule=Rule(options.voting, options.weights, options.normalize),
        score=options.score,
        max_length=options.max_length,
        output=options.output,
        dry_run=options.dry_run,
        force=options.force,
        sync=options.sync,
    )
    job.check()
    with require_torch():
        from afinar.evaluation.prediction import predict_rows
        from afinar.nn.precision import choose_compute

        return predict_rows(job, choose_compute(options.device, options.dtype))
