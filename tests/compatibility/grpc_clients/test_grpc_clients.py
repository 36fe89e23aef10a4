"""The real server's direct transport, as clients on other HTTP/2 stacks meet it."""

import base64
import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import trustme
from support.programs import program
from support.triton import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc

import despina.schema
from benchmarks import perf_analyzer
from benchmarks.baseline import cache_folder
from despina.testing import ServerProcess, write_model

HERE = Path(__file__).parent
SERVICE = "inference.GRPCInferenceService"
CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""
MODEL = """import time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        {}
        inputs = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]) for x in inputs]
"""
OPTIONS = [("grpc.max_receive_message_length", -1)]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder, "echo", CONFIG, {"1/model.py": MODEL.format("pass")})
    write_model(folder, "slow", CONFIG, {"1/model.py": MODEL.format("print('slow began', flush=True); time.sleep(2)")})
    return folder


@contextlib.contextmanager
def serve(repository, *flags):
    with ServerProcess(repository, "--grpc-transport=direct", *flags) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository, "--grpc-infer-response-compression-level=low") as server:
        yield server


def infer_request(size, model="echo"):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [size]}]
    content = np.arange(size, dtype=np.float32).tobytes()
    return service_pb2.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=[content])


def exercise(channel):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    requests = [infer_request(size) for size in (16, 150_528, 1, 2_000_000, *range(1, 50))]
    expected = [request.raw_input_contents for request in requests]
    for compression in (None, grpc.Compression.Gzip):
        calls = [stub.ModelInfer.future(request, timeout=200, compression=compression) for request in requests]
        assert [call.result().raw_output_contents for call in calls] == expected
    responses = stub.ModelStreamInfer(iter(requests), timeout=200)
    assert [response.infer_response.raw_output_contents for response in responses] == expected
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(infer_request(1, "nöne"), timeout=200)
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    assert "nöne" in caught.value.details()


def inferences(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        return client.get_inference_statistics("echo").model_stats[0].inference_count


def run(*command, check=True, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_grpcio(server):
    with grpc.insecure_channel(server.grpc, OPTIONS) as channel:
        exercise(channel)


def grpcurl(server, *words, data=None, flags=("-plaintext",), check=True):
    data_flags = () if data is None else ("-d", "@")
    command = [program("grpcurl"), *flags, "-max-time=200", "-max-msg-sz=100000000", *data_flags, server.grpc, *words]
    return run(*command, input=data, check=check)


def test_grpcurl_finds_the_services_by_reflection(server):
    assert {SERVICE, "grpc.health.v1.Health"} <= set(grpcurl(server, "list").split())
    assert "rpc ModelStreamInfer" in grpcurl(server, "describe", SERVICE)
    assert json.loads(grpcurl(server, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}


@pytest.mark.parametrize(("method", "sizes"), [("ModelInfer", [1_500_000]), ("ModelStreamInfer", [1, 150_528, 16] * 5)])
def test_grpcurl_infers(server, method, sizes):
    contents = [base64.b64encode(infer_request(size).raw_input_contents[0]).decode() for size in sizes]
    requests = [
        {"model_name": "echo", "inputs": [{"name": "x", "datatype": "FP32", "shape": [size]}]}
        | {"raw_input_contents": [content]}
        for size, content in zip(sizes, contents, strict=True)
    ]
    output = grpcurl(server, f"{SERVICE}/{method}", data="\n".join(map(json.dumps, requests)))
    assert re.findall(r'"rawOutputContents": \[\s*"(.*)"', output) == contents


def test_grpcurl_shows_an_error(server):
    output = grpcurl(server, f"{SERVICE}/ModelMetadata", data='{"name": "nöne"}', check=False)
    assert "Code: NotFound" in output
    assert "nöne" in output


def node_modules():
    manifest = (HERE / "package.json").read_bytes()
    home = cache_folder() / f"npm-{hashlib.sha256(manifest).hexdigest()[:12]}"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "finished").exists():
            shutil.copy(HERE / "package.json", home)
            npm = program("npm")
            path = f"{npm.parent}{os.pathsep}{os.environ['PATH']}"
            run(
                npm, "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=home, env=os.environ | {"PATH": path}
            )
            (home / "finished").touch()
    return home / "node_modules"


def test_grpc_js(server):
    proto = Path(despina.schema.__file__).with_name("grpc_service.proto")
    environment = os.environ | {"NODE_PATH": str(node_modules())}
    assert "all answers were right" in run(program("node"), HERE / "client.js", server.grpc, proto, env=environment)


@pytest.mark.parametrize(
    ("size", "count", "flags"),
    [
        (16, 2000, ["-c8"]),
        (16, 2000, ["-c1", "-m200", "--header-table-size=0"]),
        (150_528, 64, ["-c2", "-m4"]),
        (150_528, 8, ["-c1", "-m4", "--window-bits=12", "--connection-window-bits=16"]),
    ],
)
def test_h2load(server, tmp_path, size, count, flags):
    message = infer_request(size).SerializeToString()
    (body := tmp_path / "body").write_bytes(struct.pack(">BI", 0, len(message)) + message)
    before = inferences(server)
    headers = ["-Hcontent-type: application/grpc", "-Hte: trailers"]
    url = f"http://{server.grpc}/{SERVICE}/ModelInfer"
    output = run(program("h2load"), f"-n{count}", f"-d{body}", *flags, *headers, url)
    assert f"{count} succeeded, 0 failed" in output
    assert int(re.search(r"\((\d+)\) data", output)[1]) > count * size * 4
    assert inferences(server) - before == count


@pytest.mark.parametrize("flags", [["--shape=x:16"], ["--shape=x:16", "--streaming"], ["--shape=x:150528", "--async"]])
def test_perf_analyzer(server, flags):
    before = inferences(server)
    command = [perf_analyzer.install(), "-m", "echo", "-i", "grpc", "-u", server.grpc, "--concurrency-range=4"]
    output = run(*command, "--request-count=100", *flags)
    assert "Request count: 100" in output
    assert inferences(server) - before >= 100


@contextlib.contextmanager
def nginx(folder, upstream, keepalive):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    temporary = " ".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    # As root it would look up `nobody`, which is not a group everywhere.
    user = "user root root;" if os.getuid() == 0 else ""
    (config := folder / "nginx.conf").write_text(f"""
        {user} daemon off; master_process off; pid {folder}/pid; error_log {folder}/log warn;
        events {{}}
        http {{
            access_log off; client_max_body_size 0; {temporary}
            upstream despina {{ server {upstream}; {keepalive} }}
            server {{ listen 127.0.0.1:{address[1]} http2; location / {{ grpc_pass grpc://despina; }} }}
        }}
    """)

    def listening():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as client:
            return client.connect_ex(address) == 0

    with subprocess.Popen([program("nginx"), "-p", folder, "-e", folder / "log", "-c", config]) as process:
        try:
            wait_until(listening)
            yield f"127.0.0.1:{address[1]}"
        finally:
            process.terminate()
    assert "upstream" not in (folder / "log").read_text()


@pytest.mark.parametrize("keepalive", ["", "keepalive 8;"])
def test_nginx_as_a_proxy(server, tmp_path, keepalive):
    with nginx(tmp_path, server.grpc, keepalive) as address, grpc.insecure_channel(address, OPTIONS) as channel:
        exercise(channel)


@pytest.mark.parametrize("mutual", [False, True], ids=["tls", "mutual tls"])
def test_tls(repository, tmp_path, mutual):
    authority = trustme.CA()
    ours, theirs, stranger = authority.issue_cert("127.0.0.1"), authority.issue_cert("a"), trustme.CA().issue_cert("a")
    files = {
        "server-cert": ours.cert_chain_pems[0],
        "server-key": ours.private_key_pem,
        "root-cert": authority.cert_pem,
    }
    files |= {"cert": theirs.cert_chain_pems[0], "key": theirs.private_key_pem}
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    flags = [f"--grpc-{name}={tmp_path / name}" for name in list(files)[: 2 + mutual]]

    def channel(identity):
        pems = (identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes()) if identity else ()
        return grpc.secure_channel(
            server.grpc, grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *pems), OPTIONS
        )

    with serve(repository, f"--grpc-use-ssl{'-mutual' * mutual}=true", *flags) as server:
        for refused in [grpc.insecure_channel(server.grpc), *([channel(None), channel(stranger)] if mutual else [])]:
            with refused, pytest.raises(grpc.RpcError) as caught:
                service_pb2_grpc.GRPCInferenceServiceStub(refused).ServerLive(service_pb2.ServerLiveRequest())
            assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        with channel(theirs if mutual else None) as accepted:
            exercise(accepted)
        go = [
            f"-cacert={tmp_path / 'root-cert'}",
            *(f"-{name}={tmp_path / name}" for name in ("cert", "key") if mutual),
        ]
        assert "SERVING" in grpcurl(server, "grpc.health.v1.Health/Check", flags=go)


def test_connection_age_and_shutdown_lose_no_call(repository):
    with (
        serve(repository, "--grpc-max-connection-age=300") as server,
        grpc.insecure_channel(server.grpc, OPTIONS) as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        states, request = [], infer_request(16)
        channel.subscribe(states.append)
        deadline = time.monotonic() + 120
        while states.count(grpc.ChannelConnectivity.READY) < 3:
            assert time.monotonic() < deadline
            assert stub.ModelInfer(request).raw_output_contents == request.raw_input_contents
            time.sleep(0.05)
        request = infer_request(2_000_000, "slow")
        call = stub.ModelInfer.future(request)
        server.wait_for_log("slow began")
        assert server.stop(signal.SIGTERM) == 0
        assert call.result().raw_output_contents == request.raw_input_contents
