"""A batching Python model that returns an output in whatever shape its request names."""

from support.python_models import post

RESHAPES = """
backend: "python"
max_batch_size: 4
input { name: "X" data_type: TYPE_FP32 dims: 1 }
output { name: "SCALAR" data_type: TYPE_FP32 dims: 1 reshape { shape: [] } }
output { name: "SQUARE" data_type: TYPE_FP32 dims: [2, 2] reshape { shape: 4 } }
output { name: "ROW" data_type: TYPE_FP32 dims: [1, -1] reshape { shape: -1 } }
"""
RETURN_SHAPE = """
def execute(self, requests):
    asked = json.loads(requests[0].parameters())
    return [answer(**{asked["output"]: np.ones(json.loads(asked["shape"]), np.float32)})]
"""
MISMATCH = "output tensor shape does not match size of output"
# An output, the shape that the model returns, and what the client gets.
SHAPES = [
    ("SCALAR", [], [1]),
    ("SCALAR", [1], [1, 1]),
    ("SCALAR", [1, 1], [1, 1]),
    ("SCALAR", [1, 1, 1], [1, 1]),
    ("SCALAR", [1, 2], MISMATCH),
    ("SQUARE", [1, 4], [1, 2, 2]),
    ("SQUARE", [1, 4, 1], [1, 2, 2]),
    ("SQUARE", [1, 2, 2], [1, 2, 2]),
    ("SQUARE", [4], MISMATCH),
    ("SQUARE", [2, 2], MISMATCH),
    ("ROW", [1, 3], [1, 1, 3]),
    ("ROW", [1, 3, 1], [1, 1, 3]),
    ("ROW", [1, 3, 2], MISMATCH),
]


def returned_shape(server, model, output, shape):
    """The output's shape, or the opening of the error."""
    inputs = [{"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [0]}]
    reply = post(server, f"models/{model}/infer", inputs=inputs, parameters={"output": output, "shape": str(shape)})
    if reply.status_code == 500:
        return reply.json()["error"].partition(" for '")[0]
    return reply.json()["outputs"][0]["shape"]
