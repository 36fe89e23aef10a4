"""Long JSON texts. Counted and parsed in tiny pieces, any text must give what it gives when it is parsed whole."""

import json
from unittest import mock

from stress.fuzz.mutations import change_json

from despina.base.errors import InvalidArgument
from despina.protocol import json_pieces, json_values

mutate = change_json


def seeds():
    yield rb'{"a": [1, [2, {"b": "x,]\"y", "c": []}], "\\"], "a": {"d": [null, NaN], "e": {}}, "f": [[], [[3]]]}'
    yield b'[{"a": 1, "b": 2, "a": [1, 2, 3, {"a": [4, 5]}]}, "text", -1.5e3, true]'
    yield '["é", {"😀": [1, 2]}]'.encode("utf-16")


def attempt(data):
    try:
        # Of the two parsers, only one rounds an integer of more than 64 bits.
        return json.dumps(json.loads(json.dumps(json_values.parse(data)), parse_int=float))
    except InvalidArgument:
        return None


def size_of(value):
    members = value.values() if type(value) is dict else value if type(value) is list else ()
    return 1 + sum(map(size_of, members))


def check(data):
    if data.count(b"[") + data.count(b"{") > json_values.MAX_DEPTH:
        return "perhaps too deep"
    whole = attempt(data)
    with mock.patch.object(json_values, "LIGHT", 0), mock.patch.object(json_pieces, "PIECE", 1 + len(data) % 23):
        in_pieces = attempt(data)
        if whole is None:
            assert in_pieces is None
            return "refused"
        assert in_pieces == whole
        assert json_pieces.count_values(json_pieces.as_utf8(data)).values >= size_of(json.loads(whole))
    return "accepted"
