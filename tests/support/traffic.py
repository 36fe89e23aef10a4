"""Puts requests into a real server's queues in a known order, and shows what its models were given.

The `recorder` model answers with its whole batch. A negative `X` holds it in `execute` until the test lets go.
"""

import contextlib
import itertools
import json
import queue
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import httpx
import numpy as np
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from support.triton import TritonProcess, wait_until
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from despina.testing import ServerProcess, write_model

SERVERS = {"triton": TritonProcess, "despina": ServerProcess}
PATIENCE = 60
FULL = "[request id: <id_unknown>] Exceeds maximum queue size"

RECORDER = """
import json, pathlib, time
import numpy as np
import triton_python_backend_utils as pb

def plain(tensor):
    return [item.decode() if isinstance(item, bytes) else item for item in tensor.as_numpy().ravel().tolist()]

def hold(folder, number):
    (folder / f"held{number}").touch()
    while not (folder / f"open{number}").exists():
        time.sleep(0.005)

class TritonPythonModel:
    def initialize(self, args):
        self.instance = args["model_instance_name"]
        self.gates = pathlib.Path(args["model_repository"]).parents[1] / "gates"

    def execute(self, requests):
        started = time.monotonic_ns()
        rows = [{tensor.name(): plain(tensor) for tensor in request.inputs()} for request in requests]
        for row in rows:
            if row.get("READY") == [False]:
                row["X"] = [None]  # Triton leaves a filler's data undefined.
            elif row["X"][0] < 0:
                hold(self.gates, row["X"][0])
        reports = [dict(row, batch=[r["X"][0] for r in rows], instance=self.instance, started=started) for row in rows]
        return [pb.InferenceResponse([pb.Tensor("REPORT", np.array([[json.dumps(r)]], object))]) for r in reports]
"""
TENSORS = """
input { name: "X" data_type: TYPE_INT32 dims: -1 }
output { name: "REPORT" data_type: TYPE_STRING dims: 1 }
"""

_STATUSES = {
    "400": "INVALID_ARGUMENT",
    "404": "NOT_FOUND",
    "500": "INTERNAL",
    "501": "UNIMPLEMENTED",
    "503": "UNAVAILABLE",
}


def python_model(config, code=RECORDER, tensors=TENSORS):
    return f'backend: "python"\n{tensors}\n{config}', {"1/model.py": code}


def ensemble(model, extra=""):
    """An ensemble whose one step is a recorder."""
    maps = 'input_map { key: "X" value: "X" } output_map { key: "REPORT" value: "REPORT" }'
    steps = f'ensemble_scheduling {{ step {{ model_name: "{model}" model_version: -1 {maps} }} }}'
    return f'platform: "ensemble" max_batch_size: 1 {TENSORS} {steps} {extra}', {}


class Refusal(NamedTuple):
    code: str
    message: str

    def is_a(self, code, opening):
        return self.code == code and self.message.startswith(opening)


def _outcome(result, error):
    """A `Refusal`, a recorder's report, or the outputs."""
    if error is not None:
        status = (error.status() or "").removeprefix("StatusCode.")
        return Refusal(_STATUSES.get(status, status), error.message())
    response = result.get_response()
    names = (
        [o["name"] for o in response["outputs"]] if isinstance(response, dict) else [o.name for o in response.outputs]
    )
    outputs = {name: result.as_numpy(name) for name in names}
    return json.loads(outputs["REPORT"].item()) if "REPORT" in outputs else outputs


def _arguments(module, x, outputs, options):
    """`x` is the inputs, or a recorder's `X`: a number, or its rows."""
    arrays = x if isinstance(x, dict) else {"X": np.array([[x]] if isinstance(x, int) else x, np.int32)}
    inputs = [module.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)) for name, a in arrays.items()]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array)
    return {"inputs": inputs, "outputs": [module.InferRequestedOutput(name) for name in outputs] or None, **options}


class Traffic:
    def __init__(self, name, server, folder, grpc, threads):
        self.name, self.server, self.folder, self.grpc = name, server, folder, grpc
        self.protocol = "grpc"
        self._threads = threads
        self._numbers = itertools.count(1)

    def fresh(self):
        """A number that no other test has used with this server."""
        return next(self._numbers)

    def send(self, model, x, outputs=(), **options):
        """A future of the outcome. Over gRPC, its `call` can be cancelled."""
        if self.protocol == "http":
            return self._threads.submit(self._over_http, model, _arguments(tritonclient.http, x, outputs, options))
        future = Future()
        future.call = self.grpc.async_infer(
            model,
            callback=lambda result, error: future.set_result(_outcome(result, error)),
            **_arguments(tritonclient.grpc, x, outputs, options),
        )
        return future

    def _over_http(self, model, arguments):
        with tritonclient.http.InferenceServerClient(self.server.http, network_timeout=PATIENCE) as client:
            try:
                return _outcome(client.infer(model, **arguments), None)
            except InferenceServerException as error:
                return _outcome(None, error)

    def ask(self, model, x, outputs=(), **options):
        return self.send(model, x, outputs, **options).result(PATIENCE)

    def enqueue(self, model, x, outputs=(), **options):
        """Send a request that must wait, and return once it does."""
        before = self.pending(model)
        future = self.send(model, x, outputs, **options)
        wait_until(lambda: future.done() or self.pending(model) > before)
        return future

    @contextlib.contextmanager
    def holding(self, model, send=None, **options):
        """Keep one instance busy. Gives the future of the request that does so."""
        number = -self.fresh()
        future = (send or self.send)(model, number, **options)
        try:
            wait_until((self.folder / f"gates/held{number}").exists)
            yield future
        finally:
            (self.folder / f"gates/open{number}").touch()

    @contextlib.contextmanager
    def stream(self):
        """One gRPC stream: a function that sends on it, and one that returns its next outcomes."""
        outcomes = queue.SimpleQueue()
        with tritonclient.grpc.InferenceServerClient(self.server.grpc) as client:
            client.start_stream(lambda result, error: outcomes.put(_outcome(result, error)))

            def send(model, x, **options):
                client.async_stream_infer(model, **_arguments(tritonclient.grpc, x, (), options))

            try:
                yield send, lambda count: [outcomes.get(timeout=PATIENCE) for _ in range(count)]
            finally:
                sender = client._stream
                client.stop_stream(cancel_requests=True)
                sender._request_queue.put(None)  # A cancellation leaves the client's sending thread waiting.

    def metric(self, name, **labels):
        text = httpx.get(f"http://{self.server.metrics}/metrics", timeout=PATIENCE, verify=False).text
        lines = "".join(line for line in text.splitlines(keepends=True) if line.startswith(name))
        samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def pending(self, model):
        return self.metric("nv_inference_pending_request_count", model=model)

    def statistics(self, model):
        return self.grpc.get_inference_statistics(model).model_stats[0]


def results(futures):
    return [future.result(PATIENCE) for future in futures]


@contextlib.contextmanager
def serve(name, folder, models, *flags, **options):
    """`models` maps each name to its config and files."""
    (folder / "gates").mkdir(parents=True, exist_ok=True)
    for model, (config, files) in models.items():
        write_model(folder / "models", model, config, files)
    with (
        SERVERS[name](folder / "models", *flags, **options) as server,
        tritonclient.grpc.InferenceServerClient(server.grpc) as grpc,
        ThreadPoolExecutor(32) as threads,
    ):
        yield Traffic(name, server, folder, grpc, threads)
