"""The models that fuzzed requests go to, and a real engine in this process, with no port open.

It refuses loads and shared memory, so that no input can make it open a file.
"""

import asyncio
import logging
import tempfile
from pathlib import Path

import numpy as np
import uvloop
from support import onnx_models
from support.control import TENSORS, adder, chain
from support.protocol_models import write_classifier

from despina.frontends.net.access import Access
from despina.frontends.net.admission import AdmissionController
from despina.frontends.settings import LimitSettings
from despina.server.logs import Logs, LogSettings
from despina.server.options import Options
from despina.server.plugins import load_plugins
from despina.server.runtime import ServerRuntime
from despina.testing import write_model

ECHOED = ("FP32", "INT64", "BOOL", "BF16", "BYTES")
PATIENCE = 60


def write_models(root):
    one = "instance_group { count: 1 }"
    for datatype in ECHOED:
        files = onnx_models.onnx_file(onnx_models.identity(datatype, [None, None]))
        write_model(root, datatype.lower(), f"max_batch_size: 4 {one}", files)
    queue = "dynamic_batching { priority_levels: 2 default_priority_level: 1 }"
    write_model(root, "lookup", f"max_batch_size: 4 {queue}", {"1/model.onnx": onnx_models.lookup(np.arange(4))})
    write_model(root, "adder", f"{TENSORS}{one}", {f"{version}/model.onnx": adder(version) for version in (1, 2)})
    sequence = "sequence_batching { max_sequence_idle_microseconds: 2000 }"
    write_model(root, "sequence", f"{TENSORS}{sequence}", {"1/model.onnx": adder(1)})
    write_model(root, "chain", chain("adder", "adder"), {})
    write_classifier(root)
    return root


class Served(logging.Handler):
    """`run` fails if anything was logged as an error, reached the loop, or is still counted."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.errors = []
        self.loop = uvloop.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context.get("exception") or context))
        logging.getLogger("despina").addHandler(self)
        self.admission = self.loop.run_until_complete(self._start())

    async def _start(self):
        self.plugins = load_plugins()
        options = Options({f"allow_{wire}": False for wire in ("http", "grpc", "metrics")}, self.plugins)
        root = write_models(Path(tempfile.mkdtemp()))
        runtime = ServerRuntime([str(root)], options, self.plugins, Logs(options[LogSettings]))
        assert not await runtime.engine.start()
        limits = LimitSettings(max_pending_bytes=1 << 28)
        return AdmissionController(runtime.gateway, Access(), limits, log_access=True)

    def emit(self, record):
        if record.exc_info:
            self.errors.append(record.exc_info[1])

    async def until(self, condition):
        async with asyncio.timeout(PATIENCE):
            turns = 0
            while not condition():
                await asyncio.sleep(0.001 * ((turns := turns + 1) > 20))

    def run(self, work):
        self.errors.clear()
        result = self.loop.run_until_complete(work)
        self.loop.run_until_complete(
            self.until(lambda: not (self.admission.admitted or self.admission.held or self.admission.bytes))
        )
        for error in self.errors:
            raise error if isinstance(error, Exception) else AssertionError(error)
        return result
