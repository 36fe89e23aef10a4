import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.base.datatypes import DATATYPES
from despina.base.errors import Code, ConfigError, NotFound
from despina.base.records import Request, Response
from despina.ipc import arena
from despina.ipc.frames import Codec, Splitter, json_data, plain


def codecs(shared=True):
    there, back = (arena.create() if shared else -1 for _ in range(2))
    pair = Codec(there, back), Codec(back, there)
    for descriptor in {there, back} - {-1}:
        os.close(descriptor)
    return pair


def carry(sender, receiver, message, piece=1 << 30):
    kind = type(message).__name__.lower()
    body = bytearray()
    frame = sender.frame([(kind, getattr(sender, f"pack_{kind}")(message, body))], body)
    splitter = Splitter()
    [((released, [(_, packed)]), body)] = [
        each for at in range(0, len(frame), piece) for each in splitter.feed(frame[at : at + piece])
    ]
    receiver.release(released)
    return getattr(receiver, f"unpack_{kind}")(packed, body)


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(DATATYPES)).dtype
    shape = draw(st.sampled_from([(), (0,), (1,), (3, 5), (2, 0, 3), (300, 300)]))
    random = np.random.default_rng(draw(st.integers(0, 9)))
    if dtype.hasobject:
        array = np.array([b"a\0" * size for size in random.integers(0, 3, shape).flat], object).reshape(shape)
    else:
        array = random.integers(0, 2, np.prod(shape, dtype=int) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)
    return array.T if draw(st.booleans()) else array


@given(st.lists(arrays(), max_size=3), st.booleans(), st.sampled_from([997, 1 << 30]))
def test_tensors_arrive_equal_aligned_and_writable(tensors, shared, piece):
    received = carry(*codecs(shared), Response(dict(zip("abc", tensors, strict=False))), piece).outputs
    for sent, array in zip(tensors, received.values(), strict=True):
        assert (array.dtype, array.shape) == (sent.dtype, sent.shape)
        assert np.array_equal(array, sent)
        assert array.flags.aligned
        assert array.flags.writeable


@pytest.mark.parametrize(
    "fields",
    [
        {"id": "\ud800é", "outputs": ("a", "b"), "rows": 3, "streaming": True},
        {"parameters": {"stop": ["a"], "n": 2**64 - 1, "f": float("inf")}},
        *({name: 7} for name in ("priority", "timeout_us", "sequence_id")),
        *({name: True} for name in ("sequence_start", "sequence_end", "cancelled")),
        {"trace": "00-1-2-01"},
        {"sequence_id": ""},
    ],
)
def test_a_request_keeps_its_fields(fields):
    request = Request("model", "2", {})
    vars(request).update(fields)
    received = carry(*codecs(), request, 1)
    assert {name: getattr(received, name) for name in vars(request)} == vars(request)


def test_numpy_strings_arrive_as_text():
    request = Request(np.str_("model"), "", {np.str_("x"): np.ones(1)})
    request.id, request.outputs, request.parameters = np.str_("i"), (np.str_("y"),), {"p": np.str_("q")}
    got = carry(*codecs(), request)
    assert (got.model, got.id, got.outputs, got.parameters, [*got.inputs]) == ("model", "i", ("y",), {"p": "q"}, ["x"])


@pytest.mark.parametrize("value", [np.int64(1), {1}, object()])
def test_what_is_not_plain_data_is_refused(value):
    with pytest.raises(TypeError, match="not plain data"):
        plain({"key": value})


def test_bytes_are_plain_data_but_not_json():
    assert plain({"key": (b"\xff",)}) == {"key": [b"\xff"]}
    with pytest.raises(TypeError, match="type bytes is not plain data"):
        json_data({"key": [b"a"]})


def test_errors_keep_their_kind():
    assert carry(*codecs(), Response(error=NotFound("no"))).error.code is Code.NOT_FOUND
    assert carry(*codecs(), Response(error=ConfigError("no", "input[0]"))).error.field == "input[0]"


def test_a_block_is_reused_only_after_its_last_view_has_gone():
    server, worker = codecs()

    def send(value):
        array = carry(server, worker, Response({"x": np.full(100_000, value)}))["x"]
        carry(worker, server, Response())
        return array

    first = send(1)
    address, view = first.ctypes.data, first[10:].reshape(2, -1).T
    del first
    kept = [send(value) for value in (2, 3)]
    assert [array.min() for array in (view, *kept)] == [1, 2, 3]
    del view
    carry(worker, server, Response())
    assert send(4).ctypes.data == address


def test_a_full_arena_falls_back_to_the_socket(monkeypatch):
    monkeypatch.setattr(arena, "CAPACITY", 2 << 20)
    server, worker = codecs()
    kept = [carry(server, worker, Response({"x": np.full(100_000, value)}))["x"] for value in range(5)]
    assert server.blocks_filled == 2
    assert [set(array.tolist()) for array in kept] == [{value} for value in range(5)]
