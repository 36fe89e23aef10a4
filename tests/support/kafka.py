"""Models and messages for the tests of the Kafka extension."""

import json

from support.onnx_models import identity, onnx_file
from support.triton import wait_until
from support.watched import PYTHON, TENSORS, samples, scrape, write_echo

from despina.testing import ServerProcess, write_model

# The mock broker holds an empty fetch for its whole time, and the rest only makes the tests quick.
PROPERTIES = "fetch.wait.max.ms=20\nreconnect.backoff.max.ms=200\nauto.commit.interval.ms=100\n"

_SUM = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    totals = {}

    def execute(self, requests):
        responses = []
        for request in requests:
            total = self.totals.get(request.correlation_id(), 0) + request.inputs()[0].as_numpy()
            self.totals[request.correlation_id()] = total
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("y", total)]))
        return responses
"""

_TOUCHY = """
import collections
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    # It fails the first batch, and any of several requests. Alone, a request is refused twice before it is served.
    lone_attempts = collections.Counter()
    batches = 0

    def execute(self, requests):
        self.batches += 1
        if len(requests) > 1 or self.batches == 1:
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError("crowded")) for _ in requests]
        x = requests[0].inputs()[0].as_numpy()
        self.lone_attempts[x.tobytes()] += 1
        if self.lone_attempts[x.tobytes()] <= 2:
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError("later", pb_utils.TritonError.UNAVAILABLE))]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)])]
"""


def write_same(repository, name="same", width=2):
    tensors = TENSORS.replace("[2]", f"[{width}]")
    config = tensors + "dynamic_batching {} instance_group [{kind: KIND_CPU}]"
    write_model(repository, name, config, onnx_file(identity("FP32", [None, None if width < 0 else width])))
    return repository


def write_models(repository):
    for name, width in (("same", 2), ("late", 2), ("changing", 2), ("wide", -1)):
        write_same(repository, name, width)
    write_echo(repository)
    delayed = "dynamic_batching {max_queue_delay_microseconds: 50000}"
    write_model(repository, "touchy", PYTHON + delayed, {"1/model.py": _TOUCHY})
    write_echo(repository, "narrow", "dynamic_batching {default_queue_policy {max_queue_size: 2}}")
    write_model(
        repository,
        "sum",
        PYTHON + "sequence_batching {max_sequence_idle_microseconds: 600000000}",
        {"1/model.py": _SUM},
    )
    return repository


def v2(model, number, *, key=True, partition=0, **parameters):
    """A message of MLServer's, whose key and first value are `number`."""
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [number, 0.5]}
    value = json.dumps({"inputs": [tensor], "parameters": parameters})
    return {
        "key": str(number) if key else None,
        "value": value,
        "headers": {"mlserver-model": model},
        "partition": partition,
    }


def plain(model, value, key=None, **headers):
    value = value if isinstance(value, bytes) else json.dumps(value)
    return {"key": key, "value": value, "headers": {"despina-model": model, **headers}, "partition": 0}


def first_value(answer):
    return json.loads(answer.value())["outputs"][0]["data"][0]


def header(message, name):
    return dict(message.headers())[name].decode()


def metric(server, name, **labels):
    return sum(sample.value for sample in samples(scrape(server), f"despina_kafka_{name}", **labels))


class Topics:
    """An input of four partitions, an output of one, so that its order shows, and their dead letters."""

    def __init__(self, broker, name, folder, properties=""):
        self.broker, self.input, self.output, self.dead = broker, name, f"{name}-out", f"{name}-out-dead-letters"
        broker.create(self.input, 4)
        broker.create(self.output)
        broker.create(self.dead)
        self._file = folder / f"{name}.properties"
        self._file.write_text(PROPERTIES + properties)
        self.mark()

    def server(self, repository, *flags):
        topics = f"--kafka-topic-input={self.input}", f"--kafka-topic-output={self.output}"
        brokers = f"--kafka-servers={self.broker.address}", f"--kafka-config={self._file}"
        return ServerProcess(repository, *brokers, *topics, "--allow-grpc=false", *flags)

    def mark(self):
        """Overlook what has been written so far."""
        self._starts = {topic: self.broker.ends(topic) for topic in (self.output, self.dead)}

    def send(self, messages):
        self.broker.send(self.input, messages)

    def count(self):
        return sum(self.broker.ends(self.output)) - sum(self._starts[self.output])

    def committed(self):
        return self.broker.committed(f"despina-{self.output}", self.input)

    def answers(self):
        return self.broker.read(self.output, self._starts[self.output])

    def finish(self):
        """The answers and the dead letters, once every message has been committed."""
        wait_until(lambda: self.committed() == self.broker.ends(self.input), 120)
        return self.answers(), self.broker.read(self.dead, self._starts[self.dead])
