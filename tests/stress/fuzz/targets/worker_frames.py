"""Whatever a client can put in a request must reach a worker unchanged, and come back.

Only our own code writes frames, so the input is a request. Damage is limited to what a dying worker does: it stops.
"""

import os

from stress.fuzz.targets import protobuf_tensors

from despina.base.errors import Code, InvalidArgument, error_for
from despina.base.records import Response
from despina.base.tensors import to_raw
from despina.builtin.grpc import codec as protobuf_infer
from despina.ipc import arena
from despina.ipc.frames import Codec, Splitter

arena.THRESHOLD = 16  # So that small tensors go through shared memory too.
_there, _back = arena.create(), arena.create()
SERVER, WORKER = Codec(_there, _back), Codec(_back, _there)
os.close(_there)
os.close(_back)

FIELDS = ("model", "version", "id", "priority", "timeout_us", "sequence_id", "sequence_start", "sequence_end")
seeds, mutate = protobuf_tensors.seeds, protobuf_tensors.mutate


def carry(sender, receiver, kind, record, size):
    body = bytearray()
    frame = sender.frame([(kind, getattr(sender, f"pack_{kind}")(record, body))], body)
    splitter, stream = Splitter(), frame * 2 + frame[: size % len(frame)]
    first, second = [each for at in range(0, len(stream), size) for each in splitter.feed(stream[at : at + size])]
    assert repr(first) == repr(second)
    (released, [(_, packed)]), body = first
    receiver.release(released)
    return getattr(receiver, f"unpack_{kind}")(packed, body)


def plain(tensors, parameters):
    arrays = [(name, array.dtype, array.shape, bytes(to_raw(array))) for name, array in tensors.items()]
    return arrays, repr(dict(parameters))


def check(data):
    try:
        request, _ = protobuf_infer.decode(data)
    except InvalidArgument:
        return "refused"
    size, sent = 5 + sum(data) % 200, plain(request.inputs, request.parameters)
    there = carry(SERVER, WORKER, "request", request, size)
    assert plain(there.inputs, there.parameters) == sent
    assert [getattr(there, name) for name in FIELDS] == [getattr(request, name) for name in FIELDS]
    assert there.outputs == tuple(request.outputs)
    error = error_for(Code(size % 8), data.decode(errors="surrogateescape"))
    back = carry(WORKER, SERVER, "response", Response(there.inputs, there.parameters, True, error), size)
    assert plain(back.outputs, back.parameters) == sent
    assert (back.error.code, back.error.message) == (error.code, error.message)
    return "accepted"
