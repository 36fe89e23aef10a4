"""JSON requests. The codec's ways must agree with each other and with the standard library."""

import json
from unittest import mock

from stress.fuzz.mutations import change_json
from stress.fuzz.tensors import assert_holds, leaves, raw_of, sample

from despina.base.datatypes import BY_NAME
from despina.base.errors import InvalidArgument
from despina.base.records import Response
from despina.protocol import json_arrays, json_envelope, json_infer, json_pieces, json_values

mutate = change_json


def seeds():
    for datatype in BY_NAME:
        values = sample(datatype)
        flat = {"name": "x", "datatype": datatype, "shape": [4], "data": values}
        nested = {**flat, "name": "y", "shape": [2, 1, 2], "data": [[values[:2]], [values[2:]]]}
        yield json.dumps({"inputs": [flat]}).encode()
        outputs = [{"name": "x", "parameters": {"binary_data": False}}]
        yield json.dumps({"id": "a", "inputs": [nested], "parameters": {"priority": 1}, "outputs": outputs}).encode()
    yield b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [3, 0], "data": [[], [], []]}]}'


def attempt(data, header_size):
    try:
        return json_infer.decode("model", "", data, header_size)
    except InvalidArgument as error:
        error.message.encode()
        return None
    except RecursionError:
        return None  # The frontends answer that it is nested too deeply.


def is_json(data):
    try:
        json_values.check_depth(json_values.loads(data))
    except InvalidArgument:
        return False
    return True


def check(data):
    results = [attempt(data, None)]
    # Without the parser that knows datatypes, the codec checks everything itself.
    with mock.patch.object(json_envelope, "_decode_checked", json_envelope._parse_leniently):
        results.append(attempt(data, len(data)))
    # A low threshold sends every array the long way.
    with mock.patch.multiple(json_arrays, LONG=2, _PIECE=len(data) % 16):
        results.append(attempt(data, None))
    # And this one every text. There the fields that nothing reads are parsed too, so more may be refused.
    with (
        mock.patch.object(json_arrays, "LONG", 2),
        mock.patch.object(json_envelope, "LIGHT", 0),
        mock.patch.object(json_infer, "LIGHT", 0),
        mock.patch.object(json_pieces, "PIECE", 1 + len(data) % 64),
    ):
        if (in_pieces := attempt(data, None)) is not None or is_json(data):
            results.append(in_pieces)
    if not any(results):
        return "refused"
    assert None not in results, f"accepted by the typed, lenient and long ways: {[bool(each) for each in results]}"
    # Text in a field that nothing reads is not checked.
    document = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    for request, plan in results:
        assert request.id == (document.get("id") or "")
        for entry in document["inputs"]:
            if entry.get("data") is not None:
                raw = raw_of(entry["datatype"], leaves(entry["data"]))
                assert_holds(request.inputs[entry["name"]], entry["datatype"], entry["shape"], raw)
        echo = Response(request.inputs, dict(request.parameters))
        echo.id = request.id
        for entry in json.loads(json_infer.encode(echo, plan)[0])["outputs"]:
            if "data" in entry:
                raw = raw_of(entry["datatype"], entry["data"])
                assert_holds(request.inputs[entry["name"]], entry["datatype"], entry["shape"], raw)
    return "accepted"
