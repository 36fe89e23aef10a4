"""Inference over HTTP: JSON, binary tensors, raw requests, compression, parameters and classification."""

import gzip
import json
import math
import struct
import zlib

import pytest
from compatibility.side_by_side import differences as known
from compatibility.side_by_side.asking import HEADER_SIZE, infer, output, post, tensor
from compatibility.side_by_side.models import CODES, DATATYPES, SAMPLES, A, B, packed

ADD = "/v2/models/add/infer"
RAW = {HEADER_SIZE: "0"}


def echo(datatype, values, **members):
    return infer("echo", tensor(datatype, datatype, [1, len(values)], values), **members)


@pytest.mark.parametrize("datatype", DATATYPES)
def test_datatypes(both, datatype):
    values = SAMPLES[datatype]
    raw = packed(datatype, values)
    binary = tensor(datatype, datatype, [1, len(values)], binary_data_size=len(raw))
    as_binary = {"outputs": [output(datatype, binary_data=True)]}
    assert both(infer("echo", binary, binary=raw, **as_binary), 200)["binary"] == raw
    half = known.HALF_IN_JSON if datatype in ("FP16", "BF16") else None
    both(infer("echo", binary, binary=raw), 200, half)
    both(echo(datatype, values), 200, half)
    both(echo(datatype, values, **as_binary), 200, half)
    both(
        infer("echo", tensor(datatype, datatype, [1, 0], binary_data_size=0), binary=b"", **as_binary),
        200,
        known.EMPTY_BINARY,
    )
    short = tensor(datatype, datatype, [1, 9], binary_data_size=len(raw))
    both(infer("echo", short, binary=raw), 400, known.TOO_FEW_STRINGS if datatype == "BYTES" else None)


def test_values(both):
    both(echo("FP32", [math.nan, math.inf, -math.inf, -0.0, 1e-45, 1e21, 1e-7]), 200)
    both(echo("FP64", [1, -(2**63), 2**64 - 1]), 200)
    both(echo("INT32", []), 200)
    both(echo("BYTES", ['"\\/\n\t', "\U0001f600", "\u2028"]), 200)
    both(echo("BYTES", ["a\0b"]), 200)
    both(infer("echo", tensor("INT8", "INT8", [2, 2], [[1, 2], [3, 4]])), 200)
    both(infer("echo", tensor("INT8", "INT8", [2, 2], [[1], [2, [3]], 4])), 200)
    both(infer("echo", tensor("BYTES", "BYTES", [2, 1], [["a"], ["b"]])), 200)
    both(
        infer("echo", tensor("BYTES", "BYTES", [1, 1], binary_data_size=5), binary=b"\1\0\0\0\xff"), 400, known.NOT_UTF8
    )
    both(echo("INT8", [300]), 400, known.WRAPPED)
    both(echo("UINT16", [65536]), 400, known.WRAPPED)
    both(echo("INT32", [2**31]), 400, known.WRAPPED)
    both(echo("FP32", [1e39]), 400, known.WRAPPED)
    for datatype, value in (("UINT8", -1), ("INT64", 2**63), ("INT32", 1.5), ("INT32", 1.0), ("INT32", "1")):
        both(echo(datatype, [value]), 400, known.MISTAKE)
    for datatype, value in (("BOOL", 1), ("FP32", True), ("FP32", None), ("FP32", {}), ("BYTES", 1)):
        both(echo(datatype, [value]), 400, known.MISTAKE)


def test_envelope(both):
    both(infer("add", A, B), 200)
    both(infer("add", B, A, id="é 1", unknown=[1]), 200)
    both(infer("add", A, B, id="", outputs=[], parameters={}), 200)
    both(infer("add", A | {"unknown": 1}, B, outputs=[output("SUM")]), 200)
    both(infer("add", A, B, outputs=[output("SUM"), output("DIFFERENCE")]), 200)
    both(infer("add", A, B, outputs=[output("SUM"), output("SUM")]), 200)
    both(infer("echo", tensor("INT8", "INT8", [1, 1], [1]), tensor("FP32", "FP32", [1, 1], [1])), 200)
    both(infer("echo", tensor("INT8", "INT8", [1, 1], [1]), outputs=[output("FP32")]), 200)
    both(infer("add/versions/1", A, B), 200)
    both(infer("add", A, B, headers={"Content-Type": "text/plain"}), 200)
    both(infer("pipeline", A, B, id="7"), 200)
    both(infer("probe"), 200)
    both(infer("probe", tensor("SQUARE", "INT32", [4], [1, 2, 3, 4]), tensor("X", "FP32", [0, 3], [])), 200)
    text = json.dumps({"inputs": [A, B]})
    both(post(ADD, (text[:9].encode(), text[9:].encode())), 200)
    both(post(ADD, text.encode("utf-8-sig")), 200)
    both(post(ADD, text.encode("utf-16")), 200, known.lenient_json(known.UNPARSABLE))
    both(infer("add", A, B, id=None), 200, known.lenient_json("Unable to parse 'id'"))
    both(infer("add", A, B, outputs=None), 200, known.lenient_json("Unable to parse 'outputs'"))
    both(infer("add", A, B, parameters=None), 200, known.lenient_json("failed to get request params"))


def test_faulty_envelopes(both):
    for body in (b"{", b"nonsense", b'{"inputs": []} {}', b'{"inputs": [],}'):
        both(post(ADD, body), 400, known.MISTAKE)
    for body in ({}, {"inputs": {}}, {"inputs": [A, B], "id": 1}, {"inputs": [A, B], "outputs": [{}]}):
        both(post(ADD, body), 400, known.MISSHAPEN)
    for key in ("name", "datatype", "shape"):
        both(infer("add", {k: value for k, value in A.items() if k != key}, B), 400, known.MISSHAPEN)
    for change in ({"name": 1}, {"shape": 4}, {"shape": [1, 4.5]}):
        both(infer("add", A | change, B), 400, known.MISSHAPEN)
    both(infer("add", A | {"shape": [1, -4]}, B), 400, known.mistake("Unable to parse 'shape'", "input 'A' has shape"))
    both(infer("add", A | {"data": 1}, B), 400, known.MISTAKE)
    both(infer("add", tensor("A", "INT32", [1, 4]), B), 400)
    for data in ([1, 2, 3], [1, 2, 3, 4, 5], []):
        both(infer("add", A | {"data": data}, B), 400, known.MISTAKE)
    both(infer("add", A | {"datatype": "INT33"}, B), 400)


@pytest.mark.parametrize("members", [{}, {"id": "7"}])
def test_requests_that_do_not_fit_the_model(both, members):
    def rows(entry, count):
        return entry | {"shape": [count, 4], "data": entry["data"] * count}

    both(infer("nothing", A, B, **members), 404)
    both(infer("spare", A, B, **members), 404)
    both(infer("add/versions/2", A, B, **members), 404)
    both(infer("count", tensor("COUNT", "INT32", [1], [1]), **members), 501)
    for inputs in (
        [],
        [A],
        [A, A, B],
        [A, B | {"name": "C"}],
        [A, B, B | {"name": "C"}],
        [A, B | {"datatype": "INT64"}],
        [A, B | {"shape": [1, 2, 2]}],
        [A | {"shape": [4]}, B | {"shape": [4]}],
        [B | {"name": "C"}],
        [A, rows(B, 2)],
        [rows(A, 5), rows(B, 5)],
    ):
        both(infer("add", *inputs, **members), 400)
    scalar = B | {"shape": [], "data": [1]}
    both(infer("add", A, scalar, **members), 400, known.worded("input 'B' has no shape", "unexpected shape for input"))
    no_rows = known.worded(known.SIZE_MISMATCH, "inference request batch-size must be at least 1")
    both(infer("add", rows(A, 0), rows(B, 0), **members), 400, no_rows)
    both(infer("add", A, B, outputs=[output("PRODUCT")], **members), 400)
    both(infer("pipeline", A, **members), 400)


def test_failing_models(both):
    for code, (status, _) in CODES.items():
        both(infer("probe", parameters={"fail": code}), status)
    both(infer("probe", parameters={"raise": "out of luck"}), 500)
    both(infer("pipeline", A | {"data": [-1, 0, 0, 0]}, B), 400)


def test_binary_tensors(both):
    raw = packed("INT32", B["data"])

    def sized(size):
        return tensor("B", "INT32", [1, 4], binary_data_size=size)

    both(infer("add", A, sized(16), binary=raw), 200)
    both(infer("add", sized(16), sized(16) | {"name": "A"}, binary=raw + bytes(16)), 200)
    both(infer("add", A, B, binary=b""), 200)
    both(infer("add", A, B, parameters={"binary_data_output": True}), 200)
    mixed = [output("DIFFERENCE", binary_data=False), output("SUM")]
    both(infer("add", A, B, parameters={"binary_data_output": True}, outputs=mixed), 200, known.BINARY_DEFAULT)
    both(infer("add", A, B, parameters={"binary_data_output": True}, outputs=mixed[1:]), 200, known.BINARY_DEFAULT)
    both(infer("add", A, sized(16), binary=raw[:12]), 400)
    both(infer("add", A, sized(16), binary=raw + b"more"), 400)
    both(infer("add", A, sized(12), binary=raw[:12]), 400)
    both(infer("add", A, sized(20), binary=raw + b"more"), 400)
    both(infer("add", A, sized(16)), 400)
    both(infer("add", A, sized(-1), binary=raw), 400, known.MISTAKE)
    both(infer("add", A, sized("16"), binary=raw), 400, known.MISTAKE)
    both(infer("add", A, sized(16) | {"data": B["data"]}, binary=raw), 400)
    both(infer("add", A, B, outputs=[output("SUM", binary_data=1)]), 400, known.MISTAKE)
    both(infer("add", A, B, headers={HEADER_SIZE: "9999"}), 400)
    both(
        infer("add", A, B, headers={HEADER_SIZE: "-1"}),
        400,
        known.worded("inference header size", "Unable to parse Inference-Header"),
    )
    both(
        infer("add", A, B, headers={HEADER_SIZE: "many"}),
        400,
        known.worded("Raw request must", "Unable to parse Inference-Header"),
    )
    both(infer("add", A, B, headers={HEADER_SIZE: "10"}), 400, known.MISTAKE)
    for text, words in (
        (b"\5\0\0\0ab", "incomplete string data"),
        (b"\1\0", "incomplete string length"),
        (b"\1\0\0\0a\1\0\0\0b", "unexpected number of string elements"),
    ):
        entry = tensor("X", "BYTES", [1, 1], binary_data_size=len(text))
        both(infer("text", entry, binary=text), 400, known.worded(words, known.SIZE_MISMATCH))


def test_raw_requests(both):
    both(post("/v2/models/pairs/infer", struct.pack("<4f", 1, 2, 3, 4), RAW), 200)
    both(post("/v2/models/text/infer", "café".encode(), RAW), 200)
    both(post("/v2/models/pairs/infer"), 200, known.EMPTY_BINARY)
    both(post("/v2/models/text/infer"), 200)
    both(post("/v2/models/pairs/infer", bytes(12), RAW), 400)
    both(post(ADD, bytes(32), RAW), 400)
    both(post(ADD), 400)
    both(post("/v2/models/nothing/infer", bytes(8), RAW), 404)


def test_compression(both):
    values = list(range(1000))
    text = json.dumps({"inputs": [tensor("INT32", "INT32", [1, 1000], values)]}).encode()
    path = "/v2/models/echo/infer"
    both(post(path, gzip.compress(text), {"Content-Encoding": "gzip"}), 200)
    both(post(path, zlib.compress(text), {"Content-Encoding": "deflate"}), 200)
    both(post(path, text, {"Content-Encoding": "identity"}), 200)
    head = json.dumps({"inputs": [tensor("INT32", "INT32", [1, 1000], binary_data_size=4000)]}).encode()
    headers = {"Content-Encoding": "gzip", HEADER_SIZE: str(len(head))}
    both(post(path, gzip.compress(head + packed("INT32", values)), headers), 200)
    for accepted in (
        "gzip",
        "deflate",
        "gzip, deflate",
        "gzip;q=0.5, deflate;q=0.9",
        "br",
        "br, gzip",
        "*",
        "gzip;q=0",
    ):
        both(post(path, text, {"Accept-Encoding": accepted}), 200)
    both(echo("INT32", values, parameters={"binary_data_output": True}, headers={"Accept-Encoding": "gzip"}), 200)
    both(infer("add", A, B, headers={"Accept-Encoding": "gzip"}), 200, known.SMALL_RESPONSE)
    both(infer("add", A, headers={"Accept-Encoding": "gzip"}), 400)
    both(post(path, text, {"Content-Encoding": "br"}), 501, known.CODINGS_OFFERED)
    both(post(path, text, {"Content-Encoding": "gzip"}), 400, known.worded("Raw request must", "failed to decompress"))
    both(post(path, gzip.compress(text)[:-20], {"Content-Encoding": "gzip"}), 400, known.CUT_SHORT)


def test_parameters(both):
    both(infer("probe", id="7", parameters={"word": "é", "number": -3, "flag": True, "empty": ""}), 200)
    both(infer("probe", parameters={"fraction": 0.5}), 200)
    both(infer("probe", parameters={"large": 2**63}), 200, known.ROUNDED_PARAMETER)
    both(infer("probe", parameters={"priority": 1, "timeout": 10**9, "binary_data_output": False}), 200)
    both(infer("probe", parameters={"sequence_id": 5, "sequence_start": True, "sequence_end": True}), 200)
    both(infer("probe", parameters={"sequence_id": "five"}), 200)
    both(infer("probe", headers={"X-Tenant": "north", "X-Other": "unseen"}), 200)
    both(infer("probe", parameters={"headers": "mine"}), 200)
    both(infer("probe", parameters={"triton_enable_empty_final_response": True}), 200, known.STREAM_KEY_IN_HTTP)
    both(infer("probe", parameters={"triton_mine": 1}), 400)
    for value in ({}, [1], None):
        both(infer("probe", parameters={"mine": value}), 400)
    for key, value in (("priority", -1), ("priority", "1"), ("timeout", 0.5), ("sequence_start", 1)):
        both(infer("probe", parameters={key: value}), 400, known.MISTAKE)
    both(infer("probe", parameters={"sequence_id": -1}), 400, known.MISTAKE)
    both(infer("probe", parameters={"binary_data_output": "yes"}), 400, known.MISTAKE)


def test_classification(both):
    def best(datatype, values, count, **more):
        return echo(datatype, values, outputs=[output(datatype, classification=count, **more)])

    scores = [0.5, 2.5, -1, 1e10, 0.1]
    for count in (0, 1, 3, 9):
        both(best("FP32", scores, count), 200)
    both(best("FP32", scores, 2, binary_data=True), 200)
    both(best("FP32", [1, 3, 3, 3, 1], 4), 200)
    both(infer("echo", tensor("FP32", "FP32", [2, 2], [1, 2, 4, 3]), outputs=[output("FP32", classification=1)]), 200)
    both(infer("pairs", tensor("X", "FP32", [2, 2], [1, 2, 4, 3]), outputs=[output("X", classification=3)]), 200)
    # Triton crashes on BYTES, and on an empty output.
    for datatype in (name for name in DATATYPES if name != "BYTES"):
        raw = packed(datatype, values := SAMPLES[datatype])
        entry = tensor(datatype, datatype, [1, len(values)], binary_data_size=len(raw))
        differs = known.MORE_CLASSES if datatype in ("BOOL", "FP16", "BF16") else None
        both(infer("echo", entry, binary=raw, outputs=[output(datatype, classification=2)]), 200, differs)
    both(best("FP32", scores, -1), 400, known.mistake("Unable to set", "Unable to parse 'classification'"))
    both(best("FP32", scores, "2"), 400, known.mistake("Unable to set", "Unable to parse 'classification'"))
