import pytest
from support import embedded_models


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    embedded_models.write_double(root)
    embedded_models.write_double(root, "sequence", " sequence_batching {}")
    embedded_models.write_count(root)
    embedded_models.write_onnx(root)
    embedded_models.write_onnx(root, "spare")
    return root
