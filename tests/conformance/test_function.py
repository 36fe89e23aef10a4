from typing import ClassVar

import numpy as np

from despina.testing import Conformance, SampleModel

SCRIPT = """\
from typing import Annotated, TypedDict

import numpy as np
from numpy.typing import NDArray

import despina

Row = {hint}


class Answer(TypedDict):
    same: Row
    reversed: Row


@despina.model(max_batch_size=8)
def mirror(x: list[Row]) -> list[Answer]:
    return [Answer(same=row, reversed=row[::-1]) for row in x]
"""
# A function of one row, which the config gives a batch axis.
ONE_ROW = """\
from typing import TypedDict

import despina


class Answer(TypedDict):
    same: bytes
    reversed: bytes


@despina.model
def mirror(x: bytes) -> Answer:
    return Answer(same=x, reversed=x)
"""


def sample(datatype, width, requests, script):
    tensor = f"data_type: TYPE_{datatype.replace('BYTES', 'STRING')} dims: {width}"
    config = f'max_batch_size: 8 input {{ name: "x" {tensor} }}'
    config += "".join(f' output {{ name: "{name}" {tensor} }}' for name in ("same", "reversed"))

    def reference(inputs):
        return {"same": inputs["x"], "reversed": inputs["x"][:, ::-1]}

    return SampleModel({"1/model.py": script}, config, [{"x": x} for x in requests], reference, tolerance=0)


def arrays(datatype, width, requests):
    hint = f"Annotated[NDArray[np.dtype('{requests[0].dtype}').type], ({width},)]"
    return sample(datatype, width, requests, SCRIPT.format(hint=hint))


def floats(width, *shapes):
    return arrays("FP32", width, [np.random.default_rng(shape).random(shape, np.float32) for shape in shapes])


class TestFunction(Conformance):
    backend = "function"
    lacks: ClassVar = {
        "BF16": "numpy has no bfloat16 for a type hint to name",
        "no_batching": "the decorator says whether a function takes batches",
    }

    def model(self, folder):
        return floats(3, (1, 3), (3, 3), (2, 3))

    def multi_output_model(self, folder):
        return self.model(folder)

    def variable_shape_model(self, folder):
        return floats(-1, (1, 2), (2, 100_000), (1, 1))

    def datatype_model(self, folder, datatype, values):
        if datatype == "BYTES":
            return sample(datatype, 1, [values.reshape(8, 1)], ONE_ROW)
        return arrays(datatype, 4, [values])
