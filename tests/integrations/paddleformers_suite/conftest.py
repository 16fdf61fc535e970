"""These tests need the extra `paddleformers`, and skip without it."""

import paddle
import pytest
from support import tiny_models


@pytest.fixture(autouse=True)
def _on_the_cpu():
    pytest.importorskip("paddleformers", reason="needs the extra `paddleformers`")
    paddle.set_device("cpu")
    paddle.seed(0)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A checkpoint of each small model, as Hugging Face stores it."""
    root = tmp_path_factory.mktemp("models")
    return {name: tiny_models.write(name, root / name) for name in tiny_models.CONFIGS}
