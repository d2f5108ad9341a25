"""The rotary embedding's base, width and scaling: transformers' parameters as GGUF's, and back.

Metadata keys here lack the architecture's prefix.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from afinar.architectures.family import Family
from afinar.architectures.metadata import Metadata, plain, scalar
from afinar.checkpoint import Array, Json, Tensor
from afinar.errors import InputError

DIVISORS, LONG, SHORT = TENSORS = tuple(
    f"rope_{name}.weight" for name in ("freqs", "factors_long", "factors_short")
)
"""Each holds a divisor for every frequency."""

_TYPE, _FACTOR = "rope.scaling.type", "rope.scaling.factor"
_GAIN, _ORIGINAL = "rope.scaling.attn_factor", "rope.scaling.original_context_length"
_ORIGINAL_KEY, _SHARE_KEY = "original_max_position_embeddings", "partial_rotary_factor"
_YARN_ASSUMED = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_LOG_MULTIPLIER, _TRUNCATE = "rope.scaling.yarn_log_multiplier", "rope.scaling.yarn_truncate"
_NEVER = 1e30
"""A divisor that stops a pair from turning."""


def to_gguf(settings: Json, family: Family) -> tuple[Metadata, dict[str, Tensor]]:
    if not family.scalings:
        return {}, {}
    context = settings["max_position_embeddings"]
    usual = {"rope_theta": 1e4, _SHARE_KEY: 1.0, _ORIGINAL_KEY: context}
    rope = usual | settings["rope_parameters"]
    if settings.get(_ORIGINAL_KEY):  # transformers prefers this one
        rope[_ORIGINAL_KEY] = settings[_ORIGINAL_KEY]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "su" or (kind == "yarn" and "long_factor" in rope):  # Phi-3's early names
        kind = "longrope"
    if kind not in ("default", *family.scalings):
        raise InputError(
            f"Rotary scaling '{kind}' cannot be written as GGUF. For {family.name}, llama.cpp "
            f"applies: {', '.join(family.scalings)}."
        )
    share = _positive(rope, _SHARE_KEY)
    if share > 1 or (share < 1 and _SHARE_KEY not in family.defaults and kind != "proportional"):
        raise InputError(f"llama.cpp cannot run {family.name} with a {_SHARE_KEY} of {share}.")
    width = int(settings[family.rotated] * (1 if kind == "proportional" else share))
    base = _positive(rope, "rope_theta")
    metadata = {"rope.freq_base": np.float32(base), "rope.dimension_count": np.uint32(width)}
    scaling, divisors = _scaling(kind, rope, _wavelengths(base, width), context, family)
    tensors = {name: Tensor.of(row.astype(np.float32), name) for name, row in divisors.items()}
    return metadata | scaling, tensors


def _scaling(
    kind: str, rope: Json, wavelengths: Array, context: int, family: Family
) -> tuple[Metadata, dict[str, Array]]:
    if kind == "default":  # llama.cpp wants the divisors of a proportional family regardless
        return {}, {
            DIVISORS: np.ones_like(wavelengths)
        } if "proportional" in family.scalings else {}
    if kind == "proportional":
        turns = np.arange(len(wavelengths)) < int(rope[_SHARE_KEY] * len(wavelengths))
        return {}, {DIVISORS: np.where(turns, _positive({"factor": 1} | rope, "factor"), _NEVER)}
    if kind == "linear":
        return {_TYPE: kind, _FACTOR: np.float32(_positive(rope, "factor"))}, {}
    if kind == "llama3":
        return {}, {DIVISORS: _llama3_divisors(rope, wavelengths)}
    if not 1 < (original := _positive(rope, _ORIGINAL_KEY)) < 2**32:
        raise InputError(f"The rotary embedding's {_ORIGINAL_KEY} cannot be {original}.")
    factor = _positive({"factor": context / original} | rope, "factor")
    metadata = {_TYPE: kind, _ORIGINAL: np.uint32(original)}
    if kind == "yarn":
        return metadata | _yarn(rope, factor, family), {}
    gain = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    metadata[_GAIN] = np.float32(_positive({"attention_factor": gain} | rope, "attention_factor"))
    divisors = {}
    for name, key in ((LONG, "long_factor"), (SHORT, "short_factor")):
        if not isinstance(rope.get(key), list) or len(rope[key]) != len(wavelengths):
            raise InputError(f"LongRoPE's {key} should list {len(wavelengths)} numbers.")
        divisors[name] = np.array([_positive({key: value}, key) for value in rope[key]])
    return metadata, divisors


def _yarn(rope: Json, factor: float, family: Family) -> Metadata:
    metadata: Metadata = {_FACTOR: np.float32(factor)}
    assumed = dict(_YARN_ASSUMED)
    if not _truncates(family):  # the family's own table warns of it
        metadata[_TRUNCATE] = np.bool_(assumed.pop("truncate") == rope.get("truncate", True))
    for key, value in assumed.items():
        if rope.get(key, value) != value:
            raise InputError(f"YaRN's {key} is {rope[key]}, and llama.cpp uses {value}.")
    gain = applied = _yarn_gain(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        own, of_all = (_positive(rope, key) for key in ("mscale", "mscale_all_dim"))
        gain = _yarn_gain(factor, own) / _yarn_gain(factor, of_all)
        if family.yarn_log_unit:
            metadata[_LOG_MULTIPLIER] = np.float32(of_all * family.yarn_log_unit)
            applied = _yarn_gain(factor, _mscale(of_all, family)) / _yarn_gain(factor, of_all)
    # llama.cpp applies a gain by itself, and the file's on top.
    gain = _positive({"attention_factor": gain} | rope, "attention_factor")
    return metadata | {_GAIN: np.float32(gain / applied)}


def _truncates(family: Family) -> bool:
    """Whether the family's published models round the ends of YaRN's ramp."""
    return bool(family.defaults.get("rope_parameters", {}).get("truncate", True))


def _mscale(of_all: float, family: Family) -> float:
    """What llama.cpp takes `mscale` to be."""
    return of_all if family.name == "deepseek2" else 1.0


def _positive(rope: Json, key: str) -> Any:
    """Bounded so that the product of two is a float32."""
    value = rope.get(key)
    if not (isinstance(value, int | float) and 1e-18 < value < 1e18):
        raise InputError(f"The rotary embedding's {key} should be a positive number, not {value}.")
    return value


def _wavelengths(base: float, width: int) -> Array:
    return np.asarray(2 * np.pi * float(base) ** (np.arange(0, width, 2) / width))


def _yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _llama3_divisors(rope: Json, wavelengths: Array) -> Array:
    """1 for short waves, `factor` for long ones, and a blend of the two frequencies between."""
    keys = ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_KEY)
    factor, low, high, original = (_positive(rope, key) for key in keys)
    turns = original / wavelengths
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return np.asarray(1 / ((1 - kept) / factor + kept))


def from_gguf(
    metadata: Metadata, stored: Mapping[str, Tensor], settings: Json, family: Family
) -> Json:
    """The config's keys for the rotary embedding, spelt so that transformers 4 and 5 read them."""
    if not family.scalings:
        return {}
    head = settings[family.rotated]
    width = scalar(metadata, "rope.dimension_count", int, head)
    config: Json = {"rope_theta": scalar(metadata, "rope.freq_base", float, 1e4)}
    if _SHARE_KEY in family.defaults and 0 < width <= head:
        config[_SHARE_KEY] = math.ceil(width / head * 1e6) / 1e6  # transformers rounds down
    elif width != head:
        raise InputError(f"it rotates {width} of a head's {head} values, as transformers cannot.")
    wavelengths = _wavelengths(_positive(config, "rope_theta"), width)
    divisors = {name: stored[name] for name in TENSORS if name in stored}
    for name, tensor in divisors.items():
        if tensor.shape != wavelengths.shape or not (tensor.values(slice(0, 1)) > 0).all():
            raise InputError(f"{name} should hold {len(wavelengths)} positive numbers.")
    rows = {name: tensor.values(slice(0, 1))[0] for name, tensor in divisors.items()}
    context = settings["max_position_embeddings"]
    if "proportional" in family.scalings and DIVISORS in rows:
        scaling = _as_proportional(rows[DIVISORS])
    else:
        scaling = _stored_scaling(metadata, rows, wavelengths, context, family)
    if _ORIGINAL_KEY in family.defaults:
        config[_ORIGINAL_KEY] = scaling.get(_ORIGINAL_KEY, context)
    return config | {"rope_scaling": scaling or None}


def _stored_scaling(
    metadata: Metadata, divisors: dict[str, Array], wavelengths: Array, context: int, family: Family
) -> Json:
    kind = scalar(metadata, _TYPE, str, "linear")
    factor = scalar(metadata, _FACTOR, float) or scalar(metadata, "rope.scale_linear", float) or 1
    original = {_ORIGINAL_KEY: scalar(metadata, _ORIGINAL, int) or context}
    gain = scalar(metadata, _GAIN, float, 1.0)
    unscaled = kind == "none" or factor == 1
    if divisors.keys() == {LONG, SHORT} and unscaled:
        return _longrope(divisors[LONG], divisors[SHORT], gain, original[_ORIGINAL_KEY], context)
    if divisors.keys() == {DIVISORS} and unscaled and gain == 1:
        row = divisors[DIVISORS]  # LongRoPE with one list can state any divisors at all
        return _as_llama3(row, wavelengths) or _longrope(row, row, 1.0, context, context)
    if not divisors and kind == "yarn":
        rope = {"rope_type": kind, "factor": factor, **original}
        applied = _yarn_gain(factor)
        if family.yarn_log_unit and (multiplier := scalar(metadata, _LOG_MULTIPLIER, float)):
            of_all = round(multiplier / family.yarn_log_unit, 6)
            rope |= {"mscale": _mscale(of_all, family), "mscale_all_dim": of_all}
            applied = _yarn_gain(factor, rope["mscale"]) / (_yarn_gain(factor, of_all) or 1)
        if gain != 1:
            rope["attention_factor"] = gain * applied
        if not _truncates(family):
            rope["truncate"] = False
        for key, own in (("attention_factor", "attn_factor"), *((k, k) for k in _YARN_ASSUMED)):
            own = f"rope.scaling.yarn_{own}"
            if own in metadata:
                rope[key] = scalar(metadata, own, bool if key == "truncate" else float)
        return rope
    if not divisors and kind in ("none", "linear") and gain == 1:
        return {} if unscaled else {"rope_type": kind, "factor": factor}
    raise InputError(f"its rotary scaling ('{kind}') has no equal in transformers.")


def _as_proportional(divisors: Array) -> Json:
    turning = int((divisors < _NEVER / 2).sum())
    if not turning or (divisors[:turning] != divisors[0]).any():
        raise InputError(f"{DIVISORS} should hold one divisor, and then {_NEVER}.")
    share = min(1.0, math.ceil(turning / len(divisors) * 1e6) / 1e6)  # transformers rounds down
    factor = {} if divisors[0] == 1 else {"factor": plain(divisors[0])}
    return {"rope_type": "proportional", _SHARE_KEY: share, **factor}


def _longrope(long: Array, short: Array, gain: float, original: int, context: int) -> Json:
    return {
        "rope_type": "longrope",
        "factor": context / original,
        "attention_factor": gain,
        _ORIGINAL_KEY: original,
        "long_factor": plain(long),
        "short_factor": plain(short),
    }


def _as_llama3(divisors: Array, wavelengths: Array) -> Json | None:
    """Llama 3's parameters, if some give these divisors. A file holds only the result."""
    factor = plain(divisors.max())
    blended = (divisors > 1) & (divisors < factor)
    guesses = [(4.0, 8192)]  # those of every published model
    if blended.sum() > 1:  # the share kept is a straight line in the frequency
        kept = (factor / divisors[blended].astype(np.float64) - 1) / (factor - 1)
        slope, intercept = np.polyfit(1 / wavelengths[blended], kept, 1).tolist()
        if slope > 0 > intercept:
            guesses.append((round(1 - 1 / intercept, 3), max(1, round(-slope / intercept))))
    for high, original in guesses:
        rope = {"rope_type": "llama3", "factor": factor, _ORIGINAL_KEY: original}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": high}
        if np.allclose(_llama3_divisors(rope, wavelengths), divisors, rtol=1e-5, atol=0):
            return rope
    return None
