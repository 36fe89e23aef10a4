"""Models and clients for the tests of metrics, logs and traces. Real Triton runs these models too."""

import httpx
import numpy as np
import tritonclient.grpc
from prometheus_client.parser import text_string_to_metric_families

from despina.testing import write_model

TENSORS = """
max_batch_size: 8
input [{name: "x", data_type: TYPE_FP32, dims: [2]}]
output [{name: "y", data_type: TYPE_FP32, dims: [2]}]
"""
PYTHON = TENSORS + 'backend: "python"\ninstance_group [{kind: KIND_CPU}]\n'

ECHO = """
import json, os, time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request, json.loads(request.parameters())) for request in requests]

    def answer(self, request, wishes):
        if "say" in wishes:
            getattr(pb_utils.Logger, "log_" + wishes.get("level", "info"))(wishes["say"])
        if "tell" in wishes:
            with open(wishes["tell"], "w") as file:
                json.dump({"parameters": wishes, "context": request.trace().get_context()}, file)
        while "gate" in wishes and not os.path.exists(wishes["gate"]):
            time.sleep(0.01)
        time.sleep(wishes.get("sleep_ms", 0) / 1000)
        if "exit" in wishes:
            os._exit(1)
        if "raise" in wishes:
            raise eval(wishes.get("kind", "ValueError"))(wishes["raise"])
        if "fail" in wishes:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(wishes["fail"]))
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", request.inputs()[0].as_numpy())])
"""

CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        calls = [
            pb_utils.InferenceRequest(
                model_name="pipeline", inputs=request.inputs(), requested_output_names=["y"], trace=request.trace()
            )
            for request in requests
        ]
        return [pb_utils.InferenceResponse(call.exec().output_tensors()) for call in calls]
"""

STREAM = """
import time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender, x = request.get_response_sender(), request.inputs()[0].as_numpy()
            for _ in range(int(x[0, 0])):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        time.sleep(0.05)  # So that the requests end before their batch.
"""

PIPELINE = """
platform: "ensemble"
ensemble_scheduling {
  step [{model_name: "echo", model_version: -1, input_map {key: "x", value: "x"}, output_map {key: "y", value: "y"}}]
}
"""


def write_echo(repository, name="echo", config=""):
    write_model(repository, name, PYTHON + config, {"1/model.py": ECHO})
    return repository


def write_family(repository):
    """`caller` calls the ensemble `pipeline`, whose one step is `echo`."""
    write_echo(repository)
    write_model(repository, "pipeline", TENSORS + PIPELINE, {})
    write_model(repository, "caller", PYTHON, {"1/model.py": CALLER})
    return repository


def write_stream(repository, config=""):
    """`stream` sends as many responses as its first number says."""
    write_model(
        repository, "stream", PYTHON + "model_transaction_policy {decoupled: true}\n" + config, {"1/model.py": STREAM}
    )
    return repository


# Each call has its own connection, since an open one would hold up Triton's exit, and threads that share a pool without
# keep-alive close each other's. Nothing here uses TLS, and loading the trusted certificates is slow.
_CLIENT = {"timeout": 120, "trust_env": False, "verify": False}


def post(server, path, body=None, headers=None):
    return httpx.post(f"http://{server.http}{path}", json=body, headers=headers, **_CLIENT)


def get(server, path):
    return httpx.get(f"http://{server.http}{path}", **_CLIENT)


def infer(server, model, rows=((1, 2.5),), *, id="", headers=None, status=200, **parameters):
    tensor = {"name": "x", "datatype": "FP32", "shape": list(np.shape(rows)), "data": np.ravel(rows).tolist()}
    body = {"inputs": [tensor], "parameters": parameters, **({"id": id} if id else {})}
    response = post(server, f"/v2/models/{model}/infer", body, headers)
    assert response.status_code == status, response.text
    return response


def _grpc_inputs(rows):
    x = np.array(rows, np.float32)
    return [tritonclient.grpc.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]


def infer_grpc(server, model, rows=((1, 2.5),), **options):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        return client.infer(model, _grpc_inputs(rows), **options).as_numpy("y")


def stream(server, count, headers=None):
    """Have `stream` send `count` responses, and wait for them."""
    errors = []
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: errors.append(error), headers=headers)
        client.async_stream_infer("stream", _grpc_inputs([[count, 0]]))
    assert errors == [None] * count


def scrape(server):
    response = httpx.get(f"http://{server.metrics}/metrics", **_CLIENT)
    assert response.status_code == 200
    return response.text


def samples(page, name, **labels):
    """The samples of a name that have these labels, as Prometheus's own client parses them."""
    # It adds `_total` to a counter that lacks it.
    return [
        sample
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name in (name, f"{name}_total") and labels.items() <= sample.labels.items()
    ]


def value(page, name, **labels):
    (sample,) = samples(page, name, **labels)
    return sample.value
