"""Fine-tune, merge, quantize and compare neural-network checkpoints.

Names are imported when first used, so that each command pays only for what it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from afinar.version import __version__

if TYPE_CHECKING:
    from afinar import autograd, optim, quantization, training
    from afinar.api.convert import convert
    from afinar.api.diff import diff
    from afinar.api.evaluate import evaluate
    from afinar.api.extract import extract
    from afinar.api.generate import generate
    from afinar.api.inspect import inspect
    from afinar.api.merge import merge
    from afinar.api.predict import predict
    from afinar.api.prune import prune
    from afinar.api.quantize import quantize
    from afinar.api.save import save
    from afinar.api.sweep import sweep
    from afinar.api.train import train
    from afinar.checkpoint import Checkpoint
    from afinar.checkpoint.scheduler import use_threads
    from afinar.errors import AfinarError, InputError
    from afinar.formats.loading import load
    from afinar.merging.voting import vote
    from afinar.recipe.runner import run

__all__ = [
    "AfinarError",
    "Checkpoint",
    "InputError",
    "__version__",
    "autograd",
    "convert",
    "diff",
    "evaluate",
    "extract",
    "generate",
    "inspect",
    "load",
    "merge",
    "optim",
    "predict",
    "prune",
    "quantization",
    "quantize",
    "run",
    "save",
    "sweep",
    "train",
    "training",
    "use_threads",
    "vote",
]

_SUBPACKAGES = ("autograd", "optim", "quantization", "training")
_HOMES = {
    "AfinarError": "errors",
    "InputError": "errors",
    "Checkpoint": "checkpoint",
    "use_threads": "checkpoint.scheduler",
    "load": "formats.loading",
    "run": "recipe.runner",
    "vote": "merging.voting",
}
"""Where each name lives. The rest are commands, each in the api module of its name."""


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'afinar' has no attribute '{name}'")
    if name in _SUBPACKAGES:
        return importlib.import_module(f"afinar.{name}")
    return getattr(importlib.import_module(f"afinar.{_HOMES.get(name, f'api.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
