import httpx
import pytest
import tritonclient.grpc
import tritonclient.http
from support.protocol_models import MODES, write_repository

from despina.testing import ServerProcess

FLAGS = (
    "--http-max-input-size=8000000",
    "--http-header-forward-pattern=^x-tenant|^priority$",
    "--grpc-header-forward-pattern=^x-tenant|^priority$",
    "--model-control-mode=explicit",
    "--load-model=*",
)


@pytest.fixture(scope="package")
def repository(tmp_path_factory):
    return write_repository(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="package")
def servers(repository):
    """Starts the server of a mode when it is first asked for."""
    running = {}

    def get(mode):
        if mode not in running:
            running[mode] = ServerProcess(repository, *FLAGS, *MODES[mode]).__enter__()
        return running[mode]

    yield get
    logs = [server.log for server in running.values() if server.stop() == 0]
    for server in running.values():
        server.__exit__()
    assert len(logs) == len(running)
    assert not [log for log in logs if "unexpectedly" in log or "Exception in callback" in log or "unfinished" in log]


@pytest.fixture(params=MODES)
def server(request, servers):
    return servers(request.param)


@pytest.fixture(params=["direct", "frontends"])
def http_server(request, servers):
    return servers(request.param)


@pytest.fixture
def web(http_server):
    with httpx.Client(base_url=f"http://{http_server.http}", trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(params=["http-direct", "http-frontends", "grpc-direct", "grpc-grpcio", "grpc-frontends"])
def triton(request, servers):
    """NVIDIA's client, with its module as `api`."""
    wire, mode = request.param.split("-")
    api = getattr(tritonclient, wire)
    with api.InferenceServerClient(getattr(servers(mode), wire)) as client:
        client.api, client.wire = api, wire
        yield client
