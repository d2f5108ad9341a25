"""Fine-tune, merge, quantize and compare neural-network checkpoints.

Names are imported when first used, so that each command pays only for what it needs.
"""

import importlib
from typing import TYPE_CHECKING

from afinar.version import __version__ as __version__

_SUBPACKAGES = ("autograd", "optim", "quantization", "training")
_HOMES = {
    "AfinarError": "errors",
    "InputError": "errors",
    "Checkpoint": "checkpoint",
    "Generator": "api.generator",
    "load": "api.models",
    "to_state_dict": "api.models",
    "to_transformers": "api.models",
    "show_progress": "cli.display",
    "save": "api.save",
    "use_threads": "checkpoint.scheduler",
    "vote": "merging.voting",
}
"""Where each name lives that is not a command's function."""

if TYPE_CHECKING:
    from afinar import autograd as autograd
    from afinar import optim as optim
    from afinar import quantization as quantization
    from afinar import training as training
    from afinar.api.commands import *  # noqa: F403
    from afinar.api.generator import Generator as Generator
    from afinar.api.models import load as load
    from afinar.api.models import to_state_dict as to_state_dict
    from afinar.api.models import to_transformers as to_transformers
    from afinar.api.save import save as save
    from afinar.checkpoint import Checkpoint as Checkpoint
    from afinar.checkpoint.scheduler import use_threads as use_threads
    from afinar.cli.display import show_progress as show_progress
    from afinar.errors import AfinarError as AfinarError
    from afinar.errors import InputError as InputError
    from afinar.merging.voting import vote as vote
    from afinar.recipe.runner import run as run
else:

    def __getattr__(name):
        if name in _SUBPACKAGES:
            return importlib.import_module(f"afinar.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"afinar.{_HOMES[name]}"), name)
        if name == "__all__":
            return __dir__()
        if row := _commands().get(name):
            return row.function
        raise AttributeError(f"module 'afinar' has no attribute '{name}'")

    def __dir__():
        return sorted(["__version__", *_SUBPACKAGES, *_HOMES, *_commands()])

    def _commands():
        from afinar.api.commands import COMMANDS

        return {row.name: row for row in COMMANDS.values()}
