"""Long arrays are read by other code than short ones, and text may come in any of JSON's encodings."""

import json

import numpy as np
import pytest

from despina.base.errors import InvalidArgument
from despina.builtin.generate import bodies as generate
from despina.protocol import json_arrays, json_infer

ROWS = json_arrays.LONG


def read(data, shape, datatype="INT32"):
    body = f'{{"inputs": [{{"name": "x", "datatype": "{datatype}", "shape": {shape}, "data": {data}}}]}}'
    return json_infer.decode("m", "", body.encode(), None)[0].inputs["x"]


@pytest.mark.parametrize("datatype", ["FP32", "BYTES"])
@pytest.mark.parametrize("rows", [3, ROWS, 100_000])
def test_rows_without_values(rows, datatype):
    assert read(np.empty((rows, 0)).tolist(), [rows, 0], datatype).shape == (rows, 0)


def test_empty_lists_among_values_count_for_nothing():
    assert read([[], [1], [[], 2]] * ROWS, [2 * ROWS]).tolist() == [1, 2] * ROWS


@pytest.mark.parametrize("fault", ["[1,]2", "1[,2]", "1,[]2", "1,2[]", "[1][2]", "1,[,]2", "[],,1,2"])
def test_a_long_array_with_a_bracket_out_of_place_is_refused(fault):
    with pytest.raises(InvalidArgument, match="failed to parse the request JSON buffer"):
        read(f"[{'[0], ' * ROWS}{fault}]", [ROWS + 2])


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_half_a_surrogate_pair_is_refused_in_every_encoding(encoding, escaped):
    def encoded(document):
        return json.dumps(document, ensure_ascii=escaped).encode(encoding, "surrogatepass")

    tensor = {"name": "x", "datatype": "BYTES", "shape": [1]}
    request, _ = json_infer.decode("m", "", encoded({"inputs": [{**tensor, "data": ["😀"]}]}), None)
    assert request.inputs["x"].tolist() == ["😀".encode()]
    with pytest.raises(InvalidArgument, match="not valid Unicode"):
        json_infer.decode("m", "", encoded({"inputs": [{**tensor, "data": ["\ud83d"]}]}), None)
    with pytest.raises(InvalidArgument, match="not valid Unicode"):
        generate.decode("m", "", encoded({"x": "\ud83d"}), [tensor])
