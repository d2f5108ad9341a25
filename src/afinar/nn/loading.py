"""From a checkpoint to transformers' config, tokenizer and model."""

import json
import logging
import re
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig

from afinar import progress
from afinar.adapters.classifiers import is_classifier
from afinar.architectures.families import MULTIMODAL
from afinar.checkpoint import Checkpoint, Json, SideFiles, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT32
from afinar.checkpoint.overlapping import overlapping
from afinar.checkpoint.scheduler import chosen_threads
from afinar.checkpoint.side_files import CONFIG, TOKENIZER_CONFIG, dump_json, is_of_tokenizer
from afinar.errors import InputError, refuse_any
from afinar.formats.kinds import ENCODER_DECODER, wrong_kind
from afinar.kernels.cpu.launch import on_threads
from afinar.memory import is_exhaustion

CLASSIFIERS: Any = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
_CAUSAL_MODELS: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
_MASKED_MODELS: Any = transformers.MODEL_FOR_MASKED_LM_MAPPING
_MULTIMODAL_MODELS: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
_ENCODER, _OTHER = "an encoder", "another kind of model"
_OF_KERNELS = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_OF_PRETRAINING = re.compile(r"\.(pooler|seq_relationship)\.")
"""Parts that BERT's and RoBERTa's checkpoints have, and most of their classes do not use."""
_OF_PATHS = re.compile(r"vocab|merges|init_inputs|.*_(files?|path|dir|spm|kwargs)")

BUILDING = threading.RLock()
"""transformers builds a model with its own classes and torch's patched for the whole process, and
imports on first use. Two threads at that would leave weights untied for good. No tensor is read
under this lock, since a read may start a calibration."""


@contextmanager
def running_models() -> Iterator[None]:
    """Give torch the chosen number of threads, and keep transformers' own messages back."""
    with _borrowed_settings() as threads, on_threads(chosen_threads() or threads):
        yield


@overlapping
@contextmanager
def _borrowed_settings() -> Iterator[int]:
    """Gives the host's number of threads."""
    logger, threads = transformers.logging.get_logger(), torch.get_num_threads()
    level = logger.level
    logger.setLevel(logging.ERROR)
    # Its switch for progress bars would also overwrite those of huggingface_hub.
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, given, named: bar(*given, **named | {"disable": True})
    )
    try:
        yield threads
    finally:
        transformers.logging.set_tqdm_hook(hook)
        logger.setLevel(level)
        torch.set_num_threads(threads)


def load_config(model: Checkpoint) -> Any:
    model_type = model.config.get("model_type")
    if model_type is None:
        raise InputError(f"{model.name} has no config.json, so its architecture is unknown.")
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers does not know {model.name}'s architecture, {model_type}.")
    with BUILDING, _blaming(f"{model.name}'s config"):
        settings = json.loads(json.dumps(model.config), object_hook=_decoded)
        return transformers.CONFIG_MAPPING[model_type].from_dict(settings)


def load_tokenizer(model: Checkpoint) -> Any:
    if not any(map(is_of_tokenizer, model.files)):
        if model.config.get("model_type") in transformers.CONFIG_MAPPING:
            kind = type(load_config(model))
            is_run = kind in _CAUSAL_MODELS or kind in CLASSIFIERS or kind.model_type in MULTIMODAL
            if not is_run:  # the deeper cause
                raise wrong_kind(model, _OTHER)
        remedy = "" if model.sources else " Give it one: afinar.load(model, tokenizer=tokenizer)."
        raise InputError(f"{model.name} has no tokenizer files.{remedy}")
    with _loading(model), tempfile.TemporaryDirectory() as folder:
        for name in (name for name in model.files if name == CONFIG or is_of_tokenizer(name)):
            (Path(folder) / name).parent.mkdir(exist_ok=True, parents=True)
            (Path(folder) / name).write_bytes(_harmless(model.files, name))
        with BUILDING, _blaming(f"{model.name}'s tokenizer"):
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _harmless(files: SideFiles, name: str) -> bytes:
    """transformers passes these files' keys to a tokenizer, which opens any path among them."""
    if name not in (TOKENIZER_CONFIG, "special_tokens_map.json"):
        return files[name]
    return dump_json({k: v for k, v in files.json(name).items() if not _OF_PATHS.fullmatch(k)})


def _decoded(part: Json) -> Json | float:
    """One of a config's JSON objects, as transformers is to see it."""
    if part.keys() == {"__float__"}:  # its spelling of an infinity, which JSON lacks
        return float(part["__float__"])
    # A config may name an implementation on the hub, which transformers would fetch and run.
    return {key: value for key, value in part.items() if not _OF_KERNELS.fullmatch(key)}


def _loading(model: Checkpoint) -> AbstractContextManager[object]:
    return progress.waiting(f"Loading {model.name}")


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a bad file can end in any type of exception
        if isinstance(error, InputError) or is_exhaustion(error):
            raise
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"transformers cannot load {culprit}: {cause}") from None


def skeleton_of(model: Checkpoint, model_class: Any = None) -> Any:
    """The model's modules and shapes, with no memory behind them."""
    config = load_config(model)
    with _loading(model), BUILDING, _blaming(f"{model.name}'s config"):
        chosen = model_class or _model_class(model, config)
        with torch.device("meta"):
            return chosen(config)


def _model_class(model: Checkpoint, config: Any) -> Any:
    classes = CLASSIFIERS if is_classifier(model) else _CAUSAL_MODELS
    if classes is _CAUSAL_MODELS and config.model_type in MULTIMODAL:  # not all have a causal class
        return _MULTIMODAL_MODELS[type(config)]
    if kind := _other_kind(config, classes):
        raise wrong_kind(model, kind, "Train it with --task classify." if kind == _ENCODER else "")
    chosen = classes[type(config)]
    return _MULTIMODAL_MODELS.get(type(config), chosen) if _is_a_part(chosen, config) else chosen


def _is_a_part(model_class: Any, config: Any) -> bool:
    """Some multimodal families' causal class is their language model alone, with its own config."""
    return model_class.config_class is config.sub_configs.get("text_config")


def has_text_class(skeleton: Any) -> bool:
    """Whether AutoModelForCausalLM would load only a part of this model."""
    kind = type(skeleton.config)
    is_whole = type(skeleton) is _MULTIMODAL_MODELS.get(kind, None)
    return is_whole and kind in _CAUSAL_MODELS and _is_a_part(_CAUSAL_MODELS[kind], skeleton.config)


def _other_kind(config: Any, classes: Any) -> str | None:
    """What the model is, if `classes` would not run it as it was trained."""
    if classes is _CAUSAL_MODELS:
        # Whisper and BART have a causal class, which is their decoder with nothing to attend to.
        if getattr(config, "is_encoder_decoder", False):
            return ENCODER_DECODER
        # transformers can run BERT as a decoder too, but then each token would see its own target.
        if type(config) in _MASKED_MODELS and not getattr(config, "is_decoder", False):
            return _ENCODER
    return None if type(config) in classes else _OTHER


def stored_names(model: Checkpoint, skeleton: Any) -> dict[str, str]:
    """The checkpoint's name for each parameter that transformers' loader at most renames.

    Left out are those that it fuses or reshapes, and a tied head that is not stored.
    """
    return {name: stored for stored, name, converted in _places(model, skeleton) if not converted}


def converted_names(model: Checkpoint, skeleton: Any) -> dict[str, str]:
    """The other tensors, such as single experts, each with the first parameter that it goes to."""
    return {stored: name for stored, name, converted in _places(model, skeleton) if converted}


def _places(model: Checkpoint, skeleton: Any) -> Iterator[tuple[str, str, bool]]:
    places, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    with BUILDING:
        transforms = get_model_conversion_mapping(skeleton)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    for stored in model:
        name, converted = rename_source_key(stored, renamings, converters, prefix, places)
        if name in places:
            yield stored, name, bool(converted)
        elif stored in places:
            yield stored, stored, False


def load_module(
    model: Checkpoint,
    dtype: torch.dtype = torch.float32,
    *,
    hollow: Collection[str] = (),
    model_class: Any = None,
) -> Any:
    """The transformers model, through its own loader, which renames and ties as it needs.

    The parameters named in `hollow` are not read, and are left on the meta device.
    """
    config, hollow = load_config(model), set(hollow)
    places = _places(model, skeleton_of(model)) if hollow else ()
    unread = {
        stored: _stand_in(model[stored], dtype, converted)
        for stored, name, converted in places
        if name in hollow
    }
    # SDPA has no soft cap, and transformers 5.17 would take it all the same.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with _loading(model):
        read = {name: to_torch(model[name], dtype) for name in model if name not in unread}
        with BUILDING:
            module, found = (model_class or _model_class(model, config)).from_pretrained(
                None,
                config=config,
                state_dict=read | unread,
                dtype=dtype,
                ignore_mismatched_sizes=True,  # to list them below with the rest
                output_loading_info=True,
                attn_implementation="eager" if is_capped else None,
                use_kernels=False,  # on a GPU the default would fetch code from the hub, and run it
            )
    strays = sorted(name for name in found["unexpected_keys"] if not _OF_PRETRAINING.search(name))
    refuse_any(
        [
            *(f"{name} is missing" for name in sorted(found["missing_keys"])),
            *(f"{name} has another shape" for name, *_ in sorted(found["mismatched_keys"])),
            *(f"{name} has no place in it" for name in strays),
        ],
        f"{model.name} does not fit {type(module).__name__} as its config describes it",
    )
    _empty(module, hollow)
    if dtype != torch.float32:
        _read_wide_again(model, module)
    return module.eval().requires_grad_(False)


def _read_wide_again(model: Checkpoint, module: Any) -> None:
    """A model keeps in float32 what 16 bits would spoil, such as a router's biases."""
    held = module.state_dict()
    for name, stored in stored_names(model, module).items():
        if held[name].dtype == torch.float32 and not held[name].is_meta:
            held[name].copy_(to_torch(model[stored], torch.float32))


def load_converted(module: Any, model: Checkpoint, names: Collection[str]) -> None:
    """Fill the hollow parameters that these tensors are fused or split into, in float32."""
    read = {name: to_torch(model[name], torch.float32) for name in names}
    with running_models(), BUILDING:
        mapping: Any = get_model_conversion_mapping(module)
        settings = LoadStateDictConfig(dtype=torch.float32, weight_mapping=mapping)
        found, _ = convert_and_load_state_dict_in_model(module, read, settings)
    if found.conversion_errors:  # the shapes have been checked, so this is a lack of memory
        raise RuntimeError(next(iter(found.conversion_errors.values())))


class _Hollow(torch.Tensor):
    """A tensor on the meta device, which stays there when the loader moves it."""

    def to(self, *_: Any, dtype: torch.dtype | None = None, **__: Any) -> torch.Tensor:
        return super().to(dtype or self.dtype)


def _stand_in(tensor: Tensor, dtype: torch.dtype, converted: bool) -> torch.Tensor:
    """The tensor's shape, which is enough for the loader's checks.

    The loader may compare tied weights, so most get one element. Fusing would copy that out.
    """
    if converted:
        return torch.empty(tensor.shape, dtype=dtype, device="meta").as_subclass(_Hollow)
    return torch.zeros((), dtype=dtype).expand(tensor.shape)


def _empty(module: torch.nn.Module, names: Collection[str]) -> None:
    """Move these parameters to the meta device, with any that are tied to them."""
    everything = dict(module.named_parameters(remove_duplicate=False))
    chosen = [everything[name] for name in names if name in everything]
    emptied = {
        id(old): torch.nn.Parameter(torch.empty(old.shape, dtype=old.dtype, device="meta"), False)
        for old in chosen
    }
    for name, old in everything.items():
        if id(old) in emptied:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, emptied[id(old)])


def to_torch(tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Floats go straight to `dtype`, so a merge or a folded adapter is not rounded on the way."""
    array = tensor.astype(BFLOAT16 if dtype == torch.bfloat16 else FLOAT32).numpy()
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    values = torch.from_numpy(array)
    return values.to(dtype) if values.is_floating_point() else values
