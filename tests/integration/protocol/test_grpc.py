"""The gRPC service, on each transport, through generated stubs."""

import queue

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from support.triton import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc

INFER = "/inference.GRPCInferenceService/ModelInfer"


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def request(model, datatype="INT32", shape=(1, 2), contents=None, name="x", **more):
    entry = {"name": name, "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[entry], **more)


def probe(id="", **parameters):
    values = {key: {"string_param": str(value)} for key, value in parameters.items()}
    return service_pb2.ModelInferRequest(model_name="probe", id=id, parameters=values)


def count(number, **more):
    return request("count", shape=[1], contents={"int_contents": [number]}, name="count", **more)


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code().name, caught.value.details()


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool", [True, False]),
        ("INT8", "int", [-128, 127]),
        ("UINT16", "uint", [0, 65535]),
        ("INT64", "int64", [-(2**63), 1]),
        ("UINT64", "uint64", [2**64 - 1, 1]),
        ("FP32", "fp32", [0.5, np.inf]),
        ("FP64", "fp64", [0.1, -1]),
    ],
)
def test_typed_contents(stub, datatype, field, values):
    response = stub.ModelInfer(request(datatype.lower(), datatype, contents={f"{field}_contents": values}))
    assert np.frombuffer(response.raw_output_contents[0], datatype.lower().replace("fp", "float")).tolist() == values


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (request("uint8", "UINT8", contents={"uint_contents": [1, 257]}), "holds 257, but UINT8 goes from 0 to 255"),
        (request("int32", contents={"int_contents": [1]}), "needs 2 values"),
        (request("int32", contents={"fp32_contents": [1, 2]}), "INT32 goes in int_contents"),
        (request("fp16", "FP16"), "raw_input_contents has 0"),
        (request("int32", contents={"int_contents": [1, 2]}, raw_input_contents=[bytes(8)]), "must not be specified"),
        (request("int32", raw_input_contents=[bytes(7)]), "needs 8 bytes, got 7"),
        (request("int32", raw_input_contents=[bytes(8)] * 2), "has 2 entries"),
        (request("int32", shape=[-1, 2], raw_input_contents=[bytes(8)]), "actual size"),
        (request("int32", shape=[0, 2**62, 2**62], raw_input_contents=[b""]), "too large"),
        (request("bytes", "BYTES", raw_input_contents=[b"\xff" * 8]), "ends inside element 0"),
        (request("int32", model_version="one", raw_input_contents=[bytes(8)]), "failed to get model version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_message_says_what_is_wrong(stub, message, words):
    # A good one first, so that what is remembered of it cannot let the faulty one through.
    stub.ModelInfer(request("int32", raw_input_contents=[bytes(8)]))
    code, details = failure(stub.ModelInfer, message)
    assert code == "INVALID_ARGUMENT" and words in details


def test_fields_may_come_in_any_order(channel):
    parts = [service_pb2.ModelInferRequest(raw_input_contents=[b"12345678"], id="old"), request("int32", id="new")]
    call = channel.unary_unary(INFER, response_deserializer=service_pb2.ModelInferResponse.FromString)
    response = call(b"".join(part.SerializeToString() for part in parts))
    assert (response.id, response.raw_output_contents) == ("new", [b"12345678"])


def test_junk_and_unknown_methods(channel):
    assert failure(channel.unary_unary(INFER), b"\xff\xff")[0] == "INVALID_ARGUMENT"
    assert failure(channel.unary_unary(INFER.replace("ModelInfer", "ModelReady")), b"\xff")[0] == "INVALID_ARGUMENT"
    assert failure(channel.unary_unary("/other.Service/Method"), b"")[0] == "UNIMPLEMENTED"


@pytest.mark.parametrize("how", ["cancel", "deadline", "stream"])
def test_a_call_that_ends_cancels_its_request(stub, tmp_path, how):
    message = probe(gate=tmp_path / "gate")
    if how == "stream":
        call = stub.ModelStreamInfer(iter([message]))
    else:
        call = stub.ModelInfer.future(message, timeout=3 if how == "deadline" else None)
    wait_until((tmp_path / "gate.entered").exists)
    if how != "deadline":
        call.cancel()
    wait_until((tmp_path / "gate.cancelled").exists)


def test_a_stream_answers_in_order_and_outlives_errors(stub, tmp_path):
    quick = request("int32", raw_input_contents=[bytes(8)], id="quick")
    messages = [probe("slow", gate=tmp_path / "gate"), request("missing", id="unknown"), count(1, id="free"), quick]
    answers = stub.ModelStreamInfer(iter(messages), timeout=60)
    assert next(answers).infer_response.id == "free"
    (tmp_path / "gate").touch()
    rest = list(answers)
    assert [(each.infer_response.id, bool(each.error_message)) for each in rest] == [
        ("slow", False),
        ("unknown", True),
        ("quick", False),
    ]
    assert rest[0].infer_response.parameters["triton_final_response"].bool_param


def test_a_long_stream_loses_nothing(stub):
    sizes = [200_000 if number % 1000 == 500 else 1 for number in range(3000)]
    strings = (
        request("bytes", "BYTES", [1, size], raw_input_contents=[bytes(4 * size)], id=str(n))
        for n, size in enumerate(sizes)
    )
    answers = [answer.infer_response for answer in stub.ModelStreamInfer(strings, timeout=120)]
    assert [(int(answer.id), answer.outputs[0].shape[1]) for answer in answers] == list(enumerate(sizes))


def test_the_final_flag_goes_only_to_those_who_ask(stub):
    def finals(**more):
        answers = stub.ModelStreamInfer(iter([count(2, **more)]), timeout=60)
        return [answer.infer_response.parameters["triton_final_response"].bool_param for answer in answers]

    assert finals() == [False, False]
    assert finals(parameters={"triton_enable_empty_final_response": {"bool_param": True}}) == [False, False, True]


def test_a_client_may_have_the_first_error_end_its_stream(stub):
    messages = queue.SimpleQueue()
    answers = stub.ModelStreamInfer(iter(messages.get, None), metadata=[("triton_grpc_error", "true")], timeout=60)
    for message in (probe("good"), probe(fail="NOT_FOUND")):
        messages.put(message)
    assert next(answers).infer_response.id == "good"
    assert failure(next, answers) == ("NOT_FOUND", "as asked")
    messages.put(None)


def test_health(channel):
    health, serving = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse.SERVING
    assert health.Check(health_pb2.HealthCheckRequest()).status == serving
    assert failure(health.Check, health_pb2.HealthCheckRequest(service="other"))[0] == "NOT_FOUND"
    watch = health.Watch(health_pb2.HealthCheckRequest(service="inference.GRPCInferenceService"))
    assert next(watch).status == serving
    watch.cancel()


def test_reflection(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert "grpc.health.v1.Health" in services
    theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    assert set(services[theirs.full_name].methods_by_name) == set(theirs.methods_by_name)


def test_a_burst_of_calls_is_all_answered(stub):
    calls = [stub.ModelInfer.future(request("int32", raw_input_contents=[b"%08d" % n])) for n in range(3000)]
    assert [int(call.result().raw_output_contents[0]) for call in calls] == list(range(3000))
