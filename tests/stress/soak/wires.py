"""The ways to send calls. A wire only writes down what came back; the ledger judges it."""

import asyncio
import json
import time
from dataclasses import dataclass, field

import aiohttp
import grpc
import numpy as np
from stress.soak.models import Model
from tritonclient.grpc import service_pb2, service_pb2_grpc


@dataclass
class Call:
    id: str
    model: Model
    x: np.ndarray
    parameters: dict = field(default_factory=dict)
    answers: list[tuple[str, str, np.ndarray]] = field(default_factory=list)
    """The id, the model and the output of each response."""
    errors: list[str] = field(default_factory=list)
    ends: int = 0
    broken: str = ""
    """Why its connection failed."""
    strays: list[str] = field(default_factory=list)
    """The ids of responses on its stream that belong to no call of that stream."""

    def __post_init__(self):
        self.sent = time.monotonic()
        self.loaded = [part.loaded for part in self.model.parts]

    def fail(self, message):
        self.errors.append(message)
        self.ends += 1


class Wire:
    def __init__(self, server):
        self.server = server
        self.last_good = time.monotonic()
        """A connection can break while it is idle, and only its next call finds out."""
        self.pause = 0.0
        """Seconds between the reads of a stream."""

    async def send(self, calls):
        await asyncio.gather(*map(self.send_one, calls))


class Http(Wire):
    def __init__(self, server):
        super().__init__(server)
        self._session = aiohttp.ClientSession(f"http://{server.http}", timeout=aiohttp.ClientTimeout())

    async def send_one(self, call):
        route, body, headers = self.encode(call)
        try:
            async with self._session.post(f"/v2/models/{call.model.name}/{route}", data=body, headers=headers) as reply:
                if reply.status == 200 or reply.content_type == "text/event-stream":
                    await self.read(call, reply)
                    call.ends += 1
                else:
                    call.fail((await reply.json())["error"])
        except aiohttp.ClientError as error:
            call.broken = repr(error)

    async def close(self):
        await self._session.close()


def _envelope(call, **tensor):
    tensor |= {"name": call.model.tensors[0], "datatype": "FP32", "shape": call.x.shape}
    return {"id": call.id, "parameters": dict(call.parameters), "inputs": [tensor]}


class HttpJson(Http):
    def encode(self, call):
        return "infer", json.dumps(_envelope(call, data=call.x.ravel().tolist())), {}

    async def read(self, call, reply):
        document = await reply.json()
        (output,) = document["outputs"]
        y = np.float32(output["data"]).reshape(output["shape"])
        call.answers.append((document["id"], document["model_name"], y))


class HttpBinary(Http):
    def encode(self, call):
        envelope = _envelope(call, parameters={"binary_data_size": call.x.nbytes})
        envelope["parameters"]["binary_data_output"] = True
        head = json.dumps(envelope).encode()
        return "infer", head + call.x.tobytes(), {"Inference-Header-Content-Length": str(len(head))}

    async def read(self, call, reply):
        body, size = await reply.read(), int(reply.headers["Inference-Header-Content-Length"])
        document = json.loads(body[:size])
        y = np.frombuffer(body, np.float32, offset=size).reshape(document["outputs"][0]["shape"])
        call.answers.append((document["id"], document["model_name"], y))


class HttpEvents(Http):
    """For calls of one row."""

    def encode(self, call):
        body = {"id": call.id, "parameters": call.parameters, call.model.tensors[0]: call.x.ravel().tolist()}
        return "generate_stream", json.dumps(body), {}

    async def read(self, call, reply):
        async for line in reply.content:
            if not line.strip():
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                call.errors.append(event["error"])
            else:
                y = np.float32(event[call.model.tensors[1]]).reshape(1, -1)
                call.answers.append((event["id"], event["model_name"], y))
            await asyncio.sleep(self.pause)


class Grpc(Wire):
    def __init__(self, server):
        super().__init__(server)
        # A connection of its own, and no second attempt that the ledger would not know of.
        options = {"grpc.use_local_subchannel_pool": 1, "grpc.enable_retries": 0, "grpc.enable_http_proxy": 0}
        self._channel = grpc.aio.insecure_channel(server.grpc, list(options.items()))
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def close(self):
        await self._channel.close()


def _message(call, **more):
    message = service_pb2.ModelInferRequest(model_name=call.model.name, id=call.id)
    message.inputs.add(name=call.model.tensors[0], datatype="FP32", shape=call.x.shape)
    message.raw_input_contents.append(call.x.tobytes())
    for key, value in (call.parameters | more).items():
        setattr(message.parameters[key], "bool_param" if isinstance(value, bool) else "int64_param", value)
    return message


def _answer(response):
    y = np.frombuffer(response.raw_output_contents[0], np.float32).reshape(response.outputs[0].shape)
    return response.id, response.model_name, y


class GrpcUnary(Grpc):
    async def send_one(self, call):
        try:
            call.answers.append(_answer(await self.stub.ModelInfer(_message(call))))
            call.ends += 1
        except grpc.aio.AioRpcError as error:
            # A status that the server sent comes with no other sign of where it is from.
            if error.code() is grpc.StatusCode.UNAVAILABLE and not any(map(error.details().__contains__, _REFUSALS)):
                call.broken = error.details()
            else:
                call.fail(error.details())


_REFUSALS = ("overloaded", "model '", "queue size", "sequence")


class GrpcStream(Grpc):
    async def send(self, calls):
        """All on one stream, which is read to its end, so that a response too many is seen."""
        by_id = {call.id: call for call in calls}
        stream = self.stub.ModelStreamInfer(_message(call, triton_enable_empty_final_response=True) for call in calls)
        try:
            async for message in stream:
                response = message.infer_response
                if (call := by_id.get(response.id)) is None:
                    calls[0].strays.append(response.id)
                    continue
                if message.error_message:
                    call.errors.append(message.error_message)
                elif response.outputs:
                    call.answers.append(_answer(response))
                call.ends += response.parameters["triton_final_response"].bool_param
                await asyncio.sleep(self.pause)
        except grpc.aio.AioRpcError as error:
            for call in calls:
                call.broken = "" if call.ends else error.details()
        finally:
            stream.cancel()
