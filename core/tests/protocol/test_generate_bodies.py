"""The shape that `generate` gives an input."""

import json

import pytest

from despina.builtin.generate.bodies import decode


@pytest.mark.parametrize(
    ("value", "declared", "shape"),
    [
        ([1, 2, 3, 4], [-1, -1], (1, 4)),
        ([[1, 2], [3, 4]], [-1, -1], (2, 2)),
        ([[1, 2], [3, 4]], [-1, -1, -1], (1, 2, 2)),
        ([[1, 2], [3, 4]], [-1, 4], (1, 4)),
        ([[1, 2], [3, 4]], [-1], (4,)),
        ([[1], [2, 3, 4]], [-1, -1], (1, 4)),
        ([[1, [2, 3, 4]]], [-1, -1], (1, 4)),
    ],
)
def test_nested_lists_give_the_shape_where_they_fit(value, declared, shape):
    inputs = [{"name": "x", "datatype": "INT32", "shape": declared}]
    tensor = decode("m", "", json.dumps({"x": value}).encode(), inputs).inputs["x"]
    assert (tensor.shape, tensor.ravel().tolist()) == (shape, [1, 2, 3, 4])
