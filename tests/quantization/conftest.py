import pytest

from tests.support import tiny


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """An untied Llama of 8 layers, whose rows divide by 256."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8}
    built = tiny.model(tie_word_embeddings=False, **sizes)
    return tiny.save(built, tmp_path_factory.mktemp("models") / "wide")
