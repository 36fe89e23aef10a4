"""Decodes a recording, block by block, into the samples that a model takes."""

import io
from collections.abc import Iterator

import numpy as np
import soundfile
import soxr

from despina.backend import Array, InvalidArgument

PART_SECONDS = 600
"""Whisper's features take 3 GB for an hour of sound, and a small file may hold hours. So a model gets it in parts."""

_PAUSE_SECONDS = 30
"""How far before its greatest length a part may end, in order to end in a pause."""
_BLOCK_SAMPLES = 1 << 18
_RATES = range(1000, 768_001)


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, at which an MP3 decoder loses its state and garbles a frame."""
        return False


class Recording:
    """Gives one channel of FP32 at `rate`, a part at a time. Between two parts it holds only a few seconds."""

    def __init__(self, data: bytes, rate: int, max_seconds: int) -> None:
        self._blocks = _blocks(data, rate, max_seconds)
        self._rate = rate
        self._rest: Array = np.empty(0, np.float32)
        """What followed the pause in which the last part ended."""
        self.ended = False

    def next_part(self) -> Array:
        """Call it until the recording has `ended`."""
        blocks, held, most = [self._rest], len(self._rest), PART_SECONDS * self._rate
        for block in self._blocks:
            blocks.append(block)
            held += len(block)
            if held > most:
                samples = np.concatenate(blocks)
                end = _quietest(samples[:most], self._rate)
                self._rest = samples[end:].copy()
                return samples[:end]
        if not held:
            raise InvalidArgument("input 'audio' has no samples")
        self.ended = True
        return np.concatenate(blocks)


def _quietest(samples: Array, rate: int) -> int:
    """The middle of the quietest half second near the end."""
    span = rate // 2
    start = len(samples) - 2 * _PAUSE_SECONDS * span
    return start + int(np.abs(samples[start:]).reshape(-1, span).sum(1).argmin()) * span + span // 2


def _blocks(data: bytes, rate: int, max_seconds: int) -> Iterator[Array]:
    try:
        with _Stream(io.BytesIO(data)) as file:
            if file.samplerate not in _RATES:
                raise InvalidArgument(f"input 'audio' has a rate of {file.samplerate:,} Hz; it may be 1,000 to 768,000")
            resampler = soxr.ResampleStream(file.samplerate, rate, 1) if file.samplerate != rate else None
            size = max(min(_BLOCK_SAMPLES // file.channels, 10 * file.samplerate), 1)
            # A header may be wrong, or give the largest number to say that it does not know.
            stated, frames = file.frames if file.frames < 2**62 else 0, 0
            while max(stated, frames) <= max_seconds * file.samplerate:
                block = file.read(size, "float32", always_2d=True).mean(1)
                frames += len(block)
                # Resampling can make huge samples overflow.
                samples = resampler.resample_chunk(block, last=not len(block)) if resampler else block
                if not np.isfinite(samples).all():
                    raise InvalidArgument("input 'audio' has samples that are not finite numbers")
                yield samples
                if not len(block):
                    return
    except soundfile.LibsndfileError as error:
        message = f"input 'audio' cannot be read as a WAV, MP3, FLAC or Ogg file: {error.error_string}"
        raise InvalidArgument(message) from None
    raise InvalidArgument(f"input 'audio' is longer than the limit of {max_seconds:,} seconds")
