"""`/v1/embeddings`."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from despina import Client
from despina.backend import Array
from despina_openai.errors import Refusal
from despina_openai.rows import Tally, floats, in_batches
from despina_openai.schema import MAX_EMBEDDINGS, EmbeddingRequest, Object, parse
from despina_openai.target import Target

# What other servers' clients call the two prompts that every sentence-transformers model has.
_SYNONYMS = (("query", "search_query"), ("document", "passage", "search_document"))


class Embeddings:
    """One request, checked when it is made. The route then calls `whole`."""

    stream = False

    def __init__(self, client: Client, body: bytes, trace: str) -> None:
        self._request = request = parse(body, EmbeddingRequest)
        self._items = _items(request.input)
        self._target = target = Target(client, request.model, trace)
        if target.takes_embedding_requests:
            self._output, self._size = "text_output", 1
        elif (output := target.vector_output) is not None:
            if not isinstance(self._items[0], str):
                hint = "in LangChain, set check_embedding_ctx_length=False"
                raise Refusal(f"model '{target.name}' takes text, not tokens; {hint}", "input")
            self._output, self._size = output, max(1, target.max_rows)
        else:
            needs = "one that does has one text input and one vector output, which is not a classifier's scores"
            raise target.refuse_task("makes no embeddings", needs)
        self._options = _options(request, target)
        self._tally = Tally(target)

    async def whole(self) -> Object:
        rows = await in_batches(self._items, self._size, self._embed)
        return {
            "object": "list",
            "model": self._target.id,
            "data": [{"object": "embedding", "index": index, **row} for index, row in enumerate(rows)],
            "usage": self._tally.usage(),
        }

    async def _embed(self, batch: Sequence[Any]) -> list[Object]:
        target = self._target
        response = await target.infer(self._inputs(batch), self._output, self._tally.outputs, self._options)
        vectors = _vectors(response[self._output]).reshape(len(batch), -1)
        if self._request.dimensions not in (None, vectors.shape[1]):
            raise Refusal(f"model '{target.name}' makes vectors of {vectors.shape[1]} dimensions only", "dimensions")
        rows: list[Object]
        if self._request.encoding_format == "base64":
            rows = [{"embedding": base64.b64encode(vector.tobytes()).decode()} for vector in vectors]
        else:
            rows = [{"embedding": vector} for vector in vectors.tolist()]
        self._tally.add(response, rows)
        return rows

    def _inputs(self, batch: Sequence[Any]) -> dict[str, Array]:
        target, dimensions = self._target, self._request.dimensions
        values: Object = {"return_num_input_tokens": True}
        if not target.takes_embedding_requests:
            name = target.required[0]
            inputs = {name: target.column(name, batch)}
        else:
            asked = {"input": batch[0], "pooling_params": {} if dimensions is None else {"dimensions": dimensions}}
            inputs = {}
            values |= {"text_input": "", "embedding_request": msgspec.json.encode(asked)}
            if target.adapter:
                values["sampling_parameters"] = msgspec.json.encode({"lora_name": target.adapter})
        shared = {name: value for name, value in values.items() if name in target.inputs}
        return inputs | {name: target.column(name, [value] * len(batch)) for name, value in shared.items()}


def prompt_name(input_type: str, prompts: Mapping[str, str]) -> str:
    """The model's own name for that kind of text. Every model has `query` and `document`, if only as empty prompts."""
    for names in _SYNONYMS:
        if input_type in names:
            return next((name for name in (input_type, *names) if prompts.get(name)), names[0])
    return input_type


def _options(request: EmbeddingRequest, target: Target) -> Object:
    prompts = [name for name in ("prompt", "prompt_name", "input_type") if getattr(request, name) is not None]
    if len(prompts) > 1:
        raise Refusal(f"give either '{prompts[0]}' or '{prompts[1]}'", prompts[1])
    kind = request.input_type and prompt_name(request.input_type, target.properties.get("prompts") or {})
    options = target.options(
        prompt=("prompt", request.prompt),
        prompt_name=("prompt_name", request.prompt_name),
        input_type=("prompt_name", kind),
        truncate=("truncate", request.truncate),
    )
    if target.is_hugging_face and request.dimensions not in (None, width := target.properties["dimensions"]):
        if request.dimensions > width:
            raise Refusal(f"model '{target.name}' makes vectors of at most {width} dimensions", "dimensions")
        # OpenAI's shortened vectors have unit length.
        options |= {"dimensions": request.dimensions, "normalize": True}
    return options


def _items(given: str | list[Any]) -> list[Any]:
    kinds = set() if isinstance(given, str) else set(map(type, given))
    if len(kinds) > 1:
        raise Refusal("'input' mixes texts, tokens and lists of tokens", "input")
    items = [given] if isinstance(given, str) or kinds == {int} else given
    if len(items) > MAX_EMBEDDINGS:
        raise Refusal(f"'input' has {len(items)} items; the limit is {MAX_EMBEDDINGS}", "input")
    return items


def _vectors(tensor: Array) -> Array:
    return np.array(msgspec.json.decode(tensor.flat[0]), "<f4") if tensor.dtype.hasobject else floats(tensor)
