import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.base.errors import ConfigError, InvalidArgument
from despina.config import normalise, parse_json, read_config, to_message

TEXT = """\
# Café, naïve
max_batch_size: 8
input [
  { name: "señal" data_type: TYPE_FP32 dims: [ -1, 4 ] },
  {
    name: 'mask:0', data_type: TYPE_BOOL
    dims: 1
    reshape { }
  }
]
input { name: "third" data_type: TYPE_STRING dims: [ 1 ] }
parameters { key: "a.b[0]" value { string_value: "x, ]" } }
parameters [ { key: "other"
               value: { string_value: "# not a comment" } } ]
dynamic_batching {
  preferred_batch_size: [ 2,
                          4 ]
  max_queue_delay_microseconds: 18446744073709551615
  priority_queue_policy {
    key: 2
    value {
      timeout_action: DELAY
    }
  }
}
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "config.pbtxt"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config(path)

    return read


def test_the_json_form_is_tritons(read):
    config = read(TEXT).config
    assert config["input"][1] == {
        "name": "mask:0",
        "data_type": "TYPE_BOOL",
        "format": "FORMAT_NONE",
        "dims": [1],
        "reshape": {"shape": []},
        "is_shape_tensor": False,
        "allow_ragged_batch": False,
        "optional": False,
        "is_non_linear_format_io": False,
    }
    assert [entry["name"] for entry in config["input"]] == ["señal", "mask:0", "third"]
    assert config["parameters"] == {"a.b[0]": {"string_value": "x, ]"}, "other": {"string_value": "# not a comment"}}
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 2**64 - 1
    assert config["dynamic_batching"]["priority_queue_policy"]["2"]["timeout_action"] == "DELAY"
    assert (config["name"], config["output"], config["metric_tags"]) == ("", [], {})
    assert not {"version_policy", "sequence_batching", "optimization"} & config.keys()


def test_floats_read_as_written(read):
    config = read("sequence_batching { direct { minimum_slot_utilization: 0.1 } }").config
    assert config["sequence_batching"]["direct"]["minimum_slot_utilization"] == 0.1


def test_every_form_gives_the_same_config(read):
    config = read(TEXT).config
    assert normalise(config) == parse_json(json.dumps(config), "load").config == config
    assert read(str(to_message(config))).config == config


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16")),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.encode().replace("Café".encode(), "Café".encode("latin-1")),
        TEXT.replace("4 ]", "4, ]").replace("  }\n]", "  }, # the last\n]"),
    ],
    ids=["bom", "utf-16", "be", "crlf", "cr", "latin-1 comment", "trailing commas"],
)
def test_files_as_people_save_them(read, content):
    found = read(content)
    assert found.config == read(TEXT).config
    assert found.explain(ConfigError("bad", "dynamic_batching")).endswith(":15: bad")


def test_a_missing_file_is_an_empty_config(tmp_path):
    found = read_config(tmp_path / "config.pbtxt")
    assert found.config == normalise({})
    assert found.explain(ConfigError("bad", "input[0]")) == f"{tmp_path}/config.pbtxt: bad"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.symlink_to("gone"), "broken link"),
        (lambda path: path.mkdir(), "not a regular file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_bytes(b"#" * (4 * 2**20 + 1)), "larger than the limit of 4 MiB"),
        (lambda path: path.write_bytes(bytes(range(256)) + bytes(64)), "is not text"),
        (lambda path: path.write_bytes(TEXT.encode("utf-16")[:-1]), "damaged UTF-16"),
        (lambda path: path.write_bytes(TEXT.encode("utf-16-le")), "save it as UTF-8"),
        (lambda path: path.write_bytes('# ü\nname: "#кошка"'.encode("cp1251", "replace")), "pbtxt:2: .* not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_not_taken_for_a_missing_one(tmp_path, make, message):
    make(tmp_path / "config.pbtxt")
    with pytest.raises(InvalidArgument, match=message):
        read_config(tmp_path / "config.pbtxt")


@pytest.mark.parametrize(
    ("field", "line"),
    [
        ("max_batch_size", 2),
        ("input[0].dims", 4),
        ("input[1]", 5),
        ("input[1].dims", 7),
        ("input[1].optional", 5),
        ("input[2].name", 11),
        ("parameters[a.b[0]]", 12),
        ("parameters[other]", 13),
        ("dynamic_batching.preferred_batch_size[1]", 17),
        ("dynamic_batching.priority_queue_policy[2].timeout_action", 22),
        ("dynamic_batching.priority_queue_policy[1]", 15),
        ("input[3].dims", None),
        ("parameters[absent]", None),
        ("output", None),
        ("", None),
    ],
)
def test_a_field_leads_to_its_line(read, field, line):
    found = read(TEXT)
    assert found.explain(ConfigError("bad", field)) == f"{found.origin}{f':{line}' if line else ''}: bad"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_bach_size: 8", "unknown field 'max_bach_size'; did you mean 'max_batch_size'?"),
        ("inputs [ { } ]", "did you mean 'input'?"),
        ("input { shape: [ 1 ] }", "did you mean 'dims'?"),
        ("preferred_batch_size: [ 4 ]", "it belongs inside 'dynamic_batching'"),
        ("dynamic_batching { max_batch_size: 4 }", "it belongs at the top level"),
        ("input { data_type: FP32 }", "did you mean 'TYPE_FP32'?"),
        ("input { data_type: TYPE_FLOAT16 }", "did you mean 'TYPE_FP16'?"),
        ("input { data_type: TYPE_FLOAT }", "did you mean 'TYPE_FP32'?"),
        ("input { data_type: TYPE_BYTES }", "did you mean 'TYPE_STRING'?"),
        ('input { data_type: "TYPE_FP32" }', "takes a bare name"),
        ("input { data_type: 99 }", "99 is not a value of 'data_type'"),
        ("instance_group { kind: TPU9 }", "one of KIND_AUTO, KIND_GPU, KIND_CPU, KIND_MODEL"),
        ("max_batch_size: ${size} input { dims: ${n} }", "placeholder that was never filled in (also unfilled: ${n})"),
        ("max_batch_size: {{ size }}", "'{{ size }}' looks like a template's placeholder"),
        ("max_batch_size: MAX_BATCH", "'MAX_BATCH' looks like a template's placeholder"),
        ("max_batch_size:\ninput [ ]", "expected a value for 'max_batch_size'"),
        ("ensemble_scheduling { step { input_map { source_index: 0 } } }", "input_map { key: "),
        ("ensemble_scheduling { step { output_map { destination_index: 0 } } }", "output_map { key: "),
        ("dynamic_batching { } sequence_batching { }", "'sequence_batching' cannot be set together with 'dynamic_"),
        ('name: "b"', "'name' is set twice, here and on line 1"),
        ('metric_tags { key: "a" key: "b" }', "give each entry its own 'metric_tags' block"),
        ('parameters { key: "a" value: "b" }', 'value { string_value: "b" }'),
        ('parameters { threads: "2" }', 'parameters { key: "NAME"'),
        ("backend: \u201cpython\u201d", "typographic quote"),
        ("backend: python", "'backend' takes text in quotes"),
        ('backend: "python\nplatform: "x"', "has no closing quote"),
        ('default_model_filename: "C:\\Users"', "bad escape"),
        ("input { dims: [ \u20131 ] }", "U+2013 (EN DASH)"),
        ("input { dims: [ None ] }", "-1 for any size"),
        ("input { dims: [ 1,, ] }", "expected a value for 'dims'"),
        ("input [ { } { } ]", "expected ',' or the ']' that closes 'input'"),
        ("input {\n", "the '}' that closes 'input' of line 3 but found the end of the file"),
        ("max_batch_size = 8", "expected ':' or '{' after 'max_batch_size'"),
        ("max_batch_size: [ 8 ]", "takes one value, not a list"),
        ("max_batch_size { }", "not a block"),
        ("// a comment", "comments start with '#'"),
        pytest.param("a {" * 5000, "unknown field 'a'", id="deep"),
    ],
)
def test_a_mistake_gets_its_line_and_its_cause(read, text, message):
    with pytest.raises(InvalidArgument, match=r"config\.pbtxt:3: ") as caught:
        read(f'name: "a"\n# "a comment"\n{text}')
    assert message in caught.value.message


@pytest.mark.parametrize(
    ("text", "message"), [('{"name": "a"}', "this is JSON"), ("version https://git-lfs.example/v1", "Git LFS")]
)
def test_another_kind_of_file_is_named(read, text, message):
    with pytest.raises(InvalidArgument, match=message):
        read(text)


@given(st.integers(0, len(TEXT)), st.integers(0, 12), st.text("{}[]<>:,;\"'#\\\n -.0aé$", max_size=3))
def test_any_damage_parses_or_is_given_a_line(read, start, length, inserted):
    try:
        config = read(TEXT[:start] + inserted + TEXT[start + length :]).config
    except InvalidArgument as error:
        assert 1 <= int(error.message.split(":")[1]) <= TEXT.count("\n") + 4
    else:
        assert normalise(config) == config


def test_json_may_be_spelt_as_protobuf_spells_it(read):
    text = '{"maxBatchSize": "8", "input": [{"dims": ["-1", 4], "data_type": "type_fp32", "optional": "true"}]}'
    expected = read("max_batch_size: 8 input { dims: [ -1, 4 ] data_type: TYPE_FP32 optional: true }")
    assert parse_json(text, "load").config == expected.config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"max_bach_size": 8}', "load: unknown field 'max_bach_size'; did you mean 'max_batch_size'?"),
        ('{"input": [{}, {"dim": [1]}]}', "did you mean 'dims'? (in 'input[1]')"),
        ('{"input": [{"data_type": "FP32"}]}', "did you mean 'TYPE_FP32'?"),
        ('{"input": [{"data_type": true}]}', "True is not a value of 'data_type'"),
        ('{"input": [{"dims": [1.5]}]}', "'input[0].dims' takes whole numbers"),
        ('{"max_batch_size": Infinity}', "'max_batch_size' takes a whole number"),
        ('{"parameters": {"a": "b"}}', "'parameters[a]' must be an object"),
        ('{"dynamic_batching": {}, "sequence_batching": {}}', "cannot be set together"),
        ('{"\\ud800": 1}', "unknown field '\\ud800'"),
        ('{"parameters": {"\\ud800": {}}}', "'parameters[\\ud800]' takes text"),
        ("[]", "a config must be an object"),
        ('name: "a"', "a JSON object, not config.pbtxt text"),
        ('{\n"name": }', "load:2: not JSON"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * (4 * 2**20 + 1), "larger than the limit", id="large"),
    ],
)
def test_bad_json_names_its_fault(text, message):
    with pytest.raises(InvalidArgument) as caught:
        parse_json(text, "load")
    assert message in caught.value.message


def test_normalise_names_the_field_that_a_backend_got_wrong():
    with pytest.raises(ConfigError) as caught:
        normalise({"output": [{"name": "y", "dims": (1, 2), "dtype": "TYPE_FP32"}]})
    assert caught.value.field == "output[0].dtype"
