"""The models that the tests serve. Each is a process, so several cases share one where they can."""

import asyncio
import enum
import os
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

import despina


@despina.model
def shout(text: str, times: int = 1) -> dict[str, str]:
    """Says it louder."""
    if text == "refuse":
        raise despina.InvalidArgument("text must be polite")
    if text == "raise":
        raise KeyError("volume")
    if text == "crash":
        os._exit(3)
    return {"said": text.upper() * times}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Point:
    x: float
    y: float = 0


@dataclass
class Summary:
    seen: str
    doubled: Annotated[NDArray[np.float32], (-1, 2)]
    words: list[str]
    thumbnail: Image.Image
    nearest: Point | None


@despina.model(name="kinds")
def every_kind(
    matrix: Annotated[NDArray[np.float32], (-1, 2)],
    words: list[str],
    limit: int | None,
    points: list[Point] = (),
    mode: Literal["fast", "exact"] = "fast",
    colour: Colour = Colour.RED,
    top: Annotated[int, msgspec.Meta(ge=1)] = 1,
    blob: bytes = b"",
    picture: Image.Image | None = None,
) -> Summary:
    matrix *= 2
    seen = repr((limit, mode, colour.name, top, blob))
    thumbnail = (picture or Image.new("L", (4, 4))).resize((2, 1))
    return Summary(seen, matrix, words[::-1], thumbnail, min(points, key=lambda point: point.x, default=None))


@despina.model(max_batch_size=4, max_queue_delay_ms=60_000)
def invert(values: list[list[float]], scale: list[int] = (1,)) -> list[list[float] | Exception]:
    """Each answer ends with the size of its batch."""
    for row in values:
        row[0] *= 2  # In place, which must not show when half of a batch is tried again.
    return [
        [2 * times / row[0], *row[1:], len(values)] if row[0] >= 0 else despina.InvalidArgument("negative")
        for row, times in zip(values, scale, strict=True)
    ]


class Table:
    """Like a DataFrame, it has the length of its rows and yields its columns."""

    columns = (0, 1)

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __iter__(self):
        return iter(self.columns)


@despina.model(max_batch_size=4, max_queue_delay_ms=60_000)
def measure(text: list[str]) -> list[int]:
    return Table(len(text)) if "table" in text else list(map(len, text))


@despina.model
def joined(to: int) -> list[int]:
    return despina.call("digits", number=to) + despina.call("digits", number=to + 1)


@despina.model
def digits(number: int) -> list[int]:
    return list(map(int, str(number)))


@despina.model
def count(to: int) -> Iterator[int]:
    yield from range(min(to, 3))
    if to > 3:
        raise OverflowError("too far")


@despina.model
class Meeting:
    """Each stream waits for the next to begin."""

    def __init__(self):
        self.loop = asyncio.get_running_loop()
        self.both = asyncio.Barrier(2)

    async def __call__(self, name: str) -> AsyncIterator[str]:
        yield f"{name} waits"
        await self.both.wait()
        yield f"{name} met"


@despina.model
async def ask(text: str) -> tuple[str, list[int]]:
    if text == "halt":
        raise BaseException("halted")
    if text == "abandon":
        (task := asyncio.create_task(asyncio.Event().wait())).cancel()
        await task
    return (await despina.call_async("shout", text=text, times=2))["said"], await despina.call_async("count", to=2)


@despina.model(instances=2)
class Relay:
    def __init__(self):
        self.prefix = "relayed"

    def __call__(self, model: str, fields: dict) -> list:
        return [self.prefix, despina.call(model, **fields)]
