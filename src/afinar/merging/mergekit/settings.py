"""Parameters that vary: by level of the file, by a filter on tensor names, and along the layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from afinar.errors import InputError
from afinar.merging.mergekit.idle import is_real
from afinar.merging.operands import Parameters
from afinar.merging.parameters import checked_value, unknown_parameter
from afinar.yaml_file import Document, Keys

_DEFAULTS = {"weight": None, "t": None, "density": 1.0}  # where mergekit's differ from ours
_MEMORY_ONLY = "int8_mask"  # how mergekit stores a mask that afinar never builds
_OF_MASKING_METHODS = {"lambda", "select_topk"}


@dataclass(frozen=True)
class Rule:
    filter: str | None
    """Part of the names that it applies to; None for all."""
    knots: Sequence[float | bool]
    """Evenly spaced from the first layer to the last."""
    place: str

    def at(self, position: float) -> float | bool:
        scaled = position * (len(self.knots) - 1)
        before = self.knots[int(scaled)]
        if isinstance(before, bool) or scaled == int(scaled):
            return before
        return before + (scaled - int(scaled)) * (self.knots[int(scaled) + 1] - before)


Level = Mapping[str, Sequence[Rule]]
"""One `parameters` block."""


def read_level(
    document: Document, keys: Keys, block: Mapping[str, Any], name: str, valid: Parameters
) -> tuple[Level, list[str], list[str]]:
    """The `valid` parameters of the block at `keys`; what is wrong with it; and what is idle."""
    level, problems = {}, []
    idle: list[str] = []
    for key, setting in block.items():
        place = document.place(*keys, "parameters", key)
        try:
            if key in valid:
                level[key] = _rules(key, setting, valid[key], place, idle)
            elif key == _MEMORY_ONLY and valid.keys() & _OF_MASKING_METHODS:
                _rules(key, setting, False, place, idle)  # only to check it
            elif is_real(key):
                idle.append(f"{place}: '{key}' has no effect here: {name} does not read it.")
            else:
                raise InputError(unknown_parameter(key, name, valid))
        except InputError as error:
            problems.append(f"{place}: {error}")
    return level, problems, idle


def _rules(key: str, setting: Any, default: Any, place: str, idle: list[str]) -> list[Rule]:
    conditional = isinstance(setting, list) and any(isinstance(item, dict) for item in setting)
    rules = []
    for entry in setting if conditional else [{"value": setting}]:
        if not isinstance(entry, dict) or "value" not in entry or not all(map(is_real, entry)):
            raise InputError(f"each entry of {key} has a `value` and may have a `filter`: {entry}")
        extra = (word for word in entry if word not in ("value", "filter"))
        idle += [f"{place}: '{word}' has no effect in an entry of {key}." for word in extra]
        knots = entry["value"] if isinstance(entry["value"], list) else [entry["value"]]
        if not knots:
            raise InputError(f"{key} is an empty list.")
        pattern = None if entry.get("filter") in (None, "*") else str(entry["filter"])
        rules.append(Rule(pattern, [checked_value(key, knot, default) for knot in knots], place))
    return rules


def resolve(
    defaults: Parameters, levels: Sequence[Level], tensor: str, position: float
) -> Parameters:
    """Each parameter from the first rule that fits the tensor, in the first level that has one."""
    values = {}
    for key, default in defaults.items():
        rules = (rule for level in levels for rule in level.get(key, ()))
        rule = next((rule for rule in rules if rule.filter is None or rule.filter in tensor), None)
        values[key] = rule.at(position) if rule else _DEFAULTS.get(key, default)
    return values
