"""Long bodies are counted first and then read in pieces. They must give what short ones give."""

import base64
import gzip
import json
import random
import tracemalloc

import numpy as np
import pytest

from despina.base.control import LoadModel
from despina.base.errors import InvalidArgument, quote
from despina.base.tensors import bytes_array, from_raw, to_raw
from despina.builtin.generate import bodies as generate
from despina.builtin.grpc import codec, control_messages
from despina.frontends.endpoints import from_base64
from despina.protocol import compression, json_infer, json_pieces, json_values
from despina.protocol.limits import MAX_CONTAINERS, MAX_FIELDS, MAX_KEYS, MAX_STRINGS, MAX_VALUES
from despina.schema import message_class

Message = message_class("ModelInferRequest")
TEXTS = ["", "a,b", '"]},', "\\", '\\"', "é😀", "{[:"]


def document(chance, depth):
    kind = chance.randrange(4 if depth else 2)
    if kind < 2:
        return chance.choice([TEXTS, [1, -2.5, None, True]][kind])
    members = [document(chance, depth - 1) for _ in range(chance.randrange(6))]
    return members if kind == 2 else {chance.choice(TEXTS): member for member in members}


def listed(item, count):
    return b"[%b]" % ((item + b",") * count)[:-1]


def field(number, value):
    return codec._prefix(number << 3 | 2, len(value)) + value


def tensor(datatype, count, contents):
    return field(5, Message.InferInputTensor(name="x", datatype=datatype, shape=[count]).SerializeToString() + contents)


@pytest.mark.parametrize("piece", [1, 2, 7, 64])
def test_a_text_in_pieces_gives_the_same_document(monkeypatch, piece):
    monkeypatch.setattr(json_values, "LIGHT", 0)
    monkeypatch.setattr(json_pieces, "PIECE", piece)
    chance = random.Random(piece)
    for _ in range(40):
        text = json.dumps(document(chance, 4), ensure_ascii=False)
        assert (
            json.dumps(json_values.parse(text.encode(chance.choice(["utf-8", "utf-16"]))), ensure_ascii=False) == text
        )
    assert json_values.parse(b'{"a": 1, "b": [2, 3], "a": [4, 5, 6]}') == {"a": [4, 5, 6], "b": [2, 3]}
    for faulty in (b"[1,]", b"[,1]", b"1,2", b"[1],[2]", b"[[1,2},3]", b"[1,2", b'{"a":1,}', b'{"a",1}', b'["a,1]'):
        with pytest.raises(InvalidArgument, match="failed to parse"):
            json_values.parse(faulty)


def test_a_fault_is_placed_in_the_whole_text():
    with pytest.raises(InvalidArgument, match="near byte 400001"):
        json_values.parse(b"[" + b"1," * 200_000 + b"oops]")


def test_punctuation_in_strings_counts_for_nothing():
    text = '[{,\\"' * MAX_CONTAINERS
    assert json_values.parse(json.dumps([text, 1]).encode()) == [text, 1]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: listed(b"0", MAX_VALUES), f"{MAX_VALUES} JSON values"),
        (lambda: listed(b"[]", MAX_CONTAINERS), f"{MAX_CONTAINERS} JSON lists and objects"),
        (lambda: listed('["\u2222"]'.encode(), MAX_CONTAINERS).decode().encode("utf-16"), "JSON lists and objects"),
        (lambda: b"[" * 100_000 + b"1,1" + b"]" * 100_000, "nested more than 100 deep"),
    ],
)
def test_too_many_values_are_refused_before_they_are_built(make, words):
    text = make()
    tracemalloc.start()
    try:
        with pytest.raises(InvalidArgument, match=words):
            json_values.parse(text)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(text) + (4 << 20)
    finally:
        tracemalloc.stop()


def test_one_object_cannot_have_keys_without_end():
    with pytest.raises(InvalidArgument, match="keys in one JSON object"):
        json_values.parse(json.dumps(dict.fromkeys(range(MAX_KEYS + 1), 0)).encode())


def test_inputs_outputs_and_parameters_share_one_limit():
    def decode(count):
        inputs = [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1], "parameters": {"a": 1}}]
        body = {"inputs": inputs, "outputs": [{"name": "y"}], "parameters": dict.fromkeys(range(count - 3), 1)}
        return json_infer.decode("m", "", json.dumps(body).encode(), None)[0]

    assert len(decode(MAX_FIELDS).parameters) == MAX_FIELDS - 3
    with pytest.raises(InvalidArgument, match="more than 16384 inputs, outputs and parameters"):
        decode(MAX_FIELDS + 1)


def test_many_strings_survive_every_form():
    texts = [TEXTS[index % 7] + str(index) for index in range(40_000)]
    array = bytes_array([text.encode() for text in texts], (20_000, 2))
    assert from_raw(to_raw(array.T), array.dtype, (2, 20_000)).tolist() == array.T.tolist()
    assert json.loads(json_values.write_values("y", array)) == texts
    entry = {"name": "x", "datatype": "BYTES", "shape": [20_000, 2]}
    body = json.dumps({"inputs": [{**entry, "data": np.reshape(texts, (-1, 2)).tolist()}]}).encode()
    message = Message(inputs=[{**entry, "contents": {"bytes_contents": array.ravel().tolist()}}]).SerializeToString()
    for request in (
        json_infer.decode("m", "", body, None)[0],
        codec.decode(message)[0],
        generate.decode("m", "", json.dumps({"x": texts}).encode(), [entry]),
    ):
        assert request.inputs["x"].tolist() == array.tolist()


def test_the_strings_of_all_binary_inputs_count_together():
    count = MAX_STRINGS // 2 + 1
    inputs = [{"name": name, "datatype": "BYTES", "shape": [count]} for name in "xy"]
    head = json.dumps({"inputs": [{**each, "parameters": {"binary_data_size": 4 * count}} for each in inputs]}).encode()
    with pytest.raises(InvalidArgument, match="BYTES elements"):
        json_infer.decode("m", "", head + bytes(8 * count), len(head))
    with pytest.raises(InvalidArgument, match="BYTES elements"):
        codec.decode(Message(inputs=inputs, raw_input_contents=[bytes(4 * count)] * 2).SerializeToString())


@pytest.mark.parametrize(
    ("datatype", "name", "dtype"),
    [("INT64", "int64", "i8"), ("INT16", "int", "i2"), ("BOOL", "bool", "?"), ("FP64", "fp64", "f8")],
)
def test_long_contents_give_their_values_and_must_fill_their_shape(datatype, name, dtype):
    values = (np.random.default_rng(0).integers(-(2**62), 2**62, 70_000) >> np.arange(70_000) % 64).astype(dtype)
    contents = field(
        5, message_class("InferTensorContents")(**{f"{name}_contents": values.tolist()}).SerializeToString()
    )
    # A field that is given twice is joined, and an unknown one is skipped.
    request, _ = codec.decode(b"\x78\x01" + tensor(datatype, 2 * len(values), contents * 2))
    assert request.inputs["x"].tolist() == values.tolist() * 2
    for wrong in (len(values) - 1, len(values) + 1):
        with pytest.raises(InvalidArgument, match="input byte size mismatch"):
            codec.decode(tensor(datatype, wrong, contents))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"\x78\x01" + b"\x2a\x00" * 100_000, "16388 fields"),
        (lambda: field(5, field(3, bytes(100_000))), "name, shape and parameters of one tensor"),
        (lambda: field(3, bytes(codec.MAX_DESCRIPTION + 1)), "bytes of names, shapes and parameters"),
        (lambda: tensor("INT64", 1, field(5, b"\x1a\x00" * 100_000)), "fields in the contents"),
    ],
)
def test_a_long_message_is_judged_before_it_is_parsed(make, words):
    with pytest.raises(InvalidArgument, match=words):
        codec.decode(make())


def test_only_the_files_of_a_control_message_may_be_long():
    kind, long = message_class("RepositoryModelLoadRequest"), "a" * control_messages.MAX_CONTROL
    message = kind(parameters={"file:1/model.py": {"bytes_param": long.encode() * 2}})
    parsed = control_messages.parse_control(kind, message.SerializeToString())
    call = LoadModel("m", "", {"1/model.py": parsed.message.parameters["file:1/model.py"].bytes_param})
    assert parsed.with_files(call).files == {"1/model.py": long.encode() * 2}
    with pytest.raises(InvalidArgument, match="not those of a long file"):
        control_messages.parse_control(kind, kind(model_name=long).SerializeToString())
    with pytest.raises(InvalidArgument, match="16384 fields"):
        control_messages.parse_control(kind, field(3, b"\x0a\x00" * (MAX_FIELDS + 1)))


def test_a_long_generate_body_may_not_repeat_a_key():
    tensors, prompt = [{"name": "x", "datatype": "BYTES", "shape": [1]}], b"a: b " * 20_000
    assert generate.decode("m", "", b'{"x": "%b"}' % prompt, tensors).inputs["x"].tolist() == [prompt]
    with pytest.raises(InvalidArgument, match="already exists"):
        generate.decode("m", "", b'{"x": "%b", "x": ""}' % prompt, tensors)


def test_long_base64_and_gzip_are_read_in_pieces():
    data = random.Random(0).randbytes(1_500_001)
    assert from_base64("file", base64.encodebytes(data).decode()) == data
    with pytest.raises(InvalidArgument, match="base64"):
        from_base64("file", "YQ==".ljust(1 << 20) + "YQ==")
    assert compression.decompress(gzip.compress(data, 0) + gzip.compress(bytes(3 << 20)), "gzip", 5 << 20) == (
        data + bytes(3 << 20)
    )


def test_quoting_a_value_looks_only_at_its_beginning():
    class Unquotable:
        def __repr__(self):
            raise AssertionError("it was reached")

    assert quote({"a": [[1] * 100, Unquotable()]}, 20) == "{'a': [[1, 1, 1, 1, ..."
