"""Each fast path gives what the plain one gives, and no input gives anything but a request or a refusal."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc import service_pb2

from despina.base.datatypes import NAME_OF
from despina.base.errors import InvalidArgument
from despina.base.records import Response
from despina.builtin.grpc import codec as protobuf_infer
from despina.protocol import json_arrays, json_infer

DTYPES = st.sampled_from([dtype for dtype in NAME_OF if dtype.kind in "biuf"])
TENSORS = arrays.arrays(DTYPES, arrays.array_shapes(min_side=1, max_side=7))


def body(array, data, **style):
    entry = {"name": "x", "datatype": NAME_OF[array.dtype], "data": data, "shape": array.shape}
    return json.dumps({"inputs": [entry]}, **style).encode()


@contextlib.contextmanager
def everything_is_long():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_arrays, "LONG", 2)
        patch.setattr(json_arrays, "_PIECE", 9)
        yield


def outcome(text):
    try:
        request, _ = json_infer.decode("m", "", text, None)
    except InvalidArgument:
        return None
    return repr({name: (tensor.dtype, tensor.tolist()) for name, tensor in request.inputs.items()}), request.parameters


@given(TENSORS, st.booleans(), st.sampled_from([None, 1]))
def test_json_tensors_survive_both_ways(array, nested, indent):
    text = body(array, array.tolist() if nested else array.ravel().tolist(), indent=indent)
    with everything_is_long():
        long, _ = json_infer.decode("m", "", text, None)
    for request, plan in (json_infer.decode("m", "", text, None) for _ in range(2)):
        np.testing.assert_array_equal(request.inputs["x"], array, strict=True)
        np.testing.assert_array_equal(long.inputs["x"], array, strict=True)
        text_out, _ = json_infer.encode(Response({"y": array}), plan)
        [written] = json.loads(text_out)["outputs"]
        np.testing.assert_array_equal(np.array(written["data"], array.dtype).reshape(written["shape"]), array)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint64", "bool"])
def test_a_long_output_is_written_as_a_short_one_is(dtype):
    array = (np.random.default_rng(0).random((3, 9000)) * 100).astype(dtype).T
    text, _ = json_infer.encode(Response({"y": array}), json_infer.decode("m", "", b'{"inputs":[]}', None)[1])
    assert json.loads(text)["outputs"][0]["data"] == array.ravel().tolist()


EDITS = st.lists(
    st.tuples(
        st.integers(0, 400), st.integers(0, 2), st.sampled_from([b"", *(bytes([c]) for c in b'[],"{}-.e9\\ \xff')])
    ),
    max_size=3,
)


def edited(data, edits):
    for position, removed, added in edits:
        position %= len(data) + 1
        data = data[:position] + added + data[position + removed :]
    return data


@settings(max_examples=1500)
@given(arrays.arrays(DTYPES, (2, 3)), st.booleans(), EDITS)
def test_the_long_way_reads_no_value_differently(array, nested, edits):
    text = edited(body(array, array.tolist() if nested else array.ravel().tolist()), edits)
    with everything_is_long():
        long = outcome(text)
    assert long == outcome(text)


@pytest.mark.parametrize(
    "document",
    [
        {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [2], "data": ['"data":[1,2]', "]"]}]},
        {"inputs": [], "parameters": {'x"data': "[1,2]"}, "data": [1, 2]},
        {"inputs": [], "parameters": {"data": [1, 2]}},
    ],
)
def test_only_an_inputs_own_numbers_are_cut_out(document):
    with everything_is_long():
        long = outcome(json.dumps(document).encode())
    assert long == outcome(json.dumps(document).encode())


@settings(max_examples=1500)
@given(
    TENSORS,
    st.just("") | st.text(max_size=200),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 2), st.binary(max_size=2)), max_size=2),
)
def test_a_protobuf_request_is_read_as_protobuf_reads_it(array, id, edits):
    entry = {"name": "x", "datatype": NAME_OF[array.dtype], "shape": array.shape}
    message = service_pb2.ModelInferRequest(model_name="m", id=id, inputs=[entry], raw_input_contents=[array.tobytes()])
    # What is remembered of the good message must not be applied to another.
    for _ in range(3):
        protobuf_infer.decode(message.SerializeToString())
    data = edited(message.SerializeToString(), edits)
    try:
        request, plan = protobuf_infer.decode(data)
    except InvalidArgument:
        assert edits
        return
    parsed = service_pb2.ModelInferRequest.FromString(data)
    assert (request.model, request.id) == (parsed.model_name, parsed.id)
    if parsed.raw_input_contents:
        assert [tensor.tobytes() for tensor in request.inputs.values()] == list(parsed.raw_input_contents)
    response = Response({"y": array})
    response.id = id
    assert protobuf_infer.encode(response, plan) == protobuf_infer.encode(response, plan)
    answer = service_pb2.ModelStreamInferResponse.FromString(
        protobuf_infer.encode_for_stream(response, plan)
    ).infer_response
    assert (answer.id, tuple(answer.outputs[0].shape), answer.raw_output_contents) == (
        id,
        array.shape,
        [array.tobytes()],
    )


def test_large_binary_tensors_are_not_copied():
    array = np.arange(100_000, dtype=np.uint8)
    entry = {"name": "x", "datatype": "UINT8", "shape": array.shape}
    head = json.dumps(
        {
            "inputs": [entry | {"parameters": {"binary_data_size": array.size}}],
            "parameters": {"binary_data_output": True},
        }
    ).encode()
    over_http = np.frombuffer(head + array.tobytes(), np.uint8)
    request, plan = json_infer.decode("m", "", over_http.data, len(head))
    assert np.shares_memory(request.inputs["x"], over_http)
    assert np.shares_memory(np.asarray(json_infer.encode(Response({"y": array}), plan)[1][0]), array)
    message = service_pb2.ModelInferRequest(inputs=[entry], raw_input_contents=[array.tobytes()]).SerializeToString()
    request, plan = protobuf_infer.decode(message)
    assert np.shares_memory(request.inputs["x"], np.frombuffer(message, np.uint8))
    assert np.shares_memory(np.asarray(protobuf_infer.encode(Response({"y": array}), plan)[-1]), array)


def test_a_message_of_too_many_fields_is_refused():
    outputs = [{"name": "y"}] * protobuf_infer.MAX_FIELDS
    message = service_pb2.ModelInferRequest(model_name="m", model_version="1", id="a", outputs=outputs)
    assert len(protobuf_infer.decode(message.SerializeToString())[0].outputs) == protobuf_infer.MAX_FIELDS
    message.outputs.add(name="y")
    with pytest.raises(InvalidArgument, match="more than 16384 inputs"):
        protobuf_infer.decode(message.SerializeToString())
