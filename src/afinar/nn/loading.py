"""From a checkpoint to transformers' config, tokenizer and model."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT32
from afinar.checkpoint.scheduler import chosen_threads
from afinar.checkpoint.side_files import TOKENIZER_FILES
from afinar.errors import InputError, refuse_any

_CAUSAL_MODELS: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING


@contextmanager
def running_models() -> Iterator[None]:
    """Give torch the chosen number of threads, and keep transformers' own messages back."""
    logging = transformers.logging
    threads, verbosity = torch.get_num_threads(), logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    torch.set_num_threads(chosen_threads() or threads)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_config(model: Checkpoint) -> Any:
    model_type = model.config.get("model_type")
    if model_type is None:
        raise InputError(f"{model.name} has no config.json, so its architecture is unknown.")
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(f"transformers does not know {model.name}'s architecture, {model_type}.")
    with _blaming(f"{model.name}'s config"):
        config = transformers.CONFIG_MAPPING[model_type].from_dict(dict(model.config))
    if type(config) not in _CAUSAL_MODELS:
        raise InputError(f"{model.name} is a {model_type}, which is not a causal language model.")
    return config


def load_tokenizer(model: Checkpoint) -> Any:
    if not any(name in model.files for name in TOKENIZER_FILES):
        raise InputError(f"{model.name} has no tokenizer files.")
    with tempfile.TemporaryDirectory() as folder:
        for name, content in model.files.items():
            (Path(folder) / name).write_bytes(content)
        with _blaming(f"{model.name}'s tokenizer"):
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a bad file can end in any type of exception
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"transformers cannot load {culprit}: {cause}") from None


def skeleton(config: Any) -> Any:
    """The model's modules and shapes, with no memory behind them."""
    with torch.device("meta"):
        return _CAUSAL_MODELS[type(config)](config)


def load_module(model: Checkpoint, dtype: torch.dtype = torch.float32) -> Any:
    """The transformers model, through its own loader, which renames and ties as it needs."""
    config = load_config(model)
    module, found = _CAUSAL_MODELS[type(config)].from_pretrained(
        None,
        config=config,
        state_dict={name: to_torch(tensor, dtype) for name, tensor in model.items()},
        dtype=dtype,
        ignore_mismatched_sizes=True,  # to list them below with the rest
        output_loading_info=True,
    )
    refuse_any(
        [
            *(f"{name} is missing" for name in sorted(found["missing_keys"])),
            *(f"{name} has another shape" for name, *_ in sorted(found["mismatched_keys"])),
            *(f"{name} has no place in it" for name in sorted(found["unexpected_keys"])),
        ],
        f"{model.name} does not fit {type(module).__name__} as its config describes it",
    )
    return module.eval().requires_grad_(False)


def to_torch(tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Floats go straight to `dtype`, so a merge or a folded adapter is not rounded on the way."""
    array = tensor.astype(BFLOAT16 if dtype == torch.bfloat16 else FLOAT32).numpy()
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
