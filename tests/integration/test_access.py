"""Keys, Triton's restriction flags, origins and TLS."""

import json
import re
import ssl

import grpc
import httpx
import pytest
import trustme
from support.protocol_models import MODES, Wire, write_probe
from support.triton import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.builtin.api_keys.keys import RIGHTS
from despina.schema import SERVICE
from despina.testing import ServerProcess

KEYS = {"inference": "infer-key-0123456789", "administration": "admin-key-0123456789"}
GRPC_METHODS = [f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods] + [
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]
# Stated apart from the server's own table. What matches nothing here must need the administration right.
GROUPS = {
    "public": r"^/ui/?$|^/ui/(?!api/)",
    "health": r"/(ready|live)$|/(ServerLive|ServerReady|ModelReady|Check|Watch)$",
    "inference": r"/(infer|predict|rerank|generate|generate_stream|ModelInfer|ModelStreamInfer)$|^/v1/(?!.*load$)",
    "statistics": r"/stats$|Statistics$|^/metrics$",
    "model-config": r"/config$|ModelConfig$",
    "metadata": r"^/v2$|^/v2/models/probe(/versions/1)?$|Metadata$|Reflection",
    "shared-memory": r"sharedmemory|SharedMemory",
    "trace": r"/trace/|Trace",
    "logging": r"/logging|LogSettings",
}


def group_of(path):
    return next((group for group, pattern in GROUPS.items() if re.search(pattern, path)), "model-repository")


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def client(server):
    return httpx.Client(base_url=f"http://{server.http}", trust_env=False, timeout=60)


def channel(server):
    return grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)])


def routes(web):
    for template, operations in web.get("/openapi.json").json()["paths"].items():
        path = re.sub(r"{\w+}", "probe", template.replace("{version}", "1"))
        yield from ((method.upper(), path) for method in operations)


def grpc_status(opened, path, headers):
    call = opened.stream_stream(path)(iter([b""]), metadata=list(headers.items()), timeout=60)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    call.cancel()
    return "OK", ""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_probe(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module", params=MODES)
def guarded(request, repository, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_text("".join(f"{right} {key}\n" for right, key in KEYS.items()))
    flags = (f"--api-key-file={keys}", "--log-access", "--cors-origin=https://app.example", "--hosting=thread")
    forward = ("--http-header-forward-pattern=.*", "--grpc-header-forward-pattern=.*")
    with ServerProcess(repository, *flags, *forward, *MODES[request.param]) as server:
        server.keys = keys
        server.key_readers = 3 if request.param == "frontends" else 1  # The engine reads them too.
        yield server
    assert "key-0123456789" not in server.log


@pytest.mark.parametrize("right", [None, "wrong", *KEYS])
def test_every_route_and_method_needs_its_right(guarded, right):
    def expected(path):
        needed = RIGHTS.get(group_of(path), ())
        return "open" if not needed or right in needed else "forbidden" if right in KEYS else "unauthenticated"

    headers = bearer(KEYS.get(right, right and "wrong-key-0123456789"))
    with client(guarded) as web, channel(guarded) as opened:
        seen = {path: grpc_status(opened, path, headers)[0] for path in GRPC_METHODS}
        seen |= {
            f"{method} {path}": web.request(method, path, headers=headers).status_code for method, path in routes(web)
        }
        seen["short cut /infer"] = web.post("/v2/models/probe/infer", json={"inputs": []}, headers=headers).status_code
    names = {
        401: "unauthenticated",
        "UNAUTHENTICATED": "unauthenticated",
        403: "forbidden",
        "PERMISSION_DENIED": "forbidden",
    }
    assert len(seen) > 60
    assert {call: names.get(status, "open") for call, status in seen.items()} == {
        call: expected(call.split()[-1]) for call in seen
    }


@pytest.mark.parametrize(
    "path", ["/v2/models/stats%0A", "/v2/%6Codels/stats", "/v2/%6dodels/stats", "//v2", "/v2?/health/live"]
)
def test_no_spelling_of_a_path_gets_around_the_keys(guarded, path):
    with Wire(guarded.http) as wire:
        wire.send(f"GET {path} HTTP/1.1\r\n\r\n".encode())
        assert wire.reply().status in (401, 404)


@pytest.mark.parametrize("start", ["POST /v2/repository/index", "GET /v2/health/live", "GET /ui/", "OPTIONS /v2"])
def test_a_stranger_is_refused_before_its_body_is_read(guarded, start):
    headers = "Origin: https://app.example\r\nAccess-Control-Request-Method: POST\r\nContent-Length: 1000000"
    with Wire(guarded.http) as wire:
        wire.send(f"{start} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        response = wire.reply()
    assert (response.status, response.getheader("WWW-Authenticate")) == (401, "Bearer")


@pytest.mark.parametrize("guarded", ["direct"], indirect=True)
@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_a_stranger_cannot_fill_the_budget_through_a_grpc_probe(guarded, compression):
    with channel(guarded) as opened, pytest.raises(grpc.RpcError) as caught:
        message = service_pb2.ModelReadyRequest(name="x" * 1_000_000)
        service_pb2_grpc.GRPCInferenceServiceStub(opened).ModelReady(message, compression=compression, timeout=60)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "probe's limit" in caught.value.details()


def test_a_key_is_never_forwarded_to_a_model(guarded):
    with client(guarded) as web:
        answer = web.post("/v2/models/probe/generate", json={}, headers=bearer(KEYS["inference"]) | {"X-Team": "a"})
    seen = json.loads(answer.json()["seen"])
    assert seen["X-Team"] == "a" and "key-" not in json.dumps(seen)


def test_keys_change_without_a_restart(guarded):
    before, new = guarded.keys.read_text(), "newer-key-0123456789"

    def verdicts():
        # Twice: on a connection that stays open, and on a new one.
        with client(guarded) as other:
            posts = [
                each.post("/v2/models/probe/infer", json={"inputs": []}, headers=bearer(new)) for each in (web, other)
            ]
        return {post.status_code for post in posts}, grpc_status(
            opened, f"/{SERVICE.full_name}/ServerMetadata", bearer(new)
        )[0]

    with client(guarded) as web, channel(guarded) as opened:
        guarded.keys.write_text(f"\ufeff# added\r\n{before}Inference,\t{new}  # the new app\r\n", encoding="utf-16")
        # The probes may all reach one frontend, and another that has not read this file yet never would.
        wait_until(lambda: guarded.log.count("holds 3 keys") == guarded.key_readers)
        wait_until(lambda: verdicts() == ({200}, "OK"))
        guarded.keys.write_text(f"{new}\n")
        guarded.wait_for_log("keys.txt:1: a line is")
        assert verdicts() == ({200}, "OK")
        guarded.keys.write_text(before)
        wait_until(lambda: verdicts() == ({401}, "UNAUTHENTICATED"))


def scrape(server, key=None, path="/metrics"):
    return httpx.get(f"http://{server.metrics}{path}", headers=bearer(key), trust_env=False, timeout=60)


def test_the_metrics_need_a_key_and_their_ports_probes_need_none(guarded):
    for key in (None, "wrong-key-0123456789"):
        for path in ("/metrics", "/metrics/", "/%6detrics"):
            refused = scrape(guarded, key, path)
            assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
            assert "--allow-anonymous-metrics" in refused.json()["error"]
    for key in KEYS.values():
        assert 'model="probe"' in scrape(guarded, key).text
    assert [scrape(guarded, path=f"/v2/health/{probe}").status_code for probe in ("live", "ready")] == [200, 200]


def test_a_scrapers_key_reads_only_the_metrics_until_it_is_revoked(repository, tmp_path):
    key, keys = "scrape-key-0123456789", tmp_path / "keys"
    keys.write_text(f"metrics {key}\n")
    with ServerProcess(repository, f"--api-key-file={keys}", "--hosting=thread") as server, client(server) as web:
        for method, path in routes(web):
            if RIGHTS.get(group_of(path)):
                assert web.request(method, path, headers=bearer(key)).status_code == 403, path
        assert scrape(server, key).status_code == 200
        keys.write_text("")
        wait_until(lambda: scrape(server, key).status_code == 401)


def test_a_flag_opens_the_metrics_and_nothing_else(repository, tmp_path):
    (tmp_path / "keys").write_text("")
    flags = (f"--api-key-file={tmp_path / 'keys'}", "--allow-anonymous-metrics=true", "--hosting=thread")
    with ServerProcess(repository, *flags) as server, client(server) as web:
        assert 'model="probe"' in scrape(server).text
        assert web.get("/v2/models/stats").status_code == 401


def test_only_allowed_pages_may_call(guarded):
    def call(origin, **more):
        headers = bearer(KEYS["inference"]) | {"Origin": origin, **more}
        return web.post("/v2/models/probe/infer", json={"inputs": []}, headers=headers), web.get("/v2", headers=headers)

    with client(guarded) as web:
        for response in call("https://app.example"):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (
                200,
                "https://app.example",
            )
        assert {response.status_code for response in call(f"http://{guarded.http}")} == {200}
        rebound = call("http://rebound.example:8000", Host="rebound.example:8000")
        for response in (*call("https://other.example"), *call("null"), *rebound):
            assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        allowed = web.options("/v2/models/probe/infer", headers=asking | {"Origin": "https://app.example"})
        assert allowed.headers["access-control-allow-headers"] == "authorization"
        assert web.options("/v2", headers=asking | {"Origin": "https://other.example"}).status_code == 403


def test_on_loopback_a_page_that_rebinds_its_name_reads_nothing(repository):
    flags = ("--hosting=thread", "--allowed-host=Proxy.example,despina", "--cors-origin=https://app.example")
    with ServerProcess(repository, *flags) as server, client(server) as web:

        def read(host):
            """As a page does from its own host: with no Origin."""
            urls = [f"http://{server.metrics}/metrics", "/v2", "/v2/models/probe/config", "/v2/models/stats", "/docs"]
            return {web.get(url, headers={"Host": host}).status_code for url in urls}

        for host in ("rebound.example:8000", "localhost.rebound.example", "proxy.example.rebound.example", "["):
            assert read(host) == {403}, host
        for host in (server.http, "[::1]:8000", "localhost:8000", "proxy.example:443", "despina", "app.example"):
            assert read(host) == {200}, host
        stranger = {"Host": "rebound.example"}
        assert "--allowed-host" in web.get("/v2", headers=stranger).json()["error"]
        assert web.head(f"http://{server.metrics}/metrics", headers=stranger).status_code == 403
        # A page's POST has an Origin, and a probe tells it nothing. So a proxy needs no flag for these.
        assert web.post("/v2/models/probe/infer", json={"inputs": []}, headers=stranger).status_code == 200
        assert web.get("/v2/health/ready", headers=stranger).status_code == 200


def test_a_key_counts_only_for_the_request_that_has_it(guarded):
    """A proxy sends many clients' requests over one connection, with headers in any order and any case."""
    key = KEYS["inference"]
    attempts = [
        ([("authorization", f"Bearer {key}")], 200),
        ([], 401),
        ([("X-Request-Id", "a"), ("AUTHORIZATION", f"Bearer {key}")], 200),
        ([("X-Authorization", f"Bearer {key}")], 401),
        ([("X-Note", f"authorization: Bearer {key}")], 401),
        ([("authorization", f"Bearer {key}0")], 401),
        ([("authorization", f"Bearer {key}"), ("authorization", f"Bearer {key}")], 401),
        ([("authorization", f"Bearer {key}"), ("Cookie", "c" * 20_000)], 200),
    ]
    with client(guarded) as web:
        for headers, status in attempts * 2:
            assert web.post("/v2/models/probe/infer", json={"inputs": []}, headers=headers).status_code == status, (
                headers
            )


@pytest.mark.parametrize("mode", MODES)
def test_each_group_can_be_restricted_to_its_own_header(repository, mode):
    flags = [
        f"--{flag}={group}:Pass=for-{group}"
        for group in RIGHTS
        for flag in ("http-restricted-api", "grpc-restricted-protocol")
    ]
    with (
        ServerProcess(repository, *flags, "--hosting=thread", *MODES[mode]) as server,
        client(server) as web,
        channel(server) as opened,
    ):
        for method, path in routes(web):
            if group_of(path) != "public":
                statuses = [
                    web.request(method, path, headers={"pass": value}).status_code
                    for value in ("no", f"for-{group_of(path)}")
                ]
                assert statuses[0] == 403 != statuses[1], path
        for path in GRPC_METHODS:
            refused = ("UNAVAILABLE", "This protocol is restricted, expecting header 'triton-grpc-protocol-pass'")
            assert grpc_status(opened, path, {}) == refused
            assert grpc_status(opened, path, {"triton-grpc-protocol-pass": f"for-{group_of(path)}"}) != refused


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("mutual", [False, True])
def test_tls(repository, tmp_path, mode, mutual):
    authority, stranger = trustme.CA(), trustme.CA()
    ours = authority.issue_cert("127.0.0.1")
    files = {
        "server-cert": ours.cert_chain_pems[0],
        "server-key": ours.private_key_pem,
        "root-cert": authority.cert_pem,
    }
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    flags = [f"--{wire}-{name}={tmp_path / name}" for wire in ("http", "grpc") for name in files]
    flags += [f"--{wire}-use-ssl{'-mutual' * mutual}=1" for wire in ("http", "grpc")]

    def reaches(cert):
        context = ssl.create_default_context()
        authority.configure_trust(context)
        pems = ()
        if cert is not None:
            cert.configure_cert(context)
            pems = (cert.private_key_pem.bytes(), cert.cert_chain_pems[0].bytes())
        head = json.dumps(
            {
                "inputs": [
                    {"name": "x", "datatype": "FP32", "shape": [10**5], "parameters": {"binary_data_size": 4 * 10**5}}
                ]
            }
        )
        try:
            with httpx.Client(
                verify=context, trust_env=False, timeout=60, headers={"Inference-Header-Content-Length": str(len(head))}
            ) as web:
                over_http = all(
                    web.post(
                        f"https://{server.http}/v2/models/probe/infer", content=head.encode() + bytes(4 * 10**5)
                    ).is_success
                    for _ in range(2)
                )
        except httpx.TransportError:
            over_http = False
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *pems)
        with grpc.secure_channel(server.grpc, credentials, [("grpc.enable_http_proxy", 0)]) as opened:
            try:
                live = (
                    service_pb2_grpc.GRPCInferenceServiceStub(opened)
                    .ServerLive(service_pb2.ServerLiveRequest(), timeout=60)
                    .live
                )
            except grpc.RpcError:
                live = False
        return {over_http, live}

    with ServerProcess(repository, *flags, "--hosting=thread", *MODES[mode]) as server:
        assert reaches(authority.issue_cert("client.example")) == {True}
        assert reaches(None) == reaches(stranger.issue_cert("client.example")) == {not mutual}
        with client(server) as web, pytest.raises(httpx.TransportError):
            web.get("/v2/health/live")
        if not mutual:
            older = ssl.create_default_context()
            authority.configure_trust(older)
            older.maximum_version = ssl.TLSVersion.TLSv1_2
            older.set_alpn_protocols(["h2"])
            with Wire(server.grpc, older) as wire:
                assert wire.socket.version() == "TLSv1.2"
            older.set_ciphers("ECDHE-ECDSA-AES128-SHA256")  # HTTP/2 prohibits it.
            with pytest.raises((ssl.SSLError, ConnectionError)):
                Wire(server.grpc, older)
