"""A model's layers, as its tensors' names show them: the linear ones, and the numbered stack."""

import re
from collections import Counter
from collections.abc import Sequence

from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.mapping import Checkpoint
from afinar.checkpoint.names import split_layer
from afinar.checkpoint.side_files import CONFIG, Json, SideFiles, text_config, with_setting
from afinar.checkpoint.tensor import Tensor
from afinar.errors import InputError

CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer")

_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_NOT_LINEAR = re.compile(
    r"embed|(^|\.)(wte|wpe|shared|lm_head|relative_attention_bias|router|gate|score|classifier)\."
)
"""Tables that are looked up, and the small or final layers that runtimes expect unquantized."""
_TOWER = re.compile("vision|visual|audio")
_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def is_linear(name: str, tensor: Tensor) -> bool:
    """Whether this is the weight of a linear layer, other than a head or a router."""
    is_matrix = len(tensor.shape) == 2 and tensor.size > 0 and is_float(tensor.dtype)
    return is_matrix and name.endswith(".weight") and not is_table_or_head(name)


def is_table_or_head(name: str) -> bool:
    return bool(_NOT_LINEAR.search(name))


def is_conv1d(name: str, config: Json) -> bool:
    """Whether a weight is [inputs, outputs], as GPT-2's are."""
    return config.get("model_type") in CONV1D_MODELS and bool(_CONV1D.search(name))


def main_stack(model: Checkpoint) -> tuple[str, int]:
    """The prefix of the largest stack of layers, a tower's only as a last resort; and its depth."""
    if model.config.get("is_encoder_decoder"):
        raise InputError(f"{model.name} has two stacks of layers, so their numbers are ambiguous.")
    sizes: Counter[str] = Counter()
    depths: Counter[str] = Counter()
    for name, tensor in model.items():
        if part := split_layer(name):
            sizes[part[0]] += tensor.size
            depths[part[0]] = max(depths[part[0]], part[1] + 1)
    if not sizes:
        raise InputError(f"{model.name} has no numbered layers.")
    stack = max(sizes, key=lambda prefix: (not _TOWER.search(prefix), sizes[prefix]))
    return stack, depths[stack]


def layers_of(model: Checkpoint, stack: str, depth: int) -> list[dict[str, Tensor]]:
    """Each layer's tensors, by what follows its number in their names: ".mlp.up_proj.weight"."""
    layers: list[dict[str, Tensor]] = [{} for _ in range(depth)]
    for name, tensor in model.items():
        if (part := split_layer(name)) and part[0] == stack and part[1] < depth:
            layers[part[1]][part[2]] = tensor
    return layers


def stated_depth(config: Json) -> int | None:
    """The number of layers according to a config."""
    return next(filter(None, map(text_config(config).get, _COUNT_KEYS)), None)


def restacked(files: SideFiles, origins: Sequence[tuple[Checkpoint, int]]) -> SideFiles:
    """The config for these layers, each given as a model and its number there."""
    config = text_config(files.json(CONFIG))
    count_key = next((key for key in _COUNT_KEYS if key in config), None)
    if count_key is None:
        if config:
            raise InputError(f"config.json has none of {', '.join(_COUNT_KEYS)} to update.")
        return files
    for key in _per_layer_lists(config, config[count_key]):
        lists = [text_config(model.config).get(key) or config[key] for model, _ in origins]
        values = [own[index] for own, (_, index) in zip(lists, origins, strict=True)]
        files = with_setting(files, key, values)
    return with_setting(files, count_key, len(origins))


def _per_layer_lists(config: Json, depth: int) -> list[str]:
    return [
        key
        for key, value in config.items()
        if isinstance(value, list) and len(value) == depth
        if key != "architectures" and not key.endswith(("token_id", "token_ids", "_limit"))
    ]
