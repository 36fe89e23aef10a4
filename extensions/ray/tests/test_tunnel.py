"""Both ends of a tunnel and of a single call on one loop, with a real engine, and plain calls in place of Ray's."""

import asyncio
import pickle
import types

import numpy as np
from support.control import write_adder

import despina
from despina.plugins.gateway import DESCRIPTION, TIMING, Request
from despina.plugins.tasks import Signal
from despina_ray.channel import ReplicaEnd, answer_once, pack_request, unpack_response
from despina_ray.relay import Relay
from despina_ray.replica import ReplicaPlugin


class Handle:
    """Stands in for Serve's handle and its actor. The first tunnel has closed before any later frame reaches it."""

    def __init__(self, engine):
        self.engine = engine
        self.tunnels = 0
        self.frames_missed = asyncio.Event()
        self.__ray_call__ = types.SimpleNamespace(remote=self.pass_frames)

    def options(self, **options):
        return self

    async def remote(self, sequence_id, frames):
        self.tunnels += 1
        end = ReplicaEnd(self.engine)
        end.receive(pickle.loads(pickle.dumps(frames)))
        yield self, end
        while reply := await end.next_reply(sequence_id):
            yield reply
        await self.frames_missed.wait()

    async def pass_frames(self, function, end, frames):
        end.receive(frames)
        self.frames_missed.set()


def test_a_request_that_meets_a_closing_tunnel_runs_once_in_the_next(tmp_path):
    async def two_sequences_of_one_id(engine):
        handle, responses, activity = Handle(engine), asyncio.Queue(), Signal()
        relay, answers = Relay(handle, activity), []
        for x in (1, 2):
            request = Request("add", "", {"x": np.float32([[x]])})
            request.sequence_id, request.sequence_start, request.sequence_end = 7, True, True
            relay.submit(request, responses.put_nowait)
            answers.append((await responses.get())["y"].item())
        await activity.wait_until(lambda: not relay.sequences)
        return answers, handle.tunnels

    write_adder(tmp_path, "add", 10, config="max_batch_size: 1 sequence_batching {}")
    plugin = ReplicaPlugin()
    with despina.Server(tmp_path, plugins=[plugin]) as server:
        outcome = asyncio.run_coroutine_threadsafe(two_sequences_of_one_id(plugin.engine), plugin.loop)
        assert outcome.result(60) == ([11, 12], 2)
        assert server.statistics("add")[0]["inference_count"] == 2


def test_a_single_call_keeps_the_fields_that_only_the_engine_reads(tmp_path):
    def call(**fields):
        request = Request("add", "", {"x": np.float32([[1]])})
        vars(request).update(fields)
        answer = answer_once(plugin.engine, pickle.loads(pickle.dumps(pack_request(request))))
        return unpack_response(asyncio.run_coroutine_threadsafe(answer, plugin.loop).result(60))

    write_adder(tmp_path, "add", 10)
    plugin = ReplicaPlugin()
    with despina.Server(tmp_path, plugins=[plugin]):
        signature = call(signature="outdated").parameters[DESCRIPTION]["signature"]
        assert TIMING in call(signature=signature, timed=True).parameters
        assert call(top_classes={"y": 1})["y"].item() == b"11.000000:0"
