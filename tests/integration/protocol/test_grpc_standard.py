"""What gRPC's own documents ask of any server: the protocol, the status codes, health and reflection."""

import grpc
import pytest
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from despina.base.errors import Error
from despina.builtin.grpc.calls import status_of

SERVICE = "inference.GRPCInferenceService"


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("method", [f"/{SERVICE}/ServerLive", "/grpc.health.v1.Health/Check"])
def test_a_method_that_takes_one_message_takes_no_other_number(channel, method, count):
    with pytest.raises(grpc.RpcError) as caught:
        channel.stream_unary(method)(iter([b""] * count), timeout=60)
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("value", ["Bearer ", " a", " "])
def test_metadata_may_have_spaces_at_its_ends(channel, value):
    assert channel.unary_unary(f"/{SERVICE}/ServerLive")(b"", metadata=[("note", value)], timeout=60) == b"\x08\x01"


def test_health_is_listed_in_the_messages_that_reflection_describes(channel):
    pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    method = pool.FindServiceByName("grpc.health.v1.Health").methods_by_name["List"]
    raw = channel.unary_unary("/grpc.health.v1.Health/List")(b"", timeout=60)
    answer = message_factory.GetMessageClass(method.output_type).FromString(raw)
    assert {name: each.status for name, each in answer.statuses.items()} == {"": 1, SERVICE: 1}
    # An entry of field 1, as health.proto numbers it.
    assert b"\x0a\x24\x0a\x1e" + SERVICE.encode() + b"\x12\x02\x08\x01" in raw


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_each_service_that_it_lists_and_finds_methods(channel, version):
    def ask(**question):
        call = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
        (raw,) = call(iter([reflection_pb2.ServerReflectionRequest(**question).SerializeToString()]), timeout=60)
        return reflection_pb2.ServerReflectionResponse.FromString(raw)

    names = [service.name for service in ask(list_services="").list_services_response.service]
    assert f"grpc.reflection.{version}.ServerReflection" in names
    for name in [*names, f"{SERVICE}.ModelInfer"]:
        first = ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto[0]
        file = descriptor_pb2.FileDescriptorProto.FromString(first)
        assert name.startswith(f"{file.package}.{file.service[0].name}")
    assert ask(file_containing_symbol="no.Such").error_response.error_code == grpc.StatusCode.NOT_FOUND.value[0]


@pytest.mark.parametrize("character", ["a", "%", "\n", "é"])
@pytest.mark.parametrize("length", [2500, 6000, 9000])
def test_an_errors_text_fits_the_trailers_once_escaped(character, length):
    text = status_of(Error(character * length))[1].encode()
    assert 2000 < len(text) * (1 if character == "a" else 3) < 7500
