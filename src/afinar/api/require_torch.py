"""The way into the half of afinar that needs torch and transformers."""

import importlib.util
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from afinar import progress
from afinar.errors import InputError, install_hint

_IMPORTING = threading.Lock()
"""Of two threads that import transformers at once, one may find it half made."""


@contextmanager
def require_torch() -> Iterator[None]:
    """Import them, or say how to install them. Models run inside this context."""
    for package in ("torch", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise InputError(f"This needs {package}. {install_hint('train')}")
    with progress.waiting("Importing torch and transformers"), _IMPORTING:
        from afinar.nn.loading import running_models

    with running_models():
        yield
