import random

import pytest

from tests.support import tiny


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """About 2000 tokens of the tiny tokenizers' own words, in a random order."""
    path = tmp_path_factory.mktemp("data") / "sample.txt"
    path.write_text(" ".join(random.Random(0).choices(tiny.TEXT.split(), k=800)))
    return path


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """An untied Llama whose rows divide by 256."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
    built = tiny.model(tie_word_embeddings=False, **sizes)
    return tiny.save(built, tmp_path_factory.mktemp("models") / "wide")
