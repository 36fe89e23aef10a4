import marshal

import numpy as np
import pytest

from despina.base.datatypes import DATATYPES
from despina.base.errors import Error
from despina.base.records import Request, Response
from despina.ipc import columns


def carried(packed):
    return marshal.loads(marshal.dumps(packed, 2))


def tensor(dtype, shape, seed):
    random = np.random.default_rng(seed)
    if dtype.hasobject:
        return np.array([b"a\0" * size for size in random.integers(0, 9, shape).flat], object).reshape(shape)
    return random.integers(0, 2, np.prod(shape) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


@pytest.mark.parametrize("datatype", DATATYPES, ids=lambda datatype: datatype.name)
@pytest.mark.parametrize("shape", [(1,), (3, 5)])
def test_each_response_keeps_its_own_tensors(datatype, shape):
    sent = [{"b": tensor(datatype.dtype, shape, seed).T, "a": np.ones((2, 0))} for seed in range(3)]
    received = columns.unpack_responses(carried(columns.pack_responses(list(map(Response, sent)))), 3)
    for outputs, response in zip(sent, received, strict=True):
        assert list(response.outputs) == ["b", "a"]
        for name, array in response.outputs.items():
            assert (array.dtype, array.shape) == (outputs[name].dtype, outputs[name].shape)
            assert np.array_equal(array, outputs[name])
            assert array.flags.aligned
            assert array.flags.writeable


def request(**fields):
    made = Request("model", "2", {"x": np.ones((1, 2))})
    vars(made).update(fields)
    return made


def test_each_request_keeps_its_fields():
    common = {"outputs": ("y",), "rows": 2, "streaming": True, "keep_on_device": True, "inputs": {}}
    sent = [request(id=np.str_("a"), trace="00-1-2-01", **common), request(id="b", **common)]
    received = columns.unpack_requests(carried(columns.pack_requests(sent)))
    assert list(map(vars, received)) == list(map(vars, sent))


@pytest.mark.parametrize(
    "fields",
    [
        {"outputs": ("y",)},
        {"rows": 2},
        {"version": ""},
        {"parameters": {"n": 1}},
        {"sequence_id": ""},
        {"priority": 1},
        {"cancelled": True},
        {"inputs": {}},
        {"inputs": {"z": np.ones((1, 2))}},
        {"inputs": {"x": np.ones((2, 1))}},
        {"inputs": {"x": np.ones((1, 2), np.int64)}},
    ],
)
def test_requests_that_differ_are_left_to_the_codec(fields):
    assert columns.pack_requests([request(), request(**fields)]) is None
    assert columns.pack_requests([request(**fields), request()]) is None


@pytest.mark.parametrize(
    "response",
    [
        None,
        Response(error=Error("no")),
        Response(parameters={"n": 1}),
        Response(final=False),
        Response({"y": np.array(1)}),
        Response({"y": np.ones(1 << 16)}),
        Response({"y": np.array([bytes(1 << 16)], object)}),
    ],
)
def test_unusual_responses_are_left_to_the_codec(response):
    assert columns.pack_responses([response, response]) is None
