"""Where the peers are installed. The peer tests look in the same places."""

import os
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
AFINAR = [sys.executable, "-m", "afinar"]


class MissingTool(Exception):
    """Its message says how to install the tool."""


def peer_program(name: str) -> Path:
    """A program, such as python or mergekit-yaml, from the peers' own environment."""
    path = Path(os.environ.get("AFINAR_PEERS", ROOT / ".venv-peers")) / "bin" / name
    if not path.exists():
        raise MissingTool(f"the peers' environment has no {name}: run `make peers`")
    return path


def llama_program(name: str) -> Path:
    """A program of llama.cpp's, from .llama.cpp/bin or the PATH."""
    path = shutil.which(name, path=ROOT / ".llama.cpp" / "bin") or shutil.which(name)
    if path is None:
        raise MissingTool(f"{name} is not on the PATH: install llama.cpp (see CONTRIBUTING.md)")
    return Path(path)
