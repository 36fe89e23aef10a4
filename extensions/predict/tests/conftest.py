import httpx
import pytest
from support import onnx_models
from support.predict_models import write_repository
from support.tools_models import write_repository as write_python_models

from despina.testing import ServerProcess, write_model

DATATYPES = ("FP16", "FP32", "BF16", "INT8", "INT64", "UINT64", "BOOL", "BYTES")


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    folder = write_repository(write_python_models(tmp_path_factory.mktemp("models")))
    for datatype in DATATYPES:
        files = onnx_models.onnx_file(onnx_models.identity(datatype, [None, None]))
        write_model(folder, datatype.lower(), "max_batch_size: 4 instance_group { count: 1 }", files)
    return folder


@pytest.fixture(scope="session")
def server(repository):
    flags = ("--log-access=true", "--log-format=JSON", "--http-max-input-size=2000000")
    with ServerProcess(repository, *flags) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def http(server):
    with httpx.Client(base_url=f"http://{server.http}", timeout=60, trust_env=False) as client:
        yield client
