"""Points generated requests at real models, and keeps them from naming anything that the test does not own."""

import json

from stress.fuzz.mutations import change_value
from stress.fuzz.served import ECHOED, write_models
from stress.fuzz.tensors import sample
from support.control import TENSORS, write_adder

from despina.testing import write_model

TALKER = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            text = pb.get_input_tensor_by_name(request, "text_input").as_numpy()
            sender.send(pb.InferenceResponse([pb.Tensor("text_output", text)]), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
EMBEDDER = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        rows = [len(request.inputs()[0].as_numpy()) for request in requests]
        return [pb.InferenceResponse([pb.Tensor("embedding", np.ones((count, 4), np.float32))]) for count in rows]
"""
RANKER = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        texts = [pb.get_input_tensor_by_name(request, "document").as_numpy() for request in requests]
        scores = [np.array([[len(text)] for text in each.ravel()], np.float32) for each in texts]
        return [pb.InferenceResponse([pb.Tensor("score", each)]) for each in scores]
"""
RANKER_CONFIG = """max_batch_size: 2
input [{ name: "query" data_type: TYPE_STRING dims: 1 }, { name: "document" data_type: TYPE_STRING dims: 1 }]
output { name: "score" data_type: TYPE_FP32 dims: 1 }
"""
LISTENER = """
import json
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            text = pb.get_input_tensor_by_name(request, "audio").as_numpy()[0].decode(errors="replace")
            outputs = {"text": text, "segments": json.dumps([{"start": 0.25, "end": 3661.5, "text": text}])}
            tensors = [pb.Tensor(name, np.array([value.encode()], object)) for name, value in outputs.items()]
            responses.append(pb.InferenceResponse(tensors))
        return responses
"""
LISTENER_CONFIG = """
input { name: "audio" data_type: TYPE_STRING dims: 1 }
input { name: "timestamps" data_type: TYPE_STRING dims: 1 optional: true }
input { name: "translate" data_type: TYPE_BOOL dims: 1 optional: true }
output [{ name: "text" data_type: TYPE_STRING dims: 1 }, { name: "segments" data_type: TYPE_STRING dims: 1 }]
"""
TEMPLATE = (
    "{{ a }} Use <tool_call> for {{ tools | tojson }}. {% for it in messages %}{{ it.role }}: {{ it.content }} "
    "{% for call in it.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
)
TEXT_INPUT = 'input { name: "text_input" data_type: TYPE_STRING dims: 1 }'
TALKER_CONFIG = f"""{TEXT_INPUT}
input {{ name: "sampling_parameters" data_type: TYPE_STRING dims: 1 optional: true }}
output {{ name: "text_output" data_type: TYPE_STRING dims: -1 }}
model_transaction_policy {{ decoupled: true }}
parameters {{ key: "chat_template" value {{ string_value: "{TEMPLATE}" }} }}
"""
INPUTS = {
    **{name.lower(): (name, [2, 2], sample(name)) for name in ECHOED},
    **{name: ("FP32", [1, 1], [1]) for name in ("adder", "chain")},
    "lookup": ("INT64", [1, 1], [3]),
}
CALL = {"id": "a", "function": {"name": "f", "arguments": '{"a": 1}'}}
SAID = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
CHATS = [
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}], "chat_template_kwargs": {"a": 1}},
    {
        "messages": [
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": SAID, "tool_call_id": "a"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
    },
    {
        "messages": [{"role": "user", "content": "Hello"}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    },
]
CONFIGS = ["", "{}", "[", '{"max_batch_size": 2}', '{"backend": "none"}', '{"input": [{"dims": [0]}]}', '"\\ud800"']


def write_repository(root):
    """Only `spare` is loaded and unloaded, and only `staged` is rolled out."""
    write_models(root)
    write_adder(root, "spare", 1)
    write_adder(root, "staged", 1, 2, config=TENSORS)
    write_model(root, "talker", TALKER_CONFIG, {"1/model.py": TALKER})
    config = f'max_batch_size: 4 {TEXT_INPUT} output {{ name: "embedding" data_type: TYPE_FP32 dims: 4 }}'
    write_model(root, "embedder", config, {"1/model.py": EMBEDDER})
    write_model(root, "ranker", RANKER_CONFIG, {"1/model.py": RANKER})
    write_model(root, "listener", LISTENER_CONFIG, {"1/model.py": LISTENER})
    return root


def good_request(path, chance, memory):
    """Path parameters and a body that the route should take."""
    model = next((name for name in INPUTS if f"/models/{name}/" in path), None) or chance.choice(list(INPUTS))
    datatype, shape, data = INPUTS[model]
    options = {"stream": chance.random() < 0.3, "max_tokens": 4}
    upload = {"model": "listener", "file": "RIFF", "response_format": chance.choice(["json", "srt", "verbose_json"])}
    bodies = {
        "/infer": {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}]},
        "/predict": [{"x": data[: shape[1]]}] * 5,
        ":predict": {"instances": [data[: shape[1]]]},
        "/generate": {"x": data},
        "/generate_stream": {"x": data},
        "/load": {"parameters": {"config": chance.choice(CONFIGS)}},
        "/stage": {"version": chance.choice([1, 2]), "share": 0.5},
        "/promote": {"version": chance.choice([1, 2])},
        "/rollback": {"version": 3},
        "/setting": {"trace_level": ["TIMESTAMPS"], "trace_rate": "1", "trace_count": "5", "log_frequency": "0"},
        "/logging": {"log_format": chance.choice(["default", "JSON"]), "log_verbose_level": 1, "log_info": True},
        "/register": {"key": memory, "byte_size": 16, "offset": 0},
        "/completions": {"model": "talker", "prompt": ["Once"], "n": 2, "stop": ["c"], "echo": True, **options},
        "/chat/completions": {"model": "talker", **chance.choice(CHATS), **options},
        "/embeddings": {"model": "embedder", "input": ["Hello"]},
        "/rerank": {"model": "ranker", "query": "Who?", "documents": ["a", {"text": "bb"}, "c"], "top_n": 2},
        **dict.fromkeys(("/transcriptions", "/translations"), upload),
    }
    body = next((bodies[end] for end in reversed(bodies) if path.endswith(end)), {})
    if "/cuda" in path and body:
        body = {"raw_handle": {"b64": "A" * 86 + "=="}, "device_id": 0, "byte_size": 16}
    name = "staged" if "/rollout" in path else "spare" if "/repository/" in path or "load" in path else model
    region = f"other{chance.randrange(100)}" if path.endswith("/register") else "kept"
    version = "2" if name == "adder" else "1"
    return {"model": name, "version": version, "region": region, "repository": "", "name": "talker"}, body


def aimed_body(good, generated, chance):
    """The good body, as it is, with changes, or with some of the generated one's fields; or the generated one."""
    luck = chance.random()
    if luck < 0.3:
        return good
    if luck > 0.85:
        return generated | {"model": good["model"]} if "model" in good and isinstance(generated, dict) else generated
    if luck < 0.6 or not isinstance(generated, dict):
        return change_value(good, chance)
    if not isinstance(good, dict):
        return [*good, generated]
    return good | {key: value for key, value in generated.items() if key != "model" and chance.random() < 0.4}


def as_form(body):
    """Any JSON value as the parts of a form, for `requests`. The part `file` is an upload."""
    fields = body if isinstance(body, dict) and body else {"file": body}

    def content(value):
        return value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")

    return [(ascii(name)[1:-1], ("a.wav" if name == "file" else None, content(it))) for name, it in fields.items()]


def confined(body, folder, memory):
    """The body with every setting that could name a file, a host or shared memory made the test's own."""
    if not isinstance(body, dict):
        return body
    own = {"log_file": str(folder / "log"), "trace_file": str(folder / "trace"), "url": str(folder)}
    body = {key: own.get(key, value) for key, value in body.items()}
    if isinstance(body.get("key"), str) and not body["key"].startswith(memory):
        body["key"] = memory + body["key"]
    parameters = body.get("parameters")
    if isinstance(parameters, dict) and isinstance(parameters.get("config"), str):
        config = parameters["config"]
        body["parameters"] = parameters | {"config": config if config in CONFIGS else json.dumps(config)}
    return body
