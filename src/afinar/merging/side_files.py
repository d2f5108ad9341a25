"""The config, tokenizer, chat template, stop tokens and other side files of a merge."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from afinar.checkpoint import Checkpoint, SideFiles
from afinar.checkpoint.side_files import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    MODULES,
    NAMED_TEMPLATES,
    PROCESSOR_TEMPLATE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    dump_json,
    is_of_modules,
    is_of_processor,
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
    files, unlike = _with_what_surrounds(files, models, has_base)
    warnings += unlike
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


def _with_what_surrounds(
    files: SideFiles, models: Sequence[Checkpoint], has_base: bool
) -> tuple[SideFiles, list[str]]:
    """What runs before and after the weights is the first fine-tune's that has it."""
    warnings = []
    for title, belongs in (("Processors", is_of_processor), ("Embedding modules", is_of_modules)):
        owners = [m for m in (*models[has_base:], *models[:has_base]) if any(map(belongs, m.files))]
        if not owners:
            continue
        files = files.taking(belongs, owners[0].files)
        for other in owners[1:]:
            names = {*filter(belongs, files), *filter(belongs, other.files)}
            if differing := sorted(n for n in names if not _same(n, files, other.files)):
                warnings.append(
                    f"{title} differ, and are not merged: kept {owners[0].name}'s, not "
                    f"{other.name}'s ({', '.join(differing)})."
                )
    return files, warnings


def _same(name: str, first: SideFiles, second: SideFiles) -> bool:
    """But for the layout of JSON, and the versions of the libraries that wrote it."""
    if first.get(name) == second.get(name):
        return True
    if not name.endswith(".json") or name.endswith(MODULES):
        return first.get(name, b"").split() == second.get(name, b"").split()
    return first.json(name) | {"__version__": None} == second.json(name) | {"__version__": None}


def files_lost(models: Sequence[Checkpoint], kept: SideFiles) -> list[str]:
    """Those that some model has and the result lacks. A tokenizer goes or stays as a whole."""
    names = dict.fromkeys(name for model in models for name in model.files)
    return [name for name in names if name not in kept and name not in TOKENIZER_FILES]


def with_template(files: SideFiles, template: str | None) -> SideFiles:
    """With another default template. The named ones stay."""
    if files.chat_template == template:
        return files
    named = {
        f"{NAMED_TEMPLATES}/{name}.jinja": text.encode()
        for name, text in files.named_templates.items()
        if name != "default" and re.fullmatch(r"[\w-]+", name)
    }
    settings = files.json(TOKENIZER_CONFIG)
    if settings.pop("chat_template", None) is not None:
        files = files.replacing({TOKENIZER_CONFIG: dump_json(settings)})
    content = template.encode() if template else None
    return files.replacing({**named, CHAT_TEMPLATE: content, PROCESSOR_TEMPLATE: None})
