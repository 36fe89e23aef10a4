"""gRPC's inference message. The codec cuts it up and remembers its small fields, and must read what protobuf reads."""

from unittest import mock

from google.protobuf.message import DecodeError
from stress.fuzz.mutations import change_protobuf
from stress.fuzz.tensors import assert_holds, raw_of, sample

from despina.base.datatypes import BY_NAME
from despina.base.errors import InvalidArgument
from despina.base.records import Response
from despina.builtin.grpc import codec as protobuf_infer
from despina.builtin.grpc import contents
from despina.schema import message_class

Message, Answer = message_class("ModelInferRequest"), message_class("ModelInferResponse")
CONTENTS = {"BOOL": "bool", "INT8": "int", "UINT16": "uint", "INT64": "int64", "FP32": "fp32", "FP64": "fp64"}


def seeds():
    for datatype in BY_NAME:
        inputs = [{"name": name, "datatype": datatype, "shape": [2, 2]} for name in "xy"]
        raws = [raw_of(datatype, sample(datatype))] * 2
        yield Message(model_name="m", inputs=inputs, raw_input_contents=raws).SerializeToString()
        if datatype in CONTENTS:
            inputs = [{**inputs[0], "contents": {f"{CONTENTS[datatype]}_contents": sample(datatype)}}]
            more = {"id": "a", "outputs": [{"name": "x"}], "parameters": {"priority": {"int64_param": 1}}}
            yield Message(model_name="m", model_version="1", inputs=inputs, **more).SerializeToString()
            many = {f"{CONTENTS[datatype]}_contents": sample(datatype) * 8}
            yield Message(inputs=[{**inputs[0], "shape": [32], "contents": many}]).SerializeToString()


def mutate(data, chance):
    changed = change_protobuf(data, chance, Message)
    # Joined messages merge, which puts fields out of order and repeats them.
    extra = chance.choice([b""] * 9 + [b"\x1a\x01b", b"\x1a\x00", b"\x0a\x01n", b"\x3a\x00", b"\xba\x00\x00"])
    return changed and chance.choice([changed + extra, extra + changed])


def attempt(data):
    try:
        return protobuf_infer.decode(data)
    except InvalidArgument:
        return None


def check(data):
    protobuf_infer.identify(data)
    protobuf_infer.is_heavy(data)
    # The later readings use the fields that the first remembered.
    results = [attempt(data), attempt(memoryview(data)), attempt(data)]
    # Low thresholds send it the way of a long message, with its contents in pieces.
    with (
        mock.patch.multiple(protobuf_infer, LIGHT=0, SMALL=0, _check_entry=lambda size: None),
        mock.patch.object(contents, "_PIECE", 11 + len(data) % 8),
    ):
        results.append(attempt(data))
    try:
        message = Message.FromString(data)
    except DecodeError:
        assert results == [None] * 4
        return "not protobuf"
    results.append(attempt(message.SerializeToString()))
    if results == [None] * 5:
        return "refused"
    assert None not in results
    for request, plan in results:
        assert (request.model, request.version, request.id) == (message.model_name, message.model_version, message.id)
        assert list(request.outputs) == [output.name for output in message.outputs]
        inline = [entry for entry in message.inputs if "shared_memory_region" not in entry.parameters]
        raws = list(message.raw_input_contents) or [
            raw_of(entry.datatype, [value for _, values in entry.contents.ListFields() for value in values])
            for entry in inline
        ]
        for entry, raw in zip(inline, raws, strict=True):
            assert_holds(request.inputs[entry.name], entry.datatype, entry.shape, raw)
        answer = Answer.FromString(protobuf_infer.encode(Response(request.inputs), plan))
        for entry, raw in zip(answer.outputs, answer.raw_output_contents, strict=True):
            if entry.name not in plan.placed:
                assert_holds(request.inputs[entry.name], entry.datatype, entry.shape, raw)
    return "accepted"
