"""One message to the gRPC service of a real engine. The first byte chooses the method."""

from stress.fuzz.mutations import WORDS, change_protobuf
from stress.fuzz.served import ECHOED, Served
from stress.fuzz.tensors import raw_of, sample
from support.http2 import END_HEADERS, HEADERS, PREFACE, Peer, data_frames, frame, prefixed, request, settings

from despina.builtin.grpc.http2.reader import FrameReader
from despina.builtin.grpc.http2.session import Session
from despina.builtin.grpc.http2.timeouts import ConnectionTimeouts
from despina.builtin.grpc.service import GrpcService
from despina.frontends.endpoints import all_endpoints
from despina.frontends.settings import GrpcSettings, LimitSettings
from despina.plugins.ports import PortContext
from despina.schema import SERVICE, message_class

SERVED = Served()
SETTINGS = GrpcSettings()
INFERENCE = GrpcService(PortContext(SERVED.admission, endpoints=all_endpoints(SERVED.plugins)), SETTINGS)
METHODS = list(SERVICE.methods)
NAMES = ["adder", "chain", "lookup", "sequence", "classifier", "fp32", "bytes", "trace_level", "trace_rate", "OFF"]
UNKNOWN, INTERNAL = 2, 13


def method_of(data):
    return METHODS[sum(data[:1]) % len(METHODS)]


def call(method, **fields):
    found = SERVICE.methods_by_name[method]
    return bytes([METHODS.index(found)]) + message_class(found.input_type.name)(**fields).SerializeToString()


def infer(method, model, datatype, shape, values, name="x", **more):
    inputs = [{"name": name, "datatype": datatype, "shape": shape}]
    return call(method, model_name=model, inputs=inputs, raw_input_contents=[raw_of(datatype, values)], **more)


def seeds():
    for method in METHODS:
        fields = method.input_type.fields_by_name
        yield call(method.name, **{name: "adder" for name in ("name", "model_name") if name in fields})
    start = {"sequence_id": {"int64_param": 1}, "sequence_start": {"bool_param": True}}
    top = [{"name": "scores", "parameters": {"classification": {"int64_param": 2}}}]
    for method in ("ModelInfer", "ModelStreamInfer"):
        for datatype in ECHOED:
            yield infer(method, datatype.lower(), datatype, [2, 2], sample(datatype), id="a")
        yield infer(method, "lookup", "INT64", [1, 1], [3], parameters={"priority": {"int64_param": 2}})
        yield infer(method, "chain", "FP32", [1, 1], [3])
        yield infer(method, "sequence", "FP32", [1, 1], [3], parameters=start)
        yield infer(method, "classifier", "FP32", [4, 2, 2], [1] * 16, "image", outputs=top)
    yield call("TraceSetting", settings={"trace_rate": {"value": ["5"]}})
    yield call("LogSettings", settings={"log_verbose_level": {"uint32_param": 0}})


def mutate(data, chance):
    kind = message_class(method_of(data).input_type.name)
    return data[:1] + (change_protobuf(data[1:], chance, kind, WORDS + NAMES * 2) or b"")


class Client(Peer):
    def __init__(self):
        super().__init__(greet=False)
        self.session = Session(INFERENCE, SETTINGS, self, self, "test")
        self.timeouts = ConnectionTimeouts(self.session, SETTINGS, LimitSettings())
        self.reader = FrameReader(self.session, self.timeouts)


async def exchange(method, message):
    client = Client()
    fields = dict(request()) | {":path": f"/{SERVICE.full_name}/{method.name}"}
    block = client.encoder.encode(list(fields.items()), huffman=False)
    client.send(PREFACE, settings(), frame(HEADERS, END_HEADERS, 1, block), data_frames(1, prefixed(message)))
    await SERVED.until(lambda: client[1].ended)
    client.session.lost()
    return client[1]


def check(data):
    method = method_of(data)
    response = SERVED.run(exchange(method, data[1:]))
    assert response.status not in (UNKNOWN, INTERNAL), response.details
    answers = [message_class(method.output_type.name).FromString(message) for message in response.messages]
    return "refused" if response.status or any(getattr(each, "error_message", "") for each in answers) else "accepted"
