"""The parts of a checkpoint that its GGUF file does without, and what the user is told of them."""

import re
from collections import Counter
from collections.abc import Iterable

from afinar.checkpoint import Json
from afinar.checkpoint.names import split_layer
from afinar.wording import counted

_MMPROJ = (
    "the file is text. llama.cpp takes it from a second file, given as --mmproj: use one published "
    "for the base model, or run its convert_hf_to_gguf.py --mmproj on the model's folder"
)
_VISION, _AUDIO, _PREDICTION = "vision tower", "audio tower", "multi-token prediction head"
_PARTS = {
    "": r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias|position_ids)$",  # old buffers
    _VISION: r"(model\.)?(vision_tower|multi_modal_projector|visual|embed_vision)\.",
    _AUDIO: r"(model\.)?(audio_tower|embed_audio)\.",
    _PREDICTION: r"(model\.)?mtp\.",
    "pooler": r"(bert\.)?pooler\.dense\.",
    "pretraining head": r"cls\.(predictions|seq_relationship)\.",
}
_PATTERNS = {part: re.compile(pattern) for part, pattern in _PARTS.items()}
_REMARKS = {_VISION: _MMPROJ, _AUDIO: _MMPROJ, _PREDICTION: "it only drafts tokens"}


def of(names: Iterable[str], settings: Json) -> dict[str, str]:
    """The part that each omitted tensor belongs to. It is "" where nothing is lost."""
    found = {name: _part(name, settings) for name in names}
    return {name: part for name, part in found.items() if part is not None}


def _part(name: str, settings: Json) -> str | None:
    for part, pattern in _PATTERNS.items():
        if pattern.match(name):
            return part
    extra, layer = settings.get("num_nextn_predict_layers"), split_layer(name)
    if isinstance(extra, int) and layer and 0 <= layer[1] - settings["num_hidden_layers"] < extra:
        return _PREDICTION
    return None


def warnings(names: Iterable[str], settings: Json) -> list[str]:
    return [
        f"The {part} ({counted(count, 'tensor')}) is left out: "
        f"{_REMARKS.get(part, 'embeddings do not use it')}."
        for part, count in Counter(of(names, settings).values()).items()
        if part
    ]
