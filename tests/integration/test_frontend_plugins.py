"""Ports, authenticators and routes that plugins add, and a server without the built-in ones."""

import socket

import httpx
import pytest
import tritonclient.grpc
from fastapi import APIRouter, Request, Response
from support import onnx_models, port_plugin
from tritonclient.utils import InferenceServerException

from despina import Error, Server
from despina.plugins import RoutesSpec, hookimpl
from despina.plugins.access import Authenticator, Denied
from despina.plugins.endpoints import Endpoint
from despina.testing import ServerProcess, write_model
from despina.testing.rig import wait_until

BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [2]}]}
BUILT_INS = ("metrics", "grpc", "api_keys", "generate", "api_docs", "frontend_processes")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_model(root, "echo", "max_batch_size: 0", onnx_models.onnx_file(onnx_models.identity("FP32", [1])))
    return root


def web(address, **options):
    return httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60, **options)


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


@pytest.fixture(scope="module")
def address(models):
    with Server(models, plugins=[port_plugin], http_port=0) as server:
        assert list(server.addresses) == ["http"], "a plugin's port must not open unless it is named"
        yield server.addresses["http"]


@pytest.mark.parametrize("frontends", [1, 2])
def test_a_plugin_s_port_authenticator_and_routes(models, frontends):
    options = {"http_port": 0, "grpc_port": 0, "echo_port": 0, "password": "sesame", "frontends": frontends}
    with Server(models, plugins=[port_plugin], **options) as server:
        echo = connect(server.addresses["echo"])
        echo.sendall(b"hi")
        assert echo.recv(2) == b"hi"
        with web(server.addresses["http"]) as stranger:
            assert stranger.get("/v2/health/ready").status_code == 200
            for path in ("/infer", ":spell", ":spell?a=b"):
                assert stranger.post(f"/v2/models/echo{path}", json=BODY).status_code == 401
            assert "secret" not in stranger.get("/openapi.json").text
        with web(server.addresses["http"], headers={"x-password": "sesame"}) as friend:
            assert friend.post("/v2/models/echo/infer", json=BODY).json()["outputs"][0]["data"] == [2]
            direct = friend.post("/v2/models/echo:spell", content=b"!")
            assert (direct.headers["x-form"], direct.text) == ("direct", "echo!")
            ordinary = friend.post("/v2/models/echo:spell?a=b", content=b"!")
            assert ordinary.json() == {"form": "ordinary", "query": {"a": "b"}, "body": "!"}
            assert "/v2/models/secret:spell" in friend.get("/openapi.json").json()["paths"]
        with tritonclient.grpc.InferenceServerClient(server.addresses["grpc"]) as client:
            assert client.get_model_metadata("echo", headers={"x-password": "sesame"}).name == "echo"
            with pytest.raises(InferenceServerException, match="wrong password"):
                client.get_model_metadata("echo")
    with echo, echo.makefile("rb") as rest:
        assert rest.read() == b"bye"


class Doorkeeper(Authenticator):
    """Both a plugin and its authenticator."""

    def __init__(self, verdict):
        self.verdict = verdict

    @hookimpl
    def despina_authenticator(self, changed):
        self.changed = changed
        return self

    def credentials(self, protocol):
        return []

    def check(self, protocol, group, headers):
        return self.verdict()


def deny():
    raise Denied("forbidden", "closed")


@pytest.mark.parametrize("verdict", [deny, lambda: False, lambda: 1 / 0], ids=["denies", "returns", "raises"])
def test_approval_is_remembered_until_verdicts_change_and_a_fault_denies(models, verdict):
    keeper = Doorkeeper(lambda: None)
    with Server(models, plugins=[keeper], http_port=0) as server, web(server.addresses["http"]) as client:

        def status():
            return client.post("/v2/models/echo/infer", json=BODY).status_code

        assert status() == 200
        keeper.verdict = verdict
        assert status() == 200
        keeper.changed()
        wait_until(lambda: status() == 403, "the denial")


class Faulty:
    def __init__(self, hook, function):
        setattr(self, hook, hookimpl(function))


@pytest.mark.parametrize(
    ("hook", "function"),
    [
        ("despina_authenticator", lambda: 1 / 0),
        ("despina_authenticator", lambda: "yes"),
        ("despina_ports", lambda: ["echo"]),
        ("despina_api_routes", lambda routes: routes.route("GET", "/v2/x", "inferense")),
    ],
)
def test_a_faulty_hook_stops_the_start_and_is_named(models, hook, function):
    with pytest.raises(Error, match=f"plugin 'Faulty' .* in {hook}"):
        Server(models, plugins=[Faulty(hook, function)], http_port=0).start()


def test_a_faulty_endpoint_is_named(models, caplog):
    with Server(models, plugins=[Faulty("despina_endpoints", lambda: [Endpoint("Mine", "nobody")])], http_port=0):
        assert "plugin 'Faulty' cannot be used: its endpoint Mine has the unknown group 'nobody'" in caplog.text


def test_frontend_processes_refuse_a_plugin_that_they_cannot_import(models):
    with pytest.raises(Error, match=r"plugin 'Doorkeeper' .* a frontend process cannot import"):
        Server(models, plugins=[Doorkeeper(deny)], http_port=0, frontends=2).start()


def test_without_the_built_ins_the_server_serves_http(models):
    with ServerProcess(models, *(f"--disable-plugin={name}" for name in BUILT_INS)) as server:
        assert (server.grpc, server.metrics) == ("", "")
        assert "gRPC is off: no plugin provides the gRPC port" in server.log
        assert "/docs" not in server.log
        with web(server.http) as client:
            assert client.post("/v2/models/echo/infer", json=BODY).status_code == 200
            for answer in (client.post("/v2/models/echo/generate", json={}), client.get("/docs")):
                assert answer.status_code == 404
                assert "disabled plugins: " in answer.json()["error"]


@pytest.mark.parametrize(
    ("plugin", "options"),
    [
        ("grpc", {"grpc_port": 0, "grpc_transport": "grpcio"}),
        ("api_keys", {"api_key_file": "keys"}),
        ("frontend_processes", {"frontends": 2}),
        ("metrics", {"metrics_port": 0}),
    ],
)
def test_an_option_that_needs_a_disabled_plugin_is_refused(models, plugin, options):
    with pytest.raises(Error, match=f"disabled plugins: {plugin}"):
        Server(models, http_port=0, disable_plugin=plugin, **options).start()


def test_streamed_empty_and_faulty_responses_keep_the_connection_in_step(address):
    with web(address) as client:
        assert client.get("/v2/odd/stream").text == "onetwo"
        assert (client.head("/v2/odd/stream").status_code, client.get("/v2/odd/empty").status_code) == (200, 204)
        for kind in ("split", "long"):
            answer = client.get(f"/v2/odd/{kind}")
            assert (answer.status_code, answer.headers.get("set-cookie")) == (500, None)
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            client.get("/v2/odd/broken")
        assert client.get("/v2/odd/stream").text == "onetwo"


def test_a_stream_over_http_1_0_ends_with_its_connection(address):
    with connect(address) as client, client.makefile("rb") as received:
        client.sendall(b"GET /v2/odd/stream HTTP/1.0\r\n\r\n")
        assert received.read().endswith(b"Connection: close\r\n\r\nonetwo")


@pytest.mark.parametrize("frontends", [1, 2])
def test_the_table_of_addresses_shows_the_console_and_the_docs(models, frontends):
    with ServerProcess(models, "--disable-plugin=generate", f"--frontends={frontends}") as server:
        assert f"http://{server.http}/ui/ and http://{server.http}/docs" in server.log


def secrets_router(client):
    router = APIRouter()
    router.get("/plans")(lambda: "secret")
    return router


def faulty_wording(status, message):
    raise ValueError("no words")


class Vault(Doorkeeper):
    """Has guarded routes under a prefix, and a public direct route there that passes its requests on."""

    @hookimpl
    def despina_routes(self):
        return [RoutesSpec("/vault", f"{__name__}:secrets_router", errors=f"{__name__}:faulty_wording")]

    @hookimpl
    def despina_api_routes(self, routes):
        routes.direct("GET", ["/vault/{name}"], "public", lambda route, path: None)

    async def run(self):
        raise Error("the keys cannot be read again")


def test_a_plugin_s_faults_neither_open_its_prefix_nor_go_unreported(models, caplog):
    with Server(models, plugins=[Vault(deny)], http_port=0) as server, web(server.addresses["http"]) as client:
        answer = client.get("/vault/plans")
        assert (answer.status_code, answer.json()) == (403, {"error": "closed"})
    assert "faulty_wording failed to word an error" in caplog.text
    assert "plugin 'Vault' (passed to Server) raised Error in despina_authenticator: the keys" in caplog.text


def test_a_hang_up_is_logged_with_the_status_that_the_route_gave(models, tmp_path):
    arrived = []

    async def outwait(request: Request):
        arrived.append(await request.body())
        await request.receive()
        return Response(status_code=499)

    def add_route(routes):
        routes.route("GET", "/v2/wait", "public")(outwait)

    log = tmp_path / "log"
    plugin = Faulty("despina_api_routes", add_route)
    with Server(models, plugins=[plugin], http_port=0, log_access=True, log_file=log) as server:
        with connect(server.addresses["http"]) as client:
            client.sendall(b"GET /v2/wait HTTP/1.1\r\n\r\n")
            wait_until(lambda: arrived, "the request")
        wait_until(lambda: "/v2/wait" in log.read_text(), "the access log")
    assert "status=499" in log.read_text()
