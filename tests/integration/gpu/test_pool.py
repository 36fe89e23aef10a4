"""The pool of GPU memory, and its lending to a worker, in one process."""

import asyncio
import collections
import itertools
import logging
import random
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.gpu_doubles import arrays
from support.gpu_doubles.fixtures import HARDWARE, on
from support.tensorrt_models import rows

from despina.backend import CudaTensor, InvalidArgument
from despina.backend.batching import BatchLayout
from despina.base.cuda import device
from despina.base.records import Request
from despina.builtin.cuda.exporter import CudaIpcExporter
from despina.builtin.cuda.importer import CudaIpcImporter
from despina.builtin.cuda.plugin import CudaSettings
from despina.plugins.gateway import Reply

MIB = 1 << 20
FLOAT = np.dtype(np.float32)


@pytest.fixture
def machine():
    with on("doubles") as machine:
        yield machine


@pytest.fixture(params=HARDWARE)
def hardware(request):
    with on(request.param):
        yield


def lender(limit=None):
    routes = collections.Counter()
    return CudaIpcExporter("worker", {} if limit is None else {0: limit}, lambda route: routes.update([route])), routes


def foreign(values):
    """A finished tensor in memory that is not the pool's."""
    array = arrays.upload(values)
    array.cpu()
    return CudaTensor(array._address, values.shape, FLOAT, 0, array)


def test_leases_never_overlap_and_all_memory_comes_back(machine):
    chance, pool, held = random.Random(0), device.gpu(0).pool, []
    for _ in range(600):
        if held and chance.random() < 0.48:
            held.pop(chance.randrange(len(held)))
        else:
            held.append(pool.take(chance.choice([0, 1, 256, 257, 70_000, MIB, 3 * MIB])))
        spans = sorted((lease.address, lease.address + lease.size) for lease in held)
        assert all(start % 256 == 0 and machine.block(start) is machine.block(end - 1) for start, end in spans)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
    held.clear()
    pool.trim()
    assert not machine.blocks


def test_the_pool_keeps_to_its_limit_and_makes_do_on_a_full_gpu(machine):
    pool = device.gpu(0).pool
    first = pool.take_within(3 * MIB, 5 * MIB)
    assert (first.segment.size, pool.take_within(2 * MIB, 5 * MIB)) == (4 * MIB, None)
    machine.boards[0].memory = 10 * MIB
    assert pool.take(5 * MIB).segment.size == 6 * MIB
    machine.boards[0].memory = 4 * MIB
    sharer, routes = lender()
    assert asyncio.run(sharer.grant(device.gpu(0).uuid, [8 * MIB]))[0]["fallback"][0] == "pool"
    assert not routes


def test_only_memory_that_a_model_was_given_costs_a_wait_for_the_whole_gpu(machine):
    values = np.ones(9 * MIB // 4, np.float32)
    for _ in range(2):
        CudaTensor.copy(values, 0).to_host()
    assert machine.calls["synchronize context"] == 0
    with arrays.side_stream():
        doubled = arrays.from_dlpack(CudaTensor.copy(values, 0)) * 2
    CudaTensor.copy(0 * values, 0)
    assert machine.calls["synchronize context"] == 1
    assert_array_equal(doubled.cpu(), 2 * values)


def test_tensors_are_joined_from_wherever_they_are(hardware):
    joined = CudaTensor.copy(rows(2), 0).concatenate([rows(3).T, CudaTensor.copy(rows(4), 0)[3:]])
    assert_array_equal(joined.to_host(), np.concatenate([rows(2), rows(3).T, rows(4)[3:]]), strict=True)
    with pytest.raises(InvalidArgument, match="BYTES tensor cannot be in GPU memory"):
        CudaTensor.copy(np.array([b"text"], object), 0)


def test_a_client_that_shares_a_batch_with_a_model_gets_an_array(hardware):
    layout = BatchLayout(
        {"max_batch_size": 4, "input": [], "output": [{"name": "y", "data_type": "TYPE_FP32", "dims": [3]}]}
    )
    inner, outer = Request("m", "", {}), Request("m", "", {})
    inner.outputs = outer.outputs = ("y",)
    inner.keep_on_device = True
    kept, copied = layout.split([inner, outer], {"y": CudaTensor.copy(rows(2), 0)}, ("y",))
    assert_array_equal(kept["y"].to_host(), rows(2)[:1])
    assert copied["y"].tolist() == rows(2)[1:].tolist()


def test_a_segment_is_kept_until_every_worker_that_was_shown_it_has_ended(machine):
    sharers = [lender()[0], lender()[0]]
    for sharer in sharers:
        sharer.take_back([sharer.pack(CudaTensor.copy(rows(2), 0))[0]])
    for sharer in sharers:
        device.trim()
        assert machine.used(0) == 16 * MIB
        sharer.close()
        for thread in threading.enumerate():
            if thread.name == "trim":
                thread.join()
    assert machine.used(0) == 0


def test_a_worker_cannot_name_memory_outside_its_loan(machine):
    sharer, _ = lender()
    number, *_ = sharer.pack(foreign(rows(2)))
    assert_array_equal(sharer.unpack([number, 12], FLOAT, (1, 3)).to_host(), rows(2)[1:])
    for offset, shape in [(-4, (1,)), (256, (1,)), (0, (65,)), (0, (-1, -1))]:
        with pytest.raises(ValueError, match="outside the memory that was lent"):
            sharer.unpack([number, offset], FLOAT, shape)


def test_a_limit_of_zero_turns_sharing_off_and_makes_no_context(machine):
    sharer, routes = lender(0)
    assert asyncio.run(sharer.grant(device.uuids()[0], [4])) == [{"fallback": ("pool", "")}]
    assert not device.in_use()
    assert sharer.pack(CudaTensor.copy(rows(2), 0)) is None
    assert routes == {"pool": 1}


def test_a_driver_that_exports_nothing_is_counted_each_time_and_logged_once(machine, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("despina"), "propagate", True)
    machine.refusals["cuIpcGetMemHandle"] = "NOT_SUPPORTED"
    sharer, routes = lender()
    assert [sharer.pack(foreign(rows(2))) for _ in range(2)] == [None, None]
    assert routes == {"driver": 2}
    assert caplog.text.count("cuIpcGetMemHandle gave CUDA_ERROR_NOT_SUPPORTED") == 1


def test_a_worker_that_cannot_open_the_pool_sends_a_host_copy(machine):
    """In one process, the driver refuses the handle."""
    sharer, routes = lender()

    class Server:
        def __init__(self):
            self.on_close = []

        def call(self, kind, *fields):
            reply = Reply()
            reply.resolve(asyncio.run(sharer.grant(*fields)))
            return reply

        def send(self, kind, *fields):
            {"cuda.fell_back": sharer.fell_back, "cuda.returned": sharer.take_back}[kind](*fields)

    tensors = {"y": foreign(rows(2))}
    CudaIpcImporter(Server()).stage([tensors])
    assert tensors["y"].tolist() == rows(2).tolist()
    assert routes == {"driver": 1}


@pytest.mark.parametrize("text", ["1024", "0:", "0:-1", "first:1", "0:1GB"])
def test_a_pool_size_that_is_not_a_gpu_and_bytes_is_refused(text):
    with pytest.raises(InvalidArgument, match="takes GPU:BYTES"):
        CudaSettings(cuda_memory_pool_byte_size=(text,))
