"""The number of Python calls that the server's event loop makes for one ordinary request. Nothing here is timed."""

import collections
import itertools
import json
import random
import socket
import statistics
import struct
import sys
import threading
from pathlib import Path

import hpack
import numpy as np
import pytest
from support import http2, onnx_models
from support.protocol_models import Wire, post_bytes
from tritonclient.grpc import InferResult, service_pb2

from despina import Server
from despina.backend import TensorModel
from despina.testing import write_model

# Lower a number when a change saves a call. Raise one only with a benchmark that shows what the new call costs.
CALLS = {"http": 68, "grpc": 74}

# A quick model moves onto the event loop after some tens of batches, so the first requests are not counted.
SENT, COUNTED = 300, 200
# Python 3.11 makes a call of each of these, and later versions do not.
COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")


class Profile:
    """Records the calls on the thread of the server's event loop, and where among them the model ran."""

    def __init__(self):
        self.calls = []
        self.model_runs = []

    def __call__(self, frame, event, argument):
        if threading.current_thread().name != "despina":
            sys.setprofile(None)
        elif event == "call" and frame.f_code.co_name not in COMPREHENSIONS:
            if frame.f_code.co_name == "run" and isinstance(frame.f_locals.get("self"), TensorModel):
                self.model_runs.append(len(self.calls))
            self.calls.append(frame.f_code)

    def cycles(self):
        """The calls from each run of the model to the next. Requests are sent one by one, so that is one request's."""
        return [self.calls[start:end] for start, end in itertools.pairwise(self.model_runs)]


def traffic():
    """Each request has its own id, headers and values."""
    generator = random.Random(0)
    for number in range(SENT):
        headers = {
            "x-request-id": generator.randbytes(16).hex(),
            "x-forwarded-for": ".".join(str(generator.randrange(256)) for _ in range(4)),
            "traceparent": f"00-{generator.randbytes(16).hex()}-{generator.randbytes(8).hex()}-01",
        }
        rows = [[generator.randrange(10 ** generator.randint(1, 5)) / 4 for _ in range(4)]]
        yield f"request-{number}", headers, rows


def send_http(address):
    with Wire(address) as wire:
        for name, headers, rows in traffic():
            body = {"id": name, "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": rows[0]}]}
            wire.send(post_bytes("/v2/models/echo/infer", body, *(f"{key}: {text}" for key, text in headers.items())))
            answer = json.loads(wire.reply().content)
            assert (answer["id"], answer["outputs"][0]["data"]) == (name, rows[0])


def send_grpc(address):
    """A library would cut its writes, and add pings, by the clock. Here each call is one write."""
    host, port = address.split(":")
    encoder = hpack.Encoder()
    common = {**dict(http2.request()), ":path": "/inference.GRPCInferenceService/ModelInfer", ":authority": address}
    with socket.create_connection((host, int(port)), timeout=60) as connection, connection.makefile("rb") as received:
        connection.sendall(http2.PREFACE + http2.settings() + http2.window_update(0, 1 << 30))
        connection.sendall(http2.frame(http2.SETTINGS, http2.ACK, 0))
        for number, (name, headers, rows) in enumerate(traffic()):
            request = service_pb2.ModelInferRequest(model_name="echo", id=name)
            request.inputs.add(name="x", datatype="FP32", shape=[1, 4])
            request.raw_input_contents.append(np.array(rows, np.float32).tobytes())
            headers["grpc-timeout"] = f"{60_000 + number}m"
            own = [hpack.NeverIndexedHeaderTuple(*field) for field in headers.items()]
            block = encoder.encode([*common.items(), *own], huffman=False)
            stream = 2 * number + 1
            content = http2.data_frames(stream, http2.prefixed(request.SerializeToString()))
            connection.sendall(http2.frame(http2.HEADERS, http2.END_HEADERS, stream, block) + content)
            response = service_pb2.ModelInferResponse.FromString(read_message(received))
            assert (response.id, InferResult(response).as_numpy("y").tolist()) == (name, rows)


def read_message(received):
    """Reads frames up to the trailers of a call, and returns its one message."""
    content = b""
    while True:
        size, kind, flags, _ = struct.unpack(">3sBBI", received.read(9))
        payload = received.read(int.from_bytes(size))
        if kind == http2.DATA:
            content += payload
        elif kind == http2.HEADERS and flags & http2.END_STREAM:
            ((_, message),) = http2.split_messages(content)
            return message


def listing(calls):
    counts = collections.Counter(f"{'/'.join(Path(code.co_filename).parts[-2:])}: {code.co_qualname}" for code in calls)
    return "\n".join(f"{count:4} {function}" for function, count in sorted(counts.items()))


@pytest.mark.parametrize(("protocol", "send"), [("http", send_http), ("grpc", send_grpc)], ids=["http", "grpc"])
def test_an_ordinary_request_makes_the_pinned_number_of_calls(tmp_path, protocol, send):
    write_model(tmp_path, "echo", "max_batch_size: 8", onnx_models.onnx_file(onnx_models.identity("FP32", [None, 4])))
    profile = Profile()
    # No batch takes a minute, so a busy machine cannot send the model back to its thread.
    options = {"host": "127.0.0.1", f"{protocol}_port": 0, "metrics_port": 0, "inline_below_us": 60_000_000}
    threading.setprofile(profile)
    try:
        with Server(tmp_path, **options) as server:
            send(server.addresses[protocol])
    finally:
        threading.setprofile(None)

    cycles = profile.cycles()[-COUNTED:]
    assert len(cycles) == COUNTED, "the model did not run on the event loop"
    # Periodic timers add their calls to a few requests, so the median request counts.
    count = statistics.median_low(map(len, cycles))
    calls = next(cycle for cycle in cycles if len(cycle) == count)
    if count != CALLS[protocol]:
        pytest.fail(f"a request makes {count} calls, not {CALLS[protocol]}:\n{listing(calls)}", pytrace=False)
