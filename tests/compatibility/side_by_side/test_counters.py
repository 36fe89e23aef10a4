"""Statistics and metrics, after the same requests."""

import re

from compatibility.side_by_side import differences as known
from compatibility.side_by_side.asking import Call, Http, get, infer, infer_call, metric_lines
from compatibility.side_by_side.models import A, B
from support.triton import wait_until

TWO_ROWS = [entry | {"shape": [2, 4], "data": entry["data"] * 2} for entry in (A, B)]
_FAMILY = "nv_(?!model_load_duration_secs)"  # Triton has that one only in later releases.
_TIMED = re.compile(r"_us(_sum)?{|_duration|_summary_per_model(_sum)?{")


def without_times(value):
    """Keeps whether a time is zero, but for `compute_input`."""
    if isinstance(value, dict):
        if "compute_input" in value:
            value = value | {"compute_input": value["compute_input"].get("count")}
        return {key: bool(it) if key in ("ns", "last_inference") else without_times(it) for key, it in value.items()}
    return [*map(without_times, value)] if isinstance(value, list) else value


def durations(body):
    return body["model_stats"][0]["inference_stats"]


def lines_of(model):
    """A model's lines of Triton's families, with each time left out."""

    def ask(server):
        wanted = re.compile(f'{_FAMILY}.*model="{model}"')
        lines = {key: value for key, value in metric_lines(server).items() if wanted.match(key)}
        return {"status": 200} | {key: "a time" if _TIMED.search(key) else value for key, value in lines.items()}

    return ask


def wait_for_counts(servers, model, requests):
    """Triton counts a request after it has answered."""

    def counted(server):
        counts = durations(get(f"/v2/models/{model}/stats")(server)["body"])
        return counts["success"]["count"] + counts["fail"]["count"] >= requests

    for server in servers:
        wait_until(lambda server=server: counted(server))


def compare_counts(both, model):
    both(get(f"/v2/models/{model}/stats"), 200, view=without_times)
    both(Call("ModelStatistics", name=model), "OK", view=without_times)
    both(lines_of(model), 200)


def test_counts_of_a_model(both, servers):
    compare_counts(both, "counted")
    both(infer("counted", A, B), 200)
    both(infer("counted", *TWO_ROWS), 200)
    both(infer_call("counted", *TWO_ROWS), "OK")
    wait_for_counts(servers, "counted", 3)
    compare_counts(both, "counted")
    statistics = get("/v2/models/counted/stats")
    both(statistics, 200, known.INPUT_TIME, view=lambda body: durations(body)["compute_input"]["ns"])
    both(infer("counted", A), 400)
    both(lines_of("counted"), 200, known.COUNTED_REFUSAL)
    both(infer("counted", A | {"data": [-1, 0, 0, 0]}, B), 400)
    wait_for_counts(servers, "counted", 4)
    both(
        statistics,
        200,
        known.COUNTED_ERROR,
        view=lambda body: {it: durations(body)[it]["count"] for it in ("success", "fail")},
    )


def test_counts_of_a_cached_model(both, servers):
    for inputs in ([A, B], [A, B], TWO_ROWS):
        both(infer("counted_cache", *inputs), 200)
    wait_for_counts(servers, "counted_cache", 3)
    compare_counts(both, "counted_cache")


def test_whose_statistics(both):
    def names(body):
        return [(entry["name"], entry["version"]) for entry in body["model_stats"]]

    for path in ("", "/add", "/add/versions/1"):
        both(get(f"/v2/models{path}/stats"), 200, view=names)
    for fields in ({}, {"name": "add"}, {"name": "add", "version": "3"}):
        both(Call("ModelStatistics", **fields), "OK", view=names)
    both(get("/v2/models/nothing/stats"), 400)
    both(get("/v2/models/add/versions/2/stats"), 400)
    both(Call("ModelStatistics", name="nothing"), "INVALID_ARGUMENT")
    both(Call("ModelStatistics", name="add", version="2"), "INVALID_ARGUMENT")
    both(
        Call("ModelStatistics", name="add", version="one"),
        "INVALID_ARGUMENT",
        known.worded("failed to get model version", "requested model version"),
    )


def test_the_metrics_page(both):
    def families(page):
        return sorted(re.findall(rf"(?m)^# TYPE ({_FAMILY}.*)", page.decode()))

    both(Http("GET", "/metrics", port="metrics"), 200, known.METRICS_TYPE, view=families)
