"""Telling whether a model is the one that an unfinished job began with."""

import hashlib
import json

from afinar.checkpoint.mapping import Checkpoint


def fingerprint(model: Checkpoint) -> str:
    """A digest of the config and of each tensor's first row. Any tuning changes those."""
    digest = hashlib.sha256(json.dumps(model.config, sort_keys=True).encode())
    for name, tensor in model.items():
        digest.update(name.encode() + tensor.stored(slice(0, min(1, tensor.height))).tobytes())
    return digest.hexdigest()[:12]
