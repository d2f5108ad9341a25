"""Folding an adapter into its base, so that the result computes what PEFT does with it live."""

import re
from collections import defaultdict
from dataclasses import replace

from afinar.adapters import experts, qlora, rounding
from afinar.adapters.classifiers import with_saved_head
from afinar.adapters.config import LoraConfig, read_config
from afinar.adapters.low_rank import Update, updated
from afinar.adapters.names import matched, places_in, text_alone
from afinar.adapters.token_rows import ROWS, with_rows
from afinar.checkpoint import Checkpoint, Json, SideFiles, Tensor
from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.experts import Stack
from afinar.checkpoint.layers import CONV1D_MODELS
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.names import embedding_name, split_layer
from afinar.checkpoint.side_files import (
    ADAPTER_CONFIG,
    CHAT_TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    is_of_modules,
    is_of_processor,
    with_setting,
    with_stop_tokens,
)
from afinar.checkpoint.tying import HEAD, settle_tie, untie
from afinar.checkpoint.views import equal
from afinar.errors import InputError, refuse_any
from afinar.wording import counted

KEY_PREFIX = "base_model.model."

_ROLES = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_embedding_A": "embedding_a",
    "lora_embedding_B": "embedding_b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "lora_B.bias": "bias_change",
    ROWS: "token_rows",
    "trainable_tokens_delta": "token_rows",
}
_KEY = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")

_Parts = dict[str, Tensor]
"""What an adapter holds for one tensor of the base, by role. `whole` replaces that tensor."""


def fold(base: Checkpoint, adapter: Checkpoint, *, original_base: bool = False) -> Checkpoint:
    """An adapter that was trained on NF4 weights goes onto those, unless `original_base`."""
    config = read_config(adapter)
    if base.config.get("model_type") in CONV1D_MODELS:  # whatever the last module left in the flag
        config = replace(config, fan_in_fan_out=True)
    changes = changes_of(adapter)
    onto_nf4 = qlora.holds_nf4(base) or bool(qlora.quantized_base(adapter) and not original_base)
    options: Json = {"original_base": original_base, qlora.ONTO_NF4: onto_nf4}
    base = settle_tie(base if original_base else qlora.as_trained_on(base, adapter))
    if config.classifies:
        base = classifier_under(base, adapter)
    untied = base if config.classifies else untie(base)
    places = places_in(untied)
    targets = {target: name for name, target in matched(changes, places).items()}

    tensors, problems = dict(untied), []
    for target, name in targets.items():
        place, parts, key = places.get(target, target), changes[name], config.key_of(name)
        try:
            if not isinstance(place, Stack):
                tensors[place] = _apply(untied.get(place), parts, config, key)
            else:
                tensors |= _with_experts(untied, place, parts, config, key)
        except InputError as error:
            problems.append(f"{name}: {error}")
    refuse_any(problems, f"{adapter.name} does not fit {base.name}")

    if not onto_nf4:
        options |= rounding.start_record(t for n, t in untied.items() if tensors[n] is not t)
    files = untied.files
    if untied is not base and _stays_tied(
        {t: changes[n] for t, n in targets.items()}, base, config
    ):
        files = base.files
        del tensors[HEAD]
    # An adapter that was saved with a processor or a pooling layer was trained with it.
    for belongs in (is_of_processor, is_of_modules):
        files = files.taking(belongs, adapter.files) if any(map(belongs, adapter.files)) else files
    files = _with_vocabulary(files, adapter.files, base, tensors)
    unused = [name for name in adapter.files if name not in (*files, ADAPTER_CONFIG)]
    return derive(
        "fold",
        [base, replace(adapter, left_out=(*adapter.left_out, *unused))],
        {key: value for key, value in options.items() if value},
        tensors=tensors,
        files=files,
        name=f"{base.name}+{adapter.name}",
    )


def with_tokens_of(base: Checkpoint, adapter: Checkpoint) -> tuple[Checkpoint, list[int]]:
    """The base with only an adapter's tokenizer and token rows, and the tokens that have those."""
    config, changes = read_config(adapter), changes_of(adapter)
    modules = [name.rpartition(".")[0] for name in changes if "token_rows" in changes[name]]
    if config.classifies:
        return base, []
    rows = {key: tensor for key, tensor in adapter.items() if key.endswith(ROWS.partition(".")[2])}
    folded = fold(base, replace(adapter, tensors=rows), original_base=True)
    tokens = sorted({token for module in modules for token in config.tokens_of(module)})
    return replace(base, tensors=folded.tensors, files=folded.files), tokens


def classifier_under(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """The base with the head and labels of a classifier's adapter."""
    changes = changes_of(adapter)
    saved = {name: parts["whole"] for name, parts in changes.items() if parts.keys() == {"whole"}}
    body = next((name.partition(".")[0] for name in changes if split_layer(name)), "")
    return with_saved_head(base, adapter, f"{body}.", saved)


def named_once(adapter: Checkpoint) -> dict[str, Tensor]:
    """Its tensors without PEFT's prefix, and without any copies for a language model's class."""
    tensors = {key.removeprefix(KEY_PREFIX): tensor for key, tensor in adapter.items()}
    copies = {short for name in tensors if (short := text_alone(name)) != name}
    return {name: tensor for name, tensor in tensors.items() if name not in copies}


def changes_of(adapter: Checkpoint) -> dict[str, _Parts]:
    """The adapter's tensors, grouped under the name of the tensor that they change."""
    changes: dict[str, _Parts] = defaultdict(dict)
    for name, tensor in named_once(adapter).items():
        if match := _KEY.fullmatch(name):
            role = _ROLES[match[2]]
            changes[f"{match[1]}.{'bias' if role == 'bias_change' else 'weight'}"][role] = tensor
        else:
            changes[_WRAPPERS.sub("", name)]["whole"] = tensor
    config, wrappers = read_config(adapter), {name.removesuffix(".weight") for name in changes}
    return {
        experts.parameter_of(name.removesuffix(".weight"), wrappers, config) or name: parts
        for name, parts in changes.items()
    }


def _with_experts(
    base: Checkpoint, stack: Stack, parts: _Parts, config: LoraConfig, key: str
) -> dict[str, Tensor]:
    if parts.keys() == {"a", "b"}:
        rank, scale = config.rank_of(key), config.scale_of(key)
        return experts.folded(base, stack, parts["a"], parts["b"], rank, scale)
    if parts.keys() != {"whole"} or stack.is_apart:
        raise InputError("experts take two LoRA factors, and nothing else")
    return {stack.names[0]: _apply(base[stack.names[0]], parts, config, key)}


def _apply(original: Tensor | None, parts: _Parts, config: LoraConfig, module: str) -> Tensor:
    tensor = parts.get("whole", original)
    if tensor is None or original is None:
        raise InputError("the base has no such tensor")
    if tensor.shape[1:] != original.shape[1:]:  # the first axis grows when tokens are added
        raise InputError(f"{list(tensor.shape)} cannot replace {list(original.shape)}")
    if not is_float(original.dtype) and any(is_float(part.dtype) for part in parts.values()):
        raise InputError(
            f"the base has it as {original.dtype}, which would round the change away. Write the "
            "base with afinar convert --dtype bfloat16 first"
        )
    tensor = tensor.astype(original.dtype)
    if "bias_change" in parts:
        return _with_bias_change(tensor, parts["bias_change"], config.scale_of(module))
    if "token_rows" in parts:
        return with_rows(tensor, config.tokens_of(module), parts["token_rows"])
    if parts.keys() == {"whole"}:
        return tensor
    tensor = tensor if "whole" in parts else original  # whose encoding a fold's reader shows
    return updated(tensor, _update(tensor, parts, config, module))


def _update(weight: Tensor, parts: _Parts, config: LoraConfig, module: str) -> Update:
    prefix = "embedding_" if "embedding_a" in parts else ""
    a, b, rank = parts.get(f"{prefix}a"), parts.get(f"{prefix}b"), config.rank_of(module)
    if a is None or b is None:
        raise InputError("one of its two LoRA factors is missing")
    if not (len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] == rank):
        raise InputError(f"{list(b.shape)} and {list(a.shape)} are not matrices of rank {rank}")
    # PEFT's flag is one for all modules, so it only settles what the weight's shape leaves open.
    is_square, fits = a.width == b.height, weight.shape == (b.height, a.width)
    transposed = bool(prefix) or not fits or (is_square and config.fan_in_fan_out)
    update = Update(a, b, config.scale_of(module), transposed, parts.get("magnitude"))
    if update.shape != weight.shape:
        raise InputError(f"the update is {[b.height, a.width]} and the weight {list(weight.shape)}")
    if update.magnitude and update.magnitude.size != b.height:
        raise InputError(
            f"{counted(update.magnitude.size, 'magnitude')} for {counted(b.height, 'output')}"
        )
    return update


def _with_bias_change(bias: Tensor, change: Tensor, scale: float) -> Tensor:
    if change.shape != bias.shape:
        raise InputError(f"the update is {list(change.shape)} and the bias {list(bias.shape)}")
    return replace(bias, read=lambda rows: bias.values(rows) + scale * change.values(rows))


def _stays_tied(changes: dict[str, _Parts], base: Checkpoint, config: LoraConfig) -> bool:
    """Whether the head is still the embedding after folding."""
    embedding, head = changes.get(embedding_name(base) or "", {}), changes.get(HEAD, {})
    if config.keeps_tie or "token_rows" in embedding:  # PEFT then mirrors one on the other
        return True
    if embedding.keys() == head.keys() == {"whole"}:
        return equal(embedding["whole"], head["whole"])
    return not embedding and not head


def _with_vocabulary(
    files: SideFiles, adapter_files: SideFiles, base: Checkpoint, tensors: dict[str, Tensor]
) -> SideFiles:
    """An adapter that was saved with a tokenizer was trained with it, added tokens and all."""
    if TOKENIZER_CONFIG in adapter_files:
        template = adapter_files.chat_template or files.chat_template
        files = stopping_at_its_end_token(files.with_tokenizer_of(adapter_files))
        if template and not files.chat_template:
            files = files.replacing({CHAT_TEMPLATE: template.encode()})
    files = with_stop_tokens(files, adapter_files.stop_tokens)
    embedding = embedding_name(base)
    if embedding and tensors[embedding].shape != base[embedding].shape:
        files = with_setting(files, "vocab_size", tensors[embedding].height)
    return files


def stopping_at_its_end_token(files: SideFiles) -> SideFiles:
    """With the tokenizer's end token among the stop tokens."""
    token = files.json(TOKENIZER_CONFIG).get("eos_token")
    token = token.get("content") if isinstance(token, dict) else token
    added = files.json(TOKENIZER).get("added_tokens", [])
    ids = [entry["id"] for entry in added if entry["content"] == token]
    return with_stop_tokens(files, ids)
