"""The options of `merge --tune`."""

from dataclasses import KW_ONLY

from pydantic import PositiveFloat, PositiveInt

from afinar.adapters.classifiers import chooses_one_label, is_classifier
from afinar.api.data_options import Sources, SourceWeights, TaskOptions, check_weights, distinct
from afinar.api.options import option_names, options
from afinar.checkpoint import Checkpoint
from afinar.data.rows import Rows
from afinar.errors import OptionError


@options
class TuneOptions(TaskOptions):
    _: KW_ONLY
    tune: Sources = ()
    """Learn a weight for each model and layer on these sources, one for each task."""
    source_weights: SourceWeights = None
    """How much each task counts in the loss, such as 2,1. The default is 1 for each."""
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
        check_weights(self.source_weights, distinct(self.tune))

    def read_tasks(self, merged: Checkpoint) -> list[Rows]:
        classifies = is_classifier(merged)
        if self.task and (self.task == "classify") != classifies:
            kind = "a classifier" if classifies else "not a classifier"
            raise OptionError({"task": f"the merge is {kind}."})
        if classifies and not chooses_one_label(merged):
            reason = (
                "needs language models, or classifiers that choose one label for each row. For "
                "regressors, try --weights, and compare the merges with `afinar predict`."
            )
            raise OptionError({"tune": reason})
        return self.read(distinct(self.tune), self.columns(classifies))
