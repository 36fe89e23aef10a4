"""Kafka messages, as a line of JSON with the key and the headers, then the value. Each is answered or refused."""

import asyncio
import json

from stress.fuzz.mutations import change_json
from stress.fuzz.tensors import assert_holds, leaves, raw_of

from despina.base.control import ModelDescription
from despina.base.errors import InvalidArgument, NotFound
from despina.base.gateway import LocalGateway
from despina.base.records import Response
from despina_kafka.messages import Parser, V2Inference

_TENSORS = [{"name": "x", "datatype": "INT32", "shape": [-1, 2]}, {"name": "y", "datatype": "BYTES", "shape": [-1, 1]}]
_DESCRIPTION = {
    "signature": "s",
    "metadata": {"inputs": _TENSORS, "outputs": _TENSORS},
    "config": {"max_batch_size": 2},
}


def describe(call):
    if call.model != "m":
        raise NotFound("unknown model")
    return _DESCRIPTION


class Describer(LocalGateway):
    def submit(self, request, callback):
        raise AssertionError("the parser only asks for descriptions")


GATEWAY = Describer()
GATEWAY.handle(ModelDescription, describe)
PARSER = Parser(GATEWAY, model="", format="plain", server="fuzz", max_size=1 << 20)
LOOP = asyncio.new_event_loop()


def seeds():
    row = {"x": [1, -2], "y": "é"}
    v2 = {"id": "a", "inputs": [{"name": "x", "datatype": "INT32", "shape": [1, 2], "data": [1, 2]}]}
    for head, value in (
        ({"mlserver-model": "m", "key": "k\xff"}, v2),
        (
            {"mlserver-model": "m", "mlserver-version": "1", "mlserver-method": "infer"},
            v2 | {"parameters": {"timeout": 1}},
        ),
        ({"despina-model": "m", "key": "k"}, row),
        ({"despina-model": "m", "despina-version": "1", "content-type": "application/json"}, [row] * 3),
    ):
        yield f"{json.dumps(head)}\n{json.dumps(value)}".encode()
    yield b'{"despina-model": "m", "content-type": "application/x-www-form-urlencoded"}\nx=[1,2]&y=a'


def mutate(data, chance):
    parts = list(data.partition(b"\n"))
    at = chance.choice([0, 2, 2])
    parts[at] = change_json(parts[at], chance)
    return None if parts[at] is None else b"".join(parts)


async def echo(key, value, headers, *, quickly):
    """The record that a model which returns its inputs would cause, or None for a dead letter."""
    try:
        inference = PARSER.parse(key, value, headers, "t/0/0")
        request = (quickly and inference.request()) or await inference.request_slowly()
        while True:
            assert request.shared_memory is None and not request.timeout_us
            response = Response(request.inputs)
            response.id, response.model, response.version = request.id, request.model, "1"
            if inference.keep(response) is not None:
                break
            request = inference.request()
        record = inference.answer()
    except (InvalidArgument, NotFound, RecursionError):
        return None
    if isinstance(inference, V2Inference):
        sent = json.loads(value.decode(json.detect_encoding(value), errors="replace"))["inputs"]
        for entry in sent:
            if entry.get("data") is not None:
                raw = raw_of(entry["datatype"], leaves(entry["data"]))
                assert_holds(request.inputs[entry["name"]], entry["datatype"], entry["shape"], raw)
    return record


def check(data):
    head, _, value = data.partition(b"\n")
    try:
        fields = {name: str(each).encode("latin-1") if each else None for name, each in json.loads(head).items()}
    except (AttributeError, RecursionError, ValueError):
        fields = {"despina-model": head}
    key, headers = fields.pop("key", None), list(fields.items())
    quick, slow = (LOOP.run_until_complete(echo(key, value, headers, quickly=each)) for each in (True, False))
    assert quick == slow
    if quick is None:
        return "refused"
    assert key is None or quick[0] == key
    json.loads(quick[1])
    for _, text in quick[2]:
        assert isinstance(text, bytes) or text.encode()
    return "accepted"
