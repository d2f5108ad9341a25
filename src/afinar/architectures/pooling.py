"""How tokens become one embedding: sentence-transformers' modules as GGUF's keys, and back."""

import json

import numpy as np

from afinar.architectures.metadata import Metadata, scalar
from afinar.checkpoint import Json, SideFiles
from afinar.checkpoint.side_files import Content, dump_json
from afinar.errors import InputError, refuse_any

MODULES, _KEY = "modules.json", "pooling_type"
_MODES = {"mean": 1, "cls": 2, "lasttoken": 3}
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}
"""Earlier releases of sentence-transformers have a flag for each mode, after `pooling_mode_`."""
_FOLDERS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
_NORMALIZES = "pooling_normalizes"
"""For the way back. llama.cpp leaves normalising to its caller, and does it by default."""


def to_metadata(files: SideFiles) -> tuple[Metadata, list[str]]:
    """The metadata, whose keys lack the architecture's prefix, and any warnings."""
    modules = _modules(files)
    refuse_any(
        [kind for kind in modules if kind not in _FOLDERS],
        f"llama.cpp cannot apply these of the modules in {MODULES}",
    )
    if "Pooling" not in modules:
        return {}, ["The model names no pooling, so give llama.cpp one, such as --pooling mean."]
    config = files.json(f"{modules['Pooling']}/config.json")
    flags = [key.removeprefix("pooling_mode_") for key in config if config[key] is True]
    stated = config.get("pooling_mode") or [
        _FLAGS.get(flag, flag) for flag in flags if f"pooling_mode_{flag}" in config
    ]
    modes = [str(mode) for mode in (stated if isinstance(stated, list) else [stated])]
    if len(modes) != 1 or modes[0] not in _MODES:
        raise InputError(
            f"llama.cpp pools by one of {', '.join(_MODES)}, and this model by "
            f"{' and '.join(modes) or 'none'}."
        )
    return {_KEY: np.uint32(_MODES[modes[0]]), _NORMALIZES: np.bool_("Normalize" in modules)}, []


def carried(files: SideFiles) -> list[str]:
    """The side files that the metadata stands for."""
    folder = _modules(files).get("Pooling")
    return [MODULES, f"{folder}/config.json"] if folder else []


def _modules(files: SideFiles) -> dict[str, str]:
    """Each module's folder, by its class."""
    try:
        listed = json.loads(files.get(MODULES, b"[]"))
        return {module["type"].rpartition(".")[2]: str(module["path"]) for module in listed}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{MODULES} should list modules, each with a type and a path.") from None


def from_metadata(metadata: Metadata, settings: Json) -> dict[str, Content]:
    code = scalar(metadata, _KEY, int)
    if not (mode := next((mode for mode in _MODES if _MODES[mode] == code), None)):
        return {}
    kinds = list(_FOLDERS)[: 3 if scalar(metadata, _NORMALIZES, bool, True) else 2]
    modules = [
        {"idx": n, "name": str(n), "path": _FOLDERS[k], "type": f"sentence_transformers.models.{k}"}
        for n, k in enumerate(kinds)
    ]
    config = {"word_embedding_dimension": settings["hidden_size"]}
    config |= {f"pooling_mode_{flag}": own == mode for flag, own in _FLAGS.items()}
    return {
        MODULES: json.dumps(modules, indent=2).encode(),
        f"{_FOLDERS['Pooling']}/config.json": dump_json(config),
    }
