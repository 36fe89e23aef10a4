"""What the TensorRT double knows of a model: an ONNX graph, which ONNX Runtime computes."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto

DATATYPES = {
    TensorProto.FLOAT: ("FLOAT", np.float32),
    TensorProto.FLOAT16: ("HALF", np.float16),
    TensorProto.BFLOAT16: ("BF16", np.uint16),
    TensorProto.BOOL: ("BOOL", np.bool_),
    TensorProto.UINT8: ("UINT8", np.uint8),
    TensorProto.INT8: ("INT8", np.int8),
    TensorProto.INT32: ("INT32", np.int32),
    TensorProto.INT64: ("INT64", np.int64),
    TensorProto.FLOAT8E4M3FN: ("FP8", np.uint8),
}


class Network:
    """A tensor's doc string, such as `CHW32`, sets its format. A model's names a plugin library that it needs.

    An output called `NAME_in_place` is an update of the input `NAME`, which it overwrites.
    """

    def __init__(self, content):
        self.content = content
        model = onnx.load_from_string(content)
        graph = model.graph
        self.operators = [node.op_type for node in graph.node]
        self.plugin = model.doc_string
        self.inputs = [value.name for value in graph.input]
        self.outputs = [value.name for value in graph.output]
        self.aliases = {name: name.removesuffix("_in_place") for name in self.outputs if name.endswith("_in_place")}
        self.datatypes, self.dtypes, self.shapes, self.formats = {}, {}, {}, {}
        for value in (*graph.input, *graph.output):
            kind = value.type.tensor_type
            self.datatypes[value.name], self.dtypes[value.name] = DATATYPES[kind.elem_type]
            self.shapes[value.name] = tuple(dim.dim_value or -1 for dim in kind.shape.dim)
            self.formats[value.name] = value.doc_string or "LINEAR"
            # numpy lacks these types. Their bits serve for models that only move values.
            kind.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self.dtypes[value.name]))
        self.shape_tensors, self.data_dependent = set(), set()
        for node in graph.node:
            if node.op_type in ("Reshape", "Expand"):
                self.shape_tensors.update({node.input[1]} & set(self.inputs))
            if node.op_type == "Shape":
                self.shape_tensors.update(set(node.output) & set(self.outputs))
            if node.op_type == "NonZero" or self.data_dependent.intersection(node.input):
                self.data_dependent.update(node.output)
        self.capturable = not self.data_dependent and all(node.op_type not in ("If", "Loop") for node in graph.node)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(self, inputs):
        return dict(zip(self.outputs, self._session.run(self.outputs, inputs), strict=True))
