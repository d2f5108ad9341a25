"""Metrics as an option, for `eval` and for rewards."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from afinar.api.options import SEVERAL, existing_file
from afinar.errors import suggestion
from afinar.evaluation.metrics import METRICS
from afinar.evaluation.questions import MetricFile
from afinar.wording import brief

_NAMED = [name for name, metric in METRICS.items() if metric.judge]


def _metric(given: Any, info: ValidationInfo) -> Any:
    if callable(given) or isinstance(given, MetricFile) or given in _NAMED:
        return given
    file, _, function = str(given).rpartition(":")
    if not (file.endswith(".py") and function.isidentifier()):
        kinds = f"{', '.join(_NAMED)} or FILE.py:FUNCTION"
        raise ValueError(f"{brief(given)} is not {kinds}.{suggestion(str(given), _NAMED)}")
    return MetricFile(given, existing_file(Path(file), info))


_Listed = Sequence[Annotated[Any, AfterValidator(_metric)]]
_ALONE = BeforeValidator(lambda given: [given] if callable(given) else given)
Metrics = Annotated[_Listed, _ALONE, SEVERAL]
OptionalMetrics = Annotated[_Listed | None, _ALONE, SEVERAL]
