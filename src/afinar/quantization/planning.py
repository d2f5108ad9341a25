"""Deciding, from headers alone, how each tensor of a model is stored."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from afinar.architectures.family import Storage
from afinar.architectures.tensors import EMBEDDING, HEAD, placements
from afinar.checkpoint import Checkpoint, DType, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT16, FLOAT32, is_float
from afinar.checkpoint.experts import is_router, stacks_of
from afinar.checkpoint.layers import is_conv1d, is_linear
from afinar.checkpoint.names import embedding_name, head_name
from afinar.checkpoint.side_files import CONFIG
from afinar.codecs import ggml
from afinar.codecs.fp8 import Fp8
from afinar.codecs.ggml import BlockType
from afinar.codecs.integer_grid import DEFAULT_GROUP_SIZE, Grid
from afinar.codecs.nf4 import Nf4
from afinar.codecs.schemes import Scheme
from afinar.errors import InputError, choose, refuse_any
from afinar.quantization import presets, skipped
from afinar.quantization.presets import Preset

Setting = Preset | Grid | Nf4 | Fp8

INTEGER_TYPES = {f"int{bits}": bits for bits in range(8, 1, -1)}
KEEP = "keep"

_FLOATS: dict[str, DType] = {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16}
_GGML_TYPES: dict[str, Scheme] = {**ggml.BLOCK_TYPES, **_FLOATS}
_SMALLEST_GROUP = 16


@dataclass(frozen=True)
class Fallback:
    """A tensor whose rows do not divide into the blocks of the type that it should have had."""

    tensor: str
    row_length: int
    wanted: str
    used: str


@dataclass(frozen=True)
class Choice:
    """How one tensor is quantized."""

    scheme: Scheme
    transposed: bool = False
    """Whether the blocks run down its columns."""
    gguf_name: str | None = None
    fallback: Fallback | None = None
    requested: bool = False
    """Whether the user named the type for this tensor."""
    regrouped: tuple[int, int] | None = None
    """Set if the blocks take its columns in the order of `views.regrouped`."""
    other_gguf_names: tuple[str, ...] = ()
    """Of the further tensors among which its rows are split."""


@dataclass(frozen=True)
class Plan:
    choices: Mapping[str, Choice]
    widened: frozenset[str] = frozenset()
    """The tensors that llama.cpp wants as float32. Any others stay as they are."""
    warnings: Sequence[str] = ()


def default_setting(kind: str) -> Preset | Grid:
    """A preset or an integer type, as it is with no option."""
    if kind not in INTEGER_TYPES:
        return choose(presets.PRESETS, kind, "quantization type")
    if kind == "int8":
        return Grid(8, "channel")
    return Grid(INTEGER_TYPES[kind], "group", DEFAULT_GROUP_SIZE)


def as_written(model: Checkpoint, setting: Setting) -> Checkpoint:
    """Where GGUF drops a stored head as a copy of the embedding, that must be fitted as one."""
    head = head_name(model)
    if not (head and model.config and isinstance(setting, Preset)) or head in placements(model):
        return model
    tensors = {name: tensor for name, tensor in model.items() if name != head}
    files = model.files.updating(CONFIG, {"tie_word_embeddings": True})
    return replace(model, tensors=tensors, files=files)


def plan(
    model: Checkpoint, setting: Setting, overrides: Sequence[str] = (), has_importance: bool = False
) -> Plan:
    """`overrides` are PATTERN=TYPE, and a tensor takes the first that is found in its name."""
    matrices = [name for name, tensor in model.items() if is_matrix(tensor)]
    widened: frozenset[str] = frozenset()
    warnings = []
    if isinstance(setting, Preset) and setting.experts and not (model.config and stacks_of(model)):
        raise InputError(f"This preset is for a mixture's experts, and {model.name} has none.")
    if not isinstance(setting, Preset):
        across = _linear_weights(model) if model.config else dict.fromkeys(matrices, False)
        choices = {name: Choice(setting, is_across) for name, is_across in across.items()}
        warnings = skipped.warnings(model, choices) if model.config else []
    elif model.config:
        choices, widened = _for_gguf(model, setting, has_importance)
    else:
        head = head_name(matrices) or embedding_name(matrices)
        kinds = {name: setting.head if name == head else setting.body for name in matrices}
        choices = {name: Choice(_GGML_TYPES[kind]) for name, kind in kinds.items()}
    head = head_name(choices) or embedding_name(choices)
    choices = _overridden(choices, overrides, setting)
    if not choices:
        raise InputError(f"Nothing in {model.name} is left to quantize: only float matrices are.")
    fitted = {name: _fitted(name, model, choice, name == head) for name, choice in choices.items()}
    return Plan(fitted | _fitted_to_experts(model, choices), widened, warnings)


def needing_importance(plan: Plan) -> list[str]:
    """Those of a plan's types that llama-quantize would refuse without an importance matrix."""
    measured = (c for c in plan.choices.values() if c.gguf_name not in (EMBEDDING, HEAD))
    return sorted({choice.scheme.name for choice in measured} & ggml.NEED_IMPORTANCE)


def by_stored_tensor(choices: Mapping[str, Choice]) -> dict[str, list[str]]:
    """The names, under their tensor's name in the output. GGUF stacks single experts, in order."""
    members: dict[str, list[str]] = {}
    for name, choice in choices.items():
        members.setdefault(choice.gguf_name or name, []).append(name)
    return members


def is_matrix(tensor: Tensor) -> bool:
    return is_float(tensor.dtype) and len(tensor.shape) > 1 and tensor.size > 0


def parse_override(text: str, setting: Setting) -> tuple[re.Pattern[str], Scheme | None]:
    """The pattern, and the scheme that it asks for: None to keep a tensor as it is."""
    pattern, _, kind = text.rpartition("=")
    if not pattern:
        raise InputError(f"'{text}' is not PATTERN=TYPE, such as attn_v=q8_0 or down_proj=keep.")
    allowed: dict[str, Scheme | None] = {**_FLOATS, KEEP: None}
    if isinstance(setting, Preset):
        allowed = {**ggml.BLOCK_TYPES, **allowed}
    elif isinstance(setting, Grid):
        allowed = {name: replace(setting, bits=n) for name, n in INTEGER_TYPES.items()} | allowed
    try:
        return re.compile(pattern), choose(allowed, kind.lower(), "tensor type")
    except re.error as error:
        raise InputError(f"'{pattern}' is not a regular expression: {error}.") from None


def _linear_weights(model: Checkpoint) -> dict[str, bool]:
    """With the experts and without the routers; and whether each is [inputs, outputs]."""
    experts = {name: stack for stack in stacks_of(model).values() for name in stack.names}
    return {
        name: experts[name].transposed if name in experts else is_conv1d(name, model.config)
        for name, tensor in model.items()
        if name in experts or (is_linear(name, tensor) and not (experts and is_router(name)))
    }


def _for_gguf(
    model: Checkpoint, preset: Preset, has_importance: bool
) -> tuple[dict[str, Choice], frozenset[str]]:
    everything = placements(model)
    places = {name: place for name, place in everything.items() if place.storage is Storage.ANY}
    names = list(dict.fromkeys(place.gguf_name for place in places.values()))
    types = presets.types_of(preset, names, model.config, has_importance)
    choices = {}
    for name, place in places.items():
        scheme = _GGML_TYPES[types[place.gguf_name]]
        # gpt-oss was trained for its MXFP4 experts: any other block type could only lose.
        if model[name].stored_as == "mxfp4" and isinstance(scheme, BlockType):
            scheme = ggml.BLOCK_TYPES["mxfp4"]
        choices[name] = Choice(
            scheme,
            place.transposed,
            place.gguf_name,
            regrouped=place.regrouped,
            other_gguf_names=place.gguf_names[1:],
        )
    return choices, frozenset(n for n, p in everything.items() if p.storage is Storage.FLOAT32)


def _overridden(
    choices: Mapping[str, Choice], overrides: Sequence[str], setting: Setting
) -> dict[str, Choice]:
    chosen: dict[str, Scheme | None] = {}
    idle = []
    for text in overrides:
        pattern, scheme = parse_override(text, setting)
        matched = [
            name
            for name, choice in choices.items()
            if name not in chosen and any(map(pattern.search, _names(name, choice)))
        ]
        chosen |= dict.fromkeys(matched, scheme)
        idle += [] if matched else [text]
    refuse_any(
        idle,
        "These match no tensor that is quantized, or only those that an earlier one took",
        f"The tensors have names such as {next(reversed(list(choices)), 'none')}.",
    )
    schemes = {name: chosen.get(name, choice.scheme) for name, choice in choices.items()}
    return {
        name: replace(choices[name], scheme=scheme, requested=name in chosen)
        for name, scheme in schemes.items()
        if scheme is not None
    }


def _names(name: str, choice: Choice) -> tuple[str, ...]:
    return name, choice.gguf_name or name, *choice.other_gguf_names


def _fitted(name: str, model: Checkpoint, choice: Choice, is_head: bool) -> Choice:
    """The choice, or its fallback if the tensor's rows do not divide into its blocks."""
    width = model[name].shape[-2 if choice.transposed else -1]
    used = wanted = choice.scheme
    while isinstance(used, BlockType) and width % used.length:
        used = ggml.FALLBACKS.get(used.name, FLOAT16)
        if is_head and not choice.requested and used.name == "q5_1":  # an IQ preset's q5_k
            used = ggml.BLOCK_TYPES["q8_0"]
    # In a folder for transformers, no group may reach into the next row.
    if isinstance(used, Grid) and model.config:
        used = _within_rows(used, width)
    if used is wanted:
        return choice
    return replace(choice, scheme=used, fallback=Fallback(name, width, wanted.name, used.name))


def _within_rows(grid: Grid, width: int) -> Grid:
    if not (grid.group_size and width % grid.group_size):
        return grid
    if (size := math.gcd(width, grid.group_size)) >= _SMALLEST_GROUP:
        return replace(grid, group_size=size)
    return replace(grid, granularity="channel", group_size=None)


def _fitted_to_experts(model: Checkpoint, choices: Mapping[str, Choice]) -> dict[str, Choice]:
    """transformers loads all experts in one integer scheme, so their groups shrink together."""
    stacks, fitted = stacks_of(model).values() if model.config else (), {}
    common = math.gcd(*(stack.shape[2] for stack in stacks))
    for name, stack in {name: each for each in stacks for name in each.names}.items():
        if not ((choice := choices.get(name)) and isinstance(wanted := choice.scheme, Grid)):
            continue
        used, (_, height, width) = _within_rows(wanted, common), stack.shape
        fallback = None if used is wanted else Fallback(name, width, wanted.name, used.name)
        if not (stack.is_apart or used.group_size):  # a stack's own first axis is its experts
            size = width if used.granularity == "channel" else height * width
            used = replace(used, granularity="group", group_size=size)
        fitted[name] = replace(choice, scheme=used, fallback=fallback)
    return fitted
