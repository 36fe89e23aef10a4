"""The rows of the comparison: what is sent, and how an answer is read."""

import base64
import functools
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from benchmarks import minilm, traffic, wire
from benchmarks.peers.text.models import TextModel

# Each shape of traffic: its clients, the texts in a request, and how many of those are long.
SHAPES = {"single": (16, 1, 0), "lists": (4, 32, 0), "long": (4, 32, 2)}
# With a query, they still fit both models, so that no server's way of cutting a text matters.
_LONG_TOKENS = 225


@dataclass(frozen=True, eq=False)
class TextLoad:
    model: TextModel
    shape: str
    texts: int

    @property
    def clients(self) -> int:
        return SHAPES[self.shape][0]

    @property
    def about(self) -> str:
        _, size, long = SHAPES[self.shape]
        kind = "single texts" if size == 1 else f"lists of {size}"
        return f"{self.model.name}, {kind}{f' with {long} long texts' if long else ''}, {self.clients} clients"

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.model.folder / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @functools.cached_property
    def requests(self) -> list[tuple[str, list[str]]]:
        """Each has a query, which only the reranker gets, and its texts."""
        _, size, long = SHAPES[self.shape]
        chance, prose = random.Random(0), minilm.prose()
        requests = []
        for start in range(0, max(self.texts - size, 0) + 1, size):
            texts = [self._cut(text) for text in prose[start : start + size]]
            for index in chance.sample(range(size), long):
                texts[index] = self._cut(" ".join(chance.sample(prose, 40)))
            requests.append((" ".join(chance.choice(texts).split()[:6]), texts))
        return requests

    def _cut(self, text: str) -> str:
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return text if len(offsets) <= _LONG_TOKENS else text[: offsets[_LONG_TOKENS][0]].rstrip()

    @functools.cached_property
    def encodings(self) -> list[Encoding]:
        """Of every text, in the order of the requests."""
        items = [(query, text) if self.model.reranks else text for query, texts in self.requests for text in texts]
        return list(self._tokenizer.encode_batch(items))

    @functools.cached_property
    def calls(self) -> list[wire.Call]:
        def call(query: str, texts: Sequence[str], id: str) -> wire.Call:
            if self.model.reranks:
                return wire.json_post("/v1/rerank", {"model": self.model.name, "query": query, "documents": texts})
            # OpenAI's client asks for base64 too.
            body = {"model": self.model.name, "input": texts, "encoding_format": "base64"}
            return wire.json_post("/v1/embeddings", body)

        return [traffic.vary(functools.partial(call, *request), n) for n, request in enumerate(self.requests)]

    def read(self, reply: wire.Reply) -> NDArray[Any]:
        """A row for each text of the request."""
        document = json.loads(reply.checked().body)
        rows = sorted(document["results" if self.model.reranks else "data"], key=lambda row: row["index"])
        if self.model.reranks:
            return np.array([[row["relevance_score"]] for row in rows])
        return np.array([np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in rows])
