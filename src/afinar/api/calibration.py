"""The options of the commands that run a model on sample data before they change it."""

import hashlib
from dataclasses import KW_ONLY, fields
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from afinar.api.data_options import DataOptions
from afinar.api.options import InputPath, options
from afinar.api.require_torch import require_torch
from afinar.checkpoint import Checkpoint, Json
from afinar.errors import OptionError

if TYPE_CHECKING:
    from afinar.calibration.windows import Calibration

_TOKENS = 16384


@options
class CalibrationOptions(DataOptions):
    _: KW_ONLY
    calibrate: InputPath | None = None
    """A file of text or of chat rows, like those that the model will meet."""
    calibration_tokens: PositiveInt | None = None
    """About how many of its tokens to use, from all through the file. The default is 16384."""
    max_length: PositiveInt | None = None
    """The most tokens in a window of the calibration data. The default is 512."""
    device: str | None = None
    """Where to calibrate: cpu, cuda, cuda:N or mps. The default is the fastest that is here."""

    def __post_init__(self) -> None:
        if not self.calibrate and (idle := self._given()):
            raise OptionError(dict.fromkeys(idle, "has no effect without a file to calibrate on."))

    def calibration_record(self) -> Json:
        """For the provenance. It names the data by its content."""
        if not self.calibrate:
            return {}
        with self.calibrate.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return self._given() | {"calibrate": self.calibrate.name, "calibrate_sha256": digest}

    def calibration(self, model: Checkpoint) -> "Calibration":
        """Read and check the data, but no weight. Walk the model inside `require_torch()`."""
        assert self.calibrate
        rows = self.read(self.calibrate)
        with require_torch():
            from afinar.calibration.windows import sample
            from afinar.nn.precision import choose_compute

            compute = choose_compute(self.device or "auto")
            return sample(model, rows, self.calibration_tokens or _TOKENS, self.max_length, compute)

    def _given(self) -> Json:
        values = {field.name: getattr(self, field.name) for field in fields(CalibrationOptions)}
        return {name: value for name, value in values.items() if value is not None}
