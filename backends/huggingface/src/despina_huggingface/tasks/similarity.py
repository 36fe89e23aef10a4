"""Embeddings and reranking, as `SentenceTransformer.encode` and `CrossEncoder.predict` give them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import Array, InvalidArgument, quote, suggest
from despina_huggingface import activations
from despina_huggingface.batching import Item
from despina_huggingface.sentences import Reading, SentenceModel
from despina_huggingface.tasks.base import Task, Tensors, Work, check_lengths, read_parameters, read_texts, usage


class _SentenceTask(Task):
    def __init__(self, model: SentenceModel) -> None:
        self.model = model
        self.runtime = model.runtime

    def run(self, items: Sequence[Item]) -> list[Any]:
        return self.model.run(items)

    def properties(self) -> dict[str, Any]:
        return {"prompts": self.model.prompts} | ({"max_tokens": self.model.limit} if self.model.limit else {})

    def _prompt(self, chosen: dict[str, Any]) -> str:
        name, prompts = chosen["prompt_name"], self.model.prompts
        if name is not None and name not in prompts:
            hint = suggest(name, prompts) or f"; it has {', '.join(prompts) or 'none'}"
            raise InvalidArgument(f"the model has no prompt named {quote(name)}{hint}")
        if chosen["prompt"] is not None:
            return str(chosen["prompt"])
        return self.model.default_prompt if name is None else prompts[name]


def _usage(readings: list[Reading], truncate: bool) -> dict[str, Array]:
    if not truncate and (cut := [each for each in readings if each.whole > each.tokens]):
        check_lengths([each.whole if each is cut[0] else 0 for each in readings], cut[0].tokens, truncate=False)
    return usage([each.tokens for each in readings], [each.whole > each.tokens for each in readings])


class Embedding(_SentenceTask):
    def __init__(self, model: SentenceModel) -> None:
        super().__init__(model)
        self._width = len(model.run([model.read_texts(["a text"], "", None)[0].item])[0])

    def properties(self) -> dict[str, Any]:
        return super().properties() | {"dimensions": min(self._width, self.model.truncate_dim or self._width)}

    def split(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Work:
        chosen = read_parameters(
            parameters, prompt_name=str, prompt=str, dimensions=int, normalize=False, truncate=True
        )
        if (chosen["dimensions"] or 0) > self._width:
            raise InvalidArgument(f"parameter 'dimensions' is {chosen['dimensions']}, and the model has {self._width}")
        route = chosen["prompt_name"] if chosen["prompt_name"] in ("query", "document") else None
        readings = self.model.read_texts(read_texts(inputs, "text"), self._prompt(chosen), route)
        counts, items = _usage(readings, chosen["truncate"]), [each.item for each in readings]

        def finish() -> dict[str, Array]:
            vectors = np.array([item.result[: chosen["dimensions"] or self.model.truncate_dim] for item in items], "f")
            return {"embedding": activations.normalize(vectors) if chosen["normalize"] else vectors, **counts}

        return Work(len(items), items, finish)


class Rerank(_SentenceTask):
    def split(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Work:
        named = {"default": self.model.activation, "sigmoid": activations.sigmoid, "none": activations.identity}
        chosen = read_parameters(
            parameters, prompt_name=str, prompt=str, truncate=True, max_document_tokens=int, activation=tuple(named)
        )
        pairs = list(zip(read_texts(inputs, "query"), read_texts(inputs, "document"), strict=True))
        readings = self.model.read_pairs(pairs, self._prompt(chosen), chosen["max_document_tokens"])
        counts, items = _usage(readings, chosen["truncate"]), [each.item for each in readings]

        def finish() -> dict[str, Array]:
            logits = np.array([item.result for item in items], np.float32).reshape(len(items), 1)
            return {"score": named[chosen["activation"]](logits), **counts}

        return Work(len(items), items, finish)
