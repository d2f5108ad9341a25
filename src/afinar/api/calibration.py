"""The options of the commands that run a model on sample data before they change it."""

from dataclasses import KW_ONLY, fields
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from afinar.api.data_options import (
    DataOptions,
    OptionalSources,
    SourceWeights,
    check_weights,
    recorded,
)
from afinar.api.options import options
from afinar.api.require_torch import require_torch
from afinar.checkpoint import Checkpoint, Json
from afinar.data.sources import digest
from afinar.errors import OptionError

if TYPE_CHECKING:
    from afinar.calibration.windows import Calibration

_TOKENS = 16384


@options
class CalibrationOptions(DataOptions):
    _: KW_ONLY
    calibrate: OptionalSources = None
    """Text or chat rows, like those that the model will meet."""
    source_weights: SourceWeights = None
    """How many times each source's rows count in the sample, such as 2,1. The default is once."""
    calibration_tokens: PositiveInt | None = None
    """About how many of its tokens to use, from all through the rows. The default is 16384."""
    max_length: PositiveInt | None = None
    """The most tokens in a window of the calibration data. The default is 512."""
    device: str | None = None
    """Where to calibrate: cpu, cuda, cuda:N or mps. The default is the fastest that is here."""

    def __post_init__(self) -> None:
        if not self.calibrate and (idle := self._given()):
            raise OptionError(dict.fromkeys(idle, "has no effect without a file to calibrate on."))
        check_weights(self.source_weights, self.calibrate)

    def calibration_record(self) -> Json:
        """For the provenance. It names the data by its content."""
        if not self.calibrate:
            return {}
        digests = ",".join(map(digest, self.calibrate))
        return recorded(self._given()) | {"calibrate_sha256": digests}

    def calibration(self, model: Checkpoint) -> "Calibration":
        """Read and check the data, but no weight. Walk the model inside `require_torch()`."""
        sources = self.read(self.calibrate or (), self.columns())
        budget = self.calibration_tokens or _TOKENS
        with require_torch():
            from afinar.calibration.windows import sample
            from afinar.nn.precision import choose_compute

            compute = choose_compute(self.device or "auto")
            weighted = dict(zip(sources, self.source_weights or [1.0] * len(sources), strict=True))
            return sample(model, weighted, self.chat(model), budget, self.max_length, compute)

    def _given(self) -> Json:
        values = {field.name: getattr(self, field.name) for field in fields(CalibrationOptions)}
        return {name: value for name, value in values.items() if value not in (None, False, [])}
