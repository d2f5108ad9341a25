"""The options of the commands that run a model on sample data before they change it."""

from dataclasses import KW_ONLY, fields
from typing import TYPE_CHECKING

from pydantic import NonNegativeInt, PositiveInt

from afinar.api.data_options import (
    ChatOptions,
    DataOptions,
    OptionalSources,
    SourceWeights,
    check_weights,
    recorded,
)
from afinar.api.options import option_names, options
from afinar.api.require_torch import require_torch
from afinar.checkpoint import Checkpoint, Json
from afinar.data.sources import digest
from afinar.errors import OptionError

if TYPE_CHECKING:
    from afinar.calibration.windows import Calibration

_TOKENS = 16384
_OF_ROWS = set(option_names(DataOptions)) - {*option_names(ChatOptions), "max_length"}


@options
class CalibrationOptions(DataOptions):
    _: KW_ONLY
    calibrate: OptionalSources = None
    """Text or chat rows, like those that the model will meet."""
    self_calibrate: bool = False
    """Calibrate on text that the model writes itself: prose, conversations, code, sums and other
    languages. Beside --calibrate, that is half of the sample."""
    seed: NonNegativeInt | None = None
    """Seeds the text that the model writes. The default is 0."""
    source_weights: SourceWeights = None
    """How many times each source's rows count in the sample, such as 2,1. The default is once."""
    calibration_tokens: PositiveInt | None = None
    """About how many of its tokens to use, from all through the rows. The default is 16384."""
    max_length: PositiveInt | None = None
    """The most tokens in a window of the calibration data. The default is 512."""
    device: str | None = None
    """Where to calibrate: cpu, cuda, cuda:N or mps. The default is the fastest that is here."""

    def __post_init__(self) -> None:
        if self.seed is not None and not self.self_calibrate:
            raise OptionError({"seed": "has no effect unless the model writes its own sample."})
        idle = [name for name in self._given() if name in _OF_ROWS or not self.self_calibrate]
        if idle and not self.calibrate:
            raise OptionError(dict.fromkeys(idle, "has no effect without a file to calibrate on."))
        check_weights(self.source_weights, self.calibrate)

    @property
    def calibrates(self) -> bool:
        return bool(self.calibrate or self.self_calibrate)

    def calibration_record(self) -> Json:
        """For the provenance. It names the data by its content."""
        if not self.calibrate:
            return recorded(self._given())
        digests = ",".join(map(digest, self.calibrate))
        return recorded(self._given()) | {"calibrate_sha256": digests}

    def calibration(self, model: Checkpoint, holds_out: bool = False) -> "Calibration":
        """Read and check the data, but no weight. Walk the model inside `require_torch()`."""
        sources = self.read(self.calibrate or (), self.columns(), asks=self.self_calibrate)
        budget = self.calibration_tokens or _TOKENS
        with require_torch():
            from afinar.calibration.windows import sample
            from afinar.nn.precision import choose_compute

            compute = choose_compute(self.device or "auto")
            weighted = dict(zip(sources, self.source_weights or [1.0] * len(sources), strict=True))
            return sample(
                model,
                weighted,
                self.chat(model),
                budget,
                self.max_length,
                compute,
                own_seed=(self.seed or 0) if self.self_calibrate else None,
                holds_out=holds_out,
            )

    def _given(self) -> Json:
        values = {field.name: getattr(self, field.name) for field in fields(CalibrationOptions)}
        return {name: value for name, value in values.items() if value not in (None, False, [])}
