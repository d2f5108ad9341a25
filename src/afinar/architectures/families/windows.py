"""Sliding windows: in which layers llama.cpp applies one, and where it applies none."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from afinar.architectures.family import GLOBAL, LOCAL, Setting, Trait
from afinar.architectures.metadata import Metadata, plain, scalar
from afinar.checkpoint import Json
from afinar.errors import InputError

WINDOW = Setting("sliding_window", "attention.sliding_window")
OPTIONAL_WINDOW = replace(WINDOW, optional=True)
LOCAL_BASE = Setting("rope_local_base_freq", "rope.freq_base_swa", np.float32)
PATTERN = "attention.sliding_window_pattern"

_CONTEXT = "max_position_embeddings"


def every(period: int, depth: int, other: str = LOCAL) -> list[str]:
    """Layer types of which one in so many is global."""
    return [other if (layer + 1) % period else GLOBAL for layer in range(depth)]


def period_of(kinds: list[str], usual: int, other: str = LOCAL) -> int | None:
    depth = len(kinds)
    return next((n for n in (usual, *range(1, depth + 2)) if kinds == every(n, depth, other)), None)


def rule(usual: int, key: str = "", other: str = LOCAL) -> Callable[[Json], list[str]]:
    """A family's `layer_types`. A config may give another period under `key`."""

    def layer_types(settings: Json) -> list[str]:
        period = settings.get(key) or usual
        if not (isinstance(period, int) and 0 < period < 2**32):
            raise InputError(f"config.json's {key} should be a period, not {period}.")
        return every(period, settings["num_hidden_layers"], other)

    return layer_types


def periodic(usual: int, usual_window: int | None = None) -> Trait:
    """llama.cpp makes every nth layer global. The arguments are its own, if a file is silent."""

    def differences(settings: Json) -> Iterator[str]:
        if not period_of(settings["layer_types"], usual):
            yield "layer_types is irregular, and llama.cpp makes every nth layer global"

    def read(metadata: Metadata) -> Json:
        depth = scalar(metadata, "block_count", int, 0)
        if not (window := scalar(metadata, WINDOW.gguf_key, int, usual_window)):
            window, kinds = scalar(metadata, "context_length", int), every(1, depth)
        elif getattr(metadata.get(PATTERN), "shape", None) == (depth,):
            kinds = [LOCAL if windowed else GLOBAL for windowed in plain(metadata[PATTERN])]
        else:
            kinds = every(scalar(metadata, PATTERN, int, usual) or depth + 1, depth)
        return {"layer_types": kinds, "sliding_window": window}

    return Trait(
        differences=differences,
        write=lambda settings: {PATTERN: np.uint32(period_of(settings["layer_types"], usual) or 0)},
        read=read,
    )


def _exact_context(settings: Json) -> int:
    return int(min(settings[_CONTEXT], settings.get("sliding_window") or settings[_CONTEXT]))


def _shortened(settings: Json) -> Iterator[str]:
    if (context := _exact_context(settings)) < settings[_CONTEXT]:
        yield (
            f"The file's context is {context} tokens, since llama.cpp ignores this model's "
            f"sliding window. For all {settings[_CONTEXT]}, with no window, set "
            "sliding_window to null in config.json."
        )


IGNORED = Trait(
    write=lambda settings: {"context_length": np.uint32(_exact_context(settings))},
    warnings=_shortened,
)
"""llama.cpp agrees with such a model only as far as its window reaches."""
