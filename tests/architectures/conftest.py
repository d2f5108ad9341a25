import functools

import pytest

from tests.architectures import examples


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """Gives the folder of one of `examples.MODELS`. Tests share it, so none may change it."""
    return functools.cache(lambda name: examples.build(name, tmp_path_factory.mktemp("example")))
