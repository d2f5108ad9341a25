import pytest

import afinar
from tests.support import rows, tiny


@pytest.fixture(scope="session")
def taught(tmp_path_factory):
    """A model that knows the colours."""
    folder = tmp_path_factory.mktemp("taught")
    base = tiny.save(tiny.model(initializer_range=0.2, pad_token_id=None), folder / "base")
    data = rows.colours(folder / "colours.jsonl")
    afinar.train(base, data=data, output=folder / "adapter", steps=60, lr=0.01, dtype="float32")
    afinar.save(folder / "adapter", folder / "model")
    return folder / "model"
