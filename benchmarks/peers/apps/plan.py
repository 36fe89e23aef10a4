"""What a peer is told to serve, and the model code that all of them share."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import orjson
from numpy.typing import NDArray

Array = NDArray[Any]

PLAN = "plan.json"
FOLDER = "PEER_FOLDER"


@dataclass(frozen=True)
class Route:
    """One model at one setting. A request is one array, which for a model of several inputs is their stack."""

    name: str
    model: str | None
    """An ONNX file, or None to return the input."""
    dtype: str
    shape: Sequence[int]
    """Its last dimension is -1, since texts differ in length."""
    raw: bool
    batch: int
    wait_ms: int

    @property
    def media_type(self) -> str:
        return "application/octet-stream" if self.raw else "application/json"

    def decode(self, body: bytes) -> Array:
        if self.raw:
            return np.frombuffer(body, self.dtype).reshape(self.shape)
        return np.array(orjson.loads(body)["x"], self.dtype)

    def encode(self, answer: Array) -> bytes:
        return answer.tobytes() if self.raw else orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY)


class Model:
    def __init__(self, route: Route) -> None:
        self.session = None
        if route.model:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self.session = onnxruntime.InferenceSession(route.model, options, providers=["CPUExecutionProvider"])
            self.inputs = [entry.name for entry in self.session.get_inputs()]
            self.outputs = [self.session.get_outputs()[0].name]

    def run(self, rows: Array) -> Array:
        if self.session is None:
            return rows
        if len(self.inputs) == 1:
            feed = {self.inputs[0]: rows}
        else:
            feed = {name: rows[:, n] for n, name in enumerate(self.inputs)}
        answer: Array = self.session.run(self.outputs, feed)[0]
        return answer

    def run_each(self, requests: list[Array]) -> list[Array]:
        if self.session is None:
            return requests
        if len(self.inputs) == 1:
            return list(self.run(np.concatenate(requests))[:, None])
        # Texts of one length share a call. On a CPU, padding them all to the longest would cost more than it saves.
        places: dict[int, list[int]] = {}
        for place, request in enumerate(requests):
            places.setdefault(request.size, []).append(place)
        answers = list(requests)
        for group in places.values():
            rows = self.run(np.concatenate([requests[place] for place in group]))
            for place, row in zip(group, rows[:, None], strict=True):
                answers[place] = row
        return answers


def folder() -> Path:
    return Path(os.environ[FOLDER])


def routes() -> list[Route]:
    return [Route(**entry) for entry in json.loads((folder() / PLAN).read_text())]
