"""A model that misbehaves in the way that its name says."""

import ctypes
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


def _response(values: Any) -> Any:
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.asarray(values, np.float32))])


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._name = args["model_name"]

    def execute(self, requests: list[Any]) -> list[Any] | None:
        if self._name == "bad_stream":
            for request in requests:
                sender = request.get_response_sender()
                for _ in range(400):
                    sender.send(_response(np.zeros(1 << 16)))
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
            return None
        if self._name == "bad_raising":
            raise RuntimeError("this model always fails")
        if self._name == "bad_slow":
            time.sleep(0.05)
        if self._name == "bad_hanging" and requests[0].inputs()[0].as_numpy().any():
            # PyDLL keeps the GIL.
            ctypes.PyDLL(None).sleep(3600)
        size = 3 << 20 if self._name == "bad_large" else 1
        return [_response(np.zeros((1, size))) for _ in requests]
