"""Telling someone that a model is not one to write text with, from its config alone.

`nn.loading` knows every other kind, but only once the model is downloaded and torch imported.
"""

from pathlib import Path

from afinar.adapters.classifiers import is_classifier
from afinar.checkpoint import Checkpoint, SideFiles
from afinar.checkpoint.side_files import CONFIG
from afinar.errors import InputError
from afinar.formats.loading import ModelSource, load
from afinar.storage import safe_paths
from afinar.storage.hub_models import before_downloading

ENCODER_DECODER = "an encoder-decoder model"


def wrong_kind(model: Checkpoint, kind: str, remedy: str = "") -> InputError:
    return InputError(
        f"{model.name} is {kind} ({model.config.get('model_type')}), and this command needs a "
        f"causal language model or a sequence classifier. {remedy}".rstrip()
    )


def load_to_run(source: ModelSource) -> Checkpoint:
    """As `load`, but such a model as Whisper or T5 is refused before its weights are fetched."""

    def check(model: Checkpoint) -> Checkpoint:
        if model.config.get("is_encoder_decoder") and not is_classifier(model):
            raise wrong_kind(model, ENCODER_DECODER)
        return model

    def check_folder(name: str, folder: Path) -> None:
        if safe_paths.is_file(config := folder / CONFIG):
            check(Checkpoint({}, SideFiles({CONFIG: safe_paths.read_small(config)}), name))

    with before_downloading(check_folder):
        return check(load(source))
