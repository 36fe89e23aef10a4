"""The metrics page of a real server, read by Prometheus's own tools and compared with real Triton's."""

import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.onnx_models import identity, onnx_file
from support.promtool import promtool
from support.triton import TritonProcess, wait_until
from support.watched import (
    PIPELINE,
    PYTHON,
    TENSORS,
    get,
    infer,
    infer_grpc,
    post,
    samples,
    scrape,
    stream,
    value,
    write_echo,
    write_family,
    write_stream,
)

from despina.testing import ServerProcess, write_model

CACHE = "--cache-config=local,size=1000000"
SUMMARIES = "--metrics-config=summary_latencies=true"
CACHED = "response_cache {enable: true}"
ODD = 'a "quoted"\\ value\nwith é'

OWN_METRICS = f"""
import triton_python_backend_utils as pb_utils

Family = pb_utils.MetricFamily

class TritonPythonModel:
    def initialize(self, args):
        kinds = Family.COUNTER, Family.GAUGE, Family.HISTOGRAM
        names = "own_rows_total", "own_level", "own_size"
        self.families = [Family(name=name, description={ODD!r}, kind=kind) for name, kind in zip(names, kinds)]
        self.rows = self.families[0].Metric(labels={{"note": {ODD!r}}})
        self.level = self.families[1].Metric(labels={{}})
        self.size = self.families[2].Metric(labels={{"unit": "x"}}, buckets=[1, 2.5, float("inf")])

    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        self.rows.increment(len(x))
        self.level.set(float("-inf"))
        for number in x.flat:
            self.size.observe(float(number))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)])]
"""

HEAVY = """
import subprocess, sys, time

class TritonPythonModel:
    def initialize(self, args):
        self.weights = b"w" * 100_000_000
        helper = "weights = b'w' * 100_000_000; print(flush=True); import sys; sys.stdin.read()"
        self.helper = subprocess.Popen([sys.executable, "-c", helper], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.helper.stdout.readline()
        time.sleep(0.2)

    def execute(self, requests):
        raise NotImplementedError
"""


def write_onnx(repository, name, config=""):
    write_model(repository, name, TENSORS + config, onnx_file(identity("FP32", [None, 2])))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_echo(repository, "batched", "dynamic_batching {}")
    write_echo(repository, "failing", "dynamic_batching {default_queue_policy {allow_timeout_override: true}}")
    write_echo(repository, "timed")
    write_onnx(repository, "cached", CACHED)
    write_onnx(repository, "busy", "dynamic_batching {}")
    write_onnx(repository, "reloaded")
    write_onnx(repository, 'od"d\\é', r'metric_tags {key: "note", value: "a \"quoted\"\\ value\nwith é"}')
    write_model(repository, "heavy", PYTHON, {"1/model.py": HEAVY})
    write_model(repository, "pipeline", TENSORS + PIPELINE.replace("echo", "busy"), {})
    for name, padding in (("lodger", 1 << 20), ("other_lodger", 3 << 20)):
        write_onnx(repository, name, 'parameters {key: "despina.hosting", value: {string_value: "shared"}}')
        (repository / name / "1/weights").write_bytes(bytes(padding))
    write_model(repository, "own", PYTHON, {"1/model.py": OWN_METRICS})
    write_stream(
        repository,
        """model_metrics {metric_control [{
          metric_identifier {family: "nv_inference_first_response_histogram_ms"}
          histogram_options {buckets: [0.001, 60000]}
        }]}""",
    )
    flags = (CACHE, SUMMARIES, "--metrics-config=histogram_latencies=true", "--model-control-mode=explicit")
    with ServerProcess(repository, *flags, "--load-model=*", "--max-shared-workers=1") as server:
        yield server


def buckets(page, name, model):
    return {float(sample.labels["le"]): sample.value for sample in samples(page, f"{name}_bucket", model=model)}


def test_every_line_of_triton_is_there(tmp_path):
    write_family(tmp_path)
    write_echo(tmp_path, "tagged", 'metric_tags {key: "team", value: "search"}')
    write_echo(tmp_path, "cached", CACHED)

    def lines(server):
        for model in ("tagged", "cached", "cached", "cached", "caller"):
            infer(server, model, [[1, 2], [3, 4], [5, 6]])
        infer_grpc(server, "pipeline")
        # Triton counts a request after it has answered it, and reads its gauges on a timer.
        wait_until(lambda: value(scrape(server), "nv_cache_num_lookups") == 3)
        wait_until(lambda: value(scrape(server), "nv_inference_request_success", model="echo") == 2)
        measured = re.compile(r"^(\w*(duration|summary(?!\w*_count)|cpu|pinned|util)\S*) \S+$")
        kept = (line for line in scrape(server).splitlines() if line.startswith(("nv_", "# TYPE nv_")))
        # Triton has this one only in later releases.
        return {measured.sub(r"\1", line) for line in kept if "nv_model_load_duration_secs" not in line}

    with TritonProcess(tmp_path, CACHE, SUMMARIES, "--metrics-interval-ms=100") as triton:
        expected = lines(triton)
    with ServerProcess(tmp_path, CACHE, SUMMARIES) as server:
        assert lines(server) == expected
    assert 'nv_inference_count{_team="search",model="tagged",version="1"} 3' in expected


def test_promtool_objects_only_to_the_names_that_triton_chose(server):
    infer(server, "own")
    stream(server, 1)
    check = [promtool(), "check", "metrics"]
    result = subprocess.run(check, input=scrape(server), capture_output=True, text=True)
    # 1 is a page that it cannot parse, and 3 is advice on style.
    assert result.returncode == 3, result.stderr
    assert [line for line in result.stderr.splitlines() if not line.startswith("nv_")] == []


def test_the_page_says_what_it_is(server):
    response = httpx.get(f"http://{server.metrics}/metrics")
    assert response.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert 0 <= value(response.text, "nv_cpu_utilization") <= 1
    assert 0 < value(response.text, "nv_cpu_memory_used_bytes") < value(response.text, "nv_cpu_memory_total_bytes")


def test_names_and_tags_stay_text(server):
    (sample,) = samples(scrape(server), "nv_inference_count", _note=ODD)
    assert sample.labels == {"_note": ODD, "model": 'od"d\\é', "version": "1"}


def test_a_queue_shows_as_pending_requests_then_as_one_batch(server, tmp_path):
    told, gate = tmp_path / "told", tmp_path / "gate"
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(infer, server, "batched", tell=str(told), gate=str(gate))]
        try:
            wait_until(told.exists)
            calls += [pool.submit(infer, server, "batched", [[1, 2]] * 2) for _ in range(3)]
            wait_until(lambda: value(scrape(server), "nv_inference_pending_request_count", model="batched") == 3)
        finally:
            gate.touch()
        for call in calls:
            call.result()
    page = scrape(server)
    assert value(page, "nv_inference_pending_request_count", model="batched") == 0
    assert buckets(page, "despina_batch_size", "batched") == {1: 1, 2: 1, 4: 1, 8: 2, math.inf: 2}
    assert value(page, "despina_batch_size_sum", model="batched") == 7
    assert sum(sample.value for sample in samples(page, "despina_batch_cuts_total", model="batched")) == 2
    waits = buckets(page, "despina_queue_duration_seconds", "batched")
    assert waits[0.0001] <= 1 and waits[math.inf] == 4


def test_histograms_summaries_counters_and_statistics_agree(server):
    for sleep_ms in (30, 30, 300):
        infer(server, "timed", sleep_ms=sleep_ms)
    page = scrape(server)
    (statistics,) = get(server, "/v2/models/timed/stats").json()["model_stats"]
    total = statistics["inference_stats"]["success"]["ns"]
    latencies = buckets(page, "despina_request_duration_seconds", "timed")
    assert (latencies[0.025], latencies[100]) == (0, 3) and latencies[0.25] <= 2
    assert value(page, "despina_request_duration_seconds_sum", model="timed") == total / 1e9
    assert value(page, "nv_inference_request_duration_us", model="timed") == total // 1000
    assert value(page, "nv_inference_request_summary_us_sum", model="timed") == total // 1000
    median, slowest = (
        value(page, "nv_inference_compute_infer_summary_us", model="timed", quantile=q) for q in ("0.5", "0.99")
    )
    assert 30_000 <= median <= slowest and 300_000 <= slowest <= total / 1000


def test_no_request_is_lost_between_scrapes(server):
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(infer, server, "busy") for _ in range(1200)]
        seen = [value(scrape(server), "despina_request_duration_seconds_count", model="busy") for _ in range(3)]
        for call in calls:
            call.result()
    page = scrape(server)
    assert seen == sorted(seen)
    for name in ("nv_inference_request_success", "despina_queue_duration_seconds_count", "despina_batch_size_sum"):
        assert value(page, name, model="busy") == 1200


def test_failures_are_counted_by_reason_and_restarts_too(server, tmp_path):
    def count(reason):
        return value(scrape(server), "nv_inference_request_failure", model="failing", reason=reason)

    infer(server, "failing", [[1, 2, 3]], status=400)
    infer(server, "failing", fail="no", status=500)
    told, gate = tmp_path / "told", tmp_path / "gate"
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(infer, server, "failing", tell=str(told), gate=str(gate))
        try:
            wait_until(told.exists)
            infer(server, "failing", timeout=1000, status=503)
            with pytest.raises(Exception, match="DEADLINE_EXCEEDED"):
                infer_grpc(server, "failing", client_timeout=3)
            wait_until(lambda: count("CANCELED"))
        finally:
            gate.touch()
        held.result()
    assert [count(reason) for reason in ("OTHER", "BACKEND", "REJECTED", "CANCELED")] == [1, 1, 1, 1]
    assert value(scrape(server), "despina_worker_restarts_total", model="failing") == 0
    infer(server, "failing", exit=True, status=500)
    infer(server, "failing")
    assert value(scrape(server), "despina_worker_restarts_total", model="failing") == 1


def test_cache_hits_do_not_grow_without_bound_or_count_as_inferences(server):
    for _ in range(600):
        infer(server, "cached")
    page = scrape(server)
    expected = {
        "nv_inference_request_success": 600,
        "nv_inference_count": 1,
        "nv_cache_num_hits_per_model": 599,
        "nv_cache_hit_summary_per_model_count": 599,
        "nv_cache_miss_summary_per_model_count": 1,
    }
    assert {name: value(page, name, model="cached") for name in expected} == expected
    assert value(page, "nv_cache_num_entries") == 1


def test_only_the_first_response_of_a_stream_is_timed_in_the_configs_buckets(server):
    name = "nv_inference_first_response_histogram_ms"
    before = buckets(scrape(server), name, "stream")[math.inf]
    stream(server, 5)
    assert buckets(scrape(server), name, "stream") == {0.001: 0, 60000: before + 1, math.inf: before + 1}
    assert "metric_control" not in server.log


@pytest.mark.parametrize("model", ["busy", "pipeline"])
def test_a_model_that_answers_once_has_the_first_response_histogram_too(server, model):
    name = "nv_inference_first_response_histogram_ms"
    before = buckets(scrape(server), name, model)
    infer(server, model)
    assert list(before) == [100, 500, 2000, 5000, math.inf]
    assert buckets(scrape(server), name, model)[math.inf] == before[math.inf] + 1


def test_a_load_is_timed_unless_it_is_an_ensembles(server):
    page = scrape(server)
    assert 0.2 < value(page, "nv_model_load_duration_secs", model="heavy", version="1") < 600
    assert samples(page, "nv_model_load_duration_secs", model="pipeline") == []


def test_a_models_memory_is_that_of_its_workers_or_a_share_of_one_or_its_files(server):
    page, name = scrape(server), "despina_model_memory_bytes"
    light, heavy = (value(page, name, model=model, basis="workers") for model in ("timed", "heavy"))
    assert 180e6 < heavy - light < 260e6
    small, large = (value(page, name, model=model, basis="shared_worker") for model in ("lodger", "other_lodger"))
    assert small > 1 << 20 and large == pytest.approx(3 * small, rel=0.01)
    assert value(page, name, model="busy", basis="files") == len(identity("FP32", [None, 2]))
    assert samples(page, name, model="pipeline") == []


def test_a_models_own_metrics_come_and_go_with_it(server):
    post(server, "/v2/repository/models/own/unload").raise_for_status()
    wait_until(lambda: "own" not in re.findall(r'model="(\w+)"', page := scrape(server)) and "own_" not in page)
    post(server, "/v2/repository/models/own/load").raise_for_status()
    infer(server, "own", [[0.5, 1], [2.5, 7]])
    wait_until(lambda: value(scrape(server), "own_size_count") == 4)
    page = scrape(server)
    assert value(page, "own_rows_total", note=ODD) == 2
    assert {
        "own_level -Inf",
        'own_size_bucket{unit="x",le="1"} 2',
        'own_size_bucket{unit="x",le="2.5"} 3',
        'own_size_bucket{unit="x",le="+Inf"} 4',
        'own_size_sum{unit="x"} 11',
    } <= set(page.splitlines())
    assert page.count('own_size_bucket{unit="x",le="+Inf"}') == 1


def test_counters_outlast_a_reload(server):
    infer(server, "reloaded")
    config = '{"backend": "onnxruntime", "max_batch_size": 4}'
    post(server, "/v2/repository/models/reloaded/load", {"parameters": {"config": config}}).raise_for_status()
    infer(server, "reloaded")
    page = scrape(server)
    assert value(page, "nv_inference_request_summary_us_count", model="reloaded") == 2
    assert buckets(page, "despina_batch_size", "reloaded") == {1: 2, 2: 2, 4: 2, math.inf: 2}


def test_options_take_series_away(tmp_path):
    write_onnx(tmp_path, "plain")
    options = ("counter_latencies=false", "histograms=false", "summary_latencies=true", "summary_quantiles=0.25:0.01")
    with ServerProcess(tmp_path, "--allow-cpu-metrics=false", *(f"--metrics-config={o}" for o in options)) as server:
        page = scrape(server)
    assert not re.search("_duration_us|_bucket|nv_cpu|model_memory", page)
    assert re.findall(r"nv_inference_queue_summary_us\{.*", page) == [
        'nv_inference_queue_summary_us{model="plain",version="1",quantile="0.25"} NaN'
    ]


def test_by_default_there_are_histograms_and_no_summaries_and_refusals_are_counted(tmp_path):
    told, gate = tmp_path / "told", tmp_path / "gate"
    with ServerProcess(write_echo(tmp_path / "models"), "--max-pending-requests=1") as server:
        with ThreadPoolExecutor(1) as pool:
            held = pool.submit(infer, server, "echo", tell=str(told), gate=str(gate))
            try:
                wait_until(told.exists)
                infer(server, "echo", status=503)
            finally:
                gate.touch()
            held.result()
        wait_until(lambda: value(scrape(server), "despina_requests_refused_total", protocol="http", reason="overload"))
        page = scrape(server)
    assert "summary" not in page and "first_response" not in page
    assert value(page, "despina_request_duration_seconds_count") == 1
    assert sum(sample.value for sample in samples(page, "despina_requests_refused_total")) == 1
