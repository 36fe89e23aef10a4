"""The repository that both servers serve. Triton starts two processes for a model, so each model has several uses."""

import struct
import textwrap

import numpy as np
from compatibility.side_by_side.asking import tensor

from despina.base.datatypes import BY_NAME
from despina.testing import write_model

DATATYPES = list(BY_NAME)
SAMPLES = {
    **{name: [0, np.iinfo(it.dtype).max, np.iinfo(it.dtype).min + 1] for name, it in BY_NAME.items() if "INT" in name},
    "BOOL": [True, False],
    "FP16": [1.5, -65504.0, 0.0],
    "BF16": [1.5, -256.0, 0.0],
    "FP32": [0.1, -3e38, 1.0],
    "FP64": [0.1, -1e308, 1.0],
    "BYTES": ["café", "", "two words"],
}

CODES = {
    "UNKNOWN": (400, "UNKNOWN"),
    "INTERNAL": (500, "INTERNAL"),
    "NOT_FOUND": (404, "NOT_FOUND"),
    "INVALID_ARG": (400, "INVALID_ARGUMENT"),
    "UNAVAILABLE": (503, "UNAVAILABLE"),
    "UNSUPPORTED": (501, "UNIMPLEMENTED"),
    "ALREADY_EXISTS": (400, "ALREADY_EXISTS"),
    "CANCELLED": (400, "CANCELLED"),
}
"""The codes of a model's error, with their HTTP and gRPC statuses."""

A = tensor("A", "INT32", [1, 4], [1, 2, 3, 4])
B = tensor("B", "INT32", [1, 4], [10, 20, 30, 40])

_CLASS = """
import json, pathlib, time
import numpy as np
import triton_python_backend_utils as pb

def value(request, name):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def answer(**outputs):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in outputs.items()])

def failure(code):
    return pb.InferenceResponse(error=pb.TritonError("as it was asked", getattr(pb.TritonError, code)))

def report(facts):
    return answer(SEEN=np.array([json.dumps(facts, sort_keys=True)], object))

class TritonPythonModel:
    def execute(self, requests):
        self.batch = requests
        return [self.answer(request) for request in requests]
"""

ECHO = """
def answer(self, request):
    return pb.InferenceResponse(sorted(request.inputs(), key=pb.Tensor.name))
"""

ADD = """
def answer(self, request):
    a, b = value(request, "A"), value(request, "B")
    if a[0, 0] == -1:
        return pb.InferenceResponse(error=pb.TritonError("minus one is refused", pb.TritonError.INVALID_ARG))
    return answer(SUM=a + b, DIFFERENCE=a - b)
"""

# Reports what it was given. Parameters can make it fail, or wait for a file.
PROBE = """
def answer(self, request):
    orders = json.loads(request.parameters())
    if gate := orders.pop("gate", None):
        pathlib.Path(gate + ".entered").touch()
        while not pathlib.Path(gate).exists() and not request.is_cancelled():
            time.sleep(0.005)
        if request.is_cancelled():
            pathlib.Path(gate + ".cancelled").touch()
    if "raise" in orders:
        raise ValueError(orders["raise"])
    if "fail" in orders:
        return failure(orders["fail"])
    inputs = {it.name(): [str(it.as_numpy().dtype), it.shape(), str(it.as_numpy().tolist())] for it in request.inputs()}
    facts = dict(id=request.request_id(), sequence=request.correlation_id(), flags=request.flags())
    return report(dict(facts, parameters=orders, inputs=inputs, timeout=request.timeout(), batch=len(self.batch)))
"""

COUNT = """
def execute(self, requests):
    for request in requests:
        sender, orders = request.get_response_sender(), json.loads(request.parameters())
        for number in range(value(request, "COUNT").item()):
            sender.send(answer(NUMBER=np.array([number], np.int32)))
        last = answer(NUMBER=np.array([-1], np.int32)) if "last" in orders else None
        if "fail" in orders:
            last = failure(orders["fail"])
        sender.send(last, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

TOTAL = """
def answer(self, request):
    total = value(request, "X") + value(request, "BEFORE")
    return answer(TOTAL=total, AFTER=total)
"""

BROKEN = """
def initialize(self, args):
    raise ValueError("no weights")
"""


def _tensors(kind, datatype, dims, *names, more=""):
    return "".join(f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {more} }}\n' for name in names)


def _both_ways(datatype, dims, name):
    return _tensors("input", datatype, dims, name) + _tensors("output", datatype, dims, name)


def _every_type():
    for name in DATATYPES:
        datatype = name.replace("BYTES", "STRING")
        yield _tensors("input", datatype, [-1], name, more="optional: true")
        yield _tensors("output", datatype, [-1], name, more='label_filename: "labels.txt"' * (name == "FP32"))


def _control(kind, values):
    return f'control_input {{ name: "{kind}" control {{ kind: CONTROL_SEQUENCE_{kind} {values} }} }}'


_TERMS = "max_batch_size: 4\n" + _tensors("input", "INT32", [4], "A", "B")
_SUMMING = _TERMS + _tensors("output", "INT32", [4], "SUM")
# The model gives its outputs in the other order.
ADDING = _TERMS + _tensors("output", "INT32", [4], "DIFFERENCE", "SUM")
_SEEN = _tensors("output", "STRING", [1], "SEEN")
_SEQUENCE = "max_batch_size: 2 sequence_batching { max_sequence_idle_microseconds: 600000000 %s }\n"
_X = _tensors("input", "INT32", [1], "X")
_CONTROLS = (
    _control("START", "int32_false_true: [0, 1]")
    + _control("END", "fp32_false_true: [0, 1]")
    + _control("READY", "bool_false_true: [false, true]")
    + _control("CORRID", "data_type: TYPE_UINT64")
)
_STATE = """oldest { max_candidate_sequences: 4 } state {
    input_name: "BEFORE" output_name: "AFTER" data_type: TYPE_INT32 dims: 1
    initial_state { name: "zero" data_type: TYPE_INT32 dims: 1 zero_data: true }
}"""
_QUEUE = """dynamic_batching {
    priority_levels: 2 default_priority_level: 2
    default_queue_policy { max_queue_size: 1 allow_timeout_override: true default_timeout_microseconds: 600000000 }
}"""

LOADED = {
    "echo": ("max_batch_size: 8\n" + "".join(_every_type()), ECHO),
    "add": (ADDING + "version_policy { all {} }", ADD),
    "pairs": (_both_ways("FP32", [-1, 2], "X"), ECHO),
    "text": ("max_batch_size: 2\n" + _both_ways("STRING", [1], "X"), ECHO),
    "probe": (
        _tensors("input", "FP32", [-1, -1], "X", more="optional: true")
        + _tensors("input", "INT32", [4], "SQUARE", more="optional: true reshape { shape: [2, 2] }")
        + _SEEN,
        PROBE,
    ),
    "count": (
        _tensors("input", "INT32", [1], "COUNT")
        + _tensors("output", "INT32", [1], "NUMBER")
        + "model_transaction_policy { decoupled: true }",
        COUNT,
    ),
    "controls": (_SEQUENCE % _CONTROLS + _X + _SEEN, PROBE),
    "total": (_SEQUENCE % _STATE + _X + _tensors("output", "INT32", [1], "TOTAL"), TOTAL),
    "ragged": (
        "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 600000000 }\n"
        + _tensors("input", "INT32", [-1], "X", more="allow_ragged_batch: true")
        + _SEEN,
        PROBE,
    ),
    "queue": (f"max_batch_size: 1 {_QUEUE}\n" + _X + _SEEN, PROBE),
    "cached": (ADDING + "response_cache { enable: true }", ADD),
    # Only test_counters.py asks these two, so that their counts do not depend on the order of the tests.
    "counted": (ADDING + 'metric_tags { key: "team" value: "a b" }', ADD),
    "counted_cache": (ADDING + "response_cache { enable: true }", ADD),
}
UNLOADED = {"spare": (ADDING, ADD), "broken": (ADDING, BROKEN), "misspelt": ("max_bach_size: 4", ADD)}

_ENSEMBLE = """platform: "ensemble" ensemble_scheduling { step {
    model_name: "%s" model_version: -1
    input_map [{ key: "A" value: "A" }, { key: "B" value: "B" }]
    output_map { key: "SUM" value: "SUM" } %s
} }
"""

FLAGS = [
    "--model-control-mode=explicit",
    *(f"--load-model={name}" for name in (*LOADED, "pipeline")),
    "--cache-config=local,size=1048576",
    "--metrics-config=summary_latencies=true",
    "--http-header-forward-pattern=^x-tenant",
    "--grpc-header-forward-pattern=^x-tenant",
]


def source(methods):
    return _CLASS + textwrap.indent(methods, "    ")


def write_repository(root):
    for name, (config, methods) in (LOADED | UNLOADED).items():
        files = {f"{version}/model.py": source(methods) for version in ((1, 3) if name == "add" else (1,))}
        write_model(root, name, f'backend: "python"\n{config}', files)
    (root / "echo/labels.txt").write_text("cup\ncoffee mug\n\ncafé\n", encoding="utf-8")
    write_model(root, "pipeline", _SUMMING + _ENSEMBLE % ("add", ""), {})
    second = 'output_map { key: "DIFFERENCE" value: "DIFFERENCE" }'
    write_model(root, "spare_pipeline", ADDING + _ENSEMBLE % ("spare", second), {})
    return root


def packed(datatype, values):
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, values))
    if datatype == "BF16":
        return np.array(values, "<f4").view("<u2")[1::2].tobytes()
    return np.array(values, BY_NAME[datatype].dtype).tobytes()
