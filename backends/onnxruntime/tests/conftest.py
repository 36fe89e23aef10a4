import logging

import pytest
from support.loader import serving

from despina.backend import Context


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("models"), "--max-shared-workers=1") as loader:
        yield loader


@pytest.fixture
def make_context(tmp_path):
    """Builds the context of an instance, for tests of what no client can see."""

    def make(model=b"", parameters=None, config=None, **fields):
        file = tmp_path / "model.onnx"
        file.write_bytes(model)
        wrapped = {key: {"string_value": value} for key, value in (parameters or {}).items()}
        config = {"input": [], "output": [], "max_batch_size": 0, "parameters": wrapped, **(config or {})}
        return Context(
            name="model",
            version=1,
            path=tmp_path,
            config=config,
            client=None,
            metrics=None,
            logger=logging.getLogger("model"),
            file=file,
            **fields,
        )

    return make
