"""The baseline's model.py: one call of ONNX Runtime for each batch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self.inputs = [entry["name"] for entry in config["input"]]
        (self.output,) = self.outputs = [entry["name"] for entry in config["output"]]
        self.texts = [entry["name"] for entry in config["input"] if entry["data_type"] == "TYPE_STRING"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(config["parameters"]["intra_op_thread_count"]["string_value"])
        path = Path(args["model_repository"], args["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def execute(self, requests: list[Any]) -> list[Any]:
        respond, tensor, output = pb_utils.InferenceResponse, pb_utils.Tensor, self.output
        if len(self.inputs) == 1:
            # Cheaper than a search by name.
            columns = {self.inputs[0]: [request.inputs()[0].as_numpy() for request in requests]}
        else:
            rows = [{entry.name(): entry.as_numpy() for entry in request.inputs()} for request in requests]
            columns = {name: [row[name] for row in rows] for name in self.inputs}
        feed = {name: arrays[0] if len(arrays) == 1 else np.concatenate(arrays) for name, arrays in columns.items()}
        for name in self.texts:
            # Triton gives bytes, and ONNX Runtime takes str.
            feed[name] = np.array([text.decode() for text in feed[name].flat], object).reshape(feed[name].shape)
        (result,) = self.session.run(self.outputs, feed)
        responses = []
        start = 0
        for array in columns[self.inputs[0]]:
            responses.append(respond([tensor(output, result[start : (start := start + len(array))])]))
        return responses
