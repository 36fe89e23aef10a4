"""`despina perf`, against Triton and Despina. Times are checked only against what a model's sleep makes certain."""

import array
import csv
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest

from despina.schema import SERVICE, message_class
from despina_predict.model import Model
from despina_tools.client.endpoint import Endpoint
from despina_tools.client.remote import connect
from despina_tools.load.generator import Level, Window
from despina_tools.load.workload import Workload
from despina_tools.perf.measure import Measurement, Method, is_stable
from despina_tools.perf.results import result_of


@pytest.fixture
def perf(run, tmp_path):
    def perf(*arguments, status=0):
        result = run("perf", *arguments, "--json", tmp_path / "figures.json")
        assert result.status == status, result
        return json.loads((tmp_path / "figures.json").read_text())["results"]

    return perf


def inferences(url, model):
    with connect(Endpoint.parse(url)) as remote:
        return remote.statistics(model)[0]["inference_count"]


def test_the_server_computes_exactly_what_is_counted(perf, url):
    before = inferences(url, "double")
    results = perf("-m", "double", "-u", url, "-b", 2, "--concurrency-range=1:7:6", "--request-count=50")
    assert [(each["concurrency"], each["requests"]) for each in results] == [(1, 50), (7, 50)]
    assert results[0]["inferences_per_second"] == pytest.approx(100 / results[0]["seconds"])
    assert results[0]["server"]["mean_batch_size"] == 2
    # One request goes first, to find a fault before the load does.
    assert inferences(url, "double") - before == 2 * 101


def test_large_tensors_pass_flow_control(perf, url):
    (result,) = perf("-m", "echo", "-u", url, "--shape=x:1500000", "--concurrency-range=3", "--request-count=6")
    assert result["requests"] == 6


def test_an_open_loop_counts_from_the_scheduled_start(perf, url):
    # The 20 requests are due within 0.1 s, and the model takes 20 ms over each in turn.
    (result,) = perf("-m", "pipeline", "-u", url, "--request-rate-range=200", "--request-count=20")
    assert result["latency_ms"]["p99"] >= 20 * 20 - 100
    assert result["steps"]["animals"]["compute_infer_ms"] >= 20 and result["steps"]["double"]["requests"] >= 19


def test_streams(perf, url, tmp_path):
    (tmp_path / "text.json").write_text('{"data": [{"text": ["a b c d"]}]}')
    (result,) = perf("-m", "words", "-u", url, "--input-data", tmp_path / "text.json", "--request-count=5")
    assert result["responses_per_second"] * result["seconds"] == pytest.approx(20)
    assert 30 <= result["first_response_ms"]["p50"] <= result["latency_ms"]["p50"]
    whole = result["first_response_ms"]["mean"] + 3 * result["response_gap_ms"]["mean"]
    assert 60 <= whole <= result["latency_ms"]["mean"]


@pytest.mark.parametrize("load", ["--concurrency-range=5", "--request-rate-range=300"])
def test_sequences_are_ended_even_when_they_outnumber_the_slots(run, perf, url, load):
    (result,) = perf("-m", "total", "-u", url, load, "--sequence-length=4", "-p", 50, "-r", 3)
    assert result["sequences_per_second"] > 0
    # The model has two slots, and would hold a sequence that was left open for ten minutes.
    assert perf("-m", "total", "-u", url, "--concurrency-range=2", "--request-count=2", "--timeout=1m")


def test_failures_are_counted_and_fail_the_run(perf, url, tmp_path):
    (tmp_path / "text.csv").write_text("text\nfine\nfail\n")
    for extra in ([], ["--streaming"]):
        flags = ("-m", "shout", "-u", url, "--input-data", tmp_path / "text.csv", "--request-count=10", *extra)
        (result,) = perf(*flags, status=1)
        assert result["requests"] == sum(result["failures"].values()) == 5
        assert "asked to fail" in result["warnings"][0]


def test_csv_has_perf_analyzers_columns(run, despina, tmp_path):
    flags = ("--concurrency-range=1:0", "-l", 10, "--percentile=75", "--request-count=4", "-f", tmp_path / "out.csv")
    result = run("perf", "-m", "animals", "-u", despina.http, *flags)
    assert "p75 ms" in result.out
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert row["Concurrency"] == "1" and 20_000 <= int(row["Server Compute Infer"]) <= int(row["Avg latency"])


def test_the_clients_own_lateness_is_measured(perf, despina):
    (result,) = perf("-m", "double", "-u", f"grpc://{despina.grpc}", "--request-rate-range=1e7", "--request-count=900")
    assert result["send_delay_ms"]["p99"] > 0.3


@pytest.mark.parametrize(("cpu", "delay", "warned"), [(0.3, 0.1, False), (0.95, 0.1, True), (0.3, 4, True)])
def test_a_busy_or_late_client_is_warned_of(cpu, delay, warned):
    times = {"latencies": array.array("q", [5_000_000] * 100), "delays": array.array("q", [int(delay * 1e6)] * 100)}
    measured = Measurement(Level(rate=100), Window(10**9, int(cpu * 1e9), **times), True, False, {}, {}, {})
    workload = Workload(Endpoint.parse("127.0.0.1"), Model("m", "", {}, {}), [])
    warnings = result_of(measured, workload, Method(), 1)["warnings"]
    assert [warning.startswith("the client is the bottleneck") for warning in warnings] == [True] * warned


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-m", "echo"], "--shape x:16"),
        (["-m", "double", "-b", "9"], "has max_batch_size 8"),
        (["-m", "double", "--shape=x:1,4"], "leave out the batch dimension"),
        (["-m", "double", "--concurrency-range=4:2"], "END not below START"),
        (["-m", "double", "--concurrency-range=5000"], "from 0 to 4,096"),
        (["-m", "echo", "--shape=x:999999999"], "more than 2048 MiB"),
        (["-m", "double", "-f", "no/such/folder.csv"], "does not exist"),
    ],
)
def test_mistakes_are_named(run, despina, flags, message):
    result = run("perf", "-u", despina.http, *flags)
    assert result.status == 1 and message in result.err


def test_stability_needs_three_windows_that_agree():
    def windows(*pairs):
        return [Window(10**9, latencies=array.array("q", [latency] * count)) for count, latency in pairs]

    assert is_stable(windows((50, 9), (100, 100), (105, 104), (98, 97)), Method())
    assert not is_stable(windows((100, 100), (100, 100)), Method())
    assert not is_stable(windows((100, 100), (100, 100), (115, 100)), Method())
    assert not is_stable(windows((100, 100), (100, 100), (100, 115)), Method())


METADATA = {"name": "m", "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2]}]}


def test_a_bare_kserve_server_over_http(run, perf):
    """It has no config, no statistics, no binary tensors and no keep-alive, and in the end it stops answering."""
    bodies, release = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200 if self.path == "/v2/models/m" else 404, METADATA)

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            release.wait(60) if len(bodies) > 12 else self.answer(200, {"outputs": []})

        def answer(self, status, document):
            self.send_response(status)
            self.send_header("content-length", str(len(body := json.dumps(document).encode())))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            flags = ("-m", "m", "-u", f"127.0.0.1:{server.server_port}", "--input-tensor-format=json")
            (result,) = perf(*flags, "--input-data=zero", "--request-count=10")
            assert (result["requests"], result["server"]) == (10, None)
            assert bodies[-1]["inputs"][0]["data"] == [0, 0]
            assert "has answered none of 1 requests for 3 s" in run("perf", *flags, "--timeout=3s").err
        finally:
            release.set()
            server.shutdown()


def test_a_grpc_server_that_limits_streams_and_retires_connections(perf):
    peers = []

    def infer(request, context):
        peers.append(context.peer())
        time.sleep(0.01)
        return b""

    methods = {
        "ModelInfer": infer,
        "ModelMetadata": lambda *_: message_class("ModelMetadataResponse")(**METADATA).SerializeToString(),
    }
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    options = [("grpc.max_concurrent_streams", 2), ("grpc.max_connection_age_ms", 200)]
    server = grpc.server(
        ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)], options=options
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        (result,) = perf("-m", "m", "-u", f"grpc://127.0.0.1:{port}", "--concurrency-range=5", "--request-count=400")
    finally:
        server.stop(0)
    assert result["requests"] == len(peers) - 1 == 400
    assert len(set(peers)) > 4


def test_a_sequence_length_for_a_stateless_model_is_not_dropped_in_silence(run, url):
    result = run("perf", "-m", "double", "-u", url, "--sequence-length=4", "--request-count=5")
    assert result.status == 0 and "--sequence-length has no effect: 'double' keeps no state" in result.err
