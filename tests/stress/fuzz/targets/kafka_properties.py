"""A file of Kafka properties. No client is made from it. No error may quote it, and delivery's settings stay fixed."""

import re
import tempfile
from pathlib import Path

from stress.fuzz.mutations import change_tokens

from despina.base.errors import InvalidArgument
from despina_kafka.clients import read_properties

FILE = Path(tempfile.mkdtemp(), "kafka.properties")
TOKENS = [b"\n", b"\r", b"=", b"#", b"\\", b"\xff", b"\xef\xbb\xbf", b"acks", b"0", b"transactional.id"]


def seeds():
    yield b"# A comment\nsasl.username = me\r\nsasl.password=a=b #c\n\nacks=all\n"
    yield "\ufeffenable.idempotence=true\n! Another\nclient.id=é".encode()


def mutate(data, chance):
    return change_tokens(data, chance, TOKENS)


def check(data):
    FILE.write_bytes(data)
    try:
        properties = read_properties(FILE)
    except InvalidArgument as error:
        fixed_words = r" is not UTF-8 text|:\d+: (expected a librdkafka property.*line|remove '[a-z.]+', .* no message)"
        assert re.fullmatch(fixed_words, error.message.partition(str(FILE))[2])
        return "refused"
    assert properties.get("acks", "all") == "all" and "transactional.id" not in properties
    assert all(name.encode() in data and value.encode() in data for name, value in properties.items())
    return "accepted"
