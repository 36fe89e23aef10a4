"""Python models that run the code in their requests, so that each test can say what its models do."""

import concurrent.futures
import contextlib
import json
import queue
import socket
import textwrap
import time

import httpx
import numpy as np
import tritonclient.grpc as grpc

from despina.testing import write_model

PATIENCE = 120

PRELUDE = """\
import asyncio, json, os, threading, time
import numpy as np
import triton_python_backend_utils as pb

def answer(**arrays):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in arrays.items()])

def values(request, name="X"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def call(model, x=(1, 0), outputs=("Y",), **options):
    inputs = [pb.Tensor("X", np.array(x, np.float32))]
    return pb.InferenceRequest(inputs=inputs, requested_output_names=list(outputs), model_name=model, **options)

def show(response):
    if response.has_error():
        return int(response.error().code()), response.error().message()
    return {tensor.name(): tensor.as_numpy().tolist() for tensor in response.output_tensors()}

"""

# A model runs the request parameter that has its own name. The code may change `y`, or set `response` or `told`.
PUPPET = """
def note(path, text=""):
    with open(path, "a") as file:
        file.write(f"{text}\\n")

def until(condition):
    while not condition():
        time.sleep(0.005)

class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]
        self.decoupled = pb.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))

    def execute(self, requests):
        responses = [self.run(request, len(requests)) for request in requests]
        return None if self.decoupled else responses

    def run(self, request, batch):
        parameters = json.loads(request.parameters())
        x = pb.get_input_tensor_by_name(request, "X")
        x = x and x.as_numpy()
        names = dict(globals(), self=self, request=request, batch=batch, parameters=parameters, x=x, y=x, z=None)
        names["ask"] = lambda model, x=(1,), **options: call(model, x, parameters=parameters, **options)
        if self.decoupled:
            sender = request.get_response_sender()
            names.update(send=lambda y: sender.send(answer(Y=np.float32(y))), finish=lambda: sender.send(flags=1))
        exec(parameters.get(self.name, ""), names)
        if "told" in names:
            return answer(Y=np.array([json.dumps(names["told"])], object))
        outputs = {name.upper(): np.asarray(names[name], np.float32) for name in "yz" if names[name] is not None}
        return names.get("response") or answer(**outputs)
"""

TENSORS = """
input { name: "X" data_type: TYPE_FP32 dims: -1 }
output [{ name: "Y" data_type: TYPE_FP32 dims: -1 }, { name: "Z" data_type: TYPE_FP32 dims: -1 }]
"""
DECOUPLED = TENSORS + "model_transaction_policy { decoupled: true }"


def source(body):
    return f"{PRELUDE}class TritonPythonModel:\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"


def parameter(key, value):
    return f' parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def write_puppet(repository, name, config=TENSORS, at_import="", files=None):
    files = {"1/model.py": f"{PRELUDE}{at_import}\n{PUPPET}", **(files or {})}
    return write_model(repository, name, f'backend: "python" {config}', files)


def write_ensemble(repository, name, *steps, inputs="X", outputs="Y", config=""):
    """A step such as `double X=a : Y=b` maps the model's X to tensor `a`. An input that ends in `?` is optional."""
    for side, names in (("input", inputs), ("output", outputs)):
        for tensor in names.split():
            optional = "optional: true" * tensor.endswith("?")
            config += f'\n{side} {{ name: "{tensor.rstrip("?")}" data_type: TYPE_FP32 dims: -1 {optional} }}'
    config += '\nplatform: "ensemble" ensemble_scheduling {'
    for step in steps:
        if ":" not in step.split():
            config += f"\n{step}"
            continue
        model, *words = step.split()
        config += f'\nstep {{ model_name: "{model}" model_version: -1'
        for index, word in enumerate(words):
            if word != ":":
                side = "input" if index < words.index(":") else "output"
                config += ' {}_map {{ key: "{}" value: "{}" }}'.format(side, *word.split("="))
        config += " }"
    return write_model(repository, name, config + "\n}", {})


# Each call has its own connection. Nothing here uses TLS, and loading the trusted certificates is slow.
_CLIENT = {"timeout": PATIENCE, "trust_env": False, "verify": False}


def get(server, path):
    return httpx.get(f"http://{server.http}/v2/{path}", **_CLIENT)


def post(server, path, **body):
    return httpx.post(f"http://{server.http}/v2/{path}", json=body, **_CLIENT)


def floats(*values, name="X"):
    return {"name": name, "datatype": "FP32", "shape": [len(values)], "data": values}


def infer(server, model, x=(1,), /, **parameters):
    return post(server, f"models/{model}/infer", inputs=[floats(*x)], parameters=parameters)


def outputs(reply):
    assert reply.status_code == 200, reply.text
    return {output["name"]: output["data"] for output in reply.json()["outputs"]}


def tell(server, model, code, /, **parameters):
    """What the code leaves in `told`."""
    return json.loads(outputs(infer(server, model, **{model: code}, **parameters))["Y"][0])


def later(function, *arguments, **options):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **options)
    pool.shutdown(wait=False)
    return future


def state(server, model):
    (row,) = [row for row in post(server, "repository/index").json() if row["name"] == model]
    return row.get("state"), row.get("reason", "")


def statistics(server, model):
    return get(server, f"models/{model}/stats").json()["model_stats"][0]


def metric(server, name, model):
    lines = httpx.get(f"http://{server.metrics}/metrics", **_CLIENT).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{") and f'model="{model}"' in line)


def pending(server, model):
    return metric(server, "nv_inference_pending_request_count", model)


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def settled(measure, quiet=1.0):
    """The measure once it is true and has stopped changing."""
    deadline = time.monotonic() + PATIENCE
    value = None
    while value != (value := measure()) or not value:
        assert time.monotonic() < deadline, f"it has reached {value} and not settled"
        time.sleep(quiet)
    return value


@contextlib.contextmanager
def open_request(server, path, **body):
    """A connection that has sent a request and reads nothing by itself. Leaving the block hangs up."""
    host, port = server.http.split(":")
    content = json.dumps(body).encode()
    with socket.create_connection((host, int(port)), PATIENCE) as connection:
        head = f"POST /v2/{path} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        yield connection


def grpc_floats(values):
    array = np.float32(values)
    return [grpc.InferInput("X", array.shape, "FP32").set_data_from_numpy(array)]


def stream(server, model, *requests, **parameters):
    """Each request's events, up to its final one: values, an error's text, or None for the bare flag."""
    arrived = queue.Queue()
    events = {str(index): [] for index in range(len(requests))}
    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: arrived.put((result, error)))
        for id, values in zip(events, requests, strict=True):
            client.async_stream_infer(
                model, grpc_floats(values), request_id=id, enable_empty_final_response=True, parameters=parameters
            )
        unfinished = len(requests)
        while unfinished:
            result, error = arrived.get(timeout=PATIENCE)
            if error:
                events["0"].append(error.message())
                break
            y, response = result.as_numpy("Y"), result.get_response()
            events[response.id].append(None if y is None else y.tolist())
            unfinished -= response.parameters["triton_final_response"].bool_param
        client.stop_stream(cancel_requests=True)
    return list(events.values())
