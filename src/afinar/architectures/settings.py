"""A config.json as GGUF metadata, and back. In between stand the settings of `family.py`."""

import contextlib
from collections.abc import Iterator

import numpy as np

from afinar import limits
from afinar.architectures.families import FAMILIES, language_config
from afinar.architectures.family import GLOBAL, LOCAL, Family, Setting
from afinar.architectures.metadata import Metadata, scalar
from afinar.checkpoint import Json
from afinar.checkpoint.side_files import rope_parameters
from afinar.errors import InputError, refuse_any

_KINDS: dict[object, type] = {np.uint32: int, np.float32: float, np.bool_: bool}
_PREDICTING = "nextn_predict_layers"


@contextlib.contextmanager
def _well_formed(what: str) -> Iterator[None]:
    """A family's functions trust their settings, and a file may hold anything."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{what} has a missing or malformed setting: {error!r}.") from None


def of_config(config: Json, family: Family) -> Json:
    """The settings with which transformers would run this config."""
    config = language_config(config)
    settings = family.defaults | config
    settings |= {key: config[own] for key, own in family.spellings.items() if own in config}
    if settings.get("rope_parameters") is None:
        settings["rope_parameters"] = family.defaults.get("rope_parameters")
    rope = rope_parameters(settings)
    if not all(isinstance(rope.get(kind, {}), dict) for kind in (LOCAL, GLOBAL)):
        raise InputError(f"config.json's rotary parameters are malformed: {rope!r:.200}.")
    if local := rope.get(LOCAL):
        if local.get("rope_type", "default") != "default":
            raise InputError(
                "llama.cpp cannot scale the rotary embedding of windowed layers alone."
            )
        settings["rope_local_base_freq"] = local.get("rope_theta", 1e4)
    of_global_layers = {"rope_scaling": rope.get(GLOBAL, rope), "rope_parameters": None}
    settings["rope_parameters"] = rope_parameters(settings | of_global_layers)
    settings = _completed(settings, family, "config.json lacks valid settings that GGUF needs")
    with _well_formed("config.json"):
        for trait in family.traits:
            settings |= trait.derive(settings)
    return settings


def _completed(settings: Json, family: Family, heading: str) -> Json:
    width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads > 0:
        derived = {"num_key_value_heads": heads, "head_dim": width // heads}
        given = {row.config_key for row in family.settings if settings.get(row.config_key)}
        settings |= {key: value for key, value in derived.items() if key not in given}
    problems = {
        f"{family.spellings.get(row.config_key, row.config_key)} is {settings.get(row.config_key)}"
        for row in family.settings
        if not _is_valid(settings.get(row.config_key), row)
    }
    refuse_any(sorted(problem.replace("is None", "is missing") for problem in problems), heading)
    limits.LAYERS.check(depth := settings["num_hidden_layers"], "The model")
    if family.layer_types:
        with _well_formed("The model"):
            kinds = settings["layer_types"] = settings.get("layer_types") or family.layer_types(
                settings
            )
        if not (isinstance(kinds, list) and len(kinds) == depth):
            refuse_any([f"layer_types is {kinds!r:.200}, for {depth} layers"], heading)
    return settings


def _is_valid(value: object, row: Setting) -> bool:
    if value is None:
        return row.optional
    if row.stored_as is np.float32:
        return isinstance(value, int | float) and 0 <= value < 1e38
    if row.stored_as is np.bool_:
        return isinstance(value, bool)
    return type(value) is int and row.least <= value < 2**32


def to_metadata(settings: Json, family: Family) -> tuple[Metadata, list[str]]:
    """The metadata, whose keys lack the architecture's prefix, and any warnings."""
    metadata = {
        row.gguf_key: row.stored_as(settings[row.config_key])
        for row in family.settings
        if settings.get(row.config_key) is not None
    }
    problems = [
        f"{key} is {settings[key]}, and llama.cpp takes it to be {allowed[0]}"
        for key, allowed in family.assumed.items()
        if settings.get(key) is not None and settings[key] not in allowed
    ]
    with _well_formed("config.json"):
        problems += [problem for trait in family.traits for problem in trait.differences(settings)]
        refuse_any(problems, f"llama.cpp's {family.name} would not compute what this model does")
        for trait in family.traits:
            metadata |= trait.write(settings)
        return metadata, [text for trait in family.traits for text in trait.warnings(settings)]


def implied_layer_types(config: Json) -> list[str] | None:
    """Each layer's kind, where the config leaves that to its family's rule."""
    config = language_config(config)
    rules = {family.model_type: family.layer_types for family in FAMILIES}
    rule = rules.get(config.get("model_type", ""))
    if not (rule and config.get("num_hidden_layers")) or config.get("layer_types"):
        return None
    with _well_formed("config.json"):
        return rule(config)


def from_metadata(metadata: Metadata, family: Family, tensor_count: int) -> Json:
    """The settings with which llama.cpp would run a file. Keys lack the architecture's prefix."""
    stated = scalar(metadata, "block_count", int, 0)
    limits.LAYERS.check(stated, "The model")
    if stated > tensor_count:
        raise InputError(f"it has {tensor_count} tensors, too few for {stated} layers.")
    if 0 < (predicting := scalar(metadata, _PREDICTING, int, 0)) < stated:
        metadata = metadata | {"block_count": np.uint32(stated - predicting)}
    settings = {key: allowed[0] for key, allowed in family.assumed.items()}
    with _well_formed("its metadata"):
        for trait in family.traits:
            settings |= trait.read(metadata)
    for row in family.settings:
        if settings.get(row.config_key) is None:
            usual = family.gguf_defaults.get(row.config_key)
            value = scalar(metadata, row.gguf_key, _KINDS[row.stored_as], usual)
            settings[row.config_key] = (value or None) if row.optional else value
    return _completed(settings, family, "its metadata lacks valid settings")


def to_config(settings: Json, family: Family) -> Json:
    config = {"architectures": [family.model_class], "model_type": family.model_type, **settings}
    with _well_formed("its metadata"):
        for trait in family.traits:
            config = trait.respell(config)
    return {family.spellings.get(key, key): value for key, value in config.items()}
