import io

import numpy as np
import pytest
import soundfile

from despina.backend import InvalidArgument
from despina_huggingface import audio


def encoded(samples, rate, **arguments):
    soundfile.write(data := io.BytesIO(), samples, rate, **{"format": "WAV"} | arguments)
    return data.getvalue()


def parts_of(data, rate, max_seconds):
    recording, parts = audio.Recording(data, rate, max_seconds), []
    while not recording.ended:
        parts.append(recording.next_part())
    return parts


def tone(seconds, rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate)


@pytest.mark.parametrize(("kind", "rate"), [("WAV", 8000), ("FLAC", 96000), ("MP3", 44100), ("OGG", 22050)])
def test_any_format_and_rate_gives_the_same_tone(kind, rate):
    stereo = np.stack([tone(12, rate) * 1.5, tone(12, rate) * 0.5], axis=1)
    (samples,) = parts_of(encoded(stereo, rate, format=kind), 16000, 12)
    np.testing.assert_allclose(samples[4000:-4000], tone(12, 16000)[4000:-4000], atol=0.03)


def test_a_long_recording_is_cut_in_a_pause_and_loses_nothing():
    samples = np.float32(tone(700, 1000))
    samples[584_000:585_000] = 0
    parts = parts_of(encoded(samples, 1000, subtype="FLOAT"), 1000, 700)
    assert [len(part) for part in parts] == [584_250, 115_750]
    np.testing.assert_array_equal(np.concatenate(parts), samples)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "cannot be read as a WAV, MP3, FLAC or Ogg file"),
        (encoded([], 8000), "has no samples"),
        (encoded([0.0], 1), "has a rate of 1 Hz"),
        (encoded([np.nan], 8000, subtype="FLOAT"), "not finite"),
        (encoded([3.4e38, -3.4e38] * 99, 8000, subtype="FLOAT"), "samples that are not finite"),
        (encoded(np.zeros(24001), 8000, format="FLAC"), "longer than the limit of 3 seconds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(data, words):
    with pytest.raises(InvalidArgument, match=words):
        parts_of(data, 16000, 3)
