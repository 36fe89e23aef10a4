"""What is read and set without running a model: health, metadata, configs, and the trace and log settings."""

import pytest
from compatibility.side_by_side import differences as known
from compatibility.side_by_side.asking import Call, Http, RawCall, flat, get, infer, post, typed
from compatibility.side_by_side.models import LOADED


def test_health(both):
    for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/add/ready", "/v2/models/add/versions/1/ready"):
        both(get(path), 200)
    for model in ("nothing", "add/versions/2", "spare"):
        both(get(f"/v2/models/{model}/ready"), 400)
    both(Call("ServerLive"), "OK")
    both(Call("ServerReady"), "OK")
    for name, version in (("add", ""), ("add", "1"), ("add", "2"), ("nothing", ""), ("", "")):
        both(Call("ModelReady", name=name, version=version), "OK")
    both(Call("ModelReady", name="add", version="one"), "INVALID_ARGUMENT")
    both(RawCall("/grpc.health.v1.Health/Check"), "OK")


def test_server_metadata(both):
    both(flat(get("/v2")), 200, known.OWN_VERSION)
    both(flat(Call("ServerMetadata")), "OK", known.OWN_VERSION)


@pytest.mark.parametrize("model", [*LOADED, "pipeline"])
def test_model_metadata_and_config(both, model):
    both(get(f"/v2/models/{model}"), 200)
    differs = {"controls": known.WHOLE_FLOATS, "total": known.QUOTED_DIMS, "pipeline": known.ENSEMBLE_JSON}.get(model)
    both(flat(get(f"/v2/models/{model}/config")), 200, differs)
    both(Call("ModelMetadata", name=model), "OK")
    both(flat(Call("ModelConfig", name=model)), "OK", known.ENSEMBLE_MESSAGE if model == "pipeline" else None)


@pytest.mark.parametrize(("suffix", "method"), [("", "ModelMetadata"), ("/config", "ModelConfig")])
def test_models_and_versions(both, suffix, method):
    for version in ("1", "3", "01"):
        both(get(f"/v2/models/add/versions/{version}{suffix}"), 200)
        both(Call(method, name="add", version=version), "OK")
    for model in ("nothing", "spare", "ADD", "add/versions/2", "caf%C3%A9"):
        both(get(f"/v2/models/{model}{suffix}"), 404)
    both(get(f"/v2/models/add/versions/0{suffix}"), 404)
    both(get(f"/v2/models/add/versions/{2**64}{suffix}"), 400)
    both(get(f"/v2/models/add/versions/one{suffix}"), 404)
    both(get(f"/v2/models/%61dd{suffix}"), 200, known.ESCAPED_NAME)
    both(get(f"/v2/models/add{suffix}?unused=1"), 200)
    both(Call(method, name="nothing"), "NOT_FOUND")
    both(Call(method, name="add", version="2"), "NOT_FOUND")
    both(Call(method, name=""), "NOT_FOUND")
    both(Call(method, name="add", version="one"), "INVALID_ARGUMENT")
    both(Call(method, name="add", version="-1"), "OK", known.LATEST_VERSION)
    both(Call(method, name="add", version="0"), "NOT_FOUND")


def test_unknown_routes(both):
    for path in ("/v3", "/v2/nothing", "/v2/health", "/v2/models/add/nothing", "/v2/models/add/", "/v2/"):
        both(get(path), 404)
    both(get("/v2/models"), 404)
    both(get("/v1/nothing"), 404, known.OPENAI_PATH)
    both(Http("GET", "/nothing", port="metrics"), 404, known.METRICS_PATH)
    both(Http("POST", "/metrics", b"", port="metrics"), 405)
    both(RawCall("/inference.GRPCInferenceService/Nothing"), "UNIMPLEMENTED", known.worded("", "there is no method"))
    both(
        RawCall("/inference.GRPCInferenceService/ModelMetadata", b"\xff\xff"),
        "INVALID_ARGUMENT",
        known.mistake("Unable to parse request", "the message is not"),
    )


def test_wrong_methods(both):
    for path in ("", "/health/live", "/models/add", "/models/add/ready", "/models/add/config", "/models/add/stats"):
        both(post(f"/v2{path}"), 405)
    for path in ("infer", "generate", "generate_stream"):
        both(get(f"/v2/models/add/{path}"), 405)
    for path in ("repository/index", "repository/models/add/load", "systemsharedmemory/unregister"):
        both(get(f"/v2/{path}"), 405)
    both(post("/v2/systemsharedmemory/status"), 405)
    both(Http("PUT", "/v2/logging", b"{}"), 405)
    both(Http("DELETE", "/v2/trace/setting"), 405)
    both(Http("HEAD", "/v2/health/live"), 405)


def test_headers_that_differ_on_many_answers(both):
    both(infer("nothing"), 404, known.ERROR_TYPE)
    both(infer("probe", parameters={"fail": "UNAVAILABLE"}), 503, known.RETRY)
    both(get("/v2/models/add/infer"), 405, known.ALLOW)
    both(post("/v2/models/probe/generate", {}), 200, known.CHUNKS)
    both(post("/v2/models/probe/generate_stream", {}), 200, known.UNBUFFERED)


def test_log_settings(both):
    both(get("/v2/logging"), 200)
    both(post("/v2/logging", {"log_warning": False, "log_verbose_level": 0, "log_format": "ISO8601"}), 200)
    both(Call("LogSettings"), "OK")
    both(Call("LogSettings", settings=typed({"log_warning": True, "log_format": "default"})), "OK")
    both(Call("LogSettings", settings={"log_verbose_level": {"uint32_param": 0}}), "OK")
    both(post("/v2/logging", {}), 200)
    both(post("/v2/logging", {"log_info": None}), 200)
    both(post("/v2/logging", {"log_file": "elsewhere.log"}), 501)
    both(post("/v2/logging", {"log_format": "fancy"}), 400, known.LOG_FORMAT)
    both(post("/v2/logging", {"log_info": "yes"}), 400, known.mistake(known.WRONG_JSON, "log setting"))
    both(post("/v2/logging", {"log_verbose_level": -1}), 400, known.mistake(known.WRONG_JSON, "log setting"))
    both(post("/v2/logging", {"log_colour": True}), 400, known.unknown_option("the log has no option"))
    both(post("/v2/logging", b"{"), 400, known.MISTAKE)
    both(Call("LogSettings", settings=typed({"log_file": "elsewhere.log"})), "UNIMPLEMENTED")
    both(Call("LogSettings", settings=typed({"log_format": "fancy"})), "INVALID_ARGUMENT")
    both(
        Call("LogSettings", settings=typed({"log_info": "yes"})),
        "INVALID_ARGUMENT",
        known.worded("expect boolean", "log setting"),
    )
    both(
        Call("LogSettings", settings=typed({"log_colour": True})),
        "INVALID_ARGUMENT",
        known.unknown_option("the log has no option"),
    )
    both(get("/v2/logging"), 200)


def test_trace_settings(both):
    everywhere, own = "/v2/trace/setting", "/v2/models/add/trace/setting"
    both(get(everywhere), 200)
    both(post(own, {"trace_rate": "5", "trace_level": ["OFF"]}), 200)
    both(post(everywhere, {"trace_rate": "7", "trace_count": "9", "log_frequency": "2"}), 200)
    both(get(own), 200)
    both(get("/v2/models/add/versions/1/trace/setting"), 200, known.VERSION_IN_TRACE_PATH)
    both(Call("TraceSetting", model_name="add"), "OK")
    both(post(own, {"trace_rate": None}), 200)
    both(Call("TraceSetting", model_name="add", settings={"trace_count": {"value": ["3"]}}), "OK")
    both(Call("TraceSetting", model_name="add", settings={"trace_count": {}}), "OK")
    both(Call("TraceSetting"), "OK")
    both(get("/v2/models/nothing/trace/setting"), 400)
    both(Call("TraceSetting", model_name="nothing"), "INVALID_ARGUMENT")
    both(post(everywhere, {"trace_file": "elsewhere.json"}), 501)
    both(Call("TraceSetting", settings={"trace_file": {"value": ["elsewhere.json"]}}), "UNIMPLEMENTED")
    for key, value in (
        ("trace_level", ["TIMESTAMPS"]),
        ("trace_level", ["OFF", "TIMESTAMPS"]),
        ("trace_rate", "often"),
        ("trace_count", "-2"),
    ):
        both(post(everywhere, {key: value}), 400)
        values = value if isinstance(value, list) else [value]
        both(Call("TraceSetting", settings={key: {"value": values}}), "INVALID_ARGUMENT")
    loud = known.unknown_option("invalid trace level")
    both(post(everywhere, {"trace_level": ["LOUD"]}), 400, loud)
    both(Call("TraceSetting", settings={"trace_level": {"value": ["LOUD"]}}), "INVALID_ARGUMENT", loud)
    both(post(everywhere, {"trace_rate": 7}), 200, known.lenient_json(known.WRONG_JSON))
    both(post(everywhere, {"trace_colour": "red"}), 400, known.unknown_option("tracing has no option"))
    both(post(everywhere, b"{"), 400, known.MISTAKE)
    both(get(everywhere), 200)
