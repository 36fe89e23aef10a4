"""config.pbtxt, through reading, the checks, and the explanation of each fault. protobuf is the other reader."""

import json
import tempfile
from pathlib import Path

from google.protobuf import text_format
from stress.fuzz.mutations import INTEGERS, change_protobuf, change_tokens

from despina.base.errors import ConfigError, InvalidArgument
from despina.config import ConfigFile, fill_defaults, normalise, parse_json, read_config, to_message, validate, warnings
from despina.config.convert import to_dict
from despina.engine.inspection import Inspection, _salvage
from despina.engine.models.config_checks import ModelParameters, check_with_plugins
from despina.schema import message_class
from despina.server.plugins import load_plugins

PLUGINS = load_plugins()
Message = message_class("ModelConfig")
FILE = Path(tempfile.mkdtemp(), "config.pbtxt")
TOKENS = [
    *(bytes([each]) for each in b"[]{}<>,;:#'\"\\\n-"),
    *(str(number).encode() for number in INTEGERS),
    *(b"1e400", b"nan", b"0x1f", b"true", b'"\\xff"', b'"\\ud800"', b'"\\U00110000"', b"[a.b]", "\u201c".encode()),
]
WORDS = ["", "x", "y", "1", "-1", "nan", "1e400", "é", "..", "despina.pad", "despina.hosting", "checksum", "MD5:x"]
SCHEDULED = """
name: "m" max_batch_size: 4 version_policy { specific { versions: [1, 2] } }
input { name: "x" data_type: TYPE_FP32 dims: [-1, 2] reshape { shape: [-1, 1, 2] } }
output { name: "y" data_type: TYPE_STRING dims: 1 label_filename: "l.txt" }
instance_group [{ count: 2 kind: KIND_GPU gpus: 0 rate_limiter { resources { name: "r" count: 1 } } },]
model_warmup { name: "w" batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: [1, 2] zero_data: true } } }
"""
DYNAMIC = "dynamic_batching { preferred_batch_size: 2 priority_levels: 2 default_priority_level: 1 }"
SEQUENCE = """sequence_batching {
  control_input { name: "s" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
  state { input_name: "i" output_name: "o" data_type: TYPE_INT32 dims: 1
          initial_state { data_type: TYPE_INT32 dims: 1 zero_data: true } }
}"""


def seeds():
    examples = sorted(Path(__file__).parents[4].glob("examples/fraud/models/*/config.pbtxt"))
    return [*map(Path.read_bytes, examples), *((SCHEDULED + each).encode() for each in (DYNAMIC, SEQUENCE))]


def their_reading(data):
    try:
        return text_format.Parse(data.decode(), Message())
    except (text_format.ParseError, ValueError, TypeError, RecursionError):
        return None


def mutate(data, chance):
    if chance.random() < 0.4 or (message := their_reading(data)) is None:
        return change_tokens(data, chance, TOKENS)
    changed = Message.FromString(change_protobuf(message.SerializeToString(), chance, Message, WORDS))
    return text_format.MessageToString(changed, as_one_line=chance.random() < 0.5).encode()


def check(data):
    FILE.write_bytes(data)
    expected = None
    # Despina takes more encodings and line ends than protobuf does.
    if (message := None if any(mark in data for mark in (b"\0", b"\r", b"\xef")) else their_reading(data)) is not None:
        try:
            expected = json.dumps(to_dict(message))
        except ConfigError:
            expected = None
    try:
        file = read_config(FILE)
    except InvalidArgument as error:
        assert expected is None and str(FILE) in error.message
        try:
            _salvage(Inspection(None, ConfigFile(normalise({}), str(FILE))), FILE)
        except InvalidArgument:
            return "not text"
        return "refused"
    assert expected in (None, text := json.dumps(file.config))
    try:
        normalise(file.config)
    except ConfigError:
        return "faulty"  # Only protobuf's text can hold NaN, and a load refuses it here.
    assert json.dumps(parse_json(text, "").config) == text
    config = fill_defaults({**file.config, "name": "m", "backend": file.config["backend"]}, gpus=[0], cpu_instances=1)
    faults = list(validate(config, gpus=[0]))
    faults += check_with_plugins(config, PLUGINS, completed=not faults)[0]
    try:
        ModelParameters.read(config, PLUGINS)
    except ConfigError as error:
        faults.append(error)
    if not faults:
        to_message(config)
    for fault in (*faults, *warnings(config)):
        assert file.explain(fault).startswith(str(FILE))
    return "faulty" if faults else "accepted"
