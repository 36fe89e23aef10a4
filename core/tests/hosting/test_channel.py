"""The channel and the gateway across it, over a transport that is not a socket."""

import asyncio

import numpy as np
import pytest

from despina.plugins.errors import InvalidArgument, NotFound, Unavailable, Unsupported
from despina.plugins.gateway import LoadModel, LocalGateway, Request, Response
from despina.plugins.ipc import Channel, Codec, GatewayServer, RemoteGateway


class Pipe(Channel):
    def write(self, messages, body=b""):
        self.other.data_received(self.codec.frame(messages, body))


class Holder(LocalGateway):
    def __init__(self):
        super().__init__()
        self.held, self.events = [], []

    def submit(self, request, callback):
        if request.model != "m":
            raise NotFound("no such model")
        self.held.append((request, callback))

    def cancel(self, request):
        self.events.append("cancel")

    def pause(self, request, paused):
        self.events.append(paused)


class Pair:
    def __init__(self):
        self.near, self.far = Pipe(Codec()), Pipe(Codec())
        self.near.other, self.far.other = self.far, self.near
        self.engine = Holder()
        self.gateway, self.server = RemoteGateway(self.near), GatewayServer(self.far, self.engine)


def test_a_stream_crosses_with_its_pauses_and_its_cancellation():
    pair, responses = Pair(), []
    request = Request("m", "", {"x": np.arange(3)})
    request.top_classes = {"y": 2}
    pair.gateway.submit(request, responses.append)
    ((arrived, answer),) = pair.engine.held
    assert (arrived.inputs["x"].tolist(), arrived.top_classes) == ([0, 1, 2], {"y": 2})
    answer(Response({"y": np.ones(1)}, final=False))
    for paused in (True, True, False):
        pair.gateway.pause(request, paused)
    pair.gateway.cancel(request)
    answer(Response())
    pair.server.cancel_all()
    assert pair.engine.events == [True, False, "cancel"]
    assert [(list(each.outputs), each.final) for each in responses] == [(["y"], False), ([], True)]


def test_refusals_at_either_end_are_final_responses():
    pair, responses = Pair(), []
    pair.gateway.submit(Request("other", "", {}), responses.append)
    request = Request("m", "", {})
    request.parameters = {"p": b"raw"}
    pair.gateway.submit(request, responses.append)
    assert [(type(each.error), each.final) for each in responses] == [(NotFound, True), (InvalidArgument, True)]


def test_a_call_carries_bytes_and_ends_with_its_channel():
    async def main():
        pair = Pair()
        pair.engine.handle(LoadModel, lambda call: call.files["a"][::-1] if call.files else asyncio.Event().wait())
        assert await pair.gateway.call(LoadModel("m", files={"a": b"\xff\0"})) == b"\0\xff"
        unanswered = pair.gateway.call(LoadModel("m"))
        await asyncio.sleep(0)
        pair.near.close(Unavailable("it has gone"))
        for reply in (unanswered, pair.gateway.call(LoadModel("m"))):
            with pytest.raises(Unavailable, match="it has gone"):
                await reply

    asyncio.run(main())


def test_closing_a_channel_ends_its_requests_and_silences_it():
    pair, responses = Pair(), []
    pair.gateway.submit(Request("m", "", {}), responses.append)
    pair.near.close(Unavailable("it has gone"))
    pair.gateway.submit_or_refuse(Request("m", "", {}), responses.append)
    assert [(each.error.message, each.final) for each in responses] == [("it has gone", True)] * 2
    pair.far.on("note", responses.append)
    pair.near.send("note", "too late")
    assert len(responses) == 2


def test_a_call_whose_handler_raises_at_once_gets_the_error():
    pair = Pair()
    with pytest.raises(Unsupported, match="no control call 'Unknown'"):
        pair.near.call("call", ["Unknown", {}]).result(0)
