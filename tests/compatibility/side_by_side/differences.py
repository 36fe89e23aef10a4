"""The allowed differences. Each names its row in docs/from-triton/triton.md, and says what each server answers."""

import re

from compatibility.side_by_side.harness import Differs

import despina

REFUSED = (400, "INVALID_ARGUMENT")
INTERNAL = (500, "INTERNAL")
FINE = (200, "OK")


def anything(value):
    return True


def opening(words):
    return re.compile(r"\A(\[request id: .*?\] )?" + re.escape(words))


def holding(*texts):
    """A value whose printed form has all of these."""
    return lambda value: all(text in repr(value) for text in texts)


def lacking(text):
    return lambda value: text not in repr(value)


def _answer(statuses, words=None, **more):
    return {"status": statuses.__contains__} | ({} if words is None else {"error": opening(words)}) | more


def _success(**more):
    """Against a refusal, whose type is another."""
    return _answer(FINE, **{"content-type": anything, **more})


def accepted(row, statuses, words):
    """Triton refuses what Despina serves."""
    return Differs(row, _answer(statuses, words), _success())


def refused(row, words, **triton):
    """Despina refuses what Triton serves."""
    return Differs(row, _success(**triton), _answer(REFUSED, words))


def other_status(row, theirs, ours):
    """The words are the same."""
    return Differs(row, _answer(theirs), _answer(ours))


def other(row, key, theirs, ours):
    return Differs(row, {key: theirs}, {key: ours})


def _parts(row, values):
    """`values` has each server's value at some paths of `flat(answer)`. The answers are the same elsewhere."""
    return Differs(row, *({path: pair[side] for path, pair in values.items()} for side in (0, 1)))


# Headers that differ on many answers. They are set aside there, and test_routes.py shows that each still differs.

ERROR_TYPE = Differs(
    "The `Content-Type` of an error",
    {"content-type": re.compile("^text/plain$")},
    {"content-type": "application/json", "status": lambda status: status >= 400},
)
CHUNKS = other("The length of a `generate` response", "transfer-encoding", "chunked", None)
RETRY = other("`Retry-After` and `Allow`", "retry-after", None, "1")
ALLOW = other("`Retry-After` and `Allow`", "allow", None, re.compile(r"^(GET|POST|GET, POST)$"))
UNBUFFERED = Differs(
    "The headers of `generate_stream`",
    {"cache-control": None, "x-accel-buffering": None},
    {"cache-control": "no-cache", "x-accel-buffering": "no"},
)
HEADERS = (ERROR_TYPE, CHUNKS, RETRY, ALLOW, UNBUFFERED)

CODINGS_OFFERED = other("An unknown `Content-Encoding`", "accept-encoding", "gzip, deflate", None)
SMALL_RESPONSE = other("A response under 1 KiB", "content-encoding", "gzip", None)
EMPTY_BINARY = Differs(
    "Binary outputs that are all empty",
    {"content-type": "application/json", "binary": None},
    {"content-type": "application/octet-stream", "binary": b""},
)
METRICS_TYPE = other(
    "The `Content-Type` of the metrics", "content-type", "text/plain; charset", "text/plain; version=0.0.4; charset"
)

# Errors


def mistake(theirs=None, ours=None):
    """The words are given only if they differ."""
    return Differs("A client's mistake", _answer(INTERNAL, theirs), _answer(REFUSED, ours))


def worded(theirs, ours):
    return other("The words for a malformed request", "error", opening(theirs) if theirs else "", opening(ours))


MISTAKE = mistake()
UNPARSABLE = "failed to parse the request JSON buffer"
WRONG_JSON = "attempt to access JSON"
MISSHAPEN = mistake("Unable to parse '", UNPARSABLE)
SIZE_MISMATCH = "input byte size mismatch"
TOO_FEW_STRINGS = worded("expected 9 string elements", SIZE_MISMATCH)
WRONG_PARAMETER = worded("invalid value", "Unable to parse '")
LOG_FORMAT = other_status("A client's mistake", (503,), REFUSED)
CUT_SHORT = mistake(UNPARSABLE, "failed to decompress")
NO_DRIVER = Differs(
    "A CUDA region on a machine with no driver",
    _answer(REFUSED, ""),
    _answer((501, "UNIMPLEMENTED"), "CUDA shared memory is not available"),
)
UNLOADED_VERSION = other_status("A request for a version that was unloaded", (503,), (404,))
METRICS_PATH = Differs("Another path on the metrics port", _success(body=b""), _answer((404,), "Not Found"))
OPENAI_PATH = other("An error under `/v1`", "error", "Not Found", {"message": "Not Found"})

# What Despina refuses


def unknown_option(words):
    return refused("An unknown key or level in settings, or a faulty parameter of an unload", words)


WRAPPED = Differs("A value that does not fit its type", _success(), _answer(REFUSED, error=re.compile("' holds ")))
NOT_UTF8 = refused("A BYTES output that is not UTF-8, as JSON", "output 'BYTES' holds", body=holding(r"\xff"))
SURPLUS_RAW = refused("More `raw_input_contents` than inputs", "raw_input_contents has 3")
REPEATED_KEY = refused("A parameter that `generate` is given twice", "key 'word' already exists in request")
RESERVED_KEY = refused("A `triton_*` key in `generate`", "parameter keys starting with 'triton_'")

# What Despina accepts


def lenient_json(words):
    return accepted("JSON in UTF-16; `null` for an optional member; a number for a trace setting", INTERNAL, words)


def wide_parameter(key):
    return accepted("A parameter of 2^63 or more", REFUSED, f"invalid value type for '{key}'")


HALF_IN_JSON = Differs(
    "FP16 and BF16 in JSON", _answer(REFUSED, error=re.compile("16 data via JSON is not supported")), _success()
)
MORE_CLASSES = accepted("Classification of BOOL, FP16 and BF16", REFUSED, "class result not available")
ROUNDED_PARAMETER = other("A parameter of 2^63 or more", "body", holding("9.223372036854776e+18"), holding(str(2**63)))
STREAM_KEY_IN_HTTP = accepted("A parameter of the other protocol", REFUSED, "parameter keys starting with 'triton_'")
BINARY_KEY_IN_GRPC = other(
    "A parameter of the other protocol", "body", holding("binary_data_output"), lacking("binary_data_output")
)
LATEST_VERSION = accepted("Version `-1` over gRPC", REFUSED, "invalid model version")
ESCAPED_NAME = accepted("A percent-encoded model name", (404,), "Request for unknown model: '%61dd'")
VERSION_IN_TRACE_PATH = accepted("A version in a model's trace route", (404,), "Not Found")
SECOND_REGION = accepted("Two regions on one key; a region's offset inside a page", INTERNAL, "Invalid shared memory")
ODD_OFFSET = accepted("Two regions on one key; a region's offset inside a page", REFUSED, "failed to register")
NESTED_LISTS = accepted("Nested lists in `generate`", INTERNAL, "Unable to parse 'data'")
LOOSE_PARAMETER = Differs(
    "A list or `null` among the parameters of `generate`",
    _answer(REFUSED, error=re.compile("has invalid type")),
    _success(),
)

# Answers

OUTPUT_ORDER = other(
    "The order of an ensemble's outputs",
    "body",
    lambda body: [it["name"] for it in body["outputs"]] == ["SUM", "DIFFERENCE"],
    lambda body: [it["name"] for it in body["outputs"]] == ["DIFFERENCE", "SUM"],
)
BINARY_DEFAULT = Differs(
    "`binary_data_output`, with a list of outputs",
    {"content-type": "application/json", "binary": None, "body": lacking("binary_data_size")},
    {"content-type": "application/octet-stream", "binary": bool, "body": holding("binary_data_size")},
)
DOUBLED_OFFSET = other("A region with an offset", "written", 2 * 4096 + 32, 4096 + 32)
NOT_ONE_RESPONSE = other_status("`generate` on a model that sends no response, or several", FINE, REFUSED)
CACHED_OUTPUT = other("The response cache", "body", holding("SUM"), holding("DIFFERENCE"))
CACHED_ERROR = refused("The response cache", "minus one is refused", body={"outputs": []})


def rounded_doubles(exact):
    return other("FP64 from JSON", "binary", lambda raw: len(raw) == len(exact) and raw != exact, exact)


def sequence_in_generate(key):
    row = "`sequence_id` under `parameters` in `generate`"
    return other(row, key, holding('"sequence": 0', '"sequence_id": 5'), holding('"sequence": 5', '"flags": 1'))


def code_in_generate(status):
    row = "A model's error on `generate`"
    if status != 503:
        return other_status(row, REFUSED, (status,))
    # Overload is refused before a stream begins, so its error is no event.
    return Differs(row, _answer(REFUSED, **{"content-type": anything}), _answer((status,), "as it was asked"))


def forgotten_state(total):
    row = "Implicit state of a Python model"
    return other(row, "body", holding("'data': [5]"), holding(f"'data': [{total}]"))


def refusal_ends_stream(status):
    return Differs(
        "`triton_grpc_error`, for a request that reaches no model",
        {"status": "OK", "events": holding("error_message")},
        {"status": status, "events": []},
    )


_MARKS = "Fields of a stream's refusals and bare final flags"
_FIRST = "events.0.infer_response"
MARKED_REFUSAL = _parts(
    _MARKS, {_FIRST: (anything, None), f"{_FIRST}.parameters.triton_final_response.bool_param": (None, True)}
)


def versioned_flag(index):
    return _parts(_MARKS, {f"events.{index}.infer_response.model_version": (None, "1")})


# The server and its models

OWN_VERSION = _parts("The server's `version`", {"body.version": ("2.51.0", despina.__version__)})
_END = "body.sequence_batching.control_input.1.control.0.fp32_false_true"
WHOLE_FLOATS = _parts("Numbers in a config as JSON", {f"{_END}.0": (0, 0.0), f"{_END}.1": (1, 1.0)})
QUOTED_DIMS = _parts("Numbers in a config as JSON", {"body.sequence_batching.state.0.initial_state.0.dims.0": ("1", 1)})
ENSEMBLE_JSON = _parts(
    "Fields of an ensemble's config",
    {
        "body.ensemble_scheduling.max_inflight_requests": (None, 0),
        "body.model_transaction_policy.decoupled": (False, None),
    },
)
ENSEMBLE_MESSAGE = _parts("Fields of an ensemble's config", {"body.config.model_transaction_policy": ({}, None)})
LOAD_FAILURE = other(
    "The words for a model that raises as it loads", "error", "load failed for model", "failed to load"
)
LOAD_REASON = other(
    "The words for a model that raises as it loads",
    "body",
    holding("'Internal: ValueError: no weights"),
    holding("'ValueError: no weights"),
)
UPLOADED_ROWS = other("An uploaded model after its unload", "body", [], holding("unloaded"))

# Counters

INPUT_TIME = other("`compute_input` of a Python model", "body", bool, 0)
_FAILURES = 'nv_inference_request_failure{_team="a b",model="counted",reason="%s",version="1"}'
COUNTED_REFUSAL = other("A request that does not fit its model", _FAILURES % "OTHER", "0", "1")
COUNTED_ERROR = other("A Python model's error response", "body", {"success": 4, "fail": 0}, {"success": 3, "fail": 2})
