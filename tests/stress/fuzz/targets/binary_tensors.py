"""JSON, a zero byte, and the binary tensors that follow it in a body. Every byte must end up in its own tensor."""

import json

from stress.fuzz.mutations import change_json
from stress.fuzz.tensors import assert_holds, raw_of, sample

from despina.base.datatypes import BY_NAME
from despina.base.errors import InvalidArgument
from despina.base.records import Response
from despina.protocol import json_infer


def seeds():
    for datatype in BY_NAME:
        raws = {"x": (datatype, raw_of(datatype, sample(datatype))), "y": ("INT8", b"abcd")}
        inputs = [
            {"name": name, "datatype": kind, "shape": [2, 2], "parameters": {"binary_data_size": len(raw)}}
            for name, (kind, raw) in raws.items()
        ]
        text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
        yield text.encode() + b"\0" + b"".join(raw for _, raw in raws.values())


def mutate(data, chance):
    text, _, tail = data.partition(b"\0")
    return (changed := change_json(text, chance)) and changed + b"\0" + tail


def check(data):
    text, _, tail = data.partition(b"\0")
    try:
        results = [json_infer.decode("model", "", text + tail, len(text))]
    except (InvalidArgument, RecursionError):
        return "refused"
    # The second time, its plan is remembered.
    results.append(json_infer.decode("model", "", memoryview(text + tail), len(text)))
    for request, plan in results:
        rest = tail
        for entry in json.loads(text.decode("utf-8-sig", errors="replace"))["inputs"]:
            if (size := (entry.get("parameters") or {}).get("binary_data_size")) is not None:
                assert size <= len(rest)
                assert_holds(request.inputs[entry["name"]], entry["datatype"], entry["shape"], rest[:size])
                rest = rest[size:]
        assert not rest
        if plan.all_binary and not plan.binary and not plan.placed:
            answer, parts = json_infer.encode(Response(request.inputs), plan)
            for entry, part in zip(json.loads(answer)["outputs"], parts, strict=True):
                assert entry["parameters"]["binary_data_size"] == len(part)
                assert_holds(request.inputs[entry["name"]], entry["datatype"], entry["shape"], bytes(part))
    return "accepted"
