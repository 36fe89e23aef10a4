"""The form of a transcription request, up to its checked fields. The standard library's `email` is the other reader."""

import email

from stress.fuzz.mutations import change_tokens

from despina_openai.errors import Refusal
from despina_openai.forms import read_form
from despina_openai.schema import TranscriptionRequest, convert

CONTENT_TYPE = "multipart/form-data; boundary=b"
TOKENS = [
    *(b"\r\n", b"--b", b"--b--", b"; filename=", b"; name*=", b'""', b"[]", b"\xff", b"nan", b"true", b"word"),
    *(b"\r\nContent-Transfer-Encoding: " + coding for coding in (b"base64", b"quoted-printable", b"\xff")),
]
AUDIO = b"RIFF\0\xff\r\n--"


def part(name, value, more=""):
    return f'--b\r\nContent-Disposition: form-data; name="{name}"{more}\r\n\r\n'.encode() + value + b"\r\n"


def seeds():
    start = part("model", b"whisper") + part("file", AUDIO, '; filename="a.wav"\r\nContent-Type: audio/wav')
    timed = part("timestamp_granularities[]", b"word") * 2 + part("response_format", b"verbose_json")
    for rest in (b"", timed, part("temperature", b"0.5") + part("stream", b"true") + part("prompt", "é".encode())):
        yield start + rest + b"--b--\r\n"


def mutate(data, chance):
    return change_tokens(data, chance, TOKENS)


def check(data):
    try:
        fields = read_form(data, CONTENT_TYPE)
        request = convert(fields, TranscriptionRequest, from_text=True)
    except Refusal as refusal:
        (refusal.message + (refusal.param or "")).encode()
        return "refused"
    # `email` takes a lone CR or LF for the end of a line, which a form does not.
    if isinstance(fields["file"], bytes) and data.count(b"\r\n") == data.count(b"\r") == data.count(b"\n"):
        message = email.message_from_bytes(f"Content-Type: {CONTENT_TYPE}\r\n\r\n".encode() + data)
        parts = list(message.walk())
        is_plain = not any(each.defects or "content-transfer-encoding" in each for each in parts)
        if is_plain and len(parts) == data.count(b"--b"):
            assert request.file in [each.get_payload(decode=True) for each in parts]
    return "accepted"
