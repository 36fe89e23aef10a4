"""A client that keeps calling a small model while a test makes trouble elsewhere on the same server."""

import contextlib
import http.client
import json
import threading
import time

import psutil
from support.onnx_models import identity, onnx_file

from despina.testing import ServerProcess, write_model

MIB = 1 << 20
PENDING_BYTES = 256 * MIB
"""The default of --max-pending-bytes in a container of 2 GiB."""


def serve_with_bystander(repository, *flags, **options):
    """A server whose repository also has the bystander's model, and which believes that it has 2 GiB."""
    write_model(repository, "bystander", None, onnx_file(identity("FP32", [1])))
    return ServerProcess(repository, f"--max-pending-bytes={PENDING_BYTES}", *flags, **options)


def memory_of(server) -> int:
    """The resident bytes of the server and its children, without the files that they map."""
    root, total = psutil.Process(server.process.pid), 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


class Bystander:
    """Within `with Bystander(server):`, every call and probe must succeed, under caps on time and memory.

    `wait` is the most seconds that a call may take. It is loose, so that a busy machine passes and a stalled server
    does not; `make bench` measures the real figure. `memory` is how many bytes the server's processes may grow.
    """

    def __init__(self, server, *, wait=2.0, memory=2 * PENDING_BYTES, model="bystander", tls=None, key=""):
        self._tls, self._headers = tls, {"Authorization": f"Bearer {key}"} if key else {}
        self._server, self._wait, self._memory, self._model = server, wait, memory, model
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._failure = None
        self.calls, self.longest, self.growth = 0, 0.0, 0

    def __enter__(self):
        self._connection = self._connect()
        self._infer()
        self._memory_before = memory_of(self._server)
        self._thread.start()
        return self

    def __exit__(self, kind, *exception):
        self._stop.set()
        self._thread.join()
        self._connection.close()
        if self._failure is not None:
            raise AssertionError(f"the bystander failed after {self.calls} calls") from self._failure
        if kind is None:
            assert self.longest < self._wait, f"the bystander waited for {self.longest:.2f} s"
            assert self.growth < self._memory, f"the server grew by {self.growth // MIB} MiB"

    def _connect(self):
        if self._tls is None:
            return http.client.HTTPConnection(self._server.http, timeout=60)
        return http.client.HTTPSConnection(self._server.http, timeout=60, context=self._tls)

    def _run(self):
        try:
            while True:
                last = self._stop.wait(0.01)
                self._infer()
                if last or self.calls % 5 == 0:
                    self._probe()
                    self.growth = max(self.growth, memory_of(self._server) - self._memory_before)
                if last:
                    return
        except Exception as error:
            self._failure = error

    def _infer(self):
        self.calls += 1
        body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [self.calls]}]})
        answer = self._ask(self._connection, "POST", f"/v2/models/{self._model}/infer", body)
        assert json.loads(answer)["outputs"][0]["data"] == [self.calls]

    def _probe(self):
        """As an orchestrator does, on a new connection each time."""
        with contextlib.closing(self._connect()) as connection:
            self._ask(connection, "GET", "/v2/health/live", None)

    def _ask(self, connection, method, path, body):
        started = time.monotonic()
        connection.request(method, path, body, self._headers)
        response = connection.getresponse()
        answer = response.read()
        self.longest = max(self.longest, time.monotonic() - started)
        assert response.status == 200, f"{path}: {response.status} {answer!r}"
        return answer
