"""Leaves everything to Sentence Transformers, for a model with modules or settings that only it knows."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from despina.backend import Array, InvalidArgument
from despina_huggingface.batching import Item
from despina_huggingface.pytorch import to_numpy
from despina_huggingface.sentences import Reading, SentenceModel

_UNCUT = {"text": {"truncation": False, "padding": False}}


class LibrarySentences(SentenceModel):
    """Each text is tokenized alone to learn its length, and again by the library with its batch."""

    runtime = "pytorch"

    def __init__(self, model: Any) -> None:
        self._model = model
        # The library changes its tokenizer's settings from one call to the next.
        self._tokenizing = threading.Lock()
        self.prompts = dict(model.prompts)
        self.default_prompt = self.prompts.get(model.default_prompt_name, "")
        self.truncate_dim = getattr(model, "truncate_dim", None)
        limit = model.max_seq_length
        self.limit = limit if isinstance(limit, int) and limit < 2**31 else None
        self.activation = lambda logits: to_numpy(model.activation_fn(torch.from_numpy(logits)))
        # A model that also reads images would take a text that looks like a path or a URL for one, and fetch it.
        self._marks_text = not set(model.modalities) <= {"text", "message"}

    def read_texts(self, texts: Sequence[str], prompt: str, route: str | None) -> list[Reading]:
        return [self._read(row, self._as_text(text), prompt, route) for row, text in enumerate(texts)]

    def read_pairs(self, pairs: Sequence[tuple[str, str]], prompt: str, document_limit: int | None) -> list[Reading]:
        readings = []
        for row, (query, document) in enumerate(pairs):
            kept, dropped = self._cut(document, document_limit) if document_limit else (document, 0)
            reading = self._read(row, (self._as_text(query), self._as_text(kept)), prompt, None)
            readings.append(reading._replace(whole=reading.whole + dropped))
        return readings

    def run(self, items: Sequence[Item]) -> list[Array]:
        kind: Any = items[0].kind
        prompt, route = kind
        features = self._preprocess([item.data for item in items], prompt, route)
        device = self._model.device
        features = {name: value.to(device) if torch.is_tensor(value) else value for name, value in features.items()}
        with torch.inference_mode():
            results = self._model(features, **({"task": route} if route else {}))
        return list(to_numpy(results["scores" if isinstance(items[0].data, tuple) else "sentence_embedding"]))

    def _as_text(self, text: str) -> Any:
        return {"text": text} if self._marks_text else text

    def _preprocess(self, inputs: list[Any], prompt: str, route: str | None, **arguments: Any) -> Any:
        with self._tokenizing:
            return self._model.preprocess(inputs, prompt=prompt, **({"task": route} if route else {}), **arguments)

    def _read(self, row: int, data: Any, prompt: str, route: str | None) -> Reading:
        try:
            tokens = _count(self._preprocess([data], prompt, route))
        except ValueError as error:  # Such as a Router's, for a route that it does not have.
            raise InvalidArgument(str(error)) from None
        whole = max(tokens, self._whole_length(data, prompt, route))
        return Reading(Item(max(tokens, 1), data, row, (prompt, route)), tokens, whole)

    def _whole_length(self, data: Any, prompt: str, route: str | None) -> int:
        first = self._model[0]
        if hasattr(first, "sub_modules"):
            first = first.sub_modules[first._resolve_route(task=route, modality="text")][0]
        if hasattr(first, "processing_kwargs"):
            return _count(self._preprocess([data], prompt, route, processing_kwargs=_UNCUT))
        text = prompt + (data["text"] if isinstance(data, dict) else data)
        tokenizer = getattr(first, "tokenizer", None)
        if getattr(tokenizer, "truncation", None):  # That of a StaticEmbedding.
            encoding = tokenizer.encode(text, add_special_tokens=False)  # type: ignore[union-attr]
            return len(encoding) + sum(map(len, encoding.overflowing))
        return len(tokenizer.tokenize(text)) if tokenizer and hasattr(first, "emb_layer") else 0

    def _cut(self, document: str, limit: int) -> tuple[str, int]:
        """The text of a document's first tokens, and how many others it has."""
        with self._tokenizing:
            encoded = self._model.tokenizer(document, add_special_tokens=False, return_offsets_mapping=True)
        offsets = encoded["offset_mapping"]
        return (document, 0) if len(offsets) <= limit else (document[: offsets[limit - 1][1]], len(offsets) - limit)


def _count(features: Any) -> int:
    """The tokens of one text. A bag of words has none."""
    if "attention_mask" in features:
        return int(features["attention_mask"].sum())
    return int(np.prod(features["input_ids"].shape)) if "input_ids" in features else 0
