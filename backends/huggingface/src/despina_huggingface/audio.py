"""Decodes a recording, block by block, into the samples that a model takes."""

import io

import numpy as np
import soundfile
import soxr

from despina.backend import Array, InvalidArgument

_FORMATS = "a WAV, MP3, FLAC or Ogg file"
_BLOCK_SAMPLES = 1 << 18
_RATES = range(1000, 768_001)


def decode_audio(data: bytes, rate: int, max_seconds: int) -> Array:
    """One channel of FP32 at `rate`. A small file may hold hours, and its header may lie, so the limit is on both."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if file.samplerate not in _RATES:
                raise InvalidArgument(
                    f"input 'audio' has {file.samplerate:,} samples a second; it may have 1,000 to 768,000"
                )
            samples = _read(file, rate, max_seconds)
    except soundfile.LibsndfileError as error:
        raise InvalidArgument(f"input 'audio' cannot be read as {_FORMATS}: {error.error_string}") from None
    if not samples.size:
        raise InvalidArgument("input 'audio' has no samples")
    if not np.isfinite(samples).all():
        raise InvalidArgument("input 'audio' has samples that are not finite numbers")
    return samples


def _read(file: soundfile.SoundFile, rate: int, max_seconds: int) -> Array:
    most = max_seconds * file.samplerate
    too_long = InvalidArgument(f"input 'audio' is longer than the limit of {max_seconds:,} seconds")
    if most < file.frames < 2**62:  # The largest count means that it is not known.
        raise too_long
    resampler = soxr.ResampleStream(file.samplerate, rate, 1) if file.samplerate != rate else None
    blocks, frames = [], 0
    while True:
        block = file.read(max(_BLOCK_SAMPLES // file.channels, 1), "float32", always_2d=True).mean(1)
        frames += len(block)
        if frames > most:
            raise too_long
        blocks.append(resampler.resample_chunk(block, last=not len(block)) if resampler else block)
        if not len(block):
            return np.concatenate(blocks)
