"""Checking a method's inputs and the values of its parameters."""

import math
from collections.abc import Iterable
from typing import Any

from afinar.errors import InputError, suggestion
from afinar.merging.methods import Method
from afinar.merging.operands import Parameters

_SHARE, _NOT_NEGATIVE = (0, 1), (0, math.inf)
_RANGES = {
    **dict.fromkeys(("density", "gamma", "select_topk"), _SHARE),
    **dict.fromkeys(("epsilon", "eps", "tol", "max_iter", "alpha"), _NOT_NEGATIVE),
}
# mergekit reads YAML 1.1, and takes a boolean in quotes too.
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST = 1e9  # beyond any use, and small enough that float32 sums stay finite


def check_inputs(name: str, method: Method, models: int, has_base: bool) -> None:
    """`models` counts those that are merged, and `has_base` is about a base that is used."""
    if models + has_base < 2 and method.most > 1:
        raise InputError(
            f"A merge needs at least two inputs, the base included, and has {models + has_base}."
        )
    if method.base == "required" and not has_base:
        raise InputError(f"{name} needs a base: the model that the others were tuned from.")
    if not method.fewest <= models <= method.most:
        wanted = f"{'exactly' if method.fewest == method.most else 'at least'} {method.fewest}"
        besides = " besides the base" if has_base else ""
        raise InputError(f"{name} takes {wanted} of the models{besides}, and has {models}.")


def unknown_parameter(key: str, name: str, valid: Iterable[str]) -> str:
    valid = list(valid)
    listed = f" It reads: {', '.join(valid)}." if valid else " It has no parameters."
    return f"{name} does not use '{key}'.{suggestion(key, valid) or listed}"


def checked_value(key: str, value: Any, default: Any) -> float | bool:
    """`value` as the type of `default`, and within its range."""
    if isinstance(default, bool):
        value = _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value
        if value not in (True, False):
            raise InputError(f"{key} should be true or false, and is {value!r}.")
        return bool(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"{key} should be a number, and is {value!r}.")
    if isinstance(value, int) and value.bit_length() > 1000:  # beyond any float
        raise InputError(f"{key} is too large.")
    if isinstance(default, int) and value % 1:
        raise InputError(f"{key} should be a whole number, and is {value:g}.")
    low, high = _RANGES.get(key, (-_LARGEST, _LARGEST))
    if not low <= value <= high or not math.isfinite(value):
        raise InputError(f"{key} should be between {low:g} and {high:g}, and is {value:g}.")
    return float(value)


def check_together(name: str, method: Method, values: Parameters) -> None:
    """Rules that involve the method, or more than one parameter."""
    if missing := [key for key in values if values[key] is None]:
        raise InputError(f"{name} needs a value for {missing[0]}.")
    density, spread = values.get("density", 1), values.get("epsilon", 0)
    if 0 < density < 1 and not spread < min(density, 1 - density):
        raise InputError(f"density ± epsilon must lie inside (0, 1), and is {density} ± {spread}.")
    if method.base == "required" and values.get("t", 0) < 0:
        raise InputError(f"{name}'s t is a distance, so it cannot be {values['t']}.")
    if values.get("nuslerp_row_wise") and values["nuslerp_flatten"]:
        raise InputError("nuslerp_row_wise has no effect unless nuslerp_flatten is false.")
