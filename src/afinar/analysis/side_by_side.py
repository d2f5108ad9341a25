"""How two models' configs, vocabularies and chat templates differ.

Each is compared only if both models can have it, so a bare file of weights is not said to differ
from its own folder.
"""

import difflib
from collections.abc import Iterator
from typing import Any

from afinar.analysis.differences import ConfigDifference, VocabularyDifference
from afinar.checkpoint import Json, SideFiles
from afinar.checkpoint.side_files import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_FILES,
    listed_tokens,
)

_BOOKKEEPING = ("_name_or_path", "_from_model_config", "transformers_version")
_RENAMED = {
    "torch_dtype": "dtype",
    "rope_theta": "rope_parameters.rope_theta",
    "rope_scaling": "rope_parameters",
}
"""transformers 4's keys, and where version 5 has them."""


def configs(first: SideFiles, second: SideFiles) -> list[ConfigDifference]:
    """Those where both have the key come first, since an absent one may mean the same."""
    found = []
    for file in (CONFIG, GENERATION_CONFIG):
        if file in first and file in second:
            a, b = dict(_flattened(first.json(file))), dict(_flattened(second.json(file)))
            keys = sorted(key for key in a | b if a.get(key) != b.get(key))
            found += [ConfigDifference(file, key, a.get(key), b.get(key)) for key in keys]
    return sorted(found, key=lambda item: item.first is None or item.second is None)


def _flattened(document: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        name = prefix + (key if "rope_parameters." in prefix else _RENAMED.get(key, key))
        if isinstance(value, dict):
            yield from _flattened(value, f"{name}.")
        elif key not in _BOOKKEEPING and (key, value) != ("rope_type", "default"):
            yield name, value


def vocabularies(first: SideFiles, second: SideFiles) -> VocabularyDifference | None:
    if not (first and second) or (TOKENIZER in first and first[TOKENIZER] == second.get(TOKENIZER)):
        return None
    a, b = listed_tokens(first), listed_tokens(second)
    if not a or not b or a == b:
        return None
    return VocabularyDifference(
        sizes=(len(a), len(b)),
        only_in_first=[token for token in a if token not in b],
        only_in_second=[token for token in b if token not in a],
        moved=[token for token in a if b.get(token, a[token]) != a[token]],
    )


def templates(first: SideFiles, second: SideFiles) -> list[str]:
    if not all(any(name in files for name in TOKENIZER_FILES) for files in (first, second)):
        return []
    a, b = ((files.chat_template or "").splitlines() for files in (first, second))
    return list(difflib.unified_diff(a, b, "first", "second", n=1, lineterm=""))
