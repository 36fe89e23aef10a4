import subprocess
import sys

import pytest
from google.protobuf import descriptor_pb2
from tritonclient.grpc import model_config_pb2, service_pb2

from despina.schema import DESCRIPTORS, POOL, SERVICE, message_class
from despina.schema.build import compile_descriptors


def test_the_descriptors_are_up_to_date(tmp_path):
    compile_descriptors(tmp_path / "fresh")
    fresh, committed = (
        descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()) for path in (tmp_path / "fresh", DESCRIPTORS)
    )
    assert fresh == committed, "run: python -m despina.schema.build"


def wire_facts(scope):
    """All that the wire and the text format depend on, in a file or in a message."""
    facts = {
        enum.full_name: {value.name: value.number for value in enum.values}
        for enum in scope.enum_types_by_name.values()
    }
    nested = scope.message_types_by_name if hasattr(scope, "message_types_by_name") else scope.nested_types_by_name
    for message in nested.values():
        facts[message.full_name] = [
            (
                field.name,
                field.number,
                field.type,
                field.is_repeated,
                field.has_presence,
                getattr(field.message_type or field.enum_type, "full_name", None),
                getattr(field.containing_oneof, "name", None),
            )
            for field in message.fields
        ]
        facts |= wire_facts(message)
    return facts


@pytest.mark.parametrize("theirs", [model_config_pb2.DESCRIPTOR, service_pb2.DESCRIPTOR], ids=lambda file: file.name)
def test_every_field_equals_tritonclients(theirs):
    ours = wire_facts(POOL.FindFileByName(theirs.name))
    assert len(ours) > 50
    if "inference.ModelMetadataResponse" in ours:
        # The Open Inference Protocol has this field, and Triton does not.
        assert ours["inference.ModelMetadataResponse"].pop()[:2] == ("properties", 6)
        del ours["inference.ModelMetadataResponse.PropertiesEntry"]
    assert ours == wire_facts(theirs)


def test_every_rpc_equals_tritonclients():
    def rpcs(service):
        return {
            rpc.full_name: (rpc.input_type.name, rpc.output_type.name, rpc.client_streaming, rpc.server_streaming)
            for rpc in service.methods
        }

    assert len(SERVICE.methods) == 20
    assert rpcs(SERVICE) == rpcs(service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"])


def test_tritonclient_reads_our_messages():
    ours = message_class("ModelInferRequest")(model_name="m", inputs=[{"name": "x", "shape": [2, 3]}])
    assert service_pb2.ModelInferRequest.FromString(ours.SerializeToString()).inputs[0].shape == [2, 3]


@pytest.mark.parametrize("order", ["despina.schema, tritonclient.grpc", "tritonclient.grpc, despina.schema"])
def test_it_shares_a_process_with_tritonclient(order):
    code = f"import {order}; print(despina.schema.message_class('ModelConfig')(name='m').name)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "m\n"
