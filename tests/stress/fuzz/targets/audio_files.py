"""Recordings for a speech model. Each is refused, or gives finite samples within the limit on its length."""

import io

import numpy as np
import soundfile

from despina.backend import InvalidArgument
from despina_huggingface.audio import Recording

RATE, SECONDS = 16_000, 2
FORMATS = [("WAV", "PCM_16", 16_000), ("WAV", "FLOAT", 8000), ("FLAC", None, 44_100), ("MP3", None, 8000)]
FORMATS += [("OGG", "VORBIS", 8000), ("OGG", "OPUS", 8000)]


def seeds():
    tone = np.sin(np.arange(200) / 3)
    for kind, subtype, rate in FORMATS:
        soundfile.write(file := io.BytesIO(), np.stack([tone, tone / 2], 1) / 2, rate, subtype, format=kind)
        yield file.getvalue()


def mutate(data, chance):
    """A header's numbers decide the most."""
    at = chance.randrange(min(len(data), chance.choice([64, 4096])) + 1)
    number = chance.choice([b"\0", b"\1", b"\xff", b"\xff\xff\xff\x7f", b"\xff\xff\x7f\x7f", chance.randbytes(2)])
    return data[:at] + number + data[at + len(number) :]


def check(data):
    recording = Recording(data, RATE, SECONDS)
    try:
        samples = recording.next_part()
    except InvalidArgument as error:
        assert error.message.startswith("input 'audio' ")
        return "refused"
    assert recording.ended and samples.dtype == np.float32 and samples.ndim == 1
    assert 0 < len(samples) <= RATE * SECONDS + 1 and np.isfinite(samples).all()
    return "accepted"
