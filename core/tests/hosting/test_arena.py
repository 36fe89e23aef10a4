"""Trimming an arena never takes a block that is in use."""

import asyncio
import contextlib
import mmap

import numpy as np
import pytest

from despina.ipc import arena
from despina.ipc.channel import LoopChannel
from despina.ipc.frames import Codec

LARGE = np.ones(16 << 20, np.uint8)


@pytest.fixture
def descriptor():
    with contextlib.ExitStack() as closing:
        yield arena.create_arenas(closing)[0]


@pytest.fixture
def ends(descriptor):
    """A writer whose one block is due at the next trim, and its reader."""
    writer, reader = arena.ArenaWriter(descriptor, lambda: None), arena.ArenaReader(descriptor, lambda: None)
    writer.release(writer.put(LARGE))
    assert writer.trim()
    return writer, reader


def test_a_block_that_a_finalizer_sends_during_a_trim_stays_whole(ends, monkeypatch):
    writer, reader = ends
    offsets = []

    def send_first(pieces):
        offsets.append(writer.put(LARGE))
        return sorted(pieces)

    monkeypatch.setattr(arena, "sorted", send_first, raising=False)
    assert writer.trim()
    assert np.asarray(reader.view(offsets[0], LARGE.size)).all()


def test_a_system_that_cannot_take_pages_back_is_no_fault(ends, monkeypatch):
    monkeypatch.delattr(mmap, "MADV_REMOVE")
    assert not ends[0].trim()


def test_an_end_with_a_timer_of_its_own_does_not_trim_when_asked(descriptor):
    async def exchange():
        trims = []
        codec, other = Codec(descriptor), Codec()
        codec.trim = lambda: trims.append(None)
        channel = LoopChannel(codec, lambda _: None)
        channel.write = lambda messages: written.extend(messages)
        channel.data_received(other.frame([("trim", 7)]))
        return trims

    written = []
    assert asyncio.run(exchange()) == [] and [message[:3] for message in map(tuple, written)] == [("reply", 7, False)]
