"""The records in which a model family is described. `families/` holds the descriptions.

Their functions take *settings*: a flat config under Llama's keys, with every default filled in.
Those about a tensor get its layer's settings, which also have the layer's number under LAYER.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from afinar.architectures.layouts import Layout
from afinar.architectures.metadata import Metadata
from afinar.checkpoint import Json

LAYER = "layer"
LOCAL, GLOBAL = "sliding_attention", "full_attention"
"""Two of the values in a config's `layer_types`."""

Size = int | str | Callable[[Json], int]
"""A number, the key of a setting, or a formula."""
Condition = bool | str | Callable[[Json], bool]
"""A string is the key of a switch, which a GGUF file shows by having the tensor."""


class Storage(Enum):
    ANY = auto()
    FLOATS = auto()
    """It keeps its dtype when the model is quantized."""
    FLOAT32 = auto()
    """As llama.cpp needs vectors, routers and convolutions."""


class Head(Enum):
    """What llama.cpp does about the output projection."""

    OPTIONAL = auto()
    TIED = auto()
    REQUIRED = auto()
    """A tied model's file needs a copy of the embedding."""
    ABSENT = auto()


@dataclass(frozen=True)
class Part:
    """One of the GGUF tensors that a weight splits into, as `views.split_rows` does it."""

    gguf_name: str
    rows: Size
    layouts: tuple[Layout, ...] = ()


@dataclass(frozen=True)
class Weight:
    """A tensor of transformers', and what becomes of it: it is stacked, laid out, then split."""

    name: str
    """With {layer} for the layer's number. With {expert}, there is one for each expert."""
    gguf: str | tuple[Part, ...]
    axes: tuple[Size, ...]
    """Its shape in transformers."""
    layouts: tuple[Layout, ...] = ()
    bias: Condition = False
    when: Condition = True
    storage: Storage = Storage.ANY
    spare: bool = False
    """Whether files may have it where `when` fails, although nothing uses it there."""


@dataclass(frozen=True)
class OneOf:
    """The same weights in several arrangements. A GGUF file is read as the first that fits."""

    choices: tuple[tuple[Weight, ...], ...]


@dataclass(frozen=True)
class Setting:
    """One value that a config and a GGUF file both hold."""

    config_key: str
    gguf_key: str
    stored_as: Callable[[Any], Any] = np.uint32
    optional: bool = False
    """Whether None is a value, stored by leaving the key out."""
    least: int = 1
    """Of a whole number."""


@dataclass(frozen=True)
class Trait:
    """What rows of settings cannot say. Metadata keys lack the architecture's prefix."""

    derive: Callable[[Json], Json] = lambda settings: {}
    """The settings that transformers works out when a config omits them."""
    differences: Callable[[Json], Iterable[str]] = lambda settings: ()
    """Where llama.cpp would compute something else."""
    warnings: Callable[[Json], Iterable[str]] = lambda settings: ()
    write: Callable[[Json], Metadata] = lambda settings: {}
    read: Callable[[Metadata], Json] = lambda metadata: {}
    """It comes before the rows of settings, which leave alone what it gives."""
    infer: Callable[[Json, set[str]], Json] = lambda settings, names: {}
    """The settings that a file shows only by the names of its tensors."""
    respell: Callable[[Json], Json] = lambda config: config
    """The config that was read from a file, as transformers wants it."""


@dataclass(frozen=True)
class Family:
    name: str
    """GGUF's `general.architecture`."""
    model_type: str
    model_class: str
    weights: tuple[Weight | OneOf, ...]
    settings: tuple[Setting, ...]
    assumed: Mapping[str, tuple[Any, ...]]
    """Config values that llama.cpp has built in, each with its other spellings."""
    defaults: Json
    """What transformers takes for a key that a config omits."""
    gguf_defaults: Json = field(default_factory=dict)
    """What llama.cpp takes, by config key, for a setting that a file omits."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The family's own config keys, for those that it does not share with Llama."""
    traits: tuple[Trait, ...] = ()
    of_layer: Callable[[Json], Json] = lambda settings: {}
    """The settings in which a layer differs from the model."""
    layer_types: Callable[[Json], list[str]] | None = None
    """Each layer's kind, where a config does not list them."""
    head: Head = Head.OPTIONAL
    scalings: tuple[str, ...] = ("linear", "yarn")
    """The rotary scalings that llama.cpp applies to it. Empty if it has no rotary embedding."""
    rotated: str = "head_dim"
    """The setting that gives the width of what the rotary embedding turns."""
    yarn_log_unit: float | None = None
    """Set if llama.cpp takes YaRN's `mscale_all_dim`, which a file holds times this."""
    unadapted: tuple[str, ...] = ()
    """GGUF's names for the modules on which llama.cpp loads an adapter, and does not apply it."""
    config_marker: str | None = None
    """Among families of one `model_type`: the setting that only this one's configs have."""
    gguf_marker: str | None = None
    """Among families of one `name`: the key that only this one's files have."""


def size_of(size: Size, settings: Json) -> int:
    if isinstance(size, str):
        return int(settings[size])
    return size if isinstance(size, int) else size(settings)


def holds(condition: Condition, settings: Json) -> bool:
    if isinstance(condition, str):
        return bool(settings.get(condition))
    return condition if isinstance(condition, bool) else condition(settings)
