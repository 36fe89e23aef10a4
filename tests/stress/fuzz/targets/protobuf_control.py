"""gRPC's load message. With its fields counted and its files cut out, it must give what protobuf reads."""

from unittest import mock

from google.protobuf.message import DecodeError
from stress.fuzz.mutations import change_protobuf

from despina.builtin.grpc import control_messages
from despina.builtin.grpc.wire import Walker
from despina.frontends.endpoints import parameter_values
from despina.schema import message_class

Message = message_class("RepositoryModelLoadRequest")


def seeds():
    parameters = {"config": {"string_param": "{}"}, "file:1/model.py": {"bytes_param": b"print()" * 4}}
    message = Message(model_name="m", parameters=parameters).SerializeToString()
    yield message
    yield (
        message
        + b"\x7b\x78\x01\x7c"
        + Message(parameters={"file:1/model.py": {"bool_param": True}}).SerializeToString()
    )


def mutate(data, chance):
    return change_protobuf(data, chance, Message)


def check(data):
    try:
        expected = Message.FromString(data)
    except DecodeError:
        expected = None
    # Low thresholds send it the way of a long message.
    with mock.patch.multiple(
        control_messages, LIGHT=len(data) % 32, MAX_FIELDS=0, Walker=lambda limit, things: Walker(len(data), things)
    ):
        try:
            message, files = control_messages.parse_control(Message, data)
        except DecodeError:
            assert expected is None
            return "refused"
    if expected is None:
        assert len(data) > 200  # Only unknown groups, nested deeper than protobuf goes, may be taken.
        return "nested"
    assert (message.repository_name, message.model_name) == (expected.repository_name, expected.model_name)
    values = {key: files.get(value, value) for key, value in parameter_values(message.parameters).items()}
    assert values == parameter_values(expected.parameters)
    return "accepted"
