"""Model cards: the hub's metadata, how the model was made, and its scores.

Names come from users' files, so each is written as code, which Markdown leaves as it is.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from afinar.checkpoint import Checkpoint, Json
from afinar.checkpoint.mapping import Licence
from afinar.checkpoint.side_files import ADAPTER_CONFIG, MODEL_CARD, MODULES
from afinar.errors import InputError
from afinar.storage import safe_paths

SCORES = "scores"
"""The key of a provenance record that lists the model's `Result`s."""

_FRONT_MATTER = re.compile(r"\A\ufeff?\s*---\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
_LICENCE = re.compile(r"""(?m)^license(_name|_link)?:[\s\[-]*["']?([^\s"',\]]+)""")
_SCORES_SECTION = re.compile(r"(?ms)^## Scores\n.*?(?=^#{1,2} |\Z)")
_TASKS = {
    "ForCausalLM": "text-generation",
    "GPT2LMHeadModel": "text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "CAUSAL_LM": "text-generation",
    "SEQ_CLS": "text-classification",
}
"""The hub's name for the task of a class that ends so, or of an adapter's `task_type`."""
_TITLES = {
    "merge": "A merge",
    "adapter": "A LoRA adapter",
    "quantized": "A quantized model",
    "finetune": "A derived model",
}


class Result(NamedTuple):
    data: str
    metrics: dict[str, float]


def licences_in(folder: Path) -> tuple[Licence, ...]:
    """What a folder's card declares. A card that cannot be read is no reason to refuse weights."""
    text = ""
    with suppress(InputError):
        if safe_paths.is_file(path := folder / MODEL_CARD):
            safe_paths.check_inside(path, folder)
            text = safe_paths.read_small(path).decode(errors="replace")
    front = _FRONT_MATTER.match(text)
    found = dict(_LICENCE.findall(front[1] if front else ""))
    link = found.get("_link", "")  # a relative one leads to a file that is not carried
    licence = Licence(found.get("", ""), found.get("_name"), link if "://" in link else None)
    return (licence,) if licence.id else ()


def card(model: Checkpoint, is_gguf: bool = False) -> bytes:
    """For a model that is about to be written, or that was read with its record."""
    made = model.provenance
    made = made if "operation" in made or "model" in made else made.get("made", made)
    metadata = _metadata(model, made, is_gguf)
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value),
        "---\n",
        f"# {_TITLES.get(_relation(model, made, is_gguf) or '', 'A model')}\n",
        "Made with afinar from:\n",
        *(f"- {_describe(origin)}" for origin in made.get("inputs") or [made]),
    ]
    if "operation" in made:
        lines.append(f"\nby {_code(made['operation'])}, with these settings:\n")
        lines.append(f"```json\n{json.dumps(made.get('options'), indent=2)}\n```")
    if len(model.licences) > 1:
        listed = ", ".join(_code(each.name or each.id) for each in model.licences)
        lines.append(f"\nIts sources are under different licences: {listed}.")
    text = "\n".join(lines) + "\n"
    with suppress(TypeError, ValueError, AttributeError):  # a file's record may hold anything
        text = with_scores(text, [Result(**each) for each in made.get(SCORES, ())], "model")
    return text.encode()


def with_scores(text: str, results: Sequence[Result], name: str) -> str:
    """A card with these scores, in its metadata and as a table, in place of any that it had."""
    if not results:
        return text
    front = _FRONT_MATTER.match(text)
    kept = re.sub(r"(?m)^model-index:.*(\n[ -].*)*\n?", "", front[1] if front else "").rstrip()
    declared = re.search(r"""(?m)^pipeline_tag:\s*["']?([\w-]+)""", kept)
    index = [
        {
            "task": {"type": declared[1] if declared else "text-generation"},
            "dataset": {"name": data, "type": re.sub(r"[^\w.-]", "-", data, flags=re.ASCII)},
            "metrics": [{"type": metric, "value": value} for metric, value in metrics.items()],
        }
        for data, metrics in results
    ]
    rows = [
        [_code(data), _code(metric), f"{value:.4g}"]
        for data, metrics in results
        for metric, value in metrics.items()
    ]
    table = [["Data", "Metric", "Value"], ["---", "---", "--:"], *rows]
    body = _SCORES_SECTION.sub("", text[front.end() :] if front else text).rstrip()
    lines = [
        "---",
        *([kept] if kept else []),
        f"model-index: {json.dumps([{'name': name, 'results': index}])}",
        f"---\n{body}\n\n## Scores\n",
        *("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in table),
    ]
    return "\n".join(lines) + "\n"


def _metadata(model: Checkpoint, made: Json, is_gguf: bool) -> Json:
    bases, relation = list(dict.fromkeys(_bases(made))), _relation(model, made, is_gguf)
    if relation == "adapter" and "model" not in (_parents(made) or [made])[0]:
        relation = "finetune"  # it does not fit the hub model that its own base was made from
    licence = model.licences[0] if len(model.licences) == 1 else Licence("")
    kinds = [*(model.config.get("architectures") or ()), _task_type(model)]
    task = next((task for end, task in _TASKS.items() for k in kinds if k.endswith(end)), None)
    library = "transformers" if model.config and not is_gguf else None
    if MODULES in model.files:
        library, task = "sentence-transformers", task or "sentence-similarity"
    if ADAPTER_CONFIG in model.files:
        library = "peft"
    tags = {"merge": relation == "merge", "lora": library == "peft", "gguf": is_gguf}
    return {
        "base_model": bases,
        "base_model_relation": bases and relation,
        "license": licence.id,
        "license_name": licence.name,
        "license_link": licence.link,
        "library_name": "gguf" if is_gguf else library,
        "pipeline_tag": task,
        "tags": [*filter(tags.get, tags), "afinar"],
    }


def _task_type(model: Checkpoint) -> str:
    return str(model.files.json(ADAPTER_CONFIG).get("task_type"))


def _relation(model: Checkpoint, made: Json, is_gguf: bool) -> str | None:
    """The hub has four. It files every GGUF conversion under `quantized`."""
    if ADAPTER_CONFIG in model.files:
        return "adapter"
    done = {str(step["operation"]) for step in _lineage(made) if "operation" in step}
    if "merge" in done:
        return "merge"
    if done - {"convert", "quantize"}:
        return "finetune"
    return "quantized" if is_gguf or "quantize" in done else None


def _parents(origin: Json) -> list[Json]:
    """An adapter is not a base of the model that it is folded into, nor is its own source."""
    inputs = origin.get("inputs") or ([origin["made"]] if origin.get("made") else [])
    chosen = {"fold": inputs[:1], "extract": inputs[1:]}
    return list(chosen.get(str(origin.get("operation")), inputs))


def _lineage(origin: Json) -> Iterator[Json]:
    """The steps back to the nearest models on the hub."""
    yield origin
    for parent in () if "model" in origin else _parents(origin):
        yield from _lineage(parent)


def _bases(made: Json) -> Iterator[str]:
    named = (str(origin["model"]) for origin in _lineage(made) if "model" in origin)
    return ("/".join(name.split("/")[:2]) for name in named)


def _describe(origin: Json) -> str:
    if "model" in origin:
        return f"{_code(origin['model'])} at revision {_code(origin.get('revision'))}"
    if "operation" in origin:
        inputs = " and ".join(map(_describe, origin.get("inputs", ())))
        return f"{_code(origin['operation'])} of ({inputs})"
    return _code(origin["path"]) if origin.get("path") else "tensors in memory"


def _code(name: Any) -> str:
    """One line of Markdown that shows the name, whatever is in it."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name))
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"
