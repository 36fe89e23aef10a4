"""`/v1/embeddings`."""

import asyncio
import base64
from typing import Any

import msgspec
import numpy as np

from despina import Client, Error
from despina.backend import BFLOAT16, Array, from_bfloat16
from despina_openai.errors import Refusal
from despina_openai.schema import MAX_EMBEDDINGS, EmbeddingRequest, Object, parse
from despina_openai.target import Target

# Calls in flight for one request: enough to fill a batch, and too few to fill a queue.
_AT_ONCE = 32


class Embeddings:
    """One request, checked and split into batches when it is made. The route then calls `whole`."""

    stream = False

    def __init__(self, client: Client, body: bytes, trace: str) -> None:
        self._request = request = parse(body, EmbeddingRequest)
        items = _items(request.input)
        self._target = target = Target(client, request.model, trace)
        if target.takes_embedding_requests:
            self._output, size = "text_output", 1
        elif (output := target.vector_output) is not None:
            if not isinstance(items[0], str):
                raise Refusal(f"model '{target.name}' takes text, not tokens", "input")
            self._output, size = output, max(1, target.max_rows)
        else:
            raise Refusal(
                f"model '{target.name}' makes no embeddings; one that does has one text input and one vector output",
                "model",
            )
        self._batches = [items[start : start + size] for start in range(0, len(items), size)]
        self._tokens = 0

    async def whole(self) -> Object:
        room = asyncio.Semaphore(_AT_ONCE)
        tasks = [asyncio.create_task(self._embed(batch, room)) for batch in self._batches]
        try:
            vectors = [vector for batch in await asyncio.gather(*tasks) for vector in batch]
        finally:
            for task in tasks:
                task.cancel()
        return {
            "object": "list",
            "model": self._target.id,
            "data": [{"object": "embedding", "index": index, "embedding": it} for index, it in enumerate(vectors)],
            "usage": {"prompt_tokens": self._tokens, "total_tokens": self._tokens},
        }

    async def _embed(self, batch: list[Any], room: asyncio.Semaphore) -> list[Any]:
        target = self._target
        outputs = [name for name in (self._output, "num_input_tokens") if name in target.outputs]
        async with room:
            response = await target.call(self._inputs(batch), outputs)
        if self._output not in response.outputs:
            raise Error(f"model '{target.name}' did not send its output '{self._output}'")
        self._tokens += int(np.sum(response.outputs.get("num_input_tokens", 0)))
        vectors = _vectors(response[self._output]).reshape(len(batch), -1)
        if self._request.dimensions not in (None, vectors.shape[1]):
            raise Refusal(f"model '{target.name}' makes vectors of {vectors.shape[1]} dimensions only", "dimensions")
        if self._request.encoding_format == "base64":
            return [base64.b64encode(vector.tobytes()).decode() for vector in vectors]
        return list(vectors.tolist())

    def _inputs(self, batch: list[Any]) -> dict[str, Array]:
        target, dimensions = self._target, self._request.dimensions
        values: Object = {"return_num_input_tokens": True}
        if not target.takes_embedding_requests:
            name = target.required[0]
            inputs = {name: target.tensor(name, batch).T}
        else:
            asked = {"input": batch[0], "pooling_params": {} if dimensions is None else {"dimensions": dimensions}}
            inputs = {}
            values |= {"text_input": "", "embedding_request": msgspec.json.encode(asked)}
            if target.adapter:
                values["sampling_parameters"] = msgspec.json.encode({"lora_name": target.adapter})
        shared = {name: target.tensor(name, [value]) for name, value in values.items() if name in target.inputs}
        return inputs | {name: np.repeat(tensor, len(batch), axis=0) for name, tensor in shared.items()}


def _items(given: str | list[Any]) -> list[Any]:
    kinds = set() if isinstance(given, str) else set(map(type, given))
    if len(kinds) > 1:
        raise Refusal("'input' mixes texts, tokens and lists of tokens", "input")
    items = [given] if isinstance(given, str) or kinds == {int} else given
    if len(items) > MAX_EMBEDDINGS:
        raise Refusal(f"'input' has {len(items)} items; the limit is {MAX_EMBEDDINGS}", "input")
    return items


def _vectors(tensor: Array) -> Array:
    if tensor.dtype.hasobject:
        return np.array(msgspec.json.decode(tensor.flat[0]), "<f4")
    return (from_bfloat16(tensor) if tensor.dtype == BFLOAT16 else tensor).astype("<f4", copy=False)
