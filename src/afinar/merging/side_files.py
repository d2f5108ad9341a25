"""The config, tokenizer, chat template, stop tokens and model card of a merge."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from afinar.checkpoint import Checkpoint, Json, SideFiles
from afinar.checkpoint.side_files import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    MODEL_CARD,
    TOKENIZER_CONFIG,
    dump_json,
    rope_parameters,
    text_config,
)

# Settings that change what the same weights compute.
_BEHAVIOUR = (
    *("model_type", "hidden_act", "num_attention_heads", "num_key_value_heads", "rms_norm_eps"),
    *("max_position_embeddings", "sliding_window", "rope_theta", "rope_type", "factor", "id2label"),
)


def choose_files(
    models: Sequence[Checkpoint], has_base: bool, template: str | None
) -> tuple[SideFiles, list[str]]:
    """The first model's files, with what its fine-tunes need to chat; and what they disagree on.

    The template is the given one, else the fine-tunes' commonest, else the base's. The tokenizer
    comes with it, since the two agree on special tokens. Every model's stop tokens stop the result.
    """
    lead, files, warnings = models[0], models[0].files, list(_config_differences(models))
    templates = {model: model.files.chat_template for model in models}
    votes = Counter(templates[model] for model in models[has_base:] if templates[model])
    chosen = votes.most_common(1)[0][0] if votes else templates[lead]
    speakers = [model for model in models if templates[model] == chosen]
    donor = next((model for model in speakers if TOKENIZER_CONFIG in model.files), speakers[0])
    files = files.with_tokenizer_of(donor.files)
    if CONFIG not in files:
        files = next((m.files for m in models if CONFIG in m.files), files)
    if template is not None:
        files = with_template(files, template)
    elif others := [model.name for model in models if templates[model] not in (None, chosen)]:
        warnings.append(f"Chat templates differ: kept {donor.name}'s, not {', '.join(others)}'s.")

    stops = {model: model.files.stop_tokens for model in (donor, *models)}
    union = list(dict.fromkeys(token for tokens in stops.values() for token in tokens))
    if union != files.stop_tokens:
        files = files.updating(GENERATION_CONFIG, {"eos_token_id": union})
    if len({frozenset(tokens) for tokens in stops.values() if tokens}) > 1:
        listed = "; ".join(f"{model.name} {tokens}" for model, tokens in stops.items() if tokens)
        warnings.append(f"Stop tokens differ ({listed}): the result stops on all of {union}.")
    return files, warnings


def _config_differences(models: Sequence[Checkpoint]) -> Iterator[str]:
    configs = {model: text_config(model.config) for model in models}
    settings = {model: config | rope_parameters(config) for model, config in configs.items()}
    for key in _BEHAVIOUR:
        values = [(model.name, found[key]) for model, found in settings.items() if key in found]
        if any(value != values[0][1] for _, value in values):
            listed = ", ".join(f"{value} in {name}" for name, value in values)
            yield f"The configs differ on {key} ({listed}): kept {models[0].name}'s config."


def with_template(files: SideFiles, template: str | None) -> SideFiles:
    if files.chat_template == template:
        return files
    settings = files.json(TOKENIZER_CONFIG)
    if settings.pop("chat_template", None) is not None:
        files = files.replacing({TOKENIZER_CONFIG: dump_json(settings)})
    content = template.encode() if template else None
    return files.replacing({CHAT_TEMPLATE: content, "chat_template.json": None})


def with_card(merged: Checkpoint, method: str) -> Checkpoint:
    """A model card that says how the merge was made."""
    inputs = merged.provenance["inputs"]
    on_hub = list(dict.fromkeys(origin["model"] for origin in inputs if "model" in origin))
    lines = [
        "---",
        *([f"base_model: {json.dumps(on_hub)}", "base_model_relation: merge"] if on_hub else []),
        "tags: [merge, afinar]",
        "---",
        "",
        f"# A {method} merge",
        "",
        "Made with afinar from:",
        "",
        *(f"- {_describe(origin)}" for origin in inputs),
        "",
        "with these settings:",
        "",
        f"```json\n{json.dumps(merged.provenance['options'], indent=2)}\n```\n",
    ]
    card = "\n".join(lines).encode(errors="backslashreplace")  # a path need not be UTF-8
    return replace(merged, files=merged.files.replacing({MODEL_CARD: card}))


def _describe(origin: Json) -> str:
    if "model" in origin:
        return f"`{origin['model']}` at revision `{origin['revision']}`"
    if "operation" in origin:
        return f"a {origin['operation']} of ({' and '.join(map(_describe, origin['inputs']))})"
    return f"`{origin['path']}`" if origin.get("path") else "tensors in memory"
