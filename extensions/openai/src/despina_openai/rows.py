"""Runs a list of texts through a model, in batches of its size."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from despina import Code, Error, Response
from despina.backend import BFLOAT16, Array, from_bfloat16
from despina.plugins.errors import error_for
from despina_openai.target import Target

T = TypeVar("T")

# Calls in flight for one request: enough to fill a batch, and too few to fill a queue.
_CALLS_AT_ONCE = 32
_ROWS_AT_ONCE = 1024


class Tally:
    """What a model has said of the rows that it read: how many tokens they had, and which of them it cut."""

    def __init__(self, target: Target) -> None:
        self._counter = "tokens" if target.is_hugging_face else "num_input_tokens"
        self.outputs = [name for name in (self._counter, "truncated") if name in target.outputs]
        self.tokens = 0

    def add(self, response: Response, rows: list[dict[str, Any]]) -> None:
        self.tokens += int(np.sum(response.outputs.get(self._counter, 0)))
        for row, cut in zip(rows, np.ravel(response.outputs.get("truncated", [])), strict=False):
            if cut:
                row["truncated"] = True

    def usage(self) -> dict[str, int]:
        return {"prompt_tokens": self.tokens, "total_tokens": self.tokens}


async def in_batches(items: Sequence[Any], size: int, run: Callable[[Sequence[Any]], Awaitable[list[T]]]) -> list[T]:
    """Every item's result, in order. One failure cancels the other batches."""
    if len(items) <= size:
        return await run(items)
    room = asyncio.Semaphore(max(2, min(_CALLS_AT_ONCE, _ROWS_AT_ONCE // size)))

    async def one(start: int) -> list[T]:
        try:
            async with room:
                return await run(items[start : start + size])
        except Error as error:
            if start and error.code is Code.INVALID_ARG and error.message.startswith("row "):
                raise error_for(error.code, f"counting from item {start}, {error.message}") from None
            raise

    tasks = [asyncio.create_task(one(start)) for start in range(0, len(items), size)]
    try:
        return [result for batch in await asyncio.gather(*tasks) for result in batch]
    finally:
        for task in tasks:
            task.cancel()


def floats(tensor: Array) -> Array:
    return (from_bfloat16(tensor) if tensor.dtype == BFLOAT16 else tensor).astype("<f4", copy=False)
